/* The events of a Trace Event file, one at a time, so that its size does not matter. */
#ifndef MORI_COLLECT_TRACE_SCAN_H
#define MORI_COLLECT_TRACE_SCAN_H

#include <jansson.h>
#include <stdbool.h>

/* Returns NULL, or what is wrong with the event. */
typedef const char *mori_event_visitor(const json_t *event, void *context);

/** mori_trace_scan() - false, after a complaint that names the place, if it cannot be read */
bool mori_trace_scan(const char *path, mori_event_visitor *visit, void *context);

#endif
