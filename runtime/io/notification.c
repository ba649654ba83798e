/* The target's half of notifications. A sender reports success only after their ack. */
#include "runtime/io/client.h"

/* A sender stops at MORI_IO_INBOX_SIZE, plus the transfers that it had in flight. */
#define MAX_UNACKNOWLEDGED (16 * (uint64_t)MORI_IO_INBOX_SIZE)

/* A rail whose path has since closed has finished its writes. May release the lock. */
static int flush_rails(struct mori_io_client *client, uint64_t device, uint32_t rails,
		       uint32_t *flushed)
{
	struct mori_io_engine *engine = client->engine;

	rails &= mori_io_client_rails(client) & ~*flushed;
	if (!rails || !engine->flushes || !engine->gpus[device])
		return 0;
	*flushed |= rails;
	return mori_io_rails_flush(engine, rails, engine->gpus[device]);
}

void mori_io_on_notify(struct mori_io_client *client, struct mori_codec *in,
		       uint32_t flushed[MORI_IO_MAX_GPUS])
{
	struct mori_io_engine *engine = client->engine;
	struct mori_io_notification notification = { client->identity->sender,
						     client->identity->instance, mori_get(in) };
	uint64_t rails, device;
	int err;

	notification.failed = mori_get(in);
	rails = mori_get(in);
	device = mori_get_below(in, MORI_IO_MAX_GPUS);
	in->bad |= client->notifications - client->acked == MAX_UNACKNOWLEDGED;
	if (in->bad)
		return;
	err = flush_rails(client, device, rails, &flushed[device]);
	/* This client's ids would be taken for those of the engine that now has its key. */
	if (client->identity->superseded) {
		mori_io_client_refuse(client, ESTALE, "a newer engine has this one's key");
		return;
	}
	if (err) {
		notification.failed = true;
		mori_io_client_refuse(client, err, mori_last_error());
	}
	if (mori_io_inbox_put(&engine->inbox, &notification)) {
		mori_io_client_refuse(client, ENOMEM, "it has no memory for a notification");
		return;
	}
	client->notifications++;
	if (!engine->unacked++ && engine->inbox.count > MORI_IO_INBOX_SIZE)
		mori_log(MORI_LOG_WARN, "%d notifications are not taken; their senders now wait",
			 MORI_IO_INBOX_SIZE);
	pthread_cond_broadcast(&engine->changed);
}

void mori_io_notifications_ack(struct mori_io_client *client)
{
	struct mori_io_engine *engine = client->engine;
	size_t room = MORI_IO_INBOX_SIZE + engine->unacked;
	uint64_t count =
		MIN(client->notifications - client->acked, room - MIN(room, engine->inbox.count));

	if (!count || client->ended)
		return;
	client->acked += count;
	engine->unacked -= count;
	mori_io_send(engine, &client->channel, MORI_IO_NOTIFIED, &client->acked, 1);
}

int mori_io_notification_wait(struct mori_io_engine *engine, const char *key, uint64_t id,
			      int timeout_ms)
{
	int64_t deadline;
	uint64_t sender;
	int result;

	if (!engine || !key)
		return mori_log_error(EINVAL,
				      "waiting for a notification takes an engine and a key");
	sender = mori_hash(key, strlen(key));
	deadline = mori_now() + (timeout_ms < 0 ? engine->timeout : timeout_ms * MORI_MILLISECOND);
	mori_io_lock(engine);
	do
		result = mori_io_inbox_take(&engine->inbox, sender, id);
	while (result == -EINPROGRESS && mori_io_await(engine, &engine->changed, deadline));
	if (result != -EINPROGRESS && engine->unacked)
		mori_io_wake(&engine->control_wakeup);
	mori_io_unlock(engine);
	return result;
}
