/*
 * Which lossless DSCP is a node's class. An mlx5 maps eight DSCPs to each priority, and the
 * switches may honour only one, so a NIC's table alone often cannot tell.
 */
#include "cli/analysis/class.h"
#include "cli/model/profile.h"

#define DSCPS_PER_PRIORITY (MORI_DSCPS / MORI_PRIORITIES)

/* For one class, each field counts NICs; @merit is a sum over those NICs. */
struct support {
	int carriers, voters, moved, in_dcqcn, set_aside;
	long merit;
};

struct tally {
	struct support classes[MORI_PRIORITIES][MORI_DSCPS];
	int lossless[MORI_PRIORITIES];
	int lossless_nics, by_tag;
};

/* The DSCPs that named evidence gives, or MORI_UNSET. */
struct named {
	int forced, mori_rdma, nccl_ib;
	struct mori_roce_class profile, record;
	bool record_is_guess;
};

/* An untouched table has DSCP / 8 on mlx5, and one priority for all DSCPs elsewhere. */
static uint64_t moved_dscps(const struct mori_qos *qos)
{
	uint64_t by_eights = 0, on[MORI_PRIORITIES] = { 0 }, untouched;

	if (!qos->trusts_dscp)
		return 0;
	for (int dscp = 0; dscp < MORI_DSCPS; dscp++) {
		int priority = qos->priority[dscp];

		if (priority == MORI_UNSET || priority == dscp / DSCPS_PER_PRIORITY)
			by_eights |= UINT64_C(1) << dscp;
		if (priority != MORI_UNSET)
			on[priority] |= UINT64_C(1) << dscp;
	}
	untouched = by_eights;
	for (int priority = 0; priority < MORI_PRIORITIES; priority++)
		if (__builtin_popcountll(on[priority]) > __builtin_popcountll(untouched))
			untouched = on[priority];
	return ~untouched;
}

/* For one NIC, from the strongest sign that it was set up for @roce to the weakest. */
static long merit_of(const struct support *own, int share, struct mori_roce_class roce)
{
	long points = own->in_dcqcn;

	points = 2 * points + !own->set_aside;
	points = 2 * points + own->moved;
	points = 128 * points + (share == MORI_SHARE_VENDOR ? 100 : MAX(share, 0));
	points = 2 * points + (roce.priority == MORI_DEFAULT_PRIORITY);
	points = 2 * points + (roce.priority != 0);
	points = 2 * points + (roce.dscp == MORI_DEFAULT_DSCP);
	return 2 * points + (roce.dscp / DSCPS_PER_PRIORITY == roce.priority);
}

#define mori_each_roce_class(roce)                                                                 \
	for (struct mori_roce_class(roce) = { 0 }; (roce).priority < MORI_PRIORITIES;              \
	     (roce).priority++)                                                                    \
		for ((roce).dscp = 0; (roce).dscp < MORI_DSCPS; (roce).dscp++)

static void count_nic(const json_t *nic, struct tally *tally)
{
	struct support *favourite = NULL;
	struct mori_dcqcn dcqcn;
	struct mori_qos qos;
	uint64_t moved;
	long most = -1;

	if (!mori_qos_of(nic, &qos))
		return;
	mori_dcqcn_of(nic, &dcqcn);
	moved = moved_dscps(&qos);
	mori_each_roce_class(roce) {
		struct support *all = &tally->classes[roce.priority][roce.dscp], own;

		if (!mori_roce_class_is_carried(&qos, roce))
			continue;
		own.in_dcqcn = roce.dscp && roce.dscp == dcqcn.roce_dscp;
		own.set_aside = roce.dscp == dcqcn.cnp_dscp || mori_bit(qos.acks, roce.dscp);
		own.moved = mori_bit(moved, roce.dscp) && !own.set_aside;
		own.merit = merit_of(&own, qos.share[roce.priority], roce);
		all->carriers++;
		all->in_dcqcn += own.in_dcqcn;
		all->set_aside += own.set_aside;
		all->moved += own.moved;
		all->merit += own.merit;
		if (own.merit > most) {
			most = own.merit;
			favourite = all;
		}
	}
	if (!favourite)
		return;
	favourite->voters++;
	tally->lossless_nics++;
	tally->by_tag += !qos.trusts_dscp;
	for (int priority = 0; priority < MORI_PRIORITIES; priority++)
		tally->lossless[priority] += mori_bit(qos.pfc, priority);
}

