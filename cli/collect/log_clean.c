#include "cli/collect/log_clean.h"

#include <ctype.h>
#include <stdlib.h>

#include "runtime/base/util.h"

#define DOCKER_START "{\"log\":\""
#define DOCKER_END "\",\"stream\":\""

static size_t plain_spaces(char *text, size_t length)
{
	size_t kept = 0;

	for (size_t at = 0; at < length; at++) {
		bool no_break = text[at] == '\xc2' && text[at + 1] == '\xa0';

		text[kept++] = no_break ? ' ' : text[at];
		at += no_break;
	}
	text[kept] = '\0';
	return kept;
}

/* Docker's json-file driver and structured loggers. The patterns need only ASCII. */
static size_t unescape_json(char *text)
{
	char *at = text, *out = text, *end;

	if (mori_starts_with(text, DOCKER_START) && (end = strstr(text, DOCKER_END))) {
		*end = '\0';
		at += strlen(DOCKER_START);
	}
	for (; *at; at++) {
		if (*at != '\\' || !at[1]) {
			*out++ = *at;
		} else if (mori_starts_with(at, "\\u00") && isxdigit((unsigned char)at[4]) &&
			   isxdigit((unsigned char)at[5])) {
			long code = strtol((char[]){ at[4], at[5], 0 }, NULL, 16);

			*out++ = code && code < 0x80 ? (char)code : '?';
			at += 5;
		} else {
			at++;
			*out++ = strchr("nrt", *at) ? ' ' : *at;
		}
	}
	while (out > text && out[-1] == ' ')
		out--;
	*out = '\0';
	return out - text;
}

/* The length of "[1;31m" or "[K" at @bracket, or 0. */
static size_t colour_length(const char *bracket, const char *end)
{
	const char *at = bracket + 1;

	while (at < end && ((*at >= '0' && *at <= '9') || *at == ';'))
		at++;
	return at < end && (*at == 'm' || *at == 'K') ? at + 1 - bracket : 0;
}

/* The length of the ESC that ends the first @length bytes of @text, however it is spelt, or 0. */
static size_t escape_length(const char *text, size_t length)
{
#define SPELLING(text)                                                                             \
	{                                                                                          \
		text, sizeof(text) - 1                                                             \
	}
	static const struct {
		const char *text;
		size_t size;
	} spellings[] = { SPELLING("\033"),	   SPELLING("^["),    SPELLING("#033"),
			  SPELLING("\\033"),	   SPELLING("\\x1b"), SPELLING("\\u001b"),
			  SPELLING("\xef\xbf\xbd") };

	for (size_t i = 0; length && i < ARRAY_SIZE(spellings); i++) {
		size_t size = spellings[i].size;

		if (text[length - 1] == spellings[i].text[size - 1] && size <= length &&
		    (size == 1 || !memcmp(text + length - size, spellings[i].text, size)))
			return size;
	}
	return 0;
}

/* Pasting loses the ESC. Only a row that also ends a colour tells what is left from "[5ms]". */
static bool ends_a_colour(const char *text)
{
	return strstr(text, "[0m") || strstr(text, ";0m");
}

static size_t drop_colours(char *text, size_t length)
{
	const char *end = text + length, *rest = text; /* has not been moved yet */
	char *out = text;
	int pasted = -1;

	for (const char *at = text; (at = memchr(at, '[', end - at)); at++) {
		size_t colour = colour_length(at, end);
		size_t escape = colour ? escape_length(rest, at - rest) : 0;

		if (!escape && colour > 2 && pasted < 0)
			pasted = ends_a_colour(at);
		if (!escape && (colour <= 2 || !pasted))
			continue;
		memmove(out, rest, at - escape - rest);
		out += at - escape - rest;
		rest = at + colour;
	}
	if (rest != text)
		memmove(out, rest, end - rest + 1);
	return out + (end - rest) - text;
}

unsigned int mori_log_oddities(const char *bytes, size_t size)
{
	unsigned int odd =
		memchr(bytes, 0, size) || memchr(bytes, '\xa0', size) ? MORI_LOG_BYTES : 0;
	const char *end = bytes + size;

	for (const char *at = bytes; (at = memchr(at, '[', end - at)); at++)
		if (colour_length(at, end))
			return odd | MORI_LOG_COLOURS;
	return odd;
}

size_t mori_log_clean(char *text, size_t length, unsigned int odd)
{
	for (char *nul = text; odd & MORI_LOG_BYTES && (nul = memchr(nul, 0, text + length - nul));)
		*nul = '?';
	text[length] = '\0';
	if (odd & MORI_LOG_BYTES && memchr(text, '\xa0', length))
		length = plain_spaces(text, length);
	if (text[0] == '{' && text[1] == '"')
		return drop_colours(text, unescape_json(text));
	return odd & MORI_LOG_COLOURS ? drop_colours(text, length) : length;
}
