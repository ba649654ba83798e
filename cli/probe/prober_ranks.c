/* Starting an agent's ranks for the runtime step, and collecting what they say. */
#include <stdlib.h>

#include "cli/probe/prober.h"
#include "cli/remote/peer.h"
#include "cli/util/subprocess.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/shmem/shmem.h"

#define MAX_RANKS 16
#define CPU_RANKS 2
#define SECONDS 100

/* alone -> kind, device, count, id; or unknown */
const char *mori_prober_plan_ranks(struct mori_prober *prober, const json_t *request, json_t *reply)
{
	enum mori_device_kind kind = MORI_DEVICE_AUTO;
	struct mori_rendezvous meeting;
	struct mori_shmem_id id;
	int count;

	/* The ranks need the locked memory and the GPUs for themselves. */
	mori_prober_close_ports(prober);
	if (mori_device_find(&kind, &count) || mori_rendezvous_create(true, &meeting)) {
		mori_json_set_text(reply, "unknown", mori_last_error());
		return NULL;
	}
	if (!mori_json_true(request, "alone")) {
		memcpy(meeting.root.address, prober->interface.address,
		       sizeof(meeting.root.address));
		meeting.binding = MORI_BIND_ROOT_IF_OWN;
	}
	id = mori_shmem_id_of(&meeting);
	json_object_set_new(reply, "id", mori_json_new_hex(&id, sizeof(id)));
	mori_json_set_int(reply, "kind", kind);
	mori_json_set_text(reply, "device", mori_gpu_kind_name(kind));
	mori_json_set_int(reply, "count",
			  kind == MORI_DEVICE_CPU ? CPU_RANKS : MIN(count, MAX_RANKS));
	return NULL;
}

static struct mori_peer *start_rank(const struct mori_prober *prober, const json_t *request,
				    int place)
{
	struct mori_peer *rank = mori_peer_adopt("rank", -1, mori_deadline_in(SECONDS));
	json_t *orders = json_deep_copy(request), *env = mori_json(orders, "env");

	mori_json_set_int(orders, "rank", mori_json_int(request, "first", 0) + place);
	mori_json_set_int(orders, "index",
			  mori_json_int(request, "kind", 0) == MORI_DEVICE_CPU ? 0 : place);
	if (env && !mori_env_text("MORI_SOCKET_IFNAME"))
		mori_json_set_text(env, "MORI_SOCKET_IFNAME", prober->interface.name);
	mori_peer_spawn(rank, (const char *[]){ "/proc/self/exe", "agent", "--rank", NULL }, false);
	if (!rank->error)
		mori_channel_send(&rank->channel, orders, rank->deadline);
	json_decref(orders);
	return rank;
}

static void hear_rank(struct mori_peer *rank, json_t *result)
{
	json_t *news;
	char *words;
	int status;

	while (!rank->error && !mori_channel_receive(&rank->channel, &news, rank->deadline))
		json_object_set_new(result, mori_json_text(news, "step", "?"), news);
	status = rank->child ? mori_child_wait(rank->child, mori_deadline_in(1))
			     : MORI_CHILD_NOT_FOUND;
	words = rank->child ? mori_child_last_words(rank->child) : NULL;
	if (status < 0)
		mori_json_set_format(result, "ended", "it hung for %d s", SECONDS);
	else if (status)
		mori_json_set_format(result, "ended", "it ended with %s %d%s%s",
				     status > 128 ? "signal" : "status",
				     status > 128 ? status - 128 : status,
				     words && *words ? ": " : "", words ? words : "");
	free(words);
}

/*
 * id, kind, first, per_node, ranks, host, tcp, env -> ranks: [{rank, gpu, ended, and each step's
 * news}]
 */
const char *mori_prober_run_ranks(struct mori_prober *prober, const json_t *request, json_t *reply)
{
	long count = mori_json_int(request, "per_node", 0),
	     kind = mori_json_int(request, "kind", 0);
	json_t *results = mori_json_add_array(reply, "ranks");
	struct mori_peer *ranks[MAX_RANKS];

	if (count < 1 || count > MAX_RANKS || kind < MORI_DEVICE_CPU || kind > MORI_DEVICE_CUDA)
		return "the ranks or their device are out of range";
	for (int i = 0; i < count; i++)
		ranks[i] = start_rank(prober, request, i);
	for (int i = 0; i < count; i++) {
		json_t *result = mori_json_append_object(results);
		char address[16];

		mori_json_set_int(result, "rank", mori_json_int(request, "first", 0) + i);
		if (kind != MORI_DEVICE_CPU && !mori_gpu_pci_address(kind, i, address))
			mori_json_set_text(result, "gpu", address);
		hear_rank(ranks[i], result);
	}
	for (int i = 0; i < count; i++) {
		mori_peer_lose(ranks[i], "", "it is done");
		mori_peer_close(ranks[i]);
	}
	return NULL;
}
