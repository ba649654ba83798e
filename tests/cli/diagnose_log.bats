#!/usr/bin/env bats
# The kernel log, and logs in its place. tests/unit/log_patterns.c has a line for every pattern, and
# tests/cli/diagnose_job.bats has the logs of jobs.
# shellcheck disable=SC2154 # bats sets output and stderr
load diagnose

NIC=0000:26:00.0 GPU=0000:45:00.0 # mlx5_1 and GPU 2
DEAD="mlx5_core $NIC: poll_health:840:(pid 0): device's health compromised - reached miss count"
DOWN="mlx5_core $NIC enp38s0: Link down"

setup_file() { machine mlx5 mgmt; }

# usage: logged LINE... -- judges them as a log that was given
logged() {
	printf '%s\n' "$@" >"$BATS_TEST_TMPDIR/log"
	diagnose --log "$BATS_TEST_TMPDIR/log"
}

# usage: own_log SECONDS_AGO LINE... -- judges them as the node's own log, 40 days after its boot
own_log() {
	local uptime=3456000 records=("${@:2}")
	put proc/uptime "$uptime.00 1.00"
	put dev/kmsg "${records[@]/#/3,7,$((uptime - $1))000000,-;}"
	diagnose
}

@test "faults of GPUs, hosts, NICs and PCIe do not pass, and healed ones do not fail" {
	diagnose --save "$BATS_TEST_TMPDIR/node.json"
	"$TESTS/logs/judge" "$MORI" "$BATS_TEST_TMPDIR/node.json" \
		"$TESTS/logs/kernel.txt"
}

@test "in the node's own log, only what keeps a job from running now fails" {
	NODES_DIR=$BATS_TEST_TMPDIR machine mlx5
	local month=2592000 silence="bnxt_en $NIC enp38s0: Error (timeout: 500015) msg {0x23 0x1b} len:0"
	local stuck="amdgpu $GPU: amdgpu: Queue preemption failed for queue with doorbell_id: 80004008"
	local lost="amdgpu $GPU: amdgpu: 1 uncorrectable hardware errors detected in umc block"
	local healed=("$silence" "$silence" "$silence"
		"mlx5_core $NIC: QUERY_CQ(0x402) timeout. Will cause a leak of a command resource"
		"mlx5_core $NIC: Firmware over 120000 MS in pre-initializing state, aborting"
		"mlx5_core $NIC: Health issue observed, firmware internal error, severity(3) ERROR:"
		"bnxt_en $NIC: Failed to register with IB: 0xffffffea"
		"bnxt_en $NIC enp38s0: Fatal firmware reset event, data1: 0x201"
		"ionic $NIC: ionic_rdma: Firmware RDMA Version 3"
		"ionic $NIC: DEVCMD IONIC_CMD_IDENTIFY (1) timeout after 5 secs"
		"kfd kfd: amdgpu: skipped device 1002:67df, PCI rejects atomics 1<2")
	own_log $month "${healed[@]}" "$stuck" "amdgpu $GPU: amdgpu: queue id 0x1 at pasid 0x8004 is reset" \
		"${lost/$GPU/0000:05:00.0}" "amdgpu 0000:05:00.0: amdgpu: GPU reset(1) succeeded!"
	assert_alarms
	own_log $month "$stuck" "${lost/$GPU/0000:05:00.0}"
	fires kernel.gpu fail $GPU
	fires kernel.gpu fail 0000:05:00.0

	# A job's own fault is worth a warning, and must not drain the node.
	own_log 60 "mlx5_core $NIC: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x0001 address=0x0]" \
		"mlx5_core $NIC: cannot be used for peer-to-peer DMA as the client and provider"
	assert_status 0
	assert_alarms kernel.iommu:mlx5_1 kernel.pcie:mlx5_1

	# A port can look active while its firmware is still silent.
	own_log 5 "$silence" "$silence" "$silence"
	fires kernel.nic_firmware fail mlx5_1
	counter mlx5_1 state '1: DOWN'
	own_log $month "${healed[@]}"
	fires kernel.nic_firmware fail mlx5_1
}

