#!/usr/bin/env bats
# mori setup across described machines. Real ssh, sudo and DCB are in tests/lab/setup_fleet.bats.
# shellcheck disable=SC2154 # bats sets stderr
# shellcheck disable=SC2030,SC2031 # helpers read the output of the test that calls them
load described

setup() { cluster; }

# Each call of a stand-in starts Python, so these keep to one card.
SETUP=(setup --devices ionic_7)
fleet() { run --separate-stderr "$MORI" "${SETUP[@]}" --root "$ROOT" "$@"; }
undo() { run --separate-stderr "$MORI" setup --undo --root "$ROOT" "$@"; }
start_fleet() { in_background "$MORI" "${SETUP[@]}" --root "$ROOT" "$@"; }
assert_results() { assert_json '[.result, .nodes[].result] | join(" ")' "$*"; }

# usage: assert_lossless 'DSCP...' -- of node1, node2, ... the DSCP on a lossless priority, or "none"
assert_lossless() {
	local host got=()
	for host in "$FLEET_DIR"/node?; do
		got+=("$(NODE=$host tool_state ionic_7 | jq -r '. as $card | [.dscp | to_entries[]
			| select(.value | IN($card.no_drop[])).key] | if . == [] then "none" else join("+") end')")
	done
	diff <(echo "$1") <(echo "${got[*]}")
}

@test "one node goes first, a failure stops the rest, and the printed command undoes the run" {
	add_nodes 'ionic unconfigured' node1 node2 node3
	first=$(tool_state)
	at node2
	tool_fault fail change=2
	fleet 'node[1-3]'
	assert_status 1
	assert_contains "$output" $'on 3 of 3 nodes\n  node[1-3] ionic_7\n'
	[[ $(grep -c 'pause type: link -> pfc  \[flaps the link\]' <<<"$output") == 1 ]]
	assert_contains "$stderr" "node2: step 2 of"
	assert_contains "$output" $'Changed (1): node1\nRolled back (1): node2\nNot touched (1): node3\n'
	assert_lossless '26 none none'
	assert_state "$first"
	at node3
	[[ $(updates) == 0 && ! -e $NODE/var/lib/mori/journal.json && ! -e $ROOT/var ]]

	run -0 sh -c "$(sed -n 's/^To undo: //p' <<<"$output")"
	assert_contains "$output" "Undone (1): node1"
	at node1
	assert_state "$first"
}

@test "a node that is not reached, is in use or lacks a lasting mori is found before any change" {
	add_nodes 'ionic unconfigured' node1 node2 node3
	put proc/4242/comm vllm
	mkdir "$NODE/proc/4242/fd"
	ln -s /dev/infiniband/uverbs7 "$NODE/proc/4242/fd/9"
	host_fault node2 bare
	fleet 'node[1-4]' --persist --json
	assert_status 1
	assert_results refused untouched refused refused unreached
	assert_json '[.run, .undo]' '[null,null]'
	assert_contains "$stderr" "node2: --persist needs a mori that stays there"
	assert_contains "$stderr" "node3 ionic_7: it is in use by vllm (pid 4242)"
	assert_contains "$stderr" "node4: it was not reached: ssh: connect to host node4"
	refute_contains "$stderr" "--listen"
	at node1
	[[ $(updates) == 0 && ! -e $NODE/var/lib/mori/fleet.json ]]
}

@test "wrong usage reaches no node" {
	for options in "--env node1" "--path node1" "--run x node1" "--undo --run x" "--at-once 2" \
		"--at-once 0 node1" "--token x node1" --listen "node[1-"; do
		read -ra words <<<"$options"
		run "$MORI" setup --root "$ROOT" "${words[@]}"
		assert_status 64
	done
}

@test "all nodes get the coordinator's profile, in growing groups, with one copy of mori among them" {
	only_in_full
	add_nodes 'ionic unconfigured' node{1..6}
	put etc/mori/mori.conf ROCE_DSCP=10
	host_fault node2 bare
	at here
	put etc/mori/mori.conf ROCE_DSCP=24
	fleet 'node[1-6]' --dry-run --json
	assert_status 0
	assert_results planned planned planned planned planned planned planned
	[[ ! -e $FLEET_DIR/node1/var/lib/mori ]]
	MORI_TOKEN=unused fleet 'node[1-6]' root@node1 --at-once 2
	assert_status 0
	assert_lossless '24 24 24 24 24 24'
	assert_contains "$stderr" "root@node1 is the same node as node1"
	[[ $(sed -n 's/^setting up \([^ ]*\).*/\1/p' <<<"$stderr" | xargs) == 'node1 node2 node[3-4] node[5-6]' ]]
	assert_contains "$output" "node6: its own /etc/mori/mori.conf differs"
	assert_contains "$output" "6 nodes agree in QoS"
	assert_contains "$output" "export MORI_RDMA_TC=96"
	undo 'node[1-6]' --json
	assert_status 0
	assert_results undone undone undone undone undone undone undone
	assert_lossless 'none none none none none none'
}

