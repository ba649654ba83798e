/* One-sided writes and reads on a byte stream. */
#include <endian.h>
#include <stdlib.h>

#include "runtime/net/tcp.h"

#define FRAME_SIZE sizeof(struct mori_tcp_frame)
/* A batch ends here, since nothing else is sent or completed until it ends. */
#define BATCH_BYTES (1 << 20)
/* Bounds the time that one busy QP keeps from the others. */
#define RECEIVES_PER_CALL 16
/* Two machines' raw clocks drift apart by less than 1 part in this many. */
#define DRIFT 4096
#define CLOCK_STAYS_FRESH (10 * MORI_SECOND)

/* The socket stays open, and so wakes a sleeping thread, until the next poll. */
void mori_tcp_stream_fail(struct mori_tcp_qp *qp, int err, const char *reason)
{
	if (qp->err)
		return;
	shutdown(qp->fd, SHUT_RDWR);
	qp->err = err;
	qp->reason = reason;
}

static struct mori_tcp_device *device_of(const struct mori_tcp_qp *qp)
{
	return (struct mori_tcp_device *)qp->base.cq->device;
}

static const struct mori_net_wr *wr_at(const struct mori_tcp_qp *qp, uint64_t number)
{
	return &qp->ring[number % qp->depth];
}

static bool mr_contains(const struct mori_tcp_mr *mr, const struct mori_tcp_entry *entry)
{
	uint64_t offset = le64toh(entry->address) - (uintptr_t)mr->start;

	return mr->base.rkey == le64toh(entry->key) && offset <= mr->size &&
	       le32toh(entry->size) <= mr->size - offset;
}

static void add_sge(struct mori_tcp_sg_list *sg, size_t *skip, const void *at, size_t size,
		    struct mori_gpu *gpu)
{
	size_t skipped = MIN(*skip, size);

	*skip -= skipped;
	if (skipped == size)
		return;
	sg->vectors[sg->count] = (struct iovec){ (char *)at + skipped, size - skipped };
	sg->gpus[sg->count++] = gpu;
	sg->on_gpu |= gpu != NULL;
}

static size_t bytes_done(const struct mori_tcp_batch *batch)
{
	return batch->done - MIN(batch->done, batch->head_size);
}

/* The local memory of this QP's own work requests. */
static void add_local_sges(const struct mori_tcp_qp *qp, const struct mori_tcp_batch *batch,
			   struct mori_tcp_sg_list *sg)
{
	uint64_t first = le64toh(batch->head.frame.first);
	size_t skip = bytes_done(batch);

	for (uint32_t i = 0; i < le32toh(batch->head.frame.count); i++) {
		const struct mori_net_wr *wr = wr_at(qp, first + i);

		add_sge(sg, &skip, wr->local, wr->size, wr->mr->gpu);
	}
}

/* The memory that the peer names. Looked up on each call, since an MR may be deregistered. */
static void add_remote_sges(struct mori_tcp_qp *qp, const struct mori_tcp_batch *batch,
			    bool reading, struct mori_tcp_sg_list *sg)
{
	const struct mori_tcp_mr *mr = NULL;
	size_t skip = bytes_done(batch);

	for (uint32_t i = 0; i < le32toh(batch->head.frame.count); i++) {
		const struct mori_tcp_entry *entry = &batch->head.entries[i];

		if (!mr || !mr_contains(mr, entry))
			for (mr = device_of(qp)->mrs; mr && !mr_contains(mr, entry);)
				mr = mr->next;
		if (!mr || (reading && !mr->readable)) {
			mori_tcp_stream_fail(qp, -EACCES, "the peer went outside an MR");
			return;
		}
		add_sge(sg, &skip, mr->start + (le64toh(entry->address) - (uintptr_t)mr->start),
			le32toh(entry->size), mr->base.gpu);
	}
}

static void begin_batch(struct mori_tcp_batch *batch, uint32_t kind, uint32_t count, uint64_t first,
			uint64_t time, size_t bytes)
{
	batch->head.frame = (struct mori_tcp_frame){ htole32(kind), htole32(count), htole64(first),
						     htole64(time) };
	batch->head_size = FRAME_SIZE;
	if (kind == MORI_TCP_WRITES || kind == MORI_TCP_READS)
		batch->head_size += count * sizeof(struct mori_tcp_entry);
	batch->size = batch->head_size + (kind == MORI_TCP_READS ? 0 : bytes);
	batch->done = 0;
}

