/*
 * One-sided transfers over any transport, in the terms of verbs.
 *
 * A device has MRs and CQs, and a CQ has QPs. A QP connects to one remote QP, whose address is
 * exchanged out of band. A QP's work requests complete in order, but their bytes may land in any
 * order, as under adaptive routing. The receiver knows that all have landed when a later write's
 * immediate arrives.
 *
 * A CQ and its QPs belong to one thread at a time. On an RDMA device, another thread may create and
 * connect a QP. Calls return 0 or a logged -errno.
 */
#ifndef MORI_NET_NET_H
#define MORI_NET_NET_H

#include <assert.h>
#include <stdint.h>

#include "runtime/base/clock.h"
#include "runtime/base/log.h"
#include "runtime/topo/topo.h"

#define MORI_NET_MAX_POST 64
#define MORI_NET_PAGE 4096
/* How long a packet may outlive its QP. Soft-RoCE's can wait 3 s for an ARP reply. */
#define MORI_NET_TIMEWAIT (4 * MORI_SECOND)
/* Allowed for a copy that began just before a write's expiry. */
#define MORI_NET_EXPIRY_GRACE (20 * MORI_MILLISECOND)

struct mori_gpu;

/* How a job's traffic is marked and addressed. */
struct mori_net_path {
	int service_level;
	int traffic_class; /* the IP header's byte: DSCP times 4 */
	int gid_index;	   /* or MORI_GID_BEST */
	int mtu;	   /* an upper limit in bytes, or 0 for the port's */
	int ack_timeout;   /* resend after 4.096 us times 2 to this power; 0 for the default */
	int pkey_index;
};

struct mori_net_limits {
	int max_qp_wr, max_cqe;
	uint32_t max_msg_size;
	uint64_t max_mr_size;	     /* as advertised; firmware may refuse less */
	uint64_t window_bytes;	     /* how much to keep in flight: bursts beyond it lose packets */
	int max_qp;		     /* 0 if the device sets no limit */
	uint32_t page_table_entries; /* for the pages of all processes' MRs; 0 if there is no limit
				      */
};

struct mori_net_device {
	const struct mori_net_ops *ops;
	char name[MORI_NIC_NAME_SIZE];
	uint8_t address[16]; /* its GID or IP address */
	int gid_index;	     /* -1 where there is none */
	int numa;	     /* -1 if unknown */
	bool software;	     /* the CPU moves its bytes, so a spinning thread slows it */
	bool rdma;
	int event_fd; /* readable when mori_net_check() has events; -1 if it never has */
	struct mori_net_limits limits;
	_Atomic uint64_t dmabuf_stays, dmabuf_moves; /* a bit for each GPU; see dmabuf_probe.h */
};

struct mori_net_mr_config {
	void *start;
	size_t size;
	bool readable;	      /* allow remote reads; remote writes are always allowed */
	bool atomics;	      /* allow remote atomics, which some NICs refuse */
	bool strict_order;    /* no relaxed ordering: for memory in which a flag follows its data */
	struct mori_gpu *gpu; /* NULL for host memory; must outlive the MR */
	bool dmabuf;	      /* register dmabuf_fd, in which start is at dmabuf_offset */
	int dmabuf_fd;
	uint64_t dmabuf_offset;
};

struct mori_net_mr {
	struct mori_net_device *device;
	uint64_t lkey;
	uint64_t rkey;	      /* gives write access to the MR */
	struct mori_gpu *gpu; /* NULL for host memory */
};

#define MORI_NET_STAGE_SIZE (1 << 20)

/* A host buffer through which TCP copies GPU memory, and the calls that copy. */
struct mori_net_stage {
	char *bytes; /* MORI_NET_STAGE_SIZE of them, aligned like a page */
	/* One of @to and @from is in the stage, and the two are aligned alike. */
	int (*start_copy)(struct mori_net_stage *stage, void *to, const void *from, size_t size);
	int (*finish_copies)(struct mori_net_stage *stage);
};

