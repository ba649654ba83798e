#!/usr/bin/env bats
# A GPU's health and settings, from amdgpu's files.
# shellcheck disable=SC2154,SC2016 # bats sets output; jq has variables of its own
load gpu

KFD=sys/class/kfd/kfd/topology/nodes
HEALTH=gpu.ras,gpu.corrected,gpu.bad_pages,gpu.temperature,gpu.throttling,gpu.pcie_replays,gpu.xgmi_\*

# usage: statuses EXPECTED -- of all findings, as rule:status
statuses() { assert_json '[.findings[] | "\(.rule):\(.status)"] | unique | join(" ")' "$*"; }

# usage: slow_reads PATTERN MILLISECONDS COMMAND...
slow_reads() {
	local library=$BATS_FILE_TMPDIR/slow_read.so
	[[ -e $library ]] || cc -shared -fPIC -o "$library" "$TESTS/nodes/slow_read.c"
	run --separate-stderr env LD_PRELOAD="$library" SLOW_READ_FILES="$1" SLOW_READ_MS="$2" "${@:3}"
}

@test "a healthy node passes every rule of health" {
	machine ionic
	diagnose
	quiet gpu.ras
	quiet gpu.corrected
	quiet gpu.bad_pages
	quiet gpu.temperature
	quiet gpu.throttling
	quiet gpu.pcie_replays
	quiet gpu.memory_held
	quiet gpu.xgmi_state
	quiet gpu.xgmi_width
	quiet gpu.capacity
	quiet gpu.partitions
	quiet gpu.power
	quiet gpu.firmware
	silent nic.gpu
}

