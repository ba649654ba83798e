/* The engine and buffers of the initiator or of the target. */
#ifndef MORI_BENCH_IO_ENDPOINT_H
#define MORI_BENCH_IO_ENDPOINT_H

#include "bench/io/bench.h"

struct mori_bench_endpoint_buffer {
	struct mori_gpu *gpu; /* NULL for host memory */
	void *allocation;     /* NULL for the engine's */
	struct mori_io_memory *memory;
};

/* Starts zeroed. */
struct mori_bench_endpoint {
	struct mori_io_engine *engine;
	struct mori_bench_endpoint_buffer buffers[MORI_BENCH_IO_MAX_PAIRS];
	int count;
	uint64_t size;
	uint8_t *stage; /* two blocks: bytes as they are, and as they should be */
};

/* The bytes that a shape covers, and a margin after them that no transfer may change. */
uint64_t mori_bench_endpoint_extent(const struct mori_bench_io_shape *shape);

int mori_bench_endpoint_open(struct mori_bench_endpoint *endpoint, const char *key,
			     const struct mori_bench_io_settings *settings, uint64_t size);
void mori_bench_endpoint_close(struct mori_bench_endpoint *endpoint);

/* A source gets the pattern of @seed, and a destination its opposite, bit for bit. */
int mori_bench_endpoint_fill(struct mori_bench_endpoint *endpoint,
			     const struct mori_bench_io_shape *shape, uint64_t seed, bool source);

/* Whether a destination has the pattern in the ranges alone; @wrong gets "" or the first miss. */
int mori_bench_endpoint_verify(struct mori_bench_endpoint *endpoint,
			       const struct mori_bench_io_shape *shape, uint64_t seed, char *wrong,
			       size_t wrong_size);

#endif
