#include "cli/util/subprocess.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/util/invoker.h"
#include "cli/util/text.h"
#include "runtime/base/clock.h"

#define MAX_OUTPUT (256 << 10)
#define LAST_LINES 3
#define KILL_SECONDS 2

struct mori_child {
	const char *const *argv;
	struct mori_invoker *invoker;
	int stream, output;
	pthread_t minder;
	bool minded;
	pthread_mutex_t lock; /* over the rest */
	pthread_cond_t changed;
	pid_t pid;  /* 0 until it has been forked, and -1 if that failed */
	int status; /* -1 while it runs */
};

static void become_program(const struct mori_child *child, pid_t parent)
{
	static const char failure[] = ": it is not installed, or cannot be run\n";
	int input = child->stream >= 0 ? child->stream : open("/dev/null", O_RDONLY | O_CLOEXEC);

	dup2(input, STDIN_FILENO);
	dup2(child->stream >= 0 ? child->stream : child->output, STDOUT_FILENO);
	dup2(child->output, STDERR_FILENO);
	signal(SIGPIPE, SIG_DFL);
	signal(SIGXFSZ, SIG_DFL);
	/* Changing user would clear the signal, so it is asked for afterwards. */
	if ((!child->invoker || mori_invoker_become(child->invoker)) &&
	    !prctl(PR_SET_PDEATHSIG, SIGKILL) && getppid() == parent)
		execvpe(child->argv[0], (char *const *)child->argv,
			child->invoker ? child->invoker->environment : environ);
	if (write(STDERR_FILENO, child->argv[0], strlen(child->argv[0])) > 0)
		(void)!write(STDERR_FILENO, failure, sizeof(failure) - 1);
	_exit(MORI_CHILD_NOT_FOUND);
}

static void publish(struct mori_child *child, pid_t pid, int status)
{
	pthread_mutex_lock(&child->lock);
	if (!child->pid)
		child->pid = pid;
	child->status = status;
	pthread_cond_broadcast(&child->changed);
	pthread_mutex_unlock(&child->lock);
}

/* The kernel kills a child when the thread that forked it ends, so each has a thread of its own. */
static void *mind(void *argument)
{
	struct mori_child *child = argument;
	pid_t parent = getpid(), pid = fork();
	siginfo_t end = { .si_code = CLD_EXITED, .si_status = MORI_CHILD_NOT_FOUND };

	if (!pid)
		become_program(child, parent);
	if (pid < 0)
		dprintf(child->output, "%s: cannot be started: %m\n", child->argv[0]);
	publish(child, pid, pid < 0 ? MORI_CHILD_NOT_FOUND : -1);
	/* It is not reaped here, so that its id stays its own until we are done with it. */
	while (pid > 0 && waitid(P_PID, pid, &end, WEXITED | WNOWAIT) && errno == EINTR)
		;
	publish(child, pid, end.si_status + (end.si_code == CLD_EXITED ? 0 : 128));
	return NULL;
}

struct mori_child *mori_child_start(const char *const *argv,
				    const struct mori_child_options *options)
{
	struct mori_child *child = mori_alloc(1, sizeof(*child));
	pthread_condattr_t monotonic;

	child->argv = argv;
	child->invoker = options->as_invoker ? mori_invoker_find() : NULL;
	child->stream = options->stream;
	/* A file that cannot grow needs no reader, and bounds what a talkative program costs. */
	child->output = memfd_create("output", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	if (!ftruncate(child->output, MAX_OUTPUT))
		fcntl(child->output, F_ADD_SEALS, F_SEAL_GROW);
	pthread_condattr_init(&monotonic);
	pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
	pthread_cond_init(&child->changed, &monotonic);
	pthread_mutex_init(&child->lock, NULL);
	child->status = MORI_CHILD_NOT_FOUND;
	child->minded = !pthread_create(&child->minder, NULL, mind, child);
	pthread_mutex_lock(&child->lock);
	while (child->minded && !child->pid)
		pthread_cond_wait(&child->changed, &child->lock);
	pthread_mutex_unlock(&child->lock);
	mori_invoker_free(child->invoker);
	return child;
}

int mori_child_wait(struct mori_child *child, int64_t deadline)
{
	struct timespec until = { deadline / MORI_SECOND, deadline % MORI_SECOND };
	int status;

	pthread_mutex_lock(&child->lock);
	while (child->status < 0 && !pthread_cond_timedwait(&child->changed, &child->lock, &until))
		;
	status = child->status;
	pthread_mutex_unlock(&child->lock);
	return status;
}

char *mori_child_output(const struct mori_child *child)
{
	char *text = mori_alloc(MAX_OUTPUT + 1, 1);

	if (pread(child->output, text, MAX_OUTPUT, 0) < 0)
		*text = '\0';
	return text;
}

char *mori_child_last_words(const struct mori_child *child)
{
	char *output = mori_child_output(child), *rest = output, *line, *last[LAST_LINES];
	struct mori_text words = { 0 };
	int count = 0;

	while ((line = strsep(&rest, "\r\n"))) {
		line = mori_trim(line);
		if (*line && !mori_starts_with(line, "---") &&
		    !mori_starts_with(line, "Warning: Permanently added"))
			last[count++ % LAST_LINES] = line;
	}
	for (int i = MAX(count - LAST_LINES, 0); i < count; i++)
		mori_text_item(&words, "; ", "%.200s", last[i % LAST_LINES]);
	line = mori_make_printable(mori_format("%s", mori_text_get(&words)));
	mori_text_free(&words);
	free(output);
	return line;
}

void mori_child_free(struct mori_child *child)
{
	if (!child)
		return;
	if (child->pid > 0 && mori_child_wait(child, 0) < 0)
		kill(child->pid, SIGKILL);
	/* One that is stuck in a driver is left to its thread. */
	if (mori_child_wait(child, mori_deadline_in(KILL_SECONDS)) < 0) {
		pthread_detach(child->minder);
		return;
	}
	if (child->minded)
		pthread_join(child->minder, NULL);
	if (child->pid > 0)
		waitpid(child->pid, NULL, 0);
	close(child->output);
	pthread_cond_destroy(&child->changed);
	pthread_mutex_destroy(&child->lock);
	free(child);
}
