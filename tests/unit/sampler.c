/* What a soak's sampler notes when a described machine changes under it. */
#include "cli/probe/sampler.h"

#include <stdlib.h>

#include "cli/model/soak.h"
#include "cli/util/duration.h"
#include "tests/unit/unit.h"

#define GPU "0000:25:00.0"
#define IN_GPU "cd sys/bus/pci/devices/" GPU " && "
#define IN_NETDEV "cd sys/class/infiniband/ionic_2/device/net/* && "
/* Writes little-endian bytes into gpu_metrics 1.7. */
#define METRIC(offset, bytes)                                                                      \
	"printf '" bytes "' | dd of=gpu_metrics bs=1 seek=" #offset " conv=notrunc status=none"

static char root[] = "/tmp/mori-sampler-XXXXXX";
static struct mori_node_options options = { root };
static json_t *node;

static void shell(const char *command)
{
	MORI_AUTO_FREE char *line = mori_format("cd %s && %s", root, command);

	assert_int_equal(system(line), 0); /* NOLINT(cert-env33-c) */
}

static int describe(void **state MORI_UNUSED)
{
	assert_non_null(mkdtemp(root));
	shell("\"$OLDPWD/nodes/describe\" ionic . && mv tools spare-tools");
	node = mori_node_collect(&options);
	return 0;
}

static int remove_machine(void **state MORI_UNUSED)
{
	json_decref(node);
	shell("rm -r \"$PWD\"");
	return 0;
}

/* Asserts that @command causes exactly the events in @expected, as "device: words; ...". */
static void assert_events(const char *command, const char *expected)
{
	struct mori_sampler *sampler = mori_sampler_start(&options, node);
	MORI_AUTO_TEXT struct mori_text seen = { 0 };
	MORI_AUTO_JSON json_t *news = NULL;

	shell(command);
	news = mori_sampler_stop(sampler);
	assert_int_equal(json_array_size(news), 16);
	mori_each(device, news) {
		for (enum mori_soak_kind kind = 0; kind < MORI_SOAK_KINDS; kind++) {
			MORI_AUTO_FREE char *words = mori_soak_describe(device, kind);

			if (mori_soak_event(device, kind))
				mori_text_item(&seen, "; ", "%s: %s",
					       mori_fact_text(device, SOAKED_NAME, "?"), words);
		}
	}
	assert_string_equal(mori_text_get(&seen), expected);
}

TEST(only_what_is_gained_during_the_soak_counts)
{
	shell(IN_GPU "printf 'ue: 5\\nce: 70\\n' >ras/gfx_err_count");
	assert_events("true", "");
	assert_events(IN_GPU "printf 'ue: 6\\nce: 72\\n' >ras/gfx_err_count", GPU
		      ": it counted 1 uncorrectable error; " GPU ": it counted 2 corrected errors");
}

TEST(a_count_that_was_unreadable_for_a_while_has_not_risen)
{
	shell(IN_GPU "echo Query currently inaccessible >ras/gfx_err_count");
	assert_events(IN_GPU "printf 'ue: 6\\nce: 72\\n' >ras/gfx_err_count", "");
}

TEST(counts_that_cannot_be_read_at_the_end_are_not_counted)
{
	struct mori_sampler *sampler = mori_sampler_start(&options, node);
	MORI_AUTO_JSON json_t *news = NULL;

	shell(IN_GPU "echo Query currently inaccessible >ras/gfx_err_count");
	news = mori_sampler_stop(sampler);
	shell(IN_GPU "printf 'ue: 6\\nce: 72\\n' >ras/gfx_err_count");
	assert_true(mori_fact_false(mori_json_find(news, "name", GPU), SOAKED_COUNTED));
	assert_true(mori_fact_true(mori_json_find(news, "name", "0000:05:00.0"), SOAKED_COUNTED));
}

TEST(a_temperature_that_cannot_be_read_is_counted)
{
	struct mori_sampler *sampler = mori_sampler_start(&options, node);
	MORI_AUTO_JSON json_t *news = NULL;

	shell(IN_GPU "mv hwmon was-hwmon && mv gpu_metrics was-metrics");
	news = mori_sampler_stop(sampler);
	shell(IN_GPU "mv was-hwmon hwmon && mv was-metrics gpu_metrics");
	assert_true(mori_fact_count(mori_json_find(news, "name", GPU), SOAKED_NO_CELSIUS) > 0);
	assert_int_equal(
		mori_fact_count(mori_json_find(news, "name", "0000:05:00.0"), SOAKED_NO_CELSIUS),
		0);
}

