/* Every number here is a small integer, so that sums are exact in any order. */
#include <mori/ep.h>
#include <stdlib.h>

#include "bench/selftest/selftest.h"
#include "runtime/base/log.h"
#include "runtime/gpu/gpu.h"

#define TOKENS 24
#define HIDDEN 320
#define TOP_K 3
#define LOCAL_EXPERTS 2
#define ROUNDS 3

struct batch {
	float rows[TOKENS][HIDDEN], out[TOKENS][HIDDEN];
	int32_t ids[TOKENS][TOP_K];
};

struct layer {
	const struct mori_selftest *selftest;
	int rank, ranks, round;
	struct mori_ep *ep;
	struct mori_ep_buffers buffers;
	struct batch *batch, *on_device;
	float (*received)[HIDDEN];
	bool wrong;
};

static float element(const struct layer *layer, int rank, int token, int index)
{
	return (float)((rank * 131 + token * 17 + index + layer->round * 7) % 1021);
}

static int expert(const struct layer *layer, int rank, int token, int slot)
{
	return (rank + token * (slot + 1) + slot + layer->round) % (layer->ranks * LOCAL_EXPERTS);
}

static bool goes_to(const struct layer *layer, int rank, int token, int destination)
{
	for (int slot = 0; slot < TOP_K; slot++)
		if (expert(layer, rank, token, slot) / LOCAL_EXPERTS == destination)
			return true;
	return false;
}

static int dispatch(struct layer *layer)
{
	struct mori_ep_dispatch_args args = { sizeof(args), TOKENS, .rows = layer->on_device->rows,
					      .ids = layer->on_device->ids[0] };
	int err;

	for (int token = 0; token < TOKENS; token++) {
		for (int i = 0; i < HIDDEN; i++)
			layer->batch->rows[token][i] = element(layer, layer->rank, token, i);
		for (int slot = 0; slot < TOP_K; slot++)
			layer->batch->ids[token][slot] = expert(layer, layer->rank, token, slot);
	}
	err = mori_gpu_copy(layer->selftest->gpu, layer->on_device, layer->batch,
			    sizeof(*layer->batch));
	if (!err)
		err = mori_ep_dispatch(layer->ep, &args, layer->selftest->stream);
	return err ? err : mori_ep_synchronize(layer->ep, layer->selftest->stream);
}

/* Compares what arrived, and plays the experts: each rank multiplies by its own number. */
static int run_experts(struct layer *layer)
{
	size_t bytes = layer->buffers.capacity * sizeof(*layer->received);
	struct mori_gpu *gpu = layer->selftest->gpu;
	int32_t count = 0, row = 0;
	int err = mori_gpu_copy(gpu, &count, layer->buffers.count, sizeof(count));

	if (!err)
		err = mori_gpu_copy(gpu, layer->received, layer->buffers.rows, bytes);
	for (int origin = 0; !err && origin < layer->ranks * TOKENS; origin++) {
		if (!goes_to(layer, origin / TOKENS, origin % TOKENS, layer->rank))
			continue;
		for (int i = 0; i < HIDDEN; i++) {
			if (!layer->wrong &&
			    layer->received[row][i] !=
				    element(layer, origin / TOKENS, origin % TOKENS, i))
				layer->wrong = mori_log_error(
					EILSEQ, "dispatch delivered token %d of rank %d wrong",
					origin % TOKENS, origin / TOKENS);
			layer->received[row][i] *= (float)(layer->rank + 1);
		}
		row++;
	}
	if (!err && !layer->wrong && count != row)
		layer->wrong =
			mori_log_error(EILSEQ, "dispatch delivered %d tokens, not %d", count, row);
	return err ? err : mori_gpu_copy(gpu, layer->buffers.results, layer->received, bytes);
}

static int combine(struct layer *layer)
{
	struct mori_ep_combine_args args = { sizeof(args), TOKENS, .flags = MORI_EP_ZERO_COPY,
					     .out = layer->on_device->out };
	int err = mori_ep_combine(layer->ep, &args, layer->selftest->stream);

	if (!err)
		err = mori_ep_synchronize(layer->ep, layer->selftest->stream);
	if (!err)
		err = mori_gpu_copy(layer->selftest->gpu, layer->batch->out, args.out,
				    sizeof(layer->batch->out));
	for (int token = 0; !err && token < TOKENS; token++) {
		int factor = 0;

		for (int rank = 0; rank < layer->ranks; rank++)
			factor += goes_to(layer, layer->rank, token, rank) ? rank + 1 : 0;
		for (int i = 0; i < HIDDEN && !layer->wrong; i++)
			if (layer->batch->out[token][i] !=
			    (float)factor * element(layer, layer->rank, token, i))
				layer->wrong = mori_log_error(
					EILSEQ, "combine gave a wrong sum for token %d", token);
	}
	return err;
}

int mori_selftest_dispatch(const struct mori_selftest *selftest)
{
	struct mori_ep_config config = { sizeof(config), TOKENS, HIDDEN,
					 LOCAL_EXPERTS,	 TOP_K,	 MORI_DTYPE_F32,
					 MORI_DTYPE_F32 };
	struct layer layer = { selftest, mori_shmem_rank(selftest->shmem),
			       mori_shmem_ranks(selftest->shmem),
			       .buffers.size = sizeof(layer.buffers),
			       .batch = calloc(1, sizeof(struct batch)) };
	int err = mori_ep_create(selftest->shmem, &config, &layer.ep);

	if (!err)
		err = mori_ep_get_buffers(layer.ep, &layer.buffers);
	if (!err && !(layer.batch &&
		      (layer.received = calloc(layer.buffers.capacity, sizeof(*layer.received)))))
		err = mori_log_errno(ENOMEM, "allocate the tokens");
	if (!err)
		err = mori_gpu_alloc(selftest->gpu, MORI_GPU_MEMORY_DEVICE, sizeof(struct batch),
				     (void **)&layer.on_device);
	for (; !err && layer.round < ROUNDS; layer.round++) {
		err = dispatch(&layer);
		if (!err)
			err = run_experts(&layer);
		if (!err)
			err = combine(&layer);
	}
	mori_ep_destroy(layer.ep);
	mori_gpu_free(selftest->gpu, MORI_GPU_MEMORY_DEVICE, layer.on_device);
	free(layer.received);
	free(layer.batch);
	return err ? err : layer.wrong ? -EILSEQ : 0;
}
