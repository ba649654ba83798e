#!/usr/bin/env bats
# shellcheck disable=SC2154,SC2030,SC2031 # bats sets stderr, and each test has its own environment
load ../helpers

setup() {
	unset RANK WORLD_SIZE MASTER_ADDR MASTER_PORT "${!SLURM_@}" "${!OMPI_@}"
	small=(--max-tokens 16 --hidden-dim 96 --iters 2 --graph-replay-iters 2)
	cpu=("$MORI" bench-ep --device cpu "${small[@]}")
	started=()
}

teardown() {
	((${#started[@]} == 0)) || kill -KILL "${started[@]}" 2>/dev/null || true
}

use_stand_in() {
	export ROCM_PATH=$MORI_BUILD/tests/rocm
	[[ -d $ROCM_PATH ]] || skip "the HIP headers are not installed"
}

# usage: rank_of PARENT RANK -- prints its process id, once it has mapped all 3 heaps
rank_of() {
	local pid
	for _ in {1..600}; do
		for pid in $(pgrep -P "$1"); do
			grep -qzx "MORI_RANK=$2" "/proc/$pid/environ" &&
				(($(grep -c memfd:mori "/proc/$pid/maps") >= 3)) && echo "$pid" && return
		done
		sleep 0.1
	done
	return 1
}

@test "bench-ep with no options says what it needs, and verifies" {
	run "$MORI" bench-ep
	assert_status 0
	[[ $output =~ Memory\ +[0-9.]+\ MiB\ a\ rank.*dispatch.*combine.*Verified ]]
}

@test "bench-ep's JSON follows the byte formulas" {
	run --separate-stderr "${cpu[@]}" --json --world-size 4 --routing spread \
		--num-experts-per-token 3 --dtype fp8_e4m3_fnuz
	assert_status 0
	assert_json '[.verified, .bound_by, .processes, .dispatch.bytes, .combine.bytes]' \
		'[true,"memory",4,4608,9216]'
	assert_json '.combine | .gbytes_per_s * .usec * 1000 | round' 9216
	# 16 rows read and 48 written, of 96 bytes.
	assert_json '.dispatch.floor_usec * .copy_gbytes_per_s * 1000 | round' 6144
	assert_json '.dispatch | .usec_min <= .usec and .usec <= .usec_max and .usec_min > 0' true
}

@test "bench-ep counts a row for each expert, and reads what it quantises as bf16" {
	run --separate-stderr "${cpu[@]}" --json --routing round_robin --num-experts-per-token 3 \
		--dispatch-quant mxfp4 --layout expert --expert-alignment 4 --quant-type fp4_blockwise
	assert_status 0
	assert_json '[.verified, .dispatch.bytes, .combine.bytes]' '[true,2304,9216]'
	assert_json '.config | [.dtype, .scale_format, .scale_bytes, .expert_alignment]' '["fp4","e8m0",4,4]'
	# 16 rows of 192 bytes read, and 48 of 48 bytes written.
	assert_json '.dispatch.floor_usec * .copy_gbytes_per_s * 1000 | round' 5376
}

@test "bench-ep's commands take every option at once, across nodes" {
	all=(--world-size 4 --gpu-per-node 2 --hidden-dim 256 --dispatch-quant fp8_blockwise
		--scale-format pow2 --scale-layout columns --layout padded --expert-rows 20 --split
		--quant-type fp4_blockwise --combine-weights --mask-late-ranks --routing repeating
		--trace-file "$BATS_TEST_TMPDIR/trace.json")
	export MORI_SHMEM_TRANSPORT=tcp
	for choice in 'bench auto direct' 'stress relay relay' 'overlap direct direct' 'trace relay relay'; do
		read -r command path taken <<<"$choice"
		run --separate-stderr "${cpu[@]}" "${all[@]}" --json --cmd "$command" --path "$path"
		assert_status 0
		assert_json '[.verified, .config.layout, .network.path]' "[true,\"padded\",\"$taken\"]"
	done
}

@test "bench-ep sweeps, and times a launch for each rank beside the single one" {
	run --separate-stderr "${cpu[@]}" --json --cmd sweep --max-tokens 12 --launch threads --graph 0
	assert_json '[.verified, [.rows[].tokens], .combine.launch_per_rank.usec > 0]' \
		'[true,[1,2,4,8,12],true]'
}

@test "bench-ep's stress passes between processes in every mode" {
	for mode in --split '--zero-copy=0 --combine-weights' --quant-type=fp8_blockwise \
		'--dtype=fp4 --local-expert-count'; do
		# shellcheck disable=SC2086 # a mode is several words
		run "${cpu[@]}" --cmd stress --world-size 3 --iters 30 --slow-rank 0 $mode
		assert_status 0
		assert_contains "$output" "30 rounds with no barrier, rank 0 being slow"
	done
}

@test "bench-ep plans a run that would not fit, and does not make it" {
	run --separate-stderr "${cpu[@]}" --json --cmd plan --max-tokens 1000000 --hidden-dim 1000000
	assert_status 0
	assert_json '[.verified, .heap_bytes > 4e12, .rows]' '[false,true,[]]'
}

@test "bench-ep never calls unchecked data verified" {
	run --separate-stderr "${cpu[@]}" --json --verify 0
	assert_status 0
	assert_json .verified false
}

@test "bench-ep refuses what cannot work, and says why" {
	while IFS='|' read -r expected options part; do
		# shellcheck disable=SC2086 # several words
		run "${cpu[@]}" $options
		assert_status "$expected"
		assert_contains "$output" "$part"
	done <<-'END'
		64|--dtype int4|expected one of f32, bf16
		64|--world-size 1025|from 1 to 1024
		64|--quant-type fp8_blockwise --zero-copy 1|needs --zero-copy 0
		64|--dispatch-quant fp8_blockwise|--hidden-dim is 96, and fp8_blockwise needs a multiple of 128
		64|--dispatch-quant mxfp4 --scale-format f32|mxfp4 has only e8m0 scales
		64|--dispatch-quant mxfp8 --dtype f32|takes bf16
		64|--scale-format pow2|needs --dispatch-quant
		64|--expert-rows 4|needs --layout padded
		64|--expert-alignment 4 --layout padded|needs --layout expert
		64|--scale-layout columns --scale-dim 3 --scale-type-size 2|has 6 bytes of scales
		64|--combine-dtype fp4|cannot be added
		64|--slow-rank 2|the ranks are 0 to 1
		64|--max-tokens 30000000|max_tokens is 30000000
		2|--max-tokens 8000000 --hidden-dim 1000000|lower --max-tokens
		2|--routing all_to_one --max-recv-total-tokens 20|rank 0 would receive 32 rows, and has room for 20
	END
}

@test "a killed rank is named by the others, and leaves nothing behind" {
	export MORI_BOOTSTRAP_TIMEOUT=60
	"${cpu[@]}" --cmd stress --world-size 3 --iters 1000000 --timeout 5 2>"$BATS_TEST_TMPDIR/errors" 3>&- &
	started=($!)
	for rank in 0 1 2; do
		started+=("$(rank_of "${started[0]}" $rank)")
	done
	# All that the ranks share is without a name, and so ends with them.
	run awk '$2 ~ /s$/ && !/memfd:mori \(deleted\)/ && $2 ~ /w/' "/proc/${started[2]}/maps"
	[[ -z $output ]]
	sleep 1
	kill -KILL "${started[2]}"
	status=0
	wait "${started[0]}" || status=$?
	output=$(cat "$BATS_TEST_TMPDIR/errors")
	assert_status 2
	for rank in 0 2; do
		grep -qE "rank $rank: .*(waiting for ranks? ([02], )?(1|0-1|1-2)|rank 1 has ended)" <<<"$output"
	done
	run ! kill -0 "${started[@]:1}"
}

@test "ranks end with the bench-ep that started them" {
	"${cpu[@]}" --cmd stress --world-size 3 --iters 1000000 3>&- &
	started=($!)
	started+=("$(rank_of "${started[0]}" 2)")
	kill -KILL "${started[0]}"
	for _ in {1..300}; do
		grep -q memfd:mori "/proc/${started[1]}/maps" || return 0
		sleep 0.1
	done
	false
}

@test "bench-ep joins the ranks of torchrun and of Slurm" {
	export MASTER_ADDR=127.0.0.1 MASTER_PORT=$(($(free_port) - 1)) WORLD_SIZE=2 MORI_JOB_ID=$$
	RANK=1 "${cpu[@]}" 3>&- &
	started=($!)
	RANK=0 run --separate-stderr "${cpu[@]}" --json
	assert_json '[.verified, .processes]' '[true,2]'
	wait "${started[0]}"

	unset MASTER_ADDR MASTER_PORT WORLD_SIZE MORI_JOB_ID
	MORI_BOOTSTRAP_PORT=$(free_port)
	export MORI_BOOTSTRAP_PORT SLURM_JOB_ID=$$ SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST='127.0.0.[1-2]'
	SLURM_PROCID=1 "${cpu[@]}" 3>&- &
	started=($!)
	SLURM_PROCID=0 run --separate-stderr "${cpu[@]}" --json
	assert_json '[.verified, .processes]' '[true,2]'
	wait "${started[0]}"
}

@test "ranks that never come are named" {
	MASTER_ADDR=127.0.0.1 MASTER_PORT=$(($(free_port) - 1)) WORLD_SIZE=4 RANK=0 \
		run --separate-stderr "${cpu[@]}" --timeout 0.2 --json
	assert_status 2
	assert_json '[.verified, .error]' '[false,"rank 0: bootstrap: ranks 1-3 of 4 did not come within 0.2 s"]'
}

@test "bench-ep runs under the real mpirun" {
	command -v mpirun >/dev/null || skip "Open MPI is not installed"
	run --separate-stderr mpirun --allow-run-as-root --oversubscribe --bind-to none -n 3 \
		--mca oob_tcp_if_include lo "${cpu[@]}" --json
	assert_status 0
	assert_json '[.verified, .processes]' '[true,3]'
}

@test "with HIP, bench-ep takes a process for each GPU" {
	use_stand_in
	STAND_IN_DEVICES=3 run --separate-stderr "$MORI" bench-ep --json --cmd stress "${small[@]}"
	assert_status 0
	assert_json '[.verified, .device, .processes, .bound_by]' '[true,"hip",3,"links"]'
}

@test "wrong data exits 1, and says where" {
	use_stand_in
	export STAND_IN_DEVICES=2
	STAND_IN_SPOIL=mori_k_dispatch_pushing run "$MORI" bench-ep --cmd stress "${small[@]}" --iters 5
	assert_status 1
	assert_contains "$output" "WRONG DATA: rank 1: dispatch delivered a wrong row: row 0"
	STAND_IN_SPOIL=mori_k_combine_pushing run --separate-stderr "$MORI" bench-ep "${small[@]}" --json \
		--flush-cache 0
	assert_status 1
	assert_json '[.verified, (.wrong | test("rank 1: combine gave a wrong sum.* at byte 2"))]' '[false,true]'
}

@test "HIP is found under HIP_PATH and in a rocm-sdk wheel" {
	use_stand_in
	rocm=$ROCM_PATH wheel=$BATS_TEST_TMPDIR/venv/lib/python3.12/site-packages/_rocm_sdk_core/lib
	unset ROCM_PATH
	mkdir -p "$wheel" "$BATS_TEST_TMPDIR/venv/bin"
	cp "$rocm/lib/libamdhip64.so" "$wheel/libamdhip64.so.7"
	places=("HIP_PATH=$rocm" "LD_PRELOAD=$rocm/lib/libamdhip64.so")
	[[ -e /opt/rocm ]] || places+=("VIRTUAL_ENV=$BATS_TEST_TMPDIR/venv" "PATH=$BATS_TEST_TMPDIR/venv/bin")
	for place in "${places[@]}"; do
		run env "$place" "$MORI" bench-ep --world-size 1 --cmd stress "${small[@]}"
		assert_status 0
		assert_contains "$output" "Stand-in gfx942"
	done
}

@test "the real HIP library has every function that we call" {
	library=$(PATH=$PATH:/sbin ldconfig -p | awk '/libamdhip64/ { print $NF; exit }')
	[[ $library ]] || skip "the HIP library is not installed"
	[[ ! -e /dev/kfd && ! -e /dev/nvidiactl ]] || skip "there is a GPU"
	# It counts devices only after every symbol has been resolved.
	run "$MORI" bench-ep --device gpu
	assert_status 2
	assert_contains "$output" "HIP: the library finds no device"
}
