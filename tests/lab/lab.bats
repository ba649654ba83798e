#!/usr/bin/env bats
# The lab itself: a fault that is not really injected would let other tests pass for nothing.
# shellcheck disable=SC2016,SC2154 # the guests expand these; bats sets stderr
load ../helpers
load lab

setup_file() { [[ -z ${MORI_TEST_FULL:-} ]] || lab_start 2 2; }
teardown_file() { lab_stop; }
setup() { only_in_full; }

# usage: reaches NODE RAIL NODE RAIL [PING OPTION...]
reaches() {
	on "$1" ping -c 1 -W 10 -I "$(lab_address "$1" "$2")" "${@:5}" "$(lab_address "$3" "$4")"
}

# The status tells silence from a ping that could not run.
refute_reaches() { run -1 reaches "${@:1:4}" -W 1 "${@:5}"; }

# usage: write_bw ADDRESS [OPTION...] -- from node1's rxe0 to node2's rxe1
write_bw() {
	local options=(-F -x 1 -n 20 -s 8192 "${@:2}") server
	on node2 timeout 120 ib_write_bw -d rxe1 "${options[@]}" </dev/null >/dev/null 3>&- &
	server=$!
	lab_wait 60 on node2 grep -qs ':4853 0*:0000 0A' /proc/net/tcp /proc/net/tcp6
	on node1 ib_write_bw -d rxe0 "${options[@]}" "$1"
	wait $server
}

port_is() { [[ $(on "$1" cat "/sys/class/infiniband/rxe$2/ports/1/state") == *"$3" ]]; }
none_match() { ! pgrep -f "$1"; }

@test "run passes on arguments, input, output and status, and leaves nothing" {
	run --separate-stderr "$TESTS/lab/run" --nodes 1 --rails 1 -- sh -c \
		'. /lab/settings; echo "${SHARE%/share}" >&2; printf "[%s]" "$@" "$PWD"; cat; exit 7' \
		sh "it's" '' '$x *\n' <<<input
	assert_status 7
	[[ $output == "[it's][][\$x *\\n][$(cd "$TESTS/.." && pwd -P)]input" ]]
	[[ $stderr == /tmp/mori-lab.* && ! -e $stderr ]]
	none_match "$stderr"
}

@test "a lab ends when its script is killed outright" {
	local script folder
	bash -c 'source "$1"; lab_start 1 1; echo "$LAB_DIR" >"$2"; exec sleep 600' \
		bash "$TESTS/lab/lab.bash" "$BATS_TEST_TMPDIR/folder" 3>&- &
	script=$!
	lab_wait 600 test -s "$BATS_TEST_TMPDIR/folder"
	folder=$(<"$BATS_TEST_TMPDIR/folder")
	pgrep -f "$folder"
	kill -KILL $script
	lab_wait 60 test ! -e "$folder"
	none_match "$folder"
}

@test "on reports a signal and a deadline" {
	run on node2 sh -c 'kill -INT $$'
	assert_status 130
	LAB_TIMEOUT=2 run on node2 sh -c 'sleep 60; echo late'
	assert_status 124
	[[ -z $output ]]
}

@test "root and tester log in without a prompt, with mori and unlimited memlock" {
	run -0 on node2 ssh "$(lab_address node1)" 'ulimit -l; mori --version'
	[[ $output == unlimited$'\n'"$("$MORI" --version)" ]]
	run -0 as_tester node1 ssh peer 'echo $USER $HOSTNAME; sudo -n id -u'
	[[ $output == $'tester node2\n0' ]]
}

@test "RDMA crosses rails, and its DSCP is counted on the wire" {
	lab_dscp_start node1
	write_bw node2 --tclass 104
	run -0 lab_dscp_counts node1
	[[ $output =~ ^26\ ([0-9]+)$ ]]
	((BASH_REMATCH[1] >= 40))
}

@test "link down, a changed MTU and a removed mori show, until healed" {
	lab_link_down node2 1
	lab_mtu node2 0 1500
	lab_remove_mori node2
	lab_wait 30 port_is node2 1 DOWN
	run -0 on node2 sh -c 'ibv_devinfo -d rxe0; ! command -v mori'
	[[ $output =~ active_mtu:[[:space:]]+1024 ]]
	lab_heal
	lab_wait 30 port_is node2 1 ACTIVE
	reaches node1 0 node2 0 -M 'do' -s 4172
	on node2 mori --version
}

@test "a dropping rail and a switch's MTU lose packets silently, until healed" {
	lab_drop node2 1
	lab_switch_mtu node2 0 1500
	port_is node2 1 ACTIVE
	refute_reaches node1 0 node2 1
	refute_reaches node1 0 node2 0 -s 1473
	reaches node1 0 node2 0 -s 1472
	lab_heal
	reaches node1 0 node2 1 -s 4000
}

@test "a rail-only fabric joins equal rails of different nodes and nothing else" {
	reaches node1 0 node1 1
	lab_rail_only
	reaches node1 1 node2 1
	refute_reaches node1 0 node2 1
	refute_reaches node1 0 node1 1
	lab_heal
}

@test "loss takes some packets, and throttling delays them" {
	lab_loss node2 0 30
	run -0 reaches node1 0 node2 0 -q -c 60 -i 0.01
	[[ $output =~ \ ([0-9]+)\ received ]]
	((BASH_REMATCH[1] < 55))
	# 20 kB beyond the burst take 400 ms at this rate.
	lab_throttle node2 1 400kbit
	run -0 reaches node1 0 node2 1 -s 30000
	[[ $output =~ time=([0-9]+) ]]
	((BASH_REMATCH[1] >= 350))
	lab_heal
	run -0 on node2 sh -c 'tc qdisc; tc -n switch qdisc'
	refute_contains "$output" tbf
}

