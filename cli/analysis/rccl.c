#include "cli/analysis/rccl.h"

#include <stdlib.h>
#include <string.h>

bool mori_rccl_picks(const char *list, const char *name, long port, int most)
{
	const char *at = list ? list : "";
	bool excludes = *at == '^', exact = at[excludes] == '=', matches = false;
	int count = 0;

	for (at += excludes + exact; *at && count < most; at += *at == ',') {
		size_t length = strcspn(at, ":,");
		long wanted = at[length] == ':' ? strtol(at + length + 1, NULL, 10) : -1;

		count += length > 0;
		matches |= length && !strncmp(name, at, length) && (!exact || !name[length]) &&
			   (port == -1 || wanted == -1 || port == wanted);
		at += strcspn(at, ",");
	}
	return (matches || !count) != excludes;
}
