#!/usr/bin/env bats
# Links and modules through the kernel's ethtool netlink, with ethtool as the second opinion.
# shellcheck disable=SC2154,SC2016 # bats sets stderr; scripts for the guest are quoted
# shellcheck disable=SC2030,SC2031 # helpers read the output of the test that calls them
load ../cli/diagnose
load lab

setup_file() { [[ ! ${MORI_TEST_FULL:-} ]] || lab_start 1 1; }
teardown_file() { lab_stop; }
setup() { only_in_full; }
teardown() { rm -rf "${NODE:-}"; }

guest() { on node1 "$@" </dev/null; }
control() { lab_dcb_control node1 "$@"; }

# usage: machine VENDOR [VARIANT...] -- with healthy 400G links and no vendor tool
# Sets the arrays NIC and DEV. The shared folder is slow, so the guest works on a copy at ROOT.
ROOT=/tmp/machine
machine() {
	local name
	lab_describe node1 "$@" no-gpus
	tar -C "$NODE" --exclude=./tools -cf "$LAB_SHARE/machine.tar" .
	guest sh -ec 'rm -rf $0 /usr/local/bin/nicc* /usr/local/bin/mlxconfig; mkdir $0
		tar -C $0 -b 2048 -mxf "$1"' $ROOT "$LAB_SHARE/machine.tar"
	mapfile -t NIC < <(ls "$NODE/sys/class/infiniband")
	DEV=()
	for name in "${NIC[@]}"; do DEV+=("$(nic_netdev "$name")"); done
	control 'top all 400' 'corrected all 40000'
	lab_module node1 all cmis
}

RULES=nic.rate,nic.top_speed,nic.fec,nic.fec_errors,nic.light,nic.module_heat
judge() {
	run --separate-stderr guest mori diagnose --root $ROOT --live --only $RULES --json \
		--save "$LAB_SHARE/snapshot" "$@"
}

# usage: facts NUMBER FILTER -- of that NIC in the latest snapshot
facts() { jq -cr ".nodes[0].nics[$1] | $2" "$LAB_SHARE/snapshot"; }

# usage: assert_same OURS THEIRS
assert_same() {
	[[ $1 && $1 == "$2" ]] && return
	printf 'ours:   %s\ntheirs: %s\n' "$1" "$2"
	return 1
}

# usage: fastest TEXT HEADING -- the Gb/s of the fastest mode that ethtool lists there
fastest() {
	awk -v heading="$2" '/:/ { inside = index($0, heading) } inside' <<<"$1" |
		grep -oE '[0-9]+000base' | sed 's/000base//' | sort -n | tail -1
}

# usage: printed TEXT LABEL -- the values of ethtool -m's lines that match: dBm, degrees C or text
printed() {
	grep -E "^\s*($2) *:" <<<"$1" | sed -E 's/^[^:]*: *//; s/.*mW \/ (.*) dBm/\1/; s/ degrees C.*//; s/ *$//' |
		jq -Rsc 'split("\n")[:-1] | map(if . == "-inf" then -40 else tonumber? // . end)'
}

# usage: assert_module_agrees NUMBER
assert_module_agrees() {
	local text monitor label kind
	text=$(guest ethtool -m "${DEV[$1]}")
	assert_same "$(facts "$1" '.links[0].module | [.vendor, .part, .serial]')" \
		"$(printed "$text" 'Vendor (name|PN|SN)')"
	assert_same "$(facts "$1" '.links[0].module.temperature.values')" "$(printed "$text" 'Module temperature')"
	assert_same "$(facts "$1" '.links[0].module.rx_power.values')" \
		"$(printed "$text" '(Rcvr|Receiver) signal.*Channel [1-4]\)')"
	assert_same "$(facts "$1" '.links[0].module.tx_power.values')" \
		"$(printed "$text" 'Transmit avg optical power \(Channel [1-4]\)')"
	for monitor in 'temperature:Module temperature' 'rx_power:Laser rx power' 'tx_power:Laser output power'; do
		label=${monitor#*:}
		for kind in {high,low}_{alarm,warning}; do
			assert_same "$(facts "$1" "[.links[0].module.${monitor%:*}.$kind]")" \
				"$(printed "$text" "$label ${kind/_/ } threshold")"
		done
	done
	# mori read first, and left the latched flags for ethtool.
	assert_same "$(printed "$text" 'Module temperature high alarm|Laser rx power low alarm +\(Channel 2\)')" '["On","On"]'
	assert_same "$(printed "$(guest ethtool -m "${DEV[$1]}")" 'Module temperature high alarm')" '["Off"]'
}

@test "modes, FEC and its counts are what ethtool prints" {
	machine mlx5
	control "top ${DEV[1]} 800" "speed ${DEV[1]} 100" "advertised ${DEV[1]} 400" "partner ${DEV[1]} 200" \
		"lanes ${DEV[1]} 2" "fec ${DEV[1]} llrs" "fec ${DEV[2]} off" "fec ${DEV[3]} baser" 'corrected all 0'
	judge
	text=$(guest ethtool "${DEV[1]}")
	assert_same "$(facts 1 '.links[0] | "\(.top_gbps) \(.advertised_gbps) \(.partner_gbps)"')" \
		"$(fastest "$text" 'Supported link modes') $(fastest "$text" 'Advertised link modes') $(fastest "$text" 'partner advertised link modes')"
	assert_same "$(facts 1 '.links[0] | ["\(.gbps * 1000)Mb/s", .lanes]')" "$(printed "$text" 'Speed|Lanes')"
	for n in 0 1 2 3; do
		assert_same "$(facts $n '.links[0].fec | ascii_downcase')" \
			"$(guest ethtool --show-fec "${DEV[n]}" | sed -n 's/^Active FEC encoding: *//p' | tr '[:upper:]' '[:lower:]')"
	done
	assert_same "$(facts 0 '.counters | [.fec_corrected_bits, .fec_uncorrectable_blocks, .fec_corrected_blocks]')" \
		"$(guest ethtool -I --json --show-fec "${DEV[0]}" |
			jq -c '.[0].statistics | [.corrected_bits.total, .uncorrectable_blocks.total, .corrected_blocks.total]')"
	assert_alarms nic.fec:mlx5_2 nic.fec:mlx5_3
}

