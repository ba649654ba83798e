/*
 * The stand-in's IPC, dma-buf and virtual memory calls, with the faults that ROCr and CLR have.
 *
 * STAND_IN_VERSION  what hipRuntimeGetVersion() gives (ROCm 7.2)
 * STAND_IN_IN_TREE  the kernel's own amdgpu, which lacks the ioctls of ROCr's legacy IPC mode
 * STAND_IN_BUSY     while it is set, the application's streams have work, and unmapping waits
 */
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/base/env.h"
#include "tests/ep/hip_stand_in.h"

#define MOST_CHUNKS 1024
#define HSA_INVALID_ALLOCATION 0x1003
#define HSA_CALL __attribute__((visibility("default"))) unsigned

struct ihipMemGenericAllocationHandle {
	int fd, references;
	bool imported;
	int lent_fd; /* the importer's, which ROCr may read as late as hipMemSetAccess() */
};

static struct chunk {
	char *base;
	size_t size;
	hipMemGenericAllocationHandle_t allocation;
	unsigned devices; /* that have access */
} chunks[MOST_CHUNKS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool legacy_ipc;

HSA_CALL hsa_amd_portable_export_dmabuf(const void *pointer, size_t size, int *fd,
					uint64_t *offset);
HSA_CALL hsa_amd_vmem_retain_alloc_handle(uint64_t *handle, void *base);
HSA_CALL hsa_amd_vmem_export_shareable_handle(int *fd, uint64_t handle, uint64_t flags);
HSA_CALL hsa_amd_vmem_handle_release(uint64_t handle);

static long version(void)
{
	long value = 70200000;

	mori_env_long("STAND_IN_VERSION", 0, INT32_MAX, &value);
	return value;
}

hipError_t hipRuntimeGetVersion(int *out)
{
	*out = (int)version();
	return hipSuccess;
}

void stand_in_read_ipc_mode(void)
{
	__atomic_store_n(&legacy_ipc, !mori_same(getenv("HSA_ENABLE_IPC_MODE_LEGACY"), "0"),
			 __ATOMIC_RELAXED);
}

static struct chunk *chunk_at(const void *pointer)
{
	struct chunk *found = NULL;

	pthread_mutex_lock(&lock);
	for (struct chunk *chunk = chunks; chunk < chunks + MOST_CHUNKS && !found; chunk++)
		if ((uintptr_t)pointer - (uintptr_t)chunk->base < chunk->size)
			found = chunk;
	pthread_mutex_unlock(&lock);
	return found;
}

bool stand_in_may_access(const void *pointer)
{
	const struct chunk *chunk = chunk_at(pointer);
	int device;

	return !chunk || (!hipGetDevice(&device) && chunk->devices >> device & 1);
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t *base, size_t *size, hipDeviceptr_t pointer)
{
	const struct chunk *chunk = chunk_at(pointer);

	if (!chunk)
		return stand_in_cpu()->backend->range(stand_in_cpu(), pointer, base, size);
	*base = chunk->base;
	*size = chunk->size;
	return hipSuccess;
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t *handle, void *base)
{
	if (chunk_at(base) || (legacy_ipc && getenv("STAND_IN_IN_TREE")))
		return hipErrorInvalidValue;
	return stand_in_cpu()->backend->ipc_export(stand_in_cpu(), base, (gpu_ipc_handle *)handle);
}

hipError_t hipIpcOpenMemHandle(void **base, hipIpcMemHandle_t handle, unsigned flags)
{
	struct mori_gpu *cpu = stand_in_cpu();
	hipError_t result = flags != hipIpcMemLazyEnablePeerAccess
				    ? hipErrorInvalidValue
				    : cpu->backend->ipc_open(cpu, (gpu_ipc_handle *)&handle, base);
	size_t size;

	/* ROCr's server of dma-bufs keeps the size in an int. */
	if (result || legacy_ipc || version() >= 71200000 ||
	    hipMemGetAddressRange(base, &size, *base) || (int)size >= 0)
		return result;
	cpu->backend->ipc_close(cpu, *base);
	return hipErrorInvalidValue;
}

static void await_streams(void)
{
	while (getenv("STAND_IN_BUSY"))
		poll(NULL, 0, 10);
}

hipError_t hipIpcCloseMemHandle(void *base)
{
	await_streams();
	return stand_in_cpu()->backend->ipc_close(stand_in_cpu(), base);
}

/* It knows only ordinary allocations. The CPU's IPC handle is a pid and a descriptor. */
unsigned hsa_amd_portable_export_dmabuf(const void *pointer, size_t size, int *fd, uint64_t *offset)
{
	struct mori_gpu *cpu = stand_in_cpu();
	gpu_ipc_handle handle;
	size_t whole;
	void *base;

	if (cpu->backend->range(cpu, pointer, &base, &whole) ||
	    size > whole - ((const char *)pointer - (char *)base) ||
	    cpu->backend->ipc_export(cpu, base, &handle))
		return HSA_INVALID_ALLOCATION;
	memcpy(fd, handle.bytes + sizeof(int32_t), sizeof(*fd));
	*fd = fcntl(*fd, F_DUPFD_CLOEXEC, 0);
	*offset = (const char *)pointer - (char *)base;
	return 0;
}

static hipError_t allocation_of(int fd, hipMemGenericAllocationHandle_t *out)
{
	*out = fd < 0 ? NULL : malloc(sizeof(**out));
	if (!*out)
		return hipErrorInvalidValue;
	**out = (struct ihipMemGenericAllocationHandle){ fd, 1 };
	return hipSuccess;
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t *out, size_t size,
			const hipMemAllocationProp *properties MORI_UNUSED,
			unsigned long long flags MORI_UNUSED)
{
	int fd = memfd_create("chunk", MFD_CLOEXEC);

	return allocation_of(ftruncate(fd, (off_t)size) ? -1 : fd, out);
}

hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t *out, void *handle,
					   hipMemAllocationHandleType type)
{
	int fd = version() < 70100000 ? *(int *)handle : (int)(intptr_t)handle;

	if (type != hipMemHandleTypePosixFileDescriptor ||
	    allocation_of(fcntl(fd, F_DUPFD_CLOEXEC, 0), out))
		return hipErrorInvalidValue;
	(*out)->imported = true;
	(*out)->lent_fd = fd;
	return hipSuccess;
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t allocation)
{
	if (!__atomic_sub_fetch(&allocation->references, 1, __ATOMIC_ACQ_REL)) {
		close(allocation->fd);
		free(allocation);
	}
	return hipSuccess;
}

