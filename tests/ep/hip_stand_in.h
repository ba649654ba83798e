/* Shared by the files of the stand-in for libamdhip64.so. */
#ifndef MORI_TESTS_EP_HIP_STAND_IN_H
#define MORI_TESTS_EP_HIP_STAND_IN_H

#pragma GCC visibility push(default)
#include <hip/hip_runtime_api.h>
#pragma GCC visibility pop

#include "runtime/gpu/backend.h"

/* Does the work. */
struct mori_gpu *stand_in_cpu(void);

void stand_in_read_ipc_mode(void);

/* False for a chunk to which the current device has not been given access. */
bool stand_in_may_access(const void *pointer);

#endif
