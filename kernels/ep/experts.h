/* Received rows, grouped by local expert and back. These kernels involve no other rank. */
#ifndef MORI_KERNELS_EP_EXPERTS_H
#define MORI_KERNELS_EP_EXPERTS_H

#include "kernels/ep/call.h"
#include "kernels/reduce/sum.h"

struct experts_shared {
	uint32_t members[MORI_MAX_THREADS / 32];
};

MORI_INLINE MORI_GLOBAL const int32_t *experts_ids(const struct mori_ep_experts_launch *launch,
						   uint32_t row)
{
	return (MORI_GLOBAL const int32_t *)(launch->link.heap + launch->shape.ids) +
	       (uint64_t)row * launch->shape.top_k;
}

/* The first slot in which @row names @id, or top_k. */
MORI_INLINE uint32_t experts_slot_of(const struct mori_ep_experts_launch *launch, uint32_t row,
				     int32_t id)
{
	MORI_GLOBAL const int32_t *ids = experts_ids(launch, row);
	uint32_t slot = 0;

	while (slot < launch->shape.top_k && ids[slot] != id)
		slot++;
	return slot;
}

/* One block numbers the rows that name @id, in order. Returns how many there are. */
MORI_INLINE uint32_t experts_number_rows(const struct mori_ep_experts_launch *launch, int32_t id,
					 struct mori_thread self, struct experts_shared *shared)
{
	uint32_t rows = launch->sizes[0], top_k = launch->shape.top_k, found = 0;
	uint32_t words = mori_divide_up(self.threads, 32), word = self.index / 32;
	uint32_t bit = 1u << self.index % 32;

	for (uint32_t start = 0; start < rows; start += self.threads) {
		uint32_t row = start + self.index, position = found;
		uint32_t slot = row < rows ? experts_slot_of(launch, row, id) : top_k;

		if (self.index < words)
			shared->members[self.index] = 0;
		mori_block_sync();
		if (slot < top_k)
			mori_shared_or(&shared->members[word], bit);
		mori_block_sync();
		for (uint32_t i = 0; i < words; i++) {
			if (i == word)
				position =
					found + __builtin_popcount(shared->members[i] & (bit - 1));
			found += __builtin_popcount(shared->members[i]);
		}
		for (; slot < top_k; slot++)
			if (experts_ids(launch, row)[slot] == id)
				launch->positions[(uint64_t)row * top_k + slot] = position;
		mori_block_sync();
	}
	return found;
}

MORI_INLINE void ep_experts_index(const struct mori_ep_experts_launch *launch,
				  struct mori_thread self, struct experts_shared *shared)
{
	const struct mori_link *link = &launch->link;
	uint32_t experts = launch->shape.local_experts;

	for (uint32_t expert = self.block; expert < experts; expert += self.blocks) {
		uint32_t found =
			experts_number_rows(launch, link->rank * experts + expert, self, shared);

		if (self.index)
			continue;
		launch->counts[expert] = found;
		if (found > launch->expert_rows)
			mori_fail(link,
				  (struct mori_fault){ MORI_FAULT_OVERFLOW,
						       MORI_PHASE_EXPERT_LAYOUT, link->rank,
						       link->rank * experts + expert,
						       launch->expert_rows, found },
				  true);
	}
}

/* The row of the grouped layout that a slot of @row names, or -1 for another rank's expert. */
MORI_INLINE int64_t experts_grouped_row(const struct mori_ep_experts_launch *launch, uint32_t row,
					uint32_t slot)
{
	uint32_t expert =
		ep_local_expert(&launch->shape, launch->link.rank, experts_ids(launch, row)[slot]);

	if (expert >= launch->shape.local_experts)
		return -1;
	return (int64_t)expert * launch->expert_rows +
	       launch->positions[(uint64_t)row * launch->shape.top_k + slot];
}

