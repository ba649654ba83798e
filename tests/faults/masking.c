/* A rank that masks late ranks. Between rounds, it takes the driver's orders. */
#include "tests/faults/faults.h"

#define GAP_BYTES 5000

static struct masking *masking;
static struct mori_shmem *shmem;
static struct mori_ep *ep;
static int rank, life, last_order;

static bool is_current(void)
{
	return board->workers[rank].life == life;
}

/*
 * With relays, the sources on a lost relay's rail and the ranks of its node lose each other. If it
 * is the only victim, that ends before the job has @settled.
 */
static unsigned maskable_ranks(bool settled)
{
	const struct plan *plan = &board->plan;
	unsigned victims = masking->victims, ranks = victims;
	int size = plan->per_node;

	if (victims >> rank & 1)
		return ~0u;
	if (settled && __builtin_popcount(victims) == 1)
		return victims;
	for (int relay = 0; relay < plan->workers && plan_has_relays(plan); relay++) {
		for (int peer = 0; peer < plan->workers && victims >> relay & 1; peer++)
			if (peer / size != rank / size &&
			    ((rank % size == relay % size && peer / size == relay / size) ||
			     (peer % size == relay % size && rank / size == relay / size)))
				ranks |= 1u << peer;
	}
	return ranks;
}

/* A rank that is masked only for its relay may still send rows, and answer. */
static unsigned heard_ranks(void)
{
	if (!plan_has_relays(&board->plan))
		return 0;
	if (!is_current() || masking->victims >> rank & 1)
		return ~0u;
	return ~masking->victims;
}

static void take_round(uint64_t round)
{
	int64_t limit = mori_deadline_in(MIN(board->plan.timeout, AT_ONCE_SECONDS));
	struct worker *self = &board->workers[rank];
	bool settled = masking->settled;
	int err = ep_round(ep, rank, round, heard_ranks());
	unsigned mask = ep_mask(ep);

	/* A predecessor that wakes may fail in any way. Only its harm to others is judged. */
	if (!is_current()) {
		if (err)
			_exit(0);
		return;
	}
	if (err && (err != -ECONNABORTED || !(masking->victims >> rank & 1)))
		wrong("rank %d, which is %s, has failed with %d: %s", rank,
		      masking->victims >> rank & 1 ? "cut off" : "healthy", err, mori_last_error());
	if (err) {
		note_failure(rank, mori_last_error());
		self->is_out = true;
		return;
	}
	if (mask & ~maskable_ranks(settled && masking->settled))
		wrong("rank %d has the mask %#x, though only ranks %#x were harmed", rank, mask,
		      masking->victims);
	if (settled && masking->settled && !(masking->victims >> rank & 1) &&
	    mori_deadline_passed(limit))
		wrong("rank %d was held up, long after it had masked ranks %#x", rank, mask);
	self->mask = mask;
	self->good++;
}

/* While the driver holds the gate, ranks catch up with the latest round and start no later one. */
static bool may_start(uint64_t round)
{
	uint64_t gate = masking->gate;

	while (round > gate >> 1) {
		if (gate & GATE_HELD)
			return false;
		if (atomic_compare_exchange_weak(&masking->gate, &gate, round << 1))
			break;
	}
	return true;
}

static void expect(const char *call, int err, int expected)
{
	if (err != expected)
		wrong("rank %d: %s gave %d, and not %d: %s", rank, call, err, expected,
		      mori_last_error());
}

static int init(const struct mori_shmem_id *id)
{
	const struct plan *plan = &board->plan;
	struct mori_shmem_config config = {
		sizeof(config),
		*id,
		rank,
		plan->workers,
		MORI_DEVICE_CPU,
		.heap_bytes = ep_heap_bytes() + 2 * GAP_BYTES,
		.timeout_seconds = MAX(plan->timeout, JOB_SECONDS),
		.replacement = life > 0,
	};

	return mori_shmem_init(&config, &shmem);
}

/* The handle lies behind a gap, of which a replacement knows nothing. */
static void start_job(void)
{
	void *gap;

	STAGE(init(&board->id) || mori_shmem_malloc(shmem, GAP_BYTES, 0, &gap) ||
	      mori_ep_create(shmem, ep_config(), &ep) || mori_shmem_free(shmem, gap));
}

static int take_place(const struct order *order)
{
	struct mori_ep_config other = *ep_config();
	int err = init(&order->id);

	if (err)
		return err;
	other.local_experts++;
	expect("a handle with other experts", mori_ep_create(shmem, &other, &ep), -EINVAL);
	expect("the repeated mori_ep_create()", mori_ep_create(shmem, ep_config(), &ep), 0);
	return 0;
}

static int replace(const struct order *order)
{
	int ranks[MOST_WORKERS];
	struct mori_shmem_replacement replacement = { sizeof(replacement), order->id, ranks,
						      .timeout_seconds = order->seconds };

	for (int i = 0; i < board->plan.workers; i++)
		if (order->replaced >> i & 1)
			ranks[replacement.count++] = i;
	return mori_shmem_replace(shmem, &replacement);
}

/* Returns whether all ranks start afresh. */
static bool obey(const struct order *order)
{
	if (order->replaced)
		expect("the replacement", shmem ? replace(order) : take_place(order),
		       order->result);
	if (order->result)
		return false;
	expect("mori_ep_clear_mask()", mori_ep_clear_mask(ep), 0);
	expect("a barrier", mori_shmem_barrier(shmem, NULL), 0);
	expect("the barrier's status", mori_shmem_synchronize(shmem, NULL), 0);
	if (ep_mask(ep))
		wrong("rank %d still has the mask %#x", rank, ep_mask(ep));
	board->workers[rank].mask = 0;
	board->workers[rank].is_out = false;
	return true;
}

void masking_main(int worker)
{
	struct worker *self = &board->workers[worker];
	uint64_t round = 1;

	masking = &board->masking;
	rank = worker;
	life = self->life;
	last_order = self->obeyed;
	setenv("MORI_SHMEM_TRANSPORT", "tcp", 1);
	setenv("MORI_BOOTSTRAP_TIMEOUT", "30", 1);
	setenv("MORI_ENABLE_RAIL_ONLY", board->plan.rail_only ? "1" : "0", 1);
	if (!life)
		start_job();
	for (;;) {
		if (!is_current() || (ep && !self->is_out && may_start(round))) {
			take_round(round++);
			worker_rest(rank);
			continue;
		}
		self->round = round;
		if (masking->orders == last_order) {
			usleep(1000);
			continue;
		}
		last_order = masking->orders;
		if (obey(&masking->order))
			round = masking->order.round;
		self->obeyed = last_order;
	}
}
