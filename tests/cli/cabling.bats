#!/usr/bin/env bats
# Wrong cables and bad leaves, on made-up clusters.
# shellcheck disable=SC2016 # the variables are jq's
load cabling

BY_RAIL='"leaf\($r)"'
PODS='"pod\($n / 3 | floor)-\($r)"'
RACKS='"tor\($n / 2 | floor)"'

# usage: swapped NODES_CONDITION SWITCHES -- those nodes have rails 2 and 3 the other way round
swapped() { echo '(if ('"$1"') and ($r | IN(2, 3)) then 5 - $r else $r end) as $r | '"$2"; }

assert_cabling() {
	assert_json '[.findings[] | select(.rule == "fabric.cabling").status] | unique | join(" ")' "$*"
}

@test "sound designs raise no alarm" {
	while IFS='~' read -r nodes statuses switches; do
		echo "$nodes nodes: $switches"
		cluster "$nodes" 8 "$switches"
		assert_causes
		assert_cabling "$statuses"
	done <<-END
		2~pass~$BY_RAIL
		7~pass skip~$PODS
		5~pass skip~$RACKS
		4~skip~"tor\(\$n)"
		4~pass~"core"
		4~pass~"leaf\(\$r % 2)"
		4~pass~"sonic#\(\$r)"
		8~pass~"leaf\(\$r)-\(if \$r < 4 then \$n % 2 else \$n / 4 | floor end)"
		4~pass~["a\(\$r)", "b\(\$r)"] | if \$n == 1 then reverse[] else .[] end
		6~pass skip~(if \$n > 0 and \$r == 0 then null else "a" end), "b"
		6~pass skip~if \$n > 0 and \$r == 3 then null else "tor" end
		5~pass unknown~if \$n == 0 and \$r == 3 then "tor2" else $RACKS end
		8~unknown~"leaf\((\$n + \$r) % 8)"
		6~pass unknown~"leaf\((6 * \$r + \$n) / 16 | floor)"
		6~pass unknown~if \$n == \$r and \$n < 3 then "spare" else $BY_RAIL end
	END
}

@test "a swapped pair of cables is named, with the leaf that each belongs on" {
	cluster 3 8 "$(swapped '$n == 0' "$BY_RAIL")"
	assert_status 0
	assert_causes nic:n0/nic2 nic:n0/nic3
	fires fabric.cabling warn n0/nic2 'it is rail 2, and is cabled to leaf3, the leaf of rail 3'
	fires fabric.cabling warn n0/nic2 'on n1 that is leaf2'
	assert_json '[.findings[] | select(.rule == "fabric.cabling" and .status == "pass").node]' '["n1","n2"]'
}

@test "so it is in pods, on several nodes alike, with two rails to a leaf, and on a bond's member" {
	only_in_full
	cluster 9 8 "$(swapped '$n == 4' "$PODS")"
	assert_causes nic:n4/nic{2,3}
	cluster 9 8 'if $n == 4 and $r == 1 then "pod2-6" else '"$PODS"' end'
	assert_causes nic:n4/nic1
	cluster 5 8 "$(swapped '$n > 2' "$BY_RAIL")"
	assert_causes nic:n{3,4}/nic{2,3}
	cluster 4 8 "$(swapped '$n == 1' '"leaf\($r % 2)"')"
	fires fabric.cabling warn n1/nic2 'the leaf of rail 1,3,5,7'
	assert_causes nic:n1/nic{2,3}
	cluster 4 8 '"a\($r)", ('"$(swapped '$n == 1' '"b\($r)"')"')'
	assert_causes nic:n1/nic{2,3}
	fires fabric.cabling warn n1/nic2 'on n0 that is a2 and b2'
}

@test "two nodes that disagree are a tie, and neither is blamed alone" {
	cluster 2 8 "$(swapped '$n == 1' "$BY_RAIL")"
	assert_causes either-end:n{0,1}/nic{2,3}
	fires fabric.cabling warn n0/nic2 'leaf2 here and to leaf3 on n1'
	cluster 2 8 '"leaf\(if $n == 1 then 7 - $r else $r end)"'
	assert_cabling unknown
}

@test "a node that lost a NIC, or has no LLDP, is not checked and does not vote" {
	cluster 4 8 "$BY_RAIL"
	judge_cluster 'del(.nodes[0].nics[1], .nodes[1].nics[].lldp)' --json
	assert_causes
	fires fabric.cabling skip '' 'another number of fabric NICs'
	fires fabric.cabling skip '' 'add --lldp'
	assert_json '[.findings[] | select(.rule == "fabric.cabling" and .status == "pass").node]' '["n2","n3"]'
}

