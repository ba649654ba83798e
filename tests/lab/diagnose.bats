#!/usr/bin/env bats
# diagnose on a running kernel: verbs, netlink, ethtool, /dev/kmsg and live counters.
# shellcheck disable=SC2154,SC2153,SC2016 # bats sets output, lab_describe NODE; guests expand $
load ../helpers
load lab

setup_file() { lab_start 2 3; }
teardown_file() { lab_stop; }
teardown() { lab_heal; }

diagnose() { run --separate-stderr on node1 mori diagnose --json "$@"; }

alarms() { jq -r '[.findings[] | select(.status | IN("warn", "fail")).rule] | unique | join(" ")' <<<"$output"; }

@test "a healthy node has no alarm, and its snapshot gives the same report on another machine" {
	diagnose
	assert_status 0
	assert_contains "[$(alarms)]" "[]"
	assert_finding nic.abi pass rxe0
	assert_finding kernel.log pass
	lab_link_down node1 1
	diagnose --save "$LAB_SHARE/node1.json"
	assert_status 1
	assert_blamed node1/rxe1
	diff <(echo "$output") <("$MORI" diagnose --from "$LAB_SHARE/node1.json" --json)
}

@test "without root it passes, and says what root would add" {
	run --separate-stderr as_tester node1 mori diagnose
	assert_status 0
	assert_contains "$output" "root would add kernel.log"
}

@test "the kernel's own log and dmesg's formats give the same fault" {
	on node2 sh -c 'echo "infiniband rxe1: FW heartbeat stalled at 7" >/dev/kmsg'
	for command in 'mori diagnose --json' 'dmesg | mori diagnose --json --log -' \
		'dmesg -T | mori diagnose --json --log -'; do
		run --separate-stderr on node2 sh -c "$command"
		assert_blamed node2/rxe1
		assert_finding kernel.nic_firmware fail rxe1 '): "infiniband rxe1: FW heartbeat stalled at 7"'
	done
	on node2 sh -c 'echo "infiniband rxe1: FW heartbeat restored at 8" >/dev/kmsg'
	run --separate-stderr on node2 mori diagnose --json
	assert_status 0
	assert_finding kernel.nic_firmware info rxe1 recovered
}

@test "host.arp reads the kernel's settings and routing rules" {
	on node1 sysctl -qw net.ipv4.conf.{all,r0,r1,r2}.arp_ignore=0
	diagnose --only host.arp
	unprotected=$output
	on node1 sh -c 'sysctl -qw net.ipv4.conf.all.arp_filter=1; ip rule del from 192.0.2.12 iif lo'
	diagnose --only host.arp
	on node1 sh -c 'sysctl -qw net.ipv4.conf.all.arp_filter=0 net.ipv4.conf.all.arp_ignore=1
		ip rule add priority 10 from 192.0.2.12 iif lo table 102'
	assert_finding host.arp pass rxe0 "routing table of its own"
	assert_finding host.arp warn rxe2 "no source routing"
	output=$unprotected
	assert_finding host.arp warn rxe0 "192.0.2.0/24"
}

@test "--watch names the throttled rail of a running job, which goes on" {
	[[ ${MORI_TEST_FULL:-} ]] || skip 'slow: run with --full'
	lab_throttle node1 1 1mbit
	for node in node2 node1; do
		on $node sh -c 'for rail in 0 1 2; do
			ib_write_bw -d rxe$rail -x 1 -p 1860$rail -s 16384 -t 4 -u 20 --run_infinitely $0 >/dev/null 2>&1 &
		done' "${server:-}"
		[[ -n ${server:-} ]] || lab_wait 120 on node2 sh -c '[ "$(ss -Hltn "sport >= 18600" | wc -l)" -ge 3 ]'
		server=node2
	done
	lab_wait 120 on node1 sh -c 'for rail in 0 1 2; do [ "$(cat /sys/class/net/r$rail/statistics/tx_bytes)" -gt 200000 ] || exit; done'
	diagnose --watch 4 --only nic.watch_throughput
	running=$(on node1 pgrep -c ib_write_bw)
	# A server may end with its client, and leave nothing to kill.
	on_all sh -c 'pkill -KILL ib_write_bw || [ $? = 1 ]'
	assert_finding nic.watch_throughput warn rxe1 "it sent"
	assert_json '.inventory[0].watch[1].tx_gbps | . > 0 and . < 0.002' true
	[[ $running == 3 ]]
}

@test "--baseline names the rail that was throttled since check saved its figures" {
	[[ ${MORI_TEST_FULL:-} ]] || skip 'slow: run with --full'
	run on node1 mori check node2 --devices rxe0,rxe1 --save "$LAB_SHARE/before.json"
	assert_status 0
	lab_throttle node1 1 2mbit
	run --separate-stderr on node1 mori check node2 --devices rxe0,rxe1 --json \
		--baseline "$LAB_SHARE/before.json" --save "$LAB_SHARE/after.json"
	assert_finding fabric.baseline warn node1/rxe1 "lost"
	diff <(jq .findings <<<"$output") <("$MORI" diagnose --json --from "$LAB_SHARE/after.json" \
		--baseline "$LAB_SHARE/before.json" | jq .findings)
}

@test "pause frames come from ethtool's statistics" {
	[[ ${MORI_TEST_FULL:-} ]] || skip 'slow: run with --full'
	lab_describe node1 mlx5
	rm "$NODE/tools/mlxconfig" # slow in a guest, and not needed here
	lab_dcb_control node1 "pauses $(nic_netdev mlx5_6) 7000000"
	diagnose --root "$NODE" --live --only nic.pauses
	assert_finding nic.pauses warn mlx5_6 "had 7000000 pause frames received"
	assert_finding nic.pauses pass mlx5_0
}
