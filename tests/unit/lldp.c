#include "cli/collect/lldp.h"

#include "tests/unit/unit.h"

#define HEADER "\x01\x80\xc2\x00\x00\x0e\x02\x00\x00\x00\x00\x07\x88\xcc"
#define CHASSIS "\x02\x07\x04\x02\xab\x00\x00\x00\x01"
#define PORT "\x04\x05\x05swp7"
#define TTL "\x06\x02\x00\x78"
#define START HEADER CHASSIS PORT TTL
#define END "\x00\x00"

#define decode(frame, neighbour)                                                                   \
	mori_lldp_decode((const uint8_t *)(frame), sizeof(frame) - 1, neighbour)

TEST(a_switchs_frame_gives_its_names_its_role_and_its_pfc)
{
	struct mori_neighbour heard;

	assert_true(decode(START "\x08\x04rail\x0a\x08 l\x1b[2J\xff\n"
				 "\x0e\x04\x00\x14\x00\x10"
				 "\xfe\x06\x00\x80\xc2\x0b\x88\x28" END "\xff\xff",
			   &heard));
	assert_string_equal(heard.chassis, "02:ab:00:00:00:01");
	assert_string_equal(heard.port_id, "swp7");
	assert_string_equal(heard.port_description, "rail");
	assert_string_equal(heard.name, "l?[2J?");
	assert_true(heard.forwards && !heard.port_is_mac && !heard.leaving);
	assert_int_equal(heard.pfc, 0x28);
}

TEST(an_address_is_an_id_and_the_older_dcbx_counts_if_it_is_enabled)
{
	struct mori_neighbour heard;

	assert_true(decode(HEADER "\x02\x06\x05\x01\xc0\x00\x02\x09" PORT TTL
				  "\xfe\x10\x00\x1b\x21\x02\x02\x02\x00\x00"
				  "\x06\x06\x00\x00\x80\x00\x10\x08",
			   &heard));
	assert_string_equal(heard.chassis, "192.0.2.9");
	assert_int_equal(heard.pfc, 0x10);
	assert_true(
		decode(START "\xfe\x0c\x00\x1b\x21\x02\x06\x06\x00\x00\x00\x00\x10\x08", &heard));
	assert_int_equal(heard.pfc, MORI_UNSET);
}

TEST(a_length_has_nine_bits_and_a_long_name_is_cut)
{
	static const char start[] = START "\x0b\x2c", end[] = "\x08\x01p" END;
	uint8_t frame[sizeof(start) - 1 + 300 + sizeof(end) - 1];
	struct mori_neighbour heard;

	memset(frame, 'n', sizeof(frame));
	memcpy(frame, start, sizeof(start) - 1);
	memcpy(frame + sizeof(start) - 1 + 300, end, sizeof(end) - 1);
	assert_true(mori_lldp_decode(frame, sizeof(frame), &heard));
	assert_int_equal(strlen(heard.name), 64);
	assert_string_equal(heard.port_description, "p");
}

TEST(a_frame_that_is_cut_out_of_order_or_from_a_farther_bridge_is_refused)
{
	struct mori_neighbour heard;

	for (size_t size = 0; size < sizeof(START) - 1; size++)
		assert_false(mori_lldp_decode((const uint8_t *)START, size, &heard));
	assert_false(decode(START "\x0a\x09name", &heard));
	assert_false(decode(HEADER PORT CHASSIS TTL END, &heard));
	assert_false(decode(
		"\x01\x80\xc2\x00\x00\x00\x02\x00\x00\x00\x00\x07\x88\xcc" CHASSIS PORT TTL END,
		&heard));
}

TEST(a_switch_is_kept_once_until_its_ttl_is_0_and_firmware_never)
{
	struct mori_lldp_port port = { "eth0" };
	struct mori_lldp lldp = { &port, 1 };
	struct mori_neighbour heard;

	assert_true(decode(HEADER CHASSIS "\x04\x07\x03\x02\x00\x00\x00\x00\x07" TTL END, &heard));
	mori_lldp_note(&lldp, &port, &heard);
	assert_int_equal(port.switch_count, 0);
	assert_true(decode(START END, &heard));
	mori_lldp_note(&lldp, &port, &heard);
	mori_lldp_note(&lldp, &port, &heard);
	assert_non_null(mori_lldp_switch(&port));
	assert_true(decode(HEADER CHASSIS PORT "\x06\x02\x00\x00" END, &heard));
	mori_lldp_note(&lldp, &port, &heard);
	assert_int_equal(port.switch_count, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_switchs_frame_gives_its_names_its_role_and_its_pfc),
		cmocka_unit_test(an_address_is_an_id_and_the_older_dcbx_counts_if_it_is_enabled),
		cmocka_unit_test(a_length_has_nine_bits_and_a_long_name_is_cut),
		cmocka_unit_test(
			a_frame_that_is_cut_out_of_order_or_from_a_farther_bridge_is_refused),
		cmocka_unit_test(a_switch_is_kept_once_until_its_ttl_is_0_and_firmware_never),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
