#include "tests/io/verbs_standin.h"

#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/base/util.h"
#include "runtime/gpu/gpu.h"
#include "runtime/topo/topo.h"

#undef ibv_query_port
#undef ibv_reg_mr

#define MAX_OBJECTS 4096
#define MAX_DESTROYED 64
#define LOCKED(...)                                                                                \
	do {                                                                                       \
		pthread_mutex_lock(&lock);                                                         \
		__VA_ARGS__;                                                                       \
		pthread_mutex_unlock(&lock);                                                       \
	} while (0)

struct region {
	struct ibv_mr mr;
	uint64_t address; /* by which requests name it */
	char *bytes;
	int access;
	void *mapping; /* of a whole dma-buf, or NULL */
	size_t mapping_size;
};

struct work {
	struct ibv_send_wr request;
	struct ibv_sge pieces[STANDIN_PIECES];
};

struct queue {
	struct ibv_qp qp;
	struct work ring[STANDIN_DEPTH];
	unsigned int posted, done, freed, depth, remote;
	bool failed;
};

/* A write that is still on the bus between a NIC and the GPU. */
struct lagging {
	struct lagging *next;
	char *to;
	size_t size;
	int nic;
	bool pushed;
	char bytes[];
};

struct standin standin;
static struct lagging *lagging;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_device devices[STANDIN_NICS];
static struct ibv_context *contexts[MAX_OBJECTS];
static struct region *mrs[MAX_OBJECTS];
static struct queue *queues[MAX_OBJECTS];
static struct queue destroyed[MAX_DESTROYED];
static unsigned int context_count, region_count, queue_count, destroyed_count;

void standin_reset(void)
{
	standin = (struct standin){ .advertised_mr_size = UINT64_MAX, .true_mr_size = UINT64_MAX };
	standin.advertised_depth = STANDIN_DEPTH;
	context_count = region_count = queue_count = destroyed_count = 0;
}

static int nic_of(const struct ibv_context *context)
{
	return (int)(context->device - devices);
}

void standin_break(int nic)
{
	standin.mute |= 1 << nic;
	for (unsigned int i = 0; i < context_count; i++)
		if (contexts[i] && nic_of(contexts[i]) == nic)
			eventfd_write(contexts[i]->async_fd, 1);
}

static char *find_bytes(const struct queue *queue, uint32_t key, uint64_t address, uint64_t size,
			int access)
{
	const struct region *region = key < region_count ? mrs[key] : NULL;

	if (!region || region->mr.pd != queue->qp.pd || (region->access & access) != access ||
	    address < region->address || address + size > region->address + region->mr.length)
		return NULL;
	return region->bytes + (address - region->address);
}

static void write_to(int nic, const struct region *region, char *to, const char *from, size_t size)
{
	struct lagging **end = &lagging;
	bool relaxed = region->access & IBV_ACCESS_RELAXED_ORDERING;

	for (; *end; end = &(*end)->next)
		(*end)->pushed |= !relaxed && (*end)->nic == nic;
	if (!standin.relaxed_lags || !relaxed || to < standin.gpu_start || to >= standin.gpu_end) {
		memcpy(to, from, size);
		return;
	}
	*end = malloc(sizeof(**end) + size);
	**end = (struct lagging){ NULL, to, size, nic };
	memcpy((*end)->bytes, from, size);
}

static void push(void)
{
	for (struct lagging *write; (write = lagging) && write->pushed; free(write)) {
		memcpy(write->to, write->bytes, write->size);
		lagging = write->next;
	}
}

static enum ibv_wc_status carry_out(const struct queue *queue, const struct work *work)
{
	const struct queue *remote = queues[queue->remote];
	uint64_t address = work->request.wr.rdma.remote_addr;
	bool read = work->request.opcode == IBV_WR_RDMA_READ;
	int here = nic_of(queue->qp.context), there = remote ? nic_of(remote->qp.context) : 0;

	if (standin.cut_after && !--standin.cut_after)
		standin.cut |= 1 << standin.cut_nic;
	if (!remote || standin.cut & (1 << here | 1 << there) ||
	    (standin.rail_only && here != there))
		return IBV_WC_RETRY_EXC_ERR;
	for (int i = 0; i < work->request.num_sge; i++) {
		const struct ibv_sge *piece = &work->pieces[i];
		char *local = find_bytes(queue, piece->lkey, piece->addr, piece->length, 0);
		char *far = find_bytes(remote, work->request.wr.rdma.rkey, address, piece->length,
				       read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE);

		if (!local || !far)
			return local ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR;
		if (read)
			push();
		write_to(read ? here : there, mrs[read ? piece->lkey : work->request.wr.rdma.rkey],
			 read ? local : far, read ? far : local, piece->length);
		address += piece->length;
	}
	return IBV_WC_SUCCESS;
}

