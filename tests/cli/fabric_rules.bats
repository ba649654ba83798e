# The verdicts that only hardware would give: on figures put into a snapshot of two described nodes.
load ../helpers
load ../nodes/nodes

setup_file() {
	BATS_TEST_TMPDIR=$BATS_FILE_TMPDIR describe mlx5
	"$MORI" check --root "$NODE" --save "$BATS_FILE_TMPDIR/node.json" >/dev/null
	# Four rails, healthy from host and GPU memory. Ports 0 to 3 are node1's, and 4 to 7 node2's.
	jq 'def side(n): {node: n, ports: [range(4) | {name: "mlx5_\(.)", rate_gbps: 400, allowed_gbps: 400,
			counters: {retransmits: 0}, gpu: {pci: "0000:05:00.0", method: "dma-buf"}}]};
		del(.unprobed) | .nodes += [.nodes[0] + {name: "node2", hostname: "node2", id: "other"}
			| (.nics[] | .gid, .addresses[]?).address += "0"]
		| .mesh = {sides: [side(0), side(1)], probes: [range(4) as $a | range(4; 8) as $b
			| ($a + 4 == $b) as $rail | {outcome: "arrived", rail: $rail} + (
				(({from: $a, to: $b}, {from: $b, to: $a}) + ({gpu: false}, {gpu: true})
					+ {kind: "bandwidth", figure: (if $rail then 390 else 0 end)}),
				(select($rail) | {from: $a, to: $b, kind: "latency", figure: 3}))]}' \
		"$BATS_FILE_TMPDIR/node.json" >"$BATS_FILE_TMPDIR/healthy.json"
}

# usage: judge JQ_EDIT [OPTION...]
judge() {
	jq 'def on(port): .mesh.probes[] | select(.from == port or .to == port);
		def bandwidth: select(.kind == "bandwidth");
		def between(a; b): on(a) | select(.from == b or .to == b);
		'"$1" "$BATS_FILE_TMPDIR/healthy.json" >"$BATS_TEST_TMPDIR/run.json"
	run --separate-stderr "$MORI" check --from "$BATS_TEST_TMPDIR/run.json" --only fabric,fleet --json "${@:2}"
}

# usage: incast AT_TARGET AT_SENDERS -- what was counted while eight NICs sent to node2's first
incast() { judge ".settings.incast = true | .mesh.sides[1].ports[0].incast = {senders: 8, bytes: 1e9, priority: 3, at_target: $1, at_senders: $2}"; }

@test "healthy hardware passes, and says how it reached GPU memory" {
	judge .
	assert_json .verdict pass
	assert_finding fabric.bandwidth pass node2/mlx5_3 75%
	assert_finding fabric.gpu_memory pass node1/mlx5_0 dma-buf
	assert_json '[.probes[].memory] | unique' '["gpu","host"]'
}

@test "a rail fails below 75% of what it allows, and not at it" {
	judge '(between(1; 5) | bandwidth).figure = 300'
	assert_status 0
	judge '(between(1; 5) | bandwidth).figure = 299'
	assert_blamed node1/mlx5_1 node2/mlx5_1
	assert_json '[.findings[] | select(.status == "fail") | .cause // .rule] | unique' '["fabric.bandwidth"]'
	refute_contains "$output" GPUDirect
}

@test "crossed rails clear the good end" {
	judge '(between(1; 5), between(0; 5) | bandwidth).figure = 100 | (between(1; 4) | bandwidth).figure = 390'
	assert_blamed node2/mlx5_1
}

@test "a NIC whose rate is unknown has no verdict on its speed" {
	judge '.mesh.sides[].ports[0].allowed_gbps = 0'
	assert_finding fabric.bandwidth unknown node1/mlx5_0
	judge '.mesh.sides[0].ports[0].allowed_gbps = 0'
	assert_finding fabric.bandwidth unknown node2/mlx5_0
}

@test "latency above 10 us warns" {
	judge '(between(2; 6) | select(.kind == "latency")).figure = 10.5'
	assert_status 0
	assert_finding fabric.latency warn node1/mlx5_2 '10.5 us'
}

