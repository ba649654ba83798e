/* The tables of a job's log, and that how a log was framed does not change its events. */
#include <stdlib.h>

#include "cli/collect/job_libraries.h"
#include "cli/collect/log_match.h"
#include "cli/collect/log_scan.h"
#include "cli/rules/job_causes.h"
#include "tests/unit/unit.h"

#define SOURCE "/src/rccl/build/hipify/src/"

/* Errors as ranks print them, among other lines. Each has its particulars at its end. */
static const char *const job[] = {
	"node-17:918:918 [3] NCCL INFO NET/IB : Using [0]mlx5_3:1/RoCE [RO]; OOB eno1:192.0.2.17<0>",
	"node-17:918:1004 [3] " SOURCE
	"transport/net_ib.cc:2244 NCCL WARN NET/IB: Got completion from "
	"peer 192.0.2.11<38114> with status=12 opcode=0 len=0 vendor err 129 (Send) localGid "
	"::ffff:198.51.100.32 remoteGids::ffff:203.0.113.31 hca mlx5_13",
	"node-17:918:1004 [3] NCCL INFO transport/net.cc:1362 -> 6",
	"node-18:919:1005 [4] " SOURCE
	"misc/ibvwrap.cc:278 NCCL WARN Call to ibv_reg_mr_iova2 failed "
	"with error Cannot allocate memory",
	"libibverbs: Warning: Driver bnxt_re does not support the kernel ABI of 6 (supports 7 to 8) "
	"for device /sys/class/infiniband/bnxt_re10",
	"E0310 08:02:11.871450  3120 worker_pool.cpp:294] Worker: Process failed for slice (opcode: 1, "
	"local_nic: rdma5, peer_nic: 192.0.2.51:15001@rdma2, retry_cnt: 0): remote access error",
	"[  812.000001] mlx5_core 0000:26:00.0: poll_health:840:(pid 0): device's health compromised - "
	"reached miss count",
};

static json_t *events_of(struct mori_text *text)
{
	struct mori_log_scan *scan = mori_log_scan_new();
	json_t *log = json_object(), *events;

	mori_log_scan_feed(scan, text->data, text->length);
	mori_log_scan_finish(scan, -1, log);
	events = json_incref(mori_json(log, "events"));
	/* The kernel's lines are quoted with any prefix, which also hides their stamp. */
	mori_each(event, events)
		if (!mori_job_knows_event(event)) {
			json_object_del(event, "line");
			json_object_del(event, "uptime");
			json_object_del(event, "before_end");
			json_object_del(event, "age");
		}
	json_decref(log);
	mori_text_free(text);
	return events;
}

typedef void framer(struct mori_text *text, const char *line, int width);

static json_t *framed_events(framer *frame, int width, int repeats)
{
	struct mori_text text = { 0 };

	for (size_t i = 0; i < repeats * ARRAY_SIZE(job); i++)
		frame(&text, job[i % ARRAY_SIZE(job)], width);
	return events_of(&text);
}

static void plain(struct mori_text *text, const char *line, int width MORI_UNUSED)
{
	mori_text_add(text, "%s\n", line);
}

static void expect_same(const char *name, framer *frame, int width, int repeats)
{
	json_t *expected = framed_events(plain, 0, repeats),
	       *got = framed_events(frame, width, repeats);

	assert_int_equal(json_array_size(expected), ARRAY_SIZE(job) - 1);
	for (size_t i = 0; i < ARRAY_SIZE(job); i++)
		if (json_array_get(expected, i) != json_array_get(got, i) &&
		    !json_equal(json_array_get(expected, i), json_array_get(got, i)))
			fail_msg("%s %d: %s", name, width, json_dumps(json_array_get(got, i), 0));
	json_decref(expected);
	json_decref(got);
}

