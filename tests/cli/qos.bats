#!/usr/bin/env bats
# Steps 2 and 3 on described machines. mlx5's QoS is only in netlink, so tests/lab/dcb.bats has it.
# shellcheck disable=SC2154 # bats sets stderr
load ../vendors

@test "healthy machines pass, whatever their devices are called, and check changes nothing" {
	for machine in ionic 'ionic renamed' 'bnxt renamed=site' 'bnxt inbox' 'bnxt bond'; do
		# shellcheck disable=SC2086
		describe $machine mgmt
		before=$(tool_state)
		judge --strict
		assert_status 0
		assert_statuses qos.class pass=8
		assert_statuses dcqcn.enabled pass=8
		assert_json '.env | del(.NCCL_IB_HCA)' '{"MORI_RDMA_SL":"3","MORI_RDMA_TC":"104","NCCL_IB_TC":"104"}'
		[[ $(tool_state) == "$before" ]]
		run ! grep -E 'update| set|mlxconfig' "$NODE/tools/calls.log"
	done
}

@test "an unconfigured machine of each vendor fails on every NIC, and exports nothing" {
	for vendor in ionic bnxt mlx5; do
		describe $vendor unconfigured
		judge
		assert_status 1
		assert_statuses dcqcn.enabled fail=8
		[[ $vendor == mlx5 ]] || assert_statuses qos.pfc fail=8
		assert_json .env '{}'
	done
}

@test "a vanished NIC does not shift the blame to another card" {
	describe ionic vanished=3
	card ionic_4 '.no_drop = []'
	judge
	assert_blamed node1/ionic_4
	assert_statuses qos.pfc fail=1 pass=6
}

@test "ionic: each fault is found on its own card" {
	describe ionic
	card ionic_1 '.classification = "PCP"'
	card ionic_2 '.pause = "LINK"'
	card ionic_3 '.tx = "disabled"'
	card ionic_4 '.dscp[26] = 0'
	card ionic_5 '.scheduling."0" = [100, 0] | .scheduling."3" = [0, 0]'
	card ionic_6 "$AMD_RECIPE"
	card ionic_7 '.dcqcn."1" = null'
	judge
	assert_status 1
	assert_finding qos.trust fail ionic_1
	assert_finding qos.pfc fail ionic_2 "link-level pause"
	assert_finding qos.pfc fail ionic_3 "send and obey"
	assert_finding qos.class fail ionic_4 "no DSCP leads to the lossless priority 3"
	assert_finding qos.share fail ionic_5 "0% of the link"
	assert_finding qos.class fail ionic_6 "DSCP 24 on priority 3, where the node's is DSCP 26"
	assert_finding dcqcn.cnp fail ionic_6 "DSCP 46, where the node's other NICs use 48"
	assert_finding dcqcn.enabled fail ionic_7
	assert_blamed node1/ionic_{1..7}
}

@test "ionic: what is risky but works is a warning" {
	describe ionic
	card ionic_1 '.scheduling."0" = [90, 0] | .scheduling."3" = [10, 0]'
	card ionic_2 '.scheduling."3" = [90, 100]'
	card ionic_3 '.ack_dscp = [26]'
	card ionic_4 '.dscp[48] = 3'
	put "$(nic_path ionic_5)/dcqcn/match_default" 0
	judge
	assert_status 0
	assert_finding qos.share warn ionic_1 "only 10%"
	assert_finding qos.share warn ionic_2 "limited to 100 Gb/s"
	assert_finding qos.class warn ionic_3 "acknowledgements"
	assert_finding dcqcn.cnp warn ionic_4 "behind the traffic"
	assert_finding dcqcn.enabled warn ionic_5 "no profile sudo mori setup"
}

@test "ionic: the DCQCN profile that counts is the one that queue pairs get" {
	describe ionic
	put "$(nic_path ionic_6)/dcqcn/match_default" 2
	put "$(nic_path ionic_7)/dcqcn/match_default" 2
	card ionic_6 '.dcqcn = {"1": null, "2": .dcqcn."1"}'
	judge
	assert_blamed node1/ionic_7
	assert_finding dcqcn.enabled fail ionic_7 "off in profile 2"
}

