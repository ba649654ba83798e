/* Whether the failing paths share a leaf switch. docs/cabling.md has the reasoning. */
#ifndef MORI_ANALYSIS_LEAVES_H
#define MORI_ANALYSIS_LEAVES_H

#include "cli/model/run.h"

/* A probed pair of ports. */
struct mori_edge {
	const struct mori_probe *probe; /* the worse direction */
	double badness;			/* 0 if it is good */
};

enum mori_leaf_fault {
	MORI_LEAF_SOUND,
	MORI_LEAF_PORTS,   /* its NICs work with nobody */
	MORI_LEAF_UPLINKS, /* they work only with each other */
	MORI_LEAF_PAIRS,   /* they work with most, and the pairs that fail share only this leaf */
};

/* No probe tells apart the switches that a bond spans, so together they are one leaf. */
struct mori_leaf {
	char *name;
	enum mori_leaf_fault fault;
	struct mori_edge worst;
	int failing, probed; /* its NICs; with MORI_LEAF_PAIRS, @failing counts pairs */
};

struct mori_leaves {
	struct mori_leaf *items;
	int count;
	int *of_port;	/* each mesh port's leaf, or -1 */
	bool *explains; /* for each port, whether its leaf's fault is why it fails */
};

/** mori_leaves_of() - the leaves of @run's probed ports, all sound; release with the next */
struct mori_leaves mori_leaves_of(const struct mori_run *run);
void mori_leaves_free(struct mori_leaves *leaves);

/** mori_leaves_judge() - find the faults of ports and of uplinks, given every edge */
void mori_leaves_judge(struct mori_leaves *leaves, const struct mori_mesh *mesh,
		       const struct mori_edge *edges, int count);

/**
 * mori_leaves_judge_pairs() - find the one leaf that all the bad edges @pairs share
 * Return: its index, or -1.
 */
int mori_leaves_judge_pairs(struct mori_leaves *leaves, const struct mori_mesh *mesh,
			    const struct mori_edge *pairs, int count);

#endif
