#ifndef MORI_UTIL_WATCHDOG_H
#define MORI_UTIL_WATCHDOG_H

/**
 * mori_watchdog_start() - end the program with MORI_EXIT_INCOMPLETE after @seconds
 *
 * Our own waits have deadlines; this is for a driver that never returns from a system call.
 */
void mori_watchdog_start(double seconds);

/** mori_watchdog_stop() - for when only the report is left, which a pager may hold up */
void mori_watchdog_stop(void);

#endif
