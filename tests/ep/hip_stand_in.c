/*
 * A libamdhip64.so whose functions are defined against the real headers and do their work on the
 * CPU. It imitates gfx942s, and refuses what they would: other chips' code, and objects of one
 * device while another is current.
 *
 * STAND_IN_DEVICES  how many (1)
 * STAND_IN_PARTITIONS  they are partitions of one GPU, as in CPX mode
 * STAND_IN_HOLD     while it is set, a proxy's threads stand in each launch and copy
 * STAND_IN_SPOIL    starts the names of kernels whose output on the last device is damaged; or
 *                   "inbound", for what other devices copy to the last one
 * STAND_IN_SLOW     a device whose events are 20 times as far apart as they were
 * STAND_IN_RESET    a file; once it is there, each process that has called hipInit() aborts
 */
#include "tests/ep/hip_stand_in.h"

#include <elf.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "kernels/tools/pattern.h"
#include "runtime/base/env.h"
#include "runtime/ep/ep.h"

#define GFX942 0x4c
#define MACHINE_MASK 0xff
#define UNCACHED 3
#define CLOCK_RATE 10017
#define MOST_KERNELS 32

extern const struct mori_program mori_litmus_program, mori_copy_program, mori_timer_program,
	mori_pattern_program;
extern const struct mori_cpu_kernel stand_in_test_kernels[];

struct ihipModuleSymbol_t {
	void *kernel;
	int device;
	bool spoils;
};

struct ihipModule_t {
	const char *image;
	size_t size;
	int device, count;
	struct ihipModuleSymbol_t functions[MOST_KERNELS];
};

static struct mori_gpu *cpu;
static long devices = 1;
static void *last_target; /* the last device's latest allocation that a pattern fits into */
static _Thread_local int current;
static _Thread_local hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;

__attribute__((constructor)) static void start(void)
{
	if (mori_env_long("STAND_IN_DEVICES", 0, 8, &devices) ||
	    mori_gpu_open(MORI_DEVICE_CPU, 0, &cpu))
		abort();
}

struct mori_gpu *stand_in_cpu(void)
{
	return cpu;
}

static hipError_t check_device(int device)
{
	return device >= 0 && device < devices ? hipSuccess : hipErrorInvalidDevice;
}

/* As ROCr's HwExceptionHandler() does. */
static void *await_reset(void *file)
{
	while (access(file, F_OK))
		poll(NULL, 0, 10);
	fputs("HW Exception by GPU node-2 (Agent handle: 0x1) reason :ECC\n", stderr);
	prctl(PR_SET_DUMPABLE, 0);
	abort();
}

hipError_t hipInit(unsigned flags)
{
	pthread_t thread;

	stand_in_read_ipc_mode();
	if (getenv("STAND_IN_RESET"))
		pthread_create(&thread, NULL, await_reset, getenv("STAND_IN_RESET"));
	return flags ? hipErrorInvalidValue : devices ? hipSuccess : hipErrorNoDevice;
}

const char *hipGetErrorString(hipError_t error)
{
	return error == hipErrorNoDevice ? "no ROCm-capable device is detected"
					 : cpu->backend->explain(cpu, error);
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device)
{
	if (attribute == hipDeviceAttributeMultiprocessorCount)
		*value = 4;
	else if (attribute == hipDeviceAttributeWarpSize)
		*value = 64;
	else if ((int)attribute == CLOCK_RATE)
		*value = 1000000;
	else
		return hipErrorInvalidValue;
	return check_device(device);
}

hipError_t hipExtMallocWithFlags(void **out, size_t size, unsigned flags)
{
	return flags == UNCACHED ? cpu->backend->alloc(cpu, MORI_GPU_MEMORY_SHARED, size, out)
				 : hipErrorNotSupported;
}

hipError_t hipMalloc(void **out, size_t size)
{
	hipError_t result = cpu->backend->alloc(cpu, MORI_GPU_MEMORY_SHARED, size, out);

	if (!result && current == devices - 1 && size >= MORI_PATTERN_CHUNK)
		last_target = *out;
	return result;
}

hipError_t hipHostMalloc(void **out, size_t size, unsigned flags)
{
	return flags & hipHostMallocCoherent
		       ? cpu->backend->alloc(cpu, MORI_GPU_MEMORY_HOST, size, out)
		       : hipErrorNotSupported;
}

hipError_t hipModuleLoadData(hipModule_t *out, const void *image)
{
	const Elf64_Ehdr *header = image;

	if (memcmp(header->e_ident, ELFMAG, SELFMAG) || header->e_machine != EM_AMDGPU ||
	    header->e_type != ET_DYN || (header->e_flags & MACHINE_MASK) != GFX942)
		return hipErrorNoBinaryForGpu;
	*out = calloc(1, sizeof(**out));
	if (!*out)
		return hipErrorOutOfMemory;
	**out = (struct ihipModule_t){ image, header->e_shoff, current };
	return hipSuccess;
}

