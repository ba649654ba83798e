/* The systemd unit that sets the NICs up again at each boot. */
#include "cli/model/profile.h"
#include "cli/setup/boot.h"
#include "runtime/base/root.h"

#define BOOT_WAIT_SECONDS 120

static void add_unit_word(struct mori_text *text, const char *word)
{
	mori_text_add(text, "\"");
	for (const unsigned char *at = (const unsigned char *)word; *at; at++) {
		if (*at == '%')
			mori_text_add(text, "%%%%");
		else if (*at < ' ' || *at == '"' || *at == '\\')
			mori_text_add(text, "\\x%02x", *at);
		else
			mori_text_append(text, at, 1);
	}
	mori_text_add(text, "\"");
}

/* NICs go by PCI address: their names can change, and their drivers may not have loaded yet. */
static void write_unit(const struct mori_setup *setup, const char *program, struct mori_text *unit)
{
	mori_text_add(unit, "# Written by 'mori setup --persist'; 'mori setup --undo' removes it.\n"
			    "[Unit]\n"
			    "Description=RoCE QoS and DCQCN for the fabric NICs\n"
			    "Documentation=man:mori-setup(1)\n"
			    "Wants=network-online.target\n"
			    "After=network-online.target openibd.service rdma-hw.target\n"
			    "Before=slurmd.service kubelet.service docker.service\n\n"
			    "[Service]\n"
			    "Type=oneshot\n"
			    "RemainAfterExit=yes\n"
			    "TimeoutStartSec=15min\n"
			    "ExecStart=");
	add_unit_word(unit, program);
	mori_text_add(unit, " setup --config " MORI_BOOT_PROFILE " --force --wait %d --devices",
		      BOOT_WAIT_SECONDS);
	for (size_t i = 0; i < setup->reading.count; i++)
		mori_text_add(unit, "%c%s", i ? ',' : ' ', setup->reading.nics[i].pci);
	mori_text_add(unit, "\n\n[Install]\nWantedBy=multi-user.target\n");
}

static bool is_in_run(const struct mori_setup *setup, const char *pci)
{
	mori_each_read_nic(nic, setup)
		if (!strcmp(nic->pci, pci))
			return true;
	return false;
}

/* There is one unit, so persisting some NICs would leave the others without QoS after a boot. */
void mori_setup_guard_unit(const struct mori_setup *setup, struct mori_plan *plan)
{
	MORI_AUTO_TEXT struct mori_text unit = { 0 }, dropped = { 0 };

	if (setup->persist && setup->reading.count)
		mori_store_read(setup, MORI_UNIT, &unit);
	mori_each_fact(nic, setup->node, NODE_NICS) {
		const char *pci = mori_fact_text(nic, DEVICE_PCI, NULL);

		if (pci && strstr(mori_text_get(&unit), pci) && !is_in_run(setup, pci) &&
		    (mori_fact_true(nic, NIC_FABRIC) || mori_node_device_list(&setup->target.node)))
			mori_text_item(&dropped, ", ", "%s", mori_fact_text(nic, NIC_NAME, pci));
	}
	if (dropped.length)
		mori_plan_remark(plan, mori_setup_obstacle(setup), NULL,
				 "the boot unit would no longer set up %.400s%s", dropped.data,
				 setup->force ? "" : "; include them in this run, or pass --force");
}

static bool save_profile(const struct mori_setup *setup)
{
	MORI_AUTO_JSON json_t *profile = json_deep_copy(setup->profile);
	MORI_AUTO_TEXT struct mori_text text = { 0 };

	for (size_t i = 0; i < setup->reading.count; i++) {
		const struct mori_vendor_ops *vendor = setup->reading.nics[i].vendor;
		struct mori_desired desired = mori_setup_desired(setup, vendor);

		/* Saved defaults would replace, at boot, a class that could not be read today. */
		if (desired.source == MORI_DESIRED_SITE ||
		    (desired.source == MORI_DESIRED_DEFAULTS && setup->reading.nics[i].has_qos))
			mori_profile_state(profile, vendor->name, &desired.policy);
	}
	mori_text_add(&text,
		      "# What " MORI_UNIT_NAME " applies; 'mori setup --persist' renews it.\n");
	mori_profile_write(profile, &text);
	return mori_store_update(setup, MORI_BOOT_PROFILE, text.data) &&
	       mori_boot_save_qos(setup, profile);
}

static bool install(const struct mori_setup *setup, struct mori_text *unit, bool *installed)
{
	const char *root = setup->target.node.root;

	if (setup->dry_run) {
		mori_setup_info(setup, "--persist would install this as %s" MORI_UNIT ":", root);
		return true;
	}
	if (!save_profile(setup))
		return false;
	if (!mori_root_exists(root, "/run/systemd/system")) {
		mori_setup_info(setup,
				"systemd is not running here, so nothing was installed. This unit "
				"would apply the profile, saved as %s" MORI_BOOT_PROFILE
				", at boot:",
				root);
		return true;
	}
	*installed = mori_store_update(setup, MORI_UNIT, unit->data) && mori_boot_enable(setup);
	if (*installed)
		mori_setup_info(
			setup,
			"Installed and enabled %s" MORI_UNIT ", which applies %s" MORI_BOOT_PROFILE
			" to %zu NIC%s at each boot.",
			root, root, setup->reading.count, setup->reading.count == 1 ? "" : "s");
	return *installed;
}

bool mori_setup_persist(const struct mori_setup *setup)
{
	MORI_AUTO_TEXT struct mori_text unit = { 0 };
	bool installed = false, done;
	char program[PATH_MAX];

	if (!setup->reading.count) {
		mori_setup_info(setup, "No NIC here can be set up, so nothing was installed.");
		return true;
	}
	if (!mori_own_path(setup, program))
		return false;
	write_unit(setup, program, &unit);
	done = install(setup, &unit, &installed);
	if (done && !installed)
		mori_setup_print(setup, MORI_SETUP_VERBATIM, "\n%s", mori_text_get(&unit));
	json_object_set_new(
		setup->out, "unit",
		json_pack("{sbso?}", "installed", installed, "text", json_string(unit.data)));
	return done;
}
