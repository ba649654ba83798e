#!/usr/bin/env bats
# The HTML report's inventory and cabling map, as an HTML parser reads them.
# shellcheck disable=SC2154,SC2016 # bats sets output; jq has variables of its own
load diagnose

setup_file() {
	machine mlx5 mgmt
	diagnose --save "$BATS_FILE_TMPDIR/node.json"
}

setup() { cd "$BATS_TEST_TMPDIR" || return; }

# usage: page NODES JQ_EDIT [OPTION...] -- writes page.html; $output has its text, a row to a line
page() {
	jq -c -L "$BATS_TEST_DIRNAME" 'include "reports";
		def swap(n): .nodes[n - 1].nics |= (.[2].lldp as $two | .[2].lldp = .[3].lldp | .[3].lldp = $two);
		.nodes[0] |= with_optics | fleet('"$1) | $2" "$BATS_FILE_TMPDIR/node.json" >fleet.json
	run "$MORI" check --from fleet.json --only "$NODE_RULES,fabric.cabling" -o page.html "${@:3}"
	run -0 "$BATS_TEST_DIRNAME/page_text.py" page.html
}

@test "the inventory folds what is alike, names what is not, and has each node's devices" {
	page 4 '.nodes[2].gpus[5] += {vbios: "113-OLD", partitioning: "CPX"} | .nodes[1].nics[6].firmware = "28.1.1"
		| .nodes[3].nics[1].links[0].module = {unread: "not root"} | .nodes[0] |= with_speeds'
	assert_contains "$output" $'|0|0000:05:00.0|4210|55|56|47.5 to 49|-\n|1|0000:25:00.0|-|-|-|-|python3 uses it'
	grep -E '^\|1\|gpu3 0000:a5:00.0\|.*\|192\|113-OLD\|CPX, NPS1$' <<<"$output"
	grep -E '^\|31\|gpu\[1-2,4\]; gpu3 \(7 of 8\)\|.*\|113-M3000100-102\|SPX, NPS1$' <<<"$output"
	grep -E '^\|1\|gpu2 mlx5_6\|.*\|28.1.1\|mlx5_core .*\|ACTIVE\|400\|RS\|Acme DR4-400, optical$' <<<"$output"
	grep -E '^\|1\|gpu4 mlx5_1\|.*\|RS\|-$' <<<"$output"
	assert_contains "$output" '|5|0000:a5:00.0|692251001125-2|113-OLD|CPX, NPS1|'
	grep -E '^\|mlx5_6\|fabric\|.*\|10.22.0.2\|.*\|28.1.1\|.*\|pod0-leaf6 swp2$' <<<"$output"
}

@test "the cabling map has each rail's switch and port, and marks a swapped pair" {
	page 4 'swap(3) | del(.nodes[3].nics[7].lldp)'
	assert_contains "$output" '|gpu3|pod0-leaf0 swp3|pod0-leaf1 swp3|pod0-leaf3 swp3 warn|pod0-leaf2 swp3 warn|pod0-leaf4 swp3|'
	grep -E '^\|gpu4\|pod0-leaf0 swp4\|.*\|pod0-leaf6 swp4\|-$' <<<"$output"
	page 1 'del(.nodes[].nics[].lldp)'
	assert_contains "$output" "No NIC's switch is known"
}

@test "text from nodes, modules and switches stays text" {
	page 2 '"<img src=x>\"&amp;" as $text | .nodes[0] |= (.name = $text | .software.rocm = $text
		| .gpus[0] += {serial: $text, vbios: $text} | .nics[0] += {firmware: $text, driver_version: $text}
		| .nics[0].links[0].module += {part: $text, serial: $text} | .nics[0].lldp[0] += {switch: $text, port: $text})'
	assert_contains "$output" '|0|0000:05:00.0|<img src=x>"&amp;|<img src=x>"&amp;|'
	assert_contains "$output" '|<img src=x>"&amp;|_img src=x___amp_ _img src=x___amp_'
}

@test "a fleet's page is small, though each NIC has a fault and a firmware of its own, and shows the worst node" {
	nodes=$([[ ${MORI_TEST_FULL:-} ]] && echo 1000 || echo 96)
	page "$nodes" 'swap(70) | .nodes[90].gpus[3].readings.ras.uncorrectable = 1 | .nodes |= [to_entries[] | .key as $n
		| .value | .nics[] |= (.firmware += "-\($n)" | .links[0].module.temperature.values = [75.1 + $n % 40 / 10])]'
	(($(stat -c %s page.html) < 500000))
	assert_contains "$output" '|gpu[1-32]|pod0-leaf0 swp[1-32]|'
	assert_contains "$output" '|gpu70|pod2-leaf0 swp6|pod2-leaf1 swp6|pod2-leaf3 swp6 warn|'
	assert_contains "$output" '|3|0000:65:00.0|692251001123-90|'
	assert_contains "$output" "Not shown: $((nodes - 64)) more nodes"
	assert_contains "$output" "Not shown: $((nodes - 32)) more kinds"
	[[ $(grep -c '^|warn|nic.module_heat|' <<<"$output") == 25 ]]
	grep -E '^\|warn\|nic.module_heat\|gpu\[.*: [0-9]+ more findings' <<<"$output"
}
