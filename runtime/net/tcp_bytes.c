/* Bytes between a socket and host or GPU memory. */
#include <stdlib.h>
#include <sys/syscall.h>

#include "runtime/base/expiry.h"
#include "runtime/gpu/gpu.h"
#include "runtime/net/tcp.h"

#define ALIGNMENT 16

/* Returns the bytes moved, or 0 if there are none to be had now. */
static size_t moved(struct mori_tcp_qp *qp, ssize_t result)
{
	if (result > 0)
		return result;
	if (!result || errno == ECONNRESET || errno == EPIPE)
		mori_tcp_stream_fail(qp, -ECONNRESET, "the peer closed the connection");
	else if (errno == ECONNREFUSED)
		mori_tcp_stream_fail(qp, -errno, "the connection was refused");
	else if (errno == EFAULT)
		mori_tcp_stream_fail(qp, -errno, "the memory is not mapped, or is read-only");
	else if (errno == ETIME)
		mori_tcp_stream_fail(qp, -errno, "bytes came after their deadline");
	else if (errno != EAGAIN && errno != EINTR)
		mori_tcp_stream_fail(qp, -EHOSTUNREACH, "the peer cannot be reached");
	return 0;
}

static char *buffer(struct mori_tcp_qp *qp, char **bytes)
{
	if (!*bytes)
		*bytes = malloc(MORI_NET_STAGE_SIZE);
	if (!*bytes)
		mori_tcp_stream_fail(qp, -ENOMEM, "there is no memory to stage GPU bytes in");
	return *bytes;
}

/*
 * Points the GPU's SGEs at the stage, and drops what then does not fit in it.
 * @origins: receives each SGE's original address
 */
static void place_in_stage(struct mori_tcp_qp *qp, struct mori_tcp_sg_list *sg, char **origins)
{
	struct mori_net_stage *lent = qp->base.cq->stage;
	char *stage = lent ? lent->bytes : buffer(qp, &qp->stage);
	size_t used = 0;
	int count = 0;

	for (; stage && count < sg->count && used + ALIGNMENT < MORI_NET_STAGE_SIZE; count++) {
		struct iovec *vector = &sg->vectors[count];

		origins[count] = vector->iov_base;
		if (sg->gpus[count]) {
			used += ((uintptr_t)vector->iov_base - used) % ALIGNMENT;
			vector->iov_base = stage + used;
		}
		vector->iov_len = MIN(vector->iov_len, MORI_NET_STAGE_SIZE - used);
		used += vector->iov_len;
	}
	sg->count = count;
}

/* Copies the GPU's share of the first @size bytes between the stage and @origins. */
static void copy_staged(struct mori_tcp_qp *qp, const struct mori_tcp_sg_list *sg,
			char *const *origins, size_t size, bool to_stage)
{
	struct mori_net_stage *lent = qp->base.cq->stage;
	struct mori_gpu *busy = NULL;
	int err = 0;

	for (int i = 0; i < sg->count && size && !err; i++) {
		size_t length = MIN(sg->vectors[i].iov_len, size);
		void *staged = sg->vectors[i].iov_base;
		/* NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): set when staged */
		void *to = to_stage ? staged : origins[i], *from = to_stage ? origins[i] : staged;
		struct mori_gpu *gpu = sg->gpus[i];

		size -= length;
		if (!gpu)
			continue;
		if (lent) {
			err = lent->start_copy(lent, to, from, length);
			continue;
		}
		/* One wait serves a run of SGEs. */
		if (busy && busy != gpu)
			err = mori_gpu_own_wait(busy);
		busy = gpu;
		err |= mori_gpu_copy_async(gpu, to, from, length, mori_gpu_own_stream(gpu));
	}
	if (busy)
		err |= mori_gpu_own_wait(busy);
	if (err || (lent && lent->finish_copies(lent)))
		mori_tcp_stream_fail(qp, -EIO, "a copy to or from the GPU failed");
}

/* Keeps what follows the first @sent bytes, since a copy from the GPU is too slow to repeat. */
static void keep_unsent(struct mori_tcp_qp *qp, const struct mori_tcp_sg_list *sg, size_t sent)
{
	qp->unsent_start = qp->unsent_end = 0;
	for (int i = 0; i < sg->count && !qp->err; i++) {
		const struct iovec *vector = &sg->vectors[i];
		size_t skip = MIN(sent, vector->iov_len);

		sent -= skip;
		if (skip == vector->iov_len || !buffer(qp, &qp->unsent))
			continue;
		memcpy(qp->unsent + qp->unsent_end, (char *)vector->iov_base + skip,
		       vector->iov_len - skip);
		qp->unsent_end += vector->iov_len - skip;
	}
}

size_t mori_tcp_send(struct mori_tcp_qp *qp, struct mori_tcp_sg_list *sg)
{
	struct msghdr message = { .msg_iov = sg->vectors };
	char *origins[ARRAY_SIZE(sg->vectors)];
	size_t sent;

	if (qp->unsent_start < qp->unsent_end) {
		sent = moved(qp, send(qp->fd, qp->unsent + qp->unsent_start,
				      qp->unsent_end - qp->unsent_start, MSG_NOSIGNAL));
		qp->unsent_start += sent;
		return sent;
	}
	if (sg->on_gpu) {
		place_in_stage(qp, sg, origins);
		copy_staged(qp, sg, origins, SIZE_MAX, true);
	}
	message.msg_iovlen = sg->count;
	sent = qp->err ? 0 : moved(qp, sendmsg(qp->fd, &message, MSG_NOSIGNAL));
	if (sg->on_gpu)
		keep_unsent(qp, sg, sent);
	return sent;
}

size_t mori_tcp_receive(struct mori_tcp_qp *qp, struct mori_tcp_sg_list *sg, int64_t expiry)
{
	char *origins[ARRAY_SIZE(sg->vectors)];
	size_t size;

	if (sg->on_gpu)
		place_in_stage(qp, sg, origins);
	if (qp->err)
		return 0;
	size = moved(qp,
		     expiry ? mori_syscall_before(expiry, SYS_readv,
						  (long[6]){ qp->fd, (long)sg->vectors, sg->count })
			    : readv(qp->fd, sg->vectors, sg->count));
	if (!sg->on_gpu || !size)
		return size;
	if (expiry && mori_raw_now() >= expiry) {
		errno = ETIME;
		return moved(qp, -1);
	}
	copy_staged(qp, sg, origins, size, false);
	return size;
}
