/* The user who called sudo. It is their keys and ssh configuration that reach the peers. */
#ifndef MORI_UTIL_INVOKER_H
#define MORI_UTIL_INVOKER_H

#include "common/subprocess.h"

struct mori_invoker {
	struct mori_credentials user;
	char *variables[5]; /* for struct mori_child_options */
};

/** mori_invoker_find() - NULL unless we are root through sudo */
struct mori_invoker *mori_invoker_find(void);
void mori_invoker_free(struct mori_invoker *invoker);

#endif
