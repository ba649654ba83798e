/* Adding and removing peers, and the initiator's end of the control connection. */
#include "runtime/io/peer.h"

#include <arpa/inet.h>
#include <stdlib.h>

#include "runtime/base/text.h"
#include "runtime/io/client.h"

#define MAX_ERRNO 4096

int mori_io_get_error(struct mori_codec *message, char text[MORI_IO_TEXT_SIZE])
{
	int err = (int)mori_get_below(message, MAX_ERRNO);

	text[0] = '\0';
	if (err)
		mori_get_text(message, text, MORI_IO_TEXT_SIZE);
	mori_scrub_ascii(text);
	return err == EINPROGRESS ? -EIO : -err;
}

struct mori_io_peer *mori_io_peer_find(struct mori_io_engine *engine, const char *key)
{
	struct mori_io_peer *peer;

	LIST_FOREACH(peer, &engine->peers, link)
		if (!peer->removed && !strncmp(peer->desc.key, key, MORI_IO_KEY_SIZE))
			break;
	return peer;
}

void mori_io_peer_mark(struct mori_io_peer *peer)
{
	peer->dirty = true;
	mori_io_wake(&peer->engine->control_wakeup);
}

void mori_io_peer_log_fallback(struct mori_io_peer *peer, const char *why)
{
	if (peer->fallback_logged)
		mori_log(MORI_LOG_INFO, "peer %s: %s", peer->name, why);
	else
		mori_log_notice("peer %s: %s", peer->name, why);
	peer->fallback_logged = true;
}

void mori_io_peer_retire(struct mori_io_peer *peer, const char *why)
{
	struct mori_io_route *route;

	LIST_FOREACH(route, &peer->routes, in_peer)
		mori_io_route_kill(route, -ESTALE, why);
	mori_io_results_fail_unnotified(peer, -ESTALE, why);
	peer->removed = true;
	mori_io_peer_mark(peer);
}

static int read_endpoint(const struct mori_io_engine_desc *desc, struct mori_endpoint *out)
{
	*out = (struct mori_endpoint){ { [10] = 0xff, 0xff }, htons(desc->port) };
	if (!desc->key[0] || !memchr(desc->key, 0, sizeof(desc->key)) ||
	    !memchr(desc->node_id, 0, sizeof(desc->node_id)) ||
	    !memchr(desc->host, 0, sizeof(desc->host)) || desc->port < 1 ||
	    desc->port > UINT16_MAX ||
	    (inet_pton(AF_INET, desc->host, out->address + 12) != 1 &&
	     inet_pton(AF_INET6, desc->host, out->address) != 1))
		return mori_log_error(EINVAL, "a peer needs a key, a numeric address and a port");
	return 0;
}

static int make_peer(struct mori_io_engine *engine, const struct mori_io_engine_desc *desc,
		     struct mori_io_peer **out)
{
	struct mori_endpoint endpoint;
	struct mori_io_peer *peer;
	int err = read_endpoint(desc, &endpoint);

	if (err)
		return err;
	peer = calloc(1, sizeof(*peer));
	if (!peer)
		return mori_log_errno(ENOMEM, "allocate a peer");
	peer->engine = engine;
	peer->desc = *desc;
	peer->endpoint = endpoint;
	peer->channel.fd = peer->pidfd = -1;
	TAILQ_INIT(&peer->unfenced);
	TAILQ_INIT(&peer->unnotified);
	TAILQ_INIT(&peer->asking);
	MORI_COPY_TEXT(peer->name, desc->key);
	mori_scrub_ascii(peer->name);
	*out = peer;
	return 0;
}

int mori_io_peer_add_self(struct mori_io_engine *engine, struct mori_io_peer **out)
{
	int err = make_peer(engine, &engine->desc, out);

	if (!err)
		LIST_INSERT_HEAD(&engine->peers, *out, link);
	return err;
}

