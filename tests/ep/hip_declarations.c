/* This compiles only if runtime/gpu/calls.h agrees with the real HIP headers. */
#include <assert.h>
#include <hip/hip_runtime_api.h>
#include <hip/hip_version.h>
#include <stddef.h>

typedef hipError_t gpu_result;
typedef hipDeviceptr_t gpu_address;
typedef hipStream_t gpu_stream;
typedef hipEvent_t gpu_event;
typedef hipGraph_t gpu_capture;
typedef hipGraphExec_t gpu_graph;
typedef hipModule_t gpu_module;
typedef hipFunction_t gpu_function;
typedef hipIpcMemHandle_t gpu_ipc_handle;
typedef hipMemGenericAllocationHandle_t gpu_allocation;
typedef hipMemAccessDesc gpu_access;

#include "runtime/gpu/calls.h"

#define OWN_CALL(field, symbol, result, parameters)                                                \
	static_assert(__builtin_types_compatible_p(__typeof__(symbol), result parameters), #symbol);
#define SHARED_CALL(field, hip, cuda, parameters) OWN_CALL(field, hip, gpu_result, parameters)
#define VALUE(name, value, theirs, ...) static_assert((value) == (theirs), #theirs);

MORI_QUEUE_CALLS(SHARED_CALL)
MORI_DRIVER_CALLS(SHARED_CALL)
MORI_VMM_CALLS(SHARED_CALL)
MORI_HIP_CALLS(OWN_CALL)
MORI_SHARED_VALUES(VALUE)
MORI_HIP_VALUES(VALUE)
#if HIP_VERSION_MAJOR >= 6
MORI_HIP_6_VALUES(VALUE)
#endif
static_assert(sizeof(gpu_ipc_handle) == 64, "it is passed by value");
static_assert(sizeof(gpu_access) == 12 && offsetof(gpu_access, flags) == 8, "as in backend.h");
