#include "runtime/proxy/tasks.h"

#include <sched.h>
#include <stdlib.h>

#include "runtime/base/clock.h"
#include "runtime/base/thread.h"

/* A waiting kernel copies with one thread, so it is asked only if the launch takes this long. */
#define LAUNCH_TIME (200 * MORI_MICROSECOND)
#define SPIN_TIME (2 * MORI_MILLISECOND)
#define SLEEP (50 * MORI_MICROSECOND)
#define ALIGNMENT 16

struct mori_task_queue {
	struct mori_net_stage stage;
	const struct mori_proxy_config *config;
	struct mori_tasks *shared;
	uint64_t added, ended;
	bool launch_is_slow; /* waiting kernels did all of the last batch */
	int err;	     /* sticky: abandoned tasks may still run, so no slot is reused */

	/* The thread that launches the kernel, and may be held up by the driver. */
	pthread_t thread;
	bool running;
	pthread_mutex_t lock;
	pthread_cond_t changed;
	uint64_t first, end; /* the latest batch; these are set under the lock */
	bool stop;
};

/* Batches come in bursts, and waking a thread takes longer than running a batch. */
static void await_batch(struct mori_task_queue *queue, uint64_t launched)
{
	int64_t deadline = mori_now() + SPIN_TIME;

	while (__atomic_load_n(&queue->end, __ATOMIC_RELAXED) == launched &&
	       !mori_deadline_passed(deadline))
		sched_yield();
	pthread_mutex_lock(&queue->lock);
	while (queue->end == launched && !queue->stop)
		pthread_cond_wait(&queue->changed, &queue->lock);
}

static void *launch_kernels(void *argument)
{
	struct mori_task_queue *queue = argument;
	const struct mori_proxy_config *config = queue->config;
	uint64_t first, end = 0;
	bool stop;

	do {
		await_batch(queue, end);
		first = queue->first;
		end = queue->end;
		stop = queue->stop;
		pthread_mutex_unlock(&queue->lock);
	} while (!stop && !config->launch_tasks(config->context, first, end));
	mori_gpu_own_wait(config->gpu);
	return NULL;
}

static void wake_launch_thread(struct mori_task_queue *queue, bool stop)
{
	pthread_mutex_lock(&queue->lock);
	queue->first = queue->ended;
	__atomic_store_n(&queue->end, queue->added, __ATOMIC_RELAXED);
	queue->stop = stop;
	pthread_cond_signal(&queue->changed);
	pthread_mutex_unlock(&queue->lock);
}

/* Returns whether all tasks have ended. */
static bool take_ended(struct mori_task_queue *queue)
{
	for (; queue->ended < queue->added; queue->ended++) {
		uint64_t mark = __atomic_load_n(
			&queue->shared->ended[queue->ended % MORI_TASK_SLOTS], __ATOMIC_ACQUIRE);

		if (mark / 2 != queue->ended + 1)
			return false;
		queue->launch_is_slow &= mark % 2;
	}
	return true;
}

int mori_task_queue_finish(struct mori_task_queue *queue)
{
	int64_t start, waited = 0, launch_time = queue->launch_is_slow ? 0 : LAUNCH_TIME;

	if (queue->err || queue->ended == queue->added)
		return queue->err;
	start = mori_now();
	queue->launch_is_slow = true;
	__atomic_store_n(&queue->shared->first, queue->ended, __ATOMIC_RELEASE);
	wake_launch_thread(queue, false);
	while (!take_ended(queue) && !queue->err) {
		if (waited >= launch_time)
			__atomic_store_n(&queue->shared->urgent, queue->added, __ATOMIC_RELEASE);
		if (waited > queue->config->timeout * MORI_SECOND)
			queue->err = mori_log_error(
				ETIMEDOUT,
				"rank %d: its GPU has run no kernel for the proxy in %g s",
				queue->config->rank, queue->config->timeout);
		if (waited < SPIN_TIME)
			sched_yield();
		else
			nanosleep(&(struct timespec){ .tv_nsec = SLEEP }, NULL);
		/* A stopped process launches nothing, so that time does not count. */
		waited += MIN(mori_now() - start, MORI_SECOND);
		start = mori_now();
	}
	return queue->err;
}

