/* Undoing what terminals, web pages and container runtimes do to the text of one row of a log. */
#ifndef MORI_NODE_LOG_CLEAN_H
#define MORI_NODE_LOG_CLEAN_H

#include <stdbool.h>
#include <stddef.h>

/** mori_log_has_odd_bytes() - whether @bytes may have a colour, a NUL or a no-break space */
bool mori_log_has_odd_bytes(const char *bytes, size_t size);

/**
 * mori_log_clean() - drop colours and JSON's escapes, and replace NULs and no-break spaces
 * @text: changed in place, and ended with a NUL; has room for @length + 1 bytes
 * @odd: as mori_log_has_odd_bytes() says of it, which is quicker to ask of many rows at once
 * Return: the new length.
 */
size_t mori_log_clean(char *text, size_t length, bool odd);

#endif
