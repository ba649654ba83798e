#!/usr/bin/env bats
# The host, containers, variables and counters.
# shellcheck disable=SC2154 # bats sets output
load diagnose

# usage: ipv4 SETTING VALUE -- on every interface
ipv4() {
	for file in "$NODE"/proc/sys/net/ipv4/conf/*/arp_ignore; do put "${file%/*}/$1" "$2"; done
}

# Moves ionic_1 into the subnet of ionic_0.
share_subnet() {
	put "$(nic_path ionic_1)/ports/1/gids/1" 0000:0000:0000:0000:0000:ffff:0a0a:0002
	sed -i 's/00000B0A/00000A0A/' "$NODE/proc/net/route"
}

# usage: watch_while COMMAND... -- runs it between the two samples of --watch
watch_while() {
	local out=$BATS_TEST_TMPDIR/watch pid
	rm -f "$out.pipe" && mkfifo "$out.pipe"
	"$MORI" diagnose --root "$NODE" --json --only "$NODE_RULES" --watch 60 --save "$out.saved" \
		>"$out" 2>"$out.pipe" 3>&- &
	pid=$!
	read -rt 60 <"$out.pipe"
	assert_contains "$REPLY" "watching 8 NICs"
	"$@"
	kill -INT $pid
	wait $pid
	output=$(<"$out")
}

# usage: every_nic FILE VALUE
every_nic() {
	for nic in mlx5_{0..7}; do counter "$nic" "$1" "$2"; done
}

# usage: traffic WORDS -- mlx5_5 sends that many, and the others 10^12
traffic() {
	every_nic counters/port_xmit_data $((10 ** 12))
	counter mlx5_5 counters/port_xmit_data "$1"
}

@test "host.numa_balancing: on warns" {
	machine ionic
	diagnose
	quiet host.numa_balancing
	put proc/sys/kernel/numa_balancing 1
	diagnose
	fires host.numa_balancing warn "" "sysctl -w kernel.numa_balancing=0"
}

@test "host.arp: only a shared subnet needs the ARP settings" {
	machine ionic
	ipv4 arp_ignore 0
	diagnose
	quiet host.arp
	share_subnet
	diagnose
	fires host.arp warn ionic_1 "10.10.0.0/24"
	assert_alarms host.arp:ionic_0 host.arp:ionic_1
	put proc/sys/net/ipv4/conf/all/arp_ignore 1
	diagnose
	quiet host.arp
}

@test "host.arp: arp_filter works with source routing, and only with it" {
	machine ionic
	share_subnet
	ipv4 arp_ignore 0
	ipv4 arp_filter 1
	diagnose
	fires host.arp unknown ionic_1
	judge_edited '.nics[].ip.source_routed = true'
	quiet host.arp
	judge_edited '.nics[].ip.source_routed = false'
	fires host.arp warn ionic_1 "no source routing"
}

@test "host.network: a container with its own network is the cause of missing GIDs" {
	machine bnxt container
	diagnose
	quiet host.network
	rm -r "$NODE"/sys/class/infiniband/*/{device/net,ports/1/gids/*,ports/1/gid_attrs/*/*}
	rm "$NODE"/sys/class/net/en*
	diagnose
	fires host.network fail "" "--network host"
	assert_cause nic.gid host.network
}

