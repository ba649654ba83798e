/* Granting a client access to one memory, and revoking it. */
#include <stdlib.h>

#include "runtime/io/client.h"
#include "runtime/io/peer.h"

/* A running client gets this long to unmap the memory. After that, an idle gate is enough. */
#define MAX_UNMAP_TIME MORI_SECOND

struct lookup {
	uint64_t route, id, address, size;
	uint8_t secret[16];
	bool same_node; /* and the client has the local backend */
	uint64_t address_space;
	struct mori_process process;
};

static void free_grant(struct mori_io_grant *grant)
{
	pthread_cond_broadcast(&grant->client->engine->changed);
	LIST_REMOVE(grant, of_memory);
	LIST_REMOVE(grant, of_client);
	free(grant);
}

static void revoke_grant(struct mori_io_grant *grant)
{
	if (!grant->direct)
		free_grant(grant);
	else if (!grant->revoked_at)
		grant->revoked_at = mori_now();
}

void mori_io_grants_revoke(struct mori_io_memory *memory)
{
	LIST_FOREACH_SAFE(grant, &memory->grants, of_memory) {
		struct mori_io_client *client = grant->client;

		if (client->ended)
			continue;
		client->revocations++;
		if (client->gate)
			client->gate->revocations = client->revocations;
		mori_io_send(memory->engine, &client->channel, MORI_IO_REVOKE, &grant->route, 1);
		revoke_grant(grant);
	}
}

void mori_io_grants_end(struct mori_io_client *client)
{
	if (client->gate)
		client->gate->revocations = MORI_IO_GATE_SHUT;
	LIST_FOREACH_SAFE(grant, &client->grants, of_client)
		revoke_grant(grant);
}

void mori_io_grants_service(struct mori_io_client *client, bool gone)
{
	int64_t unmapped_if_before;

	if (!gone &&
	    !((client->revocations || client->ended) && mori_io_gate_is_idle(client->gate)))
		return;
	unmapped_if_before = mori_now() - MIN(client->engine->timeout / 4, MAX_UNMAP_TIME);
	LIST_FOREACH_SAFE(grant, &client->grants, of_client)
		if (gone || (grant->revoked_at && grant->revoked_at < unmapped_if_before))
			free_grant(grant);
}

/* Without the gate or the pidfd, only the client's messages tell that it has released memory. */
static void offer_gate(struct mori_io_client *client, const struct lookup *lookup,
		       struct mori_gpu_ipc *ipc)
{
	struct mori_gpu *cpu = client->engine->cpu;

	if (client->pidfd < 0)
		client->pidfd = mori_process_open(lookup->process);
	mori_log_expect_failure(true);
	if (!client->gate && !mori_gpu_alloc(cpu, MORI_GPU_MEMORY_SHARED, sizeof(*client->gate),
					     (void **)&client->gate))
		client->gate->revocations = client->revocations;
	if (client->gate)
		mori_gpu_ipc_export(cpu, client->gate, ipc);
	mori_log_expect_failure(false);
}

/* May release the lock. If the memory cannot be shared, @why receives the reason. */
static enum mori_io_sharing share(struct mori_io_memory *memory, const struct lookup *lookup,
				  struct mori_gpu_ipc *ipc, char why[MORI_IO_TEXT_SIZE])
{
	struct mori_io_engine *engine = memory->engine;
	bool same_process = lookup->address_space == engine->address_space;
	struct mori_gpu *owner = memory->gpu ? memory->gpu->gpu : memory->allocator;
	int err;

	if (!lookup->same_node || !(engine->backends & MORI_IO_LOCAL))
		return MORI_IO_UNSHARED;
	if (same_process && !memory->chunks.count)
		return MORI_IO_SAME_PROCESS;
	if (!owner)
		return MORI_IO_BY_PID;
	mori_log_expect_failure(true);
	if (memory->chunks.count) {
		err = mori_io_chunks_offer(memory, ipc);
	} else {
		mori_io_unlock(engine);
		err = mori_gpu_ipc_export(owner, memory->start, ipc);
		mori_io_lock(engine);
	}
	mori_log_expect_failure(false);
	if (err) {
		snprintf(why, MORI_IO_TEXT_SIZE, "at the peer, %s", mori_last_error());
		return MORI_IO_UNSHARED;
	}
	if (!memory->chunks.count)
		return MORI_IO_MAPPABLE;
	return same_process ? MORI_IO_SAME_PROCESS_CHUNKS : MORI_IO_CHUNKS;
}

