/*
 * The thread that watches the queues, and does what kernels cannot: it names an error completion,
 * and stops the QPs of a peer that is lost. No data and no flag waits for it.
 */
#include "runtime/ibgda/state.h"

#define PERIOD (5 * MORI_MILLISECOND)
#define AWAIT_PERIOD (MORI_MILLISECOND / 5)

static bool is_lost(const struct mori_ibgda *ibgda, int rank)
{
	return mori_rank_set_has_atomic(&ibgda->shared->status.lost, rank);
}

const char *mori_ibgda_loss(const struct mori_ibgda *ibgda, int rank)
{
	return is_lost(ibgda, rank) ? ibgda->connections[rank].loss : NULL;
}

static int poll_all(const struct mori_ibgda_queue *queue)
{
	return queue->depth ? mori_mlx5_poll(queue, mori_mlx5_submitted(queue)) : 0;
}

/* In the error state a QP neither sends nor receives. Kernels may still post to it. */
void mori_ibgda_lose(struct mori_ibgda *ibgda, int rank, const char *why)
{
	struct mori_ibgda_connection *connection = &ibgda->connections[rank];
	const struct mori_ibgda_config *config = &ibgda->config;
	bool drops_data = false;

	if (is_lost(ibgda, rank))
		return;
	for (int i = 0; i < MORI_IBGDA_QPS; i++) {
		struct mori_mlx5_qp *qp = &connection->qps[i];

		drops_data |= i != MORI_IBGDA_CONTROL_QP && poll_all(&qp->queue);
		if (qp->net)
			ibv_modify_qp(qp->ibv, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR },
				      IBV_QP_STATE);
	}
	snprintf(connection->loss, sizeof(connection->loss), "through %s: %s", config->device->name,
		 why);
	mori_log(drops_data ? MORI_LOG_ERROR : MORI_LOG_DEBUG, "rank %d: lost rank %d on %s, %s",
		 config->rank, rank, config->hosts[rank], connection->loss);
	mori_rank_set_add_atomic(&ibgda->shared->status.lost, rank);
}

/* How long a request of QP @index has been seen to wait. */
static int64_t stall_of(struct mori_ibgda_connection *connection, int index, bool busy, int64_t now)
{
	const struct mori_ibgda_queue *queue = &connection->qps[index].queue;
	int64_t *since = &connection->awaited_since[index];

	if (!busy || (*since && !mori_mlx5_poll(queue, connection->awaited[index])))
		*since = 0;
	if (busy && !*since) {
		connection->awaited[index] = mori_mlx5_submitted(queue);
		*since = now;
	}
	return *since ? now - *since : 0;
}

static void inspect(struct mori_ibgda *ibgda, int rank, int64_t now)
{
	struct mori_ibgda_connection *connection = &ibgda->connections[rank];
	struct mori_peer_status *status = &ibgda->shared->status;
	double ticks = (double)mori_gpu_info(ibgda->config.gpu)->clock_hz / MORI_SECOND;
	int64_t stall = 0;

	for (int i = 0; i < MORI_IBGDA_QPS; i++) {
		int state = poll_all(&connection->qps[i].queue);
		int64_t waited = stall_of(connection, i, state, now);

		if (state > 0) {
			mori_ibgda_lose(ibgda, rank, ibv_wc_status_str(state));
			return;
		}
		stall = MAX(stall, waited);
	}
	__atomic_store_n(&ibgda->shared->stalls[rank], (uint64_t)(stall * ticks), __ATOMIC_RELAXED);
	if (__atomic_load_n(&status->abandoned[rank], __ATOMIC_ACQUIRE)) {
		mori_rank_set_add_atomic(&status->late, rank);
		mori_ibgda_lose(ibgda, rank, "its work requests did not complete in time");
	}
}

static void inspect_all(struct mori_ibgda *ibgda)
{
	/* A NIC that has failed completes nothing, not even with an error. */
	bool has_failed = mori_net_check(ibgda->config.device) == -ENODEV;
	int64_t now = mori_now();

	mori_each_rank(rank, &ibgda->all_peers) {
		if (has_failed)
			mori_ibgda_lose(ibgda, rank, "the NIC has failed");
		if (!is_lost(ibgda, rank))
			inspect(ibgda, rank, now);
	}
}

static void *watch(void *argument)
{
	struct mori_ibgda *ibgda = argument;

	pthread_mutex_lock(&ibgda->lock);
	while (ibgda->is_watching) {
		inspect_all(ibgda);
		mori_condition_wait(&ibgda->changed, &ibgda->lock, mori_now() + PERIOD);
	}
	pthread_mutex_unlock(&ibgda->lock);
	return NULL;
}

int mori_ibgda_start_watching(struct mori_ibgda *ibgda)
{
	int err;

	ibgda->is_watching = true;
	err = mori_thread_start(&ibgda->watcher, "mori-ibgda", watch, ibgda);
	if (err)
		ibgda->is_watching = false;
	return err;
}

void mori_ibgda_stop_watching(struct mori_ibgda *ibgda)
{
	if (!ibgda->is_watching)
		return;
	pthread_mutex_lock(&ibgda->lock);
	ibgda->is_watching = false;
	pthread_cond_broadcast(&ibgda->changed);
	pthread_mutex_unlock(&ibgda->lock);
	pthread_join(ibgda->watcher, NULL);
}

void mori_ibgda_report_death(struct mori_ibgda *ibgda, int rank)
{
	if (!mori_rank_set_has(&ibgda->all_peers, rank))
		return;
	pthread_mutex_lock(&ibgda->lock);
	mori_ibgda_lose(ibgda, rank, "its process has ended");
	pthread_mutex_unlock(&ibgda->lock);
}

static bool await_qp(struct mori_ibgda *ibgda, int rank, const struct mori_ibgda_queue *queue,
		     int64_t deadline)
{
	uint16_t end = mori_mlx5_submitted(queue);

	while (mori_mlx5_poll(queue, end) && !is_lost(ibgda, rank)) {
		if (mori_deadline_passed(deadline))
			return false;
		nanosleep(&(struct timespec){ .tv_nsec = AWAIT_PERIOD }, NULL);
	}
	return true;
}

int mori_ibgda_await(struct mori_ibgda *ibgda, double seconds)
{
	int64_t deadline = mori_deadline_in(seconds);

	mori_each_rank(rank, &ibgda->all_peers) {
		for (int i = 0; i < MORI_IBGDA_QPS; i++) {
			const struct mori_ibgda_queue *queue =
				&ibgda->connections[rank].qps[i].queue;

			if (queue->depth && !await_qp(ibgda, rank, queue, deadline))
				return rank;
		}
	}
	return -1;
}