int standin_deliver_late(void)
{
	int count = 0;

	pthread_mutex_lock(&lock);
	for (struct queue *queue = destroyed; queue < destroyed + destroyed_count; queue++)
		for (; queue->done != queue->posted; count++)
			carry_out(queue, &queue->ring[queue->done++ % STANDIN_DEPTH]);
	destroyed_count = 0;
	pthread_mutex_unlock(&lock);
	return count;
}

static int advance(struct queue *queue, struct ibv_wc *completion)
{
	while (queue->done != queue->posted) {
		const struct work *work = &queue->ring[queue->done++ % STANDIN_DEPTH];
		enum ibv_wc_status status =
			queue->failed ? IBV_WC_WR_FLUSH_ERR : carry_out(queue, work);

		queue->failed = status;
		if (status || work->request.send_flags & IBV_SEND_SIGNALED) {
			*completion = (struct ibv_wc){ work->request.wr_id, status };
			queue->freed = queue->done;
			return 1;
		}
	}
	return 0;
}

/* The last queue goes first, so that work ends out of order across queues. */
static int poll_cq(struct ibv_cq *cq, int max, struct ibv_wc *completions)
{
	int count = 0;

	if (standin.mute & 1 << nic_of(cq->context))
		return 0;
	pthread_mutex_lock(&lock);
	for (unsigned int i = queue_count; i-- > standin.mute_below && count < max;)
		if (queues[i] && queues[i]->qp.send_cq == cq)
			count += advance(queues[i], &completions[count]);
	pthread_mutex_unlock(&lock);
	return count;
}

static int take(struct queue *queue, const struct ibv_send_wr *request)
{
	struct work *work = &queue->ring[queue->posted % STANDIN_DEPTH];
	uint64_t size = 0;

	for (int i = 0; i < request->num_sge; i++) {
		char *start = (char *)(uintptr_t)request->sg_list[i].addr;

		size += request->sg_list[i].length;
		if (request->send_flags & IBV_SEND_INLINE && start >= standin.gpu_start &&
		    start < standin.gpu_end)
			return EFAULT;
	}
	if (queue->posted - queue->freed == queue->depth || request->num_sge > STANDIN_PIECES ||
	    size > STANDIN_MESSAGE || queue->qp.state != IBV_QPS_RTS)
		return ENOMEM;
	work->request = *request;
	memcpy(work->pieces, request->sg_list, request->num_sge * sizeof(*work->pieces));
	standin.queues_used += ++queue->posted == 2; /* the first is a probe */
	standin.requests++;
	standin.signalled += !!(request->send_flags & IBV_SEND_SIGNALED);
	return 0;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
	int err = 0;

	standin.doorbells++;
	for (; request && !err; request = request->next) {
		*refused = request;
		LOCKED(err = take((struct queue *)qp, request));
	}
	standin.violations += err != 0;
	return err;
}

static int req_notify_cq(struct ibv_cq *cq MORI_UNUSED, int solicited MORI_UNUSED)
{
	return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
	return standin.fork_unsafe ? IBV_FORK_DISABLED : IBV_FORK_UNNEEDED;
}

int ibv_fork_init(void)
{
	standin.fork_unsafe = standin.fork_init_is_late;
	return standin.fork_init_is_late ? EINVAL : 0;
}

struct ibv_device **ibv_get_device_list(int *count MORI_UNUSED)
{
	static struct ibv_device *list[] = { devices, devices + 1, devices + 2, devices + 3, NULL };

	return list;
}

void ibv_free_device_list(struct ibv_device **list MORI_UNUSED)
{
}

const char *ibv_get_device_name(struct ibv_device *device)
{
	static const char *const names[] = { "nic0", "nic1", "nic2", "nic3" };

	return names[device - devices];
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = calloc(1, sizeof(*context));

	context->device = device;
	context->ops.poll_cq = poll_cq;
	context->ops.post_send = post_send;
	context->ops.req_notify_cq = req_notify_cq;
	context->async_fd = eventfd(0, EFD_NONBLOCK);
	context->cmd_fd = (int)context_count;
	return contexts[context_count++] = context;
}

int ibv_close_device(struct ibv_context *context)
{
	contexts[context->cmd_fd] = NULL;
	close(context->async_fd);
	free(context);
	return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	eventfd_t count;

	event->event_type = IBV_EVENT_DEVICE_FATAL;
	return eventfd_read(context->async_fd, &count);
}

