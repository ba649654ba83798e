#include "cli/report/ladder.h"

#include <mori/base.h>

#include "bench/build_id.h"
#include "common/json.h"

#define CONTENTS                                                                                         \
	"The archive has each step's command, output and figures, the nodes' snapshots, and the\n"       \
	"kernel's lines about GPUs, NICs and PCIe. They show host names, addresses, serial numbers,\n"   \
	"software versions, the names of processes that use the devices, and the MORI_, NCCL_ and\n"     \
	"HSA_ settings. It has no other variables. Tokens and passwords from the environment, and the\n" \
	"command of --remote-exec, are removed.\n"

static const char *const outcomes[MORI_STEP_OUTCOMES] = { "passed", "recorded", "failed",
							  "incomplete", "skipped" };

static void print_and_release(FILE *out, json_t *top)
{
	json_dumpf(top, out, JSON_INDENT(2) | JSON_REAL_PRECISION(4));
	fputc('\n', out);
	json_decref(top);
}

void mori_ladder_print_steps(FILE *out, bool json)
{
	json_t *top = json_pack("{s:i s:[]}", "schema", 1, "steps");

	for (const struct mori_ladder_step *step = mori_ladder_steps; step->name; step++) {
		json_array_append_new(mori_json(top, "steps"),
				      json_pack("{s:s s:s s:i}", "name", step->name, "purpose",
						step->purpose, "deadline_seconds", step->seconds));
		if (!json)
			fprintf(out, "%-13s %s\n", step->name, step->purpose);
	}
	if (json)
		print_and_release(out, top);
	else
		json_decref(top);
}

void mori_ladder_print_result(FILE *out, const struct mori_step_result *result)
{
	fprintf(out, "%-10s %-13s %5.0f s  %s\n", outcomes[result->outcome], result->step->name,
		result->seconds, result->detail[0] ? result->detail : result->step->purpose);
	fflush(out);
}

static void print_counts(FILE *out, const struct mori_ladder *ladder)
{
	for (enum mori_step_outcome outcome = 0; outcome < MORI_STEP_OUTCOMES; outcome++) {
		int count = 0;

		for (size_t i = 0; i < ladder->count; i++)
			count += ladder->results[i].outcome == outcome;
		fprintf(out, "%s%d %s", outcome ? ", " : "", count, outcomes[outcome]);
	}
	fprintf(out, ".\n%s%s%s",
		ladder->on_cpu ? "The ranks ran on the CPU, so they prove nothing of a GPU.\n" : "",
		ladder->peer ? "" : "With no peer, RDMA ran only among this node's own NICs.\n",
		ladder->quick ? "With --quick, the runs are too short to find a rare fault.\n"
			      : "");
}

void mori_ladder_print_summary(FILE *out, const struct mori_ladder *ladder)
{
	fputc('\n', out);
	print_counts(out, ladder);
	fprintf(out, "\nAttach %s to your report.\n" CONTENTS, ladder->archive.output);
}

void mori_ladder_print_json(FILE *out, const struct mori_ladder *ladder)
{
	json_t *top = json_pack("{s:i s:s s:s s:s s:b}", "schema", 1, "mori", mori_version(),
				"build", mori_build_id, "device", ladder->on_cpu ? "cpu" : "gpu",
				"quick", ladder->quick);
	json_t *steps;

	if (ladder->archive.output)
		mori_json_set_text(top, "archive", ladder->archive.output);
	if (ladder->peer)
		mori_json_set_text(top, "peer", ladder->peer);
	steps = mori_json_add_array(top, "steps");
	for (size_t i = 0; i < ladder->count; i++) {
		const struct mori_step_result *result = &ladder->results[i];
		json_t *step = mori_json_append_object(steps);

		mori_json_set_text(step, "name", result->step->name);
		mori_json_set_text(step, "outcome", outcomes[result->outcome]);
		mori_json_set_text(step, "detail", result->detail);
		mori_json_set_real(step, "seconds", result->seconds);
		if (result->command)
			mori_json_set_text(step, "command", result->command);
	}
	print_and_release(out, top);
}

void mori_ladder_print_readme(FILE *out, const struct mori_ladder *ladder)
{
	fprintf(out, "From mori first-hardware %s, build %s.\n\n" CONTENTS "\n", mori_version(),
		mori_build_id);
	fputs("STEP.log is what a step printed, if anything, and STEP.json its report, snapshot or trace.\n"
	      "'mori check --from STEP.json' judges a snapshot again. summary.json has this list as JSON.\n\n",
	      out);
	print_counts(out, ladder);
	for (size_t i = 0; i < ladder->count; i++) {
		const struct mori_step_result *result = &ladder->results[i];

		fprintf(out, "\n%s: %s%s%s\n    Purpose: %s\n", result->step->name,
			outcomes[result->outcome], result->detail[0] ? ": " : "", result->detail,
			result->step->purpose);
		if (result->command)
			fprintf(out, "    Command: %s\n", result->command);
	}
}
