/* Running ib_write_bw and ib_write_lat on an agent's ports. */
#include <arpa/inet.h>
#include <poll.h>
#include <unistd.h>

#include "cli/probe/prober.h"
#include "cli/util/lines.h"
#include "common/subprocess.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/base/socket.h"
#include "runtime/gpu/gpu.h"

#define START_SECONDS 40
#define RUN_SECONDS 60
#define MAX_ARGUMENTS 24
#define TCP_LISTEN_STATE " 0A "

struct command {
	char *argv[MAX_ARGUMENTS + 1];
	int count;
};

static void MORI_PRINTF(2, 3) add(struct command *command, const char *format, ...)
{
	command->argv[command->count++] = MORI_FORMAT_ARGUMENTS(format);
}

/* Distributions build perftest without GPU memory, so people keep a build of their own. */
static void add_program(struct command *command, const char *name)
{
	const char *prefix = mori_env_text("MORI_PERFTEST_PREFIX"), *home = mori_env_text("HOME");
	MORI_AUTO_FREE char *own =
		prefix ? mori_format("%s/bin/%s", prefix, name)
		       : mori_format("%s/.local/mori-perftest/bin/%s", home ? home : "", name);

	add(command, "%s", access(own, X_OK) ? name : own);
}

static void add_test(struct command *command, const struct mori_prober_port *port,
		     const json_t *test)
{
	bool latency = mori_json_true(test, "latency");

	add_program(command, latency ? "ib_write_lat" : "ib_write_bw");
	add(command, "--ib-dev=%s", port->nic->name);
	add(command, "--ib-port=%d", port->nic->port);
	if (!port->nic->infiniband) {
		add(command, "--gid-index=%d", port->device->gid_index);
		add(command, "--tclass=%d", port->path.traffic_class);
	}
	add(command, "--sl=%d", port->path.service_level);
	if (mori_json_true(test, "ipv6"))
		add(command, "--ipv6-addr");
	add(command, "--CPU-freq");
	add(command, "--size=%ld", mori_json_int(test, "size", 2));
	add(command, "--iters=%ld", mori_json_int(test, "iterations", 5));
	if (port->path.pkey_index)
		add(command, "--pkey_index=%d", port->path.pkey_index);
	if (port->path.mtu)
		add(command, "--mtu=%d", port->path.mtu);
	if (!latency) {
		add(command, "--qp=%ld", mori_json_int(test, "qps", 1));
		add(command, "--report_gbits");
	}
	if (mori_json_true(test, "gpu") && port->gpu.gpu) {
		const struct mori_gpu_info *gpu = mori_gpu_info(port->gpu.gpu);
		const char *kind = gpu->kind == MORI_DEVICE_CUDA ? "cuda" : "rocm";

		add(command, "--use_%s=%d", kind, gpu->index);
		if (port->gpu.dmabuf)
			add(command, "--use_%s_dmabuf", kind);
	}
}

/* Returns NULL after noting in @result why not. */
static struct mori_child *start(struct mori_prober *prober, const json_t *test, long socket,
				const char *server, json_t *result)
{
	struct mori_prober_port *port = mori_prober_port(prober, test);
	struct command command = { 0 };
	struct mori_child *child = NULL;
	int err;

	if (!port || !port->nic) {
		mori_json_set_text(result, "unable", "a port is not an open RDMA device");
		return NULL;
	}
	add_test(&command, port, test);
	add(&command, "--port=%ld", socket);
	if (server) {
		add(&command, "--");
		add(&command, "%s", server);
	}
	err = mori_child_start((const char *const *)command.argv,
			       &(struct mori_child_options){ .dies_with_mori = true }, &child);
	if (err)
		mori_json_set_format(result, "unable",
				     "%s: it is not installed, or cannot be run: %s",
				     command.argv[0], strerror(-err));
	while (command.count)
		free(command.argv[--command.count]);
	return child;
}

/* Asked of the kernel, since a test connection would use up the server's one accept. */
static bool is_listening(long socket)
{
	static const char *const tables[] = { "/proc/net/tcp", "/proc/net/tcp6" };
	char line[256], wanted[16];

	snprintf(wanted, sizeof(wanted), ":%04lX ", socket);
	for (size_t i = 0; i < ARRAY_SIZE(tables); i++) {
		MORI_AUTO_CLOSE FILE *table = fopen(tables[i], "re");

		while (table && fgets(line, sizeof(line), table))
			if (strstr(line, wanted) && strstr(line, TCP_LISTEN_STATE))
				return true;
	}
	return false;
}