@test "the class is the site's own: DSCP 24, priority 0, or the larger of two" {
	describe ionic
	forget_class
	all_cards "$AMD_RECIPE"
	judge
	assert_json '.env | del(.NCCL_IB_HCA)' '{"MORI_RDMA_SL":"3","MORI_RDMA_TC":"96","NCCL_IB_TC":"96"}'
	all_cards '.dscp = [range(64) | 1] | .dscp[10] = 0 | .no_drop = [0]
		| .scheduling = {"0": [90, 0], "1": [10, 0]}'
	judge
	assert_status 0
	assert_json '.env | [.MORI_RDMA_SL, .MORI_RDMA_TC]' '["0","40"]'
	all_cards '.dscp[40] = 5 | .no_drop = [0, 5] | .scheduling = {"0": [9, 0], "1": [1, 0], "5": [90, 0]}'
	judge
	assert_json '.env | [.MORI_RDMA_SL, .MORI_RDMA_TC]' '["5","160"]'
}

@test "a variable that puts the job on a lossy priority fails, and an unset one warns" {
	describe ionic
	MORI_RDMA_TC=26 judge
	assert_finding qos.env fail "" "that is the DSCP, and a TC is 4 times its DSCP"
	MORI_RDMA_TC=96 judge
	assert_status 1
	assert_finding qos.env fail "" "MORI_RDMA_TC=96 puts the job on the lossy priority 0"
	assert_json .env.MORI_RDMA_TC 104
	MORI_IO_TC=0 judge
	assert_finding qos.env fail "" "export MORI_IO_SL=3 MORI_IO_TC=104"
	assert_json .env.MORI_IO_TC 104
	MORI_RDMA_TC=fast judge
	assert_finding qos.env fail "" "not a number from 0 to 255"
	NCCL_IB_TC=160 judge
	assert_finding qos.env warn "" "puts RCCL on the lossy"
	MORI_RDMA_SL=5 judge
	assert_finding qos.env warn "" "MORI_RDMA_SL is 5"

	forget_class
	MORI_RDMA_TC=106 judge
	assert_finding qos.env pass
	NCCL_IB_TC=106 judge
	assert_finding qos.env pass "" "a job would use TC 106"
	judge
	assert_status 0
	assert_finding qos.env warn "" "export MORI_RDMA_SL=3 MORI_RDMA_TC=104"
}

@test "a node that departs from the profile's class fails" {
	describe ionic
	put etc/mori/mori.conf ROCE_DSCP=24
	judge
	assert_statuses qos.profile fail=8
	put etc/mori/mori.conf IONIC_ROCE_BW=80 CNP_DSCP=46
	judge
	assert_statuses qos.profile warn=8
	assert_statuses dcqcn.cnp warn=8
}

@test "bnxt: each fault is found on its own card, and both modes are DCQCN" {
	describe bnxt
	put "$(bnxt_cc bnxt_re0)/cc_mode" 0x0
	card bnxt_re1 '.pfc = []'
	card bnxt_re2 '.app += [[0, 5, 26]]'
	put "$(bnxt_cc bnxt_re3)/ecn_enable" 0x0
	put "$(bnxt_cc bnxt_re4)/ecn_marking" 0x0
	put "$(bnxt_cc bnxt_re5)/roce_dscp" 0x26
	put "$(bnxt_cc bnxt_re6)/cnp_dscp" 0x2e
	put "$(bnxt_cc bnxt_re7)/roce_prio" 0x5
	put sys/kernel/debug/bnxt_re/bnxt_re7/info $'\tfw_service_prof_type_sup : 0'
	judge
	assert_finding qos.pfc fail bnxt_re1
	assert_finding qos.class fail bnxt_re2 "two priorities"
	assert_finding dcqcn.enabled fail bnxt_re3
	assert_finding dcqcn.enabled fail bnxt_re4
	assert_finding dcqcn.class fail bnxt_re5 "DSCP 38"
	assert_finding dcqcn.cnp fail bnxt_re6
	assert_finding dcqcn.class fail bnxt_re7 "priority 5"
	assert_blamed node1/bnxt_re{1..7}
}

