#include "cli/rules/siblings.h"

/* Pensando's generations share a device id, and differ only in their subsystem. */
static bool is_same_model(const json_t *a, const json_t *b)
{
	return mori_fact_same(a, b, DEVICE_MODEL) &&
	       !strcmp(mori_fact_text(a, NIC_SUBSYSTEM, ""), mori_fact_text(b, NIC_SUBSYSTEM, ""));
}

double mori_best_of_siblings(const struct mori_case *c, enum mori_fact fact, bool same_model)
{
	const json_t *like = same_model ? c->nic : NULL;
	MORI_AUTO_FREE char *key = mori_format("best %d %d %s %s", fact, same_model,
					       mori_fact_text(like, DEVICE_MODEL, ""),
					       mori_fact_text(like, NIC_SUBSYSTEM, ""));
	json_t *known = json_object_get(c->memo, key);
	double best = json_real_value(known);

	mori_each(node, known ? NULL : mori_fact(c->run->facts, RUN_NODES)) {
		mori_each_fabric_nic(nic, node) {
			if (mori_fact_is(nic, NIC_STATE, "ACTIVE") &&
			    (!same_model || is_same_model(nic, c->nic)))
				best = MAX(best, mori_fact_real(nic, fact, -1));
		}
	}
	mori_json_set_real(c->memo, key, best);
	return best;
}

double mori_median_of_others(const struct mori_case *c, mori_nic_figure *figure,
			     enum mori_fact fact)
{
	MORI_AUTO_FREE double *values =
		mori_alloc(mori_count_fabric_nics(c->node), sizeof(*values));
	size_t count = 0;

	mori_each_fabric_nic(nic, c->node)
		if (nic != c->nic && figure(nic, fact) >= 0)
			values[count++] = figure(nic, fact);
	return count ? mori_median(values, count) : -1;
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
