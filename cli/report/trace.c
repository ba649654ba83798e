/* A summary for people and for programs. JSON keys may be added; none is ever removed. */
#include "cli/report/trace.h"

#include <inttypes.h>

#include "common/json.h"

/* A wider matrix is shown for the ranks that were waited for longest. */
#define MOST_COLUMNS 8

/* The entry of the rank whose spans of @phase are longest on average, or NULL. */
static const struct mori_summary_rank *
slowest_in(const struct mori_summary *summary, const struct mori_summary_phase *phase, double *mean)
{
	const struct mori_summary_rank *slowest = NULL;

	*mean = 0;
	for (int i = 0; i < summary->rank_count; i++) {
		if (!phase->of[i].spans ||
		    (slowest && phase->of[i].total / phase->of[i].spans <= *mean))
			continue;
		*mean = phase->of[i].total / phase->of[i].spans;
		slowest = &summary->ranks[i];
	}
	return slowest;
}

static bool is_wait(const struct mori_summary_phase *phase)
{
	return mori_starts_with(phase->name, "wait for a rank: ");
}

static void print_phases(FILE *out, const struct mori_summary *summary)
{
	fprintf(out, "\n%-36s %9s %10s %11s  %s\n", "Phase", "Count", "Mean us", "Longest us",
		"Highest mean");
	for (int turn = 0; turn < 2 * summary->phase_count; turn++) {
		const struct mori_summary_phase *phase =
			summary->phases[turn % summary->phase_count];
		double mean;
		const struct mori_summary_rank *slowest = slowest_in(summary, phase, &mean);

		if (is_wait(phase) != (turn >= summary->phase_count))
			continue;
		if (slowest)
			fprintf(out, "%-36s %9" PRIu64 " %10.1f %11.1f  rank %d, %.1f us\n",
				phase->name, phase->spans, phase->total / phase->spans,
				phase->longest, slowest->rank, mean);
		if (phase->instants)
			fprintf(out, "%-36s %9" PRIu64 " %10s\n", phase->name, phase->instants,
				"instant");
	}
}

/* Returns false if nobody waited at all. */
static bool choose_columns(const struct mori_summary *summary, bool shown[MORI_SUMMARY_RANKS])
{
	double totals[MORI_SUMMARY_RANKS] = { 0 }, all = 0;

	for (int i = 0; i < summary->rank_count * summary->job_ranks; i++) {
		double waited =
			summary->ranks[i / summary->job_ranks].waited[i % summary->job_ranks];

		totals[i % summary->job_ranks] += waited;
		all += waited;
	}
	for (int column = 0; column < MIN(MOST_COLUMNS, summary->job_ranks); column++) {
		int best = -1;

		for (int peer = 0; peer < summary->job_ranks; peer++)
			if (!shown[peer] && (best < 0 || totals[peer] > totals[best]))
				best = peer;
		shown[MAX(best, 0)] = true;
	}
	return all > 0;
}

static void print_matrix(FILE *out, const struct mori_summary *summary)
{
	bool shown[MORI_SUMMARY_RANKS] = { 0 };

	if (!choose_columns(summary, shown))
		return;
	fprintf(out, "\nWho waited for whom, in us%s\n%6s",
		summary->job_ranks > MOST_COLUMNS ? " (the 8 that were waited for longest)" : "",
		"Rank");
	for (int peer = 0; peer < summary->job_ranks; peer++) {
		char title[16];

		snprintf(title, sizeof(title), "for %d", peer);
		if (shown[peer])
			fprintf(out, " %9s", title);
	}
	for (int number = 0; number < summary->job_ranks; number++) {
		const struct mori_summary_rank *rank = mori_summary_rank(summary, number);

		if (rank)
			fprintf(out, "\n%6d", number);
		for (int peer = 0; rank && peer < summary->job_ranks; peer++)
			if (shown[peer])
				fprintf(out, peer == number ? "         -" : " %9.0f",
					rank->waited[peer]);
	}
	fputc('\n', out);
}

static const char *or_else(const char *text, const char *otherwise)
{
	return *text ? text : otherwise;
}

static void print_verdict(FILE *out, const struct mori_summary *summary)
{
	struct mori_slow_rank slow = mori_summary_slow_rank(summary);

	if (slow.rank < 0) {
		if (summary->job_ranks > 1)
			fputs("\nNo rank stands out as slow.\n", out);
		return;
	}
	if (slow.known)
		fprintf(out, "\nRank %d is the slow one: node %s, GPU %s, NIC %s.\n", slow.rank,
			or_else(slow.known->node, "unknown"), or_else(slow.known->gpu, "none"),
			or_else(slow.known->nic, "none"));
	else
		fprintf(out, "\nRank %d is the slow one. Its own events are not in this file.\n",
			slow.rank);
	fprintf(out, "Each other rank waited %.0f us for it on average, %.0f%% of the trace.\n",
		slow.waited_for, 100 * slow.waited_for / (summary->last - summary->first));
}

