#!/usr/bin/env bats
# What the profile expects, and GPUs across a fleet and against a baseline.
# shellcheck disable=SC2154,SC2016 # bats sets output and stderr; jq has variables of its own
load gpu

setup() { SAVED=$BATS_TEST_TMPDIR/saved.json; }

# usage: fleet JQ_FILTER [OPTION...] -- judges three copies of $SAVED's node, gpu0 to gpu2, after an edit
fleet() {
	jq '.nodes |= [range(3) as $i | .[0] | (.name, .hostname, .id) = "gpu\($i)" | del(.pci)
		| .gpus[].serial += "-\($i)"] | '"$1" "$SAVED" >"$SAVED.fleet"
	run --separate-stderr "$MORI" check --from "$SAVED.fleet" --only 'fleet,gpu' "${@:2}"
}

# usage: assert_warned [RULE:NODE...]
assert_warned() { assert_json '[.findings[] | select(.status == "warn") | "\(.rule):\(.node)"] | join(" ")' "$*"; }

@test "expectations that are met pass, in any case and by a version's leading parts" {
	machine ionic
	profile EXPECT_GBPS=400 'EXPECT_FIRMWARE="1.100, 1.117.5.A.45"' EXPECT_DRIVER=25.11 EXPECT_KERNEL=6.8.0-60 \
		EXPECT_AMDGPU=6.12.12 expect_vbios=113-m3000100-102 'EXPECT_GPU_FIRMWARE=SMC=0x556F00, mec=177' \
		'EXPECT_PARTITION=spx, cpx, NPS1'
	prolog --json
	assert_status 0
	quiet nic.expected_rate
	quiet firmware.expected
	quiet firmware.expected_driver
	quiet host.expected_kernel
	quiet gpu.expected_driver
	quiet gpu.expected_vbios
	quiet gpu.expected_firmware
	quiet gpu.expected_partition
}

