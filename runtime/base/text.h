/* Hexadecimal, UTF-8, and making a peer's text safe to print. */
#ifndef MORI_BASE_TEXT_H
#define MORI_BASE_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/** mori_to_hex() - write 2 * @size lower-case digits and a NUL; returns @text */
char *mori_to_hex(const void *bytes, size_t size, char *text);

/** mori_from_hex() - false unless @text, which may be NULL, is exactly 2 * @size hex digits */
bool mori_from_hex(const char *text, void *bytes, size_t size);

/** mori_utf8_decode() - the length of the character at @text, or 0 if it is not valid UTF-8 */
int mori_utf8_decode(const char *text, uint32_t *code);

/** mori_scrub_ascii() - replace every byte but printable ASCII with '?'; returns @text */
char *mori_scrub_ascii(char *text);

#endif
