/* Cutting a log into the lines that its programs wrote, whatever was done to it on the way. */
#ifndef MORI_COLLECT_LOG_LINES_H
#define MORI_COLLECT_LOG_LINES_H

#include <stdbool.h>

#include "cli/collect/needles.h"

/* So many bytes can be read from a line's start, whatever its length. */
#define MORI_LOG_STAMP_SIZE 128

/* Lasts until the callback returns. A very long line comes in chunks, which overlap. */
struct mori_log_line {
	char *text;
	size_t length, from, to; /* as in struct mori_haystack */
	/* Where rows were joined because they looked wrapped, which is a guess. */
	const size_t *seams;
	size_t seam_count;
};

typedef void mori_log_line_taker(void *context, const struct mori_log_line *line);

/** mori_log_lines_new() - @vocabulary is borrowed, and has the texts that will be looked for */
struct mori_log_lines *mori_log_lines_new(const struct mori_needles *vocabulary,
					  mori_log_line_taker *take, void *context);

/** mori_log_lines_feed() - take the next bytes, which may end in the middle of a line */
void mori_log_lines_feed(struct mori_log_lines *lines, const char *bytes, size_t size);

/** mori_log_lines_finish() - pass on what is left and free @lines; returns the rows with text */
long mori_log_lines_finish(struct mori_log_lines *lines);

#endif
