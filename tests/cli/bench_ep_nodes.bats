#!/usr/bin/env bats
# mori bench-ep with one machine as several nodes, over TCP on loopback.
# shellcheck disable=SC2154 # bats sets stderr
load ../helpers

setup() { export MORI_SOCKET_IFNAME=lo MORI_SHMEM_TRANSPORT=tcp; }

bench() {
	run --separate-stderr "$MORI" bench-ep --device cpu --max-tokens 40 --hidden-dim 64 --iters 1 "$@"
}

@test "emulated nodes report the network and the node apart" {
	bench --world-size 4 --gpu-per-node 2 --routing spread --num-experts-per-token 4 --json
	((status == 0))
	jq -en 'input | .verified and .network.posed and .network.nodes == 2 and .bound_by == "network" and
		.combine.network.rows == 40 and .combine.network.bytes == 40 * 128 + 4 and
		.combine.in_node.bytes == 80 * 128' <<<"$output"
}

@test "a peer's ranks join, and the report comes back" {
	bench localhost --mode throughput
	((status == 0))
	[[ $output == *"2 with 2 ranks each, emulated, throughput mode"*"Network GB/s"*Verified* ]]
}

@test "a rank's failure comes back with its node's name and status" {
	bench localhost --routing all_to_one --max-recv-total-tokens 8
	((status == 2))
	[[ $stderr == *"$(uname -n): "*"would receive 160 rows"* ]]
}

@test "a trace across nodes has the proxies' events" {
	bench localhost --cmd trace --trace-file "$BATS_TEST_TMPDIR/trace.json"
	((status == 0))
	for phase in 'proxy: in flight' 'dispatch: forward in node' 'combine: sum in node'; do
		grep -q "$phase" "$BATS_TEST_TMPDIR/trace.json"
	done
}

@test "the first node writes the trace, if it has our environment" {
	cd "$BATS_TEST_TMPDIR"
	echo localhost >hosts
	bench --hosts hosts --remote-exec "env PATH=${MORI%/*}:$PATH" --cmd trace --trace-file $'\xff.json'
	assert_status 0
	[[ -s $'\xff.json' ]]
	bench --hosts hosts --remote-exec "env -i PATH=${MORI%/*}:$PATH" --cmd trace
	assert_status 64
	assert_contains "$stderr" 'the first node writes the trace'
}

@test "with --json, the plan goes to stderr, after its node's name if there are peers" {
	bench localhost --json
	assert_status 0
	[[ $(grep -Ec "^$(uname -n): (Ranks|Nodes|Tokens|Types|Memory) " <<<"$stderr") == 5 ]]
	bench --json
	[[ $stderr == 'Ranks '* ]]
}

@test "ranks that make no whole nodes are refused" {
	bench --world-size 4 --gpu-per-node 3
	((status == 64))
	[[ $stderr == *"4 ranks do not make nodes of 3"* ]]
	bench localhost --world-size 5
	((status == 64))
	[[ $stderr == *"2 nodes of 2 ranks make 4"* ]]
}

@test "another node cannot have this one write a file" {
	local request='"seconds_left":5,"workload":"bench-ep","first_rank":0,"count":1,"world_size":2'
	local file='"env":{"BENCH_EP_TRACE_FILE":"x"},"options":{"cmd":4},"forward_logs":true'
	coproc "$MORI" agent 3>&-
	echo "{\"do\":\"run-workers\",$request,$file}" >&"${COPROC[1]}"
	output=$(sed '/^{}$/q' <&"${COPROC[0]}")
	assert_contains "$output" "another node may not ask for '--cmd=trace'"
	for option in cmd:4:trace cmd:6:6 max-tokens:0:0; do
		IFS=: read -r name value shown <<<"$option"
		run "$MORI" agent --worker bench-ep <<<"{$request,\"options\":{\"$name\":$value}}"
		((status == 64))
		[[ $output == *"another node may not ask for '--$name=$shown'"* ]]
	done
}

# Starts an endless run on this node and a second one, and sets job, agent and worker (the second's).
start_endless() {
	"$MORI" bench-ep localhost --remote-exec "env PATH=${MORI%/*}:$PATH" --device cpu --cmd stress \
		--iters 1000000 --max-tokens 8 --hidden-dim 64 --gpu-per-node 1 --timeout 3 \
		>"$BATS_TEST_TMPDIR/out" 2>"$BATS_TEST_TMPDIR/err" 3>&- &
	job=$!
	for _ in {1..600}; do
		grep -qs Memory "$BATS_TEST_TMPDIR/out" && break
		sleep 0.1
	done
	agent=$job
	until worker=$(pgrep -P "$agent" -f 'agent --worker') && ((agent != job)); do
		agent=$(pgrep -P "$agent" -a | awk '!/--worker/ { print $1 }')
		[[ $agent ]]
	done
}

teardown() { kill -KILL ${job:+"$job"} ${agent:+"$agent"} 2>/dev/null || true; }

# usage: assert_ends_with MESSAGE
assert_ends_with() {
	status=0
	wait "$job" || status=$?
	output=$(<"$BATS_TEST_TMPDIR/err")
	assert_status 2
	assert_contains "$output" "$1"
}

@test "a worker that is killed is named" {
	start_endless
	kill -KILL "$worker"
	assert_ends_with "rank 1 on $(uname -n) was ended by signal 9"
}

@test "an agent that is killed is a lost node, and takes its workers with it" {
	start_endless
	kill -KILL "$agent"
	assert_ends_with 'localhost was lost: the connection was lost during the run'
	[[ $(ps -o stat= -p "$worker") != [RS]* ]]
}

@test "a node that goes silent is lost" {
	start_endless
	kill -STOP "$agent" "$worker"
	assert_ends_with 'localhost was lost: it stopped answering during the run'
}

@test "nodes are reached at the same time" {
	mkdir "$BATS_TEST_TMPDIR/bin"
	cd "$BATS_TEST_TMPDIR"
	cat >bin/ssh <<-'END'
		#!/bin/bash
		touch "login.$$"
		for _ in {1..200}; do
			(($(ls login.* | wc -l) < 3)) || { echo 'all three' >&2; exit 255; }
			sleep 0.1
		done
	END
	chmod +x bin/ssh
	PATH=$PWD/bin:$PATH bench one two three
	((status == 2))
	[[ $(grep -c 'it was not reached: all three' <<<"$stderr") == 3 ]]
}
