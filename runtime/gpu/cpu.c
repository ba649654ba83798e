/*
 * The CPU as a device. Shared memory is a memfd that peers open through /proc: it has no name
 * anywhere, so nothing is left behind however a process ends.
 */
#include "runtime/gpu/cpu.h"

#include <assert.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/base/resources.h"
#include "runtime/base/socket.h"

#define ALIGNMENT 256
#define CPU_OWNER_UNSEEN (CPU_ERRNO - 1)

struct mori_cpu_mapping {
	struct mori_cpu_mapping *next;
	char *base;
	size_t size;
	int fd; /* -1 for another process's memory */
};

struct handle {
	int32_t pid, fd;
	uint64_t device, inode; /* identify the file, since pid and fd may be another namespace's */
};
static_assert(sizeof(struct handle) <= sizeof(gpu_ipc_handle), "the handle must fit");

static const char *const level_names[MORI_CPU_LEVELS] = { "baseline", "avx2", "avx512" };

static int cpu_load(struct mori_gpu *gpu, char *why MORI_UNUSED, size_t why_size MORI_UNUSED)
{
	gpu->queue = mori_cpu_queue_calls;
	return 1;
}

static enum mori_cpu_level best_level(void)
{
#ifdef __x86_64__
	if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
	    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
		return MORI_CPU_AVX512;
	if (__builtin_cpu_supports("avx2"))
		return MORI_CPU_AVX2;
#endif
	return MORI_CPU_BASELINE;
}

static int cpu_open(struct mori_gpu *gpu)
{
	const char *limit = mori_env_text("MORI_CPU_VECTORS");
	enum mori_cpu_level level = 0;
	cpu_set_t cores;

	while (level < MORI_CPU_LEVELS && !mori_same(limit, level_names[level]))
		level++;
	if (limit && level == MORI_CPU_LEVELS)
		return mori_log_error(
			EINVAL, "MORI_CPU_VECTORS is '%s'; use baseline, avx2 or avx512", limit);
	gpu->cpu_level = MIN(level, best_level());
	snprintf(gpu->info.name, sizeof(gpu->info.name), "CPU (%s)", level_names[gpu->cpu_level]);
	gpu->info.processors = sched_getaffinity(0, sizeof(cores), &cores) ? 1 : CPU_COUNT(&cores);
	gpu->info.lanes = 1;
	gpu->info.max_threads = 1;
	gpu->info.clock_hz = MORI_SECOND;
	return 0;
}

static const char *cpu_explain(struct mori_gpu *gpu MORI_UNUSED, gpu_result result)
{
	switch (result) {
	case GPU_INVALID_VALUE:
		return "invalid value";
	case GPU_OUT_OF_MEMORY:
		return "out of memory";
	case GPU_NOT_FOUND:
		return "not found";
	case GPU_NOT_READY:
		return "not finished";
	case CPU_OWNER_UNSEEN:
		return "its owner has ended, or runs as another user or in another PID namespace";
	default:
		return strerror(result - CPU_ERRNO);
	}
}

static gpu_result cpu_enter(struct mori_gpu *gpu MORI_UNUSED, int *previous MORI_UNUSED)
{
	return 0;
}

static void cpu_leave(struct mori_gpu *gpu MORI_UNUSED, int previous MORI_UNUSED,
		      gpu_result result MORI_UNUSED)
{
}

static gpu_result cpu_free_bytes(struct mori_gpu *gpu MORI_UNUSED, size_t *bytes)
{
	return mori_available_memory(bytes) ? GPU_NOT_FOUND : 0;
}

/* Takes over @fd. Only the owner needs it open, and a rank may map more heaps than it has fds. */
static gpu_result map(struct mori_gpu *gpu, int fd, bool owned, size_t size, void **out)
{
	struct mori_cpu_mapping *mapping = malloc(sizeof(*mapping));
	void *base =
		mapping ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : MAP_FAILED;

	if (base == MAP_FAILED) {
		free(mapping);
		close(fd);
		return GPU_OUT_OF_MEMORY;
	}
	if (!owned)
		mori_fd_close(&fd);
	madvise(base, size, MADV_HUGEPAGE);
	pthread_mutex_lock(&gpu->lock);
	*mapping = (struct mori_cpu_mapping){ gpu->mappings, base, size, fd };
	gpu->mappings = mapping;
	pthread_mutex_unlock(&gpu->lock);
	*out = base;
	return 0;
}

static gpu_result cpu_unmap(struct mori_gpu *gpu, void *base)
{
	struct mori_cpu_mapping **link = &gpu->mappings, *mapping;

	pthread_mutex_lock(&gpu->lock);
	while (*link && (*link)->base != base)
		link = &(*link)->next;
	mapping = *link;
	if (mapping)
		*link = mapping->next;
	pthread_mutex_unlock(&gpu->lock);
	if (!mapping)
		return GPU_INVALID_VALUE;
	munmap(mapping->base, mapping->size);
	mori_fd_close(&mapping->fd);
	free(mapping);
	return 0;
}

