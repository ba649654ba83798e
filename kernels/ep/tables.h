/* Tables about a batch, before and after its dispatch. These kernels involve no other rank. */
#ifndef MORI_KERNELS_EP_TABLES_H
#define MORI_KERNELS_EP_TABLES_H

#include "kernels/ep/call.h"
#include "kernels/reduce/sum.h"

struct tables_shared {
	uint32_t counts[MORI_EP_TALLY_WORDS];
};

/* Declares @i, and shares the numbers below @count among the launch's threads. */
#define TABLES_EACH(self, i, count)                                                                \
	MORI_NO_UNROLL                                                                             \
	for (uint64_t i = (self).block * (self).threads + (self).index; (i) < (count);             \
	     (i) += (self).blocks * (self).threads)

/* Ends in a barrier. */
MORI_INLINE void tables_clear(struct tables_shared *shared, uint32_t words, struct mori_thread self)
{
	for (uint32_t i = self.index; i < words; i += self.threads)
		shared->counts[i] = 0;
	mori_block_sync();
}

/* Counts the tokens for each of @parts equal runs of experts, and marks them in @marks if given. */
MORI_INLINE void tables_tally_parts(const struct mori_ep_tally_launch *launch, uint32_t parts,
				    uint32_t *counts, MORI_GLOBAL uint8_t *marks,
				    struct mori_thread self)
{
	uint32_t experts = launch->experts / parts;

	TABLES_EACH(self, i, launch->tokens * parts) {
		uint32_t token = (uint32_t)i / parts, part = (uint32_t)i % parts;
		bool named = false;

		for (uint32_t slot = 0; slot < launch->top_k; slot++)
			named |= ep_load_id(launch->ids, launch->wide_ids,
					    token * launch->top_k + slot) -
					 part * experts <
				 experts;
		if (named)
			mori_shared_add(&counts[part], 1);
		if (marks)
			marks[i] = named;
	}
}

MORI_INLINE void ep_tally(const struct mori_ep_tally_launch *launch, struct mori_thread self,
			  struct tables_shared *shared)
{
	uint32_t pairs = mori_divide_up(launch->experts + launch->ranks + launch->nodes, 2);
	uint32_t *counts = shared->counts;

	tables_clear(shared, 2 * pairs, self);
	TABLES_EACH(self, i, launch->tokens * launch->top_k) {
		uint32_t id = ep_load_id(launch->ids, launch->wide_ids, i);

		if (id < launch->experts)
			mori_shared_add(&counts[id], 1);
	}
	tables_tally_parts(launch, launch->ranks, counts + launch->experts, launch->in_rank, self);
	tables_tally_parts(launch, launch->nodes, counts + launch->experts + launch->ranks, 0,
			   self);
	mori_block_sync();
	for (uint32_t i = self.index; i < pairs; i += self.threads)
		mori_atomic_add(&launch->counts[i],
				(uint64_t)counts[2 * i + 1] << 32 | counts[2 * i]);
}

/* In the flat layout, an entry's bucket is a rank. */
MORI_INLINE void tables_compare_ranks(const struct mori_ep_export_launch *launch,
				      struct mori_thread self)
{
	const struct mori_ep_shape *shape = &launch->shape;
	MORI_GLOBAL const struct mori_ep_entry *entries =
		(MORI_GLOBAL const struct mori_ep_entry *)(launch->routes + shape->routes.entries);

	TABLES_EACH(self, i, launch->routes[MORI_EP_TOKENS_SENT] * shape->ranks) {
		uint32_t token = (uint32_t)i / shape->ranks, rank = (uint32_t)i % shape->ranks;
		bool went = false;

		for (uint32_t slot = 0; slot < shape->fanout; slot++)
			went |= entries[token * shape->fanout + slot].place >> shape->token_bits ==
				rank;
		if (went != !!launch->in_rank[i])
			launch->report->misrouted = 1;
	}
}

MORI_INLINE void tables_copy(const struct mori_ep_export_launch *launch, MORI_GLOBAL char *to,
			     uint64_t array, uint64_t bytes, struct mori_thread self)
{
	if (to)
		mori_copy(to, launch->link.heap + array, bytes,
			  self.block * self.threads + self.index, self.blocks * self.threads,
			  false);
}

MORI_INLINE void ep_export(const struct mori_ep_export_launch *launch, struct mori_thread self,
			   struct tables_shared *shared)
{
	const struct mori_ep_shape *shape = &launch->shape;
	MORI_GLOBAL const int32_t *ids =
		(MORI_GLOBAL const int32_t *)(launch->link.heap + shape->ids);
	MORI_GLOBAL const float *weights =
		(MORI_GLOBAL const float *)(launch->link.heap + shape->weights);
	uint32_t count = launch->routes[MORI_EP_ROWS_RECEIVED], experts = shape->local_experts;
	uint64_t rows = MORI_MIN(count, launch->room);

	tables_clear(shared, experts, self);
	TABLES_EACH(self, i, (launch->pads ? launch->room : rows) * shape->top_k) {
		bool came = i < rows * shape->top_k;
		uint32_t expert = ep_local_expert(shape, launch->link.rank, came ? ids[i] : -1);
		float weight = came ? weights[i] : 0;

		if (expert < experts)
			mori_shared_add(&shared->counts[expert], 1);
		if (launch->ids)
			launch->ids[i] = expert < experts ? (int64_t)expert : -1;
		if (launch->weights)
			launch->weights[i] = expert < experts ? weight : 0;
	}
	tables_copy(launch, launch->origins, shape->origins, rows * sizeof(int32_t), self);
	tables_copy(launch, launch->scales, shape->scales, rows * shape->scale_bytes, self);
	tables_copy(launch, launch->rows, shape->rows, rows * launch->row_bytes, self);
	if (launch->in_rank)
		tables_compare_ranks(launch, self);
	mori_block_sync();
	for (uint32_t i = self.index; i < experts; i += self.threads)
		launch->report->slots[self.block * experts + i] = shared->counts[i];
	if (self.block || self.index)
		return;
	launch->report->rows = rows;
	if (count > rows)
		launch->report->overflow = count;
}

/* A notice counts, though no call has acted on it yet. */
MORI_INLINE void ep_mark_masked(const struct mori_ep_mark_launch *launch, struct mori_thread self,
				uint32_t *shared __attribute__((unused)))
{
	const struct mori_link *link = &launch->link;
	MORI_GLOBAL uint64_t *notices = (MORI_GLOBAL uint64_t *)(link->heap + launch->evictions);

	TABLES_EACH(self, rank, link->ranks)
		if (mori_rank_set_poll(&link->report->masked, rank) ||
		    mori_flag_load(&notices[rank]) ||
		    (rank == link->rank && mori_word_load(&mori_sync_of(link)->failed)))
			launch->masked[rank] = 1;
}

#endif
