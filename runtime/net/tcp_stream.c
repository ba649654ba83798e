/* One-sided writes and reads on a byte stream. */
#include <endian.h>
#include <stdlib.h>
#include <sys/uio.h>

#include "runtime/gpu/gpu.h"
#include "runtime/net/tcp.h"

#define FRAME_SIZE sizeof(struct mori_tcp_frame)
/* A group ends here, since nothing else gets through and nothing completes until it does. */
#define GROUP_BYTES (1 << 20)
/* Bounds the time that one busy queue keeps from the others. */
#define RECEIVES_PER_CALL 16

/* What is left of a group's bytes. The first of the vectors is spare, for a head. */
struct pieces {
	struct iovec vectors[1 + MORI_NET_MAX_POST];
	struct mori_gpu *gpus[1 + MORI_NET_MAX_POST];
	int count;
	bool staged; /* some are on a GPU */
};

/* The socket stays open, and so wakes a sleeping thread, until the next poll. */
void mori_tcp_stream_fail(struct mori_tcp_queue *queue, int err, const char *reason)
{
	if (queue->err)
		return;
	shutdown(queue->fd, SHUT_RDWR);
	queue->err = err;
	queue->reason = reason;
}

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
	else if (errno != EAGAIN && errno != EINTR)
		mori_tcp_stream_fail(queue, -EHOSTUNREACH, "the other end cannot be reached");
	return 0;
}

static struct mori_tcp_device *device_of(const struct mori_tcp_queue *queue)
{
	return (struct mori_tcp_device *)queue->base.cq->device;
}

static const struct mori_net_write *request(const struct mori_tcp_queue *queue, uint64_t number)
{
	return &queue->ring[number % queue->depth];
}

static bool holds(const struct mori_tcp_region *region, const struct mori_tcp_entry *entry)
{
	uint64_t offset = le64toh(entry->address) - (uintptr_t)region->start;

	return region->base.remote_key == le64toh(entry->key) && offset <= region->size &&
	       le32toh(entry->size) <= region->size - offset;
}

static void add_piece(struct pieces *pieces, size_t *skip, const void *at, size_t size,
		      struct mori_gpu *gpu)
{
	size_t skipped = MIN(*skip, size);

	*skip -= skipped;
	if (skipped == size)
		return;
	pieces->vectors[pieces->count] = (struct iovec){ (char *)at + skipped, size - skipped };
	pieces->gpus[pieces->count++] = gpu;
	pieces->staged |= gpu != NULL;
}

static size_t bytes_done(const struct mori_tcp_group *group)
{
	return group->done - MIN(group->done, group->head_size);
}

/* The memory of this end's own requests. */
static void find_own(const struct mori_tcp_queue *queue, const struct mori_tcp_group *group,
		     struct pieces *pieces)
{
	uint64_t first = le64toh(group->head.frame.first);
	size_t skip = bytes_done(group);

	for (uint32_t i = 0; i < le32toh(group->head.frame.count); i++) {
		const struct mori_net_write *own = request(queue, first + i);

		add_piece(pieces, &skip, own->source, own->size, own->region->gpu);
	}
}

/* The memory that the other end names. Looked up for each call: a region may have gone since. */
static void find_named(struct mori_tcp_queue *queue, const struct mori_tcp_group *group,
		       bool reading, struct pieces *pieces)
{
	const struct mori_tcp_region *region = NULL;
	size_t skip = bytes_done(group);

	for (uint32_t i = 0; i < le32toh(group->head.frame.count); i++) {
		const struct mori_tcp_entry *entry = &group->head.entries[i];

		if (!region || !holds(region, entry))
			for (region = device_of(queue)->regions; region && !holds(region, entry);)
				region = region->next;
		if (!region || (reading && !region->readable)) {
			mori_tcp_stream_fail(queue, -EACCES, "the other end went outside a region");
			return;
		}
		add_piece(pieces, &skip,
			  region->start + (le64toh(entry->address) - (uintptr_t)region->start),
			  le32toh(entry->size), region->base.gpu);
	}
}

