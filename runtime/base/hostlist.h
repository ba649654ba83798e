/* Lists of hosts as Slurm and pdsh write them, such as "login1,node[01-16,18]-ib". */
#ifndef MORI_BASE_HOSTLIST_H
#define MORI_BASE_HOSTLIST_H

#include <stdbool.h>

struct mori_hostlist_walk {
	/* May change @name, which it does not keep. Returns whether to go on. */
	bool (*visit)(void *context, char *name);
	void *context;
	char error[160]; /* what is wrong with the list; starts empty */
};

/**
 * mori_hostlist_expand() - visit each name in order; brackets around an IPv6 address stay
 * Return: false if the list is bad, or a visit ended the walk.
 */
bool mori_hostlist_expand(const char *list, struct mori_hostlist_walk *walk);

#endif
