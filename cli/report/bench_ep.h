/* What `mori bench-ep` prints. A report is JSON, so that rank 0 can send it from any node. */
#ifndef MORI_REPORT_BENCH_EP_H
#define MORI_REPORT_BENCH_EP_H

#include "bench/ep/bench.h"
#include "common/json.h"

/** mori_ep_report() - a new object: what --json prints, and under "text" what only the text has */
json_t *mori_ep_report(const struct mori_ep_bench *bench, const struct mori_ep_outcome *outcome);

/**
 * mori_ep_print_event() - print @report: as a "plan" before the run, or as its "result"
 * @host: the node that sent it, which goes before each line on stderr; or NULL
 */
void mori_ep_print_event(const char *type, json_t *report, bool json, const char *host);

/* Each is in the order of its enum, and ends with NULL. */
extern const char *const mori_ep_pattern_names[];
extern const char *const mori_ep_wire_names[];
extern const char *const mori_ep_command_names[];
extern const char *const mori_ep_mode_names[];
extern const char *const mori_ep_path_names[];
extern const char *const mori_ep_layout_names[];
extern const char *const mori_ep_quant_names[];
extern const char *const mori_ep_scale_format_names[];
extern const char *const mori_ep_scale_layout_names[];

#endif