static long find_free_socket(void)
{
	struct mori_endpoint anywhere = { 0 };
	int fd = mori_socket_listen(&anywhere);

	if (fd >= 0)
		close(fd);
	return ntohs(anywhere.port_be);
}

/* A perftest that never got as far as sending is no evidence about the path. */
static void describe_failure(struct mori_child *child, bool could_send, json_t *result)
{
	static const char *const signs[] = { "remote address", "Unable to Connect the HCA",
					     "Failed to exchange", "Completion with error" };
	MORI_AUTO_FREE char *output = mori_child_output(child), *lines = mori_last_lines(output);
	bool tried = could_send && mori_child_wait(child, 0) < 0;

	for (size_t i = 0; i < ARRAY_SIZE(signs); i++)
		tried |= could_send && strstr(output, signs[i]);
	/* Such a perftest prints its whole help, so its last lines do not have the error. */
	if (strstr(output, "'--ipv6-addr'"))
		mori_json_set_text(result, "unable",
				   "it is too old for a peer on IPv6, since it lacks --ipv6-addr");
	else
		mori_json_set_text(result, tried ? "error" : "unable",
				   *lines ? lines : "perftest did not end");
}

void mori_prober_stop_servers(struct mori_prober *prober)
{
	for (int i = 0; i < MORI_MAX_PORTS; i++) {
		mori_child_free(prober->servers[i]);
		prober->servers[i] = NULL;
	}
}

/* tests: [{port, latency, size, iterations, qps, gpu, ipv6}] -> tests: [{socket} or {unable}] */
const char *mori_prober_perftest_serve(struct mori_prober *prober, const json_t *request,
				       json_t *reply)
{
	json_t *tests = mori_json(request, "tests"), *results = mori_json_add_array(reply, "tests");
	size_t count = MIN(json_array_size(tests), MORI_MAX_PORTS);
	int64_t deadline = mori_deadline_in(START_SECONDS);
	long sockets[MORI_MAX_PORTS];

	mori_prober_stop_servers(prober);
	for (size_t i = 0; i < count; i++) {
		sockets[i] = find_free_socket();
		prober->servers[i] = start(prober, json_array_get(tests, i), sockets[i], NULL,
					   mori_json_append_object(results));
	}
	for (size_t i = 0; i < count; i++) {
		json_t *result = json_array_get(results, i);

		if (!prober->servers[i])
			continue;
		while (!is_listening(sockets[i]) && !mori_deadline_passed(deadline) &&
		       mori_child_wait(prober->servers[i], mori_deadline_in(0.02)) < 0)
			;
		if (is_listening(sockets[i]))
			mori_json_set_int(result, "socket", sockets[i]);
		else
			describe_failure(prober->servers[i], false, result);
	}
	return NULL;
}

/* server, tests: [the same, and socket] -> tests: [{figure} or {error} or {unable}] */
const char *mori_prober_perftest_run(struct mori_prober *prober, const json_t *request,
				     json_t *reply)
{
	json_t *tests = mori_json(request, "tests"), *results = mori_json_add_array(reply, "tests");
	size_t count = MIN(json_array_size(tests), MORI_MAX_PORTS);
	int64_t deadline = mori_deadline_in(RUN_SECONDS);
	struct mori_child *clients[MORI_MAX_PORTS];

	for (size_t i = 0; i < count; i++) {
		json_t *test = json_array_get(tests, i), *result = mori_json_append_object(results);
		long socket = mori_json_int(test, "socket", 0);

		clients[i] = socket ? start(prober, test, socket,
					    mori_json_text(request, "server", ""), result)
				    : NULL;
	}
	for (size_t i = 0; i < count; i++) {
		json_t *result = json_array_get(results, i);
		int status;
		MORI_AUTO_FREE char *output = NULL;

		if (!clients[i])
			continue;
		status = mori_child_wait(clients[i], deadline);
		output = mori_child_output(clients[i]);
		if (status)
			describe_failure(clients[i], true, result);
		else if (strstr(output, "#bytes"))
			mori_json_set_real(result, "figure", mori_perftest_figure(output));
		else
			mori_json_set_text(result, "unable", "perftest's output is not recognised");
		mori_child_free(clients[i]);
	}
	return NULL;
}
