/* Explaining a job's log: which of its errors came first, and which only follow from that. */
#include "cli/collect/job_events.h"
#include "cli/collect/job_libraries.h"
#include "cli/rules/job_causes.h"
#include "cli/rules/log.h"

/* Rules about one machine's state, which says nothing of another host. The rest are settings. */
#define OWN_STATE                                                                                  \
	"kernel,pcie.present,nic.port,nic.driver,nic.device,nic.gid,nic.address,nic.flaps,nic.errors"
/* This many errors at one NIC or peer are no coincidence. */
#define MANY 10
#define MAX_JOINED 4

/* The events that one row of the causes explains. */
struct group {
	const struct mori_job_cause *cause;
	const json_t *first;			 /* or the same host's first that names a NIC */
	json_t *hosts, *devices, *peers, *names; /* sets, whose values are the events' strings */
	long count;
	bool folded;
};

struct groups {
	struct group *items;
	int count;
	unsigned int signs;		   /* of the whole log */
	const struct mori_job_cause *echo; /* the first, which shows that the job failed */
};

static void add_name(json_t *set, json_t *name)
{
	if (json_is_string(name) && json_object_size(set) < MORI_JOB_MAX_NAMES)
		json_object_set(set, json_string_value(name), name);
}

static void add_all(json_t *set, const json_t *event, enum mori_fact first, enum mori_fact list)
{
	add_name(set, mori_fact(event, first));
	mori_each_fact(name, event, list)
		add_name(set, name);
}

static void add_event(struct groups *groups, const struct mori_job_cause *cause,
		      const json_t *event)
{
	struct group *group = groups->items;

	while (group < groups->items + groups->count && group->cause != cause)
		group++;
	if (group == groups->items + groups->count) {
		*group = (struct group){ cause,		event,	       json_object(),
					 json_object(), json_object(), json_object() };
		groups->count++;
		if (!groups->echo && cause->role == MORI_JOB_ECHO)
			groups->echo = cause;
	}
	if (!mori_fact(group->first, EVENT_DEVICE) && mori_fact(event, EVENT_DEVICE) &&
	    mori_same_or_null(mori_fact_text(group->first, EVENT_HOST, NULL),
			      mori_fact_text(event, EVENT_HOST, NULL)))
		group->first = event;
	group->count += MAX(MIN(mori_fact_int(event, EVENT_COUNT, 1), INT_MAX), 1);
	add_all(group->hosts, event, EVENT_HOST, EVENT_HOSTS);
	add_all(group->devices, event, EVENT_DEVICE, EVENT_DEVICES);
	add_all(group->peers, event, EVENT_PEER, EVENT_PEERS);
	add_name(group->names, mori_fact(event, EVENT_NAME));
}

/* Events stand in order of first appearance, and so do the groups. */
static struct groups group_events(const json_t *node)
{
	json_t *events = mori_fact(mori_fact(node, NODE_LOG), LOG_EVENTS);
	struct groups groups = { mori_alloc(json_array_size(events) + 1, sizeof(struct group)),
				 .signs = mori_job_log_signs(node) };

	mori_each(event, events) {
		const struct mori_job_cause *cause =
			mori_job_knows_event(event)
				? mori_job_cause_of(
					  event, groups.signs | mori_job_event_signs(node, event))
				: NULL;

		if (cause && cause->status != MORI_SKIP)
			add_event(&groups, cause, event);
	}
	return groups;
}

static bool is_failure(const struct group *group, enum mori_job_role role)
{
	return group->cause->role == role && group->cause->status == MORI_FAIL;
}

/* Between hosts, the order of lines says little: logs are buffered, or joined one after another. */
static bool explains(const struct group *cause, const struct group *effect)
{
	const char *host = mori_fact_text(cause->first, EVENT_HOST, NULL);
	const char *other = mori_fact_text(effect->first, EVENT_HOST, NULL);

	if (effect->cause->role != MORI_JOB_EFFECT)
		return false;
	if (is_failure(cause, MORI_JOB_EFFECT))
		return cause < effect || effect->cause->status < MORI_FAIL;
	return is_failure(cause, MORI_JOB_CAUSE) &&
	       (cause < effect || effect->cause->status < MORI_FAIL ||
		(host && other && strcmp(host, other)));
}

