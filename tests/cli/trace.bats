#!/usr/bin/env bats
# shellcheck disable=SC2154,SC2030,SC2031 # bats sets stderr, and each test has its own environment
load ../helpers

setup() {
	unset RANK WORLD_SIZE MASTER_ADDR MASTER_PORT "${!SLURM_@}" "${!OMPI_@}" "${!MORI_TRACE_@}"
	cd "$BATS_TEST_TMPDIR" || return
	small=(--device cpu --max-tokens 16 --hidden-dim 96)
	rules=$TESTS/trace/rules.py
}

# usage: rank_event RANK RANKS [NODE]
rank_event() {
	jq -nc --argjson rank "$1" --argjson ranks "$2" --arg node "${3:-n$1}" '{ph: "M", name: "mori_rank",
		pid: ($rank + 1), args: {$rank, $ranks, $node, gpu: "gpu\($rank)", nic: "ionic_\($rank)",
		clock_error_usec: 0, unpaired: 0, overwritten: 0, waves_left_out: 0}}'
}

# usage: made_up RANKS WAITER:PEER:US... -- a trace of 1000 us
made_up() {
	local rank wait waiter peer usec
	for ((rank = 0; rank < $1; rank++)); do
		rank_event $rank "$1"
		echo "{\"ph\":\"X\",\"name\":\"work\",\"pid\":$((rank + 1)),\"ts\":0,\"dur\":1000}"
	done
	for wait in "${@:2}"; do
		IFS=: read -r waiter peer usec <<<"$wait"
		echo "{\"ph\":\"X\",\"cat\":\"wait\",\"name\":\"rows\",\"pid\":$((waiter + 1)),\"ts\":0,
			\"dur\":$usec,\"args\":{\"peer\":$peer}}"
	done
}

summarise() {
	jq -s '{traceEvents: .}' >made.json
	run --separate-stderr "$MORI" trace --summary made.json "$@"
}

# usage: refused CONTENT PART
refused() {
	printf '%s' "$1" >bad.json
	run --separate-stderr "$MORI" trace --summary bad.json
	assert_status 2
	assert_contains "$stderr" "$2"
	refute_contains "$stderr" $'\033'
}

@test "trace writes one file that keeps the format's rules, with every phase of every rank" {
	run --separate-stderr "$MORI" trace "${small[@]}" --world-size 3 --iters 4 --json
	assert_status 0
	assert_json '[.file, .unpaired, .overwritten, [.ranks[].rank]]' '["mori-trace.json",0,0,[0,1,2]]'
	assert_json '[.phases[] | select(.name | test("^(dispatch|combine)")) | .spans] | [length, unique]' '[11,[12]]'
	"$rules" mori-trace.json
	local printed=$output
	run "$MORI" trace --summary mori-trace.json --json
	[[ $output == "$printed" ]]
}

@test "the rank that is slowed on purpose is the one named" {
	for how in '0 --launch processes' '2 --launch threads --split' '3 --zero-copy 0 --graph 0' \
		'1 --gpu-per-node 2'; do
		# shellcheck disable=SC2086 # several words
		run --separate-stderr "$MORI" trace "${small[@]}" --world-size 4 --iters 10 --slow-rank $how
		assert_status 0
		assert_contains "$output" "Rank ${how%% *} is the slow one: node $(hostname), GPU none"
	done
}

@test "a GPU's clock is brought to the host's, and the GPU is named" {
	export ROCM_PATH=$MORI_BUILD/tests/rocm
	[[ -d $ROCM_PATH ]] || skip "the HIP headers are not installed"
	run --separate-stderr "$MORI" trace "${small[@]}" --device gpu --world-size 2 --iters 10 --slow-rank 1 --json
	assert_status 0
	assert_json '.slow_rank | [.rank, (.gpu | test("0000:"))]' '[1,true]'
}

@test "ranks whose clocks are a day apart share one time base" {
	unshare -Ur --time --monotonic 86400 true || skip "there are no time namespaces"
	MASTER_PORT=$(free_port)
	export MASTER_ADDR=127.0.0.1 MASTER_PORT WORLD_SIZE=2 MORI_JOB_ID=$$
	RANK=1 unshare --time --monotonic 86400 "$MORI" trace "${small[@]}" --timeout 30 >second.txt &
	RANK=0 run --separate-stderr "$MORI" trace "${small[@]}" --timeout 30 --json
	wait $!
	assert_status 0
	assert_json '.usec < 60e6 and .clock_error_usec > 0' true
	"$rules" mori-trace.json
	[[ ! -s second.txt ]]
}

