#include "cli/util/lines.h"

#include "common/text.h"
#include "runtime/base/root.h"

#define LAST_LINES 3

char *mori_find_line(const char *root, const char *path, const char *prefix)
{
	MORI_AUTO_CLOSE FILE *file = mori_root_stream(root, "%s", path);
	char line[8192];

	while (file && fgets(line, sizeof(line), file))
		if (mori_starts_with(line, prefix))
			return mori_format("%s", mori_trim(line + strlen(prefix)));
	return NULL;
}

char *mori_last_lines(const char *output)
{
	MORI_AUTO_FREE char *copy = mori_format("%s", output);
	char *rest = copy, *line, *last[LAST_LINES];
	MORI_AUTO_TEXT struct mori_text joined = { 0 };
	int count = 0;

	while ((line = strsep(&rest, "\r\n"))) {
		line = mori_trim(line);
		if (*line && !mori_starts_with(line, "---") &&
		    !mori_starts_with(line, "Warning: Permanently added"))
			last[count++ % LAST_LINES] = line;
	}
	for (int i = MAX(count - LAST_LINES, 0); i < count; i++)
		mori_text_item(&joined, "; ", "%.200s", last[i % LAST_LINES]);
	return mori_make_printable(mori_format("%s", mori_text_get(&joined)));
}