static bool is_suspect(const struct groups *groups, const struct group *group)
{
	return group->cause->role == MORI_JOB_SUSPECT ||
	       (group->cause->role == MORI_JOB_NET_SUSPECT && !(groups->signs & MORI_JOB_ONE_NODE));
}

/* Of the groups that are not folded, the earliest of the highest merit leads. */
static int merit(const struct groups *groups, const struct group *group)
{
	const struct mori_job_cause *cause = group->cause;

	/* PyTorch prints its general error before the library's own. */
	if (cause->role == MORI_JOB_ECHO)
		return mori_list_has("job-error,job-gpu-error", cause->event) ? 1 : 2;
	if (cause->status == MORI_FAIL)
		return 5;
	if (groups->echo && is_suspect(groups, group))
		return cause->status == MORI_WARN ? 4 : 3;
	return 0;
}

/* Returns NULL if the job did not fail, for all that the log shows. */
static struct group *fold_groups(const struct groups *groups)
{
	struct group *end = groups->items + groups->count, *lead = NULL;

	for (struct group *group = groups->items; group < end; group++)
		for (const struct group *cause = groups->items; cause < end; cause++)
			group->folded |= explains(cause, group);
	for (struct group *group = groups->items; group < end; group++)
		if (!group->folded && merit(groups, group) > (lead ? merit(groups, lead) : 0))
			lead = group;
	for (struct group *group = groups->items; group < end; group++)
		group->folded |= group != lead && group->cause->role == MORI_JOB_ECHO;
	return lead;
}

/* The snapshot of the log's own host, if the run has it; otherwise the node that has the log. */
static const json_t *find_host_node(const struct mori_case *c, const char *host)
{
	mori_each_node(node, c->run)
		if (mori_job_log_is_of(node, host))
			return node;
	return c->node;
}

/* An alarm of the node that is one of the cause's reasons, or NULL. */
static const struct mori_finding *find_evidence(const struct mori_case *c,
						const struct group *group, const json_t *host_node)
{
	const char *host = mori_fact_text(group->first, EVENT_HOST, NULL);
	const char *device = mori_fact_text(group->first, EVENT_DEVICE, NULL);
	const struct mori_finding *best = NULL;

	for (int i = 0; group->cause->rules && i < c->first; i++) {
		const struct mori_finding *finding = &c->findings->items[i];
		bool same_nic = mori_same(finding->device, device);

		if (finding->status < MORI_WARN ||
		    !mori_fact_is(host_node, NODE_NAME, finding->node) ||
		    !mori_rule_matches(finding->rule->id, group->cause->rules) ||
		    (device && finding->device && !same_nic &&
		     mori_log_find_nic(host_node, finding->device)))
			continue;
		if (mori_rule_matches(finding->rule->id, OWN_STATE) &&
		    !(host ? mori_job_log_is_of(host_node, host) : same_nic))
			continue;
		if (!best || finding->status > best->status)
			best = finding;
	}
	return best;
}

static void add_size(struct mori_text *text, const char *lead, json_t *set, const char *noun)
{
	size_t size = json_object_size(set);

	if (size > 1)
		mori_text_add(text, "%s%zu%s %s", lead, size,
			      size < MORI_JOB_MAX_NAMES ? "" : " or more", noun);
}

static void add_place(struct mori_text *text, const struct group *group)
{
	const char *host = mori_fact_text(group->first, EVENT_HOST, NULL);
	const char *device = mori_fact_text(group->first, EVENT_DEVICE, NULL);
	bool spread = json_object_size(group->hosts) > 1 || json_object_size(group->devices) > 1;

	/* A single NIC is the finding's device. */
	if (!spread)
		device = NULL;
	if (host || device)
		mori_text_add(text, "%s %s%s%s: ", spread ? "first on" : "on", host ? host : "",
			      host && device ? " " : "", device ? device : "");
}

