#include "runtime/io/client.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

/* The listener reads a hello up to the end of its secret, which follows four fields. */
#define SECRET_OFFSET 32
#define HELLO_HEAD_SIZE 48
#define REMOVED "it has removed this engine as a peer"
#define NO_DESCRIPTORS "it has too many open files; raise its ulimit -n"

/* The passive end of a client's path. */
struct mori_io_served_path {
	LIST_ENTRY(mori_io_served_path) link;
	uint64_t local, remote;
	struct mori_net_qp *qps[MORI_IO_MAX_QPS];
};

static void free_path(struct mori_io_client *client, struct mori_io_served_path *path)
{
	client->engine->tcp_paths_served -= path->local == MORI_IO_TCP_RAIL;
	for (int i = 0; i < MORI_IO_MAX_QPS; i++)
		mori_net_qp_destroy(path->qps[i]);
	LIST_REMOVE(path, link);
	free(path);
}

static void close_path(struct mori_io_client *client, uint64_t local, uint64_t remote)
{
	LIST_FOREACH_SAFE(path, &client->paths, link)
		if (path->local == local && path->remote == remote)
			free_path(client, path);
}

uint32_t mori_io_client_rails(const struct mori_io_client *client)
{
	const struct mori_io_served_path *path;
	uint32_t rails = 0;

	LIST_FOREACH(path, &client->paths, link)
		rails |= 1u << path->local;
	return rails;
}

/* The initiator takes a refusal or a disconnect to mean that none of its writes can still land. */
static void revoke_access(struct mori_io_client *client)
{
	if (client->ended)
		return;
	LIST_FOREACH_SAFE(path, &client->paths, link)
		free_path(client, path);
	mori_io_grants_end(client);
	client->ended = true;
}

static void free_client(struct mori_io_client *client)
{
	struct mori_io_engine *engine = client->engine;

	engine->unacked -= client->notifications - client->acked;
	mori_io_channel_close(&client->channel);
	mori_gpu_free(engine->cpu, MORI_GPU_MEMORY_SHARED, client->gate);
	mori_fd_close(&client->pidfd);
	TAILQ_REMOVE(&engine->clients, client, link);
	free(client);
	pthread_cond_broadcast(&engine->changed);
}