@test "gpu.ras: an uncorrectable error fails a prolog, in either layout, with the GPU's names" {
	for vendor in $(vendors bnxt); do
		for layout in xgmi_wafl_err_count: aca_xgmi_wafl:aca; do
			# shellcheck disable=SC2086 # a variant, or none
			machine "$vendor" ${layout#*:}
			gpu_file 3 "ras/${layout%:*}" 'ue: 12' 'ce: 0' 'de: 1'
			prolog
			assert_status 1
			[[ $output == "mori: fail gpu.ras 0000:65:00.0 (GPU 3, serial 692251001123): it had 12 uncorrectable errors (xgmi_wafl)" ]]
		done
	done
	diagnose
	fires gpu.ras fail 0000:65:00.0 "reboot the node or reload amdgpu"
	assert_alarms gpu.ras:0000:65:00.0
}

@test "each sickness is named with its GPU and a fix, and no other GPU is" {
	for vendor in $(vendors mlx5); do
		machine "$vendor"
		gpu_file 0 ras/umc_err_count 'ue: 0' 'ce: 0' 'de: 2'
		gpu_file 1 ras/umc_err_count 'ue: 0' 'ce: 48211' 'de: 0'
		gpu_file 2 ras/gpu_vram_bad_pages '0x00000400 : 0x00001000 : '{R,P,P,F}
		hwmon 3 temp2_input 109000
		hwmon 4 temp3_input 105000
		metric 5 replays 4000
		gpu_file 6 mem_info_vram_used $((180 << 30))
		printf '0x%08x : 0x00001000 : R\n' {1..1800} >"$(gpu_path 7)/ras/gpu_vram_bad_pages"
		diagnose
		fires gpu.ras warn 0000:05:00.0 "2 deferred errors (umc)"
		fires gpu.corrected warn 0000:25:00.0 "48211 corrected errors in umc (the other GPUs 0)"
		fires gpu.bad_pages warn 0000:45:00.0 "2 bad pages in use, pending retirement; it has 1 bad page that could not"
		fires gpu.temperature warn 0000:65:00.0 "junction is at 109 C, and its limit is 100"
		fires gpu.temperature fail 0000:85:00.0 "memory is at 105 C, and it shuts down at 105"
		fires gpu.pcie_replays warn 0000:a5:00.0 "4000 PCIe replays"
		fires gpu.memory_held warn 0000:c5:00.0 "180 GiB of its memory is in use, but no process"
		fires gpu.bad_pages warn 0000:e5:00.0 "retired 1800 pages"
		assert_alarms gpu.bad_pages:0000:{45,e5}:00.0 gpu.corrected:0000:25:00.0 gpu.memory_held:0000:c5:00.0 \
			gpu.pcie_replays:0000:a5:00.0 gpu.ras:0000:05:00.0 gpu.temperature:0000:{65,85}:00.0
	done
	prolog --json
	silent gpu.corrected
}

@test "a GPU that differs from its siblings is named, and they are not" {
	for vendor in $(vendors ionic); do
		machine "$vendor"
		gpu_file 0 mem_info_vram_total $((96 << 30))
		sed -i 's/^simd_count .*/simd_count 608/' "$NODE/$KFD/3/properties"
		gpu_file 2 current_compute_partition CPX
		gpu_file 2 current_memory_partition NPS4
		hwmon 3 power1_cap 300000000
		gpu_file 4 power_dpm_force_performance_level low
		gpu_file 5 vbios_version 113-M3000100-101
		gpu_file 6 fw_version/smc_fw_version 0x00555a00
		diagnose
		fires gpu.capacity warn 0000:05:00.0 "memory is 96 GiB where 7 other GPUs have 192 GiB"
		fires gpu.capacity warn 0000:25:00.0 "compute units is 152 where 6 other GPUs have 304"
		fires gpu.partitions warn 0000:45:00.0 "is CPX where 7 other GPUs have SPX; its memory partition mode is NPS4"
		fires gpu.power warn 0000:65:00.0 "echo 750000000 | sudo tee /sys/bus/pci/devices/0000:65:00.0/hwmon/"
		fires gpu.power warn 0000:85:00.0 "echo auto | sudo tee"
		fires gpu.firmware warn 0000:a5:00.0 "VBIOS is 113-M3000100-101"
		fires gpu.firmware warn 0000:c5:00.0 "smc firmware is 0x00555a00"
		assert_alarms gpu.capacity:0000:{05,25}:00.0 gpu.firmware:0000:{a5,c5}:00.0 \
			gpu.partitions:0000:45:00.0 gpu.power:0000:{65,85}:00.0
	done
}

@test "without a majority no GPU is blamed, but the smaller ones are however many they are" {
	only_in_full
	machine bnxt
	for gpu in 0 1 2 3; do hwmon $gpu power1_cap 500000000; done
	for gpu in 0 1 2 3 4; do gpu_file $gpu mem_info_vram_total $((96 << 30)); done
	diagnose
	fires gpu.power warn "" "4 have 500 W, and as many 750 W"
	assert_alarms gpu.capacity:0000:{05,25,45,65,85}:00.0 gpu.power:
}

@test "GPUs that are set alike, a few errors, a job's heat and memory, and old throttling are no alarm" {
	for vendor in $(vendors bnxt); do
		machine "$vendor"
		every_gpu hwmon power1_cap 500000000
		every_gpu gpu_file power_dpm_force_performance_level perf_determinism
		every_gpu metric link0 0
		gpu_file 0 ras/umc_err_count 'ue: 0' 'ce: 17' 'de: 0'
		gpu_file 1 ras/gpu_vram_bad_pages '0x0000040'{0..9}' : 0x00001000 : R'
		hwmon 2 temp2_input 97000
		metric 3 socket_heat 900000
		metric 4 replays 60
		gpu_file 5 mem_info_vram_used $((180 << 30))
		put sys/class/kfd/kfd/proc/800/vram_30040 $((170 << 30))
		gpu_file 6 mem_info_vram_total $((196288 << 20))
		gpu_file 7 mem_info_vram_used $((2200 << 20))
		diagnose
		assert_alarms
		fires gpu.throttling unknown 0000:65:00.0 "too close together"
	done
}

@test "gpu.memory_held: neither a monitor nor a job on another GPU owns it, but a hidden job may" {
	only_in_full
	machine mlx5 container=4
	gpu_file 1 mem_info_vram_used $((60 << 30))
	put sys/class/kfd/kfd/proc/700/vram_30008 $((2 << 20))
	put sys/class/kfd/kfd/proc/800/vram_30016 $((100 << 30))
	diagnose
	fires gpu.memory_held warn 0000:25:00.0 "only 2 MiB"
	gpu_file 6 mem_info_vram_used $((60 << 30))
	put sys/class/kfd/kfd/proc/900/vram_30048 $((60 << 30))
	diagnose
	fires gpu.memory_held unknown 0000:c5:00.0
	assert_alarms
}

@test "gpu.memory_held: a small process does not vouch for all that is in use" {
	only_in_full
	machine mlx5
	gpu_file 1 mem_info_vram_used $((180 << 30))
	put sys/class/kfd/kfd/proc/700/vram_30008 $((400 << 20))
	diagnose
	fires gpu.memory_held unknown 0000:25:00.0 "180 GiB is in use, and processes account for 400 MiB"
}

@test "gpu.throttling: heat between the two reads warns, and neither the power cap nor the past does" {
	machine ionic
	metric 2 socket_heat 900000
	for gpu in 1 2 3; do cp "$(gpu_path $gpu)"/gpu_metrics{,.first}; done
	for gpu in 1 2 3; do metric $gpu cycles 86400200; done
	metric 1 memory_heat 80
	metric 3 ppt 15200
	for gpu in 1 2 3; do
		mv "$(gpu_path $gpu)"/gpu_metrics{,.second}
		mv "$(gpu_path $gpu)"/gpu_metrics{.first,}
	done
	# The vendor's tool runs between the reads.
	put tools/nicctl '#!/bin/sh' "for file in '$NODE'/sys/bus/pci/devices/*/gpu_metrics.second; do" \
		'mv "$file" "${file%.*}"; done'
	chmod +x "$NODE/tools/nicctl"
	diagnose --only gpu.throttling
	fires gpu.throttling warn 0000:25:00.0 "40% of the time by its memory's heat"
	assert_json '[.findings[] | select(.rule == "gpu.throttling").status] | .[1:4]' '["warn","pass","pass"]'
}

@test "gpu.xgmi_state: a link that is down names both ends, and a GPU that lost all is named alone" {
	for vendor in $(vendors mlx5); do
		machine "$vendor"
		metric 2 link5 0
		metric 5 link3 0xffff
		diagnose
		fires gpu.xgmi_state warn 0000:45:00.0 "1 of its 7 xGMI links is down"
		assert_alarms gpu.xgmi_state:0000:{45,a5}:00.0
		for slot in {1..7}; do metric 2 "link$slot" 0; done
		for gpu in 0 1 3 4 6 7; do metric $gpu link3 0; done
		diagnose
		assert_alarms gpu.xgmi_state:0000:45:00.0
	done
}

@test "gpu.xgmi_state: in a guest, a GPU without links is sick if its siblings show theirs" {
	only_in_full
	machine mlx5 vm
	judge_edited '.gpus[].readings.xgmi_up = 6 | .gpus[2].readings.xgmi_up = 0'
	sick=$(jq -r '.inventory[0].gpus[2].pci' <<<"$output")
	fires gpu.xgmi_state warn "$sick" "7 of its 7 xGMI links are down"
	assert_alarms "gpu.xgmi_state:$sick"
}

@test "gpu.xgmi_width: fewer or slower lanes, or links that KFD rates at a quarter" {
	for vendor in $(vendors bnxt); do
		machine "$vendor"
		metric 0 xgmi_lanes 8
		metric 1 xgmi_speed 25
		grep -lxE 'node_(from|to) 6' "$NODE/$KFD"/*/io_links/*/properties |
			xargs sed -i 's/^max_bandwidth .*/max_bandwidth 16000/'
		diagnose
		fires gpu.xgmi_width warn 0000:05:00.0 "8 lanes, not 16"
		fires gpu.xgmi_width warn 0000:85:00.0 "7 of its xGMI links at only 16 GB/s, not 64"
		assert_alarms gpu.xgmi_width:0000:{05,25,85}:00.0
	done
}

@test "gpu.xgmi_width: links that are all narrow are no setting" {
	only_in_full
	machine ionic
	sed -i 's/^max_bandwidth .*/max_bandwidth 16000/' "$NODE/$KFD"/*/io_links/*/properties
	diagnose
	assert_alarms gpu.xgmi_width:0000:{05,25,45,65,85,a5,c5,e5}:00.0
}

@test "each version of gpu_metrics gives what it has" {
	only_in_full
	while read -r minor expected; do
		machine mlx5 "metrics=$minor"
		diagnose --save "$BATS_TEST_TMPDIR/saved"
		assert_alarms
		output=$(<"$BATS_TEST_TMPDIR/saved")
		assert_json '.nodes[0].gpus[3].readings | [.pcie_replays, .pcie_naks, .xgmi_lanes, .xgmi_gbps,
			.xgmi_up, .throttle.cycles, .throttle.power | numbers]' "$expected"
	done <<-'END'
		4 [3,16,32]
		5 [3,13,16,32]
		6 [3,13,16,32,86400000,15000]
		7 [3,13,16,32,7,86400000,15000]
		8 [3,13,16,32,7,86400000,15000]
		9 [3,13,16,32,7,86400000,15000]
	END
}

