# LLDP on three guests, with a real lldpd for each rail's leaf.
# shellcheck disable=SC2016 # a script is for the guest's shell
load ../helpers
load lab

setup_file() {
	[[ ${MORI_TEST_FULL:-} ]] || return 0
	lab_start 3 2
	lab_lldpd_install
	lab_leaves
	lab_wait 60 on_all mori diagnose --lldp=5 --only nic.switch_port --strict >/dev/null
}
teardown_file() { lab_stop; }
setup() { only_in_full; }
teardown() { [[ ! ${MORI_TEST_FULL:-} ]] || { lab_lldpd_stop node1 && lab_heal; }; }

check() { run --separate-stderr on node1 mori check --json --skip runtime "$@" </dev/null; }

# usage: heard OPTION... -- leaves node1's snapshot in $output
heard() {
	on node1 env MORI_TOOL_TIMEOUT=300 mori diagnose --only nic.switch_port --save "$LAB_SHARE/heard.json" "$@" </dev/null
	output=$(<"$LAB_SHARE/heard.json")
}
LLDP='[.nodes[0].nics[].lldp | values[]]'

lldpd_knows() { [[ $(on node1 lldpctl -f keyvalue </dev/null | grep -c "$1") == "$2" ]]; }

@test "listening ends once every port has spoken, and lldpd gives the same facts" {
	lab_leaf_says node1 leaf0 configure lldp custom-tlv oui 00,80,c2 subtype 11 oui-info 08,28
	start=$SECONDS
	heard --lldp=70
	((SECONDS - start < 35))
	assert_json "$LLDP" '[{"netdev":"r0","chassis":"id-leaf0","switch":"leaf0","port":"p0","pfc":"3,5"},{"netdev":"r1","chassis":"id-leaf1","switch":"leaf1","port":"p1"}]'
	listened=$(jq -c "$LLDP" <<<"$output")
	heard
	assert_json "$LLDP" '[]'
	lab_lldpd_start node1
	lab_wait 30 lldpd_knows chassis.name 2
	heard
	assert_json "$LLDP" "$listened"
}

@test "where lldpd runs and knows no switch, that is no fault, and --lldp still listens" {
	on node1 sh -c 'lldpd -p /run/node.pid -I none >/dev/null 2>&1' </dev/null
	lab_wait 30 on node1 lldpctl </dev/null
	heard --strict
	assert_json "$LLDP" '[{"netdev":"r0"},{"netdev":"r1"}]'
	heard --lldp
	assert_json "$LLDP | map(.switch)" '["leaf0","leaf1"]'
}

@test "a swapped cable is named among three nodes, and between two it is a tie" {
	check --passive --lldp 'node[1-3]'
	assert_json '[.findings[] | select(.rule == "fabric.cabling").status]' '["pass","pass","pass"]'
	lab_swap_cables node3 0 1
	check --passive --lldp 'node[1-3]'
	among_three=$output
	check --passive --lldp node3
	lab_swap_cables node3 0 1
	assert_json '[.findings[] | select(.rule == "fabric.cabling").status]' '["unknown"]'
	output=$among_three
	assert_json '[.findings[] | select(.rule == "fabric.cabling" and .status == "warn") | "\(.node)/\(.device)"]' \
		'["node3/rxe0","node3/rxe1"]'
	assert_finding fabric.cabling warn node3/rxe0 'cabled to leaf1, the leaf of rail 1'
}

@test "a leaf that drops everything is blamed, and its NICs follow from it" {
	for n in 1 2 3; do lab_drop node$n 1; done
	check --lldp 'node[1-3]'
	assert_status 1
	assert_json '[.findings[] | select(.status == "fail" and .cause == null) | [.culprit, .message[:12]]]' \
		'[["leaf","switch leaf1"]]'
	assert_blamed node{1,2,3}/rxe1
}

@test "silence is no fault, and the node's own frames are not taken for a switch's" {
	lab_leaf_says node1 leaf1 pause
	# It has another name and address than the node, and says that it is a router.
	on node1 sh -ec 'echo 1 >/proc/sys/net/ipv4/ip_forward
		printf "configure %s\n" "system hostname own" "system chassisid own" \
			"lldp portidsubtype ifname" "lldp tx-interval 1" >/run/own.conf' </dev/null
	lab_lldpd_start node1 -u /run/own.socket -O /run/own.conf
	lab_wait 30 on node1 sh -c 'lldpctl -u /run/leaf0.socket | grep -q "SysName: *own"' </dev/null
	check --passive --lldp=4 --only nic.switch_port
	on node1 sh -c 'echo 0 >/proc/sys/net/ipv4/ip_forward' </dev/null
	lab_leaf_says node1 leaf1 resume
	assert_status 0
	assert_finding nic.switch_port pass rxe0 'leaf0 p0'
	assert_finding nic.switch_port unknown rxe1 'no switch sent LLDP within 4 s'
}

@test "nobody waits for a link that is down, or without CAP_NET_RAW" {
	start=$SECONDS
	run --separate-stderr as_tester node1 mori diagnose --lldp=70 --only nic.switch_port --json </dev/null
	assert_status 0
	assert_finding nic.switch_port unknown rxe0 CAP_NET_RAW
	lab_link_down node1 1
	check --passive --lldp=70 --only nic.switch_port
	assert_finding nic.switch_port unknown rxe1 'its link is down'
	((SECONDS - start < 60))
}

@test "under a VLAN on a bond, the active member and the backup each have their switch" {
	on node1 sh -ec 'modprobe -a bonding 8021q
		ip link add both type bond mode active-backup
		for m in 1 2; do
			ip link add m$m type veth peer name q$m netns switch
			ip link set m$m master both
			ip -n switch link set q$m up
		done
		ip link set both up
		ip link add tagged link both up type vlan id 7
		rdma link add rxe9 type rxe netdev both
		ip address add 203.0.113.1/24 dev tagged' </dev/null
	lab_leaf node1 left q1
	lab_leaf node1 right q2
	check --passive --lldp --devices rxe9 --only nic.switch_port --save "$LAB_SHARE/bond.json"
	assert_finding nic.switch_port pass rxe9 'left q1 for m1, right q2 for m2'
	output=$(<"$LAB_SHARE/bond.json")
	assert_json 'any(.nodes[0].nics[]; .netdev == "tagged")' true
}
