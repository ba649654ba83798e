/* What a rule calls: pointing its case at a device, and reporting on it. */
#include <limits.h>

#include "cli/rules/rules.h"

#define MAX_JOINED_LENGTH 600

const char *const mori_severity_names[] = { "skip", "pass", "info", "unknown", "warn", "fail" };

static int find_earlier(const struct mori_case *c, const char *node)
{
	for (int i = c->findings->count; i-- > c->first;)
		if (mori_same_or_null(c->findings->items[i].node, node) &&
		    mori_same_or_null(c->findings->items[i].device, c->device))
			return i;
	return -1;
}

static void replace(char **text, char *with)
{
	free(*text);
	*text = with;
}

static void join(char **text, const char *more)
{
	if (!strstr(*text, more) && strlen(*text) < MAX_JOINED_LENGTH)
		replace(text, mori_format("%s; %s", *text, more));
}

void mori_find(struct mori_case *c, enum mori_severity status, const char *format, ...)
{
	char *message = mori_make_printable(MORI_FORMAT_ARGUMENTS(format));
	const char *node = mori_fact_text(c->node, NODE_NAME, NULL);
	struct mori_findings *all = c->findings;
	struct mori_finding *finding;

	c->latest = find_earlier(c, node);
	if (c->latest < 0) {
		all->items = mori_grow(all->items, all->count, sizeof(*all->items));
		c->latest = all->count++;
		all->items[c->latest] =
			(struct mori_finding){ c->rule,	  c->section, status,	  node,
					       c->device, message,    .cause = -1 };
		all->items[c->latest].everywhere =
			c->everywhere && c->node == mori_run_node(c->run, 0) && !c->device;
		return;
	}
	finding = &all->items[c->latest];
	if (status >= finding->status)
		finding->follows = NULL;
	if (status > finding->status) {
		finding->status = status;
		replace(&finding->message, message);
		replace(&finding->fix, NULL);
		finding->causes = NULL;
		return;
	}
	if (status == finding->status)
		join(&finding->message, message);
	else
		c->latest = -1;
	free(message);
}

void mori_fix(struct mori_case *c, const char *format, ...)
{
	char **fix = c->latest < 0 ? NULL : &c->findings->items[c->latest].fix;
	char *text = mori_make_printable(MORI_FORMAT_ARGUMENTS(format));

	if (fix && !*fix) {
		*fix = text;
		return;
	}
	if (fix)
		join(fix, text);
	free(text);
}

const char *mori_shell_word(struct mori_case *c, const char *text)
{
	MORI_AUTO_TEXT struct mori_text word = { 0 };

	mori_text_quote(&word, text);
	json_array_append_new(c->words, mori_json_new_text(mori_text_get(&word)));
	return json_string_value(json_array_get(c->words, json_array_size(c->words) - 1));
}

void mori_note_unread(struct mori_case *c, const json_t *record, enum mori_fact fact)
{
	if (c->latest >= 0)
		c->findings->items[c->latest].needs_root |= mori_fact_needs_root(record, fact);
}

bool mori_known(struct mori_case *c, const json_t *record, enum mori_fact fact, const char *what)
{
	if (mori_fact(record, fact))
		return true;
	mori_unknown(c, "%s is unknown: %s", what, mori_fact_why(record, fact));
	mori_note_unread(c, record, fact);
	return false;
}

bool mori_known_int(struct mori_case *c, const json_t *record, enum mori_fact fact,
		    const char *what, long *value)
{
	*value = mori_fact_int(record, fact, LONG_MIN);
	return *value != LONG_MIN ||
	       mori_known(c, mori_fact(record, fact) ? NULL : record, fact, what);
}

void mori_case_at_nic(struct mori_case *c, json_t *node, json_t *nic)
{
	c->node = node;
	c->nic = nic;
	c->gpu = NULL;
	c->everywhere = false;
	c->device = mori_fact_text(nic, NIC_NAME, NULL);
}

void mori_case_at_port(struct mori_case *c, int port)
{
	mori_case_at_nic(c, mori_port_facts(c->run, port), NULL);
	c->device = c->run->mesh.ports[port].name;
	c->nic = mori_node_nic(c->node, c->device);
}

void mori_case_next(struct mori_case *c)
{
	c->first = c->findings->count;
	c->latest = -1;
}

void mori_name_culprit(struct mori_case *c, const char *culprit)
{
	if (c->latest >= 0)
		c->findings->items[c->latest].culprit = culprit;
}

void mori_limit_causes(struct mori_case *c, const char *patterns)
{
	if (c->latest >= 0)
		c->findings->items[c->latest].causes = patterns;
}
