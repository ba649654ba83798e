/* The options, the timing and the tables. */
#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <getopt.h>
#include <unistd.h>

#include "race.cuh"

/* As much as the largest GPU cache. */
constexpr size_t FLUSH_BYTES = (size_t)256 << 20;
constexpr int WARMUP = 5, RACE_TIMEOUT_SECONDS = 40;
constexpr int64_t HEAD_START_CYCLES = 400000;

static const char usage[] =
	"usage: ep_flashinfer [OPTION...]\n"
	"Times mori beside FlashInfer, or mori's padded layout beside its 3D calls.\n"
	"  --tokens N        for each rank; repeatable (16, 128, 1024 and 4096; with --3d, 128)\n"
	"  --grid B,W[,B,W]  mori's blocks and waves, for dispatch [and combine]; repeatable\n"
	"  --replays N       that each median is taken from (51)\n"
	"  --library FILE    mori (libmori.so.0, found as the loader finds it)\n"
	"  --3d FILE         time the padded layout beside the 3D calls of this libmori.so\n";

using Grids = std::array<mori_ep_grid, PHASES>;

static std::vector<Grids> all_grids;
static const char *library_file = "libmori.so.0", *grouping_file;
static int replays = 51;

cudaStream_t main_stream;
static cudaStream_t streams[RANKS];
static cudaEvent_t forked, joined[RANKS], started, ended;
static void *flush_buffer;

/* No destructor runs, since it might wait for a kernel that still spins. */
void fail(const char *format, ...)
{
	va_list arguments;

	fflush(stdout);
	va_start(arguments, format);
	vfprintf(stderr, format, arguments);
	va_end(arguments);
	fputc('\n', stderr);
	_exit(1);
}

static void give_up(int)
{
	static const char message[] = "ep_flashinfer: a race ran past its deadline\n";

	_exit(write(STDERR_FILENO, message, sizeof(message) - 1) < 0 ? 2 : 1);
}

void fan_out(const std::function<void(int rank, cudaStream_t stream)> &enqueue)
{
	CUDA(cudaEventRecord(forked, main_stream));
	for (int rank = 0; rank < RANKS; rank++) {
		CUDA(cudaStreamWaitEvent(streams[rank], forked));
		enqueue(rank, streams[rank]);
	}
	for (int rank = 0; rank < RANKS; rank++) {
		CUDA(cudaEventRecord(joined[rank], streams[rank]));
		CUDA(cudaStreamWaitEvent(main_stream, joined[rank]));
	}
}

/* Keeps the GPU busy while the host queues a replay, so that no figure includes the host's time. */
static __global__ void give_head_start()
{
	for (int64_t start = clock64(); clock64() - start < HEAD_START_CYCLES;)
		;
}

/* A library's two calls as graphs, with the settings that it had when they were captured. */
class Entry
{
	cudaGraphExec_t graphs[PHASES];
	std::vector<double> times[PHASES];

      public:
	Library &library;
	const char *name;

	Entry(Library &library, const char *name) : library(library), name(name)
	{
		for (Phase phase : { DISPATCH, COMBINE }) {
			cudaGraph_t graph;

			CUDA(cudaStreamBeginCapture(main_stream, cudaStreamCaptureModeRelaxed));
			library.enqueue(phase);
			CUDA(cudaStreamEndCapture(main_stream, &graph));
			CUDA(cudaGraphInstantiate(&graphs[phase], graph));
			CUDA(cudaGraphDestroy(graph));
		}
	}

	Entry(const Entry &) = delete;

	~Entry()
	{
		for (cudaGraphExec_t graph : graphs)
			CUDA(cudaGraphExecDestroy(graph));
	}

