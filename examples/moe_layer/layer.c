/*
 * A whole mixture-of-experts layer. Each rank routes its share of the tokens, dispatches them, runs
 * its experts and combines; an all-reduce then gives every rank all the outputs.
 *
 * The ranks are threads on one device, so that it runs anywhere. The mori_gpu_*() calls, which copy
 * and launch, are not public: an application has HIP, CUDA or its framework for that.
 */
#include <mori/ep.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "examples/moe_layer/kernels.h"
#include "examples/moe_layer/model.h"
#include "runtime/gpu/gpu.h"

/* Four roundings to bf16 lie between the sums and the output. */
#define TOLERANCE 0.01
#define EXPERT_BLOCKS 16

#define TRY(call)                                                                                  \
	do {                                                                                       \
		if (call) {                                                                        \
			fprintf(stderr, "%s: %s\n", #call, mori_last_error());                     \
			_exit(2);                                                                  \
		}                                                                                  \
	} while (0)

/* One allocation in the symmetric heap. Only the output, which is all-reduced, has to be there. */
struct arrays {
	uint16_t out[ALL_TOKENS][HIDDEN], tokens[TOKENS][HIDDEN];
	uint16_t gate[EXPERTS][INNER][HIDDEN], up[EXPERTS][INNER][HIDDEN];
	uint16_t down[EXPERTS][HIDDEN][INNER];
	uint16_t grouped[EXPERTS][ALL_TOKENS][HIDDEN], outputs[EXPERTS][ALL_TOKENS][HIDDEN];
	uint16_t middle[EXPERTS][ALL_TOKENS][INNER];
	float logits[TOKENS][ALL_EXPERTS], weights[TOKENS][TOP_K];
	int32_t ids[TOKENS][TOP_K], counts[EXPERTS];
};

struct rank {
	struct mori_shmem_config config;
	const struct model *model;
	struct mori_shmem *shmem;
	struct mori_ep *ep;
	struct arrays *arrays;
	struct mori_gpu *gpu;
	void *stream, *module;
	struct mori_gpu_kernel gate_and_up, down;
	uint16_t out[ALL_TOKENS][HIDDEN];
};

static void run_experts(struct rank *rank)
{
	struct arrays *arrays = rank->arrays;
	const struct expert_launch launch = { arrays->counts,
					      **arrays->grouped,
					      **arrays->gate,
					      **arrays->up,
					      **arrays->down,
					      **arrays->middle,
					      **arrays->outputs,
					      EXPERTS,
					      ALL_TOKENS,
					      HIDDEN,
					      INNER };
	bool on_cpu = rank->config.device == MORI_DEVICE_CPU;
	int blocks = on_cpu ? 1 : EXPERT_BLOCKS, threads = on_cpu ? 1 : EXPERT_GPU_THREADS;

	TRY(mori_gpu_launch(rank->gpu, &rank->gate_and_up, blocks, threads, &launch, rank->stream));
	TRY(mori_gpu_launch(rank->gpu, &rank->down, blocks, threads, &launch, rank->stream));
}

/* Nothing here waits on the host, so all of it can be captured in a graph. */
static void run_layer(struct rank *rank)
{
	struct arrays *arrays = rank->arrays;
	struct mori_ep_buffers buffers = { sizeof(buffers) };
	const struct mori_ep_router_args route = {
		sizeof(route),	     TOKENS,
		MORI_DTYPE_F32,	     MORI_EP_SOFTMAX,
		.renormalize = 1,    .logits = arrays->logits,
		.ids = *arrays->ids, .weights = *arrays->weights
	};
	const struct mori_ep_dispatch_args dispatch = { sizeof(dispatch), TOKENS,
							.rows = arrays->tokens, .ids = *arrays->ids,
							.weights = *arrays->weights };
	const struct mori_ep_groups inputs = { sizeof(inputs), .rows = arrays->grouped,
					       .counts = arrays->counts };
	const struct mori_ep_groups outputs = { sizeof(outputs), .rows = arrays->outputs };
	const struct mori_ep_combine_args combine = {
		sizeof(combine), TOKENS, .flags = MORI_EP_ZERO_COPY,
		.out = arrays->out[rank->config.rank * TOKENS]
	};

	TRY(mori_ep_get_buffers(rank->ep, &buffers));
	TRY(mori_gpu_fill_async(rank->gpu, arrays->out, 0, sizeof(arrays->out), rank->stream));
	TRY(mori_ep_route(rank->ep, &route, rank->stream));
	TRY(mori_ep_dispatch(rank->ep, &dispatch, rank->stream));
	TRY(mori_ep_group(rank->ep, &inputs, rank->stream));
	run_experts(rank);
	TRY(mori_ep_ungroup(rank->ep, &outputs, buffers.results, rank->stream));
	TRY(mori_ep_combine(rank->ep, &combine, rank->stream));
	TRY(mori_shmem_all_reduce(rank->shmem, arrays->out, arrays->out, ALL_TOKENS * HIDDEN,
				  MORI_DTYPE_BF16, rank->stream));
}

#define LOAD(rank, array, first)                                                                   \
	TRY(mori_gpu_copy((rank)->gpu, (rank)->arrays->array, (rank)->model->array[first],         \
			  sizeof((rank)->arrays->array)))

static void set_up(struct rank *rank)
{
	const struct mori_ep_config config = { sizeof(config), TOKENS, HIDDEN,
					       EXPERTS,	       TOP_K,  MORI_DTYPE_BF16,
					       MORI_DTYPE_BF16 };
	int number = rank->config.rank;

	TRY(mori_shmem_init(&rank->config, &rank->shmem));
	TRY(mori_ep_create(rank->shmem, &config, &rank->ep));
	TRY(mori_shmem_malloc(rank->shmem, sizeof(*rank->arrays), 0, (void **)&rank->arrays));
	TRY(mori_gpu_module_load(rank->gpu, &expert_program, &rank->module));
	TRY(mori_gpu_kernel_find(rank->gpu, rank->module, "expert_gate_and_up",
				 &rank->gate_and_up));
	TRY(mori_gpu_kernel_find(rank->gpu, rank->module, "expert_down", &rank->down));
	LOAD(rank, tokens, number * TOKENS);
	LOAD(rank, logits, number * TOKENS);
	LOAD(rank, gate, number * EXPERTS);
	LOAD(rank, up, number * EXPERTS);
	LOAD(rank, down, number * EXPERTS);
}

/* The barriers are for ranks that share a device: none may load or free while another waits. */
static void *run_rank(void *argument)
{
	struct rank *rank = argument;

	set_up(rank);
	TRY(mori_shmem_host_barrier(rank->shmem));
	run_layer(rank);
	TRY(mori_ep_synchronize(rank->ep, rank->stream));
	TRY(mori_shmem_status(rank->shmem, NULL));
	TRY(mori_shmem_host_barrier(rank->shmem));
	TRY(mori_gpu_copy(rank->gpu, rank->out, rank->arrays->out, sizeof(rank->out)));
	mori_gpu_module_unload(rank->gpu, rank->module);
	mori_gpu_stream_destroy(rank->gpu, rank->stream);
	mori_gpu_close(rank->gpu);
	mori_ep_destroy(rank->ep);
	mori_shmem_finalize(rank->shmem);
	return NULL;
}

int main(void)
{
	static struct model model;
	static struct rank ranks[RANKS];
	struct mori_shmem_config config = { sizeof(config), .ranks = RANKS, .heap_bytes = 16 << 20,
					    .timeout_seconds = 30 };
	pthread_t threads[RANKS];
	int devices, wrong = 0;

	setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
	setenv("GPU_MAX_HW_QUEUES", "16", 0);
	setenv("MORI_SOCKET_IFNAME", "lo", 0);
	model_make(&model);
	TRY(mori_device_find(&config.device, &devices));
	TRY(mori_shmem_create_id(&config.id));
	/* Before the threads start, so that each stream gets a hardware queue of its own. */
	for (int i = 0; i < RANKS; i++) {
		TRY(mori_gpu_open(config.device, 0, &ranks[i].gpu));
		TRY(mori_gpu_stream_create(ranks[i].gpu, &ranks[i].stream));
	}
	for (config.rank = 0; config.rank < RANKS; config.rank++) {
		ranks[config.rank].config = config;
		ranks[config.rank].model = &model;
		TRY(pthread_create(&threads[config.rank], NULL, run_rank, &ranks[config.rank]));
	}
	for (int i = 0; i < RANKS; i++) {
		double error;

		pthread_join(threads[i], NULL);
		error = model_error(&model, *ranks[i].out);
		wrong |= error > TOLERANCE;
		printf("rank %d on %s: the worst token is off by %.2f%%\n", i,
		       mori_gpu_kind_name(config.device), 100 * error);
	}
	puts(wrong ? "WRONG DATA" : "Verified");
	return wrong;
}
