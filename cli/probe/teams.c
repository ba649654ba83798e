#include "cli/probe/teams.h"

#include "cli/analysis/blame.h"
#include "cli/util/parallel.h"

struct teams {
	struct mori_survey *survey;
	const struct mori_teamwork *work;
	int *agents, count;
};

static void run_team(void *context, int index)
{
	const struct teams *teams = context;
	int size = teams->work->alone ? 1 : 2, first = size * index, left = teams->count - first;
	struct mori_team team = { teams->survey, teams->agents + first,
				  left < 2 * size ? left : size, teams->work->context };

	teams->work->run(&team);
}

/* A job on a fabric that is known to be broken would only wait for its deadline. */
static bool has_working_paths(const struct mori_mesh *mesh, int agent,
			      const struct mori_blame *paths)
{
	const struct mori_mesh_agent *own = &mesh->agents[agent];
	bool healthy = own->port_count;

	for (int port = own->first_port; port < own->first_port + own->port_count; port++)
		healthy &= !mesh->ports[port].error && !mori_json(mesh->ports[port].gpu, "error") &&
			   (mesh->agent_count == 1 || paths->tallies[port].good);
	for (int i = 0; i < paths->fault_count; i++)
		healthy &= mesh->ports[paths->faults[i].port].agent != agent;
	return healthy;
}

void mori_teams_run(struct mori_survey *survey, const struct mori_teamwork *work)
{
	const struct mori_mesh *mesh = &survey->run->mesh;
	struct teams teams = { survey, work, mori_alloc(mesh->agent_count, sizeof(int)) };
	struct mori_blame paths = { 0 };

	if (work->needs_paths)
		paths = mori_blame(survey->run, (struct mori_inquiry){ MORI_ASK_PATH });
	for (int agent = 0; agent < mesh->agent_count; agent++) {
		const struct mori_mesh_agent *own = &mesh->agents[agent];
		json_t *node = mori_run_node(survey->run, own->node);

		/* With localhost, the second agent is the first one's node. */
		if (survey->members[agent].peer->error || (agent && !own->node))
			continue;
		if (own->untimed || own->gpus_busy)
			mori_fact_set_format(node, work->skipped, "%s; --force runs it anyway",
					     own->untimed ? own->untimed : own->gpus_busy);
		else if (work->needs_paths && !has_working_paths(mesh, agent, &paths))
			mori_fact_set_text(node, work->skipped,
					   "its NICs and their paths must work first");
		else
			teams.agents[teams.count++] = agent;
	}
	if (teams.count)
		mori_parallel(work->alone ? teams.count : MAX(teams.count / 2, 1), teams.count,
			      run_team, &teams);
	mori_blame_free(&paths);
	free(teams.agents);
}

void mori_team_close_ports(const struct mori_team *team)
{
	for (int i = 0; i < team->count; i++)
		json_decref(mori_peer_call(mori_team_peer(team, i), "close", NULL));
}
