/* An application's kernels, which use the device calls; and the inner loops of dispatch and
 * combine. */
#include "tests/ep/kernels.h"

#include "kernels/reduce/send.h"
#include "kernels/reduce/sum.h"
#include "kernels/shmem.h"

MORI_INLINE uint64_t ring_word(uint32_t rank, uint32_t lap, uint32_t index)
{
	return (uint64_t)rank << 40 | lap << 20 | index;
}

MORI_INLINE void ring_check(const struct mori_shmem_view *view, MORI_GLOBAL struct ring *ring,
			    MORI_GLOBAL const uint64_t *words, uint32_t rank, uint32_t lap,
			    struct mori_thread self)
{
	for (uint32_t i = self.index; i < RING_WORDS; i += self.threads)
		if (words[i] != ring_word(rank, lap, i))
			mori_dev_atomic(view, &ring->mistakes, MORI_OP_ADD, 1, 0, view->link.rank);
}

/*
 * Each lap, a thread, a wave or the block sends to the next rank, which checks it after the signal.
 */
MORI_INLINE void ring_laps(const struct ring_launch *launch, struct mori_thread self,
			   struct mori_crew *crew)
{
	const struct mori_shmem_view view = mori_dev_view(launch->view);
	MORI_GLOBAL struct ring *ring = launch->ring;
	uint32_t rank = view.link.rank, next = (rank + 1) % view.link.ranks;

	if (launch->stray_peer)
		mori_dev_put(&view, ring->inbox, ring->outbox, 8, launch->stray_peer, MORI_BLOCK,
			     self);
	for (uint32_t lap = 1; lap <= launch->laps; lap++) {
		enum mori_scope scope = (enum mori_scope)(lap % 3);

		for (uint32_t i = self.index; i < RING_WORDS; i += self.threads)
			ring->outbox[i] = ring_word(rank, lap, i);
		mori_block_sync();
		if (self.index < mori_scope_size(scope, self))
			mori_dev_put_signal(&view, ring->inbox, ring->outbox, sizeof(ring->inbox),
					    &ring->signal, MORI_OP_ADD, 1, next, scope, self);
		if (self.index == 0) {
			mori_dev_atomic(&view, &ring->tickets, MORI_OP_ADD, 1, 0, 0);
			mori_dev_wait(&view, &ring->signal, MORI_GE, lap);
		}
		mori_block_sync();
		ring_check(&view, ring, ring->inbox, (rank + view.link.ranks - 1) % view.link.ranks,
			   lap, self);
		mori_dev_barrier(&view, crew, self);
		mori_dev_get(&view, ring->fetched, ring->outbox, sizeof(ring->outbox), next,
			     MORI_BLOCK, self);
		ring_check(&view, ring, ring->fetched, next, lap, self);
		mori_dev_barrier(&view, crew, self);
	}
}

MORI_INLINE uint32_t rounds_rows(const struct rounds_launch *launch, uint32_t round,
				 uint32_t poster)
{
	return ((round * ROUNDS_THREADS + poster) * 2654435761u | 1) & launch->rows;
}

/* Posters 0 to 3 are lanes of one wave, and the next four are in another. */
MORI_INLINE uint32_t rounds_poster(struct mori_thread self)
{
	return self.threads < ROUNDS_THREADS
		       ? self.index
		       : self.index % 4 | self.index / 64 << 2 | self.index % 64 / 4 << 3;
}

/* Each block swaps words with the other rank's, by the channel's own calls. */
MORI_INLINE void swap_rounds(const struct rounds_launch *launch, struct mori_thread self,
			     struct mori_crew *crew __attribute__((unused)))
{
	const struct mori_shmem_view view = mori_dev_view(launch->view);
	const struct mori_link *link = &view.link;
	MORI_GLOBAL struct rounds *own = &launch->blocks[self.block];
	uint32_t peer = !link->rank, poster = rounds_poster(self);
	uint64_t requests = !self.index * launch->rounds, mistakes = 0, ticks = 0;
	bool posts = poster < launch->posters;

