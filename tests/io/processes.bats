#!/usr/bin/env bats
# Engines in separate processes of this machine.
# shellcheck disable=SC2030,SC2031 # each test has its own variables
load ../helpers
load io

setup() {
	PLACE=$BATS_TEST_TMPDIR
	started=()
}

teardown() {
	kill -KILL "${started[@]}" 2>/dev/null || true
	touch "$PLACE/over"
}

# usage: engine KEY BACKEND STEP... -- in the background; its process is $!
engine() {
	"$IO_NODE" "$PLACE" "$@" >>"$PLACE/$1.log" 2>&1 3>&- &
	started+=($!)
}

# usage: there_and_back METHOD MEMORY [STEP]
there_and_back() {
	engine b local "$2=5M" publish=b notified=1 check=1 fill=2 mark=filled notified=2
	local target=$!
	engine a local "${@:3}" "$2=5M" fill=1 use=b method write=1 wait await=filled read=2 wait check=2
	finish $!
	finish "$target"
	assert_log a "by $1"
}

@test "the engine's own memory is mapped" { there_and_back "shared memory" alloc; }
@test "GPU memory is mapped" { there_and_back "GPU IPC" gpu; }
@test "the caller's memory is reached by cross-memory attach" { there_and_back cross-memory own; }
@test "TCP stands in where process_vm_readv is denied" { there_and_back TCP own deny=readv; assert_log a "slower path (TCP): process_vm_readv"; }
@test "TCP stands in where process_vm_writev is denied" { there_and_back TCP own deny=writev; }

@test "containers that share only a network use TCP, although their pids are the same" {
	unshare -rpf --mount-proc true || skip "no user namespaces"
	unshare -rpf --mount-proc --kill-child "$IO_NODE" "$PLACE" b local alloc=1M publish=b notified=1 \
		check=1 >"$PLACE/b.log" 2>&1 3>&- &
	started+=($!)
	run unshare -rpf --mount-proc "$IO_NODE" "$PLACE" a local alloc=1M fill=1 use=b method write=1 wait
	assert_contains "$output" "by TCP"
	finish $!
}

@test "a killed peer fails only its own transfers, and is used again after a restart" {
	engine b tcp alloc=32M publish=b await=never
	victim=$!
	engine c tcp alloc=32M publish=c notified=3 check=1
	bystander=$!
	engine a tcp alloc=32M fill=1 use=b write=1 wait mark=connected await=stopped write=2 \
		use=c write=3 mark=sent wait mark=ended use=again write=4 wait
	initiator=$!
	await_mark connected
	kill -STOP "$victim"
	touch "$PLACE/stopped"
	finish "$bystander"
	kill -KILL "$victim"
	await_mark ended
	engine b tcp alloc=32M publish=again notified=4 check=1
	finish $!
	finish "$initiator"
	assert_log a "failed: peer b: the connection to 127.0.0.1"
	[[ $(grep -c 'a: done' "$PLACE/a.log") == 3 ]]
}

@test "a stopped peer's transfer ends at its deadline, and the peer works once it runs again" {
	engine b tcp alloc=1M publish=b notified=3 check=2
	target=$!
	MORI_IO_TIMEOUT_MS=3000 engine a tcp alloc=1M fill=1 use=b write=1 wait mark=connected \
		await=stopped write=2 wait mark=ended await=running fill=2 write=3 wait
	await_mark connected
	kill -STOP "$target"
	touch "$PLACE/stopped"
	await_mark ended
	kill -CONT "$target"
	touch "$PLACE/running"
	finish "$target"
	assert_log a "no end after 3000 ms: what was sent is not acknowledged"
}

@test "a process that is stopped between copies holds no memory, and copies no more" {
	for memory in alloc own; do
		rm -f "$PLACE"/*
		engine b local "$memory=1M" publish=b await=stopped remove=a fill=2 mark=taken \
			await=tried check=2 deregister
		target=$!
		engine a local alloc=1M use=b write=1 wait mark=connected await=taken write=2 wait mark=tried
		await_mark connected
		kill -STOP $!
		touch "$PLACE/stopped"
		await_mark taken
		kill -CONT $!
		finish "$target"
		assert_log b "b: removed"
		assert_log b "b: deregistered"
		assert_log a "it has removed this engine as a peer"
	done
}

@test "memory in which a process is stopped within a copy is not given up as free" {
	MORI_IO_TIMEOUT_MS=1000 engine b local alloc=1M publish=b await=trapped remove=a deregister \
		mark=refused await=gone remove=a deregister
	target=$!
	engine a local alloc=1M use=b write=1 wait trap write=2
	await_mark refused
	assert_log b "the peer may still access this engine's memory"
	assert_log b "may still be accessed: a process of this node has not released it"
	kill -KILL $!
	touch "$PLACE/gone"
	finish "$target"
	assert_log b "b: removed"
	assert_log b "b: deregistered"
}

@test "a peer's death is seen although its helper lives, and its port is free" {
	for backend in local tcp; do
		rm -f "$PLACE"/*
		engine b $backend alloc=1M port publish=b notified=1 fork=over mark=forked await=never
		victim=$!
		MORI_IO_TIMEOUT_MS=600000 engine a $backend alloc=1M use=b write=1 wait await=killed \
			write=2 wait mark=ended use=again write=3 wait
		initiator=$!
		await_mark forked
		kill -KILL "$victim"
		wait "$victim" || true
		touch "$PLACE/killed"
		await_mark ended
		PORT=$(awk '$1 == "port" { print $2 }' "$PLACE/b.log") engine b $backend alloc=1M \
			publish=again notified=3
		finish $!
		finish "$initiator"
		[[ $(cut -d : -f 2 "$PLACE/a.log" | xargs) == "done failed done" ]]
	done
}

@test "an engine with no descriptor left refuses new peers, does not spin, and recovers" {
	engine b tcp alloc=1M descriptors=6 publish=b await=full cpu await=idle cpu notified=9
	target=$!
	for peer in 1 2 3 4 5; do
		engine "p$peer" tcp alloc=1M use=b write=1 wait "mark=tried$peer" await=idle
		await_mark "tried$peer"
	done
	assert_log p1 "p1: done"
	assert_log p5 "it has too many open files; raise its ulimit -n"
	touch "$PLACE/full"
	sleep 1
	touch "$PLACE/idle"
	wait "${started[@]:1}"
	engine a tcp alloc=1M use=b write=9 wait
	finish "$target"
	awk '$1 == "cpu_ms" { spent = $2 - spent } END { exit spent > 300 }' "$PLACE/b.log"
}

# usage: soak BACKEND
soak() {
	engine b "$1" alloc=1M publish=b await=warm stats mark=counted await=soaked stats mark=end
	local target=$!
	engine a "$1" alloc=1M use=b soak=8000 mark=warm await=counted soak=1000000 mark=soaked await=end
	finish $!
	finish "$target"
	assert_flat b
	grep 'of 1000000' "$PLACE/a.log" | sed 's/^/# /' >&3
}

@test "a million transfers from 8 threads over TCP leave memory and descriptors flat" { soak tcp; }
@test "and so do a million through shared memory" { soak local; }
