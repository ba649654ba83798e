#!/usr/bin/env bats
# Which class a node and a fleet have, and the exports. mlx5 has eight DSCPs on each priority, and
# its QoS is only in netlink, so most tests edit a snapshot from the lab.
# shellcheck disable=SC2154,SC2016 # bats sets stderr; jq's filters are quoted
load ../vendors

HELPERS='
def numbers: [split(",")[] | split("-") | map(tonumber) | range(.[0]; .[-1] + 1)];
def move($dscp; $priority): .qos.dscps |= (map_values(numbers - [$dscp])
	| .["\($priority)"] += [$dscp] | map_values(select(. != []) | map(tostring) | join(",")));
def record($level; $class): .host.recorded_class = {sl: $level, tc: $class};
def no_record: del(.host.recorded_class);'

# usage: snapshot COUNT FILTER -- COUNT healthy mlx5 nodes that recorded TC 104; FILTER edits their array
snapshot() {
	jq -c --argjson count "$1" "$HELPERS"'.nodes |= (.[0] | .nics[0] as $good
		| .nics[] |= (.qos = $good.qos | .dcqcn = $good.dcqcn | del(.forced_class))
		| [.name = "node\(range($count) + 1)"] | '"$2)" \
		"$TESTS/release/0.1/mlx5/snapshot.json" >"$BATS_TEST_TMPDIR/snapshot"
}
judge_snapshot() { run --separate-stderr "$MORI" check --from "$BATS_TEST_TMPDIR/snapshot" --only qos --json "$@"; }
node() { snapshot 1 ".[0] |= ($1)" && judge_snapshot "${@:2}"; }
fleet() { snapshot "$1" "$2" && judge_snapshot; }

# usage: assert_class SL TC [NCCL_IB_TC]
assert_class() { assert_json '.env | "\(.MORI_RDMA_SL) \(.MORI_RDMA_TC) \(.NCCL_IB_TC)"' "$1 $2 ${3:-$2}"; }

@test "each kind of evidence outranks the next, and only the last is a guess" {
	echo ROCE_DSCP=25 >"$BATS_TEST_TMPDIR/profile"
	moved='.nics[] |= move(10; 3)' rccl='.env.NCCL_IB_TC = "117"'
	node "$moved | $rccl | record(3; 108) | .nics[].forced_class = 122" --config "$BATS_TEST_TMPDIR/profile"
	assert_class 3 120 117
	node "$moved | $rccl | record(3; 108)" --config "$BATS_TEST_TMPDIR/profile"
	assert_class 3 100 117
	assert_finding qos.env warn "" "the node's class is DSCP 25: the profile states it"
	node "$moved | $rccl | record(3; 108)"
	assert_class 3 108 117
	assert_no_complaint
	node "$moved | $rccl | no_record"
	assert_class 3 116 117
	node "$moved | no_record"
	assert_class 3 40
	assert_statuses qos.guess
	node no_record
	assert_class 3 104
	assert_finding qos.guess info "" "a guess: the NICs carry DSCP 24-31"
}

@test "a site's own class is exported, on any priority" {
	node 'no_record | .env.NCCL_IB_TC = "41" | .nics[].qos |= (.pfc = "0,5" | .dscps = {"0": "0-39,48-63", "5": "40-47"})'
	assert_class 0 40 41
	node 'no_record | .env.NCCL_IB_TC = "136" | .nics[].qos.pfc = "4"'
	assert_class 4 136
	node 'no_record | .nics[] |= (move(10; 0) | .qos.pfc = "0")'
	assert_class 0 40
	node '.env.NCCL_IB_TC = "41"'
	assert_class 3 104
	assert_finding qos.env warn "" "NCCL_IB_TC=41 puts RCCL on the lossy priority 1"
}

@test "a guess that setup recorded stays a guess, and yields to evidence" {
	node '.host.recorded_class.origin = "guess"'
	assert_finding qos.guess info
	node '.host.recorded_class.origin = "guess" | .env.NCCL_IB_TC = "96"'
	assert_class 3 96
	assert_statuses qos.guess
}

@test "a drifted NIC is named, and never moves the class" {
	for evidence in . no_record '.env.MORI_RDMA_TC = "104"' 'no_record | .nics |= .[2:4]'; do
		for drift in 'move(26; 2)' 'move(26; 5) | .qos.pfc = "3,5"' '.qos.pfc = "5"'; do
			node ".nics[3] |= ($drift) | $evidence"
			assert_blamed node1/mlx5_3
			assert_class 3 104
			assert_json '[.findings[] | select(.rule == "qos.env" and .status == "fail")]' '[]'
		done
	done
	node '.nics[3] |= move(26; 2)'
	assert_finding qos.class fail mlx5_3 "DSCP 26 is on the lossy priority 2, and 7 other NICs have it on the lossless priority 3"
	node '.nics[3] |= move(26; 2) | .nics |= .[3:4]'
	assert_finding qos.class fail mlx5_3 "the last setup had it on the lossless priority 3"
	node '.nics[:5][] |= move(26; 2)'
	assert_blamed node1/mlx5_{0..4}
	node 'no_record | .nics[3] |= move(10; 3) | .nics |= .[2:4]'
	assert_blamed
	assert_class 3 104
}

@test "a record yields to a class that the site has given every NIC since" {
	node '.nics[].qos.pfc = "4"'
	assert_blamed
	assert_class 4 128
	node '.nics[] |= (move(26; 0) | move(10; 3))'
	assert_blamed
	assert_class 3 40
}

