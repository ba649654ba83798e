/* One line on stderr that says what is going on. It shows only on a terminal. */
#ifndef MORI_UTIL_PROGRESS_H
#define MORI_UTIL_PROGRESS_H

#include "runtime/base/util.h"

bool mori_progress_is_shown(void);
void mori_progress(const char *format, ...) MORI_PRINTF(1, 2);
void mori_progress_end(void);

#endif
