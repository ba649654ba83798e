/* The PCIe and IOMMU settings that decide how well a NIC reaches a GPU's memory. */
#include "cli/rules/devices.h"

#define ACS_REDIRECTS 0x0c /* of requests and of completions */
#define FULL_READ_REQUEST 4096
#define LEAST_GOOD_PAYLOAD 256
#define UNTIL_REBOOT "  # lasts until the next boot"

/* The reason is the same for every device, so it is reported once for the node. */
static bool config_known(struct mori_case *c, const json_t *function, enum mori_fact fact)
{
	const char *device = c->device;

	if (mori_fact(function, fact))
		return true;
	c->device = NULL;
	mori_unknown(c, "PCIe settings are unknown: %s", mori_fact_why(function, fact));
	mori_note_unread(c, function, fact);
	if (mori_fact_needs_root(function, fact))
		mori_fix(c, "run this as root on the host");
	c->device = device;
	return false;
}

/* Returns whether the bridges below place @top are all known to let peer traffic pass. */
static bool judge_bridges(struct mori_case *c, const struct mori_path *path, int top)
{
	bool direct = true;

	for (int i = 1; i < top; i++) {
		long control = mori_fact_int(path->functions[i], PCIE_ACS, -1);
		bool redirects = control >= 0 && control & ACS_REDIRECTS;

		direct &= config_known(c, path->functions[i], PCIE_ACS) && !redirects;
		if (!redirects)
			continue;
		c->device = path->addresses[i];
		mori_warn(
			c,
			"this bridge between a GPU and its NIC redirects their traffic through the "
			"CPU (ACS control 0x%04lx)",
			control);
		mori_fix(c,
			 "sudo setpci -s %s ECAP_ACS+6.w=0000" UNTIL_REBOOT
			 "; not on a host that passes devices to guests",
			 mori_shell_word(c, c->device));
	}
	return direct;
}

static void acs_lets_peers_pass(struct mori_case *c)
{
	bool any = false, direct = true;

	mori_each_fact(name, c->gpu, GPU_NEAR) {
		json_t *nic = mori_node_nic(c->node, json_string_value(name));
		struct mori_path other = mori_path_of(c->node, nic);

		if (!mori_fact_true(nic, NIC_FABRIC) || mori_path_meets(c->path, &other) < 0)
			continue;
		any = true;
		direct &= judge_bridges(c, c->path, mori_path_meets(c->path, &other));
		direct &= judge_bridges(c, &other, mori_path_meets(&other, c->path));
	}
	c->device = c->path->addresses[0];
	if (any && direct)
		mori_pass(c, "no bridge redirects the traffic between it and its NIC");
}

static bool was_booted_with(const struct mori_case *c, const char *option)
{
	return strstr(mori_fact_text(c->node, SOFTWARE_BOOT_OPTIONS, ""), option);
}

static void iommu_passes_through(struct mori_case *c)
{
	const char *mode = mori_fact_text(c->path->functions[0], PCIE_IOMMU, NULL);

	if (!mode && mori_list_has(mori_fact_text(c->node, SOFTWARE_BOOT_OPTIONS, ""), "iommu=pt"))
		mode = "identity";
	if (!mode)
		mori_known(c, c->path->functions[0], PCIE_IOMMU, "the IOMMU's mode");
	else if (!strcmp(mode, "identity"))
		mori_pass(c, "the IOMMU passes the %s's addresses through", mori_case_noun(c));
	else if (!strcmp(mode, "off"))
		mori_pass(c, "no IOMMU stands before the %s", mori_case_noun(c));
	else if (!mori_starts_with(mode, "DMA"))
		mori_info(c, "its IOMMU domain is of the type %s", mode);
	else
		mori_warn(c, "the IOMMU translates its addresses (%s), where identity is faster",
			  mode);
	if (mode && mori_starts_with(mode, "DMA") && was_booted_with(c, "iommu=pt"))
		mori_fix(
			c,
			"iommu=pt is set, and something overrides it: look for iommu.passthrough=0, amd_iommu=force_isolation or memory encryption");
}

/* A virtual function's own fields are reserved: it follows its parent. */
static bool has_own_setting(struct mori_case *c, enum mori_fact fact)
{
	return !mori_fact_true(c->nic, NIC_VIRTUAL_FUNCTION) &&
	       config_known(c, c->path->functions[0], fact);
}

/* These options replace the firmware's payload sizes, often by 128 bytes. */
static void advise_against_options(struct mori_case *c)
{
	static const char *const options[] = { "pcie_bus_safe", "pcie_bus_peer2peer",
					       "pcie_bus_tune_off" };

	for (size_t i = 0; i < ARRAY_SIZE(options); i++)
		if (was_booted_with(c, options[i]))
			mori_fix(c, "take pci=%s off the kernel command line, %s", options[i],
				 c->rule->fix);
}

/* @possible is what the device's own path could take. */
static void judge_small_payload(struct mori_case *c, const json_t *root_port, long own,
				long possible)
{
	long limit;
	const char *limiter = mori_fact_text(root_port, PCIE_PAYLOAD_LIMITER, "?");

	if (!mori_known_int(c, root_port, PCIE_PAYLOAD_LIMIT, "what limits its payloads", &limit))
		return;
	limit = MIN(limit, possible);
	if (own < limit) {
		mori_warn(c, "its payloads are %ld bytes, and its path could take %ld", own, limit);
		advise_against_options(c);
	} else if (own < LEAST_GOOD_PAYLOAD) {
		mori_warn(
			c,
			"its payloads are %ld bytes, the most that %s on the same root port takes",
			own, limiter);
		mori_fix(c, "move %s to a slot on another root port, or disable it in the BIOS",
			 limiter);
	} else {
		mori_pass(
			c,
			"the %s's payloads are %ld bytes, the most that its root port's devices all take",
			mori_case_noun(c), own);
	}
}

