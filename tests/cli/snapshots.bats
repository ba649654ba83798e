#!/usr/bin/env bats
# Several snapshots as a cluster: how they are named, their addresses, and the reports on them.
# shellcheck disable=SC2154,SC2016 # bats sets output; jq has variables of its own
load diagnose
load ../prometheus

setup_file() {
	machine mlx5 mgmt
	diagnose --save "$BATS_FILE_TMPDIR/node.json"
}

# usage: save NUMBER [JQ_EDIT] -- writes fleet/gpuNUMBER.json, with addresses of its own
save() {
	jq -c --arg n "$1" '.nodes[0] |= (.name = "gpu\($n)" | .hostname = .name | .id = .name
		| .nics[].guid += $n | (.nics[] | .gid, .addresses[]?).address |= sub("1$"; $n) | '"${2:-.})" \
		"$BATS_FILE_TMPDIR/node.json" >"fleet/gpu$1.json"
}

setup() {
	cd "$BATS_TEST_TMPDIR" || return
	mkdir fleet
	for number in 1 2 10; do save $number; done
}

check() { run --separate-stderr "$MORI" check --only "$NODE_RULES" "$@"; }
assert_duplicates() { assert_json '[.findings[] | select(.rule == "nic.address" and .status == "fail").message] | unique[]' "$1"; }

