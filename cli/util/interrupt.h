/* Ctrl-C, SIGTERM and a lost terminal as a request to end a long wait early, and still report. */
#ifndef MORI_UTIL_INTERRUPT_H
#define MORI_UTIL_INTERRUPT_H

/** mori_interrupt_catch() - from now on, two such signals are only counted, and the third kills */
void mori_interrupt_catch(void);

int mori_interrupts(void);

#endif
