# Real agents in network namespaces, over TCP.
# shellcheck disable=SC2154,SC2030,SC2031 # bats sets stderr, and runs each test in a subshell
load ../helpers
load namespaces

CHECK=(mori check --transport tcp --only 'fabric,fleet' --json)

setup_file() {
	! fleet_unavailable >/dev/null || return 0
	fleet_start 6
}
teardown_file() { fleet_stop; }
setup() {
	if why=$(fleet_unavailable); then skip "$why"; fi
}
teardown() {
	[[ ${FLEET_DIR:-} ]] || return 0
	rm -f "$FLEET_DIR"/*.fault
	inside switch nft flush ruleset
}

check() { run --separate-stderr inside node1 "${CHECK[@]}" "$@"; }

# usage: as_ranks COUNT NODE... -- one rank on each NODE, with the variables that srun gives
as_ranks() {
	local count=$1 rank nodes=("${@:2}") others=()
	local job=(env MORI_NODE_ID=exported SLURM_JOB_ID=$$ "SLURM_STEP_ID=$BATS_TEST_NUMBER" "SLURM_STEP_NUM_TASKS=$count" "SLURM_STEP_NODELIST=node[1-$count]")
	for ((rank = 1; rank < ${#nodes[@]}; rank++)); do
		inside "${nodes[rank]}" "${job[@]}" SLURM_PROCID=$rank "${CHECK[@]}" >>"$BATS_TEST_TMPDIR/others" 3>&- &
		others+=($!)
	done
	run --separate-stderr inside node1 "${job[@]}" SLURM_PROCID=0 "${CHECK[@]}" --timeout "${DEADLINE:-300}"
	for rank in "${others[@]}"; do wait "$rank"; done
	[[ ! -s $BATS_TEST_TMPDIR/others ]]
}

@test "a range of nodes passes, this node counts once, and the coverage is stated" {
	check 'node[1-6]'
	assert_status 0
	assert_json .healthy '["node1","node2","node3","node4","node5","node6"]'
	assert_finding fleet.coverage info '' '9 of the 15 pairs among 6 nodes'
}

@test "the small job runs across two nodes, and across three" {
	run --separate-stderr inside node1 mori check --transport tcp --only runtime --json 'node[1-5]'
	assert_status 0
	assert_json '[.findings[] | select(.message | contains("across the fabric")) | .status] | [length, unique]' '[20,["pass"]]'
}

@test "--full covers every pair, of an odd number of nodes too" {
	check 'node[2-5]' --full
	assert_status 0
	assert_finding fleet.coverage info '' '10 of the 10 pairs among 5 nodes'
}

@test "a host file is read as people write it, and names the only nodes that are checked" {
	printf '\xef\xbb\xbf# rack 1\r\nnode2 slots=8\r\nroot@node3:8 # spare\r\n\r\nNODE2\r\nnode4 slots = 8' >"$BATS_TEST_TMPDIR/hosts"
	check --hosts "$BATS_TEST_TMPDIR/hosts"
	assert_status 0
	assert_json .healthy '["node2","node3","node4"]'
}

@test "a host file that is missing is exit 2, and a wrong one 64 with its line" {
	check --hosts "$BATS_TEST_TMPDIR/absent"
	assert_status 2
	check --hosts - <<<$'node2\nnode[3-'
	assert_status 64
	assert_contains "$stderr" 'line 2'
}

@test "a dead node and a hung one are findings, and the rest are checked" {
	fleet_fault node3 dead
	fleet_fault node5 hung
	check 'node[1-6]'
	assert_status 2
	assert_json '[.findings[] | select(.status == "unknown") | "\(.rule) \(.node)"]' '["fabric.peer node3","fabric.peer node5"]'
	assert_json .healthy '["node1","node2","node4","node6"]'
	assert_blamed
}

@test "a node that reaches nobody is the only one blamed, and the others are a list to paste" {
	inside switch ip link set p4 nomaster
	run --separate-stderr inside node1 mori check --transport tcp --only fabric 'node[1-6]' --save "$BATS_TEST_TMPDIR/run.json"
	inside switch ip link set p4 master bridge
	assert_status 1
	assert_contains "$output" $'Healthy nodes: 5\n  node[1-3,5-6]\n'
	run "$MORI" check --only fabric --json --from "$BATS_TEST_TMPDIR/run.json"
	assert_blamed node4/eth0
}

@test "snapshots of separate checks are judged as one cluster" {
	for peer in node2 node3; do check $peer --save "$BATS_TEST_TMPDIR/$peer.json"; done
	jq '.nodes[1].host.kernel = "5.4"' "$BATS_TEST_TMPDIR/node3.json" >"$BATS_TEST_TMPDIR/old.json"
	check --from "$BATS_TEST_TMPDIR/node2.json" --from "$BATS_TEST_TMPDIR/old.json"
	assert_status 0
	assert_json .healthy '["node1","node2","node3"]'
	assert_json '[.findings[] | select(.status == "warn") | .node]' '["node3"]'
	assert_finding fleet.software warn '' 'the kernel is 5.4 where 3 other nodes have'
}

@test "a launcher's ranks join, one for each node, and only rank 0 reports" {
	as_ranks 5 node1 node1 node2 node3 node3
	assert_status 0
	assert_json .healthy '["node1","node2","node3"]'
}

@test "a rank that never comes is named" {
	only_in_full
	DEADLINE=24 as_ranks 4 node1 node2 node3
	assert_status 2
	assert_json '[.findings[] | select(.rule == "fabric.peer") | "\(.node): \(.message)"]' '["node4: rank 3 did not join"]'
	assert_json .healthy '["node1","node2","node3"]'
}

@test "a shell from srun --pty is no rank" {
	run --separate-stderr inside node1 env SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PTY_PORT=1 \
		python3 -c 'import os, sys; os.setsid(); os.open(os.ttyname(os.openpty()[1]), os.O_RDWR); sys.exit(os.spawnvp(os.P_WAIT, sys.argv[1], sys.argv[1:]))' \
		"${CHECK[@]}"
	assert_status 0
	assert_finding fabric.reach skip '' 'no peer was named'
}

@test "a launcher that does not say where rank 0 is gives no pass" {
	run --separate-stderr inside node1 env PMI_RANK=0 PMI_SIZE=4 "${CHECK[@]}"
	assert_status 2
	assert_contains "$stderr" MASTER_ADDR
}

@test "a check that reached nobody can be saved and judged" {
	check --hosts - --save "$BATS_TEST_TMPDIR/run.json" <<<nowhere
	assert_status 2
	run --separate-stderr "$MORI" check --json --from "$BATS_TEST_TMPDIR/run.json"
	assert_status 2
	assert_finding fabric.peer unknown '' 'No route'
}

@test "bench-io takes its peer from a host file, or from a launcher" {
	CHECK=(mori bench-io --backend tcp --mem-type cpu --iters 2 --json)
	check --hosts - <<<$'node1 slots=8\nnode2 slots=8'
	assert_status 0
	assert_json .verified true
	check 'node[1-3]'
	assert_status 64
	as_ranks 2 node1 node2
	assert_status 0
	assert_json .verified true
}

# Of five nodes the last three soak in a ring, and no probe has gone from node5 to node3.
@test "in a soak, a path that no probe has found is not said to have broken" {
	only_in_full
	inside node5 ip route add unreachable 198.51.100.3
	run --separate-stderr inside node1 mori check --transport tcp --only soak --json --soak 3 'node[1-5]'
	inside node5 ip route del unreachable 198.51.100.3
	assert_status 2
	assert_blamed
	assert_finding soak.load unknown node5/eth0 'it does not reach node3 eth0'
}
