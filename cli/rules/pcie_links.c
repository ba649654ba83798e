/*
 * The PCIe links on the path of each NIC and GPU: whether they answer, their speed, their errors.
 */
#include "cli/analysis/speed.h"
#include "cli/rules/devices.h"
#include "cli/rules/log.h"

/* A healthy link corrects a handful of errors while it trains. */
#define MANY_CORRECTED 100
/* A GPU at half its link's speed is slow; at a quarter, it stalls every rank of its job. */
#define CRIPPLED_SHARE 0.25

static void devices_answer(struct mori_case *c)
{
	for (int i = c->path->length; i-- > 0;) {
		if (!mori_fact_true(c->path->functions[i], PCIE_FELL_OFF))
			continue;
		if (i)
			mori_fail(c, "the bridge %s above it no longer answers",
				  c->path->addresses[i]);
		else
			mori_fail(c, "it is listed on the PCI bus, but no longer answers");
		return;
	}
	if (mori_fact_false(c->path->functions[0], PCIE_FELL_OFF))
		mori_pass(c, "the %s answers on the PCI bus", mori_case_noun(c));
	else
		mori_unknown(c, "whether the %s answers is unknown: %s", mori_case_noun(c),
			     mori_fact_why(c->path->functions[0], PCIE_CONFIG));
}

struct link {
	double speed, width, max_speed, max_width; /* 0 if neither end tells */
};

static double lower_of_both(const struct mori_path *path, int at, enum mori_fact fact)
{
	double below = mori_fact_real(path->functions[at], fact, -1);
	double above =
		at + 1 < path->length ? mori_fact_real(path->functions[at + 1], fact, -1) : -1;

	return below > 0 && above > 0 ? MIN(below, above) : MAX(MAX(below, above), 0);
}

static struct link link_above(const struct mori_path *path, int at)
{
	return (struct link){ lower_of_both(path, at, PCIE_SPEED),
			      lower_of_both(path, at, PCIE_WIDTH),
			      lower_of_both(path, at, PCIE_MAX_SPEED),
			      lower_of_both(path, at, PCIE_MAX_WIDTH) };
}

static bool is_shared(const struct mori_case *c, int at)
{
	static const enum mori_fact kinds[] = { NODE_NICS, NODE_GPUS };

	for (size_t k = 0; at && k < ARRAY_SIZE(kinds); k++) {
		mori_each_fact(device, c->node, kinds[k]) {
			struct mori_path path = mori_path_of(c->node, device);

			if (mori_path_meets(c->path, &path) > 1 &&
			    mori_path_find(&path, c->path->addresses[at]) > 0)
				return true;
		}
	}
	return false;
}

/* The devices below a switch only show the fault of its uplink, unless they have @another. */
static void report_degraded(struct mori_case *c, int at, const struct link *link, bool instinct,
			    bool another)
{
	double gbps = mori_link_gbps(link->speed, link->width);
	double full = mori_link_gbps(link->max_speed, link->max_width);
	double needed = mori_fact_real(c->nic, NIC_GBPS, -1);
	enum mori_severity status = gbps < needed || (instinct && gbps <= CRIPPLED_SHARE * full)
					    ? MORI_FAIL
					    : MORI_WARN;
	MORI_AUTO_FREE char *state =
		mori_format("runs at %g GT/s x%g, and could at %g GT/s x%g", link->speed,
			    link->width, link->max_speed, link->max_width);
	MORI_AUTO_FREE char *place =
		at ? mori_format("the PCIe link above the bridge %s", c->path->addresses[at])
		   : mori_format("its PCIe link");
	const char *device = c->device;
	bool shared = is_shared(c, at);

	if (shared) {
		c->device = c->path->addresses[at];
		mori_find(c, status, "this switch's uplink %s", state);
		mori_fix(c,
			 "drain the node and power cycle it " MORI_ENDS_JOBS "; if the link stays "
			 "slow, have the board or cable between the switch and the CPU checked");
		c->device = device;
	}
	if (gbps < needed)
		mori_fail(c, "%s %s: %.0f Gb/s for a port of %g", place, state, gbps, needed);
	else
		mori_find(c, status, "%s %s", place, state);
	if (shared && !another)
		c->findings->items[c->latest].follows = c->path->addresses[at];
}

