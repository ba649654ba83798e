/* The report of diagnose: causes first, then what the node is. */
#ifndef MORI_REPORT_DIAGNOSIS_H
#define MORI_REPORT_DIAGNOSIS_H

#include "cli/report/report.h"

mori_printer mori_print_diagnosis, mori_print_diagnosis_json, mori_print_causes;

/** mori_inventory_make() - new object: what @node is, as the key "inventory" of --json has it */
json_t *mori_inventory_make(const json_t *node);
void mori_inventory_print(struct mori_page *page, const json_t *inventory);

/** mori_inventories_print() - the same in brief for all of @run, once for nodes that are alike */
void mori_inventories_print(struct mori_page *page, const struct mori_run *run);

/** mori_docker_flags() - new text: what 'docker run' needs on @node; NULL if it has no devices */
char *mori_docker_flags(const json_t *node);

/* Every rule that the report's filter lets through, with its reason. Nothing else of it is read. */
mori_printer mori_print_rules, mori_print_rules_json;

/**
 * mori_print_table() - @rows is an array of objects; @columns alternates keys and titles to NULL
 */
void mori_print_table(struct mori_page *page, json_t *rows, const char *const *columns);

/** mori_table_cell() - new text: what a table shows for @row's @key */
char *mori_table_cell(const json_t *row, const char *key);

#endif