@test "throttling while the node boots is a note, and slot power counts if the port is slow" {
	NODES_DIR=$BATS_TEST_TMPDIR machine mlx5
	local throttled="amdgpu $GPU: amdgpu: WARN: GPU is throttled, expect performance decrease. VR."
	put proc/uptime '900.00 1.00'
	put dev/kmsg "4,7,45000000,-;$throttled"
	diagnose
	fires kernel.heat info $GPU
	own_log 60 "$throttled"
	assert_alarms "kernel.heat:$GPU"
	put sys/class/net/enp38s0/speed 100000
	own_log 2592000 "mlx5_core $NIC: Detected insufficient power on the PCIe slot (27W)."
	fires kernel.heat warn mlx5_1
}

@test "pcie.errors does not pass on counters that the firmware's errors never reach" {
	local error="mlx5_core $NIC: AER: aer_status: 0x00000040, aer_mask: 0x00000000" errors=()
	for _ in {1..300}; do errors+=("$error"); done
	logged "${errors[@]}"
	fires pcie.errors warn mlx5_1 "300 PCIe errors"
	assert_cause pcie.errors kernel.pcie
	fires pcie.errors pass mlx5_2
	logged "$error"
	assert_alarms
	fires pcie.errors info mlx5_1
	logged "${errors[@]}" "[    0.000000] Linux version 6.8.0 (gcc) #63 SMP"
	quiet pcie.errors
}

@test "an ordinary boot raises no alarm" {
	logged "[    0.000000] Linux version 6.8.0 (gcc) #63 SMP" \
		"[    1.100000] pci $NIC: VF BAR 0 [mem size 0x1000]: failed to assign" \
		"[    1.200000] pci $NIC: BAR 0 [mem size 0x1000 64bit pref]: can't assign; no space" \
		"[    1.300000] pci $NIC: BAR 0 [mem 0x1000-0x1fff 64bit pref]: assigned" \
		"[    1.400000] pci $NIC: BAR 7: failed to assign [mem size 0x10000000 64bit pref]" \
		"[    1.500000] pci 0000:22:01.0: BAR 14: failed to assign [mem size 0x00200000]" \
		"[    1.600000] mlx5_core $NIC: ACCESS_REG(0x805) op_mod(0x1) failed, status bad parameter(0x3)" \
		"[    2.000000] mlx5_core $NIC: 504.112 Gb/s available PCIe bandwidth (32.0 GT/s PCIe x16 link)" \
		"[    3.000000] $DOWN" "[    4.000000] mlx5_core $NIC enp38s0: Link up" \
		"[    5.000000] ata1: SATA link down (SStatus 0 SControl 300)" \
		"[    6.000000] amdgpu $GPU: amdgpu: 0 uncorrectable hardware errors detected in umc block" \
		"[    7.000000] amdgpu $GPU: amdgpu: 12 correctable hardware errors detected in umc block"
	assert_alarms
	logged "[    0.000000] Linux version 6.8.0 (gcc) #63 SMP"
	quiet kernel.log
	quiet kernel.pcie
	quiet kernel.iommu
	quiet kernel.heat
	quiet kernel.nic_firmware
	quiet kernel.nic_queues
	quiet kernel.link
	quiet kernel.gpu
	quiet kernel.gpu_jobs
	quiet kernel.host
	quiet runtime.log
}

@test "each rule names the device of its line" {
	logged "pcieport 0000:62:01.0: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Transaction Layer" \
		"DMAR: [DMA Read NO_PASID] Request device [86:00.0] fault addr 0x7000 [fault reason 0x06]" \
		"pci 0000:00:00.2: AMD-Vi: Event logged [IO_PAGE_FAULT device=0000:a6:00.0 domain=0x0001]" \
		"mlx5_core 0000:c6:00.0: temp_warn:170:(pid 0): High temperature on sensors with bit set 0 1" \
		"$DEAD" "infiniband mlx5_7: create_qp:3192:(pid 9): Create QP type 2 failed" \
		"mlx5_core 0000:06:00.0: Port module event[error]: module 0, Cable error, Bad or shorted cable/module" \
		"amdgpu $GPU: amdgpu: 10 uncorrectable hardware errors detected in umc block" \
		"amdgpu 0000:05:00.0: amdgpu: [gfxhub0] retry page fault (src_id:0 ring:0 vmid:3 pasid:32770)" \
		"EDAC MC1: 1 UE memory read error on CPU_SrcID#0_MC#1_Chan#0_DIMM#0"
	assert_status 1
	fires kernel.pcie fail 0000:62:01.0
	fires kernel.iommu fail mlx5_4
	fires kernel.iommu fail mlx5_5
	fires kernel.heat warn mlx5_6
	fires kernel.nic_firmware fail mlx5_1 "reached miss count"
	fires kernel.nic_queues warn mlx5_7
	fires kernel.link fail mlx5_0
	fires kernel.gpu fail $GPU
	fires kernel.gpu_jobs warn 0000:05:00.0 "need not be drained"
	fires kernel.host fail "" "DIMM#0"
}

