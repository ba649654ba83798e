#include "cli/report/html.h"
#include "cli/util/hosts.h"

#define MAX_LIST 400

void mori_html_text(struct mori_page *page, const char *text)
{
	for (; text && *text; text++) {
		if (strchr("<>&\"'", *text))
			fprintf(page->out, "&#%d;", *text);
		else
			fputc(*text, page->out);
	}
}

void mori_html_list(struct mori_page *page, const char *list)
{
	MORI_AUTO_FREE char *start = mori_format("%.*s", MAX_LIST, list ? list : "");
	char *cut = list && list[strlen(start)] ? strrchr(start, ',') : NULL;

	/* Half a name could be another node's. */
	if (cut)
		*cut = '\0';
	mori_html_text(page, mori_make_printable(start));
	if (list && list[strlen(start)])
		fputs(", &hellip;", page->out);
}

void mori_html_names(struct mori_page *page, json_t *names)
{
	MORI_AUTO_TEXT struct mori_text list = { 0 };

	mori_hosts_compress(names, &list);
	mori_html_list(page, list.data);
}

void mori_html_status(struct mori_page *page, enum mori_severity status)
{
	fprintf(page->out, "<b class=\"status %s\">%s</b>", mori_severity_names[status],
		mori_severity_names[status]);
}

void mori_html_omitted(struct mori_page *page, size_t count, const char *what)
{
	if (count)
		fprintf(page->out, "<p class=\"quiet\">Not shown: %zu more %s.</p>\n", count, what);
}
