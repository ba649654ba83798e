/*
 * From good and bad pairs of NICs to the parts that are at fault. docs/check.md has the reasoning.
 */
#ifndef MORI_ANALYSIS_BLAME_H
#define MORI_ANALYSIS_BLAME_H

#include "cli/analysis/leaves.h"
#include "cli/analysis/speed.h"

enum mori_question {
	MORI_ASK_PATH, /* do packets of every size arrive? */
	MORI_ASK_DATA, /* are the bytes right? */
	MORI_ASK_LOAD, /* does it hold while it is timed? */
	MORI_ASK_BANDWIDTH,
	MORI_ASK_LATENCY,
};

struct mori_inquiry {
	enum mori_question question;
	bool gpu;
	bool local; /* within each node, where a missing path counts only on a full fabric */
};

enum mori_culprit {
	MORI_CULPRIT_ALL,
	MORI_CULPRIT_LEAF,
	MORI_CULPRIT_RAIL, /* one position, on most nodes */
	MORI_CULPRIT_NODE,
	MORI_CULPRIT_NIC,
	MORI_CULPRIT_ON_LEAF,	 /* the NIC fails because its leaf does */
	MORI_CULPRIT_EITHER_END, /* this NIC or its partner; no probe shows which */
	MORI_CULPRIT_SPLIT,	 /* the NIC is in a group that is cut off from the rest */
	MORI_CULPRIT_PAIR,	 /* both ends work with others */
};

extern const char *const mori_culprit_names[];

struct mori_fabric_fault {
	enum mori_culprit culprit;
	int port;			/* the one to blame, or one of them */
	const struct mori_probe *worst; /* of its bad probes */
	int size;			/* nodes on the rail or in the group */
	int leaf;			/* the leaf that is to blame for it, or -1 */
};

struct mori_tally {
	int good, bad; /* pairs that the port is in */
	int measured;  /* the good pairs that had to exceed a fixed bandwidth */
};

struct mori_blame {
	struct mori_thresholds thresholds;
	struct mori_tally *tallies;	  /* for each port */
	struct mori_fabric_fault *faults; /* ALL, LEAF and RAIL first, then by port */
	int fault_count;
	struct mori_leaves leaves;
};

/** mori_blame() - release with mori_blame_free() */
struct mori_blame mori_blame(const struct mori_run *run, struct mori_inquiry inquiry);
void mori_blame_free(struct mori_blame *blame);

enum mori_standing {
	MORI_STANDING_GOOD,
	MORI_STANDING_SUSPECT,
	MORI_STANDING_UNDECIDED, /* it has met nobody who could clear it */
};

/** mori_standings() - new array: where each agent stands, for choosing retests */
enum mori_standing *mori_standings(const struct mori_run *run);

#endif
