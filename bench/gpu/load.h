/* Loading a GPU with copies of a pattern, which are timed and compared. */
#ifndef MORI_BENCH_GPU_LOAD_H
#define MORI_BENCH_GPU_LOAD_H

#include "kernels/tools/pattern.h"
#include "runtime/gpu/gpu.h"

/* Calls return 0 or a logged -errno, which is -EILSEQ for wrong bytes. */
struct mori_load {
	struct mori_gpu *gpu;
	void *stream, *module, *start, *end;
	struct mori_gpu_kernel fill, copy, compare;
	char *buffers[2];
	size_t bytes;	 /* of each buffer */
	uint64_t *wrong; /* on the GPU */
	uint32_t seed;	 /* of the latest pattern */
};

/* A copy that @sender's kernel makes, and @receiver's compares. They may be the same. */
struct mori_load_path {
	struct mori_load *sender, *receiver;
	char *to, *from;
	size_t bytes;
};

/* In GB/s, counting each byte once. */
struct mori_load_rates {
	double sustained, peak; /* of a long launch, and of the fastest single pass */
};

/**
 * mori_load_open() - open a device, and allocate two buffers; close it even after a failure
 * @bytes: of each; 0 for a size that no cache of the device holds
 * Return: also -EBUSY if the buffers would leave a job too little memory.
 */
int mori_load_open(struct mori_load *load, enum mori_device_kind kind, int index, size_t bytes);
void mori_load_close(struct mori_load *load);

/* These two only enqueue. @terms is 1, or how many patterns, MORI_PATTERN_STRIDE apart, were added.
 */
int mori_load_fill(struct mori_load *load, char *to, size_t bytes, uint32_t seed);
int mori_load_compare(struct mori_load *load, const char *from, size_t bytes, uint32_t seed,
		      uint32_t terms);

/** mori_load_finish() - wait for the stream, and judge the comparisons since the last call */
int mori_load_finish(struct mori_load *load);

/** mori_load_measure() - time copies along @path, in launches of about @seconds */
int mori_load_measure(const struct mori_load_path *path, double seconds,
		      struct mori_load_rates *out);

/**
 * mori_load_sustain() - for about @seconds, write a new pattern, copy it and compare all of it
 * @rate: GB/s of those patterns. The path's receiver must be its sender.
 */
int mori_load_sustain(const struct mori_load_path *path, double seconds, double *rate);

#endif
