#!/usr/bin/env bats
# mori bench-ep with one machine as several nodes, over TCP on loopback.
# shellcheck disable=SC2154 # bats sets stderr
load ../helpers

setup() { export MORI_SOCKET_IFNAME=lo MORI_SHMEM_TRANSPORT=tcp; }

bench() {
	run --separate-stderr "$MORI" bench-ep --device cpu --max-tokens 40 --hidden-dim 64 --iters 1 "$@"
}

@test "posed nodes report the network and the node apart" {
	bench --world-size 4 --gpu-per-node 2 --routing spread --num-experts-per-token 4 --json
	((status == 0))
	jq -en 'input | .verified and .network.posed and .network.nodes == 2 and .bound_by == "network" and
		.combine.network.rows == 40 and .combine.network.bytes == 40 * 128 and
		.combine.in_node.bytes == 80 * 128' <<<"$output"
}

@test "a peer's ranks join, and the report comes back" {
	bench localhost --mode throughput
	((status == 0))
	[[ $output == *"2 with 2 ranks each, posed, throughput mode"*"Network GB/s"*Verified* ]]
}

@test "a rank's failure comes back with its node's name and status" {
	bench localhost --routing all_to_one --max-recv-total-tokens 8
	((status == 2))
	[[ $stderr == *"$(uname -n): "*"would receive 160 rows"* ]]
}

@test "a trace across nodes has the proxies' events" {
	bench localhost --cmd trace --trace-file "$BATS_TEST_TMPDIR/trace.json"
	((status == 0))
	for phase in 'proxy: in flight' 'dispatch: forward in node' 'combine: sum in node'; do
		grep -q "$phase" "$BATS_TEST_TMPDIR/trace.json"
	done
}

@test "ranks that make no whole nodes are refused" {
	bench --world-size 4 --gpu-per-node 3
	((status == 64))
	[[ $stderr == *"4 ranks do not make nodes of 3"* ]]
	bench localhost --world-size 5
	((status == 64))
	[[ $stderr == *"2 nodes of 2 ranks make 4"* ]]
}

@test "a caller cannot have a serving node write a file" {
	cd "$BATS_TEST_TMPDIR"
	mkfifo orders
	exec 7<>orders
	for option in --trace-file=x --trace-f=x --cmd=trace node2; do
		printf '{"options":["%s"],"first":0,"node_ranks":1,"ranks":2}\n' "$option" >&7
		run "$MORI" bench-ep --serve <&7
		((status == 64))
		[[ $output == *"another node may not ask for '$option'"* ]]
	done
}
