#!/usr/bin/env bats
# shellcheck disable=SC2154 # bats sets stderr
load ../vendors

set_firmware() { put "$(nic_path "$1")/fw_ver" "$2"; }

@test "ionic firmware is good from 1.117.5-a-45, in either spelling, and only ever warns" {
	describe ionic
	versions=(1.117.5.a.45 1.117.5-a-100 1.125.0-a-1 1.117.1-a-63 1.117.5-a-9 1.110.0-a-79 N/A '')
	for i in {0..7}; do set_firmware "ionic_$i" "${versions[i]}"; done
	judge
	assert_status 0
	assert_json '[.findings[] | select(.rule == "firmware.version") | .status] | join(" ")' \
		"pass pass pass warn warn warn unknown unknown"
	assert_finding firmware.version warn ionic_3 "known to lack"
	assert_finding firmware.version warn ionic_3 "only GPU-driven RDMA (IBGDA) needs"
	assert_finding firmware.version warn ionic_4 "not verified"
}

@test "bnxt firmware is good on two branches, bad on two, and else unverified" {
	describe bnxt
	versions=(235.2.86.0 237.1.148.0 231.2.63.0 232.0.219.0 235.2.85.9 236.1.153.0 238.1.138.0 0.0.0.0)
	for i in {0..7}; do set_firmware "bnxt_re$i" "${versions[i]}"; done
	judge
	assert_json '[.findings[] | select(.rule == "firmware.version") | .status] | join(" ")' \
		"pass pass warn warn warn warn warn unknown"
	assert_finding firmware.version warn bnxt_re3 "known to lack"
	assert_finding firmware.version warn bnxt_re6 "not verified"
	assert_finding firmware.driver info bnxt_re0 "another release than firmware 235.2.86.0"

	put etc/mori/mori.conf "FIRMWARE_GOOD=238.1, 236.2"
	judge
	assert_finding firmware.version pass bnxt_re6
	assert_finding firmware.version warn bnxt_re5
}

@test "mlx5 has no minimum, and one late card with other firmware is the odd one out" {
	describe mlx5
	set_firmware mlx5_7 28.1.1
	judge
	assert_statuses firmware.version pass=8
	assert_statuses firmware.consistent pass=7 warn=1
	assert_finding firmware.consistent warn mlx5_7 "7 of its model on this node run 28.40.1702"
}

@test "two generations and the management ports may have firmware of their own" {
	for vendor in ionic bnxt mlx5; do
		describe $vendor generations mgmt
		judge
		assert_statuses firmware.consistent pass=8
		assert_no_complaint
	done
}

@test "a Broadcom library from another release than the driver warns" {
	describe bnxt
	put sys/module/bnxt_re/version 235.2.86.0
	judge
	assert_finding firmware.driver warn bnxt_re0 "driver 235.2.86.0 and library 237.1.137.0"
}

@test "the kernel's own drivers have the kernel's version" {
	describe bnxt inbox
	judge
	assert_finding firmware.driver pass bnxt_re0 "driver Linux $(<"$NODE/proc/sys/kernel/osrelease")"
}

# usage: fleet COUNT JQ_FILTER -- judges COUNT copies of $NODE, after the filter has edited them
fleet() {
	"$MORI" check --root "$NODE" --save "$BATS_TEST_TMPDIR/one" >/dev/null || true
	jq --argjson count "$1" '.nodes = [.nodes[0] | .name = "node\(range($count) + 1)"] | '"$2" \
		"$BATS_TEST_TMPDIR/one" >"$BATS_TEST_TMPDIR/all"
	run --separate-stderr "$MORI" check --from "$BATS_TEST_TMPDIR/all" --json \
		--only firmware.agreement,qos.agreement,dcqcn.agreement
}

@test "nodes that agree pass, and one node has nothing to agree with" {
	describe ionic
	fleet 2 .
	assert_json '[.findings[] | .status] | join(" ")' "pass pass pass"
	fleet 1 .
	assert_json '.findings' '[]'
}

@test "the odd ones among 64 nodes are named" {
	describe ionic
	fleet 64 '.nodes[39].nics[].qos.dscps = {"0": "0-23,25-47,49-63", "3": "24", "6": "48"}
		| .nodes[0].nics[].firmware = "1.117.5-a-82" | .nodes[5].nics[].driver_version = "25.08"
		| .nodes[7].nics[].dcqcn.cnp_dscp = 46 | .nodes[8].nics[].dcqcn.priorities = "none"
		| .nodes[9].nics[].dcqcn.tunables."ai-rate" = 5 | .nodes[10].nics[].qos.shares."3" = 50'
	assert_status 1
	assert_finding qos.agreement fail node40/null "it has DSCP 24 where the other 63 have 26"
	assert_finding qos.agreement warn node11/null "it has a RoCE share of 50% where the other 63 have 90%"
	assert_finding firmware.agreement warn node1/null "it has firmware 1.117.5-a-82 where the other 63"
	assert_finding firmware.agreement warn node6/null "it has driver 25.08"
	assert_finding dcqcn.agreement fail node8/null "it has CNP DSCP 46 where the other 62 have 48"
	assert_finding dcqcn.agreement fail node9/null "it has DCQCN off"
	assert_finding dcqcn.agreement warn node10/null "it has ai-rate 5"
	assert_json '[.findings[].node] | unique | length' 7
	assert_json .env.MORI_RDMA_TC 104
}

@test "nodes with another lossless priority do not agree" {
	describe ionic
	fleet 2 '.nodes[1].nics[].qos |= (.pfc = "5" | .dscps = {"0": "0-25,27-63", "5": "26"})'
	assert_finding qos.agreement fail node2/null "it has lossless priority 5 where node1 has 3"
}

@test "a node that could not be read, or is damaged in the snapshot, has not agreed" {
	describe ionic
	fleet 2 '.nodes[1].nics[].qos = {"unread": "no tool"}'
	assert_statuses qos.agreement unknown=1
	fleet 2 '.nodes[1].nics[].qos.pfc = "0-999"'
	run --separate-stderr "$MORI" check --from "$BATS_TEST_TMPDIR/all" --json --only qos.pfc
	assert_finding qos.pfc unknown node2/ionic_0 "damaged"
}
