/*
 * A TCP listener that hands over only connections whose first bytes, the hello, contain a secret.
 *
 * A connection is pending until its whole hello has arrived. It is read without blocking and never
 * past the hello, so silent connections delay nobody. They are evicted oldest first: when too many
 * are pending, and after MORI_LISTENER_TIMEOUT, or after a second if descriptors have run out.
 *
 * One thread at a time may use a listener. No forked child inherits its sockets. Nothing is logged.
 */
#ifndef MORI_BASE_LISTENER_H
#define MORI_BASE_LISTENER_H

#include <stdbool.h>
#include <sys/queue.h>

#include "runtime/base/clock.h"
#include "runtime/base/socket.h"

#define MORI_LISTENER_MAX_PENDING 128
#define MORI_LISTENER_TIMEOUT (30 * MORI_SECOND)

struct mori_listener_config {
	size_t hello_size;
	size_t secret_offset, secret_size; /* within the hello */
	const void *secret;		   /* borrowed */
	int expected; /* peers that may connect at once; they add to MORI_LISTENER_MAX_PENDING */
	/* Replaces @secret where there are several: the secret for this hello, or NULL. */
	const void *(*find_secret)(void *owner, const void *hello);
	/* Optional. Called before a connection with a wrong secret is closed; must not block. */
	void (*on_reject)(void *owner, int fd, const void *hello);
	void *owner;
};

/* A zeroed listener is closed. */
struct mori_listener {
	struct mori_listener_config config;
	bool is_open;
	int socket;
	int wait_fd;  /* readable when mori_listener_accept() has work */
	bool stalled; /* accept() failed, and wait_fd will not signal when to retry */
	TAILQ_HEAD(, mori_pending_connection) pending; /* oldest first */
	int pending_count;
};

/**
 * mori_listener_open() - listen at @at, which is as for mori_socket_listen()
 * @listener: must not move until it is closed
 * Return: 0 or -errno.
 */
int mori_listener_open(struct mori_listener *listener, struct mori_endpoint *at,
		       const struct mori_listener_config *config);

/** mori_listener_adopt() - the same on a listening @socket, which it takes; or passes on its -errno
 */
int mori_listener_adopt(struct mori_listener *listener, int socket,
			const struct mori_listener_config *config);

/** mori_listener_close() - close the port and every pending connection; may be repeated */
void mori_listener_close(struct mori_listener *listener);

/**
 * mori_listener_accept() - the next authenticated connection, without blocking
 * @hello: receives hello_size bytes
 * Return: a non-blocking socket, -EAGAIN, or the error of accept(), such as -EMFILE.
 */
int mori_listener_accept(struct mori_listener *listener, void *hello);

/**
 * mori_listener_wait() - the same, but retry until @deadline, unless descriptors have run out
 * Return: as mori_listener_accept(), with -ETIMEDOUT in the place of -EAGAIN.
 */
int mori_listener_wait(struct mori_listener *listener, void *hello, int64_t deadline);

#endif
