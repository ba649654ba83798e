# What check measures on each GPU, and how it judges the figures.
# shellcheck disable=SC2016,SC2154 # jq has variables of its own; bats sets stderr
load ../helpers
load ../nodes/nodes
load stand_ins

measure() { run --separate-stderr "$MORI" check --transport tcp --only 'runtime.gpu_*' --json "$@"; }

# A described node with the figures of a sound MI300X, a little apart.
setup_file() {
	"$TESTS/nodes/describe" mlx5 "$BATS_FILE_TMPDIR/node"
	"$MORI" check --root "$BATS_FILE_TMPDIR/node" --save "$BATS_FILE_TMPDIR/plain.json" >/dev/null
	jq '.nodes[0] |= (.gpu_speed.gpus = [.gpus | to_entries[] | .key as $i | .value | {pci,
		model: "MI300X, 304 processors", memory: (4150 + 25 * $i), memory_peak: 4400,
		to_host: (53 + $i / 2), from_host: 56, peers: (.xgmi | map({key: ., value: (46 + $i / 2)}) | from_entries)}])' \
		"$BATS_FILE_TMPDIR/plain.json" >"$BATS_FILE_TMPDIR/sound.json"
}

# usage: judge JQ_EDIT [OPTION...] -- edits the list of figures; $at[N] is the address of GPU N
judge() {
	jq ".nodes[0] |= ([.gpus[].pci] as \$at | .gpu_speed.gpus |= ($1))" "$BATS_FILE_TMPDIR/sound.json" >"$BATS_TEST_TMPDIR/edited.json"
	run --separate-stderr "$MORI" check --only 'runtime.gpu_*' --json --from "$BATS_TEST_TMPDIR/edited.json" "${@:2}"
}

at() { jq -r ".nodes[0].gpus[$1].pci" "$BATS_FILE_TMPDIR/sound.json"; }

# usage: assert_named [RULE:DEVICE...] -- exactly these findings are no pass
assert_named() {
	assert_json '[.findings[] | select(.status != "pass") | "\(.rule | ltrimstr("runtime.gpu_")):\(.device)"] | join(" ")' "$*"
}

@test "every GPU, host copy and pair is measured, and fits the schema" {
	with_stand_in_gpus
	STAND_IN_DEVICES=3 measure --save "$BATS_TEST_TMPDIR/run.json"
	assert_status 0
	assert_json '[.findings[] | select(.rule == "runtime.gpu_data") | .status]' '["pass","pass","pass"]'
	"$TESTS/schema" "$BATS_TEST_TMPDIR/run.json"
	output=$(<"$BATS_TEST_TMPDIR/run.json")
	assert_json '[.nodes[0].gpu_speed.gpus[] | .memory, .memory_peak, .to_host, .from_host, .peers[] | select(. > 0)] | length' 18
	assert_json '.nodes[0].exercise' null
}

@test "a slow GPU is named, and one that changes bytes fails" {
	with_stand_in_gpus
	STAND_IN_DEVICES=2 STAND_IN_SLOW=0 STAND_IN_SPOIL=mori_k_pattern_copy measure
	assert_status 1
	assert_blamed "$(hostname)/0000:a1:00.0"
	assert_finding runtime.gpu_data fail 0000:a1:00.0 'within its memory, 1 word was wrong'
	STAND_IN_DEVICES=2 STAND_IN_SLOW=1 measure
	assert_finding runtime.gpu_memory warn 0000:a1:00.0
}

@test "wrong bytes between GPUs are held against the end that they have in common" {
	only_in_full
	with_stand_in_gpus
	STAND_IN_DEVICES=3 STAND_IN_SPOIL=inbound measure --skip runtime.gpu_memory,runtime.gpu_host
	assert_blamed "$(hostname)/0000:a2:00.0"
	assert_finding runtime.gpu_data fail 0000:a2:00.0 'in a copy from the GPU at 0000:a0:00.0, 1 word was wrong'
	STAND_IN_DEVICES=2 STAND_IN_SPOIL=inbound measure
	assert_json '[.findings[] | select(.status == "fail") | .device]' '["0000:a0:00.0","0000:a1:00.0"]'
}

@test "a GPU reset, which aborts whatever has opened a GPU, leaves a report that is no pass" {
	with_stand_in_gpus
	touch "$BATS_TEST_TMPDIR/reset"
	STAND_IN_RESET=$BATS_TEST_TMPDIR/reset measure --only 'runtime.gpu_*,fabric.peer'
	((status == 1 || status == 2))
	assert_contains "$output" 'HW Exception'
}

@test "a node without a GPU has no such finding" {
	measure
	assert_status 0
	assert_named
}

