#include "cli/report/metrics.h"

void mori_label_add(struct mori_text *labels, const char *name, const char *value)
{
	mori_text_item(labels, ",", "%s=\"", name);
	for (; value && *value; value++) {
		if (*value == '"' || *value == '\\')
			mori_text_add(labels, "\\");
		mori_text_append(labels, value, 1);
	}
	mori_text_add(labels, "\"");
}

/* One repeated series makes Prometheus refuse it, or the whole file. */
void mori_sample_add(json_t *samples, const char *labels, double value)
{
	json_t *earlier = json_object_get(samples, labels);

	if (!earlier || value > json_real_value(earlier))
		json_object_set_new(samples, labels, json_real(value));
}

void mori_metric_print(struct mori_page *page, const char *name, const char *help, json_t *samples)
{
	const char *labels;
	json_t *value;

	if (json_object_size(samples))
		fprintf(page->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name,
			mori_same(strrchr(name, '_'), "_total") ? "counter" : "gauge");
	json_object_foreach(samples, labels, value)
		fprintf(page->out, *labels ? "%s{%s} %.15g\n" : "%s%s %.15g\n", name, labels,
			json_number_value(value));
	json_object_clear(samples);
}
