#include "cli/report/fixes.h"

#include "cli/rules/switch_fixes.h"

#define WORD_ENDS " ,;"
#define MAX_PLACES 16

/* Sets @start and @end around the one word of @fix that @other has differently. */
static bool find_odd_word(const char *fix, const char *other, size_t *start, size_t *end)
{
	size_t at = 0;

	for (*start = 0; fix[at] && fix[at] == other[at]; at++)
		*start = fix[at] == ' ' ? at + 1 : *start;
	*end = *start + strcspn(fix + *start, WORD_ENDS);
	return !strcmp(fix + *end, other + *start + strcspn(other + *start, WORD_ENDS));
}

/* Fixes are joined only if they differ in a name, not in a number or a setting. */
static bool join_last(json_t *fixes, const char *fix)
{
	json_t *last = json_array_get(fixes, json_array_size(fixes) - 1);
	size_t start, end;

	if (!last || !find_odd_word(fix, mori_json_text(last, "text", ""), &start, &end) ||
	    mori_json_int(last, "place", (long)start) != (long)start ||
	    start + strspn(fix + start, "0123456789") == end ||
	    memchr(fix + start, '=', end - start))
		return false;
	mori_json_set_int(last, "place", (long)start);
	json_array_append_new(mori_json(last, "others"), json_stringn(fix + start, end - start));
	return true;
}

static void add_fix(json_t *fixes, const char *text)
{
	json_array_append_new(fixes,
			      json_pack("{sos[]}", "text", mori_json_new_text(text), "others"));
}

static const char *switch_port_in(const struct mori_finding *finding)
{
	return finding->fix ? strstr(finding->fix, MORI_SWITCH_PORT_MARK) : NULL;
}

/* Each NIC's switch port would keep its fix apart from the others, so several get one list. */
static bool list_switch_ports(const struct mori_fold *folds, int count, struct mori_text *list)
{
	int places = 0;

	for (const struct mori_fold *fold = folds; fold < folds + count; fold++) {
		for (int i = 0; i < fold->count; i++) {
			const struct mori_finding *finding = fold->members[i];
			const char *mark = switch_port_in(finding);

			if (mark && places++ < MAX_PLACES)
				mori_text_add(list, "%s %s%s%s on %s",
					      places > 1 ? ";" : "switch ports:", finding->node,
					      finding->device ? " " : "",
					      finding->device ? finding->device : "",
					      mark + strlen(MORI_SWITCH_PORT_MARK));
		}
	}
	if (places > MAX_PLACES)
		mori_text_add(list, "; and %d more, which --json lists", places - MAX_PLACES);
	return places > 1;
}

json_t *mori_fold_fixes(const struct mori_fold *folds, int count)
{
	json_t *fixes = json_array();
	MORI_AUTO_JSON json_t *seen = json_object();
	MORI_AUTO_TEXT struct mori_text ports = { 0 };
	bool listed = list_switch_ports(folds, count, &ports);

	for (const struct mori_fold *fold = folds; fold < folds + count; fold++) {
		for (int i = 0; i < fold->count; i++) {
			const char *whole = fold->members[i]->fix;
			const char *mark = listed ? switch_port_in(fold->members[i]) : NULL;
			MORI_AUTO_FREE char *fix =
				whole ? mori_format("%.*s", mark ? (int)(mark - whole) : INT_MAX,
						    whole)
				      : NULL;

			if (!fix || json_object_get(seen, fix))
				continue;
			json_object_set_new(seen, fix, json_true());
			if (!join_last(fixes, fix))
				add_fix(fixes, fix);
		}
	}
	if (listed)
		add_fix(fixes, ports.data);
	return fixes;
}

/* A fix stays on one line, so that its command can be pasted. */
void mori_print_fixes(struct mori_page *page, const char *label, const struct mori_fold *folds,
		      int count)
{
	MORI_AUTO_JSON json_t *fixes = mori_fold_fixes(folds, count);

	mori_each(fix, fixes) {
		MORI_AUTO_TEXT struct mori_text others = { 0 };

		fprintf(page->out, "%s%s\n", label, mori_json_text(fix, "text", ""));
		mori_json_join(&others, ", ", mori_json(fix, "others"));
		if (others.length)
			mori_page_wrap(page, fprintf(page->out, "%*s", (int)strlen(label), ""),
				       "likewise for %s", others.data);
	}
}
