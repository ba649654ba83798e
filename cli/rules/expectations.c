/* What the site's profile expects: a link's rate, versions, and the GPUs' partition modes. */
#include "cli/rules/expectations.h"

#include <ctype.h>
#include <strings.h>

#include "cli/rules/devices.h"

static const struct expectation {
	enum mori_fact fact, key;
	const char *words;
} expectations[] = {
	{ NIC_FIRMWARE, RUN_EXPECT_FIRMWARE, "its firmware" },
	{ NIC_DRIVER_VERSION, RUN_EXPECT_DRIVER, "its driver" },
	{ HOST_KERNEL, RUN_EXPECT_KERNEL, "the kernel" },
	{ SOFTWARE_AMDGPU, RUN_EXPECT_AMDGPU, "amdgpu" },
	{ GPU_VBIOS, RUN_EXPECT_VBIOS, "its VBIOS" },
	{ GPU_PARTITIONING, RUN_EXPECT_PARTITION, "its compute partition mode" },
	{ GPU_MEMORY_PARTITIONING, RUN_EXPECT_PARTITION, "its memory partition mode" },
	{ GPU_FIRMWARE_SMC, RUN_EXPECT_GPU_FIRMWARE, "its smc firmware" },
	{ GPU_FIRMWARE_SOS, RUN_EXPECT_GPU_FIRMWARE, "its sos firmware" },
	{ GPU_FIRMWARE_MEC, RUN_EXPECT_GPU_FIRMWARE, "its mec firmware" },
	{ GPU_FIRMWARE_RLC, RUN_EXPECT_GPU_FIRMWARE, "its rlc firmware" },
	{ GPU_FIRMWARE_SDMA, RUN_EXPECT_GPU_FIRMWARE, "its sdma firmware" },
	{ GPU_FIRMWARE_RAS, RUN_EXPECT_GPU_FIRMWARE, "its ta_ras firmware" },
	{ GPU_FIRMWARE_XGMI, RUN_EXPECT_GPU_FIRMWARE, "its ta_xgmi firmware" },
};

/* Two keys have entries for several facts. Returns what @entry says of @row's fact, or NULL. */
static const char *value_in(const struct expectation *row, char *entry)
{
	const char *name;

	if (row->key == RUN_EXPECT_PARTITION)
		return !strncasecmp(entry, "NPS", 3) == (row->fact == GPU_MEMORY_PARTITIONING)
			       ? entry
			       : NULL;
	if (row->key != RUN_EXPECT_GPU_FIRMWARE)
		return entry;
	name = mori_trim(strsep(&entry, "="));
	return entry && !strcasecmp(name, mori_fact_key(row->fact)) ? mori_trim(entry) : NULL;
}

/* Returns a new array of the values that the profile allows, or NULL if it states none. */
static json_t *allowed_values(const struct mori_run *run, const struct expectation *row)
{
	const char *list = mori_fact_text(run->facts, row->key, NULL);
	json_t *values = NULL;

	if (!list)
		return NULL;
	mori_each_word(entry, list, ",") {
		const char *value = value_in(row, mori_trim(entry));

		if (!value || !*value)
			continue;
		values = values ? values : json_array();
		json_array_append_new(values, mori_json_new_text(value));
	}
	return values;
}

bool mori_profile_expects(const struct mori_run *run, enum mori_fact fact)
{
	if (fact == NODE_NICS || fact == NODE_GPUS)
		return mori_fact(run->facts, fact == NODE_NICS ? RUN_EXPECT_NICS : RUN_EXPECT_GPUS);
	for (size_t i = 0; i < ARRAY_SIZE(expectations); i++) {
		MORI_AUTO_JSON json_t *values =
			expectations[i].fact == fact ? allowed_values(run, &expectations[i]) : NULL;

		if (values)
			return true;
	}
	return false;
}

/* Case does not count, nor which mark parts two words: tools print 1.117.5-a-45 or 1.117.5.a.45. */
static int fold(char letter)
{
	return isalnum((unsigned char)letter) ? tolower((unsigned char)letter) : letter ? '.' : 0;
}

/* @wanted may be the leading words: 6.8 takes 6.8.0-60-generic, and not 6.80. */
static bool version_matches(const char *seen, const char *wanted)
{
	for (; *wanted; seen++, wanted++)
		if (fold(*seen) != fold(*wanted))
			return false;
	return !isalnum((unsigned char)*seen);
}

static bool matches(const struct expectation *row, const char *seen, const char *wanted)
{
	long a, b;

	if (row->key != RUN_EXPECT_GPU_FIRMWARE)
		return version_matches(seen, wanted);
	return !mori_parse_long(seen, 0, LONG_MAX, &a) &&
	       !mori_parse_long(wanted, 0, LONG_MAX, &b) && a == b;
}

