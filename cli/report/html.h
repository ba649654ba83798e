/* The parts of the HTML report. Text from nodes and switches goes through mori_html_text(). */
#ifndef MORI_REPORT_HTML_H
#define MORI_REPORT_HTML_H

#include "cli/report/report.h"

/** mori_html_text() - print @text, which may be NULL, for an element or a quoted attribute */
void mori_html_text(struct mori_page *page, const char *text);

/** mori_html_list() - the same for a list that grows with the run, whose end it may leave out */
void mori_html_list(struct mori_page *page, const char *list);

/** mori_html_names() - print the array @names as such a list, with ranges */
void mori_html_names(struct mori_page *page, json_t *names);

void mori_html_status(struct mori_page *page, enum mori_severity status);

/** mori_html_omitted() - say that the page leaves out @count of @what, unless that is 0 */
void mori_html_omitted(struct mori_page *page, size_t count, const char *what);

mori_printer mori_html_inventory, mori_html_cabling;

#endif
