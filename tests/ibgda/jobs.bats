#!/usr/bin/env bats
# Jobs whose kernels drive the real mlx5 provider's queues, over the NIC model.
# shellcheck disable=SC2154,SC2030,SC2031 # bats sets stderr, and runs setup in each test
load ../helpers
load ../cli/stand_ins

setup() {
	"$TESTS/providers/prepare" mlx5 >/dev/null || skip 'the mlx5 provider cannot be had'
	export MORI_SHMEM_TRANSPORT=ibgda MORI_SOCKET_IFNAME=lo
	counters=$BATS_TEST_TMPDIR/counters
	rig=(mlx5)
	shape=(--device cpu --world-size 4 --gpu-per-node 2 --max-tokens 300 --hidden-dim 64 --iters 2)
}

teardown() { kill -KILL ${job:+"$job"} 2>/dev/null || true; }

under_rig() {
	run --separate-stderr timeout 300 "$TESTS/providers/run" "${rig[@]}" --counters "$counters" -- "$@"
}

bench() { under_rig "$MORI" bench-ep "${shape[@]}" --json "$@"; }

# The proxy's flags are writes with an immediate.
assert_verified() {
	assert_status 0
	assert_json '[.verified, .network.transport, .network.proxy_commands]' '[true,"ibgda",0]'
	jq -es 'length > 0 and all(.requests.write_imm + .errors + .rejected == 0)' "$counters"
}

assert_refused() {
	assert_status 2
	assert_contains "$stderr" "$1"
}

@test "both modes are verified with rings of 16, three QPs and reordering" {
	rig+=(--reorder 300)
	export MORI_IBGDA_QUEUE_DEPTH=16 MORI_IBGDA_STRIPE_BYTES=4K MORI_NUM_QP_PER_PE=3
	for mode in throughput latency; do
		bench --mode "$mode" --routing round_robin --num-experts-per-token 1 --num-experts-per-rank 1
		assert_verified
		jq -es 'all(.ring == 16) and (map(.reordered) | add > 0) and
			(map(select(.bytes.write > 4096)) | length == 4 * 3)' "$counters"
	done
}

@test "rails alone are enough, with masking too" {
	rig+=(--rail-only)
	MORI_ENABLE_RAIL_ONLY=1 bench
	assert_verified
	MORI_ENABLE_RAIL_ONLY=1 bench --mask-late-ranks
	assert_verified
}

@test "masking takes the direct path" {
	bench --mask-late-ranks --split
	assert_verified
	assert_json .network.path direct
}

@test "a QP takes more requests than its 16-bit counter holds" {
	MORI_IBGDA_QUEUE_DEPTH=64 under_rig "$MORI_BUILD/tests/ep_tests" -T ibgda -n 2500 rounds_of_all
	assert_status 0
	jq -es 'map(.requests.all) | max > 65536' "$counters"
}

@test "the lanes of a wave share a ring of 16" {
	rig+=(--reorder 100)
	MORI_IBGDA_QUEUE_DEPTH=16 MORI_IBGDA_STRIPE_BYTES=4K \
		under_rig "$MORI_BUILD/tests/ep_tests_64" -T ibgda -n 3 -w 2 rounds_of_all
	assert_status 0
	jq -es '(map(.doorbells) | add) * 4 < (map(.requests.all) | add)' "$counters"
}

@test "a fetch does not write its word back, which could undo a signal" {
	under_rig "$MORI_BUILD/tests/ep_tests" -T ibgda ibgda_fetches
	assert_status 0
	jq -es 'length > 0 and all(.requests.fetch_add + .requests.compare_swap == 0)' "$counters"
}

@test "a peer's death is named" {
	"$TESTS/providers/run" mlx5 -- "$MORI" bench-ep "${shape[@]}" --cmd stress --iters 1000000 \
		>"$BATS_TEST_TMPDIR/out" 2>"$BATS_TEST_TMPDIR/err" 3>&- &
	job=$!
	for _ in {1..600}; do
		grep -qs Memory "$BATS_TEST_TMPDIR/out" && break
		sleep 0.1
	done
	worker=$job
	while child=$(pgrep -nP "$worker"); do worker=$child; done
	kill -KILL "$worker"
	status=0
	wait "$job" || status=$?
	job='' stderr=$(<"$BATS_TEST_TMPDIR/err")
	assert_refused 'was ended by signal 9'
}

@test "a NIC that ignores the doorbell stops the job at its start" {
	rig+=(--fault stall)
	MORI_BOOTSTRAP_TIMEOUT=4 bench
	assert_refused 'no request that a kernel posted has completed'
}

@test "a fabric of rails, or one that drops packets, is named at the start" {
	rig+=(--rail-only)
	MORI_SHMEM_QP_TIMEOUT=10 bench
	assert_refused 'if only NICs of the same rail are linked'
	rig=(mlx5 --fault 'drop,nic=1,after=1')
	MORI_SHMEM_QP_TIMEOUT=10 bench
	assert_refused 'transport retry counter exceeded'
}

@test "a GPU that cannot map the doorbell is named" {
	with_stand_in_gpus
	export STAND_IN_DEVICES=1
	bench --device gpu --max-tokens 8
	assert_verified
	STAND_IN_NO_DOORBELLS=1 bench --device gpu
	assert_refused "cannot map the NIC's doorbell page"
	assert_contains "$stderr" amdgpu-dkms
}

@test "other NICs, no NIC and bad settings are refused, with no fallback" {
	MORI_IBGDA_QUEUE_DEPTH=24 bench
	assert_refused 'MORI_IBGDA_QUEUE_DEPTH is 24; expected a power of two from 16'
	MLX5_QP_SIGNATURE=1 bench
	assert_refused 'unset MLX5_QP_SIGNATURE'
	MORI_RDMA_DEVICES=none bench
	assert_refused 'there is no RDMA NIC'
	rig=(bnxt)
	bench
	((status != 77)) || skip 'the bnxt provider cannot be had'
	assert_refused "does not export bnxt_re's queues"
}

@test "check exercises it when it is selected" {
	check=("$MORI" check --no-gpu-mem --only runtime.ibgda --json)
	saved=$BATS_TEST_TMPDIR/saved.json
	under_rig "${check[@]}" --save "$saved"
	assert_finding runtime.ibgda pass '' 'kernels drive their NICs'
	run "$MORI" check --from "$saved"
	assert_contains "$output" '--incast) were not exercised'
	MORI_IBGDA_QUEUE_DEPTH=24 under_rig "${check[@]}"
	assert_finding runtime.ibgda fail '' MORI_IBGDA_QUEUE_DEPTH
	MORI_SHMEM_TRANSPORT='' under_rig "$MORI" check --no-gpu-mem --json \
		--only runtime.start,runtime.dispatch,runtime.ibgda
	assert_json '[.findings[].rule] | unique' '["runtime.dispatch","runtime.start"]'
}

@test "check's job across two nodes uses it" {
	only_in_full
	rig+=(--nodes 2)
	under_rig "$MORI" check node1 --no-gpu-mem --only runtime.dispatch --json
	assert_finding runtime.dispatch pass '' 'across the fabric with IBGDA'
}
