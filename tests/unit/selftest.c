#include "bench/selftest/selftest.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>

#include "kernels/tools/litmus.h"
#include "runtime/gpu/gpu.h"
#include "runtime/shmem/shmem.h"
#include "tests/unit/unit.h"

#define SECONDS 120

static struct mori_shmem *join(struct mori_shmem_id id, int rank)
{
	struct mori_shmem_config config = {
		sizeof(config), id, rank, 2, MORI_DEVICE_CPU, 0, MORI_SELFTEST_HEAP_BYTES, SECONDS
	};
	struct mori_shmem *shmem = NULL;

	mori_shmem_init(&config, &shmem);
	return shmem;
}

/* Rank 1 raises the flag for every round, and sends nothing. */
static void *flag_without_data(void *id)
{
	struct mori_shmem *shmem = join(*(struct mori_shmem_id *)id, 1);
	struct mori_litmus *state;

	if (shmem && !mori_shmem_malloc(shmem, sizeof(*state), 0, (void **)&state) &&
	    !mori_shmem_host_barrier(shmem))
		mori_shmem_atomic(shmem, &state->flag, MORI_SHMEM_SET, UINT32_MAX, 0, NULL, 0,
				  NULL);
	mori_shmem_finalize(shmem);
	return NULL;
}

TEST(a_flag_before_its_data_is_caught)
{
	struct mori_selftest selftest = { .ranks_per_node = 2, .seconds = SECONDS };
	struct mori_rendezvous rendezvous;
	struct mori_shmem_id id;
	pthread_t other;

	assert_int_equal(mori_rendezvous_create(true, &rendezvous), 0);
	id = mori_shmem_id_of(&rendezvous);
	assert_int_equal(pthread_create(&other, NULL, flag_without_data, &id), 0);
	selftest.shmem = join(id, 0);
	assert_non_null(selftest.shmem);
	assert_int_equal(mori_gpu_open(MORI_DEVICE_CPU, 0, &selftest.gpu), 0);
	assert_int_equal(mori_selftest_ordering(&selftest), -EILSEQ);
	assert_contains(mori_last_error(), "102400 words from rank 1 were not there");
	mori_shmem_finalize(selftest.shmem);
	mori_gpu_close(selftest.gpu);
	pthread_join(other, NULL);
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(a_flag_before_its_data_is_caught) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
