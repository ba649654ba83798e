#include "cli/collect/log_scan.h"

#include "cli/collect/job_events.h"
#include "cli/collect/log_lines.h"
#include "cli/collect/log_match.h"
#include "cli/collect/log_stamp.h"

#define KEPT_SIZE 320
#define STAMP_SIZE MORI_LOG_STAMP_SIZE
/* Devices past this many share one entry, so that memory has a bound whatever the log holds. */
#define MAX_DEVICES 1024
#define SLOTS (4 * MAX_DEVICES)
#define MAX_EVENTS 8192

struct event {
	const struct mori_log_pattern *pattern;
	struct device *device;
	struct event *next; /* of the same device */
	long count, errors, boot, sequence;
	bool our_driver, recovered;
	char line[KEPT_SIZE];	 /* the first since any recovery, which starts the cascade */
	char latest[STAMP_SIZE]; /* the start of the latest */
	char recovery[STAMP_SIZE];
};

struct device {
	char name[MORI_LOG_DEVICE_SIZE];
	struct event *events;
};

struct mori_log_scan {
	struct mori_log_lines *lines;
	struct mori_log_matcher *matcher;
	struct mori_job_events *job_events;
	struct event *last_aer_status;
	struct device *slots[SLOTS], nameless, *last_pcie_error;
	struct event *events[2 * MAX_EVENTS]; /* in order of first appearance */
	size_t device_count, event_count;
	long boot, sequence;
	char last_stamp[STAMP_SIZE], boot_stamp[STAMP_SIZE];
};

static struct device *find_device(struct mori_log_scan *scan, const char *name, bool add)
{
	size_t slot = mori_hash(name, strlen(name)) % SLOTS;

	if (!*name)
		return &scan->nameless;
	for (; scan->slots[slot]; slot = (slot + 1) % SLOTS)
		if (!strcmp(scan->slots[slot]->name, name))
			return scan->slots[slot];
	if (!add || scan->device_count == MAX_DEVICES)
		return add ? &scan->nameless : NULL;
	scan->device_count++;
	scan->slots[slot] = mori_alloc(1, sizeof(struct device));
	MORI_COPY_TEXT(scan->slots[slot]->name, name);
	return scan->slots[slot];
}

static struct event *find_event(struct mori_log_scan *scan, struct device *device,
				const struct mori_log_pattern *pattern)
{
	struct event *event;

	for (event = device->events; event; event = event->next)
		if (event->pattern == pattern)
			return event;
	if (scan->event_count >= MAX_EVENTS && device != &scan->nameless)
		return find_event(scan, &scan->nameless, pattern);
	event = mori_alloc(1, sizeof(*event));
	*event = (struct event){ pattern, device, device->events };
	return scan->events[scan->event_count++] = device->events = event;
}

static void recover(struct event *event, const char *line)
{
	event->recovered = true;
	memcpy(event->recovery, line, STAMP_SIZE - 1);
}

static void cancel(struct device *device, const struct mori_log_pattern *recovery, const char *line)
{
	for (struct event *event = device ? device->events : NULL; event; event = event->next)
		if (mori_list_has(recovery->cancels, event->pattern->id) ||
		    event->pattern->flags & recovery->cancels_flags)
			recover(event, line);
}

static void end_faults(struct mori_log_scan *scan, const char *line,
		       const struct mori_log_match *match)
{
	const struct mori_log_pattern *pattern = match->pattern;

	cancel(find_device(scan, match->device, false), pattern, line);
	if (pattern->flags & MORI_LINE_CANCELS_NAMELESS)
		cancel(&scan->nameless, pattern, line);
	/* The port above a device announces its recovery, right after the error. */
	if (!strcmp(pattern->id, "pcie-recovered"))
		cancel(scan->last_pcie_error, pattern, line);
}

/* Done once, at the end, since a driver's load concerns the events of every device. */
static void end_faults_before(struct mori_log_scan *scan, const struct event *load)
{
	for (size_t i = 0; i < scan->event_count; i++)
		if (scan->events[i]->sequence < load->sequence &&
		    mori_list_has(load->pattern->cancels, scan->events[i]->pattern->id))
			recover(scan->events[i], load->latest);
}

