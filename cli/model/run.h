/* Making a run, and keeping one in a snapshot file. */
#ifndef MORI_MODEL_RUN_H
#define MORI_MODEL_RUN_H

#include "cli/model/facts.h"
#include "cli/model/mesh.h"

/* Everything that is judged. @facts is the record of the RUN_ facts. */
struct mori_run {
	json_t *facts;
	struct mori_mesh mesh;
	const struct mori_run *baseline; /* or NULL */
};

#define mori_each_node(node, run) mori_each_fact(node, (run)->facts, RUN_NODES)

static inline json_t *mori_run_node(const struct mori_run *run, int index)
{
	return json_array_get(mori_fact(run->facts, RUN_NODES), index);
}

static inline size_t mori_run_size(const struct mori_run *run)
{
	return json_array_size(mori_fact(run->facts, RUN_NODES));
}

/* A single node may be compared with any node's baseline. Several are matched by name. */
static inline bool mori_both_have_one_node(const struct mori_run *run)
{
	return !mori_run_node(run, 1) && !mori_run_node(run->baseline, 1);
}

/** mori_port_node() - the name of the node that has mesh port @port */
const char *mori_port_node(const struct mori_run *run, int port);

/** mori_port_facts() - the facts of the node that has mesh port @port */
json_t *mori_port_facts(const struct mori_run *run, int port);

void mori_run_start(struct mori_run *run);
void mori_run_free(struct mori_run *run);

/**
 * mori_run_add_node() - take over a node's @facts, and return its index
 * @alias: the node's name if another node has its host name
 */
int mori_run_add_node(struct mori_run *run, json_t *facts, const char *alias);

/** mori_nodes_are_one() - whether two nodes' facts are of one machine's one network stack */
bool mori_nodes_are_one(const json_t *a, const json_t *b);

/** mori_run_add_problem() - note that the job could not be finished on @node, and why */
void mori_run_add_problem(struct mori_run *run, const char *node, const char *message,
			  const char *fix);

/* These return false after an error that has been printed. */
bool mori_run_save(const struct mori_run *run, const char *path);
bool mori_run_load(struct mori_run *run, const char *path);
/* Adds the nodes and probes of one more snapshot. */
bool mori_run_merge(struct mori_run *run, const char *path);
/* Several snapshots as one run; a folder stands for its files named *.json. */
bool mori_run_load_all(struct mori_run *run, const char *const *paths, int count);

#endif