static int dup_of_any(const struct mori_io_engine *engine)
{
	return fcntl(engine->control_wakeup.fd, F_DUPFD_CLOEXEC, 0);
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

void mori_io_client_accept(struct mori_io_engine *engine)
{
	uint8_t hello[HELLO_HEAD_SIZE];
	int fd = mori_listener_accept(&engine->listener, hello);
	struct mori_io_client *client;

	if ((fd == -EMFILE || fd == -ENFILE) && engine->spare_fd >= 0) {
		mori_fd_close(&engine->spare_fd);
		fd = mori_listener_accept(&engine->listener, hello);
	}
	if (fd < 0)
		return;
	client = malloc(sizeof(*client));
	if (!client) {
		close(fd);
		return;
	}
	keep_spare_fd(engine);
	*client = (struct mori_io_client){ .engine = engine,
					   .out_of_fds = engine->spare_fd < 0,
					   .pidfd = -1 };
	mori_io_channel_open(&client->channel, fd);
	mori_io_channel_preload(&client->channel, hello, sizeof(hello));
	TAILQ_INSERT_HEAD(&engine->clients, client, link);
}

/* An initiator keeps its connection until its copies have ended. */
static bool is_gone(const struct mori_io_client *client, bool tick)
{
	if (client->engine->stopping || client->channel.err == -ECONNRESET)
		return true;
	if (client->channel.err && (client->pidfd < 0 || !client->gate || !client->gate->in_use))
		return true;
	return tick && client->pidfd >= 0 && mori_process_has_ended(client->pidfd);
}

static void service(struct mori_io_client *client, bool tick)
{
	bool gone = is_gone(client, tick);

	if (client->identity && client->identity->removed)
		mori_io_client_refuse(client, EACCES, REMOVED);
	if (gone || client->channel.err) {
		revoke_access(client);
		shutdown(client->channel.fd, SHUT_RDWR);
	}
	if (gone || tick)
		mori_io_grants_service(client, gone);
	mori_io_notifications_ack(client);
	if (client->ended && LIST_EMPTY(&client->grants))
		free_client(client);
}

void mori_io_clients_service(struct mori_io_engine *engine, bool tick)
{
	TAILQ_FOREACH_SAFE(client, &engine->clients, link)
		service(client, tick);
	keep_spare_fd(engine);
	/* A new engine may need the port, although this one waits for a stopped process. */
	if (engine->closing)
		mori_listener_close(&engine->listener);
}

void mori_io_client_deny(struct mori_io_client *client, enum mori_io_message kind, uint64_t subject,
			 int err, const char *why)
{
	struct mori_codec out =
		mori_io_channel_begin(&client->channel, kind, MORI_IO_SMALL_MESSAGE);

	mori_put(&out, subject);
	put_error(&client->channel, &out, err, why);
}

void mori_io_client_refuse(struct mori_io_client *client, int err, const char *why)
{
	if (client->ended)
		return;
	mori_io_notifications_ack(client);
	revoke_access(client);
	send_refusal(&client->channel, err, why);
}

/* An engine reconnects only after losing its connection, which may still seem alive here. */
static void close_earlier_paths(const struct mori_io_client *client)
{
	struct mori_io_client *earlier;

	TAILQ_FOREACH(earlier, &client->engine->clients, link)
		if (earlier->identity == client->identity)
			LIST_FOREACH_SAFE(path, &earlier->paths, link)
				free_path(earlier, path);
}

static void on_hello(struct mori_io_client *client, struct mori_codec *in)
{
	struct mori_io_identity *known;
	uint64_t sender, own_instance;
	char key[MORI_IO_KEY_SIZE];
	const char *why = NULL;
	int err = check_target(client->engine, in, &why);

	/* The listener has checked the secret. */
	mori_codec_advance(in, sizeof(client->engine->desc.secret));
	mori_get_text(in, key, sizeof(key));
	sender = mori_hash(key, strlen(key));
	own_instance = mori_get(in);
	known = mori_io_identity_find(client->engine, sender, own_instance);
	if (err)
		mori_io_client_refuse(client, err, why);
	else if (known && known->removed)
		mori_io_client_refuse(client, EACCES, REMOVED);
	else if (client->out_of_fds)
		mori_io_client_refuse(client, EMFILE, NO_DESCRIPTORS);
	else if (!in->bad)
		client->identity =
			known ? known
			      : mori_io_identity_admit(client->engine, sender, own_instance);
	if (client->identity)
		close_earlier_paths(client);
	else
		in->bad |= !client->ended;
}

static int serve_path(struct mori_io_engine *engine, struct mori_io_served_path *path,
		      const struct mori_net_address *addresses, int count)
{
	static const struct mori_net_qp_config config = { .depth = 1, .reads = true };
	struct mori_io_rail *rail = &engine->rails[path->local];
	int err = 0;

	for (int i = 0; i < count && !err; i++)
		err = mori_net_qp_create_with(rail->cq, &config, &path->qps[i]);
	return err ? err
		   : mori_io_rail_connect(engine, (int)path->local, path->qps, addresses, count);
}

static bool has_free_descriptor(const struct mori_io_engine *engine)
{
	int fd = dup_of_any(engine);

	return fd >= 0 && !close(fd);
}

static void on_open(struct mori_io_client *client, struct mori_codec *in)
{
	struct mori_io_engine *engine = client->engine;
	uint64_t serial = mori_get(in), remote = mori_get_below(in, MORI_IO_MAX_RAILS);
	uint64_t local = mori_get_below(in, engine->rail_count);
	int count = (int)mori_get_below(in, MORI_IO_MAX_QPS + 1), err;
	struct mori_net_address addresses[MORI_IO_MAX_QPS];
	struct mori_io_rail *rail = &engine->rails[local];
	struct mori_io_served_path *path;
	struct mori_codec out;

	mori_get_bytes(in, addresses, count * sizeof(*addresses));
	in->bad |= !client->trusted;
	if (in->bad)
		return;
	/* Writes on the previous path must not land after those on the new path. */
	close_path(client, local, remote);
	if (local == MORI_IO_TCP_RAIL && !has_free_descriptor(engine)) {
		mori_io_client_refuse(client, EMFILE, NO_DESCRIPTORS);
		return;
	}
	if (!rail->device || rail->err) {
		mori_io_client_deny(client, MORI_IO_OPENED, serial, ENETDOWN,
				    "the peer's NIC is down");
		return;
	}
	path = calloc(1, sizeof(*path));
	if (!path) {
		mori_io_client_deny(client, MORI_IO_OPENED, serial, ENOMEM,
				    "the peer is out of memory");
		return;
	}
	*path = (struct mori_io_served_path){ .local = local, .remote = remote };
	LIST_INSERT_HEAD(&client->paths, path, link);
	engine->tcp_paths_served += local == MORI_IO_TCP_RAIL;
	mori_io_wake_poller(engine);
	err = serve_path(engine, path, addresses, count);
	if (err) {
		free_path(client, path);
		mori_io_client_deny(client, MORI_IO_OPENED, serial, err, mori_last_error());
		return;
	}
	out = mori_io_channel_begin(&client->channel, MORI_IO_OPENED, MORI_IO_SMALL_MESSAGE);
	mori_put(&out, serial);
	mori_put(&out, 0);
	mori_put(&out, (uintptr_t)&rail->scratch[1]);
	mori_put(&out, rail->scratch_mr->rkey);
	for (int i = 0; i < count; i++)
		mori_put_bytes(&out, &path->qps[i]->address, sizeof(*addresses));
	mori_io_channel_end(&client->channel, &out);
}

static void on_close(struct mori_io_client *client, struct mori_codec *in)
{
	uint64_t remote = mori_get(in), local = mori_get(in), serial = mori_get(in);

	if (in->bad)
		return;
	close_path(client, local, remote);
	mori_io_send(client->engine, &client->channel, MORI_IO_CLOSED, &serial, 1);
}

void mori_io_client_receive(struct mori_io_client *client)
{
	uint32_t flushed[MORI_IO_MAX_GPUS] = { 0 };
	struct mori_codec in;
	uint64_t kind;

	mori_io_channel_fill(&client->channel);
	while ((kind = mori_io_channel_take(&client->channel, MORI_IO_SMALL_MESSAGE, &in))) {
		if (client->ended)
			continue;
		if (!client->identity != (kind == MORI_IO_HELLO))
			in.bad = true;
		else if (kind == MORI_IO_HELLO)
			on_hello(client, &in);
		else if (kind == MORI_IO_LOOKUP)
			mori_io_on_lookup(client, &in);
		else if (kind == MORI_IO_RELEASE)
			mori_io_on_release(client, &in);
		else if (kind == MORI_IO_BY_WIRE)
			mori_io_on_by_wire(client, &in);
		else if (kind == MORI_IO_REGISTER)
			mori_io_on_register(client, &in);
		else if (kind == MORI_IO_OPEN)
			on_open(client, &in);
		else if (kind == MORI_IO_CLOSE)
			on_close(client, &in);
		else if (kind == MORI_IO_NOTIFY)
			mori_io_on_notify(client, &in, flushed);
		if (in.bad)
			client->channel.err = -EPROTO;
	}
	/* Ack under the lock: the thread that takes a notification may destroy the engine. */
	mori_io_notifications_ack(client);
}
