/* Tracing through the C API, on any device. */
#include <mori/trace.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels/comm/trace_args.h"
#include "tests/ep/harness.h"
#include "tests/ep/kernels.h"

extern const struct mori_program test_program;

static struct mori_trace *traces[MORI_MAX_RANKS];
static struct mori_trace_totals totals[MORI_MAX_RANKS];
static char path[64];

static void choose_path(void)
{
	MORI_COPY_TEXT(path, "/tmp/mori-trace-test-XXXXXX");
	CHECK(!close(mkstemp(path)));
	CHECK(!unlink(path));
}

static int lines_with(const char *part)
{
	FILE *file = fopen(path, "re");
	char line[1024];
	int count = 0;

	CHECK(file);
	while (fgets(line, sizeof(line), file))
		count += !!strstr(line, part);
	fclose(file);
	return count;
}

static void write_trace(struct mori_ep_member *member)
{
	totals[member->rank].size = sizeof(totals[0]);
	OK(mori_trace_write(traces[member->rank], member->rank ? NULL : path,
			    &totals[member->rank]));
}

static void switch_all(struct mori_ep_team *team, int (*change)(struct mori_trace *trace))
{
	for (int rank = 0; rank < team->count; rank++)
		OK(change(traces[rank]));
}

static void replay(struct mori_ep_team *team, void *graph)
{
	OK(mori_gpu_graph_launch(team->gpu, graph, team->stream));
	OK(mori_ep_team_wait(team));
}

static void tracing_is_switched_in_a_captured_graph(void)
{
	struct mori_ep_plan plan = test_plan(3);
	struct mori_ep_team *team;
	struct mori_ep_truth *truth;
	struct mori_trace_rings rings = { sizeof(rings) };
	const uint64_t *first;
	int waves = 0;
	void *graph;

	plan.config.grid.waves = 2;
	team = test_start_plan(&plan);
	truth = test_truth(&plan, 12, 0);
	choose_path();
	OK(mori_ep_team_round(team, truth, true, true));
	OK(mori_gpu_capture_begin(team->gpu, team->stream));
	OK(mori_ep_team_call(team, MORI_EP_DISPATCH, true));
	OK(mori_ep_team_call(team, MORI_EP_COMBINE, true));
	OK(mori_gpu_capture_end(team->gpu, team->stream, &graph));
	for (int rank = 0; rank < 3; rank++)
		OK(mori_trace_open(team->members[rank].shmem, NULL, &traces[rank]));
	REFUSED(mori_trace_get_rings(traces[0], team->members[0].ep, &rings), ENODATA, "start");
	replay(team, graph);
	switch_all(team, mori_trace_start);
	OK(mori_ep_team_step(team, mori_ep_member_poison, truth));
	replay(team, graph);
	replay(team, graph);
	OK(mori_ep_team_step(team, mori_ep_member_check_combine, truth));
	switch_all(team, mori_trace_stop);
	replay(team, graph);

	OK(mori_trace_get_rings(traces[0], team->members[0].ep, &rings));
	first = test_read(team->gpu, rings.events, 2 * sizeof(uint64_t));
	CHECK(first[0] && first[1] == (MORI_TRACE_DISPATCH << 2 | MORI_TRACE_BEGIN));
	test_each(team, write_trace);
	waves = lines_with("\"ep wave ");
	CHECK(waves >= 3 * 2);
	EQUAL(lines_with("\"dispatch: count tokens\""), 2 * waves);
	/* A block that only plans copies nothing. */
	CHECK(lines_with("\"dispatch: copy rows\"") >= waves);
	EQUAL(lines_with("\"combine: sum rows\""), 2 * waves);
	EQUAL(totals[2].events, 2 * lines_with("\"ph\":\"X\""));
	EQUAL(totals[2].unpaired + totals[2].overwritten, 0);

	switch_all(team, mori_trace_clear);
	test_each(team, write_trace);
	EQUAL(totals[0].events, 0);
	mori_gpu_graph_destroy(team->gpu, graph);
	test_stop(team);
	REFUSED(mori_trace_write(traces[0], path, NULL), EINVAL, "before mori_shmem_finalize");
	for (int rank = 0; rank < 3; rank++)
		mori_trace_close(traces[rank]);
	CHECK(!unlink(path));
}

static void an_application_traces_its_own_phases(void)
{
	struct mori_trace_config config = { sizeof(config), .host_events = 16 };
	struct mori_trace_totals found = { sizeof(found) };
	struct mori_trace *trace;
	int outer, odd, again;

	choose_path();
	OK(mori_trace_open(NULL, &config, &trace));
	OK(mori_trace_name_phase(trace, "outer", &outer));
	OK(mori_trace_name_phase(trace, "\"\\\n\xc3\xa9\xff\xed\xa0\x80", &odd));
	OK(mori_trace_name_phase(trace, "outer", &again));
	EQUAL(again, outer);
	REFUSED(mori_trace_name_phase(trace, "", &again), EINVAL, "a name of 1 to");
	mori_trace_record(trace, outer, MORI_TRACE_INSTANT);
	OK(mori_trace_start(trace));
	mori_trace_record(trace, outer, MORI_TRACE_END);
	mori_trace_record(trace, outer, MORI_TRACE_BEGIN);
	mori_trace_record(trace, odd, MORI_TRACE_BEGIN);
	mori_trace_record(trace, odd, MORI_TRACE_INSTANT);
	mori_trace_record(trace, outer, MORI_TRACE_END);
	OK(mori_trace_write(trace, path, &found));
	CHECK(found.events == 3 && found.unpaired == 2 && !found.overwritten);
	EQUAL(lines_with("\"outer\",\"cat\":\"host\",\"ph\":\"X\""), 1);
	EQUAL(lines_with("\"\\u0022\\u005c\\u000a\xc3\xa9????\""), 1);
	for (int i = 0; i < 20; i++)
		mori_trace_record(trace, outer, MORI_TRACE_INSTANT);
	OK(mori_trace_write(trace, path, &found));
	CHECK(found.events == 16 && found.overwritten == 9);
	mori_trace_close(trace);
	CHECK(!unlink(path));
	config.wave_events = -1;
	REFUSED(mori_trace_open(NULL, &config, &trace), EINVAL, "wave_events is -1");
}

