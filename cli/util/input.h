/* Text files as people save them, read as UTF-8 with plain line ends, and never past a limit. */
#ifndef MORI_UTIL_INPUT_H
#define MORI_UTIL_INPUT_H

#include <iconv.h>

#include <jansson.h>
#include <stdint.h>

#include "common/text.h"

#define MORI_INPUT_BLOCK 65536

struct mori_input {
	char problem[256]; /* why it could not be read; "" so far as it could */
	bool too_large;

	FILE *file;
	uint64_t limit, taken;
	iconv_t utf16;	/* NULL for UTF-8 */
	size_t carried; /* bytes at the start of @raw that the last block left undecoded */
	bool after_return;
	char raw[MORI_INPUT_BLOCK], decoded[2 * MORI_INPUT_BLOCK];
};

/** mori_input_stream() - @path, or standard input for "-"; NULL with errno set on failure */
FILE *mori_input_stream(const char *path);

/**
 * mori_input_open() - start to read at most @limit bytes, a power of two from 1 KiB
 * @file: taken over; NULL if opening it has just failed
 */
struct mori_input *mori_input_open(FILE *file, uint64_t limit);
void mori_input_close(struct mori_input *input);

/** mori_input_next() - the next @size bytes, until the next call; NULL at the end or a problem */
const char *mori_input_next(struct mori_input *input, size_t *size);

/** mori_input_text() - add all that is left to @text; false at a problem */
bool mori_input_text(struct mori_input *input, struct mori_text *text);

/** mori_input_json() - all of it as new JSON; NULL at a problem, or else with @error set */
json_t *mori_input_json(struct mori_input *input, json_error_t *error);

#endif
