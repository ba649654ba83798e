/* GPU to GPU on one node. Scattered ranges go in one kernel launch, and large ones as copies. */
#include <stdlib.h>

#include "kernels/tools/copy.h"
#include "runtime/io/peer.h"

#define SLOTS 16
#define SLOT_PIECES 8192
/* An idle GPU gets this many pieces first, to copy while the rest are listed. */
#define FIRST_PIECES 1024
/* Launches alternate between streams, so that one fills the compute units that the other leaves. */
#define STREAMS 2
#define THREADS 256
/* From this size the driver's copy is worth its call, and it takes no compute units. */
#define LARGE_RANGE (4 << 20)
#define NO_KERNEL "transfers take a slower path (one range at a time): the copy kernel did not load"

extern const struct mori_program mori_copy_program;

/* A launch in flight. */
struct slot {
	struct mori_io_status *transfer;
	void *event;
};

struct mori_io_copier {
	LIST_ENTRY(mori_io_copier) link;
	bool listed;
	struct mori_gpu *gpu;
	void *streams[STREAMS], *module;
	struct mori_gpu_kernel kernel;
	struct mori_copy_piece *pieces; /* pinned, for each slot; NULL without the kernel */
	struct mori_io_transfers queue;
	struct slot slots[SLOTS];
	unsigned int launched, done;
};

void mori_io_copier_destroy(struct mori_io_copier *copier)
{
	for (int i = 0; i < SLOTS; i++)
		mori_gpu_event_destroy(copier->gpu, copier->slots[i].event);
	for (int i = 0; i < STREAMS; i++)
		mori_gpu_stream_destroy(copier->gpu, copier->streams[i]);
	mori_gpu_free(copier->gpu, MORI_GPU_MEMORY_HOST, copier->pieces);
	mori_gpu_module_unload(copier->gpu, copier->module);
	free(copier);
}

static int load_kernel(struct mori_io_copier *copier)
{
	void *pieces = NULL;
	int err;

	if (mori_gpu_module_load(copier->gpu, &mori_copy_program, &copier->module)) {
		mori_log_notice(NO_KERNEL);
		return 0;
	}
	err = mori_gpu_kernel_find(copier->gpu, copier->module, "mori_k_copy", &copier->kernel);
	if (!err)
		err = mori_gpu_alloc(copier->gpu, MORI_GPU_MEMORY_HOST,
				     sizeof(*copier->pieces) * SLOTS * SLOT_PIECES, &pieces);
	copier->pieces = pieces;
	return err;
}

int mori_io_copier_create(struct mori_gpu *gpu, struct mori_io_copier **out)
{
	struct mori_io_copier *copier = calloc(1, sizeof(*copier));
	int err = 0;

	if (!copier)
		return mori_log_errno(ENOMEM, "prepare copies on a GPU");
	copier->gpu = gpu;
	TAILQ_INIT(&copier->queue);
	for (int i = 0; i < STREAMS && !err; i++)
		err = mori_gpu_stream_create(gpu, &copier->streams[i]);
	for (int i = 0; i < SLOTS && !err; i++)
		err = mori_gpu_event_create(gpu, false, &copier->slots[i].event);
	if (!err)
		err = load_kernel(copier);
	if (err)
		mori_io_copier_destroy(copier);
	else
		*out = copier;
	return err;
}

/* Lists pieces up to the next large range; returns how many. */
static int list_pieces(struct mori_io_status *transfer, struct mori_copy_piece *pieces, int most)
{
	const struct mori_io_range *range = &transfer->ranges[transfer->next.range];
	const struct mori_io_range *end = &transfer->ranges[transfer->count];
	uint64_t done = transfer->next.offset;
	bool read = transfer->read;
	int count = 0;

	while (count < most && range < end && range->size < LARGE_RANGE) {
		uint64_t local = range->local_offset + done, remote = range->remote_offset + done;
		uint64_t size = range->size - done;

		if (size > MORI_COPY_PIECE_BYTES) {
			size = MORI_COPY_PIECE_BYTES;
			done += size;
		} else {
			range++;
			done = 0;
		}
		pieces[count].to = (read ? local : remote) | (size - 1) << MORI_COPY_OFFSET_BITS;
		pieces[count++].from = read ? remote : local;
	}
	transfer->next = (struct mori_io_cursor){ range - transfer->ranges, done };
	return count;
}

