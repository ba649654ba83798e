/* The RDMA transport: reliable connections through libibverbs. */
#include <endian.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

#include "runtime/base/log.h"
#include "runtime/base/socket.h"
#include "runtime/net/net.h"

/* Some providers default to 1, which dies at the first router. */
#define HOP_LIMIT 255
#define RETRIES 7
/* Soft-RoCE takes 7 to mean for ever, so that a dead path would never be reported. */
#define SOFTWARE_RETRIES 6
#define RNR_TIMER 12
/* 4.096 us times 2 to this power: 67 ms, and more where a busy CPU stands in for the NIC. */
#define ACK_TIMEOUT 14
#define SOFTWARE_ACK_TIMEOUT 16
#define INLINE_BYTES 32
#define PSN_MASK 0xffffff
#define POLL_BATCH 32
#define MAX_READS_IN_FLIGHT 128

#define PCI_BROADCOM 0x14e4
#define PCI_PENSANDO 0x1dd8
#define DEFAULT_WINDOW (8 << 20)

struct device {
	struct mori_net_device base;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct mori_net_path path;
	int port;
	uint16_t lid;
	enum ibv_mtu mtu;
	bool infiniband;
	int max_pieces, max_read_pieces;
	int reads_issued, reads_served; /* at a time, by one queue pair */
	bool broken;
	int state; /* what mori_net_check() says */
};

struct region {
	struct mori_net_region base;
	struct ibv_mr *mr;
};

struct cq {
	struct mori_net_cq base;
	struct ibv_cq *cq;
	struct ibv_comp_channel *channel;
};

struct queue {
	struct mori_net_queue base;
	struct ibv_qp *qp;
	uint32_t psn, inline_bytes;
	int gid_index, max_pieces;
	bool reads;
};

struct wire_address {
	uint8_t gid[16];
	uint32_t qpn_be, psn_be;
	uint16_t lid_be;
	uint8_t mtu, infiniband;
	uint8_t reads_served, unused[3];
};
static_assert(sizeof(struct wire_address) == 32, "the address is sent as bytes");
static_assert(sizeof(struct wire_address) <= sizeof(struct mori_net_address), "and must fit");

static void verbs_close(struct mori_net_device *base)
{
	struct device *device = (struct device *)base;

	if (device->pd)
		ibv_dealloc_pd(device->pd);
	if (device->context)
		ibv_close_device(device->context);
	free(device);
}

static int verbs_region_register(struct mori_net_device *base,
				 const struct mori_net_region_config *config,
				 struct mori_net_region **out)
{
	/* Relaxed ordering is optional: a device without it ignores the bit. Never atomics. */
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
		     (config->readable ? IBV_ACCESS_REMOTE_READ : 0) |
		     (config->strict_order ? 0 : IBV_ACCESS_RELAXED_ORDERING);
	struct ibv_pd *pd = ((struct device *)base)->pd;
	struct region *region = calloc(1, sizeof(*region));
	int err;

	if (!region)
		return -ENOMEM;
	/* Either way, requests name the memory by its address in this process. */
	if (config->dmabuf)
		region->mr = ibv_reg_dmabuf_mr(pd, config->dmabuf_offset, config->size,
					       (uintptr_t)config->start, config->dmabuf_fd, access);
	else
		region->mr = ibv_reg_mr(pd, config->start, config->size, access);
	if (!region->mr) {
		err = mori_negative_errno(errno);
		free(region);
		return err;
	}
	region->base =
		(struct mori_net_region){ base, region->mr->lkey, region->mr->rkey, config->gpu };
	*out = &region->base;
	return 0;
}

static void verbs_region_deregister(struct mori_net_region *base)
{
	ibv_dereg_mr(((struct region *)base)->mr);
	free(base);
}

static void verbs_cq_destroy(struct mori_net_cq *base)
{
	struct cq *cq = (struct cq *)base;

	if (cq->cq)
		ibv_destroy_cq(cq->cq);
	if (cq->channel)
		ibv_destroy_comp_channel(cq->channel);
	free(cq);
}

static int make_nonblocking(int fd)
{
	return fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK);
}

static int verbs_cq_create(struct mori_net_device *base, int depth, bool waitable,
			   struct mori_net_cq **out)
{
	struct ibv_context *context = ((struct device *)base)->context;
	struct cq *cq = calloc(1, sizeof(*cq));
	int err;

