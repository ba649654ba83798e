/* Adding up a file's events, which may come from anywhere, and finding the slow rank. */
#include "cli/collect/trace_summary.h"

#include <math.h>

#include "cli/collect/trace_scan.h"
#include "cli/util/command.h"
#include "common/text.h"

#define LATEST_TIME 1e16
#define LARGEST_COUNT 1e15
/* Spans that have begun and not ended, and the tracks that have such spans. */
#define MOST_OPEN 200000
/* A rank is slow if others wait this share of the trace for it, beyond its own waits. */
#define SLOW_SHARE 0.2
#define SLOW_FACTOR 2

struct reader {
	struct mori_summary *summary;
	json_t *phase_numbers;
	json_t *open; /* for each track, a stack of phase, time, phase, time ... */
	size_t open_count;
};

static void copy_text(char to[MORI_SUMMARY_TEXT], const json_t *object, const char *key)
{
	const char *text = json_string_value(json_object_get(object, key));

	snprintf(to, MORI_SUMMARY_TEXT, "%s", text ? text : "");
	mori_make_printable(to);
}

static bool read_number(const json_t *object, const char *key, double most, double *number)
{
	const json_t *value = json_object_get(object, key);

	*number = json_number_value(value);
	return json_is_number(value) && *number >= 0 && *number <= most;
}

static bool read_rank(const json_t *object, const char *key, int *rank)
{
	double number;
	bool valid = read_number(object, key, MORI_SUMMARY_RANKS - 1, &number);

	*rank = valid ? (int)number : 0;
	return valid && *rank == number;
}

static struct mori_summary_rank *find_process(struct mori_summary *summary, const json_t *event)
{
	int64_t process = json_integer_value(json_object_get(event, "pid"));
	struct mori_summary_rank *rank = summary->ranks + summary->rank_count;

	/* A process's events usually come together, so the latest is tried first. */
	for (int i = summary->rank_count - 1; i >= 0; i--)
		if (summary->ranks[i].process == process)
			return &summary->ranks[i];
	if (summary->rank_count == MORI_SUMMARY_RANKS)
		return NULL;
	rank->process = process;
	rank->rank = summary->rank_count++;
	return rank;
}

/* Its number, or -1 if there are too many. */
static int find_phase(struct reader *reader, const char *prefix, const json_t *event)
{
	struct mori_summary *summary = reader->summary;
	char given[MORI_SUMMARY_TEXT], name[MORI_SUMMARY_TEXT];
	const json_t *number;

	copy_text(given, event, "name");
	snprintf(name, sizeof(name), "%s%s", prefix, given);
	number = json_object_get(reader->phase_numbers, mori_make_printable(name));
	if (number)
		return json_integer_value(number);
	if (summary->phase_count == MORI_SUMMARY_PHASES)
		return -1;
	summary->phases[summary->phase_count] = mori_alloc(1, sizeof(**summary->phases));
	MORI_COPY_TEXT(summary->phases[summary->phase_count]->name, name);
	json_object_set_new_nocheck(reader->phase_numbers, name,
				    json_integer(summary->phase_count));
	return summary->phase_count++;
}

static const char *take_identity(struct mori_summary *summary, struct mori_summary_rank *rank,
				 const json_t *facts)
{
	static const char *const keys[] = { "unpaired", "overwritten", "waves_left_out" };
	uint64_t *const sums[] = { &summary->unpaired, &summary->overwritten,
				   &summary->waves_left_out };
	double number;

	if (!read_rank(facts, "rank", &rank->rank) ||
	    !read_number(facts, "ranks", MORI_SUMMARY_RANKS, &number))
		return "mori_rank needs a rank of 0 to 1023, and at most 1024 ranks";
	summary->job_ranks = MAX(summary->job_ranks, (int)number);
	copy_text(rank->node, facts, "node");
	copy_text(rank->gpu, facts, "gpu");
	copy_text(rank->nic, facts, "nic");
	if (!read_number(facts, "clock_error_usec", LATEST_TIME, &rank->clock_error))
		return "mori_rank needs a clock_error_usec of 0 or more";
	for (size_t i = 0; i < ARRAY_SIZE(keys); i++) {
		if (!read_number(facts, keys[i], LARGEST_COUNT, &number))
			return "mori_rank needs counts of unpaired, overwritten and waves_left_out";
		*sums[i] = fmin(*sums[i] + number, LARGEST_COUNT);
	}
	return NULL;
}

