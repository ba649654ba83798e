#include "cli/util/interrupt.h"

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

static atomic_bool interrupted;

static void note(int signal __attribute__((unused)))
{
	interrupted = true;
}

void mori_interrupt_catch(void)
{
	struct sigaction action = { .sa_handler = note, .sa_flags = SA_RESTART | SA_RESETHAND };

	sigaction(SIGINT, &action, NULL);
	sigaction(SIGTERM, &action, NULL);
}

bool mori_interrupted(void)
{
	return interrupted;
}