static void put_rkeys(struct mori_codec *out, const struct mori_net_mr_set *mrs)
{
	mori_put(out, mrs->mr_size);
	mori_put(out, mrs->lead);
	for (size_t i = 0; i < mrs->count; i++)
		mori_put(out, mrs->mrs[i]->rkey);
}

static void put_offer(struct mori_io_client *client, const struct mori_io_memory *memory,
		      const struct lookup *lookup, enum mori_io_sharing sharing,
		      const struct mori_gpu_ipc *ipc, const char *why)
{
	unsigned int backends = client->engine->backends;
	size_t size = MORI_IO_SMALL_MESSAGE;
	struct mori_gpu_ipc gate = { 0 };
	struct mori_codec out;
	uint32_t rails = 0;

	if (mori_io_is_other_process(sharing))
		offer_gate(client, lookup, &gate);
	if (backends & MORI_IO_RDMA)
		rails = memory->rails & ~(1u << MORI_IO_TCP_RAIL);
	if (backends & MORI_IO_TCP || (backends & MORI_IO_LOCAL && lookup->same_node))
		rails |= 1u << MORI_IO_TCP_RAIL;
	for (int r = 0; r < MORI_IO_MAX_RAILS; r++)
		size += memory->mr_sets[r].count * sizeof(uint64_t);
	out = mori_io_channel_begin(&client->channel, MORI_IO_FOUND, size);
	mori_put(&out, lookup->route);
	mori_put(&out, 0);
	mori_put(&out, memory->gpu != NULL);
	mori_put(&out, sharing);
	mori_put(&out, client->engine->process.pid_namespace);
	mori_put(&out, client->engine->process.pid);
	mori_put(&out, sharing ? (uintptr_t)memory->desc.secret : 0);
	mori_put(&out, memory->gpu ? memory->desc.device : 0);
	mori_put_bytes(&out, ipc->handle, sizeof(ipc->handle));
	mori_put(&out, ipc->size);
	mori_put(&out, ipc->offset);
	mori_put_bytes(&out, gate.handle, sizeof(gate.handle));
	mori_put(&out, memory->near_rail);
	mori_put(&out, backends & MORI_IO_RDMA ? memory->nics : 0);
	mori_put(&out, memory->narrow);
	mori_put_text(&out, why, MORI_IO_TEXT_SIZE);
	mori_put(&out, rails);
	for (int r = 0; r < MORI_IO_MAX_RAILS; r++)
		if (rails >> r & 1)
			put_rkeys(&out, &memory->mr_sets[r]);
	mori_io_channel_end(&client->channel, &out);
}

static void grant_memory(struct mori_io_client *client, struct mori_io_memory *memory,
			 const struct lookup *lookup)
{
	char why[MORI_IO_TEXT_SIZE] = "";
	struct mori_gpu_ipc ipc = { 0 };
	enum mori_io_sharing sharing;
	struct mori_io_grant *grant;

	memory->users++;
	sharing = share(memory, lookup, &ipc, why);
	grant = memory->closing ? NULL : malloc(sizeof(*grant));
	if (grant) {
		*grant = (struct mori_io_grant){ .client = client,
						 .route = lookup->route,
						 .memory = memory,
						 .direct = sharing != MORI_IO_UNSHARED };
		LIST_INSERT_HEAD(&memory->grants, grant, of_memory);
		LIST_INSERT_HEAD(&client->grants, grant, of_client);
		client->trusted = true;
		put_offer(client, memory, lookup, sharing, &ipc, why);
	} else if (memory->closing) {
		mori_io_client_deny(client, MORI_IO_FOUND, lookup->route, ESTALE,
				    "its memory was deregistered");
	} else {
		mori_io_client_deny(client, MORI_IO_FOUND, lookup->route, ENOMEM,
				    "it is out of memory");
	}
	mori_io_memory_put(memory);
}

