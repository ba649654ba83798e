#include "cli/rules/job_causes.h"

#include <errno.h>
#include <infiniband/verbs.h>

#include "cli/rules/devices.h"

#define CAUSE MORI_JOB_CAUSE
#define EFFECT MORI_JOB_EFFECT
#define SUSPECT MORI_JOB_SUSPECT
#define NET_SUSPECT MORI_JOB_NET_SUSPECT
#define ECHO MORI_JOB_ECHO
#define NOTE MORI_INFO
#define WARN MORI_WARN
#define FAIL MORI_FAIL
#define SIGN(name) MORI_JOB_##name

/* One of these shows that the job could do without the NIC or library that a line misses. */
#define DID_WITHOUT (SIGN(USES_RDMA) | SIGN(WORKED) | SIGN(ONE_NODE) | SIGN(TCP_ASKED))

#define REGISTER "ibv_reg*,ibv_exp_reg*,mlx5dv_devx_umem_reg*,mlx5dv_reg*,bnxt_re_dv_umem*"
#define CONNECT "ibv_modify_qp,ibv_exp_modify_qp,ibv_create_ah,mlx5dv_devx_*modify"

#define DEVICE_RULES "nic.rdma_core,nic.node,nic.provider,nic.abi,nic.driver,nic.device,nic.port"
#define GID_RULES "nic.gid,nic.gid_index"
#define PATH_RULES "nic.port," GID_RULES ",nic.address,host.arp,nic.mtu"
#define LOSS_RULES "qos.pfc,qos.trust,qos.class,kernel.link,nic.flaps,nic.errors"
#define GPU_MEMORY_RULES "gpu.peer_memory,gpu.bar"

#define CHOOSE_GID                                                                                 \
	"choose the RoCE v2 GID that has the NIC's IP address (show_gids lists them) with "        \
	"{gid}, or unset a wrong one"
#define CHOOSE_INTERFACE                                                                           \
	"on each node, choose an interface that the other nodes can reach with {interface}"
#define CHECK_PATH "test the path with 'mori check PEER'"
#define MEMLOCK                                                                                    \
	"start the job with 'ulimit -l unlimited', or its container with --ulimit memlock=-1"
#define PEER_MEMORY                                                                                \
	"load a GPU driver with peer memory (amdgpu-dkms, nvidia-peermem), or register through "   \
	"dma-buf ({dmabuf}); see gpu.peer_memory"
#define PROVIDER                                                                                   \
	"in the job's image, install the NIC's provider of the release that the host runs, or "    \
	"bind-mount the host's libibverbs and provider"
#define GIVE_DEVICES                                                                                \
	"start the container with --device /dev/infiniband and the host's network (in Kubernetes, " \
	"request the RDMA resource), then run 'mori diagnose' inside it"
#define NO_DEVICE_REASONS                                                                          \
	"its container was not given the devices, it lacks the NIC's provider, or no port is "     \
	"active"
#define CABLE "reseat or replace that NIC's cable and optic, and look at its switch port's log"
#define PASSTHROUGH "add iommu=pt to the kernel command line and reboot " MORI_ENDS_JOBS
#define ACS                                                                                        \
	"turn ACS off on the PCIe switches between GPUs and NICs, and boot with iommu=pt; "        \
	"'sudo mori diagnose' on that host names the bridges"
#define SAME_MTU "give both ends one MTU (compare active_mtu in ibv_devinfo): mori check PEER"
#define OTHER_LOGS                                                                                 \
	"give the logs of all ranks, run with NCCL_DEBUG=INFO, and the hosts' kernel logs, with --log"

#define RETRIES "packets went unanswered until the retries ran out"
#define RETRIES_ROW .brief = "retries that ran out", .codes = { IBV_WC_RETRY_EXC_ERR }
#define REFUSED "memory could not be registered"
#define OVER_TCP "a job of several nodes runs over TCP sockets, without RDMA"
#define MISFIT "the job's provider library does not fit the host's driver"
#define NO_PROVIDER "libibverbs could not load a provider library"
#define NO_CONNECTION "a rank could not connect to another over TCP"

