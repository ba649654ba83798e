/* Undoing what terminals, web pages and container runtimes do to the text of one row of a log. */
#ifndef MORI_COLLECT_LOG_CLEAN_H
#define MORI_COLLECT_LOG_CLEAN_H

#include <stddef.h>

enum {
	MORI_LOG_COLOURS = 1 << 0,
	MORI_LOG_BYTES = 1 << 1, /* a NUL or a no-break space */
	MORI_LOG_ANY = MORI_LOG_COLOURS | MORI_LOG_BYTES,
};

/** mori_log_oddities() - which of those @bytes may have */
unsigned int mori_log_oddities(const char *bytes, size_t size);

/**
 * mori_log_clean() - drop colours and JSON's escapes, and replace NULs and no-break spaces
 * @text: changed in place, and ended with a NUL; has room for @length + 1 bytes
 * @odd: as mori_log_oddities() says of it, which is quicker to ask of many rows at once
 * Return: the new length.
 */
size_t mori_log_clean(char *text, size_t length, unsigned int odd);

#endif
