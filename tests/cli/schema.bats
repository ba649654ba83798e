#!/usr/bin/env bats
# cli/model/schema.def against its page, the collectors and the getters.
# shellcheck disable=SC2154 # bats sets output
load ../helpers
load ../nodes/nodes

TREE=$BATS_TEST_DIRNAME/../..

setup() { cd "$BATS_TEST_TMPDIR" || return; }

# usage: compiles EXPRESSION
compiles() {
	printf '#include "cli/model/facts.h"\nlong f(json_t *nic) { return %s; }\n' "$1" |
		cc -I"$TREE" -fsyntax-only -x c -
}

@test "docs/snapshots.md has the schema's tables" {
	"$TREE/tests/schema" --docs
}

@test "the described machines have no fact outside the schema" {
	cat >log <<-EOF
		[ 5.000000] mlx5_core 0000:06:00.0: device's health compromised - reached miss count
		[ 9.000000] EDAC MC0: 3 CE memory read error
		n1:7:9 [0] NCCL WARN NET/IB: Got completion from peer 192.0.2.7<1> with error 12, opcode 0
	EOF
	for machine in 'ionic mgmt bond' 'ionic pod' 'bnxt non-root unconfigured' 'mlx5 infiniband' \
		'mlx5 cpx no-rdma=2'; do
		# shellcheck disable=SC2086 # a vendor and its variants
		describe $machine
		MORI_IB_GID_INDEX=1 NCCL_IB_GID_INDEX=200 run "$MORI" diagnose --root "$NODE" \
			--log log --watch 0.1 --save "$machine.json"
	done
	run "$MORI" check --transport tcp localhost --min-bw 0.001 --save probes.json
	"$TREE/tests/schema" ./*.json probes.json "$TREE/tests/release/0.1/snapshot.json"
}

@test "an unknown fact and a wrong type are named" {
	jq '.nodes[0].nics[0] |= (.gid.colour = 1 | .mtu = "big")' \
		"$TREE/tests/release/0.1/snapshot.json" >odd.json
	run "$TREE/tests/schema" odd.json
	assert_status 1
	assert_contains "$output" "/nodes/0/nics/0/gid/colour is not in the schema"
	assert_contains "$output" "/nodes/0/nics/0/mtu is no int"
}

@test "a misspelt fact does not compile, nor does 0 for an absent one" {
	compiles 'mori_fact_int(nic, NIC_MTU, -1)'
	run compiles 'mori_fact_int(nic, NIC_MUT, -1)'
	assert_status 1
	run compiles 'mori_fact_int(nic, NIC_MTU, 0)'
	assert_status 1
	assert_contains "$output" "an absent fact is not 0"
}
