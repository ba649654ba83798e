# check between two guests, over real verbs and real ssh.
# shellcheck disable=SC2154,SC2016 # bats sets stderr; guests expand their own variables
load ../helpers
load lab

setup_file() { lab_start 2 8; }
teardown_file() { lab_stop; }
teardown() { lab_heal; }

FEW=rxe0,rxe1,rxe2

whole_check() { run --separate-stderr on node1 mori check --json "$@" </dev/null; }
# The small job takes long on emulated cores, so only some tests run it.
check() { whole_check --skip runtime "$@"; }
has_no_mori() { ! on "$1" pgrep -x 'mori|ssh|ib_write_bw' </dev/null; }
has_queue_pairs() { on "$1" rdma resource show qp </dev/null | grep -q 'comm mori'; }

# Starts a check that will take a while, and returns once the peer is being probed.
start_check() {
	on node1 mori check node2 --json >"$BATS_TEST_TMPDIR/report" </dev/null 3>&- &
	running=$!
	lab_wait 120 has_queue_pairs node2
}

finish_check() {
	status=0
	wait "$running" || status=$?
	output=$(<"$BATS_TEST_TMPDIR/report")
}

@test "two healthy nodes of 8 rails pass" {
	whole_check node2
	assert_status 0
	assert_json '[.verdict, .fabric, .transport]' '["pass","full","verbs"]'
	assert_json '[.probes[] | select(.ok) | .step] | group_by(.) | map(length)' '[56,128,8]'
	assert_json '[.probes[] | select(.gbps > 0) | .step] | group_by(.) | map(length)' '[56,16]'
	assert_json '[.findings[] | select(.rule == "nic.port") | .node] | unique' '["node1","node2"]'
	assert_json '[.findings[] | select(.rule | test("^runtime[.](start|ordering|dispatch|transfer)")) | .status] | [length, unique]' '[8,["pass"]]'
}

@test "a link that is down is blamed" {
	only_in_full
	lab_link_down node2 1
	check node2 --devices $FEW
	assert_status 1
	assert_blamed node2/rxe1
	assert_finding nic.port fail node2/rxe1
	assert_finding fabric.bandwidth info node1/rxe1
}

@test "a rail that drops every packet is blamed" {
	lab_drop node2 2
	check node2 --devices $FEW
	assert_status 1
	assert_blamed node2/rxe2
	assert_finding fabric.reach fail node2/rxe2 'nothing arrives'
	assert_json .fabric partial
}

@test "a duplicate address is named with both NICs, and no cable is blamed" {
	on node2 sh -ec "ip -4 address flush dev r1; ip address add $(lab_address node1 0)/24 dev r1" </dev/null
	check node2 --devices $FEW
	on node2 ip -4 address flush dev r1 </dev/null
	assert_blamed node1/rxe0 node2/rxe1
	assert_json '[.findings[] | select(.status == "fail" and .cause == null).message] | unique[]' \
		'node1 rxe0 and node2 rxe1 both have 192.0.2.10'
	assert_json '[.findings[] | select(.status == "fail").fix | select(test("cable"))]' '[]'
	assert_finding fabric.reach pass node2/rxe2
}

@test "a duplicate IPv6 address is named without traffic, and an address of its own is not" {
	only_in_full
	on node1 ip address add 2001:db8::1/64 dev r0 </dev/null
	on node2 ip address add 2001:db8::2/64 dev r0 </dev/null
	check node2 --passive --only nic.address
	assert_status 0
	on node2 ip address add 2001:db8::1/64 dev r2 </dev/null
	check node2 --passive --only nic.address
	on_all ip -6 address flush to 2001:db8::/64
	assert_finding nic.address fail node2/rxe2 'node1 rxe0 and node2 rxe2 both have 2001:db8::1'
}

@test "a NIC that answers ARP and drops RoCE is blamed once, with step 4 as its symptom" {
	only_in_full
	lab_drop_matching node1 1 'udp dport 4791'
	check node2 --devices $FEW
	assert_status 1
	assert_blamed node1/rxe1
	assert_json '.findings[] | select(.rule == "fabric.local" and .status == "fail") | .cause' fabric.reach
}

