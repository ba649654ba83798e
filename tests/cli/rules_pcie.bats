#!/usr/bin/env bats
# shellcheck disable=SC2154 # bats sets output
load diagnose

CONTROL=0x48 ABILITIES_2=0x64 ACS=0x14e

@test "pcie.present: a device that reads all ones has fallen off" {
	machine mlx5
	diagnose
	quiet pcie.present
	poke "$(gpu_pci 2)" 0 0xffff
	poke "$(pci_parent "$(nic_pci mlx5_5)")" 0 0xffff
	diagnose
	fires pcie.present fail "$(gpu_pci 2)" "ends every job"
	fires pcie.present fail mlx5_5 "the bridge $(pci_parent "$(nic_pci mlx5_5)")"
}

@test "pcie.link: a NIC's link below its port fails, and a GPU's warns" {
	machine bnxt
	diagnose
	quiet pcie.link
	pci_link "$(nic_pci bnxt_re2)" 4 16
	pci_link "$(gpu_pci 6)" 5 8
	diagnose
	fires pcie.link fail bnxt_re2 "16 GT/s x16, and could at 32 GT/s x16: 252 Gb/s for a port of 400"
	fires pcie.link warn "$(gpu_pci 6)" "x8"
	assert_alarms "pcie.link:$(gpu_pci 6)" pcie.link:bnxt_re2
	pci_link "$(gpu_pci 6)" 1 1
	diagnose
	fires pcie.link fail "$(gpu_pci 6)" "2.5 GT/s x1"
}

@test "pcie.link: every link of the path counts, and a shared one names its switch" {
	machine ionic
	card=$(pci_parent "$(nic_pci ionic_1)" 2)
	switch=$(pci_parent "$(gpu_pci 4)" 4)
	pci_link "$card" 5 4
	pci_link "$switch" 3 16
	diagnose
	fires pcie.link fail ionic_1 "above the bridge $card"
	assert_alarms "pcie.link:$switch" "pcie.link:$(gpu_pci 4)" pcie.link:ionic_1 pcie.link:ionic_4
	causes() { assert_json '[.findings[] | select(.status == "fail" and .cause == null).device] | sort | join(" ")' "$*"; }
	causes "$switch" ionic_1
	run "$MORI" check --root "$NODE" --only pcie.link
	[[ $(grep -cE '^ +[0-9]\. ' <<<"$output") == 2 ]]
	# A card's own fault does not hide behind its switch's.
	pci_link "$(nic_pci ionic_4)" 5 4
	diagnose
	causes "$switch" ionic_1 ionic_4
}

@test "pcie.link: a slot too slow for the port warns, and an unread link is unknown" {
	machine mlx5
	slot=$(pci_parent "$(nic_pci mlx5_0)")
	put "$(pci_path "$slot")/max_link_width" 8
	pci_link "$slot" 5 8
	pci_link "$(nic_pci mlx5_0)" 5 8
	rm "$(pci_path "$(nic_pci mlx5_1)")"/{.,..}/current_link_speed
	diagnose
	fires pcie.link warn mlx5_0 "faster slot"
	fires pcie.link unknown mlx5_1
}

@test "pcie.errors: AER totals are judged on devices and bridges" {
	machine mlx5
	put "$(pci_path "$(gpu_pci 0)")/aer_dev_correctable" 'RxErr 2' 'TOTAL_ERR_COR 2'
	diagnose
	quiet pcie.errors
	bridge=$(pci_parent "$(gpu_pci 1)" 3)
	put "$(pci_path "$bridge")/aer_dev_correctable" 'BadTLP 4000' 'TOTAL_ERR_COR 4000'
	put "$(pci_path "$(nic_pci mlx5_3)")/aer_dev_fatal" 'DLP 1' 'TOTAL_ERR_FATAL 1'
	diagnose
	fires pcie.errors warn "$bridge" "4000 corrected"
	fires pcie.errors warn mlx5_3 "1 fatal"
	assert_status 0
}

