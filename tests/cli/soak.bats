# check --soak on this machine. tests/unit/sampler.c has the sensors, and tests/lab the real flap.
# shellcheck disable=SC2016,SC2154 # jq has variables of its own; bats sets stderr
load ../helpers
load listener
load stand_ins

SOAK=("$MORI" check --transport tcp --only soak --json)
soak() { run --separate-stderr "${SOAK[@]}" "$@"; }

setup_file() { "${SOAK[@]}" --save "$BATS_FILE_TMPDIR/plain.json" >/dev/null; }

# usage: judge JQ_EDIT -- two nodes soaked for an hour, each with two NICs and two GPUs
judge() {
	jq 'def on($node; $name): .nodes[$node].soak.devices[] | select(.name == $name);
		def seen($amount): {first: 1805, last: 1805, amount: $amount, detail: "so it was"};
		.settings.tcp = false | .nodes[0] as $node | .nodes = [range(2) as $i | $node | .name = "n\($i)" | .id = .name
		| .soak = {start: 36000, wanted: 3600, seconds: 3600.4, devices: [
			(("nic0", "nic1") | {name: ., partner: ., partner_node: "n\(1 - $i)", rate: 380}),
			(("gpu0", "gpu1") | {name: ., gpu: true, rate: 3900})]
			| map(. + {intervals: 3590, counted: true, celsius: 70})}] | '"$1" \
		"$BATS_FILE_TMPDIR/plain.json" >"$BATS_TEST_TMPDIR/edited.json"
	soak --from "$BATS_TEST_TMPDIR/edited.json"
}

assert_named() {
	assert_json '[.findings[] | select(.status | IN("warn", "fail", "unknown")) | "\(.status) \(.rule) \(.node)/\(.device)"] | join(", ")' "$1"
}

@test "a soak loads the rail and the GPUs, and its facts fit the schema" {
	with_stand_in_gpus
	STAND_IN_DEVICES=2 soak --soak 4 --save "$BATS_TEST_TMPDIR/run.json"
	assert_status 0
	assert_finding soak.load pass '' '1 NIC and 2 GPUs were loaded for 4 s'
	assert_json '[.findings[] | select(.rule == "soak.data") | .status]' '["pass","pass","pass"]'
	assert_finding soak.heat unknown 0000:a0:00.0
	"$TESTS/schema" "$BATS_TEST_TMPDIR/run.json"
}

@test "a GPU that changes bytes is named at once and in the report" {
	with_stand_in_gpus
	STAND_IN_DEVICES=2 STAND_IN_SPOIL=mori_k_pattern_copy soak --soak 4
	assert_status 1
	assert_blamed "$(hostname)/0000:a1:00.0"
	assert_contains "$stderr" '0000:a1:00.0: in a copy'
}

# usage: start_soak COMMAND... -- in a process group of its own, which is $job
start_soak() {
	rm -f "$BATS_TEST_TMPDIR/log"
	env --default-signal setsid "$@" >"$BATS_TEST_TMPDIR/report" 2>"$BATS_TEST_TMPDIR/log" 3>&- &
	job=$!
	timeout 60 sh -c 'until grep -qs soaking "$0"; do sleep 0.05; done' "$BATS_TEST_TMPDIR/log"
}

finish_soak() {
	status=0
	wait "$job" || status=$?
	output=$(<"$BATS_TEST_TMPDIR/report")
}

@test "Ctrl-C to the whole process group gives the report so far, and no pass" {
	with_stand_in_gpus
	for signal in INT TERM; do
		STAND_IN_DEVICES=1 start_soak "${SOAK[@]}" --soak 1h --remote-exec env localhost
		sleep 0.5
		kill -$signal -- "-$job"
		finish_soak
		assert_status 2
		assert_json '[.findings[] | select(.rule == "soak.load" and .device == null) | .message | test("ended after [0-9]+ s of 1 h")]' '[true,true]'
		assert_json '[.findings[] | select(.status == "fail")]' '[]'
		assert_json '[.findings[] | select(.rule == "soak.flaps") | .status]' '["pass","pass"]'
	done
}