static void add_span(struct mori_summary *summary, const struct mori_summary_rank *rank, int number,
		     double duration)
{
	struct mori_summary_phase *phase = summary->phases[number];

	summary->events += 2;
	phase->spans++;
	phase->total += duration;
	phase->longest = fmax(phase->longest, duration);
	phase->of[rank - summary->ranks].spans++;
	phase->of[rank - summary->ranks].total += duration;
}

/* A thread's spans nest, and an asynchronous span is known by its id. */
static char *track_of(const json_t *event, const struct mori_summary_rank *rank, bool async)
{
	const json_t *id = json_object_get(event, async ? "id2" : "tid");
	MORI_AUTO_FREE char *text =
		json_dumps(id ? id : json_object_get(event, "id"), JSON_ENCODE_ANY);

	return mori_format("%lld %d %.64s", (long long)rank->process, async, text ? text : "");
}

static const char *begin_span(struct reader *reader, const char *track, int phase, double time)
{
	json_t *stack = json_object_get(reader->open, track);

	if (++reader->open_count > MOST_OPEN)
		return "more than 200000 spans have begun and not ended";
	if (!stack)
		json_object_set_new_nocheck(reader->open, track, stack = json_array());
	json_array_append_new(stack, json_integer(phase));
	json_array_append_new(stack, json_real(time));
	return NULL;
}

/* An end need not repeat the name; one that does ends a span of that name. */
static void end_span(struct reader *reader, const struct mori_summary_rank *rank, const char *track,
		     int phase, double time)
{
	json_t *stack = json_object_get(reader->open, track);
	size_t size = json_array_size(stack);

	for (size_t top = size; top && size - top < 512; top -= 2) {
		int begun = json_integer_value(json_array_get(stack, top - 2));
		double since = json_real_value(json_array_get(stack, top - 1));

		if ((phase >= 0 && begun != phase) || since > time)
			continue;
		add_span(reader->summary, rank, begun, time - since);
		json_array_remove(stack, top - 1);
		json_array_remove(stack, top - 2);
		if (size == 2)
			json_object_del(reader->open, track);
		reader->open_count--;
		return;
	}
	reader->summary->unpaired++;
}

static const char *take_half(struct reader *reader, const json_t *event,
			     const struct mori_summary_rank *rank, char type, int phase,
			     double time)
{
	MORI_AUTO_FREE char *track = track_of(event, rank, type == 'b' || type == 'e');

	if (type == 'B' || type == 'b')
		return begin_span(reader, track, phase, time);
	end_span(reader, rank, track, json_object_get(event, "name") ? phase : -1, time);
	return NULL;
}

static const char *take_timed(struct reader *reader, const json_t *event,
			      struct mori_summary_rank *rank, char type)
{
	struct mori_summary *summary = reader->summary;
	bool wait =
		type == 'X' && mori_same(json_string_value(json_object_get(event, "cat")), "wait");
	int peer = 0, phase = find_phase(reader, wait ? "wait for a rank: " : "", event);
	double time, duration = 0;

	if (phase < 0)
		return "there are more than 2048 phases";
	if (!read_number(event, "ts", LATEST_TIME, &time) ||
	    (type == 'X' && !read_number(event, "dur", LATEST_TIME, &duration)))
		return "an event's ts or dur is missing, negative or too large";
	if (wait && !read_rank(json_object_get(event, "args"), "peer", &peer))
		return "a wait needs a peer of 0 to 1023";
	summary->first = fmin(summary->first, time);
	summary->last = fmax(summary->last, time + duration);
	if (wait) {
		rank->waited[peer] += duration;
		summary->job_ranks = MAX(summary->job_ranks, peer + 1);
	}
	if (type == 'X') {
		add_span(summary, rank, phase, duration);
	} else if (type == 'i' || type == 'I') {
		summary->phases[phase]->instants++;
		summary->events++;
	} else {
		return take_half(reader, event, rank, type, phase, time);
	}
	return NULL;
}

static const char *take_event(const json_t *event, void *context)
{
	struct reader *reader = context;
	const char *type = json_string_value(json_object_get(event, "ph"));
	const char *name = json_string_value(json_object_get(event, "name"));
	struct mori_summary_rank *rank;

	if (!type || strlen(type) != 1)
		return "an event has no ph of one letter";
	if (*type == 'M' ? !mori_same(name, "mori_rank") : !strchr("XBEbeiI", *type))
		return NULL;
	rank = find_process(reader->summary, event);
	if (!rank)
		return "there are more than 1024 processes";
	if (*type == 'M')
		return take_identity(reader->summary, rank, json_object_get(event, "args"));
	return take_timed(reader, event, rank, *type);
}

