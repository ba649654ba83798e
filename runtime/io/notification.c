/* The target's end of notifications. A sender reports success only once it has their ack. */
#include "runtime/io/caller.h"

/* A sender stops at MORI_IO_INBOX_SIZE, beside the transfers that it had under way. */
#define MAX_UNACKNOWLEDGED (16 * (uint64_t)MORI_IO_INBOX_SIZE)

/* A rail whose path has been closed since has finished its writes. May let go of the lock. */
static int flush_rails(struct mori_io_caller *caller, uint64_t device, uint32_t rails,
		       uint32_t *flushed)
{
	struct mori_io_engine *engine = caller->engine;
	int err = 0;

	rails &= mori_io_caller_rails(caller) & ~*flushed;
	if (!rails || !engine->flushes || !engine->gpus[device])
		return 0;
	for (int r = MORI_IO_FIRST_NIC; r < engine->rail_count && !err; r++)
		if (rails >> r & 1)
			err = mori_io_rail_flush(engine, r, engine->gpus[device]);
	*flushed |= rails;
	return err;
}

void mori_io_on_notify(struct mori_io_caller *caller, struct mori_codec *in,
		       uint32_t flushed[MORI_IO_MAX_GPUS])
{
	struct mori_io_engine *engine = caller->engine;
	struct mori_io_news news = { caller->identity->sender, caller->identity->instance,
				     mori_get(in) };
	uint64_t rails, device;
	int err;

	news.failed = mori_get(in);
	rails = mori_get(in);
	device = mori_get_below(in, MORI_IO_MAX_GPUS);
	in->bad |= caller->notifications - caller->acknowledged == MAX_UNACKNOWLEDGED;
	if (in->bad)
		return;
	err = flush_rails(caller, device, rails, &flushed[device]);
	/* Its ids would be taken for those of the engine that has its key now. */
	if (caller->identity->superseded) {
		mori_io_caller_refuse(caller, ESTALE, "a newer engine has this one's key");
		return;
	}
	if (err) {
		news.failed = true;
		mori_io_caller_refuse(caller, err, mori_last_error());
	}
	if (mori_io_inbox_put(&engine->inbox, &news)) {
		mori_io_caller_refuse(caller, ENOMEM, "it has no memory for a notification");
		return;
	}
	caller->notifications++;
	if (!engine->unacknowledged++ && engine->inbox.count > MORI_IO_INBOX_SIZE)
		mori_log(MORI_LOG_WARN, "%d notifications are not taken; their senders now wait",
			 MORI_IO_INBOX_SIZE);
	pthread_cond_broadcast(&engine->changed);
}

void mori_io_notifications_acknowledge(struct mori_io_caller *caller)
{
	struct mori_io_engine *engine = caller->engine;
	size_t room = MORI_IO_INBOX_SIZE + engine->unacknowledged;
	uint64_t count = MIN(caller->notifications - caller->acknowledged,
			     room - MIN(room, engine->inbox.count));
	struct mori_codec out;

	if (!count || caller->ended)
		return;
	caller->acknowledged += count;
	engine->unacknowledged -= count;
	out = mori_io_channel_begin(&caller->channel, MORI_IO_NOTIFIED, sizeof(uint64_t));
	mori_put(&out, caller->acknowledged);
	mori_io_send(engine, &caller->channel, &out);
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
	if (result != -EINPROGRESS && engine->unacknowledged)
		mori_io_wake(&engine->control_alarm);
	mori_io_unlock(engine);
	return result;
}