static void payload_is_full(struct mori_case *c)
{
	long own = mori_fact_int(c->path->functions[0], PCIE_PAYLOAD, -1), possible = LONG_MAX;

	if (!has_own_setting(c, PCIE_PAYLOAD))
		return;
	for (int i = 0; i < c->path->length; i++) {
		long taken = mori_fact_int(c->path->functions[i], PCIE_PAYLOAD, own);

		possible =
			MIN(possible, mori_fact_int(c->path->functions[i], PCIE_MAX_PAYLOAD, own));
		if (taken < own) {
			mori_warn(
				c,
				"it sends payloads of %ld bytes, and the bridge %s takes only %ld",
				own, c->path->addresses[i], taken);
			advise_against_options(c);
			return;
		}
	}
	if (own < possible)
		judge_small_payload(c, c->path->functions[c->path->length - 1], own, possible);
	else
		mori_pass(c, "the %s's payloads are %ld bytes", mori_case_noun(c), own);
}

static void read_request_is_full(struct mori_case *c)
{
	long size = mori_fact_int(c->path->functions[0], PCIE_READ_REQUEST, -1);

	if (!c->nic || !has_own_setting(c, PCIE_READ_REQUEST))
		return;
	if (size >= FULL_READ_REQUEST) {
		mori_pass(c, "it reads %ld bytes at a time", size);
		return;
	}
	mori_warn(c, "it reads %ld bytes at a time; %d is faster", size, FULL_READ_REQUEST);
	/* That option gives devices unequal payloads, which is safe only with small reads. */
	if (was_booted_with(c, "pcie_bus_perf"))
		mori_fix(
			c,
			"take pci=pcie_bus_perf off the kernel command line and reboot " MORI_ENDS_JOBS);
	else
		mori_fix(c, "sudo setpci -s %s CAP_EXP+8.w=5000:7000" UNTIL_REBOOT,
			 mori_shell_word(c, c->path->addresses[0]));
}

static void ordering_is_relaxed(struct mori_case *c)
{
	if (!c->nic || !has_own_setting(c, PCIE_RELAXED_ORDERING))
		return;
	if (mori_fact_true(c->path->functions[0], PCIE_RELAXED_ORDERING))
		mori_pass(c, "relaxed ordering is on");
	else
		mori_warn(c, "relaxed ordering is off");
}

static void atomics_pass(struct mori_case *c)
{
	if (c->path->length < 2 || (!c->nic && !mori_gpu_is_amd(c->gpu)))
		return;
	for (int i = 1; i < c->path->length; i++) {
		bool root_port = i == c->path->length - 1;
		enum mori_fact ability = root_port ? PCIE_COMPLETES_ATOMICS : PCIE_ROUTES_ATOMICS;

		if (!config_known(c, c->path->functions[i], ability))
			return;
		if (mori_fact_true(c->path->functions[i], ability))
			continue;
		/* Our own transfers signal with writes, so a NIC can do without. */
		mori_find(c, c->nic ? MORI_INFO : MORI_WARN, "the %s %s does not %s PCIe atomics%s",
			  root_port ? "root port" : "bridge", c->path->addresses[i],
			  root_port ? "complete" : "route",
			  c->nic ? ", which GPU-driven RDMA may need" : "");
		return;
	}
	mori_pass(c, "the %s's path carries PCIe atomics", mori_case_noun(c));
}

const struct mori_rule mori_pcie_setting_rules[] = {
	{ "pcie.acs", MORI_PER_BARE_METAL_DEVICE, acs_lets_peers_pass,
	  "redirected traffic between a GPU and its NIC is slow, or ends in protection errors",
	  "turn ACS off in the BIOS" },
	{ "pcie.iommu", MORI_PER_BARE_METAL_DEVICE, iommu_passes_through,
	  "translation slows every transfer, and can fault on a GPU's memory",
	  "add iommu=pt to the kernel command line and reboot " MORI_ENDS_JOBS },
	{ "pcie.payload", MORI_PER_BARE_METAL_DEVICE, payload_is_full,
	  "small payloads waste the link, and one above a bridge's limit is a fatal error",
	  "set the maximum payload to auto in the BIOS, and reboot " MORI_ENDS_JOBS },
	{ "pcie.read_request", MORI_PER_BARE_METAL_DEVICE, read_request_is_full,
	  "a NIC that makes small read requests cannot fill its port",
	  "raise the maximum read request in the BIOS" },
	{ "pcie.ordering", MORI_PER_BARE_METAL_DEVICE, ordering_is_relaxed,
	  "strictly ordered writes into a GPU's memory are slower",
	  "turn relaxed ordering on in the NIC's firmware settings and the BIOS, and "
	  "reboot " MORI_ENDS_JOBS },
	{ "pcie.atomics", MORI_PER_BARE_METAL_DEVICE, atomics_pass,
	  "ROCm signals through PCIe atomics, and RDMA atomics on GPU memory hang without them",
	  "enable AtomicOp routing in the BIOS or the switch's firmware, and reboot " MORI_ENDS_JOBS },
	{ 0 },
};
