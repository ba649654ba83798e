/* Which of a module's bytes are read, and what is made of reads that fail. The lab has the rest. */
#include <errno.h>
#include <string.h>

#include "tests/unit/unit.h"
#include "vendors/module.h"

struct fake {
	uint8_t bytes[0x13 * 128]; /* a byte is at 128 * page + offset */
	int last_page, failing_offset;
	bool ignores_offset;
};

static int read_fake(const void *source, int page, int offset, int length, uint8_t *bytes)
{
	const struct fake *fake = source;
	int last = offset + length - 1;
	bool cmis = fake->bytes[0] >= 0x18;

	assert_int_equal(offset / 128, last / 128);
	if (!fake->ignores_offset) {
		assert_false(offset <= (cmis ? 11 : 21) && last >= (cmis ? 8 : 3));
		assert_false(page == 0x11 && offset <= 153 && last >= 134);
	}
	if (page > fake->last_page || (offset && offset == fake->failing_offset))
		return -EINVAL;
	memcpy(bytes, fake->bytes + (fake->ignores_offset ? 0 : 128 * page + offset), length);
	return 0;
}

static bool read_module(const struct fake *fake, struct mori_module *module)
{
	struct mori_module_memory memory;

	mori_module_fetch(read_fake, fake, fake->ignores_offset, &memory);
	return mori_module_parse(&memory, module);
}

/* At 40 C, with two lanes that receive 1 mW, and applications of 100 and 400 Gb/s. */
static struct fake cmis(void)
{
	return (struct fake){ { [0] = 0x18,
				[14] = 40,
				[85] = 2,
				[86] = 0x0d,
				[90] = 0x11,
				[94] = 0xff,
				[128] = 0x18,
				'A',
				[210] = 0xfc,
				[128 + 160] = 4,
				[256 + 128] = 80,
				[0x11 * 128 + 186] = 0x27,
				0x10,
				0x27,
				0x10 },
			      .last_page = 0x11 };
}

TEST(cmis_gives_only_the_lanes_monitors_and_limits_that_it_has)
{
	struct fake fake = cmis();
	struct mori_module module;

	assert_true(read_module(&fake, &module));
	assert_true(module.gbps == 400 && module.rx_power.count == 2 && !module.tx_power.count);
	assert_true(module.rx_power.values[1] == 0 && !module.rx_power.has_limit[MORI_LOW_ALARM]);
	assert_true(module.temperature.has_limit[MORI_HIGH_ALARM] &&
		    !module.temperature.has_limit[MORI_HIGH_WARNING]);
}

TEST(an_unknown_application_leaves_the_rate_unknown)
{
	struct fake fake = cmis();
	struct mori_module module;

	fake.bytes[90] = 0x83;
	assert_true(read_module(&fake, &module) && module.gbps == 0);
}

TEST(pages_that_were_not_read_are_not_taken_for_zeros)
{
	struct fake fake = cmis();
	struct mori_module module;

	fake.last_page = 0;
	assert_true(read_module(&fake, &module));
	assert_true(module.temperature.values[0] == 40 && !module.rx_power.count &&
		    !module.temperature.has_limit[MORI_HIGH_ALARM]);
	fake.failing_offset = 85;
	assert_false(read_module(&fake, &module));
}

TEST(a_driver_that_ignores_the_offset_gives_no_false_identity)
{
	struct fake fake = cmis();
	struct mori_module module;

	fake.ignores_offset = true;
	fake.bytes[1] = 'P';
	assert_true(read_module(&fake, &module) && module.temperature.values[0] == 40);
	assert_string_equal(module.vendor, "");
}

TEST(a_passive_cable_has_no_readings_and_an_sfp_is_not_parsed)
{
	struct fake fake = { { [0] = 0x0d, [22] = 99, [128] = 0x0d, 1, [147] = 0xa0 },
			     .last_page = 3 };
	struct mori_module module;

	assert_true(read_module(&fake, &module));
	assert_string_equal(module.medium, "copper");
	assert_int_equal(module.temperature.count + module.rx_power.count, 0);
	fake.bytes[0] = 0x03;
	assert_false(read_module(&fake, &module));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(cmis_gives_only_the_lanes_monitors_and_limits_that_it_has),
		cmocka_unit_test(an_unknown_application_leaves_the_rate_unknown),
		cmocka_unit_test(pages_that_were_not_read_are_not_taken_for_zeros),
		cmocka_unit_test(a_driver_that_ignores_the_offset_gives_no_false_identity),
		cmocka_unit_test(a_passive_cable_has_no_readings_and_an_sfp_is_not_parsed),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