static char *stage_of(struct mori_tcp_queue *queue)
{
	if (queue->base.cq->pinned_stage)
		return queue->base.cq->pinned_stage;
	if (!queue->stage)
		queue->stage = malloc(MORI_NET_STAGE_SIZE);
	if (!queue->stage)
		mori_tcp_stream_fail(queue, -ENOMEM, "there is no memory to stage GPU bytes in");
	return queue->stage;
}

/* Copies up to @size bytes between the pieces and the stage; returns how many. */
static size_t copy_staged(struct mori_tcp_queue *queue, const struct pieces *pieces, char *stage,
			  size_t size, bool to_stage)
{
	size_t done = 0;

	for (int i = 1; i < pieces->count && done < size && !queue->err; i++) {
		size_t part = MIN(pieces->vectors[i].iov_len, size - done);
		void *piece = pieces->vectors[i].iov_base;
		void *to = to_stage ? stage + done : piece, *from = to_stage ? piece : stage + done;
		struct mori_gpu *gpu = pieces->gpus[i];
		int err = 0;

		done += part;
		if (gpu)
			err = mori_gpu_copy_async(gpu, to, from, part, mori_gpu_own_stream(gpu));
		else
			memcpy(to, from, part);
		/* One wait serves a run of pieces. */
		if (gpu &&
		    (err || done == size || i + 1 == pieces->count || pieces->gpus[i + 1] != gpu))
			err |= mori_gpu_own_wait(gpu);
		if (err)
			mori_tcp_stream_fail(queue, -EIO, "a copy to or from the GPU failed");
	}
	return done;
}

static void begin_group(struct mori_tcp_group *group, uint32_t kind, uint32_t count, uint64_t first,
			size_t bytes)
{
	group->head.frame =
		(struct mori_tcp_frame){ htole32(kind), htole32(count), htole64(first) };
	group->head_size = FRAME_SIZE;
	if (kind == MORI_TCP_WRITES || kind == MORI_TCP_READS)
		group->head_size += count * sizeof(struct mori_tcp_entry);
	group->size = group->head_size + (kind == MORI_TCP_READS ? 0 : bytes);
	group->done = 0;
}

void mori_tcp_stream_greet(struct mori_tcp_queue *queue, const uint8_t *secret)
{
	static_assert(FRAME_SIZE == MORI_TCP_SECRET_SIZE, "the greeting takes a frame's place");
	begin_group(&queue->out, 0, 0, 0, 0);
	memcpy(&queue->out.head.frame, secret, FRAME_SIZE);
}

static void begin_answers(struct mori_tcp_queue *queue)
{
	uint64_t first = queue->reads[queue->reads_answered % MORI_TCP_MAX_READS].number;
	uint32_t count = 0;
	size_t bytes = 0;

	while (count < MORI_NET_MAX_POST && bytes < GROUP_BYTES &&
	       queue->reads_answered < queue->reads_asked) {
		struct mori_tcp_read *read =
			&queue->reads[queue->reads_answered % MORI_TCP_MAX_READS];

		if (read->number != first + count)
			break;
		queue->out.head.entries[count++] = read->entry;
		bytes += le32toh(read->entry.size);
		queue->reads_answered++;
	}
	begin_group(&queue->out, MORI_TCP_ANSWERS, count, first, bytes);
}

static void begin_requests(struct mori_tcp_queue *queue)
{
	bool reading = request(queue, queue->sent)->read;
	uint32_t count = 0;
	size_t bytes = 0;

	while (count < MORI_NET_MAX_POST && bytes < GROUP_BYTES &&
	       queue->sent + count < queue->posted) {
		const struct mori_net_write *own = request(queue, queue->sent + count);

		if (own->read != reading)
			break;
		queue->out.head.entries[count++] =
			(struct mori_tcp_entry){ htole64(own->remote_address),
						 htole64(own->remote_key), htole32(own->size),
						 htole32(own->signal) };
		bytes += reading ? 0 : own->size;
	}
	begin_group(&queue->out, reading ? MORI_TCP_READS : MORI_TCP_WRITES, count, queue->sent,
		    bytes);
	queue->sent += count;
}

