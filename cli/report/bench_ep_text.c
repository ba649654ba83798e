/* The report for people. */
#include "cli/report/bench_ep.h"

#define MIB 1048576.0

static const char *const phases[] = { "dispatch", "combine" };

static const char *text(const json_t *object, const char *path)
{
	return mori_json_text(object, path, "");
}

static long integer(const json_t *object, const char *path)
{
	return mori_json_int(object, path, 0);
}

static double real(const json_t *object, const char *path)
{
	return mori_json_real(object, path, 0);
}

static void print_layout(FILE *out, const char *prefix, const json_t *config)
{
	fprintf(out, "%sLayout    %s", prefix, text(config, "layout"));
	if (integer(config, "expert_alignment") > 1)
		fprintf(out, ", aligned to %ld rows", integer(config, "expert_alignment"));
	if (integer(config, "expert_rows"))
		fprintf(out, ", %ld rows an expert", integer(config, "expert_rows"));
	fprintf(out, ", %ld bytes of scales a row%s\n", integer(config, "scale_bytes"),
		mori_json_is(config, "scale_layout", "columns") ? ", in columns" : "");
}

static void print_plan(FILE *out, const char *prefix, const json_t *report)
{
	const json_t *config = mori_json(report, "config");
	bool quantised = !mori_json_is(config, "quant_type", "none");
	long ranks = integer(config, "world_size");

	fprintf(out, "%sRanks     %ld on %s through %s, %s\n", prefix, ranks,
		text(report, "device_name"), text(report, "device"),
		integer(report, "processes") < ranks ? "all in one process" : "a process each");
	if (integer(report, "text.nodes") > 1)
		fprintf(out, "%sNodes     %ld with %ld ranks each%s, %s mode\n", prefix,
			integer(report, "text.nodes"), ranks / integer(report, "text.nodes"),
			mori_json_true(report, "text.emulated") ? ", emulated" : "",
			text(report, "text.mode"));
	fprintf(out, "%sTokens    %ld a rank, hidden %ld, top-%ld of %ld, %s routing\n", prefix,
		integer(config, "max_tokens"), integer(config, "hidden_dim"),
		integer(config, "num_experts_per_token"), integer(report, "text.experts"),
		text(config, "routing"));
	fprintf(out, "%sTypes     %s dispatch", prefix, text(config, "dtype"));
	if (mori_json(config, "scale_format"))
		fprintf(out, " from bf16 (%s, %s scales)", text(config, "dispatch_quant"),
			text(config, "scale_format"));
	fprintf(out, ", %s %s combine%s%s\n", text(config, "combine_dtype"),
		mori_json_true(config, "zero_copy") ? "zero-copy" : "external",
		quantised ? ", sent as " : "", quantised ? text(config, "quant_type") : "");
	print_layout(out, prefix, config);
	fprintf(out, "%sMemory    %.1f MiB a rank, of which the heap is %.1f MiB", prefix,
		real(report, "bytes_per_rank") / MIB, real(report, "heap_bytes") / MIB);
	if (integer(report, "text.copy_bytes"))
		fprintf(out, "; %.0f MiB a process to time a copy",
			2 * real(report, "text.copy_bytes") / MIB);
	fputc('\n', out);
}

static void print_time(FILE *out, const json_t *row, const char *phase)
{
	const json_t *time = mori_json(row, phase);
	char range[48];

	snprintf(range, sizeof(range), "%.1f - %.1f", real(time, "usec_min"),
		 real(time, "usec_max"));
	fprintf(out, "%6ld  %-8s %10.1f %21s", integer(row, "tokens"), phase, real(time, "usec"),
		range);
}

static void print_figures(FILE *out, const json_t *report)
{
	bool single_launch = mori_json(report, "dispatch.launch_per_rank.usec");

	fprintf(out, "Copy      %.1f GB/s, read plus written\n\n",
		real(report, "copy_gbytes_per_s"));
	fprintf(out, "%6s  %-8s %10s %21s %12s %10s %9s%s\n", "Tokens", "Phase", "Median us",
		"Range of rounds", "GB/s a rank", "Floor us", "Of floor",
		single_launch ? "  Launch a rank, us" : "");
	mori_each(row, mori_json(report, "rows")) {
		for (size_t i = 0; i < ARRAY_SIZE(phases); i++) {
			const json_t *phase = mori_json(row, phases[i]);

			print_time(out, row, phases[i]);
			fprintf(out, " %12.2f %10.1f %9.2f", real(phase, "gbytes_per_s"),
				real(phase, "floor_usec"), real(phase, "floor_fraction"));
			if (single_launch)
				fprintf(out, " %18.1f", real(phase, "launch_per_rank.usec"));
			fputc('\n', out);
		}
		print_time(out, row, "both");
		fputc('\n', out);
	}
}

