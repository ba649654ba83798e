/* The collective steps. */
#include <stdlib.h>

#include "runtime/bootstrap/step.h"

/* What mori_bootstrap_compare() merges. */
struct comparison {
	uint32_t other_le; /* the lowest rank that differs from the first, or 0 */
	uint32_t first_le;
	char bytes[]; /* of the first rank, and then of the other */
};

static struct mori_part follow(struct mori_bootstrap *bootstrap, const struct mori_step *step,
			       int failure, struct mori_part own, size_t most,
			       struct mori_bootstrap_outcome *outcome)
{
	struct mori_bootstrap_link *link = &bootstrap->leaders[mori_group_of(bootstrap->rank)];
	int64_t deadline = mori_deadline_in(bootstrap->seconds);
	const char *why = mori_last_error();
	char *data;

	mori_bootstrap_post(link, step->name, failure, mori_deadline_ms(deadline),
			    failure ? why : own.data,
			    failure ? MIN(strlen(why), MORI_BOOTSTRAP_TEXT_SIZE - 1) : own.size);
	mori_bootstrap_flush(link, 1, deadline);
	data = mori_bootstrap_await_reply(bootstrap, link, most, deadline + MORI_BOOTSTRAP_GRACE,
					  outcome);
	if (data && step->kind != MORI_STEP_EXCHANGE && link->frame.size != most)
		mori_bootstrap_fail(outcome, EPROTO, true, "rank %d sends too little", link->rank);
	return (struct mori_part){ data, link->frame.size };
}

/* Frees nothing of @own. Sets @result, to free(), only on success. */
static int run_step(struct mori_bootstrap *bootstrap, const struct mori_step *step, int failure,
		    struct mori_part own, struct mori_part *result)
{
	struct mori_rank_range all = { 0, bootstrap->ranks },
			       self = { bootstrap->rank, bootstrap->rank + 1 };
	struct mori_bootstrap_outcome outcome = bootstrap->end;
	struct mori_part got = { 0 };

	if (!outcome.final && bootstrap->leads) {
		if (failure)
			mori_bootstrap_fail(&outcome, failure, false, "rank %d failed: %s",
					    bootstrap->rank, mori_last_error());
		got = mori_step_lead(bootstrap, step, own, &outcome);
	} else if (!outcome.final) {
		got = follow(bootstrap, step, failure, own, mori_step_bytes(step, all, self),
			     &outcome);
	}
	if (outcome.final)
		bootstrap->end = outcome;
	if (!failure && !outcome.error) {
		*result = got;
		return 0;
	}
	free(got.data);
	return failure ? failure
		       : mori_log_error(outcome.error, "rank %d: %s: %s", bootstrap->rank,
					step->name, outcome.text);
}

/* A step whose result has a known size. */
static int run_into(struct mori_bootstrap *bootstrap, const struct mori_step *step, int failure,
		    const void *mine, void *out)
{
	struct mori_rank_range all = { 0, bootstrap->ranks },
			       self = { bootstrap->rank, bootstrap->rank + 1 };
	struct mori_part own = { (char *)mine, mori_step_bytes(step, self, all) }, result = { 0 };
	int err = run_step(bootstrap, step, failure, own, &result);

	if (result.data && result.size)
		memcpy(out, result.data, result.size);
	free(result.data);
	return err;
}

int mori_bootstrap_gather(struct mori_bootstrap *bootstrap, const char *step, int failure,
			  const void *mine, size_t size, void *all)
{
	return run_into(bootstrap, &(struct mori_step){ step, MORI_STEP_GATHER, size }, failure,
			mine, all);
}

int mori_bootstrap_fetch(struct mori_bootstrap *bootstrap, const char *step, int failure, int from,
			 void *data, size_t size)
{
	return run_into(bootstrap, &(struct mori_step){ step, MORI_STEP_FETCH, size, from },
			failure, data, data);
}

int mori_bootstrap_broadcast(struct mori_bootstrap *bootstrap, const char *step, int failure,
			     int from, void *data, size_t size)
{
	return run_into(bootstrap, &(struct mori_step){ step, MORI_STEP_BROADCAST, size, from },
			failure, data, data);
}

int mori_bootstrap_reduce(struct mori_bootstrap *bootstrap, const char *step, int failure,
			  void *data, size_t size,
			  void (*merge)(void *sum, const void *next, size_t size))
{
	return run_into(bootstrap,
			&(struct mori_step){ step, MORI_STEP_REDUCE, size, .merge = merge },
			failure, data, data);
}

