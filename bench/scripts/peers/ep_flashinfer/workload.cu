/* The tokens, the experts and the checks. Results are small integers, so sums are exact. */
#include <algorithm>
#include <random>
#include <utility>

#include "race.cuh"

constexpr int THREADS = 256, POISON = 0x5a;

Arena::~Arena()
{
	for (void *block : blocks)
		CUDA(cudaFree(block));
}

void *Arena::bytes(size_t size)
{
	void *block;

	CUDA(cudaMalloc(&block, std::max<size_t>(size, 1)));
	CUDA(cudaMemset(block, 0, size));
	CUDA(cudaDeviceSynchronize());
	blocks.push_back(block);
	return block;
}

static void upload(void *to, const void *from, size_t bytes)
{
	CUDA(cudaMemcpy(to, from, bytes, cudaMemcpyHostToDevice));
	CUDA(cudaDeviceSynchronize());
}

static void finish_kernel()
{
	CUDA(cudaGetLastError());
	CUDA(cudaDeviceSynchronize());
}

static __device__ uint32_t mix(uint64_t bits)
{
	bits = (bits + 1) * 0x9e3779b97f4a7c15ull;
	bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
	return (bits ^ bits >> 27) * 0x94d049bb133111ebull >> 32;
}

static __device__ int result_of(int origin, int owner, int element)
{
	return (int)(mix((uint64_t)origin << 32 | owner << 16 | element) % 8) - 4;
}

static __global__ void fill_row(uint32_t *rows, int words)
{
	for (int i = threadIdx.x; i < words; i += blockDim.x)
		rows[(size_t)blockIdx.x * words + i] = mix((size_t)blockIdx.x * words + i);
}

static __global__ void compare_row(const Arrival *arrivals, const uint32_t *received,
				   const uint32_t *sent, int words, unsigned *wrong)
{
	Arrival arrival = arrivals[blockIdx.x];

	for (int i = threadIdx.x; i < words; i += blockDim.x)
		if (received[(size_t)arrival.row * words + i] !=
		    sent[(size_t)arrival.origin * words + i])
			*wrong = 1;
}

static __global__ void run_expert(const Arrival *arrivals, __nv_bfloat16 *results)
{
	Arrival arrival = arrivals[blockIdx.x];

	for (int i = threadIdx.x; i < HIDDEN; i += blockDim.x)
		results[(size_t)arrival.row * HIDDEN + i] =
			__int2bfloat16_rn(result_of(arrival.origin, arrival.owner, i));
}

static __global__ void compare_sum(const int32_t *all_ids, const float *weights, bool by_expert,
				   const __nv_bfloat16 *sums, unsigned *wrong)
{
	int origin = blockIdx.x;
	const int32_t *ids = all_ids + origin * TOP_K;

	for (int i = threadIdx.x; i < HIDDEN; i += blockDim.x) {
		unsigned ranks_seen = 0;
		float sum = 0;

		for (int slot = 0; slot < TOP_K; slot++) {
			int rank = ids[slot] / LOCAL_EXPERTS;

			if (by_expert)
				sum += weights[origin * TOP_K + slot] *
				       result_of(origin, ids[slot], i);
			else if (!(ranks_seen >> rank & 1))
				sum += result_of(origin, rank, i);
			ranks_seen |= 1u << rank;
		}
		if (__bfloat162float(sums[(size_t)origin * HIDDEN + i]) != sum)
			*wrong = 1;
	}
}

Workload::Workload(int tokens) : tokens(tokens)
{
	size_t origins = (size_t)RANKS * tokens;
	std::vector<float> weights;
	std::mt19937 random(tokens);

	while (ids.size() < origins * TOP_K) {
		int32_t id = random() % (RANKS * LOCAL_EXPERTS);

		if (std::count(ids.end() - ids.size() % TOP_K, ids.end(), id))
			continue;
		ids.push_back(id);
		weights.push_back(1 + random() % 4);
	}
	for (int field = 0; field < FIELDS; field++)
		inputs[field] = arena.array<char>(origins * FIELD_BYTES[field]);
	outputs = arena.array<__nv_bfloat16>(origins * HIDDEN);
	upload(inputs[IDS], ids.data(), origins * FIELD_BYTES[IDS]);
	upload(inputs[WEIGHTS], weights.data(), origins * FIELD_BYTES[WEIGHTS]);
	for (Field field : { ROWS, SCALES }) {
		fill_row<<<origins, THREADS>>>((uint32_t *)inputs[field], FIELD_BYTES[field] / 4);
		finish_kernel();
	}
}

