/*
 * The TCP transport. Each CQ has a listener. Of two QPs that connect, the one with the lower secret
 * dials, and sends the other's secret as its hello.
 */
#include "runtime/net/tcp.h"

#include <limits.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "runtime/base/listener.h"
#include "runtime/base/log.h"

#define EVENTS_PER_POLL 16
#define DEFER_ACCEPT_SECONDS 60

struct cq {
	struct mori_net_cq base;
	struct mori_listener listener;
	struct mori_endpoint endpoint;
	LIST_HEAD(, mori_tcp_qp) qps;
	TAILQ_HEAD(, mori_tcp_qp) reporting; /* so that a poll never visits an idle QP */
};

struct wire_address {
	struct mori_endpoint endpoint;
	uint8_t secret[MORI_TCP_SECRET_SIZE];
};
static_assert(sizeof(struct wire_address) == 34, "the address is sent as bytes");
static_assert(sizeof(struct wire_address) <= sizeof(struct mori_net_address), "and must fit");

static void tcp_close(struct mori_net_device *base)
{
	pthread_rwlock_destroy(&((struct mori_tcp_device *)base)->lock);
	free(base);
}

static int tcp_mr_register(struct mori_net_device *base, const struct mori_net_mr_config *config,
			   struct mori_net_mr **out)
{
	struct mori_tcp_device *device = (struct mori_tcp_device *)base;
	struct mori_tcp_mr *mr;
	uint64_t key;
	int err = mori_random(&key, sizeof(key));

	if (err)
		return err;
	mr = malloc(sizeof(*mr));
	if (!mr)
		return -ENOMEM;
	pthread_rwlock_wrlock(&device->lock);
	*mr = (struct mori_tcp_mr){ { base, 0, key, config->gpu },
				    config->start,
				    config->size,
				    config->readable,
				    device->mrs };
	device->mrs = mr;
	pthread_rwlock_unlock(&device->lock);
	*out = &mr->base;
	return 0;
}

static void tcp_mr_deregister(struct mori_net_mr *base)
{
	struct mori_tcp_device *device = (struct mori_tcp_device *)base->device;
	struct mori_tcp_mr **link = &device->mrs;

	pthread_rwlock_wrlock(&device->lock);
	while (&(*link)->base != base)
		link = &(*link)->next;
	*link = (*link)->next;
	pthread_rwlock_unlock(&device->lock);
	free(base);
}

/* An event's @qp is NULL for the listener. */
static int watch(struct cq *cq, int operation, int fd, uint32_t events, struct mori_tcp_qp *qp)
{
	struct epoll_event event = { .events = events, .data.ptr = qp };

	return epoll_ctl(cq->base.progress_fd, operation, fd, &event) ? -errno : 0;
}

static void tcp_cq_destroy(struct mori_net_cq *base)
{
	struct cq *cq = (struct cq *)base;

	mori_listener_close(&cq->listener);
	mori_fd_close(&base->progress_fd);
	free(cq);
}

/* The unconnected QP whose secret is @hello, or NULL. */
static struct mori_tcp_qp *find_qp(struct cq *cq, const void *hello)
{
	struct mori_tcp_qp *qp;

	LIST_FOREACH(qp, &cq->qps, link)
		if (qp->fd < 0 && !qp->err &&
		    mori_secret_equal(qp->secret, hello, sizeof(qp->secret)))
			return qp;
	return NULL;
}

static const void *find_secret(void *cq, const void *hello)
{
	const struct mori_tcp_qp *qp = find_qp(cq, hello);

	return qp ? qp->secret : NULL;
}

static int tcp_cq_create(struct mori_net_device *base, int depth MORI_UNUSED,
			 bool waitable MORI_UNUSED, struct mori_net_cq **out)
{
	struct cq *cq = calloc(1, sizeof(*cq));
	struct mori_listener_config config = { .hello_size = MORI_TCP_SECRET_SIZE,
					       .secret_size = MORI_TCP_SECRET_SIZE,
					       .find_secret = find_secret,
					       .owner = cq };
	int err;

	if (!cq)
		return mori_log_errno(ENOMEM, "%s: allocate a CQ", base->name);
	TAILQ_INIT(&cq->reporting);
	memcpy(cq->endpoint.address, base->address, sizeof(base->address));
	cq->base = (struct mori_net_cq){ base, epoll_create1(EPOLL_CLOEXEC) };
	err = cq->base.progress_fd < 0 ? -errno
				       : mori_listener_open(&cq->listener, &cq->endpoint, &config);
	if (!err)
		err = watch(cq, EPOLL_CTL_ADD, cq->listener.wait_fd, EPOLLIN, NULL);
	if (err) {
		tcp_cq_destroy(&cq->base);
		return mori_log_errno(err, "%s: listen for TCP", base->name);
	}
	/* A peer sends its hello only when it polls. Until then the kernel holds the connection. */
	mori_socket_set_option(cq->listener.socket, IPPROTO_TCP, TCP_DEFER_ACCEPT,
			       DEFER_ACCEPT_SECONDS);
	cq->base.wait_fd = cq->base.progress_fd; /* an epoll set, which needs no arming */
	*out = &cq->base;
	return 0;
}

