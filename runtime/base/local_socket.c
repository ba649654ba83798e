#include "runtime/base/local_socket.h"

#include <errno.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "runtime/base/fork.h"
#include "runtime/base/util.h"

union control {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(MORI_SOCKET_MAX_FDS * sizeof(int))];
};

static int open_local(const char *name, bool listens)
{
	struct sockaddr_un address = { AF_UNIX };
	size_t length = strnlen(name, sizeof(address.sun_path) - 1);
	socklen_t size = offsetof(struct sockaddr_un, sun_path) + 1 + length;
	int fd, err;

	memcpy(address.sun_path + 1, name, length);
	mori_fork_block();
	fd = mori_fork_unblock(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
	if (fd < 0)
		return fd;
	if (listens ? !bind(fd, (struct sockaddr *)&address, size) && !listen(fd, SOMAXCONN)
		    : !connect(fd, (struct sockaddr *)&address, size))
		return fd;
	err = -errno;
	close(fd);
	return err;
}

int mori_socket_listen_local(const char *name)
{
	return open_local(name, true);
}

int mori_socket_connect_local(const char *name)
{
	return open_local(name, false);
}

int mori_socket_send_fds(int socket, const void *data, size_t size, const int *fds, int count)
{
	union control control = { .bytes = { 0 } };
	struct iovec bytes = { (void *)data, size };
	struct msghdr message = { .msg_iov = &bytes, .msg_iovlen = 1 };
	ssize_t sent;

	if (count) {
		control.header =
			(struct cmsghdr){ CMSG_LEN(count * sizeof(*fds)), SOL_SOCKET, SCM_RIGHTS };
		memcpy(CMSG_DATA(&control.header), fds, count * sizeof(*fds));
		message.msg_control = &control;
		message.msg_controllen = CMSG_SPACE(count * sizeof(*fds));
	}
	sent = sendmsg(socket, &message, MSG_NOSIGNAL);
	return sent < 0 ? -errno : (size_t)sent == size ? 0 : -EMSGSIZE;
}

int mori_socket_receive_fds(int socket, void *data, size_t size, int fds[MORI_SOCKET_MAX_FDS])
{
	union control control;
	struct iovec bytes = { data, size };
	struct msghdr message = { .msg_iov = &bytes,
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) };
	ssize_t received = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
	const struct cmsghdr *header;
	int count = 0;

	if (received < 0)
		return -errno;
	header = CMSG_FIRSTHDR(&message);
	if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
		count = (int)((header->cmsg_len - CMSG_LEN(0)) / sizeof(*fds));
		memcpy(fds, CMSG_DATA(header), count * sizeof(*fds));
	}
	if ((size_t)received == size && !(message.msg_flags & MSG_CTRUNC))
		return count;
	while (count--)
		close(fds[count]);
	/* The kernel drops the descriptors for which this process has no room. */
	return message.msg_flags & MSG_CTRUNC ? -EMFILE : -ECONNRESET;
}
