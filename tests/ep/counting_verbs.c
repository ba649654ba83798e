/*
 * A libibverbs whose NIC completes every request at once and only counts it. Writes with an
 * immediate are copied, within this process, since the proxies' control messages must arrive.
 */
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdlib.h>

#include "runtime/net/net.h"
#include "tests/ep/flood.h"

#undef ibv_query_port
#undef ibv_reg_mr

#define CQ_DEPTH 65536
#define MOST_QPS 65536

struct cq {
	struct ibv_cq base;
	uint64_t made, polled, ids[CQ_DEPTH];
	/* Other threads add these, under the lock. */
	uint64_t received, reported;
	struct ibv_wc receives[CQ_DEPTH];
};

struct qp {
	struct ibv_qp base;
	uint32_t remote;
	uint64_t receive_id;
};

uint64_t counted_requests, counted_bytes;
static struct ibv_device counter;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct qp *qps[MOST_QPS];
static uint32_t qp_count;

static void deliver(const struct qp *from, __be32 immediate)
{
	const struct qp *qp;

	pthread_mutex_lock(&lock);
	qp = qps[from->remote];
	if (qp) {
		struct cq *cq = (struct cq *)qp->base.send_cq;

		cq->receives[cq->received % CQ_DEPTH] =
			(struct ibv_wc){ .wr_id = qp->receive_id,
					 .opcode = IBV_WC_RECV_RDMA_WITH_IMM,
					 .imm_data = immediate };
		__atomic_store_n(&cq->received, cq->received + 1, __ATOMIC_RELEASE);
	}
	pthread_mutex_unlock(&lock);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request,
		     struct ibv_recv_wr **refused MORI_UNUSED)
{
	((struct qp *)qp)->receive_id = request->wr_id;
	return 0;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request,
		     struct ibv_send_wr **refused MORI_UNUSED)
{
	struct cq *cq = (struct cq *)qp->send_cq;
	uint64_t requests = 0, bytes = 0;

	for (; request; request = request->next) {
		if (request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
			/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
			memcpy((void *)request->wr.rdma.remote_addr, (void *)request->sg_list->addr,
			       request->sg_list->length);
			deliver((struct qp *)qp, request->imm_data);
		} else if (request->opcode == IBV_WR_RDMA_WRITE &&
			   !(request->send_flags & IBV_SEND_INLINE)) {
			requests++;
			bytes += request->sg_list->length;
		}
		if (request->send_flags & IBV_SEND_SIGNALED)
			cq->ids[cq->made++ % CQ_DEPTH] = request->wr_id;
	}
	__atomic_fetch_add(&counted_requests, requests, __ATOMIC_RELAXED);
	__atomic_fetch_add(&counted_bytes, bytes, __ATOMIC_RELAXED);
	return 0;
}

static int poll_cq(struct ibv_cq *base, int most, struct ibv_wc *completions)
{
	struct cq *cq = (struct cq *)base;
	int count = 0;

	while (count < most && cq->polled < cq->made)
		completions[count++] = (struct ibv_wc){ .wr_id = cq->ids[cq->polled++ % CQ_DEPTH] };
	while (count < most && cq->reported < __atomic_load_n(&cq->received, __ATOMIC_ACQUIRE))
		completions[count++] = cq->receives[cq->reported++ % CQ_DEPTH];
	return count;
}

static void *zeros(size_t size)
{
	void *object = calloc(1, size);

	if (!object)
		abort();
	return object;
}

/* NOLINTBEGIN(bugprone-macro-parentheses,readability-inconsistent-declaration-parameter-name) */
#define RELEASE(name, type)                                                                        \
	int name(struct type *object)                                                              \
	{                                                                                          \
		free(object);                                                                      \
		return 0;                                                                          \
	}
RELEASE(ibv_close_device, ibv_context)
RELEASE(ibv_dealloc_pd, ibv_pd)
RELEASE(ibv_dereg_mr, ibv_mr)
RELEASE(ibv_destroy_cq, ibv_cq)

