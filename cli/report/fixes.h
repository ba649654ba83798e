/* The fixes of folded findings. Those that differ in one name are given once. */
#ifndef MORI_REPORT_FIXES_H
#define MORI_REPORT_FIXES_H

#include "cli/report/fold.h"

/** mori_fold_fixes() - new array: each fix's "text", and the "others" that it is repeated for */
json_t *mori_fold_fixes(const struct mori_fold *folds, int count);

/** mori_print_fixes() - print them as text, each after @label */
void mori_print_fixes(struct mori_page *page, const char *label, const struct mori_fold *folds,
		      int count);

#endif