@test "a NIC with a smaller MTU is blamed" {
	only_in_full
	lab_mtu node2 1 1500
	check node2 --devices $FEW
	assert_status 1
	assert_blamed node2/rxe1
	assert_finding nic.mtu fail node2/rxe1 1024
}

@test "a switch port with a smaller MTU is blamed" {
	lab_switch_mtu node2 0 1500
	check node2 --devices $FEW
	assert_status 1
	assert_blamed node2/rxe0
	assert_finding fabric.mtu fail node2/rxe0 'writes of 1024 bytes arrive'
}

@test "a rail-only fabric passes and says what to export, unless the profile wants a full one" {
	lab_rail_only
	whole_check node2 --devices $FEW --save "$LAB_SHARE/rails.json"
	assert_status 0
	assert_json '[.fabric, .env.MORI_ENABLE_RAIL_ONLY, .env.MORI_IO_RAIL_AFFINITY]' '["rail-only","1","1"]'
	assert_finding fabric.local info '' rail-only
	echo FABRIC=full >"$BATS_TEST_TMPDIR/profile"
	run "$MORI" check --json --from "$LAB_SHARE/rails.json" --config "$BATS_TEST_TMPDIR/profile"
	assert_status 1
	assert_finding fabric.shape fail
}

@test "rails are paired by what is reachable, not by name" {
	only_in_full
	lab_rail_only
	on node2 sh -ec 'rdma dev set rxe0 name held; rdma dev set rxe1 name rxe0; rdma dev set held name rxe1'
	check node2 --devices rxe0,rxe1
	on node2 sh -ec 'rdma dev set rxe0 name held; rdma dev set rxe1 name rxe0; rdma dev set held name rxe1'
	assert_status 0
	assert_json '[.probes[] | select(.kind == "latency") | "\(.from) \(.to)"]' \
		'["node1/rxe0 node2/rxe1","node1/rxe1 node2/rxe0"]'
}

@test "a dead fabric fails and blames no NIC" {
	only_in_full
	on node2 ip netns exec switch nft "$(lab_nft_chain)
		add rule bridge lab faults udp dport 4791 drop"
	check node2 --devices rxe0,rxe1
	assert_status 1
	assert_json .fabric dead
	assert_blamed
}

@test "a slow NIC is told from its partner" {
	only_in_full
	lab_throttle node2 1 5mbit
	check node2 --devices $FEW --min-bw 0.015 --only fabric.bandwidth
	assert_status 1
	assert_blamed node2/rxe1
}

@test "counters that move under loss are reported" {
	only_in_full
	lab_loss node2 0 2
	check node2 --devices rxe0
	assert_finding fabric.counters info node1/rxe0 retransmits
}

@test "low memlock on the peer fails, as the cause of its NICs failing" {
	only_in_full
	run --separate-stderr as_tester node1 mori check peer --json --devices $FEW \
		--remote-exec 'prlimit --memlock=65536' </dev/null
	assert_status 1
	assert_json '[.findings[] | select(.status == "fail" and .cause == null) | "\(.node) \(.rule)"]' \
		'["node2 host.memlock"]'
	assert_finding fabric.open fail node2/rxe0
}

@test "a peer that is killed mid-run is named, and no NIC is blamed" {
	start_check
	on node2 pkill -KILL -x mori </dev/null
	finish_check
	assert_status 2
	assert_json '[.findings[] | select(.rule == "fabric.peer") | [.node, .status]]' '[["node2","unknown"]]'
	assert_blamed
}

@test "Ctrl-C leaves no process and no copy on either node" {
	lab_remove_mori node2
	start_check
	on node1 pkill -INT -x 'mori|ssh' </dev/null
	finish_check
	assert_status 130
	lab_wait 20 has_no_mori node1
	lab_wait 20 has_no_mori node2
	lab_wait 20 on node2 sh -c '! ls -d /tmp/mori.??????'
}

