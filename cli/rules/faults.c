#include "cli/rules/faults.h"

bool mori_skip_unprobed(struct mori_case *c, bool peers)
{
	const char *why = mori_fact_text(c->run->facts, RUN_UNPROBED, NULL);

	if (c->run->mesh.agent_count > peers)
		return false;
	if (why)
		mori_skip(c, "%s", why);
	else if (json_array_size(mori_fact(c->run->facts, RUN_PROBLEMS)))
		mori_skip(c, "no peer was reached");
	else
		mori_skip(c, "no peer was named; run 'mori check PEER'");
	return true;
}

/* Runtime messages start with the device's name, which the finding has already. */
static const char *without_device(const struct mori_mesh *mesh, const struct mori_probe *probe)
{
	const char *detail = probe->detail ? probe->detail : "no reason was given";

	for (int end = 0; end < 2; end++) {
		const char *name = mesh->ports[end ? probe->to : probe->from].name;

		if (mori_starts_with(detail, name) && mori_starts_with(detail + strlen(name), ": "))
			return detail + strlen(name) + 2;
	}
	return detail;
}

static char *describe_symptom(const struct mori_case *c, const struct mori_blame *blame,
			      const struct mori_probe *probe)
{
	struct mori_limit limit = mori_speed_limit(&blame->thresholds, &c->run->mesh, probe);
	const char *detail = without_device(&c->run->mesh, probe);

	switch (probe->outcome) {
	case MORI_NO_PATH:
		return mori_format("nothing arrives (%s)", detail);
	case MORI_SIZE_LIMIT:
		return mori_format("writes of %d bytes arrive and larger ones do not",
				   probe->largest_size);
	case MORI_CORRUPT:
		return mori_format("wrong bytes arrive (%s)", detail);
	case MORI_BROKE:
		return mori_format("transfers fail under load (%s)", detail);
	default:
		break;
	}
	if (probe->kind == MORI_LATENCY)
		return mori_format("latency is %.3g us, above %.3g (%s)", probe->figure,
				   limit.value, limit.basis);
	return mori_format("bandwidth is %.3g Gb/s, below %.3g (%s)", probe->figure, limit.value,
			   limit.basis);
}

static const char *describe_inquiry(const struct mori_fault_rule *fault_rule)
{
	if (fault_rule->inquiry.gpu)
		return "from GPU memory, ";
	return fault_rule->inquiry.local ? "within its node, " : "";
}

static char *describe_place(const struct mori_case *c, const struct mori_blame *blame,
			    const struct mori_fabric_fault *fault)
{
	const struct mori_port *ports = c->run->mesh.ports;
	const struct mori_tally *tally = &blame->tallies[fault->port];
	int far = fault->worst->from == fault->port ? fault->worst->to : fault->worst->from;

	switch (fault->culprit) {
	case MORI_CULPRIT_ALL:
		return mori_format("between all NICs that were tried");
	case MORI_CULPRIT_RAIL:
		return mori_format("on rail %d (%s) of %d nodes",
				   mori_port_number(&c->run->mesh, fault->port),
				   ports[fault->port].name, fault->size);
	case MORI_CULPRIT_NODE:
		return mori_format(
			"on every NIC of this node, with partners that work with others");
	case MORI_CULPRIT_NIC:
		return mori_format("with %d of %d partners, which work with others", tally->bad,
				   tally->bad + tally->good);
	case MORI_CULPRIT_EITHER_END:
		return mori_format("with %s %s, and no other path tells which end is at fault",
				   mori_port_node(c->run, far), ports[far].name);
	case MORI_CULPRIT_SPLIT:
		return mori_format(
			"between its group of %d nodes, which work with each other, and the rest",
			fault->size);
	default:
		return mori_format("between %s and %s %s, although both work with others",
				   ports[fault->port].name, mori_port_node(c->run, far),
				   ports[far].name);
	}
}

