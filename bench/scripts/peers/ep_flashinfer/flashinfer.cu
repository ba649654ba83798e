/*
 * FlashInfer's one-sided all-to-all, in the protocol that it has for Hopper. Combine's input is in
 * its workspace, and the optional kernel that clears unused rows' ids is left out.
 */
#include "race.cuh"
#include "tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.h"

namespace peer = tensorrt_llm::kernels::moe_comm;

constexpr int64_t TIMEOUT_CYCLES = KERNEL_TIMEOUT_SECONDS * peer::kAssumedClockHz;

struct Flags {
	uint32_t *of_rank[RANKS];
};

/*
 * Every block of FlashInfer's combine waits for all peers, which deadlocks once the blocks of a few
 * ranks fill the GPU. This takes the place of the one-block kernel before it: it advances the round
 * as that one does, and holds the barrier, so that combine's blocks find their flags raised.
 */
static __global__ void combine_barrier(Flags flags, uint32_t *round, int rank)
{
	cudaGridDependencySynchronize();

	uint32_t next = *round + 1;
	volatile uint32_t *mine = flags.of_rank[rank], *theirs = flags.of_rank[threadIdx.x];
	int64_t start = clock64();

	theirs[rank] = next;
	while (mine[threadIdx.x] != next)
		if (clock64() - start > TIMEOUT_CYCLES)
			__trap();
	__syncthreads();
	cudaTriggerProgrammaticLaunchCompletion();
	if (threadIdx.x == 0)
		*round = next;
}

class FlashInfer : public Library
{
	const Workload &workload;
	Arena arena;
	Flags flags;
	std::vector<peer::MoeA2ADispatchParams> dispatches{ RANKS };
	std::vector<peer::MoeA2ACombineParams> combines{ RANKS };
	bool needs_barrier;

	void describe(int rank, int *const counts[RANKS]);
	void enqueue_combine(int rank, cudaStream_t stream);

      public:
	explicit FlashInfer(const Workload &workload);
	void enqueue(Phase phase) override;
	std::vector<Arrival> arrivals(int rank) override;
};

FlashInfer::FlashInfer(const Workload &workload) : workload(workload)
{
	size_t rows = (size_t)RANKS * workload.tokens;
	int *counts[RANKS], processors;

	/* While there is a processor for each block, FlashInfer runs wholly as it is. */
	CUDA(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0));
	needs_barrier = rows > (size_t)processors;
	for (int rank = 0; rank < RANKS; rank++) {
		for (int field = 0; field < FIELDS; field++)
			received[rank].fields[field] = arena.bytes(rows * FIELD_BYTES[field]);
		received[rank].results = arena.array<__nv_bfloat16>(rows * HIDDEN);
		received[rank].rows = rows;
		flags.of_rank[rank] = arena.array<uint32_t>(RANKS);
		counts[rank] = arena.array<int>(2 * RANKS);
	}
	for (int rank = 0; rank < RANKS; rank++)
		describe(rank, counts);
}

void FlashInfer::describe(int rank, int *const counts[RANKS])
{
	peer::MoeA2ADispatchParams &dispatch = dispatches[rank];
	peer::MoeA2ACombineParams &combine = combines[rank];

	dispatch.ep_size = combine.ep_size = RANKS;
	dispatch.ep_rank = combine.ep_rank = rank;
	dispatch.local_num_tokens = combine.local_num_tokens = workload.tokens;
	dispatch.max_tokens_per_rank = combine.max_tokens_per_rank = workload.tokens;
	dispatch.top_k = combine.top_k = TOP_K;
	dispatch.timeout_cycles = combine.timeout_cycles = TIMEOUT_CYCLES;
	dispatch.flag_val = combine.flag_val = arena.array<uint32_t>(1);
	dispatch.topk_target_ranks = combine.topk_target_ranks =
		arena.array<int>(workload.tokens * TOP_K);
	dispatch.topk_target_indices = combine.topk_target_indices =
		arena.array<int>(workload.tokens * TOP_K);

	dispatch.num_experts = RANKS * LOCAL_EXPERTS;
	dispatch.token_selected_experts = (const int32_t *)workload.input(IDS, rank);
	dispatch.local_token_counter = arena.array<int>(1);
	dispatch.send_counters = arena.array<int>(RANKS);
	dispatch.num_payloads = FIELDS;
	for (int field = 0; field < FIELDS; field++)
		dispatch.payloads[field] = { workload.input((Field)field, rank), 1,
					     FIELD_BYTES[field] };

	combine.source_payload = received[rank].results;
	combine.source_stride_per_token = combine.workspace_stride_per_token =
		combine.reduce_stride_per_token = combine.wire_bytes_per_token = HIDDEN * 2;
	combine.output_data = workload.output(rank);
	combine.elements_per_token = HIDDEN;
	combine.dtype = tensorrt_llm::DataType::kBF16;
	combine.recv_counters = counts[rank];

	for (int other = 0; other < RANKS; other++) {
		dispatch.recv_counters[other] = counts[other];
		dispatch.completion_flags[other] = combine.completion_flags[other] =
			flags.of_rank[other];
		for (int field = 0; field < FIELDS; field++)
			dispatch.recv_buffers[other][field] = received[other].fields[field];
		combine.combine_input_buffers[other] = (uint8_t *)received[other].results;
	}
}

void FlashInfer::enqueue_combine(int rank, cudaStream_t stream)
{
	peer::MoeA2ACombineParams &combine = combines[rank];
	cudaLaunchAttribute attribute = {};
	cudaLaunchConfig_t config = { dim3(1), dim3(RANKS), 0, stream, &attribute, 1 };

	attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
	attribute.val.programmaticStreamSerializationAllowed = dependent_launch;
	combine.enable_pdl = dependent_launch;
	combine.stream = stream;
	if (needs_barrier)
		CUDA(cudaLaunchKernelEx(&config, combine_barrier, flags, combine.flag_val, rank));
	else
		peer::moe_a2a_prepare_combine_launch(combine);
	peer::moe_a2a_combine_launch(combine);
}

void FlashInfer::enqueue(Phase phase)
{
	fan_out([&](int rank, cudaStream_t stream) {
		if (phase == COMBINE)
			return enqueue_combine(rank, stream);
		dispatches[rank].enable_pdl = dependent_launch;
		dispatches[rank].stream = stream;
		peer::moe_a2a_prepare_dispatch_launch(dispatches[rank]);
		peer::moe_a2a_dispatch_launch(dispatches[rank]);
	});
}

/* Rows carry no origin, so their places come from the senders, and the counts from the receiver. */
std::vector<Arrival> FlashInfer::arrivals(int rank)
{
	int tokens = workload.tokens;
	uint32_t round = download(dispatches[rank].flag_val, 1)[0];
	std::vector<int> counts =
		download(combines[rank].recv_counters + (round - 1) / 2 % 2 * RANKS, RANKS);
	std::vector<Arrival> list;

	for (int source = 0; source < RANKS; source++) {
		auto ranks = download(dispatches[source].topk_target_ranks, tokens * TOP_K);
		auto places = download(dispatches[source].topk_target_indices, tokens * TOP_K);

		for (int i = 0; i < tokens * TOP_K; i++)
			if (ranks[i] == rank && places[i] < counts[source])
				list.push_back({ source * tokens + places[i],
						 source * tokens + i / TOP_K, rank });
	}
	return list;
}

std::unique_ptr<Library> open_flashinfer(const Workload &workload)
{
	return std::make_unique<FlashInfer>(workload);
}