static void judge_fact(struct mori_case *c, const struct expectation *row, const json_t *record)
{
	MORI_AUTO_JSON json_t *allowed = allowed_values(c->run, row);
	const char *seen = mori_fact_text(record, row->fact, NULL);
	MORI_AUTO_TEXT struct mori_text wanted = { 0 };

	if (!allowed)
		return;
	if (!seen) {
		mori_unknown(c, "%s is unknown: %s", row->words, mori_fact_why(record, row->fact));
		mori_note_unread(c, record, row->fact);
		return;
	}
	mori_each(value, allowed) {
		if (matches(row, seen, json_string_value(value))) {
			mori_pass(c, "%s is %s, as the profile expects", row->words, seen);
			return;
		}
	}
	mori_json_join(&wanted, " or ", allowed);
	mori_fail(c, "%s is %s, but the profile expects %s", row->words, seen, wanted.data);
}

/* The rule's data is its key. */
static void judge_record(struct mori_case *c, const json_t *record)
{
	const enum mori_fact *key = c->rule->data;

	for (size_t i = 0; i < ARRAY_SIZE(expectations); i++)
		if (expectations[i].key == *key)
			judge_fact(c, &expectations[i], record);
}

static void nic_is_as_expected(struct mori_case *c)
{
	if (!mori_fact_true(c->nic, NIC_SOFTWARE))
		judge_record(c, c->nic);
}

static void node_is_as_expected(struct mori_case *c)
{
	judge_record(c, c->node);
}

static void amdgpu_is_as_expected(struct mori_case *c)
{
	if (mori_has_amd_gpu(c))
		judge_record(c, c->node);
}

static void gpus_are_as_expected(struct mori_case *c)
{
	mori_each_amd_gpu(gpu, c) {
		mori_case_at_gpu(c, gpu);
		judge_record(c, gpu);
	}
}

static void rate_is_as_expected(struct mori_case *c)
{
	long expected = mori_fact_int(c->run->facts, RUN_EXPECT_GBPS, -1);
	double gbps = mori_fact_real(c->nic, NIC_GBPS, -1);

	if (expected < 0)
		return;
	if (mori_fact(c->nic, NIC_STATE) && !mori_fact_is(c->nic, NIC_STATE, "ACTIVE"))
		mori_fail(c, "the port is not active, but the profile expects %ld Gb/s", expected);
	else if (gbps < 0)
		mori_unknown(c, "the port's rate is unknown: %s", mori_fact_why(c->nic, NIC_GBPS));
	else if (gbps < (double)expected)
		mori_fail(c, "the link runs at %g Gb/s, but the profile expects %ld", gbps,
			  expected);
	else
		mori_pass(c, "the link runs at %g Gb/s, and the profile expects %ld", gbps,
			  expected);
}

#define KEY(key) (&(const enum mori_fact){ key })
#define UNTESTED "a version that the site has not tested fails in ways that it does not know"

const struct mori_rule mori_nic_expectation_rules[] = {
	{ "nic.expected_rate", MORI_PER_NIC, rate_is_as_expected,
	  "links that are all slow look alike, and only the site knows what they should be",
	  "check its cable, its optics and its switch port's speed, or correct EXPECT_GBPS in the profile",
	  "nic.port" },
	{ "firmware.expected", MORI_PER_NIC, nic_is_as_expected, UNTESTED,
	  "install the expected firmware on the NIC, or correct EXPECT_FIRMWARE in the profile",
	  .data = KEY(RUN_EXPECT_FIRMWARE) },
	{ "firmware.expected_driver", MORI_PER_NIC, nic_is_as_expected, UNTESTED,
	  "install and load the expected NIC driver, or correct EXPECT_DRIVER in the profile",
	  .data = KEY(RUN_EXPECT_DRIVER) },
	{ 0 },
};

const struct mori_rule mori_expectation_rules[] = {
	{ "host.expected_kernel", MORI_PER_NODE, node_is_as_expected, UNTESTED,
	  "boot the expected kernel " MORI_ENDS_JOBS ", or correct EXPECT_KERNEL in the profile",
	  .data = KEY(RUN_EXPECT_KERNEL) },
	{ "gpu.expected_driver", MORI_PER_NODE, amdgpu_is_as_expected, UNTESTED,
	  "install the expected amdgpu and reboot " MORI_ENDS_JOBS
	  ", or correct EXPECT_AMDGPU in the profile",
	  .data = KEY(RUN_EXPECT_AMDGPU) },
	{ "gpu.expected_vbios", MORI_PER_NODE, gpus_are_as_expected, UNTESTED,
	  "install the site's GPU firmware bundle, or correct EXPECT_VBIOS in the profile",
	  .data = KEY(RUN_EXPECT_VBIOS) },
	{ "gpu.expected_firmware", MORI_PER_NODE, gpus_are_as_expected, UNTESTED,
	  "install the site's GPU firmware bundle and amdgpu's firmware files, or correct EXPECT_GPU_FIRMWARE in the profile",
	  .data = KEY(RUN_EXPECT_GPU_FIRMWARE) },
	{ "gpu.expected_partition", MORI_PER_NODE, gpus_are_as_expected,
	  "each partition is a device, so a job finds other GPUs than it was sized for",
	  "with the GPUs idle, run 'sudo amd-smi set' with --compute-partition or --memory-partition, or correct EXPECT_PARTITION in the profile",
	  .data = KEY(RUN_EXPECT_PARTITION) },
	{ 0 },
};