@test "probes cross a router" {
	only_in_full
	lab_routed
	check node2 --devices rxe0,rxe1
	assert_status 0
	assert_json .fabric full
}

@test "the DSCP on the wire is the one asked for, from both nodes and both engines" {
	for engine in native perftest; do
		local skipped=
		[[ $engine == native ]] || skipped=--skip=runtime
		lab_dscp_start node1
		lab_dscp_start node2
		run --separate-stderr on node1 env MORI_RDMA_SL=3 MORI_RDMA_TC=104 \
			mori check node2 --json --devices rxe0 --engine $engine $skipped </dev/null
		assert_status 0
		assert_json '[.engine, ([.probes[] | select(.gbps > 0 or .usec > 0)] | length)]' "[\"$engine\",3]"
		[[ $(lab_dscp_counts node1) =~ ^26\ [0-9]+$ ]]
		[[ $(lab_dscp_counts node2) =~ ^26\ [0-9]+$ ]]
	done
}

@test "perftest blames the same NIC" {
	only_in_full
	lab_drop node2 1
	check node2 --devices rxe0,rxe1 --engine perftest
	assert_status 1
	assert_blamed node2/rxe1
}

@test "perftest is taken from its prefix, and both programs get the P_Key index and the address family" {
	only_in_full
	local prefix=$LAB_SHARE/perftest node
	mkdir -p "$prefix/bin"
	# The packaged perftest predates --ipv6-addr, so the stand-in takes it over IPv4.
	cat >"$prefix/bin/ib_write_bw" <<-'END'
		#!/bin/bash
		echo "$*" >>"${0%/*}/calls.$HOSTNAME"
		words=("${@/#2001:db8::/198.51.100.}")
		exec "/usr/bin/${0##*/}" "${words[@]/#--ipv6-addr/--CPU-freq}"
	END
	chmod +x "$prefix/bin/ib_write_bw"
	cp "$prefix"/bin/ib_write_{bw,lat}
	for node in 1 2; do on node$node ip address add 2001:db8::$node/64 dev mgmt </dev/null; done
	for peer in node2 2001:db8::2; do
		rm -f "$prefix"/bin/calls.*
		run --separate-stderr on node1 env "MORI_PERFTEST_PREFIX=$prefix" MORI_IB_PKEY_INDEX=1 \
			mori check $peer --json --only fabric --devices rxe0 --engine perftest \
			--remote-exec "env MORI_PERFTEST_PREFIX=$prefix" </dev/null
		assert_finding fabric.reach pass node2/rxe0
		cat "$prefix"/bin/calls.node{1,2} >"$BATS_TEST_TMPDIR/$peer"
	done
	check 2001:db8::2 --devices rxe0 --engine perftest
	on_all ip -6 address flush to 2001:db8::/64
	ib_write_bw --help | grep -qe --ipv6-addr || assert_finding fabric.peer unknown '' 'too old'
	run ! grep -ve --pkey_index=1 "$BATS_TEST_TMPDIR/node2"
	run ! grep -e --ipv6-addr "$BATS_TEST_TMPDIR/node2"
	run ! grep -ve --ipv6-addr "$BATS_TEST_TMPDIR/2001:db8::2"
}

@test "a peer without perftest is not a dead fabric" {
	only_in_full
	on node2 mv /usr/bin/ib_write_bw /usr/bin/ib_write_bw.away
	check node2 --devices rxe0 --engine perftest
	on node2 mv /usr/bin/ib_write_bw.away /usr/bin/ib_write_bw
	assert_status 2
	assert_finding fabric.peer unknown '' 'ib_write_bw: it is not installed'
	assert_blamed
}

