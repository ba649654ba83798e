/* What each NIC should have. Without a profile, the class that the site has chosen stays. */
#include "cli/model/profile.h"
#include "cli/rules/siblings.h"
#include "cli/setup/boot.h"
#include "vendors/link.h"

static bool carries(const struct mori_vendor_nic *nic, struct mori_roce_class roce)
{
	return nic->has_qos && (nic->qos.trusts_dscp || nic->qos.on_vlan) &&
	       mori_roce_class_is_carried(&nic->qos, roce);
}

bool mori_nic_is_sound(const struct mori_vendor_nic *nic, struct mori_roce_class roce)
{
	return carries(nic, roce) && !nic->qos.odd_member[0] && !nic->qos.ambiguous &&
	       nic->qos.share[roce.priority];
}

static bool have_same_qos(const struct mori_qos *a, const struct mori_qos *b)
{
	return a->pfc == b->pfc && a->acks == b->acks &&
	       !memcmp(a->priority, b->priority, sizeof(a->priority)) &&
	       !memcmp(a->share, b->share, sizeof(a->share));
}

/* Of @vendor's NICs, or with NULL of all, the sound NIC whose QoS is the commonest. */
static const struct mori_vendor_nic *find_typical(const struct mori_setup *setup,
						  const struct mori_vendor_ops *vendor,
						  struct mori_roce_class roce)
{
	const struct mori_vendor_nic *best = NULL;
	int most = 0;

	mori_each_read_nic(nic, setup) {
		int alike = 0;

		if ((vendor && nic->vendor != vendor) || !mori_nic_is_sound(nic, roce))
			continue;
		mori_each_read_nic(other, setup)
			alike += other->has_qos && have_same_qos(&nic->qos, &other->qos);
		if (alike > most) {
			best = nic;
			most = alike;
		}
	}
	return best;
}

/* Without other evidence, a class is the site's only if most NICs that have one carry it. */
static const struct mori_vendor_nic *find_example(const struct mori_setup *setup,
						  const struct mori_choice *choice)
{
	const struct mori_vendor_nic *example;

	if (!choice->found || (choice->evidence == MORI_EVIDENCE_MOST_NICS &&
			       2 * choice->carriers <= choice->lossless_nics))
		return NULL;
	example = find_typical(setup, NULL, choice->roce);
	mori_each_read_nic(nic, setup)
		if (!example && (choice->carriers ? carries(nic, choice->roce) : nic->has_qos))
			example = nic;
	return example;
}

static bool has_own_priority(const struct mori_qos *qos, int dscp, const struct mori_policy *policy)
{
	return qos->priority[dscp] > 0 && qos->priority[dscp] != policy->roce_priority;
}

/* What most NICs put on their CNPs; failing that, the DSCP that the QoS has a strict class for. */
static int site_cnp_dscp(const struct mori_setup *setup, const struct mori_qos *qos,
			 const struct mori_policy *policy)
{
	MORI_AUTO_JSON json_t *values = json_array();
	size_t count;
	int dscp;

	mori_each_read_nic(nic, setup)
		if (nic->has_dcqcn && nic->dcqcn.enabled && nic->dcqcn.cnp_dscp > 0 &&
		    nic->dcqcn.cnp_dscp < MORI_DSCPS && nic->dcqcn.cnp_dscp != policy->roce_dscp)
			json_array_append_new(values, json_integer(nic->dcqcn.cnp_dscp));
	dscp = mori_json_int(mori_most_common(values, &count), "", MORI_UNSET);
	if (dscp != MORI_UNSET || has_own_priority(qos, policy->cnp_dscp, policy))
		return dscp != MORI_UNSET ? dscp : policy->cnp_dscp;
	for (dscp = 0; dscp < MORI_DSCPS; dscp++)
		if (has_own_priority(qos, dscp, policy) &&
		    qos->share[qos->priority[dscp]] == MORI_SHARE_STRICT)
			return dscp;
	return policy->cnp_dscp + (policy->cnp_dscp == policy->roce_dscp);
}

static void adopt_class(const struct mori_setup *setup, const struct mori_qos *qos,
			struct mori_roce_class roce, struct mori_policy *policy)
{
	policy->roce_priority = roce.priority;
	policy->roce_dscp = roce.dscp;
	if (qos->share[roce.priority] > 0 && qos->share[roce.priority] < 100)
		policy->roce_share = qos->share[roce.priority];
	policy->cnp_dscp = site_cnp_dscp(setup, qos, policy);
	if (has_own_priority(qos, policy->cnp_dscp, policy))
		policy->cnp_priority = qos->priority[policy->cnp_dscp];
	else if (policy->cnp_priority == roce.priority)
		policy->cnp_priority++;
	if (qos->limit_gbps[policy->cnp_priority])
		policy->cnp_limit_gbps = qos->limit_gbps[policy->cnp_priority];
}

static void adopt_tuning(const struct mori_setup *setup, const struct mori_vendor_ops *vendor,
			 struct mori_policy *policy)
{
	policy->keep_dcqcn = true;
	mori_each_read_nic(nic, setup) {
		if (nic->vendor != vendor || !nic->has_dcqcn || !nic->dcqcn.enabled)
			continue;
		for (int i = 0; i < MORI_TUNABLES; i++)
			if (nic->dcqcn.tunables[i] != MORI_UNSET)
				policy->tunables[i] = nic->dcqcn.tunables[i];
		if (nic->dcqcn.profile != MORI_UNSET)
			policy->dcqcn_profile = nic->dcqcn.profile;
		return;
	}
}

