/*
 * The TCP transport. Each completion queue listens. Of two queues that connect, the one with the
 * lower secret dials, and greets with the other's secret to say which queue it wants.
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
	struct mori_tcp_queue *queues;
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

static int tcp_check(struct mori_net_device *base MORI_UNUSED)
{
	return 0;
}

static int tcp_region_register(struct mori_net_device *base,
			       const struct mori_net_region_config *config,
			       struct mori_net_region **out)
{
	struct mori_tcp_device *device = (struct mori_tcp_device *)base;
	struct mori_tcp_region *region;
	uint64_t key;
	int err = mori_random(&key, sizeof(key));

	if (err)
		return err;
	region = malloc(sizeof(*region));
	if (!region)
		return -ENOMEM;
	pthread_rwlock_wrlock(&device->lock);
	*region = (struct mori_tcp_region){ { base, 0, key, config->gpu },
					    config->start,
					    config->size,
					    config->readable,
					    device->regions };
	device->regions = region;
	pthread_rwlock_unlock(&device->lock);
	*out = &region->base;
	return 0;
}

static void tcp_region_deregister(struct mori_net_region *base)
{
	struct mori_tcp_device *device = (struct mori_tcp_device *)base->device;
	struct mori_tcp_region **link = &device->regions;

	pthread_rwlock_wrlock(&device->lock);
	while (&(*link)->base != base)
		link = &(*link)->next;
	*link = (*link)->next;
	pthread_rwlock_unlock(&device->lock);
	free(base);
}

/* An event's @queue is NULL for the listener. */
static int watch(struct cq *cq, int operation, int fd, uint32_t events,
		 struct mori_tcp_queue *queue)
{
	struct epoll_event event = { .events = events, .data.ptr = queue };

	return epoll_ctl(cq->base.progress_fd, operation, fd, &event) ? -errno : 0;
}

static void close_if_open(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}

static void tcp_cq_destroy(struct mori_net_cq *base)
{
	struct cq *cq = (struct cq *)base;

	mori_listener_close(&cq->listener);
	close_if_open(&base->progress_fd);
	free(cq);
}

/* The unconnected queue whose secret is @hello, or NULL. */
static struct mori_tcp_queue *find_queue(struct cq *cq, const void *hello)
{
	for (struct mori_tcp_queue *queue = cq->queues; queue; queue = queue->next)
		if (queue->fd < 0 && !queue->err &&
		    mori_secret_equal(queue->secret, hello, sizeof(queue->secret)))
			return queue;
	return NULL;
}

static const void *find_secret(void *cq, const void *hello)
{
	const struct mori_tcp_queue *queue = find_queue(cq, hello);

	return queue ? queue->secret : NULL;
}

static int tcp_cq_create(struct mori_net_device *base, int depth MORI_UNUSED,
			 bool waitable MORI_UNUSED, struct mori_net_cq **out)
{
	struct cq *cq = calloc(1, sizeof(*cq));
	struct mori_listener_config config = { .hello_size = MORI_TCP_SECRET_SIZE,
					       .secret_size = MORI_TCP_SECRET_SIZE,
					       .find_secret = find_secret,
					       .owner = cq };
	int err, seconds = DEFER_ACCEPT_SECONDS;

	if (!cq)
		return mori_log_errno(ENOMEM, "%s: allocate a completion queue", base->name);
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
	setsockopt(cq->listener.socket, IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, sizeof(seconds));
	cq->base.wait_fd = cq->base.progress_fd;
	*out = &cq->base;
	return 0;
}

static int tcp_queue_create(struct mori_net_cq *base, const struct mori_net_queue_config *config,
			    struct mori_net_queue **out)
{
	struct cq *cq = (struct cq *)base;
	struct wire_address address = { .endpoint = cq->endpoint };
	int err = mori_random(address.secret, sizeof(address.secret));
	struct mori_tcp_queue *queue;

	if (err)
		return err;
	queue = calloc(1, sizeof(*queue) + config->depth * sizeof(*queue->ring) +
				  config->receives * sizeof(*queue->immediates));
	if (!queue)
		return mori_log_errno(ENOMEM, "%s: allocate a queue", base->device->name);
	queue->base.cq = base;
	memcpy(&queue->base.address, &address, sizeof(address));
	memcpy(queue->secret, address.secret, sizeof(queue->secret));
	queue->fd = -1;
	queue->ring = (struct mori_net_write *)(queue + 1);
	queue->depth = config->depth;
	queue->immediates = (uint32_t *)(queue->ring + config->depth);
	queue->receive_depth = config->receives;
	queue->next = cq->queues;
	cq->queues = queue;
	*out = &queue->base;
	return 0;
}