@test "an application's log gives the causes of libibverbs' and MORI's errors" {
	logged "(Worker pid=7) libibverbs: Warning: Driver mlx5 does not support the kernel ABI of 4 (supports 1 to 1) for device /sys/class/infiniband/mlx5_3" \
		"[2026-03-01 10:00:00.123] [shmem] [error] Out of static heap memory! Requested: 1024"
	fires runtime.log fail mlx5_3 "kernel ABI of 4"
	fires runtime.log fail "" "MORI_SHMEM_HEAP_SIZE"
}

@test "a recovery cancels the fault of its own device, until the next fault" {
	logged "$DEAD" "mlx5_core $NIC: health recovery succeeded"
	assert_alarms
	fires kernel.nic_firmware info mlx5_1 "it has recovered"
	logged "$DEAD" "mlx5_core 0000:46:00.0: health recovery succeeded"
	assert_alarms kernel.nic_firmware:mlx5_1
	logged "$DEAD" "mlx5_core $NIC: health recovery succeeded" "$DEAD"
	fires kernel.nic_firmware fail mlx5_1 "2 times"
	logged "$DEAD" "[    0.000000] Linux version 6.8.0 (gcc) #63 SMP"
	fires kernel.nic_firmware info mlx5_1 "rebooted since"
	logged "mlx5_core $NIC: PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=Transaction Layer" \
		"pcieport 0000:22:01.0: AER: device recovery successful"
	assert_alarms
}

@test "neither a pasted /proc/version nor a journal printed newest first ends a fault" {
	local version="Linux version 6.8.0 (gcc) #63 SMP"
	for line in "$version" "[  9.000000] Kernel: $version" "2024-03-01T09:00:00+0000 node1 kernel: $version" \
		"2024-03-01T09:00:00+0000 node1 kernel: mlx5_core $NIC: health recovery succeeded"; do
		logged "2024-03-01T10:00:00+0000 node1 kernel: $DEAD" "$line"
		fires kernel.nic_firmware fail mlx5_1
	done
	logged "2024-03-01T10:00:00+0000 node1 kernel: $DEAD" "2024-03-01T11:00:00+0000 node1 kernel: $version"
	assert_alarms
}

@test "a GPU's reset ends KFD's fault, which names no device" {
	local stuck="amdgpu: qcm fence wait loop timeout expired"
	logged "$stuck"
	fires kernel.gpu fail
	logged "$stuck" "amdgpu $GPU: amdgpu: GPU reset(1) succeeded!"
	assert_alarms
}

@test "a fatal error of the boot before only warns" {
	logged "BERT: Error records from previous boot:" "[Hardware Error]: event severity: fatal"
	fires kernel.pcie warn "" "the boot before"
}

@test "in the node's own log, an active port outweighs its optic's fault, and a BAR's size its line" {
	NODES_DIR=$BATS_TEST_TMPDIR machine mlx5
	put dev/kmsg "3,7,3600000000,-;mlx5_core $NIC: Port module event[error]: module 0, Cable error" \
		"4,8,3600000000,-;mlx5_core $NIC: Detected insufficient power on the PCIe slot (27W)." \
		"6,9,3600000000,-;[drm] Detected VRAM RAM=4096M, BAR=256M"
	diagnose
	assert_alarms
	counter mlx5_1 state '1: DOWN'
	diagnose
	assert_alarms kernel.heat:mlx5_1 kernel.link:mlx5_1 nic.port:mlx5_1
}

