#!/usr/bin/env bats
# The logs of jobs. tests/logs has the cases, and tests/unit/job_log.c the ways to frame them.
# shellcheck disable=SC2154 # bats sets output and stderr
load diagnose

NO_MEMORY="misc/ibvwrap.cc:278 NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory"

setup_file() {
	machine mlx5 mgmt
	export SNAPSHOT=$BATS_FILE_TMPDIR/node.json
	"$MORI" diagnose --root "$NODE" --save "$SNAPSHOT" >/dev/null
}

# usage: job LINE... -- judges them beside the healthy node, after the jq filter $EDIT on its facts
job() {
	jq ".nodes[0] |= (${EDIT:-.})" "$SNAPSHOT" >"$BATS_TEST_TMPDIR/node.json"
	run --separate-stderr "$MORI" diagnose --from "$BATS_TEST_TMPDIR/node.json" --only "$NODE_RULES" \
		--format "${FORMAT:-json}" --log - < <(printf '%s\n' "$@")
}

# usage: completion HOST STATUS NIC PEER
completion() {
	echo "$1:7:9 [0] net_ib.cc:2244 NCCL WARN NET/IB: Got completion from peer $4<4000> with" \
		"status=$2 opcode=0 len=0 vendor err 129 (Send) hca $3"
}

explanation() { jq -r '[.findings[] | select(.rule == "runtime.log")][0] | .message, .fix' <<<"$output"; }

@test "each kind of fault is explained in each library's wording, and working jobs raise no alarm" {
	"$TESTS/logs/judge" "$MORI" "$SNAPSHOT" "$TESTS/logs/kinds.txt"
}

@test "logs after public reports get the cause that the report found" {
	"$TESTS/logs/judge" "$MORI" "$SNAPSHOT" "$TESTS/logs/reports.txt"
}

@test "of many ranks' errors, the first cause leads with its host and NIC, and the rest are folded" {
	local errors=()
	for n in {1..20}; do
		errors+=("$(completion "gpu$n" 12 "mlx5_$((n % 4))" 192.0.2.99)" "$(completion "gpu$n" 5 mlx5_0 192.0.2.99)")
	done
	job "${errors[@]}"
	fires runtime.log fail mlx5_1 "first on gpu1 mlx5_1: packets went unanswered"
	fires runtime.log fail mlx5_0 "20 times, on 20 hosts, on 4 NICs, always with that peer"
	FORMAT=text job "${errors[@]}"
	[[ $(grep -c ' seen ' <<<"$output") == 1 ]]
	refute_contains "$output" "without the NICs that failed"

	job "${errors[@]}" "$(completion gpu99 4 mlx5_6 192.0.2.1)"
	assert_alarms runtime.log:mlx5_6
	fires runtime.log fail mlx5_6 "on gpu99: a NIC could not reach the job's memory"
	fires runtime.log fail mlx5_6 "follow from it: retries that ran out (20), flushed requests (20)"
}

@test "an error does not follow from a later one of its own host, and logs count in their order" {
	diagnose --log <(completion gpu1 12 mlx5_1 192.0.2.9) --log <(completion gpu1 4 mlx5_2 192.0.2.9)
	assert_json '[.findings[] | select(.rule == "runtime.log").device]' '["mlx5_1","mlx5_2"]'
	diagnose --log <(completion gpu1 4 mlx5_2 192.0.2.9) --log <(completion gpu1 12 mlx5_1 192.0.2.9)
	assert_alarms runtime.log:mlx5_2
}

@test "the node's facts pick one of several causes, and a healthy node clears nothing" {
	job "node1:7:9 [0] $NO_MEMORY"
	assert_status 1
	assert_contains "$(explanation)" "usually the memlock limit; otherwise"
	EDIT='.host.memlock = 65536 | .host.ipc_lock = false'
	job "node1:7:9 [0] $NO_MEMORY"
	assert_contains "$(explanation)" "reason is on node1 (host.memlock): locked memory is limited to 64 KiB"
	assert_contains "$(explanation)" "limits.conf"
	refute_contains "$(explanation)" "otherwise"
	job "gpu9:7:9 [0] $NO_MEMORY"
	assert_contains "$(explanation)" "if that host is set up alike"
}

@test "a port that is down here explains only this host's error on that NIC" {
	EDIT='(.nics[] | select(.name == "mlx5_1")).state = "DOWN"'
	job "$(completion node1 12 mlx5_1 192.0.2.9)"
	assert_contains "$(explanation)" "reason is on node1 (nic.port)"
	job "$(completion node1 12 mlx5_2 192.0.2.9)"
	refute_contains "$(explanation)" "likely reason"
	job "$(completion gpu9 12 mlx5_1 192.0.2.9)"
	fires runtime.log fail mlx5_1
	refute_contains "$(explanation)" "likely reason"
}

@test "among several snapshots, the one of the log's host is asked" {
	jq '.nodes[0] |= (.name = "gpu9" | .hostname = "gpu9" | .id = "9" | (.nics[] | select(.name == "mlx5_1")).state = "DOWN")' \
		"$SNAPSHOT" >"$BATS_TEST_TMPDIR/gpu9.json"
	run --separate-stderr "$MORI" diagnose --from "$SNAPSHOT" --from "$BATS_TEST_TMPDIR/gpu9.json" \
		--json --skip nic.address --log <(completion gpu9.example 12 mlx5_1 192.0.2.9)
	assert_contains "$(explanation)" "reason is on gpu9 (nic.port)"
}