	if (!cq)
		return mori_log_errno(ENOMEM, "%s: allocate a completion queue", base->name);
	if (waitable)
		cq->channel = ibv_create_comp_channel(context);
	if (!waitable || (cq->channel && !make_nonblocking(cq->channel->fd)))
		cq->cq = ibv_create_cq(context, depth, NULL, cq->channel, 0);
	if (!cq->cq) {
		err = mori_log_errno(errno, "%s: create a completion queue of %d", base->name,
				     depth);
		verbs_cq_destroy(&cq->base);
		return err;
	}
	cq->base = (struct mori_net_cq){ .device = base,
					 .progress_fd = -1,
					 .wait_fd = waitable ? cq->channel->fd : -1 };
	*out = &cq->base;
	return 0;
}

static int verbs_arm(struct mori_net_cq *base)
{
	struct cq *cq = (struct cq *)base;
	struct ibv_cq *woken;
	void *context;
	int err;

	while (!ibv_get_cq_event(cq->channel, &woken, &context))
		ibv_ack_cq_events(woken, 1);
	err = ibv_req_notify_cq(cq->cq, 0);
	return err ? mori_log_errno(err, "%s: arm a completion queue", base->device->name) : 0;
}

static void verbs_queue_destroy(struct mori_net_queue *base)
{
	struct queue *queue = (struct queue *)base;

	if (queue->qp)
		ibv_destroy_qp(queue->qp);
	free(queue);
}

static int create_qp(struct device *device, struct queue *queue, struct ibv_cq *cq,
		     const struct mori_net_queue_config *config)
{
	struct ibv_qp_init_attr wanted = {
		.send_cq = cq,
		.recv_cq = cq,
		.qp_type = IBV_QPT_RC,
		.cap = { .max_send_wr = config->depth,
			 .max_recv_wr = MAX(config->receives, 1),
			 .max_send_sge = queue->max_pieces,
			 .max_recv_sge = 1,
			 .max_inline_data = INLINE_BYTES },
	};
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT,
				    .pkey_index = device->path.pkey_index,
				    .port_num = device->port,
				    .qp_access_flags =
					    IBV_ACCESS_REMOTE_WRITE |
					    (queue->reads ? IBV_ACCESS_REMOTE_READ : 0) };
	int err;

	queue->qp = ibv_create_qp(device->pd, &wanted);
	if (!queue->qp && errno == EINVAL) {
		wanted.cap.max_inline_data = 0;
		queue->qp = ibv_create_qp(device->pd, &wanted);
	}
	if (!queue->qp)
		return mori_log_errno(errno, "%s: create a queue pair of %d", device->base.name,
				      config->depth);
	queue->inline_bytes = wanted.cap.max_inline_data;
	err = ibv_modify_qp(queue->qp, &init,
			    IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
	return err ? mori_log_errno(err, "%s: ibv_modify_qp to INIT, P_Key index %d",
				    device->base.name, device->path.pkey_index)
		   : 0;
}

static int verbs_queue_create(struct mori_net_cq *cq, const struct mori_net_queue_config *config,
			      struct mori_net_queue **out)
{
	struct device *device = (struct device *)cq->device;
	struct queue *queue = calloc(1, sizeof(*queue));
	struct wire_address address;
	int err;

	if (!queue)
		return mori_log_errno(ENOMEM, "%s: allocate a queue", device->base.name);
	queue->reads = config->reads;
	queue->max_pieces = MAX(1, MIN(config->max_pieces, device->max_pieces));
	queue->gid_index = device->base.gid_index;
	err = mori_random(&queue->psn, sizeof(queue->psn));
	if (!err)
		err = create_qp(device, queue, ((struct cq *)cq)->cq, config);
	if (err) {
		verbs_queue_destroy(&queue->base);
		return err;
	}
	queue->psn &= PSN_MASK;
	address = (struct wire_address){ .qpn_be = htobe32(queue->qp->qp_num),
					 .psn_be = htobe32(queue->psn),
					 .lid_be = htobe16(device->lid),
					 .mtu = device->mtu,
					 .infiniband = device->infiniband,
					 .reads_served = queue->reads ? device->reads_served : 1 };
	memcpy(address.gid, device->base.address, sizeof(address.gid));
	memcpy(&queue->base.address, &address, sizeof(address));
	queue->base.cq = cq;
	*out = &queue->base;
	return 0;
}

