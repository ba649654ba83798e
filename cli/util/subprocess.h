/*
 * A program that runs beside us, and never outlives us. A vendor's tool needs the opposite, since
 * it must finish a change that it has begun: vendors/tool.h runs those.
 */
#ifndef MORI_UTIL_SUBPROCESS_H
#define MORI_UTIL_SUBPROCESS_H

#include <stdbool.h>
#include <stdint.h>

struct mori_child;

struct mori_child_options {
	int stream;	 /* its stdin and stdout; with -1, stdout is kept with stderr */
	bool as_invoker; /* under sudo, run it as the user who called sudo */
};

/* The status of a program that could not be started, as in a shell. */
#define MORI_CHILD_NOT_FOUND 127

/** mori_child_start() - never fails: a failure shows as its status and output */
struct mori_child *mori_child_start(const char *const *argv,
				    const struct mori_child_options *options);

/** mori_child_wait() - its exit status (128 + N after signal N), or -1 if it is still running */
int mori_child_wait(struct mori_child *child, int64_t deadline);

/** mori_child_output() - new text: the first of what it has printed so far */
char *mori_child_output(const struct mori_child *child);

/** mori_child_last_words() - new text: the last lines of that on one line, safe to print */
char *mori_child_last_words(const struct mori_child *child);

/** mori_child_free() - kill it if it still runs; takes NULL */
void mori_child_free(struct mori_child *child);

#endif
