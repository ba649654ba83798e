#!/usr/bin/env bats
# mori setup on described machines. What goes through DCB netlink is in tests/lab/dcb.bats.
# shellcheck disable=SC2154,SC2016 # bats sets stderr; scripts for other shells are quoted
# shellcheck disable=SC2030,SC2031 # helpers read the output of the test that calls them
load setup

@test "an unconfigured ionic machine fails check, passes after setup, and is undone" {
	describe ionic unconfigured mgmt
	first=$(tool_state)
	judge
	assert_status 1
	set_up
	assert_status 0
	assert_contains "$output" "Profile: none; the defaults apply"
	assert_contains "$output" "RoCE  DSCP 26 on priority 3, with PFC"
	assert_contains "$output" "export MORI_RDMA_TC=104"
	run ! grep -vE '^nicctl (show|update .* -[bpr] )' "$NODE/tools/calls.log"
	judge --strict
	assert_status 0
	output=$(tool_state ionic_7)
	assert_json '[.dscp[26], .dscp[48], .no_drop, .pause, .scheduling, .dcqcn."1"."cnp-dscp"]' \
		'[3,6,[3],"PFC",{"0":[10,0],"3":[90,0],"6":[0,10]},48]'

	count=$(updates) before=$(files)
	set_up --json
	assert_json '[.result, .steps]' '["unchanged",[]]'
	[[ $(updates) == "$count" && $(files) == "$before" ]]

	set_up --undo
	assert_status 0
	assert_state "$first"
	[[ ! -e $NODE/var/lib/mori/class ]]
	set_up --undo
	assert_contains "$output" "no change to undo"
}

@test "a dry run marks the steps that flap a link, and writes nothing" {
	describe ionic unconfigured
	set_up --dry-run --persist
	refute_contains "$output" "the last setup"
	assert_status 0
	assert_contains "$output" "pause type: link -> pfc  [flaps the link]"
	assert_contains "$output" "ionic_0, ionic_1, ionic_2"
	[[ $(updates) == 0 && ! -e $NODE/var/lib/mori && ! -e $NODE/etc/systemd ]]
}

