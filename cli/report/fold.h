/* Folding findings that say the same of several devices into one line. */
#ifndef MORI_REPORT_FOLD_H
#define MORI_REPORT_FOLD_H

#include "cli/report/report.h"

struct mori_fold {
	const struct mori_finding **members;
	int count;
	char *subject;	    /* such as "node2 ionic_3: " or "16 NICs: "; may be empty */
	const char *reason; /* the end of an unknown's message, which says why; or all of it */
};

struct mori_folds {
	struct mori_fold *items;
	int count;
};

/** mori_add_device_name() - add @finding's device: a GPU with its index and serial number */
void mori_add_device_name(struct mori_text *text, const struct mori_finding *finding);

/** mori_fold() - group the findings that @wanted accepts, in order of first appearance */
struct mori_folds mori_fold(const struct mori_report *report,
			    bool (*wanted)(const struct mori_finding *finding,
					   const void *argument),
			    const void *argument);
void mori_folds_free(struct mori_folds *folds);
#define MORI_AUTO_FOLDS __attribute__((cleanup(mori_folds_free)))

/** mori_folds_share_reason() - whether the same devices went unchecked, and for one reason */
bool mori_folds_share_reason(const struct mori_fold *a, const struct mori_fold *b);

#endif
