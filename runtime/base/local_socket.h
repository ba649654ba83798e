/*
 * Unix sockets in the abstract namespace, which can carry file descriptors. As in socket.h, they
 * never block, no forked child inherits them, and calls return -errno without logging.
 */
#ifndef MORI_BASE_LOCAL_SOCKET_H
#define MORI_BASE_LOCAL_SOCKET_H

#include <stddef.h>

#define MORI_SOCKET_MAX_FDS 32

int mori_socket_listen_local(const char *name);
int mori_socket_connect_local(const char *name);

/** mori_socket_send_fds() - send a message that fits the socket's buffer, with copies of @fds */
int mori_socket_send_fds(int socket, const void *data, size_t size, const int *fds, int count);

/** mori_socket_receive_fds() - take one such message; returns how many descriptors it brought */
int mori_socket_receive_fds(int socket, void *data, size_t size, int fds[MORI_SOCKET_MAX_FDS]);

#endif
