/* Step 1: the versions of each NIC's firmware, driver and user library. */
#include <stdlib.h>

#include "cli/rules/siblings.h"
#include "vendors/vendor.h"

#define ONLY_IBGDA "only GPU-driven RDMA (IBGDA) needs that, and other RDMA works"

static const struct mori_vendor_ops *vendor_of(const struct mori_case *c)
{
	return mori_vendor_named(mori_json_text(c->nic, "vendor", NULL));
}

static bool profile_vouches_for(const struct mori_case *c, const char *version)
{
	char *copy = mori_format("%s",
				 mori_json_text(c->run->facts, "profile.values.FIRMWARE_GOOD", ""));
	char *rest = copy, *branch;
	bool found = false;

	while (!found && (branch = strsep(&rest, ", \t")))
		found = strpbrk(branch, "0123456789") && mori_version_on_branch(version, branch);
	free(copy);
	return found;
}

static void advise_update(struct mori_case *c, const struct mori_vendor_ops *vendor)
{
	struct mori_text good = { 0 };

	for (const struct mori_firmware_row *row = vendor->firmware; row->branch; row++)
		if (row->verdict == MORI_FIRMWARE_GOOD)
			mori_text_item(&good, " or ", "%s", row->from);
	mori_fix(c,
		 "for IBGDA, update the firmware to %s, or later on that branch; FIRMWARE_GOOD in "
		 "the profile accepts a version that you have tested",
		 mori_text_get(&good));
	mori_text_free(&good);
}

static void firmware_is_good(struct mori_case *c)
{
	const char *version = mori_json_text(c->nic, "firmware", "");
	const struct mori_vendor_ops *vendor = vendor_of(c);
	enum mori_firmware verdict;

	if (mori_json_true(c->nic, "software") ||
	    !mori_known(c, c->nic, "firmware", "the firmware's version"))
		return;
	if (!vendor) {
		mori_unknown(c, "firmware %s is of a vendor that mori has no table for", version);
		return;
	}
	verdict = mori_firmware_judge(vendor, version);
	if (verdict == MORI_FIRMWARE_UNREADABLE) {
		mori_unknown(c, "the firmware's version reads '%s'", version);
	} else if (verdict == MORI_FIRMWARE_GOOD || profile_vouches_for(c, version)) {
		mori_pass(c, "firmware %s", version);
	} else {
		mori_warn(c, "firmware %s is %s: " ONLY_IBGDA, version,
			  verdict == MORI_FIRMWARE_BAD
				  ? "known to lack queues that a GPU can drive"
				  : "not verified to have queues that a GPU can drive");
		advise_update(c, vendor);
	}
}

static void firmware_matches_siblings(struct mori_case *c)
{
	const char *model = mori_json_text(c->nic, "model", NULL);
	json_t *versions, *own = mori_json(c->nic, "firmware"), *usual;
	size_t count;

	if (!own || !model)
		return;
	versions = json_array();
	mori_each_fabric_nic(nic, c->node)
		if (mori_json_is(nic, "model", model) && mori_json(nic, "firmware"))
			json_array_append(versions, mori_json(nic, "firmware"));
	usual = mori_most_common(versions, &count);
	if (!json_equal(own, usual))
		mori_warn(c, "it runs firmware %s, where %zu of its model on this node run%s %s",
			  mori_json_text(own, "", "?"), count, count == 1 ? "s" : "",
			  mori_json_text(usual, "", "?"));
	else if (json_array_size(versions) > 1)
		mori_pass(c, "its firmware is the usual one for its model on this node");
	json_decref(versions);
}

/* Broadcom's releases are numbered in the hundreds; the kernel's and rdma-core's own are not. */
static long release_of(const char *version)
{
	long release = strtol(version, NULL, 10);

	return release >= 100 ? release : 0;
}

static void driver_fits(struct mori_case *c)
{
	const char *driver = mori_json_text(c->nic, "driver_version", "");
	const char *library = mori_json_text(c->nic, "library_version", "");
	const char *firmware = mori_json_text(c->nic, "firmware", "");

	if (!vendor_of(c) || !mori_known(c, c->nic, "driver_version", "the driver's version"))
		return;
	mori_pass(c, "driver %s%s%s", driver, *library ? ", library " : "", library);
	if (!vendor_of(c)->one_release || !release_of(driver))
		return;
	if (release_of(library) && release_of(library) != release_of(driver))
		mori_warn(c, "driver %s and library %s are from different releases", driver,
			  library);
	if (release_of(firmware) && release_of(firmware) != release_of(driver))
		mori_info(
			c,
			"driver %s is from another release than firmware %s; suspect that first if "
			"GPU-driven RDMA (IBGDA) fails",
			driver, firmware);
}

const struct mori_rule mori_firmware_rules[] = {
	{ "firmware.version", MORI_PER_NIC, firmware_is_good,
	  "with some firmware, kernels that drive the NIC themselves hang in the first dispatch",
	  "update the NIC's firmware" },
	{ "firmware.consistent", MORI_PER_NIC, firmware_matches_siblings,
	  "a card that missed an update behaves unlike the rest",
	  "put the same firmware on every card of this model" },
	{ "firmware.driver", MORI_PER_NIC, driver_fits,
	  "a vendor tests its firmware, driver and library as one release",
	  "install the library from the release of the host's driver" },
	{ 0 },
};
