#include "cli/util/parallel.h"

#include <pthread.h>
#include <stdatomic.h>

#include "common/text.h"

struct job {
	atomic_int next;
	int count;
	void (*work)(void *context, int index);
	void *context;
};

static void *take_turns(void *argument)
{
	struct job *job = argument;

	for (int index; (index = atomic_fetch_add(&job->next, 1)) < job->count;)
		job->work(job->context, index);
	return NULL;
}

void mori_parallel(int count, int width, void (*work)(void *context, int index), void *context)
{
	struct job job = { 0, count, work, context };
	MORI_AUTO_FREE pthread_t *threads = mori_alloc(width, sizeof(*threads));
	int started = 0;

	/* Quick work is gone before most threads have started; with none, this one does it all. */
	while (started + 1 < MIN(count, width) && atomic_load(&job.next) < count &&
	       !pthread_create(&threads[started], NULL, take_turns, &job))
		started++;
	take_turns(&job);
	while (started)
		pthread_join(threads[--started], NULL);
}
