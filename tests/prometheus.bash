# Prometheus' own tool as the judge of our metrics and alert rules.
# shellcheck shell=bash

# usage: need_program NAME PACKAGE -- puts it on the PATH, unpacking the package if need be, or skips
need_program() {
	local folder
	! command -v "$1" >/dev/null || return 0
	if folder=$("$TESTS/unpack" "$2"); then
		PATH=$PATH:$folder/usr/bin
	else
		(($? == 77)) && skip "$1 is not installed, and apt does not offer $2"
	fi
}

need_promtool() { need_program promtool prometheus; }

# usage: assert_alerts BEFORE.prom AFTER.prom MINUTES [ALERT[:DEVICE]...] -- exactly these fire after
# an hour in which counters and the report's time went from one file to the other. The exporter
# serves the report for the first MINUTES of it.
assert_alerts() {
	jq -n --rawfile before "$1" --rawfile after "$2" --argjson minutes "$3" \
		--arg rules "$TESTS/../packaging/prometheus/alerts.yml" '
		def samples: split("\n") | map(capture("^(?<name>[a-z_]+)({(?<labels>.*)})? (?<value>\\S+)$")
			| .key = "\(.name){instance=\"a\",job=\"node\",\(.labels // "")}" | .value |= tonumber);
		def course($start): if (.name | test("_total$|_timestamp_")) and $start then
			"\($start)+\((.value - $start) / 60)" else "\(.value)+0" end;
		($before | samples | from_entries) as $starts | {rule_files: [$rules], tests: [{interval: "1m",
			input_series: $after | samples | map({series: .key, values: "\(course($starts[.key]))x\($minutes) stale"}),
			promql_expr_test: [{eval_time: "60m", expr: "group by (alertname, device) (ALERTS{alertstate=\"firing\"})",
				exp_samples: $ARGS.positional | map(capture("(?<alert>[^:]+)(:(?<device>.*))?") | {value: 1,
					labels: "{alertname=\"\(.alert)\"\(if .device then ",device=\"\(.device)\"" else "" end)}"})}]}]}' \
		--args "${@:4}" >"$BATS_TEST_TMPDIR/alerts-test.json"
	promtool test rules "$BATS_TEST_TMPDIR/alerts-test.json"
}