void mori_io_on_lookup(struct mori_io_client *client, struct mori_codec *in)
{
	struct mori_io_memory *memory;
	struct lookup lookup;

	lookup.route = mori_get(in);
	lookup.id = mori_get(in);
	lookup.address = mori_get(in);
	lookup.size = mori_get(in);
	mori_get_bytes(in, lookup.secret, sizeof(lookup.secret));
	lookup.same_node = mori_get(in);
	lookup.address_space = mori_get(in);
	lookup.process.pid_namespace = mori_get(in);
	lookup.process.pid = mori_get(in);
	if (in->bad)
		return;
	LIST_FOREACH(memory, &client->engine->memories, link)
		if (memory->desc.id == lookup.id && !memory->closing)
			break;
	if (!memory)
		mori_io_client_deny(client, MORI_IO_FOUND, lookup.route, ESTALE,
				    "its memory was deregistered");
	else if (!mori_secret_equal(lookup.secret, memory->desc.secret, sizeof(lookup.secret)))
		mori_io_client_deny(client, MORI_IO_FOUND, lookup.route, EACCES,
				    "the memory's secret is wrong");
	else if (lookup.address != memory->desc.address || lookup.size != memory->desc.size)
		mori_io_client_deny(client, MORI_IO_FOUND, lookup.route, ERANGE,
				    "the descriptor's address or size is not that of the memory");
	else
		grant_memory(client, memory, &lookup);
}

static struct mori_io_grant *named_grant(struct mori_io_client *client, struct mori_codec *in)
{
	uint64_t route = mori_get(in);
	struct mori_io_grant *grant;

	LIST_FOREACH(grant, &client->grants, of_client)
		if (grant->route == route)
			break;
	return grant;
}

void mori_io_on_release(struct mori_io_client *client, struct mori_codec *in)
{
	struct mori_io_grant *grant = named_grant(client, in);

	if (grant)
		free_grant(grant);
}

void mori_io_on_by_wire(struct mori_io_client *client, struct mori_codec *in)
{
	struct mori_io_grant *grant = named_grant(client, in);

	if (!grant)
		return;
	grant->direct = false;
	if (grant->revoked_at)
		free_grant(grant);
}

static void answer(struct mori_io_grant *grant, int rail, int err, const char *why)
{
	const struct mori_net_mr_set *mrs = &grant->memory->mr_sets[rail];
	struct mori_io_channel *channel = &grant->client->channel;
	struct mori_codec out = mori_io_channel_begin(
		channel, MORI_IO_REGISTERED, MORI_IO_SMALL_MESSAGE + mrs->count * sizeof(uint64_t));

	grant->asked_rails &= ~(1u << rail);
	mori_put(&out, grant->route);
	mori_put(&out, rail);
	mori_put(&out, -err);
	if (err)
		mori_put_text(&out, why, MORI_IO_TEXT_SIZE);
	else
		put_rkeys(&out, mrs);
	mori_io_channel_end(channel, &out);
}

void mori_io_grants_answer(struct mori_io_memory *memory, int rail, int err, const char *why)
{
	struct mori_io_grant *grant;

	LIST_FOREACH(grant, &memory->grants, of_memory)
		if (grant->asked_rails >> rail & 1 && !grant->revoked_at)
			answer(grant, rail, err, why);
}

/* Without a grant there is no answer: the client has been sent the revocation. */
void mori_io_on_register(struct mori_io_client *client, struct mori_codec *in)
{
	struct mori_io_grant *grant = named_grant(client, in);
	int rail = (int)mori_get_below(in, MORI_IO_MAX_RAILS);

	if (in->bad || !grant || grant->revoked_at)
		return;
	grant->asked_rails |= 1u << rail;
	if (!(grant->memory->nics >> rail & 1))
		answer(grant, rail, -ENODEV, "it has no such NIC");
	else if (grant->memory->rails >> rail & 1)
		answer(grant, rail, 0, NULL);
	else if (!mori_io_memory_register_on(grant->memory, rail))
		answer(grant, rail, -ENOMEM, "it is out of memory");
}
