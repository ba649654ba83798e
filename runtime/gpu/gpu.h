/*
 * One interface to HIP, CUDA and the CPU. The vendor's library is opened at run time.
 *
 * Calls return 0 or a negative errno that has been logged, may come from any thread, and leave
 * the caller's current device as it was. Streams and events are the vendor's own handles.
 * Functions that release something accept NULL.
 */
#ifndef MORI_GPU_GPU_H
#define MORI_GPU_GPU_H

#include <mori/gpu.h>
#include <stdbool.h>
#include <stdint.h>

#include "kernels/device/program.h"

struct mori_gpu;

struct mori_gpu_info {
	enum mori_device_kind kind;
	int index;
	char name[96];
	char pci[16];	  /* as sysfs spells it, such as 0000:0c:00.0; empty for the CPU */
	int processors;	  /* compute units, multiprocessors or cores */
	int lanes;	  /* threads in a wave */
	int max_threads;  /* threads in a block */
	int64_t clock_hz; /* of mori_clock() in kernels */
};

enum mori_gpu_memory {
	MORI_GPU_MEMORY_DEVICE,
	MORI_GPU_MEMORY_SHARED, /* peers write it while kernels run: uncached on AMD */
	MORI_GPU_MEMORY_HOST,	/* pinned and coherent, at one address for host and device */
};

/* Names an allocation to another process on this machine. Safe to send as bytes. */
struct mori_gpu_ipc {
	uint8_t handle[64];
	uint64_t size;	 /* of the whole allocation */
	uint64_t offset; /* of the exported pointer in it */
};

struct mori_gpu_kernel {
	void *function;
	const char *name;
};

/** mori_gpu_kind_name() - "auto", "cpu", "hip" or "cuda" */
const char *mori_gpu_kind_name(enum mori_device_kind kind);

/**
 * mori_gpu_count() - how many devices of one kind there are; logs nothing above debug level
 * @why: if not NULL, receives the reason for a count of 0
 */
int mori_gpu_count(enum mori_device_kind kind, char *why, size_t why_size);

/** mori_gpu_pci_address() - a device's PCI address, without making a context on it */
int mori_gpu_pci_address(enum mori_device_kind kind, int index, char pci[16]);

/** mori_gpu_on_bus() - whether a GPU that kernels are written for is on the bus under @root */
bool mori_gpu_on_bus(const char *root, char pci[16]);

int mori_gpu_open(enum mori_device_kind kind, int index, struct mori_gpu **out);
void mori_gpu_close(struct mori_gpu *gpu);
const struct mori_gpu_info *mori_gpu_info(const struct mori_gpu *gpu);

/** mori_gpu_make_current() - make it the thread's device for good, for another library's calls */
int mori_gpu_make_current(struct mori_gpu *gpu);
int mori_gpu_free_bytes(struct mori_gpu *gpu, size_t *bytes);

/** mori_gpu_alloc() - memory aligned to 256 bytes; only MORI_GPU_MEMORY_SHARED starts as zeros */
int mori_gpu_alloc(struct mori_gpu *gpu, enum mori_gpu_memory memory, size_t size, void **out);
void mori_gpu_free(struct mori_gpu *gpu, enum mori_gpu_memory memory, void *pointer);

/** mori_gpu_map_registers() - let kernels write to another PCI device's @pages, at @on_device */
int mori_gpu_map_registers(struct mori_gpu *gpu, void *pages, size_t size, void **on_device);
void mori_gpu_unmap_registers(struct mori_gpu *gpu, void *pages);

/**
 * mori_gpu_ipc_size() - how much to allocate, so that other processes can map @size bytes
 *
 * MORI_GPU_MEMORY_SHARED is padded like this by itself.
 */
size_t mori_gpu_ipc_size(const struct mori_gpu *gpu, size_t size);

/** mori_gpu_gtt_bytes() - the host memory that an AMD GPU's buffers take; logs nothing */
int mori_gpu_gtt_bytes(const struct mori_gpu *gpu, long *bytes);

/** mori_gpu_ipc_export() - name the allocation that holds @pointer, which must outlive its users */
int mori_gpu_ipc_export(struct mori_gpu *gpu, const void *pointer, struct mori_gpu_ipc *out);

/**
 * mori_gpu_ipc_open() - map another process's allocation
 * @base: the start of the allocation; the exported pointer is @ipc->offset further on
 */
int mori_gpu_ipc_open(struct mori_gpu *gpu, const struct mori_gpu_ipc *ipc, void **base);
void mori_gpu_ipc_close(struct mori_gpu *gpu, void *base);

/** mori_gpu_enable_peer() - let @gpu reach the memory of device @index of this same process */
int mori_gpu_enable_peer(struct mori_gpu *gpu, int index);

