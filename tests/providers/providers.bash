# For bats files that run commands under the rig.
# shellcheck shell=bash disable=SC2154 # bats sets status and stderr

RIG=$TESTS/providers/run
export MORI_SOCKET_IFNAME=lo

# usage: [VENDOR=NAME] rig [OPTION...] -- COMMAND... -- the counters are then in $COUNTERS
rig() {
	COUNTERS=$BATS_TEST_TMPDIR/counters
	run --separate-stderr timeout 300 "$RIG" "${VENDOR:-mlx5}" --counters "$COUNTERS" "$@" 3>&-
	((status != 77)) || skip "${stderr#SKIP }"
}

# usage: assert_counters FILTER -- it holds for the list of all QPs
assert_counters() {
	jq -es "length > 0 and ($1)" "$COUNTERS" >/dev/null && return
	echo "expected of the counters: $1"
	head -n 20 "$COUNTERS"
	return 1
}

# The command succeeded, its bytes crossed the model, and the model refused nothing.
assert_clean() {
	assert_status 0
	refute_contains "stderr: $stderr" 'NIC model'
	assert_counters '(map(.bytes.all) | add) > 0 and all(.rejected == 0)'
}