@test "a job's error on a NIC that is incidental here still fails, and a provider's warning does not" {
	job "$(completion gpu9 12 mlx5_8 192.0.2.9)"
	fires runtime.log fail mlx5_8
	job "libibverbs: Warning: Driver mlx5 does not support the kernel ABI of 4 (supports 1 to 1) for device /sys/class/infiniband/mlx5_8"
	assert_alarms
}

@test "a machine without NICs cannot tell that a fabric's provider is unneeded" {
	EDIT='.nics = []'
	job "libibverbs: Warning: couldn't load driver 'libionic-rdmav34.so': no such file"
	fires runtime.log warn "" "ionic"
	job "libibverbs: Warning: couldn't load driver 'libvmw_pvrdma-rdmav34.so': no such file"
	fires runtime.log info
}

@test "this runtime's own errors are known" {
	local causes=("never reached the rendezvous" "could not connect")
	for rank in 0 1; do
		MASTER_ADDR=127.0.0.1 MASTER_PORT=$((21000 + $$ % 5000)) WORLD_SIZE=2 RANK=$rank \
			"$MORI" bench-ep --device cpu --max-tokens 4 --timeout 0.2 &>"$BATS_TEST_TMPDIR/log" || true
		diagnose --log "$BATS_TEST_TMPDIR/log"
		fires runtime.log fail "" "${causes[rank]}"
		fires runtime.log fail "" "with MORI_SOCKET_IFNAME"
	done
}

@test "so are its refusals to start" {
	refusal() {
		env MASTER_ADDR=127.0.0.1 MASTER_PORT=21000 WORLD_SIZE=2 RANK=1 "$@" "$MORI" bench-ep --device cpu \
			--max-tokens 4 --timeout 0.2 &>"$BATS_TEST_TMPDIR/log" || true
		job "$(<"$BATS_TEST_TMPDIR/log")"
	}
	refusal MORI_BOOTSTRAP_PORT=0
	fires runtime.log fail "" "a value that the library refuses"
	refusal LOCAL_WORLD_SIZE=1 LOCAL_RANK=0
	fires runtime.log fail "" "nothing tells this job from others"
}

@test "a job that died of an unknown error does not pass, and an unknown complaint is quoted" {
	job "ValueError: no such model" "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:"
	fires runtime.log unknown "" "read the first traceback"
	job "gpu9:7:9 [0] init.cc:90 NCCL WARN a new complaint" "ncclInternalError: Internal check failed."
	fires runtime.log fail "" 'does not know is: "a new complaint"'
	job "Epoch 1 loss: 0.4"
	quiet runtime.log
}

@test "a snapshot keeps a job's events, and release 0.1's are still judged" {
	diagnose --log <(completion gpu9 13 mlx5_3 192.0.2.9) --save "$BATS_TEST_TMPDIR/saved.json"
	local live
	live=$(explanation)
	run --separate-stderr "$MORI" diagnose --from "$BATS_TEST_TMPDIR/saved.json" --json
	assert_contains "$(explanation)" "$live"
	for id in job-retries:fail job-region-memory:fail job-region:fail job-heap:fail verbs-abi:fail \
		verbs-memlock:fail verbs-provider:warn job-queue-full:warn job-notify:warn; do
		jq ".nodes[0].log = {given: true, lines: 1, events: [{id: \"${id%:*}\", device: null, count: 1, line: \"x\"}]}" \
			"$SNAPSHOT" >"$BATS_TEST_TMPDIR/old.json"
		run --separate-stderr "$MORI" diagnose --from "$BATS_TEST_TMPDIR/old.json" --json --only kernel,runtime.log
		fires runtime.log "${id#*:}"
		quiet kernel.log
	done
}

# shellcheck disable=SC2016,SC1003 # the text must stay as it is
@test "a job's text stays text in every format" {
	local text='<script>"$(id)`id`%n{gid}\'$'\033]0;x\007\377'
	for FORMAT in text json html prometheus line; do
		job "$(completion gpu9 12 "mlx5_3$text" "192.0.2.9$text")$text"
		assert_status 1
		[[ $FORMAT == html || $(LC_ALL=C tr -d ' -~\n' <<<"$output") == "" ]]
		[[ $output != *$'\033'* && $output != *$'\377'* ]]
		[[ $FORMAT != html || ($output == *'&#60;script&#62;'* && $output != *'<script>"'*) ]]
	done
	FORMAT=json job "$(completion gpu9 12 "mlx5_3$text" "192.0.2.9$text")$text"
	fires runtime.log fail mlx5_3 '`id`%n{gid}'
	refute_contains "$(jq -r '.findings[].fix' <<<"$output")" 'id`'
}

@test "a rare error is found in a flood of another" {
	diagnose --log <(
		yes "$(completion gpu1 5 mlx5_1 192.0.2.9)" | head -n 30000
		completion gpu7 13 mlx5_6 192.0.2.9
	)
	fires runtime.log fail mlx5_6 "on gpu7: the receiver was not ready"
	fires runtime.log fail mlx5_6 "flushed requests (30000)"
}