MORI_INLINE void ep_experts_scatter(const struct mori_ep_experts_launch *launch,
				    struct mori_thread self,
				    struct experts_shared *shared __attribute__((unused)))
{
	const struct mori_ep_shape *shape = &launch->shape;
	MORI_GLOBAL const char *heap = launch->link.heap;
	uint32_t rows = launch->sizes[0], lane = mori_lane(self), waves = mori_waves(self);
	uint64_t row_bytes = launch->row_bytes, scale_bytes = shape->scale_bytes;

	if (mori_word_load(&mori_sync_of(&launch->link)->failed)) {
		for (uint32_t i = self.index; self.block == 0 && i < shape->local_experts;
		     i += self.threads)
			launch->counts[i] = 0;
		/* The host may launch no combine now, so other nodes must be told here. */
		if (launch->link.port && !shape->masks && self.block == 0 && self.index == 0)
			mori_net_spread_fault(&launch->link);
		return;
	}
	for (uint32_t row = self.block * waves + mori_wave(self); row < rows;
	     row += self.blocks * waves) {
		for (uint32_t slot = 0; slot < shape->top_k; slot++) {
			int64_t to = experts_grouped_row(launch, row, slot);

			if (to < 0 ||
			    experts_slot_of(launch, row, experts_ids(launch, row)[slot]) != slot)
				continue;
			mori_copy(launch->grouped + to * row_bytes,
				  heap + shape->rows + row * row_bytes, row_bytes, lane, MORI_LANES,
				  false);
			if (launch->scales)
				mori_copy_narrow(launch->scales + to * scale_bytes,
						 heap + shape->scales + row * scale_bytes,
						 scale_bytes, lane, MORI_LANES);
			if (launch->origins && lane == 0)
				launch->origins[to] =
					((MORI_GLOBAL const int32_t *)(heap + shape->origins))[row];
		}
	}
}

/* Each received row becomes the sum of its local experts' outputs, times their weights. */
MORI_INLINE void ep_experts_gather(const struct mori_ep_experts_launch *launch,
				   struct mori_thread self,
				   struct experts_shared *shared __attribute__((unused)))
{
	MORI_GLOBAL const float *weights =
		(MORI_GLOBAL const float *)(launch->link.heap + launch->shape.weights);
	uint32_t row_bytes = launch->row_bytes, spans = mori_divide_up(row_bytes, MORI_COPY_SPAN);
	uint32_t items = launch->sizes[0] * spans, top_k = launch->shape.top_k,
		 waves = mori_waves(self);

	if (mori_word_load(&mori_sync_of(&launch->link)->failed))
		return;
	for (uint32_t item = self.block * waves + mori_wave(self); item < items;
	     item += self.blocks * waves) {
		uint32_t row = item / spans, start = item % spans * MORI_COPY_SPAN;
		uint32_t stop = MORI_MIN(start + MORI_COPY_SPAN, row_bytes);
		uint64_t local = 0;

		for (uint32_t slot = 0; slot < top_k; slot++)
			local |= (uint64_t)(experts_grouped_row(launch, row, slot) >= 0) << slot;
		MORI_NO_UNROLL
		for (uint32_t at = start + mori_lane(self) * MORI_PACK_BYTES; at < stop;
		     at += MORI_WAVE_BYTES) {
			struct mori_values total = { 0 };

			for (uint64_t left = local; left; left &= left - 1) {
				uint32_t slot = __builtin_ctzll(left);
				MORI_GLOBAL const char *from =
					launch->grouped +
					experts_grouped_row(launch, row, slot) * row_bytes;

				mori_accumulate(&total, launch->format, launch->fnuz,
						mori_load_some(from + at, row_bytes - at), true,
						weights[(uint64_t)row * top_k + slot]);
			}
			mori_store_some(launch->out + (uint64_t)row * row_bytes + at,
					mori_encode(launch->format, launch->fnuz, &total),
					row_bytes - at);
		}
	}
}

#endif