@test "sound figures pass" {
	judge .
	assert_named
	assert_json '[.findings[].rule] | group_by(.) | map(length)' '[8,8,8,8]'
}

@test "slow memory is held against its siblings, even where half are slow" {
	judge '.[3].memory = 3700 | .[3].memory_peak = 3720'
	assert_named "memory:$(at 3)"
	assert_finding runtime.gpu_memory warn "$(at 3)" "its memory copies 3700 GB/s, and its siblings' 4300"
	judge '.[0, 1, 2, 3] |= (.memory = 3700 | .memory_peak = 3720)'
	assert_named "memory:$(at 0) memory:$(at 1) memory:$(at 2) memory:$(at 3)"
}

@test "GPUs that are all slow are held against AMD's floor, unless they are partitioned" {
	judge 'map(.memory = 2000 | .memory_peak = 2050)'
	assert_json '[.findings[] | select(.status == "warn" and (.message | contains("floor is 4177")))] | length' 8
	jq '.nodes[0].gpus[].partitioning = "DPX"' "$BATS_TEST_TMPDIR/edited.json" >"$BATS_TEST_TMPDIR/halves.json"
	run "$MORI" check --only 'runtime.gpu_*' --json --from "$BATS_TEST_TMPDIR/halves.json"
	assert_named
}

@test "a lone GPU that cannot keep up its own pace is noticed" {
	judge '[.[0] | .memory = 2000 | .peers = {}]'
	assert_finding runtime.gpu_memory warn "$(at 0)" 'keeps up only 2000 GB/s'
}

@test "a slow copy with the host is named with its direction" {
	judge '.[5].from_host = 27'
	assert_named "host:$(at 5)"
	assert_finding runtime.gpu_host warn "$(at 5)" '27.0 GB/s from the host'
}

@test "one slow xGMI link names both ends, and a slow GPU only itself" {
	judge '.[1].peers[$at[6]] = 24'
	assert_named "xgmi:$(at 1) xgmi:$(at 6)"
	assert_finding runtime.gpu_xgmi warn "$(at 6)" "xGMI to $(at 1) carries as little as 24.0"
	judge '.[2].peers[] = 24 | (.[].peers | select(has($at[2])))[$at[2]] = 24'
	assert_named "xgmi:$(at 2)"
	judge '.[].peers[] = 24'
	assert_json '[.findings[] | select(.status == "warn" and (.message | contains("floor is 33.9")))] | length' 8
}

@test "a slow GPU's node is not among the healthy" {
	run --separate-stderr "$MORI" check --transport tcp --only runtime.start localhost --save "$BATS_TEST_TMPDIR/run.json"
	for rate in 4000 2000; do
		jq --argjson rate $rate '.nodes[0].gpu_speed.gpus = [{pci: "0000:05:00.0", memory: $rate, memory_peak: 4100, peers: {}}]' \
			"$BATS_TEST_TMPDIR/run.json" >"$BATS_TEST_TMPDIR/edited.json"
		measure --from "$BATS_TEST_TMPDIR/edited.json"
		assert_json '.healthy | length' $((rate == 4000))
	done
}

@test "what was not measured is no pass" {
	judge '.[4] |= {pci, busy: "GPU 4 has only 3 MiB free"} | .[7] |= {pci} | (.[].peers | objects) |= del(.[$at[4, 7]])'
	assert_named "data:$(at 4) data:$(at 7)"
	assert_finding runtime.gpu_data skip "$(at 4)" '3 MiB free'
	assert_finding runtime.gpu_data unknown "$(at 7)"
	judge 'del(.[7]) | .[].peers |= del(.[$at[7]])'
	assert_named "data:$(at 7)"
	assert_finding runtime.gpu_data unknown "$(at 7)" 'HIP does not show it'
	judge 'del(.[0].peers[$at[1]])'
	assert_finding runtime.gpu_xgmi unknown "$(at 0)" 'cannot map'
	run "$MORI" check --only 'runtime.gpu_*' --json --from "$BATS_FILE_TMPDIR/plain.json"
	assert_finding runtime.gpu_data skip '' 'sends no traffic'
}

@test "a hang or a crash fails" {
	judge '.[2].error = "in a copy to the host, a stream is still busy after 5.0 s"'
	assert_status 1
	assert_blamed "node1/$(at 2)"
	jq '.nodes[0].gpu_speed.crashed = "it ended with signal 6: Memory access fault"' "$BATS_FILE_TMPDIR/sound.json" >"$BATS_TEST_TMPDIR/edited.json"
	measure --from "$BATS_TEST_TMPDIR/edited.json"
	assert_finding runtime.gpu_data fail '' 'Memory access fault'
}