@test "a wrapped buffer is reported, and the spans that it cut are dropped and counted" {
	MORI_TRACE_EVENTS=16 run --separate-stderr "$MORI" trace "${small[@]}" --world-size 1 --iters 3
	assert_status 0
	# A round is 12 events of dispatch and 10 of combine; the last 6 of a dispatch have 2 lone ends.
	assert_contains "$output" "50 older events were overwritten"
	assert_contains "$output" "2 events had no begin or no end"
	"$rules" mori-trace.json
}

@test "waves beyond the rings are reported" {
	run --separate-stderr "$MORI" trace "${small[@]}" --world-size 1 --combine-block-num 20 --json
	assert_json .waves_left_out 4
}

@test "MORI_TRACE_FILE traces a program that knows nothing of it" {
	MORI_TRACE_FILE=layer.json run "$MORI_BUILD/tests/layer"
	assert_status 0
	run "$MORI" trace --summary layer.json --json
	assert_json '[.phases[] | select(.name | IN("dispatch", "combine", "all-reduce")) | .spans]' '[4,4,4]'
	"$rules" layer.json
}

@test "MORI_TRACE_FILE traces IO engines" {
	MORI_TRACE_FILE=job run "$MORI" bench-io --backend tcp --mem-type cpu --op-type write \
		--buffer-size 4096 --transfer-batch-size 3 --iters 5
	assert_status 0
	file=$(grep -l 'io: write' job.io-*)
	"$rules" "$file"
	output=$(<"$file")
	assert_json '[.traceEvents[] | select(.ph == "b" and .args.bytes == 12288)] | length >= 5' true
}

@test "Perfetto's trace processor finds every event" {
	only_in_full
	[[ $(uname -m) == x86_64 ]] && library=$("$TESTS/trace/find-perfetto") ||
		skip "Debian's chromium-shell for x86-64 cannot be had"
	"$MORI" trace "${small[@]}" --world-size 4 --gpu-per-node 2 --slow-rank 1 -o nodes.json
	MORI_TRACE_EVENTS=16 "$MORI" trace "${small[@]}" --split -o wrapped.json
	MORI_TRACE_FILE=layer.json "$MORI_BUILD/tests/layer"
	MORI_TRACE_FILE=job "$MORI" bench-io --backend tcp --mem-type cpu --buffer-size 4096 --iters 5
	for file in nodes.json wrapped.json layer.json "$(grep -l 'io: ' job.io-* | head -n 1)"; do
		"$TESTS/trace/perfetto.py" "$library" "$file"
	done
	jq '.traceEvents += [{ph: "B", name: "open", pid: 1, tid: 1, ts: 1}]' nodes.json >open.json
	run "$TESTS/trace/perfetto.py" "$library" open.json
	assert_status 1
}

