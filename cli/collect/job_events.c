#include "cli/collect/job_events.h"

#include <infiniband/verbs.h>

/* Above these limits, a wording's events share one count, and new ports are not tracked. */
#define MAX_EVENTS 256
#define MAX_PORTS 4096
#define QUOTE_SIZE 200
/* In a flood of one error, the host, NIC and peer are read from a sample of the later lines. */
#define FLOOD 10000
#define SAMPLE 37
/* A line this short has no room for a stamp, so a flood repeats it exactly. */
#define SHORT_LINE 96
#define SEEN_BITS 8

struct event {
	struct mori_job_line first;
	struct event *next; /* of the same wording */
	long count;
	json_t *hosts, *nics, *peers; /* objects, as sets in order of appearance */
	char quote[QUOTE_SIZE];
};

struct seen_line {
	struct event *event;
	size_t length;
	char text[SHORT_LINE];
};

struct mori_job_events {
	struct seen_line seen[1 << SEEN_BITS];
	bool flooded; /* the last line had an event, so the next is looked for there */
	struct mori_job_reader *reader;
	struct event **all; /* in order of first appearance */
	size_t count;
	/* By host and NIC, how often the port changed state. It is down while that is odd. */
	json_t *ports;
	struct event *of_wording[];
};

struct mori_job_events *mori_job_events_new(void)
{
	struct mori_job_events *events =
		mori_alloc(1, sizeof(*events) + mori_job_wording_count * sizeof(struct event *));

	events->reader = mori_job_reader_new();
	events->ports = json_object();
	return events;
}

static bool is_async(const struct mori_job_line *line, enum ibv_event_type type)
{
	return line->code == (int)type && !strcmp(line->wording->event, "job-async");
}

static bool is_port_event(const struct mori_job_line *line)
{
	return is_async(line, IBV_EVENT_PORT_ERR) || is_async(line, IBV_EVENT_PORT_ACTIVE);
}

/* Every rank of a host logs each event, so only a change of state counts. */
static void follow_port(json_t *ports, const struct mori_job_line *line)
{
	bool down = is_async(line, IBV_EVENT_PORT_ERR);
	char key[2 * MORI_JOB_NAME_SIZE];
	json_t *changes;

	stpcpy(stpcpy(stpcpy(key, line->host), " "), line->nic);
	changes = json_object_get(ports, key);
	if (changes && json_integer_value(changes) % 2 != down)
		json_integer_set(changes, json_integer_value(changes) + 1);
	else if (!changes && down && json_object_size(ports) < MAX_PORTS)
		json_object_set_new(ports, key, json_integer(1));
}

static struct event *find_event(struct mori_job_events *events, const struct mori_job_line *line)
{
	struct event **list = &events->of_wording[line->wording - mori_job_wordings], *event;
	bool full = events->count >= MAX_EVENTS;

	for (event = *list; event; event = event->next)
		if (event->first.code == line->code && event->first.retried == line->retried &&
		    !strcmp(event->first.name, line->name))
			return event;
	for (event = *list; full && event; event = event->next)
		if (event->first.retried == line->retried)
			return event;
	event = mori_alloc(1, sizeof(*event));
	*event = (struct event){
		.next = *list, .hosts = json_object(), .nics = json_object(), .peers = json_object()
	};
	event->first = (struct mori_job_line){ line->wording, .code = line->code };
	events->all = mori_grow(events->all, events->count, sizeof(struct event *));
	return events->all[events->count++] = *list = event;
}

static void add_name(json_t *set, const char *name)
{
	if (*name && json_object_size(set) < MORI_JOB_MAX_NAMES && !json_object_get(set, name))
		json_object_set_new(set, name, json_true());
}

static struct seen_line *find_seen(struct mori_job_events *events, const struct mori_haystack *text)
{
	uint64_t hash = text->length, word;

	if (text->length > SHORT_LINE || text->from || text->to != text->length)
		return NULL;
	for (size_t at = 0; at + sizeof(word) <= text->length; at += sizeof(word)) {
		memcpy(&word, text->text + at, sizeof(word));
		hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15);
	}
	return &events->seen[hash >> (64 - SEEN_BITS)];
}

bool mori_job_events_repeat(struct mori_job_events *events, const struct mori_haystack *text)
{
	struct seen_line *seen = events->flooded ? find_seen(events, text) : NULL;

	events->flooded = seen && seen->event && seen->length == text->length &&
			  !memcmp(seen->text, text->text, text->length);
	if (events->flooded)
		seen->event->count++;
	return events->flooded;
}

