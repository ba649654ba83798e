/* A made-up cluster of 400 Gb/s rails with known faults, which answers the real survey's probes. */
#ifndef MORI_TESTS_FLEET_WORLD_H
#define MORI_TESTS_FLEET_WORLD_H

#include "cli/probe/survey.h"

#define RAILS 8
#define MAX_FAULTS 10
/* In a cabled world, each pod of this many nodes has a leaf for each rail. */
#define POD 16

enum place {
	NIC,
	NODE,
	PAIR,
	RAIL,
	SPLIT,
	LOST, /* the node's agent dies in its first pair test */
	LEAF,
	UPLINKS,
	SWAP, /* LLDP has the node's NICs @rail and @rail ^ 1 on each other's leaves */
	PLACE_COUNT
};

struct fault {
	enum place place;
	int node, size; /* the nodes from node on; a pair is of the first two */
	int rail;
	enum mori_outcome outcome; /* MORI_ARRIVED means slow */
	double share;		   /* of the healthy speed, if slow */
	_Atomic bool crossed;
};

struct world {
	uint64_t seed;
	int nodes;
	bool rail_only, cabled;
	struct fault faults[MAX_FAULTS];
	int fault_count;
	_Atomic int *busy;	 /* timed probes under way, for each port */
	_Atomic bool overlapped; /* a NIC was in two of them */
};

extern struct world world;
extern const struct mori_engine world_engine;

/** world_make() - choose the kind of fabric and up to MAX_FAULTS faults, on different nodes */
void world_make(uint64_t seed, int nodes, bool cabled);

bool fault_has_node(const struct fault *fault, int node);

#endif
