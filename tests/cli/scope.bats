# What check leaves out: with --scope node, as a scheduler uses it, and over TCP.
load ../helpers
load ../nodes/nodes

prolog() { run --separate-stderr "$MORI" check --passive --scope node --root "$NODE" "$@"; }

@test "a healthy node is one line, whatever the caller's limits, variables and the counts since boot" {
	describe mlx5
	sed -i 's/^\(Max locked memory *\)unlimited *unlimited/\165536 65536/' "$NODE/proc/self/limits"
	sed -i 's/^CapEff:.*/CapEff:\t0000000000000000/' "$NODE/proc/self/status"
	put "$(nic_path mlx5_2)/ports/1/counters/link_downed" 500
	export MORI_RDMA_TC=0 MORI_RDMA_DEVICES=nosuch,mlx5_2 MORI_IB_GID_INDEX=99
	run --separate-stderr "$MORI" check --root "$NODE" --json
	assert_json '[.findings[] | select(.status == "fail" or .status == "warn") | .rule]
		| contains(["host.memlock", "nic.flaps", "nic.gid_index", "nic.named"])' true
	prolog
	assert_status 0
	[[ $output == 'mori: pass'* && ${#lines[@]} == 1 ]]
}

@test "a fault is the reason, with how many more there are" {
	describe mlx5
	put "$(nic_path mlx5_3)/ports/1/state" '1: DOWN'
	put "$(nic_path mlx5_6)/ports/1/state" '1: DOWN'
	prolog
	assert_status 1
	[[ $output == 'mori: fail nic.port mlx5_3: the port is DOWN'*'(and 1 more)' ]]
	prolog --json
	assert_blamed node1/mlx5_3 node1/mlx5_6
}

@test "a vendor tool that hangs leaves its rules unknown, and there is still a report" {
	describe ionic
	tool_fault hang
	prolog --require qos
	assert_status 2
	[[ $output == 'mori: unknown qos.'* ]]
}

@test "over TCP, a server without GPUs is not failed for a spare RDMA port" {
	describe mlx5 no-gpus
	put "$(nic_path mlx5_3)/ports/1/state" '1: DOWN'
	run -1 "$MORI" check --root "$NODE"
	run -0 "$MORI" check --root "$NODE" --transport tcp
}
