# What users stored or wrote with a release opens whole in this one. Each release has a folder here.
# Its files were written by that release's build, and never change. A vendor's snapshot has one
# fault in each family of facts, and "judged" lists the rules that the release could judge on it.
# The journals of bnxt and mlx5 need DCB netlink, so tests/lab/dcb.bats undoes those.
load ../vendors

KEPT=$BATS_TEST_DIRNAME/0.1

@test "0.1: a snapshot gives its verdict, culprit and figures" {
	run --separate-stderr "$MORI" check --from "$KEPT/snapshot.json" --json
	assert_status 1
	assert_blamed node2/rxe1
	assert_json '[.probes[] | .gbps // .usec | values] | length' "$(jq '[.mesh.probes[].figure | values] | length' "$KEPT/snapshot.json")"
	assert_finding nic.port pass node1/rxe0
}

@test "0.1: each vendor's snapshot keeps its facts, and they are judged" {
	for prefix in ionic_ bnxt_re mlx5_; do
		kept=$KEPT/${prefix%_*}
		run --separate-stderr "$MORI" check --from "$kept/snapshot.json" --json --save "$BATS_TEST_TMPDIR/again"
		assert_status 1
		assert_finding firmware.consistent warn "${prefix}1"
		assert_finding pcie.link fail "${prefix}2"
		assert_finding qos.pfc fail "${prefix}3"
		assert_finding dcqcn.enabled fail "${prefix}4"
		assert_finding pcie.acs warn 0000:a2:00.0
		assert_finding gpu.access fail "" /dev/kfd
		assert_blamed node1/"$prefix"{2,3,4}
		assert_json '[.env.MORI_RDMA_SL, .env.MORI_RDMA_TC]' '["3","104"]'
		assert_json "$(jq -Rs '[scan("\\S+")]' "$kept/judged")"' - [.findings[]
			| select(.status | IN("skip", "unknown") | not).rule]' '[]'
		diff <(jq -S .nodes "$kept/snapshot.json") <(jq -S .nodes "$BATS_TEST_TMPDIR/again")
	done
}

@test "0.1: ionic's journal restores the QoS, the pause type, DCQCN and the recorded class" {
	describe ionic
	first=$(tool_state ionic_7 | jq -S '.pause = "LINK" | .ack_dscp = [46]')
	card ionic_7 "$AMD_RECIPE"' | .no_drop = [5] | .dcqcn."1"."ai-rate" = 9'
	cp "$KEPT/class" "$KEPT/ionic/journal.json" "$NODE/var/lib/mori"
	run -0 "$MORI" setup --root "$NODE" --undo
	diff <(echo "$first") <(tool_state ionic_7)
	[[ $(<"$NODE/var/lib/mori/class") == $'MORI_RDMA_SL=3\nMORI_RDMA_TC=104' ]]
}

@test "0.1: the recorded class is exported where the QoS cannot be read" {
	describe mlx5
	cp "$KEPT/class" "$NODE/var/lib/mori"
	run -0 "$MORI" setup --root "$NODE" --env
	assert_contains "$output" $'export MORI_RDMA_SL=3\nexport MORI_RDMA_TC=96\n'
}

@test "0.1: the boot unit's command applies its boot.conf" {
	describe ionic unconfigured
	other=$(tool_state ionic_6)
	put var/lib/mori/boot.conf "$(<"$KEPT/boot.conf")"
	read -ra words < <(sed -n 's/^ExecStart=[^ ]* //p' "$KEPT/mori-setup.service")
	run -0 "$MORI" "${words[@]/#\/var/$NODE/var}" --root "$NODE"
	cmp "$KEPT/class" "$NODE/var/lib/mori/class"
	[[ $(tool_state ionic_6) == "$other" ]]
	output=$(tool_state ionic_7)
	assert_json '[.dscp[24, 46], .no_drop, .scheduling, .dcqcn."1"["ai-rate", "cnp-dscp"]]' \
		'[3,6,[3],{"0":[1,0],"3":[99,0],"6":[0,10]},77,46]'
}

@test "0.1: undoing a journal removes the boot unit only if its run installed that" {
	describe ionic
	unit=$NODE/etc/systemd/system/mori-setup.service
	put "$unit" "$(<"$KEPT/mori-setup.service")"
	cp "$KEPT/boot.conf" "$NODE/var/lib/mori"
	for when in '1 hour' '1 hour ago'; do
		[[ -e $unit ]]
		cp "$KEPT/ionic/journal.json" "$NODE/var/lib/mori"
		touch -d "$when" "$NODE/var/lib/mori/journal.json"
		run -0 "$MORI" setup --root "$NODE" --undo
	done
	[[ ! -e $unit && ! -e $NODE/var/lib/mori/boot.conf ]]
}

