/* Built without a sanitizer: the fibers share the scheduler's state without being ordered by it. */
#include "tests/ep/lanes.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "bench/ep/reference.h"
#include "runtime/base/clock.h"
#include "tests/ep/harness.h"

#define MOST_WAVES 3
#define STACK_BYTES ((size_t)128 << 10)
#define SWITCH_WITHOUT_ORDER 1
#define NAP (100 * MORI_MICROSECOND)

#define WEAK __attribute__((weak, visibility("default")))
WEAK void *__tsan_get_current_fiber(void);
WEAK void *__tsan_create_fiber(unsigned flags);
WEAK void __tsan_destroy_fiber(void *fiber);
WEAK void __tsan_switch_to_fiber(void *fiber, unsigned flags);
WEAK void __tsan_acquire(void *address);
WEAK void __tsan_release(void *address);
#define TELL_SANITIZER(call, ...) (call ? call(__VA_ARGS__) : (__typeof__(call(__VA_ARGS__)))0)

#define PASTE(name, lanes) name##_lanes_##lanes
#define TABLE(name, lanes) PASTE(name, lanes)
extern const struct mori_cpu_kernel TABLE(shmem, MORI_LANES)[], TABLE(ep, MORI_LANES)[],
	TABLE(test, MORI_LANES)[];
const struct mori_program mori_shmem_program = { NULL, { TABLE(shmem, MORI_LANES) } };
const struct mori_program mori_ep_program = { NULL, { TABLE(ep, MORI_LANES) } };
const struct mori_program test_program = { NULL, { TABLE(test, MORI_LANES) } };

struct barrier {
	unsigned arrived, passed;
	uint64_t marks[2]; /* by turns, so that one passage does not vouch for the next */
};

struct fiber {
	ucontext_t context;
	void *sanitizer;
	const struct barrier *awaited;
	unsigned passage;
	uint32_t offered;
	bool done;
};

struct block {
	lanes_function *function;
	const void *args;
	void *shared;
	struct mori_thread self; /* of the fiber that runs */
	struct fiber scheduler;
	struct barrier all, waves[MOST_WAVES];
	unsigned pauses;
	struct fiber fibers[MOST_WAVES * MORI_LANES];
};

static _Thread_local struct block *current;

static void switch_to(struct fiber *from, struct fiber *to)
{
	TELL_SANITIZER(__tsan_switch_to_fiber, to->sanitizer, SWITCH_WITHOUT_ORDER);
	swapcontext(&from->context, &to->context);
}

static struct fiber *this_fiber(void)
{
	return &current->fibers[current->self.index];
}

static void pass(struct barrier *barrier, unsigned threads)
{
	struct fiber *fiber = this_fiber();

	fiber->awaited = barrier;
	fiber->passage = barrier->passed;
	TELL_SANITIZER(__tsan_release, &barrier->marks[fiber->passage % 2]);
	if (++barrier->arrived == threads) {
		barrier->arrived = 0;
		barrier->passed++;
	}
	switch_to(fiber, &current->scheduler);
	TELL_SANITIZER(__tsan_acquire, &barrier->marks[fiber->passage % 2]);
	fiber->awaited = NULL;
}

void mori_block_sync(void)
{
	pass(&current->all, current->self.threads);
}

void mori_wave_sync(void)
{
	pass(&current->waves[current->self.index / MORI_LANES], MORI_LANES);
}

uint32_t mori_lane_xor(uint32_t value, unsigned mask)
{
	this_fiber()->offered = value;
	mori_wave_sync();
	value = current->fibers[current->self.index ^ mask].offered;
	mori_wave_sync();
	return value;
}

uint32_t mori_lane_of_four(uint32_t value, unsigned which)
{
	return mori_lane_xor(value, (current->self.index ^ which) % 4);
}

uint32_t mori_lane_first(uint32_t value)
{
	return mori_lane_xor(value, current->self.index % MORI_LANES);
}

uint64_t mori_ballot(bool vote)
{
	unsigned first = current->self.index / MORI_LANES * MORI_LANES;
	uint64_t votes = 0;

	this_fiber()->offered = vote;
	mori_wave_sync();
	for (unsigned lane = 0; lane < MORI_LANES; lane++)
		votes |= (uint64_t)current->fibers[first + lane].offered << lane;
	mori_wave_sync();
	return votes;
}

void mori_pause(uint32_t looks MORI_UNUSED)
{
	current->pauses++;
	switch_to(this_fiber(), &current->scheduler);
}

static void run_fiber(void)
{
	current->function(current->args, current->self, current->shared);
	TELL_SANITIZER(__tsan_release, current);
	this_fiber()->done = true;
	switch_to(this_fiber(), &current->scheduler);
}

/* Gives each fiber that can go on one turn. Returns whether any is unfinished. */
static bool sweep(struct block *block, uint64_t luck)
{
	static const unsigned strides[] = { 1, 5, 7, 31, 191 };
	unsigned threads = block->self.threads, ran = 0, unfinished = 0;

	block->pauses = 0;
	for (unsigned i = 0; i < threads; i++) {
		unsigned index =
			((luck >> 32) + (uint64_t)i * strides[luck % ARRAY_SIZE(strides)]) %
			threads;
		struct fiber *fiber = &block->fibers[index];

		unfinished += !fiber->done;
		if (fiber->done || (fiber->awaited && fiber->awaited->passed == fiber->passage))
			continue;
		block->self.index = index;
		switch_to(&block->scheduler, fiber);
		ran++;
	}
	if (unfinished && !ran)
		FAIL("%u threads of a block wait at a barrier that the others have not taken",
		     unfinished);
	if (ran && ran == block->pauses)
		nanosleep(&(struct timespec){ .tv_nsec = NAP }, NULL);
	return unfinished;
}

static void prepare_fiber(struct fiber *fiber, char *stack)
{
	getcontext(&fiber->context);
	fiber->context.uc_stack = (stack_t){ .ss_sp = stack, .ss_size = STACK_BYTES };
	makecontext(&fiber->context, run_fiber, 0);
	fiber->sanitizer = TELL_SANITIZER(__tsan_create_fiber, 0);
}

void lanes_run_block(lanes_function *function, const void *args, struct mori_thread self,
		     void *shared)
{
	unsigned threads = MORI_LANES * MIN(test_waves, MOST_WAVES);
	char *stacks = mmap(NULL, threads * STACK_BYTES, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct block *block = calloc(1, sizeof(*block));
	uint64_t luck = mori_ep_mix(test_seed, self.block);

	CHECK(block && stacks != MAP_FAILED);
	/* A GPU's shared memory starts as whatever was there. */
	memset(shared, 0xa5, MORI_SHARED_BYTES);
	block->function = function;
	block->args = args;
	block->shared = shared;
	block->self = (struct mori_thread){ 0, threads, self.block, self.blocks };
	block->scheduler.sanitizer = __tsan_get_current_fiber ? __tsan_get_current_fiber() : NULL;
	current = block;
	for (unsigned i = 0; i < threads; i++)
		prepare_fiber(&block->fibers[i], stacks + i * STACK_BYTES);
	while (sweep(block, luck))
		luck = mori_ep_mix(luck, 0);
	TELL_SANITIZER(__tsan_acquire, block);
	for (unsigned i = 0; i < threads; i++)
		TELL_SANITIZER(__tsan_destroy_fiber, block->fibers[i].sanitizer);
	munmap(stacks, threads * STACK_BYTES);
	free(block);
}
