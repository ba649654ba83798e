/* One node's end of mori bench-ep PEER... Its ranks end when the caller goes. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/ep/bench.h"
#include "cli/remote/ep_nodes.h"
#include "cli/remote/interfaces.h"
#include "cli/util/command.h"
#include "cli/util/jsonl.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/base/identity.h"
#include "runtime/shmem/shmem.h"

#define SEND_SECONDS 60
/* The caller reaches the other nodes one by one before it gives its order. */
#define ORDER_SECONDS 3600
#define MOST_OPTIONS 64

static int tell(struct mori_channel *caller, const char *key, json_t *value)
{
	json_t *message = json_pack("{so}", key, value);
	int err = mori_channel_send(caller, message, mori_deadline_in(SEND_SECONDS));

	json_decref(message);
	return err;
}

/* The ranks meet where the caller is known to reach this node. */
static int greet(struct mori_channel *caller)
{
	char machine[MORI_NODE_ID_SIZE] = "", host[MORI_HOST_NAME_SIZE] = "",
	     id[MORI_RENDEZVOUS_TEXT_SIZE];
	enum mori_device_kind kind = MORI_DEVICE_AUTO;
	struct mori_interface interface;
	struct mori_rendezvous meeting;
	json_t *greeting = json_object();
	int gpus, err;

	mori_interface_for_control(STDIN_FILENO, &interface);
	if (!mori_env_text("MORI_SOCKET_IFNAME"))
		setenv("MORI_SOCKET_IFNAME", interface.name, 1);
	mori_node_id("", machine);
	gethostname(host, sizeof(host) - 1);
	mori_json_set_text(greeting, "machine", machine);
	mori_json_set_text(greeting, "host", host);
	mori_json_set_bool(greeting, "traces", mori_env_text(MORI_EP_TRACE_VARIABLE));
	mori_json_set_int(greeting, "gpus",
			  mori_device_find(&kind, &gpus) || kind == MORI_DEVICE_CPU ? 0 : gpus);
	if (mori_rendezvous_create(false, &meeting)) {
		mori_json_set_text(greeting, "error", mori_last_error());
	} else {
		mori_rendezvous_text(&meeting, id);
		mori_json_set_text(greeting, "id", id);
	}
	err = mori_channel_send(caller, greeting, mori_deadline_in(SEND_SECONDS));
	json_decref(greeting);
	return err;
}

static int start_ranks(const json_t *order, bool (*is_allowed)(const char *option))
{
	char *argv[MOST_OPTIONS + 5] = { "mori", "bench-ep" };
	const char *trace_path = mori_env_text(MORI_EP_TRACE_VARIABLE);
	struct mori_ep_ranks ranks = { mori_json_text(order, "id", ""),
				       (int)mori_json_int(order, "first", -1),
				       (int)mori_json_int(order, "node_ranks", 0),
				       (int)mori_json_int(order, "ranks", 0) };
	json_t *options = mori_json(order, "options");
	int count = 2, status;

	if (ranks.all > MORI_MAX_RANKS || ranks.count < 1 || ranks.count > ranks.all ||
	    ranks.first < 0 || ranks.first > ranks.all - ranks.count ||
	    json_array_size(options) > MOST_OPTIONS) {
		mori_complain("the caller's order makes no sense");
		return MORI_EXIT_USAGE;
	}
	for (size_t i = 0; i < json_array_size(options); i++) {
		const char *option = json_string_value(json_array_get(options, i));

		if (!option || !is_allowed(option) ||
		    (mori_same(option, "--cmd=trace") && !ranks.first && !trace_path)) {
			mori_complain("another node may not ask for '%s'", option ? option : "");
			return MORI_EXIT_USAGE;
		}
		argv[count++] = (char *)option;
	}
	argv[count++] = mori_format("--gpu-per-node=%d", ranks.count);
	if (trace_path)
		argv[count] = mori_format("--trace-file=%s", trace_path);
	return mori_ep_spawn_some(&ranks, argv, mori_json_real(order, "timeout", 0), &status)
		       ? MORI_EXIT_INCOMPLETE
		       : status;
}

/* Passes on the whole lines that are there. -ECONNRESET once all writers have ended. */
static int pass_on(struct mori_channel *caller, struct mori_channel *output, const char *key)
{
	char *line;
	int err;

	while (!(err = mori_channel_read_line(output, &line, mori_now() + MORI_MILLISECOND))) {
		tell(caller, key, mori_json_new_text(line));
		free(line);
	}
	return err;
}

/* False if the caller has gone. It sends nothing after its order, so any news is that. */
static bool relay(struct mori_channel *caller, int out, int err)
{
	struct mori_channel outputs[] = { mori_channel_open(out, out),
					  mori_channel_open(err, err) };
	struct pollfd watched[] = { { out, POLLIN }, { err, POLLIN }, { caller->in, POLLIN } };
	bool there = true;

	while (there && (watched[0].fd >= 0 || watched[1].fd >= 0)) {
		poll(watched, ARRAY_SIZE(watched), MORI_EP_HEARTBEAT_SECONDS * 1000);
		for (int i = 0; i < 2; i++)
			if (watched[i].revents &&
			    pass_on(caller, &outputs[i], i ? "err" : "out") != -ETIMEDOUT)
				watched[i].fd = -1;
		there = !watched[2].revents &&
			!mori_channel_write(caller, "\n", 1, mori_deadline_in(SEND_SECONDS));
	}
	for (int i = 0; i < 2; i++)
		mori_channel_free(&outputs[i]);
	return there;
}

static int run_order(struct mori_channel *caller, const json_t *order,
		     bool (*is_allowed)(const char *option))
{
	pid_t parent = getpid(), child;
	int out[2], err[2], status = 0;

	signal(SIGCHLD, SIG_DFL);
	if (pipe2(out, O_CLOEXEC) || pipe2(err, O_CLOEXEC))
		return MORI_EXIT_INCOMPLETE;
	child = fork();
	if (!child) {
		if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)
			_exit(MORI_EXIT_INCOMPLETE);
		dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
		dup2(out[1], STDOUT_FILENO);
		dup2(err[1], STDERR_FILENO);
		_exit(start_ranks(order, is_allowed));
	}
	close(out[1]);
	close(err[1]);
	if (child < 0 || !relay(caller, out[0], err[0]) || waitpid(child, &status, 0) != child ||
	    !WIFEXITED(status))
		return MORI_EXIT_INCOMPLETE;
	return WEXITSTATUS(status);
}

int mori_ep_nodes_serve(bool (*is_allowed)(const char *option))
{
	struct mori_channel caller = mori_channel_open(STDIN_FILENO, STDOUT_FILENO);
	int status = MORI_EXIT_INCOMPLETE;
	json_t *order;

	if (!greet(&caller) &&
	    !mori_channel_receive(&caller, &order, mori_deadline_in(ORDER_SECONDS))) {
		status = run_order(&caller, order, is_allowed);
		tell(&caller, "status", json_integer(status));
		json_decref(order);
	}
	mori_channel_free(&caller);
	return status;
}
