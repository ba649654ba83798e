#include "cli/commands/shared/scope.h"

#include "cli/collect/vendors.h"

#define BRIEF_TOOL_SECONDS 3
#define BRIEF_OWN_SECONDS 1.2

/* One user's limits and variables, and counts since boot, which would drain a node for good. */
static const char out_of_scope[] =
	"nic.switch_pfc," /* the switch's fault, which would drain every node on it */
	"host.memlock,host.shm,host.env_*,qos.env,host.network,kernel.gpu_jobs,"
	"nic.flaps,nic.errors,nic.counters,nic.pauses,nic.congestion,pcie.errors,"
	"gpu.corrected,gpu.pcie_replays";

void mori_scope_drop_environment(void)
{
	MORI_AUTO_JSON json_t *variables = mori_node_job_env();
	json_t *value;
	const char *name;

	json_object_foreach(variables, name, value)
		if (!mori_list_has("MORI_QOS_CONFIG,MORI_TOOL_TIMEOUT", name))
			unsetenv(name);
}

double mori_scope_make_brief(void)
{
	long seconds = mori_tool_seconds(BRIEF_TOOL_SECONDS);
	char text[32];

	snprintf(text, sizeof(text), "%ld", seconds);
	setenv("MORI_TOOL_TIMEOUT", text, 1);
	return (double)MAX(seconds, BRIEF_TOOL_SECONDS) + BRIEF_OWN_SECONDS;
}

void mori_scope_narrow(struct mori_run *run, struct mori_rule_filter *filter)
{
	filter->out_of_scope = out_of_scope;
	/* Snapshots and peers bring variables of their own. */
	mori_each_node(node, run) {
		json_object_clear(mori_fact(node, NODE_ENV));
		mori_each_fact(nic, node, NODE_NICS) {
			mori_fact_delete(nic, NIC_FORCED_GID);
			mori_fact_delete(nic, NIC_RCCL_GID);
		}
	}
}
