/* RCCL's variables for the NICs and xGMI, against the node. */
#include <strings.h>

#include "cli/analysis/rccl.h"
#include "cli/rules/devices.h"

/* RCCL takes a word such as "true" for 0. */
static bool is_on(const json_t *node, const char *variable)
{
	return strtoll(mori_node_env(node, variable, "0"), NULL, 0);
}

/* Returns the variable that keeps RCCL off the NICs, or NULL. */
static const char *forces_sockets(const json_t *node)
{
	if (is_on(node, "NCCL_IB_DISABLE"))
		return "NCCL_IB_DISABLE";
	return strcasecmp(mori_node_env(node, "NCCL_NET", ""), "Socket") ? NULL : "NCCL_NET";
}

static bool is_picked(const char *list, const json_t *nic)
{
	return mori_fact_true(nic, NIC_HAS_DEVICE) &&
	       mori_rccl_picks(list, mori_fact_text(nic, NIC_NAME, ""),
			       mori_fact_int(nic, NIC_PORT, 1), MORI_RCCL_MAX_HCAS);
}

bool mori_rccl_uses_nic(const json_t *node, const json_t *nic)
{
	return !forces_sockets(node) && mori_fact_is(nic, NIC_STATE, "ACTIVE") &&
	       is_picked(mori_node_env(node, "NCCL_IB_HCA", NULL), nic);
}

/* With a device list, the rest of the fabric is incidental too, and is still right for RCCL. */
static bool is_foreign(const json_t *node, const json_t *nic)
{
	bool named = mori_fact_is(node, CHOICE_BASIS, "named");

	return !mori_fact_true(nic, NIC_FABRIC) && !(named && mori_is_of_fabric_model(node, nic));
}

/* Adds the entries of a list of wanted NICs that match none of the node's. */
static void find_strays(const json_t *node, const char *list, struct mori_text *strays)
{
	mori_each_word(entry, *list == '^' ? "" : list + (*list == '='), ",") {
		MORI_AUTO_FREE char *alone = mori_format("%s%s", *list == '=' ? "=" : "", entry);
		bool found = !*entry;

		mori_each_fact(nic, node, NODE_NICS)
			found |= is_picked(alone, nic);
		if (!found)
			mori_text_item(strays, ", ", "'%.40s'", entry);
	}
}

static void judge_hca_list(struct mori_case *c, const char *list)
{
	MORI_AUTO_TEXT struct mori_text fabric = { 0 }, foreign = { 0 }, unused = { 0 },
					strays = { 0 };
	bool any = false;

	mori_each_fact(nic, c->node, NODE_NICS) {
		const char *name = mori_fact_text(nic, NIC_NAME, "?");
		bool ours = mori_fact_true(nic, NIC_FABRIC) && mori_fact_true(nic, NIC_HAS_DEVICE);

		if (ours)
			mori_text_item(&fabric, ",", "%s%s", fabric.length ? "" : "=", name);
		if (ours && !is_picked(list, nic))
			mori_text_item(&unused, ", ", "%s", name);
		if (is_foreign(c->node, nic) && mori_rccl_uses_nic(c->node, nic))
			mori_text_item(&foreign, ", ", "%s", name);
		any |= is_picked(list, nic);
	}
	find_strays(c->node, list, &strays);
	if (!any)
		mori_warn(c,
			  "NCCL_IB_HCA is '%.80s', which picks no NIC here, so RCCL sends over TCP",
			  list);
	else if (foreign.length)
		mori_warn(c, "NCCL_IB_HCA picks %s, outside the fabric%s", foreign.data,
			  strpbrk(list, "^=") ? ""
					      : " (without a leading '=', each name is a prefix)");
	else if (unused.length && strays.length)
		mori_warn(c, "NCCL_IB_HCA leaves out %s, and no NIC here matches its %s",
			  unused.data, strays.data);
	else if (unused.length)
		mori_info(c, "NCCL_IB_HCA leaves out %s", unused.data);
	if (fabric.length && (!any || foreign.length || unused.length))
		mori_fix(c, "export NCCL_IB_HCA=%s", mori_shell_word(c, fabric.data));
}

static bool has_xgmi(const struct mori_case *c)
{
	mori_each_amd_gpu(gpu, c)
		if (json_array_size(mori_fact(gpu, GPU_XGMI)))
			return true;
	return false;
}

static void rccl_takes_the_fast_paths(struct mori_case *c)
{
	const char *list = mori_node_env(c->node, "NCCL_IB_HCA", NULL);
	const char *off = forces_sockets(c->node);
	bool any_nic = mori_count_fabric_nics(c->node);

	if (!any_nic && !has_xgmi(c))
		return;
	/* A snapshot without this fact lacks most of these variables too. */
	if (mori_known(c, c->node, NODE_INTERFACES, "RCCL's environment"))
		mori_pass(c, "no variable keeps RCCL from the fabric NICs or xGMI");
	if (any_nic && off) {
		mori_warn(c, "%s is %.40s, so RCCL sends over TCP between nodes", off,
			  mori_node_env(c->node, off, ""));
		mori_fix(c, "unset %s", off);
	} else if (any_nic && list) {
		judge_hca_list(c, list);
	}
	if (has_xgmi(c) && is_on(c->node, "NCCL_P2P_DISABLE")) {
		mori_warn(
			c,
			"NCCL_P2P_DISABLE is set, so RCCL copies through host memory and not over xGMI");
		mori_fix(c, "unset NCCL_P2P_DISABLE");
	}
}

const struct mori_rule mori_rccl_rules[] = {
	{ "host.env_rccl", MORI_PER_NODE, rccl_takes_the_fast_paths,
	  "RCCL falls back to a slower path without an error, and hangs on a NIC that peers cannot reach" },
	{ 0 },
};
