/* Prometheus' text format. */
#ifndef MORI_REPORT_METRICS_H
#define MORI_REPORT_METRICS_H

#include "cli/report/report.h"

/** mori_label_add() - add NAME="VALUE" to the list in @labels; a NULL @value is empty */
void mori_label_add(struct mori_text *labels, const char *name, const char *value);

/** mori_sample_add() - add to the object @samples; of two with the same @labels, the higher stays
 */
void mori_sample_add(json_t *samples, const char *labels, double value);

/** mori_metric_print() - print @samples, if any, and empty it; a @name in _total is a counter */
void mori_metric_print(struct mori_page *page, const char *name, const char *help, json_t *samples);

/* What the nodes' facts say of their NICs, ports, modules and GPUs. */
mori_printer mori_print_device_metrics;

#endif