static bool spoils_inbound(void)
{
	return mori_same(getenv("STAND_IN_SPOIL"), "inbound");
}

/* The code object must have the kernel's descriptor. What runs is the CPU's build of it. */
hipError_t hipModuleGetFunction(hipFunction_t *out, hipModule_t module, const char *name)
{
	const struct mori_cpu_kernel *const tables[] = {
		mori_shmem_program.cpu[0], mori_ep_program.cpu[0],    mori_litmus_program.cpu[0],
		mori_copy_program.cpu[0],  mori_timer_program.cpu[0], mori_pattern_program.cpu[0],
		stand_in_test_kernels
	};
	const char *spoiled = spoils_inbound() ? "mori_k_pattern_copy" : getenv("STAND_IN_SPOIL");
	struct ihipModuleSymbol_t function = { NULL, module->device,
					       spoiled && mori_starts_with(name, spoiled) };
	char descriptor[128];
	int index = 0;

	snprintf(descriptor, sizeof(descriptor), "%s.kd", name);
	for (size_t i = 0; i < ARRAY_SIZE(tables) && !function.kernel; i++)
		cpu->queue.kernel_find(&function.kernel, (void *)tables[i], name);
	if (!function.kernel ||
	    !memmem(module->image, module->size, descriptor, strlen(descriptor) + 1))
		return hipErrorNotFound;
	while (index < module->count && module->functions[index].kernel != function.kernel)
		index++;
	module->count += index == module->count;
	module->functions[index] = function;
	*out = &module->functions[index];
	return hipSuccess;
}

static hipError_t spoil(const struct mori_cpu_kernel *kernel, const void *args, hipStream_t stream)
{
	const struct mori_ep_launch *call = args;
	const struct mori_pattern_launch *pattern = args;

	if (spoils_inbound())
		return current != devices - 1 && pattern->to == last_target
			       ? cpu->queue.fill(pattern->to, 0x77, 4, stream)
			       : hipSuccess;
	if (mori_same(kernel->name, "mori_k_pattern_copy"))
		return current == devices - 1 ? cpu->queue.fill(pattern->to + 4096, 0x77, 4, stream)
					      : hipSuccess;
	if (mori_starts_with(kernel->name, "mori_k_dispatch"))
		return current == devices - 1
			       ? cpu->queue.fill(call->rank.link.heap + call->call.shape.rows + 2,
						 0x77, 4, stream)
			       : hipSuccess;
	return current == devices - 1
		       ? cpu->queue.fill(call->rank.outputs[MORI_EP_IN_ROWS] + 2, 0x77, 4, stream)
		       : hipSuccess;
}

/* As NVIDIA's driver does to every thread while one waits in it for a running kernel. */
static void hold_proxy(void)
{
	char thread[16] = "";

	prctl(PR_GET_NAME, thread);
	while ((mori_same(thread, "mori-proxy") || mori_same(thread, "mori-launch")) &&
	       getenv("STAND_IN_HOLD"))
		poll(NULL, 0, 10);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned grid_y,
				 unsigned grid_z, unsigned threads, unsigned block_y,
				 unsigned block_z, unsigned shared, hipStream_t stream,
				 void **parameters, void **extra)
{
	hipError_t result;

	hold_proxy();
	if (function->device != current)
		return hipErrorInvalidDevice;
	if (!threads || threads % 64 || threads > 1024 ||
	    grid_y * grid_z * block_y * block_z != 1 || shared || extra)
		return hipErrorInvalidConfiguration;
	/* Each block would be a thread. These kernels' blocks share the work, however few. */
	if (mori_starts_with(((const struct mori_cpu_kernel *)function->kernel)->name,
			     "mori_k_pattern"))
		blocks = 1;
	result = cpu->queue.launch(function->kernel, blocks, 1, 1, 1, 1, 1, 0, stream, parameters,
				   NULL);
	return result || !function->spoils ? result
					   : spoil(function->kernel, parameters[0], stream);
}

hipError_t hipMemcpyAsync(void *to, const void *from, size_t size, hipMemcpyKind kind,
			  hipStream_t stream)
{
	hold_proxy();
	if (!stand_in_may_access(to) || !stand_in_may_access(from))
		return hipErrorUnknown;
	return kind == hipMemcpyDefault ? cpu->backend->copy(cpu, to, from, size, stream)
					: hipErrorInvalidValue;
}

/* Zeroing gigabytes would take that much of the host's memory. */
hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char byte, size_t size, hipStream_t stream)
{
	if (!byte && size >> 30 && !cpu->queue.stream_query(stream) &&
	    !madvise(to, size, MADV_REMOVE))
		return hipSuccess;
	return cpu->queue.fill(to, byte, size, stream);
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode)
{
	hipStreamCaptureMode before = capture_mode;

	capture_mode = *mode;
	*mode = before;
	return hipSuccess;
}