@test "pcie.acs: only redirect bits between a GPU and its NIC count" {
	machine ionic
	poke "$(pci_parent "$(gpu_pci 0)" 3)" $ACS 0x01 # source validation alone
	poke "$(pci_parent "$(gpu_pci 1)" 5)" $ACS 0x1d # the root port, above their switch
	diagnose
	quiet pcie.acs
	gpu_side=$(pci_parent "$(gpu_pci 5)" 3)
	nic_side=$(pci_parent "$(nic_pci ionic_7)" 3)
	poke "$gpu_side" $ACS 0x1d
	poke "$nic_side" $ACS 0x08
	diagnose
	fires pcie.acs warn "$gpu_side" "sudo setpci -s $gpu_side ECAP_ACS+6.w=0000"
	assert_alarms "pcie.acs:$gpu_side" "pcie.acs:$nic_side"
}

@test "without root, configuration space is unknown and never a pass" {
	machine ionic non-root
	diagnose
	assert_json '[.findings[] | select(.rule | test("pcie.(acs|payload|read_request|ordering|atomics)"))
		| .status] | unique' '["unknown"]'
	run "$MORI" diagnose --root "$NODE"
	assert_status 0
	assert_contains "$output" "root would add"
	assert_contains "${output#*root would add}" "pcie.acs"
	diagnose --require pcie.acs
	assert_status 2
}

@test "a list of capabilities that loops ends" {
	machine mlx5
	poke "$(nic_pci mlx5_0)" 0x40 0x4005
	poke "$(nic_pci mlx5_0)" 0x102 0x1002
	diagnose
	fires pcie.payload unknown
}

@test "pcie.iommu: a translating IOMMU warns, and none does not" {
	machine mlx5
	rm "$(pci_path "$(gpu_pci 0)")/iommu_group"
	diagnose
	quiet pcie.iommu
	put "$(pci_path "$(nic_pci mlx5_7)")/iommu_group/type" DMA-FQ
	diagnose
	fires pcie.iommu warn mlx5_7 "something overrides it"
	put proc/cmdline ro
	diagnose
	fires pcie.iommu warn mlx5_7 "add iommu=pt"
}

@test "pcie.payload: too small for the path, or too large for a bridge" {
	machine mlx5
	diagnose
	quiet pcie.payload
	poke "$(nic_pci mlx5_1)" $CONTROL 0x5010
	poke "$(pci_parent "$(gpu_pci 2)")" $CONTROL 0x5030
	diagnose
	fires pcie.payload warn mlx5_1 "128 bytes, and its path could take 512"
	fires pcie.payload warn "$(gpu_pci 2)" "takes only 256"
	refute_contains "$output" pcie_bus_safe
	put proc/cmdline 'iommu=pt pci=realloc=off,pcie_bus_safe'
	diagnose
	fires pcie.payload warn mlx5_1 "take pci=pcie_bus_safe off"
}

@test "pcie.payload: another device on the root port sets the limit" {
	machine mlx5 storage
	other=$(nic_pci bnxt_re0)
	# usage: limit N -- that device takes 128 << N bytes at most, and its whole tree is set so
	limit() {
		poke "$other" 0x44 "$1"
		for path in "$NODE"/sys/bus/pci/devices/0000:0*; do poke "${path##*/}" $CONTROL $((0x5010 | $1 << 5)); done
	}
	limit 1
	diagnose
	quiet pcie.payload
	judge_edited 'del(.pci[].payload_limit)'
	fires pcie.payload unknown mlx5_0
	limit 0
	diagnose
	fires pcie.payload warn mlx5_0 "move $other"
}

@test "pcie.read_request and pcie.ordering: a NIC's Device Control" {
	machine bnxt
	diagnose
	quiet pcie.read_request
	quiet pcie.ordering
	poke "$(nic_pci bnxt_re1)" $CONTROL 0x2050
	poke "$(nic_pci bnxt_re2)" $CONTROL 0x5040
	diagnose
	fires pcie.read_request warn bnxt_re1 "512 bytes"
	fires pcie.ordering warn bnxt_re2
	assert_alarms pcie.ordering:bnxt_re2 pcie.read_request:bnxt_re1
	put proc/cmdline 'iommu=pt pci=pcie_bus_perf'
	diagnose
	fires pcie.read_request warn bnxt_re1 "take pci=pcie_bus_perf off"
}

@test "pcie.atomics: a bridge that does not route them" {
	machine mlx5
	diagnose
	quiet pcie.atomics
	poke "$(pci_parent "$(gpu_pci 3)" 4)" $ABILITIES_2 0
	diagnose
	fires pcie.atomics warn "$(gpu_pci 3)" "does not route"
	fires pcie.atomics info mlx5_3
}