static bool begin_next(struct mori_tcp_queue *queue)
{
	if (queue->reads_answered < queue->reads_asked) {
		begin_answers(queue);
	} else if (queue->owes_acknowledgement) {
		queue->owes_acknowledgement = false;
		begin_group(&queue->out, MORI_TCP_ACKNOWLEDGE, 0, queue->received, 0);
	} else if (queue->sent < queue->posted) {
		begin_requests(queue);
	}
	return queue->out.done < queue->out.size;
}

static size_t send_some(struct mori_tcp_queue *queue)
{
	struct mori_tcp_group *group = &queue->out;
	size_t head_done = MIN(group->done, group->head_size), size = 0;
	bool has_bytes = group->size > group->head_size;
	struct pieces pieces;
	struct msghdr message = { .msg_iov = pieces.vectors };

	pieces.vectors[0] =
		(struct iovec){ (char *)&group->head + head_done, group->head_size - head_done };
	pieces.count = 1;
	pieces.staged = false;
	pthread_rwlock_rdlock(&device_of(queue)->lock);
	if (has_bytes && le32toh(group->head.frame.kind) == MORI_TCP_WRITES)
		find_own(queue, group, &pieces);
	else if (has_bytes)
		find_named(queue, group, true, &pieces);
	if (pieces.staged && stage_of(queue)) {
		pieces.vectors[1].iov_len =
			copy_staged(queue, &pieces, stage_of(queue), MORI_NET_STAGE_SIZE, true);
		pieces.vectors[1].iov_base = stage_of(queue);
		pieces.count = 2;
	}
	message.msg_iovlen = pieces.count;
	if (!queue->err)
		size = moved(queue, sendmsg(queue->fd, &message, MSG_NOSIGNAL));
	pthread_rwlock_unlock(&device_of(queue)->lock);
	group->done += size;
	return size;
}

bool mori_tcp_stream_send(struct mori_tcp_queue *queue)
{
	while (queue->fd >= 0 && !queue->err) {
		if (queue->out.done == queue->out.size && !begin_next(queue))
			return false;
		if (!send_some(queue))
			return !queue->err;
	}
	return false;
}

/* Whether the requests from @first to @end have been sent, and are all reads or all writes. */
static bool were_sent(const struct mori_tcp_queue *queue, uint64_t first, uint64_t end, bool reads)
{
	/* Those of a group that is still going out cannot have been answered. */
	bool sending = queue->out.done < queue->out.size &&
		       le32toh(queue->out.head.frame.kind) <= MORI_TCP_READS;

	if (first > end || end > (sending ? le64toh(queue->out.head.frame.first) : queue->sent) ||
	    end > queue->sent)
		return false;
	while (first < end && request(queue, first)->read == reads)
		first++;
	return first == end;
}

/* The frame has come: work out how much follows it. */
static void take_frame(struct mori_tcp_queue *queue)
{
	struct mori_tcp_group *group = &queue->in;
	uint32_t kind = le32toh(group->head.frame.kind), count = le32toh(group->head.frame.count);
	uint64_t first = le64toh(group->head.frame.first);
	bool valid = count <= MORI_NET_MAX_POST;
	size_t bytes = 0;

	if (kind == MORI_TCP_ANSWERS || kind == MORI_TCP_ACKNOWLEDGE) {
		valid = valid && were_sent(queue, queue->landed, first, false) &&
			were_sent(queue, first, first + count, true) &&
			(kind == MORI_TCP_ANSWERS || !count);
		for (uint32_t i = 0; valid && i < count; i++)
			bytes += request(queue, first + i)->size;
	} else {
		valid = valid && count && (kind == MORI_TCP_WRITES || kind == MORI_TCP_READS);
	}
	if (!valid) {
		mori_tcp_stream_fail(queue, -EPROTO, "the other end broke the protocol");
		return;
	}
	begin_group(group, kind, count, first, bytes);
	group->done = FRAME_SIZE;
}