@test "what cannot be read is unknown, and hides no error that can be" {
	machine ionic
	gpu_file 0 ras/gfx_err_count 'Query currently inaccessible'
	gpu_file 1 ras/gfx_err_count 'ue: many' 'ce: 0'
	gpu_file 1 ras/umc_err_count 'ue: 1' 'ce: 0' 'de: 0'
	gpu_file 2 ras/gpu_vram_bad_pages $'\033[2J'
	hwmon 3 power1_cap ''
	printf '\x08\x00\x01\x0a\0\0\0\0' >"$(gpu_path 4)/gpu_metrics"
	rm "$(gpu_path 5)/gpu_metrics" && mkfifo "$(gpu_path 5)/gpu_metrics"
	gpu_file 6 current_compute_partition UNKNOWN
	diagnose
	fires gpu.ras unknown 0000:05:00.0 "ras/gfx_err_count reads 'Query currently inaccessible'"
	fires gpu.bad_pages unknown 0000:45:00.0 "'?[2J'"
	fires gpu.power unknown 0000:65:00.0
	fires gpu.xgmi_state unknown 0000:85:00.0 "does not know gpu_metrics 1.10"
	fires gpu.pcie_replays unknown 0000:a5:00.0
	fires gpu.partitions unknown 0000:c5:00.0
	assert_alarms gpu.ras:0000:25:00.0
}

