#include "cli/util/watchdog.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cli/util/command.h"
#include "common/text.h"
#include "runtime/base/clock.h"
#include "runtime/base/root.h"

static atomic_bool stopped;

/* A thread that runs, or waits for a CPU, is late and not stuck. */
static bool is_another_thread_running(void)
{
	MORI_AUTO_NAMES struct mori_names threads = { 0 };
	bool running = false;
	char text[128];
	long id;

	mori_root_list("", &threads, "/proc/self/task");
	for (size_t i = 0; i < threads.count; i++)
		running |=
			!mori_parse_long(threads.names[i], 1, INT_MAX, &id) &&
			id != syscall(SYS_gettid) &&
			!mori_root_read("", text, sizeof(text), "/proc/self/task/%ld/stat", id) &&
			strstr(text, ") R ");
	return running;
}

static void *watch(void *deadline)
{
	while (!mori_deadline_passed(*(int64_t *)deadline))
		poll(NULL, 0, mori_deadline_ms(*(int64_t *)deadline));
	if (stopped)
		return NULL;
	if (is_another_thread_running())
		mori_complain(
			"the deadline passed while mori was still at work; the machine may be overloaded, and --timeout gives it longer");
	else
		mori_complain(
			"the deadline passed inside a call that has not returned; a driver may have "
			"hung, and 'sudo dmesg' would show it");
	_exit(MORI_EXIT_INCOMPLETE);
}

void mori_watchdog_start(double seconds)
{
	static int64_t deadline;
	pthread_t thread;

	deadline = mori_deadline_in(seconds);
	if (!pthread_create(&thread, NULL, watch, &deadline))
		pthread_detach(thread);
}

void mori_watchdog_stop(void)
{
	stopped = true;
}
