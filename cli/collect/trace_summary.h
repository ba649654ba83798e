/* What a trace file comes to: time in each phase, and who waited for whom. Times are in us. */
#ifndef MORI_COLLECT_TRACE_SUMMARY_H
#define MORI_COLLECT_TRACE_SUMMARY_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#define MORI_SUMMARY_RANKS 1024
#define MORI_SUMMARY_PHASES 2048
/* Text from the file is cut to fit, and made printable. */
#define MORI_SUMMARY_TEXT 128

struct mori_summary_rank {
	int64_t process;
	int rank;
	char node[MORI_SUMMARY_TEXT], gpu[MORI_SUMMARY_TEXT], nic[MORI_SUMMARY_TEXT];
	double clock_error;
	double waited[MORI_SUMMARY_RANKS]; /* by the peer's rank */
};

struct mori_summary_phase {
	char name[MORI_SUMMARY_TEXT];
	uint64_t spans, instants;
	double total, longest;
	struct {
		uint64_t spans;
		double total;
	} of[MORI_SUMMARY_RANKS]; /* in the order of the summary's ranks */
};

struct mori_summary {
	struct mori_summary_rank ranks[MORI_SUMMARY_RANKS]; /* in the order of the file */
	int rank_count;
	int job_ranks; /* as far as the file tells; it may hold fewer */
	struct mori_summary_phase *phases[MORI_SUMMARY_PHASES];
	int phase_count;
	double first, last;
	uint64_t events, unpaired, overwritten, waves_left_out;
};

struct mori_slow_rank {
	int rank;			       /* -1 if none stands out */
	const struct mori_summary_rank *known; /* NULL if the file has no events of its own */
	double waited_for;		       /* by each other rank, on average */
};

/** mori_summary_read() - NULL, after a complaint, if the file is unreadable or no trace */
struct mori_summary *mori_summary_read(const char *path);
void mori_summary_free(struct mori_summary *summary);

/** mori_summary_rank() - the entry of @rank, or NULL */
const struct mori_summary_rank *mori_summary_rank(const struct mori_summary *summary, int rank);
struct mori_slow_rank mori_summary_slow_rank(const struct mori_summary *summary);

#endif
