/* Rounds of pair tests. An agent is in one test a round, so no NIC is in two timed probes. */
#include "cli/probe/survey.h"

#include "cli/analysis/blame.h"
#include "cli/util/parallel.h"
#include "cli/util/progress.h"

#define MAX_AT_ONCE 1024
/* Up to this many agents, testing all pairs takes no more rounds than the default. */
#define ALWAYS_FULL 4

struct round {
	struct mori_survey *survey;
	int (*pairs)[2];
	int count;
	bool *taken;
	int *agents, agent_count; /* the agents that are not lost */
};

static struct round begin_round(struct mori_survey *survey)
{
	const struct mori_mesh *mesh = &survey->run->mesh;
	struct round round = { survey, mori_alloc(mesh->agent_count, sizeof(int[2])), 0,
			       mori_alloc(mesh->agent_count, sizeof(bool)),
			       mori_alloc(mesh->agent_count, sizeof(int)) };

	for (int agent = 0; agent < mesh->agent_count; agent++)
		if (!survey->members[agent].peer->error && mesh->agents[agent].port_count)
			round.agents[round.agent_count++] = agent;
	return round;
}

static bool add_pair(struct round *round, int a, int b)
{
	if (round->taken[a] || round->taken[b] || round->survey->members[a].peer->error ||
	    round->survey->members[b].peer->error)
		return false;
	round->taken[a] = round->taken[b] = true;
	round->pairs[round->count][0] = a;
	round->pairs[round->count++][1] = b;
	return true;
}

static bool add_pair_if_new(struct round *round, int a, int b)
{
	return a != b && !round->taken[a] && !round->taken[b] &&
	       !mori_mesh_find_pair_test(&round->survey->run->mesh, a, b) && add_pair(round, a, b);
}

static void run_pair_test(void *context, int index)
{
	const struct round *round = context;

	mori_session_run(round->survey, round->pairs[index][0], round->pairs[index][1]);
}

/* Leaves @round empty, for the next one among the same agents. */
static void run_round(struct round *round, const char *title, int number)
{
	if (round->count && mori_mesh_is_fleet(&round->survey->run->mesh))
		mori_progress("%s %d: %d pair tests", title, number, round->count);
	mori_parallel(round->count, MAX_AT_ONCE, run_pair_test, round);
	memset(round->taken, 0, round->survey->run->mesh.agent_count * sizeof(bool));
	round->count = 0;
}

static void end_round(struct round *round)
{
	free(round->pairs);
	free(round->taken);
	free(round->agents);
}

/* A round-robin tournament: one seat stays and the others turn. An odd count leaves it empty. */
static void pair_all(struct round *round)
{
	int turning = (round->agent_count - 1) | 1, *agents = round->agents;

	for (int turn = 0; turn < turning && round->agent_count > 1; turn++) {
		if (turning < round->agent_count)
			add_pair(round, agents[turn], agents[turning]);
		for (int i = 1; i <= turning / 2; i++)
			add_pair(round, agents[(turn + i) % turning],
				 agents[(turn + turning - i) % turning]);
		run_round(round, "Round", turn + 1);
	}
}

/* Neighbours in the list usually share a switch; the far partner is behind another. */
static void pair_a_few(struct round *round)
{
	int count = round->agent_count, *agents = round->agents;

	for (int shift = 0; shift < 2; shift++) {
		for (int i = shift; i < count; i += 2)
			add_pair_if_new(round, agents[i], agents[(i + 1) % count]);
		run_round(round, "Round", shift + 1);
	}
	for (int i = 0; i < count; i++)
		add_pair_if_new(round, agents[i], agents[(i + count / 2) % count]);
	run_round(round, "Round", 3);
}

static void pair_with_known_good(struct round *round, const enum mori_standing *standings,
				 enum mori_standing least)
{
	int next = 0;

	for (int i = 0; i < round->agent_count; i++) {
		for (int tries = 0;
		     standings[round->agents[i]] >= least && tries < round->agent_count; tries++) {
			int partner = round->agents[next++ % round->agent_count];

			if (standings[partner] == MORI_STANDING_GOOD &&
			    add_pair_if_new(round, round->agents[i], partner))
				break;
		}
	}
}

/* Suspects that work with each other are a group that is cut off, and not so many bad nodes. */
static void pair_suspects(struct round *round, const enum mori_standing *standings, int shift)
{
	int waiting = -1;

	for (int i = 0; i < round->agent_count; i++) {
		int agent = round->agents[i];

		if (standings[agent] == MORI_STANDING_GOOD || shift-- > 0)
			continue;
		if (waiting >= 0)
			add_pair_if_new(round, waiting, agent);
		waiting = waiting < 0 ? agent : -1;
	}
}

static void retest(struct mori_survey *survey)
{
	for (int stage = 0; stage < 4; stage++) {
		MORI_AUTO_FREE enum mori_standing *standings = mori_standings(survey->run);
		struct round round = begin_round(survey);

		if (stage < 2)
			pair_with_known_good(&round, standings,
					     stage ? MORI_STANDING_UNDECIDED
						   : MORI_STANDING_SUSPECT);
		else
			pair_suspects(&round, standings, stage - 2);
		run_round(&round, "Retest", stage + 1);
		end_round(&round);
	}
}

void mori_survey_run(struct mori_survey *survey)
{
	bool fleet = mori_mesh_is_fleet(&survey->run->mesh);
	struct round round = begin_round(survey);
	bool full = survey->full || round.agent_count <= ALWAYS_FULL;

	for (int i = 0; i < round.agent_count; i++)
		if (fleet || !round.agents[i])
			add_pair(&round, round.agents[i], round.agents[i]);
	run_round(&round, "Round", 0);
	if (full)
		pair_all(&round);
	else
		pair_a_few(&round);
	end_round(&round);
	if (!full)
		retest(survey);
}
