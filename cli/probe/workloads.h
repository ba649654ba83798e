/* The main functions of the worker processes that check starts. */
#ifndef MORI_PROBE_WORKLOADS_H
#define MORI_PROBE_WORKLOADS_H

#include "cli/remote/workers.h"

/* One rank of a job. It sends a "step" event for each step until one cannot run. */
mori_worker_main mori_selftest_worker, mori_rccl_worker;

/* Measures all of a node's GPUs, and sends a GPU's record as a "gpu" event whenever it changes. */
mori_worker_main mori_gpu_speed_worker;

/* Loads one GPU until it is killed, and sends a "gpu" event about once a second. */
mori_worker_main mori_gpu_soak_worker;

/**
 * mori_gpus_to_load() - the indexes of the devices of @kind, with one partition of each GPU
 * Return: how many there are, at most MORI_MAX_LOADED_GPUS.
 */
#define MORI_MAX_LOADED_GPUS 64
int mori_gpus_to_load(enum mori_device_kind kind, int *indexes);

#endif
