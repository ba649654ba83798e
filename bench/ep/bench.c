/* A run from start to end: finding a size that fits, the work, and the ranks' common verdict. */
#include "bench/ep/bench.h"

#include <stdlib.h>

#include "bench/build_id.h"
#include "runtime/base/identity.h"
#include "runtime/base/log.h"
#include "runtime/shmem/shmem.h"

/* Of the free memory, what a size that we choose ourselves may take. */
#define DEFAULT_MEMORY_SHARE 0.5

struct device_report {
	uint64_t free_bytes;
	char pci[16];
	char machine[MORI_NODE_ID_SIZE];
	char build[MORI_BUILD_ID_SIZE];
};

static int query_device(const struct mori_ep_bench *bench, struct mori_gpu_info *info,
			struct device_report *report)
{
	struct mori_gpu *gpu;
	size_t bytes = 0;
	int err = mori_gpu_open(bench->shmem.device, bench->shmem.device_index, &gpu);

	if (err)
		return err;
	*info = *mori_gpu_info(gpu);
	err = mori_gpu_free_bytes(gpu, &bytes);
	report->free_bytes = bytes;
	MORI_COPY_TEXT(report->pci, info->pci);
	MORI_COPY_TEXT(report->build, mori_build_id);
	mori_node_id("", report->machine);
	mori_gpu_close(gpu);
	return err;
}

static bool same_machine(const struct device_report *a, const struct device_report *b)
{
	return !memcmp(a->machine, b->machine, sizeof(a->machine));
}

/* The library judges whether the ranks are spread evenly; here the first machine sets the size. */
static void find_nodes(struct mori_ep_bench *bench, struct mori_ep_outcome *outcome,
		       const struct device_report *all, int processes)
{
	int ranks = 0;

	for (int i = 0; i < processes; i++)
		ranks += same_machine(&all[i], &all[0]) * bench->local_ranks;
	if (!bench->plan.node_ranks)
		bench->plan.node_ranks = ranks;
	outcome->emulated = bench->plan.node_ranks < ranks;
}

/* The least free memory that any process can count on. The heap's size depends on it. */
static int compare_devices(struct mori_ep_bench *bench, struct mori_ep_outcome *outcome,
			   size_t *share)
{
	int processes = bench->plan.ranks / bench->local_ranks;
	struct device_report mine = { 0 }, all[MORI_MAX_RANKS];
	struct mori_bootstrap *bootstrap;
	struct mori_rendezvous rendezvous;
	double seconds = bench->shmem.timeout_seconds;
	int err = mori_read_seconds("MORI_BOOTSTRAP_TIMEOUT", &seconds);

	memcpy(&rendezvous, bench->shmem.id.bytes, sizeof(rendezvous));
	if (!err)
		err = mori_bootstrap_open(&rendezvous, bench->shmem.rank, processes, seconds,
					  &bootstrap);
	if (err)
		return err;
	err = query_device(bench, &outcome->device, &mine);
	err = mori_bootstrap_gather(bootstrap, "compare free memory", err, &mine, sizeof(mine),
				    all);
	mori_bootstrap_close(bootstrap);
	for (int i = 0; i < processes && !err; i++)
		if (memcmp(all[i].build, all[0].build, sizeof(mine.build)))
			err = mori_log_error(EPROTO,
					     "rank %d runs another build of mori than rank 0", i);
	if (!err)
		find_nodes(bench, outcome, all, processes);
	*share = SIZE_MAX;
	for (int i = processes - 1; i >= 0 && !err; i--) {
		int sharers = 1;

		for (int other = 0; other < processes; other++)
			sharers += other != i && same_machine(&all[i], &all[other]) &&
				   !memcmp(all[i].pci, all[other].pci, sizeof(all[i].pci));
		*share = MIN(*share, all[i].free_bytes / sharers);
		outcome->sharers = sharers * bench->local_ranks;
	}
	return err;
}

