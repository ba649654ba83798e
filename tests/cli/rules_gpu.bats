#!/usr/bin/env bats
# shellcheck disable=SC2154 # bats sets output
load diagnose

# GPU N is KFD's node N + 2.
KFD=sys/class/kfd/kfd/topology/nodes
CONFIG=boot/config-6.8.0-60-generic

# usage: cut_link FROM TO -- by GPU number
cut_link() {
	rm -r "$(dirname "$(grep -lx "node_to $(($2 + 2))" "$NODE/$KFD/$(($1 + 2))"/io_links/*/properties)")"
}

no_peer_memory() {
	rm -r "$NODE/sys/kernel/mm/memory_peers"
	sed -i /peer_memory/d "$NODE/proc/kallsyms"
}

@test "gpu.driver: amdgpu not loaded is the one cause of eight missing GPUs" {
	machine ionic
	diagnose
	quiet gpu.driver
	rm -r "${NODE:?}"/{sys/module/amdgpu,sys/class/kfd,dev/kfd,dev/dri}
	for gpu in {0..7}; do rm "$(pci_path "$(gpu_pci "$gpu")")/driver"; done
	diagnose
	fires gpu.driver fail "" "sudo modprobe amdgpu"
	assert_json '[.findings[] | select((.status | IN("warn", "fail")) and .cause == null).rule]' \
		'["gpu.driver"]'
}

@test "gpu.driver: a GPU that failed to start is put down to its log line" {
	machine ionic
	rm -r "$(pci_path "$(gpu_pci 7)")/driver" "${NODE:?}/$KFD/9"
	put dev/kmsg "3,9,5000000,-;amdgpu $(gpu_pci 7): amdgpu: get invalid ip discovery binary signature"
	diagnose
	fires gpu.driver fail "$(gpu_pci 7)"
	fires kernel.gpu fail "$(gpu_pci 7)" "BMC (this ends every job on the node)"
	assert_cause gpu.driver kernel.gpu
	assert_cause gpu.kfd kernel.gpu
}

@test "gpu.count: seven GPUs of a board of eight, or not what the profile expects" {
	machine mlx5
	diagnose
	quiet gpu.count
	profile EXPECT_GPUS=4
	diagnose
	fires gpu.count fail "" "expects 4"
	fires gpu.count fail "" "correct EXPECT_GPUS"
	profile
	rm -r "$(pci_path "$(gpu_pci 7)")" "${NODE:?}/$KFD/9"
	diagnose
	fires gpu.count fail "" "7 GPUs"
	profile EXPECT_GPUS=7
	diagnose
	assert_alarms
}

@test "gpu.kfd: a GPU on the bus and not in KFD fails, unless it was withheld" {
	machine mlx5 cpx domains
	diagnose
	quiet gpu.kfd
	assert_finding gpu.kfd pass "$(gpu_pci 7)" "8 partitions"
	rm -r "${NODE:?}/$KFD/65"
	diagnose
	fires gpu.kfd info "$(gpu_pci 7)" "only 7 of its 8 partitions"
	machine mlx5
	rm -r "${NODE:?}/$KFD/5"
	diagnose
	fires gpu.kfd fail "$(gpu_pci 3)"
	assert_alarms "gpu.kfd:$(gpu_pci 3)"
	machine mlx5 container
	diagnose
	fires gpu.kfd info "$(gpu_pci 3)" "not given"
	rm -r "${NODE:?}/$KFD/2"
	diagnose
	fires gpu.kfd fail "$(gpu_pci 0)"
}

@test "gpu.access: a missing group on a host, and a missing device in a container" {
	machine ionic non-root
	diagnose
	quiet gpu.access
	chmod 444 "$NODE/dev/dri/renderD136"
	diagnose
	fires gpu.access fail "$(gpu_pci 1)" "usermod -a -G render"
	machine ionic container=0
	diagnose
	fires gpu.access fail "$(gpu_pci 0)" "--device /dev/dri"
	rm "$NODE/dev/kfd"
	diagnose
	fires gpu.access fail "" "--device /dev/kfd"
}

@test "gpu.xgmi: one lost link names both ends, and a GPU that lost all is named alone" {
	machine bnxt
	diagnose
	quiet gpu.xgmi
	cut_link 2 5
	diagnose
	fires gpu.xgmi fail "$(gpu_pci 2)" "no xGMI link to $(gpu_pci 5)"
	assert_alarms "gpu.xgmi:$(gpu_pci 2)" "gpu.xgmi:$(gpu_pci 5)"
	for other in 0 1 3 4 6 7; do cut_link 2 $other; done
	sed -i 's/^hive_id .*/hive_id 0/' "$NODE/$KFD/4/properties"
	diagnose
	assert_alarms "gpu.xgmi:$(gpu_pci 2)"
	rm -r "${NODE:?}/$KFD"/*/io_links
	put proc/cmdline 'iommu=pt amdgpu.use_xgmi_p2p=0'
	diagnose
	assert_alarms gpu.xgmi:
	fires gpu.xgmi fail "" "take amdgpu.use_xgmi_p2p=0 off"
}

@test "gpu.bar: a small BAR fails" {
	machine bnxt
	diagnose
	quiet gpu.bar
	put "$(pci_path "$(gpu_pci 4)")/mem_info_vis_vram_total" $((256 << 20))
	diagnose
	fires gpu.bar fail "$(gpu_pci 4)" "only 256 MiB"
}

@test "gpu.rocm: a ROCm older than the GPUs warns" {
	machine ionic
	diagnose
	quiet gpu.rocm
	sed -i 's/^gfx_target_version 90402/gfx_target_version 90500/' "$NODE/$KFD"/*/properties
	diagnose
	fires gpu.rocm warn "" "ROCm 7.0 or later"
	put opt/rocm/.info/version 7.0.0
	diagnose
	quiet gpu.rocm
}

@test "gpu.amdgpu: the versions that count registered memory twice" {
	machine ionic
	diagnose
	quiet gpu.amdgpu
	for case in 6.14.14:info 6.16.13.30300000:info 6.18.3:pass 6.18.4:warn 6.19.14.31400100:warn \
		6.19.14.31400101:pass 7.1.9:warn 7.1.10:pass; do
		put sys/module/amdgpu/version "${case%:*}"
		diagnose
		assert_finding gpu.amdgpu "${case#*:}"
	done
	put sys/module/amdgpu/version 6.16.13
	MORI_ENABLE_DMABUF_REG=1 diagnose
	fires gpu.amdgpu warn "" "twice"
	rm "$NODE/sys/module/amdgpu/version"
	for case in 6.8.0-60:pass 6.9.0:warn 6.18.62:warn 6.18.63:pass 6.19.1:warn 7.3.3:warn 7.3.4:pass 7.4.0:pass; do
		put proc/sys/kernel/osrelease "${case%:*}"
		diagnose
		assert_finding gpu.amdgpu "${case#*:}"
	done
}

@test "gpu.peer_memory: either peer memory or dma-buf will do" {
	machine ionic
	rm -r "$NODE/sys/kernel/mm/memory_peers"
	diagnose
	quiet gpu.peer_memory
	sed -i /peer_memory/d "$NODE/proc/kallsyms"
	diagnose
	assert_alarms
	fires gpu.peer_memory info "" "dma-buf"
	sed -i /P2PDMA/d "$NODE/$CONFIG"
	diagnose
	fires gpu.peer_memory warn
	machine ionic container
	no_peer_memory
	diagnose
	fires gpu.peer_memory unknown
}

@test "gpu.peer_memory: the in-tree amdgpu has none, whatever the kernel exports" {
	machine ionic
	rm -r "$NODE/sys/kernel/mm/memory_peers" "$NODE/sys/module/amdgpu/version"
	sed -i /P2PDMA/d "$NODE/$CONFIG"
	diagnose
	fires gpu.peer_memory warn
}

@test "gpu.dmabuf: a NIC that pins, under the kernel's own amdgpu before Linux 6.15" {
	for vendor in mlx5 bnxt ionic; do
		machine $vendor
		diagnose
		silent gpu.dmabuf
		rm -r "$NODE/sys/kernel/mm/memory_peers" "$NODE/sys/module/amdgpu/version"
		put proc/sys/kernel/osrelease 6.12.9
		diagnose
		if [[ $vendor == mlx5 ]]; then
			silent gpu.dmabuf
		else
			assert_json '[.findings[] | select(.rule == "gpu.dmabuf").status] | unique' '["warn"]'
		fi
	done
	fires gpu.dmabuf warn ionic_0 "to host memory"
	put proc/sys/kernel/osrelease 6.15.0
	diagnose
	quiet gpu.dmabuf
	rm "$NODE/proc/sys/kernel/osrelease"
	diagnose
	fires gpu.dmabuf unknown ionic_0
}

@test "nic.page_table: small pages fill a Pensando NIC's table" {
	local mode=sys/kernel/mm/transparent_hugepage/enabled
	machine mlx5
	put $mode 'always madvise [never]'
	diagnose
	silent nic.page_table
	machine ionic
	diagnose
	quiet nic.page_table
	put $mode 'always [madvise] never'
	diagnose
	fires nic.page_table info "" "about 4 GiB of small pages"
	put $mode ''
	diagnose
	fires nic.page_table unknown
}

@test "gpu.ipc: the kernel's own amdgpu lacks ROCm's legacy IPC" {
	machine ionic
	HSA_ENABLE_IPC_MODE_LEGACY=1 diagnose
	quiet gpu.ipc
	rm "$NODE/sys/module/amdgpu/version"
	HSA_ENABLE_IPC_MODE_LEGACY=1 diagnose
	fires gpu.ipc fail "" "export HSA_ENABLE_IPC_MODE_LEGACY=0"
	HSA_ENABLE_IPC_MODE_LEGACY=0 diagnose
	quiet gpu.ipc
	HSA_ENABLE_IPC_MODE_LEGACY='' diagnose
	fires gpu.ipc info
}

@test "gpu.kernel_config: from Linux 7.1, move notification is no option" {
	machine mlx5
	grep -v MOVE_NOTIFY "$NODE/$CONFIG" >"$NODE/boot/config-7.1.0"
	put proc/sys/kernel/osrelease 7.1.0
	diagnose
	quiet gpu.kernel_config
}

@test "gpu.kernel_config: a missing option only warns, and no config file is unknown" {
	machine mlx5
	diagnose
	quiet gpu.kernel_config
	sed -i 's/^CONFIG_DMABUF_MOVE_NOTIFY=y/# CONFIG_DMABUF_MOVE_NOTIFY is not set/' "$NODE/$CONFIG"
	diagnose
	assert_status 0
	fires gpu.kernel_config warn "" "lacks CONFIG_DMABUF_MOVE_NOTIFY;"
	rm "$NODE/$CONFIG"
	diagnose
	fires gpu.kernel_config unknown
}

@test "a desktop's GPU is not judged when TCP is asked for" {
	machine mlx5 no-nics
	rm "$NODE/dev/kfd"
	diagnose --save "$BATS_TEST_TMPDIR/saved"
	fires gpu.access fail
	run "$MORI" diagnose --json --only "$NODE_RULES" \
		--from <(jq '.settings.tcp = true' "$BATS_TEST_TMPDIR/saved")
	assert_alarms
}
