#include "cli/report/page.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include "runtime/base/env.h"

#define RESET "\033[0m"
#define LEAST_ROOM 30

void mori_page_fit_terminal(struct mori_page *page)
{
	struct winsize size = { 0 };

	if (!isatty(fileno(page->out)))
		return;
	page->colour = !mori_env_text("NO_COLOR") && !mori_same(getenv("TERM"), "dumb");
	ioctl(fileno(page->out), TIOCGWINSZ, &size);
	page->width = size.ws_col;
}

void mori_page_json(struct mori_page *page, json_t *value)
{
	json_dumpf(value, page->out, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
	fputc('\n', page->out);
	json_decref(value);
}

void mori_page_heading(struct mori_page *page, const char *format, ...)
{
	MORI_AUTO_FREE char *text = MORI_FORMAT_ARGUMENTS(format);

	fprintf(page->out, page->colour ? "\n\033[1m%s" RESET "\n" : "\n%s\n", text);
}

void mori_page_paint(struct mori_page *page, enum mori_severity status, int width, const char *text)
{
	static const char *const colours[] = { "2", "32", "36", "35", "1;33", "1;31" };

	if (page->colour)
		fprintf(page->out, "\033[%sm%*s" RESET, colours[status], width, text);
	else
		fprintf(page->out, "%*s", width, text);
}

void mori_page_status(struct mori_page *page, enum mori_severity status)
{
	static const char *const words[] = { "skipped", "ok", "note", "unknown", "WARN", "FAIL" };

	mori_page_paint(page, status, -MORI_STATUS_WIDTH, words[status]);
}

void mori_page_wrap(struct mori_page *page, int column, const char *format, ...)
{
	char *text = MORI_FORMAT_ARGUMENTS(format), *rest = text;
	size_t room = page->width ? (size_t)MAX(page->width - column - 1, LEAST_ROOM) : SIZE_MAX;

	while (strlen(rest) > room) {
		char *cut = memrchr(rest, ' ', room + 1);

		if (!cut && !(cut = strchr(rest, ' ')))
			break;
		fprintf(page->out, "%.*s\n%*s", (int)(cut - rest), rest, column, "");
		rest = cut + 1;
	}
	fprintf(page->out, "%s\n", rest);
	free(text);
}
