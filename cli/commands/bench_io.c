#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/commands/shared/bench_io_options.h"
#include "cli/remote/interfaces.h"
#include "cli/report/bench_io.h"
#include "cli/util/text.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/base/socket.h"

#define EXIT_SECONDS 10
#define LISTEN_SECONDS 1800

static void measure(const struct mori_bench_io_options *options, struct mori_bench_io *bench,
		    struct mori_bench_io_result *result)
{
	const struct mori_bench_io_plan *plan = &options->plan;

	result->engine = mori_bench_io_engine(bench);
	mori_make_printable(result->path.target_name);
	if (!options->json)
		mori_bench_io_print_head(result);
	while (result->count < plan->shape_count && !result->error) {
		struct mori_bench_io_row *row = &result->rows[result->count];

		if (mori_bench_io_measure(bench, &plan->shapes[result->count], row)) {
			result->error = mori_make_printable(mori_format("%s", mori_last_error()));
			break;
		}
		result->count++;
		if (!options->json)
			mori_bench_io_print_row(row);
	}
	if (!options->json)
		mori_bench_io_print_foot(result);
}

static int conclude(const struct mori_bench_io_options *options,
		    const struct mori_bench_io_result *result)
{
	const struct mori_bench_io_row *wrong = mori_bench_io_wrong_row(result);

	if (options->json)
		mori_bench_io_print_json(result);
	if (result->error)
		mori_complain("%s", result->error);
	if (!wrong)
		return result->error ? MORI_EXIT_INCOMPLETE : MORI_EXIT_OK;
	mori_complain("data arrived wrong in batches of %llu x %llu bytes: %s",
		      (unsigned long long)wrong->shape.batch, (unsigned long long)wrong->shape.size,
		      wrong->wrong);
	return MORI_EXIT_FAILED;
}

static int initiate(const struct mori_bench_io_options *options, int in, int out)
{
	struct mori_bench_io_result result = { &options->plan };
	struct mori_bench_io *bench;
	int err = mori_bench_io_open(&options->plan, in, out, &bench, &result.path), status;
	bool misconfigured = err == -EINVAL && (!bench || !mori_bench_io_engine(bench));

	result.rows = mori_alloc(options->plan.shape_count, sizeof(*result.rows));
	if (err)
		result.error = mori_make_printable(mori_format("%s", mori_last_error()));
	else
		measure(options, bench, &result);
	status = conclude(options, &result);
	mori_bench_io_close(bench);
	free(result.rows);
	free(result.error);
	return misconfigured ? MORI_EXIT_USAGE : status;
}

static void reap(pid_t child)
{
	int64_t deadline = mori_deadline_in(EXIT_SECONDS);

	while (!waitpid(child, NULL, WNOHANG)) {
		if (mori_deadline_passed(deadline)) {
			kill(child, SIGKILL);
			return;
		}
		usleep(1000);
	}
}

/* Forks before anything touches a GPU, whose driver does not survive it. */
static int run_both_ends(const struct mori_bench_io_options *options)
{
	int ends[2], status;
	pid_t child;

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) || (child = fork()) < 0) {
		mori_complain("cannot start the other end: %m");
		return MORI_EXIT_INCOMPLETE;
	}
	if (!child) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		close(ends[0]);
		_exit(mori_bench_io_serve(ends[1], ends[1], NULL) ? MORI_EXIT_INCOMPLETE : 0);
	}
	close(ends[1]);
	status = initiate(options, ends[0], ends[0]);
	close(ends[0]);
	reap(child);
	return status;
}

static const char *address_toward(const char *target)
{
	static char text[INET6_ADDRSTRLEN];
	struct mori_interface interface;

	if (mori_env_text("MORI_SOCKET_IFNAME") || !mori_interface_toward(target, &interface))
		return NULL;
	return mori_address_text(interface.address, text);
}

static const char *const serving[] = { "bench-io", "--serve", NULL };

/* Closes @peer. */
static int run_with(struct mori_bench_io_options *options, struct mori_peer *peer)
{
	struct mori_bench_io_result lost = { &options->plan };
	int status;

	options->plan.address_toward = address_toward;
	if (peer->error) {
		lost.error = mori_format("%s: %s; %s", peer->name, peer->error, peer->fix);
		status = conclude(options, &lost);
	} else {
		status = initiate(options, peer->channel.in, peer->channel.out);
	}
	free(lost.error);
	mori_peer_close(peer);
	return status;
}

static int run_with_peer(struct mori_bench_io_options *options)
{
	options->targets.reach.deadline =
		mori_now() + options->plan.initiator.timeout_ms * MORI_MILLISECOND;
	return run_with(options, mori_peer_start(options->peer, &options->targets.reach, serving));
}

static int run_as_rank(struct mori_bench_io_options *options)
{
	struct mori_peer **peers = NULL;
	int count, status = MORI_EXIT_USAGE;

	if (options->launch.rank)
		return mori_launch_follow(&options->launch, &options->targets.reach);
	count = mori_launch_lead(&options->launch, &options->targets.reach, &peers);
	if (count < 0) {
		status = MORI_EXIT_INCOMPLETE;
	} else if (!count) {
		status = run_both_ends(options);
	} else if (count == 1) {
		mori_peer_become(peers[0], serving);
		status = run_with(options, peers[0]);
	} else {
		mori_complain("bench-io runs on two nodes, and the launcher gave %d", count + 1);
		while (count)
			mori_peer_close(peers[--count]);
	}
	free(peers);
	return status;
}

/* The engine listens where the initiator is known to reach this node. */
static int serve(void)
{
	char text[INET6_ADDRSTRLEN];
	struct mori_interface interface;
	const char *host = NULL;

	if (!mori_env_text("MORI_SOCKET_IFNAME")) {
		mori_interface_for_control(STDIN_FILENO, &interface);
		host = mori_address_text(interface.address, text);
	}
	return mori_bench_io_serve(STDIN_FILENO, STDOUT_FILENO, host) ? MORI_EXIT_INCOMPLETE
								      : MORI_EXIT_OK;
}

static int run_bench_io(int argc, char **argv)
{
	struct mori_bench_io_options options;
	int status;

	mori_bench_io_parse(argc, argv, &options);
	/* Failures are told once, by this end. */
	if (!options.logs && !mori_env_text("MORI_GLOBAL_LOG_LEVEL"))
		mori_log_set_level(MORI_LOG_OFF);
	if (options.devices)
		setenv("MORI_RDMA_DEVICES", options.devices, 1);
	options.targets.reach.deadline = mori_deadline_in(LISTEN_SECONDS);
	if (options.serve)
		status = serve();
	else if (options.targets.reach.listen)
		status = mori_listen(&options.targets.reach, "bench-io", options.json);
	else if (options.launched)
		status = run_as_rank(&options);
	else
		status = options.peer ? run_with_peer(&options) : run_both_ends(&options);
	mori_hosts_free(&options.targets.hosts);
	free(options.plan.shapes);
	return status;
}

const struct mori_subcommand mori_bench_io_command = {
	"bench-io", "Measure and verify the IO engine's transfers, here or to a peer", run_bench_io
};
