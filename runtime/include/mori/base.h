/* What every part of libmori shares: the version, errors and the log. */
#ifndef MORI_BASE_H
#define MORI_BASE_H

#ifdef __cplusplus
extern "C" {
#endif

#define MORI_API __attribute__((visibility("default")))

enum mori_log_level {
	MORI_LOG_TRACE,
	MORI_LOG_DEBUG,
	MORI_LOG_INFO,
	MORI_LOG_WARN,
	MORI_LOG_ERROR,
	MORI_LOG_OFF,
};

/**
 * mori_version() - get the library's version
 *
 * Returns static text such as "0.1.0". Any thread may call it.
 */
MORI_API const char *mori_version(void);

/**
 * mori_last_error() - get the message of this thread's latest failed call
 *
 * Calls return 0 or a negative errno, and this message gives the reason. The text stays valid until
 * the thread's next failing call.
 */
MORI_API const char *mori_last_error(void);

/**
 * mori_log_set_level() - set the lowest level of message that is written to stderr
 *
 * The level applies to the whole process. The default is MORI_GLOBAL_LOG_LEVEL (trace, debug, info,
 * warn, error or critical), or else error.
 */
MORI_API void mori_log_set_level(enum mori_log_level level);

#ifdef __cplusplus
}
#endif

#endif
