#!/usr/bin/env bats
# setup and diagnose across three guests, over real ssh, sudo and DCB netlink.
# shellcheck disable=SC2154,SC2153,SC2016 # bats sets stderr, and describe NODE; scripts for the guests are quoted
# shellcheck disable=SC2030,SC2031 # helpers read the output of the test that calls them
load ../vendors
load lab

# Each guest has a machine of its own here, in its memory.
ROOT=/tmp/machine
ON_ROOT=(--root "$ROOT" --live)

setup_file() {
	[[ ${MORI_TEST_FULL:-} ]] || return 0
	lab_start 3 1
	NODES_DIR=$LAB_SHARE describe mlx5 unconfigured no-gpus
	DEV=$(nic_netdev mlx5_7)
	export DEV
	tar -C "$NODE" --exclude=./tools -cf "$LAB_SHARE/machine.tar" .
	rm -r "$NODE"
	on_all sh -ec 'mkdir $0; tar -C $0 -b 2048 -mxf "$1"
		cp --remove-destination /proc/sys/kernel/hostname $0/proc/sys/kernel
		cp --remove-destination /proc/sys/kernel/random/boot_id $0/proc/sys/kernel/random' \
		$ROOT "$LAB_SHARE/machine.tar"
	for node in node1 node2 node3; do lab_dcb $node mlx5 "$DEV"; done
}
teardown_file() { lab_stop; }
setup() { only_in_full; }
teardown() {
	[[ ${MORI_TEST_FULL:-} ]] || return 0
	lab_heal
	on_all sh -c 'echo reset >/proc/lab_dcb; rm -rf $0/var/lib/mori' $ROOT
}

fleet() { run --separate-stderr as_tester node1 mori setup "${ON_ROOT[@]}" "$@" </dev/null; }

# usage: assert_pfc 'LIST LIST LIST' -- the lossless priorities of each node, as iproute2 shows them
assert_pfc() {
	local node got=()
	for node in node1 node2 node3; do
		got+=("$(on $node dcb -j pfc show dev "$DEV" </dev/null | jq -c '[.prio_pfc | to_entries[] | select(.value).key]')")
	done
	diff <(echo "$1") <(echo "${got[*]}")
}

@test "setup and undo run across three nodes through sudo, and one of the nodes fails" {
	lab_remove_mori node2
	lab_dcb_control node3 'refuse pfc'
	fleet --devices mlx5_7 'node[1-3]'
	assert_status 1
	assert_contains "$output" $'Changed (1): node2\nRolled back (1): node3\nNot touched (1): node1\n'
	assert_pfc '[] [3] []'
	fleet --undo 'node[1-3]' --json
	assert_status 0
	assert_json '[.nodes[].result]' '["skipped","undone","skipped"]'
	assert_pfc '[] [] []'

	lab_dcb_control node3 behave
	fleet --devices mlx5_7 'node[1-3]'
	assert_status 0
	assert_contains "$output" "3 nodes agree in QoS"
	assert_pfc '[3] [3] [3]'
	lab_dcb_control node3 'refuse pause'
	fleet --undo 'node[1-3]'
	assert_status 1
	assert_contains "$output" $'Undone (1): node2\nFailed, and not wholly restored (1): node3\nNot touched (1): node1\n'
	lab_dcb_control node3 behave
	as_tester node1 sh -c "$(sed -n 's/^To go on: //p' <<<"$output")" </dev/null
	assert_pfc '[] [] []'
}

@test "a node where sudo wants a password is found before any change" {
	on node3 sh -c 'cp -p /etc/sudoers /run/sudoers; sed -i s/NOPASSWD://  /etc/sudoers' </dev/null
	fleet --devices mlx5_7 node2 node3
	on node3 cp -p /run/sudoers /etc/sudoers </dev/null
	assert_status 1
	assert_contains "$stderr" "node3: setup needs root, and 'sudo -n' failed there: sudo: "
	assert_pfc '[] [] []'
}

@test "a rule that fails on the first node after its change stops the run" {
	forced=$ROOT/sys/class/infiniband/mlx5_7/tc/1/traffic_class
	on node2 sh -c 'mkdir -p "${0%/*}"; echo Global tclass=236 >"$0"' $forced </dev/null
	on node1 sh -c 'echo ROCE_DSCP=26 >/run/profile' </dev/null
	fleet --devices mlx5_7 --config /run/profile node2 node3
	on node2 rm $forced </dev/null
	assert_status 1
	assert_contains "$stderr" "node2: qos.forced fails after the change: mlx5_7: the driver forces TC 236"
	assert_pfc '[] [3] []'
}

@test "a session outlasts the flap of the link that it runs over" {
	on node2 sh -c '{
		until [ -e $0/var/lib/mori/pending.json ]; do sleep 0.01; done
		ip -n switch link set p0 down; sleep 23; ip -n switch link set p0 up
	} </dev/null >/dev/null 2>&1 &' $ROOT </dev/null
	start=$SECONDS
	run --separate-stderr on node1 mori setup "${ON_ROOT[@]}" --devices mlx5_7 "$(lab_address node2 0)" node3 </dev/null
	assert_status 0
	((SECONDS - start >= 23))
	refute_contains "$stderr" "asked again"
	assert_pfc '[] [3] [3]'
}

@test "Ctrl-C ends a watch on every node, and ssh survives it" {
	run --separate-stderr on node1 sh -c '
		setsid env --default-signal mori diagnose node2 node3 --lldp=1 --watch 600 --json --only nic,fabric.peer 2>/run/watch &
		until grep -qs "watching 1 NIC" /run/watch; do kill -0 $! || exit; sleep 0.2; done
		sleep 1; kill -INT -$!; wait $!' </dev/null
	assert_json '[.inventory[] | [.name, (.watch | length)]]' '[["node1",1],["node2",1],["node3",1]]'
	assert_json '[.findings[] | select(.rule == "fabric.peer")]' '[]'
}
