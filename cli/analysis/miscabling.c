#include "cli/analysis/miscabling.h"

/* A switch may be filled up with part of another rail, so a minority alone must be this small. */
#define OUTVOTED 4

struct ballot {
	int with, against;
	const struct mori_cable *usual;
	int lead; /* of @usual's switch, in Boyer and Moore's majority vote */
};

/* A node that has lost a NIC has the later ones in other positions. */
static bool *find_voters(const struct mori_run *run)
{
	bool *votes = mori_alloc(mori_run_size(run), sizeof(*votes));
	int nodes_with[MORI_MAX_PORTS + 1] = { 0 }, usual = 1;

	mori_each_node(node, run)
		nodes_with[MIN(mori_count_fabric_functions(node), MORI_MAX_PORTS)]++;
	for (int count = 1; count <= MORI_MAX_PORTS; count++)
		usual = nodes_with[count] >= nodes_with[usual] ? count : usual;
	mori_each_node(node, run)
		votes[node_index] = !mori_fact(node, NODE_TWIN) &&
				    MIN(mori_count_fabric_functions(node), MORI_MAX_PORTS) == usual;
	return votes;
}

static void vote_against(struct ballot *ballot, const struct mori_cable *cable)
{
	ballot->against++;
	if (!ballot->lead)
		ballot->usual = cable;
	ballot->lead += ballot->usual->leaf == cable->leaf ? 1 : -1;
}

/* A bond with a silent member may be on the switch unheard, so it does not vote against. */
static void cast_votes(const struct mori_cabling *cabling, int node, int leaf,
		       struct ballot *ballots)
{
	uint64_t here = 0;
	int rail = -1;

	mori_each_cable(cable, cabling, node) here |= (uint64_t)(cable->leaf == leaf)
						      << cable->rail;
	mori_each_cable(cable, cabling, node)
	{
		if (cable->rail == rail)
			continue;
		rail = cable->rail;
		if (here >> rail & 1)
			ballots[rail].with++;
		else if (cable->complete)
			vote_against(&ballots[rail], cable);
	}
}

/* @next links the cables of one switch, from @first on, with those of a node together. */
static void count_votes(const struct mori_cabling *cabling, int first, const int *next,
			struct mori_placement *placements)
{
	struct ballot ballots[MORI_MAX_PORTS] = { 0 };
	const struct mori_cable *cables = cabling->cables;
	uint64_t owners = 0;

	for (int i = first; i >= 0; i = next[i])
		if (next[i] < 0 || cables[next[i]].node != cables[i].node)
			cast_votes(cabling, cables[i].node, cables[i].leaf, ballots);
	for (int rail = 0; rail < cabling->rail_count; rail++)
		owners |= (uint64_t)(ballots[rail].with > MAX(1, ballots[rail].against)) << rail;
	for (int i = first; i >= 0; i = next[i]) {
		const struct ballot *ballot = &ballots[cables[i].rail];

		placements[i] = (struct mori_placement){
			ballot->with + ballot->against < 2 ? MORI_PLACING_ALONE
			: ballot->with > ballot->against   ? MORI_PLACING_USUAL
							   : MORI_PLACING_UNCLEAR,
			ballot->with, ballot->against, ballot->usual, owners
		};
	}
}

static bool follows_rails(const struct mori_placement *placements, int count)
{
	int compared = 0, settled = 0;

	for (const struct mori_placement *at = placements; at < placements + count; at++) {
		compared += at->placing > MORI_PLACING_ALONE;
		settled += at->placing == MORI_PLACING_USUAL && at->with >= 2 * at->against;
	}
	return 3 * settled >= 2 * compared;
}

/* Whether another doubtful cable of its node is where this one would belong. */
static bool is_swapped(const struct mori_cabling *cabling, const struct mori_placement *placements,
		       int index)
{
	const struct mori_cable *usual = placements[index].usual;

	mori_each_cable(own, cabling, cabling->cables[index].node) mori_each_cable(
		other, cabling, usual->node) if (other->rail == usual->rail &&
						 other->leaf == own->leaf &&
						 placements[own - cabling->cables].placing >=
							 MORI_PLACING_UNCLEAR) return true;
	return false;
}

static void decide(const struct mori_cabling *cabling, struct mori_placement *placements, int index)
{
	struct mori_placement *own = &placements[index];
	bool swapped = is_swapped(cabling, placements, index);

	if (own->with == own->against && swapped)
		own->placing = MORI_PLACING_TIE;
	else if (own->with < own->against && own->owners &&
		 (swapped || own->with == 1 || OUTVOTED * own->with <= own->against))
		own->placing = MORI_PLACING_STRAY;
}

struct mori_placement *mori_place_cables(const struct mori_run *run,
					 const struct mori_cabling *cabling, bool *by_rail)
{
	struct mori_placement *placements = mori_alloc(cabling->cable_count, sizeof(*placements));
	MORI_AUTO_FREE bool *votes = find_voters(run);
	MORI_AUTO_FREE int *first = mori_alloc(cabling->switch_count, sizeof(*first));
	MORI_AUTO_FREE int *next = mori_alloc(cabling->cable_count, sizeof(*next));

	memset(first, -1, cabling->switch_count * sizeof(*first));
	for (int i = cabling->cable_count; i--;) {
		if (!votes[cabling->cables[i].node])
			continue;
		next[i] = first[cabling->cables[i].leaf];
		first[cabling->cables[i].leaf] = i;
	}
	for (int leaf = 0; leaf < cabling->switch_count; leaf++)
		count_votes(cabling, first[leaf], next, placements);
	*by_rail = follows_rails(placements, cabling->cable_count);
	for (int i = 0; i < cabling->cable_count && *by_rail; i++)
		if (placements[i].placing == MORI_PLACING_UNCLEAR)
			decide(cabling, placements, i);
	return placements;
}
