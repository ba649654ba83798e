/* The little of PMIx's binary interface that we use. It has been the same since version 2. */
#ifndef MORI_REMOTE_PMIX_ABI_H
#define MORI_REMOTE_PMIX_ABI_H

#include <stdint.h>

#define MORI_PMIX_STRING 3
#define MORI_PMIX_GLOBAL 3

struct mori_pmix_process {
	char job[256];
	uint32_t rank;
};

struct mori_pmix_value {
	uint16_t type;
	union {
		const char *string;
		char room[64]; /* more than any version's largest member */
	} data;
};

#endif
