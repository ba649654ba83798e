#!/usr/bin/env bats
# The variables of RCCL, Gloo and HIP, each read by its library's own rules.
# shellcheck disable=SC2154 # bats sets output
load diagnose

# The fabric is mlx5_0 to mlx5_7. The front end is mlx5_8 on eno1, and mlx5_10 on eno2.
setup_file() {
	machine mlx5 mgmt
	mv "$(realpath "$(nic_path mlx5_9)")" "$(dirname "$(realpath "$(nic_path mlx5_9)")")/mlx5_10"
	ln -s "$(readlink "$(nic_path mlx5_9)" | sed 's/9$/10/')" "$(nic_path mlx5_10)"
	rm "$(nic_path mlx5_9)"
	diagnose --save "$BATS_FILE_TMPDIR/node.json"
}

# usage: verdicts RULE [JQ_EDIT] <<<'STATUS|VARIABLES|PART OF MESSAGE OR FIX'...
verdicts() {
	local expected variables part
	while IFS='|' read -r expected variables part; do
		echo "with $variables"
		run --separate-stderr "$MORI" diagnose --json --only "$1" --from <(
			jq --arg variables "$variables" '.nodes[0] |= (.env = ($variables | split(";")
				| map(capture("(?<key>[^=]*)=(?<value>.*)")) | from_entries) | '"${2:-.})" \
				"$BATS_FILE_TMPDIR/node.json")
		assert_json "[.findings[] | [.status, (\"\(.message) \(.fix)\" | contains(\"$part\"))]]" "[[\"$expected\",true]]"
	done
}

@test "the variables reach their rules, where right values raise nothing" {
	NCCL_IB_HCA='=mlx5_0,mlx5_1,mlx5_2,mlx5_3,mlx5_4,mlx5_5,mlx5_6,mlx5_7' NCCL_IB_GID_INDEX=3 \
		NCCL_SOCKET_IFNAME=^lo,docker GLOO_SOCKET_IFNAME=eno1 NCCL_IB_DISABLE=0 \
		ROCR_VISIBLE_DEVICES=GPU-c0de000000000103,4 HIP_VISIBLE_DEVICES=1,0 diagnose
	assert_alarms
	quiet host.env_rccl
	quiet host.env_sockets
	quiet host.env_hip
	assert_json .inventory[0].variables.GLOO_SOCKET_IFNAME eno1
	NCCL_IB_DISABLE=1 NCCL_SOCKET_IFNAME=eth9 GLOO_SOCKET_IFNAME=eth8 ROCR_VISIBLE_DEVICES='' diagnose
	fires host.env_rccl warn "" "unset NCCL_IB_DISABLE"
	fires host.env_sockets fail "" "export NCCL_SOCKET_IFNAME="
	fires host.env_sockets fail "" "export GLOO_SOCKET_IFNAME=eno1"
	fires host.env_hip fail "" "hides all 8"
	NCCL_SOCKET_IFNAME=eth9 NCCL_IB_GID_INDEX=7 HIP_VISIBLE_DEVICES=9 \
		run -0 "$MORI" check --root "$NODE" --passive --scope node
}

@test "NCCL_IB_GID_INDEX is judged on the NICs that RCCL would use" {
	NCCL_IB_GID_INDEX=0x7 NCCL_IB_HCA='=mlx5_1' diagnose
	fires nic.gid_index fail mlx5_1 "NCCL_IB_GID_INDEX is 7, and that slot is empty"
	assert_alarms nic.gid_index:mlx5_1
	NCCL_IB_GID_INDEX=2 diagnose
	fires nic.gid_index fail mlx5_0 "RoCE v1"
	NCCL_IB_GID_INDEX=-1 diagnose
	silent nic.gid_index
}

@test "NCCL_IB_HCA: prefixes, = and ^, ports, and what turns RDMA off" {
	verdicts host.env_rccl <<-'END'
		warn|NCCL_IB_HCA=mlx5_0,mlx5_1,mlx5_2,mlx5_3,mlx5_4,mlx5_5,mlx5_6,mlx5_7|picks mlx5_10, outside
		warn|NCCL_IB_HCA=mlx5|=mlx5_0,mlx5_1,mlx5_2,mlx5_3,mlx5_4,mlx5_5,mlx5_6,mlx5_7
		pass|NCCL_IB_HCA=^=mlx5_8,mlx5_10|
		pass|NCCL_IB_HCA=^mlx5_8:1,mlx5_10,,mlx5_99|
		info|NCCL_IB_HCA=^mlx5_8,mlx5_1|leaves out mlx5_1
		info|NCCL_IB_HCA==mlx5_0:1,mlx5_1:1|leaves out mlx5_2
		warn|NCCL_IB_HCA==mlx5_0, mlx5_1|matches its ' mlx5_1'
		warn|NCCL_IB_HCA=mlx5_0:2|picks no NIC
		warn|NCCL_IB_HCA=ionic|picks no NIC
		warn|NCCL_NET=socket|over TCP
		warn|NCCL_P2P_DISABLE=1|xGMI
		pass|NCCL_IB_DISABLE=true|
	END
	verdicts host.env_rccl '(.nics[] | select(.fabric | not)).state = "DOWN"' <<<'pass|NCCL_IB_HCA=mlx5|'
	verdicts host.env_rccl '.choice.basis = "named" | .nics[0].fabric = false' <<<'pass|NCCL_IB_HCA=^=mlx5_8,mlx5_10|'
}

