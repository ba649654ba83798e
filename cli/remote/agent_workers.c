/* The agent's end of workers.h: it starts the worker processes, and relays their events. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>

#include "cli/collect/variables.h"
#include "cli/remote/agent.h"
#include "cli/remote/interfaces.h"
#include "cli/remote/workers.h"
#include "cli/util/command.h"
#include "common/subprocess.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/base/identity.h"
#include "runtime/shmem/shmem.h"

#define SEND_SECONDS 60
#define KILL_SECONDS 10
#define RANK_VARIABLES 4
/* Their text names a device or a choice, and is never a path. */
#define NAMING_VARIABLES                                                                           \
	"MORI_RDMA_DEVICES,MORI_SOCKET_IFNAME,NCCL_NET,NCCL_P2P_DISABLE,NCCL_SOCKET_FAMILY,NCCL_SOCKET_IFNAME," MORI_RCCL_HSA_VARIABLES
/* A worker's exit is also looked for this often, since its child may keep its socket open. */
#define POLL_MS 100
/* So many lines from one worker, and then the others and the deadline have their turn. */
#define BURST 1024

struct worker {
	struct mori_child *child;	 /* NULL once its exit has been reported */
	struct mori_channel events, log; /* a descriptor is -1 once it is closed */
};

struct relay {
	struct mori_agent *agent;
	struct worker *workers;
	int count, running, worst_status;
	int64_t kill_at;
	double grace;
	bool killed;
	int err; /* of the channel to the coordinator */
};

static int describe_devices(enum mori_device_kind kind, json_t *reply)
{
	json_t *gpus = mori_json_add_array(reply, "gpus");
	int count, err = mori_device_find(&kind, &count);

	for (int i = 0; !err && kind != MORI_DEVICE_CPU && i < count; i++) {
		char address[16];

		json_array_append_new(gpus, mori_gpu_pci_address(kind, i, address)
						    ? json_null()
						    : mori_json_new_text(address));
	}
	mori_json_set_int(reply, "kind", kind);
	mori_json_set_text(reply, "device", err ? NULL : mori_gpu_kind_name(kind));
	return err;
}

/* @interface is where rank 0 listens; with NULL, that is MORI_SOCKET_IFNAME unless it is @alone. */
static int describe_rendezvous(const struct mori_interface *interface, bool alone, json_t *reply)
{
	char id[MORI_RENDEZVOUS_TEXT_SIZE];
	struct mori_rendezvous rendezvous;
	int err = mori_rendezvous_create(alone || interface, &rendezvous);

	if (err)
		return err;
	if (interface && !alone) {
		memcpy(rendezvous.root.address, interface->address,
		       sizeof(rendezvous.root.address));
		rendezvous.binding = MORI_BIND_ROOT_IF_OWN;
	}
	mori_rendezvous_text(&rendezvous, id);
	mori_json_set_text(reply, "id", id);
	return 0;
}

const char *mori_agent_plan_workers(struct mori_agent *agent, const json_t *request, json_t *reply)
{
	char machine[MORI_NODE_ID_SIZE] = "", host[MORI_HOST_NAME_SIZE] = "",
	     address[INET6_ADDRSTRLEN];
	long kind = mori_json_int(request, "kind", MORI_DEVICE_AUTO);
	bool alone = mori_json_true(request, "alone"), named = mori_env_text("MORI_SOCKET_IFNAME");
	struct mori_interface interface;
	bool chosen = mori_interface_toward(mori_json_text(request, "address", ""), &interface);

	if (kind != MORI_DEVICE_AUTO && kind != MORI_DEVICE_CPU)
		return "the kind of device is out of range";
	/* Other nodes most likely reach this one as the coordinator does. */
	if (!chosen && !alone && !named) {
		mori_interface_for_control(agent->channel.in, &interface);
		chosen = true;
	}
	if (chosen && !named) {
		mori_json_set_text(reply, "interface", interface.name);
		mori_json_set_text(reply, "address", mori_address_text(interface.address, address));
	}
	mori_node_id("", machine);
	gethostname(host, sizeof(host) - 1);
	mori_json_set_text(reply, "machine", machine);
	mori_json_set_text(reply, "host", host);
	mori_json_set_bool(reply, "has_trace_path", mori_env_text(MORI_WORKER_TRACE_PATH));
	if (describe_devices(kind, reply) ||
	    (mori_json_true(request, "rendezvous") &&
	     describe_rendezvous(chosen ? &interface : NULL, alone, reply)))
		mori_json_set_text(reply, "error", mori_last_error());
	return NULL;
}

