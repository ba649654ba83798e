#include "bench/io/endpoint.h"

#include <stdlib.h>

#include "bench/io/pattern.h"
#include "runtime/base/log.h"
#include "runtime/gpu/gpu.h"

#define BLOCK (1 << 20)
#define MARGIN 64
/* The caller's memory begins inside its allocation, as a pooled KV cache does. */
#define LEAD 4096

uint64_t mori_bench_side_extent(const struct mori_bench_io_shape *shape)
{
	return shape->stride * shape->batch + MARGIN;
}

/* Host memory is handed out before it exists, and using too much would get something killed. */
static int check_room(uint64_t size)
{
	struct mori_gpu *cpu;
	size_t available = SIZE_MAX;
	int err = mori_gpu_open(MORI_DEVICE_CPU, 0, &cpu);

	if (err)
		return err;
	mori_gpu_free_bytes(cpu, &available);
	mori_gpu_close(cpu);
	if (size > available)
		return mori_log_error(ENOMEM, "the buffer takes %llu MB and %zu MB are free",
				      (unsigned long long)size / 1000000, available / 1000000);
	return 0;
}

static int open_host_buffer(struct mori_bench_side *side, struct mori_bench_side_buffer *buffer,
			    bool own)
{
	int err = check_room(side->size);

	if (!err && own && posix_memalign(&buffer->allocation, LEAD, LEAD + side->size))
		err = mori_log_errno(ENOMEM, "allocate %llu bytes", (unsigned long long)side->size);
	if (err)
		return err;
	err = own ? mori_io_memory_register(side->engine, (char *)buffer->allocation + LEAD,
					    side->size, MORI_IO_HOST, &buffer->memory)
		  : mori_io_memory_alloc(side->engine, side->size, MORI_IO_HOST, &buffer->memory);
	if (!err)
		memset(mori_io_memory_start(buffer->memory), 0, side->size);
	return err;
}

static int open_gpu_buffer(struct mori_bench_side *side, struct mori_bench_side_buffer *buffer,
			   enum mori_device_kind kind, int index)
{
	int err = mori_gpu_open(kind, index, &buffer->gpu);

	if (!err)
		err = mori_gpu_alloc(buffer->gpu, MORI_GPU_MEMORY_DEVICE, LEAD + side->size,
				     &buffer->allocation);
	return err ? err
		   : mori_io_memory_register(side->engine, (char *)buffer->allocation + LEAD,
					     side->size, index, &buffer->memory);
}

int mori_bench_side_open(struct mori_bench_side *side, const char *key,
			 const struct mori_bench_io_end *end, uint64_t size)
{
	struct mori_io_config config = { .key = key,
					 .host = end->host,
					 .backends = end->backends,
					 .timeout_ms = end->timeout_ms,
					 .tuning = end->tuning };
	enum mori_device_kind kind =
		end->memory == MORI_BENCH_IO_CPU ? MORI_DEVICE_CPU : MORI_DEVICE_AUTO;
	int gpus = 0, err = mori_device_find(&kind, &gpus);
	int first_gpu = end->first_gpu < 0 ? gpus > 1 : end->first_gpu;

	if (!err && end->memory == MORI_BENCH_IO_GPU && kind == MORI_DEVICE_CPU)
		err = mori_log_error(ENODEV, "there is no GPU; use --mem-type cpu");
	if (err)
		return err;
	side->size = size;
	side->stage = malloc(2 * BLOCK);
	err = side->stage ? mori_io_engine_create(&config, &side->engine)
			  : mori_log_errno(ENOMEM, "allocate a block");
	while (!err && side->count < end->pairs) {
		int index = first_gpu + side->count;
		struct mori_bench_side_buffer *buffer = &side->buffers[side->count++];

		if (kind == MORI_DEVICE_CPU)
			err = open_host_buffer(side, buffer, end->own_memory);
		else
			err = open_gpu_buffer(side, buffer, kind,
					      end->first_gpu < 0 ? index % gpus : index);
	}
	return err;
}

