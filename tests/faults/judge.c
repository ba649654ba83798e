/* Payloads and verdicts. */
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>

#include "tests/faults/faults.h"

struct board *board;

static _Noreturn void end_with(int status, const char *verdict, const char *why)
{
	int none = 0;

	if (atomic_compare_exchange_strong(&board->judged, &none, -1)) {
		for (const struct worker *worker = board->workers;
		     worker < board->workers + board->plan.workers; worker++)
			printf("worker %td: %llu good rounds, %llu failures, the last: %s\n",
			       worker - board->workers, (unsigned long long)worker->good,
			       (unsigned long long)worker->failures, worker->error);
		printf("%s: %s\n", verdict, why);
		board->judged = status;
	}
	while (board->judged < 0)
		usleep(1000);
	_exit(board->judged);
}

void wrong(const char *format, ...)
{
	char why[600];
	va_list args;

	va_start(args, format);
	vsnprintf(why, sizeof(why), format, args);
	va_end(args);
	end_with(1, "wrong", why);
}

void not_staged(const char *what)
{
	char why[900];

	snprintf(why, sizeof(why), "%s (%m; %s)", what, mori_last_error());
	end_with(2, "not staged", why);
}

void *shared_zeros(size_t bytes)
{
	void *zeros = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (zeros == MAP_FAILED)
		abort();
	return zeros;
}

void note_failure(int worker, const char *why)
{
	MORI_COPY_TEXT(board->workers[worker].error, why);
	board->workers[worker].failures++;
}

static uint64_t word_of(int sender, uint64_t round, size_t index)
{
	return (uint64_t)(sender + 1) << 60 | round << 28 | index;
}

void payload_fill(void *to, size_t bytes, int sender, uint64_t round, size_t first)
{
	uint64_t *words = to, word = word_of(sender, round, first);

	for (size_t i = 0; i < bytes / sizeof(word); i++)
		words[i] = word + i;
}

const char *payload_differs(const void *at, size_t bytes, int sender, uint64_t round, size_t first)
{
	const volatile uint64_t *words = at;
	uint64_t word = word_of(sender, round, first);
	static char text[200];

	for (size_t i = 0; i < bytes / sizeof(word); i++) {
		uint64_t seen = words[i];

		if (seen == word + i)
			continue;
		snprintf(
			text, sizeof(text),
			"word %zu of sender %d's round %llu is word %llu of sender %d's round %llu",
			first + i, sender, (unsigned long long)round,
			(unsigned long long)seen & 0xfffffff, (int)(seen >> 60) - 1,
			(unsigned long long)seen >> 28 & 0xffffffff);
		return text;
	}
	return NULL;
}
