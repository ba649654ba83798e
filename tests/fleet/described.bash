# Described machines as the nodes of a cluster, behind a stand-in for ssh. No network is used.
# shellcheck shell=bash

load ../cli/setup

# usage: cluster -- in setup. The coordinator's machine is $ROOT, a login node without NICs.
cluster() {
	unshare --mount true 2>/dev/null || unshare --mount --map-root-user true 2>/dev/null ||
		skip 'it needs a mount namespace'
	export FLEET_DIR=$BATS_TEST_TMPDIR ROOT=$BATS_TEST_TMPDIR/here
	mkdir "$FLEET_DIR/bin" "$ROOT"
	ln -s "$MORI" "$FLEET_DIR/bin/mori"
	ln -s "$TESTS/fleet/described-ssh" "$FLEET_DIR/bin/ssh"
	export PATH=$FLEET_DIR/bin:$PATH TMPDIR=$FLEET_DIR
}

# usage: at HOST -- makes that machine $NODE; "here" is the coordinator
at() { NODE=$FLEET_DIR/$1; }

# usage: add_nodes 'VENDOR [VARIANT...]' HOST...
add_nodes() {
	local host words
	read -ra words <<<"$1"
	for host in "${@:2}"; do
		at "$host"
		"$NODES_SOURCE/describe" "${words[0]}" "$NODE" "${words[@]:1}"
		put proc/sys/kernel/hostname "$host"
		put proc/sys/kernel/random/boot_id "boot-of-$host"
	done
}

# usage: add_twins HOST... -- nodes that share the files of $NODE, but for their names
add_twins() {
	local host
	for host in "$@"; do
		ln -s "$NODE" "$FLEET_DIR/$host"
		echo "$host" >"$FLEET_DIR/$host.name"
	done
}

# usage: host_fault HOST dead|bare -- ssh to it fails, or it has no mori
host_fault() { touch "$FLEET_DIR/$1.$2"; }

# usage: in_background COMMAND... -- as from a terminal: $job is its pid, and its process group
in_background() {
	setsid env --default-signal "$@" >"$FLEET_DIR/stdout" 2>"$FLEET_DIR/stderr" 3>&- &
	job=$!
}

# usage: await_job -- sets status, output and stderr, as run does
# shellcheck disable=SC2034
await_job() {
	status=0
	wait "$job" || status=$?
	output=$(<"$FLEET_DIR/stdout") stderr=$(<"$FLEET_DIR/stderr")
}
