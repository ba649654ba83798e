# Blame and the report formats, on made-up clusters.
load ../helpers
load ../prometheus

SIMULATE=${MORI%/*}/tests/fleet_simulate

setup_file() {
	export SNAPSHOT=$BATS_FILE_TMPDIR/cluster.json
	"$SIMULATE" 64 4 1 "$BATS_FILE_TMPDIR/plain.json"
	jq '.nodes[5].name = "<script>\"5\\\u001b" | .mesh.sides[0].ports[0].name = "\"><img src=x>"' \
		"$BATS_FILE_TMPDIR/plain.json" >"$SNAPSHOT"
}

report() { run --separate-stderr "$MORI" check --from "$SNAPSHOT" --only fabric "$@"; }

@test "among 1024 nodes of 8 rails, every fault that is crossed is named, and nothing else" {
	run -0 "$SIMULATE" 1024 1 "$([[ ${MORI_TEST_FULL:-} ]] && echo 60 || echo 4)"
	assert_contains "$output" '10 faults'
}

@test "among 128 nodes, where faults lie close together, too" {
	run -0 "$SIMULATE" 128 1 "$([[ ${MORI_TEST_FULL:-} ]] && echo 1000 || echo 80)"
}

@test "with LLDP, bad leaves and swapped cables are named too, and no other fault is put on a leaf" {
	run -0 "$SIMULATE" --cabled 256 1 "$([[ ${MORI_TEST_FULL:-} ]] && echo 200 || echo 6)"
}

@test "the page is whole, has a cell for each NIC, and keeps text from nodes as text" {
	report --format html
	assert_status 1
	run python3 -c '
import collections, html.parser, sys
tags, titles = collections.Counter(), []
class Page(html.parser.HTMLParser):
    def handle_starttag(self, tag, attributes):
        tags[tag] += 1
        titles.extend(value for name, value in attributes if name == "title")
        assert not {"src", "href"} & dict(attributes).keys()
Page().feed(sys.stdin.read())
print(len(titles), tags["h3"], tags["script"] + tags["img"], sum("<script>\"5" in t for t in titles))' <<<"$output"
	[[ $output == '512 8 0 8' ]]
}

@test "in a large run, the page has cells for the worst NICs and counts the others" {
	"$SIMULATE" 260 4 1 "$BATS_TEST_TMPDIR/large.json"
	SNAPSHOT=$BATS_TEST_TMPDIR/large.json report --format html
	cells=$(grep -o '<span class="[a-z]*" title=' <<<"$output")
	assert_contains "$cells" '"fail"'
	refute_contains "$cells" '"pass"'
	counted=$(grep -oE '[0-9]+ without a cell' <<<"$output" | awk '{ sum += $1 } END { print sum }')
	((counted + $(wc -l <<<"$cells") == 260 * 8))
}

@test "metrics are written whole, once each, with their labels escaped" {
	report --format prometheus -o "$BATS_TEST_TMPDIR/mori.prom"
	assert_status 1
	[[ $(ls "$BATS_TEST_TMPDIR"/mori.prom*) == "$BATS_TEST_TMPDIR/mori.prom" ]]
	grep -qx 'mori_verdict 3' "$BATS_TEST_TMPDIR/mori.prom"
	grep -qF 'node="<script>\"5\\?"' "$BATS_TEST_TMPDIR/mori.prom"
	[[ -z $(grep -v '^#' "$BATS_TEST_TMPDIR/mori.prom" | sed 's/ [^ ]*$//' | sort | uniq -d) ]]
}

@test "promtool accepts the metrics" {
	need_promtool
	report --format prometheus
	promtool check metrics <<<"$output"
}

@test "the one-line format has the verdict and the first cause" {
	report --format line
	[[ $output == 'mori: fail fabric.'*'(and '*' more)' && ${#lines[@]} == 1 ]]
}

@test "nothing from a node steers the terminal" {
	report
	refute_contains "$output" $'\033'
	assert_contains "$output" 'median Gb/s'
}
