/* What the probes found: the facts of the fabric. */
#ifndef MORI_MODEL_MESH_H
#define MORI_MODEL_MESH_H

#include "common/json.h"

#define MORI_MAX_PORTS 64 /* on one agent */

/* An agent's NICs. Agent 0 is on this node; with the peer localhost, so is agent 1. */
struct mori_mesh_agent {
	int node; /* index among the run's nodes */
	int first_port, port_count;
	int last_pair_test; /* index, or -1 */
	char *untimed;	    /* why only reachability was tested, or NULL */
	char *gpus_busy;    /* why its GPUs are left alone, or NULL; not kept in a snapshot */
};

/* A NIC, or with TCP an interface. */
struct mori_port {
	int agent;
	char *name, *address, *subnet;
	bool software;
	bool reached;	     /* a probe between it and another agent has arrived */
	double rate_gbps;    /* of its port; 0 if unknown */
	double allowed_gbps; /* by its port and PCIe link; 0 if unknown */
	char *error;	     /* why it was not probed; NULL if it was */
	json_t *counters;    /* how far each rose during the timed probes; NULL if not read */
	json_t *gpu;	/* its GPU's pci, and one of method, error, unknown or skipped; or NULL */
	json_t *incast; /* what was counted while many sent to it; or NULL */
};

enum mori_probe_kind {
	MORI_BANDWIDTH,
	MORI_LATENCY
};

enum mori_outcome {
	MORI_NOT_RUN,
	MORI_ARRIVED,
	MORI_NO_PATH,
	MORI_SIZE_LIMIT, /* small packets arrive, and larger ones do not */
	MORI_BROKE,	 /* the path works, but failed while it was timed */
	MORI_CORRUPT,	 /* the sender was told that the bytes arrived, and they are wrong */
};

/* An ordered pair of ports has at most one probe of each kind and memory. */
struct mori_probe {
	int from, to;
	enum mori_probe_kind kind;
	enum mori_outcome outcome;
	bool gpu;	  /* from GPU memory to GPU memory */
	bool rail;	  /* the two ports form a rail */
	double figure;	  /* Gb/s or microseconds; 0 if it was not timed */
	int largest_size; /* with MORI_SIZE_LIMIT: the most bytes that arrived */
	char *detail;	  /* what went wrong, or NULL */
};

/* The adjacent probes between two agents, or within one. A pair of agents has one at most. */
struct mori_pair_test {
	int agents[2]; /* the lower one first */
	int first_probe, probe_count;
	int earlier[2]; /* each agent's previous pair test, or -1 */
};

struct mori_mesh {
	bool tcp, perftest;
	struct mori_mesh_agent *agents;
	struct mori_port *ports;
	struct mori_probe *probes;
	struct mori_pair_test *pair_tests;
	int agent_count, port_count, probe_count, pair_test_count;
};

/* A pair test's bandwidth probes in one direction, by row (sender) and column. */
struct mori_grid {
	int rows, columns, first_row, first_column;
	struct mori_probe **cells; /* NULL where there is none */
};

extern const char *const mori_outcome_names[];

/* Each returns the new index. Ports are added to the newest agent. */
int mori_mesh_add_agent(struct mori_mesh *mesh, int node);
int mori_mesh_add_port(struct mori_mesh *mesh, const json_t *description);
int mori_mesh_add_described_agent(struct mori_mesh *mesh, json_t *description, int node);
/* Takes over the probe's detail. */
int mori_mesh_add_probe(struct mori_mesh *mesh, const struct mori_probe *probe);
void mori_mesh_free(struct mori_mesh *mesh);

json_t *mori_mesh_to_json(const struct mori_mesh *mesh);
/** mori_mesh_from_json() - returns false if @facts are damaged; free @mesh either way */
bool mori_mesh_from_json(const json_t *facts, int node_count, struct mori_mesh *mesh);

/**
 * mori_mesh_grid() - valid until a probe is added; release with free(grid.cells)
 * @back: from the pair test's second agent to its first
 */
struct mori_grid mori_mesh_grid(const struct mori_mesh *mesh,
				const struct mori_pair_test *pair_test, bool back, bool gpu);

/** mori_mesh_find_pair_test() - the pair test of two agents, or NULL */
const struct mori_pair_test *mori_mesh_find_pair_test(const struct mori_mesh *mesh, int a, int b);

/** mori_mesh_twin() - the same bandwidth probe from the other kind of memory, or NULL */
const struct mori_probe *mori_mesh_twin(const struct mori_mesh *mesh,
					const struct mori_probe *probe);

/** mori_port_number() - the index of a mesh port among its agent's ports */
static inline int mori_port_number(const struct mori_mesh *mesh, int port)
{
	return port - mesh->agents[mesh->ports[port].agent].first_port;
}

static inline bool mori_pair_test_is_local(const struct mori_pair_test *pair_test)
{
	return pair_test->agents[0] == pair_test->agents[1];
}

/* With three agents or more, nodes can be compared with each other. */
static inline bool mori_mesh_is_fleet(const struct mori_mesh *mesh)
{
	return mesh->agent_count > 2;
}

static inline struct mori_probe *mori_grid_at(const struct mori_grid *grid, int row, int column)
{
	return grid->cells[row * grid->columns + column];
}

/** mori_pair_outcome() - the worse of a pair's two directions; NULL counts as not run */
enum mori_outcome mori_pair_outcome(const struct mori_probe *out, const struct mori_probe *back);

static inline bool mori_probe_is_local(const struct mori_mesh *mesh, const struct mori_probe *probe)
{
	return mesh->ports[probe->from].agent == mesh->ports[probe->to].agent;
}

#endif
