# A soak over real verbs, on three guests.
# shellcheck disable=SC2154,SC2016 # bats sets stderr; guests expand their own variables
load ../helpers
load lab

setup_file() { [[ -z ${MORI_TEST_FULL:-} ]] || lab_start 3 2; }
teardown_file() { [[ -z ${MORI_TEST_FULL:-} ]] || lab_stop; }
setup() { only_in_full; }
teardown() { [[ -z ${MORI_TEST_FULL:-} ]] || lab_heal; }

start_soak() {
	on node1 mori check --json --skip runtime --save "$LAB_SHARE/soak.json" "$@" \
		>"$BATS_TEST_TMPDIR/report" 2>"$BATS_TEST_TMPDIR/progress" </dev/null 3>&- &
	running=$!
	lab_wait 200 grep -q soaking "$BATS_TEST_TMPDIR/progress"
}

finish_soak() {
	status=0
	wait "$running" || status=$?
	output=$(<"$BATS_TEST_TMPDIR/report")
	stderr=$(<"$BATS_TEST_TMPDIR/progress")
}

@test "the rail that flapped half way is named with its time, and is loaded again" {
	start_soak node2 --soak 60
	sleep 20
	lab_link_down node2 1
	sleep 12
	on node2 ip -n switch link set p1 up </dev/null
	finish_soak
	assert_status 1
	assert_blamed node2/rxe1
	assert_finding soak.flaps fail node2/rxe1 'it counted 1 link flap, after'
	assert_finding soak.flaps pass node2/rxe0
	assert_contains "$stderr" 'node2 rxe1: it counted 1 link flap'
	output=$(<"$LAB_SHARE/soak.json")
	assert_json '.nodes[1].soak.devices[1].events.flaps.first | . > 15 and . < 40' true
	assert_json '[.nodes[].soak.devices[1] | (.events.broke.last // 0) < 55] | all' true
}

@test "three healthy nodes are all loaded, and raise no alarm" {
	start_soak node2 node3 --soak 10
	finish_soak
	assert_status 0
	assert_json '[.findings[] | select(.rule == "soak.load") | .message] | [length, unique]' '[3,["2 NICs and 0 GPUs were loaded for 10 s"]]'
	assert_json '[.findings[] | select(.rule | startswith("soak")) | .status] | unique - ["info"]' '["pass"]'
}

@test "a node that dies in a soak is lost, and no NIC is blamed" {
	start_soak node2 --soak 30
	sleep 4
	on node2 pkill -KILL -x mori </dev/null
	finish_soak
	assert_status 2
	assert_blamed
	assert_finding soak.load unknown '' 'the soak ended after'
}

@test "Ctrl-C gives the report so far, also where ssh goes through a ControlMaster" {
	run --separate-stderr on node1 bash -c 'ssh -fNMS /run/master node2 </dev/null &>/dev/null
		mkdir -p /root/.ssh; echo "ControlPath /run/master" >/root/.ssh/config
		env --default-signal setsid mori check --json node2 --soak 1h 2>/run/said &
		until grep -q soaking /run/said; do kill -0 $! || exit; sleep 0.2; done
		sleep 4; kill -INT -- -$!; wait $!; status=$?
		ssh -O exit node2; rm /root/.ssh/config; exit $status' </dev/null
	assert_status 2
	assert_json '[.findings[] | select(.status | IN("unknown", "fail")) | .rule] | unique' '["soak.load"]'
	assert_json '[.findings[] | select(.rule == "soak.flaps") | .status]' '["pass","pass","pass","pass"]'
}