void mori_bench_side_close(struct mori_bench_side *side)
{
	bool still_touched = mori_io_engine_destroy(side->engine);

	for (int i = 0; i < side->count && !still_touched; i++) {
		struct mori_bench_side_buffer *buffer = &side->buffers[i];

		if (buffer->gpu)
			mori_gpu_free(buffer->gpu, MORI_GPU_MEMORY_DEVICE, buffer->allocation);
		else
			free(buffer->allocation);
		mori_gpu_close(buffer->gpu);
	}
	free(side->stage);
}

static void invert(uint8_t *bytes, size_t size)
{
	uint64_t word;
	size_t at = 0;

	for (; size - at >= sizeof(word); at += sizeof(word)) {
		memcpy(&word, bytes + at, sizeof(word));
		word = ~word;
		memcpy(bytes + at, &word, sizeof(word));
	}
	for (; at < size; at++)
		bytes[at] = ~bytes[at];
}

static uint64_t seed_of(uint64_t seed, int buffer)
{
	return seed * MORI_BENCH_IO_MAX_PAIRS + buffer;
}

static int check_shape(const struct mori_bench_side *side, const struct mori_bench_io_shape *shape)
{
	if (!shape->size || shape->size > shape->stride || side->size < MARGIN ||
	    shape->batch > (side->size - MARGIN) / shape->stride)
		return mori_log_error(ERANGE, "the ranges do not fit the buffer");
	return 0;
}

int mori_bench_side_fill(struct mori_bench_side *side, const struct mori_bench_io_shape *shape,
			 uint64_t seed, bool source)
{
	uint64_t extent = mori_bench_side_extent(shape);
	int err = check_shape(side, shape);

	for (int i = 0; i < side->count; i++) {
		struct mori_gpu *gpu = side->buffers[i].gpu;
		uint8_t *start = mori_io_memory_start(side->buffers[i].memory);

		for (uint64_t at = 0; at < extent && !err; at += BLOCK) {
			size_t size = MIN(BLOCK, extent - at);
			uint8_t *block = gpu ? side->stage : start + at;

			mori_pattern_fill(block, at, size, seed_of(seed, i));
			if (!source)
				invert(block, size);
			if (gpu)
				err = mori_gpu_copy(gpu, start + at, block, size);
		}
	}
	return err;
}

static void expect(uint8_t *block, uint64_t position, size_t size,
		   const struct mori_bench_io_shape *shape, uint64_t seed)
{
	uint64_t end = position + size;

	mori_pattern_fill(block, position, size, seed);
	for (uint64_t i = MIN(position / shape->stride, shape->batch - 1); i < shape->batch; i++) {
		uint64_t gap = MAX(i * shape->stride + shape->size, position);
		uint64_t gap_end = i + 1 < shape->batch ? MIN((i + 1) * shape->stride, end) : end;

		if (gap >= end)
			break;
		if (gap < gap_end)
			invert(block + (gap - position), gap_end - gap);
	}
}

int mori_bench_side_verify(struct mori_bench_side *side, const struct mori_bench_io_shape *shape,
			   uint64_t seed, char *wrong, size_t wrong_size)
{
	uint8_t *expected = side->stage + BLOCK;
	uint64_t extent = mori_bench_side_extent(shape);
	int err = check_shape(side, shape);

	wrong[0] = '\0';
	for (int i = 0; i < side->count; i++) {
		struct mori_gpu *gpu = side->buffers[i].gpu;
		uint8_t *start = mori_io_memory_start(side->buffers[i].memory);

		for (uint64_t at = 0; at < extent && !err; at += BLOCK) {
			size_t size = MIN(BLOCK, extent - at), miss = 0;
			const uint8_t *block = gpu ? side->stage : start + at;

			if (gpu)
				err = mori_gpu_copy(gpu, side->stage, start + at, size);
			expect(expected, at, size, shape, seed_of(seed, i));
			if (err || !memcmp(block, expected, size))
				continue;
			while (miss < size - 1 && block[miss] == expected[miss])
				miss++;
			snprintf(wrong, wrong_size, "byte %llu of buffer %d is 0x%02x, not 0x%02x",
				 (unsigned long long)at + miss, i, block[miss], expected[miss]);
			return 0;
		}
	}
	return err;
}
