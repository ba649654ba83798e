#include "runtime/io/caller.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

/* The listener reads a hello up to the end of its secret, which follows four fields. */
#define SECRET_OFFSET 32
#define HELLO_HEAD_SIZE 48
#define REMOVED "it has removed this engine as a peer"
#define NO_DESCRIPTORS "it has too many open files; raise its ulimit -n"

/* The passive end of a caller's path. */
struct mori_io_served_path {
	LIST_ENTRY(mori_io_served_path) link;
	uint64_t local, remote;
	struct mori_net_qp *queues[MORI_IO_MAX_QUEUES];
};

static void free_path(struct mori_io_caller *caller, struct mori_io_served_path *path)
{
	caller->engine->tcp_paths_served -= path->local == MORI_IO_TCP_RAIL;
	for (int i = 0; i < MORI_IO_MAX_QUEUES; i++)
		mori_net_qp_destroy(path->queues[i]);
	LIST_REMOVE(path, link);
	free(path);
}

static void close_path(struct mori_io_caller *caller, uint64_t local, uint64_t remote)
{
	LIST_FOREACH_SAFE(path, &caller->paths, link)
		if (path->local == local && path->remote == remote)
			free_path(caller, path);
}

uint32_t mori_io_caller_rails(const struct mori_io_caller *caller)
{
	const struct mori_io_served_path *path;
	uint32_t rails = 0;

	LIST_FOREACH(path, &caller->paths, link)
		rails |= 1u << path->local;
	return rails;
}

/* The initiator takes a refusal or the connection's end to mean that nothing more of its can land.
 */
static void end_rights(struct mori_io_caller *caller)
{
	if (caller->ended)
		return;
	LIST_FOREACH_SAFE(path, &caller->paths, link)
		free_path(caller, path);
	mori_io_grants_end(caller);
	caller->ended = true;
}

static void free_caller(struct mori_io_caller *caller)
{
	struct mori_io_engine *engine = caller->engine;

	engine->unacknowledged -= caller->notifications - caller->acknowledged;
	mori_io_channel_close(&caller->channel);
	mori_gpu_free(engine->cpu, MORI_GPU_MEMORY_SHARED, caller->gate);
	if (caller->pidfd >= 0)
		close(caller->pidfd);
	TAILQ_REMOVE(&engine->callers, caller, link);
	free(caller);
	pthread_cond_broadcast(&engine->changed);
}

static int dup_of_any(const struct mori_io_engine *engine)
{
	return fcntl(engine->control_alarm.fd, F_DUPFD_CLOEXEC, 0);
}

static void keep_spare_fd(struct mori_io_engine *engine)
{
	if (engine->spare_fd < 0)
		engine->spare_fd = dup_of_any(engine);
}

static void put_error(struct mori_io_channel *channel, struct mori_codec *out, int err,
		      const char *why)
{
	mori_put(out, abs(err));
	mori_put_text(out, why, MORI_IO_TEXT_SIZE);
	mori_io_channel_end(channel, out);
}

static void send_refusal(struct mori_io_channel *channel, int err, const char *why)
{
	struct mori_codec out =
		mori_io_channel_begin(channel, MORI_IO_REFUSED, MORI_IO_SMALL_MESSAGE);

	put_error(channel, &out, err, why);
}

/* Reads the protocol and the instance that a hello asks for. */
static int check_target(const struct mori_io_engine *engine, struct mori_codec *in,
			const char **why)
{
	if (mori_get(in) != MORI_IO_PROTOCOL) {
		*why = "it speaks another protocol";
		return -EPROTONOSUPPORT;
	}
	if (mori_get(in) != engine->desc.instance) {
		*why = "another engine has its port; after a restart, add its new descriptor";
		return -ESTALE;
	}
	return 0;
}

static void explain_rejection(void *engine, int fd, const void *hello)
{
	struct mori_codec in = mori_codec_of((void *)hello, HELLO_HEAD_SIZE);
	struct mori_io_channel channel = { .fd = fd };
	const char *why = "the engine's secret is wrong";
	int err;

	mori_get(&in); /* the message's length */
	if (mori_get(&in) != MORI_IO_HELLO)
		return;
	err = check_target(engine, &in, &why);
	send_refusal(&channel, err ? err : EACCES, why);
	free(channel.out.bytes);
}

int mori_io_listen(struct mori_io_engine *engine, struct mori_endpoint *at)
{
	struct mori_listener_config config = {
		.hello_size = HELLO_HEAD_SIZE,
		.secret_offset = SECRET_OFFSET,
		.secret_size = sizeof(engine->desc.secret),
		.secret = engine->desc.secret,
		.on_reject = explain_rejection,
		.owner = engine,
	};

	return mori_listener_open(&engine->listener, at, &config);
}

