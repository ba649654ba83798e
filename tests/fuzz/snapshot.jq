# Small snapshots from a described machine's, one to a line.
def first_two: .nics |= .[:2] | .gpus |= .[:2] | .gpus[].xgmi |= .[:1]
	| .pci as $all | [(.nics[], .gpus[]).pci | recurse($all[.].parent // empty)] as $kept
	| .pci |= with_entries(select(.key | IN($kept[])));

def probe($from; $to): {$from, $to, outcome: "arrived", rail: ($from % 2 == $to % 2)}
	| (.kind = "bandwidth" | .figure = 380 | ., .gpu = true), (.kind = "latency" | .figure = 4);

def port: {name, address: .gid.address, subnet: .gid.subnet, rate_gbps: 400, allowed_gbps: 400,
	counters: {retransmits: 0, pause_sent: 1}, gpu: {pci: "0000:05:00.0", method: "dma-buf"},
	incast: {senders: 2, priority: 3, at_senders: {retransmits: 1}, at_target: {drops: 0}}};

def loaded($node): {
	gpu_speed: {gpus: [$node.gpus[] | {pci, model: "m", memory: 4200, memory_peak: 4300, to_host: 55,
		peers: {(.xgmi[0]): 20}}]},
	rccl: {team: 0, nodes: 2, ranks: [{rank: 0, network: "IB", open: {version: 22203}, connect: {},
		all_reduce: {bus_rate: 300}, all_to_all: {error: "e", hung: true}}]},
	soak: {start: 0, wanted: 60, seconds: 60, devices: [$node.nics[] | {name, partner: .name,
		partner_node: "node1", intervals: 59, rate: 380, celsius: 60,
		events: {broke: {first: 1, last: 5, amount: 2, detail: "d"}, drops: {first: 2, amount: 99}}}]}};

def cluster($count): .nodes[0] as $node | del(.unprobed) | .settings.incast = true
	| .nodes = [range($count) as $i | $node | del(.pci) | .name = "node\($i)" | .id = "\($i)"]
	| .nodes[0].exercise = {device: "gpu", nodes: 1,
		ranks: [{rank: 0, start: {}, ordering: {wrong: 1}}, {rank: 1, ended: "by a signal"}]}
	| .nodes[0] += loaded($node)
	| .mesh = {transport: "verbs", engine: "native",
		sides: [range($count) | {node: ., ports: [$node.nics[] | port]}],
		probes: [range($count) as $a | range($a; $count) as $b
			| (2 * $a + range(2)) as $from | (2 * $b + range(2)) as $to
			| select($from < $to) | probe($from; $to), probe($to; $from)]};

.time = 0 | del(.nodes[0].log.events[].age) | .nodes[0] |= first_two
| .profile.values = {EXPECT_NICS: 2, FABRIC: "full", SILENCE: "pcie.acs"}
| ., .fuzz_twice = true, (cluster(2) | .fuzz_baseline = .),
	(cluster(4) | .problems = [{name: "node9", message: "it was not reached", fix: "wait"}]
		| (.mesh.probes[] | select(.from == 3 or .to == 3)).outcome = "no-path")