TEST(an_event_has_its_host_nic_peer_and_call)
{
	json_t *events = framed_events(plain, 0, 1);
	json_t *completion = mori_json_find(events, "host", "node-17");
	json_t *call = mori_json_find(events, "id", "job-call");
	json_t *slice = mori_json_find(events, "library", "mooncake");

	assert_int_equal(mori_json_int(completion, "code", 0), 12);
	assert_true(mori_json_is(completion, "device", "mlx5_13"));
	assert_true(mori_json_is(completion, "peer", "192.0.2.11"));
	assert_true(mori_json_is(completion, "peer_gid", "::ffff:203.0.113.31"));
	assert_true(mori_json_is(call, "name", "ibv_reg_mr_iova2"));
	assert_int_equal(mori_json_int(call, "code", 0), 12);
	assert_true(mori_json_is(slice, "device", "rdma5"));
	assert_true(mori_json_is(slice, "peer", "192.0.2.51@rdma2"));
	assert_null(mori_json(slice, "host"));
	json_decref(events);
}

static void terminal(struct mori_text *text, const char *line, int width)
{
	for (size_t at = 0; at < strlen(line); at += width)
		mori_text_add(text, "%.*s\n", width, line + at);
}

static void copied_from_terminal(struct mori_text *text, const char *line, int width)
{
	for (size_t at = 0; at < strlen(line); at += width) {
		int length = (int)strnlen(line + at, width);

		mori_text_add(text, "%.*s\n", length - (line[at + length - 1] == ' '), line + at);
	}
}

static void mail(struct mori_text *text, const char *line, int width)
{
	while (strlen(line) > (size_t)width) {
		const char *blank = memrchr(line, ' ', width + 1);

		mori_text_add(text, "%.*s\n", (int)(blank - line), line);
		line = blank + 1;
	}
	plain(text, line, 0);
}

TEST(wrapping_changes_nothing)
{
	for (int width = 40; width <= 260; width++)
		expect_same("terminal", terminal, width, 1);
	/* These two lose a blank, which only the widths of the other rows can show. */
	for (int width = 40; width <= 160; width++)
		expect_same("copied", copied_from_terminal, width, 1);
	for (int width = 72; width <= 120; width += 4)
		expect_same("mail", mail, width, 1);
	/* Lines that cross the ends of the reader's window. */
	expect_same("terminal", terminal, 80, 50);
}

static const char *const prefixes[][2] = {
	{ "\033[36m(RayWorkerWrapper pid=14)\033[0m \033[1;31m", "\033[0m" },
	{ "[36m(EngineCore_DP0 pid=14)[0m ", "" },
	{ "^[[1;36m(Worker_TP1 pid=14)^[[0;0m ", "" },
	{ "Mar 10 09:14:02 head job[14]: #033[31m", "#033[0m" },
	{ " 3: ", "" },
	{ "[1,0]<stdout>:", "" },
	{ "[default3]:", "" },
	{ "[rank3]: ", "" },
	{ "prefill-1  | ", "" },
	{ "2026-03-10T09:14:02.118240551Z ", "" },
	{ "2026-03-10T09:14:02.118240551Z stderr F ", "" },
	{ "> ", "" },
};

static void prefixed(struct mori_text *text, const char *line, int which)
{
	mori_text_add(text, "%s%s%s\n", prefixes[which][0], line, prefixes[which][1]);
}

static void docker(struct mori_text *text, const char *line, int width MORI_UNUSED)
{
	mori_text_add(text, "{\"log\":\"\\u001b[31m");
	for (; *line; line++)
		mori_text_add(text, strchr("<>", *line) ? "\\u%04x" : "%c", *line);
	mori_text_add(text, "\\n\",\"stream\":\"stderr\",\"time\":\"2026-03-10T09:14:02.1Z\"}\n");
}

static void containerd(struct mori_text *text, const char *line, int width)
{
	for (size_t at = 0; at < strlen(line); at += width)
		mori_text_add(text, "2026-03-10T09:14:02.118240551Z stdout %c %.*s\n",
			      at + width < strlen(line) ? 'P' : 'F', width, line + at);
}

static void grep_colours(struct mori_text *text, const char *line, int width MORI_UNUSED)
{
	for (; *line; line++)
		mori_text_add(text, *line == 'e' ? "\033[01;31m\033[K%c\033[m\033[K" : "%c", *line);
	mori_text_add(text, "\n");
}