@test "RCCL takes the first interface that a prefix matches, and Gloo needs every whole name" {
	verdicts host.env_sockets '.interfaces = ([["lo", true, true], ["eth0", false, true], ["eth1", true, true],
		["eth10", true, false], ["docker0", true, true]] | to_entries
		| map({name: .value[0], index: .key, up: .value[1], ipv4: .value[2], ipv6: false}))' <<-'END'
		pass|NCCL_SOCKET_IFNAME=eth1|
		pass|NCCL_SOCKET_IFNAME=ib,eth1|
		pass|NCCL_SOCKET_IFNAME=x|
		fail|NCCL_SOCKET_IFNAME==eth|no interface of this node
		fail|NCCL_SOCKET_IFNAME=eth10|with an address
		fail|NCCL_SOCKET_IFNAME=eth1;NCCL_SOCKET_FAMILY=AF_INET6|with an address
		fail|NCCL_SOCKET_IFNAME=eth0|down
		warn|NCCL_SOCKET_IFNAME=eth|eth0, which is down
		warn|NCCL_SOCKET_IFNAME=^docker|picks lo
		info|NCCL_SOCKET_IFNAME=lo|picks lo
		pass|GLOO_SOCKET_IFNAME=eth1,|
		fail|GLOO_SOCKET_IFNAME=eth|whole names
		fail|GLOO_SOCKET_IFNAME=^lo|whole names
		fail|GLOO_SOCKET_IFNAME=eth1,eth10|no address
		fail|GLOO_SOCKET_IFNAME=eth0|down
	END
	verdicts host.env_sockets '.interfaces = [{name: "eth0", up: true}]' <<<'unknown|GLOO_SOCKET_IFNAME=eth0|'
}

@test "on this machine, the kernel's own list of interfaces is used" {
	GLOO_SOCKET_IFNAME=lo run --separate-stderr "$MORI" diagnose --json --only host.env_sockets
	fires host.env_sockets info "" "picks lo"
}

@test "ROCr filters first, and each list ends at the first entry that its library cannot use" {
	verdicts host.env_hip <<-'END'
		fail|HIP_VISIBLE_DEVICES=9|hides all 8
		fail|CUDA_VISIBLE_DEVICES=|hides all 8
		pass|HIP_VISIBLE_DEVICES=0;CUDA_VISIBLE_DEVICES=9|1 of the 8
		warn|HIP_VISIBLE_DEVICES=0, 1|up to ' 1'
		pass|ROCR_VISIBLE_DEVICES=0, 0x1,|2 of the 8
		pass|HIP_VISIBLE_DEVICES=0,0,1|2 of the 8
		warn|ROCR_VISIBLE_DEVICES=0,0,1|1 of the 8
		pass|HIP_VISIBLE_DEVICES=0,1,-1|2 of the 8
		pass|HIP_VISIBLE_DEVICES=0,1,2,3,4,5,6,7,8,9|8 of the 8
		fail|ROCR_VISIBLE_DEVICES=2,3;HIP_VISIBLE_DEVICES=2,3|2 GPUs that ROCR_VISIBLE_DEVICES leaves
		pass|ROCR_VISIBLE_DEVICES=gpu-C0DE000000000107|1 of the 8
		fail|ROCR_VISIBLE_DEVICES=GPU-c0de|hides all
		pass|HIP_VISIBLE_DEVICES=GPU-c0de|1 of the 8
	END
}

@test "a snapshot of release 0.1 lacks the newer facts, so their rules are unknown" {
	run --separate-stderr "$MORI" check --json --from "$TESTS/release/0.1/mlx5/snapshot.json" \
		--only nic.address,nic.counters,host.shm,host.env_rccl,host.env_sockets,host.env_hip
	assert_json '[.findings[].status] | unique' '["unknown"]'
	assert_json '[.findings[].rule] | unique | length > 4' true
}
