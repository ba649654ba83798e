/* The engine on a real GPU, against plain copies on the host. Skipped where there is none. */
#include "runtime/gpu/gpu.h"
#include "tests/io/engines.h"

#define LARGE (64 << 20)
#define MOST_RANGES 32768

static struct mori_gpu *gpu;

static void open_gpu_endpoint(struct endpoint *endpoint, const char *key, unsigned int backends)
{
	struct mori_io_config config = { key, "127.0.0.1", .backends = backends };

	assert_int_equal(mori_io_engine_create(&config, &endpoint->engine), 0);
	mori_io_engine_describe(endpoint->engine, &endpoint->self);
	assert_int_equal(mori_io_memory_alloc(endpoint->engine, LARGE, 0, &endpoint->memory), 0);
	mori_io_memory_describe(endpoint->memory, &endpoint->desc);
	endpoint->bytes = malloc(LARGE);
}

static void fill(struct endpoint *endpoint, uint64_t seed)
{
	mori_pattern_fill(endpoint->bytes, 0, LARGE, seed);
	assert_int_equal(
		mori_gpu_copy(gpu, mori_io_memory_start(endpoint->memory), endpoint->bytes, LARGE),
		0);
}

static void compare(struct endpoint *endpoint)
{
	uint8_t *found = malloc(LARGE);

	assert_int_equal(mori_gpu_copy(gpu, found, mori_io_memory_start(endpoint->memory), LARGE),
			 0);
	assert_int_equal(memcmp(found, endpoint->bytes, LARGE), 0);
	free(found);
}

static void scatter(struct endpoint *a, struct endpoint *b, enum mori_io_op op, size_t count)
{
	static struct mori_io_range ranges[MOST_RANGES];
	size_t cell = LARGE / count;
	unsigned int seed = count;

	fill(a, count);
	fill(b, count + 1);
	for (size_t i = 0; i < count; i++) {
		size_t size = rand_r(&seed) % cell;
		size_t local = i * cell + rand_r(&seed) % (cell - size);
		size_t remote = (i * 7 + 3) % count * cell + rand_r(&seed) % (cell - size);

		ranges[i] = (struct mori_io_range){ local, remote, size };
		if (op == MORI_IO_WRITE)
			memcpy(b->bytes + remote, a->bytes + local, size);
		else
			memcpy(a->bytes + local, b->bytes + remote, size);
	}
	assert_int_equal(finish(start(a, b, (struct mori_io_request){ op, ranges, count })), 0);
	compare(a);
	compare(b);
}

TEST(ranges_of_any_size_and_alignment_land_on_a_gpu)
{
	enum mori_device_kind kind = MORI_DEVICE_AUTO;
	struct endpoint a, b;
	int count;

	assert_int_equal(mori_device_find(&kind, &count), 0);
	if (kind == MORI_DEVICE_CPU)
		skip();
	assert_int_equal(mori_gpu_open(kind, 0, &gpu), 0);
	for (int tcp = 0; tcp < 2; tcp++) {
		open_gpu_endpoint(&a, "a", tcp ? MORI_IO_TCP : MORI_IO_LOCAL);
		open_gpu_endpoint(&b, "b", tcp ? MORI_IO_TCP : MORI_IO_LOCAL);
		assert_int_equal(mori_io_peer_add(a.engine, &b.self), 0);
		assert_string_equal(method_of(&a, &b), tcp ? "TCP" : "GPU copy in one process");
		for (size_t ranges = 1; ranges <= (tcp ? 512 : MOST_RANGES); ranges *= 8) {
			scatter(&a, &b, MORI_IO_WRITE, ranges);
			scatter(&a, &b, MORI_IO_READ, ranges);
		}
		close_endpoints(&a, &b);
		free(a.bytes);
		free(b.bytes);
	}
	mori_gpu_close(gpu);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(ranges_of_any_size_and_alignment_land_on_a_gpu),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