int mori_io_peer_add(struct mori_io_engine *engine, const struct mori_io_engine_desc *desc)
{
	struct mori_io_peer *peer, *known;
	uint64_t sender;
	int err;

	if (!engine || !desc)
		return mori_log_error(EINVAL, "adding a peer takes an engine and a descriptor");
	err = make_peer(engine, desc, &peer);
	if (err)
		return err;
	sender = mori_hash(desc->key, strlen(desc->key));
	mori_io_lock(engine);
	known = mori_io_peer_find(engine, desc->key);
	if (!mori_io_identity_admit(engine, sender, desc->instance)) {
		err = mori_log_errno(ENOMEM, "allocate a peer");
		free(peer);
	} else if (known && known->desc.instance == desc->instance &&
		   !memcmp(known->desc.secret, desc->secret, sizeof(desc->secret)) &&
		   !memcmp(&known->endpoint, &peer->endpoint, sizeof(peer->endpoint))) {
		free(peer);
	} else {
		if (known)
			mori_io_peer_retire(known, "a new engine has taken its key");
		LIST_INSERT_HEAD(&engine->peers, peer, link);
	}
	mori_io_unlock(engine);
	return err;
}

/* @by_target: the target has exited, or has closed the connection. */
static void disconnect(struct mori_io_peer *peer, int err, const char *cause, bool by_target)
{
	char why[MORI_IO_TEXT_SIZE + 128];
	struct mori_io_route *route;

	snprintf(why, sizeof(why), "the connection to %s port %d ended: %s", peer->desc.host,
		 peer->desc.port, cause);
	mori_io_failure_add(peer->engine, peer, NULL, err, why);
	peer->channel.err = err;
	peer->closing = peer->dirty = true;
	TAILQ_FOREACH_SAFE(transfer, &peer->engine->active, in_engine)
		if (transfer->route->peer == peer)
			mori_io_transfer_fail(transfer, err, "%s", why);
	LIST_FOREACH_SAFE(path, &peer->paths, link) {
		mori_io_path_close(path);
		LIST_REMOVE(path, link);
		free(path);
	}
	mori_io_results_fail_unnotified(peer, err, why);
	mori_io_results_disconnect(peer, by_target);
	memset(peer->path_table, 0, sizeof(peer->path_table));
	peer->last_path_error[0] = '\0';
	mori_io_path_sets_free(peer);
	TAILQ_INIT(&peer->asking);
	LIST_FOREACH(route, &peer->routes, in_peer) {
		route->cancelled = true;
		if (route->state != MORI_IO_ROUTE_IDLE)
			route->state = MORI_IO_ROUTE_CLOSING;
	}
}

static void on_found(struct mori_io_peer *peer, struct mori_codec *in)
{
	struct mori_io_route *route = TAILQ_FIRST(&peer->asking);

	in->bad |= !route || route->serial != mori_get(in);
	if (in->bad)
		return;
	TAILQ_REMOVE(&peer->asking, route, in_asking);
	mori_io_route_on_found(route, in);
}

static void on_revoke(struct mori_io_peer *peer, struct mori_codec *in)
{
	uint64_t serial = mori_get(in);
	struct mori_io_route *route;

	LIST_FOREACH(route, &peer->routes, in_peer)
		if (route->serial == serial)
			mori_io_route_kill(route, -ESTALE, "its memory was deregistered");
	peer->revocations++;
	LIST_FOREACH(route, &peer->routes, in_peer)
		mori_io_route_resume(route);
}

static void on_refused(struct mori_io_peer *peer, struct mori_codec *in)
{
	char why[MORI_IO_TEXT_SIZE];
	int err = mori_io_get_error(in, why);

	disconnect(peer, err ? err : -EPROTO, why, true);
}

void mori_io_peer_receive(struct mori_io_peer *peer)
{
	struct mori_codec in;
	uint64_t kind;

	mori_io_channel_fill(&peer->channel);
	while ((kind = mori_io_channel_take(&peer->channel, MORI_IO_LARGE_MESSAGE, &in))) {
		if (kind == MORI_IO_FOUND)
			on_found(peer, &in);
		else if (kind == MORI_IO_REVOKE)
			on_revoke(peer, &in);
		else if (kind == MORI_IO_REGISTERED)
			mori_io_route_on_registered(peer, &in);
		else if (kind == MORI_IO_OPENED)
			mori_io_path_on_opened(peer, &in);
		else if (kind == MORI_IO_REFUSED)
			on_refused(peer, &in);
		else if (kind == MORI_IO_CLOSED)
			mori_io_on_closed(peer, &in);
		else if (kind == MORI_IO_NOTIFIED)
			mori_io_on_notified(peer, &in);
		if (in.bad)
			peer->channel.err = -EPROTO;
	}
}

