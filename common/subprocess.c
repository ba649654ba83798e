#include "common/subprocess.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/text.h"
#include "runtime/base/clock.h"
#include "runtime/base/thread.h"

#define KILL_SECONDS 2
#define NOT_STARTED 127
#define OUTPUT_SIZE (256 << 10)

struct mori_child {
	const char *const *argv;
	struct mori_child_options options;
	char **environment;
	int buffer; /* the default output, or -1 */
	pthread_t reaper;
	pthread_mutex_t lock; /* over the rest */
	pthread_cond_t changed;
	pid_t pid;	/* 0 until exec() has been tried, and -1 if fork() failed */
	int err;	/* of fork() or exec() */
	int status;	/* -1 while it runs */
	bool abandoned; /* it was freed while it ran, so the reaper frees it */
};

static void reset_signals(bool dies_with_mori, bool outlives_interrupts)
{
	static const int interrupts[] = { SIGHUP, SIGINT, SIGQUIT, SIGTERM };
	sigset_t blocked;

	if (dies_with_mori) {
		signal(SIGPIPE, SIG_DFL);
		signal(SIGXFSZ, SIG_DFL);
	}
	/* A child that outlives us must not die of its next message. */
	for (int number = 1; number < NSIG && !dies_with_mori; number++)
		if (number != SIGPIPE)
			signal(number, SIG_DFL);
	sigemptyset(&blocked);
	/* dash clears its mask, and ssh's client of a ControlMaster sets handlers of its own. */
	for (size_t i = 0; i < ARRAY_SIZE(interrupts) && outlives_interrupts; i++) {
		signal(interrupts[i], SIG_IGN);
		sigaddset(&blocked, interrupts[i]);
	}
	sigprocmask(SIG_SETMASK, &blocked, NULL);
}

