/* Starting an agent through one ssh connection, copying mori across if the peer lacks it. */
#include <errno.h>
#include <link.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include "cli/remote/peer.h"
#include "cli/util/hosts.h"
#include "common/subprocess.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"

#define LOGIN_SECONDS 30
#define PROMPT_SECONDS 120
#define COPY_SECONDS 120
#define MAX_FILES 16
#define LOADER_ERROR "error while loading shared libraries: "

/*
 * It goes to a plain sh on stdin, so neither the login shell nor --remote-exec has anything to
 * quote. The braces make the shell read all of it first, and after that we send only when asked.
 * The caller sets $build before it.
 */
static const char script[] =
	"{ report() { printf '\\n" MORI_MARK "%s\\n' \"$*\"; }\n"
	"fits() { output=$(\"$1\" agent --protocol 2>&1 </dev/null); [ \"$output\" = \"$build\" ]; }\n"
	"for mori in mori /usr/local/bin/mori; do fits $mori && exec $mori agent; done\n"
	"folder=\n"
	"trap '[ -z \"$folder\" ] || rm -rf \"$folder\"' EXIT; trap 'exit 2' HUP INT PIPE TERM\n"
	"for base in \"${TMPDIR:-/tmp}\" /var/tmp /dev/shm \"$HOME\"; do\n"
	"  folder=$(mktemp -d \"$base/mori.XXXXXX\" 2>/dev/null) || continue\n"
	"  echo : >\"$folder/try\" && chmod 700 \"$folder/try\" && \"$folder/try\" 2>/dev/null && break\n"
	"  rm -rf \"$folder\"; folder=\n"
	"done\n"
	"[ -n \"$folder\" ] || { report stuck it has no temporary folder that can hold a program; exit 2; }\n"
	"export LD_LIBRARY_PATH=\"$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}\"\n"
	"report absent \"$(uname -m)\"\n"
	"while read -r name size; do\n"
	"  report ready\n"
	"  head -c \"$size\" >\"$folder/$name\" || { report stuck \"$folder\" is full; exit 2; }\n"
	"  chmod 700 \"$folder/$name\"\n"
	"  if fits \"$folder/mori\"; then \"$folder/mori\" agent; exit; fi\n"
	"  report failed \"$(printf %s \"$output\" | tr '\\n' ' ')\"\n"
	"done; exit 2; }\n";

/* Returns new text. */
static char *destination_of(const struct mori_peer *peer)
{
	const char *user = strchr(peer->name, '@') ? NULL : mori_env_text("SSH_USER");

	return mori_format("%s%s%s", user ? user : "", user ? "@" : "", peer->name);
}

static void explain_login(struct mori_peer *peer, const struct mori_reach *reach, int err)
{
	int status = mori_child_wait(peer->child, mori_deadline_in(err == -ETIMEDOUT ? 0 : 2));
	MORI_AUTO_FREE char *lines = mori_peer_last_lines(peer),
			    *destination = destination_of(peer);
	MORI_AUTO_FREE char *fix = mori_format(
		"make 'ssh %s %s%strue' work without a prompt%s", destination,
		reach->remote_exec ? reach->remote_exec : "", reach->remote_exec ? " " : "",
		reach->needs_login ? "" : "; or, without ssh, run 'mori check --listen' there");

	if (err == -ETIMEDOUT && mori_deadline_passed(peer->deadline))
		mori_peer_lose(peer, fix, "the deadline passed before ssh had logged in");
	else if (err == -ETIMEDOUT)
		mori_peer_lose(peer, fix, "it did not answer ssh in time%s%s", *lines ? ": " : "",
			       lines);
	else if (!status && reach->remote_exec)
		mori_peer_lose(peer,
			       "make --remote-exec pass its input on, as 'docker exec -i' does",
			       "--remote-exec ended without reading its input");
	else
		mori_peer_lose(peer, fix, "it was not reached: %s",
			       *lines ? lines : "ssh ended without a word");
}

/* Replaces @line, which is allocated or NULL, by the script's or the agent's next marked line. */
static int read_status(struct mori_peer *peer, char **line, double seconds)
{
	int64_t deadline = MIN(peer->deadline, mori_deadline_in(seconds));
	int err;

	do {
		if (mori_deadline_passed(deadline))
			return -ETIMEDOUT;
		free(*line);
		err = mori_channel_read_line(&peer->channel, line, deadline);
	} while (!err && !mori_starts_with(*line, MORI_MARK));
	return err;
}

static int send_file(struct mori_peer *peer, const char *name, const char *path, off_t limit)
{
	int64_t deadline = MIN(peer->deadline, mori_deadline_in(COPY_SECONDS));
	MORI_AUTO_CLOSE FILE *file = fopen(path, "re");
	MORI_AUTO_FREE char *status_line = NULL;
	char block[65536];
	struct stat status;
	off_t left;
	int err;

	if (!file || fstat(fileno(file), &status)) {
		mori_peer_lose(peer, "install mori there", "%s cannot be read to copy it: %m",
			       path);
		return -EIO;
	}
	left = limit ? limit : status.st_size;
	snprintf(block, sizeof(block), "%s %lld\n", name, (long long)left);
	err = mori_channel_write(&peer->channel, block, strlen(block), deadline);
	if (!err)
		err = read_status(peer, &status_line, LOGIN_SECONDS);
	while (!err && left) {
		ssize_t size = fread(block, 1, MIN(left, (off_t)sizeof(block)), file);

		err = size > 0 ? mori_channel_write(&peer->channel, block, size, deadline) : -EIO;
		left -= size;
	}
	return err;
}

