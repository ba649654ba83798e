# Loaded by every bats file: the binary under test, and assertions that explain a failure.
# shellcheck shell=bash disable=SC2154 # bats sets status and output
bats_require_minimum_version 1.5.0

TESTS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
MORI_BUILD=${MORI_BUILD:-$TESTS/../build}
MORI=${MORI:-$MORI_BUILD/mori}
export TESTS MORI_BUILD MORI

# The caller's own settings would change what the tests see.
unset "${!MORI_RDMA_@}" "${!MORI_IO_@}" "${!MORI_IB_@}" "${!NCCL_@}" MORI_TOKEN MORI_QOS_CONFIG
unset SSH_USER GLOO_SOCKET_IFNAME

# bats's run keeps any status for the test to look at. A crash fails the test, whatever it looks at.
eval "unjudged_$(declare -f run)"
run() {
	unjudged_run "$@" || return
	[[ $status != @(132|134|135|136|139) ]] && return
	printf 'crashed with status %s: %s\n%s\n%s\n' "$status" "$*" "$output" "${stderr:-}"
	return 1
}

only_in_full() { [[ ${MORI_TEST_FULL:-} ]] || skip 'slow: run with --full'; }

assert_status() {
	[[ $status == "$1" ]] && return
	printf 'expected status %s, got %s\n%s\n%s\n' "$1" "$status" "$output" "${stderr:-}"
	return 1
}

# usage: assert_contains TEXT PART
assert_contains() {
	[[ $1 == *"$2"* ]] && return
	printf 'expected to find: %s\nin: %s\n' "$2" "$1"
	return 1
}

# usage: refute_contains TEXT PART -- no TEXT at all proves nothing, and fails too
refute_contains() {
	[[ $1 && $1 != *"$2"* ]] && return
	printf 'did not expect: %s\nin: %s\n' "$2" "$1"
	return 1
}

# usage: assert_json FILTER EXPECTED -- compares jq's compact, raw result on $output
assert_json() {
	local got=
	# jq 1.6 succeeds on no input.
	[[ $output == *[![:space:]]* ]] && got=$(jq -cr "$1" <<<"$output") && [[ $got == "$2" ]] && return
	printf 'filter:   %s\nexpected: %s\ngot:      %s\n' "$1" "$2" "$got"
	jq -c '.findings[]? | select(.status | IN("warn", "fail", "unknown"))' <<<"$output"
	return 1
}

# usage: assert_finding RULE STATUS [DEVICE [PART OF MESSAGE OR FIX]]
assert_finding() {
	jq -en --arg rule "$1" --arg status "$2" --arg device "${3:-}" --arg part "${4:-}" '
		input | any(.findings[]; .rule == $rule and .status == $status
			and ($device == "" or .device == $device or "\(.node)/\(.device)" == $device)
			and ("\(.message) \(.fix)" | contains($part)))' <<<"$output" >/dev/null && return
	echo "expected finding: $*"
	jq -c --arg rule "$1" '.findings[] | select(.rule == $rule)' <<<"$output"
	return 1
}

# usage: assert_blamed [NODE/DEVICE...] -- exactly these devices have a failed finding
assert_blamed() {
	assert_json '[.findings[] | select(.status == "fail" and .device != null)
		| "\(.node)/\(.device)"] | unique | join(" ")' "$*"
}

free_port() {
	python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}
