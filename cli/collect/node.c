#include "cli/collect/node.h"

#include <mori/base.h>

#include "cli/collect/variables.h"
#include "runtime/base/env.h"
#include "runtime/base/identity.h"
#include "runtime/base/root.h"
#include "vendors/vendor.h"

/* In order: later collectors use what earlier ones found. */
static void (*const collectors[])(const struct mori_collection *node) = {
	mori_collect_choice,	mori_collect_host,     mori_collect_nics,
	mori_collect_users,	mori_collect_verbs,    mori_collect_pcie,
	mori_collect_gpus,	mori_collect_software, mori_collect_network,
	mori_collect_addresses, mori_collect_counters, mori_collect_log,
	mori_collect_vendors,	mori_collect_python,   mori_collect_gpu_health,
	mori_collect_links,	mori_collect_lldp,
};

json_t *mori_node_job_env(void)
{
	json_t *variables = mori_variables_read();

	for (const struct mori_variable *variable = mori_variables; variable->name; variable++)
		if (variable->local)
			json_object_del(variables, variable->name);
	return variables;
}

const char *mori_node_device_list(const struct mori_node_options *options)
{
	if (options->devices)
		return options->devices;
	return mori_json_text(options->job_env, "MORI_RDMA_DEVICES",
			      mori_env_text("MORI_RDMA_DEVICES"));
}

static bool has_fabric(const struct mori_topo *topo)
{
	for (size_t i = 0; i < topo->nic_count; i++)
		if (!topo->nics[i].incidental)
			return true;
	return false;
}

int mori_node_read_topo(const struct mori_node_options *options, struct mori_topo *topo)
{
	struct mori_topo_config config = { options->root, mori_node_device_list(options),
					   mori_vendor_is_rdma_model };
	int err = mori_topo_read(&config, topo);

	if (err || !options->devices_may_differ || !config.devices || has_fabric(topo))
		return err;
	/* None of the names means anything here, so this node names its NICs in another way. */
	mori_topo_free(topo);
	config.devices = NULL;
	return mori_topo_read(&config, topo);
}

void mori_collect_choice(const struct mori_collection *node)
{
	static const char *const bases[] = { "named", "nearest", "largest", "tie" };
	json_t *absent = mori_fact_set(node->facts, CHOICE_ABSENT, json_array());
	const char *list = mori_node_device_list(node->options);

	mori_fact_set_text(node->facts, CHOICE_BASIS, bases[node->topo->basis]);
	mori_fact_set_text(node->facts, CHOICE_LIST, list);
	mori_each_word(name, list ? list : "", ", \t^") {
		bool found = !*name;

		for (size_t i = 0; i < node->topo->nic_count; i++)
			found |= mori_nic_is_named(&node->topo->nics[i], name);
		if (!found)
			json_array_append_new(absent, mori_json_new_text(name));
	}
}

static void describe_identity(const struct mori_node_options *options, json_t *facts)
{
	char name[256], id[MORI_NODE_ID_SIZE];

	if (mori_root_read(options->root, name, sizeof(name), "/proc/sys/kernel/hostname") ||
	    !*name)
		MORI_COPY_TEXT(name, "localhost");
	mori_fact_set_text(facts, NODE_NAME, name);
	mori_fact_set_text(facts, NODE_HOSTNAME, name);
	mori_fact_set_text(facts, NODE_ID, mori_node_id(options->root, id) ? NULL : id);
	mori_fact_set_text(facts, NODE_MORI, mori_version());
	mori_fact_set_bool(facts, NODE_UNDER_ROOT, *options->root);
	mori_fact_set(facts, NODE_ENV, mori_variables_read());
	json_object_update(mori_fact(facts, NODE_ENV), options->job_env);
	mori_fact_set(facts, NODE_UNKNOWN_ENV, mori_variables_unknown());
}

json_t *mori_node_collect(const struct mori_node_options *options)
{
	struct mori_topo topo;
	struct mori_collection node = { options, options->root, &topo, json_object() };

	describe_identity(options, node.facts);
	if (mori_node_read_topo(options, &topo)) {
		mori_fact_set_unread(node.facts, NODE_NICS, "%s", mori_last_error());
		return node.facts;
	}
	for (size_t i = 0; options->tcp && !topo.gpu_count && topo.basis != MORI_FABRIC_NAMED &&
			   i < topo.nic_count;
	     i++)
		topo.nics[i].incidental = "TCP was asked for, and there is no GPU for it to serve";
	for (size_t i = 0; i < ARRAY_SIZE(collectors); i++)
		collectors[i](&node);
	mori_topo_free(&topo);
	return node.facts;
}
