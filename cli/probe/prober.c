/* The probe service: its table of requests, and those that read the node and open its ports. */
#include "cli/probe/prober.h"

#include <sys/mman.h>

#include "cli/collect/node.h"
#include "cli/remote/interfaces.h"
#include "runtime/base/env.h"
#include "runtime/base/numa.h"
#include "runtime/base/root.h"
#include "runtime/base/socket.h"

#define SEPARATORS ", \t"

static void close_port(struct mori_prober_port *port)
{
	mori_prober_close_gpu(port);
	mori_net_mr_deregister(port->host.mr);
	if (port->host.bytes)
		munmap(port->host.bytes, MORI_PORT_BYTES);
	mori_net_close(port->device);
	json_decref(port->counters);
	*port = (struct mori_prober_port){ 0 };
}

/* The runtime step needs the locked memory and the GPUs for itself. */
static const char *close_ports(struct mori_prober *prober, const json_t *request MORI_UNUSED,
			       json_t *reply MORI_UNUSED)
{
	mori_prober_stop_servers(prober);
	mori_prober_release_endpoints(prober);
	for (int i = 0; i < prober->port_count; i++)
		close_port(&prober->ports[i]);
	/* Children inherit the CPUs that the last probe was kept to. */
	sched_setaffinity(0, sizeof(prober->cpus), &prober->cpus);
	return NULL;
}

struct mori_prober_port *mori_prober_port(struct mori_prober *prober, const json_t *request)
{
	long index = mori_json_int(request, "port", -1);

	if (index < 0 || index >= prober->port_count || !prober->ports[index].device)
		return NULL;
	return &prober->ports[index];
}

struct mori_node_options mori_prober_options(const struct mori_prober *prober)
{
	const json_t *choice = prober->choice;

	return (struct mori_node_options){
		.root = mori_json_text(choice, "root", ""),
		.live = !mori_json(choice, "root") || mori_json_true(choice, "live"),
		.tcp = mori_json_true(choice, "tcp"),
		.devices = mori_json_text(choice, "devices", NULL),
		.devices_may_differ = mori_json_true(choice, "remote"),
		.lldp_seconds = mori_json_real(choice, "lldp_seconds", 0),
		.job_env = mori_json(choice, "env")
	};
}

/* devices, remote, env, root, live -> node, or lacks_root */
static const char *collect_facts(struct mori_prober *prober, const json_t *request, json_t *reply)
{
	struct mori_node_options options;

	/* The vendors' tools under that folder would be run. */
	if (mori_json(request, "root") && !mori_agent_is_logged_in(prober->agent))
		return "a token is not enough to name a folder here";
	json_decref(prober->choice);
	prober->choice = json_deep_copy(request);
	options = mori_prober_options(prober);
	if (*options.root && !mori_root_exists(options.root, "/.")) {
		mori_json_set_bool(reply, "lacks_root", true);
	} else if (!mori_json_true(request, "known")) {
		json_decref(prober->facts);
		prober->facts = mori_node_collect(&options);
		json_object_set(reply, "node", prober->facts);
	}
	return NULL;
}

static struct mori_prober_port *add_port(struct mori_prober *prober, const json_t *wanted)
{
	struct mori_prober_port *port = &prober->ports[prober->port_count++];

	port->path = (struct mori_net_path){ (int)mori_json_int(wanted, "sl", 0),
					     (int)mori_json_int(wanted, "tc", 0),
					     (int)mori_json_int(wanted, "gid_index", MORI_GID_BEST),
					     (int)mori_json_int(wanted, "mtu", 0) };
	port->path.pkey_index = (int)mori_json_int(wanted, "pkey_index", 0);
	return port;
}

