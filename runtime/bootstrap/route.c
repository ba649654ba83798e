/* Which bytes of a step go to which ranks. */
#include <stdlib.h>

#include "runtime/bootstrap/step.h"

static bool holds(struct mori_rank_range ranks, int64_t rank)
{
	return rank >= ranks.first && rank < ranks.end;
}

size_t mori_step_bytes(const struct mori_step *step, struct mori_rank_range from,
		       struct mori_rank_range to)
{
	switch (step->kind) {
	case MORI_STEP_GATHER:
		return step->size * (from.end - from.first);
	case MORI_STEP_FETCH:
		return holds(from, step->from) && holds(to, 0) ? step->size : 0;
	case MORI_STEP_BROADCAST:
		return holds(from, step->from) ? step->size : 0;
	case MORI_STEP_EXCHANGE:
		return step->size * (from.end - from.first) * (to.end - to.first);
	default:
		return step->size;
	}
}

/* Copies the items for ranks @to, unless @out is NULL. Returns their size. */
static size_t pick_items(const struct mori_step *step, struct mori_part part,
			 struct mori_rank_range to, char *out)
{
	size_t size = 0;

	for (size_t at = 0; at < part.size; at += step->size) {
		struct mori_codec in =
			mori_codec_of(part.data + at + sizeof(uint32_t), sizeof(uint32_t));

		if (!holds(to, mori_get32(&in)))
			continue;
		if (out)
			memcpy(out + size, part.data + at, step->size);
		size += step->size;
	}
	return size;
}

/* Writes the result, unless @out is NULL. Returns its size. */
static size_t join_parts(const struct mori_step *step, const struct mori_part *parts, int count,
			 struct mori_rank_range to, char *out)
{
	size_t size = 0;

	if (step->kind == MORI_STEP_FETCH && !holds(to, 0))
		return 0;
	for (const struct mori_part *part = parts; part < parts + count; part++) {
		if (step->kind == MORI_STEP_EXCHANGE) {
			size += pick_items(step, *part, to, out ? out + size : NULL);
		} else if (step->kind == MORI_STEP_REDUCE && size) {
			if (out)
				step->merge(out, part->data, size);
		} else {
			if (out && part->size)
				memcpy(out + size, part->data, part->size);
			size += part->size;
		}
	}
	return size;
}

int mori_step_route(const struct mori_step *step, const struct mori_part *parts, int count,
		    struct mori_rank_range to, struct mori_part *out)
{
	size_t size = join_parts(step, parts, count, to, NULL);
	char *data = malloc(MAX(size, 1));

	if (!data)
		return -ENOMEM;
	*out = (struct mori_part){ data, join_parts(step, parts, count, to, data) };
	return 0;
}
