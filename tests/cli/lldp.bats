#!/usr/bin/env bats
# Each NIC's switch port, from lldpd. Listening needs a kernel, so tests/lab/cabling.bats has it.
# shellcheck disable=SC2154,SC2016 # bats sets stderr; the variables are jq's
load cabling

switches() { run --separate-stderr "$MORI" check --root "$NODE" --json --only 'nic.switch_*' "$@"; }

@test "each vendor's NICs get their switch and port, and the facts are in the schema" {
	for prefix in ionic_ bnxt_re mlx5_; do
		machine "${prefix%_*}" mgmt
		lldpd_knows
		diagnose --save "$BATS_TEST_TMPDIR/$prefix.json"
		assert_alarms
		quiet nic.switch_port
		assert_finding nic.switch_port pass "${prefix}3" 'it is cabled to leaf3 Ethernet1/7'
	done
	"$TESTS/schema" "$BATS_TEST_TMPDIR/mlx5_.json"
}

@test "without lldpd, on a silent port, and in an old snapshot, it is not checked and no fault" {
	machine ionic
	lldpd_knows 'del(.[2])'
	switches --strict --skip nic.switch_pfc
	assert_status 0
	assert_finding nic.switch_port skip ionic_2 'lldpd knows no switch'
	rm "$NODE/run/lldpd.socket"
	for source in "--root=$NODE" "--from=$TESTS/release/0.1/bnxt/snapshot.json"; do
		run -0 "$MORI" check "$source" --strict --only 'nic.switch_*'
		assert_contains "${output#*Not checked}" 'LLDP was not read; run lldpd, or add --lldp'
	done
}

@test "InfiniBand has no LLDP, and a virtual function is not sick without it" {
	only_in_full
	machine mlx5 infiniband
	lldpd_knows
	switches
	assert_json .findings '[]'
	machine ionic pod
	lldpd_knows '[]'
	switches --strict
	assert_status 0
	assert_json '[.findings[].status] | unique' '["skip"]'
}

@test "an lldpctl that fails, prints garbage or hangs leaves the ports unknown" {
	only_in_full
	machine ionic
	lldpd_knows
	while IFS='|' read -r script reason; do
		put tools/lldpctl '#!/bin/sh' "$script"
		MORI_TOOL_TIMEOUT=5 switches --require nic.switch_port
		assert_status 2
		fires nic.switch_port unknown ionic_0 "$reason"
		fires nic.switch_pfc unknown ionic_0 "$reason"
	done <<-'END'
		echo unable to connect to socket; exit 1|unable to connect
		echo '{"lldp": [{'|not recognised
		exec sleep 60|did not answer within 0.5 s
	END
}

@test "firmware, hosts, this node and CDP are no switch, and two switches on a port are unknown" {
	machine ionic
	lldpd_knows 'def other: name = "other" | .chassis[0].id[0].value = "02:bb:00:00:00:01";
		. + [(.[0] | other | del(.chassis[0].capability) | .port[0].id[0].type = "mac"),
			(.[1] | other | .chassis[0].capability = [{type: "Bridge", enabled: false}, {type: "Station", enabled: true}]),
			(.[2] | other | name = "node1.example.net"),
			(.[3] | other | .chassis[0].id[0].value = "02:6d:00:00:03:01"),
			(.[4] | other | .via = "CDPv2"),
			(.[5] | other | del(.chassis[0].capability)),
			(.[6] | other)]'
	switches
	for n in 0 1 2 3 4 5; do assert_finding nic.switch_port pass ionic_$n "to leaf$n Ethernet1/7"; done
	fires nic.switch_port unknown ionic_6 'several switches'
}

@test "a switch without a name goes by its chassis, and a numbered port by its description" {
	machine ionic
	lldpd_knows 'del(.[0].chassis[0].name) | (.[1, 2] | name) = "sonic"
		| .[3].port = [{id: [{type: "local", value: "521"}], descr: [{value: "et-0/0/7"}]}]
		| .[4].port[0].id = [{type: "local", value: "Ethernet48"}]
		| (.[5] | name) = "a\u001b[2J$(reboot);`x`<b>\"" + "y" * 500'
	switches
	assert_finding nic.switch_port pass ionic_0 'to 02:aa:00:00:00:10 Ethernet1/7'
	assert_finding nic.switch_port pass ionic_1 'to sonic (02:aa:00:00:00:11) Ethernet1/7'
	assert_finding nic.switch_port pass ionic_3 'to leaf3 et-0/0/7 (id 521)'
	assert_finding nic.switch_port pass ionic_4 'to leaf4 Ethernet48'
	assert_json '.findings[5].message | test("^it is cabled to a__2J__reboot___x__b__y{42} Ethernet1/7$")' true
}

@test "each member of a bond has its own switch" {
	only_in_full
	machine bnxt bond
	lldpd_knows 'del(.[3])'
	switches
	assert_finding nic.switch_port pass bnxt_re_bond0 'leaf0 Ethernet1/7 for enp6s0, leaf1 Ethernet1/7 for enp6s0f1'
	fires nic.switch_port info bnxt_re_bond1 'no switch on one of'
}

@test "nic.switch_pfc: a switch port without PFC on RoCE's priority fails, on each vendor" {
	for prefix in ionic_ bnxt_re mlx5_; do
		machine "${prefix%_*}"
		lldpd_knows '.[1] |= pfc("08,10") | .[2] |= pfc("08,00") | .[3] |= pfc("88,48") | del(.[4]."unknown-tlvs")
			| .[5]."unknown-tlvs"[0]."unknown-tlv"[0] = {oui: "00,1B,21", subtype: "2", value: "06,06,00,00,80,00,20,08"}'
		judge_edited '.nics[:7][].qos = {trust: "dscp", pfc: "3", pause: "pfc", dscps: {"3": "26"},
			ambiguous_dscps: "none", ack_dscps: "none"}'
		assert_status 1
		assert_alarms nic.switch_pfc:"$prefix"{1,2,5}
		assert_finding nic.switch_pfc pass "${prefix}0"
		fires nic.switch_pfc fail "${prefix}1" 'PFC on priority 4, and RoCE is on priority 3'
		fires nic.switch_pfc fail "${prefix}2" 'PFC off'
		fires nic.switch_pfc info "${prefix}3" 'priority 3,6 and the NIC on 3'
		fires nic.switch_pfc skip "${prefix}4" 'does not advertise'
		fires nic.switch_pfc unknown "${prefix}7" 'the QoS is unknown'
	done
}

@test "--lldp takes 1 to 70 seconds, and a running node" {
	for options in --lldp=0 --lldp=71 '--lldp 500' --lldp=1m --lldp= "--lldp --root /" \
		"--lldp --from $TESTS/release/0.1/snapshot.json"; do
		for command in check diagnose; do
			# shellcheck disable=SC2086 # the options are words
			run --separate-stderr "$MORI" $command $options
			assert_status 64
			assert_contains "$stderr" "mori $command: --lldp "
		done
	done
}