/* @err is how opening its device went. */
static void finish_port(struct mori_prober_port *port, const char *name, int err, json_t *ports)
{
	json_t *description = mori_json_append_object(ports);
	struct mori_probe_memory *host = &port->host;
	char address[INET6_ADDRSTRLEN];

	mori_json_set_text(description, "name", name);
	if (!err) {
		mori_json_set_text(description, "address",
				   mori_address_text(port->device->address, address));
		/* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): the open call set it */
		host->bytes = mori_numa_alloc(MORI_PORT_BYTES, port->device->numa);
		err = host->bytes ? mori_random(&port->seed, sizeof(port->seed)) : -ENOMEM;
	}
	if (!err)
		err = mori_memory_prepare(host, port->seed);
	if (!err)
		err = mori_net_mr_register(port->device, host->bytes, MORI_PORT_BYTES, &host->mr);
	if (!err)
		return;
	mori_json_set_text(description, "error", mori_last_error());
	close_port(port);
}

static void open_nic(struct mori_prober *prober, const json_t *wanted, json_t *ports)
{
	struct mori_prober_port *port = add_port(prober, wanted);
	const char *name = mori_json_text(wanted, "name", "?");

	for (size_t i = 0; prober->has_topo && i < prober->topo.nic_count; i++)
		if (!strcmp(prober->topo.nics[i].name, name))
			port->nic = &prober->topo.nics[i];
	finish_port(port, name,
		    port->nic ? mori_net_open_verbs(port->nic, &port->path, &port->device)
			      : mori_log_error(ENODEV, "it has vanished"),
		    ports);
}

static void open_interface(struct mori_prober *prober, const json_t *wanted, const char *name,
			   const struct mori_interface *found, json_t *ports)
{
	struct mori_prober_port *port = add_port(prober, wanted);

	finish_port(port, name,
		    found ? mori_net_open_tcp(name, found->address, &port->path, &port->device)
			  : mori_log_error(ENODEV, "no interface of that name has an address"),
		    ports);
}

static bool knows_any_interface(const char *names)
{
	struct mori_interface found;

	mori_each_word(name, names, SEPARATORS)
		if (mori_interface_by_name(name, &found))
			return true;
	return false;
}

static void open_interfaces(struct mori_prober *prober, const json_t *wanted,
			    const struct mori_interface *fallback, json_t *ports)
{
	const char *names = mori_json_text(wanted, "names", mori_env_text("MORI_SOCKET_IFNAME"));
	struct mori_interface found;

	/* A peer that knows none of the names chooses its own. */
	if (!names || (mori_json_true(prober->choice, "remote") && !knows_any_interface(names)))
		names = "";
	mori_each_word(name, names, SEPARATORS)
		if (*name && prober->port_count < MORI_MAX_PORTS)
			open_interface(prober, wanted, name,
				       mori_interface_by_name(name, &found) ? &found : NULL, ports);
	if (!prober->port_count)
		open_interface(prober, wanted, fallback->name, fallback, ports);
}

/* nics: [{name, sl, tc, gid_index, pkey_index, mtu}] or tcp: {names, tc}; toward
 * -> ports, address
 */
static const char *open_ports(struct mori_prober *prober, const json_t *request, json_t *reply)
{
	struct mori_node_options options = mori_prober_options(prober);
	json_t *ports = mori_json_add_array(reply, "ports");
	struct mori_interface control;
	char address[INET6_ADDRSTRLEN];

	if (prober->port_count || prober->has_topo)
		return "the ports are open already";
	if (json_array_size(mori_json(request, "nics")) > MORI_MAX_PORTS)
		return "at most 64 NICs can be probed; choose some with --devices";
	if (!mori_interface_toward(mori_json_text(request, "toward", ""), &control))
		mori_interface_for_control(prober->control, &control);
	mori_json_set_text(reply, "address", mori_address_text(control.address, address));
	if (mori_json(request, "tcp")) {
		open_interfaces(prober, mori_json(request, "tcp"), &control, ports);
		return NULL;
	}
	prober->has_topo = !mori_node_read_topo(&options, &prober->topo);
	mori_each(wanted, mori_json(request, "nics"))
		open_nic(prober, wanted, ports);
	return NULL;
}

