#include "cli/rules/rules.h"

#include <linux/ethtool.h>
#include <net/if.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#include "cli/collect/node.h"
#include "tests/unit/unit.h"

/* A driver's ethtool statistics; each has the value of its own bit. */
static const char *const *statistics;

int ioctl(int fd MORI_UNUSED, unsigned long request, ...)
{
	struct ethtool_gstrings *names;
	struct ethtool_stats *values;
	va_list arguments;
	void *command;

	va_start(arguments, request);
	names = command = va_arg(arguments, struct ifreq *)->ifr_data;
	values = command;
	va_end(arguments);
	for (uint32_t i = 0; statistics[i]; i++) {
		if (names->cmd == ETHTOOL_GSTRINGS)
			snprintf((char *)names->data + (size_t)ETH_GSTRING_LEN * names->len++,
				 ETH_GSTRING_LEN, "%s", statistics[i]);
		else
			values->data[values->n_stats++] = 1u << i;
	}
	return 0;
}

static void assert_damage(const char *const *names, long crc_errors, long link_errors)
{
	json_t *nic = json_pack("{sss[s]}", "name", "nic0", "ports", "eth0"), *totals;

	statistics = names;
	totals = mori_counters_read(&(struct mori_node_options){ "/nonexistent", .live = true },
				    nic);
	assert_int_equal(mori_json_int(totals, "crc_errors", -1), crc_errors);
	assert_int_equal(mori_json_int(totals, "link_errors", -1), link_errors);
	json_decref(totals);
	json_decref(nic);
}

TEST(each_drivers_damaged_frames_are_counted_and_corrected_bits_are_not)
{
	assert_damage((const char *[]){ "rx_crc_errors_phy", "rx_symbol_err_phy",
					"rx_corrected_bits_phy", NULL },
		      1, 3);
	assert_damage((const char *[]){ "rx_fcs_err_frames", "rx_align_err_frames",
					"tx_fcs_err_frames", NULL },
		      1, 3);
	assert_damage((const char *[]){ "frames_rx_bad_fcs", "frames_rx_bad_all", NULL }, 1, 1);
	assert_damage((const char *[]){ "rx_packets", NULL }, -1, -1);
}

TEST(every_cause_that_a_rule_names_is_a_rule)
{
	for (const struct mori_rule_table *table = mori_rule_tables; table->rules; table++) {
		for (const struct mori_rule *rule = table->rules; rule->id; rule++) {
			char *stray = mori_pattern_without_rule(rule->causes ? rule->causes : "");

			if (stray)
				fail_msg("%s names %s", rule->id, stray);
		}
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			each_drivers_damaged_frames_are_counted_and_corrected_bits_are_not),
		cmocka_unit_test(every_cause_that_a_rule_names_is_a_rule),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
