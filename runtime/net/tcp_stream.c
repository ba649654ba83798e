/* One-sided writes and reads on a byte stream. */
#include <endian.h>
#include <stdlib.h>

#include "runtime/net/tcp.h"

#define FRAME_SIZE sizeof(struct mori_tcp_frame)
/* A group ends here, since nothing else gets through and nothing completes until it does. */
#define GROUP_BYTES (1 << 20)
/* Bounds the time that one busy queue keeps from the others. */
#define RECEIVES_PER_CALL 16
/* Two machines' raw clocks drift apart by less than 1 part in this many. */
#define DRIFT 4096
#define CLOCK_STAYS_FRESH (10 * MORI_SECOND)

/* The socket stays open, and so wakes a sleeping thread, until the next poll. */
void mori_tcp_stream_fail(struct mori_tcp_queue *queue, int err, const char *reason)
{
	if (queue->err)
		return;
	shutdown(queue->fd, SHUT_RDWR);
	queue->err = err;
	queue->reason = reason;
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

static void add_piece(struct mori_tcp_pieces *pieces, size_t *skip, const void *at, size_t size,
		      struct mori_gpu *gpu)
{
	size_t skipped = MIN(*skip, size);

	*skip -= skipped;
	if (skipped == size)
		return;
	pieces->vectors[pieces->count] = (struct iovec){ (char *)at + skipped, size - skipped };
	pieces->gpus[pieces->count++] = gpu;
	pieces->on_gpu |= gpu != NULL;
}

static size_t bytes_done(const struct mori_tcp_group *group)
{
	return group->done - MIN(group->done, group->head_size);
}

/* The memory of this end's own requests. */
static void find_own(const struct mori_tcp_queue *queue, const struct mori_tcp_group *group,
		     struct mori_tcp_pieces *pieces)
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
		       bool reading, struct mori_tcp_pieces *pieces)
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

static void begin_group(struct mori_tcp_group *group, uint32_t kind, uint32_t count, uint64_t first,
			uint64_t time, size_t bytes)
{
	group->head.frame = (struct mori_tcp_frame){ htole32(kind), htole32(count), htole64(first),
						     htole64(time) };
	group->head_size = FRAME_SIZE;
	if (kind == MORI_TCP_WRITES || kind == MORI_TCP_READS)
		group->head_size += count * sizeof(struct mori_tcp_entry);
	group->size = group->head_size + (kind == MORI_TCP_READS ? 0 : bytes);
	group->done = 0;
}

void mori_tcp_stream_greet(struct mori_tcp_queue *queue, const uint8_t *secret)
{
	static_assert(MORI_TCP_SECRET_SIZE <= FRAME_SIZE, "the greeting takes a frame's place");
	memcpy(&queue->out.head.frame, secret, MORI_TCP_SECRET_SIZE);
	queue->out.head_size = queue->out.size = MORI_TCP_SECRET_SIZE;
}

/* A reply is read after it was made, so each gives a lower bound. The best one is kept. */
static void read_clock(struct mori_tcp_queue *queue, uint64_t time)
{
	int64_t now = mori_raw_now(), offset = (int64_t)(time % (INT64_MAX / 4)) - now;

	if (queue->clock_read_at)
		offset = MAX(offset, queue->clock_offset - (now - queue->clock_read_at) / DRIFT);
	queue->clock_offset = offset;
	queue->clock_read_at = now;
	queue->clock_asked = false;
}

static bool knows_clock(const struct mori_tcp_queue *queue)
{
	return queue->clock_read_at && mori_raw_now() - queue->clock_read_at < CLOCK_STAYS_FRESH;
}

/* A time that the other end's clock has surely reached when this end's reaches @expiry. */
static uint64_t on_other_clock(const struct mori_tcp_queue *queue, int64_t expiry)
{
	return MAX(expiry + queue->clock_offset - (expiry - queue->clock_read_at) / DRIFT, 1);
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
	begin_group(&queue->out, MORI_TCP_ANSWERS, count, first, mori_raw_now(), bytes);
}

static void begin_requests(struct mori_tcp_queue *queue)
{
	bool reading = request(queue, queue->sent)->read;
	int64_t expiry = 0;
	uint32_t count = 0;
	size_t bytes = 0;

	while (count < MORI_NET_MAX_POST && bytes < GROUP_BYTES &&
	       queue->sent + count < queue->posted) {
		const struct mori_net_write *own = request(queue, queue->sent + count);

		if (own->read != reading)
			break;
		if (own->expiry && !reading) {
			if (!expiry && !knows_clock(queue))
				break;
			expiry = expiry ? MIN(expiry, own->expiry) : own->expiry;
		}
		queue->out.head.entries[count++] = (struct mori_tcp_entry){
			htole64(own->remote_address), htole64(own->remote_key), htole32(own->size),
			htole32(own->immediate << MORI_TCP_IMMEDIATE_SHIFT |
				(own->signal ? MORI_TCP_SIGNAL : 0))
		};
		bytes += reading ? 0 : own->size;
	}
	if (count) {
		begin_group(&queue->out, reading ? MORI_TCP_READS : MORI_TCP_WRITES, count,
			    queue->sent, expiry ? on_other_clock(queue, expiry) : 0, bytes);
		queue->sent += count;
	} else if (!queue->clock_asked) {
		queue->clock_asked = true;
		begin_group(&queue->out, MORI_TCP_ASK_TIME, 0, 0, 0, 0);
	}
}

