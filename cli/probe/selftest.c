/* The small job on each pair of nodes, with the exports that the report prints. */
#include "cli/analysis/class.h"
#include "cli/analysis/shape.h"
#include "cli/probe/teams.h"
#include "cli/util/progress.h"
#include "runtime/base/env.h"

/* A launcher gives all ranks one value, which a login on another node need not have. */
static bool selects_ibgda(const struct mori_team *team)
{
	bool selects = mori_same(mori_env_text("MORI_SHMEM_TRANSPORT"), "ibgda");

	for (int member = 0; member < team->count; member++)
		selects |= mori_same(
			mori_node_env(mori_team_node(team, member), "MORI_SHMEM_TRANSPORT", ""),
			"ibgda");
	return selects;
}

static json_t *make_environment(const struct mori_team *team, int member)
{
	const struct mori_mesh *mesh = &team->survey->run->mesh;
	const struct mori_mesh_agent *agent = &mesh->agents[team->agents[member]];
	json_t *env = json_deep_copy(team->context);
	MORI_AUTO_TEXT struct mori_text devices = { 0 };

	json_object_update_missing(env, mori_fact(mori_team_node(team, member), NODE_ENV));
	for (int i = 0; i < agent->port_count && !mesh->tcp; i++)
		mori_text_item(&devices, ",", "%s", mesh->ports[agent->first_port + i].name);
	mori_json_set_text(env, "MORI_RDMA_DEVICES", devices.data);
	mori_json_set_text(env, "MORI_SHMEM_TRANSPORT",
			   mesh->tcp		 ? "tcp"
			   : selects_ibgda(team) ? "ibgda"
						 : "rdma");
	return env;
}

static void run_team(const struct mori_team *team)
{
	mori_team_run_ranks(team, &(struct mori_rank_job){ MORI_WORKLOAD_SELFTEST, NODE_EXERCISE,
							   .make_environment = make_environment });
}

void mori_survey_selftest(struct mori_survey *survey)
{
	MORI_AUTO_JSON json_t *exports = json_object();

	mori_progress("Running a small job");
	mori_class_exports(survey->run, exports);
	mori_fabric_exports(survey->run, exports);
	mori_teams_run(survey, &(struct mori_teamwork){ run_team, exports, EXERCISE_SKIPPED,
							.needs_paths = true });
}