# usage: fail_at_every_step EFFECT OPTION... -- fails each call of the tool; each attempt must end in the first state
# Without MORI_TEST_FULL, a STRIDE leaves out steps, counting back from the last.
fail_at_every_step() {
	first=$(tool_state)
	set_up --dry-run --json "${@:2}"
	mapfile -t steps < <(jq -r '.steps[] | "\(.device): \(.change)"' <<<"$output")
	calls=$(printf '%s\n' "${steps[@]}" | grep -vc match_default)
	((calls >= 6))
	for ((step = 1, call = 0; step <= ${#steps[@]}; step++)); do
		[[ ${steps[step - 1]} != *match_default* ]] || continue
		call=$((call + 1))
		[[ ${MORI_TEST_FULL:-} ]] || (((calls - call) % ${STRIDE:-1} == 0)) || continue
		tool_fault
		tool_fault "$1" change=$call
		set_up "${@:2}"
		assert_status 1
		[[ $1 != fail && $1 != lie ]] ||
			assert_contains "$stderr" "step $step of ${#steps[@]} failed (${steps[step - 1]})"
		assert_contains "$stderr" "rolled back"
		assert_state "$first"
		[[ ! -e $NODE/var/lib/mori/pending.json && ! -e $NODE/var/lib/mori/journal.json ]]
	done
}

@test "an error with exit status 0 at every step ends in the first state" {
	describe ionic unconfigured
	fail_at_every_step lie --devices "$([[ ${MORI_TEST_FULL:-} ]] && echo ionic_{0..7} || echo ionic_7)"
}

@test "a failure on the way from a site's own settings ends in the first state" {
	describe ionic
	card ionic_7 '.classification = "PCP" | .dscp = [range(64) | 1] | .dscp[10] = 0 | .dscp[46] = 5
		| .ack_dscp = [46, 48] | .no_drop = [0, 5] | .rx = "disabled" | .dcqcn."1"."ai-rate" = 7
		| .scheduling = {"0": [99, 0], "1": [1, 0], "5": [0, 0]}'
	put etc/mori/mori.conf ROCE_PRIO=5
	STRIDE=5 fail_at_every_step fail --devices ionic_7
}

@test "a step that is accepted and does nothing is caught when read back" {
	describe ionic unconfigured
	STRIDE=4 fail_at_every_step ignore --devices ionic_7
	assert_contains "$stderr" "not there when read back: ionic_7: DCQCN profile 1"
}

@test "what cannot be rolled back is named, and is restored by the next run" {
	describe ionic unconfigured
	first=$(tool_state)
	tool_fault fail change=3+
	set_up --devices "$TWO"
	assert_status 1
	assert_contains "$stderr" "could not be restored: ionic_0: map DSCP 26,48 to priority 0"
	tool_fault
	set_up --undo
	assert_status 0
	assert_state "$first"
}

@test "a tool that hangs is given up, and the run is rolled back" {
	describe ionic unconfigured
	first=$(tool_state)
	tool_fault hang change=2
	MORI_TOOL_TIMEOUT=5 set_up --devices ionic_0
	assert_status 1
	assert_contains "$stderr" "did not answer within 5 s"
	assert_state "$first"
}

@test "Ctrl-C, a kill or a hangup rolls back and exits 1" {
	for signal in INT TERM HUP; do
		describe ionic unconfigured
		first=$(tool_state)
		tool_fault delay=1 change=2
		env --default-signal "$MORI" setup --root "$NODE" &>"$NODE/log" 3>&- &
		wait_for_update 2
		kill -$signal $!
		status=0
		wait $! || status=$?
		assert_status 1
		assert_contains "$(<"$NODE/log")" "before step"
		assert_state "$first"
	done
}

@test "a connection that closes without a signal rolls back" {
	describe ionic unconfigured
	first=$(tool_state)
	run bash -c '"$MORI" setup --root "$NODE" 2>&1 | grep -q "^step 2/"; exit "${PIPESTATUS[0]}"'
	assert_status 1
	assert_state "$first"
}

@test "a second run is kept out; after kill -9 the next notices, and undo reaches the first state" {
	describe ionic unconfigured
	first=$(tool_state)
	printf '#!/bin/sh\n[ "$3" != pfc ] || { touch "%s"; while [ -e "%s" ]; do sleep 0.1; done; exit 1; }\nexec "%s" "$@"\n' \
		"$NODE/stuck" "$NODE/stuck" "$NODE/tools/real/nicctl" >"$NODE/gate"
	mkdir "$NODE/tools/real"
	mv "$NODE/tools/nicctl" "$NODE/tools/real"
	ln -s ../state.json ../calls.log "$NODE/tools/real"
	install "$NODE/gate" "$NODE/tools/nicctl"
	"$MORI" setup --root "$NODE" --devices "$TWO" &>/dev/null 3>&- &
	wait_for_update 3
	set_up
	assert_status 1
	assert_contains "$stderr" "another mori setup is running"
	kill -9 $!
	wait $! || true
	rm -f "$NODE/stuck"
	mv "$NODE/tools/real/nicctl" "$NODE/tools"

	set_up --dry-run
	assert_contains "$stderr" "did not finish"
	set_up --devices "$TWO"
	assert_status 0
	assert_contains "$stderr" "did not finish; undoing it first"
	set_up --undo
	assert_state "$first"
}

@test "undo goes back one run, and neither an idle nor a failed run takes its place" {
	describe ionic
	first=$(tool_state)
	put etc/mori/mori.conf IONIC_ROCE_DSCP=24
	set_up --devices "$TWO"
	assert_contains "$(<"$NODE/var/lib/mori/class")" MORI_RDMA_TC=96
	set_up --devices "$TWO"
	put etc/mori/mori.conf IONIC_ROCE_DSCP=20
	tool_fault fail change=2
	set_up --devices "$TWO"
	assert_status 1
	put etc/mori/mori.conf broken
	set_up --undo
	assert_status 0
	assert_state "$first"
	assert_contains "$(<"$NODE/var/lib/mori/class")" MORI_RDMA_TC=104
}

@test "an undo that stops halfway is noticed, and even --force keeps the first state" {
	describe ionic unconfigured
	mkdir -p "$NODE/run/systemd/system"
	first=$(tool_state)
	set_up --devices ionic_0 --persist
	tool_fault fail match=--pause-type link
	set_up --undo
	assert_status 1
	[[ ! -e $NODE/etc/systemd/system/mori-setup.service ]]
	set_up --devices ionic_0 --force
	assert_status 0
	assert_contains "$stderr" "did not finish"
	tool_fault
	set_up --undo
	assert_status 0
	assert_state "$first"
}

@test "a journal that is newer, damaged or cannot be written changes nothing" {
	describe ionic unconfigured
	set_up --devices ionic_0
	count=$(updates) journal=$(<"$NODE/var/lib/mori/journal.json")
	put var/lib/mori/journal.json "$(jq '.version = 2' <<<"$journal")"
	set_up --undo
	assert_status 2
	assert_contains "$stderr" "version 2, from a newer mori"
	put var/lib/mori/journal.json "${journal:0:200}"
	set_up --undo
	assert_status 2
	put var/lib/mori/journal.json "$(jq '.nics[0].settings.qos.priorities[3] = 9' <<<"$journal")"
	set_up --undo
	assert_status 1
	assert_contains "$stderr" damaged
	rm -r "$NODE/var/lib/mori"
	put var/lib/mori "a file"
	set_up
	assert_status 2
	[[ $(updates) == "$count" ]]
}

@test "a journal of version 1 is undone" {
	describe ionic
	put var/lib/mori/journal.json '{"format": "mori-journal", "version": 1, "time": 0, "class": null,
		"nics": [{"pci": "'"$(nic_pci ionic_2)"'", "name": "was_renamed", "vendor": "ionic",
		"settings": {"pause": [["link", true, false]], "dcqcn": [null, null, null, null, null, null, null, null]}}]}'
	set_up --undo
	assert_status 0
	output=$(tool_state ionic_2)
	assert_json '[.pause, .tx, .dcqcn."1", .no_drop]' '["LINK","disabled",null,[3]]'
}

@test "without a profile the site's class stays, and a card that lost it gets it back" {
	describe ionic
	forget_class
	all_cards "$AMD_RECIPE"' | .dcqcn."1"."ai-rate" = 77'
	first=$(tool_state)
	card ionic_7 '.dscp = [range(64) | 0] | .no_drop = [] | .scheduling = {"0": [0, 0]} | .dcqcn."1" = null'
	set_up --json
	assert_status 0
	assert_json '[.class.source, .env.MORI_RDMA_TC, ([.steps[].device] | unique)]' '["site","96",["ionic_7"]]'
	assert_state "$first"
}

@test "a card that is set up alone gets the class of the fabric's other cards" {
	describe ionic
	all_cards "$AMD_RECIPE"
	first=$(tool_state)
	card ionic_7 '.dscp = [range(64) | 0] | .no_drop = [] | .scheduling = {"0": [0, 0]} | .dcqcn."1" = null'
	set_up --devices ionic_7
	assert_status 0
	assert_state "$first"
	assert_contains "$(<"$NODE/var/lib/mori/class")" MORI_RDMA_TC=96
}

@test "only the fabric NICs are touched, and a tie is refused with the lists to choose from" {
	describe ionic unconfigured vm-tie
	set_up
	assert_status 1
	assert_contains "$stderr" "mori setup --devices ionic_0,ionic_1,ionic_2,ionic_3"
	assert_contains "$stderr" "mori setup --devices mlx5_0,mlx5_1,mlx5_2,mlx5_3"
	set_up --devices ionic_0,ionic_9
	assert_status 64
	[[ $(updates) == 0 ]]
	other=$(tool_state ionic_1)
	set_up --devices ionic_0
	assert_status 0
	[[ $(tool_state ionic_1) == "$other" ]]
	run ! grep mlxconfig "$NODE/tools/calls.log"
}

@test "a NIC that is in use is refused, unless forced or already right" {
	describe ionic unconfigured
	put proc/4242/comm vllm
	mkdir "$NODE/proc/4242/fd"
	ln -s /dev/infiniband/uverbs7 "$NODE/proc/4242/fd/9"
	set_up --devices "$TWO"
	assert_status 1
	assert_contains "$stderr" "ionic_7: it is in use by vllm (pid 4242)"
	[[ $(updates) == 0 ]]
	set_up --devices "$TWO" --force
	assert_status 0
	set_up --devices "$TWO"
	assert_status 0
	set_up --undo
	assert_status 1
}

@test "a NIC whose VF is in use is refused" {
	describe ionic unconfigured
	ln -sr "$(pci_path "$(nic_pci ionic_0)")" "$(pci_path "$(nic_pci ionic_7)")/physfn"
	put proc/4242/comm vllm
	mkdir "$NODE/proc/4242/fd"
	ln -s /dev/infiniband/uverbs7 "$NODE/proc/4242/fd/9"
	set_up
	assert_status 1
	assert_contains "$stderr" "ionic_0: it is in use by vllm (pid 4242) on its VF ionic_7"
	refute_contains "$stderr" "ionic_7: "
	[[ $(updates) == 0 ]]
}

@test "VFs, InfiniBand, a dead NIC and a missing tool are explained" {
	describe bnxt pod
	set_up
	assert_status 2
	assert_contains "$stderr" "run mori setup on the host"
	describe mlx5 infiniband
	set_up
	assert_status 0
	assert_contains "$output" "native InfiniBand needs no setup"
	describe ionic no-rdma=3
	set_up
	assert_status 2
	assert_contains "$stderr" "it has no RDMA device"
	rm "$NODE/tools/nicctl"
	set_up
	assert_status 2
	assert_contains "$stderr" "install nicctl"
}

@test "in a container, it says when the journal will be lost" {
	describe ionic unconfigured container
	set_up --dry-run
	assert_contains "$output" "-v /var/lib/mori:/var/lib/mori"
	put proc/self/mountinfo "90 80 8:1 /var/lib/mori /var/lib/mori rw - ext4 /dev/sda1 rw"
	set_up --dry-run
	refute_contains "$output" "outlive"
}

@test "bnxt's congestion control is written in hex and applied, or in debugfs in decimal" {
	describe bnxt
	put "$(bnxt_cc bnxt_re7)/ecn_enable" 0x0
	put "$(bnxt_cc bnxt_re7)/roce_dscp" 0x0
	set_up
	assert_status 0
	[[ $(cd "$(bnxt_cc bnxt_re7)" && cat ecn_enable roce_dscp apply | xargs) == "0x1 0x1a 0x1" ]]
	[[ ! -s $(bnxt_cc bnxt_re6)/apply ]]

	describe bnxt inbox
	folder=$NODE/sys/kernel/debug/bnxt_re/$(nic_pci bnxt_re7)/cc_config
	put "$folder/alt_vlan_dscp" 0
	set_up
	[[ $(<"$folder/alt_vlan_dscp") == 48 ]]
}

@test "mlx5 takes DCQCN keys in its own files, and without netlink its QoS is left out aloud" {
	describe mlx5 unconfigured
	before=$(files)
	put profile DCQCN_AI_RATE=9 DCQCN_TOKEN_BUCKET_SIZE=1 IONIC_DCQCN_HAI_RATE=1
	set_up --config "$NODE/profile"
	assert_status 2
	assert_contains "$stderr" "its QoS is unknown, and is left as it is"
	assert_contains "$output" "no DCQCN setting like token-bucket-size"
	[[ $(cd "$(mlx5_ecn mlx5_7)/roce_rp" && cat enable/3 rpg_ai_rate rpg_hai_rate | xargs) == "1 9 50" ]]
	set_up --undo
	[[ $(files) == "$before" ]]
}

@test "where the site's QoS cannot be read, its DCQCN is not set to the defaults" {
	describe bnxt
	rm "$NODE/tools/niccli"
	put "$(bnxt_cc bnxt_re0)/roce_dscp" 0x18
	set_up --json --persist
	assert_status 2
	assert_json .steps '[]'
	set_up --json --config "$NODE/var/lib/mori/boot.conf"
	assert_json .steps '[]'
}

@test "a firmware option is set and its reset is printed, never run" {
	describe mlx5 inbox unconfigured
	first=$(tool_state)
	set_up --devices mlx5_7
	assert_status 1
	assert_contains "$output" "ROCE_CC_PRIO_MASK_P1: 0 -> 8  [needs a firmware reset]"
	assert_contains "$output" "sudo mlxfwreset -d $(nic_pci mlx5_7) reset"
	set_up --undo
	assert_state "$first"
}

@test "the boot unit brings the site's class back after a power cycle, and undo removes it" {
	describe ionic unconfigured
	mkdir -p "$NODE/run/systemd/system"
	cp "$NODE/tools/state.json" "$NODE/at-boot"
	card ionic_7 "$AMD_RECIPE"' | .no_drop = [3] | .pause = "PFC" | .dcqcn."1" = null'
	set_up --persist --devices ionic_7
	assert_status 0
	configured=$(tool_state) unit=$NODE/etc/systemd/system/mori-setup.service
	[[ $NODE/etc/systemd/system/multi-user.target.wants/mori-setup.service -ef $unit ]]

	cp "$NODE/at-boot" "$NODE/tools/state.json"
	set_up --dry-run
	assert_contains "$output" "the last setup here ended with DSCP 24"
	command=$(sed -n 's/^ExecStart=//p' "$unit")
	run xargs env <<<"${command/\/var\/lib\/mori/$NODE/var/lib/mori} --root $NODE"
	assert_status 0
	assert_contains "$output" MORI_RDMA_TC=96
	assert_state "$configured"

	set_up --undo
	[[ ! -e $unit && ! -L ${unit%/*}/multi-user.target.wants/mori-setup.service ]]
}

@test "without systemd the unit is printed, and nothing is installed" {
	describe ionic
	set_up --persist
	assert_status 0
	assert_contains "$output" "nothing was installed"
	assert_contains "$output" "WantedBy=multi-user.target"
	[[ ! -e $NODE/etc/systemd ]]
}

@test "--wait outlasts a NIC that comes late" {
	describe ionic
	mv "$(nic_path ionic_7)" "$NODE/late"
	(sleep 1 && mv "$NODE/late" "$(nic_path ionic_7)") 3>&- &
	set_up --wait 60
	assert_status 0
}

@test "sourcing the script applies and exports in bash and zsh, and a failure leaves the shell alive" {
	script='source $("$MORI" setup --path --root "$NODE" --devices ionic_0) >/dev/null 2>&1
		echo "$? $MORI_RDMA_SL $MORI_RDMA_TC $1"'
	for shell in bash zsh; do
		describe ionic unconfigured
		tool_fault lie change=1
		run $shell -c "$script" $shell --undo
		[[ $output == "1   --undo" ]]
		run $shell -c "$script" $shell --undo
		[[ $output == "0 3 104 --undo" ]]
	done
}

@test "--env only exports, whatever the shell had before" {
	describe ionic
	all_cards "$AMD_RECIPE"
	MORI_RDMA_TC=104 set_up --env
	[[ $output == $'export MORI_RDMA_SL=3\nexport MORI_RDMA_TC=96\nexport NCCL_IB_TC=96\nexport NCCL_IB_HCA=\'=ionic_0,'*",ionic_7'" ]]
	rm "$NODE/tools/nicctl"
	set_up --env
	assert_contains "$output" MORI_RDMA_TC=104
	describe ionic unconfigured
	set_up --env
	assert_status 1
	[[ -z $output && $(updates) == 0 ]]
}

@test "profiles are found in order, and read the same however they were saved" {
	describe ionic
	dscp() { "$MORI" setup --root "$NODE" --dry-run --json "$@" | jq .class.roce_dscp; }
	put etc/mori/mori.conf ROCE_DSCP=11
	[[ $(HOME=/home/u dscp) == 11 ]]
	put home/u/.mori/mori.conf ROCE_DSCP=1 IONIC_ROCE_DSCP=12
	[[ $(HOME=/home/u dscp) == 12 ]]
	put one ROCE_DSCP=13
	[[ $(HOME=/home/u MORI_QOS_CONFIG=$NODE/one dscp) == 13 ]]
	for text in $'\xef\xbb\xbfIONIC_ROCE_DSCP=24\r' 'export  ionic_roce_dscp = "0x18"  # AMD' "ROCE_DSCP=' 024 '" \
		$'# site\rROCE_DSCP=24\r'; do
		put two "$text" $'\r' '# IONIC_ROCE_DSCP=1'
		[[ $(MORI_QOS_CONFIG=$NODE/one dscp --config "$NODE/two") == 24 ]]
	done
}

@test "every key of an existing profile reaches nicctl" {
	describe ionic unconfigured
	put profile IONIC_{ROCE_PRIO=0,ROCE_DSCP=10,CNP_PRIO=7,CNP_DSCP=46,ROCE_BW=40,CNP_RATE_LIMIT=20} \
		IONIC_DCQCN_{INDEX=2,TOKEN_BUCKET_SIZE=1,AI_RATE=2,ALPHA_UPDATE_{INTERVAL=3,G=4}} \
		IONIC_DCQCN_{INITIAL_ALPHA_VALUE=5,HAI_RATE=6,RATE_REDUCE_MONITOR_PERIOD=7} \
		IONIC_DCQCN_RATE_INCREASE_{BYTE_COUNT=8,THRESHOLD=9,INTERVAL=10}
	set_up --config "$NODE/profile" --devices ionic_0 --json
	assert_status 0
	assert_no_complaint
	output=$(tool_state ionic_0)
	assert_json '[.dscp[10, 46, 0], .no_drop, .scheduling]' '[0,7,1,[0],{"0":[40,0],"1":[60,0],"7":[0,20]}]'
	assert_json '[.dcqcn."2"[]]' '[2,4,3,46,6,5,8,10,9,7,1]'
	[[ $(<"$(nic_path ionic_0)/dcqcn/match_default") == 2 ]]
}

@test "a bad profile names its file and line, exits 64, and runs nothing" {
	describe ionic unconfigured
	while IFS='|' read -r line message; do
		put profile ROCE_BW=80 "$line"
		set_up --config "$NODE/profile"
		assert_status 64
		assert_contains "$stderr" "$NODE/profile:2: "
		assert_contains "$stderr" "$message"
	done <<-END
		IONIC_ROCE_DCSP=26|did you mean IONIC_ROCE_DSCP?
		ROCE_PRIO=8|from 0 to 7
		CNP_DSCP=64|from 0 to 63
		IONIC_ROCE_BW=100|from 1 to 99
		ROCE_BW=70|contradicts line 1
		IONIC_ROCE_PRIO=6|and the default of CNP_PRIO are both 6
		CNP_DSCP=26|are both 26
		ROCE_DSCP=\$(touch $NODE/ran)|expected a number
	END
	[[ ! -s $NODE/tools/calls.log && ! -e $NODE/ran ]]
}

@test "a run that left a part out does not say PASS" {
	describe mlx5
	set_up --devices mlx5_0
	assert_status 2
	assert_contains "$output" "Plan: nothing to change in what could be read"
	assert_contains "$output" "Verdict: UNKNOWN"
}
