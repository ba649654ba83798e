#include "cli/collect/job_libraries.h"

#include "common/text.h"

const struct mori_job_library mori_job_libraries[] = {
	{ "gloo", "gloo/|Gloo ", { [MORI_JOB_INTERFACE] = "GLOO_SOCKET_IFNAME" } },
	{ "nccl",
	  "NCCL WARN|NCCL INFO|NET/IB|Call to ibv_",
	  { "NCCL_IB_GID_INDEX", "NCCL_IB_HCA", "NCCL_SOCKET_IFNAME", "NCCL_CROSS_NIC=0",
	    "NCCL_DMABUF_ENABLE=1" } },
	{ "ucx",
	  " UCX |(synd 0x|ud_ep.c:|ud_iface.c:",
	  { "UCX_IB_GID_INDEX", "UCX_NET_DEVICES", "UCX_NET_DEVICES",
	    "one NIC for each rank in UCX_NET_DEVICES", "UCX_ROCM_COPY_DMABUF=yes" } },
	{ "mooncake",
	  "rdma_context.cpp|rdma_endpoint.cpp|rdma_transport.cpp|worker_pool.cpp|topology.cpp|"
	  "SocketHandShakePlugin|Mooncake ",
	  { "MC_GID_INDEX", "the engine's device list", "the engine's local host name",
	    "MC_ENABLE_DEST_DEVICE_AFFINITY=1", "a Mooncake built with dma-buf" } },
	{ "nvshmem",
	  "non-zero status: |nvshmem|NULL value ",
	  { "NVSHMEM_IB_GID_INDEX", "NVSHMEM_HCA_LIST", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME",
	    "NVSHMEM_HCA_PE_MAPPING", "a kernel and a GPU driver that have it" } },
	{ "mori",
	  "mori: |MORI_|[application]|[shmem]|[io] |RegisterRdmaMemoryRegion",
	  { "MORI_IB_GID_INDEX", "MORI_RDMA_DEVICES", "MORI_SOCKET_IFNAME",
	    "MORI_ENABLE_RAIL_ONLY=1, MORI_IO_RAIL_AFFINITY=1", "MORI_ENABLE_DMABUF_REG=1" } },
	{ "perftest",
	  "Couldn't |Failed status|Failed to modify QP|Port number |IB device |the HCA's",
	  { "the option -x", "the option -d", "the server's address",
	    "the same rail's NIC after -d", "--use_rocm_dmabuf or --use_cuda_dmabuf" } },
	{ .settings = { "the library's GID index, such as NCCL_IB_GID_INDEX",
			"the library's list of NICs, such as NCCL_IB_HCA",
			"NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME", "such as NCCL_CROSS_NIC=0",
			"such as NCCL_DMABUF_ENABLE=1" } },
};

static const char *setting_of(const char *name, enum mori_job_setting setting)
{
	const struct mori_job_library *library = mori_job_libraries;

	while (library->name && !(mori_same(library->name, name) && library->settings[setting]))
		library++;
	return library->settings[setting];
}

char *mori_job_fill_in(const char *fix, const char *name)
{
	static const char *const words[] = { "{gid}", "{nics}", "{interface}", "{rails}",
					     "{dmabuf}" };
	struct mori_text text = { 0 };

	while (*fix) {
		size_t setting = 0;

		while (setting < ARRAY_SIZE(words) && !mori_starts_with(fix, words[setting]))
			setting++;
		if (setting < ARRAY_SIZE(words)) {
			mori_text_add(&text, "%s", setting_of(name, setting));
			fix += strlen(words[setting]);
		} else {
			mori_text_append(&text, fix++, 1);
		}
	}
	return text.data;
}