static json_t *read_counters(const struct mori_nic *nic)
{
	MORI_AUTO_JSON json_t *facts = json_pack("{sssisb}", "name", nic->name, "port", nic->port,
						 "infiniband", nic->infiniband);
	json_t *netdevs = mori_json_add_array(facts, "ports");

	for (int i = 0; i < nic->ports.count; i++)
		json_array_append_new(netdevs, mori_json_new_text(nic->ports.names[i]));
	return mori_counters_read(&(struct mori_node_options){ "", .live = true }, facts);
}

static json_t *rise_between(const json_t *before, json_t *after)
{
	json_t *risen = json_object(), *value;
	const char *name;

	json_object_foreach(after, name, value) {
		json_t *earlier = json_object_get(before, name);

		if (earlier && json_integer_value(value) >= json_integer_value(earlier))
			mori_json_set_int(risen, name,
					  json_integer_value(value) - json_integer_value(earlier));
	}
	return risen;
}

/* -> ports: how far each port's counters rose since the last count, or null */
static const char *count_ports(struct mori_prober *prober, const json_t *request MORI_UNUSED,
			       json_t *reply)
{
	json_t *ports = mori_json_add_array(reply, "ports");

	for (struct mori_prober_port *port = prober->ports;
	     port < prober->ports + prober->port_count; port++) {
		json_t *now = port->nic ? read_counters(port->nic) : NULL;

		json_array_append_new(ports, json_object_size(port->counters)
						     ? rise_between(port->counters, now)
						     : json_null());
		json_decref(port->counters);
		port->counters = now;
	}
	return NULL;
}

static const struct {
	const char *name;
	mori_operation *run;
} operations[] = {
	{ "facts", collect_facts },
	{ "watch", mori_prober_watch },
	{ "open", open_ports },
	{ "close", close_ports },
	{ "count", count_ports },
	{ "open-gpus", mori_prober_open_gpus },
	{ "prepare", mori_prober_prepare },
	{ "connect", mori_prober_connect },
	{ "reach", mori_prober_reach },
	{ "stream", mori_prober_stream },
	{ "verify", mori_prober_verify },
	{ "echo", mori_prober_echo },
	{ "ping", mori_prober_ping },
	{ "soak-start", mori_prober_soak_start },
	{ "soak-sample", mori_prober_soak_sample },
	{ "soak-stop", mori_prober_soak_stop },
	{ "perftest-serve", mori_prober_perftest_serve },
	{ "perftest-run", mori_prober_perftest_run },
};

static const char *handle_request(void *prober, const json_t *request, json_t *reply)
{
	const char *refusal = "it is not known here";

	for (size_t i = 0; i < ARRAY_SIZE(operations); i++)
		if (mori_json_is(request, "do", operations[i].name))
			refusal = operations[i].run(prober, request, reply);
	/* The next request must not find endpoints that this one left half made. */
	if (refusal)
		mori_prober_release_endpoints(prober);
	return refusal;
}

static void *open_service(struct mori_agent *agent)
{
	struct mori_prober *prober = mori_alloc(1, sizeof(*prober));

	/* Failures go back in the replies. */
	mori_log_set_level(MORI_LOG_OFF);
	prober->agent = agent;
	prober->control = agent->channel.in;
	sched_getaffinity(0, sizeof(prober->cpus), &prober->cpus);
	return prober;
}

static void close_service(void *state)
{
	struct mori_prober *prober = state;
	MORI_AUTO_JSON json_t *unsent = json_object();

	mori_prober_soak_stop(prober, NULL, unsent);
	close_ports(prober, NULL, NULL);
	if (prober->has_topo)
		mori_topo_free(&prober->topo);
	json_decref(prober->choice);
	json_decref(prober->facts);
	free(prober);
}

const struct mori_agent_service mori_probe_service = { open_service, close_service, handle_request,
						       mori_prober_idle };