static void judge_links(struct mori_case *c)
{
	/* Only Instinct GPUs keep their link at full speed while idle. */
	bool slows_when_idle =
		!c->nic && (!mori_gpu_is_amd(c->gpu) || mori_fact_true(c->gpu, GPU_DISPLAY));
	double needed = mori_fact_real(c->nic, NIC_GBPS, -1), least = 0;
	struct link slowest = { 0 };
	bool degraded = false;

	/* Every other step of a path is inside a switch, and is no link. */
	for (int at = 0; at + 1 < c->path->length; at += 2) {
		struct link link = link_above(c->path, at);
		double gbps = mori_link_gbps(link.speed, link.width);

		if (!gbps || !link.max_speed || !link.max_width) {
			mori_unknown(c, "the state of the link above %s is unknown: %s",
				     c->path->addresses[at],
				     mori_fact_why(c->path->functions[at], PCIE_SPEED));
		} else if (link.width < link.max_width ||
			   (link.speed < link.max_speed && !slows_when_idle)) {
			report_degraded(c, at, &link, !c->nic && !slows_when_idle, degraded);
			degraded = true;
		} else if (!least || gbps < least) {
			least = gbps;
			slowest = link;
		}
	}
	if (least && least < needed) {
		mori_warn(c, "its PCIe path allows %g GT/s x%g: %.0f Gb/s for a port of %g",
			  slowest.speed, slowest.width, least, needed);
		mori_fix(c,
			 "move the card to a faster slot, or raise the slot's limit in the BIOS");
	}
	if (least)
		mori_pass(c, "the %s's PCIe path runs at %g GT/s x%g", mori_case_noun(c),
			  slowest.speed, slowest.width);
	if (!c->nic && !slows_when_idle && least &&
	    least < mori_link_gbps(mori_fact_real(c->path->functions[0], PCIE_MAX_SPEED, -1),
				   mori_fact_real(c->path->functions[0], PCIE_MAX_WIDTH, -1)))
		mori_info(c, "its slot allows only %g GT/s x%g", slowest.speed, slowest.width);
}

static void links_are_full(struct mori_case *c)
{
	if (!mori_fact_true(c->node, HOST_VIRTUAL_MACHINE))
		mori_judge_pci_devices(c, judge_links);
	else if (mori_has_hardware_nic(c->node) || mori_has_amd_gpu(c))
		mori_skip(c, "a virtual machine does not see the host's PCIe links and settings");
}

/* The counts are history. A device that has not recovered fails pcie.present or nic.port.
 */
static void errors_are_few(struct mori_case *c)
{
	const char *own = c->device;

	for (int i = 0; i < c->path->length; i++) {
		json_t *errors = mori_fact(c->path->functions[i], PCIE_AER);
		long fatal = mori_fact_count(c->path->functions[i], PCIE_FATAL);
		long nonfatal = mori_fact_count(c->path->functions[i], PCIE_NONFATAL);
		long corrected = mori_fact_count(c->path->functions[i], PCIE_CORRECTABLE);
		long lost, logged = mori_log_pcie_errors(c->node, c->path->addresses[i], &lost);

		c->device = i ? c->path->addresses[i] : own;
		if (fatal || nonfatal || corrected >= MANY_CORRECTED)
			mori_warn(
				c,
				"%s had %ld fatal, %ld non-fatal and %ld corrected PCIe errors since "
				"boot",
				i ? "this bridge" : "it", fatal, nonfatal, corrected);
		else if (logged > corrected || lost)
			mori_find(
				c, lost || logged >= MANY_CORRECTED ? MORI_WARN : MORI_INFO,
				"the firmware logged %ld PCIe errors of %s that the kernel did not "
				"count, %ld of them uncorrected",
				logged, i ? "this bridge" : "it", lost);
		else if (!i && json_object_size(errors))
			mori_pass(c, "the %s had no PCIe errors of note since boot",
				  mori_case_noun(c));
		else if (!i)
			mori_skip(c, "the kernel does not count the %s's PCIe errors",
				  mori_case_noun(c));
	}
}

const struct mori_rule mori_pcie_link_rules[] = {
	{ "pcie.present", MORI_PER_PCI_DEVICE, devices_answer,
	  "a device that fell off the bus stays listed, and whatever uses it hangs",
	  "power cycle the node through its BMC " MORI_ENDS_JOBS "; if it recurs, reseat the card",
	  "kernel.pcie" },
	{ "pcie.link", MORI_PER_NODE, links_are_full,
	  "the slowest link on a device's path caps its traffic, and so every collective",
	  "drain the node, then power cycle it or reseat the card and its riser " MORI_ENDS_JOBS,
	  "pcie.present" },
	{ "pcie.errors", MORI_PER_PCI_DEVICE, errors_are_few,
	  "corrected errors cost replays and come before a link fails; the others lose data",
	  "see which with 'grep . /sys/bus/pci/devices/*/aer_dev_* | grep -v \" 0$\"'; if they keep "
	  "rising, drain the node and reseat the card " MORI_ENDS_JOBS,
	  "pcie.present,kernel.pcie" },
	{ 0 },
};
