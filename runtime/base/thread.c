#include "runtime/base/thread.h"

#include <signal.h>

#include "runtime/base/clock.h"
#include "runtime/base/log.h"

int mori_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
	sigset_t all, before;
	int err;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	err = pthread_create(thread, NULL, run, argument);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (err)
		return mori_log_errno(err, "start the thread %s", name);
	pthread_setname_np(*thread, name);
	return 0;
}

void mori_condition_init(pthread_cond_t *condition)
{
	pthread_condattr_t attributes;

	pthread_condattr_init(&attributes);
	pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
	pthread_cond_init(condition, &attributes);
	pthread_condattr_destroy(&attributes);
}

bool mori_condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, int64_t deadline)
{
	struct timespec until = mori_timespec(deadline);

	if (mori_deadline_passed(deadline))
		return false;
	pthread_cond_timedwait(condition, lock, &until);
	return true;
}
