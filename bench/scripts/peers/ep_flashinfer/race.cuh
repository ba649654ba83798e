/* What the libraries in a race share: the shape, the tokens, and the checks of their results. */
#ifndef MORI_BENCH_EP_FLASHINFER_RACE_CUH
#define MORI_BENCH_EP_FLASHINFER_RACE_CUH

#include <cstdint>
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <functional>
#include <memory>
#include <mori/ep.h>
#include <vector>

constexpr int RANKS = 8, HIDDEN = 7168, TOP_K = 8, LOCAL_EXPERTS = 32, SCALE_BYTES = 32 * 4;
constexpr int KERNEL_TIMEOUT_SECONDS = 3;

enum Phase {
	DISPATCH,
	COMBINE,
	PHASES
};

enum Field {
	ROWS,
	SCALES,
	IDS,
	WEIGHTS,
	FIELDS
};

constexpr int FIELD_BYTES[FIELDS] = { HIDDEN, SCALE_BYTES, TOP_K * 4, TOP_K * 4 };

[[noreturn]] void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define CUDA(call)                                                                                 \
	do {                                                                                       \
		cudaError_t result_ = (call);                                                      \
		if (result_ != cudaSuccess)                                                        \
			fail("%s: %s", #call, cudaGetErrorString(result_));                        \
	} while (0)

/* Zeroed device memory, which lasts as long as the arena. */
class Arena
{
	std::vector<void *> blocks;

      public:
	Arena() = default;
	Arena(const Arena &) = delete;
	~Arena();
	void *bytes(size_t size);
	template <typename T> T *array(size_t count)
	{
		return static_cast<T *>(bytes(count * sizeof(T)));
	}
};

template <typename T> std::vector<T> download(const T *array, size_t count)
{
	std::vector<T> copy(count);

	CUDA(cudaMemcpy(copy.data(), array, count * sizeof(T), cudaMemcpyDeviceToHost));
	return copy;
}

/* Every rank's tokens. A token is known by its origin: rank * tokens + its index there. */
struct Workload {
	explicit Workload(int tokens);
	const char *input(Field field, int rank) const;
	__nv_bfloat16 *output(int rank) const;

	Arena arena;
	int tokens;
	std::vector<int32_t> ids;
	char *inputs[FIELDS];
	__nv_bfloat16 *outputs;
};

/* A row that a rank received. owner is that rank, or with rows by expert the expert. */
struct Arrival {
	int32_t row, origin, owner;
};

/* A rank's received arrays, and the one for its experts' results. An absent field is null. */
struct Received {
	void *fields[FIELDS];
	void *results;
	size_t rows;
};

/* Forks a stream for each rank off the main one, has @enqueue fill each, and joins them. */
void fan_out(const std::function<void(int rank, cudaStream_t stream)> &enqueue);
extern cudaStream_t main_stream;

class Library
{
      public:
	virtual ~Library() = default;
	/* Puts all ranks' calls on the main stream. */
	virtual void enqueue(Phase phase) = 0;
	/* Where the library says that the latest dispatch put a rank's rows. */
	virtual std::vector<Arrival> arrivals(int rank) = 0;
	virtual void check_status()
	{
	}

	Received received[RANKS] = {};
	bool by_expert = false;
	/* These hold for later enqueues. The first is FlashInfer's, and the others mori's. */
	bool dependent_launch = false, together = false;
	mori_ep_grid grids[PHASES] = {};
};

enum MoriPath {
	FLAT,
	PADDED,
	GROUPED /* flat, with mori_ep_group() and mori_ep_ungroup() */
};

std::unique_ptr<Library> open_flashinfer(const Workload &workload);
/* @file is as for dlopen(), so that one process can hold two builds. */
std::unique_ptr<Library> open_mori(const Workload &workload, const char *file, MoriPath path);

/* Poisons the outputs, has @run do each phase, and fails unless every byte is right. */
void verify(const Workload &workload, Library &library, const char *name,
	    const std::function<void(Phase)> &run);

#endif