	void replay(Phase phase, bool counts)
	{
		cudaError_t result;
		float milliseconds;

		give_head_start<<<1, 1, 0, main_stream>>>();
		CUDA(cudaGetLastError());
		CUDA(cudaMemsetAsync(flush_buffer, 0xa5, FLUSH_BYTES, main_stream));
		CUDA(cudaEventRecord(started, main_stream));
		CUDA(cudaGraphLaunch(graphs[phase], main_stream));
		CUDA(cudaEventRecord(ended, main_stream));
		result = cudaStreamSynchronize(main_stream);
		if (result != cudaSuccess)
			fail("%s: %s: %s", name, phase == DISPATCH ? "dispatch" : "combine",
			     cudaGetErrorString(result));
		library.check_status();
		CUDA(cudaEventElapsedTime(&milliseconds, started, ended));
		if (counts)
			times[phase].push_back(1e3 * milliseconds);
	}

	double median(Phase phase)
	{
		std::sort(times[phase].begin(), times[phase].end());
		return times[phase][times[phase].size() / 2];
	}
};

/* The entries take turns, so that a change of clock or temperature meets them all. */
static void race(const Workload &workload, std::initializer_list<Entry *> entries)
{
	for (int i = -WARMUP; i < replays; i++)
		for (Entry *entry : entries)
			for (Phase phase : { DISPATCH, COMBINE })
				entry->replay(phase, i >= 0);
	for (Entry *entry : entries)
		verify(workload, entry->library, entry->name,
		       [&](Phase phase) { entry->replay(phase, false); });
}

static void print_heading(const char *ours, const char *theirs)
{
	printf("%26s %19s %19s\n", "", ours, theirs);
	printf("%6s %-8s %-10s %9s %9s %9s %9s %6s\n", "Tokens", "Launches", "Grids", "Dispatch",
	       "Combine", "Dispatch", "Combine", "Ratio");
}

static void print_row(const Workload &workload, Entry &ours, double dispatch, double combine)
{
	const mori_ep_grid *grids = ours.library.grids;
	char text[64] = "default";

	if (grids[0].blocks || grids[0].waves || grids[1].blocks || grids[1].waves)
		snprintf(text, sizeof(text), "%d,%d,%d,%d", grids[0].blocks, grids[0].waves,
			 grids[1].blocks, grids[1].waves);
	printf("%6d %-8d %-10s %9.1f %9.1f %9.1f %9.1f %6.3f\n", workload.tokens,
	       ours.library.together ? 1 : RANKS, text, ours.median(DISPATCH), ours.median(COMBINE),
	       dispatch, combine,
	       (ours.median(DISPATCH) + ours.median(COMBINE)) / (dispatch + combine));
	fflush(stdout);
}

/* FlashInfer runs with and without programmatic dependent launch, and the faster counts. */
static void race_flashinfer(const Workload &workload)
{
	auto mori = open_mori(workload, library_file, FLAT), flashinfer = open_flashinfer(workload);

	for (const Grids &grids : all_grids) {
		alarm(RACE_TIMEOUT_SECONDS);
		std::copy(grids.begin(), grids.end(), mori->grids);
		Entry ours(*mori, "mori");
		flashinfer->dependent_launch = false;
		Entry plain(*flashinfer, "FlashInfer");
		flashinfer->dependent_launch = true;
		Entry dependent(*flashinfer, "FlashInfer with dependent launch");

		race(workload, { &ours, &plain, &dependent });
		print_row(workload, ours, fmin(plain.median(DISPATCH), dependent.median(DISPATCH)),
			  fmin(plain.median(COMBINE), dependent.median(COMBINE)));
	}
}

static void race_grouping(const Workload &workload)
{
	/* In this order, or the loader would take the other build for libmori.so.0. */
	auto padded = open_mori(workload, library_file, PADDED);
	auto grouped = open_mori(workload, grouping_file, GROUPED);

	for (const Grids &grids : all_grids) {
		for (bool together : { true, false }) {
			alarm(RACE_TIMEOUT_SECONDS);
			std::copy(grids.begin(), grids.end(), padded->grids);
			padded->together = grouped->together = together;
			Entry ours(*padded, "padded layout"), theirs(*grouped, "3D calls");

			race(workload, { &ours, &theirs });
			print_row(workload, ours, theirs.median(DISPATCH), theirs.median(COMBINE));
		}
	}
}

