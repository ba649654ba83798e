/* The report for people. */
#include "bench/ep/bench.h"

#include "runtime/base/util.h"

#define MIB 1048576.0

const char *const mori_ep_pattern_names[] = { "random", "round_robin", "remote_round_robin",
					      "spread", "all_to_one",  NULL };
const char *const mori_ep_wire_names[] = { "none", "fp8_direct_cast", "fp8_blockwise", NULL };
const char *const mori_ep_command_names[] = {
	"bench", "sweep", "stress", "overlap", "trace", NULL
};

const char *const mori_ep_mode_names[] = { "auto", "throughput", "latency", NULL };

const char *mori_ep_bound_by(const struct mori_ep_bench *bench,
			     const struct mori_ep_outcome *outcome)
{
	if (mori_ep_spans_nodes(&bench->plan))
		return "network";
	if (outcome->device.kind == MORI_DEVICE_CPU || bench->local_ranks == bench->plan.ranks)
		return "memory";
	return outcome->sharers > 1 ? "time slices" : "links";
}

void mori_ep_print_intent(FILE *out, const struct mori_ep_bench *bench,
			  const struct mori_ep_outcome *outcome)
{
	const struct mori_ep_plan *plan = &bench->plan;
	const struct mori_ep_config *config = &plan->config;

	fprintf(out, "Ranks     %d on %s through %s, %s\n", plan->ranks, outcome->device.name,
		mori_gpu_kind_name(outcome->device.kind),
		bench->local_ranks > 1 ? "all in one process" : "a process each");
	if (mori_ep_spans_nodes(plan))
		fprintf(out, "Nodes     %d with %d ranks each%s, %s mode\n",
			plan->ranks / plan->node_ranks, plan->node_ranks,
			outcome->posing ? ", posed" : "", mori_ep_mode_names[config->mode]);
	fprintf(out, "Tokens    %d a rank, hidden %d, top-%d of %d, %s routing\n",
		config->max_tokens, config->hidden, config->top_k,
		plan->ranks * config->local_experts, mori_ep_pattern_names[plan->pattern]);
	fprintf(out, "Types     %s dispatch, %s %s combine%s%s\n",
		mori_dtype_name(config->dispatch_dtype), mori_dtype_name(config->combine_dtype),
		plan->zero_copy ? "zero-copy" : "external", plan->wire ? ", sent as " : "",
		plan->wire ? mori_ep_wire_names[plan->wire] : "");
	fprintf(out, "Memory    %.1f MiB a rank, of which the heap is %.1f MiB",
		outcome->rank_bytes / MIB, outcome->heap_bytes / MIB);
	if (mori_ep_copy_bytes(bench))
		fprintf(out, "; %.0f MiB a process to time a copy",
			2 * mori_ep_copy_bytes(bench) / MIB);
	fputc('\n', out);
	fflush(out);
}

static void print_time(FILE *out, int tokens, const char *name, const struct mori_ep_time *time)
{
	char range[48];

	snprintf(range, sizeof(range), "%.1f - %.1f", time->least, time->most);
	fprintf(out, "%6d  %-8s %10.1f %21s", tokens, name, time->median, range);
}

static void print_figures(FILE *out, const struct mori_ep_outcome *outcome)
{
	static const char *const names[] = { "dispatch", "combine" };

	fprintf(out, "Copy      %.1f GB/s, read plus written\n\n", outcome->copy_rate * 1e-9);
	fprintf(out, "%6s  %-8s %10s %21s %12s %10s %9s%s\n", "Tokens", "Phase", "Median us",
		"Range of rounds", "GB/s a rank", "Floor us", "Of floor",
		outcome->single_launch ? "  Launch a rank, us" : "");
	for (int size = 0; size < outcome->sizes; size++) {
		const struct mori_ep_figures *figures = &outcome->figures[size];

		for (int i = 0; i < MORI_EP_PHASES; i++) {
			const struct mori_ep_phase_figures *phase = &figures->phases[i];

			print_time(out, figures->tokens, names[i], &phase->time);
			fprintf(out, " %12.2f %10.1f %9.2f",
				phase->bytes * 1e-3 / phase->time.median, phase->floor_usec,
				phase->floor_usec / phase->time.median);
			if (outcome->single_launch)
				fprintf(out, " %18.1f", phase->apart.median);
			fputc('\n', out);
		}
		print_time(out, figures->tokens, "both", &figures->pair);
		fputc('\n', out);
	}
}

