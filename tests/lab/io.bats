#!/usr/bin/env bats
# The IO engine over Soft-RoCE.
# shellcheck disable=SC2154 # bats sets stderr
load ../helpers
load lab
load ../io/io

setup_file() { lab_start 2 2; }
teardown_file() { lab_stop; }

setup() {
	PLACE=$LAB_SHARE/$BATS_TEST_NUMBER
	mkdir "$PLACE"
}

teardown() {
	LAB_TIMEOUT=20 on_all pkill -KILL io_node || true
	lab_heal
}

# usage: [SETTINGS="NAME=VALUE ..."] engine NODE KEY STEP... -- in the background, as job $!
engine() {
	# shellcheck disable=SC2086
	on "$1" env MORI_IO_TIMEOUT_MS=120000 ${SETTINGS:-} "$IO_NODE" "$PLACE" "$2" rdma "${@:3}" \
		</dev/null >>"$PLACE/$2.log" 2>&1 3>&- &
}

# usage: figure NAME -- what the initiator's latest `stats` said of it
figure() { awk -v name="$1" '$1 == name { value = $2 } END { print value }' "$PLACE/a.log"; }

bench() { run --separate-stderr on node1 mori bench-io --json --timeout 200 "$@"; }

@test "MRs are split, and host memory is striped over both rails" {
	SETTINGS=MORI_IO_MAX_REGION_BYTES=700000 engine node2 b own=8M publish=b notified=1 check=1 fill=2 \
		mark=filled notified=2
	target=$!
	SETTINGS="MORI_IO_MAX_REGION_BYTES=1M MORI_IO_WINDOW_BYTES=512K" engine node1 a own=8M fill=1 \
		use=b write=1 wait await=filled read=2 wait check=2 stats
	finish $!
	finish "$target"
	(($(figure rxe0) > 0 && $(figure rxe1) > 0 && $(figure path_failures) == 0))
}

# usage: cut_mid_transfer COMMAND NODE
cut_mid_transfer() {
	lab_throttle node1 0 8mbit
	engine node2 b alloc=12M publish=b notified=1 check=1
	target=$!
	SETTINGS="MORI_IO_NUM_NICS_PER_TRANSFER=1 MORI_IO_WINDOW_BYTES=64K MORI_IO_CHUNK_BYTES=32K" \
		engine node1 a alloc=12M fill=1 use=b write=1 moved=200K mark=moving wait stats
	await_mark moving
	"$@" 0
	finish $!
	finish "$target"
	assert_log a "a: done"
	(($(figure rxe0) >= 200000 && $(figure rxe1) > 0 && $(figure path_failures) > 0))
}

@test "a rail that is cut in the middle of a transfer loses no byte" {
	cut_mid_transfer lab_drop node2
}

@test "a port that goes down in the middle of a transfer loses no byte" {
	only_in_full
	cut_mid_transfer lab_link_down node1
}

# usage: fail_then_heal COMMAND... -- the write that the command makes fail must never land
fail_then_heal() {
	engine node2 b alloc=64K publish=b notified=1 await=failed fill=7 mark=refilled await=healed check=7 \
		mark=checked notified=3 check=2
	target=$!
	engine node1 a alloc=64K fill=1 use=b write=1 wait mark=connected await=harmed fill=2 timeout=300 \
		write=2 wait mark=failed await=checked timeout=0 write=3 wait
	initiator=$!
	await_mark connected
	"$@"
	touch "$PLACE/harmed"
	await_mark refilled
	[[ $1 == delay_rails ]] || lab_heal
	sleep 3
	lab_heal
	touch "$PLACE/healed"
	finish "$target"
	finish "$initiator"
	assert_log a "failed: peer b: no end after 300 ms"
}

unplug() {
	lab_link_down node2 0
	lab_link_down node2 1
	[[ $1 == rails ]] || on node2 nft 'add table ip cut
		add chain ip cut in { type filter hook input priority 0; }
		add rule ip cut in iifname mgmt drop' </dev/null
}

delay_rails() {
	for rail in r0 r1; do on node1 tc qdisc replace dev $rail root netem delay 2s </dev/null; done
}

