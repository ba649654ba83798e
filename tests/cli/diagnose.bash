# Helpers for the tests of diagnose and of the rules that it shares with check.
# shellcheck shell=bash disable=SC2154 # bats sets output
load ../helpers
load ../nodes/nodes

unset "${!MORI_ENABLE_@}" "${!MORI_DISABLE_@}" "${!MORI_SHMEM_@}" MORI_SOCKET_IFNAME
unset {ROCR,HIP,CUDA}_VISIBLE_DEVICES

# The rules that read the node itself. The vendors' tools are slow to start, and have their own tests.
NODE_RULES=nic,pcie,gpu,host,kernel,runtime.log,fabric.baseline

# usage: diagnose [OPTION...] -- judges $NODE, leaving the JSON in $output
diagnose() {
	run --separate-stderr "$MORI" diagnose --root "$NODE" --json --only "$NODE_RULES" "$@"
}

# usage: machine VENDOR [VARIANT...] -- describes a machine that has no vendor tool
machine() {
	describe "$@"
	rm -f "$NODE"/tools/{nicctl,niccli,mlxconfig}
}

# usage: fires RULE STATUS [DEVICE [PART]] -- and whatever warns or fails says what to do
fires() {
	assert_finding "$@"
	assert_json '[.findings[] | select((.status | IN("warn", "fail")) and (.fix // "") == "")]' '[]'
}

# usage: quiet RULE -- it was judged, and only passed
quiet() {
	assert_json "[.findings[] | select(.rule == \"$1\").status] | unique" '["pass"]'
}

# usage: assert_alarms [RULE:DEVICE...] -- exactly these warn or fail; DEVICE is empty for the node
assert_alarms() {
	assert_json '[.findings[] | select(.status | IN("warn", "fail"))
		| "\(.rule):\(.device // "")"] | sort | join(" ")' "$*"
}

# usage: assert_cause RULE CAUSE -- every alarm of RULE is put down to CAUSE
assert_cause() {
	assert_json "[.findings[] | select(.rule == \"$1\" and (.status | IN(\"warn\", \"fail\"))).cause]
		| unique" "[\"$2\"]"
}

# usage: judge_edited JQ_FILTER [OPTION...] -- judges a snapshot of $NODE after editing its node,
# for what only verbs, netlink or ethtool can tell
judge_edited() {
	local saved=$BATS_TEST_TMPDIR/saved.json
	diagnose --save "$saved"
	jq ".nodes[0] |= ($1)" "$saved" >"$saved.edited"
	run --separate-stderr "$MORI" diagnose --from "$saved.edited" --json --only "$NODE_RULES" "${@:2}"
}

# usage: counter NAME FILE VALUE -- FILE is under the NIC's port
counter() { put "$(nic_path "$1")/ports/1/$2" "$3"; }

# usage: profile LINE...
profile() { put etc/mori/mori.conf "$@"; }

# usage: silent RULE -- it had nothing to say
silent() {
	assert_json "[.findings[] | select(.rule == \"$1\")]" '[]'
}