/* Symbols and debugging data come after what is loaded, and are most of the file. */
static off_t loaded_size(void)
{
	const ElfW(Phdr) *segments = (const void *)getauxval(AT_PHDR);
	ElfW(Off) end = 0;

	for (size_t i = 0; i < getauxval(AT_PHNUM); i++)
		end = MAX(end, segments[i].p_offset + segments[i].p_filesz);
	return (off_t)end;
}

struct library {
	char name[128];
	const char *path;
};

static int match_library(struct dl_phdr_info *loaded, size_t size MORI_UNUSED, void *argument)
{
	struct library *library = argument;
	const char *base = strrchr(loaded->dlpi_name, '/');

	if (base && !strcmp(base + 1, library->name))
		library->path = loaded->dlpi_name;
	return library->path != NULL;
}

static int send_missing_library(struct mori_peer *peer, const char *loader_error)
{
	const char *named = strstr(loader_error, LOADER_ERROR);
	struct library library = { 0 };

	if (named && strstr(named, "No such file")) {
		named += strlen(LOADER_ERROR);
		snprintf(library.name, sizeof(library.name), "%.*s", (int)strcspn(named, ":"),
			 named);
		dl_iterate_phdr(match_library, &library);
	}
	/* Our libibverbs would hide the fault that a job there would meet. */
	if (mori_starts_with(library.name, "libibverbs"))
		mori_peer_lose(
			peer,
			"install rdma-core there (libibverbs1 and ibverbs-providers, or libibverbs)",
			"it lacks %s, which every RDMA job needs", library.name);
	else if (!library.path)
		mori_peer_lose(peer, "build or install mori there",
			       "a copy of this mori does not run there: %s", loader_error);
	return peer->error || !library.path ? -ENOEXEC
					    : send_file(peer, library.name, library.path, 0);
}

static int handle_status(struct mori_peer *peer, const char *status_line)
{
	const char *detail = status_line + strcspn(status_line, " ");
	struct utsname here;

	detail += *detail == ' ';
	uname(&here);
	peer->is_copy = true;
	if (mori_starts_with(status_line, "absent") && !strcmp(detail, here.machine))
		return send_file(peer, "mori", "/proc/self/exe", loaded_size());
	if (mori_starts_with(status_line, "failed"))
		return send_missing_library(peer, detail);
	if (mori_starts_with(status_line, "absent"))
		mori_peer_lose(peer, "build or install mori there",
			       "it has no mori of this build, and is %s where this node is %s",
			       detail, here.machine);
	else
		mori_peer_lose(peer, "install mori there", "mori could not be copied there: %s",
			       detail);
	return -ENOEXEC;
}

static void spawn_shell(struct mori_peer *peer, const struct mori_reach *reach, bool may_prompt)
{
	MORI_AUTO_FREE char *command =
		mori_format("%s%ssh", reach->remote_exec ? reach->remote_exec : "",
			    reach->remote_exec ? " " : "");
	MORI_AUTO_FREE char *destination = destination_of(peer);
	const char *problem = mori_host_name_problem(destination);
	const char *shell[] = { "sh", "-c", command, NULL };
	const char *ssh[] = { "ssh",
			      "-T",
			      "-x",
			      "-oConnectTimeout=15",
			      "-oRemoteCommand=none",
			      may_prompt ? "-oNumberOfPasswordPrompts=3" : "-oBatchMode=yes",
			      "--",
			      destination,
			      command,
			      NULL };

	if (!strcmp(peer->name, "localhost"))
		mori_peer_spawn(peer, shell, reach, false);
	else if (problem)
		mori_peer_lose(peer, "correct SSH_USER",
			       "with SSH_USER, %.80s is no destination: %s", destination, problem);
	else
		mori_peer_spawn(peer, ssh, reach, true);
}

void mori_peer_by_ssh(struct mori_peer *peer, const struct mori_reach *reach)
{
	MORI_AUTO_FREE char *text = mori_format("build=%s; %s", mori_build_id, script),
			    *line = NULL;
	MORI_AUTO_CLOSE FILE *terminal = fopen("/dev/tty", "re");
	int err;

	spawn_shell(peer, reach, terminal);
	if (peer->error)
		return;
	err = mori_channel_write(&peer->channel, text, strlen(text), peer->deadline);
	if (!err)
		err = read_status(peer, &line, terminal ? PROMPT_SECONDS : LOGIN_SECONDS);
	if (err)
		explain_login(peer, reach, err);
	for (int files = 0; !err && !mori_starts_with(line, MORI_BANNER); files++) {
		err = files < MAX_FILES ? handle_status(peer, line + strlen(MORI_MARK)) : -EBADMSG;
		if (!err)
			err = read_status(peer, &line, COPY_SECONDS);
	}
	if (err)
		mori_peer_lose_to(peer, err, "while mori was copied there");
	else
		mori_peer_check_banner(peer, line);
}