static int verbs_queue_connect(struct mori_net_queue *base, const struct mori_net_address *bytes)
{
	struct device *device = (struct device *)base->cq->device;
	struct queue *queue = (struct queue *)base;
	char text[INET6_ADDRSTRLEN];
	struct wire_address remote;
	struct ibv_qp_attr attr;
	int err;

	memcpy(&remote, bytes, sizeof(remote));
	if (remote.infiniband != device->infiniband)
		return mori_log_error(ENETUNREACH, "%s: one end is InfiniBand, the other Ethernet",
				      device->base.name);
	attr = (struct ibv_qp_attr){
		.qp_state = IBV_QPS_RTR,
		/* Both ends must cut packets alike. */
		.path_mtu = MIN(device->mtu, (enum ibv_mtu)remote.mtu),
		.dest_qp_num = be32toh(remote.qpn_be),
		.rq_psn = be32toh(remote.psn_be),
		.max_dest_rd_atomic = queue->reads ? device->reads_served : 1,
		.min_rnr_timer = RNR_TIMER,
		.ah_attr = { .is_global = !device->infiniband ||
					  memcmp(remote.gid, device->base.address, 8),
			     .dlid = be16toh(remote.lid_be),
			     .sl = device->path.service_level,
			     .port_num = device->port,
			     .grh = { .sgid_index = queue->gid_index,
				      .hop_limit = HOP_LIMIT,
				      .traffic_class = device->path.traffic_class } },
	};
	memcpy(attr.ah_attr.grh.dgid.raw, remote.gid, sizeof(remote.gid));
	err = ibv_modify_qp(queue->qp, &attr,
			    IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				    IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
				    IBV_QP_MIN_RNR_TIMER);
	if (err)
		return mori_log_errno(err, "%s: find a path to %s", device->base.name,
				      mori_address_text(remote.gid, text));
	attr = (struct ibv_qp_attr){
		.qp_state = IBV_QPS_RTS,
		.timeout = device->path.ack_timeout,
		.retry_cnt = device->base.software ? SOFTWARE_RETRIES : RETRIES,
		.rnr_retry = RETRIES,
		.sq_psn = queue->psn,
		.max_rd_atomic = MAX(1, MIN(device->reads_issued, remote.reads_served)),
	};
	err = ibv_modify_qp(queue->qp, &attr,
			    IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				    IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
	return err ? mori_log_errno(err, "%s: make a queue pair ready", device->base.name) : 0;
}

/* Whether @write can be one more piece of @request, which carries @size bytes so far. */
static bool continues(const struct queue *queue, const struct ibv_send_wr *request, uint64_t size,
		      const struct mori_net_write *write)
{
	const struct device *device = (struct device *)queue->base.cq->device;

	return request->num_sge < queue->max_pieces &&
	       write->remote_address == request->wr.rdma.remote_addr + size &&
	       write->remote_key == request->wr.rdma.rkey && size && write->size &&
	       request->opcode != IBV_WR_RDMA_WRITE_WITH_IMM &&
	       write->read == (request->opcode == IBV_WR_RDMA_READ) &&
	       (!write->read || request->num_sge < device->max_read_pieces) &&
	       !(request->send_flags & IBV_SEND_SIGNALED) &&
	       size + write->size <= device->base.limits.message_bytes;
}

static int verbs_post(struct mori_net_queue *base, const struct mori_net_write *writes, int count)
{
	struct ibv_send_wr requests[MORI_NET_MAX_POST], *request = NULL, *refused;
	struct queue *queue = (struct queue *)base;
	struct ibv_sge pieces[MORI_NET_MAX_POST];
	bool on_host = true;
	uint64_t size = 0;
	int err;

	if (count < 1 || count > MORI_NET_MAX_POST)
		return mori_log_error(EINVAL, "cannot post %d writes at once", count);
	for (int i = 0; i < count; i++) {
		const struct mori_net_write *write = &writes[i];

		if (!request || !continues(queue, request, size, write)) {
			request = request ? request + 1 : requests;
			*request = (struct ibv_send_wr){
				.next = request + 1,
				.sg_list = &pieces[i],
				.opcode = write->read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
				.wr.rdma = { write->remote_address, write->remote_key },
			};
			size = 0;
			on_host = true;
		}
		pieces[i] = (struct ibv_sge){ (uintptr_t)write->source, write->size,
					      write->region->local_key };
		size += write->size;
		/* The CPU copies inline bytes, and it cannot read a GPU's memory. */
		on_host &= !write->region->gpu;
		request->wr_id = write->id;
		request->num_sge++;
		if (write->immediate) {
			request->opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
			request->imm_data = htobe32(write->immediate);
		}
		request->send_flags = write->signal ? IBV_SEND_SIGNALED : 0;
		if (size <= queue->inline_bytes && on_host && !write->read)
			request->send_flags |= IBV_SEND_INLINE;
	}
	request->next = NULL;
	err = ibv_post_send(queue->qp, requests, &refused);
	return err ? mori_log_errno(err, "%s: post a request", base->cq->device->name) : 0;
}

static int verbs_post_receives(struct mori_net_queue *base, uint64_t id, int count)
{
	struct ibv_recv_wr request = { .wr_id = id }, *refused;
	int err = 0;

	for (int i = 0; i < count && !err; i++)
		err = ibv_post_recv(((struct queue *)base)->qp, &request, &refused);
	return err ? mori_log_errno(err, "%s: ibv_post_recv", base->cq->device->name) : 0;
}

static int verbs_poll(struct mori_net_cq *base, struct mori_net_completion *completions, int max)
{
	struct ibv_wc done[POLL_BATCH];
	int count = ibv_poll_cq(((struct cq *)base)->cq, MIN(max, POLL_BATCH), done);

	if (count < 0)
		return mori_log_errno(EIO, "%s: poll a completion queue", base->device->name);
	for (int i = 0; i < count; i++) {
		completions[i] = (struct mori_net_completion){ .id = done[i].wr_id };
		if (done[i].status == IBV_WC_SUCCESS) {
			if (done[i].opcode == IBV_WC_RECV_RDMA_WITH_IMM)
				completions[i].immediate = be32toh(done[i].imm_data);
			continue;
		}
		completions[i].err = done[i].status == IBV_WC_RETRY_EXC_ERR ? -EHOSTUNREACH : -EIO;
		completions[i].reason = ibv_wc_status_str(done[i].status);
	}
	return count;
}

/*
 * Before Linux 5.12, a fork() can part a process from the pages that its MRs pin, and the NIC then
 * uses the child's. libibverbs keeps such pages out of children, if it is told in time.
 */
static int make_fork_safe(const char *name)
{
	int err = ibv_is_fork_initialized() == IBV_FORK_DISABLED ? ibv_fork_init() : 0;

	if (err == EINVAL)
		return mori_log_error(
			err,
			"%s: ibv_fork_init: another library has registered memory first, so a fork() could corrupt transfers; set RDMAV_FORK_SAFE=1",
			name);
	return err ? mori_log_errno(err, "%s: ibv_fork_init", name) : 0;
}

static int open_context(struct device *device)
{
	const char *name = device->base.name;
	struct ibv_device **list = ibv_get_device_list(NULL), **found = list;
	int err = 0;

	if (!list)
		return mori_log_errno(errno, "%s: list RDMA devices", name);
	while (*found && strcmp(ibv_get_device_name(*found), name))
		found++;
	device->context = *found ? ibv_open_device(*found) : NULL;
	if (!*found)
		err = mori_log_error(ENODEV, "%s: libibverbs does not list it", name);
	else if (!device->context)
		err = mori_log_errno(errno, "%s: open", name);
	ibv_free_device_list(list);
	return err;
}

static int read_port(struct device *device)
{
	const char *name = device->base.name;
	int index = device->path.gid_index;
	struct ibv_port_attr port;
	struct mori_gid gid;
	int err = ibv_query_port(device->context, device->port, &port);

	if (err)
		return mori_log_errno(err, "%s: query port %d", name, device->port);
	if (port.state != IBV_PORT_ACTIVE)
		return mori_log_error(ENETDOWN, "%s: port %d is not active", name, device->port);
	device->base.limits.message_bytes = port.max_msg_sz;
	device->lid = port.lid;
	device->mtu = port.active_mtu;
	while (device->path.mtu && device->mtu > IBV_MTU_256 &&
	       128 << device->mtu > device->path.mtu)
		device->mtu--;
	if (mori_gid_read("", name, device->port, device->infiniband ? MAX(index, 0) : index, &gid))
		return mori_log_error(EADDRNOTAVAIL, "%s: %s", name,
				      index < 0 ? "it has no GID" : "the chosen GID slot is empty");
	device->base.gid_index = gid.index;
	memcpy(device->base.address, gid.bytes, sizeof(gid.bytes));
	return 0;
}

static int verbs_check(struct mori_net_device *base)
{
	struct device *device = (struct device *)base;
	struct ibv_async_event event;
	bool port_changed = false;

	while (!ibv_get_async_event(device->context, &event)) {
		enum ibv_event_type type = event.event_type;

		ibv_ack_async_event(&event);
		port_changed |= type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_PORT_ERR ||
				type == IBV_EVENT_GID_CHANGE || type == IBV_EVENT_LID_CHANGE;
		/* After these, work gets no completion at all. */
		if (type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR) {
			device->broken = true;
			device->state = mori_log_error(ENODEV, "%s: %s", base->name,
						       ibv_event_type_str(type));
		}
	}
	if (port_changed && !device->broken)
		device->state = read_port(device);
	return device->state;
}

static int read_limits(struct device *device, const struct mori_nic *nic)
{
	struct mori_net_limits *limits = &device->base.limits;
	int vendor = nic->pci ? nic->pci->vendor : 0;
	struct ibv_device_attr attr;
	int err = ibv_query_device(device->context, &attr);

	if (err)
		return mori_log_errno(err, "%s: query its limits", nic->name);
	limits->queue_depth = attr.max_qp_wr;
	limits->cq_depth = attr.max_cqe;
	limits->region_bytes = attr.max_mr_size;
	limits->window_bytes = DEFAULT_WINDOW;
	device->max_pieces = attr.max_sge;
	device->max_read_pieces = attr.max_sge_rd;
	device->reads_issued = MIN(attr.max_qp_init_rd_atom, MAX_READS_IN_FLIGHT);
	device->reads_served = MIN(attr.max_qp_rd_atom, MAX_READS_IN_FLIGHT);
	/* Users of these two report exhausted retries after larger bursts. */
	if (vendor == PCI_BROADCOM)
		limits->window_bytes = 3 << 19;
	if (vendor == PCI_PENSANDO) {
		limits->window_bytes = 2 << 20;
		/* Whatever it advertises. */
		device->max_pieces = MIN(device->max_pieces, 2);
		limits->queue_depth = MIN(limits->queue_depth, 32767);
	}
	return 0;
}

static const struct mori_net_ops verbs_ops = {
	.close = verbs_close,
	.check = verbs_check,
	.region_register = verbs_region_register,
	.region_deregister = verbs_region_deregister,
	.cq_create = verbs_cq_create,
	.cq_destroy = verbs_cq_destroy,
	.queue_create = verbs_queue_create,
	.queue_connect = verbs_queue_connect,
	.queue_destroy = verbs_queue_destroy,
	.post = verbs_post,
	.post_receives = verbs_post_receives,
	.poll = verbs_poll,
	.arm = verbs_arm,
};

int mori_net_open_verbs(const struct mori_nic *nic, const struct mori_net_path *path,
			struct mori_net_device **out)
{
	struct device *device = calloc(1, sizeof(*device));
	int err;

	if (!device)
		return mori_log_errno(ENOMEM, "%s: allocate a device", nic->name);
	device->base.ops = &verbs_ops;
	MORI_COPY_TEXT(device->base.name, nic->name);
	device->base.numa = nic->pci ? nic->pci->numa : -1;
	device->base.software = !nic->pci;
	device->base.rdma = true;
	device->path = *path;
	if (!path->ack_timeout)
		device->path.ack_timeout = nic->pci ? ACK_TIMEOUT : SOFTWARE_ACK_TIMEOUT;
	device->port = nic->port;
	device->infiniband = nic->infiniband;
	err = make_fork_safe(nic->name);
	if (!err)
		err = open_context(device);
	if (!err)
		err = read_port(device);
	if (!err)
		err = read_limits(device, nic);
	if (!err) {
		device->base.event_fd = device->context->async_fd;
		make_nonblocking(device->base.event_fd);
		device->pd = ibv_alloc_pd(device->context);
		if (!device->pd)
			err = mori_log_errno(errno, "%s: allocate a protection domain", nic->name);
	}
	if (err) {
		verbs_close(&device->base);
		return err;
	}
	*out = &device->base;
	return 0;
}