@test "a module's readings and limits are what ethtool prints, for CMIS and SFF-8636" {
	machine bnxt
	lab_module node1 "${DEV[1]}" cmis celsius=76.5 rx=1,-7.5,0.25,-12 tx=1,2,-3.25,0.5
	lab_module node1 "${DEV[2]}" sff8636 celsius=-7.75 rx=5,-1,-2,-3 tx=1,0.5,-8,2
	lab_module node1 "${DEV[3]}" cmis copper=1
	lab_module node1 "${DEV[4]}" sff8636 copper=1
	lab_module node1 "${DEV[5]}" cmis rx=1,2,dark,dark
	judge
	assert_same "$(facts 1:3 'map(.links[0].module | [.standard, .gbps])')" '[["CMIS",400],["SFF-8636",100]]'
	for n in 1 2 5; do assert_module_agrees $n; done
	assert_alarms nic.light:bnxt_re{1,2} nic.module_heat:bnxt_re{1,2}
	fires nic.light fail bnxt_re1 'lane 4 receives -12.0 dBm, below its alarm limit of -9.9'
	fires nic.light fail bnxt_re2 'lane 3 sends -8.0 dBm'
	fires nic.light skip bnxt_re3 copper
	fires nic.light skip bnxt_re4 copper
	fires nic.module_heat warn bnxt_re1 '76.5 C, above its warning limit of 75'
}

@test "errors that rise are found while the node is read and with --watch, and totals are no alarm" {
	machine mlx5
	judge
	assert_alarms
	quiet nic.fec_errors
	control "corrected ${DEV[2]} 4000000000" "uncorrectable ${DEV[5]} 5000"
	judge
	assert_alarms nic.fec_errors:mlx5_{2,5}
	control "corrected ${DEV[2]} 17000000"
	judge --watch 2
	assert_alarms nic.fec_errors:mlx5_{2,5}
	fires nic.fec_errors warn mlx5_2 'rate is 4.0e-05'
	fires nic.fec_errors fail mlx5_5 'could not correct'
}

@test "a bond's member is named, and a user without CAP_NET_ADMIN gets all but the modules" {
	machine bnxt bond non-root
	control 'top all 200'
	lab_module node1 "${DEV[6]}" cmis celsius=85
	judge
	assert_alarms nic.module_heat:bnxt_re_bond6
	fires nic.module_heat fail bnxt_re_bond6 "${DEV[6]}: its module is at 85.0 C"
	run --separate-stderr as_tester node1 mori diagnose --root $ROOT --live --only $RULES
	assert_status 0
	assert_contains "$output" 'root would add nic.light, nic.module_heat'
	run --separate-stderr as_tester node1 mori diagnose --root $ROOT --live --only $RULES --json
	quiet nic.fec
	quiet nic.fec_errors
	fires nic.light unknown bnxt_re_bond0 CAP_NET_ADMIN
}

@test "an old ionic's first page gives readings without limits, and an unknown module is not read" {
	machine ionic
	control 'first-page all' 'top all 10' "top ${DEV[1]} 100" "fec ${DEV[2]} off"
	lab_module node1 "${DEV[1]}" sff8636
	judge
	assert_alarms
	assert_same "$(facts 1 '.links[0].module | [.temperature, .rx_power.values, .vendor]')" \
		'[{"values":[47.25]},[0.5,-0.25,1.1,-1.3],null]'
	fires nic.light unknown ionic_1 'limits were not read'
	fires nic.fec unknown ionic_2
	refute_contains "$(guest dmesg)" 'unknown xcvr'
}

@test "a module that hangs its driver costs a brief check under a second, and mori can exit" {
	machine mlx5
	control "delay ${DEV[7]} 12000"
	start=$SECONDS
	run --separate-stderr guest mori check --root $ROOT --live --passive --scope node --only $RULES --json
	took=$((SECONDS - start))
	control "delay ${DEV[7]} 0"
	assert_status 0
	((took <= 5 && SECONDS - start >= 12))
	fires nic.light unknown mlx5_7 'did not answer in time'
	assert_finding nic.light pass mlx5_0
}
