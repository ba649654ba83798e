/* Within one engine, a transfer could overwrite bytes that it has yet to read. */
#include <stdlib.h>

#include "runtime/io/transfer.h"

struct span {
	uint64_t begin, end;
};

static int compare_begins(const void *left, const void *right)
{
	const struct span *a = left, *b = right;

	return (a->begin > b->begin) - (a->begin < b->begin);
}

/* @spans are sorted, and each one's end is the largest so far. */
static bool meets_any(const struct span *spans, size_t count, struct span span)
{
	size_t low = 0, high = count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;

		if (spans[middle].begin < span.end)
			low = middle + 1;
		else
			high = middle;
	}
	return low && spans[low - 1].end > span.begin;
}

int mori_io_overlap_check(const struct mori_io_request *request, uint64_t local_address,
			  uint64_t remote_address)
{
	struct span *written = calloc(request->count + 1, sizeof(*written));
	bool read = request->op == MORI_IO_READ;
	size_t count = 0;
	int err = 0;

	if (!written)
		return mori_log_errno(ENOMEM, "compare %zu ranges", request->count);
	for (size_t i = 0; i < request->count; i++) {
		const struct mori_io_range *range = &request->ranges[i];
		uint64_t local = local_address + range->local_offset;
		uint64_t remote = remote_address + range->remote_offset, to = read ? local : remote;

		/* A copy onto itself changes nothing. */
		if (range->size && local != remote)
			written[count++] = (struct span){ to, to + range->size };
	}
	qsort(written, count, sizeof(*written), compare_begins);
	for (size_t i = 1; i < count; i++)
		written[i].end = MAX(written[i].end, written[i - 1].end);
	for (size_t i = 0; i < request->count && !err; i++) {
		const struct mori_io_range *range = &request->ranges[i];
		uint64_t from = read ? remote_address + range->remote_offset
				     : local_address + range->local_offset;

		if (range->size &&
		    meets_any(written, count, (struct span){ from, from + range->size }))
			err = mori_log_error(EINVAL,
					     "range %zu reads bytes that the transfer writes", i);
	}
	free(written);
	return err;
}
