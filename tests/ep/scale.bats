#!/usr/bin/env bats
load ../helpers

# job RANKS RANKS_PER_NODE RANKS_PER_PROCESS
job() { run -0 timeout 900 "$MORI_BUILD/tests/shmem_scale" "$@"; }

@test "SHMEM's collectives are right for 72 ranks, on one node and on nine" {
	job 72 72 72
	MORI_ENABLE_RAIL_ONLY=1 job 72 8 8
}

@test "a job that needs more descriptors than it may have is refused before it connects" {
	ulimit -n 1000
	run -1 timeout 60 "$MORI_BUILD/tests/shmem_scale" 32 4 32
	[[ $output == *"cannot connect to 28 peers with 2 QPs each"*"ulimit -Hn is 1000"* ]]
	[[ $output != *"Too many open files"* ]]
}

@test "a trace tells apart the ranks above 255" {
	only_in_full
	local file=$BATS_TEST_TMPDIR/trace.json

	MORI_TRACE_EVENTS=16 MORI_TRACE_FILE=$file job 320 320 320
	jq -en 'input | [.traceEvents[] | select(.name == "thread_name") | .tid] |
		length == (unique | length) and min > 0 and max < 2147483648' "$file"
	run -0 "$MORI_BUILD/mori" trace --summary "$file" --json
	jq -en 'input | (.ranks | length) == 320 and any(.ranks[]; .waited_usec[319] > 0)' <<<"$output"
}

@test "144 ranks on 18 nodes all connect to each other" {
	only_in_full
	job 144 8 8
}

@test "SHMEM's collectives are right for 1024 ranks, on one node and on 128" {
	only_in_full
	(($(ulimit -Hn) >= 16384)) || skip 'needs 16384 descriptors'
	ulimit -n hard
	job 1024 1024 1024
	MORI_ENABLE_RAIL_ONLY=1 job 1024 8 8
}
