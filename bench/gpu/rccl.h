/* One rank of a verified all-reduce and all-to-all in RCCL or NCCL, which is opened at run time. */
#ifndef MORI_BENCH_GPU_RCCL_H
#define MORI_BENCH_GPU_RCCL_H

#include "bench/gpu/load.h"
#include "bench/gpu/rccl_calls.h"

#define MORI_RCCL_VALUE(name, value, theirs) name = (value),
enum {
	MORI_RCCL_VALUES(MORI_RCCL_VALUE)
};

typedef int rccl_result, rccl_type, rccl_operation;
typedef void *rccl_comm, *rccl_stream;
typedef struct {
	char bytes[MORI_RCCL_ID_BYTES];
} rccl_id;

/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define MORI_RCCL_FIELD(symbol, result, parameters) result(*symbol) parameters;

/*
 * Calls return 0 or a logged -errno, which is -EILSEQ for wrong data, and -ECONNRESET if another
 * rank or the network has failed. The library's own calls can block for ever, so use these in a
 * process that can be killed.
 */
struct mori_rccl {
	struct mori_load load; /* the caller opens it first */
	int rank, ranks;
	int version;
	rccl_comm comm;
	MORI_RCCL_CALLS(MORI_RCCL_FIELD)
};

/** mori_rccl_open() - open the library, or return -ENOENT; rank 0 also makes @id */
int mori_rccl_open(struct mori_rccl *rccl, rccl_id *id);

/* The rest are collective. @rate receives the bus bandwidth in GB/s, as rccl-tests reckons it. */
int mori_rccl_connect(struct mori_rccl *rccl, const rccl_id *id);
int mori_rccl_all_reduce(struct mori_rccl *rccl, double *rate);
int mori_rccl_all_to_all(struct mori_rccl *rccl, double *rate);

#endif
