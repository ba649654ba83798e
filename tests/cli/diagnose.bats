#!/usr/bin/env bats
# The command as a whole: its report, snapshots and baselines.
# shellcheck disable=SC2154,SC2016 # bats sets output and stderr; jq has variables of its own
load diagnose

setup() { SAVED=$BATS_TEST_TMPDIR/saved.json; }

# usage: with_rails GBPS... -- prints $SAVED with a peer, and rails from its NICs at these figures
with_rails() {
	jq --argjson figures "[$(IFS=, && echo "$*")]" '
		[range($figures | length) | {name: "mlx5_\(.)", address: "10.0.0.\(.)"}] as $ports
		| .nodes += [.nodes[0] | .name = "node2"]
		| .mesh = {transport: "verbs", engine: "native",
			sides: [{node: 0, ports: $ports}, {node: 1, ports: $ports}],
			probes: [$figures | to_entries[] | {kind: "bandwidth", outcome: "arrived", rail: true,
				from: .key, to: (.key + ($figures | length)), figure: .value}]}' "$SAVED"
}

@test "every rule of the node has a test that fires it and one that does not" {
	local rule missing='' all
	all=$(cat "$TESTS"/cli/*.bats "$TESTS"/lab/*.bats)
	for rule in $("$MORI" diagnose --rules --only "$NODE_RULES" --json | jq -r '.rules[].rule'); do
		grep -qE "(fires|assert_finding) $rule (info|unknown|warn|fail)" <<<"$all" ||
			missing+=" $rule:firing"
		grep -qE "(quiet|silent) $rule\$|assert_finding $rule pass" <<<"$all" || missing+=" $rule:quiet"
	done
	[[ -n $rule ]]
	assert_contains "missing:$missing." "missing:."
}

@test "--rules lists each rule once, in a known family, with its reason" {
	run "$MORI" diagnose --rules --json
	assert_json '.rules | length == (unique_by(.rule) | length) and all(.why | length > 10)
		and all(.rule | test("^(nic|firmware|qos|dcqcn|fabric|pcie|gpu|host|kernel|runtime|rccl|soak|fleet)\\."))' true
	run "$MORI" diagnose --rules --only pcie --skip pcie.link
	assert_contains "$output" "pcie.acs "
	refute_contains "$output" "pcie.link"
	refute_contains "$output" "gpu."
}

@test "a healthy machine of each vendor has no alarm once the printed exports are set" {
	for vendor in ionic bnxt mlx5; do
		describe $vendor
		run --separate-stderr "$MORI" diagnose --root "$NODE" --json
		mapfile -t exports < <(jq -r '.env | to_entries[] | "\(.key)=\(.value)"' <<<"$output")
		run --separate-stderr env "${exports[@]}" "$MORI" diagnose --root "$NODE" --json
		assert_status 0
		assert_alarms
	done
}

@test "odd but healthy machines raise no alarm" {
	while read -ra odd; do
		echo "machine ${odd[*]}"
		machine "${odd[@]}"
		diagnose
		assert_status 0
		assert_alarms
	done <<-'END'
		ionic vm
		mlx5 vm-tie
		ionic cpx
		bnxt domains
		ionic bus-ff
		ionic aux
		bnxt bond
		mlx5 bond
		bnxt container
		ionic container cpx non-root
		mlx5 non-root
		ionic pod
		mlx5 infiniband
		bnxt inbox
		ionic generations mgmt storage renamed
		mlx5 no-gpus
	END
}

@test "the report has the causes by seriousness, a way round, the inventory and the map" {
	machine ionic mgmt
	put proc/sys/kernel/numa_balancing 1
	put "$(nic_path ionic_2)/ports/1/state" '1: DOWN'
	run "$MORI" diagnose --root "$NODE" --only "$NODE_RULES"
	assert_status 1
	[[ $output == *"1. FAIL  nic.port"*"ionic_2: "*"fix "*"2. WARN  host.numa_balancing"*Inventory* ]]
	assert_contains "$output" "export MORI_RDMA_DEVICES=ionic_0,ionic_1,ionic_3,"
	[[ $output =~ $(gpu_pci 5)\ +32\ GT/s\ x16\ +7\ +1\ +ionic_5\ +1\ +7\ +same\ switch ]]
	diagnose --devices ionic_0
	assert_json '.inventory[0].gpus | map(.distance) | [.[0, 1, 7]]' \
		'["same switch","through the CPU","across NUMA nodes"]'
}

@test "the docker flags are those of this node" {
	machine bnxt
	diagnose
	flags=$(jq -r '.inventory[0].docker_flags' <<<"$output")
	for part in "--network host" "memlock=-1" "--device /dev/kfd" "--device /dev/infiniband" \
		/sys/kernel/config "-v /usr/local/lib/libbnxt_re-237.1.137.0.so:"; do
		assert_contains "$flags" "$part"
	done
	machine mlx5 no-gpus
	diagnose
	assert_json '.inventory[0].docker_flags' \
		"--network host --ipc host --ulimit memlock=-1 --device /dev/infiniband"
}

@test "on a mixed fabric, the docker flags have ionic's mounts, then bnxt's, then mlx5's" {
	machine bnxt
	judge_edited '.nics[0] += { vendor: "mlx5", kernel_abi: 2 } | .nics[7].vendor = "ionic"
		| .verbs.providers += { mlx5: [{ file: "/m.so", path: "/m.so" }], ionic: [{ file: "/i.so", path: "/i.so" }] }'
	assert_json '.inventory[0].docker_flags | test("/i.so.*/sys/kernel/config.*/m.so")' true
}

@test "--skip and the profile leave a rule out, and say so" {
	machine ionic
	put proc/sys/kernel/numa_balancing 1
	diagnose --strict
	assert_status 1
	diagnose --skip 'host.numa*'
	assert_finding host.numa_balancing skip
	profile SILENCE=host.numa_balancing
	diagnose
	assert_finding host.numa_balancing skip "" "silenced"
	diagnose --skip nonsense
	assert_status 64
}

@test "diagnose changes nothing on the node" {
	describe bnxt
	state() { find "$NODE" -path "$NODE/tools" -prune -o -printf '%p %s %T@\n' | sort && tool_state; }
	before=$(state)
	"$MORI" diagnose --root "$NODE" >/dev/null
	[[ $(state) == "$before" ]]
}

@test "a snapshot gives the same report anywhere, and check the same findings" {
	for vendor in ionic bnxt mlx5; do
		describe $vendor mgmt no-rdma=1
		pci_link "$(gpu_pci 0)" 3 4
		put dev/kmsg "3,1,9000000,-;amdgpu $(gpu_pci 1): amdgpu: GPU reset begin!"
		profile SILENCE=gpu.bar
		MORI_RDMA_DEVICE=x run --separate-stderr "$MORI" diagnose --root "$NODE" --json --save "$SAVED"
		assert_status 1
		rm -r "$NODE"
		direct=$output
		MORI_RDMA_TC=junk run --separate-stderr "$MORI" diagnose --from "$SAVED" --json
		assert_status 1
		diff <(echo "$direct") <(echo "$output")
		run --separate-stderr "$MORI" check --from - --json <"$SAVED"
		diff <(jq .findings <<<"$direct") <(jq .findings <<<"$output")
	done
}

@test "a snapshot has no secret from the environment or the kernel's command line" {
	machine ionic
	put proc/cmdline 'iommu=pt netroot=iscsi:user:hunter2@10.0.0.1'
	MORI_TOKEN=hunter2 MORI_DATABASE=user:hunter2 HF_TOKEN=hunter2 MORI_TOKN=hunter2 \
		MORI_RDMA_TC=104 diagnose --save "$SAVED"
	refute_contains "$output$(<"$SAVED")" hunter2
	assert_contains "$(<"$SAVED")" '"MORI_RDMA_TC": "104"'
}

@test "a damaged, foreign or newer snapshot gets a clear message" {
	machine ionic
	diagnose --save "$SAVED"
	refused() {
		for option in --from --baseline; do
			run --separate-stderr "$MORI" diagnose $option "$SAVED.bad"
			assert_status 2
			assert_contains "$stderr" "$1"
		done
	}
	refused "No such file"
	head -c 5000 "$SAVED" >"$SAVED.bad" && refused "is damaged"
	echo "$output{}" >"$SAVED.bad" && refused "not a snapshot"
	jq '.version = 99' "$SAVED" >"$SAVED.bad" && refused "newer mori"
	jq '.nodes = []' "$SAVED" >"$SAVED.bad" && refused "is damaged"
}

@test "facts of the wrong type crash nothing" {
	machine bnxt container
	diagnose --save "$SAVED" --watch 0.1 --log <(echo "amdgpu $(gpu_pci 0): GPU reset begin!")
	for edit in 'walk(if type == "string" then 7 else . end)' 'walk(if type == "number" then "x" else . end)' \
		'walk(if type == "number" then -9007199254740991 else . end)' 'walk(if type == "array" then [null, 1] else . end)' \
		'walk(if type == "string" then "" else . end)' 'map_values(if type == "object" then {} else [{}] end)' \
		'.pci |= with_entries(.value.parent = .key)'; do
		echo "$edit"
		jq ".nodes[0] |= ($edit | .name = \"node1\")" "$SAVED" >"$SAVED.odd"
		run "$MORI" diagnose --from "$SAVED.odd" --baseline "$SAVED"
		assert_contains "$output" "Verdict: "
	done
}

@test "control characters in device names never reach the terminal, and commands quote them" {
	machine ionic
	name=$'x\033[2J$(id)'
	put "$(nic_path ionic_3)/ports/1/state" '1: DOWN'
	mv "$(nic_path ionic_4)" "$(nic_path "$name")"
	put "$(dirname "$(grep -lx ionic_4 "$NODE"/sys/class/infiniband_verbs/*/ibdev)")/ibdev" "$name"
	put "$(nic_path "$name")/fw_ver" $'1.0\033]0;title\007'
	run "$MORI" diagnose --root "$NODE" --only "$NODE_RULES" --save "$SAVED"
	assert_contains "$output" "MORI_RDMA_DEVICES='ionic_0,ionic_1,ionic_2,x?[2J\$(id),"
	[[ $(LC_ALL=C tr -d ' -~\n' <<<"$output") == "" ]]
	run "$MORI" diagnose --from <(jq '.nodes[0].nics[0].name = "a\u001b[2J"' "$SAVED")
	assert_contains "$output" "a?[2J"
}

@test "host.baseline: versions and settings that changed are listed, and state is not" {
	machine mlx5
	diagnose --save "$SAVED"
	counter mlx5_0 hw_counters/np_cnp_sent 5
	diagnose --baseline "$SAVED"
	quiet host.baseline
	bridge=$(pci_parent "$(gpu_pci 5)" 3)
	poke "$bridge" 0x14e 0x1d
	put "$(nic_path mlx5_2)/fw_ver" 28.41.1000
	put sys/module/amdgpu/version 6.12.13
	rm "$(pci_path "$(gpu_pci 7)")"
	MORI_NUM_QP_PER_PE=1 diagnose --baseline "$SAVED"
	fires host.baseline info mlx5_2 "firmware was 28.40.1702 and is 28.41.1000"
	fires host.baseline info "" "software.amdgpu was 6.12.12 and is 6.12.13"
	fires host.baseline info "" "env.MORI_NUM_QP_PER_PE was none and is 1"
	fires host.baseline info "$bridge" "config.acs was 0 and is 29"
	fires host.baseline info "$(gpu_pci 7)" "vanished"
}

@test "host.baseline: a setting is found at any depth, and one that was unread has not changed" {
	machine mlx5
	judge_edited '.nics[1].qos = {pfc: [0, 3], trust: "dscp"}'
	cp "$SAVED.edited" "$SAVED.old"
	judge_edited '.nics[1].qos = {pfc: [0, 4], trust: {unread: "no"}}' --baseline "$SAVED.old"
	fires host.baseline info mlx5_1 "qos.pfc[1] was 3 and is 4"
	refute_contains "$output" "qos.trust"
}

@test "fabric.baseline: a rail that lost over 10% is named" {
	machine mlx5
	diagnose --save "$SAVED"
	with_rails 390 390 390 >"$SAVED.old"
	compare() {
		run --separate-stderr "$MORI" check --json --only fabric.baseline --baseline "$1" \
			--from <(with_rails "${@:2}")
	}
	compare "$SAVED.old" 352 390 400
	quiet fabric.baseline
	compare "$SAVED.old" 390 350 0
	fires fabric.baseline warn node1/mlx5_1 "from 390 to 350"
	fires fabric.baseline unknown node1/mlx5_2
	assert_alarms fabric.baseline:mlx5_1
	compare <(jq '.mesh.transport = "tcp"' "$SAVED.old") 390 390 390
	fires fabric.baseline unknown "" "another transport"
}

@test "wrong usage does nothing" {
	for options in "--watch 0" "--watch x" "--watch 1 --from $SAVED" "node2 --from $SAVED"; do
		# shellcheck disable=SC2086 # the options are words
		run "$MORI" diagnose $options
		assert_status 64
	done
}

@test "devices that make no range are listed with blanks, so that the line can wrap" {
	describe bnxt no-driver
	run "$MORI" diagnose --root "$NODE" --only nic
	assert_contains "$output" "0000:06:00.0, 0000:26:00.0, "
}

@test "a run that is late while it still works does not blame a driver" {
	machine mlx5
	truncate -s 0 "$NODE/proc/cpuinfo" && truncate -s 1T "$NODE/proc/cpuinfo"
	diagnose --timeout 0.2
	assert_status 2
	assert_contains "$stderr" "still at work"
}

@test "fixes that differ in one name are given once, and every export can be pasted" {
	machine ionic
	for n in 1 2 5; do put "sys/class/net/$(nic_netdev ionic_$n)/mtu" 1500; done
	for command in check diagnose; do
		run "$MORI" $command --root "$NODE" --only nic.mtu
		[[ $(grep -c 'ip link set' <<<"$output") == 1 ]]
		assert_contains "$output" "ip link set $(nic_netdev ionic_1) mtu"
		assert_contains "$output" "likewise for $(nic_netdev ionic_2), $(nic_netdev ionic_5)"
	done
	run "$MORI" check --root "$NODE" --format html
	assert_contains "$output" "NCCL_IB_HCA=&#39;=ionic_0,"
}
