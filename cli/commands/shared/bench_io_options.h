/* The options of `mori bench-io`, and the plan that they make. */
#ifndef MORI_COMMANDS_SHARED_BENCH_IO_OPTIONS_H
#define MORI_COMMANDS_SHARED_BENCH_IO_OPTIONS_H

#include "bench/io/bench.h"
#include "cli/remote/launcher.h"
#include "cli/remote/targets.h"
#include "cli/util/command.h"

struct mori_bench_io_options {
	struct mori_bench_io_plan plan; /* its shapes are allocated */
	const char *peer, *devices;
	struct mori_targets targets;
	struct mori_launch launch;
	bool launched;
	bool json;
	int log_level; /* -1 unless it was given */
};

/* Ends the program on wrong usage. */
void mori_bench_io_parse(int argc, char **argv, struct mori_bench_io_options *options);

#endif