static void hang_up(struct mori_tcp_queue *queue)
{
	struct linger discard = { .l_onoff = queue->landed < queue->posted };

	if (queue->fd < 0)
		return;
	/* A child that is about to exec() may hold the socket too, which would leave it watched. */
	watch((struct cq *)queue->base.cq, EPOLL_CTL_DEL, queue->fd, 0, NULL);
	/* After an orderly close, the kernel would go on sending work that was given up. */
	setsockopt(queue->fd, SOL_SOCKET, SO_LINGER, &discard, sizeof(discard));
	close_if_open(&queue->fd);
}

static void tcp_queue_destroy(struct mori_net_queue *base)
{
	struct mori_tcp_queue *queue = (struct mori_tcp_queue *)base;
	struct mori_tcp_queue **link = &((struct cq *)base->cq)->queues;

	while (*link != queue)
		link = &(*link)->next;
	*link = queue->next;
	hang_up(queue);
	free(queue->reads);
	free(queue->stage);
	free(queue->unsent);
	free(queue);
}

static void flush(struct mori_tcp_queue *queue)
{
	bool waiting = mori_tcp_stream_send(queue);

	if (queue->fd < 0 || queue->err || waiting == queue->wants_output)
		return;
	queue->wants_output = waiting;
	if (watch((struct cq *)queue->base.cq, EPOLL_CTL_MOD, queue->fd,
		  waiting ? EPOLLIN | EPOLLOUT : EPOLLIN, queue))
		mori_tcp_stream_fail(queue, -EIO, "the socket cannot be watched");
}

static void attach(struct mori_tcp_queue *queue, int fd)
{
	int class = ((struct mori_tcp_device *)queue->base.cq->device)->traffic_class;

	/* Whichever of the two fits the socket's family takes effect. */
	setsockopt(fd, IPPROTO_IP, IP_TOS, &class, sizeof(class));
	setsockopt(fd, IPPROTO_IPV6, IPV6_TCLASS, &class, sizeof(class));
	queue->fd = fd;
	if (watch((struct cq *)queue->base.cq, EPOLL_CTL_ADD, fd, EPOLLIN, queue))
		mori_tcp_stream_fail(queue, -EIO, "the socket cannot be watched");
	flush(queue);
}

static int tcp_queue_connect(struct mori_net_queue *base, const struct mori_net_address *bytes)
{
	struct mori_tcp_queue *queue = (struct mori_tcp_queue *)base;
	struct mori_endpoint from = { 0 };
	char text[INET6_ADDRSTRLEN];
	struct wire_address remote;
	int fd;

	memcpy(&remote, bytes, sizeof(remote));
	if (memcmp(queue->secret, remote.secret, sizeof(remote.secret)) > 0)
		return 0;
	/* A second socket would leave the first one watched after the queue is gone. */
	if (queue->fd >= 0)
		return mori_log_error(EISCONN, "%s: the queue is connected already",
				      base->cq->device->name);
	memcpy(from.address, base->cq->device->address, sizeof(from.address));
	fd = mori_socket_dial(&from, &remote.endpoint);
	if (fd < 0)
		return mori_log_errno(fd, "%s: find a path to %s", base->cq->device->name,
				      mori_address_text(remote.endpoint.address, text));
	mori_tcp_stream_greet(queue, remote.secret);
	attach(queue, fd);
	return 0;
}

static int tcp_post(struct mori_net_queue *base, const struct mori_net_write *writes, int count)
{
	struct mori_tcp_queue *queue = (struct mori_tcp_queue *)base;

	if (count < 1 || queue->posted + count - queue->reported > queue->depth)
		return mori_log_error(ENOSPC, "%s: the queue has no room for %d writes",
				      base->cq->device->name, count);
	for (int i = 0; i < count; i++)
		queue->ring[queue->posted++ % queue->depth] = writes[i];
	flush(queue);
	return 0;
}