@test "a file that cannot be written is an error on time, and a failed run keeps the old one" {
	run --separate-stderr "$MORI" trace "${small[@]}" -o missing/trace.json
	assert_status 2
	assert_contains "$stderr" "missing/trace.json: No such file or directory"
	run --separate-stderr "$MORI" trace "${small[@]}" -o /dev/full
	assert_status 2
	assert_contains "$stderr" "No space left"
	mkdir out
	echo old >out/trace.json
	run "$MORI" trace "${small[@]}" -oout/trace.json --routing all_to_one --max-recv-total-tokens 1
	assert_status 2
	[[ $(cat out/*) == old ]]
}

@test "trace refuses wrong usage" {
	for words in '--summary a -o b' '--summary a --iters 3' '--cmd stress' '--summary' '--nonsense' \
		'--device cpu --slow-rank 9' '--cm=stress' '--trace-file a' '--tr=a'; do
		# shellcheck disable=SC2086 # several words
		run "$MORI" trace $words
		assert_status 64
	done
}

@test "the summary blames the cause, and neither a rank that passed the delay on nor an even job" {
	summarise < <(made_up 4 0:2:600 3:2:600 2:1:800 0:1:500 3:1:100)
	assert_contains "$output" "Rank 1 is the slow one: node n1, GPU gpu1, NIC ionic_1."
	[[ $output =~ \ 0\ +-\ +500\ +600\ +0$'\n' ]]
	summarise --json < <(made_up 3 0:1:400 1:2:400 2:0:400 0:2:400 1:0:400 2:1:400)
	assert_json '[.slow_rank, .ranks[0].waited_usec]' '[null,[0,400,400]]'
	summarise < <(made_up 2 0:1:100)
	assert_contains "$output" "No rank stands out"
}

@test "the summary follows waits through a neighbour, as in a combine on 8 nodes of 8" {
	local rank waits=()
	for rank in {0..63}; do
		if ((rank / 8 != 2)); then
			waits+=("$rank:$((16 + rank % 8)):600")
		elif ((rank != 21)); then
			waits+=("$rank:21:600")
		fi
	done
	summarise --json < <(made_up 64 "${waits[@]}")
	assert_json '.slow_rank | [.rank, .waited_for_usec]' '[21,600]'
}

@test "the summary of a large job shows the ranks that were waited for" {
	mapfile -t waits < <(printf '%s:11:900\n' {0..10})
	summarise < <(made_up 12 "${waits[@]}")
	assert_contains "$output" "for 11"
	assert_contains "$output" "Rank 11 is the slow one"
}

@test "the summary pairs begins and ends, and counts the rest" {
	summarise --json <<-'END'
		{"ph":"E","name":"a","tid":1,"ts":0} {"ph":"B","name":"a","tid":1,"ts":1}
		{"ph":"B","name":"a","tid":2,"ts":2} {"ph":"E","tid":1,"ts":11} {"ph":"i","name":"b","ts":3}
		{"ph":"b","name":"c","id":7,"ts":4} {"ph":"e","name":"c","id":7,"ts":8} {"ph":"C"}
	END
	assert_json '[.unpaired, .events, [.phases[] | [.name, .spans, .instants, .mean_usec]]]' \
		'[2,5,[["a",1,0,10],["b",0,1,null],["c",1,0,4]]]'
}

@test "a file's text stays text" {
	summarise < <(
		rank_event 0 2
		rank_event 1 2 $'evil\033[2J\n'
		echo '{"ph":"X","cat":"wait","name":"\u001b]0;x\u0007\u009b%n","pid":1,"ts":0,"dur":9,"args":{"peer":1}}'
	)
	assert_status 0
	assert_contains "$output" "node evil?[2J ,"
	assert_contains "$output" "?]0;x?"
	[[ $output != *[$'\033\007']* && $output != *$'\xc2\x9b'* ]]
}

@test "what is no trace is refused, with the place and the cause" {
	refused '' 'this is no trace'
	refused '{"a": 1}' 'it has no traceEvents'
	refused '{"traceEvents": 3}' 'at byte 16: traceEvents is not a list'
	refused '{"traceEvents": [{"ph": "i", "ts": 1}, {"ph"' 'cut short'
	refused '[] []' 'something follows'
	refused '[3]' 'not an object'
	refused $'[\033[2J]' 'invalid token'
	refused '[{}]' 'no ph'
	refused '[{"ph": "X", "ts": 1, "dur": -1}]' 'negative or too large'
	refused '[{"ph": "X", "ts": 1e300, "dur": 1}]' 'negative or too large'
	refused '[{"ph": "X", "cat": "wait", "ts": 1, "dur": 1, "args": {"peer": 1024}}]' 'peer of 0 to 1023'
	refused "[$(rank_event 0 1), $(rank_event 0 1 | jq '.pid = 5')]" 'two processes are rank 0'
	refused "[$(rank_event 1024 1)]" 'rank of 0 to 1023'
	refused "$(jq -nc '[range(1025) | {ph: "i", ts: 0, pid: .}]')" 'more than 1024 processes'
	refused "$(jq -nc '[range(2049) | {ph: "i", ts: 0, name: "\(.)"}]')" 'more than 2048 phases'
	refused "$(jq -nc '[{name: ("x" * 2000000)}]')" 'larger than 1 MiB'
	refused "$(jq -nr '"[" * 5000')" 'depth'
	for path in missing . /dev/zero; do
		run "$MORI" trace --summary $path
		assert_status 2
		assert_contains "$output" "mori: $path: "
	done
}

@test "a file larger than the reader's window is read whole, from a pipe too" {
	run "$MORI" trace --json --summary <(jq -nc '[range(50000) | {ph: "X", name: ("x" * 90), ts: ., dur: 2}]')
	assert_json '[.events, .usec]' '[100000,50001]'
}

@test "bench-ep measures what split calls hide behind a delay" {
	for launch in processes threads 'processes --world-size 4 --gpu-per-node 2'; do
		# shellcheck disable=SC2086 # several words
		run --separate-stderr "$MORI" bench-ep "${small[@]}" --cmd overlap --launch $launch --iters 3 --json
		assert_status 0
		assert_json '[.verified, (.overlap[] | .usec > 0 and .delay_after_usec > .usec / 2 and
			((([.delay_after_usec, 2 * .usec] | min) - .delay_between_usec) / .usec - .hidden_fraction | fabs) < 1e-4)]' \
			'[true,true,true]'
	done
}

@test "the whole-layer example matches its reference" {
	run "$MORI_BUILD/tests/layer"
	assert_status 0
	assert_contains "$output" Verified
}
