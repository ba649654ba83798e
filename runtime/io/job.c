/* Driver calls that may block for long, on threads that last only while they have such work. */
#include "runtime/io/engine.h"

static void *run_jobs(void *argument)
{
	struct mori_io_worker *worker = argument;
	struct mori_io_engine *engine = worker->engine;
	struct mori_io_job *job;

	mori_io_lock(engine);
	while ((job = TAILQ_FIRST(&worker->jobs))) {
		mori_io_unlock(engine);
		job->run(job->owner);
		mori_io_lock(engine);
		TAILQ_REMOVE(&worker->jobs, job, link);
		TAILQ_INSERT_TAIL(&engine->ended_jobs, job, link);
		mori_io_wake(&engine->control_wakeup);
	}
	worker->finished = true;
	mori_io_unlock(engine);
	return NULL;
}

void mori_io_job_submit(struct mori_io_engine *engine, struct mori_io_worker *worker,
			struct mori_io_job *job)
{
	if (!worker->engine) {
		*worker = (struct mori_io_worker){ engine };
		TAILQ_INIT(&worker->jobs);
		LIST_INSERT_HEAD(&engine->workers, worker, link);
	}
	TAILQ_INSERT_TAIL(&worker->jobs, job, link);
	mori_io_wake(&engine->control_wakeup);
}

/* A thread that cannot start is tried again in the next round. */
static void service_worker(struct mori_io_worker *worker)
{
	if (worker->finished) {
		pthread_join(worker->thread, NULL);
		worker->started = worker->finished = false;
	}
	if (worker->started)
		return;
	if (TAILQ_EMPTY(&worker->jobs)) {
		LIST_REMOVE(worker, link);
		worker->engine = NULL;
	} else {
		worker->started =
			!mori_thread_start(&worker->thread, "mori-io-driver", run_jobs, worker);
	}
}

void mori_io_jobs_service(struct mori_io_engine *engine)
{
	struct mori_io_job *job;

	LIST_FOREACH_SAFE(worker, &engine->workers, link)
		service_worker(worker);
	while ((job = TAILQ_FIRST(&engine->ended_jobs))) {
		TAILQ_REMOVE(&engine->ended_jobs, job, link);
		job->end(job->owner);
	}
}
