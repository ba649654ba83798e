#include <stdlib.h>

#include "bench/io/target.h"
#include "cli/collect/node.h"
#include "cli/commands/shared/bench_io_options.h"
#include "cli/commands/shared/listen.h"
#include "cli/commands/shared/workloads.h"
#include "cli/remote/interfaces.h"
#include "cli/report/bench_io.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/base/log.h"

#define EXIT_SECONDS 10
#define LISTEN_SECONDS 1800
/* What the target allows beyond two of the initiator's timeouts, between its requests. */
#define TARGET_SPARE_SECONDS 120

/* The target is one worker, and the initiator is this process. */
struct target {
	struct mori_worker_node node;
	struct mori_workers workers;
	double timeout;
};

static int call_target(void *context, json_t *request, json_t **reply)
{
	struct target *target = context;
	int64_t deadline = mori_deadline_in(target->timeout);
	int node, err = mori_workers_send(&target->node, request, deadline);

	if (!err && reply) {
		*reply = mori_workers_next(&target->workers, deadline, &node);
		if (!mori_json_is(*reply, "event", "reply"))
			err = !*reply && target->node.running ? -ETIMEDOUT : -ECONNRESET;
	}
	if (err == -ETIMEDOUT)
		return mori_log_error(err, "the target stopped answering");
	return err ? mori_log_error(ECONNRESET, "the target has gone") : 0;
}

/* Failures are reported once, by the initiator. */
static void set_log_level(long level)
{
	if (level >= 0)
		mori_log_set_level(MIN(level, MORI_LOG_OFF));
	else if (!mori_env_text("MORI_GLOBAL_LOG_LEVEL"))
		mori_log_set_level(MORI_LOG_OFF);
}

int mori_bench_io_worker(struct mori_channel *agent, json_t *request)
{
	double seconds = mori_json_real(request, "idle_timeout", TARGET_SPARE_SECONDS);
	struct mori_bench_endpoint endpoint = { 0 };
	bool done = false;
	int err = 0;

	set_log_level(mori_json_int(request, "log_level", -1));
	while (!err && !done) {
		MORI_AUTO_JSON json_t *message = NULL;

		err = mori_channel_receive(agent, &message, mori_deadline_in(seconds));
		done = mori_json_is(message, "do", "end");
		if (!err && !done && !mori_json_is(message, "do", "keepalive")) {
			json_t *reply = mori_bench_io_target_reply(&endpoint, message);
			bool failed = mori_json(reply, "error");

			err = mori_worker_emit(agent, "reply", reply) || failed;
		}
	}
	mori_bench_endpoint_close(&endpoint);
	return err ? MORI_EXIT_INCOMPLETE : MORI_EXIT_OK;
}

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

static int initiate(const struct mori_bench_io_options *options, struct target *target)
{
	struct mori_bench_io_result result = { &options->plan };
	struct mori_bench_io *bench;
	int err = mori_bench_io_open(&options->plan, call_target, target, &bench, &result.path),
	    status;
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

/* Each engine listens where the other node is known to reach it. */
static void choose_hosts(struct mori_bench_io_plan *plan, const json_t *target_plan,
			 char own_address[INET6_ADDRSTRLEN])
{
	struct mori_interface interface;

	if (!plan->target.host)
		plan->target.host = mori_json_text(target_plan, "address", NULL);
	if (!plan->initiator.host && plan->target.host && !mori_env_text("MORI_SOCKET_IFNAME") &&
	    mori_interface_toward(plan->target.host, &interface))
		plan->initiator.host = mori_address_text(interface.address, own_address);
}

static void start_target(const struct mori_bench_io_options *options, struct target *target)
{
	MORI_AUTO_JSON json_t *request =
		json_pack("{sfsi}", "idle_timeout", TARGET_SPARE_SECONDS + 2 * target->timeout,
			  "log_level", options->log_level);

	target->node.env = target->node.peer->is_local ? NULL : mori_node_job_env();
	/* A run may take any time. Each request and each batch has its own timeout. */
	target->node.peer->deadline = MORI_NO_DEADLINE;
	mori_workers_start(&target->workers, MORI_WORKLOAD_BENCH_IO, 1, request);
	json_decref(target->node.env);
}

static void stop_target(struct target *target)
{
	int64_t deadline = mori_deadline_in(EXIT_SECONDS);
	int node;

	mori_workers_send(&target->node, json_pack("{ss}", "do", "end"), mori_deadline_in(1));
	while (target->node.running && !mori_deadline_passed(deadline))
		json_decref(mori_workers_next(&target->workers, deadline, &node));
}

/* Closes @peer. */
static int run_with(struct mori_bench_io_options *options, struct mori_peer *peer)
{
	struct target target = { { peer },
				 { &target.node, 1 },
				 options->plan.initiator.timeout_ms / 1e3 };
	struct mori_bench_io_result lost = { &options->plan };
	char own_address[INET6_ADDRSTRLEN];
	int status;

	mori_workers_plan(&target.workers, MORI_DEVICE_CPU, false);
	if (peer->error) {
		lost.error = mori_format("%s: %s; %s", peer->name, peer->error, peer->fix);
		status = conclude(options, &lost);
	} else {
		choose_hosts(&options->plan, target.node.plan, own_address);
		start_target(options, &target);
		status = initiate(options, &target);
		stop_target(&target);
	}
	free(lost.error);
	mori_workers_free(&target.workers);
	mori_peer_close(peer);
	return status;
}

/* Without a peer, the target runs on this node. */
static int run_with_peer(struct mori_bench_io_options *options)
{
	struct mori_reach reach = options->targets.reach;

	if (options->peer)
		reach.deadline = mori_now() + options->plan.initiator.timeout_ms * MORI_MILLISECOND;
	return run_with(options, mori_peer_open(options->peer, &reach));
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
		status = run_with_peer(options);
	} else if (count == 1) {
		status = run_with(options, peers[0]);
	} else {
		mori_complain("bench-io runs on two nodes, and the launcher gave %d", count + 1);
		while (count)
			mori_peer_close(peers[--count]);
	}
	free(peers);
	return status;
}

static int run_bench_io(int argc, char **argv)
{
	struct mori_bench_io_options options;
	int status;

	mori_bench_io_parse(argc, argv, &options);
	set_log_level(options.log_level);
	if (options.devices)
		setenv("MORI_RDMA_DEVICES", options.devices, 1);
	options.targets.reach.deadline = mori_deadline_in(LISTEN_SECONDS);
	if (options.targets.reach.listen)
		status = mori_listen(&options.targets.reach, "bench-io", options.json);
	else if (options.launched)
		status = run_as_rank(&options);
	else
		status = run_with_peer(&options);
	mori_hosts_free(&options.targets.hosts);
	free(options.plan.shapes);
	return status;
}

const struct mori_subcommand mori_bench_io_command = {
	"bench-io", "Measure and verify the IO engine's transfers, here or to a peer", run_bench_io
};