struct mori_net_cq {
	struct mori_net_device *device;
	/* Readable when mori_net_poll() has incoming work to do; -1 if the device does it alone. */
	int progress_fd;
	int wait_fd;	   /* see mori_net_arm() */
	uint64_t activity; /* grows when a poll does incoming work, which makes no completion */
	struct mori_net_stage *stage; /* optional; without it, the GPU's driver copies */
};

/* Opaque, and the same in every byte order. */
struct mori_net_address {
	uint8_t bytes[48];
};

struct mori_net_qp_config {
	int depth;
	bool reads; /* allow RDMA reads; both QPs must set it */
	/*
	 * If above 1, up to this many consecutive unsignaled work requests with adjacent remote
	 * ranges are merged into one with several SGEs.
	 */
	int max_sge;
	int receives; /* the depth of the receive queue */
};

struct mori_net_qp {
	struct mori_net_cq *cq;
	struct mori_net_address address;
};

enum mori_net_opcode {
	MORI_NET_WRITE,
	MORI_NET_READ,
};

/* A work request with one SGE. */
struct mori_net_wr {
	const void *local;
	const struct mori_net_mr *mr; /* contains @local */
	uint64_t remote_address, rkey;
	uint32_t size;
	bool signaled; /* report a completion, which also frees the slots of earlier requests */
	uint64_t id;
	enum mori_net_opcode opcode;
	/* If not 0, 24 bits of immediate data, which complete a receive at the peer. */
	uint32_t immediate;
	/*
	 * If not 0, the time on mori_raw_now()'s clock after which no byte may begin to land. TCP
	 * enforces the expiry at the receiver, and fails the QP. A NIC does not: destroy the QP,
	 * and allow MORI_NET_TIMEWAIT for packets in the fabric.
	 */
	int64_t expiry;
	bool fenced; /* RDMA only: begins once the QP's earlier reads have completed */
};

static inline bool mori_net_is_read(const struct mori_net_wr *wr)
{
	return wr->opcode == MORI_NET_READ;
}

struct mori_net_completion {
	uint64_t id;
	int err;	    /* a failure is fatal to the QP, and flushes its other work requests */
	const char *reason; /* static text, when err is set */
	uint32_t immediate; /* of a receive */
};

/* check() and arm() are NULL where a transport has nothing to do. */
struct mori_net_ops {
	void (*close)(struct mori_net_device *device);
	int (*check)(struct mori_net_device *device);
	int (*mr_register)(struct mori_net_device *device, const struct mori_net_mr_config *config,
			   struct mori_net_mr **out);
	void (*mr_deregister)(struct mori_net_mr *mr);
	int (*cq_create)(struct mori_net_device *device, int depth, bool waitable,
			 struct mori_net_cq **out);
	void (*cq_destroy)(struct mori_net_cq *cq);
	int (*qp_create)(struct mori_net_cq *cq, const struct mori_net_qp_config *config,
			 struct mori_net_qp **out);
	int (*qp_connect)(struct mori_net_qp *qp, const struct mori_net_address *remote);
	void (*qp_destroy)(struct mori_net_qp *qp);
	int (*post_send)(struct mori_net_qp *qp, const struct mori_net_wr *wrs, int count);
	int (*post_recv)(struct mori_net_qp *qp, uint64_t id, int count);
	int (*poll)(struct mori_net_cq *cq, struct mori_net_completion *completions, int max);
	int (*arm)(struct mori_net_cq *cq);
};

/** mori_net_open_verbs() - open an RDMA NIC; @nic and @path are not kept */
int mori_net_open_verbs(const struct mori_nic *nic, const struct mori_net_path *path,
			struct mori_net_device **out);

/** mori_net_open_tcp() - use the local @address (IPv6, or IPv4 mapped into it) as a device */
int mori_net_open_tcp(const char *name, const uint8_t address[16], const struct mori_net_path *path,
		      struct mori_net_device **out);

/* Release in the reverse order of creation. Each takes NULL. */
static inline void mori_net_close(struct mori_net_device *device)
{
	if (device)
		device->ops->close(device);
}

