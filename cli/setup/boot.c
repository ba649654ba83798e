#include "cli/setup/boot.h"

#include <errno.h>
#include <unistd.h>

#include "runtime/base/root.h"

#define QOS_FORMAT "mori-boot"
#define QOS_VERSION 1

/* In a journal each is hexadecimal, since a file that was edited may hold any bytes. */
static const struct {
	const char *key, *path;
} boot_files[] = { { "profile", MORI_BOOT_PROFILE },
		   { "qos", MORI_BOOT_QOS },
		   { "unit", MORI_UNIT } };

json_t *mori_boot_files(const struct mori_setup *setup)
{
	json_t *files = json_object();
	char name[64];

	for (size_t i = 0; i < ARRAY_SIZE(boot_files); i++) {
		MORI_AUTO_TEXT struct mori_text text = { 0 };

		if (mori_store_read(setup, boot_files[i].path, &text))
			json_object_set_new(files, boot_files[i].key,
					    mori_json_new_hex(mori_text_get(&text), text.length));
	}
	if (!mori_root_link_name(setup->target.node.root, name, sizeof(name), MORI_UNIT_LINK))
		mori_json_set_bool(files, "enabled", true);
	return files;
}

/* New text, or NULL if @hex is missing or damaged. */
static char *decode(const json_t *hex)
{
	size_t size = json_string_length(hex) / 2;
	char *text = mori_alloc(size + 1, 1);

	if (mori_from_hex(json_string_value(hex), text, size))
		return text;
	free(text);
	return NULL;
}

bool mori_boot_files_are_whole(const json_t *files)
{
	bool whole = json_is_object(files);

	for (size_t i = 0; i < ARRAY_SIZE(boot_files); i++) {
		const json_t *hex = json_object_get(files, boot_files[i].key);
		MORI_AUTO_FREE char *text = decode(hex);

		whole &= text || !hex;
	}
	return whole;
}

/* This link is all that `systemctl enable` would make. */
bool mori_boot_enable(const struct mori_setup *setup)
{
	MORI_AUTO_FREE char *link = mori_format("%s" MORI_UNIT_LINK, setup->target.node.root);
	bool enabled = mori_store_make_folders(setup, MORI_UNIT_LINK);

	if (enabled && symlink("../" MORI_UNIT_NAME, link) && errno != EEXIST) {
		mori_setup_fail(setup, "cannot make %s: %s", link, strerror(errno));
		enabled = false;
	}
	return enabled;
}

static bool write_files(const struct mori_setup *setup, const json_t *files)
{
	bool done = mori_json_true(files, "enabled") || mori_store_remove(setup, MORI_UNIT_LINK);

	for (size_t i = 0; done && i < ARRAY_SIZE(boot_files); i++) {
		MORI_AUTO_FREE char *text = decode(json_object_get(files, boot_files[i].key));

		done = text ? mori_store_update(setup, boot_files[i].path, text)
			    : mori_store_remove(setup, boot_files[i].path);
	}
	return done && (!mori_json_true(files, "enabled") || mori_boot_enable(setup));
}

bool mori_boot_restore_files(const struct mori_setup *setup, const json_t *files)
{
	const char *root = setup->target.node.root;
	MORI_AUTO_JSON json_t *now = mori_boot_files(setup);
	bool same = json_equal(now, files), had_unit = json_object_get(now, "unit");

	if (same)
		return true;
	if (!setup->dry_run && !write_files(setup, files))
		return false;
	if (json_object_get(files, "unit"))
		mori_setup_info(setup, "%s the earlier %s" MORI_UNIT " and its profile.",
				setup->dry_run ? "It would restore" : "Restored", root);
	else if (had_unit)
		mori_setup_info(setup, "%s %s" MORI_UNIT ".",
				setup->dry_run ? "It would remove" : "Removed", root);
	return true;
}

static uint64_t lossless_dscps(const struct mori_qos *qos)
{
	uint64_t dscps = 0;

	for (int dscp = 0; qos->trusts_dscp && dscp < MORI_DSCPS; dscp++)
		dscps |= (uint64_t)mori_bit(qos->pfc, qos->priority[dscp]) << dscp;
	return dscps;
}