static void advise(struct mori_case *c, const struct mori_fabric_fault *fault)
{
	static const char *const fixes[] = {
		[MORI_CULPRIT_ALL] =
			"check what all paths share: the switches, VLANs, routes, firewall, MTU and QoS",
		[MORI_CULPRIT_RAIL] = "check that rail's switch and its uplinks",
		[MORI_CULPRIT_NODE] =
			"run 'mori diagnose' on that node, and check its routes, firewall and switch ports",
		[MORI_CULPRIT_EITHER_END] =
			"check both NICs' cables and switch ports; a third node tells them apart: mori check NODE NODE",
		[MORI_CULPRIT_SPLIT] =
			"check the uplinks and routes between that group's switch and the others",
		[MORI_CULPRIT_PAIR] = "check the route and the switch links between those two",
	};
	bool own_advice = fault->worst->outcome == MORI_SIZE_LIMIT ||
			  fault->worst->outcome == MORI_CORRUPT || fault->worst->gpu;

	if (!own_advice && fixes[fault->culprit])
		mori_fix(c, "%s", fixes[fault->culprit]);
	else if (fault->culprit == MORI_CULPRIT_NIC && !own_advice && !c->run->mesh.tcp)
		mori_fix(c, "%s; until then, run jobs there with MORI_RDMA_DEVICES=^%s",
			 c->rule->fix, mori_shell_word(c, c->device));
}

static bool is_sound_from_host(const struct mori_case *c, const struct mori_blame *blame,
			       const struct mori_probe *probe)
{
	const struct mori_probe *host = probe->gpu ? mori_mesh_twin(&c->run->mesh, probe) : NULL;

	return host && host->outcome == MORI_ARRIVED &&
	       mori_speed_badness(&blame->thresholds, &c->run->mesh, host) <= 0;
}

static void advise_on_leaf(struct mori_case *c, const struct mori_leaf *leaf)
{
	if (leaf->worst.probe->outcome == MORI_SIZE_LIMIT)
		mori_fix(c, "raise the MTU of the %s of switch %s to the NICs' (at least 4200)",
			 leaf->fault == MORI_LEAF_UPLINKS ? "uplinks" : "ports", leaf->name);
	else if (leaf->fault == MORI_LEAF_PORTS)
		mori_fix(c,
			 "check the log of switch %s, and its ports' VLANs, PFC and error counters",
			 leaf->name);
	else
		mori_fix(c, "check the uplinks, routes and error counters of switch %s",
			 leaf->name);
}

/* An earlier rule's finding explains this one only if it is about the same leaf. */
static void link_to_same_leaf(struct mori_case *c, const char *subject)
{
	struct mori_finding *all = c->findings->items, *own = &all[c->latest];

	mori_limit_causes(c, "");
	for (int i = 0; i < c->latest && own->cause < 0; i++)
		if (!all[i].node && all[i].status >= own->status && own->status >= MORI_WARN &&
		    mori_starts_with(all[i].message, subject) &&
		    mori_rule_matches(all[i].rule->id, c->rule->causes))
			own->cause = i;
}

/* The finding has no node: the nodes on other leaves stay healthy. Returns its index, or -1. */
static int report_leaf(struct mori_case c, const struct mori_fault_rule *fault_rule,
		       const struct mori_blame *blame, struct mori_fabric_fault fault)
{
	const struct mori_leaf *leaf = &blame->leaves.items[fault.leaf];
	MORI_AUTO_FREE char *symptom = describe_symptom(&c, blame, fault.worst);
	MORI_AUTO_FREE char *subject = mori_format("switch %s: ", leaf->name), *place = NULL;
	enum mori_severity status;

	/* It is as serious as the faults that it stands for. */
	fault.culprit = leaf->fault == MORI_LEAF_PORTS ? MORI_CULPRIT_NIC : MORI_CULPRIT_PAIR;
	status = fault_rule->weigh ? fault_rule->weigh(&c, &fault) : MORI_FAIL;
	if (status == MORI_SKIP)
		return -1;
	if (leaf->fault == MORI_LEAF_PORTS)
		place = mori_format("on %d of the %d NICs that were probed on it", leaf->failing,
				    leaf->probed);
	else if (leaf->fault == MORI_LEAF_UPLINKS)
		place = mori_format(
			"on every path that leaves it, while its NICs work with each other");
	else
		place = mori_format("between %d pairs of NICs, which share only this switch",
				    leaf->failing);
	mori_case_at_nic(&c, NULL, NULL);
	mori_case_next(&c);
	mori_find(&c, status, "%s%s%s; seen %s", subject, describe_inquiry(fault_rule), symptom,
		  place);
	mori_name_culprit(&c, mori_culprit_names[MORI_CULPRIT_LEAF]);
	c.findings->items[c.latest].names_itself = true;
	advise_on_leaf(&c, leaf);
	link_to_same_leaf(&c, subject);
	return c.latest;
}

