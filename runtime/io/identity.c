/*
 * The engines known to this engine. A key survives a restart and an instance does not, so only a
 * key's latest instance may notify. A removed instance has no access at all.
 */
#include <stdlib.h>

#include "runtime/io/client.h"
#include "runtime/io/peer.h"

struct mori_io_identity *mori_io_identity_find(const struct mori_io_engine *engine, uint64_t sender,
					       uint64_t instance)
{
	struct mori_io_identity *identity;

	LIST_FOREACH(identity, &engine->identities, link)
		if (identity->sender == sender && identity->instance == instance)
			break;
	return identity;
}

struct mori_io_identity *mori_io_identity_admit(struct mori_io_engine *engine, uint64_t sender,
						uint64_t instance)
{
	struct mori_io_identity *identity = mori_io_identity_find(engine, sender, instance), *other;

	if (!identity) {
		identity = malloc(sizeof(*identity));
		if (!identity)
			return NULL;
		LIST_INSERT_HEAD(&engine->identities, identity, link);
	}
	identity->sender = sender;
	identity->instance = instance;
	identity->superseded = identity->removed = identity->unconfirmed = false;
	LIST_FOREACH(other, &engine->identities, link)
		other->superseded |= other->sender == sender && other != identity;
	mori_io_inbox_forget_others(&engine->inbox, sender, instance);
	return identity;
}

void mori_io_identities_free(struct mori_io_engine *engine)
{
	LIST_FOREACH_SAFE(identity, &engine->identities, link)
		free(identity);
}

static bool has_removed_client(const struct mori_io_engine *engine, uint64_t sender)
{
	const struct mori_io_client *client;

	TAILQ_FOREACH(client, &engine->clients, link)
		if (client->identity && client->identity->sender == sender &&
		    client->identity->removed)
			break;
	return client;
}

static int remove_peer(struct mori_io_engine *engine, const char *key)
{
	struct mori_io_peer *peer = mori_io_peer_find(engine, key);
	uint64_t sender = mori_hash(key, strlen(key));
	int64_t deadline = mori_now() + engine->timeout;
	struct mori_io_identity *identity;
	bool known = false;

	LIST_FOREACH(identity, &engine->identities, link) {
		if (identity->sender == sender && !identity->removed)
			identity->removed = identity->unconfirmed = true;
		known |= identity->sender == sender && identity->unconfirmed;
	}
	if (!known)
		return mori_log_error(ENOENT, "no peer has that key");
	if (peer)
		mori_io_peer_retire(peer, "it was removed");
	mori_io_wake(&engine->control_wakeup);
	while (has_removed_client(engine, sender))
		if (!mori_io_await(engine, &engine->changed, deadline))
			return mori_log_error(
				EBUSY,
				"the peer may still access this engine's memory: it is stopped in a copy");
	LIST_FOREACH(identity, &engine->identities, link)
		identity->unconfirmed &= identity->sender != sender;
	return 0;
}

int mori_io_peer_remove(struct mori_io_engine *engine, const char *key)
{
	int err;

	if (!engine || !key)
		return mori_log_error(EINVAL, "removing a peer takes an engine and a key");
	mori_io_lock(engine);
	err = remove_peer(engine, key);
	mori_io_unlock(engine);
	return err;
}
