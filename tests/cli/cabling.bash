# A stand-in for lldpd on a described machine, and made-up clusters with LLDP and probes.
# shellcheck shell=bash disable=SC2016 # the variables are jq's
load diagnose

# usage: lldpd_knows [JQ_FILTER] -- lldpd runs on $NODE, and its Nth port is on Ethernet1/7 of leafN
# The filter edits the list of neighbours in `lldpctl -f json0`.
lldpd_knows() {
	put run/lldpd.socket
	put tools/lldpctl '#!/bin/sh' '[ "$*" = "-f json0" ] && exec cat "$0.json"'
	chmod +x "$NODE/tools/lldpctl"
	jq -Rn 'def pfc($bytes): ."unknown-tlvs" = [{"unknown-tlv": [{oui: "00,80,C2", subtype: "11", value: $bytes}]}];
		def name: .chassis[0].name[0].value;
		[inputs | split(" ")[2] | values] | to_entries | map({name: .value, via: "LLDP",
			chassis: [{id: [{type: "mac", value: "02:aa:00:00:00:\(.key + 10)"}], name: [{value: "leaf\(.key)"}],
				capability: [{type: "Bridge", enabled: true}]}],
			port: [{id: [{type: "ifname", value: "Ethernet1/7"}], descr: [{value: "to node1"}]}]} | pfc("08,08"))
		| '"${1:-.}"' | {lldp: [{interface: .}]}' "$NODE/tools/parts" >"$NODE/tools/lldpctl.json"
}

# usage: cluster NODES RAILS SWITCHES [BAD [OPTION...]] -- judges a cluster by the rules of the fabric
#   SWITCHES  jq, of $n and $r: the switches of node $n's rail $r; null for a silent port
#   BAD       jq, of the ends $a and $b, each {n, r}: what differs in their probes; all pairs are probed
cluster() {
	jq -n --argjson nodes "$1" --argjson rails "$2" --arg probed "${4:-}" '
		def switches($n; $r): '"$3"';
		def dead: {outcome: "no-path", figure: 0};
		def bad($a; $b): '"${4:-empty}"';
		{format: "mori-snapshot", version: 1, settings: {}, problems: [],
		nodes: [range($nodes) as $n | {name: "n\($n)", nics: [range($rails) as $r
			| {name: "nic\($r)", fabric: true, has_device: true, lldp: [switches($n; $r)] | to_entries
				| map({netdev: "eth\($r)\(.key)"} + (.value | if . == null then {} else
					{chassis: ., switch: split("#")[0], port: "swp\($n)"} end))}]}]}
		| if $probed == "" then . else .mesh = {
			sides: [range($nodes) | {node: ., ports: [range($rails) | {name: "nic\(.)", rate_gbps: 400, allowed_gbps: 400}]}],
			probes: [range($nodes) as $x | range($x + 1; $nodes) as $y
				| {n: $x, r: range($rails)} as $a | {n: $y, r: range($rails)} as $b
				| [$a, $b | .n * $rails + .r] | (., reverse)
				| {from: .[0], to: .[1], kind: "bandwidth", outcome: "arrived", rail: ($a.r == $b.r),
					figure: (if $a.r == $b.r then 390 else 0 end)} + ([bad($a; $b)] | add)]} end' \
		>"$BATS_TEST_TMPDIR/cluster.json"
	judge_cluster . --json "${@:5}"
}

# usage: judge_cluster JQ_EDIT [OPTION...] -- the last cluster again
judge_cluster() {
	run --separate-stderr "$MORI" check --only fabric --from <(jq "$1" "$BATS_TEST_TMPDIR/cluster.json") "${@:2}"
}

# usage: assert_causes [CULPRIT:PLACE...] -- exactly these alarms follow from no other
assert_causes() {
	assert_json '[.findings[] | select((.status | IN("warn", "fail")) and .cause == null) | "\(.culprit):\(
		if .node then [.node, .device | values] | join("/") else .message | split(":")[0][7:] end)"]
		| join(" ")' "$*"
}