static gpu_result cpu_alloc(struct mori_gpu *gpu, enum mori_gpu_memory memory, size_t size,
			    void **out)
{
	int fd;

	if (memory != MORI_GPU_MEMORY_SHARED)
		return posix_memalign(out, ALIGNMENT, size) ? GPU_OUT_OF_MEMORY : 0;
	fd = memfd_create("mori", MFD_CLOEXEC);
	if (fd < 0)
		return CPU_ERRNO + errno;
	if (ftruncate(fd, size)) {
		close(fd);
		return GPU_OUT_OF_MEMORY;
	}
	return map(gpu, fd, true, size, out);
}

static gpu_result cpu_free(struct mori_gpu *gpu, enum mori_gpu_memory memory, void *pointer)
{
	if (memory == MORI_GPU_MEMORY_SHARED)
		return cpu_unmap(gpu, pointer);
	free(pointer);
	return 0;
}

static bool find_mapping(struct mori_gpu *gpu, const void *pointer, struct mori_cpu_mapping *out)
{
	const struct mori_cpu_mapping *mapping;

	pthread_mutex_lock(&gpu->lock);
	mapping = gpu->mappings;
	while (mapping && (uintptr_t)pointer - (uintptr_t)mapping->base >= mapping->size)
		mapping = mapping->next;
	if (mapping)
		*out = *mapping;
	pthread_mutex_unlock(&gpu->lock);
	return mapping;
}

static gpu_result cpu_range(struct mori_gpu *gpu, const void *pointer, void **base, size_t *size)
{
	struct mori_cpu_mapping mapping;

	if (!find_mapping(gpu, pointer, &mapping))
		return GPU_NOT_FOUND;
	*base = mapping.base;
	*size = mapping.size;
	return 0;
}

static gpu_result cpu_ipc_export(struct mori_gpu *gpu, void *base, gpu_ipc_handle *out)
{
	struct mori_cpu_mapping mapping;
	struct handle handle;
	struct stat file;

	if (!find_mapping(gpu, base, &mapping) || fstat(mapping.fd, &file))
		return GPU_NOT_FOUND;
	handle = (struct handle){ getpid(), mapping.fd, file.st_dev, file.st_ino };
	memcpy(out, &handle, sizeof(handle));
	return 0;
}

static bool is_file_of(const struct stat *file, const struct handle *handle)
{
	return S_ISREG(file->st_mode) && file->st_dev == handle->device &&
	       file->st_ino == handle->inode;
}

static gpu_result cpu_ipc_open(struct mori_gpu *gpu, const gpu_ipc_handle *given, void **base)
{
	struct handle handle;
	struct stat file;
	char path[64];
	int fd;

	memcpy(&handle, given, sizeof(handle));
	snprintf(path, sizeof(path), "/proc/%d/fd/%d", handle.pid, handle.fd);
	if (stat(path, &file) || !is_file_of(&file, &handle))
		return CPU_OWNER_UNSEEN;
	fd = open(path, O_RDWR | O_CLOEXEC);
	if (fd < 0)
		return CPU_ERRNO + errno;
	/* F_GET_SEALS works only on a memfd; a peer's handle must not open an ordinary file. */
	if (fstat(fd, &file) || !is_file_of(&file, &handle) || file.st_nlink ||
	    fcntl(fd, F_GET_SEALS) < 0) {
		close(fd);
		return CPU_OWNER_UNSEEN;
	}
	return map(gpu, fd, false, file.st_size, base);
}

static gpu_result cpu_module_load(struct mori_gpu *gpu, const struct mori_program *program,
				  gpu_module *module, char *why MORI_UNUSED,
				  size_t why_size MORI_UNUSED)
{
	for (int level = gpu->cpu_level; level >= 0; level--) {
		if (program->cpu[level]) {
			*module = (void *)program->cpu[level];
			return 0;
		}
	}
	return GPU_NOT_FOUND;
}

const struct mori_gpu_backend mori_cpu_backend = {
	.load = cpu_load,
	.open = cpu_open,
	.explain = cpu_explain,
	.enter = cpu_enter,
	.leave = cpu_leave,
	.free_bytes = cpu_free_bytes,
	.alloc = cpu_alloc,
	.free = cpu_free,
	.range = cpu_range,
	.ipc_export = cpu_ipc_export,
	.ipc_open = cpu_ipc_open,
	.ipc_close = cpu_unmap,
	.copy = mori_cpu_copy,
	.module_load = cpu_module_load,
};