@test "0.1: its run's boot unit is still undone after --persist has renewed it" {
	describe ionic
	mkdir -p "$NODE/run/systemd/system"
	unit=$NODE/etc/systemd/system/mori-setup.service
	put "$unit" "$(<"$KEPT/mori-setup.service")"
	cp "$KEPT/ionic/journal.json" "$KEPT/boot.conf" "$NODE/var/lib/mori"
	touch -d '1 hour ago' "$NODE/var/lib/mori/journal.json"
	run -0 "$MORI" setup --root "$NODE" --devices ionic_7 --persist
	run -0 "$MORI" setup --root "$NODE" --undo
	cmp "$unit" "$KEPT/mori-setup.service"
	touch -d '1 second ago' "$NODE/var/lib/mori/boot.conf"
	run -0 "$MORI" setup --root "$NODE" --undo
	[[ ! -e $unit ]]
}

# usage: effects_of PROFILE -- on an unconfigured card of $NODE, and on two snapshots
effects_of() {
	"$MORI" setup --root "$NODE" --devices ionic_0 --config "$1" &>/dev/null || true
	tool_state ionic_0 | jq -c '[(.dscp | to_entries[] | select(.value > 0)[]), .no_drop, .scheduling],
		(.dcqcn | map_values(values | map(.)))'
	for snapshot in "$KEPT/snapshot.json" "$BATS_TEST_TMPDIR/bnxt.json"; do
		"$MORI" check --from "$snapshot" --config "$1" --json || true
	done | jq -cs 'def statuses($rule): [.findings[] | select(.rule == $rule).status] | unique[];
		[(.[0] | statuses("fabric.shape")),
			(.[1] | statuses("nic.count", "gpu.count", "firmware.version", "host.numa_balancing"))]'
}

@test "0.1: every key of a profile has its effect" {
	expected='[34,4,46,7,[4],{"0":[30,0],"4":[70,0],"7":[0,20]}]
{"2":[12,14,13,46,17,15,16,20,19,18,11]}
["fail","fail","fail","pass","skip"]'
	describe ionic unconfigured
	cp "$NODE/tools/state.json" "$NODE/first"
	jq '.nodes[0].nics[].firmware = "236.2.1.0"' "$KEPT/bnxt/snapshot.json" >"$BATS_TEST_TMPDIR/bnxt.json"
	diff <(echo "$expected") <(effects_of "$KEPT/every-key.conf")

	# The proof that no key could be ignored unnoticed.
	[[ ${MORI_TEST_FULL:-} ]] || return 0
	mapfile -t keys < <(grep '=' "$KEPT/every-key.conf")
	((${#keys[@]} == 22))
	for key in "${keys[@]}"; do
		cp "$NODE/first" "$NODE/tools/state.json"
		grep -vxF "$key" "$KEPT/every-key.conf" >"$NODE/profile"
		run effects_of "$NODE/profile"
		echo "without $key: $output"
		[[ ${#lines[@]} == 3 && $output != "$expected" ]]
	done
}

@test "0.1: a journal undoes its setup" {
	describe ionic unconfigured
	local first
	first=$(tool_state)
	run -0 "$MORI" setup --root "$NODE"
	[[ $(tool_state) != "$first" ]]
	cp "$KEPT/journal.json" "$NODE/var/lib/mori/journal.json"
	run -0 "$MORI" setup --root "$NODE" --undo
	[[ $(tool_state) == "$first" ]]
}

@test "0.1: a profile sets its class and its expectations" {
	describe ionic
	run -0 "$MORI" setup --root "$NODE" --config "$KEPT/mori.conf"
	run --separate-stderr "$MORI" check --root "$NODE" --config "$KEPT/mori.conf" --json
	assert_status 0
	assert_json '[.env.MORI_RDMA_SL, .env.MORI_RDMA_TC]' '["4","136"]'
	assert_finding host.numa_balancing skip '' silenced
	assert_finding nic.count pass
}

@test "0.1: a C program builds and runs, and its descriptors unpack" {
	local library=${MORI%/*}/runtime
	cc -Wall -Werror -I "$TESTS/../runtime/include" "$KEPT/program.c" -L "$library" -lmori \
		-Wl,-rpath,"$library" -o "$BATS_TEST_TMPDIR/program"
	"$BATS_TEST_TMPDIR/program" "$KEPT"/{engine,memory}.descriptor
}

@test "0.1: a trace gives the summary that it gave then" {
	cd "$KEPT"
	run --separate-stderr "$MORI" trace --summary trace.json --json
	assert_status 0
	# shellcheck disable=SC2016
	assert_json "$(<trace-summary.json)"' as $old | with_entries(select(.key | in($old))) == $old' true
}
