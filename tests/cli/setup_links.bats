#!/usr/bin/env bats
# mori setup and the links that it flaps or raises, and the tools that it runs.
# shellcheck disable=SC2154,SC2016 # bats sets stderr; scripts for other shells are quoted
load setup

STATE=sys/class/infiniband/ionic_0/ports/1/state
GID=sys/class/infiniband/ionic_0/ports/1/gids/1

# usage: on_flap SCRIPT -- runs in $NODE after each change of a port
on_flap() { wrap_tool nicctl '$real "$@" || exit; [ "$1 $2" != "update port" ] || { '"$1"'; }'; }

# A card that needs one step, which flaps its link.
lacking_pause() {
	describe ionic
	card ionic_0 '.pause = "LINK"'
	put etc/mori/mori.conf ROCE_DSCP=26
}

@test "setup and its undo return only when the port is ACTIVE and has its GID again" {
	lacking_pause
	gid=$(<"$NODE/$GID")
	on_flap "echo '1: DOWN' >$STATE; echo 0000:0000:0000:0000:0000:0000:0000:0000 >$GID
		(sleep 0.8; echo '4: ACTIVE' >$STATE; sleep 0.4; echo $gid >$GID) >/dev/null 2>&1 &"' :'
	for option in --devices=ionic_0 --undo; do
		set_up $option
		[[ $(<"$NODE/$STATE") == '4: ACTIVE' && $(<"$NODE/$GID") == "$gid" ]]
		assert_status 0
	done
}

@test "a port that stays down is named and fails the run, after a rollback and an undo too" {
	lacking_pause
	on_flap "echo '1: DOWN' >$STATE"
	set_up --wait 0.1
	assert_status 1
	assert_contains "$stderr" "ionic_0: after 0.1 s its port is DOWN"
	refute_contains "$stderr" "ionic_1"
	assert_contains "$output" "Verdict: FAIL"
	set_up --undo --wait 0.1
	assert_status 1
	assert_contains "$stderr" "ionic_0: after 0.1 s its port is DOWN"

	put $STATE '4: ACTIVE'
	card ionic_0 '.dcqcn."1" = null'
	on_flap "echo '1: DOWN' >$STATE"
	sed -i '2a [ "$1 $2" != "update dcqcn" ] || exit 1' "$NODE/tools/nicctl"
	set_up --wait 0.1
	assert_contains "$stderr" "rolled back"
	assert_contains "$stderr" "ionic_0: after 0.1 s its port is DOWN"
}

@test "a port that was down before is not waited for, and a lost address is named" {
	lacking_pause
	put $STATE '1: DOWN'
	set_up
	assert_status 0
	put $STATE '4: ACTIVE'
	on_flap "echo 0000:0000:0000:0000:0000:0000:0000:0000 >$GID"
	set_up --undo --wait 0.1
	assert_status 1
	assert_contains "$stderr" "its IPv4 GID has not come back"
}

@test "setup's own flaps are not blamed on the cable, and further ones are" {
	lacking_pause
	set_up && set_up --undo && set_up
	netdev=$(nic_netdev ionic_0)
	falls() { for at in "$@"; do echo "6,$at,${at}000000,-;ionic $(nic_pci ionic_0) $netdev: Link down"; done >>"$NODE/dev/kmsg"; }
	flaps() { run --separate-stderr "$MORI" diagnose --root "$NODE" --only kernel.link,nic.flaps --json; }
	falls 86400 86400 86400
	flaps
	assert_no_complaint
	assert_finding kernel.link info ionic_0 "mori setup has flapped it"

	boot=$(<"$NODE/proc/sys/kernel/random/boot_id")
	put proc/sys/kernel/random/boot_id "${boot/b007/b008}"
	flaps
	assert_finding kernel.link warn ionic_0
	assert_finding nic.flaps warn ionic_0

	put proc/sys/kernel/random/boot_id "$boot"
	falls 86401 86402 86403
	put "sys/class/net/$netdev/carrier_changes" 13
	flaps
	assert_finding kernel.link warn ionic_0
	assert_finding nic.flaps warn ionic_0 "3 times"
}