static void take_entries(struct mori_tcp_group *group)
{
	if (le32toh(group->head.frame.kind) == MORI_TCP_WRITES)
		for (uint32_t i = 0; i < le32toh(group->head.frame.count); i++)
			group->size += le32toh(group->head.entries[i].size);
}

static void take_reads(struct mori_tcp_queue *queue, uint32_t count)
{
	if (!queue->reads)
		queue->reads = calloc(MORI_TCP_MAX_READS, sizeof(*queue->reads));
	if (!queue->reads ||
	    queue->reads_asked + count - queue->reads_answered > MORI_TCP_MAX_READS) {
		mori_tcp_stream_fail(queue, -ENOBUFS, "the other end asked for too many reads");
		return;
	}
	for (uint32_t i = 0; i < count; i++)
		queue->reads[queue->reads_asked++ % MORI_TCP_MAX_READS] =
			(struct mori_tcp_read){ queue->in.head.entries[i], queue->received++ };
}

static void end_group(struct mori_tcp_queue *queue)
{
	struct mori_tcp_group *group = &queue->in;
	uint32_t kind = le32toh(group->head.frame.kind), count = le32toh(group->head.frame.count);

	if (kind == MORI_TCP_WRITES) {
		queue->received += count;
		for (uint32_t i = 0; i < count; i++)
			queue->owes_acknowledgement |= group->head.entries[i].signal != 0;
	} else if (kind == MORI_TCP_READS) {
		take_reads(queue, count);
	} else {
		queue->landed = le64toh(group->head.frame.first) + count;
	}
	group->done = 0;
}

static size_t receive_head(struct mori_tcp_queue *queue)
{
	struct mori_tcp_group *group = &queue->in;
	size_t end = group->done < FRAME_SIZE ? FRAME_SIZE : group->head_size;
	size_t size = moved(
		queue, recv(queue->fd, (char *)&group->head + group->done, end - group->done, 0));

	group->done += size;
	if (group->done == end && end == FRAME_SIZE)
		take_frame(queue);
	else if (group->done == end)
		take_entries(group);
	return size;
}

static size_t receive_bytes(struct mori_tcp_queue *queue)
{
	struct mori_tcp_group *group = &queue->in;
	size_t left = group->size - group->done, size = 0;
	struct pieces pieces;

	pieces.count = 1;
	pieces.staged = false;
	pthread_rwlock_rdlock(&device_of(queue)->lock);
	if (le32toh(group->head.frame.kind) == MORI_TCP_ANSWERS)
		find_own(queue, group, &pieces);
	else
		find_named(queue, group, false, &pieces);
	if (!queue->err && !pieces.staged) {
		size = moved(queue, readv(queue->fd, pieces.vectors + 1, pieces.count - 1));
	} else if (!queue->err && stage_of(queue)) {
		size = moved(queue,
			     recv(queue->fd, stage_of(queue), MIN(left, MORI_NET_STAGE_SIZE), 0));
		copy_staged(queue, &pieces, stage_of(queue), size, false);
	}
	pthread_rwlock_unlock(&device_of(queue)->lock);
	group->done += size;
	return size;
}

void mori_tcp_stream_receive(struct mori_tcp_queue *queue)
{
	struct mori_tcp_group *group = &queue->in;

	for (int i = 0; i < RECEIVES_PER_CALL && queue->fd >= 0 && !queue->err; i++) {
		bool in_head = group->done < FRAME_SIZE || group->done < group->head_size;

		if (!(in_head ? receive_head(queue) : receive_bytes(queue)) || queue->err)
			return;
		if (group->done >= FRAME_SIZE && group->done == group->size) {
			end_group(queue);
			/* The other end waits for the reply, so it goes before looking for more. */
			if (queue->owes_acknowledgement ||
			    queue->reads_answered < queue->reads_asked)
				mori_tcp_stream_send(queue);
		}
	}
}