static void add_particulars(struct mori_text *text, const struct group *group)
{
	const char *id = group->cause->event, *name;
	long code = mori_fact_int(group->first, EVENT_CODE, MORI_JOB_NO_CODE);
	MORI_AUTO_TEXT struct mori_text list = { 0 };
	json_t *value;

	if (!strcmp(id, "job-call"))
		mori_text_add(&list, "%s", mori_fact_text(group->first, EVENT_NAME, ""));
	else
		json_object_foreach(group->names, name, value)
			mori_text_item(&list, ", ", "%s", name);
	if (code > 0 && mori_list_has("job-call,job-connect", id))
		mori_text_item(&list, ", ", "errno %ld", code);
	else if (code > 0 && !strcmp(id, "job-completion"))
		mori_text_item(&list, ", ", "status %ld", code);
	if (mori_fact_text(group->first, EVENT_PEER, NULL))
		mori_text_item(&list, ", ", "peer %s",
			       mori_fact_text(group->first, EVENT_PEER, ""));
	mori_text_item(&list, "; ", group->count == 1 ? "once" : "%ld times", group->count);
	add_size(&list, ", on ", group->hosts, "hosts");
	add_size(&list, ", on ", group->devices, "NICs");
	add_size(&list, ", with ", group->peers, "peers");
	if (json_object_size(group->peers) == 1 && json_object_size(group->hosts) > 1)
		mori_text_add(&list, ", always with that peer");
	else if (json_object_size(group->devices) == 1 && json_object_size(group->hosts) < 2 &&
		 (json_object_size(group->peers) > 1 || group->count >= MANY))
		mori_text_add(&list, ", always on this NIC");
	mori_text_add(text, " (%s)", list.data);
}

static void add_followers(struct mori_text *text, const struct groups *groups)
{
	json_t *counts = json_object(), *count;
	const char *separator = "; these only follow from it: ", *brief;

	for (const struct group *group = groups->items; group < groups->items + groups->count;
	     group++)
		if (group->folded)
			mori_json_set_int(counts, group->cause->brief,
					  mori_json_int(counts, group->cause->brief, 0) +
						  group->count);
	json_object_foreach(counts, brief, count) {
		mori_text_add(text, "%s%s (%lld)", separator, brief, json_integer_value(count));
		separator = ", ";
	}
	json_decref(counts);
}

/* Where the log has no known cause, a complaint of an unknown wording may be it. */
static void add_remark(struct mori_text *text, const struct groups *groups)
{
	for (const struct group *group = groups->items; group < groups->items + groups->count;
	     group++)
		if (!strcmp(group->cause->event, "job-remark"))
			mori_text_add(text,
				      "; the first complaint that mori does not know is: \"%s\"",
				      mori_fact_text(group->first, EVENT_LINE, ""));
}

/* Adds the reason to @message. Returns the fix, as new text, or NULL. */
static char *add_reason(struct mori_text *message, const struct mori_case *c,
			const struct group *group)
{
	const char *host = mori_fact_text(group->first, EVENT_HOST, NULL), *fix;
	const json_t *host_node = find_host_node(c, host);
	const struct mori_finding *evidence = find_evidence(c, group, host_node);
	bool elsewhere = host && !mori_job_log_is_of(host_node, host);

	if (!evidence) {
		if (group->cause->reasons)
			mori_text_add(message, "; %s", group->cause->reasons);
		return group->cause->fix
			       ? mori_job_fill_in(group->cause->fix,
						  mori_fact_text(group->first, EVENT_LIBRARY, NULL))
			       : NULL;
	}
	mori_text_add(message, "; the likely reason%s is on %s (%s): %s%s%s",
		      elsewhere ? ", if that host is set up alike," : "",
		      mori_fact_text(host_node, NODE_NAME, "?"), evidence->rule->id,
		      evidence->device ? evidence->device : "", evidence->device ? ": " : "",
		      evidence->message);
	fix = evidence->fix ? evidence->fix : evidence->rule->fix;
	return mori_format("%s%s",
			   elsewhere ? "run 'mori diagnose' on that host; if it agrees, " : "",
			   fix ? fix : "mend that first");
}

/* A rule has one finding for each device, so several groups' reports on a device are joined. */
struct report {
	const char *device;
	enum mori_severity status;
	struct mori_text message, fix;
	int groups;
};

struct reports {
	struct report *items;
	int count;
};

