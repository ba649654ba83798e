/* The user who called sudo. It is their keys and ssh configuration that reach the peers. */
#ifndef MORI_UTIL_INVOKER_H
#define MORI_UTIL_INVOKER_H

#include <stdbool.h>
#include <sys/types.h>

#define MORI_MAX_GROUPS 1024

struct mori_invoker {
	uid_t uid;
	gid_t gid, groups[MORI_MAX_GROUPS];
	int group_count;
	char **environment;
};

/** mori_invoker_find() - NULL unless we are root through sudo */
struct mori_invoker *mori_invoker_find(void);
void mori_invoker_free(struct mori_invoker *invoker);

/** mori_invoker_become() - take that user's ids for good; safe between fork() and exec() */
bool mori_invoker_become(const struct mori_invoker *invoker);

#endif
