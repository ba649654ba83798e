#include "cli/util/duration.h"

#include <ctype.h>
#include <stdlib.h>

#include "runtime/base/util.h"

#define LONGEST 1e12

static const struct unit {
	const char *name;
	long seconds;
} units[] = { { "d", 86400 }, { "h", 3600 }, { "min", 60 }, { "s", 1 } };
#define END (units + ARRAY_SIZE(units))

double mori_duration_parse(const char *text)
{
	const struct unit *unit = units;
	double seconds = 0;

	for (const char *at = text; unit < END; unit++) {
		size_t digits = strspn(at, "0123456789.");
		char *rest;
		double number = strtod(at, &rest);

		if (!digits || rest != at + digits)
			return -1;
		if (!*rest)
			return at == text ? number : -1;
		while (unit < END && tolower((unsigned char)*rest) != *unit->name)
			unit++;
		if (unit == END)
			return -1;
		seconds += number * (double)unit->seconds;
		at = rest + (mori_starts_with(rest, unit->name) ? strlen(unit->name) : 1);
		if (!*at)
			return seconds;
	}
	return -1;
}

const char *mori_duration_text(double seconds, char out[MORI_DURATION_SIZE])
{
	long left = (long)MIN(MAX(seconds + 0.5, 0), LONGEST);
	int length = 0;

	for (const struct unit *unit = units; unit < END; left %= unit->seconds, unit++)
		if (left >= unit->seconds || (!length && unit->seconds == 1))
			length += snprintf(out + length, MORI_DURATION_SIZE - length, "%s%ld %s",
					   length ? " " : "", left / unit->seconds, unit->name);
	return out;
}