void mori_io_caller_accept(struct mori_io_engine *engine)
{
	uint8_t hello[HELLO_HEAD_SIZE];
	int fd = mori_listener_accept(&engine->listener, hello);
	struct mori_io_caller *caller;

	if ((fd == -EMFILE || fd == -ENFILE) && engine->spare_fd >= 0) {
		close(engine->spare_fd);
		engine->spare_fd = -1;
		fd = mori_listener_accept(&engine->listener, hello);
	}
	if (fd < 0)
		return;
	caller = malloc(sizeof(*caller));
	if (!caller) {
		close(fd);
		return;
	}
	keep_spare_fd(engine);
	*caller = (struct mori_io_caller){ .engine = engine,
					   .unwanted = engine->spare_fd < 0,
					   .pidfd = -1 };
	mori_io_channel_open(&caller->channel, fd);
	mori_io_channel_preload(&caller->channel, hello, sizeof(hello));
	TAILQ_INSERT_HEAD(&engine->callers, caller, link);
}

/* An initiator keeps its connection until its copies have ended. */
static bool is_gone(const struct mori_io_caller *caller, bool tick)
{
	if (caller->engine->stopping || caller->channel.err == -ECONNRESET)
		return true;
	if (caller->channel.err && (caller->pidfd < 0 || !caller->gate || !caller->gate->in_use))
		return true;
	return tick && caller->pidfd >= 0 && mori_process_has_ended(caller->pidfd);
}

static void tend(struct mori_io_caller *caller, bool tick)
{
	bool gone = is_gone(caller, tick);

	if (caller->identity && caller->identity->removed)
		mori_io_caller_refuse(caller, EACCES, REMOVED);
	if (gone || caller->channel.err) {
		end_rights(caller);
		shutdown(caller->channel.fd, SHUT_RDWR);
	}
	if (gone || tick)
		mori_io_grants_tend(caller, gone);
	mori_io_notifications_acknowledge(caller);
	if (caller->ended && LIST_EMPTY(&caller->grants))
		free_caller(caller);
}

void mori_io_callers_tend(struct mori_io_engine *engine, bool tick)
{
	TAILQ_FOREACH_SAFE(caller, &engine->callers, link)
		tend(caller, tick);
	keep_spare_fd(engine);
	/* A new engine may need the port, although this one waits for a stopped process. */
	if (engine->closing)
		mori_listener_close(&engine->listener);
}

void mori_io_caller_deny(struct mori_io_caller *caller, enum mori_io_message kind, uint64_t subject,
			 int err, const char *why)
{
	struct mori_codec out =
		mori_io_channel_begin(&caller->channel, kind, MORI_IO_SMALL_MESSAGE);

	mori_put(&out, subject);
	put_error(&caller->channel, &out, err, why);
}

void mori_io_caller_refuse(struct mori_io_caller *caller, int err, const char *why)
{
	if (caller->ended)
		return;
	mori_io_notifications_acknowledge(caller);
	end_rights(caller);
	send_refusal(&caller->channel, err, why);
}

/* An engine dials again only when it has lost its connection, which may still seem alive here. */
static void close_earlier_paths(const struct mori_io_caller *caller)
{
	struct mori_io_caller *earlier;

	TAILQ_FOREACH(earlier, &caller->engine->callers, link)
		if (earlier->identity == caller->identity)
			LIST_FOREACH_SAFE(path, &earlier->paths, link)
				free_path(earlier, path);
}

static void on_hello(struct mori_io_caller *caller, struct mori_codec *in)
{
	struct mori_io_identity *known;
	uint64_t sender, own_instance;
	char key[MORI_IO_KEY_SIZE];
	const char *why = NULL;
	int err = check_target(caller->engine, in, &why);

	/* The listener has checked the secret. */
	mori_codec_advance(in, sizeof(caller->engine->desc.secret));
	mori_get_text(in, key, sizeof(key));
	sender = mori_hash(key, strlen(key));
	own_instance = mori_get(in);
	known = mori_io_identity_find(caller->engine, sender, own_instance);
	if (err)
		mori_io_caller_refuse(caller, err, why);
	else if (known && known->removed)
		mori_io_caller_refuse(caller, EACCES, REMOVED);
	else if (caller->unwanted)
		mori_io_caller_refuse(caller, EMFILE, NO_DESCRIPTORS);
	else if (!in->bad)
		caller->identity =
			known ? known
			      : mori_io_identity_admit(caller->engine, sender, own_instance);
	if (caller->identity)
		close_earlier_paths(caller);
	else
		in->bad |= !caller->ended;
}

