/* Lists of hosts, as people write them on a command line and in files. */
#ifndef MORI_UTIL_HOSTS_H
#define MORI_UTIL_HOSTS_H

#include "common/json.h"

#define MORI_MAX_HOSTS 16384
#define MORI_MAX_HOST_FILE (16 << 20)

/* Starts zeroed. A host that is named twice is kept once. */
struct mori_hosts {
	char **names;
	int count;
	bool with_ports; /* host:N is a port, and not MPI's count of slots */
	json_t *seen;
	long mentions;
};

/** mori_host_name_problem() - why @destination cannot name a host, or NULL if it can */
const char *mori_host_name_problem(const char *destination);

/* These return NULL, or as new text what is wrong. */

/** mori_hosts_add() - add hosts and ranges, such as "login1,node[01-16,18]-ib" */
char *mori_hosts_add(struct mori_hosts *hosts, const char *list);

/** mori_hosts_parse() - add those in the @size bytes of a host file; the problem names the line */
char *mori_hosts_parse(struct mori_hosts *hosts, const char *bytes, size_t size);

/** mori_hosts_load() - the same from @path or "-"; prints any error, and returns an exit status */
int mori_hosts_load(struct mori_hosts *hosts, const char *path);

void mori_hosts_free(struct mori_hosts *hosts);

/** mori_hosts_compress() - add the strings of @names to @text, with runs of numbers as ranges */
void mori_hosts_compress(json_t *names, struct mori_text *text);

/** mori_group_add() - add @name to the array under @key in @groups, to fold hosts that are alike */
void mori_group_add(json_t *groups, const char *key, const char *name);

#endif
