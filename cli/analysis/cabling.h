/* The cabling map: for each node and rail, the switch and port that LLDP names. */
#ifndef MORI_ANALYSIS_CABLING_H
#define MORI_ANALYSIS_CABLING_H

#include "cli/model/run.h"

/* A NIC has a cable for each physical interface on which a switch was heard. */
struct mori_cable {
	int node, rail; /* its rail is the NIC's position among the node's fabric NICs */
	json_t *nic;	/* borrowed from the run, as is @netdev */
	const char *netdev;
	int leaf; /* index into the map's switches */
	char *port;
	bool bonded;   /* the NIC has several interfaces */
	bool complete; /* a switch was heard on each of them */
};

/* The names of switches and ports have no character that a shell or a page would act on. */
struct mori_cabling {
	struct mori_cable *cables; /* by node, then by rail */
	int *first_cable;	   /* of each node, and of one past the last */
	char **switches;	   /* their names, with the chassis id where two share one */
	int cable_count, switch_count, node_count, rail_count;
};

/** mori_cabling_of() - empty if LLDP named no switch; release with mori_cabling_free() */
struct mori_cabling mori_cabling_of(const struct mori_run *run);
void mori_cabling_free(struct mori_cabling *cabling);

#define MORI_AUTO_CABLING __attribute__((cleanup(mori_cabling_free)))

/* Loops over the cables of the node with the index @node. */
#define mori_each_cable(cable, cabling, node)                                                      \
	for (const struct mori_cable *(cable) = (cabling)->cables + (cabling)->first_cable[node];  \
	     (cable) < (cabling)->cables + (cabling)->first_cable[(node) + 1]; (cable)++)

/** mori_cable_describe() - add to the list in @text "SWITCH PORT", and in a bond "for NETDEV" */
void mori_cable_describe(const struct mori_cabling *cabling, const struct mori_cable *cable,
			 struct mori_text *text);

#endif
