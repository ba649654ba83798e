#include "cli/analysis/class.h"

#define MAX_SERVICE_LEVEL 15
#define MAX_TRAFFIC_CLASS 255

const char *mori_class_variable(const json_t *node, const char *prefix, const char *suffix)
{
	MORI_AUTO_FREE char *name = mori_format("%s_%s", prefix, suffix);

	return mori_node_env(node, name, NULL);
}

struct mori_class mori_class_with_variables(const json_t *node, const char *prefix,
					    struct mori_class class)
{
	const char *level = mori_class_variable(node, prefix, "SL");
	const char *traffic = mori_class_variable(node, prefix, "TC");
	long value;

	if (level && !mori_parse_long(level, 0, MAX_SERVICE_LEVEL, &value))
		class.service_level = value;
	if (traffic && !mori_parse_long(traffic, 0, MAX_TRAFFIC_CLASS, &value))
		class.traffic_class = value;
	return class;
}

struct mori_class mori_class_of_job(const json_t *node, const char *prefix)
{
	const json_t *record = mori_fact(node, HOST_RECORDED_CLASS);
	struct mori_class recorded = {
		MAX(mori_fact_int(record, CLASS_SL, -1), 0) & MAX_SERVICE_LEVEL,
		MAX(mori_fact_int(record, CLASS_TC, -1), 0) & MAX_TRAFFIC_CLASS
	};

	/* As mori_net_read_path() does. */
	if (mori_fact_int(record, CLASS_TC, -1) < 0 &&
	    !mori_class_variable(node, "MORI_RDMA", "TC") &&
	    !mori_class_variable(node, "MORI_RDMA", "SL"))
		recorded = mori_class_with_variables(node, "NCCL_IB", recorded);
	return mori_class_with_variables(node, prefix,
					 mori_class_with_variables(node, "MORI_RDMA", recorded));
}

int mori_class_lands_on(const struct mori_qos *qos, struct mori_class class)
{
	if (qos->trusts_dscp)
		return qos->priority[(class.traffic_class >> MORI_DSCP_SHIFT) & (MORI_DSCPS - 1)];
	/* Without a tag, the switch and the receiver see priority 0. */
	return qos->on_vlan ? class.service_level % MORI_PRIORITIES : 0;
}

bool mori_roce_class_is_carried(const struct mori_qos *qos, struct mori_roce_class roce)
{
	return mori_bit(qos->pfc, roce.priority) &&
	       mori_class_lands_on(qos, mori_class_of_roce(roce)) == roce.priority;
}

int mori_variable_dscp(const json_t *node, const char *prefix)
{
	int traffic_class =
		mori_class_with_variables(node, prefix, (struct mori_class){ 0, MORI_UNSET })
			.traffic_class;

	return traffic_class == MORI_UNSET ? MORI_UNSET : traffic_class >> MORI_DSCP_SHIFT;
}

bool mori_roce_class_recorded(const json_t *node, struct mori_roce_class *roce)
{
	long level = mori_fact_int(mori_fact(node, HOST_RECORDED_CLASS), CLASS_SL, -1);
	long traffic = mori_fact_int(mori_fact(node, HOST_RECORDED_CLASS), CLASS_TC, -1);

	if (level < 0 || traffic < 0 || traffic > MAX_TRAFFIC_CLASS)
		return false;
	*roce = (struct mori_roce_class){ level % MORI_PRIORITIES, traffic >> MORI_DSCP_SHIFT };
	return true;
}

struct mori_class mori_class_for_probes(const struct mori_run *run, const json_t *node)
{
	struct mori_choice choice = mori_class_choose(mori_fact(run->facts, RUN_PROFILE), node);

	if (choice.found)
		return mori_class_with_variables(node, "MORI_RDMA",
						 mori_class_of_roce(choice.roce));
	return mori_class_of_job(node, "MORI_RDMA");
}
