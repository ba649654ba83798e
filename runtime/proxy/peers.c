/* A peer's state, from its QPs' creation until it is lost or replaced. */
#include <stdlib.h>

#include "runtime/proxy/state.h"

static void destroy_qps(const struct mori_proxy *proxy, struct mori_proxy_peer *peer)
{
	for (int i = 0; peer->qps && i < mori_proxy_qps(&proxy->config); i++) {
		mori_net_qp_destroy(peer->qps[i].net_qp);
		peer->qps[i].net_qp = NULL;
		peer->qps[i].room = 0;
	}
}

static void release(const struct mori_proxy *proxy, struct mori_proxy_peer *peer)
{
	destroy_qps(proxy, peer);
	for (int i = 0; peer->qps && i < mori_proxy_qps(&proxy->config); i++)
		free(peer->qps[i].chains);
	for (int i = 0; i < MORI_FLOWS; i++)
		free(peer->flows[i].commands);
	free(peer->qps);
	free(peer->rkeys);
}

void mori_proxy_free_peer(struct mori_proxy *proxy, int rank)
{
	if (proxy->peers[rank])
		release(proxy, proxy->peers[rank]);
	free(proxy->peers[rank]);
}

static int create_qp(struct mori_proxy *proxy, struct mori_proxy_peer *peer, int index)
{
	struct mori_net_qp_config config = {
		proxy->sizes.qp_depth, .reads = true,
		.receives = mori_proxy_receives(&proxy->config, proxy->sizes.message_window, index)
	};
	struct mori_proxy_qp *qp = &peer->qps[index];
	int err;

	while (qp->chain_mask + 1 < (uint32_t)config.depth)
		qp->chain_mask = 2 * qp->chain_mask + 1;
	qp->chains = malloc((qp->chain_mask + 1) * sizeof(*qp->chains));
	if (!qp->chains)
		return mori_log_errno(ENOMEM, "rank %d: allocate the proxy", proxy->config.rank);
	qp->room = config.depth;
	err = mori_net_qp_create_with(proxy->cq, &config, &qp->net_qp);
	return err ? err : mori_proxy_post_recv(peer, index, config.receives);
}

static void forget_loss(struct mori_proxy *proxy, int rank)
{
	struct mori_ring *ring = proxy->ring;
	uint32_t other;

	mori_rank_set_remove_atomic(&ring->status.lost, rank);
	mori_rank_set_remove_atomic(&ring->status.closed, rank);
	mori_rank_set_remove_atomic(&ring->status.late, rank);
	mori_rank_set_remove_atomic(&ring->status.dropped, rank);
	mori_rank_set_remove_atomic(&proxy->dead, rank);
	__atomic_store_n(&ring->status.abandoned[rank], 0, __ATOMIC_RELAXED);
	if (proxy->first_lost != proxy->peers[rank])
		return;
	other = mori_rank_set_next(&ring->status.lost, 0);
	__atomic_store_n(&proxy->first_lost, other < MORI_MAX_RANKS ? proxy->peers[other] : NULL,
			 __ATOMIC_RELEASE);
}

int mori_proxy_open_peer(struct mori_proxy *proxy, int rank, struct mori_message_buffer *msg_buffer)
{
	struct mori_proxy_peer *peer = proxy->peers[rank];
	int qps = mori_proxy_qps(&proxy->config), err = 0;

	if (peer)
		release(proxy, peer);
	else
		peer = proxy->peers[rank] = calloc(1, sizeof(*peer));
	if (peer) {
		*peer = (struct mori_proxy_peer){ rank,
						  .alive = true,
						  .generation = peer->generation + 1,
						  .msg_buffer = msg_buffer,
						  .qps = calloc(qps, sizeof(*peer->qps)),
						  .flows = { { .oldest = MORI_NO_COMMAND },
							     { .oldest = MORI_NO_COMMAND } },
						  .reply_cell = -1 };
		forget_loss(proxy, rank);
	}
	if (!peer || !peer->qps)
		return mori_log_errno(ENOMEM, "rank %d: allocate the proxy", proxy->config.rank);
	for (int i = 0; i < qps && !err; i++)
		err = create_qp(proxy, peer, i);
	return err;
}

void mori_proxy_lose(struct mori_proxy *proxy, struct mori_proxy_peer *peer, const char *why)
{
	struct mori_rank_set *sets[] = { &proxy->busy,	    &proxy->ordered,	  &proxy->suspended,
					 &proxy->ready,	    &proxy->has_messages, &proxy->dying,
					 &proxy->needs_ack, &proxy->ack_can_wait };
	const struct mori_proxy_config *config = &proxy->config;

	if (!peer->alive)
		return;
	peer->alive = false;
	snprintf(peer->loss, sizeof(peer->loss), "rank %d on %s, through %s: %s", peer->rank,
		 config->hosts[peer->rank], config->device->name, why);
	/* A peer that exits cleanly may leave only an ack unsent, which is no error. */
	mori_log(mori_rank_set_has(&proxy->ordered, peer->rank) ? MORI_LOG_ERROR : MORI_LOG_DEBUG,
		 "rank %d: lost %s", config->rank, peer->loss);
	destroy_qps(proxy, peer);
	for (size_t i = 0; i < ARRAY_SIZE(sets); i++)
		mori_rank_set_remove(sets[i], peer->rank);
	proxy->marks_stale = true;
	if (!proxy->first_lost)
		__atomic_store_n(&proxy->first_lost, peer, __ATOMIC_RELEASE);
	if (peer->timed_below > peer->flows[MORI_ORDERED].done)
		mori_rank_set_add_atomic(&proxy->ring->status.dropped, peer->rank);
	mori_rank_set_add_atomic(&proxy->ring->status.lost, peer->rank);
}

void mori_proxy_lose_all(struct mori_proxy *proxy, const char *why)
{
	mori_each_rank(rank, &proxy->config.peers)
		mori_proxy_lose(proxy, proxy->peers[rank], why);
}

void mori_proxy_lose_soon(struct mori_proxy *proxy, struct mori_proxy_peer *peer, const char *why)
{
	if (!peer->alive || peer->cause)
		return;
	peer->cause = why;
	mori_rank_set_add(&proxy->dying, peer->rank);
}
