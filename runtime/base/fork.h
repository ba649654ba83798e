/*
 * A forked child, such as a data loader, must not hold this process's sockets: they would hide its
 * death from its peers, and keep its ports in use.
 */
#ifndef MORI_BASE_FORK_H
#define MORI_BASE_FORK_H

/** mori_fork_block() - hold back fork() while a socket is made; do nothing slow meanwhile */
void mori_fork_block(void);

/**
 * mori_fork_unblock() - allow fork() again, and have every child close @fd at once
 * @fd: the new socket, or -1 with errno set. Close it with close().
 * Return: @fd or -errno.
 */
int mori_fork_unblock(int fd);

#endif
