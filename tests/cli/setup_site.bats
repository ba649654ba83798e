#!/usr/bin/env bats
# What a site has survives mori setup, its boot unit and its undo. tests/lab/dcb.bats has the same
# for DCB netlink.
# shellcheck disable=SC2154 # bats sets stderr
# shellcheck disable=SC2030,SC2031 # helpers read the output of the test that calls them
load setup

# RoCE on DSCP 10 and priority 0, a second lossless priority, and acknowledgements beside the CNPs.
SITE='.dscp = [range(64) | 1] | .dscp[10] = 0 | .dscp[40] = 5 | .dscp[46] = 6 | .ack_dscp = [46]
	| .no_drop = [0, 5] | .scheduling = {"0": [60, 0], "1": [10, 0], "5": [30, 0], "6": [0, 10]}
	| .dcqcn."1"."cnp-dscp" = 46'
UNIT=etc/systemd/system/mori-setup.service

site() {
	describe ionic
	forget_class
	mkdir -p "$NODE/run/systemd/system"
	all_cards "$SITE"
}
power_cycle() {
	card ionic_0 '.dscp = [range(64) | 0] | .ack_dscp = [] | .no_drop = [] | .scheduling = {"0": [0, 0]}
		| .pause = "LINK" | .dcqcn."1" = null'
	put "$(nic_path ionic_0)/dcqcn/match_default" 0
}
boot_files() { (cd "$NODE" && cksum $UNIT etc/systemd/system/*.wants/* var/lib/mori/boot.*); }

@test "the boot unit leaves a site's whole QoS alone, and brings it back after a power cycle" {
	site
	first=$(tool_state)
	set_up --persist --devices ionic_0
	boot
	assert_status 0
	[[ $(updates) == 0 ]]
	power_cycle
	boot
	assert_status 0
	assert_state "$first"
	[[ $(<"$(nic_path ionic_0)/dcqcn/match_default") == 1 ]]

	# The site adds to its QoS later; and a boot.conf of 0.1 has no QoS saved with it.
	card ionic_0 '.dscp[41] = 5 | .ack_dscp = [44, 46]'
	first=$(tool_state)
	boot
	assert_state "$first"
	rm "$NODE/var/lib/mori/boot.json"
	boot
	assert_state "$first"

	set_up --undo
	assert_state "$first"
	[[ ! -e $NODE/$UNIT && ! -e $NODE/var/lib/mori/boot.conf ]]
}

@test "a profile adds its class beside the site's, and later moves only its own" {
	site
	first=$(tool_state)
	set_up --devices ionic_0
	put profile ROCE_PRIO=0 ROCE_DSCP=10 CNP_DSCP=46
	set_up --devices ionic_0 --config "$NODE/profile"
	assert_state "$first"
	for class in '3 26' '4 34'; do
		read -r priority dscp <<<"$class"
		put profile "ROCE_PRIO=$priority" "ROCE_DSCP=$dscp" CNP_DSCP=46 ROCE_BW=50
		set_up --devices ionic_0 --config "$NODE/profile"
		assert_status 0
	done
	output=$(tool_state ionic_0)
	assert_json '[.dscp[10, 26, 34, 40], .no_drop, .ack_dscp, .scheduling]' \
		'[0,1,4,5,[0,4,5],[46],{"0":[30,0],"1":[5,0],"4":[50,0],"5":[15,0],"6":[0,10]}]'
}

@test "a NIC that is repaired keeps a lossless priority that only it has" {
	describe ionic
	card ionic_0 '.dscp[26] = 0 | .dscp[40] = 5 | .no_drop = [3, 5] | .ack_dscp = [48]
		| .scheduling = {"0": [10, 0], "5": [90, 0], "6": [0, 10]}'
	set_up
	assert_status 0
	output=$(tool_state ionic_0)
	assert_json '[.dscp[26, 40], .no_drop, .ack_dscp]' '[3,5,[3,5],[48]]'
}

@test "where a profile cannot fit beside the site's classes, setup refuses and says why" {
	site
	put profile ROCE_BW=99
	set_up --config "$NODE/profile" --force
	assert_status 1
	assert_contains "$stderr" "leaves too little for priorities 0-1,5"
	put profile CNP_PRIO=5
	set_up --config "$NODE/profile" --force
	assert_status 1
	assert_contains "$stderr" "priority 5 has other traffic"
	[[ $(updates) == 0 ]]

	describe bnxt
	card bnxt_re0 '.pfc = [3, 5] | .tc[5] = 1'
	put profile ROCE_DSCP=24
	set_up --config "$NODE/profile" --devices bnxt_re0
	assert_status 1
	assert_contains "$stderr" "bnxt_re0: priority 5 has PFC or a share of its own"
	put profile ROCE_DSCP=26
	set_up --config "$NODE/profile" --devices bnxt_re0
	assert_status 0
}

@test "undoing a trial leaves or brings back the earlier boot unit, and the next undo removes it" {
	describe ionic
	mkdir -p "$NODE/run/systemd/system"
	set_up --persist --devices "$TWO"
	first=$(tool_state) installed=$(boot_files)
	put trial ROCE_DSCP=24
	for persist in '' --persist; do
		set_up --config "$NODE/trial" --devices ionic_0 --force $persist
		assert_status 0
		set_up --undo --dry-run
		[[ ! $persist || $(boot_files) != "$installed" ]]
		set_up --undo
		assert_status 0
		assert_state "$first"
		[[ $(boot_files) == "$installed" ]]
	done
	set_up --undo
	[[ ! -e $NODE/$UNIT && ! -e $NODE/var/lib/mori/boot.conf && ! -e $NODE/var/lib/mori/boot.json ]]
}

@test "persisting one NIC does not drop the others from the boot unit, unless forced" {
	describe ionic
	mkdir -p "$NODE/run/systemd/system"
	set_up --persist --devices ionic_0
	set_up --persist --devices "$TWO"
	assert_status 0
	installed=$(boot_files)
	set_up --persist --devices ionic_0
	assert_status 1
	assert_contains "$stderr" "would no longer set up ionic_7;"
	[[ $(boot_files) == "$installed" ]]
}

@test "a run that only persists is undone by itself, and the run before it can still be undone" {
	describe ionic
	mkdir -p "$NODE/run/systemd/system"
	first=$(tool_state)
	put etc/mori/mori.conf ROCE_DSCP=24
	set_up --devices ionic_0
	second=$(tool_state)
	set_up --devices ionic_0 --persist
	set_up --devices ionic_0 --persist
	set_up --undo
	assert_state "$second"
	[[ ! -e $NODE/$UNIT ]]
	set_up --undo
	assert_state "$first"
}

@test "setup binds the DCQCN profile that it wrote, but not over a site's rules" {
	describe ionic
	binding() { cat "$(nic_path ionic_0)/dcqcn/match_default" "$(nic_path ionic_1)/dcqcn/match_default" | xargs; }
	put "$(nic_path ionic_0)/dcqcn/match_default" 0
	put "$(nic_path ionic_1)/dcqcn/match_default" 0
	put "$(nic_path ionic_1)/dcqcn/match_rules" 'prio 0x8 1'
	set_up --json
	assert_no_complaint
	[[ $(binding) == "1 0" ]]
	set_up --undo
	[[ $(binding) == "0 0" ]]
}

@test "bnxt: rdma_cm gets RoCE v2 and the class, a lossless ToS stays, and both are persisted and undone" {
	describe bnxt
	mkdir -p "$NODE/run/systemd/system"
	defaults() { cat "$NODE"/sys/kernel/config/rdma_cm/bnxt_re{0,1}/ports/1/* | xargs; }
	reset() {
		put sys/kernel/config/rdma_cm/bnxt_re0/ports/1/default_roce_mode 'IB/RoCE v1'
		put sys/kernel/config/rdma_cm/bnxt_re0/ports/1/default_roce_tos 0
	}
	reset
	put sys/kernel/config/rdma_cm/bnxt_re1/ports/1/default_roce_tos 106
	set_up --persist
	assert_status 0
	[[ $(defaults) == "RoCE v2 104 RoCE v2 106" ]]
	reset
	boot
	[[ $(defaults) == "RoCE v2 104 RoCE v2 106" ]]
	set_up --undo
	[[ $(defaults) == "IB/RoCE v1 0 RoCE v2 106" ]]
}

@test "bnxt: its priorities are written only if debugfs says that the driver takes them" {
	describe bnxt
	put etc/mori/mori.conf ROCE_DSCP=26
	for nic in bnxt_re{0,1}; do put "$(bnxt_cc "$nic")/cnp_prio" 0x7; done
	rm "$NODE/sys/kernel/debug/bnxt_re/bnxt_re0/info"
	put sys/kernel/debug/bnxt_re/bnxt_re1/info $'\tfw_service_prof_type_sup : 0'
	set_up --dry-run --json --devices bnxt_re0,bnxt_re1
	assert_json '[.steps[] | .device, .change]' '["bnxt_re1","DCQCN: cnp_prio 7 -> 6"]'
}

fabric_of() {
	run --separate-stderr "$MORI" check --root "$NODE" --only nic.port --json
	output=$(jq -c '[.findings[].device]' <<<"$output" | tr -cd '0-9,')
}
subsystem() { put "$(pci_path "$(nic_pci "$1")")/subsystem_device" "$2"; }

@test "a spare card with the fabric's PCI id is neither judged nor changed" {
	for machine in 'bnxt spare=012345' 'bnxt spare=3 vm' 'ionic spare'; do
		# shellcheck disable=SC2086
		describe $machine
		fabric_of
		[[ $output == 0,1,2,3,4,5,6,7 ]]
	done
	card ionic_8 '.no_drop = [] | .pause = "LINK"'
	run --separate-stderr "$MORI" check --root "$NODE" --json
	assert_no_complaint
	assert_finding nic.incidental info ionic_8 "another subsystem id"
	set_up
	assert_status 0
	[[ $(updates) == 0 ]]
}

@test "a replaced card stays in the fabric, and a spare one that cannot be told apart is a tie" {
	describe ionic spare=0
	subsystem ionic_5 0x0009
	fabric_of
	[[ $output == 0,1,2,3,4,5,6,7 ]]
	subsystem ionic_8 0x0002
	set_up
	assert_status 1
	assert_contains "$stderr" "--devices ionic_0,ionic_1,ionic_2,"
	assert_contains "$stderr" "--devices ionic_8,ionic_1,ionic_2,"

	describe ionic spare=01234567
	set_up
	assert_status 1
	assert_contains "$stderr" "--devices ionic_8,ionic_9,ionic_10,"
}

@test "the example profile states nothing as it is, and then every key, with the defaults" {
	example=$TESTS/../packaging/mori.conf.example
	describe ionic
	set_up --config "$example" --dry-run --json
	assert_json .class.source site
	sed -E 's/^#([A-Z])/\1/' "$example" >"$NODE/profile"
	set_up --config "$NODE/profile" --dry-run --json
	assert_json '[.class.source, .steps]' '["profile",[]]'
	keys() { grep -oE '^[A-Z_]+=' "$1" | sed s/^IONIC_// | sort; }
	diff <(keys "$NODE/profile") \
		<(keys <(cat "$TESTS/release/0.1/every-key.conf" "$TESTS/fuzz/seeds/profile/expectations"))
}
