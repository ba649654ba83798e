/* Step 1: the versions of each NIC's firmware, driver and user library. */
#include "cli/model/qos.h"
#include "cli/rules/expectations.h"
#include "cli/rules/siblings.h"

#define ONLY_IBGDA "only GPU-driven RDMA (IBGDA) needs that, and other RDMA works"

static bool profile_vouches_for(const struct mori_case *c, const char *version)
{
	mori_each_word(branch, mori_fact_text(c->run->facts, RUN_FIRMWARE_GOOD, ""), ", \t")
		if (strpbrk(branch, "0123456789") && !mori_version_compare(version, branch))
			return true;
	return false;
}

static void advise_update(struct mori_case *c, const struct mori_vendor_ops *vendor)
{
	MORI_AUTO_TEXT struct mori_text good = { 0 };

	for (const struct mori_firmware_row *row = vendor->firmware; row->branch; row++)
		if (row->verdict == MORI_FIRMWARE_GOOD)
			mori_text_item(&good, " or ", "%s", row->from);
	mori_fix(c,
		 "for IBGDA, update the firmware to %s, or later on that branch; FIRMWARE_GOOD in "
		 "the profile accepts a version that you have tested",
		 mori_text_get(&good));
}

static void firmware_is_good(struct mori_case *c)
{
	const char *version = mori_fact_text(c->nic, NIC_FIRMWARE, "");
	const struct mori_vendor_ops *vendor = mori_vendor_of(c->nic);
	enum mori_firmware verdict;

	if (mori_fact_true(c->nic, NIC_SOFTWARE) ||
	    !mori_known(c, c->nic, NIC_FIRMWARE, "the firmware's version"))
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
	const char *model = mori_fact_text(c->nic, DEVICE_MODEL, NULL);
	MORI_AUTO_JSON json_t *versions = json_array();
	json_t *own = mori_fact(c->nic, NIC_FIRMWARE), *majority;
	size_t count;

	if (!own || !model || mori_profile_expects(c->run, NIC_FIRMWARE))
		return;
	mori_each_fabric_nic(nic, c->node)
		if (mori_fact_is(nic, DEVICE_MODEL, model) && mori_fact(nic, NIC_FIRMWARE))
			json_array_append(versions, mori_fact(nic, NIC_FIRMWARE));
	majority = mori_most_common(versions, &count);
	if (!json_equal(own, majority))
		mori_warn(c, "it runs firmware %s, where %zu of its model on this node run%s %s",
			  mori_json_text(own, "", "?"), count, count == 1 ? "s" : "",
			  mori_json_text(majority, "", "?"));
	else if (json_array_size(versions) > 1)
		mori_pass(c, "its firmware matches most NICs of its model on this node");
}

/* Broadcom's releases are numbered in the hundreds; the kernel's and rdma-core's own are not. */
static long release_of(const char *version)
{
	long release = strtol(version, NULL, 10);

	return release >= 100 ? release : 0;
}

static void driver_fits(struct mori_case *c)
{
	const char *driver = mori_fact_text(c->nic, NIC_DRIVER_VERSION, "");
	const char *library = mori_fact_text(c->nic, NIC_LIBRARY_VERSION, "");
	const char *firmware = mori_fact_text(c->nic, NIC_FIRMWARE, "");

	if (!mori_vendor_of(c->nic) ||
	    !mori_known(c, c->nic, NIC_DRIVER_VERSION, "the driver's version"))
		return;
	mori_pass(c, "driver %s%s%s", driver, *library ? ", library " : "", library);
	if (!mori_vendor_of(c->nic)->one_release || !release_of(driver))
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
