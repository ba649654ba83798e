/* mori, through the public calls of a libmori.so. Older builds accept newer structs' zeros. */
#include <dlfcn.h>
#include <thread>

#include "race.cuh"

constexpr int SETUP_TIMEOUT_SECONDS = 20;

#define FIND(name) reinterpret_cast<decltype(&name)>(find(#name))
#define MORI(name, ...)                                                                            \
	do {                                                                                       \
		if (FIND(name)(__VA_ARGS__))                                                       \
			fail("%s: %s: %s", file, #name, FIND(mori_last_error)());                  \
	} while (0)

class Mori : public Library
{
	const Workload &workload;
	const char *file;
	MoriPath path;
	void *handle;
	Arena arena;
	mori_shmem *shmems[RANKS] = {};
	mori_ep *eps[RANKS] = {};
	mori_ep_buffers buffers[RANKS] = {};
	mori_ep_dispatch_args dispatches[RANKS] = {};
	mori_ep_combine_args combines[RANKS] = {};
	mori_ep_groups groups[PHASES][RANKS] = {};

	void *find(const char *name) const;
	void describe(int rank);
	void describe_groups(int rank);
	void enqueue_groups(Phase phase, int rank, cudaStream_t stream);
	void enqueue_together(Phase phase);

      public:
	Mori(const Workload &workload, const char *file, MoriPath path);
	~Mori() override;
	void enqueue(Phase phase) override;
	std::vector<Arrival> arrivals(int rank) override;
	void check_status() override;
};

static void collectively(const std::function<void(int rank)> &work)
{
	std::vector<std::thread> threads;

	for (int rank = 0; rank < RANKS; rank++)
		threads.emplace_back(work, rank);
	for (std::thread &thread : threads)
		thread.join();
}

void *Mori::find(const char *name) const
{
	void *symbol = dlsym(handle, name);

	if (!symbol)
		fail("%s lacks %s", file, name);
	return symbol;
}

Mori::Mori(const Workload &workload, const char *file, MoriPath path)
    : workload(workload), file(file), path(path), handle(dlopen(file, RTLD_NOW | RTLD_LOCAL))
{
	mori_shmem_config job = { sizeof(job) };
	mori_ep_config config = { sizeof(config) };

	if (!handle)
		fail("%s", dlerror());
	config.max_tokens = workload.tokens;
	config.hidden = HIDDEN;
	config.local_experts = LOCAL_EXPERTS;
	config.top_k = TOP_K;
	config.dispatch_dtype = MORI_DTYPE_FP8_E4M3;
	config.combine_dtype = MORI_DTYPE_BF16;
	config.scale_bytes = SCALE_BYTES;
	config.combine_modes = MORI_EP_ZERO_COPY_ONLY;
	config.timeout_seconds = KERNEL_TIMEOUT_SECONDS;
	config.layout = path == PADDED ? MORI_EP_LAYOUT_PADDED : MORI_EP_LAYOUT_FLAT;
	job.ranks = RANKS;
	job.device = MORI_DEVICE_CUDA;
	job.timeout_seconds = SETUP_TIMEOUT_SECONDS;
	MORI(mori_ep_heap_bytes, &config, RANKS, &job.heap_bytes);
	MORI(mori_shmem_create_id, &job.id);
	collectively([&](int rank) {
		mori_shmem_config mine = job;

		mine.rank = rank;
		MORI(mori_shmem_init, &mine, &shmems[rank]);
		MORI(mori_ep_create, shmems[rank], &config, &eps[rank]);
	});
	by_expert = path != FLAT;
	for (int rank = 0; rank < RANKS; rank++)
		describe(rank);
}

Mori::~Mori()
{
	collectively([&](int rank) {
		FIND(mori_ep_destroy)(eps[rank]);
		FIND(mori_shmem_finalize)(shmems[rank]);
	});
}

void Mori::describe(int rank)
{
	mori_ep_dispatch_args &dispatch = dispatches[rank];
	mori_ep_combine_args &combine = combines[rank];
	mori_ep_buffers &arrays = buffers[rank];

	/* An older build fills in no more than its own struct. */
	arrays.size = offsetof(mori_ep_buffers, expert_offsets);
	MORI(mori_ep_get_buffers, eps[rank], &arrays);
	received[rank] = { { arrays.rows, arrays.scales, arrays.ids, arrays.weights },
			   arrays.results,
			   arrays.capacity };
	dispatch.size = sizeof(dispatch);
	dispatch.tokens = combine.tokens = workload.tokens;
	dispatch.rows = workload.input(ROWS, rank);
	dispatch.scales = workload.input(SCALES, rank);
	dispatch.ids = (const int32_t *)workload.input(IDS, rank);
	dispatch.weights = (const float *)workload.input(WEIGHTS, rank);
	combine.size = sizeof(combine);
	combine.flags = MORI_EP_ZERO_COPY;
	combine.rows = arrays.results;
	combine.out = workload.output(rank);
	if (path == GROUPED)
		describe_groups(rank);
}

void Mori::describe_groups(int rank)
{
	mori_ep_groups &in = groups[DISPATCH][rank], &out = groups[COMBINE][rank];
	size_t rows = (size_t)LOCAL_EXPERTS * RANKS * workload.tokens;

	in.size = out.size = sizeof(in);
	in.group_rows = out.group_rows = RANKS * workload.tokens;
	in.rows = arena.bytes(rows * HIDDEN);
	in.scales = arena.bytes(rows * SCALE_BYTES);
	in.origins = arena.array<int32_t>(rows);
	in.counts = arena.array<int32_t>(LOCAL_EXPERTS);
	out.dtype = MORI_DTYPE_BF16;
	out.rows = arena.array<__nv_bfloat16>(rows * HIDDEN);
	received[rank] = { { in.rows, in.scales }, out.rows, rows };
}

void Mori::enqueue_groups(Phase phase, int rank, cudaStream_t stream)
{
	if (phase == DISPATCH)
		MORI(mori_ep_group, eps[rank], &groups[phase][rank], stream);
	else
		MORI(mori_ep_ungroup, eps[rank], &groups[phase][rank], buffers[rank].results,
		     stream);
}

/* Grouping has no call for several ranks, so it forks. In turn, it would leave the GPU idle. */
void Mori::enqueue_together(Phase phase)
{
	auto group = [&](int rank, cudaStream_t stream) { enqueue_groups(phase, rank, stream); };
	const mori_ep_dispatch_args *dispatch[RANKS];
	const mori_ep_combine_args *combine[RANKS];

	for (int rank = 0; rank < RANKS; rank++) {
		dispatch[rank] = &dispatches[rank];
		combine[rank] = &combines[rank];
	}
	if (phase == DISPATCH)
		MORI(mori_ep_dispatch_together, eps, dispatch, RANKS, main_stream);
	if (path == GROUPED)
		fan_out(group);
	if (phase == COMBINE)
		MORI(mori_ep_combine_together, eps, combine, RANKS, main_stream);
}

void Mori::enqueue(Phase phase)
{
	for (int rank = 0; rank < RANKS; rank++) {
		dispatches[rank].grid = grids[DISPATCH];
		combines[rank].grid = grids[COMBINE];
	}
	if (together)
		return enqueue_together(phase);
	fan_out([&](int rank, cudaStream_t stream) {
		if (phase == DISPATCH)
			MORI(mori_ep_dispatch, eps[rank], &dispatches[rank], stream);
		if (path == GROUPED)
			enqueue_groups(phase, rank, stream);
		if (phase == COMBINE)
			MORI(mori_ep_combine, eps[rank], &combines[rank], stream);
	});
}

std::vector<Arrival> Mori::arrivals(int rank)
{
	const mori_ep_groups &grouped = groups[DISPATCH][rank];
	const mori_ep_buffers &arrays = buffers[rank];
	int lists = by_expert ? LOCAL_EXPERTS : 1, room = received[rank].rows / lists;
	auto counts = download(path == FLAT	? arrays.count
			       : path == PADDED ? arrays.expert_counts
						: grouped.counts,
			       lists);
	auto origins =
		download(path == GROUPED ? grouped.origins : arrays.origins, received[rank].rows);
	std::vector<Arrival> list;

	for (int i = 0; i < lists; i++)
		for (int row = i * room; row < i * room + std::min(counts[i], room); row++)
			list.push_back({ row, origins[row], rank * lists + i });
	return list;
}

void Mori::check_status()
{
	for (mori_ep *ep : eps)
		MORI(mori_ep_status, ep, nullptr);
}

std::unique_ptr<Library> open_mori(const Workload &workload, const char *file, MoriPath path)
{
	return std::make_unique<Mori>(workload, file, path);
}
