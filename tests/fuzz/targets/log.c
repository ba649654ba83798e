/* A log gives the same events whether it is read whole or arrives in pieces, and any can be judged.
 */
#include "cli/collect/log_scan.h"
#include "cli/collect/node.h"
#include "cli/rules/rules.h"
#include "tests/fuzz/fuzz.h"

#define PIECE 37

/* An age is counted from now, which moves. */
static json_t *ageless_events(json_t *log)
{
	mori_each(event, mori_json(log, "events"))
		json_object_del(event, "age");
	return mori_json(log, "events");
}

static void judge(json_t *log)
{
	struct mori_run run = { json_pack("{s[{sssO}]}", "nodes", "name", "node1", "log", log) };
	struct mori_findings all =
		mori_judge(&run, &(struct mori_rule_filter){ .only = "kernel,runtime.log" });

	for (int i = 0; i < all.count; i++) {
		fuzz_require_printable(all.items[i].message);
		REQUIRE(all.items[i].status < MORI_WARN || all.items[i].fix);
		GOAL(strstr(all.items[i].message, "only follow from it"));
	}
	mori_findings_free(&all);
	json_decref(run.facts);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	json_t *whole = mori_log_read_files((char *[]){ (char *)fuzz_file(data, size) }, 1);
	struct mori_log_scan *scan = mori_log_scan_new();
	json_t *pieced = json_object();

	for (size_t at = 0; at < size; at += PIECE)
		mori_log_scan_feed(scan, (const char *)data + at, MIN(PIECE, size - at));
	mori_log_scan_finish(scan, -1, pieced);
	/* Only a file is decoded. */
	if (whole && size && *data < 0xef && !memchr(data, 0, MIN(size, 4)) &&
	    !memchr(data, '\r', size))
		REQUIRE(json_equal(ageless_events(whole), ageless_events(pieced)));
	GOAL(json_array_size(mori_json(whole, "events")) > 2);
	mori_each(event, mori_json(whole, "events"))
		fuzz_require_printable(mori_json_text(event, "line", ""));
	if (whole)
		judge(whole);
	json_decref(whole);
	json_decref(pieced);
	return 0;
}