static int add(struct mori_task_queue *queue, struct mori_task task)
{
	if (queue->err)
		return queue->err;
	queue->shared->slots[queue->added++ % MORI_TASK_SLOTS] = task;
	return queue->added - queue->ended == MORI_TASK_SLOTS ? mori_task_queue_finish(queue) : 0;
}

int mori_task_queue_store(struct mori_task_queue *queue, uint64_t *word, uint64_t value)
{
	/* Tasks are done in any order, so a word is stored once in a batch: its last value. */
	for (uint64_t n = queue->ended; n < queue->added && !queue->err; n++) {
		struct mori_task *task = &queue->shared->slots[n % MORI_TASK_SLOTS];

		if (task->to == (char *)word) {
			task->value = value;
			return 0;
		}
	}
	return add(queue,
		   (struct mori_task){ (char *)word, .value = value, .op = MORI_TASK_STORE });
}

int mori_task_queue_atomic(struct mori_task_queue *queue, uint64_t *word, uint32_t op,
			   uint64_t value, uint64_t expected, uint64_t *old)
{
	int err = add(queue, (struct mori_task){ (char *)word, .value = value, .expected = expected,
						 .op = MORI_TASK_ATOMIC + op });

	if (!err)
		err = mori_task_queue_finish(queue);
	if (!err)
		*old = queue->shared->old_value;
	return err;
}

/* The unaligned head is a separate task, so that the rest is copied in packs. */
static int start_copy(struct mori_net_stage *stage, void *to, const void *from, size_t size)
{
	size_t lead = -(uintptr_t)to % ALIGNMENT;
	int err = 0;

	for (size_t at = 0, bytes; at < size && !err; at += bytes) {
		bytes = MIN(size - at, at < lead ? lead : MORI_TASK_BYTES);
		err = add((struct mori_task_queue *)stage,
			  (struct mori_task){ (char *)to + at, .from = (const char *)from + at,
					      .bytes = bytes, .op = MORI_TASK_COPY });
	}
	return err;
}

static int finish_copies(struct mori_net_stage *stage)
{
	return mori_task_queue_finish((struct mori_task_queue *)stage);
}

struct mori_tasks *mori_task_queue_shared(const struct mori_task_queue *queue)
{
	return queue->shared;
}

struct mori_net_stage *mori_task_queue_stage(struct mori_task_queue *queue)
{
	return &queue->stage;
}

int mori_task_queue_open(const struct mori_proxy_config *config, struct mori_task_queue **out)
{
	struct mori_task_queue *queue = malloc(sizeof(*queue));
	int err;

	if (!queue)
		return mori_log_errno(ENOMEM, "rank %d: allocate the proxy", config->rank);
	*queue = (struct mori_task_queue){ { NULL, start_copy, finish_copies },
					   config,
					   .lock = PTHREAD_MUTEX_INITIALIZER,
					   .changed = PTHREAD_COND_INITIALIZER };
	err = mori_gpu_alloc(config->gpu, MORI_GPU_MEMORY_HOST, sizeof(*queue->shared),
			     (void **)&queue->shared);
	if (!err && !config->device->rdma)
		err = mori_gpu_alloc(config->gpu, MORI_GPU_MEMORY_HOST, MORI_NET_STAGE_SIZE,
				     (void **)&queue->stage.bytes);
	if (!err) {
		memset(queue->shared, 0, sizeof(*queue->shared));
		err = mori_thread_start(&queue->thread, "mori-launch", launch_kernels, queue);
	}
	queue->running = !err;
	if (err)
		mori_task_queue_close(queue);
	else
		*out = queue;
	return err;
}

void mori_task_queue_close(struct mori_task_queue *queue)
{
	if (!queue)
		return;
	wake_launch_thread(queue, true);
	if (queue->running)
		pthread_join(queue->thread, NULL);
	mori_gpu_free(queue->config->gpu, MORI_GPU_MEMORY_HOST, queue->shared);
	mori_gpu_free(queue->config->gpu, MORI_GPU_MEMORY_HOST, queue->stage.bytes);
	free(queue);
}
