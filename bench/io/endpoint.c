#include "bench/io/endpoint.h"

#include <stdlib.h>

#include "bench/io/pattern.h"
#include "runtime/base/log.h"
#include "runtime/gpu/gpu.h"

#define BLOCK (1 << 20)
#define MARGIN 64
/* An application's memory begins inside its allocation, as a pooled KV cache does. */
#define LEAD 4096

uint64_t mori_bench_endpoint_extent(const struct mori_bench_io_shape *shape)
{
	return shape->stride * shape->batch + MARGIN;
}

/* Host memory is handed out before it exists, and using too much would get something killed. */
static int check_free_memory(uint64_t size)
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

static int open_host_buffer(struct mori_bench_endpoint *endpoint,
			    struct mori_bench_endpoint_buffer *buffer, bool own)
{
	int err = check_free_memory(endpoint->size);

	if (!err && own && posix_memalign(&buffer->allocation, LEAD, LEAD + endpoint->size))
		err = mori_log_errno(ENOMEM, "allocate %llu bytes",
				     (unsigned long long)endpoint->size);
	if (err)
		return err;
	err = own ? mori_io_memory_register(endpoint->engine, (char *)buffer->allocation + LEAD,
					    endpoint->size, MORI_IO_HOST, &buffer->memory)
		  : mori_io_memory_alloc(endpoint->engine, endpoint->size, MORI_IO_HOST,
					 &buffer->memory);
	if (!err)
		memset(mori_io_memory_start(buffer->memory), 0, endpoint->size);
	return err;
}

static int open_gpu_buffer(struct mori_bench_endpoint *endpoint,
			   struct mori_bench_endpoint_buffer *buffer, enum mori_device_kind kind,
			   int index)
{
	int err = mori_gpu_open(kind, index, &buffer->gpu);

	if (!err)
		err = mori_gpu_alloc(buffer->gpu, MORI_GPU_MEMORY_DEVICE, LEAD + endpoint->size,
				     &buffer->allocation);
	return err ? err
		   : mori_io_memory_register(endpoint->engine, (char *)buffer->allocation + LEAD,
					     endpoint->size, index, &buffer->memory);
}

int mori_bench_endpoint_open(struct mori_bench_endpoint *endpoint, const char *key,
			     const struct mori_bench_io_settings *settings, uint64_t size)
{
	struct mori_io_config config = { .key = key,
					 .host = settings->host,
					 .backends = settings->backends,
					 .timeout_ms = settings->timeout_ms,
					 .tuning = settings->tuning };
	enum mori_device_kind kind =
		settings->memory == MORI_BENCH_IO_CPU ? MORI_DEVICE_CPU : MORI_DEVICE_AUTO;
	int gpus = 0, err = mori_device_find(&kind, &gpus);
	int first_gpu = settings->first_gpu < 0 ? gpus > 1 : settings->first_gpu;

	if (!err && settings->memory == MORI_BENCH_IO_GPU && kind == MORI_DEVICE_CPU)
		err = mori_log_error(ENODEV, "there is no GPU; use --mem-type cpu");
	if (err)
		return err;
	endpoint->size = size;
	endpoint->stage = malloc(2 * BLOCK);
	err = endpoint->stage ? mori_io_engine_create(&config, &endpoint->engine)
			      : mori_log_errno(ENOMEM, "allocate a block");
	while (!err && endpoint->count < settings->pairs) {
		int index = first_gpu + endpoint->count;
		struct mori_bench_endpoint_buffer *buffer = &endpoint->buffers[endpoint->count++];

		if (kind == MORI_DEVICE_CPU)
			err = open_host_buffer(endpoint, buffer, settings->own_memory);
		else
			err = open_gpu_buffer(endpoint, buffer, kind,
					      settings->first_gpu < 0 ? index % gpus : index);
	}
	return err;
}

void mori_bench_endpoint_close(struct mori_bench_endpoint *endpoint)
{
	bool still_in_use = mori_io_engine_destroy(endpoint->engine);

	for (int i = 0; i < endpoint->count && !still_in_use; i++) {
		struct mori_bench_endpoint_buffer *buffer = &endpoint->buffers[i];

		if (buffer->gpu)
			mori_gpu_free(buffer->gpu, MORI_GPU_MEMORY_DEVICE, buffer->allocation);
		else
			free(buffer->allocation);
		mori_gpu_close(buffer->gpu);
	}
	free(endpoint->stage);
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

static int check_shape(const struct mori_bench_endpoint *endpoint,
		       const struct mori_bench_io_shape *shape)
{
	if (!shape->size || shape->size > shape->stride || endpoint->size < MARGIN ||
	    shape->batch > (endpoint->size - MARGIN) / shape->stride)
		return mori_log_error(ERANGE, "the ranges do not fit the buffer");
	return 0;
}

int mori_bench_endpoint_fill(struct mori_bench_endpoint *endpoint,
			     const struct mori_bench_io_shape *shape, uint64_t seed, bool source)
{
	uint64_t extent = mori_bench_endpoint_extent(shape);
	int err = check_shape(endpoint, shape);

	for (int i = 0; i < endpoint->count; i++) {
		struct mori_gpu *gpu = endpoint->buffers[i].gpu;
		uint8_t *start = mori_io_memory_start(endpoint->buffers[i].memory);

		for (uint64_t at = 0; at < extent && !err; at += BLOCK) {
			size_t size = MIN(BLOCK, extent - at);
			uint8_t *block = gpu ? endpoint->stage : start + at;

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

int mori_bench_endpoint_verify(struct mori_bench_endpoint *endpoint,
			       const struct mori_bench_io_shape *shape, uint64_t seed, char *wrong,
			       size_t wrong_size)
{
	uint8_t *expected = endpoint->stage + BLOCK;
	uint64_t extent = mori_bench_endpoint_extent(shape);
	int err = check_shape(endpoint, shape);

	wrong[0] = '\0';
	for (int i = 0; i < endpoint->count; i++) {
		struct mori_gpu *gpu = endpoint->buffers[i].gpu;
		uint8_t *start = mori_io_memory_start(endpoint->buffers[i].memory);

		for (uint64_t at = 0; at < extent && !err; at += BLOCK) {
			size_t size = MIN(BLOCK, extent - at), miss = 0;
			const uint8_t *block = gpu ? endpoint->stage : start + at;

			if (gpu)
				err = mori_gpu_copy(gpu, endpoint->stage, start + at, size);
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