@test "bnxt: the kernel's own driver is read in debugfs, where it has that" {
	describe bnxt inbox
	put "sys/kernel/debug/bnxt_re/$(nic_pci bnxt_re7)/cc_config/enable_cc" 0
	rm -r "$NODE/sys/kernel/debug/bnxt_re/$(nic_pci bnxt_re6)/cc_config"
	judge
	assert_blamed node1/bnxt_re7
	assert_finding dcqcn.enabled unknown bnxt_re6 "turns it on by itself"
}

@test "bnxt: an older niccli is asked in its own syntax" {
	describe bnxt
	tool_fault fail match=--show
	judge
	assert_statuses qos.class pass=8
	[[ $(grep -c get_qos "$NODE/tools/calls.log") == 8 ]]
	tool_fault fail match=get_qos
	judge --devices bnxt_re0
	assert_statuses qos.class pass=1
}

@test "bnxt: Broadcom's even split is a note beside AMD's 90%, and rdma_cm's defaults are judged" {
	describe bnxt
	card bnxt_re1 '.weights = [50, 50, 0]'
	put sys/kernel/config/rdma_cm/bnxt_re2/ports/1/default_roce_tos 0
	put sys/kernel/config/rdma_cm/bnxt_re3/ports/1/default_roce_mode 'IB/RoCE v1'
	put sys/kernel/config/rdma_cm/bnxt_re4/ports/1/default_roce_tos 106
	judge
	assert_status 0
	assert_finding qos.share info bnxt_re1 "AMD advises 90%"
	assert_statuses qos.share info=1 pass=7
	assert_finding qos.rdma_cm warn bnxt_re2 "ToS 0, on the lossy priority 0"
	assert_finding qos.rdma_cm warn bnxt_re3 "RoCE v1"
	assert_statuses qos.rdma_cm pass=6 warn=2
}

@test "ionic: a VF whose queue pairs get no DCQCN profile warns" {
	describe ionic pod
	put "$(nic_path ionic_8)/dcqcn/match_default" 0
	judge
	assert_finding dcqcn.enabled warn ionic_8 "ionic_8/dcqcn/match_default"
	assert_finding dcqcn.enabled unknown ionic_9
}

@test "mlx5: ecn/ is read for the RoCE priority, on both members of a bond, without a tool" {
	describe mlx5 bond
	second=$(basename "$(find "$NODE/sys/class/net/bond7/" -name 'lower_*' | sort | tail -n 1)")
	put "sys/class/net/${second#lower_}/ecn/roce_np/enable/3" 0
	put "$(mlx5_ecn mlx5_bond_1)/roce_rp/enable/3" 0
	put "$(mlx5_ecn mlx5_bond_2)/roce_rp/enable/5" 0
	put "$(mlx5_ecn mlx5_bond_3)/roce_np/cnp_dscp" 46
	put "$(mlx5_ecn mlx5_bond_4)/roce_rp/enable/3" maybe
	judge
	assert_blamed node1/mlx5_bond_{1,3,7}
	assert_finding dcqcn.enabled unknown mlx5_bond_4
	assert_finding qos.pfc unknown mlx5_bond_0 "--live"
	[[ ! -s $NODE/tools/calls.log ]]
}