/* A token must not let its holder name a file here, and free text may be a path. */
static bool may_set(const struct mori_agent *agent, const char *name)
{
	const struct mori_variable *known = mori_variables;

	if (agent->kind == MORI_AGENT_THREAD || agent->kind == MORI_AGENT_LOGIN ||
	    mori_list_has(NAMING_VARIABLES, name) || mori_starts_with(name, "NCCL_IB_"))
		return true;
	while (known->name && strcmp(known->name, name))
		known++;
	return known->name && known->kind != MORI_VARIABLE_TEXT &&
	       known->kind != MORI_VARIABLE_PRIVATE;
}

/* Returns the request's variables and the rank's, as new strings in a new array. */
static char **make_variables(const struct mori_agent *agent, const json_t *request, int index)
{
	json_t *env = mori_json(request, "env"), *value;
	char **variables = mori_alloc(json_object_size(env) + RANK_VARIABLES + 1, sizeof(char *));
	char **next = variables;
	const char *name;

	if (mori_json(request, "id")) {
		*next++ = mori_format("MORI_UNIQUE_ID=%s", mori_json_text(request, "id", ""));
		*next++ =
			mori_format("MORI_WORLD_SIZE=%ld", mori_json_int(request, "world_size", 0));
		*next++ = mori_format("MORI_RANK=%ld",
				      mori_json_int(request, "first_rank", 0) + index);
		*next++ = mori_format("MORI_LOCAL_RANK=%d", index);
	}
	json_object_foreach(env, name, value)
		if ((mori_starts_with(name, "MORI_") || mori_starts_with(name, "NCCL_") ||
		     mori_starts_with(name, "RCCL_") ||
		     mori_list_has(MORI_RCCL_HSA_VARIABLES, name)) &&
		    json_is_string(value) && may_set(agent, name))
			*next++ = mori_format("%s=%s", name, json_string_value(value));
	return variables;
}

static int start_worker(struct relay *relay, int workload, const json_t *request, int index)
{
	struct worker *worker = &relay->workers[index];
	char **variables = make_variables(relay->agent, request, index);
	struct mori_child_options options = { .output = STDERR_FILENO, variables };
	int err;

	worker->log = (struct mori_channel){ -1, -1 };
	if (mori_json_true(request, "forward_logs"))
		options.output = mori_channel_open_pair(&worker->log);
	err = mori_worker_start(workload, request, &options, &worker->child, &worker->events);
	if (worker->log.in >= 0)
		close(options.output);
	for (char **variable = variables; *variable; variable++)
		free(*variable);
	free(variables);
	return err;
}

/* Takes @event. */
static void send_event(struct relay *relay, const struct worker *worker, json_t *event)
{
	mori_json_set_int(event, "worker", worker - relay->workers);
	pthread_mutex_lock(&relay->agent->lock);
	if (!relay->err)
		relay->err = mori_channel_send(&relay->agent->channel, event,
					       mori_deadline_in(SEND_SECONDS));
	pthread_mutex_unlock(&relay->agent->lock);
	json_decref(event);
}

/* Returns whether lines may be left. */
static bool forward_output(struct relay *relay, struct worker *worker, struct mori_channel *channel)
{
	int err = channel->in < 0 ? -ETIMEDOUT : 0;

	for (int lines = 0; lines < BURST && !err; lines++) {
		json_t *event;
		MORI_AUTO_FREE char *line = NULL;

		if (channel == &worker->events)
			err = mori_channel_receive(channel, &event, 0);
		else if (!(err = mori_channel_read_line(channel, &line, 0)))
			event = json_pack("{ssso}", "event", "log", "text",
					  mori_json_new_text(line));
		if (!err)
			send_event(relay, worker, event);
	}
	if (err && err != -ETIMEDOUT)
		mori_channel_close(channel);
	return !err;
}

static void release_worker(struct worker *worker)
{
	mori_child_free(worker->child);
	worker->child = NULL;
	mori_channel_close(&worker->events);
	mori_channel_close(&worker->log);
}