@test "wrong bytes fail, even on one pair" {
	judge '(between(0; 6) | select(.gpu | not)).outcome = "corrupt"'
	assert_status 1
	assert_finding fabric.data fail '' 'between mlx5_0 and node2 mlx5_2'
}

@test "a rail that breaks under load fails" {
	judge '(between(0; 4) | bandwidth | select(.gpu | not)) += {outcome: "broke", figure: 0}'
	assert_finding fabric.load fail node1/mlx5_0 'under load'
}

@test "an uneven cut is partial and fails, although every NIC has a rail" {
	judge '(between(0; 5, 6, 7), between(4; 1, 2, 3)).outcome = "no-path"'
	assert_status 1
	assert_json '[.fabric, .env.MORI_ENABLE_RAIL_ONLY]' '["partial",null]'
}

@test "a NIC that fails only from GPU memory is a GPUDirect fault" {
	judge '(on(7) | select(.gpu)) += {outcome: "no-path", figure: 0}'
	assert_blamed node2/mlx5_3
	assert_finding fabric.gpu_reach fail node2/mlx5_3 GPUDirect
	assert_finding fabric.reach pass node2/mlx5_3
}

@test "the GPU pass carries the threshold" {
	judge '(between(0; 4) | select(.gpu)).figure = 90'
	assert_finding fabric.gpu_bandwidth fail node1/mlx5_0 GPUDirect
	judge '(between(0; 4) | bandwidth | select(.gpu | not)).figure = 90'
	assert_status 0
	assert_finding fabric.bandwidth warn node1/mlx5_0
}

@test "counters that move on hardware warn, and those of the NIC's own link fail" {
	judge '.mesh.sides[1].ports[2].counters = {retransmits: 500}'
	assert_finding fabric.counters warn node2/mlx5_2 '500 retransmits'
	assert_json .healthy '["node1"]'
	judge '.mesh.sides[1].ports[2].counters = {link_errors: 500}'
	assert_finding fabric.counters fail node2/mlx5_2 cable
	judge '.nodes[1].nics[2].saturated_counters = ["symbol_error"]'
	assert_finding fabric.counters unknown node2/mlx5_2 limit
}

@test "a software device's resends warn only where its rail is slow too" {
	local lossy='.mesh.sides[].ports[] += {software: true, allowed_gbps: 0} | .mesh.sides[1].ports[1].counters.retransmits = 27'
	judge "$lossy"
	assert_json .verdict pass
	judge "$lossy | (between(1; 5) | bandwidth).figure = 130"
	assert_finding fabric.counters warn node2/mlx5_1 'under half'
	judge "$lossy | first(between(2; 6) | bandwidth).figure = 900"
	assert_json .verdict pass
}

@test "a latency that was not measured is not shown as 0" {
	judge . --format html
	assert_contains "$output" 'median 390 Gb/s and 3 us'
	judge '.mesh.probes |= map(bandwidth)' --format html
	assert_contains "$output" 'median 390 Gb/s; slowest'
	refute_contains "$output" ' 0 us'
}

@test "a rail that is slower than in the baseline is put down to the end that other probes show" {
	judge '(between(1; 4, 5), between(0; 5) | bandwidth).figure = 390'
	cp "$BATS_TEST_TMPDIR"/{run,before}.json
	for case in 5:node2 1:node1; do
		judge "(between(1; 4, 5), between(0; 5) | bandwidth).figure = 390
			| (on(${case%:*}) | bandwidth | select(.figure > 0 and (.gpu | not))).figure = 320" --baseline "$BATS_TEST_TMPDIR/before.json"
		assert_json '[.findings[] | select(.status == "warn") | [.rule, .node, .device, .culprit]]' \
			"[[\"fabric.baseline\",\"${case#*:}\",\"mlx5_1\",\"nic\"]]"
	done
	judge '(between(1; 5) | bandwidth).figure = 320' --baseline "$BATS_FILE_TMPDIR/healthy.json"
	assert_finding fabric.baseline warn node2/mlx5_1 'no other probe tells'
}

