/*
 * What IBGDA needs of a NIC's vendor on the host: queues in memory of ours, and their state.
 * Kernels need the formats too, which are in kernels/comm/mlx5.h.
 */
#ifndef MORI_IBGDA_DRIVER_H
#define MORI_IBGDA_DRIVER_H

#include "kernels/comm/ibgda_args.h"
#include "runtime/net/verbs.h"

/* Zeroed and pinned pages that a peer's queues are cut from. The first has the doorbell records. */
struct mori_queue_memory {
	char *start;
	size_t size, used, records_used;
};

struct mori_mlx5 {
	struct mori_net_cq device_cq; /* names the device to its QPs */
	void *library;
	struct ibv_cq_ex *(*create_cq)(struct ibv_context *, struct ibv_cq_init_attr_ex *, void *);
	int (*init_obj)(void *, uint64_t);
	struct ibv_pd *domain;
	struct mori_queue_memory *memory; /* of the QP that is being created */
};

struct mori_mlx5_qp {
	struct ibv_cq *cq;
	struct ibv_qp *ibv;
	struct mori_net_qp *net;
	struct mori_ibgda_queue queue; /* the doorbell is at its address on the host */
};

/* @mlx5 starts as zeros, and is closed after an error too. */
int mori_mlx5_open(struct mori_mlx5 *mlx5, struct mori_net_device *device);
void mori_mlx5_close(struct mori_mlx5 *mlx5);

/** mori_mlx5_queue_bytes() - the memory that a QP takes, beside its doorbell records */
size_t mori_mlx5_queue_bytes(uint32_t depth);

/* The same for @qp. */
int mori_mlx5_qp_create(struct mori_mlx5 *mlx5, uint32_t depth, struct mori_queue_memory *memory,
			struct mori_mlx5_qp *qp);
void mori_mlx5_qp_destroy(struct mori_mlx5_qp *qp);

/** mori_mlx5_submitted() - the low 16 bits of the ticket after the last that the NIC was given */
uint16_t mori_mlx5_submitted(const struct mori_ibgda_queue *queue);

/**
 * mori_mlx5_poll() - how the requests below @end stand, without consuming their completions
 * Return: 0 if all have completed, -EAGAIN if not yet, or the enum ibv_wc_status of the first
 * error.
 */
int mori_mlx5_poll(const struct mori_ibgda_queue *queue, uint16_t end);

#endif