TEST(colours_and_prefixes_change_nothing)
{
	for (size_t i = 0; i < ARRAY_SIZE(prefixes); i++)
		expect_same("prefix", prefixed, (int)i, 1);
	expect_same("docker", docker, 0, 1);
	expect_same("containerd", containerd, 50, 1);
	expect_same("grep", grep_colours, 0, 1);
}

TEST(rows_that_only_look_wrapped_lose_no_event)
{
	struct mori_text text = { 0 };
	json_t *events;

	mori_text_add(&text, "%-80s\n%s\n",
		      "Call to ibv_create_cq failed with error Invalid argument",
		      "transport retry counter exceeded");
	events = events_of(&text);
	assert_int_equal(json_array_size(events), 2);
	json_decref(events);
}

/* No earlier row, nor a pattern of the kernel's, takes a wording's lines for another event. */
TEST(each_wording_gives_its_own_event)
{
	struct mori_log_matcher *matcher = mori_log_matcher_new();

	for (size_t i = 0; i < mori_job_wording_count; i++) {
		char *all = mori_format("%s", mori_job_wordings[i].text), *rest = all;

		for (char *text; (text = strsep(&rest, "|"));) {
			char *line = mori_format(
				"%s%s", text,
				mori_job_wordings[i].detail == MORI_JOB_NUMBER ? "4" : "");
			struct mori_haystack whole = { line, strlen(line), 0, strlen(line) };
			struct mori_log_match match;

			if (!mori_log_match(matcher, &whole, &match) || match.pattern ||
			    strcmp(match.job.wording->event, mori_job_wordings[i].event))
				fail_msg("'%s' is not taken for %s", text,
					 mori_job_wordings[i].event);
			free(line);
		}
		free(all);
	}
	mori_log_matcher_free(matcher);
}

static void check_causes(const struct mori_job_cause *table)
{
	for (const struct mori_job_cause *cause = table; cause->event; cause++) {
		json_t *event = json_pack("{ss}", "id", cause->event);
		bool can_alarm = cause->status >= MORI_UNKNOWN || cause->role != MORI_JOB_CAUSE;
		bool can_follow = cause->role == MORI_JOB_EFFECT || cause->role == MORI_JOB_ECHO;
		char *fix = cause->fix ? mori_job_fill_in(cause->fix, NULL) : NULL;

		if (!mori_job_knows_event(event) || (can_alarm && !fix) ||
		    (fix && strchr(fix, '{')) || (can_follow && !cause->brief) ||
		    (cause->status != MORI_SKIP && !cause->meaning) ||
		    (cause->rules && mori_pattern_without_rule(cause->rules)))
			fail_msg("%s: %s", cause->event, cause->meaning);
		json_decref(event);
		free(fix);
	}
}

TEST(each_cause_has_a_wording_a_fix_and_real_rules)
{
	check_causes(mori_job_rdma_causes);
	check_causes(mori_job_host_causes);
}

TEST(a_repeated_short_line_is_counted_and_hides_no_other)
{
	struct mori_text text = { 0 };
	json_t *events;

	for (int i = 0; i < 3000; i++)
		mori_text_add(&text, "ibv_reg_mr failed on mlx5_%d: %s\n", i < 2990 ? i % 3 : 7,
			      i % 100 ? "Bad address" : "I/O error..");
	events = events_of(&text);
	assert_int_equal(mori_json_int(json_array_get(events, 0), "count", 0), 30);
	assert_int_equal(mori_json_int(json_array_get(events, 1), "count", 0), 2970);
	assert_int_equal(json_array_size(mori_json(json_array_get(events, 1), "devices")), 4);
	json_decref(events);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(an_event_has_its_host_nic_peer_and_call),
		cmocka_unit_test(wrapping_changes_nothing),
		cmocka_unit_test(colours_and_prefixes_change_nothing),
		cmocka_unit_test(rows_that_only_look_wrapped_lose_no_event),
		cmocka_unit_test(each_wording_gives_its_own_event),
		cmocka_unit_test(each_cause_has_a_wording_a_fix_and_real_rules),
		cmocka_unit_test(a_repeated_short_line_is_counted_and_hides_no_other),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
