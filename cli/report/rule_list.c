#include "cli/report/diagnosis.h"

#define ID_WIDTH 22

static json_t *list_rules(const struct mori_rule_filter *filter)
{
	json_t *rules = json_array();

	for (const struct mori_rule_table *table = mori_rule_tables; table->rules; table++)
		for (const struct mori_rule *rule = table->rules; rule->id; rule++)
			if ((!filter->only || mori_rule_matches(rule->id, filter->only)) &&
			    !mori_rule_matches(rule->id, filter->skip))
				json_array_append_new(rules, json_pack("{ssss?ss?}", "rule",
								       rule->id, "why", rule->why,
								       "fix", rule->fix));
	return rules;
}

void mori_print_rules(struct mori_page *page, const struct mori_report *report)
{
	MORI_AUTO_JSON json_t *rules = list_rules(report->filter);

	mori_each(rule, rules) {
		int column =
			fprintf(page->out, "%-*s ", ID_WIDTH, mori_json_text(rule, "rule", ""));

		mori_page_wrap(page, column, "%s", mori_json_text(rule, "why", ""));
	}
}

void mori_print_rules_json(struct mori_page *page, const struct mori_report *report)
{
	mori_page_json(page, json_pack("{siso}", "schema", 1, "rules", list_rules(report->filter)));
}
