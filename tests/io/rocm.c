/* The runtime on the stand-ins for HIP and for NICs, where ROCm or amdgpu has a trap. */
#include <hip/hip_runtime_api.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/base/root.h"
#include "runtime/io/engine.h"
#include "tests/io/engines.h"
#include "tests/io/verbs_standin.h"

#define IPC_MODE "HSA_ENABLE_IPC_MODE_LEGACY"
#define GIB (UINT64_C(1) << 30)
/* As PyTorch's 20 MiB, no power of two. The memory needs more than one batch of descriptors. */
#define CHUNK (80 << 10)
#define CHUNKS (SIZE / CHUNK + 4)

static const struct mori_io_config local = { .backends = MORI_IO_LOCAL };
static const struct mori_io_config rdma = { .backends = MORI_IO_RDMA };
static struct endpoint a, b;

static struct {
	bool pins_in_host_memory;
	int noisy_reads; /* after so many, other processes stop taking host memory */
	long gtt_used;
	bool hides_gtt;
	int gtt_reads;
	bool moved_the_applications;
} amdgpu;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
__typeof__(mori_root_exists) __wrap_mori_root_exists, __real_mori_root_exists;
__typeof__(mori_root_read_long) __wrap_mori_root_read_long, __real_mori_root_read_long;

#define FORMAT_PATH(path, format)                                                                  \
	va_list args;                                                                              \
	va_start(args, format);                                                                    \
	vsnprintf(path, sizeof(path), format, args);                                               \
	va_end(args)

bool __wrap_mori_root_exists(const char *root, const char *format, ...)
{
	char path[PATH_MAX];

	FORMAT_PATH(path, format);
	if (mori_starts_with(path, "/sys/module/amdgpu"))
		return !strstr(path, "version") || !getenv("STAND_IN_IN_TREE");
	return mori_same(path, "/sys/bus/pci/devices/" STANDIN_GPU) ||
	       __real_mori_root_exists(root, "%s", path);
}

