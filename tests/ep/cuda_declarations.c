/* This compiles only if runtime/gpu/calls.h agrees with the real CUDA header. */
#include <assert.h>
#include <cuda.h>
#include <stddef.h>

typedef CUresult gpu_result;
typedef CUdeviceptr gpu_address;
typedef CUstream gpu_stream;
typedef CUevent gpu_event;
typedef CUgraph gpu_capture;
typedef CUgraphExec gpu_graph;
typedef CUmodule gpu_module;
typedef CUfunction gpu_function;
typedef CUcontext gpu_context;
typedef CUipcMemHandle gpu_ipc_handle;
typedef CUmemGenericAllocationHandle gpu_allocation;
typedef CUmemAccessDesc gpu_access;

#include "runtime/gpu/calls.h"

#define OWN_CALL(field, symbol, result, parameters)                                                \
	static_assert(__builtin_types_compatible_p(__typeof__(symbol), result parameters), #symbol);
#define SHARED_CALL(field, hip, cuda, parameters) OWN_CALL(field, cuda, gpu_result, parameters)
#define VALUE(name, value, theirs) static_assert((value) == (theirs), #theirs);
#define SHARED_VALUE(name, value, hip, cuda) VALUE(name, value, cuda)

MORI_QUEUE_CALLS(SHARED_CALL)
MORI_DRIVER_CALLS(SHARED_CALL)
MORI_VMM_CALLS(SHARED_CALL)
MORI_CUDA_CALLS(OWN_CALL)
MORI_SHARED_VALUES(SHARED_VALUE)
#if CUDA_VERSION >= 11070
MORI_CUDA_VALUES(VALUE)
#endif
static_assert(sizeof(gpu_ipc_handle) == 64, "it is passed by value");
static_assert(sizeof(gpu_access) == 12 && offsetof(gpu_access, flags) == 8, "as in backend.h");
