/* The benchmarks' worker processes. Each is defined beside its command. */
#ifndef MORI_COMMANDS_SHARED_WORKLOADS_H
#define MORI_COMMANDS_SHARED_WORKLOADS_H

#include "cli/remote/workers.h"

mori_worker_main mori_bench_ep_worker, mori_bench_io_worker;

#endif
