/* Removing a peer: it is no longer a target, and loses its rights as an initiator. */
#include <stdlib.h>

#include "runtime/io/caller.h"
#include "runtime/io/peer.h"

struct mori_io_ban {
	LIST_ENTRY(mori_io_ban) link;
	uint64_t sender, instance;
	bool unconfirmed; /* its removal gave -EBUSY, and may be called again */
};

bool mori_io_is_banned(const struct mori_io_engine *engine, uint64_t sender, uint64_t instance)
{
	const struct mori_io_ban *ban;

	LIST_FOREACH(ban, &engine->bans, link)
		if (ban->sender == sender && ban->instance == instance)
			break;
	return ban;
}

void mori_io_bans_lift(struct mori_io_engine *engine, uint64_t sender)
{
	LIST_FOREACH_SAFE(ban, &engine->bans, link) {
		if (ban->sender != sender)
			continue;
		LIST_REMOVE(ban, link);
		free(ban);
	}
}

void mori_io_bans_free(struct mori_io_engine *engine)
{
	LIST_FOREACH_SAFE(ban, &engine->bans, link)
		free(ban);
}

static int add_ban(struct mori_io_engine *engine, uint64_t sender, uint64_t instance)
{
	struct mori_io_ban *ban;

	if (mori_io_is_banned(engine, sender, instance))
		return 0;
	ban = malloc(sizeof(*ban));
	if (!ban)
		return mori_log_errno(ENOMEM, "remove a peer");
	*ban = (struct mori_io_ban){ .sender = sender, .instance = instance, .unconfirmed = true };
	LIST_INSERT_HEAD(&engine->bans, ban, link);
	return 0;
}

/* Returns whether any of the sender's bans was unconfirmed. */
static bool confirm_bans(struct mori_io_engine *engine, uint64_t sender)
{
	struct mori_io_ban *ban;
	bool any = false;

	LIST_FOREACH(ban, &engine->bans, link) {
		any |= ban->sender == sender && ban->unconfirmed;
		ban->unconfirmed &= ban->sender != sender;
	}
	return any;
}

static bool has_removed_caller(const struct mori_io_engine *engine, uint64_t sender)
{
	const struct mori_io_caller *caller;

	TAILQ_FOREACH(caller, &engine->callers, link)
		if (caller->removed && caller->sender == sender)
			break;
	return caller;
}

static int remove_peer(struct mori_io_engine *engine, const char *key)
{
	struct mori_io_peer *peer = mori_io_peer_find(engine, key);
	uint64_t sender = mori_hash(key, strlen(key));
	int64_t deadline = mori_now() + engine->timeout;
	int err = peer ? add_ban(engine, sender, peer->desc.instance) : 0;
	struct mori_io_caller *caller;

	TAILQ_FOREACH(caller, &engine->callers, link) {
		if (err || !caller->greeted || caller->sender != sender)
			continue;
		err = add_ban(engine, sender, caller->instance);
		caller->removed = true;
	}
	if (err)
		return err;
	if (peer)
		mori_io_peer_retire(peer, "it was removed");
	mori_io_wake(&engine->control_alarm);
	while (has_removed_caller(engine, sender))
		if (!mori_io_await(engine, &engine->changed, deadline))
			return mori_log_error(
				EBUSY,
				"the peer may still touch this engine's memory: it is stopped in a copy");
	return confirm_bans(engine, sender) || peer
		       ? 0
		       : mori_log_error(ENOENT, "no peer has that key");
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
