/* Making and connecting an agent's ends of the connections between ports. */
#include <stdlib.h>

#include "cli/probe/prober.h"
#include "cli/util/parallel.h"

#define MAX_ENDS (MORI_MAX_PORTS * MORI_MAX_PORTS)
/* Some providers fail only for queue pairs that are made from several threads, as jobs do. */
#define CREATING_THREADS 4
/* Connecting waits a second for ARP wherever there is no path. */
#define CONNECTING_THREADS 64

void mori_end_fail(struct mori_end *end, const char *reason)
{
	if (!end->error)
		end->error = mori_format("%s", reason);
}

void mori_prober_release_ends(struct mori_prober *prober)
{
	for (struct mori_end *end = prober->ends; end < prober->ends + prober->end_count; end++) {
		for (int i = 0; i < end->queue_count; i++)
			mori_net_qp_destroy(end->queues[i]);
		mori_net_cq_destroy(end->cq);
		free(end->error);
	}
	free(prober->ends);
	prober->ends = prober->echoing = NULL;
	prober->end_count = 0;
}

struct mori_end *mori_prober_end(struct mori_prober *prober, const json_t *request)
{
	long index = mori_json_int(request, "end", -1);

	if (index < 0 || index >= prober->end_count || !prober->ends[index].connected)
		return NULL;
	return &prober->ends[index];
}

static void create_end(void *ends, int index)
{
	struct mori_end *end = (struct mori_end *)ends + index;
	struct mori_net_device *device = end->port->device;
	int depth = end->queue_count * MORI_PROBE_DEPTH;
	int err = device->software ? mori_net_cq_create_waitable(device, depth, &end->cq)
				   : mori_net_cq_create(device, depth, &end->cq);

	for (int i = 0; i < end->queue_count && !err; i++)
		err = mori_net_qp_create(end->cq, MORI_PROBE_DEPTH, &end->queues[i]);
	if (err)
		mori_end_fail(end, mori_last_error());
}

static json_t *describe_end(const struct mori_end *end)
{
	json_t *description, *queues;

	if (end->error)
		return json_pack("{so}", "error", mori_json_new_text(end->error));
	description = json_pack("{sIsIsIsI}", "base", (json_int_t)(uintptr_t)end->memory->bytes,
				"key", (json_int_t)end->memory->region->rkey, "seed",
				(json_int_t)end->port->seed, "slot", (json_int_t)end->slot);
	queues = mori_json_add_array(description, "queues");
	for (int i = 0; i < end->queue_count; i++)
		json_array_append_new(queues, mori_json_new_hex(&end->queues[i]->address,
								sizeof(struct mori_net_address)));
	return description;
}

/* ends: [{port}], queues, gpu -> ends: [{base, key, seed, slot, queues} or {error}] */
const char *mori_prober_prepare(struct mori_prober *prober, const json_t *request, json_t *reply)
{
	json_t *wanted = mori_json(request, "ends"), *ends = mori_json_add_array(reply, "ends");
	long queues = mori_json_int(request, "queues", 1);
	size_t slots[MORI_MAX_PORTS] = { 0 };

	mori_prober_release_ends(prober);
	if (json_array_size(wanted) > MAX_ENDS || queues < 1 || queues > MORI_PROBE_QUEUES)
		return "there are too many ends or queues";
	prober->ends = mori_alloc(json_array_size(wanted), sizeof(*prober->ends));
	mori_each(one, wanted) {
		struct mori_prober_port *port = mori_prober_port(prober, one, "port");
		struct mori_end *end = &prober->ends[prober->end_count];

		if (!port || slots[port - prober->ports] == MORI_MAX_PORTS)
			return "a port is not open, or has too many ends";
		*end = (struct mori_end){ port,
					  mori_json_true(request, "gpu") ? &port->gpu : &port->host,
					  .queue_count = (int)queues,
					  .slot = slots[port - prober->ports]++ * MORI_SLOT_BYTES };
		if (!end->memory->region)
			return "a port has no GPU memory";
		prober->end_count++;
		if (!end->slot &&
		    mori_memory_clear(end->memory, MORI_LANDING, MORI_PORT_BYTES - MORI_LANDING))
			mori_end_fail(end, mori_last_error());
	}
	mori_parallel(prober->end_count, CREATING_THREADS, create_end, prober->ends);
	for (int i = 0; i < prober->end_count; i++)
		json_array_append_new(ends, describe_end(&prober->ends[i]));
	return NULL;
}

struct connecting {
	struct mori_end *ends;
	const json_t *remotes;
};

static void connect_end(void *context, int index)
{
	const struct connecting *all = context;
	json_t *remote = json_array_get(all->remotes, index);
	struct mori_end *end = &all->ends[index];

	end->remote.base = mori_json_int(remote, "base", 0);
	end->remote.key = mori_json_int(remote, "key", 0);
	end->remote.seed = mori_json_int(remote, "seed", 0);
	end->remote.slot = mori_json_int(remote, "slot", 0);
	for (int i = 0; i < end->queue_count && !end->error; i++) {
		json_t *hex = json_array_get(mori_json(remote, "queues"), i);
		struct mori_net_address address;

		if (!mori_from_hex(json_string_value(hex), &address, sizeof(address)))
			mori_end_fail(end, "the other end has no queue");
		else if (mori_net_qp_connect(end->queues[i], &address))
			mori_end_fail(end, mori_last_error());
	}
	end->connected = !end->error;
}

/* remotes: what the other ends' agent described, in our ends' order -> ends: [{error}] */
const char *mori_prober_connect(struct mori_prober *prober, const json_t *request, json_t *reply)
{
	struct connecting all = { prober->ends, mori_json(request, "remotes") };
	json_t *ends = mori_json_add_array(reply, "ends");

	mori_parallel(prober->end_count, CONNECTING_THREADS, connect_end, &all);
	for (int i = 0; i < prober->end_count; i++)
		mori_json_set_text(mori_json_append_object(ends), "error", prober->ends[i].error);
	return NULL;
}
