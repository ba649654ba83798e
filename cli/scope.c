#include "cli/scope.h"

#include <stdlib.h>

#define BRIEF_TOOL_SECONDS "3"

/* The caller's limits and variables, and counts since boot, which would drain a node for good. */
static const char out_of_scope[] =
	"host.memlock,host.shm,host.env_*,qos.env,host.network,kernel.gpu_jobs,"
	"nic.flaps,nic.errors,nic.counters,nic.pauses,nic.congestion,pcie.errors";

void mori_scope_drop_environment(bool brief)
{
	json_t *variables = mori_node_job_env(), *value;
	const char *name;

	json_object_foreach(variables, name, value)
		if (!mori_list_has("MORI_QOS_CONFIG,MORI_TOOL_TIMEOUT", name))
			unsetenv(name);
	json_decref(variables);
	if (brief)
		setenv("MORI_TOOL_TIMEOUT", BRIEF_TOOL_SECONDS, 1);
}

void mori_scope_narrow(struct mori_run *run, struct mori_rule_filter *filter)
{
	filter->out_of_scope = out_of_scope;
	/* Snapshots and peers bring variables of their own. */
	mori_each(node, mori_fact(run->facts, "nodes")) {
		json_object_clear(mori_fact(node, "env"));
		mori_each(nic, mori_fact(node, "nics")) {
			json_object_del(nic, "forced_gid");
			json_object_del(nic, "rccl_gid");
		}
	}
}
