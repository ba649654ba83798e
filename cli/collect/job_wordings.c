#include "cli/collect/job_wordings.h"

#include <infiniband/verbs.h>

#include "runtime/base/util.h"

#define CONTEXT MORI_JOB_CONTEXT
#define OPENING MORI_JOB_OPENING
#define ERRNO MORI_JOB_ERRNO

/* A completion status in libibverbs' words, by its constant, and as UCX has it from mlx5. */
#define STATUS(name, words)                                                                        \
	{                                                                                          \
		"job-completion", "IBV_WC_" #name "|" words, MORI_JOB_CODE, IBV_WC_##name          \
	}
#define ASYNC(name, words)                                                                         \
	{                                                                                          \
		"job-async", "event*IBV_EVENT_" #name "|" words, MORI_JOB_CODE, IBV_EVENT_##name   \
	}
#define CALL(name, words)                                                                          \
	{                                                                                          \
		"job-call", words, MORI_JOB_CALL, .call = (name)                                   \
	}

const struct mori_job_wording mori_job_wordings[] = {
	/* Lines of working jobs that a later row would match */
	{ "job-harmless",
	  "mori: debug: |NCCL INFO HINT: |Call to ibv_query_ece|Call to ibv_set_ece|"
	  "[Service thread] Connection closed by localRank|"
	  "inotify*oo many open files|directory watch: Too many open files|"
	  "RegisterRdmaMemoryRegionAuto * registration failed (|"
	  "client_support.cc*Call to bind failed|Missing \"amd_iommu=on\"|"
	  "rocprofiler-register failed|[Service thread] Accept failed Resource temporarily|"
	  "socketFinalizeAccept: wrong magic",
	  CONTEXT },

	/* Limits */
	{ "job-files", "Too many open files|too many open files|max open files limit|"
		       "descriptors, and ulimit -Hn is" },
	{ "job-shm", "failed to extend /dev/shm|creating shared memory segment|"
		     "Unable to allocate shared memory|failed to create shared memory file|"
		     "posix_fallocate failed|check that /dev/shm|insufficient shared memory (shm)|"
		     "unable to write to file </torch_|shmget(*failed: No space left" },
	{ "job-bus-error",
	  "Caught signal 7 |(SIGBUS) received by PID|Fatal Python error: Bus error|"
	  "Bus error (core dumped)|killed by signal: Bus error|Signal: Bus error" },
	{ "job-threads", "pthread_create*Resource temporarily unavailable|can't start new thread|"
			 "Thread creation failed: Resource temporarily" },
	{ "job-ptrace",
	  "process_vm_readv*Operation not permitted|process_vm_writev*Operation not permitted|"
	  "open(file_name=/proc/*failed: Permission denied" },
	{ "job-shm-numa", "attaching to shared memory segment *(size 0)" },
	{ "job-shm-apart", "attaching to shared memory segment|mm ep failed to connect to remote" },
	{ "verbs-memlock", "RLIMIT_MEMLOCK is |disabled because max locked memory" },
	{ "job-heap", "Out of static heap memory|Out of heap memory! Requested|bytes in VMM heap|"
		      "the heap has no room for|Not enough space for allocating memory" },
	{ "job-capacity", "rows, and has room for |found too many rows for|"
			  "<= num_max_dispatch_tokens_per_rank" },
	{ "job-expert-ids", "expert ids were neither -1 nor" },
	{ "job-large-region", "exceeds device max_mr_size" },
	{ "job-queue-full", "SQ full" },
	{ "job-notify", "ibv_post_send (notify) failed with 12" },

	/* Asynchronous events */
	ASYNC(PORT_ERR, "sync *event* port error"),
	ASYNC(PORT_ACTIVE, "sync *event* port active"),
	ASYNC(GID_CHANGE, "GID table change"),
	ASYNC(DEVICE_FATAL, "local catastrophic error"),
	ASYNC(CQ_ERR, "sync *event* CQ error|mori: error: *: CQ error"),
	ASYNC(QP_FATAL, "local work queue catastrophic error"),
	ASYNC(QP_REQ_ERR, "invalid request local work queue error"),
	ASYNC(QP_ACCESS_ERR, "local access violation work queue error"),
	ASYNC(LID_CHANGE, "sync *event* LID change"),

	/* Completions */
	{ "job-completion",
	  "Got completion*with error |Got completion*with status=|"
	  "cqe with error |Failed status |ibv_poll_cq failed, status: |CQE error: *status=|"
	  "error polling * status number ",
	  MORI_JOB_NUMBER },
	STATUS(RETRY_EXC_ERR, "transport retry counter exceeded|Transport retry count exceeded|"
			      "(synd 0x15 "),
	STATUS(RNR_RETRY_EXC_ERR, "RNR retry counter exceeded|Receive-no-ready retry|(synd 0x16 "),
	STATUS(LOC_PROT_ERR, "local protection error|(synd 0x4 "),
	STATUS(LOC_LEN_ERR, "local length error|(synd 0x1 "),
	STATUS(LOC_QP_OP_ERR, "local QP operation error|(synd 0x2 "),
	STATUS(LOC_ACCESS_ERR, "local access error|(synd 0x11 "),
	STATUS(BAD_RESP_ERR, "bad response error|(synd 0x10 "),
	STATUS(REM_INV_REQ_ERR, "remote invalid request|(synd 0x12 "),
	STATUS(REM_ACCESS_ERR, "remote access error|(synd 0x13 "),
	STATUS(REM_OP_ERR, "remote operation error|(synd 0x14 "),
	STATUS(WR_FLUSH_ERR, "Work Request Flushed Error|(synd 0x5 |CQ poll round summary"),

	/* Devices */
	{ "verbs-abi", "Warning: Driver * does not support the kernel ABI", MORI_JOB_NAME },
	{ "verbs-abi", "does not support the kernel ABI of" },
	{ "verbs-provider", "couldn't load driver '", MORI_JOB_NAME },
	{ "verbs-no-driver",
	  "no userspace device-specific driver found|device detected but lib*not available at runtime" },
	{ "job-no-verbs",
	  "Failed to open libibverbs|Unable to dlopen libibverbs|libibverbs not found on the system" },
	{ "job-needs-verbs", "libibverbs.so*: cannot open shared object file", ERRNO },
	{ "job-no-device", "NET/IB : No device found|NET/IBP : No device found" },
	{ "job-wants-device",
	  "No RDMA devices found|Found 0 HCAs|No active RDMA device; falling back" },
	{ "job-needs-device",
	  "No available RNIC|No IB devices found|Did not detect devices|no active RDMA device|"
	  "no active IB device|there is no RDMA NIC|no RDMA NIC is active|no rdma device found|"
	  "Unable to find the Infiniband/RoCE device|Failed to get IB devices list|"
	  "Failed to initialize any NET plugin|Error: network IB not found|"
	  "no usable transports/devices|has an RDMA NIC, and rank|availDevices.size() > 0" },
	{ "job-device-name",
	  "IB device * not found|network device*not available, please use|No matched device found|"
	  "libibverbs does not list it" },
	{ "job-device-closed",
	  "NET/IB : Unable to open device|ibv_open_device*failed|Couldn't get context for the device|"
	  "is not accessible for read/write|/dev/infiniband/* does not exist|"
	  "mori: error: *: open: " },
	{ "job-port-down",
	  "Port number * state is Down|Port number * state is Init|Device * port not active|"
	  "mori: error: *: port * is not active" },
	{ "job-no-gid", "No suitable GID found|GID is NULL|Failed to query user-specified gid|"
			"Failed to auto-detect a valid GID|failed to select a valid RDMA GID|"
			"failed to find a gid which|ERROR *invalid gid[|has no GID table entries|"
			"has no associated network device|"
			"mori: error: *: it has no GID|the chosen GID slot is empty" },
	{ "job-gid-gap", "failed in ncclIbRoceGetVersionNum|Failed to query GID" },
	{ "job-link-layers", "Try selecting NICs of only one link|with different link_layer|"
			     "one end is InfiniBand, the other Ethernet" },
	{ "job-no-route", "UCX *ERROR *no * transport to |failed to select lane for" },

	/* Verbs calls */
	CALL("ibv_reg_mr",
	     "Failed to register memory|Couldn't allocate MR|RegisterRdmaMemoryRegion*failed|"
	     "cannot register * bytes of|mem registration failed|Couldn't register *MR|ailed to register MR"),
	{ "job-registration",
	  "failed to register address|Mooncake memory registration failed|failed to create mr|"
	  "failed to ucp_mem_map" },
	CALL("ibv_modify_qp",
	     "ailed to modify QP|error modifying QP|: find a path to |mlx5dv_devx_obj_modify*RTR|"
	     "Unable to Connect the HCA's|: make a queue pair ready|mori: *: ibv_modify_qp to RT"),
	CALL("rdma_resolve_addr",
	     "times ADDR_ERROR - aborting|rdma_resolve_addr*failed|"
	     "rdma_resolve_route*failed|RDMA_CM_EVENT_ADDR_ERROR; error|Unexpected CM event|"
	     "Unable to perform rdma_client function|rdma_bind_addr failed"),
	CALL("ibv_create_ah", "Unable to create ah|Unable to create address handler"),
	CALL("ibv_create_qp",
	     "Failed to create QP|Unable to create QP|failed to create * QP |"
	     "UCX *failed to create qp|: create a queue pair of|mori: *: ibv_create_qp, "),
	CALL("ibv_create_cq", "Failed to create completion queue|Couldn't create CQ|"
			      ": create a completion queue of|mori: *: ibv_create_cq, "),
	CALL("ibv_alloc_pd", "Couldn't allocate PD|allocate new protection domain|"
			     ": allocate a protection domain|mori: *: ibv_alloc_pd: "),
	CALL("ibv_post_send",
	     "Couldn't post send|mori: error: *: post a request|mori: error: *: ibv_post_send: "),
	CALL("ibv_get_device_list",
	     "mori: error: *: list RDMA devices|mori: error: *: ibv_get_device_list: "),
	CALL("ibv_query_port",
	     "mori: error: *: query port |Failed to query port |Unable to query port|"
	     "mori: error: *: ibv_query_port, "),
	CALL("mlx5dv_devx_alloc_uar", "cannot allocate mlx5dv_devx_uar"),
	CALL(NULL, "ibv_reg*fail|ibv_exp_*fail|ibv_create*fail|ibv_modify*fail|ibv_query*fail|"
		   "ibv_alloc*fail|ibv_post*fail|ibv_poll*fail|ibv_get_*fail|ibv_fork*fail|"
		   "mlx5dv_*fail|bnxt_re_dv_*fail|Failed to ibv_|Error in mlx5dv_|"
		   "mori: error: *ibv_"),

	/* Transfers */
	{ "job-no-path",
	  "mori: error: * cannot reach rank |unhandled timeout error|transport error: Endpoint timeout|"
	  "Endpoint timeout was not handled" },
	{ "job-unregistered",
	  "Memory region not registered by any active device|No rkey for MR access|"
	  "Failed to get segment descriptor for segment|rkey not found for |lkey not found for " },
	{ "job-handshake",
	  "received packet mismatch|Peer NIC * not found in |Handshake rejected by|"
	  "Rejected handshake request by|descriptors are from different runs" },

	/* GPU memory and the platform */
	{ "job-no-peer-memory",
	  "neither nv_peer_mem|Couldn't enable GPUDirect RDMA|DMA BUF supported required|"
	  "Failed to retrieve dmabuf|Peermem is not supported|"
	  "DMA-BUF is not supported on this GPU" },
	{ "job-no-gdr", "GDRDMA not enabled|DMA_BUF_SUPPORT Failed|should be set for DMA_BUF" },
	{ "job-ucx-no-gpu", "VRAM memory is detected as host|UCX CUDA support was not found|"
			    "transport* 'rocm*not available|transport* 'cuda*not available" },
	{ "job-ibgda",
	  "init failed for transport: IBGDA|cannot allocate buffer on the specified memory|"
	  "is not enumerated as an mlx5 device|cudaHostRegister with IoMemory failed" },
	{ "job-ipc", "hipIpcGetMemHandle*fail|hipIpcGetMemHandle*invalid argument|"
		     "hip device *: cannot make an IPC handle" },
	{ "job-ipc-open",
	  "IpcOpenMemHandle*fail|IpcOpenMemHandle*invalid|failed to peer with device|"
	  "cannot map another process's memory" },
	{ "job-no-p2p", "peer access is not supported between|peer mapping resources exhausted|"
			"WARN P2P is disabled between NVLINK connected" },
	{ "job-nvls",
	  "nvls.cc:*Cuda failure|Failed to bind NVLink SHARP|system not yet initialized|"
	  "MNNVL*is available but not working" },
	{ "job-atomics", "atomics not enabled, hostcall|Pcie atomics not enabled|"
			 "the operation cannot be performed in the present state" },
	{ "job-gpu-driver",
	  "driver version is insufficient|Driver/library version mismatch|"
	  "unsupported display driver|forward compatibility was attempted|"
	  "driver on your system is too old|compiled with an unsupported toolchain" },
	{ "job-gpu-broken",
	  "uncorrectable ECC error|uncorrectable NVLink error|nvmlDeviceGetHandleByIndex(*failed|"
	  "peer GPU memory over nvlink or a hardware error" },
	{ "job-gpu-index", "invalid device ordinal|'hipErrorInvalidDevice'|Invalid number of GPUs|"
			   "mori: error: *there is no * device *; the devices are" },
	{ "job-library-mix",
	  "Error*undefined symbol: nccl|Error*undefined symbol: nvshmem|"
	  "ImportError*version `IBVERBS_|ImportError*version `MLX5_|symbol lookup error: |"
	  "device library version does not match" },
	{ "job-iommu", "Missing \"iommu=pt\"" },
	{ "job-fine-grain", "Missing \"HSA_FORCE_FINE_GRAIN_PCIE" },
	{ "job-numa", "NUMA auto balancing enabled" },
	{ "job-scratch", "HSA_NO_SCRATCH_RECLAIM=1 must be set" },
	{ "job-no-gpu",
	  "Unable to open /dev/kfd|no ROCm-capable device is detected|"
	  "No HIP GPUs are available|ROCk module is NOT loaded|"
	  "no CUDA-capable device is detected|Couldn't initialize ROCm device|"
	  "mori: error: *no hip device: |mori: error: *no cuda device: |RSMI_STATUS_INIT_ERROR" },
	{ "job-gpu-code",
	  "invalid device function|hipErrorNoBinaryForGpu|no kernel image is available|"
	  "hipErrorInvalidKernelFile|invalid kernel file|device kernel image is invalid|"
	  "mori: error: *cannot load kernels on" },
	{ "job-same-gpu", "Duplicate GPU detected" },
	{ "job-topology",
	  "NCCL WARN Could not find real path of /sys/class/pci_bus|Failed to find reverse path|"
	  "WARN Could not open XML topology file|WARN XML Parse|WARN Could not find NET with id|"
	  "No path computed to go from|tried to create too many nodes|Error : ring * does not |"
	  "No transport found for rank|Attribute * of node * not found" },
	{ "job-gpu-memory",
	  "HIP out of memory|CUDA out of memory|failure *out of memory'|"
	  "less than desired GPU memory utilization|The memory capacity is unbalanced|"
	  "HIP error: out of memory|CUDA error: out of memory|hipErrorOutOfMemory|"
	  "HSA_STATUS_ERROR_OUT_OF_RESOURCES|mori: error: *cannot allocate *out of memory" },
	{ "job-gpu-fault",
	  "Memory access fault by GPU|an illegal memory access was encountered|"
	  "HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION|HSA_STATUS_ERROR_MEMORY_FAULT|"
	  "device-side assert triggered" },
	{ "job-gpu-buffers", "Failed to CUDA calloc|Failed to CUDA malloc|cuMemCreate failed" },
	{ "job-gpu-hang", "HW Exception by GPU node" },

	/* Bootstrap */
	{ "job-no-id", "do not tell this job from others" },
	{ "job-other-job", "but a rank of another job did|its port belongs to another job" },
	{ "job-setting",
	  "mori: error: *MORI_* is '*'; expected |mori: error: *MORI_* is '*'; use |"
	  ", or 0 for the default|does not say where rank 0 is|MORI_UNIQUE_ID is not an id|"
	  "Invalid NCCL_COMM_ID|Invalid RDMA config: |environment variable * expected, but not set" },
	{ "job-side-channel", "Remote NIXL agent engine ID mismatch" },
	{ "job-metadata", "StoragePlugin: unable to set|StoragePlugin: unable to put|"
			  "Duplicate rpc_meta key|RdmaTransport: cannot publish segments" },
	{ "job-no-interface",
	  "no socket interface found|Socket creation failed : Address family|"
	  "NET/Socket : no interface found|No IP interface found|"
	  "No usable listening interface|Unable to find address for|Unable to find interface for|"
	  "No interface found in the same subnet|Failed to find suitable network interface|"
	  "Failed to find non-loopback network|Network interface not found|"
	  "no running interface of that name|is up and has an address|not valid LAN address found" },
	{ "job-loopback", "Using the loopback address as fallback|Bootstrap : Using *lo:127.|"
			  "Bootstrap: Using lo:127.|Using interface lo:127." },
	{ "job-ip-families", "ss1.ss_family == ss2.ss_family" },
	{ "job-no-name", "error encountered when getting address info|the host of rank 0, '|"
			 "network addresses of * cannot be retrieved (gai error: -2" },
	{ "job-port-taken",
	  "server socket has failed to listen on any|EADDRINUSE, message|Couldn't listen to port|"
	  "Error: Address already in use|Error: [Errno 98] Address already in use|"
	  "WARN Call to bind failed|SocketHandShakePlugin: bind|bootstrap: cannot listen on" },
	{ "job-mixed-ranks",
	  "Message truncated : received|message truncated : receiving|collective mismatch error|"
	  "mismatch in rank count|has already checked in|socketFinalizeAccept*: wrong type|"
	  "op.preamble.length <= op.nbytes|two processes claim to be rank|ranks, and rank 0 expects|"
	  "has a different number of devices|NIXL compatibility hash mismatch| mismatch: local=|"
	  " runs libmori |has a heap of * bytes, and rank| device, and rank * a |"
	  "mori: error: * on rank *, and * on rank |every node needs as many|"
	  "are on different machines, " },
	{ "job-node-size", "Assertion*num_ranks * NUM_MAX_NVL_PEERS" },
	{ "job-bad-call", "argcheck.cc:*NCCL WARN |WARN Invalid rank requested" },
	{ "job-mixed-calls",
	  "Detected mismatch between collectives|DDP expects same model across all ranks|"
	  "', and rank * at '|bytes, and rank * gives|bytes, and rank * allocates |"
	  "bytes, and the job (in live allocation|have not freed alike|"
	  "have not freed or aligned alike|made the call with another size|"
	  "made a call that differs|sends another type, or differs|bytes, and this rank of " },
	{ "job-connect",
	  "mori: error: *: connect to |"
	  "onnect to * failed : |onnect * exceeded error retry|socketPollConnect*failed with|"
	  "socketPollConnect: Connect to|Connect: exceeded retries|Connect: exceeded timeouts|"
	  "Call to connect failed|Call to connect timeout|connectFullMesh failed|"
	  "gloo/transport/tcp/*] connect |failed to connect, willRetry|"
	  "client socket has timed out after|client socket has failed to connect to any|"
	  "Couldn't connect to *:|SocketHandShakePlugin: connect()|connect(fd=*failed|"
	  "failed to connect to root|failed to connect to next rank|Rank * failed to connect to peer|"
	  "rank * did not answer at|StoragePlugin: unable to connect|"
	  "Call to recv from * failed : Connection refused|socketPollConnect poll() returned|"
	  "RendezvousConnectionError|failed to connect/validate to host * - timed out|"
	  "nvshmemx_api.h*timed out",
	  ERRNO },
	{ "job-absent", "clients joined|did not come within|AcceptSocket timed out|"
			"Timed out initializing process group|"
			"RendezvousTimeoutError" },

	/* What other ranks say when one has failed */
	{ "job-killed",
	  "(SIGKILL) received by PID|exited on signal 9 |oom_kill event|oom-kill event" },
	{ "job-crashed", "Fatal Python error: Segmentation fault|(SIGSEGV) received by PID|"
			 "Caught signal 11 |exited on signal 11 " },
	{ "job-closed",
	  "Connection closed by remote peer|Socket recv failed while|"
	  "Call to *failed : Broken pipe|Call to *: Connection reset",
	  ERRNO },
	{ "job-peer-lost",
	  "Connection closed by peer [|gloo/transport/tcp/*Connection reset|remote process exited or there was a network|"
	  "NIXL_ERR_REMOTE_DISCONNECT|mori: *: lost rank |mori: *lost the connection to|"
	  "Unable to read from socket/rdma_cm|"
	  "Failed to exchange * between server and client|ethernet_read_keys: Couldn't read|"
	  "mori: error: *: rank * has ended|mori: error: * has lost rank |has masked this rank|"
	  "this rank is cut off from most of the job|"
	  "store->get(*got error: *Connection|store->get(*got error: failed to recv" },
	{ "job-kv-expired", "retrieved by 0 decode worker" },
	{ "job-first-timeout", "collective operation timeout: WorkNCCL(SeqNum=1," },
	{ "job-timeout",
	  "mori: error: *timed out after|no completion on its loopback QP|"
	  "Watchdog caught collective operation timeout|DeepEP timeout |DeepEP error: *timeout|"
	  "DeepEP *timeout, |DeepEP *timeout (|"
	  "gloo/transport/tcp/*Timed out waiting|in KVPoll.WaitingForInput|in KVPoll.Bootstrapping|"
	  "mori: error: *timed out waiting for|mori: error: *rank * has stalled|its proxy is stuck|"
	  "has run no kernel for the proxy|is still on its way to rank|does not answer, and writes|"
	  "Error: Socket Timeout|store->get(*got error: Socket Timeout|wait timeout after *ms, keys|"
	  "failed to pass monitoredBarrier" },
	{ "job-gpu-call", "WARN Cuda failure|WARN HIP failure|Test CUDA failure|Test HIP failure|"
			  "unspecified launch failure" },
	{ "job-gpu-error", "ncclUnhandledCudaError|unhandled cuda error" },
	{ "job-error", "ncclInvalidUsage|ncclSystemError|ncclInternalError|unhandled system error|"
		       "Test NCCL failure|Failed to execute operation|"
		       "communicator encountered a fatal error|NCCL failure common.cu" },
	{ "job-engine-error",
	  "Error: NIXL_ERR_|Failed to complete transfers after|batch data transfer timeout|"
	  "Failed: Assertion error|Assertion failed: *, condition: |bootstrap_init failed|"
	  "NIXL_ERR_BACKEND|uct_iface_open(*failed|nvshmem setup connections failed|"
	  "nvshmem initialization failed|building transport map failed|connect EPS failed|"
	  "Unable to initialize any transports|"
	  "Couldn't create IB resources|KVTransferError|"
	  "Mooncake transfer failed|Transfer Engine initialization failed|NIXL transfer failure|"
	  "UCX endpoint create failed|called before NVSHMEM initialization|its loopback QP failed|"
	  "failed with error: TRANSFER_FAIL|Check failed: ncclIb" },

	{ "job-failed",
	  "ChildFailedError|ProcessExitedException|Primary job  terminated normally|"
	  "srun: error: *Exited with exit code|Aborted (core dumped)|Fatal Python error: Aborted|"
	  "terminate called after throwing|Engine core initialization failed|"
	  "Check failure stack trace|EngineCore failed to start|"
	  "Scheduler hit an exception|exits with return code = |Assertion `*' failed" },

	/* Messages that no row above tells more of */
	{ "job-routine-event",
	  "Got async event|Got async error event|Got non-fatal async event|IB Async event on|"
	  "Received context async event|RDMA async event",
	  OPENING },
	{ "job-completion",
	  "got completion with error|send completion with error|Completion with error at|"
	  "Got CQE with error|CQE error: |Process failed for slice|with status=IBV_WC_",
	  OPENING },
	{ "job-remark", "NCCL WARN |UCX  ERROR |UCX ERROR ", OPENING },
	{ "job-own-error", "mori: error: ", OPENING },

	/* What the job was doing, which decides between causes */
	{ "job-tcp-asked",
	  "NCCL_IB_DISABLE set by environment to 1|NCCL_NET set by environment to Socket|"
	  "is using tcp as its protocol|MC_FORCE_TCP is set",
	  CONTEXT },
	{ "job-hca-set", "NCCL_IB_HCA set to", CONTEXT },
	{ "job-link-local", "LID: 0, GID: (GID_Index *) fe:80:| GID: 254:128:", CONTEXT },
	{ "job-one-node", " nNodes 1 ", CONTEXT },
	{ "job-nodes", " nNodes * localRanks ", CONTEXT },
	{ "job-sockets", "Using network Socket|Using internal Network Socket" },
	{ "job-via-sockets", "] via NET/Socket", CONTEXT },
	{ "job-via-network", "] via NET/", CONTEXT },
	{ "job-rdma", "NET/IB : Using [|Using network IB|] RDMA device: ", CONTEXT },
	{ "job-gpu-buffer", "allocated GPU buffer|bytes of GPU buffer|Using ROCm Device", CONTEXT },
	{ "job-finished", "- Destroy COMPLETE", CONTEXT },
	{ "job-serving",
	  "Application startup complete|server is fired up|Avg generation throughput|"
	  "gen throughput (token/s)|Processed prompts: 100%|Graph capturing finished",
	  CONTEXT },
	{ "job-working",
	  "# Avg bus bandwidth|combine bandwidth: |step *: loss |{'loss': | lm loss: |train_loss|"
	  "# Out of bounds values : 0 OK|poch * loss: |poch * Loss: |'train_runtime'",
	  CONTEXT },
};

const size_t mori_job_wording_count = ARRAY_SIZE(mori_job_wordings);