/* Of a long line, keeps the stamp and what matched. */
static void keep_line(const char *line, const char *match, struct event *event)
{
	const char *from = line;
	size_t kept = 0;

	if (match - line > KEPT_SIZE / 2) {
		kept = snprintf(event->line, KEPT_SIZE, "%.40s ... ", line);
		from = match;
	}
	*(char *)mempcpy(event->line + kept, from, strnlen(from, KEPT_SIZE - 1 - kept)) = '\0';
}

/* A pasted /proc/version has the same words, but not right after a stamp. */
static void note_boot(struct mori_log_scan *scan, const char *line, const char *match)
{
	if (match == line || mori_log_stamp(line, time(NULL)).rest != match)
		return;
	scan->boot++;
	memcpy(scan->boot_stamp, line, STAMP_SIZE - 1);
}

static void follow_pcie_errors(struct mori_log_scan *scan, struct event *event)
{
	const struct mori_log_pattern *pattern = event->pattern;

	if (pattern->flags & MORI_LINE_AER_STATUS) {
		scan->last_aer_status = event;
	} else if (pattern->flags & MORI_LINE_UNCORRECTABLE) {
		/* The status before it was counted as a corrected error. */
		if (pattern->flags & MORI_LINE_FIRMWARE_FIRST && scan->last_aer_status &&
		    scan->last_aer_status->device == event->device)
			scan->last_aer_status->count--;
		scan->last_aer_status = NULL;
		scan->last_pcie_error = event->device;
	} else if (pattern->level == MORI_LINE_FAIL && strcmp(pattern->id, "pcie-contained")) {
		scan->last_pcie_error = NULL;
	}
}

static void record_kernel_line(struct mori_log_scan *scan, const char *line,
			       const struct mori_log_match *match)
{
	const struct mori_log_pattern *pattern = match->pattern;
	struct event *event;

	if (pattern->flags & MORI_LINE_REBOOT)
		note_boot(scan, line, match->at);
	if (pattern->cancels)
		end_faults(scan, line, match);
	if (pattern->level == MORI_LINE_IGNORED && !(pattern->flags & MORI_LINE_CANCELS_EVERYWHERE))
		return;
	event = find_event(
		scan,
		find_device(scan, pattern->level == MORI_LINE_IGNORED ? "" : match->device, true),
		pattern);
	event->sequence = ++scan->sequence;
	if (event->boot != scan->boot)
		event->count = event->errors = 0;
	if (!event->count++ || event->recovered)
		keep_line(line, match->at, event);
	memcpy(event->latest, line, STAMP_SIZE - 1);
	if (pattern->flags & MORI_LINE_IF_MANY)
		event->errors = match->in_total ? MAX(event->errors, match->errors)
						: event->errors + match->errors;
	event->boot = scan->boot;
	event->recovered = false;
	event->our_driver |= match->our_driver;
	follow_pcie_errors(scan, event);
}

static void record(struct mori_log_scan *scan, const struct mori_haystack *text,
		   struct mori_log_match *match)
{
	if (match->pattern)
		record_kernel_line(scan, text->text, match);
	else
		mori_job_events_add(scan->job_events, text, &match->job);
}

/* Whether the bytes from @start until @end have an event, as a line of their own. */
static bool match_segment(struct mori_log_scan *scan, const struct mori_log_line *line,
			  size_t start, size_t end, bool recording)
{
	struct mori_haystack segment = { line->text + start, end - start, 0, end - start };
	struct mori_log_match match;
	char after = line->text[end];
	bool found;

	line->text[end] = '\0';
	found = mori_log_match(scan->matcher, &segment, &match);
	if (found && recording)
		record(scan, &segment, &match);
	line->text[end] = after;
	return found && (match.pattern || match.job.wording->detail != MORI_JOB_OPENING);
}

/* Joining rows is a guess, and must hide no event: rows that each have an event stay apart. */
static void record_joined_rows(struct mori_log_scan *scan, const struct mori_log_line *line)
{
	bool has_event = false;
	size_t start = 0;

	for (size_t i = 0; i <= line->seam_count; i++) {
		size_t row = i ? line->seams[i - 1] : 0;

		if (!match_segment(scan, line, row,
				   i < line->seam_count ? line->seams[i] : line->length, false))
			continue;
		if (has_event) {
			match_segment(scan, line, start, row, true);
			start = row;
		}
		has_event = true;
	}
	match_segment(scan, line, start, line->length, true);
}

