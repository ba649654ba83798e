/*
 * Passing one text from rank 0 to the other ranks through the launcher's PMIx, opened at run time.
 */
#ifndef MORI_REMOTE_PMIX_H
#define MORI_REMOTE_PMIX_H

#include <stdbool.h>
#include <stdint.h>

/** mori_pmix_start() - false if the launcher offers no PMIx, or the library is not installed */
bool mori_pmix_start(int64_t deadline);
bool mori_pmix_publish(const char *text);

/** mori_pmix_fetch() - new text: what rank 0 published; or NULL */
char *mori_pmix_fetch(int64_t deadline);
void mori_pmix_end(void);

#endif