static int enqueue_work(struct mori_io_copier *copier, struct mori_io_status *transfer,
			void *stream)
{
	const struct mori_gpu_info *info = mori_gpu_info(copier->gpu);
	int most = copier->launched == copier->done ? FIRST_PIECES : SLOT_PIECES;
	char *local = transfer->route->local->start, *remote = transfer->route->mapped;
	bool read = transfer->read;
	struct mori_copy_launch args = { read ? local : remote, read ? remote : local };
	struct mori_copy_piece *pieces;
	struct mori_io_range range;

	if (!copier->pieces && transfer->count > 1 && !transfer->fallback[0])
		MORI_COPY_TEXT(transfer->fallback, NO_KERNEL);
	if (!copier->pieces || transfer->count == 1 ||
	    transfer->ranges[transfer->next.range].size >= LARGE_RANGE) {
		range = mori_io_peek(transfer, UINT64_MAX);
		mori_io_advance(transfer, range.size);
		return mori_gpu_copy_async(
			copier->gpu, args.to + (read ? range.local_offset : range.remote_offset),
			args.from + (read ? range.remote_offset : range.local_offset), range.size,
			stream);
	}
	args.pieces = pieces = copier->pieces + copier->launched % SLOTS * SLOT_PIECES;
	args.count = list_pieces(transfer, pieces, most);
	/* On the CPU, each block is a thread to start. */
	return mori_gpu_launch(copier->gpu, &copier->kernel,
			       info->kind == MORI_DEVICE_CPU ? 1 : (int)args.count,
			       MIN(THREADS, info->max_threads), &args, stream);
}

static void launch_waiting(struct mori_io_copier *copier)
{
	while (!TAILQ_EMPTY(&copier->queue) && copier->launched - copier->done < SLOTS) {
		struct mori_io_status *transfer = TAILQ_FIRST(&copier->queue);
		struct slot *slot = &copier->slots[copier->launched % SLOTS];
		void *stream = copier->streams[copier->launched % STREAMS];

		if (enqueue_work(copier, transfer, stream) ||
		    mori_gpu_event_record(copier->gpu, slot->event, stream)) {
			mori_io_transfer_fail(transfer, -EIO, "%s", mori_last_error());
			continue;
		}
		slot->transfer = transfer;
		transfer->in_flight++;
		copier->launched++;
		if (mori_io_all_sent(transfer))
			mori_io_dequeue(transfer);
	}
}

void mori_io_copier_add(struct mori_io_copier *copier, struct mori_io_status *transfer)
{
	struct mori_io_engine *engine = transfer->engine;

	if (!copier->listed)
		LIST_INSERT_HEAD(&engine->copiers, copier, link);
	copier->listed = true;
	mori_io_enqueue(&copier->queue, transfer);
	launch_waiting(copier);
	mori_io_wake_poller(engine);
}

static bool take_ended(struct mori_io_copier *copier)
{
	unsigned int before = copier->done;

	while (copier->done != copier->launched) {
		struct slot *slot = &copier->slots[copier->done % SLOTS];
		int err = mori_gpu_event_query(copier->gpu, slot->event);

		if (err == -EAGAIN)
			break;
		copier->done++;
		slot->transfer->in_flight--;
		if (err)
			mori_io_transfer_fail(slot->transfer, err, "%s", mori_last_error());
		else
			mori_io_transfer_settle(slot->transfer);
	}
	return copier->done != before;
}

bool mori_io_copiers_poll(struct mori_io_engine *engine)
{
	bool any = false;

	LIST_FOREACH_SAFE(copier, &engine->copiers, link) {
		any |= take_ended(copier);
		launch_waiting(copier);
		copier->listed = copier->done != copier->launched;
		if (copier->listed)
			continue;
		LIST_REMOVE(copier, link);
		copier->launched = copier->done = 0; /* the first slots are still in the cache */
	}
	return any;
}