@test "a forced class is the job's, whatever its variables" {
	for variables in '{}' '{MORI_RDMA_TC: "0", NCCL_IB_TC: "0"}'; do
		node "no_record | .nics[].forced_class = 106 | .env = $variables"
		assert_no_complaint
		assert_finding qos.env pass "" "the driver forces"
	done
	node '.nics[1:][].forced_class = 106 | .env.MORI_RDMA_TC = "0"'
	assert_finding qos.env fail
	node '.nics[2].forced_class = 96'
	assert_finding qos.forced warn mlx5_2 "where the node's class is DSCP 26"
}

@test "a drifted NIC does not move the fleet's class, and nodes that would send in different classes do not agree" {
	fleet 3 '.[1].nics[3] |= move(26; 2)'
	assert_blamed node2/mlx5_3
	assert_class 3 104
	assert_statuses qos.agreement pass=1
	for odd in 'record(3; 96)' '.nics[].forced_class = 96'; do
		fleet 3 ".[0] |= ($odd)"
		assert_finding qos.agreement fail node1/null "it has DSCP 24 where the other 2 have 26"
		assert_class 3 104
	done
	fleet 3 '.[2].env.MORI_RDMA_TC = "96"'
	assert_finding qos.agreement fail node3/null "export the same MORI_RDMA_TC"
	fleet 3 '.[2].env.MORI_RDMA_TC = "106"'
	assert_no_complaint
}

@test "the text of an agreement has no stray mark, and names a node once" {
	snapshot 3 '.[2].nics[].firmware = "28.1.1"'
	run "$MORI" check --from "$BATS_TEST_TMPDIR/snapshot" --only '*.agreement'
	refute_contains "$output" '?:'
	assert_contains "$output" "3 nodes agree in QoS"
	assert_contains "$output" "node3: it has firmware 28.1.1"
}

@test "NCCL_IB_HCA has whole names, and only those that are the fabric's on every node" {
	all='=mlx5_0,mlx5_1,mlx5_2,mlx5_3,mlx5_4,mlx5_5,mlx5_6,mlx5_7'
	storage='.nics += [.nics[0] | .name = "mlx5_10" | .fabric = false]'
	for given in mlx5_1 mlx5_9 '^mlx5_0' mlx5_0:2; do
		node "$storage | .env.NCCL_IB_HCA = \"$given\""
		assert_json .env.NCCL_IB_HCA "$all"
	done
	for given in =mlx5_1 mlx5_2:1,mlx5_3 '^=mlx5_10'; do
		node "$storage | .env.NCCL_IB_HCA = \"$given\""
		assert_json .env.NCCL_IB_HCA "$given"
	done
	node 'no_record | .nics[] |= (.infiniband = true | del(.qos))'
	assert_json .env "{\"NCCL_IB_HCA\":\"$all\"}"
	fleet 2 '.[1].nics[7].name = "mlx5_8"'
	assert_json .env.NCCL_IB_HCA "$all,mlx5_8"
	fleet 2 '.[1].nics[7].fabric = false'
	assert_json '.env | [has("NCCL_IB_TC"), has("NCCL_IB_HCA")]' '[true,false]'
}

@test "check, setup and --env choose alike, and a shell takes the exports" {
	describe ionic
	forget_class
	all_cards '.dscp[24, 25, 27] = 3'
	run --separate-stderr "$MORI" setup --root "$NODE" --env
	assert_contains "$stderr" "DSCP 26 on priority 3 is a guess"
	run --separate-stderr "$MORI" setup --root "$NODE" --json
	assert_json '[.class.guess, .env.MORI_RDMA_TC]' '[true,"104"]'

	export NCCL_IB_TC=98
	judge
	assert_class 3 96 98
	for shell in bash zsh; do
		run $shell -c 'eval "$("$MORI" setup --root "$NODE" --env)"; echo "$MORI_RDMA_TC $NCCL_IB_TC $NCCL_IB_HCA"'
		[[ $output == "96 98 =ionic_0,ionic_1,ionic_2,ionic_3,ionic_4,ionic_5,ionic_6,ionic_7" ]]
	done
	run --separate-stderr "$MORI" setup --root "$NODE" --json
	assert_json '[.class.guess, .steps]' '[false,[]]'
	assert_class 3 96 98
	unset NCCL_IB_TC
	judge
	assert_class 3 96
	assert_statuses qos.guess
}

@test "setup repairs a drifted NIC, alone or with the others, and keeps the record" {
	describe ionic
	all_cards '.dscp[24, 25, 27] = 3'
	first=$(tool_state) record=$(<"$NODE/var/lib/mori/class")
	for devices in ^ionic_7 ionic_0; do
		card ionic_0 '.dscp[26] = 0'
		run -0 "$MORI" setup --root "$NODE" --devices $devices
		[[ $(tool_state) == "$first" && $(<"$NODE/var/lib/mori/class") == "$record" ]]
	done
}

@test "after a power cycle, setup gives the NICs the class that it recorded" {
	describe ionic unconfigured
	put var/lib/mori/class MORI_RDMA_SL=6 MORI_RDMA_TC=192
	run --separate-stderr "$MORI" setup --root "$NODE" --dry-run --json
	assert_json '.class | [.roce_dscp, .roce_priority, .cnp_dscp, .cnp_priority]' '[48,6,49,7]'
}
