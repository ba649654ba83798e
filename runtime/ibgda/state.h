/* What the files of this folder share. */
#ifndef MORI_IBGDA_STATE_H
#define MORI_IBGDA_STATE_H

#include "runtime/base/thread.h"
#include "runtime/ibgda/driver.h"
#include "runtime/ibgda/ibgda.h"
#include "runtime/net/mr_set.h"

#define MORI_IBGDA_QPS (MORI_IBGDA_DATA_QP + MORI_IBGDA_MAX_DATA_QPS)
/* libmlx5 spreads a context's QPs over 16 registers by default, two to a page. */
#define MORI_IBGDA_DOORBELL_PAGES 256

/* At the start of the pinned memory, before the queues. */
struct mori_ibgda_shared {
	struct mori_peer_status status;
	uint64_t sink;
	uint64_t stalls[MORI_MAX_RANKS];
};

struct mori_ibgda_connection {
	struct mori_queue_memory memory; /* its start is NULL for a rank that is no peer */
	struct mori_mlx5_qp qps[MORI_IBGDA_QPS];
	/* For each QP, a request that was found incomplete, and when; 0 if there is none. */
	uint16_t awaited[MORI_IBGDA_QPS];
	int64_t awaited_since[MORI_IBGDA_QPS];
	char loss[192];
};

struct mori_ibgda {
	struct mori_ibgda_config config;
	struct mori_rank_set all_peers;
	uint32_t depth, stripe_shift;
	struct mori_mlx5 mlx5;
	void *pinned;
	struct mori_ibgda_shared *shared;
	struct mori_net_mr *shared_mr;
	struct mori_net_mr_set heap_mrs;
	struct mori_ibgda_peer *device_peers;
	struct {
		char *on_host, *on_device;
	} doorbell_pages[MORI_IBGDA_DOORBELL_PAGES];

	pthread_t watcher;
	pthread_mutex_t lock; /* guards the rest, and the QPs' lives */
	pthread_cond_t changed;
	bool is_watching;
	struct mori_ibgda_connection connections[];
};

int mori_ibgda_start_watching(struct mori_ibgda *ibgda);
void mori_ibgda_stop_watching(struct mori_ibgda *ibgda);

/** mori_ibgda_lose() - with the lock: stop @rank's QPs, and tell the kernels */
void mori_ibgda_lose(struct mori_ibgda *ibgda, int rank, const char *why);

#endif
