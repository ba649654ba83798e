/* Symmetric memory, from the host and from a kernel. */
#include <math.h>

#include "bench/ep/numbers.h"
#include "tests/ep/harness.h"
#include "tests/ep/kernels.h"

#define RANKS 3
#define HEAP_BYTES (4 << 20)

extern const struct mori_program test_program;

static void on_ranks(int ranks, double timeout, void (*work)(struct mori_ep_member *member))
{
	struct mori_ep_team *team = test_start(ranks, HEAP_BYTES, timeout);

	test_each(team, work);
	test_stop(team);
}

static void *symmetric(struct mori_ep_member *member, size_t bytes)
{
	void *pointer = NULL;

	OK(mori_shmem_malloc(member->shmem, bytes, 0, &pointer));
	return pointer;
}

static void synchronize_all(struct mori_ep_member *member)
{
	OK(mori_shmem_barrier(member->shmem, member->stream));
	OK(mori_shmem_synchronize(member->shmem, member->stream));
}

static void allocate(struct mori_ep_member *member)
{
	struct mori_shmem *shmem = member->shmem;
	char *first = symmetric(member, 1), *second = symmetric(member, 1 << 20), *all[RANKS];
	void *aligned;

	EQUAL(second - first, 256);
	OK(mori_shmem_host_gather(shmem, &second, sizeof(second), all));
	for (int peer = 0; peer < RANKS; peer++)
		CHECK(mori_shmem_peer_pointer(shmem, second + 5, peer) == all[peer] + 5);
	CHECK(!mori_shmem_peer_pointer(shmem, second, RANKS) &&
	      !mori_shmem_peer_pointer(shmem, all, 0));
	REFUSED(mori_shmem_malloc(shmem, 3 << 20, 0, &aligned), ENOMEM,
		"raise MORI_SHMEM_HEAP_SIZE");
	REFUSED(mori_shmem_malloc(shmem, SIZE_MAX, 0, &aligned), ENOMEM, "no room");
	REFUSED(mori_shmem_malloc(shmem, 8 + member->rank, 0, &aligned), EINVAL, "allocates");
	REFUSED(mori_shmem_malloc(shmem, 8, member->rank == 1 ? 48 : 0, &aligned), EINVAL,
		"the alignment is 48");
	OK(mori_shmem_free(shmem, second));
	REFUSED(mori_shmem_free(shmem, second), EINVAL, "already free");
	OK(mori_shmem_malloc(shmem, 3 << 20, 65536, &aligned));
	EQUAL((char *)aligned - first, 65536 - 4096);
	CHECK(symmetric(member, 1000) == second);
	if (member->rank == 2)
		OK(mori_shmem_free(shmem, first));
	REFUSED(mori_shmem_malloc(shmem, 8, 0, &aligned), EINVAL, "not freed or aligned alike");
}

static void allocations_are_symmetric(void)
{
	on_ranks(RANKS, 0, allocate);
}

static void exchange(struct mori_ep_member *member)
{
	static const size_t sizes[] = { 0, 1, 4099, 200000 };
	int next = (member->rank + 1) % RANKS, previous = (member->rank + RANKS - 1) % RANKS;
	uint8_t *inbox = symmetric(member, 200003), *source = test_array(member->gpu, NULL, 200000),
		*back = test_array(member->gpu, NULL, 200000);
	uint8_t *bytes = test_read(member->gpu, source, 200000);
	uint64_t *signal = symmetric(member, 8);

	for (size_t i = 0; i < 2 * ARRAY_SIZE(sizes); i++) {
		size_t size = sizes[i / 2];
		uint8_t *to = inbox + i % 2 * 3, *seen;

		for (size_t at = 0; at < size; at++)
			bytes[at] = mori_ep_mix(member->rank, i + at);
		OK(mori_gpu_copy(member->gpu, source, bytes, size));
		if (i % 2) {
			OK(mori_shmem_put(member->shmem, to, source, size, next, member->stream));
			OK(mori_shmem_fence(member->shmem, member->stream));
			OK(mori_shmem_atomic(member->shmem, signal, MORI_SHMEM_ADD, 1, 0, NULL,
					     next, member->stream));
		} else {
			OK(mori_shmem_put_signal(member->shmem, to, source, size, signal,
						 MORI_SHMEM_SET, i + 1, next, member->stream));
		}
		OK(mori_shmem_quiet(member->shmem, member->stream));
		OK(mori_shmem_get(member->shmem, back, to, size, next, member->stream));
		OK(mori_shmem_wait(member->shmem, signal, MORI_SHMEM_EQ, i + 1, member->stream));
		OK(mori_shmem_synchronize(member->shmem, member->stream));
		seen = test_read(member->gpu, to, size);
		for (size_t at = 0; at < size; at++)
			EQUAL(seen[at], (uint8_t)mori_ep_mix(previous, i + at));
		CHECK(!memcmp(test_read(member->gpu, back, size), bytes, size));
		synchronize_all(member);
	}
	REFUSED(mori_shmem_put(member->shmem, source, source, 8, next, NULL), EFAULT,
		"not in the symmetric heap");
	REFUSED(mori_shmem_get(member->shmem, back, inbox, HEAP_BYTES, next, NULL), EFAULT,
		"not in the symmetric heap");
	REFUSED(mori_shmem_put(member->shmem, inbox, source, 8, RANKS, NULL), EINVAL,
		"no rank 3 of 3");
	REFUSED(mori_shmem_wait(member->shmem, (uint64_t *)(inbox + 4), MORI_SHMEM_EQ, 0, NULL),
		EINVAL, "not aligned");
}