static int tcp_post_receives(struct mori_net_queue *base, uint64_t id, int count)
{
	struct mori_tcp_queue *queue = (struct mori_tcp_queue *)base;

	if (queue->receives + count - queue->immediates_taken > queue->receive_depth)
		return mori_log_error(ENOSPC, "%s: the queue has no room for %d receives",
				      base->cq->device->name, count);
	queue->receives += count;
	queue->receive_id = id;
	return 0;
}

static void accept_connections(struct cq *cq)
{
	uint8_t hello[MORI_TCP_SECRET_SIZE];
	int fd;

	while ((fd = mori_listener_accept(&cq->listener, hello)) >= 0)
		attach(find_queue(cq, hello), fd);
}

static int report(struct mori_tcp_queue *queue, struct mori_net_completion *completions, int max)
{
	uint64_t end = queue->err ? queue->posted : queue->landed;
	int count = 0;

	while (queue->immediates_taken < queue->immediates_arrived && count < max)
		completions[count++] = (struct mori_net_completion){
			queue->receive_id,
			.immediate =
				queue->immediates[queue->immediates_taken++ % queue->receive_depth]
		};
	for (; queue->reported < end && count < max; queue->reported++) {
		const struct mori_net_write *write = &queue->ring[queue->reported % queue->depth];

		if (queue->reported >= queue->landed)
			completions[count++] = (struct mori_net_completion){ write->id, queue->err,
									     queue->reason };
		else if (write->signal)
			completions[count++] = (struct mori_net_completion){ .id = write->id };
	}
	/* One failure stands for all the receives that are left. */
	if (queue->err && queue->immediates_arrived < queue->receives && count < max) {
		completions[count++] = (struct mori_net_completion){ queue->receive_id, queue->err,
								     queue->reason };
		queue->receives = queue->immediates_arrived;
	}
	return count;
}

/* Turns the list, so that busy queues cannot keep the later ones from being reported. */
static void put_last(struct cq *cq, struct mori_tcp_queue *queue)
{
	struct mori_tcp_queue *last = queue;

	while (last->next)
		last = last->next;
	last->next = cq->queues;
	cq->queues = queue->next;
	queue->next = NULL;
}

static int tcp_poll(struct mori_net_cq *base, struct mori_net_completion *completions, int max)
{
	struct epoll_event events[EVENTS_PER_POLL];
	int ready = epoll_wait(base->progress_fd, events, EVENTS_PER_POLL, 0), count = 0;
	struct cq *cq = (struct cq *)base;

	if (cq->listener.stalled)
		accept_connections(cq);
	for (int i = 0; i < ready; i++) {
		struct mori_tcp_queue *queue = events[i].data.ptr;

		base->activity++;
		if (!queue) {
			accept_connections(cq);
			continue;
		}
		if (events[i].events != EPOLLOUT)
			mori_tcp_stream_receive(queue);
		flush(queue);
		if (queue->err)
			hang_up(queue);
	}
	for (struct mori_tcp_queue *queue = cq->queues; queue; queue = queue->next) {
		count += report(queue, completions + count, max - count);
		if (count == max) {
			put_last(cq, queue);
			break;
		}
	}
	return count;
}

/* The descriptor is an epoll set, which needs no arming. */
static int tcp_arm(struct mori_net_cq *base MORI_UNUSED)
{
	return 0;
}

static const struct mori_net_ops tcp_ops = {
	.close = tcp_close,
	.check = tcp_check,
	.region_register = tcp_region_register,
	.region_deregister = tcp_region_deregister,
	.cq_create = tcp_cq_create,
	.cq_destroy = tcp_cq_destroy,
	.queue_create = tcp_queue_create,
	.queue_connect = tcp_queue_connect,
	.queue_destroy = tcp_queue_destroy,
	.post = tcp_post,
	.post_receives = tcp_post_receives,
	.poll = tcp_poll,
	.arm = tcp_arm,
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
		.limits = { .queue_depth = MORI_TCP_MAX_READS,
			    .cq_depth = INT_MAX,
			    .message_bytes = UINT32_MAX,
			    .region_bytes = UINT64_MAX,
			    .window_bytes = 16 << 20 },
	};
	MORI_COPY_TEXT(device->base.name, name);
	memcpy(device->base.address, address, sizeof(device->base.address));
	device->traffic_class = path->traffic_class;
	pthread_rwlock_init(&device->lock, NULL);
	*out = &device->base;
	return 0;
}
