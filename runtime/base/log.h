/* A failure is logged once, where it is found; callers only pass the code on. */
#ifndef MORI_BASE_LOG_H
#define MORI_BASE_LOG_H

#include <errno.h>
#include <mori/base.h>

#include "runtime/base/util.h"

void mori_log(enum mori_log_level level, const char *format, ...) MORI_PRINTF(2, 3);

/** mori_log_notice() - a warning that shows at the default level too; for rare events only */
void mori_log_notice(const char *format, ...) MORI_PRINTF(1, 2);

/* Keeps the text for mori_last_error() and logs it; a non-zero @err appends its description. */
void mori_log_failure(int err, const char *format, ...) MORI_PRINTF(2, 3);

/** mori_log_expect_failure() - while set, this thread logs failures at debug level; calls nest */
void mori_log_expect_failure(bool expected);

/* Never 0, so that a library which fails without setting errno still gives a failure. */
static inline int mori_negative_errno(int err)
{
	return err > 0 ? -err : err < 0 ? err : -EIO;
}

/** mori_log_errno() - log "what: description of @err" and return the negative code */
#define mori_log_errno(err, ...)                                                                   \
	__extension__({                                                                            \
		int mori_code = mori_negative_errno(err);                                          \
		mori_log_failure(-mori_code, __VA_ARGS__);                                         \
		mori_code;                                                                         \
	})

/** mori_log_error() - the same for a message that needs no description of @err */
#define mori_log_error(err, ...) (mori_log_failure(0, __VA_ARGS__), mori_negative_errno(err))

/** mori_check_range() - 0, or a logged -EINVAL that names the argument */
static inline int mori_check_range(const char *name, long value, long min, long max)
{
	if (value < min || value > max)
		return mori_log_error(EINVAL, "%s is %ld; expected %ld to %ld", name, value, min,
				      max);
	return 0;
}

#endif