@test "over TCP, a machine without a fabric passes whatever its kernel logged" {
	NODES_DIR=$BATS_TEST_TMPDIR machine mlx5 no-nics
	put dev/kmsg "6,7,3600000000,-;kfd kfd: skipped device 1002:67df, PCI rejects atomics" \
		"3,8,3600000000,-;AMD-Vi: Completion-Wait loop timed out" \
		"3,9,3600000000,-;amdgpu 0000:fe:00.0: amdgpu: device lost from bus!"
	diagnose
	fires kernel.gpu fail ""
	run --separate-stderr "$MORI" check --root "$NODE" --transport tcp --json --only "$NODE_RULES"
	assert_alarms
	fires kernel.gpu info ""
}

@test "an empty drive bay on a switch that has its GPU and NIC is no fault" {
	NODES_DIR=$BATS_TEST_TMPDIR machine mlx5
	local port bay=0000:22:1f.0
	port=$(readlink -f "$(pci_path 0000:22:01.0)")
	mkdir "${port%/*}/$bay"
	cp "$port"/{class,vendor,device} "${port%/*}/$bay"
	ln -sr "${port%/*}/$bay" "$(pci_path $bay)"
	logged "pcieport $bay: pciehp: Slot(9): Card not present"
	fires kernel.pcie info $bay "jobs do not use"
}

@test "a cascade is put down to its start, and a CQ error does not advise a reboot" {
	logged "mlx5_core $NIC: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Inaccessible" "$DEAD"
	assert_cause kernel.nic_firmware kernel.pcie
	logged "[ 10.000000] mlx5_core $NIC: Fatal error 1 detected" \
		"[ 70.000000] mlx5_core $NIC: health recovery failed" "[ 75.000000] the end"
	fires kernel.nic_firmware fail mlx5_1 "(2 times, last 5 s before the log ends): \"mlx5_core $NIC: Fatal"
	logged "mlx5_core $NIC: cq_err_event_notifier:538:(pid 0): CQ error on CQN 0x4c, syndrome 0x2"
	fires kernel.nic_queues warn mlx5_1 "access violation"
	refute_contains "$(jq '.findings[] | select(.status == "warn")' <<<"$output")" "reboot"
}

@test "only fabric devices fail the node, and another machine's are still reported" {
	logged "mlx5_core $(nic_pci mlx5_8): Fatal error 1 detected" \
		"pcieport $(pci_parent "$(nic_pci mlx5_8)"): DPC: containment event, status:0x1f01"
	assert_alarms
	fires kernel.nic_firmware info mlx5_8 "jobs do not use"
	logged "amdgpu 0000:fe:00.0: amdgpu: Fatal error during GPU init" \
		"nvme 0000:fd:00.0: PCIe Bus Error: severity=Uncorrectable (Fatal)"
	fires kernel.gpu fail 0000:fe:00.0 "does not list"
	fires kernel.pcie warn 0000:fd:00.0
}

@test "the empty slot of a NIC that vanished fails" {
	NODES_DIR=$BATS_TEST_TMPDIR machine mlx5 vanished=1
	logged "pcieport 0000:22:01.0: pciehp: Slot(3): Link Down"
	fires kernel.pcie fail 0000:22:01.0 "left the PCI bus"
}

@test "a slow link at boot warns in a given log, but not in a virtual machine's" {
	slow="mlx5_core $NIC: 2.000 Gb/s available PCIe bandwidth, limited by 2.5 GT/s PCIe x1 link"
	logged "$slow"
	fires kernel.pcie warn mlx5_1
	NODES_DIR=$BATS_TEST_TMPDIR machine mlx5 vm
	logged "$slow" "iommu: Default domain type: Translated"
	assert_alarms
}

@test "a link must fall repeatedly to warn" {
	logged "$DOWN" "$DOWN"
	assert_alarms
	logged "$DOWN" "$DOWN" "$DOWN"
	fires kernel.link warn mlx5_1 "3 times"
}

@test "every kind of time stamp gives an age" {
	local when=$(($(date +%s) - 3 * 3600 - 600)) format
	export TZ=XXX-9 LC_ALL=C
	for format in '[%a %b %e %T %Y]' '%b %d %T node1 kernel:' '%FT%T%z node1 kernel:' \
		'%FT%T,000000%:z' 'kern  :err   : %FT%T,000000%:z' '%b %e %T node1 kernel: [  12.500000]'; do
		logged "$(date -d @$when "+$format") $DEAD"
		fires kernel.nic_firmware fail mlx5_1 '(once, 3 h ago): "mlx5_core'
	done
	logged "$(date -ud @$when +%FT%TZ) $DEAD"$'\r'
	fires kernel.nic_firmware fail mlx5_1 '3 h ago'
	logged "[  100.000000] $DEAD" "[  700.000000] something else"
	fires kernel.nic_firmware fail mlx5_1 "10 min before the log ends"
}

