#!/usr/bin/env bats
# Fixes that point at a cable, an optic or a switch port name the switch and the port.
# shellcheck disable=SC2016 # the variables are jq's
load cabling

@test "on each vendor, the fix for a link names its switch port, and other fixes do not" {
	only_in_full
	for prefix in ionic_ bnxt_re mlx5_; do
		machine "${prefix%_*}"
		lldpd_knows
		put "sys/class/net/$(nic_netdev "${prefix}2")/speed" 100000
		pci_link "$(nic_pci "${prefix}4")" 4 8
		diagnose
		fires nic.rate warn "${prefix}2" '; switch port: leaf2 Ethernet1/7'
		assert_json '[.findings[] | select(.fix // "" | contains("leaf")).rule]' '["nic.rate"]'
	done
}

@test "a link that is down has the switch port that it had in the baseline" {
	machine ionic
	lldpd_knows
	diagnose --save "$BATS_TEST_TMPDIR/before.json"
	lldpd_knows 'del(.[5])'
	put "$(nic_path ionic_5)/ports/1/state" '1: DOWN'
	diagnose --baseline "$BATS_TEST_TMPDIR/before.json"
	fires nic.port fail ionic_5 '; switch port: leaf5 Ethernet1/7 in the baseline'
}

@test "several NICs keep one fix, with a list of their ports, and a dead node has all of its own" {
	cluster 5 3 '"leaf\($r)"' 'select(any($a, $b; .n == 4 or (.r == 1 and .n < 2))) | dead'
	fires fabric.reach fail n1/nic1 '; switch port: leaf1 swp1'
	fires fabric.reach fail '' 'switch ports; switch port: leaf0 swp4, leaf1 swp4, leaf2 swp4'
	judge_cluster .
	[[ $(grep -c 'fix  check its cable' <<<"$output") == 1 ]]
	assert_contains "$output" 'fix  switch ports: n0 nic1 on leaf1 swp0; n1 nic1 on leaf1 swp1'
}

@test "a switch's name does nothing in a shell or a page, also from a snapshot" {
	cluster 3 2 '"x\u0027; touch hit; $(touch hit) <img src=x>\($r)"' 'select($a == {n: 0, r: 0}) | dead'
	fires fabric.reach fail n0/nic0 '; switch port: x__ touch hit_ __touch hit_ _img src=x_0 swp0'
}
