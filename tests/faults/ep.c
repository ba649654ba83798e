/* Rounds in which every token goes to every rank. After a failure, all make new handles. */
#include "tests/faults/faults.h"

static struct mori_ep_config config;
static struct mori_ep_buffers buffers;
static size_t row_bytes;
static int32_t *ids;
static float *rows, *answers, *out;

static void settle_config(void)
{
	static const int tokens[] = { 2, 64, 600 }, hidden[] = { 64, 2048, 7168 };
	const struct plan *plan = &board->plan;

	config = (struct mori_ep_config){ sizeof(config),
					  tokens[plan->size],
					  hidden[plan->size],
					  .local_experts = 1,
					  .top_k = plan->workers,
					  .dispatch_dtype = MORI_DTYPE_F32,
					  .combine_dtype = MORI_DTYPE_F32,
					  .combine_modes = plan->external ? MORI_EP_EXTERNAL_ONLY
									  : MORI_EP_ZERO_COPY_ONLY,
					  .mode = plan->mode,
					  .timeout_seconds = plan->timeout,
					  .mask_late_ranks = plan->job == MASKING_EP,
					  .path = plan->path };
	row_bytes = config.hidden * sizeof(float);
}

size_t ep_heap_bytes(void)
{
	size_t bytes = 0;

	settle_config();
	STAGE(mori_ep_heap_bytes_across(&config, board->plan.workers, board->plan.per_node,
					&bytes));
	return bytes;
}

const struct mori_ep_config *ep_config(void)
{
	return &config;
}

/* Rank r answers with this times 2 to the r, so a sum tells whose answers it has. */
static float term_of(int origin, uint64_t round, int column)
{
	return (float)(1 + (round * 31 + origin * 7 + column) % 65521);
}

unsigned ep_mask(struct mori_ep *ep)
{
	uint8_t masked[MOST_WORKERS] = { 0 };
	unsigned mask = 0;

	mori_ep_get_mask(ep, masked, sizeof(masked));
	for (int peer = 0; peer < board->plan.workers; peer++)
		mask |= (unsigned)masked[peer] << peer;
	return mask;
}

/* The masks are this rank's, before and after the call. A rank masked in it may count or not. */
static void judge_and_answer(int rank, uint64_t round, unsigned before, unsigned after)
{
	float *results = board->plan.external ? answers : buffers.results;
	int tokens = config.max_tokens, count = 0;

	for (int origin = 0; origin < board->plan.workers * tokens; origin++) {
		float *answer = results + (size_t)count * config.hidden;
		const char *differs;

		if (count == *buffers.count || buffers.origins[count] != origin) {
			if (!(after >> origin / tokens & 1))
				wrong("rank %d: dispatch gave 0, and lacks token %d of rank %d",
				      rank, origin % tokens, origin / tokens);
			continue;
		}
		if (before >> origin / tokens & 1)
			wrong("rank %d: dispatch gave a row of rank %d, which was masked", rank,
			      origin / tokens);
		differs = payload_differs((char *)buffers.rows + count++ * row_bytes, row_bytes,
					  origin / tokens, round,
					  origin % tokens * row_bytes / sizeof(uint64_t));
		if (differs)
			wrong("stale rows: rank %d: dispatch gave 0, and %s", rank, differs);
		for (int i = 0; i < config.hidden; i++)
			answer[i] = term_of(origin, round, i) * (float)(1 << rank);
	}
	if (count != *buffers.count)
		wrong("rank %d: dispatch gave 0, with %d rows too many", rank,
		      *buffers.count - count);
}

static void judge_sums(int rank, uint64_t round, unsigned before, unsigned after)
{
	unsigned all = (1u << board->plan.workers) - 1;

	for (int token = 0; token < config.max_tokens; token++) {
		const float *sums = out + (size_t)token * config.hidden;
		int origin = rank * config.max_tokens + token;
		unsigned ranks = all & ~after;

		for (unsigned more = 1; more <= all; more++)
			if (!(more & ~(after & ~before)) &&
			    sums[0] == term_of(origin, round, 0) * (float)((all & ~after) | more))
				ranks |= more;
		for (int i = 0; i < config.hidden; i++)
			if (sums[i] != term_of(origin, round, i) * (float)ranks)
				wrong("stale rows: rank %d: combine gave 0, and %g times a term in column %d of token %d, with the mask %#x",
				      rank, sums[i] / term_of(origin, round, i), i, token, after);
	}
}

static void make_arrays(void)
{
	size_t slots = (size_t)config.max_tokens * config.top_k;

	ids = shared_zeros(slots * sizeof(*ids));
	rows = shared_zeros(config.max_tokens * row_bytes);
	answers = shared_zeros(slots * row_bytes);
	out = shared_zeros(config.max_tokens * row_bytes);
	for (size_t slot = 0; slot < slots; slot++)
		ids[slot] = (int32_t)(slot % config.top_k);
}

int ep_round(struct mori_ep *ep, int rank, uint64_t round, unsigned heard)
{
	struct mori_ep_dispatch_args dispatch = { sizeof(dispatch), config.max_tokens };
	struct mori_ep_combine_args combine = { sizeof(combine), config.max_tokens };
	unsigned before = ep_mask(ep), between;
	int err;

	if (!ids)
		make_arrays();
	buffers.size = sizeof(buffers);
	STAGE(mori_ep_get_buffers(ep, &buffers));
	dispatch.rows = rows;
	dispatch.ids = ids;
	combine.flags = board->plan.external ? 0 : MORI_EP_ZERO_COPY;
	combine.rows = board->plan.external ? answers : NULL;
	combine.out = out;
	payload_fill(rows, config.max_tokens * row_bytes, rank, round, 0);
	err = mori_ep_dispatch(ep, &dispatch, NULL);
	if (err || (err = mori_ep_synchronize(ep, NULL)))
		return err;
	between = ep_mask(ep);
	judge_and_answer(rank, round, before & ~heard, between);
	err = mori_ep_combine(ep, &combine, NULL);
	if (err || (err = mori_ep_synchronize(ep, NULL)))
		return err;
	judge_sums(rank, round, (before | between) & ~heard, ep_mask(ep));
	return 0;
}

int ep_run(struct mori_shmem *shmem, int rank)
{
	struct worker *self = &board->workers[rank];

	for (;;) {
		struct mori_ep *ep = NULL;
		int err = agree_on_round(shmem, rank);

		if (err || (err = mori_ep_create(shmem, &config, &ep)))
			return err;
		for (; !ep_round(ep, rank, self->round++, 0); worker_rest(rank))
			self->good++;
		note_failure(rank, mori_last_error());
		mori_ep_destroy(ep);
	}
}