@test "a VF and a snapshot of 0.1 are not sick, and what they lack is listed as not checked" {
	for vendor in $(vendors mlx5); do
		machine "$vendor" gpu-vf
		run --separate-stderr "$MORI" check --root "$NODE" --json --only "$HEALTH"
		assert_status 0
		statuses gpu.{bad_pages,corrected}:unknown gpu.pcie_replays:pass gpu.{ras,temperature}:unknown \
			gpu.throttling:pass gpu.xgmi_state:unknown gpu.xgmi_width:pass
		# One of several VFs of a GPU has no sensors either.
		rm -r "$NODE"/sys/bus/pci/devices/*/{hwmon,gpu_metrics,power_dpm_force_performance_level}
		run -0 "$MORI" check --root "$NODE" --only gpu
		[[ $output == *"Verdict: PASS"*"Not checked"*"each of 8 GPUs: its count of RAS errors is unknown"* ]]
	done
	run --separate-stderr "$MORI" check --from "$TESTS/release/0.1/ionic/snapshot.json" --json --only "$HEALTH"
	assert_status 0
	statuses gpu.{bad_pages,corrected,pcie_replays,ras,temperature,throttling,xgmi_state,xgmi_width}:unknown
}

@test "rules that are unknown for one reason share a line, and no reason is lost" {
	run --separate-stderr "$MORI" check --from "$TESTS/release/0.1/ionic/snapshot.json" --only gpu
	[[ $(grep -c 'was collected' <<<"$output") == 2 ]]
	assert_contains "$output" "each of 8 GPUs: no such fact was collected (gpu.xgmi_state, "
	machine ionic
	rm "$(gpu_path 0)"/{gpu_metrics,power_dpm_force_performance_level,hwmon/*/power1_cap}
	run -0 "$MORI" check --root "$NODE" --only gpu
	assert_contains "$output" "692251001120): amdgpu gives it no file gpu_metrics (gpu.xgmi_state, gpu.xgmi_width, "
	assert_contains "${output#*Not checked}" "no file power1_cap; its performance level is unknown: "
}

