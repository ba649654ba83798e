# check --rccl, against a stand-in. tests/ep/gpu runs it against the real NCCL.
# shellcheck disable=SC2016,SC2154,SC2030,SC2031 # jq has variables of its own; bats sets stderr
load ../helpers
load listener
load stand_ins

export STAND_IN_DEVICES=2
rccl() { run --separate-stderr "$MORI" check --transport tcp --only rccl --json "$@"; }

@test "both collectives are verified across two nodes, and the network and bandwidth are told" {
	with_stand_in_rccl
	with_peer
	rccl --rccl "$PEER" --save "$BATS_TEST_TMPDIR/run.json"
	assert_status 0
	assert_json '[.findings[].status]' '["pass","pass","pass","pass","info","info"]'
	assert_finding rccl.collectives pass '' 'version 2.22.3'
	assert_finding rccl.network pass '' IB
	assert_finding rccl.bandwidth info '' '4 ranks with 8 MiB each; all-reduce'
	"$TESTS/schema" "$BATS_TEST_TMPDIR/run.json"
	refute_contains "$(<"$BATS_TEST_TMPDIR/run.json")" "$(printf rccl- | od -An -tx1 | tr -d ' ')"
}

@test "this node's variables reach the peer, and sockets fail where RDMA was probed" {
	with_stand_in_rccl
	with_peer
	NCCL_IB_DISABLE=1 rccl --rccl "$PEER" --save "$BATS_TEST_TMPDIR/run.json"
	assert_json '[.findings[] | select(.rule == "rccl.network") | .message] | unique' '["RCCL uses sockets"]'
	jq '.settings.tcp = false' "$BATS_TEST_TMPDIR/run.json" >"$BATS_TEST_TMPDIR/rdma.json"
	rccl --from "$BATS_TEST_TMPDIR/rdma.json"
	assert_status 1
	assert_finding rccl.network fail '' 'fell back to sockets'
}

@test "one wrong word fails its GPU, in each collective" {
	with_stand_in_rccl
	STAND_IN_RCCL_FAULT=wrong rccl --rccl --save "$BATS_TEST_TMPDIR/run.json"
	assert_status 1
	assert_blamed "$(hostname)/0000:a1:00.0"
	assert_finding rccl.collectives fail 0000:a1:00.0 'rank 1, all-reduce: 2 words were wrong'
	output=$(<"$BATS_TEST_TMPDIR/run.json")
	assert_json '.nodes[0].rccl.ranks[1].all_to_all.wrong' true
}

@test "a rank that fails is named with the library's warning, and one that waited for it is not" {
	only_in_full
	with_stand_in_rccl
	STAND_IN_RCCL_FAULT=refuse rccl --rccl
	assert_blamed "$(hostname)/0000:a1:00.0"
	assert_finding rccl.collectives fail '' 'ncclCommInitRank: unhandled system error; the library last warned: Call to ibv_modify_qp failed'
	STAND_IN_RCCL_FAULT=crash rccl --rccl
	assert_blamed "$(hostname)/0000:a1:00.0"
	assert_finding rccl.collectives fail '' 'all-reduce: it ended with status 7'
}

@test "a rank that only lost another is not named" {
	only_in_full
	with_stand_in_rccl
	STAND_IN_RCCL_FAULT=leave rccl --rccl
	assert_blamed "$(hostname)/0000:a1:00.0"
}

@test "the switches of ROCm that RCCL insists on reach the peer" {
	only_in_full
	with_stand_in_rccl
	with_peer STAND_IN_RCCL_NEEDS=HSA_NO_SCRATCH_RECLAIM
	HSA_NO_SCRATCH_RECLAIM=1 rccl --rccl "$PEER"
	assert_status 0
}

@test "a library that never returns is killed" {
	only_in_full
	with_stand_in_rccl
	STAND_IN_RCCL_FAULT=hang rccl --rccl
	assert_status 1
	assert_finding rccl.collectives fail '' 'connecting: it hung, and was killed'
}

@test "without the library on one node, nothing waits and nothing passes" {
	with_stand_in_rccl
	with_peer LD_LIBRARY_PATH=
	rccl --rccl "$PEER"
	assert_status 2
	assert_json '[.findings[].status]' '["unknown","unknown"]'
	assert_finding rccl.collectives unknown '' librccl.so.1
	assert_finding rccl.collectives unknown '' 'its partner lacks the library'
}

@test "without a GPU the check is incomplete, and without the option there is no finding" {
	rccl --rccl
	assert_status 2
	assert_finding rccl.collectives unknown '' 'there is no GPU'
	rccl
	assert_json .findings '[]'
	rccl --rccl --passive
	assert_status 64
}

@test "a pair of nodes that is slower than the others is named" {
	rccl --save "$BATS_TEST_TMPDIR/run.json"
	jq '.settings.tcp = false | .nodes[0] as $node | .nodes = [range(4) as $i | $node | .name = "n\($i)" | .id = .name
		| .rccl = {team: ($i / 2 | floor), nodes: 2, ranks: [{rank: ($i % 2), network: "IB", open: {version: 22203}, connect: {},
			all_reduce: {bus_rate: (if $i < 2 then 300 else 150 end)}, all_to_all: {bus_rate: (40 + $i)}}]}]' \
		"$BATS_TEST_TMPDIR/run.json" >"$BATS_TEST_TMPDIR/four.json"
	rccl --from "$BATS_TEST_TMPDIR/four.json"
	assert_json '[.findings[] | select(.status == "warn") | .node]' '["n2","n3"]'
	assert_finding rccl.bandwidth warn '' 'all-reduce with its partner has a bus bandwidth of 150 GB/s, and other nodes reach 300'
	assert_finding rccl.bandwidth info '' "all-to-all keeps up with the best nodes' 43 GB/s"
}
