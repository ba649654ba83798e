/* Registering host and GPU memory through the real verbs code, on strict stand-in NICs. */
#include <infiniband/verbs.h>

#include "runtime/gpu/gpu.h"
#include "runtime/net/gpu_mr.h"
#include "tests/io/nics.h"

TEST(mrs_shrink_until_the_nic_takes_them_and_the_ends_may_differ)
{
	standin.true_mr_size = 1 << 20;
	open_endpoints(&a, &b, rdma, MORI_IO_HOST);
	standin.true_mr_size = 3 << 20;
	give_memory(&b, MORI_IO_HOST, 3);
	scatter_both_ways(&a, &b);
	close_endpoints(&a, &b);
}

TEST(gpu_memory_takes_peer_memory_and_the_nearest_nic)
{
	open_gpu_ends();
	assert_string_equal(method_of(&a, &b), "RDMA with peer memory");
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	assert_int_equal(bytes_on(STANDIN_GPU_NIC), SIZE);
	assert_int_equal(standin.dmabuf_mrs, 0);
	close_endpoints(&a, &b);
}

TEST(without_peer_memory_each_part_is_a_dmabuf_at_its_own_offset)
{
	standin.no_peer_memory = true;
	standin.advertised_mr_size = 1 << 20;
	open_gpu_ends();
	assert_string_equal(method_of(&a, &b), "RDMA with dma-buf");
	assert_int_equal(standin.dmabuf_mrs, 2 * 4);
	scatter_both_ways(&a, &b);
	close_endpoints(&a, &b);
}

TEST(dmabuf_comes_first_on_request_and_peer_memory_if_it_then_fails)
{
	setenv("MORI_ENABLE_DMABUF_REG", "1", 1);
	open_gpu_ends();
	assert_string_equal(method_of(&a, &b), "RDMA with dma-buf");
	standin.no_dmabuf = true;
	give_slice(&a, 512);
	assert_string_equal(method_of(&a, &b), "RDMA with peer memory");
	close_endpoints(&a, &b);
}

TEST(gpu_memory_that_no_nic_takes_is_an_error_with_both_reasons)
{
	struct mori_io_config all = { 0 };

	standin.no_peer_memory = standin.no_export = true;
	open_engine(&a, "a", all);
	assert_int_equal(mori_io_memory_register(a.engine, pool, SIZE, 0, &a.memory), -EINVAL);
	assert_contains(mori_last_error(), "the kind of memory matters");
	assert_contains(mori_last_error(), "the NIC refuses peer memory");
	assert_contains(mori_last_error(), "the GPU's driver does not export dma-buf");
	assert_int_equal(mori_io_engine_destroy(a.engine), 0);
}

static void assert_diagnosis(enum mori_net_cause cause, const char *words)
{
	struct mori_net_mr_config config = { pool + 4096, SIZE, .readable = true };
	struct mori_nic nic = { "nic0", .port = 1 };
	char sentence[MORI_NET_DIAGNOSIS_SIZE];
	struct mori_net_device *device;

	assert_int_equal(mori_gpu_open(MORI_DEVICE_CPU, 0, &config.gpu), 0);
	assert_int_equal(mori_net_open_verbs(&nic, &(struct mori_net_path){ 0 }, &device), 0);
	assert_int_equal(mori_net_mr_diagnose(device, &config, MORI_NET_GPU_PEER_MEMORY, sentence),
			 cause);
	assert_contains(sentence, words);
	mori_net_close(device);
	mori_gpu_close(config.gpu);
}

TEST(a_failed_registration_names_the_one_thing_that_matters)
{
	assert_diagnosis(MORI_NET_CAUSE_NONE, "registers");
	standin.true_mr_size = 3 << 19;
	assert_diagnosis(MORI_NET_CAUSE_SIZE, "1048576 bytes register and 2097152 do not");
	standin.true_mr_size = UINT64_MAX;
	standin.refused_access = IBV_ACCESS_RELAXED_ORDERING;
	assert_diagnosis(MORI_NET_CAUSE_ACCESS, "without relaxed ordering");
	standin.refused_access = IBV_ACCESS_REMOTE_READ;
	assert_diagnosis(MORI_NET_CAUSE_ACCESS, "without remote read");
	standin.refused_access = 0;
	standin.no_peer_memory = true;
	assert_diagnosis(MORI_NET_CAUSE_METHOD, "but dma-buf works");
	standin.no_dmabuf = true;
	assert_diagnosis(MORI_NET_CAUSE_MEMORY, "host memory registers");
	standin.nothing_registers = true;
	assert_diagnosis(MORI_NET_CAUSE_DEVICE, "not even a page");
}