static double clock_error(const struct mori_summary *summary)
{
	double error = 0;

	for (int i = 0; i < summary->rank_count; i++)
		error = MAX(error, summary->ranks[i].clock_error);
	return error;
}

void mori_summary_print_text(FILE *out, const struct mori_summary *summary, const char *path)
{
	MORI_AUTO_FREE char *name = mori_make_printable(mori_format("%s", path));

	fprintf(out, "Trace     %s: %" PRIu64 " events of %d rank%s over %.1f us\n", name,
		summary->events, summary->rank_count, summary->rank_count == 1 ? "" : "s",
		summary->last - summary->first);
	if (clock_error(summary))
		fprintf(out, "Clocks    of other nodes are aligned to within %.1f us\n",
			clock_error(summary));
	if (summary->overwritten)
		fprintf(out,
			"Wrapped   %" PRIu64
			" older events were overwritten; raise MORI_TRACE_EVENTS to keep them\n",
			summary->overwritten);
	if (summary->unpaired)
		fprintf(out,
			"Unpaired  %" PRIu64 " events had no begin or no end, and were dropped\n",
			summary->unpaired);
	if (summary->waves_left_out)
		fprintf(out, "Left out  %" PRIu64 " waves had no ring\n", summary->waves_left_out);
	if (!summary->events)
		return;
	print_phases(out, summary);
	print_matrix(out, summary);
	print_verdict(out, summary);
}

static json_t *text_json(const char *text)
{
	return *text ? json_string(text) : json_null();
}

static json_t *identity_json(int number, const struct mori_summary_rank *rank)
{
	return json_pack("{si so? so? so?}", "rank", number, "node",
			 text_json(rank ? rank->node : ""), "gpu", text_json(rank ? rank->gpu : ""),
			 "nic", text_json(rank ? rank->nic : ""));
}

static json_t *ranks_json(const struct mori_summary *summary)
{
	json_t *ranks = json_array();

	for (int number = 0; number < summary->job_ranks; number++) {
		const struct mori_summary_rank *rank = mori_summary_rank(summary, number);
		json_t *entry, *waited;

		if (!rank)
			continue;
		entry = identity_json(number, rank);
		waited = mori_json_add_array(entry, "waited_usec");
		for (int peer = 0; peer < summary->job_ranks; peer++)
			json_array_append_new(waited, json_real(rank->waited[peer]));
		json_array_append_new(ranks, entry);
	}
	return ranks;
}

static json_t *phases_json(const struct mori_summary *summary)
{
	json_t *phases = json_array();

	for (int i = 0; i < summary->phase_count; i++) {
		const struct mori_summary_phase *phase = summary->phases[i];
		double mean;
		const struct mori_summary_rank *slowest = slowest_in(summary, phase, &mean);

		if (slowest || phase->instants)
			json_array_append_new(
				phases,
				json_pack("{ss sI sI so? so? so?}", "name", phase->name, "spans",
					  (json_int_t)phase->spans, "instants",
					  (json_int_t)phase->instants, "mean_usec",
					  slowest ? json_real(phase->total / phase->spans) : NULL,
					  "longest_usec",
					  slowest ? json_real(phase->longest) : NULL,
					  "slowest_rank",
					  slowest ? json_integer(slowest->rank) : NULL));
	}
	return phases;
}

void mori_summary_print_json(FILE *out, const struct mori_summary *summary, const char *path)
{
	struct mori_slow_rank slow = mori_summary_slow_rank(summary);
	json_t *named = slow.rank < 0 ? NULL : identity_json(slow.rank, slow.known);
	MORI_AUTO_JSON json_t *report = NULL;
	MORI_AUTO_FREE char *name = mori_make_printable(mori_format("%s", path));

	if (named)
		json_object_set_new(named, "waited_for_usec", json_real(slow.waited_for));
	report = json_pack("{si so? sI sf sf sI sI sI so so so?}", "schema", 1, "file",
			   text_json(name), "events", (json_int_t)summary->events, "usec",
			   summary->last - summary->first, "clock_error_usec", clock_error(summary),
			   "unpaired", (json_int_t)summary->unpaired, "overwritten",
			   (json_int_t)summary->overwritten, "waves_left_out",
			   (json_int_t)summary->waves_left_out, "phases", phases_json(summary),
			   "ranks", ranks_json(summary), "slow_rank", named);
	json_dumpf(report, out, JSON_INDENT(2) | JSON_REAL_PRECISION(12));
	fputc('\n', out);
}
