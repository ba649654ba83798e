/* What a back end provides. HIP and CUDA fill the call tables from their libraries. */
#ifndef MORI_GPU_BACKEND_H
#define MORI_GPU_BACKEND_H

#include <pthread.h>

#include "runtime/base/log.h"
#include "runtime/gpu/calls.h"
#include "runtime/gpu/gpu.h"

typedef unsigned gpu_result;
typedef void *gpu_address, *gpu_stream, *gpu_event, *gpu_capture, *gpu_graph;
typedef void *gpu_module, *gpu_function, *gpu_context, *gpu_allocation;
typedef struct {
	struct {
		int type, id;
	} location;
	int flags;
} gpu_access;
typedef struct {
	char bytes[64];
} gpu_ipc_handle;

/* NOLINTBEGIN(bugprone-macro-parentheses): these build declarations */
#define MORI_VALUE(name, value, ...) name = value,
#define MORI_SHARED_FIELD(field, hip, cuda, parameters) gpu_result(*field) parameters;
#define MORI_VENDOR_FIELD(field, symbol, result, parameters) result(*field) parameters;
/* NOLINTEND(bugprone-macro-parentheses) */

enum {
	MORI_SHARED_VALUES(MORI_VALUE)
};

struct mori_queue_calls {
	MORI_QUEUE_CALLS(MORI_SHARED_FIELD)
};

struct mori_driver_calls {
	MORI_DRIVER_CALLS(MORI_SHARED_FIELD)
};

struct mori_vmm_calls {
	MORI_VMM_CALLS(MORI_SHARED_FIELD)
};

struct mori_hip_calls {
	MORI_HIP_CALLS(MORI_VENDOR_FIELD)
};

struct mori_cuda_calls {
	MORI_CUDA_CALLS(MORI_VENDOR_FIELD)
};

struct mori_gpu {
	const struct mori_gpu_backend *backend;
	struct mori_gpu_info info;
	struct mori_queue_calls queue;
	struct mori_driver_calls driver;
	struct mori_vmm_calls vmm;
	union {
		struct mori_hip_calls hip;
		struct mori_cuda_calls cuda;
	};
	void *library;
	int hip_version;
	bool imports_fd_by_address; /* vmm.import() takes a pointer to the descriptor */
	int device;		    /* the vendor's handle */
	gpu_context context;
	gpu_stream own_stream;		   /* for the copies that wait */
	pthread_mutex_t lock;		   /* guards mappings */
	struct mori_cpu_mapping *mappings; /* the CPU's shared memory */
	enum mori_cpu_level cpu_level;
};

struct mori_driver_symbol {
	const char *name;
	size_t offset; /* of its pointer in struct mori_gpu */
	bool optional;
};

/* Operations that return int have logged their failure. Those after leave() run inside enter(). */
struct mori_gpu_backend {
	const struct mori_driver_symbol *symbols; /* ends with a NULL name; NULL for the CPU */
	unsigned register_flags; /* that host_register needs for another device's registers */
	/* Fills the call tables; returns the number of devices, or 0 with the reason in @why. */
	int (*load)(struct mori_gpu *gpu, char *why, size_t why_size);
	int (*open)(struct mori_gpu *gpu);
	void (*close)(struct mori_gpu *gpu);
	const char *(*explain)(struct mori_gpu *gpu, gpu_result result);
	/* Optional: see mori_gpu_ipc_size(); and what may be why IPC has failed, or NULL. */
	size_t (*ipc_size)(const struct mori_gpu *gpu, size_t size);
	const char *(*ipc_advice)(const struct mori_gpu *gpu, size_t size);
	gpu_result (*enter)(struct mori_gpu *gpu, int *previous);
	void (*leave)(struct mori_gpu *gpu, int previous, gpu_result result);

	gpu_result (*free_bytes)(struct mori_gpu *gpu, size_t *bytes);
	gpu_result (*alloc)(struct mori_gpu *gpu, enum mori_gpu_memory memory, size_t size,
			    void **out);
	gpu_result (*free)(struct mori_gpu *gpu, enum mori_gpu_memory memory, void *pointer);
	gpu_result (*range)(struct mori_gpu *gpu, const void *pointer, void **base, size_t *size);
	gpu_result (*ipc_export)(struct mori_gpu *gpu, void *base, gpu_ipc_handle *handle);
	gpu_result (*ipc_open)(struct mori_gpu *gpu, const gpu_ipc_handle *handle, void **base);
	gpu_result (*ipc_close)(struct mori_gpu *gpu, void *base);
	gpu_result (*enable_peer)(struct mori_gpu *gpu, int index);
	/* GPU_NOT_FOUND if the library has no such call. */
	gpu_result (*dmabuf_export)(struct mori_gpu *gpu, const void *pointer, size_t size, int *fd,
				    uint64_t *offset);
	/* Fails for ordinary memory. With a NULL @fd, it tests only that. NULL for the CPU. */
	gpu_result (*chunk_export)(struct mori_gpu *gpu, void *base, int *fd);
	gpu_result (*copy)(struct mori_gpu *gpu, void *to, const void *from, size_t size,
			   gpu_stream stream);
	/* On failure, @why has the details. */
	gpu_result (*module_load)(struct mori_gpu *gpu, const struct mori_program *program,
				  gpu_module *module, char *why, size_t why_size);
};

extern const struct mori_gpu_backend mori_hip_backend, mori_cuda_backend, mori_cpu_backend;

int mori_gpu_own_stream_create(struct mori_gpu *gpu);

/* The vendor's function that last failed on this thread, for mori_gpu_check() to name; or NULL. */
extern _Thread_local const char *mori_gpu_failed_function;

static inline gpu_result mori_gpu_note(const struct mori_gpu *gpu, size_t offset, gpu_result result)
{
	const struct mori_driver_symbol *symbol = gpu->backend->symbols;

	if (!result || result == GPU_NOT_READY || !symbol)
		return result;
	while (symbol->offset != offset)
		symbol++;
	mori_gpu_failed_function = symbol->name;
	return result;
}

/* Calls a @function of the call tables, such as queue.launch, and notes its name if it fails. */
#define MORI_CALL(gpu, function, ...)                                                              \
	mori_gpu_note((gpu), offsetof(struct mori_gpu, function), (gpu)->function(__VA_ARGS__))

/** mori_gpu_check() - 0, or a logged errno for a vendor's result; the format names the operation */
int mori_gpu_check(struct mori_gpu *gpu, gpu_result result, const char *format, ...)
	MORI_PRINTF(3, 4);

/*
 * Evaluates @call with the device current, and gives its gpu_result. Unless the thread's capture
 * mode is relaxed, even a query of our own stream would invalidate another thread's graph capture.
 */
#define MORI_ON_DEVICE(gpu, call)                                                                  \
	__extension__({                                                                            \
		int mori_previous = 0;                                                             \
		gpu_result mori_result = (gpu)->backend->enter((gpu), &mori_previous);             \
		if (!mori_result) {                                                                \
			unsigned mori_mode = GPU_CAPTURE_RELAXED;                                  \
			(gpu)->queue.capture_mode_swap(&mori_mode);                                \
			mori_result = (call);                                                      \
			(gpu)->queue.capture_mode_swap(&mori_mode);                                \
			(gpu)->backend->leave((gpu), mori_previous, mori_result);                  \
		}                                                                                  \
		mori_result;                                                                       \
	})

#define MORI_GPU_CALL(gpu, call, ...) mori_gpu_check((gpu), MORI_ON_DEVICE(gpu, call), __VA_ARGS__)

#endif