/* A repeat of this line only raises the event's count, so it need not be parsed. */
static void remember(struct mori_job_events *events, const struct mori_haystack *text,
		     struct event *event)
{
	struct seen_line *seen = find_seen(events, text);

	if (!seen)
		return;
	seen->event = event;
	seen->length = text->length;
	memcpy(seen->text, text->text, text->length);
}

void mori_job_events_add(struct mori_job_events *events, const struct mori_haystack *text,
			 struct mori_job_line *line)
{
	struct event *event;

	mori_job_read_what(events->reader, text, line);
	event = find_event(events, line);
	event->count++;
	events->flooded = true;
	if (line->wording->detail == MORI_JOB_CONTEXT ||
	    (event->count > FLOOD && event->count % SAMPLE && !is_port_event(line)))
		return;
	mori_job_read_where(events->reader, text, line);
	/* A host's first line may not name the NIC that its next one does. */
	if (event->count == 1 ||
	    (*line->nic && !*event->first.nic && !strcmp(line->host, event->first.host))) {
		event->first = *line;
		MORI_COPY_TEXT(event->quote, line->message);
	}
	add_name(event->hosts, line->host);
	add_name(event->nics, line->nic);
	add_name(event->peers, line->peer);
	if (is_port_event(line))
		follow_port(events->ports, line);
	else
		remember(events, text, event);
}

static void set_if_given(json_t *out, enum mori_fact fact, const char *text)
{
	if (*text)
		mori_fact_set_text(out, fact, text);
}

/* Takes @set. */
static void list_names(json_t *out, enum mori_fact fact, json_t *set)
{
	json_t *list = json_object_size(set) ? mori_fact_set(out, fact, json_array()) : NULL,
	       *value;
	const char *name;

	json_object_foreach(set, name, value)
		json_array_append_new(list, mori_json_new_text(name));
	json_decref(set);
}

static void describe_ports(json_t *ports, json_t *out)
{
	const char *key;
	json_t *changes;
	long most = 0;
	bool down = false;

	json_object_foreach(ports, key, changes) {
		most = MAX(most, json_integer_value(changes));
		down |= json_integer_value(changes) % 2;
	}
	mori_fact_set_int(out, EVENT_FALLS, (most + 1) / 2);
	mori_fact_set_bool(out, EVENT_RECOVERED, !down);
}

static void describe_event(struct event *event, json_t *out)
{
	const struct mori_job_line *first = &event->first;

	mori_fact_set_text(out, EVENT_ID, first->wording->event);
	mori_fact_set_int(out, EVENT_COUNT, event->count);
	if (first->wording->detail != MORI_JOB_CONTEXT)
		mori_fact_set_text(out, EVENT_LINE, mori_trim(event->quote));
	if (first->code != MORI_JOB_NO_CODE)
		mori_fact_set_int(out, EVENT_CODE, first->code);
	if (first->size)
		mori_fact_set_int(out, EVENT_SIZE, first->size);
	if (first->retried)
		mori_fact_set_bool(out, EVENT_RETRIED, true);
	set_if_given(out, EVENT_LIBRARY, first->library ? first->library->name : "");
	set_if_given(out, EVENT_NAME, first->name);
	set_if_given(out, EVENT_HOST, first->host);
	set_if_given(out, EVENT_DEVICE, first->nic);
	set_if_given(out, EVENT_PEER, first->peer);
	set_if_given(out, EVENT_GID, first->gid);
	set_if_given(out, EVENT_PEER_GID, first->peer_gid);
	list_names(out, EVENT_HOSTS, event->hosts);
	list_names(out, EVENT_DEVICES, event->nics);
	list_names(out, EVENT_PEERS, event->peers);
}

void mori_job_events_finish(struct mori_job_events *events, json_t *out)
{
	for (size_t i = 0; i < events->count; i++) {
		json_t *event = mori_json_append_object(out);

		describe_event(events->all[i], event);
		if (is_async(&events->all[i]->first, IBV_EVENT_PORT_ERR))
			describe_ports(events->ports, event);
		free(events->all[i]);
	}
	mori_job_reader_free(events->reader);
	json_decref(events->ports);
	free(events->all);
	free(events);
}
