/* Rounds of meetings in which no side is twice, so that no NIC is in two timed probes. */
#include "cli/probe/survey.h"

#include <stdlib.h>

#include "cli/analysis/blame.h"
#include "cli/util/parallel.h"
#include "cli/util/progress.h"

#define MAX_AT_ONCE 1024
/* Up to here, meeting every side takes no more rounds than the default. */
#define ALWAYS_FULL 4

struct round {
	struct mori_survey *survey;
	int (*couples)[2];
	int count;
	bool *taken;
	int *sides, side_count; /* those that are still there */
};

static struct round begin_round(struct mori_survey *survey)
{
	const struct mori_mesh *mesh = &survey->run->mesh;
	struct round round = { survey, mori_alloc(mesh->side_count, sizeof(int[2])), 0,
			       mori_alloc(mesh->side_count, sizeof(bool)),
			       mori_alloc(mesh->side_count, sizeof(int)) };

	for (int side = 0; side < mesh->side_count; side++)
		if (!survey->members[side].peer->error && mesh->sides[side].port_count)
			round.sides[round.side_count++] = side;
	return round;
}

static bool couple(struct round *round, int a, int b)
{
	if (round->taken[a] || round->taken[b] || round->survey->members[a].peer->error ||
	    round->survey->members[b].peer->error)
		return false;
	round->taken[a] = round->taken[b] = true;
	round->couples[round->count][0] = a;
	round->couples[round->count++][1] = b;
	return true;
}

static bool couple_if_new(struct round *round, int a, int b)
{
	return a != b && !round->taken[a] && !round->taken[b] &&
	       !mori_mesh_meeting(&round->survey->run->mesh, a, b) && couple(round, a, b);
}

static void meet(void *context, int index)
{
	const struct round *round = context;

	mori_session_run(round->survey, round->couples[index][0], round->couples[index][1]);
}

/* Leaves @round empty, for the next one among the same sides. */
static void hold(struct round *round, const char *title, int number)
{
	if (round->count && mori_mesh_is_fleet(&round->survey->run->mesh))
		mori_progress("%s %d: %d meetings", title, number, round->count);
	mori_parallel(round->count, MAX_AT_ONCE, meet, round);
	memset(round->taken, 0, round->survey->run->mesh.side_count * sizeof(bool));
	round->count = 0;
}

static void end_round(struct round *round)
{
	free(round->couples);
	free(round->taken);
	free(round->sides);
}

/* The circle method: one seat stays and the others turn. With an odd count, that seat is empty. */
static void meet_everyone(struct round *round)
{
	int turning = (round->side_count - 1) | 1, *sides = round->sides;

	for (int turn = 0; turn < turning && round->side_count > 1; turn++) {
		if (turning < round->side_count)
			couple(round, sides[turn], sides[turning]);
		for (int i = 1; i <= turning / 2; i++)
			couple(round, sides[(turn + i) % turning],
			       sides[(turn + turning - i) % turning]);
		hold(round, "Round", turn + 1);
	}
}

/* Neighbours in the list usually share a switch; the far partner is behind another. */
static void meet_a_few(struct round *round)
{
	int count = round->side_count, *sides = round->sides;

	for (int shift = 0; shift < 2; shift++) {
		for (int i = shift; i < count; i += 2)
			couple_if_new(round, sides[i], sides[(i + 1) % count]);
		hold(round, "Round", shift + 1);
	}
	for (int i = 0; i < count; i++)
		couple_if_new(round, sides[i], sides[(i + count / 2) % count]);
	hold(round, "Round", 3);
}

static void meet_known_good(struct round *round, const enum mori_standing *standings,
			    enum mori_standing least)
{
	int next = 0;

	for (int i = 0; i < round->side_count; i++) {
		for (int tries = 0;
		     standings[round->sides[i]] >= least && tries < round->side_count; tries++) {
			int partner = round->sides[next++ % round->side_count];

			if (standings[partner] == MORI_STANDING_GOOD &&
			    couple_if_new(round, round->sides[i], partner))
				break;
		}
	}
}

/* Suspects that work with each other are a group that is cut off, and not so many bad nodes. */
static void meet_each_other(struct round *round, const enum mori_standing *standings, int shift)
{
	int waiting = -1;

	for (int i = 0; i < round->side_count; i++) {
		int side = round->sides[i];

		if (standings[side] == MORI_STANDING_GOOD || shift-- > 0)
			continue;
		if (waiting >= 0)
			couple_if_new(round, waiting, side);
		waiting = waiting < 0 ? side : -1;
	}
}

static void retest(struct mori_survey *survey)
{
	for (int stage = 0; stage < 4; stage++) {
		enum mori_standing *standings = mori_standings(survey->run);
		struct round round = begin_round(survey);

		if (stage < 2)
			meet_known_good(&round, standings,
					stage ? MORI_STANDING_UNDECIDED : MORI_STANDING_SUSPECT);
		else
			meet_each_other(&round, standings, stage - 2);
		hold(&round, "Retest", stage + 1);
		end_round(&round);
		free(standings);
	}
}

void mori_survey_run(struct mori_survey *survey)
{
	bool fleet = mori_mesh_is_fleet(&survey->run->mesh);
	struct round round = begin_round(survey);
	bool full = survey->full || round.side_count <= ALWAYS_FULL;

	for (int i = 0; i < round.side_count; i++)
		if (fleet || !round.sides[i])
			couple(&round, round.sides[i], round.sides[i]);
	hold(&round, "Round", 0);
	if (full)
		meet_everyone(&round);
	else
		meet_a_few(&round);
	end_round(&round);
	if (!full)
		retest(survey);
}
