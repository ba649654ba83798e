/*
 * TCP sockets whose every wait has a deadline, and that no forked child inherits. Calls return
 * -errno and leave logging to callers.
 */
#ifndef MORI_BASE_SOCKET_H
#define MORI_BASE_SOCKET_H

#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

/* An IPv6 address, or an IPv4 address mapped into one, as in a RoCE GID. Safe to send as bytes. */
struct mori_endpoint {
	uint8_t address[16];
	uint16_t port_be;
};

/** mori_endpoint_resolve() - look up a name or an address; -ENOENT if it has none */
int mori_endpoint_resolve(const char *host, int port, int64_t deadline, struct mori_endpoint *out);

void mori_endpoint_from_sockaddr(const struct sockaddr *address, struct mori_endpoint *out);

bool mori_endpoint_is_loopback(const struct mori_endpoint *endpoint);

/** mori_address_text() - write 16 address bytes as 192.0.2.1 or 2001:db8::1; returns @text */
const char *mori_address_text(const uint8_t address[16], char text[INET6_ADDRSTRLEN]);

/**
 * mori_socket_listen() - a non-blocking listener
 * @at: all zeros is every address; a port of 0 is replaced by the one that the kernel chose
 */
int mori_socket_listen(struct mori_endpoint *at);

/** mori_socket_accept() - the next connection, non-blocking, or -EAGAIN */
int mori_socket_accept(int listener);

/** mori_socket_dial() - start connecting without waiting; @from may be NULL */
int mori_socket_dial(const struct mori_endpoint *from, const struct mori_endpoint *to);

/** mori_socket_connect() - dial, and wait for the result */
int mori_socket_connect(const struct mori_endpoint *to, int64_t deadline);

void mori_socket_set_option(int fd, int level, int name, int value);

/** mori_fd_close() - close *@fd unless it is negative, and set it to -1 */
void mori_fd_close(int *fd);

/** mori_fd_wait() - wait for poll() @events; returns 0 or -ETIMEDOUT */
int mori_fd_wait(int fd, short events, int64_t deadline);

/** mori_socket_send() - send all of @data; never raises SIGPIPE */
int mori_socket_send(int fd, const void *data, size_t size, int64_t deadline);

/** mori_socket_receive() - receive exactly @size bytes; -ECONNRESET if the peer closes first */
int mori_socket_receive(int fd, void *data, size_t size, int64_t deadline);

/**
 * mori_socket_receive_some() - go on receiving @size bytes, without blocking
 * @received: how many have arrived so far; starts at 0
 * Return: 0 once all have arrived, -EAGAIN, or an error as for mori_socket_receive().
 */
int mori_socket_receive_some(int fd, void *data, size_t size, size_t *received);

#endif
