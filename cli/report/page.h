/* Laying out text for a terminal or a file. */
#ifndef MORI_REPORT_PAGE_H
#define MORI_REPORT_PAGE_H

#include "cli/rules/rules.h"

struct mori_page {
	FILE *out;
	bool colour;
	int width; /* 0 leaves lines whole, so that files can be searched */
};

/** mori_page_fit_terminal() - take colour and width from the page's stream, if it is a terminal */
void mori_page_fit_terminal(struct mori_page *page);

/** mori_page_json() - print @value, and release it */
void mori_page_json(struct mori_page *page, json_t *value);

void mori_page_heading(struct mori_page *page, const char *format, ...) MORI_PRINTF(2, 3);

/**
 * mori_page_paint() - print @text, padded to @width (right-aligned if positive), in a status's
 * colour
 */
void mori_page_paint(struct mori_page *page, enum mori_severity status, int width,
		     const char *text);

/** mori_page_status() - a status as a word, in a column of MORI_STATUS_WIDTH */
void mori_page_status(struct mori_page *page, enum mori_severity status);
#define MORI_STATUS_WIDTH 8

/** mori_page_wrap() - finish a line that has reached @column, wrapping back to that column */
void mori_page_wrap(struct mori_page *page, int column, const char *format, ...) MORI_PRINTF(3, 4);

#endif
