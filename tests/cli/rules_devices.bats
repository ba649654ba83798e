#!/usr/bin/env bats
# Step 1: NICs, ports, libraries and limits.
# shellcheck disable=SC2154,SC2016 # bats sets output; jq has variables of its own
load diagnose

LIBRARIES=usr/lib/x86_64-linux-gnu

memlock() {
	sed -i "s/^Max locked memory .*/Max locked memory $1 $1 bytes/" "$NODE/proc/self/limits"
}

@test "nic.fabric: a node needs a NIC" {
	machine ionic
	diagnose
	quiet nic.fabric
	diagnose --devices nothing
	fires nic.fabric fail "" "leaves no NIC"
	machine ionic no-nics
	diagnose
	assert_status 1
	fires nic.fabric fail "" "no RDMA NIC"
}

@test "nic.named: a listed NIC that is absent fails, and an excluded one does not" {
	machine ionic
	diagnose --devices ionic_0,ionic_1
	quiet nic.named
	diagnose --devices ionic_0,ionic_9
	fires nic.named fail ionic_9
	diagnose --devices ^ionic_9
	assert_alarms
}

@test "nic.incidental: a management port is listed, and cannot fail the node" {
	machine ionic
	diagnose
	silent nic.incidental
	machine ionic mgmt
	put "$(nic_path mlx5_1)/ports/1/state" '1: DOWN'
	diagnose
	assert_status 0
	fires nic.incidental info mlx5_0 "default route"
}

@test "nic.count: a vanished NIC is named by its GPU, or counted against the profile" {
	machine bnxt
	diagnose
	quiet nic.count
	profile EXPECT_NICS=8
	diagnose --devices bnxt_re0,bnxt_re1
	quiet nic.count
	profile EXPECT_NICS=6
	diagnose
	fires nic.count fail "" "correct EXPECT_NICS"
	machine bnxt vanished=3
	diagnose
	fires nic.count fail "$(gpu_pci 3)"
	assert_alarms "nic.count:$(gpu_pci 3)"
	profile EXPECT_NICS=8
	diagnose
	fires nic.count fail "" "7 fabric NICs"
	profile EXPECT_NICS=7
	diagnose
	assert_alarms
}

@test "nic.driver: a driver that is not loaded is the one cause of eight missing devices" {
	machine bnxt
	diagnose
	quiet nic.driver
	machine bnxt no-driver
	diagnose
	fires nic.driver fail "" "modprobe -a bnxt_en bnxt_re"
	assert_cause nic.device nic.driver
	run "$MORI" diagnose --root "$NODE"
	assert_contains "$output" "1. FAIL  nic.driver"
	refute_contains "$output" "  2. "
}

@test "nic.device: a function without its RDMA device fails" {
	machine mlx5
	diagnose
	quiet nic.device
	machine mlx5 no-rdma=6 unbound=7
	diagnose
	fires nic.device fail "$(nic_pci mlx5_6)" "bound to mlx5_core"
	fires nic.device fail "$(nic_pci mlx5_7)" "no driver bound"
}

@test "nic.port: a port that is down fails, and one that cannot be read is unknown" {
	machine ionic
	diagnose
	quiet nic.port
	put "$(nic_path ionic_7)/ports/1/state" '1: DOWN'
	rm "$(nic_path ionic_6)/ports/1/state"
	diagnose
	fires nic.port fail ionic_7 "ip link set $(nic_netdev ionic_7) up"
	fires nic.port unknown ionic_6
	assert_alarms nic.port:ionic_7
}

@test "nic.rate: a link slower than others of its model warns" {
	machine mlx5 generations
	diagnose
	quiet nic.rate
	# What the kernel's bnxt_re reports for any speed above 40 Gb/s.
	for nic in mlx5_{0..7}; do put "$(nic_path "$nic")/ports/1/rate" '100 Gb/sec (4X EDR)'; done
	put "sys/class/net/$(nic_netdev mlx5_2)/speed" 200000
	diagnose
	fires nic.rate warn mlx5_2 "200 Gb/s, and others of its model at 400"
	assert_alarms nic.rate:mlx5_2
	put "sys/class/net/$(nic_netdev mlx5_2)/speed" -1
	diagnose
	fires nic.rate warn mlx5_2 "100 Gb/s"
}

@test "nic.mtu: an unequal MTU fails, and a small one everywhere warns" {
	machine ionic
	diagnose
	quiet nic.mtu
	put "sys/class/net/$(nic_netdev ionic_5)/mtu" 1500
	diagnose
	fires nic.mtu fail ionic_5 "mtu 9000"
	diagnose --devices ionic_5
	fires nic.mtu warn ionic_5 "1024"
	judge_edited '.nics[5].netdev = "vlan7"'
	fires nic.mtu fail ionic_5 "set $(nic_netdev ionic_5) mtu 9000; sudo ip link set vlan7 mtu 9000"
}

@test "nic.gid: a link-local or forced GID is caught" {
	machine mlx5
	MORI_IB_GID_INDEX=3 diagnose
	quiet nic.gid
	quiet nic.gid_index
	MORI_IB_GID_INDEX=1 diagnose
	fires nic.gid_index fail mlx5_0 "link-local"
	MORI_IB_GID_INDEX=7 diagnose
	fires nic.gid_index fail mlx5_0 "slot is empty"
	rm "$(nic_path mlx5_4)"/ports/1/{gids,gid_attrs/types}/{2,3}
	diagnose
	fires nic.gid warn mlx5_4 "link-local"
	assert_alarms nic.gid:mlx5_4
}