@test "host.mounts: a container for bnxt is told which mounts it lacks" {
	machine bnxt container
	diagnose
	quiet host.mounts
	rm -r "$NODE"/sys/kernel/config/*
	diagnose
	fires host.mounts info "" "-v /sys/kernel/config:/sys/kernel/config"
}

@test "host.env_names: a near miss warns, and a stranger is only noted" {
	machine ionic
	for name in "${!MORI_@}"; do unset "$name"; done
	MORI_RDMA_TC=104 diagnose
	quiet host.env_names
	MORI_OF_THE_FUTURE=1 diagnose
	assert_alarms
	MORI_RDMA_DEVICE=ionic_0 mori_rdma_tc=104 diagnose
	fires host.env_names warn "" "did you mean MORI_RDMA_DEVICES?"
	fires host.env_names warn "" "did you mean MORI_RDMA_TC?"
}

@test "host.env_values: each kind of value is checked" {
	machine ionic
	MORI_RDMA_SL=3 MORI_IB_GID_INDEX=1 MORI_SHMEM_HEAP_SIZE=1.5G MORI_ENABLE_RAIL_ONLY=on \
		MORI_EP_LAUNCH_CONFIG_MODE=AUTO MORI_SHMEM_TIMEOUT=0.5 MORI_IO_QP_PER_TRANSFER=32 diagnose
	quiet host.env_values
	for setting in MORI_RDMA_TC=300 MORI_RDMA_SL=three MORI_SHMEM_HEAP_SIZE=big \
		MORI_ENABLE_RAIL_ONLY=2 MORI_IB_PATH_MTU=1500 MORI_IB_GID_INDEX=-2 \
		MORI_SHMEM_TIMEOUT=5m MORI_IO_QP_PER_TRANSFER=33 MORI_SHMEM_TRANSPORT=TCP; do
		run --separate-stderr env "$setting" "$MORI" diagnose --root "$NODE" --json --only host
		fires host.env_values fail "" "${setting%=*} is '${setting#*=}'"
	done
	MORI_ENABLE_SDMA=2 MORI_SHMEM_MODE=static MORI_IO_QP_MAX_CQE=4k diagnose
	fires host.env_values warn "" MORI_SHMEM_MODE
	assert_status 0
}

@test "host.env_conflicts: settings that this node cannot meet" {
	machine ionic
	MORI_IB_PATH_MTU=4096 MORI_SOCKET_IFNAME=lo MORI_SHMEM_HEAP_SIZE=16G MORI_IO_RDMA_NIC_IDX=7 diagnose
	quiet host.env_conflicts
	MORI_SOCKET_IFNAME=eth9 diagnose
	fires host.env_conflicts fail "" "no such interface"
	MORI_SOCKET_IFNAME=lo judge_edited '.interfaces[] += {ipv4: false, ipv6: false}'
	fires host.env_conflicts fail "" "has no address"
	MORI_SHMEM_HEAP_SIZE=200G diagnose
	fires host.env_conflicts fail "" "only 192 GiB"
	MORI_IO_RDMA_NIC_IDX=8 MORI_DISABLE_P2P=1 diagnose
	fires host.env_conflicts warn "" "from 0 to 7"
	fires host.env_conflicts warn "" "xGMI"
	put "sys/class/net/$(nic_netdev ionic_2)/mtu" 1500
	MORI_IB_PATH_MTU=4096 diagnose
	fires host.env_conflicts fail "" "MTU of ionic_2 is 1024"
}

@test "host.env_interface: the interface where jobs meet is named" {
	machine ionic mgmt
	diagnose
	assert_finding host.env_interface pass "" eno1
	machine ionic
	diagnose
	fires host.env_interface info "" MORI_SOCKET_IFNAME
}

@test "every variable that the runtime reads is known to diagnose" {
	mapfile -t names < <(grep -rohE --include='*.c' '"MORI_[A-Z0-9_]+[A-Z0-9]"' "$TESTS"/../{runtime,vendors} |
		tr -d '"' | sort -u)
	((${#names[@]} > 10))
	run --separate-stderr env -i "${names[@]/%/=}" "$MORI" diagnose --json --only host.env_names
	assert_json '.findings[].message' "no MORI_ variable is misspelt"
}

@test "nic.flaps: more than its siblings, or many" {
	machine mlx5
	for nic in mlx5_{0..7}; do put "sys/class/net/$(nic_netdev "$nic")/carrier_changes" 7; done
	diagnose
	quiet nic.flaps
	put "sys/class/net/$(nic_netdev mlx5_3)/carrier_changes" 15
	diagnose
	assert_alarms nic.flaps:mlx5_3
	every_nic counters/link_downed 40
	diagnose
	fires nic.flaps info mlx5_0 "40 times"
	assert_alarms
	every_nic counters/link_downed 255
	diagnose
	fires nic.flaps warn mlx5_0 "what they share"
	counter mlx5_7 counters/link_downed 0
	diagnose
	fires nic.flaps warn mlx5_0 "cable"
}

@test "nic.new_flaps: a scheduler is told of flaps since the last run, and may drain for them" {
	local last=$BATS_TEST_TMPDIR/last.json
	prolog() { run --separate-stderr "$MORI" check --root "$NODE" --passive --scope node --json --save "$last" "$@"; }
	machine mlx5
	counter mlx5_3 counters/link_downed 255
	prolog
	assert_status 0
	prolog --baseline "$last" --fail-on nic.new_flaps
	quiet nic.new_flaps
	counter mlx5_3 counters/link_downed 257
	prolog --baseline "$last" --fail-on nic.new_flaps
	assert_status 1
	fires nic.new_flaps fail mlx5_3 "2 times"
	put proc/sys/kernel/random/boot_id another
	prolog --baseline "$last" --fail-on nic.flaps
	assert_finding nic.new_flaps skip mlx5_3 reboot
	fires nic.flaps fail mlx5_3
}

@test "host.shm: the last mount of /dev/shm counts, or else that of /dev" {
	machine bnxt container
	diagnose
	quiet host.shm
	small='tmpfs rw,nosuid,size=65536k,mode=755 0 0'
	put proc/self/mounts "tmpfs /dev $small" "shm /dev/shm $small"
	diagnose
	fires host.shm warn "" "only 64 MiB"
	fires host.shm warn "" "--shm-size"
	for options in size=1048576k size=0k inode64; do
		put proc/self/mounts "shm /dev/shm $small" "shm /dev/shm tmpfs rw,$options 0 0" "tmpfs /dev $small"
		diagnose
		quiet host.shm
	done
	put proc/self/mounts "tmpfs /dev $small"
	put run/secrets/kubernetes.io/token ''
	diagnose
	fires host.shm warn "" emptyDir
	rm "$NODE/proc/self/mounts"
	diagnose
	fires host.shm unknown
}

@test "nic.errors: each vendor's counters are understood, and the one bad NIC is named" {
	for case in ionic:ionic_6:tx_rdma_ack_timeout bnxt:bnxt_re6:seq_err_naks_rcvd \
		mlx5:mlx5_6:local_ack_timeout_err; do
		IFS=: read -r vendor nic file <<<"$case"
		machine "$vendor"
		diagnose
		quiet nic.errors
		counter "$nic" "hw_counters/$file" 91316
		diagnose
		fires nic.errors warn "$nic" "91316 retransmissions (the other NICs 0)"
		assert_alarms "nic.errors:$nic"
		[[ $vendor == ionic ]] && file=tx_rdma_retx_pkts || file=roce_adp_retrans
		counter "$nic" "hw_counters/$file" 173663
		diagnose
		fires nic.errors warn "$nic" "173663 resent packets"
	done
}

@test "nic.errors: CRC errors point at the cable, and resent packets are weighed against the traffic" {
	machine mlx5
	diagnose
	quiet nic.counters
	put "sys/class/net/$(nic_netdev mlx5_2)/statistics/rx_crc_errors" 5000
	counter mlx5_4 hw_counters/roce_adp_retrans 170000
	rm "$NODE/sys/class/net/$(nic_netdev mlx5_6)/statistics/rx_crc_errors"
	diagnose
	fires nic.errors warn mlx5_2 "5000 damaged frames"
	assert_json '.findings[] | select(.rule == "nic.errors" and .device == "mlx5_2").fix | [test("cable"), test("PFC")]' '[true,false]'
	fires nic.errors warn mlx5_4 "170000 resent packets"
	fires nic.counters unknown mlx5_6 CRC
	assert_alarms nic.errors:mlx5_{2,4}
	every_nic counters/port_xmit_data $((10 ** 13))
	diagnose
	assert_alarms nic.errors:mlx5_2
}

@test "nic.counters: an InfiniBand counter that has stopped warns, whatever the traffic" {
	machine mlx5 infiniband
	every_nic counters/port_xmit_data $((10 ** 15))
	counter mlx5_0 counters/link_error_recovery 2
	diagnose
	quiet nic.counters
	assert_alarms
	every_nic counters/port_xmit_discards 65535
	counter mlx5_1 counters/link_error_recovery 255
	counter mlx5_2 counters/local_link_integrity_errors 15
	diagnose --watch 0.1
	fires nic.counters warn mlx5_0 "port_xmit_discards"
	fires nic.counters warn mlx5_0 "perfquery -R -C mlx5_0 -P 1"
	fires nic.errors warn mlx5_1 "255 link error recoveries"
	fires nic.errors warn mlx5_2 "15 link integrity errors"
	fires nic.watch_errors unknown mlx5_0
}

@test "nic.errors: errors everywhere are weighed against the traffic" {
	machine mlx5
	every_nic hw_counters/packet_seq_err 50000
	diagnose
	fires nic.errors warn mlx5_0
	every_nic counters/port_xmit_data $((10 ** 15))
	diagnose
	assert_alarms
}

@test "nic.pauses and nic.congestion: only a NIC that stands out warns" {
	machine mlx5
	diagnose
	quiet nic.congestion
	fires nic.pauses unknown mlx5_0
	judge_edited '.nics[].counters.pause_sent = 0'
	quiet nic.pauses
	every_nic hw_counters/rp_cnp_handled 5000000
	counter mlx5_1 hw_counters/rp_cnp_handled 900000000
	judge_edited '.nics[].counters.pause_sent = 200000 | .nics[4].counters.pause_sent = 70000000'
	fires nic.pauses warn mlx5_4 "70000000 pause frames sent"
	fires nic.congestion warn mlx5_1 "CNPs received"
	assert_alarms nic.congestion:mlx5_1 nic.pauses:mlx5_4
	counter mlx5_1 counters/port_xmit_data $((10 ** 15)) # it is the only one in use
	diagnose
	assert_alarms
}

@test "--watch: even traffic is quiet, and what was counted before does not count" {
	machine mlx5
	counter mlx5_2 hw_counters/packet_seq_err 500
	watch_while traffic $((10 ** 12))
	quiet nic.watch_throughput
	quiet nic.watch_errors
	quiet nic.watch_congestion
	assert_json '.inventory[0].watch[0] | .tx_gbps * .seconds / 32000 * 1000 | round' 1000
}

@test "--watch: the NIC that lags, retransmits or gets the CNPs is named" {
	trouble() {
		traffic $((3 * 10 ** 11))
		counter mlx5_2 hw_counters/packet_seq_err 5000
		counter mlx5_7 hw_counters/rp_cnp_handled 9000000
	}
	machine mlx5
	watch_while trouble
	fires nic.watch_throughput warn mlx5_5
	fires nic.watch_errors warn mlx5_2 "retransmissions"
	fires nic.watch_congestion warn mlx5_7 "CNPs received"
	assert_alarms nic.watch_congestion:mlx5_7 nic.watch_errors:mlx5_2 nic.watch_throughput:mlx5_5
	run "$MORI" diagnose --from "$BATS_TEST_TMPDIR/watch.saved"
	assert_contains "$output" "Watched, per second"
}

@test "--watch: idle NICs do not hide the slower of a job's two" {
	machine mlx5
	judge_edited '.nics[].watch = {seconds: 1, tx_bytes: 0, rx_bytes: 0}
		| .nics[0].watch.tx_bytes = 4e10 | .nics[1].watch.tx_bytes = 4e9'
	assert_alarms nic.watch_throughput:mlx5_1
	judge_edited '.nics[0].watch.link_downs = 1'
	fires nic.watch_errors warn mlx5_0 "reseat"
}

@test "--watch: an idle node and a counter that was reset are not passes" {
	machine mlx5
	counter mlx5_1 counters/port_xmit_data 1000
	watch_while counter mlx5_1 counters/port_xmit_data 0
	assert_finding nic.watch_throughput skip mlx5_0 "idle"
	assert_finding nic.watch_throughput unknown mlx5_1 "reset"
}
