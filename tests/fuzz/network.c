/* Socket pairs in the place of TCP. */
#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "runtime/base/socket.h"
#include "tests/fuzz/fuzz.h"

#define MOST_ENDS 256
#define MOST_KNOWN 4

/* A listener is an eventfd, which is readable while a caller waits. */
static struct listener {
	int fd, client;
} listeners[MOST_KNOWN];
static int far_ends[MOST_ENDS], expected[MOST_KNOWN];
static int listener_count, end_count, expected_count, expected_taken, dialled = -1;

/* Returns the near end. */
static int make_pair(int *far)
{
	int ends[2];

	if (end_count == MOST_ENDS)
		return -EMFILE;
	REQUIRE(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends));
	*far = far_ends[end_count++] = ends[1];
	return ends[0];
}

void fuzz_send(int far, struct fuzz_bytes bytes)
{
	if (far >= 0)
		send(far, bytes.at, bytes.size, MSG_NOSIGNAL);
}

int fuzz_stream(struct fuzz_bytes bytes)
{
	int far = -1, near = make_pair(&far);

	fuzz_send(far, bytes);
	shutdown(far, SHUT_WR);
	return near;
}

void fuzz_expect_call(struct fuzz_bytes bytes)
{
	REQUIRE(expected_count < MOST_KNOWN);
	expected[expected_count++] = fuzz_stream(bytes);
}

int fuzz_call(int listener)
{
	int far = -1;

	if (listener < listener_count && listeners[listener].client < 0) {
		listeners[listener].client = make_pair(&far);
		eventfd_write(listeners[listener].fd, far >= 0);
	}
	return far;
}

int fuzz_dialled(void)
{
	int far = dialled;

	dialled = -1;
	return far;
}

void fuzz_hang_up(void)
{
	while (end_count)
		close(far_ends[--end_count]);
	while (expected_taken < expected_count)
		close(expected[expected_taken++]);
	for (; listener_count; listener_count--)
		if (listeners[listener_count - 1].client >= 0)
			close(listeners[listener_count - 1].client);
	expected_count = expected_taken = 0;
	dialled = -1;
}

WRAP(mori_socket_listen, int, struct mori_endpoint *at)
{
	int fd = eventfd(expected_count - expected_taken,
			 EFD_SEMAPHORE | EFD_CLOEXEC | EFD_NONBLOCK);

	at->port_be = htons(1);
	if (listener_count < MOST_KNOWN)
		listeners[listener_count++] = (struct listener){ fd, -1 };
	return fd < 0 ? -errno : fd;
}

WRAP(mori_socket_accept, int, int fd)
{
	if (eventfd_read(fd, &(eventfd_t){ 0 }))
		return -EAGAIN;
	for (int i = 0; i < listener_count; i++) {
		int client = listeners[i].client;

		if (listeners[i].fd == fd && client >= 0) {
			listeners[i].client = -1;
			return client;
		}
	}
	return expected_taken < expected_count ? expected[expected_taken++] : -EAGAIN;
}

WRAP(mori_socket_dial, int, const struct mori_endpoint *from MORI_UNUSED,
     const struct mori_endpoint *to MORI_UNUSED)
{
	return make_pair(&dialled);
}

WRAP(mori_socket_connect, int, const struct mori_endpoint *to MORI_UNUSED,
     int64_t deadline MORI_UNUSED)
{
	return expected_taken < expected_count ? expected[expected_taken++] : -ECONNREFUSED;
}

WRAP(mori_random, int, void *buffer, size_t size)
{
	memset(buffer, 'A', size);
	return 0;
}