void mori_tcp_stream_hello(struct mori_tcp_qp *qp, const uint8_t *secret)
{
	static_assert(MORI_TCP_SECRET_SIZE <= FRAME_SIZE, "the hello takes a frame's place");
	memcpy(&qp->out.head.frame, secret, MORI_TCP_SECRET_SIZE);
	qp->out.head_size = qp->out.size = MORI_TCP_SECRET_SIZE;
}

/* A reply is read after it was made, so each gives a lower bound. The best one is kept. */
static void read_clock(struct mori_tcp_qp *qp, uint64_t time)
{
	int64_t now = mori_raw_now(), offset = (int64_t)(time % (INT64_MAX / 4)) - now;

	if (qp->clock_read_at)
		offset = MAX(offset, qp->clock_offset - (now - qp->clock_read_at) / DRIFT);
	qp->clock_offset = offset;
	qp->clock_read_at = now;
	qp->clock_asked = false;
}

static bool knows_clock(const struct mori_tcp_qp *qp)
{
	return qp->clock_read_at && mori_raw_now() - qp->clock_read_at < CLOCK_STAYS_FRESH;
}

/* A time that the peer's clock has surely reached when the local clock reaches @expiry. */
static uint64_t on_peer_clock(const struct mori_tcp_qp *qp, int64_t expiry)
{
	return MAX(expiry + qp->clock_offset - (expiry - qp->clock_read_at) / DRIFT, 1);
}

static void begin_read_responses(struct mori_tcp_qp *qp)
{
	uint64_t first = qp->reads[qp->reads_answered % MORI_TCP_MAX_READS].number;
	uint32_t count = 0;
	size_t bytes = 0;

	while (count < MORI_NET_MAX_POST && bytes < BATCH_BYTES &&
	       qp->reads_answered < qp->reads_asked) {
		struct mori_tcp_read *read = &qp->reads[qp->reads_answered % MORI_TCP_MAX_READS];

		if (read->number != first + count)
			break;
		qp->out.head.entries[count++] = read->entry;
		bytes += le32toh(read->entry.size);
		qp->reads_answered++;
	}
	begin_batch(&qp->out, MORI_TCP_READ_RESPONSES, count, first, mori_raw_now(), bytes);
}

static void begin_requests(struct mori_tcp_qp *qp)
{
	bool reading = mori_net_is_read(wr_at(qp, qp->sent));
	int64_t expiry = 0;
	uint32_t count = 0;
	size_t bytes = 0;

	while (count < MORI_NET_MAX_POST && bytes < BATCH_BYTES && qp->sent + count < qp->posted) {
		const struct mori_net_wr *wr = wr_at(qp, qp->sent + count);

		if (mori_net_is_read(wr) != reading)
			break;
		if (wr->expiry && !reading) {
			if (!expiry && !knows_clock(qp))
				break;
			expiry = expiry ? MIN(expiry, wr->expiry) : wr->expiry;
		}
		qp->out.head.entries[count++] =
			(struct mori_tcp_entry){ htole64(wr->remote_address), htole64(wr->rkey),
						 htole32(wr->size),
						 htole32(wr->immediate << MORI_TCP_IMMEDIATE_SHIFT |
							 (wr->signaled ? MORI_TCP_SIGNAL : 0)) };
		bytes += reading ? 0 : wr->size;
	}
	if (count) {
		begin_batch(&qp->out, reading ? MORI_TCP_READS : MORI_TCP_WRITES, count, qp->sent,
			    expiry ? on_peer_clock(qp, expiry) : 0, bytes);
		qp->sent += count;
	} else if (!qp->clock_asked) {
		qp->clock_asked = true;
		begin_batch(&qp->out, MORI_TCP_ASK_TIME, 0, 0, 0, 0);
	}
}