static void report_at(struct reports *reports, const char *device, enum mori_severity status,
		      const char *message, const char *fix)
{
	struct report *report;
	int at = 0;

	while (at < reports->count && !mori_same_or_null(reports->items[at].device, device))
		at++;
	if (at == reports->count) {
		reports->items = mori_grow(reports->items, reports->count++, sizeof(*report));
		reports->items[at] = (struct report){ device };
	}
	report = &reports->items[at];
	report->status = MAX(report->status, status);
	if (report->groups++ >= MAX_JOINED)
		return;
	mori_text_item(&report->message, "; separately, ", "%s", message);
	if (status >= MORI_UNKNOWN && !strstr(mori_text_get(&report->fix), fix))
		mori_text_item(&report->fix, "; separately, ", "%s", fix);
}

static void report_on_devices(struct reports *reports, const struct group *group,
			      enum mori_severity status, const char *message, const char *fix)
{
	const char *first = mori_fact_text(group->first, EVENT_DEVICE, NULL), *name;
	json_t *device;

	report_at(reports, first, status, message, fix);
	json_object_foreach(group->devices, name, device)
		if (!mori_same(name, first))
			report_at(reports, json_string_value(device), status, message, fix);
}

/* Takes @reports. */
static void make_findings(struct mori_case *c, struct reports *reports)
{
	for (int i = 0; i < reports->count; i++) {
		struct report *report = &reports->items[i];

		if (report->groups > MAX_JOINED)
			mori_text_add(&report->message, "; and %d more",
				      report->groups - MAX_JOINED);
		c->device = report->device;
		mori_find(c, report->status, "%s", report->message.data);
		if (report->fix.length)
			mori_fix(c, "%s", report->fix.data);
		mori_text_free(&report->message);
		mori_text_free(&report->fix);
	}
	free(reports->items);
}

static void report_group(struct reports *reports, const struct mori_case *c,
			 const struct groups *groups, const struct group *group, bool leads)
{
	/* A suspect leads only beside an echo, which shows that the job failed. */
	bool guess = leads && groups->echo && is_suspect(groups, group);
	MORI_AUTO_TEXT struct mori_text message = { 0 };
	MORI_AUTO_FREE char *fix = NULL;

	add_place(&message, group);
	if (guess)
		mori_text_add(&message, "the job failed, and the only lead in its log is this: ");
	mori_text_add(&message, "%s", group->cause->meaning);
	add_particulars(&message, group);
	fix = add_reason(&message, c, group);
	if (guess) {
		MORI_AUTO_FREE char *own = fix;

		fix = mori_format("%s; otherwise, %s", own, groups->echo->fix);
	}
	mori_text_add(&message, ": \"%s\"", mori_fact_text(group->first, EVENT_LINE, ""));
	if (leads && group->cause->role == MORI_JOB_ECHO)
		add_remark(&message, groups);
	if (leads)
		add_followers(&message, groups);
	report_on_devices(reports, group, leads ? MORI_FAIL : group->cause->status, message.data,
			  fix);
}

static void job_log_is_clean(struct mori_case *c)
{
	struct groups groups;
	struct reports reports = { 0 };
	struct group *lead;
	bool alarmed;

	if (!mori_fact_true(mori_fact(c->node, NODE_LOG), LOG_GIVEN) ||
	    !mori_fact_count(mori_fact(c->node, NODE_LOG), LOG_LINES))
		return;
	groups = group_events(c->node);
	lead = fold_groups(&groups);
	if (lead)
		report_group(&reports, c, &groups, lead, true);
	for (struct group *group = groups.items; group < groups.items + groups.count; group++)
		if (group != lead && !group->folded && group->cause->status >= MORI_WARN)
			report_group(&reports, c, &groups, group, false);
	/* Beside an alarm, notes are noise. */
	alarmed = reports.count;
	for (int i = 0; !alarmed && i < groups.count; i++)
		report_group(&reports, c, &groups, &groups.items[i], false);
	make_findings(c, &reports);
	if (!groups.count)
		mori_pass(c, "the log has no such fault");
	for (struct group *group = groups.items; group < groups.items + groups.count; group++) {
		json_decref(group->hosts);
		json_decref(group->devices);
		json_decref(group->peers);
		json_decref(group->names);
	}
	free(groups.items);
}

const struct mori_rule mori_job_log_rules[] = {
	{ "runtime.log", MORI_PER_NODE, job_log_is_clean,
	  "with --log: a failed job's first error has a few known causes, and the rest follow from it",
	  "read the lines around it, and the other ranks' logs" },
	{ 0 },
};
