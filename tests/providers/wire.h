/* What passes between the library that is preloaded into each process and the model's process. */
#ifndef TESTS_PROVIDERS_WIRE_H
#define TESTS_PROVIDERS_WIRE_H

#include <errno.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define PAGE 4096
#define UVERBS_MAJOR 231
#define UVERBS_FIRST_MINOR 192
#define SECOND 1000000000LL

enum call_kind {
	CALL_OPEN,  /* argument: N of uverbsN. Returns the file of the doorbells. */
	CALL_IOCTL, /* argument: its address. Passes both ends of a new event file, if it makes one.
		     */
	CALL_MMAP,  /* argument: the offset. Returns the file of the doorbells, and an offset in it.
		     */
	CALL_MAILBOX, /* passes the file of a struct mailbox */
	CALL_WAKE,    /* has no reply */
	CALL_NETLINK, /* data: a request. Returns the answer in data. */
	CALL_CONTROL, /* data: a line of text. Passes a file for the output. */
};

struct call {
	uint32_t kind, node, pid;
	int32_t event_fd; /* the caller's number of the new event file */
	uint64_t argument;
	char data[256];
};

struct reply {
	int32_t err;
	uint64_t value;
	char data[2048];
};

/*
 * A context's doorbell pages are plain memory, where a write replaces the one before it. So the
 * preloaded library makes the provider's calls under the lock, and queues what each has written.
 * The model polls the registers too, for those who write them directly.
 */
#define DOORBELL_QUEUE 1024
#define DOORBELL_PAGES 16
struct doorbells {
	_Alignas(PAGE) _Atomic uint64_t pages[DOORBELL_PAGES * PAGE / 8];
	atomic_bool locked, awake;
	uint32_t register_count, registers[64]; /* byte offsets in pages */
	_Atomic uint32_t head, tail;
	struct doorbell {
		uint32_t offset;
		uint64_t value;
	} queue[DOORBELL_QUEUE];
};

/* Returns what was written to a register since the last call, or 0. */
static inline uint64_t take_register(struct doorbells *doorbells, uint32_t offset)
{
	_Atomic uint64_t *word = &doorbells->pages[offset / 8];

	return atomic_load(word) ? atomic_exchange(word, 0) : 0;
}

/* Only a GPU's own process can reach its memory, so a thread there copies for the model. */
#define CHUNK (256 << 10)
enum {
	MAILBOX_IDLE,
	MAILBOX_READ,
	MAILBOX_WRITE
};
struct mailbox {
	_Atomic uint32_t state, sleepers;
	int32_t err;
	uint32_t size;
	uint64_t address;
	_Alignas(PAGE) char data[CHUNK];
};

static inline int64_t now_ns(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * SECOND + time.tv_nsec;
}

static inline void mailbox_set(struct mailbox *mailbox, uint32_t state)
{
	mailbox->state = state;
	if (mailbox->sleepers)
		syscall(SYS_futex, &mailbox->state, FUTEX_WAKE, 2, NULL, NULL, 0);
}

/* Waits for up to a tenth of a second while the state is @state. */
static inline void mailbox_wait(struct mailbox *mailbox, uint32_t state)
{
	const struct timespec timeout = { 0, SECOND / 10 };

	for (int64_t end = now_ns() + SECOND / 500; now_ns() < end;)
		if (mailbox->state != state)
			return;
	mailbox->sleepers++;
	syscall(SYS_futex, &mailbox->state, FUTEX_WAIT, state, &timeout, NULL, 0);
	mailbox->sleepers--;
}

static inline struct sockaddr_un model_address(const char *folder)
{
	struct sockaddr_un address = { AF_UNIX };

	snprintf(address.sun_path, sizeof(address.sun_path), "%s/socket", folder);
	return address;
}

static inline int connect_to_model(const char *folder)
{
	struct sockaddr_un address = model_address(folder);
	int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);

	if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof(address))) {
		close(fd);
		errno = ENXIO;
		return -1;
	}
	return fd;
}

#define MAX_FDS 2
union fd_space {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(MAX_FDS * sizeof(int))];
};

static inline bool send_message(int fd, const void *data, size_t size, const int *fds, int count)
{
	union fd_space space = { .header = { CMSG_LEN(count * sizeof(int)), SOL_SOCKET,
					     SCM_RIGHTS } };
	struct iovec part = { (void *)data, size };
	struct msghdr message = { .msg_iov = &part, .msg_iovlen = 1 };
	ssize_t sent;

	if (count) {
		memcpy(CMSG_DATA(&space.header), fds, count * sizeof(int));
		message.msg_control = &space;
		message.msg_controllen = CMSG_SPACE(count * sizeof(int));
	}
	do
		sent = sendmsg(fd, &message, MSG_NOSIGNAL);
	while (sent < 0 && errno == EINTR);
	return sent == (ssize_t)size;
}

/* What @fds does not get is -1. */
static inline bool receive_message(int fd, void *data, size_t size, int fds[MAX_FDS])
{
	union fd_space space;
	struct iovec part = { data, size };
	struct msghdr message = { .msg_iov = &part,
				  .msg_iovlen = 1,
				  .msg_control = &space,
				  .msg_controllen = sizeof(space) };
	ssize_t got;

	do
		got = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);
	while (got < 0 && errno == EINTR);
	fds[0] = fds[1] = -1;
	if (got > 0 && CMSG_FIRSTHDR(&message))
		memcpy(fds, CMSG_DATA(&space.header), space.header.cmsg_len - CMSG_LEN(0));
	return got == (ssize_t)size;
}

/* Returns the reply's errno. @returned, unless NULL, gets the file that came with it. */
static inline int call_model(int fd, const struct call *call, const int *fds, int count,
			     struct reply *reply, int *returned)
{
	int got[MAX_FDS];

	if (!send_message(fd, call, sizeof(*call), fds, count) ||
	    !receive_message(fd, reply, sizeof(*reply), got))
		return EIO;
	if (returned)
		*returned = got[0];
	return reply->err;
}

#endif