int ibv_destroy_qp(struct ibv_qp *qp)
{
	pthread_mutex_lock(&lock);
	qps[qp->qp_num] = NULL;
	pthread_mutex_unlock(&lock);
	free(qp);
	return 0;
}

struct ibv_device **ibv_get_device_list(int *count MORI_UNUSED)
{
	static struct ibv_device *list[] = { &counter, NULL };

	return list;
}

void ibv_free_device_list(struct ibv_device **list MORI_UNUSED)
{
}

const char *ibv_get_device_name(struct ibv_device *device MORI_UNUSED)
{
	return "counter";
}

struct ibv_context *ibv_open_device(struct ibv_device *device MORI_UNUSED)
{
	struct ibv_context *context = zeros(sizeof(*context));

	context->ops.post_send = post_send;
	context->ops.post_recv = post_recv;
	context->ops.poll_cq = poll_cq;
	context->async_fd = -1;
	return context;
}

int ibv_get_async_event(struct ibv_context *context MORI_UNUSED,
			struct ibv_async_event *event MORI_UNUSED)
{
	return -1;
}

int ibv_query_port(struct ibv_context *context MORI_UNUSED, uint8_t port MORI_UNUSED,
		   struct _compat_ibv_port_attr *out)
{
	struct ibv_port_attr *attr = (struct ibv_port_attr *)out;

	attr->state = IBV_PORT_ACTIVE;
	attr->active_mtu = IBV_MTU_4096;
	attr->max_msg_sz = 1 << 30;
	return 0;
}

int ibv_query_device(struct ibv_context *context MORI_UNUSED, struct ibv_device_attr *attr)
{
	*attr = (struct ibv_device_attr){
		.max_qp_wr = 4096, .max_cqe = CQ_DEPTH, .max_mr_size = 1ul << 31, .max_sge = 1
	};
	return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context MORI_UNUSED)
{
	return zeros(sizeof(struct ibv_pd));
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd MORI_UNUSED, void *start MORI_UNUSED,
				size_t size MORI_UNUSED, uint64_t address MORI_UNUSED,
				unsigned int access MORI_UNUSED)
{
	return zeros(sizeof(struct ibv_mr));
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t size, int access)
{
	return ibv_reg_mr_iova2(pd, start, size, (uintptr_t)start, access);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth MORI_UNUSED,
			     void *owner MORI_UNUSED, struct ibv_comp_channel *channel MORI_UNUSED,
			     int vector MORI_UNUSED)
{
	struct cq *cq = zeros(sizeof(*cq));

	cq->base.context = context;
	return &cq->base;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd MORI_UNUSED, struct ibv_qp_init_attr *wanted)
{
	struct ibv_qp *qp = zeros(sizeof(struct qp));

	qp->context = wanted->send_cq->context;
	qp->send_cq = wanted->send_cq;
	pthread_mutex_lock(&lock);
	qp->qp_num = ++qp_count % MOST_QPS;
	qps[qp->qp_num] = (struct qp *)qp;
	pthread_mutex_unlock(&lock);
	return qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	if (mask & IBV_QP_DEST_QPN)
		((struct qp *)qp)->remote = attr->dest_qp_num;
	return 0;
}
/* NOLINTEND(bugprone-macro-parentheses,readability-inconsistent-declaration-parameter-name) */

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
__typeof__(mori_gid_read) __wrap_mori_gid_read;
__typeof__(mori_net_open_tcp) __wrap_mori_net_open_tcp;

int __wrap_mori_gid_read(const char *root MORI_UNUSED, const char *device MORI_UNUSED,
			 int port MORI_UNUSED, int index MORI_UNUSED, struct mori_gid *out)
{
	*out = (struct mori_gid){ 0 };
	return 0;
}

/* No machine lists this NIC, so it comes in where TCP would. */
int __wrap_mori_net_open_tcp(const char *name MORI_UNUSED, const uint8_t address[16] MORI_UNUSED,
			     const struct mori_net_path *path, struct mori_net_device **out)
{
	static const struct mori_pci card = { .numa = -1 };

	return mori_net_open_verbs(&(struct mori_nic){ "counter", .pci = &card, .port = 1 }, path,
				   out);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
