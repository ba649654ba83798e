#include "cli/util/lines.h"

#include <stdlib.h>

#include "cli/util/text.h"
#include "runtime/base/root.h"

char *mori_find_line(const char *root, const char *path, const char *prefix)
{
	FILE *file = mori_root_stream(root, "%s", path);
	char line[8192], *rest = NULL;

	if (!file)
		return NULL;
	while (!rest && fgets(line, sizeof(line), file))
		if (mori_starts_with(line, prefix))
			rest = mori_format("%s", mori_trim(line + strlen(prefix)));
	fclose(file);
	return rest;
}
