#include "cli/util/interrupt.h"

#include <signal.h>
#include <stdatomic.h>

#include "runtime/base/clock.h"

/* timeout(1) signals its child and then its process group, which is one request. */
#define REPEAT_SECONDS 0.1
#define MOST_COUNTED 2

static atomic_int count;
static _Atomic int64_t repeats_until;

static void note(int number)
{
	if (atomic_exchange(&repeats_until, mori_deadline_in(REPEAT_SECONDS)) > mori_now() ||
	    ++count <= MOST_COUNTED)
		return;
	signal(number, SIG_DFL);
	raise(number);
}

void mori_interrupt_catch(void)
{
	struct sigaction action = { .sa_handler = note, .sa_flags = SA_RESTART }, hangup;

	sigaction(SIGINT, &action, NULL);
	sigaction(SIGTERM, &action, NULL);
	/* Under nohup, the wait is to outlive the terminal. */
	if (!sigaction(SIGHUP, NULL, &hangup) && hangup.sa_handler != SIG_IGN)
		sigaction(SIGHUP, &action, NULL);
}

int mori_interrupts(void)
{
	return count;
}