@test "incast passes only with congestion and no loss, on the intended priority" {
	incast '{out_of_sequence: 0, rx_priority_3: 1e9, rx_priority_6: 1e4}' '{pause_received: 40}'
	assert_finding fabric.incast pass node2/mlx5_0 pause
	assert_finding fabric.incast_priority pass node2/mlx5_0
	incast '{out_of_sequence: 0, rx_priority_0: 1e9}' '{retransmits: 7}'
	assert_finding fabric.incast fail node2/mlx5_0 'no pause frame'
	assert_finding fabric.incast_priority fail node2/mlx5_0 'priority 0'
	incast '{out_of_sequence: 0, rx_priority_0: 120}' '{}'
	assert_finding fabric.incast_priority unknown node2/mlx5_0
	incast '{out_of_sequence: 0}' '{pause_received: 40, resent_packets: 9}'
	assert_finding fabric.incast warn node2/mlx5_0 '9 packets were resent'
	incast '{}' '{pause_received: 40}'
	assert_finding fabric.incast unknown node2/mlx5_0 'no counter'
}

@test "two machines with one host name warn" {
	judge '.nodes[1].hostname = .nodes[0].hostname'
	assert_finding fleet.identity warn
}

@test "differences in hardware and settings are named" {
	judge '.nodes[1].gpus |= .[1:] | .nodes[1].software.numa_balancing = 1'
	assert_finding fleet.hardware warn '' 'GPUs is 7 where 1 other node has 8'
	assert_finding fleet.settings warn '' numa_balancing
}

@test "slow host memory on every rail hides no fault from GPU memory, and none under load" {
	local slow='(.mesh.probes[] | bandwidth | select(.rail and (.gpu | not))).figure = 250'
	judge "$slow"
	assert_json .verdict warn
	judge "$slow | (between(2; 6) | select(.gpu and .from == 6)).figure = 20"
	assert_finding fabric.gpu_bandwidth fail node2/mlx5_2
	judge "$slow"' | (between(2; 6) | select(.gpu)) += {outcome: "broke", figure: 0}'
	assert_finding fabric.gpu_load fail node2/mlx5_2
	judge '(.mesh.probes[] | select(.kind == "latency")) |= if .from == 3 then .outcome = "broke" | .figure = 0 else .figure = 12 end'
	assert_status 1
}

@test "swapped cables on a rail-only fabric are named" {
	judge '(.mesh.probes[] | select(.rail | not)).outcome = "no-path"
		| (.mesh.probes[] | .from, .to) |= ({"6": 7, "7": 6}[tostring] // .)'
	assert_json .fabric rail-only
	assert_json '[.findings[] | select(.rule == "fabric.rails") | "\(.node)/\(.device)"]' \
		'["node1/mlx5_2","node1/mlx5_3","node2/mlx5_2","node2/mlx5_3"]'
}

@test "with two NICs on each rail, one that is dead is the only one blamed" {
	judge '(between(0, 1; 6, 7), between(2, 3; 4, 5), on(7)) += {outcome: "no-path", figure: 0}'
	assert_blamed node2/mlx5_3
	assert_json .env.MORI_ENABLE_RAIL_ONLY 1
}

@test "what was not probed or timed is unknown, and not healthy" {
	judge '.mesh.probes = []'
	assert_status 2
	assert_json .healthy '[]'
	judge '.mesh.probes |= map(bandwidth | .figure = 0)' --require fabric.bandwidth
	assert_status 2
	assert_json '[.healthy, .untested]' '[[],["node1","node2"]]'
	assert_finding fabric.latency unknown node2/mlx5_1 'not measured'
	judge '.nodes += [.nodes[1] + {name: "node3", hostname: "node3", id: "third"}]'
	assert_json .healthy '["node1","node2"]'
}

@test "a second snapshot of the same nodes is judged too" {
	judge '(on(5)) += {outcome: "no-path", figure: 0}'
	run --separate-stderr "$MORI" check --json --only fabric --from "$BATS_FILE_TMPDIR/healthy.json" --from "$BATS_TEST_TMPDIR/run.json"
	assert_status 1
	assert_blamed node2@run.json/mlx5_1
	assert_json .healthy '["node1"]'
}