static void merge_comparisons(void *sum, const void *next, size_t total)
{
	size_t size = (total - sizeof(struct comparison)) / 2;
	const struct comparison *later = next;
	struct comparison *first = sum;
	bool differ = memcmp(first->bytes, later->bytes, size) != 0;

	if (first->other_le)
		return;
	first->other_le = differ ? later->first_le : later->other_le;
	memcpy(first->bytes + size, later->bytes + (differ ? 0 : size), size);
}

int mori_bootstrap_compare(struct mori_bootstrap *bootstrap, const char *step, int failure,
			   const void *mine, size_t size, int *other, void *theirs)
{
	size_t total = sizeof(struct comparison) + 2 * size;
	struct comparison *comparison = failure ? NULL : calloc(1, total);
	int err;

	if (comparison) {
		comparison->first_le = htole32(bootstrap->rank);
		memcpy(comparison->bytes, mine, size);
	} else if (!failure) {
		failure = mori_log_errno(ENOMEM, "%s", step);
	}
	err = mori_bootstrap_reduce(bootstrap, step, failure, comparison, total, merge_comparisons);
	if (!err && comparison) {
		bool like_rank_0 = !memcmp(comparison->bytes, mine, size);
		int differing = (int)(le32toh(comparison->other_le) % bootstrap->ranks);

		*other = !like_rank_0 ? 0 : differing ? differing : -1;
		memcpy(theirs, comparison->bytes + (*other > 0 ? size : 0), size);
	}
	free(comparison);
	return err;
}

static int unpack_items(const struct mori_bootstrap *bootstrap, const struct mori_step *step,
			struct mori_part items, const int *peers, int count, char *got)
{
	struct mori_codec in = mori_codec_of(items.data, items.size);
	size_t size = step->size - MORI_ITEM_HEADER;
	uint16_t places[MORI_BOOTSTRAP_MAX_RANKS] = { 0 }; /* from 1, of the items still to come */

	for (int i = 0; i < count; i++)
		places[peers[i]] = i + 1;
	for (size_t left = items.size / step->size; left; left--) {
		uint32_t from = mori_get32(&in);

		mori_get32(&in);
		if (from >= (uint32_t)bootstrap->ranks || !places[from])
			return mori_log_error(EPROTO,
					      "rank %d: %s: rank %u is not one of its peers",
					      bootstrap->rank, step->name, from);
		mori_get_bytes(&in, got + (places[from] - 1) * size, size);
		places[from] = 0;
	}
	for (int i = 0; i < count; i++)
		if (places[peers[i]])
			return mori_log_error(EPROTO, "rank %d: %s: rank %d has sent it nothing",
					      bootstrap->rank, step->name, peers[i]);
	return 0;
}

int mori_bootstrap_exchange(struct mori_bootstrap *bootstrap, const char *name, int failure,
			    const int *peers, int count, const void *given, size_t size, void *got)
{
	struct mori_step step = { name, MORI_STEP_EXCHANGE, MORI_ITEM_HEADER + size };
	struct mori_part own = { .size = failure ? 0 : count * step.size }, result = { 0 };
	struct mori_codec out;
	int err;

	own.data = malloc(MAX(own.size, 1));
	if (!failure && !own.data)
		failure = mori_log_errno(ENOMEM, "%s", name);
	out = failure ? (struct mori_codec){ 0 } : mori_codec_of(own.data, own.size);
	for (int i = 0; !failure && i < count; i++) {
		failure = mori_check_range("a peer", peers[i], 0, bootstrap->ranks - 1);
		mori_put32(&out, bootstrap->rank);
		mori_put32(&out, peers[i]);
		mori_put_bytes(&out, (const char *)given + i * size, size);
	}
	err = run_step(bootstrap, &step, failure, own, &result);
	if (!err)
		err = unpack_items(bootstrap, &step, result, peers, count, got);
	free(own.data);
	free(result.data);
	return err;
}

double mori_bootstrap_timeout(const struct mori_bootstrap *bootstrap)
{
	return bootstrap->seconds;
}

void mori_bootstrap_set_timeout(struct mori_bootstrap *bootstrap, double seconds)
{
	bootstrap->seconds = seconds;
}

bool mori_bootstrap_ended(const struct mori_bootstrap *bootstrap)
{
	return bootstrap->end.final;
}
