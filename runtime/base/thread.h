/* The library's own threads. */
#ifndef MORI_BASE_THREAD_H
#define MORI_BASE_THREAD_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

/** mori_thread_start() - start a thread with all signals blocked; 0 or a logged -errno */
int mori_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/** mori_condition_init() - a condition whose deadlines are on mori_now()'s clock */
void mori_condition_init(pthread_cond_t *condition);

/** mori_condition_wait() - false, without waiting, once @deadline has passed */
bool mori_condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, int64_t deadline);

#endif