@test "in the node's own log, what passes with time counts less after a day" {
	NODES_DIR=$BATS_TEST_TMPDIR machine mlx5
	put dev/kmsg "3,7,3600000000,-;$DEAD" " SUBSYSTEM=pci" \
		"3,8,3600000000,-;amdgpu $GPU: amdgpu: GPU reset begin!"
	diagnose
	fires kernel.gpu warn $GPU "23 h ago"
	fires kernel.nic_firmware fail mlx5_1 'miss count"'
	put proc/uptime '900000.00 1.00'
	diagnose
	fires kernel.gpu info $GPU "10 days ago"
	fires kernel.nic_firmware fail mlx5_1
	logged "all is well"
	assert_alarms
}

@test "kernel.log: a log that is missing or empty is unknown" {
	NODES_DIR=$BATS_TEST_TMPDIR machine mlx5 non-root
	diagnose
	fires kernel.log unknown "" "sudo dmesg | mori diagnose --log -"
	silent kernel.gpu
	diagnose --log /dev/null
	fires kernel.log unknown "" "empty"
	silent kernel.gpu
}

@test "a log that cannot be read as text is an error that says why" {
	diagnose --log "$BATS_TEST_TMPDIR/none"
	assert_status 2
	assert_contains "$stderr" "No such file"
	diagnose --log "$BATS_TEST_TMPDIR"
	assert_status 2
	diagnose --log <(gzip <<<"$DEAD")
	assert_status 2
	assert_contains "$stderr" "zcat"
	diagnose --log - --log - </dev/null
	assert_status 64
}

@test "standard input, several logs, and a log beside a snapshot" {
	diagnose --log - --log <(echo "amdgpu $GPU: device lost from bus!") < <(printf %s "$DEAD")
	assert_alarms "kernel.gpu:$GPU" kernel.nic_firmware:mlx5_1
	judge_edited . --log <(echo "$DEAD")
	assert_alarms kernel.nic_firmware:mlx5_1
}

@test "a fault is found in a line of any length, and after NUL bytes" {
	for size in 8150 8192 70000; do
		diagnose --log <(head -c $size /dev/zero && echo "$DEAD")
		fires kernel.nic_firmware fail mlx5_1
	done
}

@test "control characters in a log never reach the terminal" {
	printf '%s \033]0;x\007\033[2J\r\302\233\377\342\200\256\n' "$DEAD" >"$BATS_TEST_TMPDIR/"$'\033[1m'
	for format in text json; do
		run "$MORI" diagnose --root "$NODE" --format $format --log "$BATS_TEST_TMPDIR/"$'\033[1m'
		assert_contains "$output" "miss count ?]0;x??[2J"
		[[ $(LC_ALL=C tr -d ' -~\n' <<<"$output") == "" ]]
		refute_contains "$output" '\u00'
	done
}

@test "a log takes under 50 MB, whatever its size and however many devices it names" {
	local megabytes=${MORI_TEST_FULL:+1024}
	run python3 - "$MORI" "$NODE" "${megabytes:-128}" <<-'END'
		import os, subprocess, sys
		child = subprocess.Popen([sys.argv[1], "diagnose", "--root", sys.argv[2], "--json", "--only",
		                          "kernel", "--log", "-"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
		faults = "GPU reset begin!", "device lost from bus!", "Failed to pin bo", "Call to ibv_reg_mr{n} failed, hca mlx5_{n}", "GPU reset(1) failed"
		for block in range(int(sys.argv[3])):
		    lines = "".join(f"amdgpu {block:04x}:{n % 256:02x}:00.0: {faults[n % 5].format(n=block * 1280 + n)} {'x' * 200}\n" for n in range(1280))
		    child.stdin.write(lines.encode().ljust(1 << 20, b"y"))
		child.stdin.close()
		_, status, usage = os.wait4(child.pid, 0)
		print(os.waitstatus_to_exitcode(status), usage.ru_maxrss < 50000)
	END
	assert_contains "$output" "1 True"
}
