#include "runtime/base/hostlist.h"

#include <stdlib.h>

#include "runtime/base/util.h"

#define DIGITS "0123456789"
#define MAX_DIGITS 9
#define MAX_PATTERN 65536
#define MAX_RANGES_IN_A_NAME 4

static bool fail(struct mori_hostlist_walk *walk, const char *error)
{
	MORI_COPY_TEXT(walk->error, error);
	return false;
}

/* Reads "7" or "01-16". Returns what follows, or NULL. */
static const char *read_range(const char *text, long *first, long *last, int *width)
{
	size_t digits = strspn(text, DIGITS);

	if (!digits || digits > MAX_DIGITS)
		return NULL;
	*width = (int)digits;
	*first = *last = strtol(text, NULL, 10);
	text += digits;
	if (*text == '-') {
		digits = strspn(++text, DIGITS);
		*last = digits && digits <= MAX_DIGITS ? strtol(text, NULL, 10) : -1;
		text += digits;
	}
	return *last >= *first && (*text == ',' || *text == ']') ? text : NULL;
}

static bool expand(struct mori_hostlist_walk *walk, char *pattern, int depth)
{
	const char *open = strchr(pattern, '['), *close = open ? strchr(open, ']') : NULL,
		   *at = open;
	bool more = true;

	if (!open || (close && memchr(open, ':', close - open)))
		return walk->visit(walk->context, pattern);
	while (more && at != close) {
		long first, last;
		int width;

		at = close && depth < MAX_RANGES_IN_A_NAME
			     ? read_range(at + 1, &first, &last, &width)
			     : NULL;
		if (!at) {
			snprintf(walk->error, sizeof(walk->error),
				 "'%.80s' has no range such as [01-16,18] in its brackets",
				 pattern);
			return false;
		}
		for (long number = first; number <= last && more; number++) {
			char *name;

			if (asprintf(&name, "%.*s%0*ld%s", (int)(open - pattern), pattern, width,
				     number, close + 1) < 0)
				return fail(walk, "out of memory");
			more = expand(walk, name, depth + 1);
			free(name);
		}
	}
	return more;
}

bool mori_hostlist_expand(const char *list, struct mori_hostlist_walk *walk)
{
	bool more = true;

	if (!list[strspn(list, ",")])
		return fail(walk, "a host's name is empty");
	while (*list && more) {
		bool in_brackets = false;
		size_t length = 0;
		char *pattern;

		for (; list[length] && (in_brackets || list[length] != ','); length++)
			in_brackets = list[length] == '[' || (in_brackets && list[length] != ']');
		if (length > MAX_PATTERN)
			return fail(walk, "a host's name is too long");
		pattern = strndup(list, length);
		if (!pattern)
			return fail(walk, "out of memory");
		more = !length || expand(walk, pattern, 0);
		free(pattern);
		list += length + !!list[length];
	}
	return more;
}