static void add_qos(const struct mori_setup *setup, const struct mori_vendor_nic *nic,
		    json_t *states)
{
	struct mori_desired desired = mori_setup_desired(setup, nic->vendor);
	MORI_AUTO_JSON json_t *settings = json_object();
	json_t *state, *value;
	char list[MORI_RANGES_SIZE];
	const char *name;

	if (!mori_nic_is_sound(nic, mori_desired_class(&desired)))
		return;
	/* What the firmware negotiates with the switch is not ours to repeat. */
	json_object_foreach(nic->settings, name, value)
		if (mori_setting_is_qos(name) && !nic->qos.firmware_dcbx)
			json_object_set(settings, name, value);
	state = mori_states_add(states, nic, settings);
	mori_json_set_text(state, "pfc", mori_ranges(nic->qos.pfc, list));
	mori_json_set_text(state, "lossless_dscps", mori_ranges(lossless_dscps(&nic->qos), list));
	mori_json_set_text(state, "ack_dscps", mori_ranges(nic->qos.acks, list));
	mori_json_set_bool(state, "keep_dcqcn", desired.policy.keep_dcqcn);
}

bool mori_boot_save_qos(const struct mori_setup *setup, const json_t *profile)
{
	MORI_AUTO_JSON json_t *file =
		json_pack("{sssisOs[]}", "format", QOS_FORMAT, "version", QOS_VERSION, "profile",
			  mori_json(profile, "values"), "nics");
	MORI_AUTO_FREE char *text = NULL;

	mori_each_read_nic(nic, setup)
		add_qos(setup, nic, mori_json(file, "nics"));
	text = json_dumps(file, JSON_COMPACT | JSON_SORT_KEYS);
	return text && mori_store_update(setup, MORI_BOOT_QOS, text);
}

void mori_boot_recognise(struct mori_setup *setup)
{
	const char *root = setup->target.node.root;
	MORI_AUTO_TEXT struct mori_text text = { 0 };
	struct stat given, boot;
	MORI_AUTO_JSON json_t *file = NULL;

	setup->at_boot = !setup->persist && !setup->coordinator &&
			 !stat(mori_json_text(setup->profile, "path", ""), &given) &&
			 !mori_root_stat(root, &boot, MORI_BOOT_PROFILE) &&
			 given.st_dev == boot.st_dev && given.st_ino == boot.st_ino;
	if (!setup->at_boot || !mori_store_read(setup, MORI_BOOT_QOS, &text))
		return;
	file = json_loads(mori_text_get(&text), 0, NULL);
	mori_json_clean(file);
	if (!mori_json_is(file, "format", QOS_FORMAT) ||
	    mori_json_int(file, "version", 0) != QOS_VERSION)
		mori_setup_warn(setup,
				"%s" MORI_BOOT_QOS " is damaged, or from a newer mori; only the "
				"profile is applied",
				root);
	else if (!json_equal(mori_json(file, "profile"), mori_json(setup->profile, "values")))
		mori_setup_warn(setup,
				"%s" MORI_BOOT_PROFILE " has been edited, so it is applied without "
				"the QoS that was saved with it",
				root);
	else
		setup->saved = json_incref(mori_json(file, "nics"));
}

static bool is_within(uint64_t mask, const json_t *state, const char *key)
{
	uint64_t saved;

	return mori_ranges_parse(mori_json_text(state, key, "missing"), MORI_DSCPS - 1, &saved) &&
	       !(mask & ~saved);
}

bool mori_boot_replay(json_t *saved, const struct mori_vendor_nic *nic,
		      struct mori_desired *desired, json_t *settings)
{
	json_t *state = mori_json_find(saved, "pci", nic->pci);

	if (!mori_json_is(state, "vendor", nic->vendor->name))
		return false;
	desired->policy.keep_dcqcn = mori_json_true(state, "keep_dcqcn") &&
				     mori_nic_is_sound(nic, mori_desired_class(desired));
	if (!json_object_size(mori_json(state, "settings")))
		return nic->qos.firmware_dcbx;
	return is_within(nic->qos.pfc, state, "pfc") &&
	       is_within(lossless_dscps(&nic->qos), state, "lossless_dscps") &&
	       is_within(nic->qos.acks, state, "ack_dscps") &&
	       !json_object_update_existing(settings, mori_json(state, "settings"));
}
