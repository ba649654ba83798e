#include "runtime/base/log.h"
#include "runtime/base/text.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <strings.h>

#define MESSAGE_SIZE 1024
#define LEVEL_UNSET (-1)

static const char *const level_names[] = { "trace", "debug", "info", "warn", "error", "critical" };
static atomic_int chosen_level = LEVEL_UNSET;
static _Thread_local char last_error[MESSAGE_SIZE];
static _Thread_local int failure_expected;

void mori_log_set_level(enum mori_log_level level)
{
	atomic_store(&chosen_level, level);
}

static int current_level(void)
{
	int level = atomic_load(&chosen_level);
	const char *name;

	if (level != LEVEL_UNSET)
		return level;
	level = MORI_LOG_ERROR;
	name = getenv("MORI_GLOBAL_LOG_LEVEL");
	for (size_t i = 0; name && i < ARRAY_SIZE(level_names); i++)
		if (!strcasecmp(name, level_names[i]))
			level = i;
	atomic_store(&chosen_level, level);
	return level;
}

static MORI_PRINTF(2, 0) void print(enum mori_log_level level, const char *format, va_list args)
{
	char message[MESSAGE_SIZE];

	vsnprintf(message, sizeof(message), format, args);
	/* Messages quote names from peers and files, which must not steer a terminal. */
	fprintf(stderr, "mori: %s: %s\n", level_names[level], mori_scrub_ascii(message));
}

void mori_log_notice(const char *format, ...)
{
	va_list args;

	if (current_level() > MORI_LOG_ERROR)
		return;
	va_start(args, format);
	print(MORI_LOG_WARN, format, args);
	va_end(args);
}

void mori_log(enum mori_log_level level, const char *format, ...)
{
	va_list args;

	if ((int)level < current_level())
		return;
	va_start(args, format);
	print(level, format, args);
	va_end(args);
}

void mori_log_failure(int err, const char *format, ...)
{
	char message[MESSAGE_SIZE], scratch[128];
	va_list args;

	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	snprintf(last_error, sizeof(last_error), "%s%s%s", message, err ? ": " : "",
		 err ? strerror_r(err, scratch, sizeof(scratch)) : "");
	mori_log(failure_expected ? MORI_LOG_DEBUG : MORI_LOG_ERROR, "%s", last_error);
}

void mori_log_expect_failure(bool expected)
{
	failure_expected += expected ? 1 : -1;
}

const char *mori_last_error(void)
{
	return last_error;
}