@test "a missed expectation fails a prolog, and says what was seen and expected" {
	for vendor in $(vendors mlx5); do
		machine "$vendor"
		for speed in "$NODE"/sys/class/net/*/speed; do echo 100000 >"$speed"; done
		profile EXPECT_GBPS=400 EXPECT_FIRMWARE=28.4,1.11,237.1.13 EXPECT_DRIVER=2 EXPECT_KERNEL=6.8.0-60-lowlatency \
			EXPECT_AMDGPU=6.12.1 EXPECT_VBIOS=113-M3000100-103 EXPECT_GPU_FIRMWARE=smc=0x557000 EXPECT_PARTITION=NPS4
		prolog --json
		assert_status 1
		fires nic.expected_rate fail "" "runs at 100 Gb/s, but the profile expects 400"
		fires firmware.expected fail "" "but the profile expects 28.4 or 1.11 or 237.1.13"
		fires firmware.expected_driver fail "" "EXPECT_DRIVER"
		fires host.expected_kernel fail "" "is 6.8.0-60-generic, but the profile expects 6.8.0-60-lowlatency"
		fires gpu.expected_driver fail "" "is 6.12.12, but the profile expects 6.12.1"
		fires gpu.expected_vbios fail 0000:05:00.0 "is 113-M3000100-102, but the profile expects 113-M3000100-103"
		fires gpu.expected_firmware fail 0000:05:00.0 "smc firmware is 0x00556f00, but the profile expects 0x557000"
		fires gpu.expected_partition fail 0000:05:00.0 "is NPS1, but the profile expects NPS4"
	done
}

@test "the one device that meets an expectation is not blamed, and one that cannot be read is unknown" {
	only_in_full
	machine mlx5
	profile EXPECT_VBIOS=113-M3000100-103 EXPECT_FIRMWARE=28.41
	gpu_file 2 vbios_version 113-M3000100-103
	put "$(nic_path mlx5_2)/fw_ver" 28.41.1000
	rm "$(gpu_path 5)/vbios_version"
	prolog --json
	fires gpu.expected_vbios unknown 0000:a5:00.0
	assert_alarms firmware.expected:mlx5_{0,1,3,4,5,6,7} gpu.expected_vbios:0000:{05,25,65,85,c5,e5}:00.0
}

@test "an expectation that could never be met is refused with its line" {
	for line in EXPECT_GBPS=400G EXPECT_KERNEL= 'EXPECT_KERNEL=6.8.*' 'EXPECT_DRIVER=>=24' EXPECT_VBIOS=a,,b \
		EXPECT_PARTITION=NPS5 EXPECT_GPU_FIRMWARE=smu=1 EXPECT_GPU_FIRMWARE=smc=85.111 FAIL_ON=gpu.power,gpu.powr; do
		printf '\n%s\n' "$line" >"$BATS_TEST_TMPDIR/profile"
		run --separate-stderr "$MORI" check --root "$BATS_TEST_TMPDIR" --config "$BATS_TEST_TMPDIR/profile"
		assert_status 64
		assert_contains "$stderr" "profile:2: ${line%%=*}"
	done
}

@test "FAIL_ON raises warnings beside --fail-on, also of rules that a prolog leaves out, and in a snapshot" {
	machine bnxt
	hwmon 1 power1_cap 300000000
	metric 2 replays 4000
	hwmon 3 temp2_input 101000
	prolog
	assert_status 0
	profile 'FAIL_ON=gpu.power, gpu.pcie_*'
	prolog --json --fail-on gpu.temperature --save "$SAVED"
	assert_status 1
	assert_blamed node1/0000:{25,45,65}:00.0
	run --separate-stderr "$MORI" diagnose --from "$SAVED" --json
	assert_blamed node1/0000:{25,45}:00.0
}

@test "setup is not failed by expectations, and its boot.conf keeps them" {
	only_in_full
	describe ionic
	profile EXPECT_VBIOS=113-M3000100-103 'EXPECT_GPU_FIRMWARE=smc=1, mec=2' FAIL_ON=qos,gpu
	run -0 "$MORI" setup --root "$NODE" --persist
	prolog --json --config "$NODE/var/lib/mori/boot.conf"
	fires gpu.expected_vbios fail "" "expects 113-M3000100-103"
	fires gpu.expected_firmware fail "" "mec firmware is 0x000000b1, but the profile expects 2"
}

@test "a fleet's GPUs are compared in what they are and how they are set, and never in readings" {
	machine ionic
	diagnose --save "$SAVED"
	fleet '.nodes[1].gpus[] |= (.readings.sensors[].celsius = 88 | .readings.watts = 700
		| .readings.ras.corrected = 30 | .vram_used = 1000 | .vram -= 300 * 1024 * 1024)
		| .nodes[2].gpus[] |= (.model = "1002:74a5" | .vram = 274877906944 | .visible_vram = .vram | .power_cap = 1000)' --json
	assert_alarms
	assert_finding fleet.settings pass "" "power cap"
	fleet '.nodes[0].gpus[] |= (.partitioning = "CPX" | .compute_units = 38) | .nodes[1].gpus[4].vram /= 2
		| .nodes[2].gpus[].vbios = "113-M3000100-101"' --json
	fires fleet.settings warn "" "its GPUs' compute partition mode is CPX where 16 other GPUs have SPX"
	fires fleet.hardware warn gpu1/0000:85:00.0 "its memory is 96 GiB where 23 other GPUs have 192 GiB"
	assert_json '[.findings[] | select(.status == "warn") | [.rule, .node, .cause // empty] | join(" ")] | join(", ")' \
		'gpu.capacity gpu1, fleet.hardware gpu1 gpu.capacity, fleet.software gpu2, fleet.settings gpu0'
	# Nodes with one fault still share a line, which no one serial number fits.
	fleet '.nodes[0, 1].gpus[0].readings.ras.uncorrectable = 1 | .nodes[2].gpus[1].readings.ras.uncorrectable = 1'
	assert_contains "$(tr -s ' \n' ' ' <<<"$output")" "gpu0, gpu1 0000:05:00.0; gpu2 0000:25:00.0 (GPU 1, serial 692251001121-2): "
}

@test "the one node that meets the expectations is not outvoted, and no pass hides a difference" {
	machine mlx5
	diagnose --save "$SAVED"
	only=(--json --only 'fleet,firmware.agreement')
	updated='.nodes[2] |= (.host.kernel = "6.11.0" | .nics[] += {firmware: "28.43.1", driver_version: "25.01"})
		| .nodes[].nics[] |= (.library_version = .driver_version) | del(.nodes[0, 1].gpus[7], .nodes[0, 1].nics[7])'
	fleet "$updated" "${only[@]}"
	assert_warned {fleet.hardware,fleet.software,firmware.agreement}:gpu2
	fleet "$updated"' | .profile.values += {EXPECT_FIRMWARE: "28.43", EXPECT_DRIVER: "25.01", EXPECT_KERNEL: "6.11",
		EXPECT_GPUS: 8, EXPECT_NICS: 8}' "${only[@]}"
	assert_warned
	assert_finding firmware.agreement pass "" "apart from what the profile judges"
	assert_finding fleet.software pass "" "apart from what the profile judges"
	# The kernel's own driver goes with the kernel, and a library that differs beside one driver is still named.
	fleet '.nodes[2].host.kernel = "6.11.0" | .nodes[] |= (.host.kernel as $kernel | .nics[] += {driver_version: "Linux \($kernel)",
		library_version: "50"}) | .nodes[1].nics[].library_version = "39" | .profile.values.EXPECT_KERNEL = "6.11"' "${only[@]}"
	assert_warned firmware.agreement:gpu1
}

@test "a link that misses EXPECT_GBPS is one fault, and a NIC's rules stand with the devices" {
	machine ionic no-gpus
	put "sys/class/net/$(nic_netdev ionic_3)/speed" 100000
	profile EXPECT_GBPS=400
	diagnose --save "$SAVED"
	assert_cause nic.rate nic.expected_rate
	run -1 "$MORI" check --from "$SAVED"
	[[ ${output%%Step 2*} == *nic.switch_port*nic.expected_rate* ]]
}

@test "a node whose GPU has bad data or no room is not listed as healthy" {
	only_in_full
	machine ionic
	diagnose --save "$SAVED"
	for edit in readings.ras.deferred=1 readings.bad_pages.pending=1 vram_used=100000000000; do
		fleet ".nodes[1].gpus[2].$edit"
		assert_contains "$output" $'not fully tested: 2\n'
	done
}

@test "--baseline lists a GPU's settings and a swapped GPU, but neither readings nor what it never read" {
	only_in_full
	machine mlx5
	diagnose --save "$SAVED"
	hwmon 0 temp2_input 80000
	gpu_file 0 mem_info_vram_used $((1 << 30))
	gpu_file 0 ras/umc_err_count 'ue: 0' 'ce: 9' 'de: 0'
	diagnose --baseline "$SAVED"
	quiet host.baseline
	hwmon 1 power1_cap 600000000
	gpu_file 2 serial_number 692251009999
	gpu_file 2 fw_version/mec_fw_version 0x000000b2
	diagnose --baseline "$SAVED"
	fires host.baseline info 0000:25:00.0 "power_cap was 750 and is 600"
	fires host.baseline info 0000:45:00.0 "firmware.mec was 0x000000b1 and is 0x000000b2; serial was 692251001122"
	diagnose --baseline "$TESTS/release/0.1/mlx5/snapshot.json"
	assert_json '[.findings[] | select(.rule == "host.baseline" and .gpu_serial).message
		| select(test("vbios|firmware|power_cap|serial"))]' '[]'
	fires host.baseline info "" "could be read in only one"
}
