/* What each NIC's switch port says of itself through LLDP. */
#include "cli/rules/switch.h"

#include "cli/analysis/cabling.h"
#include "cli/rules/class.h"

/* Among more nodes, a line for each NIC would bury the report. */
#define MAX_NODES_LISTED 2

struct switch_rule {
	void (*judge)(struct mori_case *c, const json_t *lldp);
};

bool mori_lldp_applies(const json_t *node)
{
	mori_each_fabric_nic(nic, node)
		if (!mori_fact_true(nic, NIC_INFINIBAND))
			return true;
	return false;
}

bool mori_lldp_was_read(const json_t *node)
{
	mori_each_fabric_nic(nic, node)
		if (mori_fact(nic, NIC_LLDP))
			return true;
	return false;
}

void mori_skip_without_lldp(struct mori_case *c)
{
	mori_skip(c, "LLDP was not read; run lldpd, or add --lldp");
}

/* A bond's silent member outranks the other's pass. Silence counts only if it was listened to. */
static void report_unheard(struct mori_case *c, const json_t *lldp)
{
	bool bonded = json_array_size(mori_fact(c->nic, NIC_LLDP)) > 1;

	if (mori_fact_stored(lldp, LLDP_CHASSIS)) {
		mori_unknown(c, "%s switch port is unknown: %s", bonded ? "a member's" : "its",
			     mori_fact_why(lldp, LLDP_CHASSIS));
		mori_note_unread(c, lldp, LLDP_CHASSIS);
	} else if (bonded && mori_latest_status(c) > MORI_SKIP) {
		mori_info(c, "lldpd knows no switch on one of its bond's members");
	} else {
		mori_skip(c, "lldpd knows no switch on its port");
	}
}

static void judge_nic(struct mori_case *c)
{
	const struct switch_rule *rule = c->rule->data;

	if (!json_array_size(mori_fact(c->nic, NIC_LLDP)))
		mori_skip(c, "it has no Ethernet interface here, on which to hear LLDP");
	mori_each_fact(lldp, c->nic, NIC_LLDP)
		if (mori_fact_text(lldp, LLDP_CHASSIS, NULL))
			rule->judge(c, lldp);
	mori_each_fact(lldp, c->nic, NIC_LLDP)
		if (!mori_fact_text(lldp, LLDP_CHASSIS, NULL))
			report_unheard(c, lldp);
}

static void judge_switch_ports(struct mori_case *c)
{
	if (!mori_lldp_applies(c->node))
		return;
	if (!mori_lldp_was_read(c->node)) {
		mori_skip_without_lldp(c);
		return;
	}
	mori_each_fabric_nic(nic, c->node) {
		mori_case_at_nic(c, c->node, nic);
		mori_case_next(c);
		judge_nic(c);
	}
}

static void port_is_named(struct mori_case *c, const json_t *lldp MORI_UNUSED)
{
	MORI_AUTO_TEXT struct mori_text ports = { 0 };
	MORI_AUTO_CABLING struct mori_cabling cabling = { 0 };

	if (mori_run_size(c->run) <= MAX_NODES_LISTED && c->latest < 0)
		cabling = mori_cabling_of(c->run);
	for (int i = 0; i < cabling.cable_count; i++)
		if (cabling.cables[i].nic == c->nic)
			mori_cable_describe(&cabling, &cabling.cables[i], &ports);
	if (c->latest < 0)
		mori_pass(c, "it is cabled to %s",
			  ports.length ? ports.data : "a switch port that LLDP names");
}

static void pfc_agrees(struct mori_case *c, const json_t *lldp)
{
	char there[MORI_RANGES_SIZE], here[MORI_RANGES_SIZE];
	struct mori_roce_class roce;
	struct mori_qos qos;
	uint64_t pfc;

	if (!mori_fact(lldp, LLDP_PFC)) {
		mori_skip(c, "its switch port does not advertise its PFC (DCBX)");
		return;
	}
	if (!mori_ranges_parse(mori_fact_text(lldp, LLDP_PFC, "?"), MORI_PRIORITIES - 1, &pfc)) {
		mori_unknown(c, "its switch port's PFC is unknown: the snapshot is damaged there");
		return;
	}
	if (!mori_setting_known(c, NIC_QOS, "the QoS", mori_qos_of(c->nic, &qos)))
		return;
	mori_ranges(pfc, there);
	mori_ranges(qos.pfc, here);
	if (!mori_roce_class_in_use(c, &qos, &roce))
		mori_info(
			c,
			"its switch port has PFC on priority %s, and the NIC has no lossless class",
			there);
	else if (!pfc)
		mori_fail(c, "its switch port has PFC off, and RoCE is on priority %d",
			  roce.priority);
	else if (!mori_bit(pfc, roce.priority))
		mori_fail(c, "its switch port has PFC on priority %s, and RoCE is on priority %d",
			  there, roce.priority);
	else if (pfc != qos.pfc)
		mori_info(
			c,
			"its switch port has PFC on priority %s and the NIC on %s; RoCE's is among both",
			there, here);
	else
		mori_pass(c, "its switch port has PFC on priority %s too", there);
}

const struct mori_rule mori_switch_port_rules[] = {
	{ "nic.switch_port", MORI_PER_NODE, judge_switch_ports,
	  "without LLDP, no fix names a switch port, and no wrong cable or bad leaf is found",
	  .data = &(const struct switch_rule){ port_is_named } },
	{ 0 },
};

const struct mori_rule mori_switch_pfc_rules[] = {
	{ "nic.switch_pfc", MORI_PER_NODE, judge_switch_ports,
	  "PFC is hop by hop: a switch port without it on RoCE's priority drops packets under load",
	  "turn on PFC for that priority on its switch port, or state the switches' ROCE_PRIO in the profile and run sudo mori setup",
	  "qos.class,qos.profile", .data = &(const struct switch_rule){ pfc_agrees } },
	{ 0 },
};
