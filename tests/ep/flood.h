/* The kernel of proxy_rate.c, and the provider that counts what comes of it. */
#ifndef MORI_TESTS_EP_FLOOD_H
#define MORI_TESTS_EP_FLOOD_H

#include "kernels/comm/link.h"

#define FLOOD_ROW_BYTES 7360
/* Every other row of 32, so that no two make one command. */
#define FLOOD_ROWS 0x55555555u
#define FLOOD_COMMANDS 16

struct flood_launch {
	struct mori_link link;
	uint64_t rows; /* heap offset of 32 */
	uint32_t words;
};

/* Of requests that are too large to be inline. */
extern uint64_t counted_requests, counted_bytes;

#endif
