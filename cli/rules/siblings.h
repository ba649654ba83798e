/* Comparing a NIC with its siblings. */
#ifndef MORI_RULES_SIBLINGS_H
#define MORI_RULES_SIBLINGS_H

#include "cli/rules/rules.h"

/**
 * mori_best_of_siblings() - the highest @fact among the run's active fabric NICs
 * @same_model: look only at NICs of the case's model
 */
double mori_best_of_siblings(const struct mori_case *c, enum mori_fact fact, bool same_model);

/* A number that is derived from a NIC's facts; negative if there is none. */
typedef double mori_nic_figure(const json_t *nic, enum mori_fact fact);

/** mori_median_of_others() - of @figure over the node's other fabric NICs; -1 if none has one */
double mori_median_of_others(const struct mori_case *c, mori_nic_figure *figure,
			     enum mori_fact fact);

/**
 * mori_most_common() - the value that most elements of @values equal; the earlier one on a tie
 * @count: set to how many do
 */
json_t *mori_most_common(json_t *values, size_t *count);

#endif
