/* Creating and connecting an agent's endpoints: a CQ and its QPs for each connection. */
#include "cli/probe/prober.h"
#include "cli/util/parallel.h"

#define MAX_ENDPOINTS (MORI_MAX_PORTS * MORI_MAX_PORTS)
/* Some providers fail only for QPs that are made from several threads, as jobs do. */
#define CREATING_THREADS 4
/* Connecting waits a second for ARP wherever there is no path. */
#define CONNECTING_THREADS 64

void mori_probe_fail(struct mori_probe_endpoint *endpoint, const char *reason)
{
	if (!endpoint->error)
		endpoint->error = mori_format("%s", reason);
}

void mori_prober_release_endpoints(struct mori_prober *prober)
{
	for (struct mori_probe_endpoint *endpoint = prober->endpoints;
	     endpoint < prober->endpoints + prober->endpoint_count; endpoint++) {
		for (int i = 0; i < endpoint->qp_count; i++)
			mori_net_qp_destroy(endpoint->qps[i]);
		mori_net_cq_destroy(endpoint->cq);
		free(endpoint->error);
	}
	free(prober->endpoints);
	prober->endpoints = prober->echoing = NULL;
	prober->endpoint_count = 0;
}

struct mori_probe_endpoint *mori_prober_endpoint(struct mori_prober *prober, const json_t *request)
{
	long index = mori_json_int(request, "endpoint", -1);

	if (index < 0 || index >= prober->endpoint_count || !prober->endpoints[index].connected)
		return NULL;
	return &prober->endpoints[index];
}

static void create_endpoint(void *endpoints, int index)
{
	struct mori_probe_endpoint *endpoint = (struct mori_probe_endpoint *)endpoints + index;
	struct mori_net_device *device = endpoint->port->device;
	int depth = endpoint->qp_count * MORI_PROBE_DEPTH;
	int err = device->software ? mori_net_cq_create_waitable(device, depth, &endpoint->cq)
				   : mori_net_cq_create(device, depth, &endpoint->cq);

	for (int i = 0; i < endpoint->qp_count && !err; i++)
		err = mori_net_qp_create(endpoint->cq, MORI_PROBE_DEPTH, &endpoint->qps[i]);
	if (err)
		mori_probe_fail(endpoint, mori_last_error());
}

static json_t *describe_endpoint(const struct mori_probe_endpoint *endpoint)
{
	json_t *description, *qps;

	if (endpoint->error)
		return json_pack("{so}", "error", mori_json_new_text(endpoint->error));
	description =
		json_pack("{sIsIsIsI}", "base", (json_int_t)(uintptr_t)endpoint->memory->bytes,
			  "key", (json_int_t)endpoint->memory->mr->rkey, "seed",
			  (json_int_t)endpoint->port->seed, "slot", (json_int_t)endpoint->slot);
	qps = mori_json_add_array(description, "qps");
	for (int i = 0; i < endpoint->qp_count; i++)
		json_array_append_new(qps, mori_json_new_hex(&endpoint->qps[i]->address,
							     sizeof(struct mori_net_address)));
	return description;
}

/* endpoints: [{port}], qps, gpu -> endpoints: [{base, key, seed, slot, qps} or {error}] */
const char *mori_prober_prepare(struct mori_prober *prober, const json_t *request, json_t *reply)
{
	json_t *wanted = mori_json(request, "endpoints"),
	       *endpoints = mori_json_add_array(reply, "endpoints");
	long qps = mori_json_int(request, "qps", 1);
	size_t slots[MORI_MAX_PORTS] = { 0 };

	mori_prober_release_endpoints(prober);
	if (json_array_size(wanted) > MAX_ENDPOINTS || qps < 1 || qps > MORI_PROBE_QPS)
		return "there are too many endpoints or QPs";
	prober->endpoints = mori_alloc(json_array_size(wanted), sizeof(*prober->endpoints));
	mori_each(one, wanted) {
		struct mori_prober_port *port = mori_prober_port(prober, one);
		struct mori_probe_endpoint *endpoint = &prober->endpoints[prober->endpoint_count];

		if (!port || slots[port - prober->ports] == MORI_MAX_PORTS)
			return "a port is not open, or has too many endpoints";
		*endpoint = (struct mori_probe_endpoint){
			port, mori_json_true(request, "gpu") ? &port->gpu : &port->host,
			.qp_count = (int)qps,
			.slot = slots[port - prober->ports]++ * MORI_SLOT_BYTES
		};
		if (!endpoint->memory->mr)
			return "a port has no GPU memory";
		prober->endpoint_count++;
		if (!endpoint->slot && mori_memory_clear(endpoint->memory, MORI_RECV_BUFFER,
							 MORI_PORT_BYTES - MORI_RECV_BUFFER))
			mori_probe_fail(endpoint, mori_last_error());
	}
	mori_parallel(prober->endpoint_count, CREATING_THREADS, create_endpoint, prober->endpoints);
	for (int i = 0; i < prober->endpoint_count; i++)
		json_array_append_new(endpoints, describe_endpoint(&prober->endpoints[i]));
	return NULL;
}

struct connecting {
	struct mori_probe_endpoint *endpoints;
	const json_t *remotes;
};

static void connect_endpoint(void *context, int index)
{
	const struct connecting *all = context;
	json_t *remote = json_array_get(all->remotes, index);
	struct mori_probe_endpoint *endpoint = &all->endpoints[index];

	endpoint->remote.base = mori_json_int(remote, "base", 0);
	endpoint->remote.key = mori_json_int(remote, "key", 0);
	endpoint->remote.seed = mori_json_int(remote, "seed", 0);
	endpoint->remote.slot = mori_json_int(remote, "slot", 0);
	for (int i = 0; i < endpoint->qp_count && !endpoint->error; i++) {
		json_t *hex = json_array_get(mori_json(remote, "qps"), i);
		struct mori_net_address address;

		if (!mori_from_hex(json_string_value(hex), &address, sizeof(address)))
			mori_probe_fail(endpoint, "the other endpoint has no QP");
		else if (mori_net_qp_connect(endpoint->qps[i], &address))
			mori_probe_fail(endpoint, mori_last_error());
	}
	endpoint->connected = !endpoint->error;
}

/* remotes: the other agent's endpoints, in the order of ours -> endpoints: [{error}] */
const char *mori_prober_connect(struct mori_prober *prober, const json_t *request, json_t *reply)
{
	struct connecting all = { prober->endpoints, mori_json(request, "remotes") };
	json_t *endpoints = mori_json_add_array(reply, "endpoints");

	mori_parallel(prober->endpoint_count, CONNECTING_THREADS, connect_endpoint, &all);
	for (int i = 0; i < prober->endpoint_count; i++)
		mori_json_set_text(mori_json_append_object(endpoints), "error",
				   prober->endpoints[i].error);
	return NULL;
}
