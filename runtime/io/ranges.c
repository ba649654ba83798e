/* From a request's ranges to a transfer's: checked, without empty ones, and merged. */
#include <stdlib.h>

#include "runtime/io/transfer.h"

/* Larger ranges fill a link without merging, and sorting would only delay the first. */
#define SORT_BELOW_BYTES 8192

static void sift_down(struct mori_io_range *ranges, size_t parent, size_t count)
{
	struct mori_io_range sinking = ranges[parent];

	for (size_t child; (child = 2 * parent + 1) < count; parent = child) {
		if (child + 1 < count &&
		    ranges[child + 1].remote_offset > ranges[child].remote_offset)
			child++;
		if (ranges[child].remote_offset <= sinking.remote_offset)
			break;
		ranges[parent] = ranges[child];
	}
	ranges[parent] = sinking;
}

/* A heap sort, since qsort() allocates. */
static void sort_by_remote_offset(struct mori_io_range *ranges, size_t count)
{
	for (size_t i = count / 2; i-- > 0;)
		sift_down(ranges, i, count);
	while (count-- > 1) {
		struct mori_io_range largest = ranges[0];

		ranges[0] = ranges[count];
		ranges[count] = largest;
		sift_down(ranges, 0, count);
	}
}

/* @to may be @from. Returns the new count. */
static size_t merge(struct mori_io_range *to, const struct mori_io_range *from, size_t count)
{
	struct mori_io_range open = { 0 };
	size_t merged = 0;

	for (size_t i = 0; i < count; i++) {
		if (open.remote_offset + open.size == from[i].remote_offset &&
		    open.local_offset + open.size == from[i].local_offset) {
			open.size += from[i].size;
		} else if (from[i].size) {
			if (open.size)
				to[merged++] = open;
			open = from[i];
		}
	}
	if (open.size)
		to[merged++] = open;
	return merged;
}

static bool gains_from_sorting(const struct mori_io_range *ranges, size_t count)
{
	uint64_t bytes = 0;
	bool sorted = true;

	for (size_t i = 1; i < count; i++) {
		sorted &= ranges[i].remote_offset >= ranges[i - 1].remote_offset;
		bytes += ranges[i].size;
	}
	return !sorted && bytes < (count - 1) * SORT_BELOW_BYTES;
}

static bool fits(uint64_t offset, uint64_t size, uint64_t limit)
{
	return offset <= limit && size <= limit - offset;
}

static int out_of_range(size_t index, const char *which, uint64_t offset, uint64_t size,
			uint64_t limit)
{
	return mori_log_error(
		ERANGE, "range %zu: %llu bytes at offset %llu do not fit the %s memory of %llu",
		index, (unsigned long long)size, (unsigned long long)offset, which,
		(unsigned long long)limit);
}

static int make_room(struct mori_io_status *transfer, size_t count)
{
	struct mori_io_range *ranges;

	if (count <= transfer->capacity)
		return 0;
	count = MAX(count, 2 * transfer->capacity);
	ranges = reallocarray(transfer->storage, count, sizeof(*ranges));
	if (!ranges)
		return mori_log_errno(ENOMEM, "make room for %zu ranges", count);
	transfer->storage = ranges;
	transfer->capacity = count;
	return 0;
}

static int check(const struct mori_io_request *request, uint64_t local_size, uint64_t remote_size)
{
	for (size_t i = 0; i < request->count; i++) {
		struct mori_io_range range = request->ranges[i];

		if (!fits(range.local_offset, range.size, local_size))
			return out_of_range(i, "local", range.local_offset, range.size, local_size);
		if (!fits(range.remote_offset, range.size, remote_size))
			return out_of_range(i, "remote", range.remote_offset, range.size,
					    remote_size);
	}
	return 0;
}

typedef uint64_t word_pair __attribute__((vector_size(16), aligned(8), may_alias));

/*
 * Whether the ranges are all of one size and all fit. A GPU copies a KV block faster than a plain
 * loop checks its range, so two ranges at a time are compared as three pairs of words: a word
 * outside its bounds leaves a sign bit.
 */
static bool are_even_blocks(const struct mori_io_range *ranges, size_t count, uint64_t local_size,
			    uint64_t remote_size)
{
	uint64_t size = count ? ranges->size : 0;
	uint64_t local = local_size - size, remote = remote_size - size;
	const word_pair most[] = { { local, remote }, { size, local }, { remote, size } };
	const word_pair least[] = { { 0, 0 }, { size, 0 }, { 0, size } };
	word_pair signs[3] = { { local_size, remote_size } };

	if (count < 2 || !size || size > MIN(local_size, remote_size))
		return false;
	for (size_t i = 0; i < count; i += 2) {
		const word_pair *words = (const word_pair *)&ranges[MIN(i, count - 2)];

		signs[0] |= (most[0] - words[0]) | (words[0] - least[0]);
		signs[1] |= (most[1] - words[1]) | (words[1] - least[1]);
		signs[2] |= (most[2] - words[2]) | (words[2] - least[2]);
	}
	signs[0] |= signs[1] | signs[2];
	return !((signs[0][0] | signs[0][1]) >> 63);
}

int mori_io_ranges_take(struct mori_io_status *transfer, const struct mori_io_request *request,
			uint64_t local_size, uint64_t remote_size, enum mori_io_mover mover)
{
	bool even = are_even_blocks(request->ranges, request->count, local_size, remote_size);
	int err = even ? 0 : check(request, local_size, remote_size);

	if (!err)
		err = make_room(transfer, request->count);
	if (err)
		return err;
	transfer->ranges = request->ranges;
	transfer->count = request->count;
	if (even && mover == MORI_IO_BY_GPU)
		return 0;
	transfer->ranges = transfer->storage;
	transfer->count = merge(transfer->storage, request->ranges, request->count);
	if (mover == MORI_IO_BY_NETWORK && gains_from_sorting(transfer->storage, transfer->count)) {
		sort_by_remote_offset(transfer->storage, transfer->count);
		transfer->count = merge(transfer->storage, transfer->storage, transfer->count);
	}
	return 0;
}

void mori_io_ranges_keep(struct mori_io_status *transfer)
{
	bool needed = !transfer->copying || !mori_io_all_sent(transfer);

	if (transfer->ranges != transfer->storage && needed)
		memcpy(transfer->storage, transfer->ranges,
		       transfer->count * sizeof(*transfer->ranges));
	transfer->ranges = transfer->storage;
}
