/* Small helpers that have no better home. */
#ifndef MORI_BASE_UTIL_H
#define MORI_BASE_UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h> /* MIN, MAX, roundup */

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define MORI_PRINTF(format, first) __attribute__((__format__(__printf__, format, first)))
#define MORI_UNUSED __attribute__((unused))

/* Copy text into a char array, cutting it to fit. */
#define MORI_COPY_TEXT(array, text) ((void)snprintf((array), sizeof(array), "%s", (text)))

static inline bool mori_starts_with(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Unlike strcmp(), takes NULL, which equals nothing. */
static inline bool mori_same(const char *a, const char *b)
{
	return a && b && strcmp(a, b) == 0;
}

/* FNV-1a: finds damage and spreads keys, and keeps no secret. */
static inline uint64_t mori_hash(const void *bytes, size_t size)
{
	uint64_t hash = 0xcbf29ce484222325;

	/* The analyzer loses track of a word that is read as bytes. */
	for (size_t i = 0; i < size; i++)
		/* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult) */
		hash = (hash ^ ((const uint8_t *)bytes)[i]) * 0x100000001b3;
	return hash;
}

/** mori_trim() - drop white space from both ends, in place; returns the new start */
char *mori_trim(char *text);

/**
 * mori_parse_long() - read a whole string as a decimal number, or as hex after "0x"
 * Return: 0, -EINVAL if it is not a number, or -ERANGE if it is outside @min to @max.
 */
int mori_parse_long(const char *text, long min, long max, long *out);

/** mori_parse_size() - read bytes such as "4096", "1.5G" or "64MiB"; units are powers of 1024 */
int mori_parse_size(const char *text, size_t *out);

/** mori_list_has() - whether the comma-separated @list names @item; blanks are ignored */
bool mori_list_has(const char *list, const char *item);

/** mori_random() - fill @buffer with bytes that nobody can guess; returns 0 or -errno */
int mori_random(void *buffer, size_t size);

/** mori_secret_equal() - compare in a time that does not depend on the contents */
bool mori_secret_equal(const void *a, const void *b, size_t size);

/** mori_median() - the median of @count values (at least one), which it sorts */
double mori_median(double *values, size_t count);

#endif