# usage: check_with_gpus [VARIABLE=VALUE | PREFIX...] -- both nodes get the stand-in for HIP
check_with_gpus() {
	local rocm=${MORI%/*}/tests/rocm
	[[ -d $rocm ]] || skip 'the HIP headers are not installed'
	rocm=$(realpath "$rocm")
	run --separate-stderr as_tester node1 env "ROCM_PATH=$rocm" mori check peer --json --only fabric \
		--devices "${DEVICES:-rxe0}" --remote-exec "env ROCM_PATH=$rocm $*" ${NO_GPU:+--no-gpu-mem} </dev/null
}

@test "the GPU pass covers every path, times each rail, and names its method" {
	DEVICES=rxe0,rxe1 check_with_gpus
	assert_status 0
	assert_json '[.probes[] | select(.memory == "gpu" and .ok)] | [length, (map(select(.gbps > 0)) | length)]' '[8,4]'
	assert_finding fabric.gpu_memory pass node2/rxe1 'through peer memory'
	NO_GPU=1 check_with_gpus
	assert_finding fabric.gpu_memory skip '' --no-gpu-mem
	assert_json '[.probes[].memory] | unique' '["host"]'
}

@test "where dma-buf is asked for and refused, peer memory is used and the report says so" {
	only_in_full
	check_with_gpus MORI_ENABLE_DMABUF_REG=1
	assert_status 0
	assert_finding fabric.gpu_memory pass node2/rxe0 'through peer memory; dma-buf is refused'
}

@test "GPU memory that does not register is a GPUDirect fault, with what makes the difference" {
	only_in_full
	check_with_gpus prlimit --memlock=3000000
	assert_status 1
	assert_finding fabric.gpu_memory fail node2/rxe0 GPUDirect
	assert_finding fabric.gpu_memory fail node2/rxe0 size
	assert_finding fabric.reach pass node2/rxe0
}

@test "NICs in use get reachability only, unless --force" {
	on node2 sh -c 'ib_write_bw -d rxe0 >/dev/null 2>&1 & echo $!' >"$BATS_TEST_TMPDIR/pid"
	lab_wait 60 on node2 sh -c 'ss -ltn | grep -q :18515'
	check node2 --devices rxe0
	local busy=$output
	check node2 --devices rxe0 --force
	on node2 kill "$(<"$BATS_TEST_TMPDIR/pid")"
	assert_json '[.probes[] | select(.gbps > 0)] | length' 2
	output=$busy
	assert_finding fabric.busy unknown '' 'in use by ib_write_bw'
	assert_json '[.probes[] | [.ok, .gbps]]' '[[true,null],[true,null]]'
}

@test "a peer without mori, jansson or libpci gets them; without libibverbs it is told" {
	local lib=/usr/lib/x86_64-linux-gnu
	lab_remove_mori node2
	on node2 sh -ec "mkdir -p /tmp/away; mv $lib/libjansson.so* $lib/libpci.so* /tmp/away"
	check node2 --devices rxe0
	local copied=$output
	on node2 sh -ec "mv $lib/libibverbs.so* /tmp/away"
	check node2 --devices rxe0
	on node2 sh -ec "mv /tmp/away/* $lib"
	assert_status 2
	assert_finding fabric.peer unknown '' 'lacks libibverbs.so.1'
	output=$copied
	assert_json .verdict pass
}

@test "under sudo, the user's own ssh configuration is used" {
	only_in_full
	run --separate-stderr as_tester node1 sudo mori check peer --json --devices rxe0 </dev/null
	assert_status 0
	assert_finding fabric.reach pass node2/rxe0
}

@test "the report says when only one node is a container" {
	only_in_full
	on node2 touch /.dockerenv
	check node2 --devices rxe0 --passive
	on node2 rm /.dockerenv
	assert_finding fleet.container warn '' --remote-exec
}

@test "the command that --listen prints works from the other node" {
	on node2 mori check --listen >"$BATS_TEST_TMPDIR/invitation" </dev/null 3>&- &
	lab_wait 60 grep -q token "$BATS_TEST_TMPDIR/invitation"
	run --separate-stderr on node1 sh -c "$(grep token "$BATS_TEST_TMPDIR/invitation") --json --devices rxe0"
	wait $!
	assert_status 0
	assert_finding fabric.reach pass node2/rxe0
}
