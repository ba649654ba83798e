/* Whether each NIC is on the same leaf switch as the other nodes' NICs of its rail. */
#include "cli/analysis/miscabling.h"
#include "cli/rules/switch.h"
#include "vendors/state.h"

/* New text: the switches of the NIC that has @first as its first cable. */
static char *name_switches(const struct mori_cabling *cabling, const struct mori_cable *first)
{
	struct mori_text names = { 0 };

	mori_each_cable(cable, cabling,
			first->node) if (cable == first || (cable->nic == first->nic &&
							    cable->leaf != cable[-1].leaf))
		mori_text_item(&names, " and ", "%s", cabling->switches[cable->leaf]);
	return names.data;
}

static void report_doubt(struct mori_case *c, const struct mori_cabling *cabling,
			 const struct mori_cable *cable, const struct mori_placement *placement)
{
	MORI_AUTO_FREE char *usual = name_switches(cabling, placement->usual);
	const char *own = cabling->switches[cable->leaf];
	const char *other =
		mori_fact_text(mori_run_node(c->run, placement->usual->node), NODE_NAME, "?");
	char owners[MORI_RANGES_SIZE];

	if (placement->placing == MORI_PLACING_STRAY) {
		mori_warn(c, "it is rail %d, and is cabled to %s, the leaf of rail %s", cable->rail,
			  own, mori_ranges(placement->owners, owners));
		mori_fix(c, "move its cable to its own rail's leaf; on %s that is %s", other,
			 usual);
		mori_name_culprit(c, "nic");
	} else if (placement->placing == MORI_PLACING_TIE) {
		mori_warn(
			c,
			"rail %d goes to %s here and to %s on %s; one of the two nodes has cables swapped, and no majority tells which",
			cable->rail, own, usual, other);
		mori_fix(c, "compare its cable with the site's plan, or check more nodes together");
		mori_name_culprit(c, "either-end");
	} else {
		mori_unknown(
			c,
			"of the %d nodes on %s, %d %s rail %d there, and no majority is clear enough to call that wrong",
			placement->with + placement->against, own, placement->with,
			placement->with == 1 ? "has" : "have", cable->rail);
	}
}

static void judge_node(struct mori_case *c, const struct mori_cabling *cabling,
		       const struct mori_placement *placements, int index)
{
	json_t *node = mori_run_node(c->run, index);
	int counts[MORI_PLACING_STRAY + 1] = { 0 }, cables = 0;

	mori_each_cable(cable, cabling, index)
	{
		counts[placements[cable - cabling->cables].placing]++;
		cables++;
	}
	mori_case_next(c);
	mori_each_cable(cable, cabling, index)
	{
		const struct mori_placement *placement = &placements[cable - cabling->cables];

		mori_case_at_nic(c, node, cable->nic);
		if (placement->placing > MORI_PLACING_USUAL)
			report_doubt(c, cabling, cable, placement);
		else if (placement->placing == MORI_PLACING_ALONE &&
			 counts[MORI_PLACING_ALONE] < cables)
			mori_skip(c, "no other node shows whether its rail belongs on its switch");
	}
	mori_case_at_nic(c, node, NULL);
	if (!cables && mori_lldp_was_read(node))
		mori_skip(c, "none of its switch ports is known");
	else if (!cables)
		mori_skip_without_lldp(c);
	else if (counts[MORI_PLACING_UNLIKE] && mori_fact(node, NODE_TWIN))
		mori_skip(c, "only the first snapshot of a machine is compared");
	else if (counts[MORI_PLACING_UNLIKE])
		mori_skip(
			c,
			"it has another number of fabric NICs than most, so its rails are unknown");
	else if (counts[MORI_PLACING_ALONE] == cables)
		mori_skip(c, "it shares no switch with another node");
	else if (counts[MORI_PLACING_ALONE] + counts[MORI_PLACING_USUAL] == cables)
		mori_pass(c, "no NIC whose switch is known is on another rail's leaf");
}

static void rails_keep_to_their_leaves(struct mori_case *c)
{
	MORI_AUTO_CABLING struct mori_cabling cabling = { 0 };
	MORI_AUTO_FREE struct mori_placement *placements = NULL;
	bool applies = false, was_read = false, by_rail;

	mori_each_node(node, c->run) {
		applies = applies || mori_lldp_applies(node);
		was_read = was_read || mori_lldp_was_read(node);
	}
	if (!applies || mori_run_size(c->run) < 2)
		return;
	if (!was_read) {
		mori_skip_without_lldp(c);
		return;
	}
	cabling = mori_cabling_of(c->run);
	placements = mori_place_cables(c->run, &cabling, &by_rail);
	if (!by_rail) {
		mori_unknown(
			c,
			"the nodes do not agree on which rail goes to which switch, so no wrong cable can be named");
		return;
	}
	mori_each_node(node, c->run)
		if (mori_lldp_applies(node))
			judge_node(c, &cabling, placements, (int)node_index);
}

const struct mori_rule mori_cabling_rules[] = {
	{ "fabric.cabling", MORI_PER_RUN, rails_keep_to_their_leaves,
	  "a NIC on another rail's leaf sends its rail's traffic through the spines, or without them nowhere" },
	{ 0 },
};
