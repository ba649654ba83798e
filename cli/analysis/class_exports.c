/* The variables that put a job on the fabric's NICs, and on their lossless class. */
#include "cli/analysis/class.h"
#include "cli/analysis/rccl.h"

/* Whether @class is lossy on a NIC that carries @roce, or without a @roce on any NIC. */
static bool is_lossy(const struct mori_run *run, const struct mori_roce_class *roce,
		     struct mori_class class)
{
	struct mori_qos qos;

	mori_each_node(node, run)
		mori_each_fabric_nic(nic, node)
			if (mori_qos_of(nic, &qos) &&
			    (!roce || mori_roce_class_is_carried(&qos, *roce)) &&
			    !mori_bit(qos.pfc, mori_class_lands_on(&qos, class)))
				return true;
	return false;
}

static bool goes_by_tag(const json_t *node)
{
	mori_each_fabric_nic(nic, node)
		if (mori_fact_is(mori_fact(nic, NIC_QOS), QOS_TRUST, "pcp") &&
		    mori_fact_true(mori_fact(nic, NIC_QOS), QOS_VLAN))
			return true;
	return false;
}

static bool is_infiniband(const json_t *node)
{
	mori_each_fabric_nic(nic, node)
		if (mori_view_of(nic) == MORI_VIEW_INFINIBAND)
			return true;
	return false;
}

static void export_class(json_t *env, const char *level, const char *traffic,
			 struct mori_class class)
{
	if (level)
		mori_json_set_format(env, level, "%d", class.service_level);
	mori_json_set_format(env, traffic, "%d", class.traffic_class);
}

/* A site's NCCL_IB_TC stays, with its ECN bits, if it is lossless or nothing contradicts it. */
static void export_rccl_class(const struct mori_run *run, const struct mori_choice *choice,
			      struct mori_class class, json_t *env)
{
	const json_t *node = mori_run_node(run, 0);
	struct mori_class own = mori_class_with_variables(node, "NCCL_IB", class);
	bool stays = choice->found ? !is_lossy(run, choice->carriers ? &choice->roce : NULL, own)
				   : !mori_fact(node, HOST_RECORDED_CLASS);

	if (stays || own.traffic_class >> MORI_DSCP_SHIFT == class.traffic_class >> MORI_DSCP_SHIFT)
		class = own;
	export_class(env, goes_by_tag(node) ? "NCCL_IB_SL" : NULL, "NCCL_IB_TC", class);
}

static bool is_for_rccl(const json_t *nic)
{
	return mori_fact_true(nic, NIC_FABRIC) && mori_fact_true(nic, NIC_HAS_DEVICE) &&
	       !mori_fact_true(nic, NIC_SOFTWARE);
}

/* One list serves every node, so it must name no NIC that is incidental on another. */
static bool list_hcas(const struct mori_run *run, struct mori_text *list)
{
	int count = 0;

	mori_each_node(node, run) {
		if (mori_fact_is(node, CHOICE_BASIS, "tie"))
			return false;
		mori_each_fact(nic, node, NODE_NICS) {
			const char *name = mori_fact_text(nic, NIC_NAME, "");

			if (!is_for_rccl(nic) || mori_list_has(mori_text_get(list), name))
				continue;
			if (++count > MORI_RCCL_MAX_HCAS || !*name || strpbrk(name, ",: "))
				return false;
			mori_text_item(list, ",", "%s", name);
		}
	}
	mori_each_node(node, run)
		mori_each_fact(nic, node, NODE_NICS)
			if (!is_for_rccl(nic) &&
			    mori_list_has(mori_text_get(list), mori_fact_text(nic, NIC_NAME, "")))
				return false;
	return count;
}

/* Whether @value selects at least one NIC on each node, and only fabric NICs. */
static bool selects_fabric(const struct mori_run *run, const char *value)
{
	mori_each_node(node, run) {
		bool any = false;

		mori_each_fact(nic, node, NODE_NICS) {
			if (!mori_fact_true(nic, NIC_HAS_DEVICE) ||
			    !mori_rccl_picks(value, mori_fact_text(nic, NIC_NAME, ""),
					     mori_fact_int(nic, NIC_PORT, 1), MORI_RCCL_MAX_HCAS))
				continue;
			if (!is_for_rccl(nic))
				return false;
			any = true;
		}
		if (!any)
			return false;
	}
	return true;
}

/* Without the "=", RCCL takes each name for a prefix, and mlx5_1 would bring in mlx5_10. */
static void export_hcas(const struct mori_run *run, json_t *env)
{
	const char *own = mori_node_env(mori_run_node(run, 0), "NCCL_IB_HCA", NULL);
	MORI_AUTO_TEXT struct mori_text list = { 0 };

	if (own && selects_fabric(run, own))
		mori_json_set_text(env, "NCCL_IB_HCA", own);
	else if (list_hcas(run, &list))
		mori_json_set_format(env, "NCCL_IB_HCA", "=%s", list.data);
}

void mori_class_exports(const struct mori_run *run, json_t *env)
{
	const json_t *node = mori_run_node(run, 0);
	struct mori_choice choice = mori_class_of_run(run);
	struct mori_class class = choice.found ? mori_class_of_roce(choice.roce)
					       : mori_class_of_job(node, "MORI_RDMA");
	bool has_class = choice.found || ((class.service_level || class.traffic_class) &&
					  !is_lossy(run, NULL, class));

	if (has_class) {
		export_class(env, "MORI_RDMA_SL", "MORI_RDMA_TC", class);
		export_rccl_class(run, &choice, class, env);
	}
	if (choice.found &&
	    is_lossy(run, &choice.roce, mori_class_with_variables(node, "MORI_IO", class)))
		export_class(env, "MORI_IO_SL", "MORI_IO_TC", class);
	if (!mori_fact_true(run->facts, RUN_TCP) && (has_class || is_infiniband(node)))
		export_hcas(run, env);
}