static int fit_in_memory(struct mori_ep_bench *bench, struct mori_ep_outcome *outcome, size_t share)
{
	struct mori_ep_plan *plan = &bench->plan;
	size_t needed;

	for (;; plan->config.max_tokens /= 2) {
		int err = mori_ep_plan_heap_bytes(plan, &outcome->heap_bytes);

		if (err)
			return err;
		outcome->rank_bytes = outcome->heap_bytes + mori_ep_member_bytes(plan);
		needed = outcome->rank_bytes * bench->local_ranks + 2 * mori_ep_copy_bytes(bench);
		if (!bench->tokens_may_shrink || needed <= share * DEFAULT_MEMORY_SHARE ||
		    plan->config.max_tokens == 1)
			break;
	}
	if (!bench->shmem.rank)
		bench->on_planned(bench, outcome);
	if (needed > share && bench->command != MORI_EP_PLAN)
		return mori_log_error(
			ENOMEM,
			"a process needs %zu MiB on %s, and can have %zu MiB; lower --max-tokens",
			needed >> 20, outcome->device.name, share >> 20);
	bench->shmem.ranks_per_node = plan->node_ranks;
	bench->shmem.heap_bytes = outcome->heap_bytes;
	return 0;
}

static int share_verdict(struct mori_ep_team *team, const struct mori_ep_bench *bench,
			 struct mori_ep_outcome *outcome)
{
	struct mori_ep_member *member = team->members;
	bool mine = *member->wrong, wrong[MORI_MAX_RANKS];
	char(*all)[sizeof(member->wrong)];
	const bool *first;
	int err;

	if (team->count == bench->plan.ranks)
		return 0;
	err = mori_shmem_host_gather(member->shmem, &mine, sizeof(mine), wrong);
	first = err ? NULL : memchr(wrong, true, bench->plan.ranks);
	if (!first)
		return err;
	all = calloc(bench->plan.ranks, sizeof(*all));
	if (!all)
		return mori_log_errno(ENOMEM, "gather the wrong data");
	err = mori_shmem_host_gather(member->shmem, member->wrong, sizeof(*all), all);
	if (!err)
		snprintf(outcome->wrong, sizeof(outcome->wrong), "%.255s", all[first - wrong]);
	free(all);
	return err;
}

static int run_with_delays(const struct mori_ep_bench *bench, struct mori_ep_team *team,
			   struct mori_ep_outcome *outcome)
{
	struct mori_ep_truth *truth =
		mori_ep_truth_create(&bench->plan, bench->plan.config.max_tokens, 0);
	bool overlap = bench->command == MORI_EP_OVERLAP;
	int err = truth ? 0 : -ENOMEM;

	for (int i = 0; i < team->count && !err; i++)
		err = mori_timer_open(&team->members[i].timer, team->members[i].gpu);
	if (!err)
		err = overlap ? mori_ep_bench_overlap(bench, team, truth, outcome)
			      : mori_ep_bench_record(bench, team, truth);
	if (!err && bench->verify)
		err = mori_ep_team_check(team, truth);
	outcome->has_overlap = overlap && !err;
	for (int i = 0; i < team->count; i++)
		mori_timer_close(&team->members[i].timer);
	mori_ep_truth_free(truth);
	return err;
}

static int work(struct mori_ep_bench *bench, struct mori_ep_team *team,
		struct mori_ep_outcome *outcome)
{
	int err = mori_ep_team_open(team, &bench->shmem, bench->local_ranks);

	outcome->network.size = sizeof(outcome->network);
	if (!err)
		err = mori_shmem_get_network(team->members[0].shmem, &outcome->network);
	bench->plan.rail_only = outcome->network.rail_only;
	if (!err)
		err = mori_ep_team_init(team, &bench->plan);
	if (!err && bench->command == MORI_EP_STRESS)
		err = mori_ep_team_stress(team, bench->rounds, bench->slow_rank);
	else if (!err && (bench->command == MORI_EP_OVERLAP || bench->command == MORI_EP_TRACE))
		err = run_with_delays(bench, team, outcome);
	else if (!err)
		err = mori_ep_bench_measure(bench, team, outcome);
	if (mori_ep_team_wrong(team))
		MORI_COPY_TEXT(outcome->wrong, mori_ep_team_wrong(team));
	return err ? err : share_verdict(team, bench, outcome);
}

int mori_ep_bench_run(struct mori_ep_bench *bench, struct mori_ep_outcome *outcome)
{
	struct mori_ep_team team = { 0 };
	size_t share = 0;
	int err;

	*outcome = (struct mori_ep_outcome){ 0 };
	err = compare_devices(bench, outcome, &share);
	if (!err)
		err = fit_in_memory(bench, outcome, share);
	if (!err && bench->command == MORI_EP_PLAN)
		return 0;
	if (!err)
		err = work(bench, &team, outcome);
	if (err)
		MORI_COPY_TEXT(outcome->error, *team.error ? team.error : mori_last_error());
	outcome->verified =
		!err && !*outcome->wrong && (bench->verify || bench->command == MORI_EP_STRESS);
	mori_ep_team_close(&team);
	return err;
}
