/* Ctrl-C and SIGTERM as a request to end a long wait early, and still report. */
#ifndef MORI_UTIL_INTERRUPT_H
#define MORI_UTIL_INTERRUPT_H

#include <stdbool.h>

/** mori_interrupt_catch() - from now on, the first such signal is noted, and a second one kills */
void mori_interrupt_catch(void);

bool mori_interrupted(void);

#endif
