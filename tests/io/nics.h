/* Two engines on the stand-in NICs, for one cmocka program. */
#ifndef MORI_TESTS_IO_NICS_H
#define MORI_TESTS_IO_NICS_H

#include "tests/io/engines.h"
#include "tests/io/verbs_standin.h"

#define POOL_SIZE (3 * SIZE)

static const struct mori_io_config rdma = { .backends = MORI_IO_RDMA };
static struct endpoint a, b;
static char *pool;

static int set_up(void **state MORI_UNUSED)
{
	standin_reset();
	standin.gpu_start = pool = calloc(1, POOL_SIZE);
	standin.gpu_end = pool + POOL_SIZE;
	return 0;
}

static int tear_down(void **state MORI_UNUSED)
{
	unsetenv("MORI_ENABLE_DMABUF_REG");
	free(pool);
	assert_int_equal(standin.violations, 0);
	assert_int_equal(standin.mrs, 0);
	return 0;
}

static uint64_t bytes_on(int nic)
{
	struct mori_io_nic_stats stats;

	assert_int_equal(mori_io_engine_nic_stats(a.engine, nic, &stats), 0);
	return stats.bytes;
}

static void give_slice(struct endpoint *endpoint, size_t offset)
{
	endpoint->bytes = (uint8_t *)pool + offset;
	mori_pattern_fill(endpoint->bytes, 0, SIZE, offset);
	assert_int_equal(mori_io_memory_register(endpoint->engine, endpoint->bytes, SIZE, 0,
						 &endpoint->memory),
			 0);
	mori_io_memory_describe(endpoint->memory, &endpoint->desc);
}

/* Both memories lie at odd places inside one allocation of the GPU. */
static void open_gpu_ends(void)
{
	open_endpoints(&a, &b, rdma, MORI_IO_HOST);
	give_slice(&a, 4096 + 256);
	give_slice(&b, SIZE + 70001);
}

#define WITH_NICS(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

#endif