@test "nic.bond: a member that is down warns" {
	machine bnxt bond
	diagnose
	quiet nic.bond
	put "sys/class/net/$(nic_netdev bnxt_re_bond2)/operstate" down
	diagnose
	fires nic.bond warn bnxt_re_bond2 "lost $(nic_netdev bnxt_re_bond2)"
	put "sys/class/net/$(nic_netdev bnxt_re_bond2)/speed" -1
	diagnose
	fires nic.rate warn bnxt_re_bond2 "200 Gb/s, and others of its model at 400"
	assert_cause nic.rate nic.bond
}

@test "nic.rdma_core_faults: an old rdma-core on Thor2 is noted" {
	machine bnxt
	diagnose
	fires nic.rdma_core_faults info bnxt_re0 EFAULT
	judge_edited '.verbs.version = "63.0"'
	quiet nic.rdma_core_faults
}

@test "nic.rdma_core: libibverbs must be installed" {
	machine ionic
	diagnose
	quiet nic.rdma_core
	rm "$NODE/$LIBRARIES"/libibverbs.so*
	diagnose
	fires nic.rdma_core fail
}

@test "nic.node: an absent device node is told from a forbidden one" {
	machine ionic container non-root
	diagnose
	quiet nic.node
	rm "$NODE/dev/infiniband/uverbs1"
	chmod 444 "$NODE/dev/infiniband/uverbs2"
	diagnose
	fires nic.node fail ionic_1 "--device /dev/infiniband"
	fires nic.node fail ionic_2 "may not open"
	put run/secrets/kubernetes.io/token ''
	rm "$NODE/dev/kfd"
	diagnose
	fires nic.node fail ionic_1 "device plugin"
	fires gpu.access fail "" "amd.com/gpu"
}

@test "nic.provider: a provider for another rdma-core, or none, fails" {
	machine ionic
	diagnose
	quiet nic.provider
	mv "$NODE/$LIBRARIES"/libibverbs/libionic-rdmav{34,59}.so
	diagnose
	fires nic.provider fail ionic_0 "built for another rdma-core"
	rm "$NODE/$LIBRARIES"/libibverbs/libionic-rdmav59.so
	diagnose
	fires nic.provider fail ionic_0 "no provider"
}

@test "nic.abi: a NIC that verbs dropped fails with both numbers" {
	machine bnxt
	diagnose
	fires nic.abi unknown bnxt_re0
	judge_edited '.nics[].in_verbs = true'
	quiet nic.abi
	judge_edited '.nics[].in_verbs = true | .nics[6].in_verbs = false | .verbs.warnings = [
		"libibverbs: Warning: Driver bnxt_re does not support the kernel ABI of 8 " +
		"(supports 1 to 1) for device /sys/class/infiniband/bnxt_re6"]'
	fires nic.abi fail bnxt_re6 "ABI is 8"
	fires nic.abi fail bnxt_re6 "supports ABI 1 to 1"
	assert_alarms nic.abi:bnxt_re6
}

@test "nic.atomics: a NIC without RDMA atomics is noted" {
	machine ionic
	judge_edited '.nics[].atomics = true'
	quiet nic.atomics
	judge_edited '.nics[3].atomics = false'
	fires nic.atomics info ionic_3
}

@test "nic.ibgda: what a node lacks is noted, and fails only where IBGDA is selected" {
	machine mlx5
	judge_edited '.nics[].atomics = true | .software.amdgpu = "6.12.12"'
	quiet nic.ibgda
	judge_edited '.nics[].atomics = true | .software.amdgpu = "in-tree"'
	fires nic.ibgda info mlx5_0 "cannot map a NIC's doorbell"
	judge_edited '.nics[].atomics = true | del(.software.amdgpu)'
	fires nic.ibgda info mlx5_0 'may be possible'
	MORI_SHMEM_TRANSPORT=ibgda judge_edited '.nics[].atomics = true | .nics[2].atomics = false'
	fires nic.ibgda fail mlx5_2 'no RDMA atomics'
	machine ionic
	MORI_SHMEM_TRANSPORT=ibgda diagnose
	fires nic.ibgda fail ionic_0 "does not export ionic's queues"
}

@test "host.memlock: the limit is judged with the capability, which a user namespace voids" {
	machine ionic container
	memlock 65536
	diagnose
	quiet host.memlock
	put proc/self/uid_map '0 100000 65536'
	diagnose
	fires host.memlock fail "" "--ulimit memlock=-1"
	machine ionic non-root
	memlock $((16 << 30))
	diagnose
	fires host.memlock warn "" "limits.conf"
}

@test "a NIC of a vendor's other family is not taken for one that the vendor's plugin knows" {
	machine mlx5
	put "$(pci_path "$(nic_pci mlx5_0)")/device" 0x1003
	ln -sfn ../mlx4_core "$(pci_path "$(nic_pci mlx5_0)")/driver"
	rm -r "$NODE"/sys/module/mlx5_*
	diagnose --devices mlx5_0 --only firmware
	refute_contains "$output" mlx5_ib
	diagnose --devices mlx5_1 --only firmware
	assert_contains "$output" mlx5_ib
}