TEST(heat_is_held_against_the_gpus_own_limit)
{
	assert_events(IN_GPU "echo 94000 >$(echo hwmon/*/temp3_input)", "");
	assert_events(IN_GPU "echo 97000 >$(echo hwmon/*/temp3_input)",
		      GPU ": its memory reached 97 C, and its limit is 95 C");
	shell(IN_GPU "echo 40000 >$(echo hwmon/*/temp3_input)");
}

TEST(throttling_and_a_lost_xgmi_link_are_noted)
{
	shell(IN_GPU METRIC(40, "\\1\\0\\0\\0"));
	assert_events(IN_GPU METRIC(40, "\\311\\0\\0\\0") " && " METRIC(52, "\\62\\0\\0\\0"),
		      GPU ": its chip's heat throttled it for up to 25% of the time");
	assert_events(IN_GPU METRIC(268, "\\0\\0"),
		      GPU ": its xGMI links that are up fell from 7 to 6");
}

TEST(a_link_that_flaps_and_comes_back_slower_is_noted)
{
	shell(IN_NETDEV "echo 2 >carrier_changes");
	assert_events(
		IN_NETDEV "echo 6 >carrier_changes && echo 200000 >speed",
		"ionic_2: it counted 2 link flaps; ionic_2: its link fell from 400 to 200 Gb/s");
}

/* ionic shows these only through nicctl, whose answers are kept for a while. */
TEST(a_module_that_heats_up_and_a_rising_bit_error_rate_are_noted)
{
	struct mori_sampler *sampler;
	MORI_AUTO_JSON json_t *news = NULL;

	shell("mv spare-tools tools");
	json_decref(node);
	node = mori_node_collect(&options);
	sampler = mori_sampler_start(&options, node);
	shell("jq '.[][3] += {module: {celsius: 78}, fec: {correctable: 1e8}}' tools/state.json >new"
	      " && mv new tools/state.json && sleep 2.5");
	news = mori_sampler_stop(sampler);
	mori_each(device, news) {
		bool changed = mori_fact_is(device, SOAKED_NAME, "ionic_3");

		assert_int_equal(!!mori_soak_event(device, MORI_SOAK_HOT), changed);
		assert_int_equal(!!mori_soak_event(device, MORI_SOAK_BIT_ERRORS), changed);
	}
	assert_non_null(mori_json_find(news, "name", "ionic_3"));
}

TEST(an_event_keeps_its_first_and_last_time_and_its_worst_case)
{
	MORI_AUTO_JSON json_t *device = json_object();
	json_t *event;

	assert_true(mori_soak_note(device, MORI_SOAK_HOT, 5, 1, "warm"));
	assert_false(mori_soak_note(device, MORI_SOAK_HOT, 7, 9, "worst"));
	assert_false(mori_soak_note(device, MORI_SOAK_HOT, 11, 2, "cooler"));
	event = mori_soak_event(device, MORI_SOAK_HOT);
	assert_true(mori_fact_real(event, SEEN_FIRST, -1) == 5);
	assert_true(mori_fact_real(event, SEEN_LAST, -1) == 11);
	assert_string_equal(mori_fact_text(event, SEEN_DETAIL, ""), "worst");
}

TEST(durations_are_read_and_written)
{
	char text[MORI_DURATION_SIZE];

	assert_true(mori_duration_parse("90") == 90 && mori_duration_parse("90s") == 90);
	assert_true(mori_duration_parse("10m") == 600 && mori_duration_parse("10min") == 600);
	assert_true(mori_duration_parse("1.5H") == 5400 &&
		    mori_duration_parse("1d2h3m4s") == 93784);
	assert_string_equal(mori_duration_text(93784, text), "1 d 2 h 3 min 4 s");
	assert_string_equal(mori_duration_text(7200.2, text), "2 h");
	assert_string_equal(mori_duration_text(0, text), "0 s");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(only_what_is_gained_during_the_soak_counts),
		cmocka_unit_test(a_count_that_was_unreadable_for_a_while_has_not_risen),
		cmocka_unit_test(counts_that_cannot_be_read_at_the_end_are_not_counted),
		cmocka_unit_test(a_temperature_that_cannot_be_read_is_counted),
		cmocka_unit_test(heat_is_held_against_the_gpus_own_limit),
		cmocka_unit_test(throttling_and_a_lost_xgmi_link_are_noted),
		cmocka_unit_test(a_link_that_flaps_and_comes_back_slower_is_noted),
		cmocka_unit_test(a_module_that_heats_up_and_a_rising_bit_error_rate_are_noted),
		cmocka_unit_test(an_event_keeps_its_first_and_last_time_and_its_worst_case),
		cmocka_unit_test(durations_are_read_and_written),
	};

	return cmocka_run_group_tests(tests, describe, remove_machine);
}