static void puts_gets_and_signals_arrive(void)
{
	on_ranks(RANKS, 0, exchange);
}

static void change_words(struct mori_ep_member *member)
{
	static const struct {
		enum mori_shmem_op op;
		uint64_t value, expected, old;
	} steps[] = {
		{ MORI_SHMEM_SET, UINT64_C(12) << 32, 0, 0 },
		{ MORI_SHMEM_ADD, 7, 0, UINT64_C(12) << 32 },
		{ MORI_SHMEM_AND, 6, 0, (UINT64_C(12) << 32) + 7 },
		{ MORI_SHMEM_OR, 10, 0, 6 },
		{ MORI_SHMEM_XOR, 5, 0, 14 },
		{ MORI_SHMEM_COMPARE_SWAP, 1, 12, 11 },
		{ MORI_SHMEM_COMPARE_SWAP, 20, 11, 11 },
		{ MORI_SHMEM_FETCH, 99, 0, 20 },
	};
	static const uint64_t passing[] = {
		[MORI_SHMEM_EQ] = 20, [MORI_SHMEM_NE] = 21, [MORI_SHMEM_GT] = 19,
		[MORI_SHMEM_GE] = 20, [MORI_SHMEM_LT] = 21, [MORI_SHMEM_LE] = 20
	};
	uint64_t *word = symmetric(member, 8), *old = test_array(member->gpu, NULL, sizeof(steps)),
		 *seen;

	for (size_t i = 0; i < ARRAY_SIZE(steps); i++)
		OK(mori_shmem_atomic(member->shmem, word, steps[i].op, steps[i].value,
				     steps[i].expected, &old[i], !member->rank, member->stream));
	synchronize_all(member);
	for (size_t i = 0; i < ARRAY_SIZE(passing); i++)
		OK(mori_shmem_wait(member->shmem, word, i, passing[i], member->stream));
	OK(mori_shmem_synchronize(member->shmem, member->stream));
	seen = test_read(member->gpu, old, ARRAY_SIZE(steps) * 8);
	for (size_t i = 0; i < ARRAY_SIZE(steps); i++)
		EQUAL(seen[i], steps[i].old);
}

static void atomics_give_the_old_value(void)
{
	on_ranks(2, 0, change_words);
}

static float term(enum mori_dtype dtype, int rank, size_t index)
{
	return mori_reference_decode(
		dtype, mori_reference_encode(dtype, (int16_t)mori_ep_mix(rank, index) / 77.0f));
}