static void take_line(void *context, const struct mori_log_line *line)
{
	struct mori_haystack text = { line->text, line->length, line->from, line->to };
	struct mori_log_scan *scan = context;
	struct mori_log_match match;

	if (!line->from && line->text[0] == '[')
		memcpy(scan->last_stamp, line->text, STAMP_SIZE - 1);
	if (!line->seam_count && mori_job_events_repeat(scan->job_events, &text))
		return;
	if (!mori_log_match(scan->matcher, &text, &match))
		return;
	if (line->seam_count)
		record_joined_rows(scan, line);
	else
		record(scan, &text, &match);
}

struct mori_log_scan *mori_log_scan_new(void)
{
	struct mori_log_scan *scan = mori_alloc(1, sizeof(*scan));

	scan->matcher = mori_log_matcher_new();
	scan->lines = mori_log_lines_new(mori_log_vocabulary(scan->matcher), take_line, scan);
	scan->job_events = mori_job_events_new();
	return scan;
}

void mori_log_scan_feed(struct mori_log_scan *scan, const char *bytes, size_t size)
{
	mori_log_lines_feed(scan->lines, bytes, size);
}

/* A journal can be printed newest first, and then a line further down ends nothing. */
static bool is_older(const char *line, time_t than, time_t now)
{
	time_t date = mori_log_stamp(line, now).date;

	return date > 0 && date < than;
}

static void describe_event(const struct mori_log_scan *scan, struct event *event, double uptime,
			   json_t *out)
{
	time_t now = time(NULL);
	struct mori_log_stamp stamp = mori_log_stamp(event->latest, now);
	const char *text = mori_log_stamp(event->line, now).rest;
	double end = mori_log_stamp(scan->last_stamp, now).uptime;

	mori_fact_set_text(out, EVENT_ID, event->pattern->id);
	mori_fact_set_text(out, EVENT_DEVICE, event->device->name[0] ? event->device->name : NULL);
	mori_fact_set_int(out, EVENT_COUNT, event->count);
	if (event->errors)
		mori_fact_set_int(out, EVENT_ERRORS, event->errors);
	mori_fact_set_text(out, EVENT_LINE, mori_trim(event->line + (text - event->line)));
	mori_fact_set_bool(out, EVENT_OUR_DRIVER, event->our_driver);
	mori_fact_set_bool(out, EVENT_RECOVERED,
			   event->recovered && !is_older(event->recovery, stamp.date, now));
	mori_fact_set_bool(out, EVENT_REBOOTED,
			   event->boot != scan->boot &&
				   !is_older(scan->boot_stamp, stamp.date, now));
	if (stamp.uptime >= 0)
		mori_fact_set_int(out, EVENT_UPTIME, (long)stamp.uptime);
	if (stamp.date > 0)
		mori_fact_set_int(out, EVENT_AGE, MAX(now - stamp.date, 0));
	else if (stamp.uptime >= 0 && uptime >= 0)
		mori_fact_set_int(out, EVENT_AGE, (long)MAX(uptime - stamp.uptime, 0));
	else if (stamp.uptime >= 0 && end >= stamp.uptime && event->boot == scan->boot)
		mori_fact_set_int(out, EVENT_BEFORE_END, (long)(end - stamp.uptime));
}

void mori_log_scan_finish(struct mori_log_scan *scan, double uptime, json_t *log)
{
	json_t *events = mori_fact(log, LOG_EVENTS);
	long before = mori_fact_count(log, LOG_LINES);

	mori_fact_set_int(log, LOG_LINES, before + mori_log_lines_finish(scan->lines));
	if (!events)
		events = mori_fact_set(log, LOG_EVENTS, json_array());
	for (const struct event *event = scan->nameless.events; event; event = event->next)
		if (event->pattern->flags & MORI_LINE_CANCELS_EVERYWHERE)
			end_faults_before(scan, event);
	for (size_t i = 0; i < scan->event_count; i++) {
		if (scan->events[i]->count && scan->events[i]->pattern->level != MORI_LINE_IGNORED)
			describe_event(scan, scan->events[i], uptime,
				       mori_json_append_object(events));
		free(scan->events[i]);
	}
	mori_job_events_finish(scan->job_events, events);
	for (size_t i = 0; i < SLOTS; i++)
		free(scan->slots[i]);
	mori_log_matcher_free(scan->matcher);
	free(scan);
}
