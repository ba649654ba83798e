#!/usr/bin/env bats
# Links and modules. What only netlink can tell is put into snapshots; tests/lab/links.bats reads it.
# shellcheck disable=SC2154,SC2016 # bats sets output; jq has variables of its own
load diagnose

NODE_RULES=nic.rate,nic.top_speed,nic.fec,nic.fec_errors,nic.light,nic.module_heat
declare -gA PREFIX=([ionic]=ionic_ [bnxt]=bnxt_re [mlx5]=mlx5_)

HEALTHY='.nodes[0].nics[] |= (.counters += {fec_corrected_bits: 9e15, fec_uncorrectable_blocks: 4321, fec_clock: 1}
	| .fec_rise = {fec_corrected_bits: 4000, fec_uncorrectable_blocks: 0, fec_clock: 1e5, link_downs: 0}
	| .links[] |= {netdev, gbps, top_gbps: .gbps, advertised_gbps: .gbps, lanes: 4, fec: "RS", module: {
		medium: "optical", gbps: .gbps,
		temperature: {values: [47], high_alarm: 80, low_alarm: -10, high_warning: 75, low_warning: -5},
		rx_power: {values: [1, 0, 1, -1], high_alarm: 6.5, low_alarm: -9.9, high_warning: 4.5, low_warning: -6.9},
		tx_power: {values: [1, 2, 1, 1], high_alarm: 7, low_alarm: -5.9, high_warning: 5, low_warning: -2.9}}})'

setup_file() {
	for kind in ionic bnxt mlx5 'bnxt bond'; do
		# shellcheck disable=SC2086 # a vendor and its variant
		machine $kind no-gpus
		diagnose --save "$BATS_FILE_TMPDIR/plain"
		jq "$HEALTHY" "$BATS_FILE_TMPDIR/plain" >"$BATS_FILE_TMPDIR/${kind#* }.json"
	done
}

# usage: judge VENDOR|bond JQ_EDIT [OPTION...]
judge() {
	jq 'def nic(n): .nodes[0].nics[n]; def link(n): nic(n).links[0]; def optic(n): link(n).module;
		def all_at(gbps): .nodes[0].nics[].gbps = gbps; def links: .nodes[0].nics[].links[];
		'"$2" "$BATS_FILE_TMPDIR/$1.json" >"$BATS_TEST_TMPDIR/run.json"
	run --separate-stderr "$MORI" check --from "$BATS_TEST_TMPDIR/run.json" --only "$NODE_RULES" --json "${@:3}"
}