static int serve_path(struct mori_io_engine *engine, struct mori_io_served_path *path,
		      const struct mori_net_address *addresses, int count)
{
	static const struct mori_net_qp_config config = { .depth = 1, .reads = true };
	struct mori_io_rail *rail = &engine->rails[path->local];
	int err = 0;

	for (int i = 0; i < count && !err; i++)
		err = mori_net_qp_create_with(rail->cq, &config, &path->queues[i]);
	return err ? err
		   : mori_io_rail_connect(engine, (int)path->local, path->queues, addresses, count);
}

static bool has_free_descriptor(const struct mori_io_engine *engine)
{
	int fd = dup_of_any(engine);

	return fd >= 0 && !close(fd);
}

static void on_open(struct mori_io_caller *caller, struct mori_codec *in)
{
	struct mori_io_engine *engine = caller->engine;
	uint64_t serial = mori_get(in), remote = mori_get_below(in, MORI_IO_MAX_RAILS);
	uint64_t local = mori_get_below(in, engine->rail_count);
	int count = (int)mori_get_below(in, MORI_IO_MAX_QUEUES + 1), err;
	struct mori_net_address addresses[MORI_IO_MAX_QUEUES];
	struct mori_io_rail *rail = &engine->rails[local];
	struct mori_io_served_path *path;
	struct mori_codec out;

	mori_get_bytes(in, addresses, count * sizeof(*addresses));
	in->bad |= !caller->trusted;
	if (in->bad)
		return;
	/* What its forerunner still holds must not land after what the new one brings. */
	close_path(caller, local, remote);
	if (local == MORI_IO_TCP_RAIL && !has_free_descriptor(engine)) {
		mori_io_caller_refuse(caller, EMFILE, NO_DESCRIPTORS);
		return;
	}
	if (!rail->device || rail->err) {
		mori_io_caller_deny(caller, MORI_IO_OPENED, serial, ENETDOWN,
				    "the peer's NIC is down");
		return;
	}
	path = calloc(1, sizeof(*path));
	if (!path) {
		mori_io_caller_deny(caller, MORI_IO_OPENED, serial, ENOMEM,
				    "the peer is out of memory");
		return;
	}
	*path = (struct mori_io_served_path){ .local = local, .remote = remote };
	LIST_INSERT_HEAD(&caller->paths, path, link);
	engine->tcp_paths_served += local == MORI_IO_TCP_RAIL;
	mori_io_wake_poller(engine);
	err = serve_path(engine, path, addresses, count);
	if (err) {
		free_path(caller, path);
		mori_io_caller_deny(caller, MORI_IO_OPENED, serial, err, mori_last_error());
		return;
	}
	out = mori_io_channel_begin(&caller->channel, MORI_IO_OPENED, MORI_IO_SMALL_MESSAGE);
	mori_put(&out, serial);
	mori_put(&out, 0);
	mori_put(&out, (uintptr_t)&rail->scratch[1]);
	mori_put(&out, rail->scratch_mr->rkey);
	for (int i = 0; i < count; i++)
		mori_put_bytes(&out, &path->queues[i]->address, sizeof(*addresses));
	mori_io_channel_end(&caller->channel, &out);
}

static void on_close(struct mori_io_caller *caller, struct mori_codec *in)
{
	uint64_t remote = mori_get(in), local = mori_get(in), serial = mori_get(in);
	struct mori_codec out;

	if (in->bad)
		return;
	close_path(caller, local, remote);
	out = mori_io_channel_begin(&caller->channel, MORI_IO_CLOSED, sizeof(serial));
	mori_put(&out, serial);
	mori_io_channel_end(&caller->channel, &out);
}

void mori_io_caller_receive(struct mori_io_caller *caller)
{
	uint32_t flushed[MORI_IO_MAX_GPUS] = { 0 };
	struct mori_codec in;
	uint64_t kind;

	mori_io_channel_fill(&caller->channel);
	while ((kind = mori_io_channel_take(&caller->channel, MORI_IO_SMALL_MESSAGE, &in))) {
		if (caller->ended)
			continue;
		if (!caller->identity != (kind == MORI_IO_HELLO))
			in.bad = true;
		else if (kind == MORI_IO_HELLO)
			on_hello(caller, &in);
		else if (kind == MORI_IO_LOOKUP)
			mori_io_on_lookup(caller, &in);
		else if (kind == MORI_IO_RELEASE)
			mori_io_on_release(caller, &in);
		else if (kind == MORI_IO_BY_WIRE)
			mori_io_on_by_wire(caller, &in);
		else if (kind == MORI_IO_OPEN)
			on_open(caller, &in);
		else if (kind == MORI_IO_CLOSE)
			on_close(caller, &in);
		else if (kind == MORI_IO_NOTIFY)
			mori_io_on_notify(caller, &in, flushed);
		if (in.bad)
			caller->channel.err = -EPROTO;
	}
	/* Before anything lets go of the lock: whoever takes a notification may end the engine
	 * next. */
	mori_io_notifications_acknowledge(caller);
}