static void report_nic_on_leaf(struct mori_case *c, const struct mori_blame *blame,
			       const struct mori_fabric_fault *fault, int cause)
{
	const char *name = blame->leaves.items[fault->leaf].name;

	mori_case_at_port(c, fault->port);
	mori_find(c, c->findings->items[cause].status, "its paths go through switch %s", name);
	mori_name_culprit(c, mori_culprit_names[fault->culprit]);
	mori_fix(c, "check switch %s first, and then its own cable", name);
}

static void report(struct mori_case *c, const struct mori_fault_rule *fault_rule,
		   const struct mori_blame *blame, const struct mori_fabric_fault *fault)
{
	enum mori_severity status = fault_rule->weigh ? fault_rule->weigh(c, fault) : MORI_FAIL;
	MORI_AUTO_FREE char *symptom = NULL, *place = NULL;

	if (status == MORI_SKIP)
		return;
	if (fault->culprit > MORI_CULPRIT_RAIL)
		mori_case_at_port(c, fault->port);
	if (fault->culprit == MORI_CULPRIT_NODE || fault->culprit == MORI_CULPRIT_PAIR)
		c->device = NULL;
	symptom = describe_symptom(c, blame, fault->worst);
	place = describe_place(c, blame, fault);
	mori_find(c, status, "%s%s%s; seen %s",
		  is_sound_from_host(c, blame, fault->worst)
			  ? "a GPUDirect fault, since host memory works: "
			  : "",
		  describe_inquiry(fault_rule), symptom, place);
	mori_name_culprit(c, mori_culprit_names[fault->culprit]);
	advise(c, fault);
}

/* @leaf_findings has the index of each guilty leaf's finding, or -1 if this rule leaves it out. */
static void report_any(struct mori_case *c, const struct mori_blame *blame,
		       const struct mori_fabric_fault *fault, int *leaf_findings)
{
	int cause;

	if (fault->culprit == MORI_CULPRIT_LEAF) {
		leaf_findings[fault->leaf] = report_leaf(*c, c->rule->data, blame, *fault);
		return;
	}
	cause = fault->leaf < 0 ? -1 : leaf_findings[fault->leaf];
	c->latest = -1;
	if (fault->culprit != MORI_CULPRIT_ON_LEAF)
		report(c, c->rule->data, blame, fault);
	else if (cause >= 0)
		report_nic_on_leaf(c, blame, fault, cause);
	if (cause >= 0 && mori_latest_status(c) >= MORI_WARN &&
	    c->findings->items[cause].status >= mori_latest_status(c))
		c->findings->items[c->latest].cause = cause;
}

void mori_report_faults(struct mori_case *c)
{
	const struct mori_fault_rule *fault_rule = c->rule->data;
	struct mori_blame blame;
	const struct mori_mesh *mesh = &c->run->mesh;
	MORI_AUTO_FREE int *leaf_findings = NULL;
	int next = 0;

	if (fault_rule->needs_peer && mori_skip_unprobed(c, true))
		return;
	blame = mori_blame(c->run, fault_rule->inquiry);
	leaf_findings = mori_alloc(blame.leaves.count, sizeof(*leaf_findings));
	while (next < blame.fault_count && blame.faults[next].culprit <= MORI_CULPRIT_RAIL)
		report_any(c, &blame, &blame.faults[next++], leaf_findings);
	for (int port = 0; port < mesh->port_count; port++) {
		const struct mori_mesh_agent *agent = &mesh->agents[mesh->ports[port].agent];
		bool blamed = blame.tallies[port].bad && !blame.tallies[port].good;

		/* With localhost, the second agent's findings join the first's. */
		if (port == agent->first_port && (!port || agent->node))
			mori_case_next(c);
		for (; next < blame.fault_count && blame.faults[next].port == port; next++) {
			report_any(c, &blame, &blame.faults[next], leaf_findings);
			blamed |= blame.faults[next].culprit != MORI_CULPRIT_PAIR;
		}
		mori_case_at_port(c, port);
		if (!blamed && !mesh->ports[port].error && fault_rule->otherwise)
			fault_rule->otherwise(c, &blame, port);
	}
	mori_blame_free(&blame);
}