static bool begin_next(struct mori_tcp_qp *qp)
{
	if (qp->reads_answered < qp->reads_asked) {
		begin_read_responses(qp);
	} else if (qp->owes_ack) {
		qp->owes_ack = false;
		begin_batch(&qp->out, MORI_TCP_ACK, 0, qp->received, mori_raw_now(), 0);
	} else if (qp->sent < qp->posted) {
		begin_requests(qp);
	}
	return qp->out.done < qp->out.size;
}

/* Begins with what is left of the batch's head, up to @end. */
static void start_sg_list(struct mori_tcp_batch *batch, size_t end, struct mori_tcp_sg_list *sg)
{
	size_t skip = batch->done;

	sg->count = 0;
	sg->on_gpu = false;
	add_sge(sg, &skip, &batch->head, end, NULL);
}

static size_t send_some(struct mori_tcp_qp *qp)
{
	struct mori_tcp_batch *batch = &qp->out;
	bool has_bytes = batch->size > batch->head_size;
	struct mori_tcp_sg_list sg;
	size_t size = 0;

	start_sg_list(batch, batch->head_size, &sg);
	pthread_rwlock_rdlock(&device_of(qp)->lock);
	if (has_bytes && le32toh(batch->head.frame.kind) == MORI_TCP_WRITES)
		add_local_sges(qp, batch, &sg);
	else if (has_bytes)
		add_remote_sges(qp, batch, true, &sg);
	if (!qp->err)
		size = mori_tcp_send(qp, &sg);
	pthread_rwlock_unlock(&device_of(qp)->lock);
	batch->done += size;
	return size;
}

bool mori_tcp_stream_send(struct mori_tcp_qp *qp)
{
	while (qp->fd >= 0 && !qp->err) {
		if (qp->out.done == qp->out.size && !begin_next(qp))
			return false;
		if (!send_some(qp))
			return !qp->err;
	}
	return false;
}

/* Whether the requests from @first to @end have been sent, and are all reads or all writes. */
static bool were_sent(const struct mori_tcp_qp *qp, uint64_t first, uint64_t end, bool reads)
{
	/* The requests of a batch that is still being sent cannot have been answered. */
	bool sending =
		qp->out.done < qp->out.size && le32toh(qp->out.head.frame.kind) <= MORI_TCP_READS;

	if (first > end || end > (sending ? le64toh(qp->out.head.frame.first) : qp->sent) ||
	    end > qp->sent)
		return false;
	while (first < end && mori_net_is_read(wr_at(qp, first)) == reads)
		first++;
	return first == end;
}

/* The frame has arrived: work out how much follows it. */
static void take_frame(struct mori_tcp_qp *qp)
{
	struct mori_tcp_batch *batch = &qp->in;
	uint32_t kind = le32toh(batch->head.frame.kind), count = le32toh(batch->head.frame.count);
	uint64_t first = le64toh(batch->head.frame.first);
	bool valid = count <= MORI_NET_MAX_POST;
	size_t bytes = 0;

	if (kind == MORI_TCP_READ_RESPONSES || kind == MORI_TCP_ACK) {
		valid = valid && were_sent(qp, qp->acked, first, false) &&
			were_sent(qp, first, first + count, true) &&
			(kind == MORI_TCP_READ_RESPONSES || !count);
		for (uint32_t i = 0; valid && i < count; i++)
			bytes += wr_at(qp, first + i)->size;
	} else if (kind == MORI_TCP_ASK_TIME) {
		valid = !count;
	} else {
		valid = valid && count && (kind == MORI_TCP_WRITES || kind == MORI_TCP_READS);
	}
	if (!valid) {
		mori_tcp_stream_fail(qp, -EPROTO, "the peer broke the protocol");
		return;
	}
	begin_batch(batch, kind, count, first, le64toh(batch->head.frame.time), bytes);
	batch->done = FRAME_SIZE;
}

static void take_entries(struct mori_tcp_batch *batch)
{
	if (le32toh(batch->head.frame.kind) == MORI_TCP_WRITES)
		for (uint32_t i = 0; i < le32toh(batch->head.frame.count); i++)
			batch->size += le32toh(batch->head.entries[i].size);
}

