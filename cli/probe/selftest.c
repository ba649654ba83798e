/* The runtime step: a small job on each couple of nodes, with the exports that the report prints.
 */
#include <stdlib.h>

#include "cli/analysis/blame.h"
#include "cli/analysis/class.h"
#include "cli/analysis/shape.h"
#include "cli/probe/survey.h"
#include "cli/util/parallel.h"
#include "cli/util/progress.h"

/* An odd node out joins the last couple. */
#define MAX_TEAM 3

struct teams {
	struct mori_survey *survey;
	json_t *exports;
	int *sides, count;
};

static json_t *node_of(const struct mori_survey *survey, int side)
{
	return mori_run_node(survey->run, survey->members[side].node);
}

static json_t *make_environment(const struct teams *teams, int side)
{
	const struct mori_mesh *mesh = &teams->survey->run->mesh;
	json_t *env = json_deep_copy(teams->exports);
	struct mori_text devices = { 0 };

	json_object_update_missing(env, mori_json(node_of(teams->survey, side), "env"));
	for (int i = 0; i < mesh->sides[side].port_count && !mesh->tcp; i++)
		mori_text_item(&devices, ",", "%s",
			       mesh->ports[mesh->sides[side].first_port + i].name);
	mori_json_set_text(env, "MORI_RDMA_DEVICES", devices.data);
	mori_json_set_text(env, "MORI_SHMEM_TRANSPORT", mesh->tcp ? "tcp" : "rdma");
	mori_text_free(&devices);
	return env;
}

/* Returns the ranks on each node, or 0 after noting on the nodes why there is no job. */
static long agree(const struct teams *teams, const int *sides, json_t **plans, int size)
{
	const char *problem = NULL;
	long count = LONG_MAX;

	for (int i = 0; i < size; i++) {
		count = MIN(count, mori_json_int(plans[i], "count", 0));
		if (mori_json_int(plans[i], "kind", 0) != mori_json_int(plans[0], "kind", 0))
			problem = "its partner has another kind of GPU, or none";
	}
	for (int i = 0; i < size; i++)
		problem =
			plans[i] ? mori_json_text(plans[i], "unknown", problem) : "a node was lost";
	for (int i = 0; problem && i < size; i++)
		mori_json_set_unread(node_of(teams->survey, sides[i]), "exercise", "%s", problem);
	return problem ? 0 : count;
}

static void run_ranks(const struct teams *teams, const int *sides, int size, const json_t *plan,
		      long per_node)
{
	struct mori_survey *survey = teams->survey;

	for (int i = 0; i < size; i++) {
		json_t *request = json_deep_copy(plan);

		mori_json_set_int(request, "first", i * per_node);
		mori_json_set_int(request, "per_node", per_node);
		mori_json_set_int(request, "ranks", size * per_node);
		mori_json_set_bool(request, "tcp", survey->run->mesh.tcp);
		mori_json_set_text(request, "host",
				   size > 1 ? survey->members[sides[i]].address : NULL);
		json_object_set_new(request, "env", make_environment(teams, sides[i]));
		mori_peer_ask(survey->members[sides[i]].peer, "run-ranks", request);
	}
	for (int i = 0; i < size; i++) {
		json_t *answer = mori_peer_answer(survey->members[sides[i]].peer);

		if (!answer)
			continue;
		mori_json_set_int(answer, "nodes", size);
		mori_json_set_int(answer, "team", sides[0]);
		mori_json_set_text(answer, "device", mori_json_text(plan, "device", "?"));
		json_object_set_new(node_of(survey, sides[i]), "exercise", answer);
	}
}

static void run_team(void *context, int index)
{
	const struct teams *teams = context;
	const int *sides = teams->sides + (size_t)2 * index;
	int left = teams->count - 2 * index, size = left <= MAX_TEAM ? left : 2;
	json_t *plans[MAX_TEAM] = { 0 };
	bool lost = false;
	long per_node;

	for (int i = 0; i < size; i++)
		mori_peer_ask(teams->survey->members[sides[i]].peer, "plan-ranks",
			      json_pack("{sb}", "alone", size == 1));
	for (int i = 0; i < size; i++)
		plans[i] = mori_peer_answer(teams->survey->members[sides[i]].peer);
	per_node = agree(teams, sides, plans, size);
	if (per_node > 0)
		run_ranks(teams, sides, size, plans[0], per_node);
	for (int i = 0; i < size; i++) {
		lost |= !!teams->survey->members[sides[i]].peer->error;
		json_decref(plans[i]);
	}
	for (int i = 0; lost && i < size; i++)
		mori_json_set_unread(node_of(teams->survey, sides[i]), "exercise",
				     "a node was lost");
}

/* A job on a fabric that is known to be broken would only wait for its deadline. */
static char *reason_to_skip(const struct mori_survey *survey, int side,
			    const struct mori_blame *paths)
{
	const struct mori_mesh *mesh = &survey->run->mesh;
	const struct mori_side *own = &mesh->sides[side];
	bool sound = own->port_count;

	if (own->untimed || own->gpus_busy)
		return mori_format("%s; --force runs it anyway",
				   own->untimed ? own->untimed : own->gpus_busy);
	for (int port = own->first_port; port < own->first_port + own->port_count; port++)
		sound &= !mesh->ports[port].error && !mori_json(mesh->ports[port].gpu, "error") &&
			 (mesh->side_count == 1 || paths->tallies[port].good);
	for (int i = 0; i < paths->fault_count; i++)
		sound &= mesh->ports[paths->faults[i].port].side != side;
	return sound ? NULL : mori_format("its NICs and their paths must work first");
}

void mori_survey_exercise(struct mori_survey *survey)
{
	const struct mori_mesh *mesh = &survey->run->mesh;
	struct mori_blame paths = mori_blame(survey->run, (struct mori_inquiry){ MORI_ASK_PATH });
	struct teams teams = { survey, json_object(), mori_alloc(mesh->side_count, sizeof(int)) };

	mori_progress("Running a small job");
	mori_class_exports(survey->run, teams.exports);
	mori_fabric_exports(survey->run, teams.exports);
	for (int side = 0; side < mesh->side_count; side++) {
		char *skipped = reason_to_skip(survey, side, &paths);

		/* With localhost, the second side is the first one's node. */
		if (!survey->members[side].peer->error && (!side || mesh->sides[side].node)) {
			if (skipped)
				mori_json_set_text(
					mori_json_add_object(node_of(survey, side), "exercise"),
					"skipped", skipped);
			else
				teams.sides[teams.count++] = side;
		}
		free(skipped);
	}
	if (teams.count)
		mori_parallel(MAX(teams.count / 2, 1), teams.count, run_team, &teams);
	mori_blame_free(&paths);
	json_decref(teams.exports);
	free(teams.sides);
}