static bool settle_ranks(struct mori_summary *summary, const char *path)
{
	for (int i = 0; i < summary->rank_count; i++) {
		int rank = summary->ranks[i].rank;

		summary->job_ranks = MAX(summary->job_ranks, rank + 1);
		if (mori_summary_rank(summary, rank) != &summary->ranks[i]) {
			mori_complain("%s: two processes are rank %d", path, rank);
			return false;
		}
	}
	return true;
}

struct mori_summary *mori_summary_read(const char *path)
{
	struct mori_summary *summary = mori_alloc(1, sizeof(*summary));
	struct reader reader = { summary, json_object(), json_object() };
	bool read;

	summary->first = LATEST_TIME;
	read = mori_trace_scan(path, take_event, &reader) && settle_ranks(summary, path);
	summary->unpaired += reader.open_count;
	summary->first = fmin(summary->first, summary->last);
	json_decref(reader.phase_numbers);
	json_decref(reader.open);
	if (read)
		return summary;
	mori_summary_free(summary);
	return NULL;
}

void mori_summary_free(struct mori_summary *summary)
{
	for (int i = 0; i < summary->phase_count; i++)
		free(summary->phases[i]);
	free(summary);
}

const struct mori_summary_rank *mori_summary_rank(const struct mori_summary *summary, int rank)
{
	for (int i = 0; i < summary->rank_count; i++)
		if (summary->ranks[i].rank == rank)
			return &summary->ranks[i];
	return NULL;
}

/* Across nodes, most ranks wait for a neighbour, which in turn waits for the slow one. */
static void find_held_up_by(const struct mori_summary *summary,
			    const struct mori_summary_rank *rank, double *longest)
{
	memcpy(longest, rank->waited, sizeof(rank->waited));
	for (const struct mori_summary_rank *between = summary->ranks;
	     between < summary->ranks + summary->rank_count; between++) {
		double direct = rank->waited[between->rank];

		for (int peer = 0; direct > 0 && peer < summary->job_ranks; peer++)
			longest[peer] = MAX(longest[peer], MIN(direct, between->waited[peer]));
	}
}

/* For each rank, how long the others waited for it on average. @means starts as zeros. */
static void find_waited_for(const struct mori_summary *summary, double *means)
{
	double longest[MORI_SUMMARY_RANKS];

	for (int i = 0; i < summary->rank_count; i++) {
		find_held_up_by(summary, &summary->ranks[i], longest);
		for (int peer = 0; peer < summary->job_ranks; peer++)
			means[peer] += peer == summary->ranks[i].rank ? 0 : longest[peer];
	}
	for (int peer = 0; peer < summary->job_ranks; peer++)
		means[peer] /= MAX(summary->rank_count - !!mori_summary_rank(summary, peer), 1);
}

/* A rank waits for several at once, so its time is that of the longest, and not their sum. */
static double own_wait(const struct mori_summary_rank *rank)
{
	double longest = 0;

	for (int peer = 0; rank && peer < MORI_SUMMARY_RANKS; peer++)
		longest = fmax(longest, rank->waited[peer]);
	return longest;
}

/* A rank that is late only because it waited for another is not the cause. */
struct mori_slow_rank mori_summary_slow_rank(const struct mori_summary *summary)
{
	struct mori_slow_rank slow = { -1 }, none = slow;
	double worst = SLOW_SHARE * (summary->last - summary->first), others[MORI_SUMMARY_RANKS];
	double waited_for[MORI_SUMMARY_RANKS] = { 0 };
	int count = 0;

	find_waited_for(summary, waited_for);
	for (int rank = 0; rank < summary->job_ranks; rank++) {
		const struct mori_summary_rank *known = mori_summary_rank(summary, rank);
		double waited = waited_for[rank], caused = waited - own_wait(known);

		if (caused > worst) {
			worst = caused;
			slow = (struct mori_slow_rank){ rank, known, waited };
		}
	}
	for (int rank = 0; rank < summary->job_ranks; rank++)
		if (rank != slow.rank)
			others[count++] = waited_for[rank];
	return count && slow.waited_for >= SLOW_FACTOR * mori_median(others, count) ? slow : none;
}
