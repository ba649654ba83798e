#include "runtime/base/listener.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "runtime/base/util.h"

/* So that a flood of connections cannot keep the owner from its other work. */
#define EVENTS_PER_CALL 64

struct mori_pending_connection {
	TAILQ_ENTRY(mori_pending_connection) link;
	int fd;
	int64_t accepted_at;
	size_t received;
	uint8_t hello[];
};

/* One shot, so that wait_fd is not readable for ever while accept() fails. */
static int watch_socket(struct mori_listener *listener, int operation)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLONESHOT };

	return epoll_ctl(listener->wait_fd, operation, listener->socket, &event) ? -errno : 0;
}

int mori_listener_open(struct mori_listener *listener, struct mori_endpoint *at,
		       const struct mori_listener_config *config)
{
	return mori_listener_adopt(listener, mori_socket_listen(at), config);
}

int mori_listener_adopt(struct mori_listener *listener, int socket,
			const struct mori_listener_config *config)
{
	int err;

	*listener = (struct mori_listener){ .config = *config, .socket = socket };
	if (listener->socket < 0)
		return listener->socket;
	TAILQ_INIT(&listener->pending);
	listener->is_open = true;
	listener->wait_fd = epoll_create1(EPOLL_CLOEXEC);
	err = listener->wait_fd < 0 ? -errno : watch_socket(listener, EPOLL_CTL_ADD);
	if (err)
		mori_listener_close(listener);
	return err;
}

/* Returns the connection's socket, still open. */
static int remove_pending(struct mori_listener *listener, struct mori_pending_connection *pending)
{
	int fd = pending->fd;

	/* close() would leave it watched while a child that is about to exec() holds it too. */
	epoll_ctl(listener->wait_fd, EPOLL_CTL_DEL, fd, NULL);
	TAILQ_REMOVE(&listener->pending, pending, link);
	listener->pending_count--;
	free(pending);
	return fd;
}

static void evict_oldest(struct mori_listener *listener)
{
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): TAILQ_REMOVE has moved the head on */
	close(remove_pending(listener, TAILQ_FIRST(&listener->pending)));
}

void mori_listener_close(struct mori_listener *listener)
{
	if (!listener->is_open)
		return;
	while (!TAILQ_EMPTY(&listener->pending))
		evict_oldest(listener);
	mori_fd_close(&listener->wait_fd);
	close(listener->socket);
	listener->is_open = listener->stalled = false;
}

static void evict_expired(struct mori_listener *listener)
{
	int64_t timeout = listener->stalled ? MORI_SECOND : MORI_LISTENER_TIMEOUT;

	while (!TAILQ_EMPTY(&listener->pending) &&
	       mori_deadline_passed(TAILQ_FIRST(&listener->pending)->accepted_at + timeout))
		evict_oldest(listener);
}

static bool has_secret(const struct mori_listener_config *config, const uint8_t *hello)
{
	const void *secret =
		config->find_secret ? config->find_secret(config->owner, hello) : config->secret;

	return secret &&
	       mori_secret_equal(hello + config->secret_offset, secret, config->secret_size);
}

/* Returns the connection's socket once it is authenticated, and otherwise -EAGAIN. */
static int receive_hello(struct mori_listener *listener, struct mori_pending_connection *pending,
			 void *hello)
{
	const struct mori_listener_config *config = &listener->config;
	int err = mori_socket_receive_some(pending->fd, pending->hello, config->hello_size,
					   &pending->received);

	if (err == -EAGAIN)
		return err;
	if (!err && has_secret(config, pending->hello)) {
		memcpy(hello, pending->hello, config->hello_size);
		return remove_pending(listener, pending);
	}
	if (!err && config->on_reject)
		config->on_reject(config->owner, pending->fd, pending->hello);
	close(remove_pending(listener, pending));
	return -EAGAIN;
}

static int accept_one(struct mori_listener *listener, void *hello)
{
	int fd = mori_socket_accept(listener->socket);
	struct mori_pending_connection *pending;

	listener->stalled = fd < 0 && fd != -EAGAIN && fd != -ECONNABORTED;
	if (listener->stalled)
		return fd;
	watch_socket(listener, EPOLL_CTL_MOD);
	if (fd < 0)
		return -EAGAIN;
	pending = calloc(1, sizeof(*pending) + listener->config.hello_size);
	if (!pending || epoll_ctl(listener->wait_fd, EPOLL_CTL_ADD, fd,
				  &(struct epoll_event){ EPOLLIN, .data.ptr = pending })) {
		free(pending);
		close(fd);
		return -EAGAIN;
	}
	pending->fd = fd;
	pending->accepted_at = mori_now();
	TAILQ_INSERT_TAIL(&listener->pending, pending, link);
	if (++listener->pending_count > MORI_LISTENER_MAX_PENDING + listener->config.expected)
		evict_oldest(listener);
	return receive_hello(listener, pending, hello);
}

int mori_listener_accept(struct mori_listener *listener, void *hello)
{
	struct epoll_event event;
	int fd = -EAGAIN;

	/* One event at a time, since handling one may evict the connection of the next. */
	for (int i = 0; i < EVENTS_PER_CALL && fd == -EAGAIN; i++) {
		if (epoll_wait(listener->wait_fd, &event, 1, 0) == 1)
			fd = event.data.ptr ? receive_hello(listener, event.data.ptr, hello)
					    : accept_one(listener, hello);
		else if (listener->stalled)
			fd = accept_one(listener, hello);
		else
			break;
	}
	if (fd < 0)
		evict_expired(listener);
	return fd;
}

int mori_listener_wait(struct mori_listener *listener, void *hello, int64_t deadline)
{
	int fd;

	while ((fd = mori_listener_accept(listener, hello)) < 0 && fd != -EMFILE && fd != -ENFILE) {
		if (mori_deadline_passed(deadline))
			return fd == -EAGAIN ? -ETIMEDOUT : fd;
		mori_fd_wait(listener->wait_fd, POLLIN, MIN(deadline, mori_deadline_in(1)));
	}
	return fd;
}