void ibv_ack_async_event(struct ibv_async_event *event MORI_UNUSED)
{
}

int ibv_query_port(struct ibv_context *context MORI_UNUSED, uint8_t number MORI_UNUSED,
		   struct _compat_ibv_port_attr *attributes)
{
	*(struct ibv_port_attr *)attributes = (struct ibv_port_attr){
		.state = IBV_PORT_ACTIVE, .active_mtu = IBV_MTU_4096, .max_msg_sz = STANDIN_MESSAGE
	};
	return 0;
}

int ibv_query_device(struct ibv_context *context MORI_UNUSED, struct ibv_device_attr *attributes)
{
	*attributes =
		(struct ibv_device_attr){ .max_mr_size = standin.advertised_mr_size,
					  .max_qp_wr = standin.advertised_depth,
					  .max_cqe = STANDIN_CQ_DEPTH,
					  .max_sge = 8, /* more than it takes, as ionic does */
					  .max_sge_rd = 8,
					  .max_qp_rd_atom = 16,
					  .max_qp_init_rd_atom = 16 };
	return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct ibv_pd *pd = calloc(1, sizeof(*pd));

	pd->context = context;
	return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	free(pd);
	return 0;
}

static uint64_t pages_of(uint64_t address, size_t size)
{
	return howmany(address % 4096 + size, 4096);
}

static struct ibv_mr *add_region(struct ibv_pd *pd, char *bytes, size_t size, uint64_t address,
				 int access, bool refused)
{
	_Atomic uint64_t *pages = &standin.pages[nic_of(pd->context)];
	/* Taken first, since two engines register at the same time. */
	uint64_t used = atomic_fetch_add(pages, pages_of(address, size)) + pages_of(address, size);
	struct region *region;

	if (refused || (standin.page_table_entries && used > standin.page_table_entries) ||
	    standin.nothing_registers || size > standin.true_mr_size ||
	    size > standin.advertised_mr_size ||
	    access & (standin.refused_access | IBV_ACCESS_REMOTE_ATOMIC)) {
		*pages -= pages_of(address, size);
		errno = EINVAL;
		return NULL;
	}
	region = malloc(sizeof(*region));
	*region = (struct region){ { .pd = pd, .length = size }, address, bytes, access };
	LOCKED(region->mr.lkey = region->mr.rkey = region_count; mrs[region_count++] = region);
	standin.mrs++;
	return &region->mr;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t size, uint64_t address,
				unsigned int access)
{
	bool on_gpu = standin.is_on_gpu ? standin.is_on_gpu(start)
					: (char *)start >= standin.gpu_start &&
						  (char *)start < standin.gpu_end;

	return add_region(pd, start, size, address, (int)access, on_gpu && standin.no_peer_memory);
}

