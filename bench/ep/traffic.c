/* Traffic between and within nodes: as the proxies count it, and as the routing predicts. */
#include "bench/ep/bench.h"

/* The mean over all ranks of the bytes that their proxies have sent so far. */
static int count_sent(struct mori_ep_team *team, double *bytes)
{
	int err = 0;

	*bytes = 0;
	for (int i = 0; i < team->count && !err; i++) {
		struct mori_shmem_network network = { sizeof(network) };
		struct mori_ep_member *member = &team->members[i];

		err = mori_shmem_quiet(member->shmem, member->stream);
		if (!err)
			err = mori_shmem_synchronize(member->shmem, member->stream);
		if (!err)
			err = mori_shmem_get_network(member->shmem, &network);
		*bytes += (double)network.put_bytes / team->count;
	}
	return err ? err : mori_ep_team_average(team, bytes, 1);
}

/*
 * A token crosses once for each other node, or on the direct path for each rank there. A row uses a
 * node's links unless it is for the rank that brings it there: its source, its relay, or its owner.
 */
static void count_rows(const struct mori_ep_truth *truth, double *between, double *within)
{
	const struct mori_ep_plan *plan = truth->plan;
	int size = plan->node_ranks;

	*between = *within = 0;
	for (int origin = 0; origin < plan->ranks * plan->config.max_tokens; origin++) {
		int32_t owners[MORI_EP_MOST_OWNERS];
		int source = origin / plan->config.max_tokens, previous = -1;
		int count = mori_ep_truth_owners(truth, origin, owners);

		for (int i = 0; i < count; i++) {
			int rank = owners[i] / mori_ep_rank_owners(plan);
			bool remote = rank / size != source / size;
			int bringer =
				remote && truth->direct ? rank : rank / size * size + source % size;

			*between += remote && bringer != previous;
			*within += rank != bringer;
			previous = bringer;
		}
	}
	*between /= plan->ranks;
	*within /= plan->ranks;
}

int mori_ep_count_traffic(struct mori_ep_team *team, const struct mori_ep_truth *truth,
			  struct mori_ep_figures *figures)
{
	const struct mori_ep_plan *plan = truth->plan;
	const size_t row_bytes[] = { mori_ep_row_bytes(plan), mori_ep_result_bytes(plan) };
	double before, after, between, within;
	int err = count_sent(team, &before);

	count_rows(truth, &between, &within);
	for (int phase = 0; phase < MORI_EP_PHASES && !err; phase++) {
		err = mori_ep_team_run(team, phase, true);
		if (!err)
			err = count_sent(team, &after);
		if (err)
			break;
		figures->phases[phase].network_bytes = after - before;
		figures->phases[phase].network_rows = between;
		figures->phases[phase].in_node_bytes = within * row_bytes[phase];
		before = after;
	}
	return err;
}