/* Runs between fork() and exec() in a process that had threads. Returns only on failure. */
static void exec_child(const struct mori_child *child, pid_t parent)
{
	const struct mori_child_options *options = &child->options;
	const struct mori_credentials *user = options->user;
	char *const *argv = (char *const *)child->argv;

	if (!options->dies_with_mori && setpgid(0, 0))
		return;
	dup2(options->stream ?: open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
	dup2(options->stream ?: options->output, STDOUT_FILENO);
	dup2(options->output, STDERR_FILENO);
	if (user &&
	    (setgroups(user->group_count, user->groups) || setgid(user->gid) || setuid(user->uid)))
		return;
	/* Changing user would clear the signal, so it is asked for afterwards. */
	if (options->dies_with_mori && (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent))
		return;
	reset_signals(options->dies_with_mori, options->outlives_interrupts);
	/* execvpe() hands a file that is no program to sh, and a path does not need it. */
	(strchr(argv[0], '/') ? execve : execvpe)(argv[0], argv, child->environment);
}

/* Returns the pid or -1. @err receives the errno of fork() or exec(). */
static pid_t fork_and_exec(const struct mori_child *child, int *err)
{
	pid_t parent = getpid(), pid;
	int report[2];

	if (pipe2(report, O_CLOEXEC)) {
		*err = errno;
		return -1;
	}
	pid = fork();
	if (!pid) {
		exec_child(child, parent);
		(void)!write(report[1], &errno, sizeof(errno));
		_exit(NOT_STARTED);
	}
	*err = pid < 0 ? errno : 0;
	close(report[1]);
	(void)!read(report[0], err, sizeof(*err));
	close(report[0]);
	return pid;
}

static void destroy(struct mori_child *child)
{
	if (child->pid > 0)
		waitpid(child->pid, NULL, 0);
	if (child->buffer >= 0)
		close(child->buffer);
	pthread_cond_destroy(&child->changed);
	pthread_mutex_destroy(&child->lock);
	free(child->environment);
	free(child);
}

/* PR_SET_PDEATHSIG fires when the forking thread ends, so each child has a thread of its own. */
static void *run_reaper(void *argument)
{
	struct mori_child *child = argument;
	siginfo_t end = { .si_code = CLD_EXITED, .si_status = NOT_STARTED };
	int err;
	pid_t pid = fork_and_exec(child, &err);
	bool abandoned;

	pthread_mutex_lock(&child->lock);
	child->pid = pid;
	child->err = err;
	pthread_cond_broadcast(&child->changed);
	pthread_mutex_unlock(&child->lock);
	/* The zombie stays until destroy(), so that we never signal a reused pid. */
	while (pid > 0 && waitid(P_PID, pid, &end, WEXITED | WNOWAIT) && errno == EINTR)
		;
	pthread_mutex_lock(&child->lock);
	child->status = end.si_status + (end.si_code == CLD_EXITED ? 0 : MORI_CHILD_SIGNALED);
	abandoned = child->abandoned;
	pthread_cond_broadcast(&child->changed);
	pthread_mutex_unlock(&child->lock);
	if (abandoned)
		destroy(child);
	return NULL;
}

/* A file that cannot grow needs no reader, and bounds the memory that a child's output takes. */
static int open_buffer(struct mori_child *child)
{
	child->buffer = memfd_create("output", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	if (child->buffer < 0)
		return -errno;
	if (!ftruncate(child->buffer, OUTPUT_SIZE))
		fcntl(child->buffer, F_ADD_SEALS, F_SEAL_GROW);
	child->options.output = child->buffer;
	return 0;
}

static size_t count_strings(char *const *strings)
{
	size_t count = 0;

	while (strings && strings[count])
		count++;
	return count;
}

static void merge_environment(struct mori_child *child)
{
	size_t added = count_strings(child->options.variables), ours = count_strings(environ);
	char **merged = child->environment = mori_alloc(added + ours + 1, sizeof(*merged));

	for (size_t i = 0; i < added; i++)
		*merged++ = child->options.variables[i];
	for (size_t i = 0; i < ours; i++) {
		bool replaced = false;

		for (size_t j = 0; j < added; j++)
			replaced |= !strncmp(environ[i], child->environment[j],
					     strcspn(environ[i], "=") + 1);
		if (!replaced)
			*merged++ = environ[i];
	}
}

int mori_child_start(const char *const *argv, const struct mori_child_options *options,
		     struct mori_child **out)
{
	struct mori_child *child = mori_alloc(1, sizeof(*child));
	int err;

	*child = (struct mori_child){ argv, *options, .buffer = -1,
				      .lock = PTHREAD_MUTEX_INITIALIZER, .status = -1 };
	mori_condition_init(&child->changed);
	/* If our parent left it ignored, the status would be lost. */
	signal(SIGCHLD, SIG_DFL);
	merge_environment(child);
	err = options->output ? 0 : open_buffer(child);
	if (!err)
		err = mori_thread_start(&child->reaper, "mori-reaper", run_reaper, child);
	if (err) {
		destroy(child);
		return err;
	}
	pthread_mutex_lock(&child->lock);
	while (!child->pid)
		pthread_cond_wait(&child->changed, &child->lock);
	err = -child->err;
	pthread_mutex_unlock(&child->lock);
	if (err) {
		pthread_join(child->reaper, NULL);
		destroy(child);
		return err;
	}
	*out = child;
	return 0;
}

int mori_child_wait(struct mori_child *child, int64_t deadline)
{
	int status;

	if (!child)
		return NOT_STARTED;
	pthread_mutex_lock(&child->lock);
	while (child->status < 0 && mori_condition_wait(&child->changed, &child->lock, deadline))
		;
	status = child->status;
	pthread_mutex_unlock(&child->lock);
	return status;
}

void mori_child_signal(const struct mori_child *child, int signal)
{
	if (child)
		kill(child->options.dies_with_mori ? child->pid : -child->pid, signal);
}

char *mori_child_output(const struct mori_child *child)
{
	char *text = mori_alloc_bytes(OUTPUT_SIZE);
	ssize_t size = child ? pread(child->buffer, text, OUTPUT_SIZE - 1, 0) : 0;

	text[MAX(size, 0)] = '\0';
	return text;
}

void mori_child_free(struct mori_child *child)
{
	pthread_t reaper;
	bool running;

	if (!child)
		return;
	if (child->options.dies_with_mori && mori_child_wait(child, 0) < 0) {
		mori_child_signal(child, SIGKILL);
		/* Not even SIGKILL ends a process that is stuck in a driver. */
		mori_child_wait(child, mori_deadline_in(KILL_SECONDS));
	}
	pthread_mutex_lock(&child->lock);
	reaper = child->reaper;
	running = child->abandoned = child->status < 0;
	pthread_mutex_unlock(&child->lock);
	if (running) {
		pthread_detach(reaper);
		return;
	}
	pthread_join(reaper, NULL);
	destroy(child);
}
