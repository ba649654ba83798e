# Adds to a node's facts what only netlink can tell: healthy links, with optics and FEC counts.
def with_optics: (.nics[] | select(.fabric)) |= (.counters += {fec_corrected_bits: 9e12, fec_uncorrectable_blocks: 4321}
	| .links[] += {top_gbps: 400, lanes: 4, fec: "RS", module: {
		medium: "optical", vendor: "Acme", part: "DR4-400", serial: "M\(.pci)", gbps: 400,
		temperature: {values: [47.5], high_alarm: 80, low_alarm: -10, high_warning: 75, low_warning: -5},
		rx_power: {values: [0, 1, 1, -3.01], high_alarm: 6.5, low_alarm: -10, high_warning: 4.5, low_warning: -6.9},
		tx_power: {values: [1, 2, 1, 1], high_alarm: 7, low_alarm: -5.9, high_warning: 5, low_warning: -2.9}}});

# And what only a GPU can: GPU 1 was busy, and the others were measured.
def with_speeds: [.gpus[].pci] as $all | .gpu_speed.gpus = [$all[] | . as $pci | {pci: ., model: "MI300X"}
	+ if . == $all[1] then {busy: "python3 uses it"} else {memory: 4210.5, to_host: 55, from_host: 56,
		peers: ($all - [$pci, $all[1]] | map({(.): (if . == $all[7] then 47.5 else 49 end)}) | add)} end];

# A snapshot of one node becomes one of $count, each with its own names, serials and addresses, and
# 32 to a pod of eight leaves.
def fleet($count): .nodes[0] as $node | .nodes = [range($count) as $n | $node
	| .name = "gpu\($n + 1)" | .hostname = .name | .id = .name
	| .gpus |= map(.serial += "-\($n)")
	| .nics |= [sort_by(.fabric | not) | to_entries[] | .key as $rail | .value | .guid += "\($n)"
		| (.gid, .addresses[]?).address |= "10.\(16 + $rail).\($n / 250 | floor).\($n % 250 + 1)"
		| if .fabric | not then . else .lldp = [{netdev, chassis: "c\($n / 32 | floor)-\($rail)", switch: "pod\($n / 32 | floor)-leaf\($rail)",
			port: "swp\($n % 32 + 1)"}] end]];