static void take_reads(struct mori_tcp_qp *qp, uint32_t count)
{
	if (!qp->reads)
		qp->reads = calloc(MORI_TCP_MAX_READS, sizeof(*qp->reads));
	if (!qp->reads || qp->reads_asked + count - qp->reads_answered > MORI_TCP_MAX_READS) {
		mori_tcp_stream_fail(qp, -ENOBUFS, "the peer asked for too many reads");
		return;
	}
	for (uint32_t i = 0; i < count; i++)
		qp->reads[qp->reads_asked++ % MORI_TCP_MAX_READS] =
			(struct mori_tcp_read){ qp->in.head.entries[i], qp->received++ };
}

static void end_write(struct mori_tcp_qp *qp, uint32_t flags)
{
	uint32_t immediate = flags >> MORI_TCP_IMMEDIATE_SHIFT;

	qp->owes_ack |= flags & MORI_TCP_SIGNAL;
	if (immediate && qp->immediates_arrived == qp->receives)
		mori_tcp_stream_fail(qp, -EPROTO, "an immediate came with no receive posted");
	else if (immediate)
		qp->immediates[qp->immediates_arrived++ % qp->receive_depth] = immediate;
}

static void end_batch(struct mori_tcp_qp *qp)
{
	struct mori_tcp_batch *batch = &qp->in;
	uint32_t kind = le32toh(batch->head.frame.kind), count = le32toh(batch->head.frame.count);

	if (kind == MORI_TCP_WRITES) {
		qp->received += count;
		for (uint32_t i = 0; i < count; i++)
			end_write(qp, le32toh(batch->head.entries[i].flags));
	} else if (kind == MORI_TCP_READS) {
		take_reads(qp, count);
	} else if (kind == MORI_TCP_ASK_TIME) {
		qp->owes_ack = true;
	} else {
		qp->acked = le64toh(batch->head.frame.first) + count;
		read_clock(qp, le64toh(batch->head.frame.time));
	}
	batch->done = 0;
}

static size_t receive_head(struct mori_tcp_qp *qp)
{
	struct mori_tcp_batch *batch = &qp->in;
	size_t end = batch->done < FRAME_SIZE ? FRAME_SIZE : batch->head_size;
	struct mori_tcp_sg_list sg;
	size_t size;

	start_sg_list(batch, end, &sg);
	size = mori_tcp_receive(qp, &sg, 0);
	batch->done += size;
	if (batch->done == end && end == FRAME_SIZE)
		take_frame(qp);
	else if (batch->done == end)
		take_entries(batch);
	return size;
}

static size_t receive_bytes(struct mori_tcp_qp *qp)
{
	struct mori_tcp_batch *batch = &qp->in;
	bool responses = le32toh(batch->head.frame.kind) == MORI_TCP_READ_RESPONSES;
	struct mori_tcp_sg_list sg;
	size_t size;

	start_sg_list(batch, 0, &sg);
	pthread_rwlock_rdlock(&device_of(qp)->lock);
	if (responses)
		add_local_sges(qp, batch, &sg);
	else
		add_remote_sges(qp, batch, false, &sg);
	size = mori_tcp_receive(qp, &sg,
				responses ? wr_at(qp, le64toh(batch->head.frame.first))->expiry
					  : (int64_t)le64toh(batch->head.frame.time));
	pthread_rwlock_unlock(&device_of(qp)->lock);
	batch->done += size;
	return size;
}

void mori_tcp_stream_receive(struct mori_tcp_qp *qp)
{
	struct mori_tcp_batch *batch = &qp->in;

	for (int i = 0; i < RECEIVES_PER_CALL && qp->fd >= 0 && !qp->err; i++) {
		bool in_head = batch->done < FRAME_SIZE || batch->done < batch->head_size;

		if (!(in_head ? receive_head(qp) : receive_bytes(qp)) || qp->err)
			return;
		if (batch->done >= FRAME_SIZE && batch->done == batch->size) {
			end_batch(qp);
			/* The peer waits for the reply, so it goes before looking for more. */
			if (qp->owes_ack || qp->reads_answered < qp->reads_asked)
				mori_tcp_stream_send(qp);
		}
	}
}
