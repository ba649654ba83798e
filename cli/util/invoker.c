#include "cli/util/invoker.h"

#include <grp.h>
#include <limits.h>
#include <pwd.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/util/lines.h"
#include "common/text.h"
#include "runtime/base/env.h"
#include "runtime/base/root.h"

#define AGENT_VARIABLE "SSH_AUTH_SOCK="
#define MAX_ANCESTORS 8

static char *find_ssh_agent_in(long pid)
{
	MORI_AUTO_CLOSE FILE *file = mori_root_stream("", "/proc/%ld/environ", pid);
	char *entry = NULL;
	size_t size = 0;

	while (file && getdelim(&entry, &size, '\0', file) > 0)
		if (mori_starts_with(entry, AGENT_VARIABLE))
			return entry;
	free(entry);
	return NULL;
}

/* sudo drops the variable that leads to the user's ssh agent, but has it itself. */
static char *find_ssh_agent(void)
{
	char *entry = NULL;
	long pid = getpid();

	for (int i = 0; i < MAX_ANCESTORS && pid > 1 && !(entry = find_ssh_agent_in(pid)); i++) {
		MORI_AUTO_FREE char *path = mori_format("/proc/%ld/status", pid);
		MORI_AUTO_FREE char *parent = mori_find_line("", path, "PPid:");

		pid = parent ? strtol(parent, NULL, 10) : 0;
	}
	return entry;
}

struct mori_invoker *mori_invoker_find(void)
{
	const char *text = mori_env_text("SUDO_UID");
	struct mori_invoker *invoker;
	struct passwd user, *found;
	char scratch[16384];
	long uid;

	if (geteuid() || !text || mori_parse_long(text, 1, UINT_MAX, &uid) ||
	    getpwuid_r(uid, &user, scratch, sizeof(scratch), &found) || !found)
		return NULL;
	invoker = mori_alloc(1, sizeof(*invoker));
	invoker->user.uid = user.pw_uid;
	invoker->user.gid = user.pw_gid;
	invoker->user.group_count = MORI_MAX_GROUPS;
	if (getgrouplist(user.pw_name, user.pw_gid, invoker->user.groups,
			 &invoker->user.group_count) < 0)
		invoker->user.group_count = MORI_MAX_GROUPS;
	invoker->variables[0] = mori_format("HOME=%s", user.pw_dir);
	invoker->variables[1] = mori_format("USER=%s", user.pw_name);
	invoker->variables[2] = mori_format("LOGNAME=%s", user.pw_name);
	invoker->variables[3] = find_ssh_agent();
	return invoker;
}

void mori_invoker_free(struct mori_invoker *invoker)
{
	if (!invoker)
		return;
	for (char **entry = invoker->variables; *entry; entry++)
		free(*entry);
	free(invoker);
}