const struct mori_job_cause mori_job_causes[] = {
	/* Completions */
	{ "job-completion", EFFECT, FAIL, RETRIES ", after a NIC's GIDs changed under the job",
	  NULL,
	  "find what takes the NIC's address away (DHCP, NetworkManager, a link that flaps), and "
	  "restart the job",
	  "kernel.link,nic.flaps", RETRIES_ROW, .when = SIGN(GID_CHANGED) },
	{ "job-completion", EFFECT, FAIL, RETRIES " in a job that had been running",
	  "a link failed, the job's traffic class is lossy, or the peer's process ended",
	  "look at the peer's log, then find the NIC or the lossy class: mori check PEER",
	  "nic.port," LOSS_RULES, RETRIES_ROW, .when = SIGN(MOVED_DATA) },
	{ "job-completion", EFFECT, FAIL,
	  RETRIES ", with a link-local GID, which no router passes on", NULL,
	  CHOOSE_GID "; then " CHECK_PATH, RETRIES_ROW, .when = SIGN(LINK_LOCAL) },
	{ "job-completion", EFFECT, FAIL, RETRIES,
	  "from the first packet, the GID index is wrong or the NICs have no path (routes, MTU, "
	  "separate rails); under load, a link is bad or the traffic class is lossy",
	  CHECK_PATH "; if it passes, " CHOOSE_GID, PATH_RULES "," LOSS_RULES, RETRIES_ROW },
	{ "job-completion", EFFECT, FAIL,
	  "the receiver was not ready: it posted no receive before the RNR retries ran out",
	  "its process is stalled or starved of CPU, or the ranks' calls do not match",
	  "look at what the peer's process was doing; the network delivered the packets",
	  .brief = "receivers that were not ready", .codes = { IBV_WC_RNR_RETRY_EXC_ERR } },
	{ "job-completion", CAUSE, FAIL,
	  "a NIC could not reach the job's memory (a protection error), on a host without "
	  "iommu=pt, where ACS and the IOMMU stand between NIC and GPU",
	  NULL, ACS, .codes = { IBV_WC_LOC_PROT_ERR }, .when = SIGN(NO_PASSTHROUGH) },
	{ "job-completion", CAUSE, FAIL,
	  "a NIC could not reach the job's memory (a protection error)",
	  "for GPU memory, ACS or the IOMMU usually blocks the path; otherwise the buffer was freed, "
	  "or registered at a wrong offset",
	  ACS, "pcie.acs,pcie.iommu,gpu.bar", .codes = { IBV_WC_LOC_PROT_ERR } },
	{ "job-completion", EFFECT, FAIL, "the peer's NIC refused access to its memory",
	  "the peer freed the buffer or restarted, so the key is stale, or the transfer ran past "
	  "the region's end",
	  "look at the peer's log, and check that both ends agree on the buffers' sizes and lifetimes",
	  .brief = "refused accesses", .codes = { IBV_WC_REM_ACCESS_ERR, IBV_WC_LOC_ACCESS_ERR } },
	{ "job-completion", EFFECT, FAIL, "the peer's NIC could not complete the operation",
	  "it could not reach its GPU's memory, as with ACS or the IOMMU, or its process ended",
	  ACS, "pcie.acs,pcie.iommu", "operations that failed at the peer",
	  .codes = { IBV_WC_REM_OP_ERR } },
	{ "job-completion", CAUSE, FAIL,
	  "a packet or a request did not fit what its receiver expected",
	  "the two ends have different MTUs, the message is too long, or the NIC lacks the "
	  "operation, such as atomics",
	  SAME_MTU, "nic.mtu",
	  .codes = { IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR, IBV_WC_BAD_RESP_ERR } },
	{ "job-completion", CAUSE, FAIL, "a NIC rejected a work request as malformed",
	  "the library, the provider and the firmware do not fit each other",
	  "install the NIC's firmware, driver and provider from one release", "firmware",
	  .codes = { IBV_WC_LOC_QP_OP_ERR } },
	{ "job-completion", ECHO, FAIL,
	  "requests were flushed from a queue pair that had already failed",
	  "the first error is earlier in this rank's log, or in its peer's", OTHER_LOGS,
	  .brief = "flushed requests", .codes = { IBV_WC_WR_FLUSH_ERR } },
	{ "job-completion", ECHO, FAIL, "an RDMA operation failed", NULL,
	  "read the kernel log of both hosts, and " CHECK_PATH, "kernel.nic_firmware",
	  "failed completions" },

	/* Asynchronous events */
	{ "job-async", CAUSE, FAIL, "a NIC's link went down under the job", NULL, CABLE,
	  .codes = { IBV_EVENT_PORT_ERR }, .when = SIGN(TRANSFER_FAILED) },
	{ "job-async", NET_SUSPECT, WARN,
	  "a NIC's link flaps: it went down again after it came back", NULL, CABLE,
	  .codes = { IBV_EVENT_PORT_ERR }, .when = SIGN(FLAPPED) },
	{ "job-async", NET_SUSPECT, NOTE, "a NIC's link went down once, and came back", NULL, CABLE,
	  .codes = { IBV_EVENT_PORT_ERR }, .when = SIGN(RECOVERED) },
	{ "job-async", NET_SUSPECT, WARN, "a NIC's link went down", NULL, CABLE,
	  .codes = { IBV_EVENT_PORT_ERR } },
	{ "job-async", CAUSE, MORI_SKIP, .codes = { IBV_EVENT_PORT_ACTIVE } },
	{ "job-async", NET_SUSPECT, NOTE,
	  "a NIC's addresses changed, which breaks connections that use them", NULL,
	  "find what changes them (DHCP, NetworkManager, pods, the subnet manager)",
	  .codes = { IBV_EVENT_GID_CHANGE, IBV_EVENT_LID_CHANGE } },
	{ "job-async", CAUSE, FAIL, "a NIC had a fatal error, or its firmware or driver was reset",
	  NULL, "the kernel log of that host has the reason: sudo dmesg | mori diagnose --log -",
	  "kernel.nic_firmware,kernel.pcie,pcie.present", .codes = { IBV_EVENT_DEVICE_FATAL } },
	{ "job-async", EFFECT, FAIL, "a NIC refused a request from its peer",
	  "the two ends have different MTUs, or the NIC lacks the operation", SAME_MTU, "nic.mtu",
	  "refused requests", .codes = { IBV_EVENT_QP_REQ_ERR } },
	{ "job-async", EFFECT, FAIL, "a peer's request touched memory that it has no access to",
	  "the buffer was freed or the key is stale, the two ends have different MTUs, or ACS blocks "
	  "the path to GPU memory",
	  "check that both ends agree on the MTU and the buffers' sizes and lifetimes, and see pcie.acs",
	  "pcie.acs,nic.mtu", "access violations", .codes = { IBV_EVENT_QP_ACCESS_ERR } },
	{ "job-async", EFFECT, FAIL, "a queue failed",
	  "a completion queue overran, or the NIC could not reach the queue's memory",
	  "the kernel log of that host has the reason: sudo dmesg | mori diagnose --log -",
	  "kernel.nic_queues,kernel.iommu,pcie.acs", "failed queues" },
	{ "job-routine-event", CAUSE, NOTE, "a NIC reported a routine event" },

	/* Verbs calls */
	{ "job-call", NET_SUSPECT, NOTE, "a verbs call failed, and the library went on", NULL,
	  "if the job hangs, " CHECK_PATH, .when = SIGN(RETRIED) },
	{ "job-call", CAUSE, NOTE, "a verbs call failed that a job can do without",
	  .calls = "*destroy*,*dereg*,*dealloc*,*free*" },
	{ "job-call", CAUSE, FAIL, "libibverbs could not be made safe for fork()",
	  "another library had registered memory first", "export RDMAV_FORK_SAFE=1",
	  .calls = "ibv_fork_init" },
	{ "job-call", CAUSE, FAIL, REFUSED ": the kernel has no peer memory for the GPU", NULL,
	  PEER_MEMORY, .calls = REGISTER, .when = SIGN(NO_PEER_MEMORY) },
	{ "job-call", CAUSE, FAIL, "registering memory ran into a limit",
	  "usually the memlock limit; otherwise the NIC's tables, or the GPU's BAR, are full",
	  MEMLOCK, "host.memlock,gpu.bar", .calls = REGISTER, .codes = { ENOMEM, EAGAIN, EPERM } },
	{ "job-call", CAUSE, FAIL, REFUSED ": the NIC or the kernel does not take dma-buf", NULL,
	  "use Linux 5.12 or later with its own RDMA drivers, or load a GPU driver with peer memory",
	  GPU_MEMORY_RULES ",gpu.kernel_config", .calls = REGISTER,
	  .codes = { EOPNOTSUPP, EPROTONOSUPPORT, ENOSYS } },
	{ "job-call", CAUSE, FAIL, REFUSED,
	  "the region is too large for the NIC or asks for remote atomic access, or it is GPU "
	  "memory and neither peer memory nor dma-buf was used",
	  "register at most 2 GiB at once, without atomic access; for GPU memory, " PEER_MEMORY,
	  GPU_MEMORY_RULES, .calls = REGISTER, .codes = { EINVAL, EIO }, .when = SIGN(LARGE) },
	{ "job-call", CAUSE, FAIL, REFUSED,
	  "GPU memory needs peer memory or dma-buf; less often, the region is too large for the NIC",
	  PEER_MEMORY, GPU_MEMORY_RULES, .calls = REGISTER, .codes = { EINVAL, EFAULT } },
	{ "job-call", CAUSE, FAIL, "the NIC refused to register more memory",
	  "its translation tables are full, or its firmware failed",
	  "register less, or use huge pages; the kernel log of that host has the NIC's reason",
	  "kernel.nic_firmware,kernel.nic_queues", .calls = REGISTER,
	  .codes = { EIO, EREMOTEIO, ENOSPC } },
	{ "job-call", EFFECT, FAIL, "GPU memory could not be registered",
	  "that needs peer memory or dma-buf", PEER_MEMORY, GPU_MEMORY_RULES,
	  "failed registrations", REGISTER, .when = SIGN(GPU_BUFFER) },
	{ "job-call", EFFECT, FAIL, REFUSED,
	  "the memlock limit is too low, or it is GPU memory without peer memory or dma-buf",
	  MEMLOCK "; for GPU memory, " PEER_MEMORY, "host.memlock," GPU_MEMORY_RULES,
	  "failed registrations", REGISTER },
	{ "job-registration", EFFECT, FAIL, REFUSED,
	  "the memlock limit is too low, or it is GPU memory without peer memory or dma-buf",
	  MEMLOCK "; for GPU memory, " PEER_MEMORY, "host.memlock," GPU_MEMORY_RULES,
	  "failed registrations" },
	{ "job-call", CAUSE, FAIL,
	  "a queue pair found no path to its peer from a link-local GID, "
	  "which no router passes on",
	  NULL, CHOOSE_GID, .calls = CONNECT, .when = SIGN(LINK_LOCAL) },
	{ "job-call", CAUSE, FAIL,
	  "a NIC cannot reach its peer's, which is in another subnet: the rails are separate, or "
	  "there is no route between them",
	  NULL, "add routes between the rails, or keep each NIC on its rail ({rails}); " CHECK_PATH,
	  .calls = CONNECT, .codes = { ETIMEDOUT, ENETUNREACH, EHOSTUNREACH },
	  .when = SIGN(OTHER_SUBNET) },
	{ "job-call", CAUSE, FAIL,
	  "a NIC cannot reach its peer's: ARP got no answer, or there is no route",
	  "the rails are separate subnets, or the GID index names another network's address",
	  CHECK_PATH
	  "; on separate rails, keep each NIC on its own ({rails}); otherwise " CHOOSE_GID,
	  PATH_RULES, .calls = CONNECT, .codes = { ETIMEDOUT, ENETUNREACH, EHOSTUNREACH } },
	{ "job-call", CAUSE, FAIL, "a queue pair was given a GID that it cannot use",
	  "the index names an empty slot or another container's address, or the two ends' GIDs "
	  "differ in RoCE version or IP family",
	  CHOOSE_GID "; a container needs the NIC's interface, or the host's network", GID_RULES,
	  .calls = CONNECT, .codes = { EINVAL, ENODEV, ENODATA, EADDRNOTAVAIL } },
	{ "job-call", EFFECT, FAIL, "a queue pair could not be connected",
	  "the GID index is wrong, the NICs have no path, or one end is InfiniBand and the other "
	  "Ethernet",
	  CHECK_PATH "; if it passes, " CHOOSE_GID, PATH_RULES, "failed connections", CONNECT },
	{ "job-call", CAUSE, FAIL, "rdma_cm could not reach the peer through an RDMA NIC",
	  "the address is of another interface, or nothing listens there",
	  "give the IP address of the peer's RDMA NIC, and " CHECK_PATH, PATH_RULES,
	  .calls = "rdma_*" },
	{ "job-call", CAUSE, FAIL, "a NIC has no usable GID",
	  "its interface has no address or is not in the job's network namespace, or the index "
	  "names an empty slot",
	  "give it an address, or leave it out with {nics}", GID_RULES, .calls = "ibv_query_gid*" },
	{ "job-call", CAUSE, FAIL, "a queue did not take a request",
	  "it was full, or the request had more inline data or SGEs than the queue was made for",
	  "keep fewer requests in flight, or use more queue pairs", .calls = "ibv_post*",
	  .codes = { ENOMEM } },
	{ "job-call", CAUSE, FAIL, "the job may not use the NIC directly",
	  "its container lacks the privilege, or the device files' permissions",
	  "let the container use /dev/infiniband, with the capabilities IPC_LOCK and NET_RAW",
	  "nic.node,host.memlock", .codes = { EPERM, EACCES } },
	{ "job-call", CAUSE, FAIL, "the job could not map a NIC's doorbell (UAR)",
	  "its container lacks the privilege, or the NIC's firmware has none left",
	  "run the container with the NIC's device files and --privileged, or use fewer queue pairs",
	  .calls = "mlx5dv_devx_alloc_uar" },
	{ "job-call", CAUSE, FAIL, "a queue could not be made for want of memory",
	  "usually the memlock limit; otherwise the NIC has no more queues", MEMLOCK,
	  "host.memlock", .calls = "*create*,*alloc*", .codes = { ENOMEM, EAGAIN } },
	{ "job-call", CAUSE, FAIL, "the NIC's driver refused to make a queue",
	  "it is deeper or has more inline data or SGEs than the NIC allows, or the provider, "
	  "driver and firmware do not fit each other",
	  "compare the job's queue sizes with 'ibv_devinfo -v', and " PROVIDER,
	  "nic.abi,firmware,kernel.nic_firmware", .calls = "*create*,*alloc*",
	  .codes = { EINVAL, EFAULT, EOPNOTSUPP, EPROTONOSUPPORT } },
	{ "job-call", EFFECT, FAIL, "a queue could not be made",
	  "the memlock limit is too low, the job asks for more than the NIC has, or its firmware "
	  "failed",
	  MEMLOCK "; if that is done, read the kernel log of that host",
	  "host.memlock,firmware,kernel.nic_firmware", "queues that could not be made",
	  "*create*,*alloc*" },
	{ "job-call", EFFECT, FAIL, "the job found no RDMA device", NO_DEVICE_REASONS, GIVE_DEVICES,
	  DEVICE_RULES, "missing devices", "ibv_get_device_list", .unless = DID_WITHOUT },
	{ "job-call", NET_SUSPECT, NOTE, "libibverbs could not list the devices", NULL,
	  GIVE_DEVICES, .calls = "ibv_get_device_list" },
	{ "job-call", EFFECT, FAIL, "a verbs call failed",
	  "the NIC was reset or its firmware failed, or the provider does not fit the driver",
	  "the kernel log of that host has the reason: sudo dmesg | mori diagnose --log -",
	  "kernel.nic_firmware,kernel.pcie,nic.abi", "failed verbs calls" },

	/* Devices */
	{ "verbs-abi", NET_SUSPECT, NOTE, MISFIT ", for a NIC that the job does not need", NULL,
	  PROVIDER, .when = SIGN(ONE_NODE) | SIGN(TCP_ASKED) | SIGN(UNUSED_HERE) },
	{ "verbs-abi", NET_SUSPECT, WARN, MISFIT ", so the job uses other NICs", NULL, PROVIDER,
	  .when = SIGN(USES_RDMA), .and_when = SIGN(NEEDED_HERE) },
	{ "verbs-abi", NET_SUSPECT, NOTE, MISFIT "; the job uses other NICs", NULL, PROVIDER,
	  .when = SIGN(USES_RDMA) },
	{ "verbs-abi", CAUSE, FAIL, MISFIT, NULL, PROVIDER },
	{ "verbs-provider", CAUSE, FAIL, NO_PROVIDER ", and the job found no RDMA device", NULL,
	  PROVIDER, .when = SIGN(NO_DEVICE) | SIGN(USES_SOCKETS),
	  .and_when = SIGN(FABRIC_PROVIDER) | SIGN(NEEDED_HERE),
	  .unless = SIGN(ONE_NODE) | SIGN(TCP_ASKED) },
	{ "verbs-provider", NET_SUSPECT, WARN, NO_PROVIDER " that the fabric NICs need", NULL,
	  PROVIDER, .when = SIGN(NEEDED_HERE), .unless = DID_WITHOUT },
	{ "verbs-provider", CAUSE, NOTE, NO_PROVIDER " that the job does not need" },
	{ "verbs-no-driver", NET_SUSPECT, NOTE,
	  "libibverbs has no provider for a NIC that the job did without", NULL, PROVIDER,
	  .when = DID_WITHOUT | SIGN(UNUSED_HERE) },
	{ "verbs-no-driver", CAUSE, FAIL,
	  "libibverbs has no provider for a NIC, so the job cannot see it", NULL, PROVIDER },
	{ "job-no-verbs", CAUSE, NOTE,
	  "the job's image has no libibverbs, which one node does not need" },
	{ "job-needs-verbs", CAUSE, FAIL, "the job needs libibverbs, and its image has none", NULL,
	  "install rdma-core (libibverbs1 and ibverbs-providers) in the image",
	  .unless = DID_WITHOUT | SIGN(RETRIED) },
	{ "job-sockets", EFFECT, WARN, OVER_TCP ", because its settings say so", NULL,
	  "unset NCCL_IB_DISABLE and NCCL_NET", .brief = "ranks over TCP", .when = SIGN(TCP_ASKED),
	  .and_when = SIGN(SEVERAL_NODES), .unless = SIGN(NO_RDMA_HERE) },
	{ "job-sockets", CAUSE, MORI_SKIP, .when = SIGN(TCP_ASKED) },
	{ "job-sockets", EFFECT, WARN, OVER_TCP ", for want of libibverbs", NULL,
	  "install rdma-core (libibverbs1 and ibverbs-providers) in the job's image",
	  .brief = "ranks over TCP", .when = SIGN(NO_VERBS), .and_when = SIGN(SEVERAL_NODES) },
	{ "job-sockets", EFFECT, WARN, OVER_TCP,
	  "NCCL_IB_HCA matches no active NIC, or " NO_DEVICE_REASONS,
	  "compare NCCL_IB_HCA with 'ibv_devices' in the job; if that is empty, " GIVE_DEVICES,
	  DEVICE_RULES ",host.env_rccl", "ranks over TCP", .when = SIGN(HCA_SET),
	  .and_when = SIGN(SEVERAL_NODES) },
	{ "job-sockets", EFFECT, WARN, OVER_TCP, NO_DEVICE_REASONS, GIVE_DEVICES, DEVICE_RULES,
	  "ranks over TCP", .when = SIGN(SEVERAL_NODES) },
	{ "job-sockets", CAUSE, NOTE,
	  "the job has no RDMA, which matters only if it has several nodes",
	  .unless = SIGN(ONE_NODE) },
	{ "job-needs-device", EFFECT, FAIL, "the job needs an RDMA device, and found none",
	  NO_DEVICE_REASONS, GIVE_DEVICES, DEVICE_RULES, "missing devices" },
	{ "job-wants-device", CAUSE, NOTE, "the job found no RDMA device, and was told to use TCP",
	  .when = SIGN(TCP_ASKED) },
	{ "job-wants-device", EFFECT, WARN, "the job found no RDMA device, and went on without",
	  NO_DEVICE_REASONS, GIVE_DEVICES, DEVICE_RULES, "missing devices" },
	{ "job-device-name", CAUSE, FAIL, "the job was told to use a NIC that it does not see",
	  "the name is another host's, the port is down, or the container lacks the device",
	  "compare {nics} with 'ibv_devices' where the job runs", DEVICE_RULES },
	{ "job-device-closed", NET_SUSPECT, NOTE,
	  "the job could not open a NIC, and did without it", NULL, GIVE_DEVICES, "nic.node",
	  .when = DID_WITHOUT },
	{ "job-device-closed", CAUSE, FAIL, "the job could not open a NIC that sysfs lists",
	  "its container lacks the device file or the permission, or the provider does not fit",
	  GIVE_DEVICES, "nic.node,nic.abi" },
	{ "job-port-down", NET_SUSPECT, NOTE,
	  "a NIC's port is not active, and the job did without it", NULL,
	  "bring the port up, or leave the NIC out with {nics}", .when = DID_WITHOUT },
	{ "job-port-down", CAUSE, FAIL, "a NIC's port is not active",
	  "its interface is down, it has no link, or InfiniBand has no subnet manager",
	  "bring the port up, or leave the NIC out with {nics}", "nic.port" },
	{ "job-no-gid", NET_SUSPECT, NOTE, "a NIC has no usable GID, and the job did without it",
	  NULL, "give it an address, or leave it out with {nics}", .when = DID_WITHOUT },
	{ "job-no-gid", CAUSE, FAIL, "a NIC has no usable GID",
	  "its interface has no address or is not in the job's network namespace, or the index "
	  "names an empty slot",
	  "give it an address, or leave it out with {nics}; or " CHOOSE_GID, GID_RULES },
	{ "job-gid-gap", NET_SUSPECT, NOTE,
	  "the library met an empty slot in a NIC's GID table, as a pod with macvlan has", NULL,
	  "use a newer library, or " CHOOSE_GID },
	{ "job-link-layers", CAUSE, FAIL, "the job paired an InfiniBand NIC with an Ethernet one",
	  NULL, "list only the fabric NICs in {nics}" },
	{ "job-no-route", EFFECT, FAIL, "UCX has no transport that reaches the peer",
	  "UCX_TLS or UCX_NET_DEVICES leaves none, or one end sees no RDMA device",
	  "unset UCX_TLS, and compare 'ucx_info -d' on both hosts", DEVICE_RULES,
	  "unreachable peers" },

	/* Limits */
	{ "job-files", CAUSE, FAIL, "a process ran out of file descriptors", NULL,
	  "start the job with 'ulimit -n 1048576', or its container with --ulimit nofile=1048576" },
	{ "job-shm", CAUSE, FAIL, "/dev/shm is too small, or full", NULL,
	  "start the container with --shm-size 16g or --ipc host; in Kubernetes, mount an emptyDir "
	  "with medium Memory there",
	  "host.shm" },
	{ "job-shm-numa", CAUSE, FAIL,
	  "NCCL could not share host memory between ranks through cuMem",
	  "a NUMA node has no memory, or the container may not set a NUMA policy",
	  "export NCCL_CUMEM_HOST_ENABLE=0" },
	{ "job-shm-apart", EFFECT, FAIL, "ranks of one host do not see each other's shared memory",
	  "they are in separate containers, or systemd's RemoveIPC deleted it",
	  "start the containers with --ipc host, and set RemoveIPC=no in /etc/systemd/logind.conf",
	  .brief = "missing shared memory" },
	{ "verbs-memlock", NET_SUSPECT, NOTE, "the job may lock little memory", NULL, MEMLOCK,
	  .when = SIGN(WORKED) | SIGN(ONE_NODE) },
	{ "verbs-memlock", CAUSE, FAIL, "the job may lock too little memory", NULL, MEMLOCK },
	{ "job-heap", CAUSE, FAIL, "the symmetric heap is too small", NULL,
	  "raise it, as with MORI_SHMEM_HEAP_SIZE=16G; for NVSHMEM, NVSHMEM_SYMMETRIC_SIZE" },
	{ "job-queue-full", SUSPECT, WARN, "a send queue was full", NULL,
	  "spread transfers over more queue pairs: export MORI_IO_QP_PER_TRANSFER=4" },
	{ "job-notify", SUSPECT, WARN, "a notification did not fit its queue pair", NULL,
	  "export MORI_IO_QP_MAX_INLINE_DATA=64" },

	/* GPU memory and the platform */
	{ "job-no-peer-memory", NET_SUSPECT, NOTE,
	  "NICs cannot reach GPU memory, and the job did without", NULL, PEER_MEMORY,
	  .when = SIGN(WORKED) | SIGN(ONE_NODE) },
	{ "job-no-peer-memory", CAUSE, FAIL,
	  "NICs cannot reach GPU memory: it has neither peer memory "
	  "nor dma-buf",
	  NULL, PEER_MEMORY, GPU_MEMORY_RULES },
	{ "job-no-gdr", CAUSE, NOTE,
	  "RCCL found one way to GPUDirect RDMA closed; gpu.peer_memory tells "
	  "if there is another" },
	{ "job-ucx-no-gpu", SUSPECT, WARN, "UCX was built without support for the GPUs", NULL,
	  "install a UCX built --with-rocm or --with-cuda, and keep that transport in UCX_TLS" },
	{ "job-ibgda", NET_SUSPECT, NOTE,
	  "NVSHMEM could not start IBGDA, which DeepEP needs between nodes",
	  "the NIC is no mlx5, or the GPU's driver lacks peer memory or PeerMappingOverride",
	  "load nvidia-peermem, and set PeerMappingOverride=1 for the driver or install GDRCopy" },
	{ "job-ipc", CAUSE, FAIL, "a rank could not share GPU memory with another of its host",
	  "ROCm's IPC mode does not suit the amdgpu driver",
	  "export HSA_ENABLE_IPC_MODE_LEGACY=0 for a driver that shares through dma-buf, as the "
	  "kernel's own does; if it is 0 already, try 1" },
	{ "job-ipc-open", CAUSE, FAIL, "a rank could not map the GPU memory of another of its host",
	  "the ranks see different GPUs or are in separate containers, or ROCm's IPC mode does not "
	  "suit the driver",
	  "let every rank see all GPUs, start containers with --ipc host --pid host, and try "
	  "HSA_ENABLE_IPC_MODE_LEGACY=0",
	  "gpu.xgmi,gpu.bar,pcie.iommu" },
	{ "job-iommu", CAUSE, NOTE, "RCCL missed iommu=pt, and the job ran all the same",
	  .when = SIGN(WORKED) },
	{ "job-iommu", SUSPECT, WARN,
	  "the host may have no IOMMU passthrough, without which transfers between GPUs can hang",
	  NULL, "unless pcie.iommu passes on that host, " PASSTHROUGH, "pcie.iommu" },
	{ "job-fine-grain", SUSPECT, NOTE,
	  "an old RCCL wants fine-grained memory for transfers over PCIe", NULL,
	  "export HSA_FORCE_FINE_GRAIN_PCIE=1", .unless = SIGN(WORKED) },
	{ "job-numa", CAUSE, NOTE,
	  "the host moves pages between NUMA nodes, which makes speed uneven; "
	  "see host.numa_balancing" },
	{ "job-scratch", CAUSE, NOTE, "RCCL is slower while ROCm reclaims scratch memory",
	  .when = SIGN(WORKED) },
	{ "job-scratch", CAUSE, FAIL, "RCCL will not start while ROCm reclaims scratch memory",
	  NULL, "export HSA_NO_SCRATCH_RECLAIM=1, or update the GPUs' firmware" },
	{ "job-no-gpu", CAUSE, NOTE, "a process of the job saw no GPU", .when = SIGN(WORKED) },
	{ "job-no-gpu", CAUSE, FAIL, "the job sees no GPU",
	  "its container lacks /dev/kfd and /dev/dri, its user is not in their groups, or "
	  "HIP_VISIBLE_DEVICES hides them",
	  "start the container with --device /dev/kfd --device /dev/dri --group-add video, and add "
	  "the user to the group render",
	  "gpu.driver,gpu.kfd,gpu.access,host.env_hip" },
	{ "job-gpu-code", CAUSE, FAIL, "a library has no code for this GPU",
	  "it was built for another architecture; with ROCm, loading also fails when GPU memory is "
	  "counted as full",
	  "use an image built for the GPU's gfx target, and unset HSA_OVERRIDE_GFX_VERSION",
	  "gpu.rocm,gpu.amdgpu" },
	{ "job-same-gpu", CAUSE, FAIL, "two ranks chose the same GPU", NULL,
	  "start at most one rank for each GPU, and select the GPU by the local rank before the first "
	  "collective" },
	{ "job-topology", SUSPECT, WARN, "NCCL could not make out the PCI tree from sysfs", NULL,
	  "mount the host's /sys in the container, or describe the node with NCCL_TOPO_FILE" },
	{ "job-gpu-memory", CAUSE, FAIL, "a GPU ran out of memory", NULL,
	  "lower the job's share of GPU memory or its batch, and end stale processes",
	  "gpu.amdgpu" },
	{ "job-gpu-fault", EFFECT, FAIL, "a GPU kernel touched memory that it may not", NULL,
	  "debug the job, starting with its expert ids and token capacities",
	  .brief = "GPU memory faults" },
	{ "job-gpu-hang", EFFECT, FAIL, "a GPU hung or was reset under the job", NULL,
	  "the kernel log of that host has the reason: sudo dmesg | mori diagnose --log -",
	  "kernel.gpu", "GPU resets" },

	/* Bootstrap */
	{ "job-no-interface", CAUSE, FAIL, "the job found no network interface to meet on",
	  "the one that it was given is absent or has no address, or its host's name does not resolve",
	  CHOOSE_INTERFACE "; it takes names as 'ip -br addr' lists them, not addresses",
	  "host.env_interface,host.env_sockets" },
	{ "job-connect", SUSPECT, NOTE, NO_CONNECTION " at the first try", NULL, CHOOSE_INTERFACE,
	  .when = SIGN(RETRIED) },
	{ "job-connect", EFFECT, FAIL, NO_CONNECTION ", which gave it a loopback address",
	  "a host's name resolves to loopback or to "
	  "nothing; on one node, the other rank has ended",
	  CHOOSE_INTERFACE ", and keep the host's name off the loopback lines of /etc/hosts",
	  .brief = "failed connections", .when = SIGN(LOOPBACK), .unless = SIGN(ONE_NODE) },
	{ "job-connect", EFFECT, FAIL,
	  NO_CONNECTION ", whose address is link-local or on Docker's bridge", NULL,
	  CHOOSE_INTERFACE ", and give containers the host's network",
	  .brief = "failed connections", .when = SIGN(LOCAL_ADDRESS), .unless = SIGN(ONE_NODE) },
	{ "job-connect", EFFECT, FAIL, NO_CONNECTION ": nothing listens there",
	  "that rank has ended or never started, or the address is of a wrong interface",
	  "read that rank's log; if it was running, check MASTER_ADDR and the firewall, and " CHOOSE_INTERFACE,
	  .brief = "refused connections", .codes = { ECONNREFUSED } },
	{ "job-connect", EFFECT, FAIL, NO_CONNECTION,
	  "the address is on a network that this host cannot reach, a firewall is in the way, or "
	  "that rank is not running",
	  CHOOSE_INTERFACE ", check MASTER_ADDR, and open TCP between the nodes",
	  .brief = "failed connections" },
	{ "job-loopback", NET_SUSPECT, NOTE,
	  "a rank offers a loopback address, which only its own host can reach", NULL,
	  CHOOSE_INTERFACE, .unless = SIGN(MOVED_DATA) },
	{ "job-ip-families", CAUSE, FAIL, "one rank offers an IPv4 address, and another IPv6", NULL,
	  CHOOSE_INTERFACE },
	{ "job-no-name", CAUSE, NOTE, "a host's name did not resolve at first",
	  .when = SIGN(WORKED) },
	{ "job-no-name", CAUSE, FAIL, "the name of the host where the ranks meet does not resolve",
	  NULL, "set MASTER_ADDR to an address, or to a name that every node resolves" },
	{ "job-port-taken", CAUSE, NOTE, "a TCP port was taken, and the job went on",
	  .when = SIGN(WORKED) },
	{ "job-port-taken", CAUSE, FAIL, "a rank could not listen on its TCP port",
	  "an earlier job still holds it, or two ranks were given the same",
	  "end the process that 'ss -ltnp' shows there, or choose another port (MASTER_PORT)" },
	{ "job-mixed-ranks", CAUSE, FAIL, "the ranks disagree about the job",
	  "they differ in the library's version, its variables, the network that they found, their "
	  "numbering or the sizes that they pass",
	  "run one image with the same variables on every node, and compare the nodes: mori check PEER" },
	{ "job-absent", EFFECT, FAIL, "some ranks never came to the meeting",
	  "they ended early or were not started, or they cannot reach rank 0",
	  "read the missing ranks' logs, check the job's size and MASTER_ADDR, and " CHOOSE_INTERFACE,
	  .brief = "ranks that never came" },

	/* What other ranks say when one has failed */
	{ "job-killed", EFFECT, FAIL,
	  "a rank was killed, as when its host or its job runs out of memory", NULL,
	  "raise the job's memory limit; the kernel log of that host tells if it was that",
	  "kernel.host", "killed ranks" },
	{ "job-crashed", ECHO, FAIL, "a rank crashed",
	  "in a communication library, that often means that parts of different builds are mixed",
	  "read the trace that follows the line, and see that the image has one version of that library",
	  .brief = "crashed ranks" },
	{ "job-closed", CAUSE, NOTE, "a peer closed its connection, as at the end of a job",
	  .when = SIGN(WORKED) | SIGN(FINISHED) | SIGN(RETRIED), .unless = SIGN(TRANSFER_FAILED) },
	{ "job-peer-lost", ECHO, FAIL, "another rank ended or dropped its connection",
	  "the cause is in that rank's log", OTHER_LOGS, .brief = "closed connections" },
	{ "job-closed", ECHO, FAIL, "another rank ended or dropped its connection",
	  "the cause is in that rank's log", OTHER_LOGS, .brief = "closed connections" },
	{ "job-kv-expired", SUSPECT, NOTE, "no decode server fetched a request's KV cache",
	  "the request was aborted; if none is ever fetched, the side channel offers a loopback address",
	  "set VLLM_NIXL_SIDE_CHANNEL_HOST to an address that the decode servers can reach" },
	{ "job-timeout", ECHO, FAIL, "a rank waited in vain for the others",
	  "one of them ended, is stuck or makes other calls, or packets are lost on the way",
	  "look for the rank that does not time out, and " CHECK_PATH, .brief = "timeouts" },
	{ "job-error", ECHO, FAIL, "the job's communication failed, and the log does not say why",
	  NULL, OTHER_LOGS, .brief = "general errors" },
	{ "job-engine-error", ECHO, FAIL,
	  "the job's transfers failed, and the log does not say why", NULL,
	  "give the logs of both ends, and the hosts' kernel logs, with --log, and " CHECK_PATH,
	  .brief = "general errors" },
	{ "job-remark", CAUSE, NOTE, "a library complained of something that mori does not know" },
	{ 0 },
};