static void dial(struct mori_io_peer *peer)
{
	const struct mori_io_engine_desc *self = &peer->engine->desc;
	int fd = mori_socket_dial(NULL, &peer->endpoint);
	struct mori_codec out;

	if (fd < 0) {
		peer->channel.err = fd;
		return;
	}
	mori_io_channel_open(&peer->channel, fd);
	out = mori_io_channel_begin(&peer->channel, MORI_IO_HELLO, MORI_IO_SMALL_MESSAGE);
	mori_put(&out, MORI_IO_PROTOCOL);
	mori_put(&out, peer->desc.instance);
	mori_put_bytes(&out, peer->desc.secret, sizeof(peer->desc.secret));
	mori_put_text(&out, self->key, sizeof(self->key));
	mori_put(&out, self->instance);
	mori_io_channel_end(&peer->channel, &out);
}

static void end_connection(struct mori_io_peer *peer)
{
	mori_io_channel_close(&peer->channel);
	mori_gpu_ipc_close(peer->engine->cpu, peer->gate);
	mori_fd_close(&peer->pidfd);
	peer->gate = NULL;
	peer->revocations = 0;
	peer->closing = peer->gate_tried = false;
}

static void close_routes(struct mori_io_peer *peer)
{
	struct mori_io_route *route;
	bool copying = false;

	LIST_FOREACH(route, &peer->routes, in_peer) {
		if (route->state == MORI_IO_ROUTE_CLOSING && !route->copies && !route->has_job)
			mori_io_route_close(route);
		copying |= route->state == MORI_IO_ROUTE_CLOSING;
	}
	/* The target takes a disconnect to mean that its memory is no longer accessed. */
	if (peer->closing && !copying)
		end_connection(peer);
}

static void open_routes(struct mori_io_peer *peer)
{
	LIST_FOREACH_SAFE(route, &peer->routes, in_peer) {
		if (route->state != MORI_IO_ROUTE_IDLE)
			continue;
		if (route->err || !route->users) {
			mori_io_route_detach(route);
		} else if (!TAILQ_EMPTY(&route->waiting) && !peer->channel.err) {
			if (peer->channel.fd < 0)
				dial(peer);
			mori_io_route_send_lookup(route);
		}
	}
}

/* A removed peer's connection stays for the acks that its transfers wait for. */
static bool must_disconnect(const struct mori_io_peer *peer)
{
	return !peer->closing && (peer->channel.err || (peer->removed && peer->channel.fd >= 0 &&
							TAILQ_EMPTY(&peer->unfenced)));
}

void mori_io_peer_service(struct mori_io_peer *peer, bool tick)
{
	struct mori_io_path *path;
	char scratch[96];

	if (tick)
		mori_io_results_expire(peer);
	/* A child that was made without fork() may hold the peer's socket open. */
	if (tick && !peer->closing && peer->pidfd >= 0 && mori_process_has_ended(peer->pidfd)) {
		mori_io_peer_receive(peer);
		if (!peer->closing)
			disconnect(peer, -ECONNRESET, "its process has ended", true);
	}
	while (peer->dirty || must_disconnect(peer)) {
		int err = peer->channel.err ? peer->channel.err : -ESTALE;

		if (must_disconnect(peer))
			disconnect(peer, err, strerror_r(-err, scratch, sizeof(scratch)),
				   err == -ECONNRESET);
		peer->dirty = false;
		close_routes(peer);
		open_routes(peer);
	}
	LIST_FOREACH(path, &peer->paths, link)
		mori_io_path_service(path);
	if (peer->removed && peer->channel.fd < 0 && LIST_EMPTY(&peer->routes) &&
	    TAILQ_EMPTY(&peer->unfenced) && !peer->mapper.engine) {
		pthread_cond_broadcast(&peer->engine->changed);
		LIST_REMOVE(peer, link);
		free(peer);
	}
}
