/* What the probes measured for each NIC by itself, for reports on many nodes. */
#ifndef MORI_REPORT_RAILS_H
#define MORI_REPORT_RAILS_H

#include "cli/report/report.h"

/* With its best partner, so that a bad partner does not show here. A figure is 0 if not timed. */
struct mori_port_figures {
	double gbps, gpu_gbps; /* the slower of sending and receiving */
	double usec;
};

/** mori_port_figures() - new array, for each port of @mesh */
struct mori_port_figures *mori_port_figures(const struct mori_mesh *mesh);

/* One position among the nodes' NICs. */
struct mori_rail_summary {
	const char *name; /* on the first node that has it; NULL past the last rail */
	int timed;
	double median_gbps, median_usec;
	int slowest; /* port; -1 if none was timed */
};

struct mori_rail_summary mori_rail_summary(const struct mori_mesh *mesh,
					   const struct mori_port_figures *figures, int position);

mori_printer mori_print_fleet_rails;

#endif
