#include "cli/rules/siblings.h"

#include <stdlib.h>

/* Pensando's generations share a device id, and differ only in their subsystem. */
static bool is_same_model(const json_t *a, const json_t *b)
{
	return mori_json_is(a, "model", mori_json_text(b, "model", NULL)) &&
	       !strcmp(mori_json_text(a, "subsystem", ""), mori_json_text(b, "subsystem", ""));
}

double mori_best_of_siblings(const struct mori_case *c, const char *path, bool same_model)
{
	const json_t *like = same_model ? c->nic : NULL;
	char *key =
		mori_format("best %s %d %s %s", path, same_model, mori_json_text(like, "model", ""),
			    mori_json_text(like, "subsystem", ""));
	json_t *known = json_object_get(c->memo, key);
	double best = json_real_value(known);

	mori_each(node, known ? NULL : mori_json(c->run->facts, "nodes")) {
		mori_each_fabric_nic(nic, node) {
			if (mori_json_is(nic, "state", "ACTIVE") &&
			    (!same_model || is_same_model(nic, c->nic)))
				best = MAX(best, mori_json_real(nic, path, 0));
		}
	}
	mori_json_set_real(c->memo, key, best);
	free(key);
	return best;
}

double mori_median_of_others(const struct mori_case *c, const char *path)
{
	double *values = mori_alloc(json_array_size(mori_json(c->node, "nics")), sizeof(*values));
	size_t count = 0;
	double median;

	mori_each_fabric_nic(nic, c->node)
		if (nic != c->nic && mori_json_real(nic, path, -1) >= 0)
			values[count++] = mori_json_real(nic, path, 0);
	median = count ? mori_median(values, count) : -1;
	free(values);
	return median;
}

json_t *mori_most_common(json_t *values, size_t *count)
{
	json_t *best = NULL;

	*count = 0;
	mori_each(value, values) {
		size_t equal = 0;

		if (2 * *count > json_array_size(values))
			break;
		mori_each(other, values)
			equal += json_equal(value, other);
		if (equal > *count) {
			best = value;
			*count = equal;
		}
	}
	return best;
}
