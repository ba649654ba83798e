/* Collecting what a node is into facts. cli/model/schema.def lists them. Nothing here changes it.
 */
#ifndef MORI_COLLECT_NODE_H
#define MORI_COLLECT_NODE_H

#include "cli/model/facts.h"
#include "runtime/topo/topo.h"

struct mori_node_options {
	const char *root; /* "" for the running machine */
	bool live; /* netlink and the installed tools may be used; always so without a root */
	const char *devices; /* --devices, or NULL for MORI_RDMA_DEVICES */
	bool tcp; /* RDMA is not the point, so only NICs that were named or serve GPUs are judged */
	bool devices_may_differ; /* the list was written for another node */
	double lldp_seconds;	 /* how long to listen for LLDP; 0 only asks lldpd */
	json_t *job_env;	 /* variables that outrank this process's; may be NULL */
	json_t *log; /* from mori_log_read_files(), in the kernel log's place; may be NULL */
};

/* Which node, which NICs, and which profile. */
struct mori_target {
	struct mori_node_options node;
	const char *config;
};

/** mori_node_collect() - returns new facts; what could not be read is marked in them */
json_t *mori_node_collect(const struct mori_node_options *options);

/** mori_node_device_list() - --devices or MORI_RDMA_DEVICES; or NULL */
const char *mori_node_device_list(const struct mori_node_options *options);

/** mori_node_read_topo() - the topology, with the fabric NICs chosen as for the facts */
int mori_node_read_topo(const struct mori_node_options *options, struct mori_topo *topo);

/** mori_node_job_env() - new object: this process's variables that a job's other nodes share */
json_t *mori_node_job_env(void);

/**
 * mori_log_read_files() - the fact "log" from files that a user gives; "-" is standard input
 * Return: new facts, or NULL after an error that has been printed.
 */
json_t *mori_log_read_files(char *const *paths, size_t count);

/**
 * mori_counters_read() - new object: the totals of the NIC with the facts @nic
 *
 * It is a record of the COUNTER_ facts. A counter that the driver lacks is absent.
 */
json_t *mori_counters_read(const struct mori_node_options *options, const json_t *nic);

/**
 * mori_counters_watch() - give each fabric NIC of @node the fact "watch": its counters' rates
 *
 * Returns after @seconds, or earlier at Ctrl-C.
 */
void mori_counters_watch(const struct mori_node_options *options, json_t *node, double seconds);

/** mori_counters_watch_until() - the same for as long as @wait takes */
void mori_counters_watch_until(const struct mori_node_options *options, json_t *node,
			       void (*wait)(void *context), void *context);

/* What each collector gets. The facts of topo->nics[i] are element i of facts["nics"]. */
struct mori_collection {
	const struct mori_node_options *options;
	const char *root;
	const struct mori_topo *topo;
	json_t *facts;
};

static inline json_t *mori_collection_nic(const struct mori_collection *node, size_t index)
{
	return json_array_get(mori_fact(node->facts, NODE_NICS), index);
}

/**
 * mori_device_access() - whether the node's user can use a device node
 * Return: "ok", "absent", "forbidden" (by its mode), or "blocked" (by a device cgroup or a driver).
 */
const char *mori_device_access(const char *root, const char *path);

bool mori_netdev_is_in_vrf(const char *root, const char *netdev);

void mori_collect_choice(const struct mori_collection *node);
void mori_collect_host(const struct mori_collection *node);
void mori_collect_nics(const struct mori_collection *node);
void mori_collect_users(const struct mori_collection *node);
void mori_collect_verbs(const struct mori_collection *node);
void mori_collect_pcie(const struct mori_collection *node);
void mori_collect_gpus(const struct mori_collection *node);
void mori_collect_software(const struct mori_collection *node);
void mori_collect_network(const struct mori_collection *node);
void mori_collect_addresses(const struct mori_collection *node);
void mori_collect_counters(const struct mori_collection *node);
void mori_collect_log(const struct mori_collection *node);
void mori_collect_vendors(const struct mori_collection *node);
void mori_collect_python(const struct mori_collection *node);
void mori_collect_gpu_health(const struct mori_collection *node);
void mori_collect_links(const struct mori_collection *node);
void mori_collect_lldp(const struct mori_collection *node);

#endif