@test "--from takes a glob or a folder, with options on either side" {
	echo notes >fleet/README
	check --from fleet --json
	assert_status 0
	assert_json .untested '["gpu1","gpu2","gpu10"]'
	check --from fleet/*.json --json
	assert_json .untested '["gpu1","gpu10","gpu2"]'
	run --separate-stderr "$MORI" diagnose --json --from fleet/gpu{1,2}.json --only host.baseline --baseline fleet
	quiet host.baseline
	assert_json '[.inventory[].name]' '["gpu1","gpu2"]'
	check --from fleet/gpu1.json node2
	assert_status 64
	mkdir empty
	check --from fleet empty
	assert_status 2
	assert_contains "$stderr" "empty has no snapshot"
	echo '{}' >fleet/report.json
	check --from fleet
	assert_status 2
	assert_contains "$stderr" "fleet/report.json is not a snapshot"
}

@test "nic.address: both holders are named once, across nodes" {
	check --from fleet --json
	quiet nic.address
	save 2 '.nics[3].addresses[0].address = "10.10.0.1"'
	check --from fleet --json
	assert_blamed gpu1/mlx5_0 gpu2/mlx5_1
	save 2 '.nics[].addresses[].address |= sub("2$"; "1")'
	check --from fleet
	assert_contains "$output" "1. FAIL gpu1 mlx5_0 and gpu2 mlx5_0 both have 10.10.0.1 (nic.address)"
	[[ $(grep -c 'both have' <<<"${output#*What to do}") == 8 && $(grep -c ' fix ' <<<"$output") == 1 ]]
	refute_contains "$output" " 2. "
	save 2 '.nics[3].gid.address = "10.10.0.1" | del(.nics[].addresses)'
	check --from fleet --json
	assert_blamed gpu1/mlx5_0 gpu2/mlx5_1
}

@test "nic.address: a machine that was saved twice is no duplicate, and a clone is" {
	cp fleet/gpu1.json fleet/again.json
	jq '.nodes[0].id = "rebooted"' fleet/gpu1.json >fleet/later.json
	check --from fleet --json
	quiet nic.address
	jq '.nodes[0] |= (.id = "clone" | .nics[0].guid = "other")' fleet/gpu2.json >fleet/twin.json
	check --from fleet --json
	assert_duplicates "gpu2 mlx5_0 and gpu2@twin.json mlx5_0 both have 10.10.0.2"
}

@test "nic.address: within a node, of either family and in any slot, but not across VRFs" {
	# usage: address NIC SLOT GID
	address() {
		counter "$1" "gids/$2" "$3"
		counter "$1" "gid_attrs/types/$2" 'RoCE v2'
		counter "$1" "gid_attrs/ndevs/$2" "$(nic_netdev "$1")"
	}
	machine mlx5
	for nic in mlx5_{0,1}; do address "$nic" 4 fe80::1; done
	address mlx5_2 7 2001:db8::5
	diagnose
	quiet nic.address
	put proc/net/if_inet6 "20010db8000000000000000000000005 04 40 00 c8 $(nic_netdev mlx5_2)"
	diagnose
	fires nic.address fail mlx5_2 "another host on its link answered for 2001:db8::5"
	address mlx5_3 5 2001:db8::5
	address mlx5_4 3 ::ffff:10.15.0.1
	diagnose
	assert_duplicates $'node1 mlx5_2 and node1 mlx5_3 both have 2001:db8::5\nnode1 mlx5_4 and node1 mlx5_5 both have 10.15.0.1'
	put sys/class/net/red/uevent DEVTYPE=vrf
	ln -s "$NODE/sys/class/net/red" "$NODE/sys/class/net/$(nic_netdev mlx5_4)/master"
	diagnose
	assert_blamed node1/mlx5_{2,3}
}

@test "a node that was not probed is not called healthy, and a slow one is in neither list" {
	save 2 '.nics[].gbps = 200'
	save 3 '.software.numa_balancing = 1'
	check --from fleet --json
	assert_json '[.healthy, .untested]' '[[],["gpu1","gpu3","gpu10"]]'
	check --from fleet --json --strict
	assert_json .untested '["gpu1","gpu10"]'
	check --from fleet
	assert_contains "$output" $'Healthy nodes: 0\n\nNodes without a fault, but not fully tested: 3\n'
}

@test "the page has a row and an inventory for each node, and one fix for eight NICs" {
	save 2 '.nics[].mtu = 1024 | .host.kernel = "<b>6"'
	check --from fleet --format html
	assert_contains "$output" '<td>gpu2</td><td>fail</td><td>8</td><td>8</td><td>&#60;b&#62;6</td>'
	assert_contains "$output" '<td>10.17.0.10</td>'
	[[ $(grep -o 'sudo ip link set' <<<"$output" | wc -l) == 1 ]]
	assert_contains "$output" "Likewise for $(nic_netdev mlx5_1), $(nic_netdev mlx5_2), "
}

@test "metrics have each NIC's rate and counters, and name a device only where it did not pass" {
	save 2 '.nics[0] += {state: "DOWN", watch: {cnp_sent: 2.5}} | .nics[0].counters.link_errors = 7'
	check --from fleet --format prometheus
	grep -qx 'mori_nic_link_bytes_per_second{node="gpu1",device="mlx5_3"} 50000000000' <<<"$output"
	grep -qx 'mori_nic_link_errors_total{node="gpu2",device="mlx5_0"} 7' <<<"$output"
	grep -qx 'mori_nic_cnp_sent_per_second{node="gpu2",device="mlx5_0"} 2.5' <<<"$output"
	[[ $(grep 'rule="nic.port",node="gpu2"' <<<"$output" | cut -d, -f3) == $'device="mlx5_0"} 3\ndevice=""} 0' ]]
	need_promtool
	promtool check metrics <<<"$output"
}

@test "a user's snapshot without needs_root, as release 0.1 wrote it, still says what root would add" {
	describe bnxt non-root
	run "$MORI" diagnose --root "$NODE" --save new.json
	jq 'del(.. | .needs_root?) | .nodes[0].log = { unread: "only root on the host may read it" }' new.json >old.json
	run --separate-stderr "$MORI" diagnose --from old.json --json
	assert_json '[.findings[] | select(.rule == "pcie.acs").fix] | unique[]' "run this as root on the host"
	run --separate-stderr "$MORI" diagnose --from old.json
	for rule in pcie.acs kernel.log; do
		assert_contains "${output#*root would add}" "$rule"
	done
	jq '.nodes[0].nics[].dcqcn = { unread: "niccli failed", fix: "run this as root" }' old.json >tool.json
	run --separate-stderr "$MORI" diagnose --from tool.json --only dcqcn
	assert_contains "$output" "root would add dcqcn.enabled"
}

@test "a counter is unknown for the reason that its NIC's counters are unread" {
	save 2 '.nics[0].counters = { unread: "the driver hung" }'
	check --from fleet/gpu2.json --json
	assert_finding nic.flaps unknown mlx5_0 "the driver hung"
}