# usage: give_class HOST JQ_FILTER
give_class() {
	at "$1"
	all_cards "$2"
	forget_class
}

@test "without a profile, the class of most nodes goes to the others; a tie is refused" {
	only_in_full
	add_nodes 'ionic unconfigured' node1
	add_nodes ionic node2 node3 node4
	give_class node2 "$AMD_RECIPE"
	give_class node3 "$AMD_RECIPE"
	fleet node1 node3 node4
	assert_status 1
	assert_contains "$stderr" $'DSCP 24 on priority 3: node3\nmori:   DSCP 26 on priority 3: node4'
	assert_lossless 'none 24 24 26'
	fleet 'node[1-4]' --json
	assert_status 0
	assert_json '.class | [.source, .from, .roce_dscp, .cnp_dscp]' '["site",["node2","node3"],24,46]'
	assert_results applied applied unchanged unchanged applied
	assert_finding qos.agreement pass
	assert_finding dcqcn.agreement pass
	assert_json .env.MORI_RDMA_TC 96
}

@test "the coordinator lends its class to new nodes, and is changed only if named, and last" {
	only_in_full
	add_nodes 'ionic unconfigured' node1 node2
	add_nodes ionic here
	give_class here "$AMD_RECIPE"
	fleet node1
	assert_status 0
	assert_contains "$output" "all nodes get the class of localhost"
	assert_contains "$output" "this node is not named"
	assert_lossless '24 none'
	[[ $(updates) == 0 ]]
	put profile ROCE_DSCP=10
	fleet localhost node2 --config "$NODE/profile"
	assert_status 0
	assert_contains "$stderr" $'setting up node2 (0 of 2 done)\nsetting up localhost'
	(($(updates) > 0))
}

@test "an undo takes back the last fleet run, and no older or later run" {
	only_in_full
	add_nodes 'ionic unconfigured' node1 node2 node3
	set_up --devices ionic_7
	fleet node1 --json
	older=$(jq -r .run <<<"$output")
	fleet 'node[1-3]' --json
	assert_results applied unchanged applied unchanged
	undo node1 node3 --json
	assert_status 0
	assert_results unchanged skipped skipped
	for _ in 1 2; do
		undo 'node[1-3]'
		assert_status 0
		assert_lossless '26 none 26'
	done
	assert_contains "$output" "node1: its last change is of another run, and stays; --run $older"
	assert_contains "$output" "node3: its last change was made on the node itself"
	undo 'node[1-3]' --run mistyped
	assert_status 1
	undo 'node[1-3]' --run "$older" --dry-run --json
	assert_results planned planned skipped skipped
	undo 'node[1-3]' --run "$older"
	assert_lossless 'none none 26'

	fleet node1 node2
	at node2
	put profile ROCE_DSCP=24
	set_up --devices ionic_7 --config "$NODE/profile"
	undo node1 node2
	assert_status 2
	assert_contains "$stderr" "node2: that run changed it, but its journal has since been replaced"
	assert_lossless 'none 24 26'
	echo '{' >"$NODE/var/lib/mori/fleet.json"
	undo node1 node2
	assert_status 2
	assert_contains "$stderr" "fleet.json is damaged"
}

@test "--persist installs a unit on each node, whose journal is of format 1 and is undone there too" {
	only_in_full
	add_nodes 'ionic unconfigured' node1 node2 node3
	mkdir -p "$FLEET_DIR"/node{1,2}/run/systemd/system
	rm -rf "$FLEET_DIR/node3/run/systemd"
	fleet 'node[1-3]' --persist
	assert_status 0
	assert_contains "$output" "Boot unit installed and enabled (2): node[1-2]"
	assert_contains "$output" "--json has its text (1): node3"
	at node1
	[[ $(jq -c '[.version, (.fleet_run | type)]' "$NODE/var/lib/mori/journal.json") == '[1,"string"]' ]]
	boot
	assert_status 0
	set_up --undo
	undo 'node[1-3]' --json
	assert_status 0
	assert_results undone skipped undone undone
	run ! compgen -G "$FLEET_DIR/node?/etc/systemd/system/mori-setup.service"
	assert_lossless 'none none none'
}

