#include "common/text.h"

#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#define EXIT_INCOMPLETE 2

static void *checked(void *memory)
{
	if (!memory) {
		fputs("mori: out of memory\n", stderr);
		_exit(EXIT_INCOMPLETE);
	}
	return memory;
}

void *mori_alloc(size_t count, size_t size)
{
	return checked(calloc(MAX(count, 1), size));
}

void *mori_alloc_bytes(size_t size)
{
	return checked(malloc(MAX(size, 1)));
}

void *mori_grow(void *items, size_t count, size_t size)
{
	if (powerof2(count))
		items = checked(reallocarray(items, MAX(2 * count, 1), size));
	memset((char *)items + count * size, 0, size);
	return items;
}

char *mori_vformat(const char *format, va_list args)
{
	char *text;

	return checked(vasprintf(&text, format, args) < 0 ? NULL : text);
}

char *mori_format(const char *format, ...)
{
	return MORI_FORMAT_ARGUMENTS(format);
}

char *mori_change_case(char *text, int (*change)(int byte))
{
	for (char *at = text; *at; at++)
		*at = (char)change((unsigned char)*at);
	return text;
}

int mori_edit_distance(const char *a, const char *b)
{
	size_t width = strlen(b);
	int *row = mori_alloc(width + 1, sizeof(*row)), distance;

	for (size_t j = 0; j <= width; j++)
		row[j] = j;
	for (; *a; a++) {
		int diagonal = row[0]++;

		for (size_t j = 1; j <= width; j++) {
			int replace = diagonal + (*a != b[j - 1]);

			diagonal = row[j];
			row[j] = MIN(replace, MIN(row[j], row[j - 1]) + 1);
		}
	}
	distance = row[width];
	free(row);
	return distance;
}

void mori_text_append(struct mori_text *text, const void *bytes, size_t size)
{
	if (!text->data || text->length + size >= text->capacity) {
		text->capacity = 2 * (text->length + size) + 64;
		text->data = checked(realloc(text->data, text->capacity));
	}
	memcpy(text->data + text->length, bytes, size);
	text->length += size;
	text->data[text->length] = '\0';
}

static void append_and_free(struct mori_text *text, char *more)
{
	mori_text_append(text, more, strlen(more));
	free(more);
}

void mori_text_add(struct mori_text *text, const char *format, ...)
{
	append_and_free(text, MORI_FORMAT_ARGUMENTS(format));
}

void mori_text_item(struct mori_text *text, const char *separator, const char *format, ...)
{
	if (text->length)
		mori_text_append(text, separator, strlen(separator));
	append_and_free(text, MORI_FORMAT_ARGUMENTS(format));
}

void mori_text_quote(struct mori_text *text, const char *word)
{
	static const char plain[] =
		"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+.,:/@%";

	if (*word && !word[strspn(word, plain)]) {
		mori_text_append(text, word, strlen(word));
		return;
	}
	mori_text_append(text, "'", 1);
	for (; *word; word++)
		mori_text_append(text, *word == '\'' ? "'\\''" : word, *word == '\'' ? 4 : 1);
	mori_text_append(text, "'", 1);
}

const char *mori_text_get(const struct mori_text *text)
{
	return text->data ? text->data : "";
}

void mori_text_free(struct mori_text *text)
{
	free(text->data);
	*text = (struct mori_text){ 0 };
}

/* The length of the UTF-8 character at @at, or 0 if it is broken or controls the display. */
static int printable_length(const char *at)
{
	uint32_t code;
	int length = mori_utf8_decode(at, &code);

	if (code < ' ' || (code > '~' && code < 0xa0))
		return 0;
	/* Line separators and the marks that reverse the direction of text. */
	if ((code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069))
		return 0;
	return length;
}

char *mori_make_printable(char *text)
{
	for (char *at = text; *at;) {
		int length = printable_length(at);

		if (!length)
			*at = strchr("\t\r\n", *at) ? ' ' : '?';
		at += MAX(length, 1);
	}
	return text;
}
