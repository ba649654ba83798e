/*
 * Passing the descriptors of a GPU memory's chunks to another process of this node, over a Unix
 * socket in the abstract namespace. Unlike pidfd_getfd(), that needs no right to trace the target.
 * One connection carries one batch, so neither process needs many descriptors at a time.
 */
#include <poll.h>
#include <unistd.h>

#include "runtime/base/local_socket.h"
#include "runtime/base/text.h"
#include "runtime/io/client.h"
#include "runtime/io/peer.h"

#define BATCH MORI_SOCKET_MAX_FDS

struct request {
	uint8_t secret[16]; /* the memory's */
	uint64_t id, first;
};

struct reply {
	uint64_t count; /* 0 for a failure */
	uint64_t sizes[BATCH];
	char why[MORI_IO_TEXT_SIZE];
};

static struct mori_io_memory *requested_memory(struct mori_io_engine *engine, const void *hello)
{
	struct mori_io_memory *memory;
	struct request request;

	memcpy(&request, hello, sizeof(request));
	LIST_FOREACH(memory, &engine->memories, link)
		if (memory->desc.id == request.id)
			break;
	/* Only while some client holds a grant: a removed peer still knows the secret. */
	return memory && !memory->closing && !LIST_EMPTY(&memory->grants) &&
			       request.first < memory->chunks.count
		       ? memory
		       : NULL;
}

static const void *find_secret(void *engine, const void *hello)
{
	const struct mori_io_memory *memory = requested_memory(engine, hello);

	return memory ? memory->desc.secret : NULL;
}

int mori_io_chunks_offer(struct mori_io_memory *memory, struct mori_gpu_ipc *ipc)
{
	struct mori_io_engine *engine = memory->engine;
	struct mori_listener_config config = { sizeof(struct request), 0,
					       sizeof(memory->desc.secret),
					       .find_secret = find_secret, .owner = engine };
	char *name = (char *)ipc->handle;
	int err = 0;

	snprintf(name, sizeof(ipc->handle), "mori-io-%016llx",
		 (unsigned long long)engine->chunk_socket_id);
	if (!engine->chunk_listener.is_open)
		err = mori_listener_adopt(&engine->chunk_listener, mori_socket_listen_local(name),
					  &config);
	ipc->size = memory->chunks.size;
	ipc->offset = memory->start - memory->chunks.base;
	return err ? mori_log_errno(err, "listen on the Unix socket @%s", name) : 0;
}

/* Without the lock. */
static void send_batch(int socket, const struct mori_io_memory *memory, size_t first)
{
	const struct mori_gpu_chunks *chunks = &memory->chunks;
	struct reply reply = { 0 };
	char *base = chunks->base;
	int fds[BATCH], count = 0, err = 0;

	for (size_t i = 0; i < first; i++)
		base += chunks->sizes[i];
	mori_log_expect_failure(true);
	while (!err && count < BATCH && first + count < chunks->count) {
		err = mori_gpu_chunk_export(memory->gpu->gpu, base, &fds[count]);
		base += reply.sizes[count] = chunks->sizes[first + count];
		count += !err;
	}
	mori_log_expect_failure(false);
	if (err)
		MORI_COPY_TEXT(reply.why, mori_last_error());
	else
		reply.count = count;
	mori_socket_send_fds(socket, &reply, sizeof(reply), fds, (int)reply.count);
	while (count--)
		close(fds[count]);
}

void mori_io_chunks_serve(struct mori_io_engine *engine)
{
	struct mori_io_memory *memory;
	struct request request;
	int socket = mori_listener_accept(&engine->chunk_listener, &request);

	if (socket < 0)
		return;
	memory = requested_memory(engine, &request);
	memory->users++;
	mori_io_unlock(engine);
	send_batch(socket, memory, request.first);
	close(socket);
	mori_io_lock(engine);
	mori_io_memory_put(memory);
}

/* Like a lookup, this waits as long as the route and its connection last. Returns the fds' count.
 */
static int fetch_batch(struct mori_io_route *route, struct reply *reply, int fds[BATCH])
{
	struct request request = { .id = route->remote.id, .first = route->chunks.count };
	char name[sizeof(route->offer.ipc.handle) + 1] = "";
	int socket, result;

	memcpy(name, route->offer.ipc.handle, sizeof(route->offer.ipc.handle));
	memcpy(request.secret, route->remote.secret, sizeof(request.secret));
	socket = mori_socket_connect_local(name);
	if (socket < 0)
		return mori_log_errno(
			socket,
			"connect to its Unix socket, which needs the same network namespace");
	result = mori_socket_send(socket, &request, sizeof(request), mori_now() + MORI_SECOND);
	while (!result && !route->cancelled &&
	       mori_fd_wait(socket, POLLIN, mori_now() + MORI_IO_TICK))
		;
	if (!result)
		result = mori_socket_receive_fds(socket, reply, sizeof(*reply), fds);
	close(socket);
	return result < 0 ? mori_log_errno(result, "receive the descriptors of its chunks")
			  : result;
}

int mori_io_chunks_map(struct mori_io_route *route)
{
	struct mori_gpu *gpu = route->gpu->gpu;
	int err = mori_gpu_chunks_reserve(gpu, route->offer.ipc.size, &route->chunks);

	for (uint64_t mapped = 0; !err && mapped < route->chunks.size;) {
		struct reply reply = { 0 };
		int fds[BATCH] = { 0 }, count = fetch_batch(route, &reply, fds);

		reply.why[sizeof(reply.why) - 1] = '\0';
		if (count < 0)
			err = count;
		else if (!count || reply.count != (uint64_t)count)
			err = mori_log_error(EIO, "at the peer, %s", mori_scrub_ascii(reply.why));
		else
			err = mori_gpu_chunks_map(gpu, &route->chunks, fds, reply.sizes, count);
		for (int i = 0; i < count; i++) {
			mapped += reply.sizes[i];
			close(fds[i]);
		}
	}
	if (err)
		mori_gpu_chunks_unmap(gpu, &route->chunks);
	return err;
}
