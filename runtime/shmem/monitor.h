/*
 * A thread that learns at once when a rank's process ends, and tells the kernels and the proxy.
 *
 * It holds a pidfd for the nearest processes of its machine. Every rank also has an idle connection
 * to its group's leader, and the leaders broadcast the ranks whose connections close. Calls accept
 * NULL, for a job of one rank.
 */
#ifndef MORI_SHMEM_MONITOR_H
#define MORI_SHMEM_MONITOR_H

#include "kernels/comm/link.h"
#include "runtime/base/process.h"
#include "runtime/bootstrap/bootstrap.h"

struct mori_monitor;
struct mori_shmem;

/** mori_monitor_open() - a monitor that watches nobody yet */
int mori_monitor_open(struct mori_shmem *shmem, struct mori_monitor **out);
void mori_monitor_close(struct mori_monitor *monitor);

/**
 * mori_monitor_watch() - watch these ranks, none of which has ended, instead of any earlier ones
 * @connections: a bootstrap that takes no more steps; the monitor closes it, also on failure
 * @processes: of each rank; zeros for those of other machines
 *
 * Call it once the heaps are mapped and the proxy runs.
 */
int mori_monitor_watch(struct mori_monitor *monitor, struct mori_bootstrap *connections,
		       const struct mori_process *processes);

/** mori_monitor_pause() - report no death until the next resume or watch */
void mori_monitor_pause(struct mori_monitor *monitor);
int mori_monitor_resume(struct mori_monitor *monitor);

/**
 * mori_monitor_is_gone() - whether @rank, of this machine, has finalized or its process has ended
 * @pid: receives that of the rank's process
 */
bool mori_monitor_is_gone(struct mori_monitor *monitor, int rank, long *pid);

/** mori_monitor_add() - keep @report's set of ended ranks up to date, until it is removed */
int mori_monitor_add(struct mori_monitor *monitor, struct mori_fault_report *report);
void mori_monitor_remove(struct mori_monitor *monitor, struct mori_fault_report *report);

#endif
