#!/usr/bin/env bats
# mori through the real provider of $VENDOR.
# shellcheck disable=SC2154 # bats sets stderr
load ../helpers
load providers

IO=("$MORI" bench-io --json --backend rdma --mem-type cpu --iters 3)
EP=("$MORI" bench-ep --json --device cpu --world-size 4 --gpu-per-node 2)
SMALL=(--max-tokens 16 --hidden-dim 512 --iters 2 --graph-replay-iters 1 --warmup 0)
# A model is slower than the ports that it describes.
CHECK=("$MORI" check node1 --json --min-bw 0.001 --max-lat 1000000 --only 'fabric,runtime,soak.data,nic.abi')

verified() {
	assert_clean
	assert_json .verified true
}

# check found nothing wrong but speeds, which vary with the machine's load.
sound() {
	((status <= 1)) && status=0
	assert_clean
	assert_json '[.findings[] | select(.status == "fail" and (.message | test("Gb/s") | not)).rule]' '[]'
	assert_json '[.probes[].ok] | any' true
	assert_finding fabric.reach pass
}

nic() { [[ $VENDOR == bnxt ]] && echo "bnxt_re$1" || echo "${VENDOR}_$1"; }

@test "bench-io reads, and writes in event mode, while requests pass each other" {
	rig --nics 2 --reorder 200 -- "${IO[@]}" --buffer-size 5000
	verified
	assert_counters '(map(.bytes.read) | add) >= 3 * 256 * 5000 and any(.reordered > 0)'
	rig --nics 2 --reorder 200 -- "${IO[@]}" --buffer-size 24 --op-type write --poll_cq_mode event
	verified
}

@test "bench-io takes the deepest and widest queues, and unequal limits on reads" {
	rig --nics 1 --max-reads 8 -- "${IO[@]}" --buffer-size 8 --max-send-wr 65536 --max-msg-sge 30 \
		--num-qp-per-transfer 1 --timeout 10
	verified
}

@test "bench-io goes on when a link goes down" {
	[[ $VENDOR == bnxt ]] || only_in_full
	MORI_IO_QP_TIMEOUT=10 rig --nics 2 --fault down,nic=1,after=300 -- "${IO[@]}" --buffer-size 5000 \
		--chunk-bytes 16K
	verified
	assert_json '.path_failures > 0' true
}

@test "bench-ep crosses a rail-only fabric that reorders" {
	MORI_ENABLE_RAIL_ONLY=1 rig --nics 2 --rail-only --reorder 200 -- "${EP[@]}" "${SMALL[@]}"
	verified
	assert_json '[.network.transport, .network.nodes]' '["rdma",2]'
}

@test "bench-ep names the peer and the status of an error completion" {
	[[ $VENDOR == ionic ]] || only_in_full
	rig --nics 2 --fault error=10,after=60,for=100 -- "${EP[@]}" "${SMALL[@]}" --cmd stress --iters 50 --timeout 5
	assert_status 2
	[[ $stderr == *"remote access error"* && $stderr == *"lost the connection to rank "[0-3]* ]]
}

@test "SHMEM's puts, gets, signals and atomics, and random EP cases, cross nodes" {
	cases=(-n 1 -r 4 several_nodes)
	[[ -z ${MORI_TEST_FULL:-} ]] ||
		cases=(-n 40 -r 8 several_nodes a_token_crosses a_first_half only_rails overflow_across names_the_one)
	rig --nics 2 --reorder 100 -- "$MORI_BUILD/tests/ep_tests" -T rdma "${cases[@]}"
	assert_clean
}

@test "check's probes pass between two nodes" {
	rig --nodes 2 --nics 1 -- "${CHECK[@]}" --skip runtime
	sound
	assert_finding fabric.data pass
	assert_json '[.transport, ([.probes[].ok] | unique), any(.probes[]; .kind == "latency")]' '["verbs",[true],true]'
}

@test "bench-io and bench-ep with their defaults, and between named nodes" {
	only_in_full
	rig -- "$MORI" bench-io --backend rdma --mem-type cpu --json
	verified
	rig -- "${EP[@]}"
	verified
	rig --nodes 2 -- "${IO[@]}" node1 --op-type write --all
	verified
	rig --nodes 3 --delay 50 --reorder 300 -- "$MORI" bench-ep node1 node2 --json --device cpu "${SMALL[@]}" \
		--cmd stress --iters 20 --mode latency --mask-late-ranks
	verified
}

@test "a buffer larger than the largest MR is registered in parts" {
	only_in_full
	rig --nics 1 --max-mr-size $((1 << 20)) -- "${IO[@]}"
	verified
	rig --nics 2 --max-mr-size $((1 << 20)) -- "${EP[@]}" "${SMALL[@]}" --max-tokens 200
	verified
}

@test "a full page table is an error that names huge pages" {
	only_in_full
	[[ $VENDOR == ionic ]] || skip 'only ionic has one'
	rig --nics 1 --page-table 3 -- "${IO[@]}" --timeout 5
	assert_status 2
	assert_contains "$stderr" 'huge pages'
}

@test "changed bytes are noticed" {
	only_in_full
	rig --nics 1 --fault corrupt,after=300,for=100 -- "${IO[@]}"
	assert_status 1
	assert_json .verified false
}

@test "a GPU's memory gets its flags through the loopback QP" {
	only_in_full
	[[ -d $MORI_BUILD/tests/rocm ]] || skip 'the HIP headers are not installed'
	ROCM_PATH=$MORI_BUILD/tests/rocm rig --nics 2 --reorder 200 -- "${EP[@]}" --device gpu --cmd stress \
		--iters 5 --max-tokens 20 --hidden-dim 256
	[[ $stderr != *'this build has none for AMD'* ]] || skip 'this build has no AMD kernels'
	verified
	assert_counters 'any(.requests.read > 0)'
}

@test "check with its small job, an incast and a soak, and with perftest" {
	only_in_full
	rig --nodes 3 --nics 2 -- "${CHECK[@]}" node2 --incast --soak 3s
	sound
	assert_finding runtime.ordering pass
	assert_finding soak.data pass
	command -v ib_write_bw >/dev/null || skip 'perftest is not installed'
	rig --nodes 2 --nics 1 -- "${CHECK[@]}" --skip runtime --engine perftest
	sound
}

@test "check blames a NIC that drops everything, and knows a rail-only fabric" {
	only_in_full
	rig --nodes 2 --nics 3 --fault drop,node=1,nic=2 -- "${CHECK[@]}" --skip runtime
	assert_status 1
	assert_json '[.findings[] | select(.rule == "fabric.reach" and .status == "fail") | "\(.node)/\(.device)"]
		| unique[]' "node1/$(nic 2)"
	rig --nodes 2 --nics 2 --rail-only -- "${CHECK[@]}"
	sound
	assert_json .fabric rail-only
}
