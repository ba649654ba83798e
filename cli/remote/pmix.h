/* Passing a string from rank 0 to the others through the launcher's PMIx, opened at run time. */
#ifndef MORI_REMOTE_PMIX_H
#define MORI_REMOTE_PMIX_H

#include <stdbool.h>
#include <stdint.h>

/* Ends a message about a launcher that offers PMIx. */
#ifdef MORI_HAVE_PMIX
#define MORI_PMIX_REMEDY "; with libpmix installed, PMIx would tell"
#else
#define MORI_PMIX_REMEDY "; this build lacks PMIx, since pmix.h was not installed when it was made"
#endif

/** mori_pmix_start() - false unless the launcher, this build and this node all have PMIx */
bool mori_pmix_start(int64_t deadline);
bool mori_pmix_publish(const char *text);

/** mori_pmix_fetch() - new text: what rank 0 published; or NULL */
char *mori_pmix_fetch(int64_t deadline);
void mori_pmix_end(void);

#endif
