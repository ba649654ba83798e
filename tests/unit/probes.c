#include <stdlib.h>

#include "cli/analysis/speed.h"
#include "cli/probe/gather.h"
#include "cli/probe/prober.h"
#include "cli/probe/survey.h"
#include "runtime/base/clock.h"
#include "tests/unit/unit.h"

TEST(perftest_tables_are_read_in_their_units)
{
	assert_float_equal(
		mori_perftest_figure(
			" #bytes  #iterations  BW peak[Gb/sec]  BW average[Gb/sec]  MsgRate[Mpps]\n"
			"A warning with 2500.0 in it\n 65536 5000 391.00 388.25\t 0.74\r\n"),
		388.25, 1e-3);
	assert_float_equal(
		mori_perftest_figure(
			" #bytes #iterations BW peak[MiB/sec] BW average[MiB/sec]\n 2 5 9 1\n 4 5 2000 1000\n"),
		8.3886, 1e-3);
	assert_float_equal(
		mori_perftest_figure(
			" #bytes #iterations t_min[usec] t_max[usec] t_typical[usec] t_avg[usec]\n 2 1000 1.5 9 2.25 3\n"),
		2.25, 1e-3);
}

TEST(other_perftest_output_gives_no_figure)
{
	static const char *const outputs[] = {
		"",
		" 65536 5000 391 388 0.7\n",
		" #bytes #iterations BW peak[furlongs] BW average[furlongs]\n 1 2 3 4\n",
		" #bytes #iterations BW peak[Gb/sec] BW average[Gb/sec]\n 1 2 3 -nan\n 1 2 3\n",
	};

	for (size_t i = 0; i < ARRAY_SIZE(outputs); i++)
		assert_true(mori_perftest_figure(outputs[i]) == 0);
}

TEST(a_wrong_shifted_or_missing_word_is_found)
{
	struct mori_probe_memory memory = { mori_alloc(MORI_PORT_BYTES, 1) };
	char *wrong[4];

	assert_int_equal(mori_memory_prepare(&memory, 7), 0);
	assert_null(mori_memory_compare(&memory, 0, MORI_RING_BYTES, 7));
	wrong[0] = mori_memory_compare(&memory, MORI_RECV_BUFFER, 64, 7);
	wrong[1] = mori_memory_compare(&memory, 8, 64, 7);
	wrong[2] = mori_memory_compare(&memory, 0, 64, 99);
	memory.bytes[4099] ^= 4;
	wrong[3] = mori_memory_compare(&memory, 0, 8192, 7);
	for (int i = 0; i < 4; i++) {
		assert_contains(wrong[i],
				i < 3 ? "8 of 8 words"
				      : "1 of 1024 words are wrong, the first at byte 4096");
		free(wrong[i]);
	}
	free(memory.bytes);
}

/* @paths has a character for each pair of three ports, by row; rails come back as '#'. */
static void assert_rails(const char *paths, const char *expected)
{
	struct mori_port ports[6] = { 0 };
	struct mori_mesh mesh = { .ports = ports };
	struct mori_pair pairs[9];
	char rails[10] = "";

	for (int i = 0; i < 9; i++) {
		enum mori_outcome outcome = paths[i] == 'o' ? MORI_ARRIVED : MORI_NO_PATH;

		pairs[i] = (struct mori_pair){ { i / 3, 3 + i % 3, .outcome = outcome },
					       { .outcome = outcome } };
	}
	mori_rails_choose(&mesh, pairs, 3, 3);
	for (int i = 0; i < 9; i++)
		rails[i] = pairs[i].out.rail ? '#' : '.';
	assert_string_equal(rails, expected);
}

TEST(rails_follow_what_is_reachable)
{
	assert_rails("ooooooooo", "#...#...#");
	assert_rails(".o...oo..", ".#...##..");
	/* The first row gives way, so that the second has a partner. */
	assert_rails("oo.o....o", ".#.#....#");
	/* Two ports that reach nothing are the rail that is missing. */
	assert_rails(".o.o.....", ".#.#....#");
	/* A port whose partner is dead borrows another's. */
	assert_rails("oo.oo.oo.", "#...#.#..");
}

TEST(the_narrowest_link_limits_a_nic)
{
	json_t *node = json_pack("{s{s{sisiss}s{sisi}}}", "pci", "nic", "speed", 32, "width", 16,
				 "parent", "up", "up", "speed", 16, "width", 16);
	json_t *nic = json_pack("{sssi}", "pci", "nic", "gbps", 400);

	assert_float_equal(mori_allowed_gbps(node, nic), 226.8, 0.1);
	mori_json_set_int(mori_json(node, "pci.up"), "speed", 32);
	assert_float_equal(mori_allowed_gbps(node, nic), 400, 0.1);
	json_decref(node);
	json_decref(nic);
}

/* The whole way from agents to figures, so that the sanitizers see it. */
TEST(two_agents_probe_over_tcp)
{
	static const char *const peers[] = { "localhost" };
	struct mori_gathering gathering = { peers, .destination_count = 1,
					    .reach.deadline = mori_deadline_in(120),
					    .reach.service = &mori_probe_service, .tcp = true };
	struct mori_run run;
	struct mori_survey survey = { &run, &mori_native_engine,
				      .lock = PTHREAD_MUTEX_INITIALIZER };

	mori_run_start(&run);
	assert_int_equal(mori_gather_facts(&gathering, &survey), 2);
	mori_gather_ports(&gathering, &survey, 2);
	mori_survey_run(&survey);
	mori_gather_end(&survey, 2);
	assert_int_equal(run.mesh.probe_count, 3);
	for (int i = 0; i < 3; i++)
		assert_true(run.mesh.probes[i].outcome == MORI_ARRIVED &&
			    run.mesh.probes[i].figure > 0);
	mori_run_free(&run);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(perftest_tables_are_read_in_their_units),
		cmocka_unit_test(other_perftest_output_gives_no_figure),
		cmocka_unit_test(a_wrong_shifted_or_missing_word_is_found),
		cmocka_unit_test(rails_follow_what_is_reachable),
		cmocka_unit_test(the_narrowest_link_limits_a_nic),
		cmocka_unit_test(two_agents_probe_over_tcp),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
