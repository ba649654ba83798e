/* The host's half of kernels/comm/tasks_args.h. Calls return 0 or a logged error. */
#ifndef MORI_PROXY_TASKS_H
#define MORI_PROXY_TASKS_H

#include "runtime/proxy/proxy.h"

struct mori_task_queue;

/** mori_task_queue_open() - @config must outlive the queue */
int mori_task_queue_open(const struct mori_proxy_config *config, struct mori_task_queue **out);
void mori_task_queue_close(struct mori_task_queue *queue);

/** mori_task_queue_shared() - the list that kernels read */
struct mori_tasks *mori_task_queue_shared(const struct mori_task_queue *queue);

/** mori_task_queue_stage() - a staging buffer for TCP, whose GPU copies then run as tasks */
struct mori_net_stage *mori_task_queue_stage(struct mori_task_queue *queue);

/** mori_task_queue_store() - set @word, at the latest in mori_task_queue_finish() */
int mori_task_queue_store(struct mori_task_queue *queue, uint64_t *word, uint64_t value);
int mori_task_queue_finish(struct mori_task_queue *queue);

/** mori_task_queue_atomic() - run an enum mori_op on the GPU, and wait for the @old value */
int mori_task_queue_atomic(struct mori_task_queue *queue, uint64_t *word, uint32_t op,
			   uint64_t value, uint64_t expected, uint64_t *old);

#endif