@test "a GPU that hangs costs a prolog a moment and its own readings, and GPUs are read at once" {
	machine mlx5
	gpu_file 3 ras/umc_err_count 'ue: 1' 'ce: 0' 'de: 0'
	slow_reads '*/0000:65:00.0/hwmon/*' 600000 "$MORI" check --passive --scope node --root "$NODE" --json
	assert_status 1
	fires gpu.ras fail 0000:65:00.0
	fires gpu.temperature unknown 0000:65:00.0 "did not answer in time"
	assert_json '[.findings[] | select(.status == "unknown" and .gpu_serial).gpu_serial] | unique' '["692251001123"]'
	# Eight of these in turn would take longer than the deadline.
	slow_reads '*/temp2_input' 600 "$MORI" check --root "$NODE" --json --only gpu.temperature
	statuses gpu.temperature:pass
}

@test "a prolog still reports when every GPU and the vendor's tool hang" {
	only_in_full
	describe ionic
	tool_fault hang
	slow_reads '*/ras/*' 600000 "$MORI" check --passive --scope node --root "$NODE" --require gpu.ras
	assert_status 2
	[[ $output == 'mori: unknown gpu.ras 0000:05:00.0 (GPU 0, '*'did not answer in time'* ]]
}

@test "nic.gpu: NICs that have lost their GPUs are named, and the node fails" {
	for vendor in $(vendors ionic); do
		machine "$vendor" lost-gpus
		diagnose
		nics=$(jq -r '.inventory[0].nics[:4][] | "nic.gpu:\(.name)"' <<<"$output")
		fires nic.gpu warn "" "its GPU is gone"
		fires gpu.count fail "" "4 GPUs are on the PCI bus, and 4 NICs have lost theirs"
		# shellcheck disable=SC2086 # a word for each
		assert_alarms gpu.count: $nics
		assert_cause nic.gpu gpu.count
	done
	profile EXPECT_GPUS=4
	diagnose
	assert_alarms
}

@test "nic.gpu: all GPUs are gone but their bridges, or one of two in each switch" {
	only_in_full
	machine bnxt
	judge_edited '.gpus |= [.[0, 2, 4, 6]]'
	fires nic.gpu warn bnxt_re1
	fires gpu.count fail
	for gpu in {0..7}; do rm "$(gpu_path "$gpu")"; done
	prolog
	assert_status 1
	assert_contains "$output" "0 GPUs are on the PCI bus, and 8 NICs have lost theirs"
}

@test "odd but healthy GPUs raise no alarm" {
	only_in_full
	for vendor in ionic bnxt mlx5; do
		for odd in gpu-vf 'aca metrics=9' 'metrics=5 cpx' 'container=1 non-root' spare storage \
			'vm lost-gpus' 'no-gpus mgmt'; do
			echo "$vendor $odd"
			# shellcheck disable=SC2086 # variants
			machine $vendor $odd
			diagnose
			assert_alarms
		done
	done
}

@test "every report gives a GPU's index and serial beside its address, whichever rule found it" {
	only_in_full
	machine bnxt cpx
	pci_link 0000:45:00.0 1 1
	for command in check diagnose; do
		run -1 "$MORI" $command --root "$NODE" --only pcie.link
		assert_contains "$output" "0000:45:00.0 (GPU 16, serial 692251001122)"
	done
	[[ $output =~ \ 16\ +0000:45:00.0\ [^$'\n']*\ 692251001122 ]]
	rm "$(gpu_path 2)/serial_number"
	prolog
	[[ $output == 'mori: fail pcie.link 0000:45:00.0 (GPU 16, id c0de000000000102): '* ]]
	prolog --json --only pcie.link
	assert_json '[.findings[] | select(.device == "0000:25:00.0") | .gpu_index, .gpu_serial]' '[8,"692251001121"]'
}
