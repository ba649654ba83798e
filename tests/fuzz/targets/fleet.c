/*
 * The replies that the nodes of a fleet setup send. The first line is "setup" or "undo". Each part
 * after it is what one login says.
 */
#include "cli/report/setup.h"
#include "tests/fuzz/fuzz.h"

#define MOST_LOGINS 4

static struct fuzz_bytes rest;
static int logins;

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned int seed)
{
	return fuzz_mutate_json(data, size, room, seed);
}

WRAP(mori_parallel, void, int count, int width MORI_UNUSED, void (*work)(void *context, int index),
     void *context)
{
	for (int i = 0; i < count; i++)
		work(context, i);
}

/* The coordinator is a login node, and the fuzzer keeps its own signals. */
WRAP(mori_setup_find_any_nics, int, struct mori_setup *setup MORI_UNUSED)
{
	return 0;
}

WRAP(mori_setup_defer_signals, void, void)
{
}

WRAP(mori_peer_open, struct mori_peer *, const char *name, const struct mori_reach *reach)
{
	struct fuzz_bytes part = fuzz_split(&rest, FUZZ_PARTS);
	MORI_AUTO_TEXT struct mori_text said = { 0 };
	int fd = -1;
	struct mori_peer *peer;

	mori_text_add(&said, MORI_BANNER "%s\n", mori_build_id);
	mori_text_append(&said, part.at, part.size);
	mori_text_add(&said, "\n");
	if (logins++ < MOST_LOGINS)
		fd = fuzz_stream((struct fuzz_bytes){ (const uint8_t *)said.data, said.length });
	peer = mori_peer_adopt(name, fd, reach->deadline);
	if (fd < 0)
		mori_peer_lose(peer, "none", "it is down");
	return peer;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct mori_targets targets = { .hosts = { (char *[]){ "node1", "node2" }, 2 } };
	struct mori_setup setup = { &mori_setup_printer, .target.node.root = "", .wait_given = true,
				    .profile = json_pack("{s{}}", "values"),
				    .out = json_pack("{s[]}", "errors") };
	struct mori_fleet fleet = { &setup, &targets, size && *data == 'u', .at_once = 1 };
	struct mori_run run;

	rest = (struct fuzz_bytes){ data, size };
	fuzz_split(&rest, "\n");
	logins = 0;
	fuzz_hurry();
	mori_fleet_plan(&fleet);
	mori_print_fleet_plan(&fleet);
	if (fleet.ready)
		mori_fleet_change(&fleet);
	mori_fleet_end(&fleet);
	mori_print_fleet_outcome(&fleet);
	fuzz_require_printable(mori_json_text(setup.out, "undo", ""));
	GOAL(mori_json_is(setup.out, "result", "applied"));
	GOAL(mori_json_is(setup.out, "result", "undone"));
	if (fleet.finished && !fleet.undo) {
		mori_fleet_final_run(&fleet, &run);
		mori_print_setup_verdict(&setup, &run, 0);
		mori_run_free(&run);
	}
	mori_fleet_free(&fleet);
	mori_setup_free(&setup);
	fuzz_hang_up();
	return 0;
}
