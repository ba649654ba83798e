/*
 * Waves of MORI_LANES threads on the CPU, for kernels/device/cpu.h. A block's threads are fibers
 * that run in a random order, and only barriers order them, which ThreadSanitizer is told.
 */
#ifndef MORI_TESTS_EP_LANES_H
#define MORI_TESTS_EP_LANES_H

#include <stdbool.h>
#include <stdint.h>

#include "kernels/device/program.h"

typedef void lanes_function(const void *args, struct mori_thread self, void *shared);

void lanes_run_block(lanes_function *function, const void *args, struct mori_thread self,
		     void *shared);
#define MORI_RUN_BLOCK lanes_run_block

void mori_block_sync(void);
void mori_wave_sync(void);
uint32_t mori_lane_xor(uint32_t value, unsigned mask);
uint32_t mori_lane_of_four(uint32_t value, unsigned which);
uint32_t mori_lane_first(uint32_t value);
uint64_t mori_ballot(bool vote);
void mori_pause(uint32_t looks);

static inline uint32_t mori_shared_add(uint32_t *word, uint32_t value)
{
	return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}

static inline uint32_t mori_shared_or(uint32_t *word, uint32_t value)
{
	return __atomic_fetch_or(word, value, __ATOMIC_RELAXED);
}

#endif