static void print_traffic(FILE *out, const json_t *report)
{
	fprintf(out, "\nWhat a rank moves%s%s, rank 0 through %s %s:\n\n",
		mori_json_is(report, "network.path", "direct") ? " with no relay" : "",
		mori_json_true(report, "network.rail_only") ? " on rails only" : "",
		text(report, "network.nic"),
		mori_json_is(report, "network.transport", "ibgda") ? "with IBGDA"
								   : "and its proxy");
	fprintf(out, "%6s  %-8s %13s %12s %13s %12s %13s\n", "Tokens", "Phase", "Network rows",
		"Network MB", "Network GB/s", "In-node MB", "In-node GB/s");
	mori_each(row, mori_json(report, "rows")) {
		for (size_t i = 0; i < ARRAY_SIZE(phases); i++) {
			const json_t *phase = mori_json(row, phases[i]);

			fprintf(out, "%6ld  %-8s %13.1f %12.3f %13.4f %12.3f %13.4f\n",
				integer(row, "tokens"), phases[i], real(phase, "network.rows"),
				real(phase, "network.bytes") * 1e-6,
				real(phase, "network.gbytes_per_s"),
				real(phase, "in_node.bytes") * 1e-6,
				real(phase, "in_node.gbytes_per_s"));
		}
	}
}

static void print_overlap(FILE *out, const json_t *overlap)
{
	fprintf(out, "\nA delay as long as the call runs after its halves, or between them.\n\n");
	fprintf(out, "%-8s %10s %15s %17s %8s\n", "Phase", "Alone us", "Delay after us",
		"Delay between us", "Hidden");
	for (size_t i = 0; i < ARRAY_SIZE(phases); i++) {
		const json_t *phase = mori_json(overlap, phases[i]);

		fprintf(out, "%-8s %10.1f %15.1f %17.1f %7.0f%%\n", phases[i], real(phase, "usec"),
			real(phase, "delay_after_usec"), real(phase, "delay_between_usec"),
			100 * real(phase, "hidden_fraction"));
	}
}

static void print_caveats(FILE *out, const json_t *report)
{
	if (mori_json_true(report, "text.emulated"))
		fputs("\nOne machine emulates several nodes, so these figures say nothing of a fabric.",
		      out);
	if (mori_json_is(report, "bound_by", "memory"))
		fputs("\nThe ranks share one device, so these figures are memory-bound, not link speed.",
		      out);
	else if (mori_json_is(report, "bound_by", "time slices"))
		fputs("\nThe processes take turns on one GPU, so these figures say nothing of its speed.",
		      out);
}

static void print_result(FILE *out, const json_t *report)
{
	const json_t *overlap = mori_json(report, "overlap");
	bool has_rows = json_array_size(mori_json(report, "rows"));

	if (overlap)
		print_overlap(out, overlap);
	else if (has_rows)
		print_figures(out, report);
	if (has_rows && mori_json(report, "network"))
		print_traffic(out, report);
	if (has_rows || overlap)
		print_caveats(out, report);
	if (*text(report, "wrong"))
		fprintf(out, "\nWRONG DATA: %s\n", text(report, "wrong"));
	else if (*text(report, "error"))
		fputs("\nThe run did not finish.\n", out);
	else if (mori_json_is(report, "cmd", "plan"))
		fputs("\nNothing was run.\n", out);
	else if (!mori_json_true(report, "verified"))
		fputs("\nThe data was not checked.\n", out);
	else if (mori_json_is(report, "cmd", "stress"))
		fprintf(out, "\nVerified: %ld rounds with no barrier, rank %ld being slow.\n",
			integer(report, "config.iters"), integer(report, "text.slow_rank"));
	else
		fputs("\nVerified: every row and every sum matches the reference.\n", out);
}

void mori_ep_print_event(const char *type, json_t *report, bool json, const char *host)
{
	MORI_AUTO_FREE char *prefix = json && host ? mori_format("%s: ", host) : NULL;

	if (mori_same(type, "plan")) {
		print_plan(json ? stderr : stdout, prefix ? prefix : "", report);
	} else if (json) {
		json_object_del(report, "text");
		json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(10));
		putchar('\n');
	} else {
		print_result(stdout, report);
	}
	fflush(stdout);
}