static void reduce(struct mori_ep_member *member)
{
	static const size_t counts[] = { 0, 1, 777, 40001 };
	char *first = symmetric(member, 1 << 18), *second = symmetric(member, 1 << 18);
	char *host = test_read(member->gpu, first, 1 << 18);

	for (size_t i = 0; i < 3 * ARRAY_SIZE(counts); i++) {
		enum mori_dtype dtype = MORI_DTYPE_F32 + i % 3;
		size_t count = counts[i / 3], size = mori_dtype_bytes(dtype, 1);
		char *in = first + (i % 4 == 2) * size, *out = i % 2 ? in : second;

		for (size_t at = 0; at < count; at++)
			memcpy(host + at * size,
			       &(uint32_t){ mori_reference_encode(dtype,
								  term(dtype, member->rank, at)) },
			       size);
		OK(mori_gpu_copy(member->gpu, in, host, count * size));
		OK(mori_shmem_all_reduce(member->shmem, out, in, count, dtype, member->stream));
		OK(mori_shmem_synchronize(member->shmem, member->stream));
		OK(mori_gpu_copy(member->gpu, host, out, count * size));
		for (size_t at = 0; at < count; at++)
			EQUAL(mori_reference_code(host, size, at),
			      mori_reference_encode(dtype, term(dtype, 0, at) + term(dtype, 1, at) +
								   term(dtype, 2, at)));
	}
	REFUSED(mori_shmem_all_reduce(member->shmem, first + 4, first, 8, MORI_DTYPE_F32, NULL),
		EINVAL, "overlap");
	REFUSED(mori_shmem_all_reduce(member->shmem, first, first, 8, MORI_DTYPE_FP4, NULL), EINVAL,
		"not fp4");
	OK(mori_shmem_all_reduce(member->shmem, second, first, 8 + member->rank, MORI_DTYPE_F32,
				 member->stream));
	REFUSED(mori_shmem_synchronize(member->shmem, member->stream), EINVAL, "all-reduce start");
	CHECK(isnan(*(float *)test_read(member->gpu, second + 28, 4)));
}

static void all_reduce_adds_in_order_of_rank(void)
{
	on_ranks(RANKS, 0, reduce);
}

static void run_ring(struct mori_ep_member *member)
{
	struct ring_launch launch = { mori_shmem_device_view(member->shmem),
				      symmetric(member, sizeof(struct ring)),
				      test_device == MORI_DEVICE_CPU ? 9 : 900 };
	int threads = MIN(256, mori_gpu_info(member->gpu)->max_threads);
	struct mori_gpu_kernel kernel;
	const struct ring *ring;
	void *module;

	OK(mori_gpu_module_load(member->gpu, &test_program, &module));
	OK(mori_gpu_kernel_find(member->gpu, module, "test_k_ring", &kernel));

	OK(mori_shmem_host_barrier(member->shmem));
	OK(mori_gpu_launch(member->gpu, &kernel, 1, threads, &launch, member->stream));
	test_launched(member);
	synchronize_all(member);
	ring = test_read(member->gpu, launch.ring, sizeof(*ring));
	EQUAL(ring->mistakes, 0);
	EQUAL(ring->signal, launch.laps);
	EQUAL(ring->tickets, member->rank ? 0 : RANKS * launch.laps);
	OK(mori_shmem_host_barrier(member->shmem));
	launch.laps = 0;
	launch.stray_peer = 7;
	OK(mori_gpu_launch(member->gpu, &kernel, 1, threads, &launch, member->stream));
	REFUSED(mori_shmem_synchronize(member->shmem, member->stream), EFAULT, "no rank 7");
	OK(mori_shmem_host_barrier(member->shmem));
	mori_gpu_module_unload(member->gpu, module);
}

static void kernels_pass_messages_round_a_ring(void)
{
	on_ranks(RANKS, 0, run_ring);
}

static void wait_in_vain(struct mori_ep_member *member)
{
	uint64_t *word = symmetric(member, 8);

	if (member->rank == 0) {
		OK(mori_shmem_barrier(member->shmem, member->stream));
		REFUSED(mori_shmem_synchronize(member->shmem, member->stream), ETIMEDOUT,
			"rank 0: barrier: timed out after 0.2 s waiting for ranks 1-2");
		REFUSED(mori_shmem_quiet(member->shmem, member->stream), ETIMEDOUT, "barrier");
	} else if (member->rank == 1) {
		OK(mori_shmem_wait(member->shmem, word, MORI_SHMEM_GT, 0, member->stream));
		REFUSED(mori_shmem_synchronize(member->shmem, member->stream), ETIMEDOUT,
			"timed out");
	}
}

static void every_wait_has_a_deadline(void)
{
	on_ranks(RANKS, 0.2, wait_in_vain);
}

const struct test shmem_tests[] = {
	TEST_ROW(allocations_are_symmetric),
	TEST_ROW(puts_gets_and_signals_arrive),
	TEST_ROW(atomics_give_the_old_value),
	TEST_ROW(all_reduce_adds_in_order_of_rank),
	TEST_ROW(kernels_pass_messages_round_a_ring),
	TEST_ROW(every_wait_has_a_deadline),
	{ 0 },
};