static bool begin_next(struct mori_tcp_queue *queue)
{
	if (queue->reads_answered < queue->reads_asked) {
		begin_answers(queue);
	} else if (queue->owes_acknowledgement) {
		queue->owes_acknowledgement = false;
		begin_group(&queue->out, MORI_TCP_ACKNOWLEDGE, 0, queue->received, mori_raw_now(),
			    0);
	} else if (queue->sent < queue->posted) {
		begin_requests(queue);
	}
	return queue->out.done < queue->out.size;
}

/* Begins with what is left of the group's head, up to @end. */
static void find_head(struct mori_tcp_group *group, size_t end, struct mori_tcp_pieces *pieces)
{
	size_t skip = group->done;

	pieces->count = 0;
	pieces->on_gpu = false;
	add_piece(pieces, &skip, &group->head, end, NULL);
}

static size_t send_some(struct mori_tcp_queue *queue)
{
	struct mori_tcp_group *group = &queue->out;
	bool has_bytes = group->size > group->head_size;
	struct mori_tcp_pieces pieces;
	size_t size = 0;

	find_head(group, group->head_size, &pieces);
	pthread_rwlock_rdlock(&device_of(queue)->lock);
	if (has_bytes && le32toh(group->head.frame.kind) == MORI_TCP_WRITES)
		find_own(queue, group, &pieces);
	else if (has_bytes)
		find_named(queue, group, true, &pieces);
	if (!queue->err)
		size = mori_tcp_send(queue, &pieces);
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
	} else if (kind == MORI_TCP_ASK_TIME) {
		valid = !count;
	} else {
		valid = valid && count && (kind == MORI_TCP_WRITES || kind == MORI_TCP_READS);
	}
	if (!valid) {
		mori_tcp_stream_fail(queue, -EPROTO, "the other end broke the protocol");
		return;
	}
	begin_group(group, kind, count, first, le64toh(group->head.frame.time), bytes);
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

static void end_write(struct mori_tcp_queue *queue, uint32_t flags)
{
	uint32_t immediate = flags >> MORI_TCP_IMMEDIATE_SHIFT;

	queue->owes_acknowledgement |= flags & MORI_TCP_SIGNAL;
	if (immediate && queue->immediates_arrived == queue->receives)
		mori_tcp_stream_fail(queue, -EPROTO, "an immediate came with no receive posted");
	else if (immediate)
		queue->immediates[queue->immediates_arrived++ % queue->receive_depth] = immediate;
}

static void end_group(struct mori_tcp_queue *queue)
{
	struct mori_tcp_group *group = &queue->in;
	uint32_t kind = le32toh(group->head.frame.kind), count = le32toh(group->head.frame.count);

	if (kind == MORI_TCP_WRITES) {
		queue->received += count;
		for (uint32_t i = 0; i < count; i++)
			end_write(queue, le32toh(group->head.entries[i].flags));
	} else if (kind == MORI_TCP_READS) {
		take_reads(queue, count);
	} else if (kind == MORI_TCP_ASK_TIME) {
		queue->owes_acknowledgement = true;
	} else {
		queue->landed = le64toh(group->head.frame.first) + count;
		read_clock(queue, le64toh(group->head.frame.time));
	}
	group->done = 0;
}

static size_t receive_head(struct mori_tcp_queue *queue)
{
	struct mori_tcp_group *group = &queue->in;
	size_t end = group->done < FRAME_SIZE ? FRAME_SIZE : group->head_size;
	struct mori_tcp_pieces pieces;
	size_t size;

	find_head(group, end, &pieces);
	size = mori_tcp_receive(queue, &pieces, 0);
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
	bool answers = le32toh(group->head.frame.kind) == MORI_TCP_ANSWERS;
	struct mori_tcp_pieces pieces;
	size_t size;

	find_head(group, 0, &pieces);
	pthread_rwlock_rdlock(&device_of(queue)->lock);
	if (answers)
		find_own(queue, group, &pieces);
	else
		find_named(queue, group, false, &pieces);
	size = mori_tcp_receive(queue, &pieces,
				answers ? request(queue, le64toh(group->head.frame.first))->expiry
					: (int64_t)le64toh(group->head.frame.time));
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
