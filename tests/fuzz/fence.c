/*
 * Whatever an input says, the product reaches no network, device, program, process or file of this
 * machine through these calls. A target may put a stand-in of its own in the place of one.
 */
#define WRAP_LINKAGE __attribute__((weak, visibility("default")))

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>

#include "tests/fuzz/fuzz.h"

#define REFUSE(name, result)                                                                       \
	WRAP(name, long, void)                                                                     \
	{                                                                                          \
		errno = EPERM;                                                                     \
		return result;                                                                     \
	}

REFUSE(socket, -1)
REFUSE(connect, -1)
REFUSE(bind, -1)
REFUSE(getaddrinfo, EAI_FAIL)
REFUSE(getifaddrs, -1)
REFUSE(nl_connect, -1)
REFUSE(ibv_get_device_list, 0)
REFUSE(dlopen, 0)
REFUSE(fork, -1)
REFUSE(execv, -1)
REFUSE(execve, -1)
REFUSE(execvp, -1)
REFUSE(execvpe, -1)
REFUSE(posix_spawn, EPERM)
REFUSE(posix_spawnp, EPERM)
REFUSE(kill, -1)
REFUSE(mori_process_open, -EPERM) /* and with no pidfd, there is no cross-memory attach */
REFUSE(klogctl, -1)
REFUSE(rename, -1)

/* Memory that another process shares is opened through /proc, and always for writing. */
WRAP(open, int, const char *path, int flags, ...)
{
	if ((flags & O_ACCMODE) == O_RDONLY && !(flags & (O_CREAT | O_TRUNC)))
		return real_open(path, flags);
	errno = EPERM;
	return -1;
}