/* A power cycle wipes the NICs, while the switches and the other nodes keep the class. */
static void recall_class(const json_t *node, struct mori_policy *policy)
{
	struct mori_roce_class roce = { policy->roce_priority, policy->roce_dscp };

	mori_roce_class_recorded(node, &roce);
	policy->roce_priority = roce.priority;
	policy->roce_dscp =
		mori_forced_dscp(node) != MORI_UNSET ? mori_forced_dscp(node) : roce.dscp;
	policy->cnp_priority += policy->cnp_priority == policy->roce_priority;
	policy->cnp_dscp += policy->cnp_dscp == policy->roce_dscp;
}

struct mori_desired mori_setup_desired(const struct mori_setup *setup,
				       const struct mori_vendor_ops *vendor)
{
	struct mori_desired desired = { .source = MORI_DESIRED_PROFILE };
	const struct mori_vendor_nic *example;

	if (mori_profile_policy(setup->profile, vendor->name, &desired.policy))
		return desired;
	if (setup->site)
		setup = setup->site;
	desired.choice = mori_class_choose(NULL, setup->node);
	example = find_example(setup, &desired.choice);
	desired.source = example ? MORI_DESIRED_SITE : MORI_DESIRED_DEFAULTS;
	if (example)
		adopt_class(setup, &example->qos, desired.choice.roce, &desired.policy);
	else
		recall_class(setup->node, &desired.policy);
	adopt_tuning(setup, vendor, &desired.policy);
	return desired;
}

/* Whether a copy of @model would remove more than a lossless class that has moved. */
static bool has_more_than(const struct mori_qos *qos, const struct mori_qos *model)
{
	return (qos->pfc & ~model->pfc && __builtin_popcount(qos->pfc) > 1) ||
	       qos->acks & ~model->acks;
}

static const struct mori_vendor_nic *find_model(const struct mori_setup *setup,
						const struct mori_vendor_nic *nic,
						const struct mori_desired *desired)
{
	const struct mori_vendor_nic *model;

	if (desired->source != MORI_DESIRED_SITE)
		return NULL;
	if (mori_nic_is_sound(nic, mori_desired_class(desired)))
		return nic;
	model = find_typical(setup->site ? setup->site : setup, nic->vendor,
			     mori_desired_class(desired));
	return model && !has_more_than(&nic->qos, &model->qos) ? model : NULL;
}

/* A profile replaces a class that an earlier setup made. A class that the site made stays. */
static void note_former_class(const struct mori_setup *setup, const struct mori_vendor_nic *nic,
			      struct mori_desired *desired)
{
	struct mori_roce_class former;

	if (desired->source != MORI_DESIRED_PROFILE ||
	    !mori_roce_class_recorded(setup->node, &former) ||
	    mori_fact(mori_fact(setup->node, HOST_RECORDED_CLASS), CLASS_ORIGIN) ||
	    !carries(nic, former) || carries(nic, mori_desired_class(desired)))
		return;
	desired->policy.former_priority = former.priority;
	desired->policy.former_dscp = former.dscp;
}

/* DCQCN that is on may be set for a class that we cannot see, so our defaults would break it. */
static bool may_be_the_sites(const struct mori_vendor_nic *nic, const struct mori_desired *desired)
{
	return desired->source == MORI_DESIRED_DEFAULTS && !nic->has_qos && !nic->qos_never_set &&
	       nic->has_dcqcn && nic->dcqcn.enabled;
}

json_t *mori_states_add(json_t *states, const struct mori_vendor_nic *nic, json_t *settings)
{
	json_t *state = mori_json_append_object(states);

	mori_json_set_text(state, "pci", nic->pci);
	mori_json_set_text(state, "name", nic->name);
	mori_json_set_text(state, "vendor", nic->vendor->name);
	json_object_set(state, "settings", settings);
	return state;
}

static void want_nic(const struct mori_setup *setup, const struct mori_vendor_nic *nic,
		     struct mori_plan *plan, json_t *settings)
{
	struct mori_desired desired = mori_setup_desired(setup, nic->vendor);
	const struct mori_vendor_nic *model = find_model(setup, nic, &desired);

	note_former_class(setup, nic, &desired);
	if (mori_boot_replay(setup->saved, nic, &desired, settings))
		model = nic;
	if (!may_be_the_sites(nic, &desired))
		nic->vendor->want(plan, nic, &desired.policy, model, settings);
	mori_link_want(plan, &setup->reading.machine, nic, settings);
}

void mori_setup_want(const struct mori_setup *setup, struct mori_plan *plan, json_t **wanted,
		     json_t **before)
{
	*wanted = json_array();
	*before = json_array();
	mori_each_read_nic(nic, setup) {
		MORI_AUTO_JSON json_t *settings = json_deep_copy(nic->settings),
				      *old = json_object();
		json_t *value, *state;
		const char *name;
		void *next;

		want_nic(setup, nic, plan, settings);
		/* Restoring the empty QoS that netlink shows would erase the hidden one. */
		json_object_foreach_safe(settings, next, name, value) {
			if (json_equal(value, json_object_get(nic->settings, name)))
				json_object_del(settings, name);
			else if (!mori_setting_is_qos(name) || !mori_nic_may_hide_qos(nic))
				json_object_set(old, name, json_object_get(nic->settings, name));
		}
		if (json_object_size(settings)) {
			mori_states_add(*wanted, nic, settings);
			state = mori_states_add(*before, nic, old);
			json_object_set_new(
				state, "link",
				mori_link_describe(mori_node_nic(setup->node, nic->name)));
			if (json_object_size(old) < json_object_size(settings))
				mori_json_set_bool(state, "qos_unread", true);
		}
	}
}