@test "a GPU reset, which aborts whatever has opened a GPU, fails the node and leaves the report" {
	only_in_full
	with_stand_in_gpus
	STAND_IN_RESET=$BATS_TEST_TMPDIR/reset start_soak "${SOAK[@]}" --soak 60
	sleep 3
	touch "$BATS_TEST_TMPDIR/reset"
	finish_soak
	assert_status 1
	assert_finding soak.data fail '' 's of load: HW Exception by GPU node-2'
}

@test "a lost terminal ends the soak and saves it, except under nohup" {
	only_in_full
	start_soak "${SOAK[@]}" --soak 60 --save "$BATS_TEST_TMPDIR/run.json"
	kill -HUP -- "-$job"
	finish_soak
	assert_status 2
	[[ -s $BATS_TEST_TMPDIR/run.json ]]
	start_soak nohup "${SOAK[@]}" --soak 2
	kill -HUP -- "-$job"
	finish_soak
	assert_status 0
}

@test "a NIC whose partner node is lost was not loaded for the whole time" {
	only_in_full
	with_peer
	start_soak "${SOAK[@]}" --soak 6 "$PEER"
	sleep 3
	kill -KILL "$listener"
	finish_soak
	assert_status 2
	assert_finding soak.load unknown '' 'its partner node was lost after'
	assert_json '[.findings[] | select(.rule == "soak.load") | .status] | unique' '["unknown"]'
}

@test "a GPU whose process was ended by hand was not loaded for the whole time" {
	only_in_full
	with_stand_in_gpus
	with_peer
	start_soak "${SOAK[@]}" --soak 8 "$PEER"
	sleep 5
	pkill -TERM -P "$listener"
	finish_soak
	assert_status 2
	assert_finding soak.load unknown 0000:a0:00.0 'the process that loaded it was sent signal 15'
}

@test "a launcher's signal to all ranks gives the report so far, and loses no node" {
	only_in_full
	export SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=localhost
	SLURM_PROCID=1 MORI_NODE_ID=second "${SOAK[@]}" --soak 60 3>&- &
	follower=$!
	SLURM_PROCID=0 start_soak "${SOAK[@]}" --soak 60
	sleep 1.5
	kill -TERM $follower "$job"
	finish_soak
	wait $follower
	assert_status 2
	assert_json '[.findings[] | select(.rule == "soak.load") | .message | test("ended after")]' '[true,true]'
	refute_contains "$output" 'was lost'
}

# The kB of process $1 and of its agent.
anonymous_memory() { for pid in "$1" $(pgrep -P "$1"); do cat "/proc/$pid/status"; done | awk '/RssAnon/ { sum += $2 } END { print sum }'; }

@test "memory does not grow with the duration" {
	only_in_full
	with_stand_in_gpus
	STAND_IN_DEVICES=1 STAND_IN_SPOIL=mori_k_pattern_copy "${SOAK[@]}" --soak 70 >/dev/null 2>"$BATS_TEST_TMPDIR/log" 3>&- &
	sleep 15
	early=$(anonymous_memory $!)
	sleep 50
	late=$(anonymous_memory $!)
	wait $! || true
	echo "$early kB, and then $late kB"
	((late <= early + 32))
	assert_contains "$(<"$BATS_TEST_TMPDIR/log")" 'of 1 min 10 s soaked, 1 event so far'
}

@test "a duration that is none is refused" {
	for duration in '' 0 0.5 -5 5x 1e3 0x10 10ms 5m1h 1h5 8d nan '1 h'; do
		soak --soak "$duration"
		assert_status 64
		assert_contains "$stderr" 'such as 90s, 10m or 2h'
	done
	soak --soak 10m --passive
	assert_contains "$stderr" 'does not go with --passive'
}

@test "a quiet hour passes, with the few errors that healthy parts have" {
	judge 'on(0; "nic0").events = {retransmits: seen(20000), link_errors: seen(3)}
		| on(1; "gpu1").events = {corrected: seen(7), pcie_replays: seen(12), power_capped: seen(1)}'
	assert_status 0
	assert_named ''
	assert_finding soak.load pass '' '2 NICs and 2 GPUs were loaded for 1 h'
}

@test "what all healthy devices have takes one line, whatever the figures" {
	judge 'on(0, 1; "nic0").events.retransmits = seen(3) | on(0, 1; "nic1").events.retransmits = seen(9)
		| on(0; "gpu0").events.power_capped = seen(1) | on(1; "gpu1").events.power_capped = (seen(1) | .first = 4)'
	assert_json '[.findings[] | select(.status == "info") | .message] | [length, (unique | length)]' '[6,2]'
}