/* As in the kernel, the range must lie in the dma-buf, and agree with its address within a page. */
static struct ibv_mr *map_dmabuf(struct ibv_pd *pd, uint64_t offset, size_t size, uint64_t address,
				 int fd, int access)
{
	struct stat file = { 0 };
	bool refused = standin.no_dmabuf || fstat(fd, &file) ||
		       offset + size > (uint64_t)file.st_size || (offset ^ address) % 4096;
	struct region *region =
		(struct region *)add_region(pd, NULL, size, address, access, refused);

	if (!region)
		return NULL;
	region->mapping_size = file.st_size;
	region->mapping = mmap(NULL, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	region->bytes = (char *)region->mapping + offset;
	standin.attach_dmabuf(fd);
	return &region->mr;
}

/* Without the stand-in of HIP, a dma-buf is a file that holds where its allocation begins. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t size, uint64_t address,
				 int fd, int access)
{
	char *start = NULL;
	bool readable = pread(fd, &start, sizeof(start), 0) == sizeof(start);
	struct ibv_mr *mr = standin.attach_dmabuf
				    ? map_dmabuf(pd, offset, size, address, fd, access)
				    : add_region(pd, readable ? start + offset : NULL, size,
						 address, access, !readable || standin.no_dmabuf);

	standin.dmabuf_mrs += mr != NULL;
	return mr;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	const struct region *region = (struct region *)mr;

	LOCKED(mrs[mr->lkey] = NULL);
	if (region->mapping)
		munmap(region->mapping, region->mapping_size);
	standin.pages[nic_of(mr->pd->context)] -= pages_of(region->address, mr->length);
	standin.mrs--;
	free(mr);
	return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context MORI_UNUSED)
{
	struct ibv_comp_channel *channel = calloc(1, sizeof(*channel));

	channel->fd = eventfd(0, 0);
	return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	close(channel->fd);
	free(channel);
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel MORI_UNUSED, struct ibv_cq **cq MORI_UNUSED,
		     void **context MORI_UNUSED)
{
	return -1;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *user MORI_UNUSED,
			     struct ibv_comp_channel *channel MORI_UNUSED, int vector MORI_UNUSED)
{
	struct ibv_cq *cq = calloc(1, sizeof(*cq));

	standin.violations += depth > STANDIN_CQ_DEPTH;
	cq->context = context;
	return cq;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	free(cq);
	return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
	struct queue *queue = calloc(1, sizeof(*queue));

	standin.violations += wanted->cap.max_send_wr > STANDIN_DEPTH ||
			      wanted->cap.max_send_sge > STANDIN_PIECES;
	queue->qp.context = pd->context;
	queue->qp.pd = pd;
	queue->qp.send_cq = wanted->send_cq;
	queue->depth = MIN(wanted->cap.max_send_wr, STANDIN_DEPTH);
	LOCKED(queue->qp.qp_num = queue_count; queues[queue_count++] = queue);
	standin.queues_made++;
	return &queue->qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
	qp->state = attributes->qp_state;
	if (mask & IBV_QP_PKEY_INDEX)
		standin.pkey_index = attributes->pkey_index;
	if (mask & IBV_QP_DEST_QPN)
		LOCKED(((struct queue *)qp)->remote = attributes->dest_qp_num);
	return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	const struct queue *queue = (struct queue *)qp;

	pthread_mutex_lock(&lock);
	queues[qp->qp_num] = NULL;
	if (queue->done != queue->posted && destroyed_count < MAX_DESTROYED)
		destroyed[destroyed_count++] = *queue;
	pthread_mutex_unlock(&lock);
	free(qp);
	return 0;
}

/* The linker sends the library's calls of these here. */
__typeof__(mori_gpu_dmabuf_export) __wrap_mori_gpu_dmabuf_export;
__typeof__(mori_gpu_info) __wrap_mori_gpu_info, __real_mori_gpu_info;
__typeof__(mori_gid_read) __wrap_mori_gid_read;
__typeof__(mori_topo_read) __wrap_mori_topo_read;
__typeof__(mori_topo_free) __wrap_mori_topo_free;

int __wrap_mori_gpu_dmabuf_export(struct mori_gpu *gpu MORI_UNUSED, const void *pointer,
				  size_t size MORI_UNUSED, int *fd, uint64_t *offset)
{
	if (standin.no_export)
		return -EOPNOTSUPP;
	*fd = memfd_create("dma-buf", 0);
	*offset = (const char *)pointer - standin.gpu_start;
	return write(*fd, &standin.gpu_start, sizeof(standin.gpu_start)) < 0 ? -EIO : 0;
}

const struct mori_gpu_info *__wrap_mori_gpu_info(const struct mori_gpu *gpu)
{
	static _Thread_local struct mori_gpu_info info;

	info = *__real_mori_gpu_info(gpu);
	if (info.kind == MORI_DEVICE_CPU)
		MORI_COPY_TEXT(info.pci, STANDIN_GPU);
	return &info;
}

int __wrap_mori_gid_read(const char *root MORI_UNUSED, const char *name MORI_UNUSED,
			 int port MORI_UNUSED, int index MORI_UNUSED, struct mori_gid *out)
{
	*out = (struct mori_gid){ 0 };
	return 0;
}

int __wrap_mori_topo_read(const struct mori_topo_config *config MORI_UNUSED, struct mori_topo *topo)
{
	static struct mori_pci ports[STANDIN_NICS], switches[STANDIN_NICS], cards[STANDIN_NICS];
	static const struct mori_pci gpu = { STANDIN_GPU, .parent = &switches[STANDIN_GPU_NIC] };
	static const struct mori_pci *gpus[] = { &gpu };
	static struct mori_nic nics[STANDIN_NICS];

	for (int i = 0; i < STANDIN_NICS; i++) {
		switches[i].parent = &ports[i];
		cards[i] =
			(struct mori_pci){ .vendor = 0x1dd8, .numa = -1, .parent = &switches[i] };
		nics[i] = (struct mori_nic){ .has_device = true, .pci = &cards[i], .port = 1 };
		MORI_COPY_TEXT(nics[i].name, ibv_get_device_name(&devices[i]));
	}
	*topo = (struct mori_topo){
		.gpus = gpus, .gpu_count = 1, .nics = nics, .nic_count = STANDIN_NICS
	};
	return 0;
}

void __wrap_mori_topo_free(struct mori_topo *topo MORI_UNUSED)
{
}
