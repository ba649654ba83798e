/* What setup cannot reach, and who would be disturbed by it. */
#include "cli/setup/setup.h"
#include "runtime/base/root.h"

static void remark_on_kind(const json_t *nic, struct mori_plan *plan)
{
	const char *name = mori_fact_text(nic, NIC_NAME, "");

	if (!mori_fact_true(nic, NIC_HAS_DEVICE)) {
		mori_plan_remark(plan, MORI_REMARK_GAP, name,
				 "it has no RDMA device, and is left out; 'mori check' says why");
		return;
	}
	switch (mori_view_of(nic)) {
	case MORI_VIEW_INFINIBAND:
		mori_plan_remark(plan, MORI_REMARK_NOTE, name, "native InfiniBand needs no setup");
		break;
	case MORI_VIEW_SOFTWARE:
		mori_plan_remark(plan, MORI_REMARK_NOTE, name, "a software device needs no setup");
		break;
	case MORI_VIEW_VIRTUAL:
		mori_plan_remark(
			plan, MORI_REMARK_GAP, name,
			"a virtual function (VF) has the QoS and DCQCN of its port, and can "
			"neither see nor set them; run mori setup on the host");
		break;
	case MORI_VIEW_NO_PLUGIN:
		mori_plan_remark(
			plan, MORI_REMARK_GAP, name,
			"mori cannot set up this vendor's NICs; use the vendor's own tool");
		break;
	case MORI_VIEW_PLUGIN:
		break;
	}
}

static void remark_on_hidden_qos(const struct mori_setup *setup, const struct mori_vendor_nic *nic,
				 struct mori_plan *plan)
{
	char sign[64] = "its driver's RoCE DSCP cannot be read";

	if (nic->has_dcqcn)
		snprintf(sign, sizeof(sign), "its driver sends RoCE on DSCP %d",
			 nic->dcqcn.roce_dscp);
	mori_plan_remark(plan, setup->force ? MORI_REMARK_NOTE : MORI_REMARK_BLOCKER, nic->name,
			 "%s, so it may have a class that only niccli shows; %s", sign,
			 setup->force ? "that is overwritten, and this cannot be undone"
				      : "install niccli, or overwrite it for good with --force");
}

/* What cannot be read cannot be put back, so it is not changed. */
static void remark_on_unread(const struct mori_setup *setup, const struct mori_vendor_nic *nic,
			     struct mori_plan *plan)
{
	const struct mori_vendor_error *qos = &nic->qos_error, *dcqcn = &nic->dcqcn_error;

	if (mori_nic_may_hide_qos(nic))
		remark_on_hidden_qos(setup, nic, plan);
	else if (nic->qos_never_set)
		mori_plan_remark(plan, MORI_REMARK_NOTE, nic->name,
				 "it is taken to have no QoS: %s", qos->why);
	else if (!nic->has_qos)
		mori_plan_remark(plan, MORI_REMARK_GAP, nic->name,
				 "its QoS is unknown, and is left as it is: %s; %s", qos->why,
				 qos->fix);
	else if (nic->qos.firmware_dcbx && !setup->force)
		mori_plan_remark(plan, MORI_REMARK_NOTE, nic->name,
				 "its QoS follows the switch's, through its firmware's DCBX");
	if (!nic->has_dcqcn)
		mori_plan_remark(plan, *dcqcn->fix ? MORI_REMARK_GAP : MORI_REMARK_NOTE, nic->name,
				 "its DCQCN is unknown, and is left as it is: %s%s%s", dcqcn->why,
				 *dcqcn->fix ? "; " : "", dcqcn->fix);
}

void mori_setup_remark_on_nics(const struct mori_setup *setup, struct mori_plan *plan)
{
	mori_each_fact(name, setup->node, CHOICE_ABSENT)
		mori_plan_remark(plan, MORI_REMARK_GAP, mori_json_text(name, "", ""),
				 "it did not appear within %g s", setup->wait_seconds);
	mori_each_fact(nic, setup->node, NODE_NICS)
		if (mori_fact_true(nic, NIC_FABRIC))
			remark_on_kind(nic, plan);
	mori_each_read_nic(nic, setup)
		remark_on_unread(setup, nic, plan);
}

static long find_process(const char *root, const char *wanted)
{
	MORI_AUTO_NAMES struct mori_names processes = { 0 };
	long pid = 0;
	char name[32];

	mori_root_list(root, &processes, "/proc");
	for (size_t i = 0; i < processes.count && !pid; i++)
		if (!mori_root_read(root, name, sizeof(name), "/proc/%s/comm",
				    processes.names[i]) &&
		    !strcmp(name, wanted))
			mori_parse_long(processes.names[i], 1, INT_MAX, &pid);
	return pid;
}

static bool is_function_of(const char *root, const json_t *other, const struct mori_vendor_nic *nic)
{
	char parent[32];

	if (mori_root_link_name(root, parent, sizeof(parent), "/sys/bus/pci/devices/%s/physfn",
				mori_fact_text(other, DEVICE_PCI, "")))
		return false;
	for (int i = 0; i < nic->port_count; i++)
		if (!strcmp(parent, nic->ports[i].pci))
			return true;
	return false;
}

/* The pods on a NIC's VFs share its link and its QoS. */
static void guard_users(const struct mori_setup *setup, const struct mori_vendor_nic *nic,
			struct mori_plan *plan, enum mori_remark_kind kind)
{
	MORI_AUTO_TEXT struct mori_text users = { 0 };

	mori_each_fact(other, setup->node, NODE_NICS) {
		bool own = mori_fact_is(other, NIC_NAME, nic->name);

		if (!own && !is_function_of(setup->target.node.root, other, nic))
			continue;
		mori_each_fact(user, other, NIC_USERS)
			mori_text_item(&users, ", ", "%s (pid %ld)%s%s",
				       mori_fact_text(user, USER_NAME, "?"),
				       mori_fact_int(user, USER_PID, -1), own ? "" : " on its VF ",
				       own ? "" : mori_fact_text(other, NIC_NAME, "?"));
	}
	if (users.length)
		mori_plan_remark(plan, kind, nic->name, "it is in use by %.400s%s", users.data,
				 setup->force ? "" : "; end that first, or pass --force");
}

/* Adds a blocker for each process that @plan's steps would disturb. */
static void guard(const struct mori_setup *setup, struct mori_plan *plan)
{
	enum mori_remark_kind kind = mori_setup_obstacle(setup);
	bool through_dcb = false;
	long lldpad;

	for (size_t i = 0; i < plan->step_count; i++)
		if (!i || plan->steps[i].nic != plan->steps[i - 1].nic)
			guard_users(setup, plan->steps[i].nic, plan, kind);
	for (size_t i = 0; i < plan->step_count; i++)
		through_dcb |= plan->steps[i].flags & MORI_STEP_DCB;
	lldpad = through_dcb ? find_process(setup->target.node.root, "lldpad") : 0;
	if (lldpad)
		mori_plan_remark(
			plan, kind, NULL,
			"lldpad (pid %ld) is running, and can overwrite the QoS at any time; "
			"stop it with 'sudo systemctl disable --now lldpad.socket lldpad'%s",
			lldpad, setup->force ? "" : ", or pass --force");
}

bool mori_setup_propose(const struct mori_setup *setup, struct mori_plan *plan)
{
	guard(setup, plan);
	setup->printer->plan(setup, plan);
	if (!mori_plan_has_remark(plan, MORI_REMARK_BLOCKER))
		return true;
	mori_setup_fail(setup, "refused; nothing was changed");
	return false;
}
