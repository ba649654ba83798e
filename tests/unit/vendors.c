/* What described machines cannot show: other layouts of the tools' output, and the probes' class.
 */
#include "cli/analysis/class.h"
#include "tests/unit/unit.h"
#include "vendors/bnxt/bnxt.h"
#include "vendors/ionic/ionic.h"
#include "vendors/mlx5/mlx5.h"

#define CARD "0000:f6:00.0"
#define TITLE "NIC : 1a (" CARD ")\r\n"
#define QOS_PORT(mask)                                                                             \
	"Port : 2b\r\nClassification type : DSCP \r\n"                                             \
	"\tDSCP bitmap : 0xfffffffffffffbff ==> priority : 1\r\n"                                  \
	"\tDSCP bitmap : 0x0000000000000400 ==> priority : 0 \r\n"                                 \
	"DSCP-to-purpose : 44, 46 ==> rdma-ack\r\nPFC priority bitmap : " mask "\r\n"              \
	"Scheduling :\r\n0 DWRR 97 N/A\r\n1 DWRR 3 N/A\r\n7 strict N/A 25\r\n"

TEST(nicctl_qos_is_read_for_one_card)
{
	const char *text = "NIC : 0 (0000:06:00.0)\n" QOS_PORT("0x0") TITLE QOS_PORT("0x9");
	struct mori_ionic_qos qos;

	assert_true(mori_nicctl_parse_qos(text, "0000:F6:00.0", &qos));
	assert_int_equal(qos.no_drop, 9);
	assert_int_equal(qos.priority[10], 0);
	assert_int_equal(qos.priority[63], 1);
	assert_int_equal(qos.weight[0], 97);
	assert_int_equal(qos.limit[7], 25);
	assert_int_equal(qos.acks, UINT64_C(5) << 44);
	assert_false(mori_nicctl_parse_qos(text, "0000:07:00.0", &qos));
}

TEST(nicctl_qos_that_is_cut_or_strange_is_not_read)
{
	char text[] = TITLE QOS_PORT("0x1");
	struct mori_ionic_qos qos;

	for (size_t length = strstr(text, "97 N/A") + 5 - text; length; length--) {
		text[length] = '\0';
		assert_false(mori_nicctl_parse_qos(text, CARD, &qos));
	}
	assert_false(mori_nicctl_parse_qos(TITLE QOS_PORT("on"), CARD, &qos));
	assert_false(mori_nicctl_parse_qos(TITLE QOS_PORT("0x1") "2 WFQ 1 1\n", CARD, &qos));
	assert_false(mori_nicctl_parse_qos(TITLE QOS_PORT("0x1") QOS_PORT("0x8"), CARD, &qos));
	assert_true(mori_nicctl_parse_qos(TITLE QOS_PORT("0x1") QOS_PORT("0x1"), CARD, &qos));
}

#define DEVICE(name, status) "ROCE device : " name "\nDCQCN profile id : 1\nStatus : " status "\n"
#define CNP "DSCP value used for CNP : 46\n"

TEST(nicctl_dcqcn_is_read_for_one_device)
{
	const char *two = TITLE DEVICE("ionic_1", "Disabled") DEVICE("ionic_10", "Enabled") CNP;
	struct mori_ionic_dcqcn dcqcn;

	assert_true(mori_nicctl_parse_dcqcn(two, CARD, "ionic_1", &dcqcn));
	assert_false(dcqcn.profiles[1].enabled);
	assert_true(mori_nicctl_parse_dcqcn(two, CARD, "ionic_10", &dcqcn));
	assert_true(dcqcn.profiles[1].enabled);
	assert_int_equal(dcqcn.profiles[1].cnp_dscp, 46);
	assert_false(mori_nicctl_parse_dcqcn(two, CARD, "rdma0", &dcqcn));
	assert_true(mori_nicctl_parse_dcqcn(TITLE DEVICE("ionic_1", "Enabled") CNP, CARD, "rdma0",
					    &dcqcn));
	assert_string_equal(dcqcn.device, "ionic_1");
	assert_false(mori_nicctl_parse_dcqcn(TITLE DEVICE("a", "Enabled"), CARD, "a", &dcqcn));
	assert_false(mori_nicctl_parse_dcqcn(TITLE DEVICE("a", "Pending") CNP, CARD, "a", &dcqcn));
}

#define ETS "PRIO_MAP: 0:0 1:0 2:0 3:0 4:1 5:0 6:0 7:2\nTC Bandwidth: 20% 80% 0%\n"
#define ALGORITHMS "TSA_MAP: 0:ets 1:ets 2:strict\n"

