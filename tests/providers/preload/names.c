/* Where there are several nodes, each has its name, and every name resolves to loopback. */
#include <limits.h>
#include <netdb.h>
#include <sys/utsname.h>

#include "preload.h"

static bool is_named(int node)
{
	char path[PATH_MAX];
	int saved = errno;
	bool named;

	snprintf(path, sizeof(path), "%s/node%d/proc/sys/kernel/hostname", rig_folder(), node);
	named = *rig_folder() && !access(path, F_OK);
	errno = saved;
	return named;
}

REPLACE(int, uname, struct utsname *names)
{
	int failed = NEXT(uname)(names);

	if (!failed && is_named(rig_node()))
		snprintf(names->nodename, sizeof(names->nodename), "node%d", rig_node());
	return failed;
}

REPLACE(int, gethostname, char *name, size_t size)
{
	if (!is_named(rig_node()))
		return NEXT(gethostname)(name, size);
	snprintf(name, size, "node%d", rig_node());
	return 0;
}

REPLACE(int, getaddrinfo, const char *name, const char *service, const struct addrinfo *hints,
	struct addrinfo **out)
{
	int node, end = 0;

	if (name && sscanf(name, "node%d%n", &node, &end) == 1 && !name[end] && is_named(node))
		name = "127.0.0.1";
	return NEXT(getaddrinfo)(name, service, hints, out);
}
