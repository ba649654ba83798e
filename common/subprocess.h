/* The one way to start, watch and reap a child process. */
#ifndef MORI_COMMON_SUBPROCESS_H
#define MORI_COMMON_SUBPROCESS_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define MORI_MAX_GROUPS 1024

/* A status above this is that of a child that signal (status - MORI_CHILD_SIGNALED) ended. */
#define MORI_CHILD_SIGNALED 256

struct mori_child;

struct mori_credentials {
	uid_t uid;
	gid_t gid, groups[MORI_MAX_GROUPS];
	int group_count;
};

/* A descriptor of 0 takes its default. */
struct mori_child_options {
	int stream; /* its stdin and stdout; by default, /dev/null and the same as stderr */
	int output; /* its stderr; by default, a buffer for mori_child_output() */
	char *const *variables; /* NAME=VALUE, set on top of our environment; ends with NULL */
	const struct mori_credentials *user; /* NULL for ours */
	/*
	 * If set, the child gets SIGKILL when mori ends, however mori ends. If not, it has a
	 * process group of its own, which no signal for mori reaches, and SIGPIPE stays ignored.
	 */
	bool dies_with_mori;
	/* For such a child: the signals that end a process group leave it to mori to end it. */
	bool outlives_interrupts;
};

/**
 * mori_child_start() - run @argv; a name without '/' is looked for in PATH
 * @out: set only on success. The calls below take NULL as a child that ended with status 127.
 * Return: 0, or the -errno of fork() or exec().
 */
int mori_child_start(const char *const *argv, const struct mori_child_options *options,
		     struct mori_child **out);

/** mori_child_wait() - its status, or -1 if it is still running at @deadline */
int mori_child_wait(struct mori_child *child, int64_t deadline);

/** mori_child_signal() - signal the child, and its process group if it has its own */
void mori_child_signal(const struct mori_child *child, int signal);

/** mori_child_output() - new text: the start of what it has printed so far */
char *mori_child_output(const struct mori_child *child);

/** mori_child_free() - reap it. If it still runs, it is killed only if it dies with mori. */
void mori_child_free(struct mori_child *child);

#endif