TEST(niccli_qos_needs_all_its_parts)
{
	struct mori_dcb dcb = { 0 };

	assert_true(
		mori_niccli_parse_qos("A banner (c)\n" ETS ALGORITHMS
				      "PFC enabled: 2 4\nPriority: 4\nSel: 1\nEthertype: 0x8915\n",
				      &dcb));
	assert_int_equal(dcb.pfc.pfc_en, 0x14);
	assert_int_equal(dcb.ets.tc_tx_bw[dcb.ets.prio_tc[4]], 80);
	assert_int_equal(dcb.app_count, 1);
	assert_int_equal(dcb.apps[0].protocol, 0x8915);
	assert_false(mori_niccli_parse_qos(ETS ALGORITHMS, &dcb));
	assert_false(mori_niccli_parse_qos(ETS "PFC enabled: 4\n", &dcb));
	assert_false(mori_niccli_parse_qos(ETS ALGORITHMS "PFC enabled: yes\n", &dcb));
	assert_false(mori_niccli_parse_qos(ETS ALGORITHMS "PFC enabled: 4\nPriority: 4\nSel: 5\n",
					   &dcb));
}

TEST(mlxconfig_columns_follow_the_header)
{
	long current, next;

	assert_true(mori_mlxconfig_parse("Configurations:  Default Current Next Boot\n"
					 "  A_P10 1 1 1\n*  RO A_P1 True(1) False(0) ON(2)\n",
					 "A_P1", &current, &next));
	assert_int_equal(current, 0);
	assert_int_equal(next, 2);
	assert_true(
		mori_mlxconfig_parse("Configurations: Next Boot\n A 255\n", "A", &current, &next));
	assert_int_equal(current, MORI_UNSET);
	assert_false(mori_mlxconfig_parse(" A 1 1 1\n", "A", &current, &next));
	assert_false(mori_mlxconfig_parse("Configurations: Next Boot New\n A 0 8\n", "A", &current,
					  &next));
	assert_false(mori_mlxconfig_parse("Configurations: Next Boot\n A Array[0..7]\n", "A",
					  &current, &next));
}

TEST(ranges_come_back_as_they_went)
{
	const uint64_t masks[] = { 0, 1, UINT64_MAX, 0xdb6db6db6db6db6d, UINT64_C(1) << 63 };
	char text[MORI_RANGES_SIZE];
	uint64_t mask;

	for (size_t i = 0; i < ARRAY_SIZE(masks); i++) {
		assert_true(mori_ranges_parse(mori_ranges(masks[i], text), 63, &mask));
		assert_int_equal(mask, masks[i]);
	}
	assert_false(mori_ranges_parse("8", 7, &mask));
	assert_false(mori_ranges_parse("3-1", 7, &mask));
	assert_false(mori_ranges_parse("-1", 7, &mask));
}

TEST(probes_use_the_sites_class_unless_a_variable_is_set)
{
	struct mori_qos qos = { .trusts_dscp = true, .priority[40] = 5, .pfc = 1 << 5 };
	json_t *node = json_pack("{s{}s[{sbsbso}]}", "env", "nics", "fabric", true, "has_device",
				 true, "qos", mori_qos_to_fact(&qos));
	struct mori_run run = { 0 };

	assert_int_equal(mori_class_for_probes(&run, node).service_level, 5);
	assert_int_equal(mori_class_for_probes(&run, node).traffic_class, 160);
	mori_json_set_text(mori_json(node, "env"), "MORI_RDMA_TC", "96");
	assert_int_equal(mori_class_for_probes(&run, node).traffic_class, 96);
	json_decref(node);
}

TEST(each_vendor_has_the_fields_that_may_not_be_left_out)
{
	mori_each_vendor(vendor) {
		assert_ptr_equal(mori_vendor_named(vendor->name), vendor);
		assert_ptr_equal(mori_vendor_of_pci(vendor->pci_vendor), vendor);
		assert_true(vendor->ethernet_module && vendor->rdma_module && vendor->firmware);
		assert_true(vendor->provider && vendor->provider_source);
		assert_true(vendor->ask && vendor->read && vendor->want && vendor->plan);
		assert_true(!vendor->device_prefix || strlen(vendor->device_prefix) >= 4);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(nicctl_qos_is_read_for_one_card),
		cmocka_unit_test(nicctl_qos_that_is_cut_or_strange_is_not_read),
		cmocka_unit_test(nicctl_dcqcn_is_read_for_one_device),
		cmocka_unit_test(niccli_qos_needs_all_its_parts),
		cmocka_unit_test(mlxconfig_columns_follow_the_header),
		cmocka_unit_test(probes_use_the_sites_class_unless_a_variable_is_set),
		cmocka_unit_test(each_vendor_has_the_fields_that_may_not_be_left_out),
		cmocka_unit_test(ranges_come_back_as_they_went),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