/* As CLR's, which follows a null pointer for ordinary memory, and takes no reference. */
hipError_t hipMemRetainAllocationHandle(hipMemGenericAllocationHandle_t *out, void *pointer)
{
	const struct chunk *chunk = chunk_at(pointer);

	if (!chunk)
		abort();
	*out = chunk->allocation;
	return hipSuccess;
}

unsigned hsa_amd_vmem_retain_alloc_handle(uint64_t *handle, void *base)
{
	const struct chunk *chunk = chunk_at(base);

	if (!chunk || chunk->base != base)
		return HSA_INVALID_ALLOCATION;
	__atomic_add_fetch(&chunk->allocation->references, 1, __ATOMIC_RELAXED);
	*handle = (uintptr_t)chunk->allocation;
	return 0;
}

unsigned hsa_amd_vmem_export_shareable_handle(int *fd, uint64_t handle, uint64_t flags MORI_UNUSED)
{
	*fd = fcntl(((hipMemGenericAllocationHandle_t)(uintptr_t)handle)->fd, F_DUPFD_CLOEXEC, 0);
	return *fd < 0 ? HSA_INVALID_ALLOCATION : 0;
}

unsigned hsa_amd_vmem_handle_release(uint64_t handle)
{
	return hipMemRelease((hipMemGenericAllocationHandle_t)(uintptr_t)handle);
}

static void *reserve(void *at, size_t size)
{
	return mmap(at, size, PROT_NONE,
		    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
}

hipError_t hipMemAddressReserve(void **out, size_t size, size_t alignment MORI_UNUSED,
				void *wanted MORI_UNUSED, unsigned long long flags)
{
	*out = flags ? MAP_FAILED : reserve(NULL, size);
	return *out == MAP_FAILED ? hipErrorOutOfMemory : hipSuccess;
}

hipError_t hipMemAddressFree(void *base, size_t size)
{
	return chunk_at(base) || munmap(base, size) ? hipErrorInvalidValue : hipSuccess;
}

hipError_t hipMemMap(void *at, size_t size, size_t offset,
		     hipMemGenericAllocationHandle_t allocation, unsigned long long flags)
{
	struct chunk *chunk = chunks;
	struct stat file;

	if (offset || flags || fstat(allocation->fd, &file) || size != (size_t)file.st_size ||
	    mmap(at, size, PROT_NONE, MAP_SHARED | MAP_FIXED, allocation->fd, 0) == MAP_FAILED)
		return hipErrorInvalidValue;
	pthread_mutex_lock(&lock);
	while (chunk->size)
		if (++chunk == chunks + MOST_CHUNKS)
			abort();
	*chunk = (struct chunk){ at, size, allocation };
	allocation->references++;
	pthread_mutex_unlock(&lock);
	return hipSuccess;
}

hipError_t hipMemSetAccess(void *at, size_t size, const hipMemAccessDesc *access, size_t count)
{
	char *end = (char *)at + size;

	if (count != 1 || access->location.type != hipMemLocationTypeDevice ||
	    access->flags != hipMemAccessFlagsProtReadWrite)
		return hipErrorInvalidValue;
	for (char *next = at; next != end;) {
		struct chunk *chunk = chunk_at(next);

		if (!chunk || chunk->base != next || chunk->size > (size_t)(end - next) ||
		    (chunk->allocation->imported && !chunk->devices &&
		     fcntl(chunk->allocation->lent_fd, F_GETFD) < 0))
			return hipErrorInvalidValue;
		chunk->devices |= 1u << access->location.id;
		next += chunk->size;
	}
	return mprotect(at, size, PROT_READ | PROT_WRITE) ? hipErrorInvalidValue : hipSuccess;
}

/* As HIP 6, which unmaps one chunk. */
hipError_t hipMemUnmap(void *at, size_t size)
{
	struct chunk *chunk = chunk_at(at);

	await_streams();
	if (!chunk || chunk->base != at || chunk->size != size)
		return hipErrorInvalidValue;
	hipMemRelease(chunk->allocation);
	pthread_mutex_lock(&lock);
	*chunk = (struct chunk){ 0 };
	pthread_mutex_unlock(&lock);
	reserve(at, size);
	return hipSuccess;
}