@test "a write that failed while its link was down never lands" { fail_then_heal unplug rails; }
@test "nor does one that was still in the fabric" { fail_then_heal delay_rails; }

@test "nor does one whose target could not be told" {
	only_in_full
	fail_then_heal unplug all
}

@test "with 1% of packets lost, every byte arrives both ways" {
	lab_loss node2 0 1
	lab_loss node2 1 1
	engine node2 b alloc=2M publish=b notified=1 check=1 fill=2 mark=filled notified=2
	target=$!
	engine node1 a alloc=2M fill=1 use=b write=1 wait await=filled read=2 wait check=2
	finish $!
	finish "$target"
}

@test "a peer that is killed fails its transfer, and works again after a restart" {
	lab_throttle node1 0 8mbit
	engine node2 b alloc=12M publish=b await=never
	SETTINGS="MORI_IO_NUM_NICS_PER_TRANSFER=1 MORI_IO_WINDOW_BYTES=64K" engine node1 a alloc=12M \
		fill=1 use=b write=1 moved=100K mark=moving wait mark=ended use=again write=2 wait
	initiator=$!
	await_mark moving
	on node2 pkill -KILL io_node
	await_mark ended
	assert_log a "failed: peer b: the connection to 198.51.100.2"
	on node1 tc qdisc del dev r0 root
	engine node2 b alloc=12M publish=again notified=2 check=1
	finish $!
	finish "$initiator"
}

@test "traffic carries the job's class" {
	lab_dscp_start node1
	run on node1 env MORI_RDMA_TC=104 mori bench-io node2 --op-type write --iters 1 \
		--transfer-batch-size 4
	assert_status 0
	[[ $(lab_dscp_counts node1) =~ ^26\ [0-9]+$ ]]
}

@test "100 times more requests than the queue holds are back-pressure, not an error" {
	for op in write read; do
		bench node2 --op-type "$op" --max-send-wr 16 --num-qp-per-transfer 1 --devices rxe0 \
			--buffer-size 256 --transfer-batch-size 1600 --disable-batch-transfer --iters 1
		assert_status 0
		assert_json '[.verified, .backend, .requests, .path_failures]' '[true,"rdma",3200,0]'
	done
}

@test "a peer without mori gets a copy, and TCP works between nodes" {
	lab_remove_mori node2
	bench node2 --backend tcp --iters 2 --transfer-batch-size 8
	assert_status 0
	assert_json '[.verified, .backend, .target]' '[true,"tcp","node2"]'
}

@test "initiator and target run on one node over RDMA" {
	bench --backend rdma --iters 2 --transfer-batch-size 8
	assert_status 0
	assert_json '[.verified, .backend]' '[true,"rdma"]'
}

@test "a fabric that drops everything ends the benchmark with the cause" {
	only_in_full
	lab_drop_matching node2 0 'ether type != arp'
	bench node2 --devices rxe0 --timeout 12 --transfer-batch-size 1
	assert_status 2
	assert_json .verified false
	assert_contains "$stderr" "rxe0 to its NIC 0: transport retry counter exceeded"
}

@test "Soft-RoCE refuses a dma-buf, and too little locked memory is named" {
	run on node1 "$IO_NODE" "$PLACE" a rdma alloc=4K dmabuf=rxe0
	assert_contains "$output" "dma-buf: Operation not supported"
	run as_tester node1 prlimit --memlock=3000000 "$IO_NODE" / a rdma alloc=8M
	assert_status 1
	assert_contains "$output" "the total matters"
	assert_contains "$output" "ulimit -l allows 3000000 bytes"
}

@test "a million transfers from 8 threads leave memory and descriptors flat" {
	only_in_full
	local count=1000000
	LAB_TIMEOUT=900 engine node2 b alloc=1M publish=b await=warm stats mark=counted notified=1 stats mark=end
	target=$!
	LAB_TIMEOUT=900 engine node1 a alloc=1M use=b soak=8000 mark=warm await=counted "soak=$count" \
		write=1 wait await=end
	finish $!
	finish "$target"
	assert_flat b
	grep "soak of $count" "$PLACE/a.log" | sed 's/^/# /' >&3
}
