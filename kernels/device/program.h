/* A set of kernels, compiled for every target of the build. */
#ifndef MORI_KERNELS_DEVICE_PROGRAM_H
#define MORI_KERNELS_DEVICE_PROGRAM_H

#include <stddef.h>

#define MORI_MAX_THREADS 1024
/* A block's shared memory: what every GPU gives without being asked for more. */
#define MORI_SHARED_BYTES 49152

struct mori_program_image {
	const char *target; /* such as gfx942 or sm_80 */
	const char *bytes;  /* an ELF code object, or PTX text */
};

/* Where a thread is in its launch. */
struct mori_thread {
	unsigned index, threads; /* in its block */
	unsigned block, blocks;
};

struct mori_cpu_kernel {
	const char *name;
	size_t args_size;
	void (*run)(const void *args, struct mori_thread self, void *shared);
};

enum mori_cpu_level {
	MORI_CPU_BASELINE,
	MORI_CPU_AVX2,
	MORI_CPU_AVX512,
	MORI_CPU_LEVELS
};

/* Each list ends with a row of zeros. A level that was not built is NULL. */
struct mori_program {
	const struct mori_program_image *images;
	const struct mori_cpu_kernel *cpu[MORI_CPU_LEVELS];
};

#endif