static uint32_t phase_named(struct mori_trace *trace, const char *name)
{
	int phase = 0;

	OK(mori_trace_name_phase(trace, name, &phase));
	return phase;
}

/* Of three launches of two blocks, only the second is made while the trace is on. */
static void an_applications_kernel_traces_its_own_phases(void)
{
	struct mori_ep_team *team = test_start(1, 1 << 20, 0);
	struct mori_shmem *shmem = team->members[0].shmem;
	struct mori_trace_totals found = { sizeof(found) };
	struct phases_launch launch;
	struct mori_gpu_kernel kernel;
	struct mori_trace *trace;
	void *module;
	int waves;

	choose_path();
	OK(mori_trace_open(shmem, NULL, &trace));
	launch = (struct phases_launch){ mori_shmem_device_view(shmem), phase_named(trace, "whole"),
					 phase_named(trace, "load"), phase_named(trace, "store"),
					 phase_named(trace, "miss") };
	OK(mori_gpu_module_load(team->gpu, &test_program, &module));
	OK(mori_gpu_kernel_find(team->gpu, module, "test_k_phases", &kernel));
	for (int i = 0; i < 3; i++) {
		OK((i == 1 ? mori_trace_start : mori_trace_stop)(trace));
		OK(mori_gpu_launch(team->gpu, &kernel, 2, mori_gpu_info(team->gpu)->lanes, &launch,
				   team->stream));
		OK(mori_shmem_synchronize(shmem, team->stream));
	}
	OK(mori_trace_write(trace, path, &found));
	waves = lines_with("\"shmem wave ");
	CHECK(waves >= 2);
	EQUAL(lines_with("\"whole\",\"cat\":\"gpu_kernel\",\"ph\":\"X\""), waves);
	EQUAL(lines_with("\"load\",\"cat\":\"gpu_kernel\",\"ph\":\"X\""), waves);
	EQUAL(lines_with("\"store\",\"cat\":\"gpu_kernel\",\"ph\":\"X\""), waves);
	EQUAL(lines_with("\"miss\",\"cat\":\"gpu_kernel\",\"ph\":\"i\""), waves / 2);
	EQUAL(found.events, 6 * waves + waves / 2);
	EQUAL(found.unpaired, 0);
	mori_trace_close(trace);
	mori_gpu_module_unload(team->gpu, module);
	test_stop(team);
	CHECK(!unlink(path));
}

static void a_raw_trace_buffer_is_exported(void)
{
	static const uint64_t events[][2] = {
		{ 350, 7 << 16 | 1 << 2 | 1 }, { 0, 0 },
		{ 100, 7 << 16 | 1 << 2 | 0 }, { 200, 8 << 16 | 1 << 2 | 1 },
		{ 300, 8 << 16 | 5 << 2 | 2 },
	};
	static const char *const names[] = { NULL, "copy" };
	struct mori_trace_export_args args = { sizeof(args), *events, 0, 100e6, names, 2 };
	struct mori_trace_totals found = { sizeof(found) };

	choose_path();
	OK(mori_trace_export(&args, path, &found));
	CHECK(!found.events && access(path, F_OK));
	args.count = ARRAY_SIZE(events);
	OK(mori_trace_export(&args, path, &found));
	CHECK(found.events == 3 && found.unpaired == 1);
	EQUAL(lines_with(
		      "\"copy\",\"cat\":\"gpu_kernel\",\"ph\":\"E\",\"pid\":0,\"tid\":7,\"ts\":2.500}"),
	      1);
	EQUAL(lines_with("Unknown_Slot_5"), 1);
	EQUAL(lines_with("\"ph\":\"E\""), 1);
	args.keep_unpaired = 1;
	OK(mori_trace_export(&args, path, &found));
	EQUAL(lines_with("\"ph\":\"E\""), 2);
	args.clock_hz = 0;
	REFUSED(mori_trace_export(&args, path, NULL), EINVAL, "clock_hz is 0");
	CHECK(!unlink(path));
}

const struct test trace_tests[] = {
	TEST_ROW(tracing_is_switched_in_a_captured_graph),
	TEST_ROW(an_application_traces_its_own_phases),
	TEST_ROW(an_applications_kernel_traces_its_own_phases),
	TEST_ROW(a_raw_trace_buffer_is_exported),
	{ 0 },
};