	for (uint32_t round = 1; round <= launch->rounds; round++) {
		MORI_GLOBAL uint64_t *in = own->inbox[round % 2][poster],
				     *out = own->outbox[round % 2][poster];
		uint32_t rows = posts ? rounds_rows(launch, round, poster) : 0;
		uint64_t start;

		for (uint32_t i = 0; posts && i < ROUNDS_ROWS; i++)
			out[i] = ring_word(link->rank, round, poster * ROUNDS_ROWS + i);
		mori_block_sync();
		start = mori_clock();
		mori_channel_put_rows(link, peer, mori_heap_offset(link, in),
				      mori_heap_offset(link, out), sizeof(*in), rows);
		requests += __builtin_popcount(rows & ~(rows << 1));
		mori_block_sync();
		if (self.index == 0) {
			mori_channel_signal(link, peer, mori_heap_offset(link, &own->signal),
					    round);
			ticks += mori_clock() - start;
			mori_dev_wait(&view, &own->signal, MORI_GE, round);
		}
		mori_block_sync();
		for (uint32_t i = 0; posts && i < ROUNDS_ROWS; i++)
			mistakes += (in[i] == ring_word(peer, round, poster * ROUNDS_ROWS + i)) !=
				    (rows >> i & 1);
	}
	mori_atomic_add(&own->requests, requests);
	mori_atomic_add(&own->mistakes, mistakes);
	mori_atomic_add(&own->posting_ticks, ticks);
}

MORI_INLINE void record_phases(const struct phases_launch *launch, struct mori_thread self,
			       struct mori_tracer *tracer)
{
	const struct mori_shmem_view view = mori_dev_view(launch->view);

	if (self.index == 0)
		mori_trace_load(tracer, &view.link);
	mori_block_sync();
	mori_trace_enter(tracer, self, launch->whole);
	mori_trace_step(tracer, self, launch->load);
	if (self.block == 1)
		mori_trace_mark(tracer, self, launch->miss, MORI_MARK_INSTANT);
	mori_trace_step(tracer, self, launch->store);
	mori_trace_leave(tracer, self, launch->whole);
}

struct span_lists {
	MORI_GLOBAL char *rows[MOST_ROWS], *scales[MOST_ROWS];
	float weights[MOST_ROWS];
};

/* Returns whether the rows are aligned. */
MORI_INLINE bool list_rows(const struct spans_launch *launch, struct mori_thread self,
			   struct span_lists *lists)
{
	for (uint32_t i = self.index; i < launch->count; i += self.threads) {
		lists->rows[i] = launch->many.first + i * launch->many.distance;
		lists->scales[i] = launch->scales.first
					   ? launch->scales.first + i * launch->scales.distance
					   : 0;
		lists->weights[i] = launch->weights ? launch->weights[i] : 0;
	}
	mori_block_sync();
	return ((uint64_t)launch->many.first | launch->many.distance) % 16 == 0;
}

MORI_INLINE void send_spans(const struct spans_launch *launch, struct mori_thread self,
			    struct span_lists *lists)
{
	struct mori_targets to = { lists->rows,
				   launch->scales.first ? lists->scales : 0,
				   launch->count,
				   0,
				   launch->scale_stride,
				   launch->streaming,
				   list_rows(launch, self, lists) };
	uint32_t span = 2 * MORI_COPY_SPAN;

	for (uint32_t i = self.block * mori_waves(self) + mori_wave(self);
	     i * span < launch->row_bytes; i += self.blocks * mori_waves(self)) {
		to.turn = (i + 1) % to.count;
		mori_send_span(launch->to, &to, launch->row, i * span,
			       MORI_MIN(i * span + span, launch->row_bytes), mori_lane(self));
	}
}

MORI_INLINE void sum_spans(const struct spans_launch *launch, struct mori_thread self,
			   struct span_lists *lists)
{
	const struct mori_sum sum = { launch->format,
				      launch->fnuz,
				      launch->from,
				      launch->to,
				      (MORI_GLOBAL const char *const *)lists->rows,
				      launch->weights ? lists->weights : 0,
				      launch->count,
				      list_rows(launch, self, lists),
				      launch->streaming };
	uint32_t span = 2 * MORI_SUM_SPAN;

	for (uint32_t i = self.block * mori_waves(self) + mori_wave(self);
	     i * span < launch->row_bytes; i += self.blocks * mori_waves(self))
		mori_sum_span(&sum, launch->row, launch->row_bytes, i * span,
			      MORI_MIN(i * span + span, launch->row_bytes), mori_lane(self));
}

#define SPAN_KERNELS(X)                                                                            \
	X(test_k_send, send_spans, struct spans_launch, struct span_lists)                         \
	X(test_k_sum, sum_spans, struct spans_launch, struct span_lists)
#define KERNELS(X)                                                                                 \
	X(test_k_ring, ring_laps, struct ring_launch, struct mori_crew)                            \
	X(test_k_rounds, swap_rounds, struct rounds_launch, struct mori_crew)                      \
	SPAN_KERNELS(X)                                                                            \
	X(test_k_phases, record_phases, struct phases_launch, struct mori_tracer)
MORI_PROGRAM(KERNELS)