@test "a dead leaf is the one cause, its NICs follow from it, and other nodes stay healthy" {
	cluster 6 3 "$PODS" 'select(any($a, $b; .n > 2 and .r == 1)) | dead'
	assert_status 1
	assert_causes leaf:pod1-1
	fires fabric.reach fail '' 'check the log of switch pod1-1'
	assert_blamed n{3,4,5}/nic1
	assert_json '[.findings[] | select(.status == "fail") | [.culprit, .cause]] | unique' \
		'[["leaf",null],["leaf","fabric.reach"]]'
	assert_json .healthy '["n0","n1","n2"]'
	judge_cluster .
	assert_contains "$output" '1. FAIL switch pod1-1: nothing arrives'
	assert_contains "$output" 'so   n3, n4, n5 nic1: its paths go through switch pod1-1'
	judge_cluster 'del(.nodes[].nics[].lldp)' --json
	assert_causes nic:n{3,4,5}/nic1
}

@test "so is a leaf that is slow, drops large packets, is a whole rack's, or is one of a pair" {
	only_in_full
	cluster 2 3 "$BY_RAIL" 'select($a.r == 1 or $b.r == 1) | dead'
	assert_causes leaf:leaf1
	cluster 6 2 "$PODS" 'select($a.r == 1 and $b.r == 1 and $b.n > 2) | {figure: 100}'
	assert_causes leaf:pod1-1
	fires fabric.bandwidth fail '' 'bandwidth is 100 Gb/s'
	cluster 4 3 "$BY_RAIL" 'select($a.r == 1 or $b.r == 1) | {outcome: "size-limit", largest_size: 1024, figure: 0}'
	assert_causes leaf:leaf1
	fires fabric.mtu fail '' 'raise the MTU of the ports of switch leaf1'
	cluster 6 2 "$RACKS" 'select($b.n > 3) | dead'
	assert_causes leaf:tor2
	cluster 3 3 '"a\($r)", "b\($r)"' 'select($a.r == 1 or $b.r == 1) | dead'
	assert_causes 'leaf:a1 or b1'
}

@test "a leaf without uplinks is named, and one that all failing pairs share" {
	only_in_full
	for nodes in 2 4; do
		cluster $nodes 4 "$BY_RAIL" 'select(($a.r == 1) != ($b.r == 1)) | dead'
		assert_causes leaf:leaf1
		fires fabric.reach fail '' 'check the uplinks'
	done
	cluster 6 2 "$RACKS" 'select($a.n < 2 and $b.n > 1) | dead'
	assert_causes leaf:tor0
	cluster 9 2 "$PODS" 'select($a.r == 1 and $b.r == 1 and ([$a.n, $b.n] | IN([0, 3], [1, 6], [2, 7]))) | dead'
	assert_causes leaf:pod0-1
	assert_json '[.findings[] | select(.culprit == "pair").cause]' '["fabric.reach","fabric.reach","fabric.reach"]'
}

@test "no leaf is blamed for some of its NICs, dead nodes, a whole rail, or what two leaves share" {
	cluster 5 2 "$BY_RAIL" 'select(any($a, $b; .n < 2 and .r == 1)) | dead'
	assert_causes nic:n{0,1}/nic1
	cluster 6 2 "$PODS" 'select($b.n > 2) | dead'
	assert_causes node:n{3,4,5}
	cluster 6 3 "$PODS" 'select($a.r == 1 or $b.r == 1) | dead'
	assert_causes rail:n0
	cluster 4 3 '"core"' 'select($a.r == 1 or $b.r == 1) | dead'
	assert_causes rail:n0
	cluster 4 2 "$RACKS" 'select($a.n < 2 and $b.n > 1) | dead'
	assert_causes split:n{2,3}/nic{0,1}
	cluster 2 3 "$BY_RAIL" 'select($a.r != $b.r or $a.r == 1) | dead'
	assert_causes either-end:n{0,1}/nic1
	cluster 3 3 "$BY_RAIL" 'select($a.r == 1 or $b.r == 1) | {outcome: "corrupt"}'
	assert_causes rail:n0
}

@test "a leaf explains what is slow from GPU memory only if host memory is slow too" {
	only_in_full
	cluster 4 2 "$BY_RAIL" 'select($a.r == 1 and $b.r == 1) | {figure: 100}'
	twice='.mesh.probes |= (group_by([.from, .to | . / 2 | floor] | sort) | map(. + map(.gpu = true)) | add)'
	judge_cluster '.mesh.probes |= map(select(.rail)) | '"$twice" --json
	assert_causes leaf:leaf1
	assert_cause fabric.gpu_bandwidth fabric.bandwidth
	judge_cluster '.mesh.probes |= map(select(.rail)) | '"$twice"' | (.mesh.probes[] | select(.gpu | not)).figure = 390' --json
	assert_causes rail:n0
	fires fabric.gpu_bandwidth fail '' 'a GPUDirect fault'
}
