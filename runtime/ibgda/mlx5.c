/*
 * ConnectX's queues, through libmlx5's direct verbs, which are opened at run time.
 *
 * They lie in pinned host memory: Linux's mlx5_ib pins a QP's and a CQ's buffers as user pages,
 * which a GPU's memory is not.
 */
#include <dlfcn.h>
#include <endian.h>
#include <infiniband/mlx5dv.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels/comm/mlx5.h"
#include "runtime/ibgda/driver.h"

#define LIBRARY "libmlx5.so.1"
#define RECORD_BYTES 64

static_assert(MORI_MLX5_ENTRY_BYTES == MLX5_SEND_WQE_BB &&
		      MORI_MLX5_ENTRY_BYTES == sizeof(struct mlx5_cqe64),
	      "kernels know one size of entry");

static size_t whole_pages(size_t bytes)
{
	return roundup(bytes, (size_t)getpagesize());
}

size_t mori_mlx5_queue_bytes(uint32_t depth)
{
	return 2 * whole_pages((size_t)depth * MORI_MLX5_ENTRY_BYTES);
}

static void *take_memory(struct ibv_pd *domain MORI_UNUSED, void *context, size_t size,
			 size_t alignment MORI_UNUSED, uint64_t type)
{
	struct mori_queue_memory *memory = ((struct mori_mlx5 *)context)->memory;
	bool is_record = type == MLX5DV_RES_TYPE_DBR;
	size_t *used = is_record ? &memory->records_used : &memory->used;
	size_t at = is_record ? *used : MAX(*used, whole_pages(1));

	*used = at + (is_record ? RECORD_BYTES : whole_pages(size));
	return *used <= (is_record ? whole_pages(1) : memory->size) ? memory->start + at : NULL;
}

/* The memory is its peer's until the connections close. */
static void keep_memory(struct ibv_pd *domain MORI_UNUSED, void *context MORI_UNUSED,
			void *pointer MORI_UNUSED, uint64_t type MORI_UNUSED)
{
}

static int check_device(struct ibv_context *context, const char *name)
{
	struct ibv_device_attr attr;
	int err = ibv_query_device(context, &attr);

	if (err)
		return mori_log_errno(err, "%s: ibv_query_device", name);
	if (attr.atomic_cap == IBV_ATOMIC_NONE)
		return mori_log_error(EOPNOTSUPP, "%s: IBGDA needs RDMA atomics, and it has none",
				      name);
	if (getenv("MLX5_QP_SIGNATURE"))
		return mori_log_error(
			EOPNOTSUPP,
			"IBGDA's work requests have no signature; unset MLX5_QP_SIGNATURE");
	return 0;
}

int mori_mlx5_open(struct mori_mlx5 *mlx5, struct mori_net_device *device)
{
	struct ibv_parent_domain_init_attr attr = {
		.pd = mori_net_verbs_pd(device),
		.comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS |
			     IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
		.alloc = take_memory,
		.free = keep_memory,
		.pd_context = mlx5,
	};
	int err = check_device(attr.pd->context, device->name);

	if (err)
		return err;
	mlx5->device_cq.device = device;
	mlx5->library = dlopen(LIBRARY, RTLD_NOW);
	if (mlx5->library)
		mlx5->create_cq = dlsym(mlx5->library, "mlx5dv_create_cq");
	if (mlx5->create_cq)
		mlx5->init_obj = dlsym(mlx5->library, "mlx5dv_init_obj");
	if (!mlx5->init_obj)
		return mori_log_error(ELIBACC, "IBGDA needs rdma-core's " LIBRARY ": %s",
				      dlerror());
	mlx5->domain = ibv_alloc_parent_domain(attr.pd->context, &attr);
	return mlx5->domain ? 0
			    : mori_log_errno(errno, "%s: ibv_alloc_parent_domain", device->name);
}

void mori_mlx5_close(struct mori_mlx5 *mlx5)
{
	if (mlx5->domain)
		ibv_dealloc_pd(mlx5->domain);
	if (mlx5->library)
		dlclose(mlx5->library);
}

/* A request is posted only once its CQE's slot is free, so nobody keeps the CQ's consumer index. */
static int create_cq(struct mori_mlx5 *mlx5, uint32_t depth, struct mori_mlx5_qp *qp)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = depth - 1,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
		.flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN,
		.parent_domain = mlx5->domain,
	};
	struct mlx5dv_cq_init_attr size = { .comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE,
					    .cqe_size = MORI_MLX5_ENTRY_BYTES };

	qp->cq = ibv_cq_ex_to_cq(mlx5->create_cq(mlx5->domain->context, &attr, &size));
	return qp->cq ? 0
		      : mori_log_errno(errno, "%s: mlx5dv_create_cq, depth %u",
				       mlx5->device_cq.device->name, depth);
}

