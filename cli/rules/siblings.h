/* Comparing a NIC with its siblings. */
#ifndef MORI_RULES_SIBLINGS_H
#define MORI_RULES_SIBLINGS_H

#include "cli/rules/rules.h"

/**
 * mori_best_of_siblings() - the highest number at @path among the run's active fabric NICs
 * @same_model: look only at NICs of the case's model
 */
double mori_best_of_siblings(const struct mori_case *c, const char *path, bool same_model);

/** mori_median_of_others() - of the number at @path on the node's other fabric NICs; -1 if none */
double mori_median_of_others(const struct mori_case *c, const char *path);

/**
 * mori_most_common() - the value that most elements of @values equal; the earlier one on a tie
 * @count: set to how many do
 */
json_t *mori_most_common(json_t *values, size_t *count);

#endif
