#include "runtime/base/socket.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/fork.h"
#include "runtime/base/thread.h"
#include "runtime/base/util.h"

static const uint8_t ipv4_prefix[12] = { [10] = 0xff, [11] = 0xff };

union any_address {
	struct sockaddr base;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

static bool is_ipv4(const uint8_t address[16])
{
	return !memcmp(address, ipv4_prefix, sizeof(ipv4_prefix));
}

static socklen_t to_sockaddr(const struct mori_endpoint *endpoint, union any_address *out)
{
	memset(out, 0, sizeof(*out));
	if (is_ipv4(endpoint->address)) {
		out->v4.sin_family = AF_INET;
		out->v4.sin_port = endpoint->port_be;
		memcpy(&out->v4.sin_addr, endpoint->address + 12, 4);
		return sizeof(out->v4);
	}
	out->v6.sin6_family = AF_INET6;
	out->v6.sin6_port = endpoint->port_be;
	memcpy(&out->v6.sin6_addr, endpoint->address, 16);
	return sizeof(out->v6);
}

void mori_endpoint_from_sockaddr(const struct sockaddr *address, struct mori_endpoint *out)
{
	if (address->sa_family == AF_INET) {
		const struct sockaddr_in *v4 = (const void *)address;

		memcpy(out->address, ipv4_prefix, sizeof(ipv4_prefix));
		memcpy(out->address + 12, &v4->sin_addr, 4);
		out->port_be = v4->sin_port;
	} else {
		const struct sockaddr_in6 *v6 = (const void *)address;

		memcpy(out->address, &v6->sin6_addr, 16);
		out->port_be = v6->sin6_port;
	}
}

bool mori_endpoint_is_loopback(const struct mori_endpoint *endpoint)
{
	return is_ipv4(endpoint->address) ? endpoint->address[12] == IN_LOOPBACKNET
					  : !memcmp(endpoint->address, &in6addr_loopback, 16);
}

const char *mori_address_text(const uint8_t address[16], char text[INET6_ADDRSTRLEN])
{
	if (is_ipv4(address))
		return inet_ntop(AF_INET, address + 12, text, INET6_ADDRSTRLEN);
	return inet_ntop(AF_INET6, address, text, INET6_ADDRSTRLEN);
}

static int look_up(const char *host, int flags, struct mori_endpoint *out)
{
	struct addrinfo hints = { .ai_flags = flags, .ai_socktype = SOCK_STREAM }, *list, *best;

	if (getaddrinfo(host, NULL, &hints, &list))
		return -ENOENT;
	best = list;
	while (best->ai_family != AF_INET && best->ai_next)
		best = best->ai_next;
	if (best->ai_family != AF_INET)
		best = list;
	mori_endpoint_from_sockaddr(best->ai_addr, out);
	freeaddrinfo(list);
	return 0;
}

/* Shared with a thread, since getaddrinfo() takes no deadline. Whoever is done last frees it. */
struct lookup {
	pthread_mutex_t lock;
	pthread_cond_t ended;
	int owners, err;
	struct mori_endpoint found;
	char host[];
};

/* Called with the lock held. */
static void lookup_release(struct lookup *lookup)
{
	bool last = !--lookup->owners;

	pthread_cond_signal(&lookup->ended);
	pthread_mutex_unlock(&lookup->lock);
	if (last)
		free(lookup);
}

static void *lookup_run(void *argument)
{
	struct lookup *lookup = argument;
	struct mori_endpoint found = { 0 };
	int err = look_up(lookup->host, 0, &found);

	pthread_mutex_lock(&lookup->lock);
	lookup->err = err;
	lookup->found = found;
	lookup_release(lookup);
	return NULL;
}

static int look_up_name(const char *host, int64_t deadline, struct mori_endpoint *out)
{
	struct lookup *lookup = calloc(1, sizeof(*lookup) + strlen(host) + 1);
	pthread_t thread;
	int err;

	if (!lookup)
		return -ENOMEM;
	memcpy(lookup->host, host, strlen(host) + 1);
	pthread_mutex_init(&lookup->lock, NULL);
	mori_condition_init(&lookup->ended);
	lookup->owners = 2;
	lookup->err = -ETIMEDOUT;
	err = -pthread_create(&thread, NULL, lookup_run, lookup);
	if (err) {
		free(lookup);
		return err;
	}
	pthread_detach(thread);
	/* A name that needs no server is found even if the caller has no time left. */
	deadline = MAX(deadline, mori_deadline_in(1));
	pthread_mutex_lock(&lookup->lock);
	while (lookup->owners == 2 && mori_condition_wait(&lookup->ended, &lookup->lock, deadline))
		;
	err = lookup->err;
	if (!err)
		*out = lookup->found;
	lookup_release(lookup);
	return err;
}

int mori_endpoint_resolve(const char *host, int port, int64_t deadline, struct mori_endpoint *out)
{
	int err = look_up(host, AI_NUMERICHOST, out) ? look_up_name(host, deadline, out) : 0;

	if (!err)
		out->port_be = htons(port);
	return err;
}

void mori_socket_set_option(int fd, int level, int name, int value)
{
	setsockopt(fd, level, name, &value, sizeof(value));
}

static int open_socket(int family)
{
	int fd;

	mori_fork_block();
	fd = mori_fork_unblock(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
	if (fd >= 0)
		mori_socket_set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	return fd;
}

static int close_with_errno(int fd)
{
	int err = -errno;

	close(fd);
	return err;
}

int mori_socket_listen(struct mori_endpoint *at)
{
	union any_address address;
	socklen_t size = to_sockaddr(at, &address);
	int fd = open_socket(address.base.sa_family);

	if (fd == -EAFNOSUPPORT && !memcmp(at->address, &in6addr_any, 16)) {
		memcpy(at->address, ipv4_prefix, sizeof(ipv4_prefix));
		size = to_sockaddr(at, &address);
		fd = open_socket(AF_INET);
	}
	if (fd < 0)
		return fd;
	mori_socket_set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	if (address.base.sa_family == AF_INET6)
		mori_socket_set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
	if (bind(fd, &address.base, size) || listen(fd, SOMAXCONN) ||
	    getsockname(fd, &address.base, &size))
		return close_with_errno(fd);
	mori_endpoint_from_sockaddr(&address.base, at);
	return fd;
}

int mori_socket_accept(int listener)
{
	int fd;

	mori_fork_block();
	fd = mori_fork_unblock(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
	if (fd >= 0)
		mori_socket_set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	return fd;
}

int mori_socket_dial(const struct mori_endpoint *from, const struct mori_endpoint *to)
{
	union any_address local, remote;
	socklen_t size = to_sockaddr(to, &remote);
	int fd = open_socket(remote.base.sa_family);

	if (fd < 0)
		return fd;
	/* connect() then picks the port, and can reuse it for each destination. */
	if (from && !from->port_be)
		mori_socket_set_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
	if (from && bind(fd, &local.base, to_sockaddr(from, &local)))
		return close_with_errno(fd);
	if (connect(fd, &remote.base, size) && errno != EINPROGRESS)
		return close_with_errno(fd);
	return fd;
}

int mori_socket_connect(const struct mori_endpoint *to, int64_t deadline)
{
	int fd = mori_socket_dial(NULL, to), err;
	socklen_t size = sizeof(err);

	if (fd < 0)
		return fd;
	err = -mori_fd_wait(fd, POLLOUT, deadline);
	if (!err && getsockopt(fd, SOL_SOCKET, SO_ERROR, &err, &size))
		err = errno;
	if (!err)
		return fd;
	close(fd);
	return -err;
}

void mori_fd_close(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}

int mori_fd_wait(int fd, short events, int64_t deadline)
{
	struct pollfd entry = { .fd = fd, .events = events };
	int ready;

	do
		ready = poll(&entry, 1, mori_deadline_ms(deadline));
	while (ready < 0 && errno == EINTR);
	if (ready < 0)
		return -errno;
	return ready ? 0 : -ETIMEDOUT;
}

int mori_socket_send(int fd, const void *data, size_t size, int64_t deadline)
{
	int err = 0;

	for (size_t done = 0; done < size && !err;) {
		ssize_t sent = send(fd, (const char *)data + done, size - done,
				    MSG_NOSIGNAL | MSG_DONTWAIT);

		if (sent < 0)
			err = errno == EAGAIN ? mori_fd_wait(fd, POLLOUT, deadline) : -errno;
		else
			done += sent;
	}
	return err;
}

int mori_socket_receive_some(int fd, void *data, size_t size, size_t *received)
{
	while (*received < size) {
		ssize_t got = recv(fd, (char *)data + *received, size - *received, MSG_DONTWAIT);

		if (got <= 0)
			return got ? -errno : -ECONNRESET;
		*received += got;
	}
	return 0;
}

int mori_socket_receive(int fd, void *data, size_t size, int64_t deadline)
{
	size_t received = 0;
	int err;

	while ((err = mori_socket_receive_some(fd, data, size, &received)) == -EAGAIN) {
		err = mori_fd_wait(fd, POLLIN, deadline);
		if (err)
			break;
	}
	return err;
}