static int read_number(const char *option, const char *text, int most)
{
	char *end;
	long number = strtol(text, &end, 10);

	if (*end || number < 1 || number > most)
		fail("%s takes a number from 1 to %d, not '%s'", option, most, text);
	return number;
}

static Grids read_grids(const char *text)
{
	Grids grids = {};
	int end = 0, count = sscanf(text, "%d,%d%n,%d,%d%n", &grids[0].blocks, &grids[0].waves,
				    &end, &grids[1].blocks, &grids[1].waves, &end);

	if (count < 2 || text[end])
		fail("--grid takes BLOCKS,WAVES or two such pairs, not '%s'", text);
	if (count == 2)
		grids[1] = grids[0];
	return grids;
}

static std::vector<int> read_options(int argc, char **argv)
{
	static const option options[] = { { "tokens", required_argument, nullptr, 't' },
					  { "grid", required_argument, nullptr, 'g' },
					  { "replays", required_argument, nullptr, 'r' },
					  { "library", required_argument, nullptr, 'l' },
					  { "3d", required_argument, nullptr, '3' },
					  {} };
	std::vector<int> sizes;

	for (int key; (key = getopt_long(argc, argv, "", options, nullptr)) != -1;) {
		if (key == 't')
			sizes.push_back(read_number("--tokens", optarg, 16384));
		else if (key == 'g')
			all_grids.push_back(read_grids(optarg));
		else if (key == 'r')
			replays = read_number("--replays", optarg, 1000);
		else if (key == 'l')
			library_file = optarg;
		else if (key == '3')
			grouping_file = optarg;
		else
			fail("%s", usage);
	}
	if (optind < argc)
		fail("%s", usage);
	if (all_grids.empty())
		all_grids.push_back({});
	if (!sizes.empty())
		return sizes;
	return grouping_file ? std::vector<int>{ 128 } : std::vector<int>{ 16, 128, 1024, 4096 };
}

static void open_device()
{
	cudaDeviceProp device;

	/* A rank must not queue behind another, nor a lazy load behind a kernel that waits. */
	setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
	setenv("CUDA_MODULE_LOADING", "EAGER", 1);
	setenv("MORI_SOCKET_IFNAME", "lo", 1);
	CUDA(cudaSetDevice(0));
	CUDA(cudaGetDeviceProperties(&device, 0));
	for (int rank = 0; rank < RANKS; rank++) {
		CUDA(cudaStreamCreateWithFlags(&streams[rank], cudaStreamNonBlocking));
		CUDA(cudaEventCreateWithFlags(&joined[rank], cudaEventDisableTiming));
	}
	CUDA(cudaStreamCreateWithFlags(&main_stream, cudaStreamNonBlocking));
	CUDA(cudaEventCreateWithFlags(&forked, cudaEventDisableTiming));
	CUDA(cudaEventCreate(&started));
	CUDA(cudaEventCreate(&ended));
	CUDA(cudaMalloc(&flush_buffer, FLUSH_BYTES));
	printf("%d ranks on one %s; hidden %d, top-%d of %d, fp8 out, bf16 back\n", RANKS,
	       device.name, HIDDEN, TOP_K, RANKS * LOCAL_EXPERTS);
}

int main(int argc, char **argv)
try {
	std::vector<int> sizes = read_options(argc, argv);

	signal(SIGALRM, give_up);
	alarm(RACE_TIMEOUT_SECONDS);
	open_device();
	print_heading(grouping_file ? "padded, us" : "mori, us",
		      grouping_file ? "3D calls, us" : "FlashInfer, us");
	for (int tokens : sizes) {
		alarm(RACE_TIMEOUT_SECONDS);
		(grouping_file ? race_grouping : race_flashinfer)(Workload(tokens));
	}
	printf("Verified. Medians of %d replays; the ratio is of dispatch plus combine.\n",
	       replays);
	return 0;
} catch (const std::exception &error) {
	fail("ep_flashinfer: %s", error.what());
}