hipError_t hipEventElapsedTime(float *ms, hipEvent_t first, hipEvent_t last)
{
	hipError_t result = cpu->queue.event_elapsed(ms, first, last);
	long slow = -1;

	mori_env_long("STAND_IN_SLOW", 0, 8, &slow);
	*ms *= current == slow ? 20 : 1;
	return result;
}

/* As if another thread were always capturing. */
static hipError_t unless_capturing(hipError_t result)
{
	return capture_mode == hipStreamCaptureModeRelaxed ? result
							   : hipErrorStreamCaptureUnsupported;
}

#define CALL(name, parameters, ...)                                                                \
	hipError_t name parameters                                                                 \
	{                                                                                          \
		return __VA_ARGS__;                                                                \
	}

/* clang-format off */
CALL(hipGetLastError, (void), hipSuccess)
CALL(hipGetDeviceCount, (int *count), *count = devices, hipSuccess)
CALL(hipGetDevice, (int *device), *device = current, hipSuccess)
CALL(hipSetDevice, (int device), current = device, check_device(device))
CALL(hipDeviceGet, (hipDevice_t *out, int device), *out = device, check_device(device))
CALL(hipDeviceGetName, (char *name, int size, hipDevice_t device),
     snprintf(name, size, "Stand-in gfx942"), check_device(device))
CALL(hipDeviceGetPCIBusId, (char *text, int size, int device),
     snprintf(text, size, getenv("STAND_IN_PARTITIONS") ? "0000:A0:00.%d" : "0000:A%d:00.0", device),
     check_device(device))
CALL(hipDeviceEnablePeerAccess, (int device, unsigned flags),
     flags ? hipErrorInvalidValue : check_device(device))
CALL(hipMemGetInfo, (size_t *left, size_t *total), *left = *total = (size_t)8 << 30, hipSuccess)
CALL(hipFree, (void *pointer), cpu->backend->free(cpu, MORI_GPU_MEMORY_SHARED, pointer))
CALL(hipHostFree, (void *pointer), cpu->backend->free(cpu, MORI_GPU_MEMORY_HOST, pointer))
/* Only AMD's own amdgpu maps another device's registers. */
CALL(hipHostRegister, (void *pages, size_t size, unsigned flags),
     pages && size && flags & hipHostRegisterMapped && !getenv("STAND_IN_NO_DOORBELLS")
	     ? hipSuccess : hipErrorInvalidValue)
CALL(hipHostUnregister, (void *pages), pages ? hipSuccess : hipErrorInvalidValue)
CALL(hipHostGetDevicePointer, (void **at, void *pages, unsigned flags),
     (*at = pages) && !flags ? hipSuccess : hipErrorInvalidValue)
CALL(hipModuleGetGlobal, (hipDeviceptr_t *at, size_t *size, hipModule_t module, const char *name),
     at && size && module && name ? hipErrorNotFound : hipErrorInvalidValue)
CALL(hipStreamCreateWithPriority, (hipStream_t *out, unsigned flags, int priority),
     cpu->queue.stream_create((void **)out, flags, priority))
CALL(hipStreamDestroy, (hipStream_t stream), cpu->queue.stream_destroy(stream))
CALL(hipStreamQuery, (hipStream_t stream), unless_capturing(cpu->queue.stream_query(stream)))
CALL(hipStreamWaitEvent, (hipStream_t stream, hipEvent_t event, unsigned flags),
     cpu->queue.stream_follow(stream, event, flags))
CALL(hipEventCreateWithFlags, (hipEvent_t *out, unsigned flags),
     cpu->queue.event_create((void **)out, flags))
CALL(hipEventDestroy, (hipEvent_t event), cpu->queue.event_destroy(event))
CALL(hipEventRecord, (hipEvent_t event, hipStream_t stream), cpu->queue.event_record(event, stream))
CALL(hipEventQuery, (hipEvent_t event), unless_capturing(cpu->queue.event_query(event)))
CALL(hipStreamBeginCapture, (hipStream_t stream, hipStreamCaptureMode mode),
     cpu->queue.capture_begin(stream, mode))
CALL(hipStreamEndCapture, (hipStream_t stream, hipGraph_t *out),
     cpu->queue.capture_end(stream, (void **)out))
CALL(hipGraphDestroy, (hipGraph_t graph), cpu->queue.capture_destroy(graph))
CALL(hipGraphInstantiateWithFlags, (hipGraphExec_t *out, hipGraph_t graph, unsigned long long flags),
     cpu->queue.graph_create((void **)out, graph, flags))
CALL(hipGraphLaunch, (hipGraphExec_t graph, hipStream_t stream),
     cpu->queue.graph_launch(graph, stream))
CALL(hipGraphExecDestroy, (hipGraphExec_t graph), cpu->queue.graph_destroy(graph))
CALL(hipModuleUnload, (hipModule_t module), free(module), hipSuccess)
CALL(hipModuleOccupancyMaxActiveBlocksPerMultiprocessor,
     (int *blocks, hipFunction_t function, int threads, size_t shared),
     cpu->queue.kernel_occupancy(blocks, function->kernel, threads, shared))
/* clang-format on */