TEST(an_old_kernel_gets_ibv_fork_init_or_no_rdma)
{
	struct mori_io_config config = { "a", "127.0.0.1", .backends = MORI_IO_RDMA };

	standin.fork_unsafe = standin.fork_init_is_late = true;
	assert_int_not_equal(mori_io_engine_create(&config, &a.engine), 0);
	assert_contains(mori_last_error(), "set RDMAV_FORK_SAFE=1");
	standin.fork_init_is_late = false;
	open_endpoints(&a, &b, rdma, MORI_IO_HOST);
	assert_false(standin.fork_unsafe);
	close_endpoints(&a, &b);
}

#define PAGES (SIZE / 4096)

TEST(a_gpus_memory_takes_no_other_nics_page_table)
{
	open_endpoints(&a, &b, rdma, 0);
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	for (int nic = 0; nic < STANDIN_NICS; nic++)
		assert_int_equal(standin.pages[nic] / PAGES, nic == STANDIN_GPU_NIC ? 2 : 0);
	close_endpoints(&a, &b);
}

TEST(a_full_page_table_on_the_nearest_nic_is_an_error_that_names_it)
{
	standin.page_table_entries = 3 * PAGES - PAGES / 8;
	open_endpoints(&a, &b, rdma, 0);
	assert_int_equal(mori_io_memory_register(a.engine, pool, SIZE, 0, &a.memory), -EINVAL);
	assert_contains(mori_last_error(), "nic2: cannot register");
	assert_contains(mori_last_error(), "the total matters");
	assert_contains(mori_last_error(), "huge pages");
	close_endpoints(&a, &b);
}

TEST(a_failover_passes_over_nics_whose_page_tables_are_full)
{
	standin.page_table_entries = 4 * PAGES;
	open_endpoints(&a, &b, rdma, 0);
	/* Of the next NICs, one has no room, and one has room for only one engine's memory. */
	standin.pages[3] += 3 * PAGES;
	standin.pages[0] += 2 * PAGES;
	standin.cut = 1 << STANDIN_GPU_NIC;
	scatter_both_ways(&a, &b);
	assert_contains(fallback, "cannot register");
	assert_true(bytes_on(1) > 0);
	close_endpoints(&a, &b);
}

TEST(large_host_memory_stays_on_one_pensando_nic_and_says_so)
{
	size_t size = 300 << 20;
	int full = 0;

	open_endpoints(&a, &b, rdma, MORI_IO_HOST);
	assert_int_equal(mori_io_memory_alloc(b.engine, size, MORI_IO_HOST, &b.memory), 0);
	mori_io_memory_describe(b.memory, &b.desc);
	b.bytes = mori_io_memory_start(b.memory);
	move_and_compare(&a, &b, whole(MORI_IO_WRITE));
	assert_contains(fallback, "MORI_IO_NUM_NICS_PER_TRANSFER");
	for (int nic = 0; nic < STANDIN_NICS; nic++)
		full += standin.pages[nic] >= size / 4096;
	assert_int_equal(full, 1);
	close_endpoints(&a, &b);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		WITH_NICS(mrs_shrink_until_the_nic_takes_them_and_the_ends_may_differ),
		WITH_NICS(gpu_memory_takes_peer_memory_and_the_nearest_nic),
		WITH_NICS(without_peer_memory_each_part_is_a_dmabuf_at_its_own_offset),
		WITH_NICS(dmabuf_comes_first_on_request_and_peer_memory_if_it_then_fails),
		WITH_NICS(gpu_memory_that_no_nic_takes_is_an_error_with_both_reasons),
		WITH_NICS(a_failed_registration_names_the_one_thing_that_matters),
		WITH_NICS(an_old_kernel_gets_ibv_fork_init_or_no_rdma),
		WITH_NICS(a_gpus_memory_takes_no_other_nics_page_table),
		WITH_NICS(a_full_page_table_on_the_nearest_nic_is_an_error_that_names_it),
		WITH_NICS(a_failover_passes_over_nics_whose_page_tables_are_full),
		WITH_NICS(large_host_memory_stays_on_one_pensando_nic_and_says_so),
	};

	mori_log_set_level(MORI_LOG_OFF);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
