/* A heap of 6 GiB in MRs of 2 GiB. Only the pages around their edges are touched. */
#include <stdlib.h>

#include "runtime/base/env.h"
#include "runtime/ep/ep.h"
#include "runtime/proxy/state.h"
#include "tests/ep/harness.h"

#define RANKS 4
#define MR_BYTES ((size_t)2 << 30)
#define HEAP_BYTES (3 * MR_BYTES)
#define COPY_BYTES 200001
/* Less than a staging slot, so that an edge falls in each. */
#define STEP 4096

static size_t filler_bytes;

/* Sources, targets and the heap's last bytes each lie across an edge in turn, at odd addresses. */
static void copy_across_edges(struct mori_ep_member *member)
{
	static const size_t places[] = { MR_BYTES - 1001, 2 * MR_BYTES - 70003,
					 HEAP_BYTES - COPY_BYTES };
	struct mori_shmem *shmem = member->shmem;
	uint8_t *heap = (uint8_t *)shmem->view.link.heap, *seen;
	uint8_t *own = test_read(member->gpu, heap + places[0], COPY_BYTES);
	int far = member->rank ^ 2;
	void *all;

	OK(mori_shmem_malloc(shmem, HEAP_BYTES - MORI_SHMEM_RESERVED, 0, &all));
	for (int turn = 0; turn < 3; turn++) {
		uint8_t *from = heap + places[turn], *to = heap + places[(turn + 1) % 3],
			*back = heap + places[(turn + 2) % 3];

		for (size_t at = 0; at < COPY_BYTES; at++)
			own[at] = mori_ep_mix(member->rank + RANKS * turn, at);
		OK(mori_gpu_copy(member->gpu, from, own, COPY_BYTES));
		OK(mori_shmem_host_barrier(shmem));
		OK(mori_shmem_put(shmem, to, from, COPY_BYTES, far, member->stream));
		OK(mori_shmem_synchronize(shmem, member->stream));
		OK(mori_shmem_get(shmem, back, to, COPY_BYTES, far, member->stream));
		OK(mori_shmem_synchronize(shmem, member->stream));
		OK(mori_shmem_host_barrier(shmem));
		CHECK(!memcmp(test_read(member->gpu, back, COPY_BYTES), own, COPY_BYTES));
		seen = test_read(member->gpu, to, COPY_BYTES);
		for (size_t at = 0; at < COPY_BYTES; at++)
			EQUAL(seen[at], (uint8_t)mori_ep_mix(far + RANKS * turn, at));
	}
	OK(mori_shmem_free(shmem, all));
}

/* The next handle then starts right after it. */
static void move_filler(struct mori_ep_member *member)
{
	void *filler = member->shmem->view.link.heap + MORI_SHMEM_RESERVED;

	if (member->ep) {
		mori_ep_member_release(member);
		OK(mori_shmem_free(member->shmem, filler));
	}
	OK(mori_shmem_malloc(member->shmem, filler_bytes, 0, &filler));
}

/* The edge at 4 GiB passes through the whole handle. Odd and even calls use different buffers. */
static void exchange_across_an_edge(struct mori_ep_team *team, const struct mori_ep_plan *plan)
{
	struct mori_ep_truth *truths[] = { test_truth(plan, 12, 0), test_truth(plan, 12, 1) };
	size_t bytes;

	OK(mori_ep_plan_heap_bytes(plan, &bytes));
	for (size_t before = 0; before < bytes; before += STEP) {
		filler_bytes = 2 * MR_BYTES - MORI_SHMEM_RESERVED - before;
		test_each(team, move_filler);
		OK(mori_ep_team_init(team, plan));
		EQUAL(team->members[0].ep->link.sync, 2 * MR_BYTES - before);
		for (size_t i = 0; i < ARRAY_SIZE(truths); i++)
			OK(mori_ep_team_round(team, truths[i], true, true));
	}
}

static void use_a_large_heap(void)
{
	struct mori_ep_team *team;
	struct mori_ep_plan plan;

	test_node_ranks = 2;
	team = test_start(RANKS, HEAP_BYTES, 0);
	plan = test_plan(RANKS);
	test_node_ranks = 0;
	/* The fourth holds what the proxy adds to the heap. */
	EQUAL(team->members[0].shmem->network.proxy->heap_mrs.count, 4);
	test_each(team, copy_across_edges);
	plan.pattern = MORI_EP_SPREAD;
	exchange_across_an_edge(team, &plan);
	plan.config.mask_late_ranks = 1;
	exchange_across_an_edge(team, &plan);
	test_stop(team);
}

static void a_large_heap_works_on_a_nic_with_smaller_mrs(void)
{
	size_t saved = test_hostile_max_mr_size;

	test_hostile = true;
	test_hostile_max_mr_size = MR_BYTES;
	use_a_large_heap();
	test_hostile_max_mr_size = saved;
	test_hostile = false;
}

static void a_large_heap_works_over_tcp_with_a_limit_on_mrs(void)
{
	setenv("MORI_IO_MAX_REGION_BYTES", "2G", 1);
	use_a_large_heap();
	unsetenv("MORI_IO_MAX_REGION_BYTES");
}

const char *test_why_not_large(void)
{
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
	return "a sanitizer would shadow 24 GiB";
#else
	if (test_device != MORI_DEVICE_CPU)
		return "only the CPU's heaps take no memory until they are touched";
	return mori_env_text("MORI_TEST_FULL") ? NULL : "slow: run with --full";
#endif
}

const struct test large_tests[] = {
	TEST_ROW(a_large_heap_works_on_a_nic_with_smaller_mrs),
	TEST_ROW(a_large_heap_works_over_tcp_with_a_limit_on_mrs),
	{ 0 },
};