/* Without sq_sig_all, mlx5_ib never has a read's or an atomic's result put in the CQE. */
static int create_qp(struct mori_mlx5 *mlx5, uint32_t depth, struct mori_mlx5_qp *qp)
{
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = qp->cq,
		.recv_cq = qp->cq,
		.cap = { .max_send_wr = depth,
			 .max_send_sge = 1,
			 .max_inline_data = sizeof(uint64_t) },
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = mlx5->domain,
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ |
				  IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
				  IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
	};

	qp->ibv = ibv_create_qp_ex(mlx5->domain->context, &attr);
	return qp->ibv ? mori_net_verbs_adopt(&mlx5->device_cq, qp->ibv, &qp->net)
		       : mori_log_errno(errno, "%s: ibv_create_qp_ex, depth %u",
					mlx5->device_cq.device->name, depth);
}

static int find_queues(struct mori_mlx5 *mlx5, uint32_t depth, struct mori_mlx5_qp *qp)
{
	const char *name = mlx5->device_cq.device->name;
	struct mlx5dv_qp sq = { 0 };
	struct mlx5dv_cq cq = { 0 };
	struct mlx5dv_obj objects = { .qp = { qp->ibv, &sq }, .cq = { qp->cq, &cq } };
	int err = mlx5->init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ);

	if (err)
		return mori_log_errno(err, "%s: mlx5dv_init_obj", name);
	if (sq.sq.wqe_cnt != depth || cq.cqe_cnt != depth)
		return mori_log_error(EPROTO, "%s: libmlx5 made %u WQEs and %u CQEs; expected %u",
				      name, sq.sq.wqe_cnt, cq.cqe_cnt, depth);
	qp->queue = (struct mori_ibgda_queue){ sq.sq.buf, cq.buf,	   (uint64_t *)sq.dbrec,
					       sq.bf.reg, qp->ibv->qp_num, depth };
	return 0;
}

int mori_mlx5_qp_create(struct mori_mlx5 *mlx5, uint32_t depth, struct mori_queue_memory *memory,
			struct mori_mlx5_qp *qp)
{
	int err;

	mlx5->memory = memory;
	err = create_cq(mlx5, depth, qp);
	if (!err)
		err = create_qp(mlx5, depth, qp);
	return err ? err : find_queues(mlx5, depth, qp);
}

void mori_mlx5_qp_destroy(struct mori_mlx5_qp *qp)
{
	mori_net_qp_destroy(qp->net);
	if (qp->cq)
		ibv_destroy_cq(qp->cq);
	*qp = (struct mori_mlx5_qp){ 0 };
}

uint16_t mori_mlx5_submitted(const struct mori_ibgda_queue *queue)
{
	return be32toh(__atomic_load_n(queue->record, __ATOMIC_ACQUIRE) >> 32);
}

static enum ibv_wc_status status_of(uint8_t syndrome)
{
	static const struct {
		uint8_t syndrome;
		enum ibv_wc_status status;
	} statuses[] = {
		{ MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, IBV_WC_RETRY_EXC_ERR },
		{ MLX5_CQE_SYNDROME_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR },
		{ MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR },
		{ MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR, IBV_WC_REM_INV_REQ_ERR },
		{ MLX5_CQE_SYNDROME_REMOTE_OP_ERR, IBV_WC_REM_OP_ERR },
		{ MLX5_CQE_SYNDROME_BAD_RESP_ERR, IBV_WC_BAD_RESP_ERR },
		{ MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, IBV_WC_LOC_PROT_ERR },
		{ MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, IBV_WC_LOC_LEN_ERR },
		{ MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, IBV_WC_LOC_QP_OP_ERR },
	};

	for (size_t i = 0; i < ARRAY_SIZE(statuses); i++)
		if (statuses[i].syndrome == syndrome)
			return statuses[i].status;
	return IBV_WC_GENERAL_ERR;
}

static bool has_outcome(const struct mori_ibgda_queue *queue, uint16_t ticket, uint32_t outcome)
{
	return mori_mlx5_cqe_is(__atomic_load_n(mori_mlx5_cqe_end(queue, ticket), __ATOMIC_ACQUIRE),
				queue->depth, ticket, outcome);
}

int mori_mlx5_poll(const struct mori_ibgda_queue *queue, uint16_t end)
{
	uint16_t last = end - 1;
	struct mlx5_err_cqe *cqe = (void *)mori_mlx5_entry(queue->cqes, queue->depth, last);
	/* Read first: once the first lap has ended, no entry is invalid. */
	bool is_unused = __atomic_load_n(&cqe->op_own, __ATOMIC_ACQUIRE) >> 4 == MLX5_CQE_INVALID;

	if ((!end && is_unused) || has_outcome(queue, last, MORI_MLX5_CQE_SUCCESS) ||
	    (uint16_t)(mori_mlx5_submitted(queue) - end) >= queue->depth)
		return 0;
	if (!has_outcome(queue, last, MORI_MLX5_CQE_ERROR))
		return -EAGAIN;
	/* The requests after the one that failed are only flushed. */
	while (has_outcome(queue, (uint16_t)(last - 1), MORI_MLX5_CQE_ERROR))
		last--;
	cqe = (void *)mori_mlx5_entry(queue->cqes, queue->depth, last);
	return status_of(cqe->syndrome);
}
