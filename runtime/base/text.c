#include "runtime/base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

char *mori_to_hex(const void *bytes, size_t size, char *text)
{
	*text = '\0';
	for (size_t i = 0; i < size; i++)
		snprintf(text + 2 * i, 3, "%02x", ((const uint8_t *)bytes)[i]);
	return text;
}

bool mori_from_hex(const char *text, void *bytes, size_t size)
{
	if (!text || strspn(text, "0123456789abcdefABCDEF") != 2 * size || text[2 * size])
		return false;
	for (size_t i = 0; i < size; i++)
		((uint8_t *)bytes)[i] =
			strtoul((char[]){ text[2 * i], text[2 * i + 1], 0 }, NULL, 16);
	return true;
}

int mori_utf8_decode(const char *text, uint32_t *code)
{
	static const uint32_t least[] = { 0, 0, 0x80, 0x800, 0x10000 };
	const unsigned char *at = (const unsigned char *)text;
	int length = *at >= 0xf8 ? 0 : *at >= 0xf0 ? 4 : *at >= 0xe0 ? 3 : *at >= 0xc0 ? 2 : 0;

	*code = *at & (0x7f >> length);
	if (!length)
		return *at < 0x80;
	for (int i = 1; i < length; i++) {
		if ((at[i] & 0xc0) != 0x80)
			return 0;
		*code = *code << 6 | (at[i] & 0x3f);
	}
	if (*code < least[length] || *code > 0x10ffff || (*code >= 0xd800 && *code <= 0xdfff))
		return 0;
	return length;
}

char *mori_scrub_ascii(char *text)
{
	for (char *at = text; *at; at++)
		if (*at < ' ' || *at > '~')
			*at = '?';
	return text;
}
