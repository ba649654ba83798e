/* Which of a run's nodes are fit for a job. */
#ifndef MORI_REPORT_HEALTH_H
#define MORI_REPORT_HEALTH_H

#include "cli/report/report.h"

/* From best to worst. */
enum mori_health {
	MORI_HEALTHY,
	MORI_UNTESTED, /* no fault was found, but some NIC was not timed against another node */
	MORI_UNFIT,    /* it failed, is slow or was lost */
};

/** mori_nodes_in_health() - new array: the names of those nodes, as they were reached */
json_t *mori_nodes_in_health(const struct mori_report *report, enum mori_health health);

mori_printer mori_print_healthy;

#endif
