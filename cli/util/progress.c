#include "cli/util/progress.h"

#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/text.h"

#define ERASE_LINE "\r\033[K"

bool mori_progress_is_shown(void)
{
	return isatty(STDERR_FILENO) && !mori_same(getenv("TERM"), "dumb");
}

void mori_progress(const char *format, ...)
{
	struct winsize window = { 0 };
	MORI_AUTO_FREE char *line = NULL;

	if (!mori_progress_is_shown())
		return;
	ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
	line = mori_make_printable(MORI_FORMAT_ARGUMENTS(format));
	/* The cursor goes back, so that a prompt from ssh starts at the margin. */
	fprintf(stderr, ERASE_LINE "%.*s\r", window.ws_col ? window.ws_col - 1 : 79, line);
}

void mori_progress_end(void)
{
	if (mori_progress_is_shown())
		fputs(ERASE_LINE, stderr);
}
