#!/usr/bin/env bats
# Dispatch and combine between nodes, over Soft-RoCE.
# shellcheck disable=SC2154 # bats sets stderr
load ../helpers
load lab

setup_file() { lab_start 3 2; }
teardown_file() { lab_stop; }
teardown() { lab_heal; }

SMALL=(--max-tokens 300 --hidden-dim 512 --iters 1 --graph-replay-iters 1 --warmup 0)

# usage: [SETTINGS="NAME=VALUE ..."] bench ARGUMENT...
bench() {
	# shellcheck disable=SC2086
	run --separate-stderr on node1 env ${SETTINGS:-} mori bench-ep --json --timeout 120 "$@" </dev/null
}

# usage: verified FILTER -- over RDMA, and FILTER holds for the report
verified() {
	((status == 0))
	jq -en "input | .verified and .network.transport == \"rdma\" and ($1)" <<<"$output"
}

sent_by() { on "$1" cat /sys/class/net/r{0,1}/statistics/tx_bytes </dev/null | paste -sd+; }

@test "2 nodes of 2 ranks: a token crosses once for each node, in the job's class" {
	lab_dscp_start node2
	before=$(($(sent_by node1)))
	SETTINGS="MORI_RDMA_TC=104 MORI_IO_MAX_REGION_BYTES=1M MORI_ENABLE_HOST_PROXY=1" \
		bench node2 "${SMALL[@]}" --routing spread --num-experts-per-token 4
	# Every token is for both ranks of the other node. A record has 192 bytes beside the row,
	# and the manifest has 16 bytes and four entries for each token.
	verified '.network.nodes == 2 and .dispatch.network.rows == 300 and
		.dispatch.network.bytes == 300 * (1024 + 192 + 4 * 8) + 16 and
		.combine.network.bytes == 300 * 1024 + 4 and .dispatch.in_node.bytes == 600 * 1024'
	# The interfaces agree: two ranks made four calls of each kind.
	data=$((2 * 4 * 300 * (1216 + 1024))) sent=$(($(sent_by node1) - before))
	((sent >= data && sent < data * 3 / 2))
	[[ $(lab_dscp_counts node2) =~ ^26\ [0-9]+$ ]]
}

@test "3 nodes on a rail-only fabric, and the advice without the variable" {
	lab_rail_only
	printf 'node%s\n' 3 1 2 >"$LAB_SHARE/hosts"
	SETTINGS=MORI_ENABLE_RAIL_ONLY=1 bench --hosts "$LAB_SHARE/hosts" "${SMALL[@]}" --split
	verified '.network.nodes == 3 and .network.rail_only and .config.world_size == 6'
	bench node2 "${SMALL[@]}"
	((status == 2))
	[[ $stderr == *"cannot reach rank"*"set MORI_ENABLE_RAIL_ONLY=1"* ]]
}

@test "masking, quantising and rows by expert work together, direct and through relays" {
	only_in_full
	options=(--cmd stress --iters 4 --max-tokens 150 --hidden-dim 256 --mask-late-ranks --layout expert
		--dispatch-quant mxfp8 --quant-type fp4_blockwise)
	bench node2 "${options[@]}"
	verified '.network.nodes == 2'
	lab_rail_only
	SETTINGS=MORI_ENABLE_RAIL_ONLY=1 bench node2 "${options[@]}"
	verified '.network.rail_only'
}

@test "packet loss changes no result" {
	lab_loss node2 0 1
	lab_loss node1 1 1
	SETTINGS=MORI_NUM_QP_PER_PE=2 bench node2 --cmd stress --iters 10 --max-tokens 40 \
		--hidden-dim 2048 --mode latency --quant-type fp8_blockwise
	verified '.network.mode == "latency"'
}

@test "GPU memory gets its flags through the NIC" {
	rocm=$MORI_BUILD/tests/rocm
	[[ -d $rocm ]] || skip 'the HIP headers are not installed'
	SETTINGS=ROCM_PATH=$rocm bench node2 --remote-exec "env ROCM_PATH=$rocm" --device gpu \
		--gpu-per-node 1 --cmd stress --iters 5 --max-tokens 20 --hidden-dim 256
	verified '.device == "hip"'
}

@test "dead ranks are replaced over RDMA" {
	only_in_full
	run on node1 "$MORI_BUILD/tests/unit_replace" rdma 'dead_ranks_*' </dev/null
	assert_status 0
	assert_contains "$output" '1 test(s) run'
}

@test "a node that is killed mid-run is named by every survivor within the deadline" {
	before=$(($(sent_by node3)))
	on node1 mori bench-ep node2 node3 --cmd stress --iters 1000000 --max-tokens 16 \
		--hidden-dim 256 --timeout 15 </dev/null >/dev/null 2>"$LAB_SHARE/errors" 3>&- &
	job=$!
	until (($(sent_by node3) > before + 200000)); do
		kill -0 "$job"
		sleep 0.3
	done
	on node3 pkill -KILL -f 'agent --[w]orker bench-ep' </dev/null
	killed=$SECONDS ended=0
	wait "$job" || ended=$?
	cat "$LAB_SHARE/errors"
	((ended == 2 && SECONDS - killed <= 2 * 15))
	for rank in 0 1 2 3; do
		grep -E "rank $rank: (dispatch|combine) .*\(rank [45] is on node3\)" "$LAB_SHARE/errors"
	done
}
