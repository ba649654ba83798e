#ifndef MORI_REPORT_TRACE_H
#define MORI_REPORT_TRACE_H

#include <stdio.h>

#include "cli/collect/trace_summary.h"

void mori_summary_print_text(FILE *out, const struct mori_summary *summary, const char *path);
void mori_summary_print_json(FILE *out, const struct mori_summary *summary, const char *path);

#endif
