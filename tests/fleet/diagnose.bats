#!/usr/bin/env bats
# mori diagnose across described machines.
# shellcheck disable=SC2154 # bats sets stderr
# shellcheck disable=SC2030,SC2031 # helpers read the output of the test that calls them
load described

setup() { cluster; }
teardown() { [[ -z ${listener:-} ]] || kill "$listener" 2>/dev/null || true; }

# Described machines all have the same addresses.
DIAGNOSE=(diagnose --skip nic.address)
diagnose() { run --separate-stderr "$MORI" "${DIAGNOSE[@]}" --root "$ROOT" "$@"; }
counter() { put "$(nic_path "$1")/ports/1/$2" "$3"; }

@test "nodes are read and compared, one that is not reached is named, and the login node is left out" {
	add_nodes mlx5 node1 node2 node3
	put proc/sys/kernel/osrelease 5.15.0
	at node2
	put "$(nic_path mlx5_3)/ports/1/state" '1: DOWN'
	diagnose 'node[1-4]' --save "$FLEET_DIR/saved.json"
	assert_status 1
	assert_contains "$output" "mori diagnose: node[1-3]"
	assert_contains "$output" "node2 mlx5_3: the port is DOWN"
	assert_contains "$output" "node3: the kernel is 5.15.0 where 2 other nodes have"
	assert_contains "$output" "Inventory of node[1-2]"
	assert_contains "$output" $'Nodes that failed or are slow: 1\n  node2\n'
	assert_contains "$output" $'or were lost: 1\n  node4\n'
	diff <(echo "$output") <("$MORI" "${DIAGNOSE[@]}" --from "$FLEET_DIR/saved.json")

	diagnose node1 --json
	assert_status 0
	assert_json '[.inventory[].name]' '["node1"]'
	diagnose node4 --only qos
	assert_status 2
	assert_contains "$output" "no node was read"
}

@test "--watch covers one interval on all nodes, and Ctrl-C ends it on all" {
	add_nodes mlx5 here node1 node2
	in_background "$MORI" "${DIAGNOSE[@]}" --root "$ROOT" node1 node2 --watch 600 --save "$FLEET_DIR/saved.json"
	eventually grep -q 'watching 8 NICs' "$FLEET_DIR/stderr"
	sleep 1
	counter mlx5_2 hw_counters/packet_seq_err 5000
	kill -INT -- "-$job"
	await_job
	assert_status 0
	assert_contains "$output" "node2 mlx5_2: "
	[[ $(grep Retransmits <<<"$output") == *' 24 '*'node2 mlx5_2' ]]
	run "$MORI" "${DIAGNOSE[@]}" --from "$FLEET_DIR/saved.json" --json
	assert_finding nic.watch_errors warn node2/mlx5_2
	assert_json '[.inventory[].watch[].seconds] | [length, min > 0.5, max - min < 2]' '[24,true,true]'
}

@test "wrong usage reaches no node" {
	for options in "node1 --log /dev/null" "node1 --rules" "node1 --token x --root $ROOT" "node1 --listen"; do
		read -ra words <<<"$options"
		run "$MORI" diagnose "${words[@]}"
		assert_status 64
	done
}

@test "the report on 64 nodes is short, and every format has them all" {
	only_in_full
	add_nodes mlx5 node01
	add_twins node02 node{10..40} node{42..64}
	add_nodes mlx5 node03
	add_twins node0{4..9} node41
	put "$(nic_path mlx5_3)/ports/1/state" '1: DOWN'
	printf 'node%02d slots=8\n' {1..64} >"$FLEET_DIR/hosts"
	host_fault node02 bare
	diagnose --hosts "$FLEET_DIR/hosts" --watch 0.2 --save "$FLEET_DIR/saved.json"
	assert_status 1
	assert_contains "$output" "To run on node[03-09,41] without"
	echo "$output"
	((${#lines[@]} < 70))
	for format in json prometheus html; do
		run -1 "$MORI" "${DIAGNOSE[@]}" --from "$FLEET_DIR/saved.json" --format $format
		assert_contains "$output" 41
	done
	diagnose node01 node03 --format line
	assert_contains "$output" "node03"
}

@test "a node that hangs is given up at the deadline, and the others are still reported" {
	only_in_full
	add_nodes ionic node1 node2
	tool_fault delay=20
	diagnose node1 node2 --timeout 6 --json
	assert_status 2
	assert_json '[.inventory[].name]' '["node1"]'
	assert_finding fabric.peer unknown
}

@test "a node without ssh is read and watched at its --listen" {
	only_in_full
	"$MORI" diagnose --listen=127.0.0.1:0 --json --timeout 60 >"$FLEET_DIR/invitation" 3>&- &
	listener=$!
	eventually test -s "$FLEET_DIR/invitation"
	run --separate-stderr sh -c "$(jq -r .command "$FLEET_DIR/invitation") --watch 0.2 --json --only fabric.peer"
	assert_status 0
	assert_json '.inventory | length' 1
	wait "$listener"
}