static int tcp_qp_create(struct mori_net_cq *base, const struct mori_net_qp_config *config,
			 struct mori_net_qp **out)
{
	struct cq *cq = (struct cq *)base;
	struct wire_address address = { .endpoint = cq->endpoint };
	int err = mori_random(address.secret, sizeof(address.secret));
	struct mori_tcp_qp *qp;

	if (err)
		return err;
	qp = calloc(1, sizeof(*qp) + config->depth * sizeof(*qp->ring) +
			       config->receives * sizeof(*qp->immediates));
	if (!qp)
		return mori_log_errno(ENOMEM, "%s: allocate a QP", base->device->name);
	qp->base.cq = base;
	memcpy(&qp->base.address, &address, sizeof(address));
	memcpy(qp->secret, address.secret, sizeof(qp->secret));
	qp->fd = -1;
	qp->ring = (struct mori_net_wr *)(qp + 1);
	qp->depth = config->depth;
	qp->immediates = (uint32_t *)(qp->ring + config->depth);
	qp->receive_depth = config->receives;
	LIST_INSERT_HEAD(&cq->qps, qp, link);
	*out = &qp->base;
	return 0;
}

static void disconnect(struct mori_tcp_qp *qp)
{
	struct linger discard = { .l_onoff = qp->acked < qp->posted };

	if (qp->fd < 0)
		return;
	/* A child that is about to exec() may hold the socket too, which would leave it watched. */
	watch((struct cq *)qp->base.cq, EPOLL_CTL_DEL, qp->fd, 0, NULL);
	/* After an orderly close, the kernel would go on sending work that was given up. */
	setsockopt(qp->fd, SOL_SOCKET, SO_LINGER, &discard, sizeof(discard));
	mori_fd_close(&qp->fd);
}

static void tcp_qp_destroy(struct mori_net_qp *base)
{
	struct mori_tcp_qp *qp = (struct mori_tcp_qp *)base;

	LIST_REMOVE(qp, link);
	if (qp->has_reports)
		TAILQ_REMOVE(&((struct cq *)base->cq)->reporting, qp, report_link);
	disconnect(qp);
	free(qp->reads);
	free(qp->stage);
	free(qp->unsent);
	free(qp);
}

/* Called after anything that can finish or fail a QP's requests. */
static void note_reports(struct mori_tcp_qp *qp)
{
	if (qp->has_reports || (!qp->err && qp->reported == qp->acked &&
				qp->immediates_taken == qp->immediates_arrived))
		return;
	qp->has_reports = true;
	TAILQ_INSERT_TAIL(&((struct cq *)qp->base.cq)->reporting, qp, report_link);
}

static void flush(struct mori_tcp_qp *qp)
{
	bool waiting = mori_tcp_stream_send(qp);

	if (qp->fd >= 0 && !qp->err && waiting != qp->wants_output) {
		qp->wants_output = waiting;
		if (watch((struct cq *)qp->base.cq, EPOLL_CTL_MOD, qp->fd,
			  waiting ? EPOLLIN | EPOLLOUT : EPOLLIN, qp))
			mori_tcp_stream_fail(qp, -EIO, "the socket cannot be watched");
	}
	note_reports(qp);
}

static void attach(struct mori_tcp_qp *qp, int fd)
{
	int class = ((struct mori_tcp_device *)qp->base.cq->device)->traffic_class;

	/* Whichever of the two fits the socket's family takes effect. */
	mori_socket_set_option(fd, IPPROTO_IP, IP_TOS, class);
	mori_socket_set_option(fd, IPPROTO_IPV6, IPV6_TCLASS, class);
	qp->fd = fd;
	if (watch((struct cq *)qp->base.cq, EPOLL_CTL_ADD, fd, EPOLLIN, qp))
		mori_tcp_stream_fail(qp, -EIO, "the socket cannot be watched");
	flush(qp);
}

static int tcp_qp_connect(struct mori_net_qp *base, const struct mori_net_address *bytes)
{
	struct mori_tcp_qp *qp = (struct mori_tcp_qp *)base;
	struct mori_endpoint from = { 0 };
	char text[INET6_ADDRSTRLEN];
	struct wire_address remote;
	int fd;

	memcpy(&remote, bytes, sizeof(remote));
	if (memcmp(qp->secret, remote.secret, sizeof(remote.secret)) > 0)
		return 0;
	/* A second socket would leave the first one watched after the QP is gone. */
	if (qp->fd >= 0)
		return mori_log_error(EISCONN, "%s: the QP is connected already",
				      base->cq->device->name);
	memcpy(from.address, base->cq->device->address, sizeof(from.address));
	fd = mori_socket_dial(&from, &remote.endpoint);
	if (fd < 0)
		return mori_log_errno(fd, "%s: connect to %s", base->cq->device->name,
				      mori_address_text(remote.endpoint.address, text));
	mori_tcp_stream_hello(qp, remote.secret);
	attach(qp, fd);
	return 0;
}

