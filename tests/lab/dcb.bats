#!/usr/bin/env bats
# check and setup against the kernel's DCB netlink, with iproute2's dcb as the second opinion.
# shellcheck disable=SC2154,SC2016 # bats sets stderr; scripts for the guest are quoted
# shellcheck disable=SC2030,SC2031 # helpers read the output of the test that calls them
load ../vendors
load lab

setup_file() { lab_start 1 1; }
teardown_file() { lab_stop; }
# On a busy disk, removing all the machines at once would outlast lab_stop's deadline.
teardown() { rm -rf "${NODE:-}"; }

# usage: machine VENDOR [VARIANT...] -- sets NIC to its last NIC's name, and DEV to that one's netdev
# Starting Python in a guest is slow, so it has no vendor tools until with_tools. So is the
# shared folder, so the guest works on a copy in its own memory, at ROOT.
ROOT=/tmp/machine
machine() {
	lab_describe node1 "$@" no-gpus
	tar -C "$NODE" --exclude=./tools -cf "$LAB_SHARE/machine.tar" .
	guest sh -ec 'rm -rf $0; mkdir $0; tar -C $0 -b 2048 -mxf "$1"' $ROOT "$LAB_SHARE/machine.tar"
	chmod a-x "$NODE"/tools/*{cli,config}* 2>/dev/null || true
	NIC=$(find "$NODE/sys/class/infiniband" -name '*7' -printf %f)
	DEV=$(nic_netdev "$NIC")
}
with_tools() { chmod a+x "$NODE/tools/$1"; }

guest() { on node1 "$@" </dev/null; }
guest_put() { guest sh -ec 'f=$0; mkdir -p "${f%/*}"; printf "%s\n" "$@" >"$f"' "$ROOT/${1#"$NODE"/}" "${@:2}"; }
judge() { run --separate-stderr guest mori check --root $ROOT --live --only qos,dcqcn --json "$@"; }
set_up() { run --separate-stderr guest mori setup --root $ROOT --live "$@"; }

# usage: dcb_state NETDEV -- what dcb and ethtool show, in a form that can be compared
dcb_state() {
	guest sh -c 'for part in pfc ets app; do dcb -j -N $part show dev $0; done; dcb dcbx show dev $0 |
		sed "s/.*/{\"dcbx\": \"&\"}/"' "$1" |
		jq -csS 'add | {prio_pfc, prio_tc, tc_tsa, tc_bw, dcbx,
			dscp_prio: (.dscp_prio // [] | sort), dgram_port_prio}'
}

# usage: assert_agrees_with_dcb -- on the lossless priorities, and the DSCPs and share of each
assert_agrees_with_dcb() {
	guest mori check --root $ROOT --live --only qos --save "$LAB_SHARE/snapshot" >/dev/null || true
	output=$(jq --arg name "$NIC" --argjson dcb "$(dcb_state "$DEV")" '
		def numbers: [select(. != "none") | split(",")[] | split("-") | map(tonumber)
			| range(.[0]; .[-1] + 1)];
		.nodes[0].nics[] | select(.name == $name) | .qos | {
			pfc: ((.pfc | numbers) == [$dcb.prio_pfc | to_entries[] | select(.value).key]),
			dscps: ([.dscps | to_entries[] | select(.key != "0") | (.key | tonumber) as $priority
				| .value | numbers[] | [., $priority]] | sort
				== [$dcb.dscp_prio[] | select(.[1] != 0)]),
			shares: ([.shares[range(8) | tostring] // 0] == [$dcb.prio_tc[]
				| if $dcb.tc_tsa[.] == "ets" then $dcb.tc_bw[.] else $dcb.tc_tsa[.] end])}' \
		"$LAB_SHARE/snapshot")
	assert_json . '{"pfc":true,"dscps":true,"shares":true}'
}

@test "mlx5: check reads netlink as dcb does, without root or a tool, and changes nothing" {
	machine mlx5 mgmt
	run --separate-stderr as_tester node1 mori check --root $ROOT --live --only qos,dcqcn --strict --json
	assert_status 0
	assert_statuses qos.class pass=8
	[[ $(lab_dcb_sets node1) == 0 ]]
	assert_agrees_with_dcb

	guest sh -ec 'dcb pfc set dev $0 prio-pfc all:off 5:on; dcb app add dev $0 dscp-prio 59:5
		dcb ets set dev $0 tc-tsa 1:ets 5:ets tc-bw all:0 1:30 5:70' "$DEV"
	assert_agrees_with_dcb
	judge
	assert_blamed node1/mlx5_7
	assert_finding qos.class fail mlx5_7 "DSCP 59 on priority 5"
}

@test "mlx5: trust, a forced class, a starved class and firmware's DCBX are each found" {
	machine mlx5
	guest_put "$(nic_path mlx5_1)/tc/1/traffic_class" "Global tclass=106"
	guest_put "$(nic_path mlx5_2)/tc/1/traffic_class" "Global tclass=236"
	guest sh -ec 'dcb app flush dev $0 dscp-prio; dcb ets set dev $1 tc-tsa 1:ets 3:ets tc-bw all:0 1:100' \
		"$(nic_netdev mlx5_3)" "$(nic_netdev mlx5_4)"
	lab_dcb_control node1 "firmware $DEV"
	judge
	assert_finding qos.forced pass mlx5_1
	assert_finding qos.forced fail mlx5_2 "lossy priority 7"
	assert_finding qos.trust fail mlx5_3
	assert_finding qos.share fail mlx5_4
	assert_finding qos.trust info mlx5_7 DCBX
	assert_blamed node1/mlx5_{2,3,4}
}

@test "bnxt: check reads netlink as dcb does, and asks niccli only where netlink is empty" {
	machine bnxt
	with_tools niccli
	assert_agrees_with_dcb
	guest sh -ec 'dcb app del dev $0 dscp-prio 26:3; dcb app add dev $0 dscp-prio 24:3
		dcb ets set dev $0 tc-bw 0:45 1:55' "$DEV"
	assert_agrees_with_dcb
	judge
	assert_blamed node1/bnxt_re7
	[[ ! -s $NODE/tools/calls.log ]]

	lab_dcb_control node1 reset
	judge --devices "$NIC"
	assert_finding qos.class pass "$NIC"
	chmod a-x "$NODE/tools/niccli"
	judge --require qos
	assert_status 2
	assert_finding qos.pfc warn "$NIC" "probably has no PFC"
}

# usage: apply_repeat_undo FILTER EXPECTED -- the filter looks at dcb_state after the first run
apply_repeat_undo() {
	first=$(dcb_state "$DEV")
	judge
	assert_status 1
	set_up
	assert_status 0
	assert_contains "$output" "[flaps the link]"
	output=$(dcb_state "$DEV")
	assert_json "$1" "$2"
	judge --strict
	assert_status 0

	lab_dcb_control node1 behave
	set_up
	assert_status 0
	[[ $(lab_dcb_sets node1) == 0 ]]

	set_up --undo
	assert_status 0
	[[ $(dcb_state "$DEV") == "$first" ]]
	judge
	assert_status 1
}

LOSSLESS='[.prio_pfc | to_entries[] | select(.value).key]'

@test "mlx5: apply, repeat and undo; the management ports are left alone" {
	machine mlx5 unconfigured mgmt
	management=$(dcb_state eno1)
	apply_repeat_undo "[$LOSSLESS, .dscp_prio[26, 48], (.tc_tsa | unique)]" '[[3],[26,3],[48,6],["vendor"]]'
	set_up
	[[ $(dcb_state eno1) == "$management" ]]
}

@test "bnxt: apply, repeat and undo" {
	machine bnxt unconfigured
	apply_repeat_undo "[$LOSSLESS, .dscp_prio, .dgram_port_prio, .prio_tc, .tc_bw[:3], .tc_tsa[:3]]" \
		'[[3],[[26,3],[48,6]],[[4791,3]],[0,0,0,1,0,0,2,0],[10,90,0],["ets","ets","strict"]]'
}

# usage: if_full WORD... -- the slow repetitions
if_full() { [[ -z ${MORI_TEST_FULL:-} ]] || echo "$@"; }

# usage: refuse_sets EFFECT NUMBER... -- each attempt on $NIC must end in the first state
refuse_sets() {
	first=$(dcb_state "$DEV")
	# shellcheck disable=SC2048 # an argument may be a list, or empty
	for number in ${*:2}; do
		lab_dcb_control node1 behave "$1 $number"
		set_up --devices "$NIC"
		assert_status 1
		[[ $1 != refuse ]] || assert_contains "$stderr" "the driver refused: Invalid argument"
		assert_contains "$stderr" "rolled back"
		refute_contains "$stderr" "waiting up to"
		[[ $(dcb_state "$DEV") == "$first" ]]
	done
	lab_dcb_control node1 behave
}

@test "mlx5: a refusal in the status byte, or a set that does nothing, ends in the first state" {
	machine mlx5 unconfigured
	refuse_sets refuse 27 65 "$(if_full 1 66)"
	refuse_sets ignore 65 "$(if_full 27)"
}

@test "bnxt: a refusal in the status byte ends in the first state" {
	machine bnxt unconfigured
	refuse_sets refuse 2 6 "$(if_full 1 3 4 5)"
	refuse_sets ignore 3
}

@test "bnxt: moving to another class survives a refusal, and leaves no stale entry" {
	machine bnxt
	guest_put etc/mori/mori.conf ROCE_PRIO=5 ROCE_DSCP=40 CNP_PRIO=7 ROCE_BW=60
	refuse_sets refuse 5 9 "$(if_full 1 4 6)"
	set_up --devices "$NIC"
	output=$(dcb_state "$DEV")
	assert_json "[$LOSSLESS, .dscp_prio, .dgram_port_prio, .tc_bw[:2]]" '[[5],[[40,5],[48,7]],[[4791,5]],[40,60]]'
}

@test "the defaults replace neither a class that only niccli shows, nor a piped profile" {
	machine bnxt
	lab_dcb_control node1 reset
	guest_put "$(bnxt_cc "$NIC")/roce_dscp" 0x18
	set_up
	assert_status 1
	assert_contains "$stderr" "$NIC: its driver sends RoCE on DSCP 24"
	run as_tester node1 sh -c 'echo ROCE_DSCP=24 | mori setup --root $0 --live --config /dev/stdin' $ROOT
	assert_status 64
	assert_contains "$output" "can be read only once"
	[[ $(lab_dcb_sets node1) == 0 ]]
}

@test "a bond is judged and set on its members, and the site's class is copied" {
	machine mlx5 bond
	second=$(basename "$(find "$NODE/sys/class/net/bond7/" -name 'lower_*' | sort | tail -n 1)")
	second=${second#lower_}
	guest dcb pfc set dev "$second" prio-pfc all:off
	judge
	assert_finding qos.class fail "$NIC" "member $second"
	lab_dcb_control node1 behave
	set_up
	assert_status 0
	[[ $(lab_dcb_sets node1) == 1 && $(dcb_state "$second") == "$(dcb_state "$DEV")" ]]
}

@test "firmware's DCBX and lldpad are explained, and nothing is set" {
	machine bnxt unconfigured
	with_tools niccli
	guest_put etc/mori/mori.conf ROCE_DSCP=26
	lab_dcb_control node1 "firmware $DEV"
	set_up --devices "$NIC" --force
	assert_status 1
	assert_contains "$stderr" "its firmware runs DCBX"
	[[ $(lab_dcb_sets node1) == 0 ]]

	machine mlx5 unconfigured
	guest_put proc/77/comm lldpad
	lab_dcb_control node1 "firmware $DEV"
	first=$(dcb_state "$DEV")
	set_up
	assert_status 1
	assert_contains "$stderr" "lldpad (pid 77) is running"
	assert_contains "$stderr" "mlx5_7: its firmware negotiates QoS"
	[[ $(lab_dcb_sets node1) == 0 ]]
	set_up --devices "$NIC" --force
	assert_status 0
	assert_contains "$(dcb_state "$DEV")" host
	set_up --undo --force
	[[ $(dcb_state "$DEV") == "$first" ]]
}

@test "a user's tools and setup go through sudo, and tools are found without a PATH" {
	machine bnxt unconfigured
	guest sh -ec 'cd /usr/local/bin; rm niccli
		printf "#!/bin/sh\n[ \$(id -u) = 0 ] || { echo ERROR: not root; exit 1; }\nexec %s \"\$@\"\n" "$0" >niccli
		chmod 755 niccli' "$NODE/tools/niccli"
	with_tools niccli
	run --separate-stderr as_tester node1 env -i /usr/local/bin/mori check --root $ROOT --live \
		--devices "$NIC" --only qos --json
	assert_finding qos.pfc fail "$NIC" "off on every priority"
	guest_put profile ROCE_DSCP=24
	run as_tester node1 env MORI_QOS_CONFIG=$ROOT/profile "MORI_RDMA_DEVICES=$NIC" \
		mori setup --root $ROOT --live
	assert_status 0
	output=$(dcb_state "$DEV")
	assert_json .dscp_prio '[[24,3],[48,6]]'
	run as_tester node1 env NCCL_IB_TC=98 mori setup --root $ROOT --live --devices "$NIC"
	assert_contains "$output" "export NCCL_IB_TC=98"
}

@test "0.1: the journals of bnxt and mlx5 restore the DCB settings, DCQCN and the recorded class" {
	for vendor in bnxt mlx5; do
		machine $vendor
		first=$(dcb_state "$DEV")
		guest_put profile ROCE_PRIO=5 ROCE_DSCP=40 CNP_PRIO=7 CNP_DSCP=46 ROCE_BW=60 DCQCN_AI_RATE=9
		set_up --devices "$NIC" --config $ROOT/profile
		assert_contains "$output" MORI_RDMA_TC=160
		guest_put var/lib/mori/journal.json "$(<"$TESTS/release/0.1/$vendor/journal.json")"
		set_up --undo
		assert_status 0
		[[ $(dcb_state "$DEV") == "$first" ]]
		files=(sys/kernel/config/bnxt_re/"$NIC"/ports/1/cc/{roce,cnp}_dscp)
		[[ $vendor == bnxt ]] || files=(sys/class/net/"$DEV"/ecn/roce_{np/cnp_dscp,np/cnp_802p_prio,rp/rpg_ai_rate})
		files+=(var/lib/mori/class)
		diff <(cat "${files[@]/#/$NODE/}") <(guest cat "${files[@]/#/$ROOT/}")
	done
}

@test "mlx5: after dcb makes one NIC lossy, check names it, and setup repairs it and keeps the class" {
	machine mlx5 unconfigured
	set_up
	first=$(dcb_state "$DEV")
	for devices in "^mlx5_0" $(if_full "$NIC"); do
		guest dcb app add dev "$DEV" dscp-prio 26:2
		judge
		assert_blamed node1/mlx5_7
		assert_finding qos.class fail mlx5_7 "DSCP 26 is on the lossy priority 2"
		assert_json .env.MORI_RDMA_TC 104
		set_up --json --devices "$devices"
		assert_status 0
		assert_json '[.env.MORI_RDMA_TC, .steps[].device]' '["104","mlx5_7"]'
		[[ $(dcb_state "$DEV") == "$first" ]]
		[[ $(guest cat $ROOT/var/lib/mori/class) == $'MORI_RDMA_SL=3\nMORI_RDMA_TC=104' ]]
	done
}

@test "a second lossless priority survives the boot unit, and comes back after a power cycle" {
	for vendor in mlx5 $(if_full bnxt); do
		machine "$vendor"
		[[ $vendor == mlx5 ]] || guest dcb ets set dev "$DEV" prio-tc 5:1
		guest dcb pfc set dev "$DEV" prio-pfc 5:on
		first=$(dcb_state "$DEV")
		set_up --persist --devices "$NIC"
		for event in behave reset; do
			lab_dcb_control node1 $event
			set_up --config $ROOT/var/lib/mori/boot.conf --force --devices "$NIC"
			assert_status 0
			[[ $event == reset || $(lab_dcb_sets node1) == 0 ]]
			[[ $(dcb_state "$DEV") == "$first" ]]
		done
	done
}

@test "bnxt: QoS that only niccli could show is overwritten only by force, and no undo erases it" {
	machine bnxt
	lab_dcb_control node1 reset
	guest_put etc/mori/mori.conf ROCE_DSCP=26
	guest rm -r "$ROOT/sys/kernel/config/bnxt_re/bnxt_re6/ports"
	set_up
	assert_status 1
	assert_contains "$stderr" "$NIC: its driver sends RoCE on DSCP 26"
	assert_contains "$stderr" "bnxt_re6: its driver's RoCE DSCP cannot be read"
	[[ $(lab_dcb_sets node1) == 0 ]]
	set_up --devices "$NIC" --force
	assert_status 0
	assert_contains "$output" "cannot be undone"
	lab_dcb_control node1 behave
	set_up --undo
	assert_status 2
	assert_contains "$stderr" "$NIC: the QoS from before that run could not be read"
	[[ $(lab_dcb_sets node1) == 0 ]]
}

@test "an interface that is down is brought up and waited for, and the undo takes it down" {
	machine mlx5
	state=$ROOT/sys/class/infiniband/$NIC/ports/1/state
	guest sh -ec 'ip link set $0 down; echo "1: DOWN" >$1
		(until ip link show $0 up | grep -q .; do sleep 0.2; done; sleep 0.5; echo "4: ACTIVE" >$1) >/dev/null 2>&1 &' \
		"$DEV" "$state"
	set_up --devices "$NIC" --wait 100
	assert_status 0
	assert_contains "$output" "interface $DEV: down -> up"
	[[ $(guest cat "$state") == '4: ACTIVE' ]]
	set_up --undo
	assert_status 0
	[[ -z $(guest ip link show "$DEV" up) ]]
}