static void print_crossings(FILE *out, const struct mori_ep_outcome *outcome)
{
	fprintf(out, "\nWhat a rank moves%s, rank 0 through %s:\n\n",
		outcome->network.rail_only ? " on rails only" : "", outcome->network.nic);
	fprintf(out, "%6s  %-8s %13s %12s %13s %12s %13s\n", "Tokens", "Phase", "Network rows",
		"Network MB", "Network GB/s", "In-node MB", "In-node GB/s");
	for (int i = 0; i < outcome->sizes * MORI_EP_PHASES; i++) {
		const struct mori_ep_figures *figures = &outcome->figures[i / MORI_EP_PHASES];
		const struct mori_ep_phase_figures *phase = &figures->phases[i % MORI_EP_PHASES];

		fprintf(out, "%6d  %-8s %13.1f %12.3f %13.4f %12.3f %13.4f\n", figures->tokens,
			i % MORI_EP_PHASES == MORI_EP_DISPATCH ? "dispatch" : "combine",
			phase->network_rows, phase->network_bytes * 1e-6,
			phase->network_bytes * 1e-3 / phase->time.median,
			phase->in_node_bytes * 1e-6,
			phase->in_node_bytes * 1e-3 / phase->time.median);
	}
}

static void print_hiding(FILE *out, const struct mori_ep_hiding *hiding)
{
	fprintf(out, "\nA delay as long as the call runs after its halves, or between them.\n\n");
	fprintf(out, "%-8s %10s %15s %17s %8s\n", "Phase", "Alone us", "Delay after us",
		"Delay between us", "Hidden");
	for (int i = 0; i < MORI_EP_PHASES; i++)
		fprintf(out, "%-8s %10.1f %15.1f %17.1f %7.0f%%\n",
			i == MORI_EP_DISPATCH ? "dispatch" : "combine", hiding[i].alone,
			hiding[i].after, hiding[i].between, 100 * mori_ep_hidden(&hiding[i]));
}

void mori_ep_print_text(FILE *out, const struct mori_ep_bench *bench,
			const struct mori_ep_outcome *outcome)
{
	const char *bound = mori_ep_bound_by(bench, outcome);

	if (outcome->has_hiding)
		print_hiding(out, outcome->hiding);
	else if (outcome->sizes)
		print_figures(out, outcome);
	if (outcome->sizes && outcome->network.nodes > 1)
		print_crossings(out, outcome);
	if (outcome->sizes || outcome->has_hiding) {
		if (outcome->posing)
			fputs("\nOne machine poses as several nodes, so these figures say nothing of a fabric.",
			      out);
		if (mori_same(bound, "memory"))
			fputs("\nThe ranks share one device, so these figures are memory-bound, not link speed.",
			      out);
		else if (mori_same(bound, "time slices"))
			fputs("\nThe processes take turns on one GPU, so these figures say nothing of its speed.",
			      out);
	}
	if (*outcome->wrong)
		fprintf(out, "\nWRONG DATA: %s\n", outcome->wrong);
	else if (*outcome->error)
		fputs("\nThe run did not finish.\n", out);
	else if (!outcome->verified)
		fputs("\nThe data was not checked.\n", out);
	else if (bench->command == MORI_EP_STRESS)
		fprintf(out, "\nVerified: %d rounds with no barrier, rank %d being slow.\n",
			bench->rounds, bench->slow_rank);
	else
		fputs("\nVerified: every row and every sum matches the reference.\n", out);
}