int __wrap_mori_root_read_long(const char *root, long *value, const char *format, ...)
{
	char path[PATH_MAX];

	FORMAT_PATH(path, format);
	if (!mori_same(path, "/sys/bus/pci/devices/" STANDIN_GPU "/mem_info_gtt_used"))
		return __real_mori_root_read_long(root, value, "%s", path);
	amdgpu.gtt_reads++;
	if (amdgpu.hides_gtt)
		return -EACCES;
	if (amdgpu.noisy_reads-- > 0)
		amdgpu.gtt_used += 6 << 20;
	*value = amdgpu.gtt_used;
	return 0;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static bool is_on_gpu(void *pointer)
{
	size_t size;

	return !hipMemGetAddressRange(&pointer, &size, pointer);
}

/* As amdgpu_dma_buf_pin() in Linux 6.12: the whole buffer moves, and the registration succeeds. */
static void attach_dmabuf(int fd)
{
	struct stat file;

	if (!amdgpu.pins_in_host_memory || fstat(fd, &file))
		return;
	amdgpu.gtt_used += file.st_size;
	amdgpu.moved_the_applications |= file.st_size == SIZE;
}

static int set_up(void **state MORI_UNUSED)
{
	static const char *const variables[] = { IPC_MODE, "STAND_IN_IN_TREE", "STAND_IN_VERSION",
						 "STAND_IN_BUSY", "STAND_IN_PARTITIONS" };

	for (size_t i = 0; i < ARRAY_SIZE(variables); i++)
		unsetenv(variables[i]);
	standin_reset();
	standin.is_on_gpu = is_on_gpu;
	standin.attach_dmabuf = attach_dmabuf;
	standin.no_peer_memory = true;
	memset(&amdgpu, 0, sizeof(amdgpu));
	return 0;
}

static void open_hip_engine(struct endpoint *endpoint, const char *key,
			    struct mori_io_config config)
{
	config.key = key;
	config.host = "127.0.0.1";
	config.device_kind = MORI_DEVICE_HIP;
	assert_int_equal(mori_io_engine_create(&config, &endpoint->engine), 0);
	mori_io_engine_describe(endpoint->engine, &endpoint->self);
}

static void open_pair(struct mori_io_config config, bool as_two_processes)
{
	open_hip_engine(&a, "a", config);
	open_hip_engine(&b, "b", config);
	b.engine->address_space += as_two_processes;
	assert_int_equal(mori_io_peer_add(a.engine, &b.self), 0);
}

static void give(struct endpoint *endpoint, void *bytes, int device, uint64_t seed)
{
	endpoint->bytes = bytes;
	mori_pattern_fill(bytes, 0, SIZE, seed);
	if (mori_io_memory_register(endpoint->engine, bytes, SIZE, device, &endpoint->memory))
		fail_msg("%s", mori_last_error());
	mori_io_memory_describe(endpoint->memory, &endpoint->desc);
}

/* With @uneven, chunks are one to three times CHUNK. The chunk number @hole is left unmapped. */
static char *expandable_segment(int device, bool uneven, int hole)
{
	hipMemAccessDesc access = { { hipMemLocationTypeDevice, device },
				    hipMemAccessFlagsProtReadWrite };
	hipMemGenericAllocationHandle_t handle;
	size_t size = (size_t)CHUNKS * CHUNK;
	char *base;

	assert_int_equal(hipMemAddressReserve((void **)&base, 2 * size, 0, NULL, 0), 0);
	for (size_t at = 0, i = 0, bytes; at < size; at += bytes, i++) {
		bytes = CHUNK * (uneven ? 3 - i % 3 : 1);
		if ((int)i == hole)
			continue;
		assert_int_equal(hipMemCreate(&handle, bytes, NULL, 0), 0);
		assert_int_equal(hipMemMap(base + at, bytes, 0, handle, 0), 0);
		assert_int_equal(hipMemSetAccess(base + at, bytes, &access, 1), 0);
		assert_int_equal(hipMemRelease(handle), 0);
	}
	return base;
}

static void free_segment(const struct endpoint *endpoint)
{
	size_t size;
	char *base;

	for (char *at = (char *)endpoint->bytes; at < (char *)endpoint->bytes + SIZE;
	     at = base + size) {
		assert_int_equal(hipMemGetAddressRange((void **)&base, &size, at), 0);
		assert_int_equal(hipMemUnmap(base, size), 0);
	}
}

static int count_fds(void)
{
	struct mori_names names;
	int count;

	mori_root_list("", &names, "/proc/self/fd");
	count = (int)names.count;
	mori_names_free(&names);
	return count;
}

/* In a child: serves a segment until it is notified, and exits with whether it holds a's bytes. */
static void serve_segment(struct endpoint *shared, int ready, bool uneven)
{
	uint8_t *expected = malloc(SIZE);

	setenv("CMOCKA_TEST_ABORT", "1", 1);
	open_hip_engine(shared, "b", local);
	give(shared, expandable_segment(0, uneven, -1) + CHUNK + 512, 0, 2);
	mori_pattern_fill(expected, 0, SIZE, 1);
	close(ready);
	_exit(mori_io_notification_wait(shared->engine, "a", 0, -1) ||
	      memcmp(shared->bytes, expected, SIZE) || mori_io_engine_destroy(shared->engine));
}

static void cross_between_processes(bool uneven)
{
	struct endpoint *target = mmap(NULL, sizeof(*target), PROT_READ | PROT_WRITE,
				       MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	struct mori_io_request write = whole(MORI_IO_WRITE);
	uint8_t *expected = malloc(SIZE);
	int ready[2], status = -1, fds = count_fds();
	pid_t child;

	assert_int_equal(pipe(ready), 0);
	child = fork();
	if (!child)
		serve_segment(target, ready[1], uneven);
	close(ready[1]);
	assert_int_equal(read(ready[0], &status, 1), 0);
	close(ready[0]);
	open_hip_engine(&a, "a", local);
	give_memory(&a, 0, 3);
	assert_int_equal(mori_io_peer_add(a.engine, &target->self), 0);
	assert_string_equal(method_of(&a, target), "GPU IPC by chunks");
	assert_int_equal(finish(start(&a, target, whole(MORI_IO_READ))), 0);
	assert_string_equal(fallback, "");
	mori_pattern_fill(expected, 0, SIZE, 2);
	assert_int_equal(memcmp(a.bytes, expected, SIZE), 0);
	mori_pattern_fill(a.bytes, 0, SIZE, 1);
	write.notify = true;
	assert_int_equal(finish(start(&a, target, write)), 0);
	assert_int_equal(waitpid(child, &status, 0), child);
	assert_int_equal(status, 0);
	assert_int_equal(mori_io_engine_destroy(a.engine), 0);
	assert_int_equal(count_fds(), fds);
	free(expected);
}

TEST(expandable_segments_are_mapped_by_another_process)
{
	cross_between_processes(false);
	/* It takes the descriptor's address. */
	setenv("STAND_IN_VERSION", "70051831", 1);
	cross_between_processes(true);
}

TEST(another_gpu_of_the_process_maps_the_chunks_and_their_own_need_not)
{
	for (int device = 0; device < 2; device++) {
		open_pair(local, false);
		give_memory(&a, device, 1);
		give(&b, expandable_segment(0, false, -1) + 512, 0, 2);
		assert_string_equal(method_of(&a, &b),
				    device ? "GPU IPC by chunks" : "GPU copy in one process");
		move_and_compare(&a, &b, whole(MORI_IO_WRITE));
		close_endpoints(&a, &b);
		free_segment(&b);
	}
}

TEST(expandable_segments_are_registered_as_a_dmabuf_for_each_chunk)
{
	for (int uneven = 0; uneven < 2; uneven++) {
		standin.advertised_mr_size = uneven ? CHUNK / 2 + 4096 : UINT64_MAX;
		open_pair(rdma, true);
		give(&a, expandable_segment(0, false, -1) + 512, 0, 1);
		give(&b, expandable_segment(0, uneven, -1) + CHUNK + 70001, 0, 2);
		assert_string_equal(method_of(&a, &b), "RDMA with dma-buf");
		scatter_both_ways(&a, &b);
		assert_int_equal(stats_of(&a).path_failures + stats_of(&a).fallbacks, 0);
		close_endpoints(&a, &b);
		free_segment(&a);
		free_segment(&b);
		assert_int_equal(standin.mrs + standin.violations, 0);
	}
}

TEST(a_segment_with_a_hole_or_without_dmabuf_is_refused_by_name)
{
	open_hip_engine(&a, "a", rdma);
	assert_int_equal(mori_io_memory_register(a.engine, expandable_segment(0, false, 9), SIZE, 0,
						 &a.memory),
			 -EFAULT);
	assert_contains(mori_last_error(), "not mapped");
	standin.no_dmabuf = true;
	assert_int_equal(mori_io_memory_register(a.engine, expandable_segment(0, false, -1), SIZE,
						 0, &a.memory),
			 -EINVAL);
	assert_contains(mori_last_error(), "expandable_segments");
	assert_contains(mori_last_error(), "the NIC refuses dma-buf");
	assert_int_equal(mori_io_engine_destroy(a.engine), 0);
}

TEST(a_peer_that_cannot_pass_its_chunks_is_reached_over_tcp_with_the_reason)
{
	open_pair(local, true);
	give_memory(&a, 0, 1);
	give(&b, expandable_segment(0, false, -1), 0, 2);
	assert_string_equal(method_of(&a, &b), "GPU IPC by chunks");
	/* As from another network namespace, the socket is now out of reach. */
	b.engine->chunk_socket_id++;
	give_memory(&a, 0, 3);
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	assert_contains(fallback, "slower path (TCP)");
	assert_contains(fallback, "network namespace");
	assert_int_equal(stats_of(&a).fallbacks, 1);
	close_endpoints(&a, &b);
	free_segment(&b);
}

static void write_between_processes(void)
{
	open_pair(local, true);
	give_memory(&a, 0, 1);
	give_memory(&b, 0, 2);
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
}

TEST(the_kernels_own_amdgpu_gets_the_ipc_mode_that_it_has)
{
	write_between_processes();
	assert_null(getenv(IPC_MODE));
	close_endpoints(&a, &b);
	setenv("STAND_IN_IN_TREE", "1", 1);
	write_between_processes();
	assert_string_equal(method_of(&a, &b), "GPU IPC");
	close_endpoints(&a, &b);
	/* As in vLLM's images. */
	setenv(IPC_MODE, "1", 1);
	write_between_processes();
	assert_contains(fallback, "slower path (TCP)");
	assert_contains(fallback, IPC_MODE "=0");
	close_endpoints(&a, &b);
}

/* Another thread may be walking the old array in getenv(). */
TEST(the_ipc_mode_is_set_without_touching_the_old_environment)
{
	struct mori_gpu *gpu;
	char **old, **copy;
	size_t size = 0;

	setenv("STAND_IN_IN_TREE", "1", 1);
	for (int empty = 0; empty < 2; empty++) {
		if (empty)
			setenv(IPC_MODE, "", 1);
		old = environ;
		for (size = 1; old[size - 1];)
			size++;
		copy = memcpy(calloc(size, sizeof(*old)), old, size * sizeof(*old));
		assert_int_equal(mori_gpu_open(MORI_DEVICE_HIP, 0, &gpu), 0);
		assert_string_equal(getenv(IPC_MODE), "0");
		assert_non_null(getenv("STAND_IN_IN_TREE"));
		assert_memory_equal(old, copy, size * sizeof(*old));
		mori_gpu_close(gpu);
		free(copy);
	}
}

/* Returns the allocation's size. */
static uint64_t share(enum mori_gpu_memory kind, size_t size, int expected)
{
	void *memory, *mapping = NULL;
	struct mori_gpu_ipc ipc;
	struct mori_gpu *gpu;

	assert_int_equal(mori_gpu_open(MORI_DEVICE_HIP, 0, &gpu), 0);
	assert_int_equal(mori_gpu_alloc(gpu, kind, size, &memory), 0);
	assert_int_equal(mori_gpu_ipc_export(gpu, memory, &ipc), 0);
	assert_int_equal(mori_gpu_ipc_open(gpu, &ipc, &mapping), expected);
	mori_gpu_ipc_close(gpu, expected ? NULL : mapping);
	mori_gpu_free(gpu, kind, memory);
	mori_gpu_close(gpu);
	return ipc.size;
}

TEST(a_heap_is_padded_past_the_sizes_that_rocr_cannot_open)
{
	assert_int_equal(share(MORI_GPU_MEMORY_SHARED, 3 * GIB, 0), 3 * GIB);
	setenv(IPC_MODE, "0", 1);
	assert_int_equal(share(MORI_GPU_MEMORY_SHARED, 3 * GIB, 0), 4 * GIB);
	assert_int_equal(share(MORI_GPU_MEMORY_SHARED, 5 * GIB, 0), 5 * GIB);
	assert_int_equal(share(MORI_GPU_MEMORY_SHARED, 6 * GIB, 0), 8 * GIB);
	share(MORI_GPU_MEMORY_DEVICE, 3 * GIB, -EINVAL);
	assert_contains(mori_last_error(), "2 to 4 GiB");
	setenv("STAND_IN_VERSION", "71200000", 1);
	assert_int_equal(share(MORI_GPU_MEMORY_SHARED, 3 * GIB, 0), 3 * GIB);
}

TEST(dmabuf_is_refused_where_it_would_move_the_memory_to_the_host)
{
	amdgpu.pins_in_host_memory = true;
	setenv("STAND_IN_PARTITIONS", "1", 1);
	open_hip_engine(&a, "a", rdma);
	assert_int_not_equal(mori_io_memory_alloc(a.engine, SIZE, 1, &a.memory), 0);
	assert_contains(mori_last_error(), "dma-buf would move it to host memory");
	assert_false(amdgpu.moved_the_applications);
	standin.no_peer_memory = false;
	give_memory(&a, 1, 1);
	assert_int_equal(mori_io_engine_destroy(a.engine), 0);
}

TEST(other_processes_use_of_host_memory_is_no_reason_to_refuse_dmabuf)
{
	amdgpu.noisy_reads = 4;
	open_hip_engine(&a, "a", rdma);
	give_memory(&a, 0, 1);
	assert_int_equal(mori_io_engine_destroy(a.engine), 0);
}

/* Each trial allocates and frees GPU memory, for which HIP waits for every stream. */
TEST(a_probe_with_no_answer_is_reported_once_and_not_repeated_for_each_chunk)
{
	int saved = dup(STDERR_FILENO), log = memfd_create("log", 0);
	char text[4096] = "", *notice;

	amdgpu.hides_gtt = true;
	open_hip_engine(&a, "a", rdma);
	mori_log_set_level(MORI_LOG_ERROR);
	dup2(log, STDERR_FILENO);
	give(&a, expandable_segment(0, false, -1), 0, 1);
	dup2(saved, STDERR_FILENO);
	mori_log_set_level(MORI_LOG_OFF);
	assert_int_equal(amdgpu.gtt_reads, 1);
	assert_true(pread(log, text, sizeof(text) - 1, 0) > 0);
	notice = strstr(text, "it is unknown whether");
	assert_non_null(notice);
	assert_null(strstr(notice + 1, "it is unknown whether"));
	close(log);
	close(saved);
	assert_int_equal(mori_io_engine_destroy(a.engine), 0);
	free_segment(&a);
}

TEST(destroying_an_engine_has_a_deadline_while_hip_waits_to_unmap)
{
	struct mori_io_config config = local;

	config.timeout_ms = 1000;
	open_pair(config, true);
	give_memory(&a, 0, 1);
	give_memory(&b, 0, 2);
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	setenv("STAND_IN_BUSY", "1", 1);
	alarm(20);
	assert_int_equal(mori_io_engine_destroy(a.engine), -EBUSY);
	alarm(0);
	assert_contains(mori_last_error(), "streams");
	unsetenv("STAND_IN_BUSY");
	close_endpoints(&a, &b);
}

TEST(an_engine_serves_its_peers_while_hip_waits_to_unmap)
{
	struct mori_io_request brief = whole(MORI_IO_WRITE);
	struct mori_io_memory *mapped;

	write_between_processes();
	mapped = a.memory;
	setenv("STAND_IN_BUSY", "1", 1);
	assert_int_equal(mori_io_memory_deregister(mapped), 0);
	give_memory(&a, 0, 3);
	assert_int_equal(mori_io_peer_add(b.engine, &a.self), 0);
	brief.notify = true;
	brief.timeout_ms = 5000;
	move_and_compare(&b, &a, brief);
	move_and_compare(&a, &b, brief);
	unsetenv("STAND_IN_BUSY");
	close_endpoints(&a, &b);
}

TEST(a_partition_of_a_gpu_takes_that_gpus_nic)
{
	struct mori_io_nic_stats nic;

	setenv("STAND_IN_PARTITIONS", "1", 1);
	open_pair(rdma, true);
	give_memory(&a, 1, 1);
	give_memory(&b, 1, 2);
	assert_string_equal(a.desc.bus_id, "0000:a0:00.1");
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	assert_int_equal(mori_io_engine_nic_stats(a.engine, STANDIN_GPU_NIC, &nic), 0);
	assert_int_equal(nic.bytes, SIZE);
	close_endpoints(&a, &b);
}

#define ON_ROCM(test) cmocka_unit_test_setup(test, set_up)

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_ROCM(expandable_segments_are_mapped_by_another_process),
		ON_ROCM(another_gpu_of_the_process_maps_the_chunks_and_their_own_need_not),
		ON_ROCM(expandable_segments_are_registered_as_a_dmabuf_for_each_chunk),
		ON_ROCM(a_segment_with_a_hole_or_without_dmabuf_is_refused_by_name),
		ON_ROCM(a_peer_that_cannot_pass_its_chunks_is_reached_over_tcp_with_the_reason),
		ON_ROCM(the_kernels_own_amdgpu_gets_the_ipc_mode_that_it_has),
		ON_ROCM(the_ipc_mode_is_set_without_touching_the_old_environment),
		ON_ROCM(a_heap_is_padded_past_the_sizes_that_rocr_cannot_open),
		ON_ROCM(dmabuf_is_refused_where_it_would_move_the_memory_to_the_host),
		ON_ROCM(other_processes_use_of_host_memory_is_no_reason_to_refuse_dmabuf),
		ON_ROCM(a_probe_with_no_answer_is_reported_once_and_not_repeated_for_each_chunk),
		ON_ROCM(destroying_an_engine_has_a_deadline_while_hip_waits_to_unmap),
		ON_ROCM(an_engine_serves_its_peers_while_hip_waits_to_unmap),
		ON_ROCM(a_partition_of_a_gpu_takes_that_gpus_nic),
	};

	mori_log_set_level(MORI_LOG_OFF);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