@test "Ctrl-C rolls back the node that is being changed, and keeps those that are done" {
	only_in_full
	add_nodes 'ionic unconfigured' node1 node3 node2
	tool_fault delay=1 change=2
	start_fleet 'node[1-3]' --json
	wait_for_update 2
	kill -INT -- "-$job"
	await_job
	assert_status 1
	assert_results stopped applied rolled-back untouched
	assert_lossless '26 none none'
}

@test "a node whose connection is lost finishes, and is asked again" {
	only_in_full
	add_nodes 'ionic unconfigured' node2 node1
	tool_fault delay=1 change=2
	start_fleet node1 node2 --json
	wait_for_update 2
	kill -KILL "$(<"$FLEET_DIR/node1.pid")"
	await_job
	assert_status 0
	assert_contains "$stderr" "node1: the connection was lost"
	assert_results applied applied applied
	assert_lossless '26 26'
}

@test "a node that stays lost stops the run, and finishes by itself, as it does without a coordinator" {
	only_in_full
	add_nodes 'ionic unconfigured' node2 node1
	tool_fault delay=1 change=2
	start_fleet node1 node2 --json --wait 1
	wait_for_update 2
	host_fault node1 dead
	kill -KILL "$(<"$FLEET_DIR/node1.pid")"
	await_job
	assert_status 1
	assert_results stopped unknown untouched
	assert_json '.undo | endswith(" node1")' true
	eventually test -e "$NODE/var/lib/mori/journal.json"

	at node2
	tool_fault delay=1 change=2
	start_fleet node2
	wait_for_update 2
	kill -KILL "$job"
	eventually test -e "$NODE/var/lib/mori/journal.json"
	assert_lossless '26 26'
}

@test "a second Ctrl-C ends the wait, and the node still rolls back" {
	only_in_full
	add_nodes 'ionic unconfigured' node1
	tool_fault delay=3 change=2
	start_fleet node1 --json
	wait_for_update 2
	kill -INT -- "-$job"
	sleep 1
	kill -INT -- "-$job"
	await_job
	assert_status 1
	assert_results stopped unknown
	eventually test ! -e "$NODE/var/lib/mori/pending.json"
	assert_state "$(describe ionic unconfigured && tool_state)"
}

@test "a node whose setup is killed is said to be half changed, and is undone" {
	only_in_full
	add_nodes 'ionic unconfigured' node2 node1
	first=$(tool_state)
	# shellcheck disable=SC2016
	wrap_tool nicctl 'case "$*" in *"no-drop enable"*) kill -KILL $PPID ;; esac; exec $real "$@"'
	fleet node1 node2 --json
	assert_status 1
	assert_results stopped not-restored untouched
	undo node1 node2
	assert_status 0
	assert_state "$first"
}

@test "what a node cannot roll back is said, and an undo or the next run mends it" {
	only_in_full
	add_nodes 'ionic unconfigured' node1 node2
	for mend in undo fleet; do
		tool_fault fail change=3+
		fleet node2 node1
		assert_status 1
		assert_contains "$output" "Failed, and not wholly restored (1): node2"
		tool_fault
		[[ $mend == fleet ]] || undo node1 node2
		[[ $mend == fleet ]] || assert_lossless 'none none'
	done
	fleet node2
	assert_status 1
	assert_contains "$stderr" "every node has an unfinished run"
	fleet node1 node2
	assert_status 0
	assert_lossless '26 26'
}

@test "a node that has changed since the plan was shown is left alone" {
	only_in_full
	add_nodes 'ionic unconfigured' node2 node1
	tool_fault delay=1 change=2
	start_fleet node1 node2 --json
	wait_for_update 2
	at node2
	card ionic_7 '.pause = "PFC"'
	await_job
	assert_status 1
	assert_results stopped applied refused
	assert_contains "$stderr" "node2: its plan is no longer the one that was shown"
	[[ $(updates) == 0 ]]
}

@test "a link that stays down stops the run; a firmware reset to come does not" {
	only_in_full
	add_nodes 'ionic unconfigured' node2 node1
	# shellcheck disable=SC2016
	wrap_tool nicctl 'case "$*" in *pause-type*) echo "1: DOWN" >sys/class/infiniband/ionic_7/ports/1/state ;; esac; exec $real "$@"'
	fleet node1 node2 --json --wait 0.2
	assert_status 1
	assert_results stopped applied untouched
	assert_contains "$stderr" "its port is DOWN"

	add_nodes 'mlx5 inbox unconfigured' mlx1 mlx2
	SETUP=(setup --devices mlx5_7)
	fleet mlx1 mlx2
	assert_status 1
	assert_contains "$output" "Changed (2): mlx[1-2]"
	assert_contains "$output" "mlx[1-2]: sudo mlxfwreset -d $(nic_pci mlx5_7) reset"
}