@test "a flap is named with its time, and the other end of the rail is not" {
	judge 'on(1; "nic1").events = {flaps: seen(1), broke: seen(1)}
		| on(0; "nic1") |= (.events = {broke: seen(1), retransmits: seen(1e6)} | .rate = 100)'
	assert_named 'fail soak.flaps n1/nic1'
	assert_finding soak.flaps fail n1/nic1 'it counted 1 link flap, after 30 min 5 s (10:30:05 UTC)'
}

@test "a rail that breaks without a flap names both ends" {
	judge 'on(0, 1; "nic0").events.broke = (seen(2) | .last = 3000)'
	assert_named 'fail soak.flaps n0/nic0, fail soak.flaps n1/nic0'
	assert_finding soak.flaps fail n0/nic0 '(2 times), first after 30 min 5 s (10:30:05 UTC) and last after 50 min'
}

@test "each kind of event has its rule and its weight" {
	while read -r device kind amount expected; do
		judge "on(1; \"$device\").events.$kind = seen($amount)"
		assert_named "$expected n1/$device"
		assert_json '[.findings[] | select(.status | IN("warn", "fail")) | .fix | length > 20]' '[true]'
	done <<-END
		nic0 wrong 1 fail soak.data
		nic0 slow 0.5 warn soak.speed
		nic0 link_speed 200 fail soak.speed
		nic0 hot 2 warn soak.heat
		nic0 dim 1 warn soak.errors
		nic0 bit_errors 1e-4 warn soak.errors
		nic0 link_errors 9 warn soak.errors
		nic0 fec_uncorrectable 500 fail soak.errors
		nic0 retransmits 1e6 warn soak.errors
		gpu0 failed 1 fail soak.data
		gpu0 xgmi 0.1 fail soak.speed
		gpu0 throttled 0.4 warn soak.heat
		gpu0 uncorrectable 1 fail soak.errors
		gpu0 deferred 1 warn soak.errors
		gpu0 corrected 5000 warn soak.errors
	END
}

@test "a GPU that slowed because it was hot has that as its cause" {
	judge 'on(0; "gpu1").events = {slow: seen(0.3), throttled: seen(0.5)}'
	assert_json '[.findings[] | select(.status == "warn") | [.rule, .cause]]' '[["soak.heat",null],["soak.speed","soak.heat"]]'
}

@test "a device that is slow from the start is held against its siblings" {
	judge 'on(0; "gpu1").rate = 2000 | on(1; "nic0").rate = 190'
	assert_named 'warn soak.speed n0/gpu1, warn soak.speed n1/nic0'
}

@test "a node that is slow as a whole is held against the others, unless its GPUs are of another kind" {
	judge 'on(1; "gpu0", "gpu1").rate = 2000'
	assert_named 'warn soak.speed n1/gpu0, warn soak.speed n1/gpu1'
	assert_finding soak.speed pass n0/gpu0 'averaged 3900 GB/s'
	judge 'on(1; "gpu0", "gpu1").rate = 2000 | .nodes[1].gpus = [{pci: ("gpu0", "gpu1"), partitioning: "DPX"}]'
	assert_named ''
}

@test "a NIC that wrote to itself has proved nothing about its cable" {
	judge 'on(0; "nic1").partner_node = "n0"'
	assert_status 0
	assert_named 'unknown soak.errors n0/nic1'
}

@test "what got no load, or was not read, is no pass" {
	judge 'on(0; "nic1") |= {name, idle: "it has no working rail"} | on(1; "gpu0") |= del(.counted, .celsius)'
	assert_status 2
	assert_named 'unknown soak.load n0/nic1, unknown soak.heat n0/nic1, unknown soak.heat n1/gpu0, unknown soak.errors n0/nic1, unknown soak.errors n1/gpu0'
	judge 'on(0; "gpu0").seconds_without_temperature = 400 | on(0; "gpu1").seconds_without_temperature = 3'
	assert_named 'unknown soak.heat n0/gpu0'
	judge '.nodes[1].soak = {skipped: "a GPU is in use"}'
	assert_status 2
	assert_finding soak.load unknown '' 'a GPU is in use'
}