/**
 * mori_net_check() - process asynchronous events, and select the GID again if the port changed
 *
 * Must not be called while a QP is being created.
 * Return: 0 if the device is usable, or the error, which is logged when it first occurs.
 */
static inline int mori_net_check(struct mori_net_device *device)
{
	return device->ops->check ? device->ops->check(device) : 0;
}

/* Logs nothing, so that the caller can try another way. */
static inline int mori_net_mr_try(struct mori_net_device *device,
				  const struct mori_net_mr_config *config, struct mori_net_mr **out)
{
	return device->ops->mr_register(device, config, out);
}

static inline int mori_net_mr_register(struct mori_net_device *device, void *start, size_t size,
				       struct mori_net_mr **out)
{
	struct mori_net_mr_config config = { .start = start, .size = size };
	int err = mori_net_mr_try(device, &config, out);

	return err ? mori_log_errno(err, "%s: %s, %zu bytes", device->name,
				    device->rdma ? "ibv_reg_mr" : "register an MR", size)
		   : 0;
}

static inline void mori_net_mr_deregister(struct mori_net_mr *mr)
{
	if (mr)
		mr->device->ops->mr_deregister(mr);
}

/* @depth must cover all the work requests of the CQ's QPs. */
static inline int mori_net_cq_create(struct mori_net_device *device, int depth,
				     struct mori_net_cq **out)
{
	return device->ops->cq_create(device, depth, false, out);
}

/* The same, for a thread that sleeps with mori_net_arm(). It costs a descriptor. */
static inline int mori_net_cq_create_waitable(struct mori_net_device *device, int depth,
					      struct mori_net_cq **out)
{
	return device->ops->cq_create(device, depth, true, out);
}

static inline void mori_net_cq_destroy(struct mori_net_cq *cq)
{
	if (cq)
		cq->device->ops->cq_destroy(cq);
}

static inline int mori_net_qp_create_with(struct mori_net_cq *cq,
					  const struct mori_net_qp_config *config,
					  struct mori_net_qp **out)
{
	return cq->device->ops->qp_create(cq, config, out);
}

static inline int mori_net_qp_create(struct mori_net_cq *cq, int depth, struct mori_net_qp **out)
{
	return mori_net_qp_create_with(cq, &(struct mori_net_qp_config){ .depth = depth }, out);
}

/* Both QPs must connect before either posts. On RoCE this waits up to a second for ARP. */
static inline int mori_net_qp_connect(struct mori_net_qp *qp, const struct mori_net_address *remote)
{
	return qp->cq->device->ops->qp_connect(qp, remote);
}

/*
 * Afterwards the QP sends nothing and accesses no local memory. Its earlier completions may still
 * be polled, and bytes that it had sent may still land.
 */
static inline void mori_net_qp_destroy(struct mori_net_qp *qp)
{
	if (qp)
		qp->cq->device->ops->qp_destroy(qp);
}

/* Posts up to MORI_NET_MAX_POST work requests with one doorbell. Keep within the QP's depth. */
static inline int mori_net_post_send(struct mori_net_qp *qp, const struct mori_net_wr *wrs,
				     int count)
{
	return qp->cq->device->ops->post_send(qp, wrs, count);
}

/* Each receive completes with an immediate. The peer must not send more than are posted. */
static inline int mori_net_post_recv(struct mori_net_qp *qp, uint64_t id, int count)
{
	return qp->cq->device->ops->post_recv(qp, id, count);
}

/* Never waits. Returns the number of completions. */
static inline int mori_net_poll(struct mori_net_cq *cq, struct mori_net_completion *completions,
				int max)
{
	return cq->device->ops->poll(cq, completions, max);
}

/**
 * mori_net_arm() - prepare to sleep on a waitable CQ
 *
 * Poll once more after this. If that finds nothing, wait_fd becomes readable when there is more.
 */
static inline int mori_net_arm(struct mori_net_cq *cq)
{
	return cq->device->ops->arm ? cq->device->ops->arm(cq) : 0;
}

#endif
