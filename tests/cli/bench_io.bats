#!/usr/bin/env bats
# shellcheck disable=SC2154 # bats sets stderr
load ../helpers

bench() { run --separate-stderr "$MORI" bench-io --mem-type cpu --iters 3 "$@"; }

@test "the table has the columns that other tools parse, and they agree with each other" {
	bench --buffer-size 1M --transfer-batch-size 4
	assert_status 0
	assert_contains "$output" "| MsgSize (B) | BatchSize | TotalSize (MB) | Max BW (GB/s) | Avg BW (GB/s) | Min Lat (us) | Avg Lat (us) |"
	assert_contains "$output" "backend xgmi (shared memory)"
	assert_contains "$output" "Data verified."
	awk -F'|' 'function near(a, b) { return a > 0.94 * b && a < 1.06 * b }
		$2 + 0 == 1048576 { good = $3 == 4 && $4 == 4.19 && $7 <= $8 &&
			near($5, 4194.304 / $7) && near($6, 4194.304 / $8) }
		END { exit !good }' <<<"$output"
}

@test "every backend reads and writes, and says which it is" {
	for op in read write; do
		bench --json --op-type "$op" --backend tcp
		assert_json '[.verified, .op, .backend, .method]' "[true,\"$op\",\"tcp\",\"TCP\"]"
		bench --json --op-type "$op" --backend xgmi --own-memory --num-initiator-dev 2
		assert_json '[.verified, .backend, .method]' '[true,"xgmi","cross-memory attach"]'
		assert_json '.rows[0] | [.size, .batch, .gbytes_per_s > 0, .usec > 0]' '[32768,256,true,true]'
	done
}

@test "a slower path is named in the table, in JSON and in the log" {
	[[ -d $MORI_BUILD/tests/rocm ]] || skip "the HIP headers are not installed"
	export ROCM_PATH=$MORI_BUILD/tests/rocm STAND_IN_IN_TREE=1
	local one_gpu_range=(--backend xgmi --mem-type gpu --transfer-batch-size 1)
	HSA_ENABLE_IPC_MODE_LEGACY=0 bench --json "${one_gpu_range[@]}"
	assert_json '[.verified, .method, .fallback]' '[true,"GPU IPC",null]'
	HSA_ENABLE_IPC_MODE_LEGACY=1 bench --json --log-level error "${one_gpu_range[@]}"
	assert_json '[.verified, .method, (.fallback | contains("hipIpcGetMemHandle"))]' '[true,"TCP",true]'
	assert_contains "$stderr" "mori: warn: peer target: transfers take a slower path (TCP)"
	HSA_ENABLE_IPC_MODE_LEGACY=1 bench "${one_gpu_range[@]}"
	assert_contains "$output" "Warning: transfers take a slower path (TCP)"
}

@test "sizes and batches are swept" {
	bench --json --all --transfer-batch-size 2
	assert_json '[.rows | length, .[0].size, .[-1].size]' '[18,8,1048576]'
	bench --json --all --sweep-start-size 1K --sweep-max-size 3K --sweep-step 1K
	assert_json '[.rows[].size]' '[1024,2048,3072]'
	bench --json --all-batch --buffer-size 8 --backend tcp
	assert_json '[.verified, (.rows | length, .[-1].batch)]' '[true,16,32768]'
}

@test "messages merge only when they are contiguous and in one call" {
	local small=(--json --backend tcp --buffer-size 64 --transfer-batch-size 100)
	bench "${small[@]}"
	assert_json .requests 400
	bench "${small[@]}" --batch-contiguous
	assert_json .requests 4
	bench "${small[@]}" --batch-contiguous --disable-batch-transfer --disable-sess
	assert_json '[.verified, .requests]' '[true,400]'
}

@test "RDMA that is asked for and absent is not replaced by another path" {
	bench --json --backend rdma --devices no_such_nic
	assert_status 2
	assert_json '[.verified, .rows]' '[false,[]]'
	assert_contains "$stderr" "no RDMA NIC is active"
}

@test "a failure at the target is told here" {
	bench --target-host 192.0.2.1
	assert_status 2
	assert_contains "$stderr" "at the target: listen at 192.0.2.1"
}

@test "a buffer larger than the machine is refused before it is touched" {
	bench --buffer-size 1024G
	assert_status 2
	assert_contains "$stderr" "MB are free"
}

@test "wrong usage and wrong variables exit 64, and name what is wrong" {
	for wrong in --buffer-size=0 --buffer-size=1X --iters=0 --backend=fabric --op-type=send \
		--transfer-batch-size=-1 --num-qp-per-transfer=33; do
		bench "$wrong"
		assert_status 64
		assert_contains "$stderr" "${wrong%=*}"
	done
	MORI_IO_QP_PER_TRANSFER=many bench
	assert_status 64
	assert_contains "$stderr" MORI_IO_QP_PER_TRANSFER
}

@test "a target that dies ends the run with status 2" {
	"$MORI" bench-io --mem-type cpu --iters 10000000 >"$BATS_TEST_TMPDIR/out" 2>&1 3>&- &
	for _ in {1..600}; do
		grep -q MsgSize "$BATS_TEST_TMPDIR/out" && break
		sleep 0.1
	done
	kill -KILL "$(pgrep -P $!)"
	status=0
	wait $! || status=$?
	output=$(<"$BATS_TEST_TMPDIR/out")
	assert_status 2
	refute_contains "$output" verified
}

@test "a peer is reached at its --listen with the token, and not without it" {
	MORI_TOKEN=right "$MORI" bench-io --listen=127.0.0.1:0 >"$BATS_TEST_TMPDIR/out" 2>&1 3>&- &
	for _ in {1..600}; do
		address=$(grep -om1 '127\.0\.0\.1:[0-9]*' "$BATS_TEST_TMPDIR/out") && break
		sleep 0.1
	done
	bench "$address" --token wrong --json
	assert_status 2
	assert_json .verified false
	assert_contains "$stderr" "it refused the token"
	bench "$address" --token right --backend tcp --json
	assert_status 0
	assert_json '[.verified, .backend]' '[true,"tcp"]'
	wait $!
}