@test "mlx5: without ecn/, firmware's current value counts, for the right port and priority" {
	describe mlx5 inbox bond
	card mlx5_bond_4 '.nv.ROCE_CC_PRIO_MASK_P1 = ["255", "0", "255"]'
	card mlx5_bond_5 '.nv.ROCE_CC_PRIO_MASK_P1 = ["255", "255", "0"]'
	card mlx5_bond_6 '.nv.ROCE_CC_PRIO_MASK_P1 = ["255", "8", "8"]'
	card mlx5_bond_7 '.nv.ROCE_CC_PRIO_MASK_P2 = ["255", "1", "1"]'
	judge
	assert_blamed node1/mlx5_bond_{4,7}
	assert_finding dcqcn.enabled fail mlx5_bond_4 "on only from the next boot"
	assert_finding dcqcn.enabled warn mlx5_bond_5 "off from the next boot"
	assert_finding dcqcn.enabled pass mlx5_bond_6
	run ! grep -v ' q ROCE_CC_PRIO_MASK_P[12] ' "$NODE/tools/calls.log"

	card mlx5_bond_7 'del(.nv.CNP_802P_PRIO_P2)'
	judge --devices mlx5_bond_7
	assert_finding dcqcn.enabled fail mlx5_bond_7
}

@test "native InfiniBand skips both steps, and runs no tool" {
	describe mlx5 infiniband
	judge --require qos,dcqcn
	assert_status 0
	assert_json '[.findings[] | select(.rule | test("^(qos|dcqcn)")) | .status] | unique' '["skip"]'
	[[ ! -s $NODE/tools/calls.log ]]
}

@test "a pod's VFs say what they cannot see, and take the class from the environment" {
	for vendor in ionic bnxt mlx5; do
		describe $vendor pod
		MORI_RDMA_SL=5 MORI_RDMA_TC=160 judge
		assert_status 0
		assert_statuses qos.pfc unknown=2
		assert_finding dcqcn.enabled unknown "" "virtual function"
		assert_json '.env | del(.NCCL_IB_HCA)' '{"MORI_RDMA_SL":"5","MORI_RDMA_TC":"160","NCCL_IB_TC":"160"}'
	done
}

@test "a missing tool or privilege is unknown, says how to get it, and --require exits 2" {
	describe ionic
	rm "$NODE/tools/nicctl"
	judge
	assert_status 0
	assert_finding qos.pfc unknown ionic_0 "install nicctl"
	judge --require 'dcqcn.*'
	assert_status 2
	describe bnxt non-root
	judge
	assert_finding dcqcn.enabled unknown bnxt_re0 "run this as root"
}

@test "a tool that fails, lies or prints garbage gives unknown, never a pass" {
	for machine in ionic bnxt 'mlx5 inbox'; do
		# shellcheck disable=SC2086
		describe $machine
		rule=qos.pfc
		[[ $machine != mlx5* ]] || rule=dcqcn.enabled
		for fault in fail lie garbage; do
			tool_fault
			tool_fault $fault
			judge
			assert_statuses $rule unknown=8
			refute_contains "$output" '\u001B'
		done
	done
}

@test "a card that nicctl leaves out is unknown, and the rest are judged" {
	describe ionic
	jq -c 'del(.nicctl[7])' "$NODE/tools/state.json" >"$NODE/state" && mv "$NODE/state" "$NODE/tools/state.json"
	judge
	assert_statuses qos.pfc pass=7 unknown=1
	assert_finding qos.pfc unknown ionic_7 "leaves its card out"
}

@test "a tool that hangs is stopped at the deadline" {
	describe ionic
	printf '#!/bin/sh\necho $$ >>"%s"\nexec sleep 600\n' "$NODE/pids" >"$NODE/tools/nicctl"
	MORI_TOOL_TIMEOUT=1 judge
	assert_finding qos.pfc unknown ionic_0 "nicctl did not answer within 1 s"
	while read -r pid; do run ! kill -0 "$pid"; done <"$NODE/pids"
}

@test "the tools run at the same time: each of eight calls waits for all the others" {
	describe bnxt
	mkdir "$NODE/tools/real" "$NODE/started"
	mv "$NODE"/tools/{niccli,state.json,calls.log} "$NODE/tools/real"
	cat >"$NODE/tools/niccli" <<-END
		#!/bin/sh
		touch "$NODE/started/\$\$"
		until [ \$(ls "$NODE/started" | wc -l) -ge 8 ]; do sleep 0.05; done
		exec "$NODE/tools/real/niccli" "\$@"
	END
	chmod +x "$NODE/tools/niccli"
	judge
	assert_statuses qos.pfc pass=8
}