static int tcp_post_send(struct mori_net_qp *base, const struct mori_net_wr *wrs, int count)
{
	struct mori_tcp_qp *qp = (struct mori_tcp_qp *)base;

	if (count < 1 || qp->posted + count - qp->reported > qp->depth)
		return mori_log_error(ENOSPC, "%s: the QP has no room for %d work requests",
				      base->cq->device->name, count);
	for (int i = 0; i < count; i++)
		qp->ring[qp->posted++ % qp->depth] = wrs[i];
	flush(qp);
	return 0;
}

static int tcp_post_recv(struct mori_net_qp *base, uint64_t id, int count)
{
	struct mori_tcp_qp *qp = (struct mori_tcp_qp *)base;

	if (qp->receives + count - qp->immediates_taken > qp->receive_depth)
		return mori_log_error(ENOSPC, "%s: the QP has no room for %d receives",
				      base->cq->device->name, count);
	qp->receives += count;
	qp->receive_id = id;
	note_reports(qp);
	return 0;
}

static void accept_connections(struct cq *cq)
{
	uint8_t hello[MORI_TCP_SECRET_SIZE];
	int fd;

	while ((fd = mori_listener_accept(&cq->listener, hello)) >= 0)
		attach(find_qp(cq, hello), fd);
}

static int report(struct mori_tcp_qp *qp, struct mori_net_completion *completions, int max)
{
	uint64_t end = qp->err ? qp->posted : qp->acked;
	int count = 0;

	while (qp->immediates_taken < qp->immediates_arrived && count < max)
		completions[count++] = (struct mori_net_completion){
			qp->receive_id,
			.immediate = qp->immediates[qp->immediates_taken++ % qp->receive_depth]
		};
	for (; qp->reported < end && count < max; qp->reported++) {
		const struct mori_net_wr *wr = &qp->ring[qp->reported % qp->depth];

		if (qp->reported >= qp->acked)
			completions[count++] =
				(struct mori_net_completion){ wr->id, qp->err, qp->reason };
		else if (wr->signaled)
			completions[count++] = (struct mori_net_completion){ .id = wr->id };
	}
	/* One failure stands for all the receives that are left. */
	if (qp->err && qp->immediates_arrived < qp->receives && count < max) {
		completions[count++] =
			(struct mori_net_completion){ qp->receive_id, qp->err, qp->reason };
		qp->receives = qp->immediates_arrived;
	}
	return count;
}

static int tcp_poll(struct mori_net_cq *base, struct mori_net_completion *completions, int max)
{
	struct epoll_event events[EVENTS_PER_POLL];
	int ready = epoll_wait(base->progress_fd, events, EVENTS_PER_POLL, 0), count = 0;
	struct cq *cq = (struct cq *)base;

	/* No event comes for a descriptor that is freed, or a silent connection that expires. */
	if (cq->listener.stalled || cq->listener.pending_count)
		accept_connections(cq);
	for (int i = 0; i < ready; i++) {
		struct mori_tcp_qp *qp = events[i].data.ptr;

		base->activity++;
		if (!qp) {
			accept_connections(cq);
			continue;
		}
		if (events[i].events != EPOLLOUT)
			mori_tcp_stream_receive(qp);
		flush(qp);
		if (qp->err)
			disconnect(qp);
	}
	while (count < max && !TAILQ_EMPTY(&cq->reporting)) {
		struct mori_tcp_qp *qp = TAILQ_FIRST(&cq->reporting);

		count += report(qp, completions + count, max - count);
		TAILQ_REMOVE(&cq->reporting, qp, report_link);
		qp->has_reports = false;
		/* It goes last, so that a busy QP cannot keep the others from being reported. */
		if (count == max)
			note_reports(qp);
	}
	return count;
}

static const struct mori_net_ops tcp_ops = {
	.close = tcp_close,
	.mr_register = tcp_mr_register,
	.mr_deregister = tcp_mr_deregister,
	.cq_create = tcp_cq_create,
	.cq_destroy = tcp_cq_destroy,
	.qp_create = tcp_qp_create,
	.qp_connect = tcp_qp_connect,
	.qp_destroy = tcp_qp_destroy,
	.post_send = tcp_post_send,
	.post_recv = tcp_post_recv,
	.poll = tcp_poll,
};

int mori_net_open_tcp(const char *name, const uint8_t address[16], const struct mori_net_path *path,
		      struct mori_net_device **out)
{
	struct mori_tcp_device *device = calloc(1, sizeof(*device));

	if (!device)
		return mori_log_errno(ENOMEM, "%s: allocate a device", name);
	device->base = (struct mori_net_device){
		.ops = &tcp_ops,
		.gid_index = -1,
		.numa = -1,
		.software = true,
		.event_fd = -1,
		.limits = { .max_qp_wr = MORI_TCP_MAX_READS,
			    .max_cqe = INT_MAX,
			    .max_msg_size = UINT32_MAX,
			    .max_mr_size = UINT64_MAX,
			    .window_bytes = 16 << 20 },
	};
	MORI_COPY_TEXT(device->base.name, name);
	memcpy(device->base.address, address, sizeof(device->base.address));
	device->traffic_class = path->traffic_class;
	pthread_rwlock_init(&device->lock, NULL);
	*out = &device->base;
	return 0;
}