/**
 * mori_gpu_dmabuf_export() - a dma-buf that covers a range, for ibv_reg_dmabuf_mr()
 * @fd: the caller closes it
 * @offset: where @pointer lies in the dma-buf
 * Return: 0, -EOPNOTSUPP (not logged) if the library has no such call, or another logged error.
 */
int mori_gpu_dmabuf_export(struct mori_gpu *gpu, const void *pointer, size_t size, int *fd,
			   uint64_t *offset);

/** mori_gpu_copy() - copy between any host or device addresses, and wait until it is done */
int mori_gpu_copy(struct mori_gpu *gpu, void *to, const void *from, size_t size);
/** mori_gpu_fill() - set device memory to @byte, and wait until it is done */
int mori_gpu_fill(struct mori_gpu *gpu, void *to, int byte, size_t size);
int mori_gpu_copy_async(struct mori_gpu *gpu, void *to, const void *from, size_t size,
			void *stream);
int mori_gpu_fill_async(struct mori_gpu *gpu, void *to, int byte, size_t size, void *stream);

/** mori_gpu_own_stream() - the stream of mori_gpu_copy(); only for short work that never waits */
void *mori_gpu_own_stream(const struct mori_gpu *gpu);
int mori_gpu_own_wait(struct mori_gpu *gpu);

/**
 * mori_gpu_stream_create() - a stream that does not wait for the default stream
 *
 * If streams' kernels wait for each other, create the streams from one thread: two that are created
 * at once may get the same hardware queue.
 */
int mori_gpu_stream_create(struct mori_gpu *gpu, void **stream);
void mori_gpu_stream_destroy(struct mori_gpu *gpu, void *stream);
/** mori_gpu_stream_query() - 0 if idle, -EAGAIN (not logged) if busy, or a logged error */
int mori_gpu_stream_query(struct mori_gpu *gpu, void *stream);
/** mori_gpu_stream_wait() - wait until @stream is idle; @deadline is on mori_now()'s clock */
int mori_gpu_stream_wait(struct mori_gpu *gpu, void *stream, int64_t deadline);
/** mori_gpu_stream_follow() - make later work on @stream wait for @event's latest record */
int mori_gpu_stream_follow(struct mori_gpu *gpu, void *stream, void *event);

int mori_gpu_event_create(struct mori_gpu *gpu, bool timed, void **event);
void mori_gpu_event_destroy(struct mori_gpu *gpu, void *event);
int mori_gpu_event_record(struct mori_gpu *gpu, void *event, void *stream);
/** mori_gpu_event_query() - 0 if reached, -EAGAIN (not logged) if not yet, or a logged error */
int mori_gpu_event_query(struct mori_gpu *gpu, void *event);
int mori_gpu_event_elapsed(struct mori_gpu *gpu, void *start, void *end, double *seconds);

/** mori_gpu_capture_begin() - record what is put on @stream, and do not run it */
int mori_gpu_capture_begin(struct mori_gpu *gpu, void *stream);
int mori_gpu_capture_end(struct mori_gpu *gpu, void *stream, void **graph);
int mori_gpu_graph_launch(struct mori_gpu *gpu, void *graph, void *stream);
void mori_gpu_graph_destroy(struct mori_gpu *gpu, void *graph);

/** mori_gpu_module_load() - load the image of @program that suits the device */
int mori_gpu_module_load(struct mori_gpu *gpu, const struct mori_program *program, void **module);
void mori_gpu_module_unload(struct mori_gpu *gpu, void *module);

/**
 * mori_gpu_module_set() - write a variable of any loaded module, and wait until it is done
 * Return: 0, -ENOENT (not logged) if the module has no such variable, or a logged error.
 */
int mori_gpu_module_set(struct mori_gpu *gpu, void *module, const char *name, const void *value,
			size_t size);

/** mori_gpu_cuda_capability() - such as 90, without making a context on the device */
int mori_gpu_cuda_capability(int index, int *capability);

/** mori_gpu_kernel_find() - look up and load a kernel; @name must outlive @out */
int mori_gpu_kernel_find(struct mori_gpu *gpu, void *module, const char *name,
			 struct mori_gpu_kernel *out);

/** mori_gpu_kernel_capacity() - how many blocks of @threads can run at the same time */
int mori_gpu_kernel_capacity(struct mori_gpu *gpu, const struct mori_gpu_kernel *kernel,
			     int threads, int *blocks);

/** mori_gpu_launch() - run a kernel; @args is its one struct, which is copied before returning */
int mori_gpu_launch(struct mori_gpu *gpu, const struct mori_gpu_kernel *kernel, int blocks,
		    int threads, const void *args, void *stream);

#endif
