#include "cli/probe/ladder.h"

#define RECORD .seconds = 60, .only_records = true
#define TOOL(name) RECORD, .tool = name
#define SMALL "--max-tokens 8 --hidden-dim 256 --iters 3"

#define STRESS                                                                                     \
	.command = "mori bench-ep --cmd stress --json", .size = "--max-tokens 128 --iters 2000",   \
	.quick_size = SMALL, .seconds = 600
#define LARGE_STRESS                                                                               \
	.command = "mori bench-ep --cmd stress --dtype fp8_e4m3_fnuz --json",                      \
	.size = "--iters 100", .quick_size = SMALL " --mode throughput", .seconds = 900
#define SWEEP                                                                                      \
	.command = "mori bench-ep --cmd sweep --dtype fp8_e4m3_fnuz --json", .quick_size = SMALL,  \
	.seconds = 900
#define TRANSFERS(options)                                                                         \
	.command = "mori bench-io --json " options, .size = "--all", .quick_size = "--iters 3",    \
	.seconds = 600

#define PROXY(...)                                                                                 \
	.variables = { "MORI_SHMEM_TRANSPORT=rdma", __VA_ARGS__ }, .scope = MORI_WITH_NETWORK,     \
	.transport = "rdma"
#define IBGDA                                                                                      \
	.variables = { "MORI_SHMEM_TRANSPORT=ibgda" }, .scope = MORI_WITH_NETWORK,                 \
	.transport = "ibgda", .nic = "mlx5"
#define FABRIC .scope = MORI_WITH_PEER, .after = "peer"
#define VERIFIED                                                                                   \
	.rules = "fabric.data,runtime.dispatch", .gpu_rules = "fabric.gpu_memory,fabric.gpu_reach"

/* clang-format off */
const struct mori_ladder_step mori_ladder_steps[] = {
	{ "node", "This node's devices and settings have no fault",
	  "mori diagnose --save @node.json", .seconds = 300 },
	{ "plan", "What mori setup would change", "mori setup --dry-run", RECORD },
	{ "pci", "The PCI devices", "lspci -vvnn", TOOL("lspci") },
	{ "verbs", "The limits of the RDMA devices", "ibv_devinfo -v", TOOL("ibv_devinfo") },
	{ "nicctl-card", "The cards, in nicctl's words", "nicctl show card", TOOL("nicctl") },
	{ "nicctl-port", "The ports, in nicctl's words", "nicctl show port", TOOL("nicctl") },
	{ "nicctl-qos", "QoS, in nicctl's words", "nicctl show qos", TOOL("nicctl") },
	{ "nicctl-dcqcn", "DCQCN, in nicctl's words", "nicctl show dcqcn", TOOL("nicctl") },
	{ "mlxconfig", "The firmware's settings", "mlxconfig -e q", TOOL("mlxconfig") },

	{ "ordering", "Kernels load, ranks map each other's memory, and no flag overtakes its data",
	  "mori check --transport tcp --only runtime --json", .seconds = 600,
	  .rules = "runtime.ordering" },
	{ "stress", "The fences hold between GPUs, with no barrier and a slow rank", STRESS },
	{ "stress-large", "The same with large fp8 batches", LARGE_STRESS },
	{ "sweep", "Dispatch and combine are right at every size, with their times", SWEEP,
	  .after = "stress" },
	{ "io-local", "The IO engine copies between processes",
	  TRANSFERS("--backend xgmi --op-type write") },

	{ "peer", "The peer is reached, and runs this build",
	  "mori bench-io --backend tcp --mem-type cpu --iters 1 --transfer-batch-size 1 --json",
	  .scope = MORI_WITH_PEER, .seconds = 300 },
	{ "fabric", "Every rail carries verified traffic, also from GPU memory",
	  "mori check --save @fabric.json", FABRIC, VERIFIED, .seconds = 600 },
	{ "dmabuf", "The same with dma-buf tried first", "mori check --save @dmabuf.json",
	  .variables = { "MORI_ENABLE_DMABUF_REG=1" }, FABRIC, VERIFIED, .seconds = 600 },
	{ "perftest", "The rails pass under perftest too",
	  "mori check --engine perftest --save @perftest.json", FABRIC, .seconds = 3600,
	  .tool = "ib_write_bw", .rules = "fabric.bandwidth" },
	{ "incast", "No packet is seen to be dropped under an incast",
	  "mori check --incast --save @incast.json", FABRIC, .seconds = 900,
	  .rules = "fabric.incast" },
	{ "io-write", "The IO engine writes by RDMA", TRANSFERS("--backend rdma --op-type write"),
	  .after = "peer", .scope = MORI_WITH_NETWORK },
	{ "io-read", "The IO engine reads by RDMA", TRANSFERS("--backend rdma --op-type read"),
	  .after = "peer", .scope = MORI_WITH_NETWORK },

	{ "proxy-stress", "Rows that a NIC wrote are visible to a kernel when their flag is", STRESS,
	  PROXY(), .after = "peer" },
	{ "proxy-large", "The same in throughput mode", LARGE_STRESS, PROXY(), .after = "peer" },
	{ "proxy-strict", "The same with strict ordering in place of the flush", STRESS,
	  PROXY("MORI_PROXY_FLUSH=0"), .after = "peer" },
	{ "proxy-sweep", "Every size is right through the proxy, with its times", SWEEP, PROXY(),
	  .after = "proxy-stress" },
	{ "proxy-2-qps", "The same with two QPs to each peer, which may share an uplink", SWEEP,
	  PROXY("MORI_NUM_QP_PER_PE=2"), .after = "proxy-stress" },
	{ "trace", "A trace of the ranks is written, with rank 1 made slow",
	  "mori trace --slow-rank 1 -o @trace.json", .size = "--max-tokens 128",
	  .quick_size = SMALL, .variables = { "MORI_SHMEM_TRANSPORT=rdma" },
	  .scope = MORI_WITH_NETWORK, .seconds = 600, .after = "proxy-stress" },

	{ "ibgda-stress", "Kernels drive the NIC, and rows are visible when their flag is", STRESS,
	  IBGDA, .after = "peer" },
	{ "ibgda-large", "The same in throughput mode", LARGE_STRESS, IBGDA, .after = "peer" },
	{ "ibgda-sweep", "Every size is right with IBGDA, with its times", SWEEP, IBGDA,
	  .after = "ibgda-stress" },

	{ "node-after", "The node afterwards, with its counters and new faults",
	  "mori diagnose --save @node-after.json", .seconds = 300, .only_records = true },
	{ "kernel-log", "The kernel's lines about GPUs, NICs, PCIe and the IOMMU", "dmesg",
	  TOOL("dmesg"), .keep = "amdgpu,kfd,NVRM,mlx5,bnxt,ionic,infiniband,pcieport,AER,AMD-Vi,DMAR" },
	{ 0 },
};
/* clang-format on */