all_speeds() { for file in "$NODE"/sys/class/net/en*/speed; do echo "${1}000" >"$file"; done; }
all_rates() { for file in "$NODE"/sys/class/infiniband/*/ports/1/rate; do echo "$1" >"$file"; done; }

@test "healthy links pass every rule, whatever their totals" {
	judge mlx5 .
	quiet nic.rate
	quiet nic.top_speed
	quiet nic.fec
	quiet nic.fec_errors
	quiet nic.light
	quiet nic.module_heat
}

@test "each fault of a link is named with its NIC and a fix, for each vendor" {
	for vendor in ionic bnxt mlx5; do
		nic=${PREFIX[$vendor]}
		judge $vendor 'link(0).fec = "off" | nic(1).fec_rise += {fec_corrected_bits: 17e6}
			| nic(2).fec_rise.fec_uncorrectable_blocks = 3 | optic(3).rx_power.values[2] = -7.5
			| optic(4).tx_power.values[0] = -6.5 | optic(5).temperature.values = [76]
			| optic(6).temperature.values = [81] | optic(7).rx_power.values[1] = -40'
		assert_status 1
		assert_alarms "nic.fec:${nic}0" "nic.fec_errors:$nic"{1,2} "nic.light:$nic"{3,4,7} "nic.module_heat:$nic"{5,6}
		fires nic.fec warn "${nic}0" 'encoding rs'
		fires nic.fec_errors warn "${nic}1" 'at least 4.0e-05'
		fires nic.fec_errors warn "${nic}2" 'could not correct 3 blocks'
		fires nic.light warn "${nic}3" 'lane 3 receives -7.5 dBm, below its warning limit of -6.9 clean'
		fires nic.light fail "${nic}4" 'lane 1 sends -6.5 dBm, below its alarm limit of -5.9 replace its optic'
		fires nic.module_heat warn "${nic}5" '76.0 C, above its warning limit of 75'
		fires nic.module_heat fail "${nic}6" 'alarm limit of 80'
		fires nic.light fail "${nic}7" 'lane 2 receives -40.0 dBm'
	done
}

@test "odd but healthy links raise no alarm" {
	for vendor in ionic bnxt mlx5; do
		judge $vendor 'optic(0) = {medium: "copper"} | optic(1).rx_power.values = [1, 1, -40, -26]
			| optic(2).tx_power.values = [-40, -40, -40, -40] | optic(3).tx_power.values = [1, -40, -40, -40]
			| optic(4).rx_power.values = [-40, -40, -40, -40] | link(4).fec = "LLRS"
			| nic(5).fec_rise += {fec_uncorrectable_blocks: 900, fec_corrected_bits: 1e12, link_downs: 1}
			| nic(6).fec_rise += {fec_corrected_bits: 425e3, fec_clock: 1e4}
			| (optic(6) | .rx_power, .temperature) |= {values}
			| nic(7).fec_rise += {fec_corrected_bits: 2e6, fec_clock: 2e6} | optic(7).temperature.values = [75]'
		assert_alarms
	done
	fires nic.light skip mlx5_0 copper
	fires nic.light unknown mlx5_4 'reports none'
	fires nic.fec_errors unknown mlx5_5 'link fell'
	fires nic.fec_errors unknown mlx5_6 'under a second'
	fires nic.light unknown mlx5_6 limits
	fires nic.module_heat unknown mlx5_6 limits
	fires nic.fec_errors info mlx5_7 2.4e-06
}

@test "nic.rate: links that are all below their ports' top speed warn, and say what holds them" {
	judge mlx5 'all_at(200) | optic(0).gbps = 200 | link(1).partner_gbps = 200 | link(2).advertised_gbps = 200'
	assert_alarms nic.rate:mlx5_{2..7}
	fires nic.rate info mlx5_0 'all that its module carries; the port can do 400'
	fires nic.rate info mlx5_1 'all that its link partner offers'
	fires nic.rate warn mlx5_2 'autoneg on speed 400000'
	fires nic.rate warn mlx5_3 EXPECT_GBPS=200
	judge bnxt 'all_at(100) | links.partner_gbps = 100'
	assert_alarms nic.rate:bnxt_re{0..7}
	judge bnxt 'all_at(100) | links.top_gbps = 100'
	quiet nic.rate
	quiet nic.top_speed
	judge bnxt 'all_at(100) | .profile.values.EXPECT_GBPS = 100'
	quiet nic.rate
}

@test "nic.rate: a port shares its card's rate only with a port that is in use" {
	two_ports='all_at(200) | .nodes[0].nics[].model_gbps = 200 | nic(1).pci = (nic(0).pci | sub("0$"; "1"))'
	judge mlx5 "$two_ports"
	assert_alarms
	judge mlx5 "$two_ports"' | nic(1).state = "DOWN"'
	assert_alarms nic.rate:mlx5_0
}

@test "nic.rate: without netlink, the model's rate and InfiniBand's width still tell" {
	for vendor in ionic bnxt mlx5; do
		machine $vendor no-gpus
		all_speeds 100
		all_rates '100 Gb/sec (4X EDR)'
		diagnose
		fires nic.rate warn "${PREFIX[$vendor]}5" '100 Gb/s, and its model is made for up to 400'
	done
	all_speeds 200
	diagnose
	assert_alarms
	fires nic.top_speed unknown mlx5_0 EXPECT_GBPS
	fires nic.fec unknown mlx5_0 netlink
	fires nic.fec_errors unknown mlx5_0 netlink
	fires nic.light unknown mlx5_0 netlink
	machine mlx5 infiniband no-gpus
	all_rates '100 Gb/sec (1X NDR)'
	diagnose
	fires nic.rate warn mlx5_0 'one lane of four (1X)'
	all_rates '200 Gb/sec (2X NDR)'
	diagnose
	assert_alarms
	fires nic.module_heat unknown mlx5_0 InfiniBand
}

@test "nic.fec: on slower lanes, FEC may be off unless the other links have it on" {
	judge mlx5 'all_at(100) | links += {top_gbps: 100, fec: "off"}'
	assert_alarms
	silent nic.fec_errors
	judge mlx5 'all_at(100) | links.top_gbps = 100 | link(4).fec = "off" | link(5) += {fec: "BaseR", lanes: 2}'
	assert_alarms nic.fec:mlx5_{4,5}
}

@test "nic.fec_errors: what rose during the timed probes counts, and dim light explains it" {
	judge mlx5 'del(.unprobed) | optic(1).rx_power.values[0] = -11 | .mesh = {probes: [], sides: [{node: 0, ports: [
		{name: "mlx5_0", counters: {fec_clock: 2e6, fec_corrected_bits: 1e8, fec_uncorrectable_blocks: 0}},
		{name: "mlx5_1", counters: {fec_clock: 2e6, fec_corrected_bits: 9, fec_uncorrectable_blocks: 40}}]}]}' \
		--only "$NODE_RULES,fabric.counters"
	fires nic.fec_errors warn mlx5_0 'rate is 1.1e-04'
	fires nic.fec_errors fail mlx5_1 '40 blocks'
	fires fabric.counters fail mlx5_1 '40 uncorrectable FEC blocks'
	assert_cause fabric.counters nic.light
}

@test "a bond's member is named, and a link that is down says whether light arrives" {
	judge bond 'nic(2).links[1] |= (.netdev = "eth9" | .module.rx_power.values[3] = 5)
		| nic(3) |= (.ports_down = [.links[0].netdev] | .links[0].module.rx_power.values[] = -40)
		| nic(4).state = "DOWN" | optic(4).tx_power.values[] = -40 | links.top_gbps = 400'
	assert_alarms nic.light:bnxt_re_bond{2,3}
	fires nic.light warn bnxt_re_bond2 'eth9: lane 4 receives 5.0 dBm, above'
	fires nic.light warn bnxt_re_bond3 'no light arrives'
}

@test "ionic: nicctl gives the top speed, the FEC, the module's heat and, with --watch, FEC's errors" {
	describe ionic no-gpus
	card ionic_1 '.module.celsius = 78'
	card ionic_2 '.fec.type = "NONE"'
	card ionic_3 '.fec.correctable = 2e7'
	card ionic_4 '.fec.uncorrectable = 100'
	card ionic_5 '.module = {cable: "Copper", pid: "QSFP-200G-CR4"}'
	all_speeds 200
	all_rates '200 Gb/sec (4X HDR)'
	diagnose --watch 1 --skip nic.rate
	assert_alarms nic.fec:ionic_2 nic.fec_errors:ionic_{3,4} nic.module_heat:ionic_1
	fires nic.fec_errors warn ionic_3 'at least'
	fires nic.light skip ionic_5 copper
	(($(grep -c statistics "$NODE/tools/calls.log") <= 3))
	diagnose
	fires nic.rate warn ionic_0 'the port can do 400'
	fires nic.rate info ionic_5 'its module'
	fires nic.fec_errors unknown ionic_3 'mori diagnose --watch'
}

@test "ionic: a tool that failed is not run again, and leaves the rules unknown" {
	only_in_full
	describe ionic no-gpus
	tool_fault garbage match=show port
	diagnose --watch 0.1
	assert_alarms
	fires nic.module_heat unknown ionic_0 'not recognised'
	fires nic.fec_errors unknown ionic_0
	[[ $(grep -c statistics "$NODE/tools/calls.log") == 1 ]]
}

@test "ionic: its driver's line about a module that it does not know is no alarm" {
	only_in_full
	machine ionic no-gpus
	for line in 'unknown xcvr type 0x1e' 'unknown xcvr type pid=71 / 0x47'; do
		echo "[ 50.000000] ionic $(nic_pci ionic_3) $(nic_netdev ionic_3): $line"
	done >"$BATS_TEST_TMPDIR/log"
	diagnose --log "$BATS_TEST_TMPDIR/log" --only kernel
	assert_alarms
	quiet kernel.link
}

@test "a virtual function and a snapshot without these facts are unknown, and not sick" {
	machine mlx5 pod no-gpus
	diagnose
	assert_status 0
	fires nic.light unknown mlx5_8 'virtual function'
	for vendor in ionic bnxt mlx5; do
		run --separate-stderr "$MORI" check --from "$TESTS/release/0.1/$vendor/snapshot.json" --only "$NODE_RULES" --json
		assert_status 0
		assert_json '[.findings[] | select(.rule != "nic.rate").status] | unique' '["unknown"]'
	done
}