static void report_exit(struct relay *relay, struct worker *worker, int status)
{
	int signal = MAX(status - MORI_CHILD_SIGNALED, 0);

	if (signal)
		status = MORI_EXIT_INCOMPLETE;
	send_event(relay, worker,
		   json_pack("{sssisisb}", "event", "exit", "status", status, "signal", signal,
			     "timed_out", signal && relay->killed));
	relay->worst_status = mori_worst_status(relay->worst_status, status);
	relay->kill_at = MIN(relay->kill_at, mori_deadline_in(relay->grace));
	relay->running--;
}

/* Returns whether it needs attention again soon. */
static bool service_worker(struct relay *relay, struct worker *worker)
{
	int status = mori_child_wait(worker->child, 0);
	bool more = forward_output(relay, worker, &worker->events);

	more |= forward_output(relay, worker, &worker->log);
	/* Not even SIGKILL ends a process that is stuck in a driver. */
	if (status < 0 && mori_now() - KILL_SECONDS * MORI_SECOND > relay->kill_at)
		status = MORI_CHILD_SIGNALED + SIGKILL;
	if (status < 0 || (more && !relay->killed))
		return more || worker->events.in < 0;
	report_exit(relay, worker, status);
	release_worker(worker);
	return false;
}

static void forward_messages(struct relay *relay)
{
	json_t *request;
	int err;

	while (!(err = mori_channel_receive(&relay->agent->channel, &request, 0))) {
		for (int i = 0; i < relay->count; i++)
			mori_channel_send(&relay->workers[i].events, mori_json(request, "message"),
					  mori_deadline_in(SEND_SECONDS));
		json_decref(request);
	}
	if (err != -ETIMEDOUT)
		relay->err = err;
}

static void run_relay(struct relay *relay)
{
	MORI_AUTO_FREE struct pollfd *watched = mori_alloc(1 + 2 * relay->count, sizeof(*watched));

	watched[0] = (struct pollfd){ relay->agent->channel.in, POLLIN };
	while (relay->running && !relay->err) {
		bool soon = false;

		forward_messages(relay);
		relay->killed = mori_deadline_passed(relay->kill_at);
		for (int i = 0; i < relay->count; i++) {
			struct worker *worker = &relay->workers[i];

			if (relay->killed)
				mori_child_signal(worker->child, SIGKILL);
			soon |= worker->child && service_worker(relay, worker);
			watched[1 + 2 * i] = (struct pollfd){ worker->events.in, POLLIN };
			watched[2 + 2 * i] = (struct pollfd){ worker->log.in, POLLIN };
		}
		if (relay->running)
			poll(watched, 1 + 2 * relay->count, soon ? 1 : POLL_MS);
	}
}

const char *mori_agent_run_workers(struct mori_agent *agent, const json_t *request)
{
	long first = mori_json_int(request, "first_rank", -1),
	     count = mori_json_int(request, "count", 0),
	     world_size = mori_json_int(request, "world_size", 0);
	struct relay relay = { agent,
			       .kill_at = mori_deadline_in(mori_json_real(request, "timeout", 1e9)),
			       .grace = mori_json_real(request, "grace", 1e9) };
	int workload = mori_workload_find(mori_json_text(request, "workload", NULL)), err = 0;

	/* A token is good for these workloads, and not for setup. */
	if (workload < 0)
		return "that is not a workload";
	if (world_size > MORI_MAX_RANKS || count < 1 || count > world_size || first < 0 ||
	    first > world_size - count)
		return "the first rank, the count or the world size is out of range";
	relay.workers = mori_alloc(count, sizeof(*relay.workers));
	for (; relay.count < count && !err; relay.count++)
		err = start_worker(&relay, workload, request, relay.count);
	relay.running = err ? 0 : relay.count;
	run_relay(&relay);
	for (int i = 0; i < relay.count; i++)
		mori_child_signal(relay.workers[i].child, SIGKILL);
	for (int i = 0; i < relay.count; i++)
		release_worker(&relay.workers[i]);
	free(relay.workers);
	if (relay.err)
		agent->worker_status = MORI_EXIT_INCOMPLETE;
	/* How check's ranks ended is a finding in the coordinator's report, like any other. */
	else if (workload >= MORI_WORKLOAD_BENCH_EP)
		agent->worker_status = mori_worst_status(agent->worker_status, relay.worst_status);
	return err ? strerror(-err) : NULL;
}
