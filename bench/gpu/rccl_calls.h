/*
 * The functions of RCCL and NCCL, declared without their header. A file that includes this names
 * the rccl_* types first; the tests name the real ones, to compare each row with its declaration.
 */
#ifndef MORI_BENCH_GPU_RCCL_CALLS_H
#define MORI_BENCH_GPU_RCCL_CALLS_H

/* clang-format off */

/* X(symbol, result, parameters) */
#define MORI_RCCL_CALLS(X) \
	X(ncclGetVersion, rccl_result, (int *)) \
	X(ncclGetErrorString, const char *, (rccl_result)) \
	X(ncclGetUniqueId, rccl_result, (rccl_id *)) \
	X(ncclCommInitRank, rccl_result, (rccl_comm *, int, rccl_id, int)) \
	X(ncclCommGetAsyncError, rccl_result, (rccl_comm, rccl_result *)) \
	X(ncclCommDestroy, rccl_result, (rccl_comm)) \
	X(ncclGroupStart, rccl_result, (void)) \
	X(ncclGroupEnd, rccl_result, (void)) \
	X(ncclSend, rccl_result, (const void *, size_t, rccl_type, int, rccl_comm, rccl_stream)) \
	X(ncclRecv, rccl_result, (void *, size_t, rccl_type, int, rccl_comm, rccl_stream)) \
	X(ncclAllReduce, rccl_result, \
	  (const void *, void *, size_t, rccl_type, rccl_operation, rccl_comm, rccl_stream))

/* X(our name, value, the library's name) */
#define MORI_RCCL_VALUES(X) \
	X(MORI_RCCL_ID_BYTES, 128, NCCL_UNIQUE_ID_BYTES) \
	X(MORI_RCCL_INT32, 2, ncclInt32) \
	X(MORI_RCCL_SUM, 0, ncclSum) \
	X(MORI_RCCL_REMOTE_ERROR, 6, ncclRemoteError) \
	X(MORI_RCCL_IN_PROGRESS, 7, ncclInProgress)

/* clang-format on */

#endif
