# The small job with which check ends.
load ../helpers
load ../nodes/nodes
load stand_ins

job() { run --separate-stderr "$MORI" check --transport tcp --only runtime --skip 'runtime.gpu_*' --json "$@"; }

# usage: rejudge JQ_EDIT -- a healthy run, after an edit of what its ranks reported
rejudge() {
	job --save "$BATS_TEST_TMPDIR/run.json"
	jq ".nodes[0].exercise.ranks |= ($1)" "$BATS_TEST_TMPDIR/run.json" >"$BATS_TEST_TMPDIR/edited.json"
	job --from "$BATS_TEST_TMPDIR/edited.json"
}

statuses() { assert_json '[.findings[] | select(.rule | test("^runtime[.](log|gpu_)") | not) | .status] | join(" ")' "$1"; }

@test "a healthy node passes all four parts" {
	job localhost
	assert_status 0
	statuses 'pass pass pass pass'
}

@test "GPUs are used where there are some" {
	with_stand_in_gpus
	STAND_IN_DEVICES=1 job
	assert_status 0
	assert_finding runtime.dispatch pass '' 'GPU rank'
}

@test "a lone GPU cannot pass the test of ordering" {
	with_stand_in_gpus
	STAND_IN_DEVICES=1 job
	assert_finding runtime.ordering skip '' 'needs a second GPU'
	STAND_IN_DEVICES=2 job
	statuses 'pass pass pass pass'
}

@test "a kernel that delivers wrong rows fails, and the other parts still run" {
	with_stand_in_gpus
	STAND_IN_SPOIL=mori_k_dispatch_pushing job
	assert_status 1
	assert_finding runtime.dispatch fail '' 'dispatch delivered token'
	assert_finding runtime.transfer pass
}

@test "a rank that dies fails the part that it was in, and later parts do not pass" {
	rejudge '.[1] |= (del(.dispatch, .transfer) | .ended = "it ended with signal 11")'
	assert_status 1
	statuses 'pass pass fail skip'
	assert_finding runtime.dispatch fail '' 'rank 1: it ended with signal 11'
}

@test "a transfer that took a slower path warns" {
	rejudge '.[1].transfer.fallback = "transfers take a slower path (TCP): a reason"'
	statuses 'pass pass pass warn'
	assert_finding runtime.transfer warn '' 'rank 1: transfers take a slower path (TCP): a reason'
}

@test "a GPU without free memory skips the job" {
	rejudge '[{rank: 0, start: {error: "rank 1 did not come"}}, {rank: 1, start: {busy: "GPU 1 has only 3 MiB free"}}]'
	assert_status 0
	statuses skip
}

@test "a full GPU skips its own job on every node, and no other job" {
	job --save "$BATS_TEST_TMPDIR/run.json"
	for team in 0 2; do
		jq --argjson team $team '.nodes |= [
			(.[0] | .exercise.ranks = [{rank: 0, start: {busy: "GPU 0 has only 3 MiB free"}}]),
			(.[0] | .name = "other" | .exercise.team = $team
				| .exercise.ranks = [{rank: 1, start: {error: "rank 0 did not come"}}])]' \
			"$BATS_TEST_TMPDIR/run.json" >"$BATS_TEST_TMPDIR/$team.json"
	done
	job --from "$BATS_TEST_TMPDIR/0.json"
	statuses 'skip skip'
	job --from "$BATS_TEST_TMPDIR/2.json"
	assert_status 1
	assert_finding runtime.start fail '' 'rank 0 did not come'
}

@test "a job whose ranks are not on record is unknown" {
	rejudge null
	statuses unknown
}

@test "--passive runs no job" {
	job --passive
	assert_finding runtime.start skip '' --passive
}

@test "a process with memory on a GPU counts as its user, and a monitor does not" {
	describe mlx5
	put sys/class/kfd/kfd/proc/700/vram_1234 4096
	put sys/class/kfd/kfd/proc/800/vram_1234 150000000000
	"$MORI" check --root "$NODE" --save "$BATS_TEST_TMPDIR/run.json" >/dev/null
	[[ $(jq -c '[.nodes[0].gpu_users[].pid]' "$BATS_TEST_TMPDIR/run.json") == '[800]' ]]
}