static bool is_most(const struct tally *tally, int count)
{
	return 2 * count > tally->lossless_nics;
}

static enum mori_evidence evidence_for(const struct tally *tally, const struct named *named,
				       struct mori_roce_class roce)
{
	const struct support *support = &tally->classes[roce.priority][roce.dscp];
	/* Half is enough, so that one drifted NIC of two does not void the evidence. */
	bool holds = 2 * support->carriers >= tally->lossless_nics;

	if (support->carriers && roce.dscp == named->forced)
		return MORI_EVIDENCE_FORCED;
	if (support->carriers && mori_roce_class_equal(roce, named->profile))
		return MORI_EVIDENCE_PROFILE;
	if (holds && roce.dscp == named->record.dscp && !named->record_is_guess)
		return MORI_EVIDENCE_RECORD;
	if (holds && roce.dscp == named->mori_rdma)
		return MORI_EVIDENCE_MORI_RDMA_TC;
	if (holds && roce.dscp == named->nccl_ib)
		return MORI_EVIDENCE_NCCL_IB_TC;
	if (is_most(tally, support->in_dcqcn))
		return MORI_EVIDENCE_DCQCN;
	if (is_most(tally, support->moved))
		return MORI_EVIDENCE_MOVED;
	/* Its DSCP was moved off a priority that is still lossless: a drift, not a new class. */
	if (mori_roce_class_equal(roce, named->record) &&
	    (support->carriers || is_most(tally, tally->lossless[roce.priority])))
		return MORI_EVIDENCE_WEAK_RECORD;
	return MORI_EVIDENCE_MOST_NICS;
}

static bool outranks(const struct tally *tally, const struct named *named, struct mori_roce_class a,
		     struct mori_roce_class b)
{
	const struct support *left = &tally->classes[a.priority][a.dscp];
	const struct support *right = &tally->classes[b.priority][b.dscp];
	const long leads[] = {
		(long)evidence_for(tally, named, a) - (long)evidence_for(tally, named, b),
		mori_roce_class_equal(a, named->record) - mori_roce_class_equal(b, named->record),
		/* Before carriers: a DSCP that one NIC has lost keeps the others' votes. */
		left->voters - right->voters,
		(a.dscp == MORI_DEFAULT_DSCP) - (b.dscp == MORI_DEFAULT_DSCP),
		left->carriers - right->carriers,
		(a.priority == MORI_DEFAULT_PRIORITY) - (b.priority == MORI_DEFAULT_PRIORITY),
		left->merit - right->merit,
	};

	for (size_t i = 0; i < ARRAY_SIZE(leads); i++)
		if (leads[i])
			return leads[i] > 0;
	return false;
}

/* Lists the candidates. Returns whether another has as much evidence as the chosen class. */
static bool has_rival(const struct tally *tally, const struct named *named,
		      struct mori_choice *choice)
{
	bool found = false;

	mori_each_roce_class(roce) {
		const struct support *support = &tally->classes[roce.priority][roce.dscp];

		if (2 * support->carriers < tally->lossless_nics ||
		    is_most(tally, support->set_aside))
			continue;
		choice->candidates |= UINT64_C(1) << roce.dscp;
		if (roce.priority != choice->roce.priority)
			found = true;
		else if (roce.dscp != choice->roce.dscp && !is_most(tally, tally->by_tag))
			found |= choice->evidence < MORI_EVIDENCE_MOVED ||
				 evidence_for(tally, named, roce) == MORI_EVIDENCE_MOVED;
	}
	return found;
}

static struct mori_choice choose(const struct tally *tally, const struct named *named)
{
	struct mori_choice choice = { .lossless_nics = tally->lossless_nics };
	bool rival;

	if (!tally->lossless_nics)
		return choice;
	mori_each_roce_class(roce) {
		if ((tally->classes[roce.priority][roce.dscp].carriers ||
		     (mori_roce_class_equal(roce, named->record) &&
		      evidence_for(tally, named, roce) == MORI_EVIDENCE_WEAK_RECORD)) &&
		    (!choice.found || outranks(tally, named, roce, choice.roce))) {
			choice.roce = roce;
			choice.found = true;
		}
	}
	choice.evidence = evidence_for(tally, named, choice.roce);
	choice.carriers = tally->classes[choice.roce.priority][choice.roce.dscp].carriers;
	rival = has_rival(tally, named, &choice);
	choice.guess = rival && choice.evidence <= MORI_EVIDENCE_MOVED &&
		       (choice.evidence != MORI_EVIDENCE_WEAK_RECORD || named->record_is_guess);
	return choice;
}

