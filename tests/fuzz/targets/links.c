/*
 * An input is tried as the attributes of ethtool's replies, as the answers to a module's reads in
 * their order, and as three outputs of nicctl: its cards, its ports and their statistics.
 */
#include <errno.h>
#include <math.h>

#include "tests/fuzz/fuzz.h"
#include "vendors/ionic/ionic.h"

static struct fuzz_bytes answers;

static int read_answer(const void *source MORI_UNUSED, int page MORI_UNUSED, int offset, int length,
		       uint8_t *bytes)
{
	REQUIRE(length > 0 && offset / 128 == (offset + length - 1) / 128);
	if (answers.size < (size_t)length)
		return -EIO;
	memcpy(bytes, answers.at, length);
	answers.at += length;
	answers.size -= length;
	return 0;
}

/* JSON has no number for what is not finite. */
static void require_sound(const struct mori_module *module)
{
	const struct mori_monitor *monitors[] = { &module->temperature, &module->rx_power,
						  &module->tx_power };

	REQUIRE(module->gbps >= 0 && strlen(module->part) < sizeof(module->part));
	for (size_t m = 0; m < ARRAY_SIZE(monitors); m++) {
		REQUIRE(monitors[m]->count <= MORI_MODULE_LANES);
		for (int i = 0; i < monitors[m]->count; i++)
			REQUIRE(isfinite(monitors[m]->values[i]));
		for (int i = 0; i < MORI_MODULE_LIMITS; i++)
			REQUIRE(isfinite(monitors[m]->limits[i]));
	}
}

static void try_module(struct fuzz_bytes input, bool is_copy)
{
	struct mori_module_memory memory;
	struct mori_module module = { 0 };

	answers = input;
	mori_module_fetch(read_answer, NULL, is_copy, &memory);
	if (mori_module_parse(&memory, &module))
		require_sound(&module);
	GOAL(mori_same(module.standard, "CMIS") && module.rx_power.has_limit[MORI_LOW_ALARM]);
	GOAL(mori_same(module.standard, "SFF-8636") && module.rx_power.has_limit[MORI_LOW_ALARM]);
}

/* The kernel pads a message to four bytes. */
static void try_netlink(struct fuzz_bytes input)
{
	int size = (int)input.size / 4 * 4;
	MORI_AUTO_FREE void *attributes = memcpy(mori_alloc_bytes(MAX(size, 1)), input.at, size);
	struct mori_link_modes modes;
	struct mori_fec fec;

	mori_ethtool_parse_modes(attributes, size, &modes);
	mori_ethtool_parse_fec(attributes, size, &fec);
	REQUIRE(modes.gbps >= 0 && modes.advertised_gbps <= modes.supported_gbps);
	REQUIRE(fec.counts.corrected_bits >= MORI_UNSET);
	GOAL(modes.advertised_gbps == 400);
	GOAL(fec.mode && fec.counts.corrected_bits > 0);
}

static void try_nicctl(struct fuzz_bytes input)
{
	static struct mori_vendor_nic nic = { .pci = "0000:09:00.0" };
	const struct mori_port_status *status = &nic.ports[0].status;
	char *texts[3];

	for (size_t i = 0; i < ARRAY_SIZE(texts); i++) {
		struct fuzz_bytes part = fuzz_split(&input, FUZZ_PARTS);

		texts[i] = fuzz_text(part.at, part.size);
	}
	for (nic.port_count = MORI_MAX_MEMBERS; nic.port_count; nic.port_count--) {
		mori_nicctl_parse_links(texts[0], texts[1], texts[2], &nic);
		require_sound(&status->module);
		REQUIRE(isfinite(status->top_gbps) && status->top_gbps >= 0);
	}
	GOAL(status->top_gbps == 400 && status->module.temperature.count);
	GOAL(status->fec.counts.corrected_blocks > 0);
	for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
		free(texts[i]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_bytes input = { data, size };

	try_module(input, false);
	try_module(input, true);
	try_netlink(input);
	try_nicctl(input);
	return 0;
}