const char *Workload::input(Field field, int rank) const
{
	return inputs[field] + (size_t)rank * tokens * FIELD_BYTES[field];
}

__nv_bfloat16 *Workload::output(int rank) const
{
	return outputs + (size_t)rank * tokens * HIDDEN;
}

/* Whether each token arrived once for each of its owners on @rank, and nothing else did. */
static bool are_expected(const Workload &workload, const Library &library, int rank,
			 const std::vector<Arrival> &arrivals)
{
	std::vector<std::pair<int32_t, int32_t>> wanted, seen;

	for (size_t i = 0; i < workload.ids.size(); i++)
		if (workload.ids[i] / LOCAL_EXPERTS == rank)
			wanted.emplace_back(i / TOP_K, library.by_expert ? workload.ids[i] : rank);
	for (const Arrival &arrival : arrivals) {
		if ((size_t)arrival.row >= library.received[rank].rows)
			return false;
		seen.emplace_back(arrival.origin, arrival.owner);
	}
	std::sort(wanted.begin(), wanted.end());
	wanted.erase(std::unique(wanted.begin(), wanted.end()), wanted.end());
	std::sort(seen.begin(), seen.end());
	return seen == wanted;
}

static void poison(const Workload &workload, const Library &library)
{
	for (const Received &received : library.received) {
		for (int field = 0; field < FIELDS; field++)
			if (received.fields[field])
				CUDA(cudaMemset(received.fields[field], POISON,
						received.rows * FIELD_BYTES[field]));
		CUDA(cudaMemset(received.results, POISON, received.rows * HIDDEN * 2));
	}
	CUDA(cudaMemset(workload.outputs, POISON, (size_t)RANKS * workload.tokens * HIDDEN * 2));
	CUDA(cudaDeviceSynchronize());
}

void verify(const Workload &workload, Library &library, const char *name,
	    const std::function<void(Phase)> &run)
{
	static const char *const field_names[] = { "rows", "scales", "ids", "weights" };
	Arena arena;
	unsigned *wrong = arena.array<unsigned>(1);
	Arrival *listed = arena.array<Arrival>(workload.ids.size());

	poison(workload, library);
	run(DISPATCH);
	for (int rank = 0; rank < RANKS; rank++) {
		const Received &received = library.received[rank];
		std::vector<Arrival> arrivals = library.arrivals(rank);

		if (!are_expected(workload, library, rank, arrivals))
			fail("WRONG: %s: rank %d received the wrong tokens", name, rank);
		if (arrivals.empty())
			continue;
		upload(listed, arrivals.data(), arrivals.size() * sizeof(Arrival));
		for (int field = 0; field < FIELDS; field++) {
			if (!received.fields[field])
				continue;
			compare_row<<<arrivals.size(), THREADS>>>(
				listed, (uint32_t *)received.fields[field],
				(uint32_t *)workload.inputs[field], FIELD_BYTES[field] / 4, wrong);
			finish_kernel();
			if (download(wrong, 1)[0])
				fail("WRONG: %s: rank %d received wrong %s", name, rank,
				     field_names[field]);
		}
		run_expert<<<arrivals.size(), THREADS>>>(listed, (__nv_bfloat16 *)received.results);
		finish_kernel();
	}
	run(COMBINE);
	compare_sum<<<RANKS * workload.tokens, THREADS>>>(
		(int32_t *)workload.inputs[IDS], (float *)workload.inputs[WEIGHTS],
		library.by_expert, workload.outputs, wrong);
	finish_kernel();
	if (download(wrong, 1)[0])
		fail("WRONG: %s: combine gave a wrong sum", name);
}
