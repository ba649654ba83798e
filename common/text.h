/* Memory and text for the binary, which, unlike the library, ends when memory runs out. */
#ifndef MORI_COMMON_TEXT_H
#define MORI_COMMON_TEXT_H

#include <stdarg.h>
#include <stdlib.h>

#include "runtime/base/text.h"
#include "runtime/base/util.h"

/* Before a declaration, MORI_AUTO_FREE and its like release the variable at its scope's end. */
static inline void mori_free_variable(void *variable)
{
	free(*(void **)variable);
}
#define MORI_AUTO_FREE __attribute__((cleanup(mori_free_variable)))

static inline void mori_close_variable(FILE **file)
{
	if (*file)
		fclose(*file);
}
#define MORI_AUTO_CLOSE __attribute__((cleanup(mori_close_variable)))
#define MORI_AUTO_NAMES __attribute__((cleanup(mori_names_free)))

/** mori_alloc() - @count zeroed items; release with free() */
void *mori_alloc(size_t count, size_t size) __attribute__((malloc, returns_nonnull));

/** mori_alloc_bytes() - the same, not zeroed */
void *mori_alloc_bytes(size_t size) __attribute__((malloc, returns_nonnull));

/** mori_grow() - make room for one more item in an array of @count that grew only this way */
void *mori_grow(void *items, size_t count, size_t size) __attribute__((returns_nonnull));

/** mori_format() - printf into new memory; release with free() */
char *mori_format(const char *format, ...) MORI_PRINTF(1, 2) __attribute__((returns_nonnull));
char *mori_vformat(const char *format, va_list args) MORI_PRINTF(1, 0)
	__attribute__((returns_nonnull));

/* mori_vformat() on the calling function's own @format and arguments. */
#define MORI_FORMAT_ARGUMENTS(format)                                                              \
	__extension__({                                                                            \
		va_list arguments;                                                                 \
		va_start(arguments, format);                                                       \
		char *formatted = mori_vformat(format, arguments);                                 \
		va_end(arguments);                                                                 \
		formatted;                                                                         \
	})

/* Loops over the words of @list, empty ones included. */
#define mori_each_word(word, list, separators)                                                     \
	for (char *word##_all MORI_AUTO_FREE = mori_format("%s", list), *word##_rest = word##_all, \
			      *(word);                                                             \
	     ((word) = strsep(&word##_rest, separators));)

/** mori_change_case() - apply toupper() or tolower() to @text, in place */
char *mori_change_case(char *text, int (*change)(int byte));

/** mori_edit_distance() - how many single-letter changes turn @a into @b, to suggest a spelling */
int mori_edit_distance(const char *a, const char *b);

/* Growing text. Starts zeroed. */
struct mori_text {
	char *data;
	size_t length, capacity;
};

void mori_text_append(struct mori_text *text, const void *bytes, size_t size);
void mori_text_add(struct mori_text *text, const char *format, ...) MORI_PRINTF(2, 3);
/** mori_text_item() - add to a list: @separator goes before every item but the first */
void mori_text_item(struct mori_text *text, const char *separator, const char *format, ...)
	MORI_PRINTF(3, 4);
/** mori_text_quote() - add @word so that a POSIX shell reads it back as one word */
void mori_text_quote(struct mori_text *text, const char *word);
/** mori_text_get() - the text so far; never NULL */
const char *mori_text_get(const struct mori_text *text);
void mori_text_free(struct mori_text *text);
#define MORI_AUTO_TEXT __attribute__((cleanup(mori_text_free)))

/**
 * mori_make_printable() - replace control characters and broken UTF-8 with '?', in place
 *
 * Line ends and tabs become blanks. Text from files, tools and peers passes through this before
 * it reaches a terminal or JSON.
 */
char *mori_make_printable(char *text);

#endif
