/* The control thread: connections, the NICs' events, and deadlines. */
#include <poll.h>
#include <sys/epoll.h>

#include "runtime/io/client.h"
#include "runtime/io/peer.h"

#define EVENTS_PER_ROUND 64
/* An event's tag is a pointer to a peer, or with this bit to a client. */
#define CLIENT_TAG 1

/* Indexes of the polled descriptors. Index 0 is the wakeup's. */
enum {
	LISTENER = 1,
	CHUNK_LISTENER,
	CHANNELS,
	FIRST_RAIL,
};

struct control {
	struct mori_io_engine *engine;
	struct pollfd fds[FIRST_RAIL + MORI_IO_MAX_RAILS];
	int rail_count;
	int64_t next_tick;
};

bool mori_io_send(struct mori_io_engine *engine, struct mori_io_channel *channel,
		  enum mori_io_message kind, const uint64_t *fields, size_t count)
{
	struct mori_codec out = mori_io_channel_begin(channel, kind, count * sizeof(*fields));

	for (size_t i = 0; i < count; i++)
		mori_put(&out, fields[i]);
	mori_io_channel_end(channel, &out);
	if (channel->err || mori_io_channel_has_output(channel))
		mori_io_wake(&engine->control_wakeup);
	return !out.bad;
}

static struct pollfd watch_listener(const struct mori_listener *listener)
{
	return (struct pollfd){ listener->is_open ? listener->wait_fd : -1, POLLIN };
}

static void watch_all(struct control *control)
{
	struct mori_io_engine *engine = control->engine;
	struct mori_io_client *client;
	struct mori_io_peer *peer;

	control->fds[LISTENER] = watch_listener(&engine->listener);
	control->fds[CHUNK_LISTENER] = watch_listener(&engine->chunk_listener);
	control->fds[CHANNELS] = (struct pollfd){ engine->channels, POLLIN };
	control->rail_count = engine->rail_count;
	for (int r = 0; r < engine->rail_count; r++) {
		const struct mori_io_rail *rail = &engine->rails[r];

		control->fds[FIRST_RAIL + r] = (struct pollfd){
			rail->device && rail->err != -ENODEV ? rail->device->event_fd : -1, POLLIN
		};
	}
	LIST_FOREACH(peer, &engine->peers, link)
		mori_io_channel_watch(&peer->channel, engine->channels, (uintptr_t)peer);
	TAILQ_FOREACH(client, &engine->clients, link)
		mori_io_channel_watch(&client->channel, engine->channels,
				      (uintptr_t)client | CLIENT_TAG);
}

static void take_messages(struct mori_io_engine *engine)
{
	struct epoll_event events[EVENTS_PER_ROUND];
	int count = epoll_wait(engine->channels, events, EVENTS_PER_ROUND, 0);

	for (int i = 0; i < count; i++) {
		void *owner = (void *)(uintptr_t)(events[i].data.u64 & ~(uint64_t)CLIENT_TAG);
		struct mori_io_client *client = owner;
		struct mori_io_peer *peer = owner;

		if (events[i].data.u64 & CLIENT_TAG) {
			mori_io_client_receive(client);
			mori_io_channel_flush(&client->channel);
		} else {
			mori_io_peer_receive(peer);
			mori_io_channel_flush(&peer->channel);
		}
	}
}

static void take_events(struct control *control)
{
	struct mori_io_engine *engine = control->engine;

	if (control->fds[LISTENER].revents)
		mori_io_client_accept(engine);
	if (control->fds[CHUNK_LISTENER].revents)
		mori_io_chunks_serve(engine);
	for (int r = 0; r < control->rail_count; r++) {
		short events = control->fds[FIRST_RAIL + r].revents;

		if (events)
			engine->rails[r].err = events == POLLIN
						       ? mori_net_check(engine->rails[r].device)
						       : -ENODEV;
	}
	if (control->fds[CHANNELS].revents)
		take_messages(engine);
}

static void service(struct control *control)
{
	struct mori_io_engine *engine = control->engine;
	bool tick = mori_deadline_passed(control->next_tick);

	if (tick) {
		mori_io_transfers_expire(engine);
		/* Evicts silent connections, and retries after descriptors ran out. */
		if (engine->listener.pending_count || engine->listener.stalled)
			mori_io_client_accept(engine);
		if (engine->chunk_listener.pending_count || engine->chunk_listener.stalled)
			mori_io_chunks_serve(engine);
		control->next_tick = mori_now() + MORI_IO_TICK;
	}
	mori_io_failures_check_rails(engine);
	mori_io_transfers_flush(engine);
	mori_io_jobs_service(engine);
	mori_io_clients_service(engine, tick);
	mori_io_path_sets_pump(engine);
	LIST_FOREACH_SAFE(peer, &engine->peers, link)
		mori_io_peer_service(peer, tick);
}

void *mori_io_control_main(void *argument)
{
	struct control control = { .engine = argument };
	struct mori_io_engine *engine = argument;
	struct mori_io_wakeup *wakeup = &engine->control_wakeup;

	mori_io_lock(engine);
	for (bool stopping = false; !stopping || !LIST_EMPTY(&engine->workers);) {
		watch_all(&control);
		/* A wakeup may have come while this thread was working without the lock. */
		mori_io_sleep(engine, wakeup, control.fds, FIRST_RAIL + control.rail_count,
			      wakeup->signaled ? 0 : control.next_tick);
		take_events(&control);
		wakeup->signaled = false;
		stopping = engine->stopping;
		service(&control);
	}
	mori_io_unlock(engine);
	return NULL;
}
