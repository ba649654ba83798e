/* This compiles only if bench/gpu/rccl_calls.h agrees with the real NCCL header. */
#include <assert.h>
#include <nccl.h>

typedef ncclResult_t rccl_result;
typedef ncclDataType_t rccl_type;
typedef ncclRedOp_t rccl_operation;
typedef ncclComm_t rccl_comm;
typedef cudaStream_t rccl_stream;
typedef ncclUniqueId rccl_id;

#include "bench/gpu/rccl_calls.h"

#define CALL(symbol, result, parameters)                                                           \
	static_assert(__builtin_types_compatible_p(__typeof__(symbol), result parameters), #symbol);
#define VALUE(name, value, theirs) static_assert((value) == (theirs), #theirs);

MORI_RCCL_CALLS(CALL)
MORI_RCCL_VALUES(VALUE)
