/* The time at the start of a log line. */
#ifndef MORI_COLLECT_LOG_STAMP_H
#define MORI_COLLECT_LOG_STAMP_H

#include <time.h>

struct mori_log_stamp {
	double uptime;	  /* seconds since boot; negative if the line does not give them */
	time_t date;	  /* 0 if the line does not give one */
	const char *rest; /* of the line */
};

/**
 * mori_log_stamp() - read the stamps of /dev/kmsg, dmesg, dmesg -T, syslog, journalctl and ISO 8601
 * @now: decides the year where the stamp has none
 */
struct mori_log_stamp mori_log_stamp(const char *line, time_t now);

#endif
