/* A system call that must not be made after a given time, even by a thread that was stopped. */
#ifndef MORI_BASE_EXPIRY_H
#define MORI_BASE_EXPIRY_H

#include <stdint.h>

/**
 * mori_syscall_before() - syscall(), unless @expiry has passed; the call must not block
 * @expiry: on mori_raw_now()'s clock
 * Return: as syscall(), or -1 with errno set to ETIME.
 */
long mori_syscall_before(int64_t expiry, long number, const long arguments[6]);

#endif
