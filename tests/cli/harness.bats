#!/usr/bin/env bats
# The tests' own assertions and their count can fail.
# shellcheck disable=SC2034 # the assertions read output
# shellcheck disable=SC2089,SC2090 # $output holds JSON, and is never run
load ../helpers

# usage: tally LINE... -- of a suite named "some"
tally() {
	printf '%s\n' "$@" >"$BATS_TEST_TMPDIR/some.tap"
	run "$TESTS/tally" "$BATS_TEST_TMPDIR/some.tap"
}

setup() { unset MORI_TEST_MAY_SKIP; }

# usage: fails ASSERTION... -- leaves $output as it is
fails() { ! ("$@") >/dev/null 2>&1; }

@test "harness: no assertion holds for a program that printed nothing" {
	output=$'\n'
	fails assert_finding nic.port pass
	fails assert_blamed
	fails assert_json '.findings' ''
	fails refute_contains '' error
	output='{"findings": [{"rule": "nic.port", "status": "pass"}]}'
	assert_finding nic.port pass
	assert_blamed
}

@test "harness: a crash fails the test that ran it" {
	# shellcheck disable=SC2016
	fails run sh -c 'kill -SEGV $$'
	fails run --separate-stderr sh -c 'exit 134'
	run -1 false
}

@test "harness: the tally counts streams that keep their plans" {
	tally 1..2 'ok 1 a' 'ok 2 b # skip slow' '# a remark' 1..1 'ok - c' '1..0 # SKIP lab: no QEMU'
	assert_status 0
	[[ $output == 'Skipped in some: b # skip slow
Skipped in some: lab: no QEMU
2 passed, 0 failed, 2 skipped' ]]
}

@test "harness: the tally fails on 'not ok', a broken plan, a bail-out or no test" {
	tally 1..2 'ok 1 a' 'not ok 2 b'
	assert_status 1
	tally 1..2 'ok 1 a'
	assert_status 1
	assert_contains "$output" '1 planned tests did not report'
	tally 1..2 'ok 1 a' 1..1 'ok 1 b'
	assert_status 1
	tally 1..1 'ok 1 a' 'ok 2 b'
	assert_status 1
	tally 1..1 'ok 1 a' 'Bail out! It ended with status 1'
	assert_status 1
	tally '# nothing'
	assert_status 1
}

@test "harness: the tally fails on a skipped suite that is needed" {
	MORI_TEST_MAY_SKIP=gpu tally 1..1 'ok 1 a' '1..0 # SKIP lab: no QEMU'
	assert_status 1
	assert_contains "$output" 'skipped lab: no QEMU'
	MORI_TEST_MAY_SKIP=gpu tally 1..1 'ok 1 a # skip needs root'
	assert_status 1
	MORI_TEST_MAY_SKIP=gpu,some tally 1..1 'ok 1 a # skip there is no GPU'
	assert_status 0
}

@test "harness: CTest is told of a failure, whether the TAP or the status shows it, and of a skip" {
	record() { run "-$1" "$TESTS/record" "$BATS_TEST_TMPDIR/some.test.tap" sh -c "$2"; }
	record 0 'echo 1..2; echo ok; echo "ok # skip slow"'
	record 1 'echo 1..1; echo not ok'
	record 1 'echo 1..2; echo ok'
	record 1 'echo 1..1; echo "ok # skip slow"; exit 3'
	record 1 true
	MORI_TEST_MAY_SKIP=gpu record 77 'echo 1..1; echo "ok # skip slow"'
	MORI_TEST_MAY_SKIP=gpu run -1 "$TESTS/tally" "$BATS_TEST_TMPDIR"
	assert_contains "$output" 'some: it is needed here, and no test ran'
}
