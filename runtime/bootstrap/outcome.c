/* Saying why the ranks could not connect, or why a step failed. */
#include <stdarg.h>

#include "runtime/bootstrap/state.h"

const char *mori_ranks_text(const bool *listed, int count, char *text, size_t size)
{
	const char *separator = " ";
	size_t used;
	int total = 0;

	for (int rank = 0; rank < count; rank++)
		total += listed[rank];
	used = snprintf(text, size, total == 1 ? "rank" : "ranks");
	for (int first = 0, last; first < count; first = last + 1) {
		for (last = first; listed[first] && last + 1 < count && listed[last + 1];)
			last++;
		if (!listed[first])
			continue;
		if (used + 20 > size) {
			snprintf(text + used, size - used, " ...");
			break;
		}
		used += snprintf(text + used, size - used, last > first ? "%s%d-%d" : "%s%d",
				 separator, first, last);
		separator = ", ";
	}
	return text;
}

void mori_bootstrap_fail(struct mori_bootstrap_outcome *outcome, int code, bool final,
			 const char *format, ...)
{
	va_list args;

	outcome->final |= final;
	if (outcome->error)
		return;
	outcome->error = mori_negative_errno(code);
	va_start(args, format);
	vsnprintf(outcome->text, sizeof(outcome->text), format, args);
	va_end(args);
}

void mori_bootstrap_fail_missing(struct mori_bootstrap *bootstrap,
				 struct mori_bootstrap_outcome *outcome)
{
	char ranks[256];

	mori_bootstrap_fail(
		outcome, ETIMEDOUT, true, "%s of %d did not come within %g s",
		mori_ranks_text(bootstrap->missing, bootstrap->ranks, ranks, sizeof(ranks)),
		bootstrap->ranks, bootstrap->seconds);
}
