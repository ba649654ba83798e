/* What kind of fabric the paths between nodes form. */
#ifndef MORI_ANALYSIS_SHAPE_H
#define MORI_ANALYSIS_SHAPE_H

#include "cli/model/run.h"

enum mori_shape {
	MORI_SHAPE_FULL,
	MORI_SHAPE_RAIL_ONLY,
	MORI_SHAPE_UNKNOWN,
	MORI_SHAPE_PARTIAL,
	MORI_SHAPE_DEAD,
};

extern const char *const mori_shape_names[];

struct mori_fabric {
	enum mori_shape design; /* what most pairs of nodes show: full, rail-only or unknown */
	enum mori_shape state;	/* partial, if anything is missing from that */
	bool only_rails;	/* nothing shows that there should be paths between rails */
};

struct mori_fabric mori_fabric_read(const struct mori_mesh *mesh);

/** mori_fabric_exports() - add to @env what a job must export to run on this shape */
void mori_fabric_exports(const struct mori_run *run, json_t *env);

#endif
