/* One rank of check's small job, which proves the runtime on a node's own hardware. */
#ifndef MORI_BENCH_SELFTEST_SELFTEST_H
#define MORI_BENCH_SELFTEST_SELFTEST_H

#include <mori/io.h>
#include <mori/shmem.h>

#define MORI_SELFTEST_HEAP_BYTES ((size_t)16 << 20)

struct mori_selftest {
	struct mori_shmem *shmem;
	struct mori_gpu *gpu; /* the rank's own device */
	void *stream;
	int ranks_per_node;
	const char *host;      /* at which other nodes reach this one; NULL if there are none */
	unsigned int backends; /* for the IO engine */
	double seconds;	       /* for any one wait */
	char *fallback; /* if not NULL, receives the reason that a transfer took a slower path */
	size_t fallback_size;
};

/* Each is collective, and returns 0 or a logged -errno, which is -EILSEQ for wrong data. */
int mori_selftest_ordering(const struct mori_selftest *selftest);
int mori_selftest_dispatch(const struct mori_selftest *selftest);
int mori_selftest_transfer(const struct mori_selftest *selftest);
/* Not collective. MORI_SHMEM_TRANSPORT must be ibgda. */
int mori_selftest_ibgda(const struct mori_selftest *selftest);

#endif
