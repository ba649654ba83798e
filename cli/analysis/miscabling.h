/* Which cables go to another rail's switch. No plan is given, so the nodes on each switch vote. */
#ifndef MORI_ANALYSIS_MISCABLING_H
#define MORI_ANALYSIS_MISCABLING_H

#include "cli/analysis/cabling.h"

enum mori_placing {
	MORI_PLACING_UNLIKE, /* its node has another number of NICs than most, or is a twin */
	MORI_PLACING_ALONE,  /* no other node is on its switch */
	MORI_PLACING_USUAL,
	MORI_PLACING_UNCLEAR,
	MORI_PLACING_TIE, /* its node, or as many others, have cables swapped */
	MORI_PLACING_STRAY,
};

struct mori_placement {
	enum mori_placing placing;
	/* Of the nodes on its switch, how many have its rail there, and how many elsewhere. */
	int with, against;
	const struct mori_cable *usual; /* the first of a NIC of those others; or NULL */
	uint64_t owners;		/* the rails that most of those nodes have on that switch */
};

/**
 * mori_place_cables() - new array: a placement for each cable
 * @by_rail: set to whether most cables follow the rails. If not, none is a tie or a stray.
 */
struct mori_placement *mori_place_cables(const struct mori_run *run,
					 const struct mori_cabling *cabling, bool *by_rail);

#endif