int mori_forced_dscp(const json_t *node)
{
	int counts[MORI_DSCPS] = { 0 }, nics = 0;

	mori_each_fabric_nic(nic, node) {
		long forced = mori_fact_int(nic, NIC_FORCED_CLASS, -1);

		nics++;
		if (forced >= 0 && forced <= UINT8_MAX)
			counts[forced >> MORI_DSCP_SHIFT]++;
	}
	for (int dscp = 0; dscp < MORI_DSCPS; dscp++)
		if (2 * counts[dscp] > nics)
			return dscp;
	return MORI_UNSET;
}

static const struct named nothing_named = {
	MORI_UNSET, MORI_UNSET, MORI_UNSET, { MORI_UNSET, MORI_UNSET }, { MORI_UNSET, MORI_UNSET }
};

struct mori_choice mori_class_choose(const json_t *profile, const json_t *node)
{
	struct named named = nothing_named;
	struct tally tally = { 0 };
	struct mori_policy policy;

	mori_each_fabric_nic(nic, node) {
		count_nic(nic, &tally);
		if (named.profile.dscp == MORI_UNSET &&
		    mori_profile_policy(profile, mori_fact_text(nic, NIC_VENDOR, ""), &policy))
			named.profile =
				(struct mori_roce_class){ policy.roce_priority, policy.roce_dscp };
	}
	named.forced = mori_forced_dscp(node);
	named.mori_rdma = mori_variable_dscp(node, "MORI_RDMA");
	named.nccl_ib = mori_variable_dscp(node, "NCCL_IB");
	mori_roce_class_recorded(node, &named.record);
	named.record_is_guess =
		mori_fact_is(mori_fact(node, HOST_RECORDED_CLASS), CLASS_ORIGIN, "guess");
	return choose(&tally, &named);
}

struct mori_choice mori_class_of_nic(const json_t *nic)
{
	struct tally tally = { 0 };

	count_nic(nic, &tally);
	return choose(&tally, &nothing_named);
}

struct mori_choice mori_class_of_run(const struct mori_run *run)
{
	int votes[MORI_PRIORITIES][MORI_DSCPS] = { 0 }, most = 0;
	struct mori_choice best = { 0 };

	mori_each_node(node, run) {
		struct mori_choice own =
			mori_class_choose(mori_fact(run->facts, RUN_PROFILE), node);
		int count = own.found ? ++votes[own.roce.priority][own.roce.dscp] : -1;

		if (count > most || (count == most && own.evidence > best.evidence)) {
			best = own;
			most = count;
		}
	}
	return best;
}

const char *mori_choice_reason(const struct mori_choice *choice)
{
	static const char *const reasons[] = {
		[MORI_EVIDENCE_MOST_NICS] = "most NICs have it",
		[MORI_EVIDENCE_WEAK_RECORD] = "the last setup recorded it",
		[MORI_EVIDENCE_MOVED] = "it was mapped to a lossless priority",
		[MORI_EVIDENCE_DCQCN] = "congestion control is set for it",
		[MORI_EVIDENCE_NCCL_IB_TC] = "NCCL_IB_TC names it",
		[MORI_EVIDENCE_MORI_RDMA_TC] = "MORI_RDMA_TC names it",
		[MORI_EVIDENCE_RECORD] = "the last setup recorded it",
		[MORI_EVIDENCE_PROFILE] = "the profile states it",
		[MORI_EVIDENCE_FORCED] = "the driver forces it",
	};

	return reasons[choice->evidence];
}

char *mori_choice_doubt(const struct mori_choice *choice)
{
	char list[MORI_RANGES_SIZE];

	return mori_format(
		"DSCP %d on priority %d is a guess: the NICs carry DSCP %s without loss, "
		"and the switches may honour only one",
		choice->roce.dscp, choice->roce.priority, mori_ranges(choice->candidates, list));
}
