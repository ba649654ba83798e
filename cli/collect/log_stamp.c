#include "cli/collect/log_stamp.h"

#include <ctype.h>

#include "runtime/base/util.h"

#define DAY 86400
#define LEVEL_SIZE 15

/* "6,339,5140900,-;" from /dev/kmsg, or "[ 5.140900]" from dmesg. */
static void read_uptime(struct mori_log_stamp *stamp)
{
	unsigned long long microseconds;
	unsigned int seconds, fraction;
	int length = 0;

	if (sscanf(stamp->rest, "%*3u,%*18u,%18llu,%*[^;];%n", &microseconds, &length) == 1 &&
	    length)
		stamp->uptime = (double)microseconds / 1e6;
	else if (sscanf(stamp->rest, " [%9u.%9u]%n", &seconds, &fraction, &length) == 2 && length)
		stamp->uptime = seconds + fraction / 1e6;
	stamp->rest += length;
}

static void read_date(struct mori_log_stamp *stamp, time_t now)
{
	static const char *const formats[] = { "%a %b %d %T %Y", "%Y-%m-%dT%T", "%Y-%m-%d %T",
					       "%b %d %T" };

	for (size_t i = 0; i < ARRAY_SIZE(formats); i++) {
		struct tm date, zone = { 0 };
		const char *end, *after;

		localtime_r(&now, &date);
		end = strptime(stamp->rest + (*stamp->rest == '['), formats[i], &date);
		if (!end)
			continue;
		end += strspn(end, ".,0123456789");
		after = *end && strchr("+-Z", *end) ? strptime(end, "%z", &zone) : NULL;
		date.tm_isdst = -1;
		stamp->date = after ? timegm(&date) - zone.tm_gmtoff : mktime(&date);
		if (!strchr(formats[i], 'Y') && stamp->date > now + DAY) {
			date.tm_year--;
			stamp->date = mktime(&date);
		}
		end = after ? after : end;
		stamp->rest = end + (*end == ']');
		return;
	}
}

struct mori_log_stamp mori_log_stamp(const char *line, time_t now)
{
	struct mori_log_stamp stamp = { .uptime = -1, .rest = line };
	const char *kernel;

	if (line[0] == '<' && isdigit((unsigned char)line[1]) && strchr(line, '>'))
		stamp.rest = strchr(line, '>') + 1;
	/* dmesg -x puts the facility and the level first, as in "kern  :warn  : ". */
	if (mori_starts_with(line, "kern  :") && strnlen(line, LEVEL_SIZE) == LEVEL_SIZE)
		stamp.rest = line + LEVEL_SIZE;
	read_date(&stamp, now);
	read_uptime(&stamp);
	/* Syslog and the journal put the host's name between their stamp and the kernel's. */
	kernel = strstr(stamp.rest, " kernel: ");
	if (kernel) {
		stamp.rest = kernel + strlen(" kernel: ");
		read_uptime(&stamp);
	}
	stamp.rest += strspn(stamp.rest, " \t");
	return stamp;
}
