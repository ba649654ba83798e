#ifndef MORI_REPORT_LADDER_H
#define MORI_REPORT_LADDER_H

#include "cli/probe/ladder.h"

void mori_ladder_print_steps(FILE *out, bool json);
void mori_ladder_print_result(FILE *out, const struct mori_step_result *result);
/* The counts, the archive's name, and what it holds. */
void mori_ladder_print_summary(FILE *out, const struct mori_ladder *ladder);
void mori_ladder_print_json(FILE *out, const struct mori_ladder *ladder);
/* The archive's own list of contents. */
void mori_ladder_print_readme(FILE *out, const struct mori_ladder *ladder);

#endif