@test "a routed fabric lowers the TTL, until healed" {
	lab_routed
	run -0 on node1 ping -c 1 -W 10 -I 198.18.1.10 198.18.2.11
	assert_contains "$output" ttl=63
	lab_heal
	run -0 reaches node1 0 node2 1
	assert_contains "$output" ttl=64
}

# usage: dcb_script LINE... -- dcb's status says nothing of a refusal, so tests read settings back
# One process a line: in a batch, dcb takes the answer to one request for the next one's.
dcb_script() { on node1 sh -c 'for line; do dcb -N $line; done' sh "$@"; }

@test "mlx5 netdevs replace APP entries, check the ETS sum and trade pause for PFC" {
	lab_dcb node1 mlx5 m0
	run dcb_script 'app add dev m0 dscp-prio 26:3' 'app add dev m0 dscp-prio 26:4' \
		'app add dev m0 dgram-port-prio 4791:3' 'app show dev m0' \
		'ets set dev m0 tc-tsa 0:ets 1:ets tc-bw all:0 0:10 1:90' 'pfc set dev m0 prio-pfc 3:on' \
		'ets set dev m0 tc-tsa 1:strict tc-bw all:0 0:10 1:90' 'ets show dev m0 tc-tsa'
	[[ $output =~ dscp-prio\ 26:4\ *$'\n' ]]
	refute_contains "$output" 4791
	assert_contains "$output" 'tc-tsa 0:ets 1:ets 2:vendor'
	[[ $(lab_dcb_port node1 m0) == 'sets=6 flaps=1 map='*22233433333*' trust=dscp' ]]
	run -0 on node1 sh -c 'ethtool -a m0; ethtool -A m0 rx on; dcb pfc show dev m0 prio-pfc'
	[[ $output =~ RX:[[:space:]]+off.*3:off ]]
}

@test "bnxt netdevs want ETS first and host mode, and keep within pfc_cap" {
	lab_dcb node1 bnxt b0
	run dcb_script 'pfc set dev b0 prio-pfc 1:on' \
		'ets set dev b0 prio-tc 3:1 6:2 tc-tsa 0:ets 1:ets tc-bw 0:10 1:90' \
		'pfc set dev b0 prio-pfc 3:on' 'pfc set dev b0 prio-pfc 0:on' \
		'ets set dev b0 tc-tsa 0:vendor tc-bw 0:0 1:100' \
		'app add dev b0 dscp-prio 26:3 26:4'
	lab_dcb_control node1 'firmware b0'
	run dcb_script 'pfc set dev b0 prio-pfc all:off' 'dcbx set dev b0 host ieee' \
		'pfc show dev b0 prio-pfc' 'ets show dev b0 tc-tsa' 'app show dev b0' 'dcbx show dev b0'
	assert_contains "$output" 'prio-pfc 0:off 1:off 2:off 3:on'
	assert_contains "$output" 'tc-tsa 0:ets 1:ets 2:strict'
	assert_contains "$output" 'dscp-prio 26:3 26:4'
	assert_contains "$output" 'lld-managed ieee'
}

@test "chosen DCB sets are refused or ignored, until a reset" {
	lab_dcb_control node1 remove 'mlx5 m0' 'bnxt b0' 'refuse 2' 'ignore pfc m0' 'refuse app-add b0'
	run dcb_script 'app add dev m0 dscp-prio 1:1' 'app add dev m0 dscp-prio 2:2' \
		'app add dev m0 dscp-prio 3:3' 'pfc set dev m0 prio-pfc 3:on' \
		'app add dev b0 dscp-prio 0:5' 'app show dev m0' 'app show dev b0' 'pfc show dev m0 prio-pfc'
	assert_contains "$output" 'dscp-prio 1:1 3:3'
	assert_contains "$output" 3:off
	# Listed, yet not in the hardware.
	assert_contains "$output" 'dscp-prio 0:5'
	assert_contains "$(lab_dcb_port node1 b0)" map=0
	[[ $(lab_dcb_sets node1) == 5 ]]
	lab_dcb_control node1 reset
	run -0 dcb_script 'app show dev m0' 'pfc set dev m0 prio-pfc 3:on' 'pfc show dev m0 prio-pfc'
	[[ $output == 'prio-pfc '*3:on* ]]
}

@test "a guest shares a described machine's files, tools and netdevs with the host" {
	lab_describe node1 mlx5 storage
	put etc/mori/mori.conf first
	run -0 on node1 sh -ec 'cat "$0/etc/mori/mori.conf"; echo second >"$0/etc/mori/mori.conf"
		mlxconfig -d mlx5_7 -y set CNP_DSCP_P1=46 >/dev/null
		dcb pfc show dev "$1" prio-pfc; dcb ets show dev "$2" tc-bw' \
		"$NODE" "$(nic_netdev mlx5_7)" "$(nic_netdev bnxt_re0)"
	[[ $output == first*3:on*'0:10 1:90'* ]]
	[[ $(<"$NODE/etc/mori/mori.conf") == second ]]
	[[ $(tool_state mlx5_7 | jq -r '.nv.CNP_DSCP_P1[2]') == 46 ]]
	put etc/mori/mori.conf third
	[[ $(on node1 cat "$NODE/etc/mori/mori.conf") == third ]]
}