@test "a watch does not blame the cable for a setup that runs meanwhile, and does for a later fall" {
	lacking_pause
	changes=$NODE/sys/class/net/$(nic_netdev ionic_0)/carrier_changes
	# usage: while_watched COMMAND... -- the command ends the watch
	while_watched() {
		rm -f "$NODE/said"
		"$MORI" diagnose --root "$NODE" --only nic.watch_errors --json --watch 60 \
			>"$NODE/report" 2>"$NODE/said" &
		echo $! >"$NODE/watcher"
		eventually grep -q watching "$NODE/said"
		"$@"
		wait "$(<"$NODE/watcher")"
		output=$(<"$NODE/report")
	}
	stop="kill -INT \$(cat $NODE/watcher)"
	on_flap "$stop; while [ ! -s report ]; do sleep 0.05; done"
	while_watched set_up --devices ionic_0
	assert_no_complaint
	assert_finding nic.watch_errors unknown ionic_0 "mori setup flapped"

	put proc/uptime "90000.00 1.00"
	while_watched sh -c "echo $(($(<"$changes") + 2)) >$changes; $stop"
	assert_finding nic.watch_errors warn ionic_0 "cable"
}

@test "a port that is administratively down is named, brought up, and taken down again by the undo" {
	describe ionic
	card ionic_0 '.admin = "DOWN"'
	put $STATE '1: DOWN'
	first=$(tool_state)
	run --separate-stderr "$MORI" check --root "$NODE" --only nic.port --json
	assert_finding nic.port fail ionic_0 "sudo mori setup brings it up"
	set_up --json
	assert_status 0
	assert_json '[.steps[] | .device, .change]' '["ionic_0","admin state: down -> up"]'
	[[ $(<"$NODE/$STATE") == '4: ACTIVE' ]]
	set_up --undo
	assert_status 0
	assert_state "$first"
}

@test "a tool whose time is up gets SIGTERM, and may clean up even after check has ended" {
	describe mlx5 inbox
	wrap_tool mlxconfig 'trap "sleep 0.8; echo stopping; rm semaphore; exit" TERM; touch semaphore; sleep 600 & wait'
	MORI_TOOL_TIMEOUT=1 judge --devices mlx5_0
	assert_finding dcqcn.enabled unknown mlx5_0 "did not answer within 1 s"
	eventually test ! -e "$NODE/semaphore"
}

@test "a prolog's check gives a tool the time that MORI_TOOL_TIMEOUT does" {
	only_in_full
	describe ionic
	tool_fault delay=5
	MORI_TOOL_TIMEOUT=20 run -0 "$MORI" check --root "$NODE" --passive --scope node --require qos
}

@test "after kill -9, the undo waits for the tool that was left, or refuses" {
	lacking_pause
	first=$(tool_state)
	wrap_tool nicctl '[ "$1" != update ] || [ -e go ] || { touch started; until [ -e go ]; do sleep 0.05; done; }
		$real "$@"; touch "$1"'
	"$MORI" setup --root "$NODE" &>/dev/null 3>&- &
	eventually test -e "$NODE/started"
	kill -9 $!
	wait $! || true
	MORI_TOOL_TIMEOUT=1 set_up --undo
	(sleep 0.7 && touch "$NODE/go") 3>&- &
	assert_status 1
	assert_contains "$stderr" "a vendor's tool that an earlier run started is still running"
	set_up --undo
	assert_status 0
	eventually test -e "$NODE/update"
	assert_state "$first"
}

@test "a tool that cannot be ended keeps the run unfinished, and one that ignores SIGTERM is killed" {
	only_in_full
	lacking_pause
	wrap_tool nicctl '[ "$1" = update ] || exec $real "$@"; echo $$ >pid; trap "" TERM; sleep 600'
	MORI_TOOL_TIMEOUT=2 set_up
	assert_contains "$stderr" "rolled back"
	run ! kill -0 "$(<"$NODE/pid")"

	first=$(tool_state)
	wrap_tool nicctl '[ "$1" = update ] && [ ! -e go ] || exec $real "$@"
		setsid sh -c '"'"'until [ -e go ]; do sleep 0.05; done; "$@"'"'"' sh $real "$@" & wait'
	MORI_TOOL_TIMEOUT=2 set_up --json
	touch "$NODE/go"
	assert_json .result not-restored
	set_up --undo
	assert_status 0
	assert_state "$first"
}
