/* How fast a pair of NICs must be. */
#ifndef MORI_ANALYSIS_SPEED_H
#define MORI_ANALYSIS_SPEED_H

#include "cli/model/run.h"

struct mori_thresholds {
	double min_gbps, max_usec; /* as the user gave them, or 0 */
	double fleet_share;	   /* see mori_speed_share(); 0 where there is no fleet */
};

struct mori_limit {
	double value; /* 0 if there is none */
	const char *basis;
};

/** mori_thresholds_of() - the user's limits, without a fleet to compare with */
struct mori_thresholds mori_thresholds_of(const struct mori_run *run);

/** mori_link_gbps() - what a PCIe link carries each way, less its line coding; 0 if unknown */
double mori_link_gbps(double gigatransfers, double lanes);

/** mori_allowed_gbps() - what a NIC's port and PCIe path can carry; 0 if unknown */
double mori_allowed_gbps(const json_t *node, const json_t *nic);

/**
 * mori_speed_share() - a bandwidth as a share of its ports' rate, so that models can be compared
 */
double mori_speed_share(const struct mori_mesh *mesh, const struct mori_probe *probe);

/** mori_fleet_share() - the median share of a fleet's rails; 0 if the mesh is no fleet */
double mori_fleet_share(const struct mori_mesh *mesh, bool gpu);

/** mori_speed_limit() - the least Gb/s or the most microseconds for @probe */
struct mori_limit mori_speed_limit(const struct mori_thresholds *thresholds,
				   const struct mori_mesh *mesh, const struct mori_probe *probe);

/** mori_speed_badness() - below 0 if it was not timed, 0 if it is good, and more the worse it is */
double mori_speed_badness(const struct mori_thresholds *thresholds, const struct mori_mesh *mesh,
			  const struct mori_probe *probe);

#endif
