/* Bytes between a socket and host or GPU memory. */
#include <stdlib.h>
#include <sys/syscall.h>

#include "runtime/base/expiry.h"
#include "runtime/gpu/gpu.h"
#include "runtime/net/tcp.h"

#define ALIGNMENT 16

/* Returns the bytes moved, or 0 if there are none to be had now. */
static size_t moved(struct mori_tcp_queue *queue, ssize_t result)
{
	if (result > 0)
		return result;
	if (!result || errno == ECONNRESET || errno == EPIPE)
		mori_tcp_stream_fail(queue, -ECONNRESET, "the other end closed the connection");
	else if (errno == ECONNREFUSED)
		mori_tcp_stream_fail(queue, -errno, "the connection was refused");
	else if (errno == EFAULT)
		mori_tcp_stream_fail(queue, -errno, "the memory is not mapped, or is read-only");
	else if (errno == ETIME)
		mori_tcp_stream_fail(queue, -errno, "bytes came after their deadline");
	else if (errno != EAGAIN && errno != EINTR)
		mori_tcp_stream_fail(queue, -EHOSTUNREACH, "the other end cannot be reached");
	return 0;
}

static char *buffer(struct mori_tcp_queue *queue, char **bytes)
{
	if (!*bytes)
		*bytes = malloc(MORI_NET_STAGE_SIZE);
	if (!*bytes)
		mori_tcp_stream_fail(queue, -ENOMEM, "there is no memory to stage GPU bytes in");
	return *bytes;
}

/*
 * Points the GPU's pieces at the stage, and drops what then does not fit in it.
 * @homes: receives where each was
 */
static void place_in_stage(struct mori_tcp_queue *queue, struct mori_tcp_pieces *pieces,
			   char **homes)
{
	struct mori_net_stage *lent = queue->base.cq->stage;
	char *stage = lent ? lent->bytes : buffer(queue, &queue->stage);
	size_t used = 0;
	int count = 0;

	for (; stage && count < pieces->count && used + ALIGNMENT < MORI_NET_STAGE_SIZE; count++) {
		struct iovec *vector = &pieces->vectors[count];

		homes[count] = vector->iov_base;
		if (pieces->gpus[count]) {
			used += ((uintptr_t)vector->iov_base - used) % ALIGNMENT;
			vector->iov_base = stage + used;
		}
		vector->iov_len = MIN(vector->iov_len, MORI_NET_STAGE_SIZE - used);
		used += vector->iov_len;
	}
	pieces->count = count;
}

/* Copies the GPU's share of the first @size bytes between the stage and their homes. */
static void copy_staged(struct mori_tcp_queue *queue, const struct mori_tcp_pieces *pieces,
			char *const *homes, size_t size, bool to_stage)
{
	struct mori_net_stage *lent = queue->base.cq->stage;
	struct mori_gpu *busy = NULL;
	int err = 0;

	for (int i = 0; i < pieces->count && size && !err; i++) {
		size_t part = MIN(pieces->vectors[i].iov_len, size);
		void *staged = pieces->vectors[i].iov_base;
		/* NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): the caller set it */
		void *to = to_stage ? staged : homes[i], *from = to_stage ? homes[i] : staged;
		struct mori_gpu *gpu = pieces->gpus[i];

		size -= part;
		if (!gpu)
			continue;
		if (lent) {
			err = lent->start_copy(lent, to, from, part);
			continue;
		}
		/* One wait serves a run of pieces. */
		if (busy && busy != gpu)
			err = mori_gpu_own_wait(busy);
		busy = gpu;
		err |= mori_gpu_copy_async(gpu, to, from, part, mori_gpu_own_stream(gpu));
	}
	if (busy)
		err |= mori_gpu_own_wait(busy);
	if (err || (lent && lent->finish_copies(lent)))
		mori_tcp_stream_fail(queue, -EIO, "a copy to or from the GPU failed");
}

/* Keeps what follows the first @sent bytes, since a copy from the GPU is too slow to repeat. */
static void keep_unsent(struct mori_tcp_queue *queue, const struct mori_tcp_pieces *pieces,
			size_t sent)
{
	queue->unsent_start = queue->unsent_end = 0;
	for (int i = 0; i < pieces->count && !queue->err; i++) {
		const struct iovec *vector = &pieces->vectors[i];
		size_t skip = MIN(sent, vector->iov_len);

		sent -= skip;
		if (skip == vector->iov_len || !buffer(queue, &queue->unsent))
			continue;
		memcpy(queue->unsent + queue->unsent_end, (char *)vector->iov_base + skip,
		       vector->iov_len - skip);
		queue->unsent_end += vector->iov_len - skip;
	}
}

size_t mori_tcp_send(struct mori_tcp_queue *queue, struct mori_tcp_pieces *pieces)
{
	struct msghdr message = { .msg_iov = pieces->vectors };
	char *homes[ARRAY_SIZE(pieces->vectors)];
	size_t sent;

	if (queue->unsent_start < queue->unsent_end) {
		sent = moved(queue, send(queue->fd, queue->unsent + queue->unsent_start,
					 queue->unsent_end - queue->unsent_start, MSG_NOSIGNAL));
		queue->unsent_start += sent;
		return sent;
	}
	if (pieces->on_gpu) {
		place_in_stage(queue, pieces, homes);
		copy_staged(queue, pieces, homes, SIZE_MAX, true);
	}
	message.msg_iovlen = pieces->count;
	sent = queue->err ? 0 : moved(queue, sendmsg(queue->fd, &message, MSG_NOSIGNAL));
	if (pieces->on_gpu)
		keep_unsent(queue, pieces, sent);
	return sent;
}

size_t mori_tcp_receive(struct mori_tcp_queue *queue, struct mori_tcp_pieces *pieces,
			int64_t expiry)
{
	char *homes[ARRAY_SIZE(pieces->vectors)];
	size_t size;

	if (pieces->on_gpu)
		place_in_stage(queue, pieces, homes);
	if (queue->err)
		return 0;
	size = moved(queue,
		     expiry ? mori_syscall_before(
				      expiry, SYS_readv,
				      (long[6]){ queue->fd, (long)pieces->vectors, pieces->count })
			    : readv(queue->fd, pieces->vectors, pieces->count));
	if (!pieces->on_gpu || !size)
		return size;
	if (expiry && mori_raw_now() >= expiry) {
		errno = ETIME;
		return moved(queue, -1);
	}
	copy_staged(queue, pieces, homes, size, false);
	return size;
}
