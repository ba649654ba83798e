/* Starting the agents of a check, reading their facts, and opening their ports. */
#ifndef MORI_PROBE_GATHER_H
#define MORI_PROBE_GATHER_H

#include "cli/collect/node.h"
#include "cli/probe/survey.h"

struct mori_gathering {
	const char *const *destinations;
	struct mori_peer **joined; /* a launcher's other ranks, in place of destinations; or NULL */
	int destination_count;
	bool only_listed; /* this node is checked only if it is a destination */
	struct mori_reach reach;
	const char *devices;
	const char *root; /* --root, which is a folder on each node; or NULL */
	bool live;
	bool reads_only;     /* no probes follow, so a lone peer needs no partner */
	double read_seconds; /* the longest that a node may take over its facts; 0 for the default
			      */
	double lldp_seconds;
	bool tcp, force, no_gpu_memory;
	json_t *duplicates; /* by address, why a NIC that has it is not probed; may be NULL */
};

/** mori_gather_facts() - start the agents; returns how many members @survey has got */
int mori_gather_facts(const struct mori_gathering *gathering, struct mori_survey *survey);

/** mori_gather_ports() - open every member's ports, and add them to the mesh */
void mori_gather_ports(const struct mori_gathering *gathering, struct mori_survey *survey,
		       int count);

/**
 * mori_gather_watch() - mori_counters_watch() on every member, over the same @seconds
 * @own: for this node, if it is a member
 */
void mori_gather_watch(struct mori_survey *survey, int count, const struct mori_node_options *own,
		       double seconds);

/** mori_gather_end() - note the lost nodes in the run, and close the agents */
void mori_gather_end(struct mori_survey *survey, int count);

#endif
