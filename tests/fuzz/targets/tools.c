/*
 * What vendors' tools and perftest print, and setup's journal. In an input, a line "$ COMMAND" is
 * followed by that command's output; the command "journal" gives the journal.
 */
#include <errno.h>
#include <unistd.h>

#include "cli/collect/vendors.h"
#include "cli/probe/prober.h"
#include "cli/report/setup.h"
#include "cli/setup/journal.h"
#include "common/subprocess.h"
#include "tests/fuzz/fuzz.h"

static struct machine {
	const char *vendor, *tool, *nic;
	struct mori_setup setup;
} machines[] = { { "ionic", "$ nicctl", "ionic_0" },
		 { "bnxt", "$ niccli", "bnxt_re0" },
		 { "mlx5", "$ mlxconfig", "mlx5_0" } };
static struct fuzz_bytes input;

static struct fuzz_bytes output_of(const char *command)
{
	char *heading = mori_format("$ %s\n", command);
	struct fuzz_bytes rest = input;

	fuzz_split(&rest, heading);
	free(heading);
	return fuzz_split(&rest, "$ ");
}

WRAP(mori_child_start, int, const char *const *argv, const struct mori_child_options *options,
     struct mori_child **out)
{
	struct mori_text command = { 0 };
	struct fuzz_bytes output;

	mori_text_add(&command, "%s", basename(*argv));
	while (*++argv)
		mori_text_add(&command, " %s", *argv);
	output = output_of(command.data);
	mori_text_free(&command);
	*out = (struct mori_child *)&input;
	return write(options->output, output.at, MIN(output.size, 60000)) < 0 ? -EIO : 0;
}

WRAP(mori_child_wait, int, struct mori_child *child MORI_UNUSED, int64_t deadline MORI_UNUSED)
{
	return 0;
}

WRAP(mori_child_signal, void, const struct mori_child *child MORI_UNUSED, int signal MORI_UNUSED)
{
}

WRAP(mori_child_free, void, struct mori_child *child MORI_UNUSED)
{
}

int LLVMFuzzerInitialize(int *argc MORI_UNUSED, char ***argv MORI_UNUSED)
{
	REQUIRE(getenv("MORI_FUZZ_NODES"));
	input.at = (const uint8_t *)"";
	for (struct machine *at = machines; at < machines + ARRAY_SIZE(machines); at++) {
		struct mori_setup *setup = &at->setup;

		setup->printer = &mori_setup_printer;
		setup->json = true;
		setup->profile = json_pack("{s{sisi}}", "values", "ROCE_PRIO", 4, "CNP_DSCP", 40);
		setup->target.node.root =
			mori_format("%s/%s", getenv("MORI_FUZZ_NODES"), at->vendor);
		setup->target.node.devices = at->nic;
		REQUIRE(!mori_setup_find_nics(setup) && setup->reading.count == 1);
		setup->reading.for_setup = true;
	}
	return 0;
}

static void plan_undo(const struct mori_setup *setup, struct mori_plan *plan)
{
	struct mori_setup unrooted = { &mori_setup_printer, .target.node.root = "" };
	struct fuzz_bytes text = output_of("journal");
	json_t *journal;

	if (text.size && mori_journal_load(&unrooted, fuzz_file(text.at, text.size), &journal)) {
		mori_setup_plan(setup, mori_json(journal, "nics"), plan);
		json_decref(journal);
	}
}

static void plan_setup(struct mori_setup *setup)
{
	struct mori_plan plan = { 0 };
	json_t *wanted, *before;

	setup->out = json_object();
	mori_setup_read(setup);
	mori_setup_want(setup, &plan, &wanted, &before);
	mori_setup_plan(setup, wanted, &plan);
	GOAL(plan.step_count);
	plan_undo(setup, &plan);
	mori_plan_free(&plan);
	json_decref(wanted);
	json_decref(before);
	json_decref(setup->out);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = fuzz_text(data, size);

	input = (struct fuzz_bytes){ data, size };
	REQUIRE(mori_perftest_figure(text) >= 0);
	for (struct machine *at = machines; at < machines + ARRAY_SIZE(machines); at++)
		if (strstr(text, at->tool))
			plan_setup(&at->setup);
	GOAL(mori_perftest_figure(text) > 0);
	GOAL(machines[0].setup.reading.nics->has_qos);
	GOAL(machines[1].setup.reading.nics->has_qos);
	GOAL(machines[2].setup.reading.nics->has_dcqcn);
	free(text);
	return 0;
}
