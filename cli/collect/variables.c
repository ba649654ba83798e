#include "cli/collect/variables.h"

#include <limits.h>
#include <strings.h>
#include <unistd.h>

#define NUMBER(min, max) MORI_VARIABLE_NUMBER, min, max
#define COUNT NUMBER(-1, INT_MAX)
#define BOOL MORI_VARIABLE_BOOL
#define SECONDS MORI_VARIABLE_SECONDS
#define SIZE MORI_VARIABLE_SIZE
#define WORD(list) MORI_VARIABLE_WORD, .words = list
#define LEVEL WORD("trace, debug, info, warn, error, critical")

const struct mori_variable mori_variables[] = {
	{ "MORI_RDMA_DEVICES" },
	{ "MORI_RDMA_SL", NUMBER(0, 15) },
	{ "MORI_RDMA_TC", NUMBER(0, 255) },
	{ "MORI_IB_GID_INDEX", NUMBER(-1, 255) },
	{ "MORI_IB_PATH_MTU", WORD("256, 512, 1024, 2048, 4096") },
	{ "MORI_IB_PKEY_INDEX", NUMBER(0, UINT16_MAX) },
	{ "MORI_IB_ENABLE_RELAXED_ORDERING", BOOL, .lenient = true },
	{ "MORI_ENABLE_DMABUF_REG", BOOL },
	{ "MORI_ENABLE_HOST_PROXY", BOOL },
	{ "MORI_ENABLE_RAIL_ONLY", BOOL },
	{ "MORI_ENABLE_SDMA", BOOL, .lenient = true },
	{ "MORI_DISABLE_AUTO_XGMI", BOOL },
	{ "MORI_DISABLE_P2P", BOOL, .lenient = true },
	{ "MORI_DISABLE_TOPO", BOOL, .lenient = true },
	{ "MORI_IGNORE_CPU_AFFINITY", BOOL, .lenient = true },
	{ "MORI_SOCKET_IFNAME", .local = true },
	{ "MORI_BOOTSTRAP_TIMEOUT", SECONDS },
	{ "MORI_NODE_ID", .local = true },
	{ "MORI_NUM_QP_PER_PE", NUMBER(1, INT_MAX) },
	{ "MORI_PERFTEST_PREFIX", MORI_VARIABLE_PRIVATE },
	{ "MORI_PROXY_FLUSH", BOOL },
	{ "MORI_QOS_CONFIG" },
	{ "MORI_TOOL_TIMEOUT" },
	{ "MORI_TOKEN", MORI_VARIABLE_PRIVATE },
	{ "MORI_JOB_ID", MORI_VARIABLE_PRIVATE },
	{ "MORI_UNIQUE_ID", MORI_VARIABLE_PRIVATE },
	{ "MORI_RANK", MORI_VARIABLE_PRIVATE },
	{ "MORI_WORLD_SIZE", MORI_VARIABLE_PRIVATE },
	{ "MORI_LOCAL_RANK", MORI_VARIABLE_PRIVATE },
	{ "MORI_LOCAL_WORLD_SIZE", MORI_VARIABLE_PRIVATE },
	{ "MORI_BOOTSTRAP_PORT", NUMBER(1, 65535) },
	{ "MORI_CPU_VECTORS", WORD("baseline, avx2, avx512"), .exact = true },
	{ "MORI_IBGDA_QUEUE_DEPTH", SIZE },
	{ "MORI_IBGDA_STRIPE_BYTES", SIZE },
	{ "MORI_SHMEM_QP_TIMEOUT", NUMBER(1, 31) },
	{ "MORI_SHMEM_TIMEOUT", SECONDS },
	{ "MORI_SHMEM_TRANSPORT", WORD("auto, rdma, ibgda, tcp"), .exact = true },
	{ "MORI_TRACE_EVENTS", NUMBER(1, 1 << 24) },
	{ "MORI_TRACE_FILE" },
	{ "MORI_SHMEM_BC" },
	{ "MORI_SHMEM_HEAP_SIZE", SIZE },
	{ "MORI_SHMEM_HEAP_TYPE", WORD("uncached, normal"), .lenient = true },
	{ "MORI_SHMEM_MODE", WORD("static_heap, vmm_heap, isolation"), .lenient = true },
	{ "MORI_SHMEM_VMM_CHUNK_SIZE", SIZE, .lenient = true },
	{ "MORI_EP_LAUNCH_CONFIG_MODE", WORD("manual, auto") },
	{ "MORI_FP8_COMBINE_SCALE_DIM", COUNT, .lenient = true },
	{ "MORI_IO_SL", NUMBER(0, 15) },
	{ "MORI_IO_TC", NUMBER(0, 255) },
	{ "MORI_IO_TC_DISABLE", BOOL, .lenient = true },
	{ "MORI_IO_CHUNK_BYTES", SIZE },
	{ "MORI_IO_CP_TIMEOUT_MS", COUNT, .lenient = true },
	{ "MORI_IO_ENABLE_CHUNKING", BOOL, .lenient = true },
	{ "MORI_IO_ENABLE_NOTIFICATION", BOOL },
	{ "MORI_IO_FLUSH", BOOL },
	{ "MORI_IO_MAX_CHUNKS", COUNT, .lenient = true },
	{ "MORI_IO_NUM_NICS_PER_TRANSFER", NUMBER(0, 16) },
	{ "MORI_IO_NUM_WORKER_THREADS", COUNT, .lenient = true },
	{ "MORI_IO_POLL_CQ_MODE", NUMBER(0, 1) },
	{ "MORI_IO_POST_BATCH_SIZE", COUNT },
	{ "MORI_IO_QP_MAX_CQE", COUNT, .lenient = true },
	{ "MORI_IO_QP_MAX_INLINE_DATA", COUNT, .lenient = true },
	{ "MORI_IO_QP_MAX_MSG_SGE", NUMBER(0, 64) },
	{ "MORI_IO_QP_MAX_SGE", NUMBER(0, 64) },
	{ "MORI_IO_QP_MAX_SEND_WR", NUMBER(0, 1 << 20) },
	{ "MORI_IO_QP_PER_TRANSFER", NUMBER(0, 32) },
	{ "MORI_IO_QP_TIMEOUT", NUMBER(1, 31) },
	{ "MORI_IO_TIMEOUT_MS", NUMBER(1, INT_MAX) },
	{ "MORI_IO_TRANSPORT", WORD("rdma, tcp") },
	{ "MORI_IO_MAX_REGION_BYTES", SIZE },
	{ "MORI_IO_WINDOW_BYTES", SIZE },
	{ "MORI_IO_RAIL_AFFINITY", BOOL },
	{ "MORI_IO_RDMA_NIC_IDX", COUNT, .lenient = true },
	{ "MORI_IO_SQ_BACKOFF_TIMEOUT_US", COUNT, .lenient = true },
	{ "MORI_GLOBAL_LOG_LEVEL", LEVEL, .lenient = true },
	{ "MORI_APP_LOG_LEVEL", LEVEL, .lenient = true },
	{ "MORI_CORE_LOG_LEVEL", LEVEL, .lenient = true },
	{ "MORI_IO_LOG_LEVEL", LEVEL, .lenient = true },
	{ "MORI_OPS_LOG_LEVEL", LEVEL, .lenient = true },
	{ "MORI_SHMEM_LOG_LEVEL", LEVEL, .lenient = true },
	/* RCCL shares the fabric with every job. */
	{ "NCCL_IB_DISABLE" },
	{ "NCCL_IB_GID_INDEX" },
	{ "NCCL_IB_HCA" },
	{ "NCCL_IB_SL" },
	{ "NCCL_IB_TC" },
	{ "NCCL_NET" },
	{ "NCCL_P2P_DISABLE" },
	{ "NCCL_SOCKET_FAMILY" },
	{ "NCCL_SOCKET_IFNAME", .local = true },
	{ "GLOO_SOCKET_IFNAME", .local = true },
	{ "ROCR_VISIBLE_DEVICES", MORI_VARIABLE_GPUS, .local = true },
	{ "HIP_VISIBLE_DEVICES", MORI_VARIABLE_GPUS, .local = true },
	{ "CUDA_VISIBLE_DEVICES", MORI_VARIABLE_GPUS, .local = true },
	{ "HSA_ENABLE_IPC_MODE_LEGACY", .local = true },
	/* These are only shown. */
	{ "HSA_ENABLE_SDMA", .local = true },
	{ "HSA_FORCE_FINE_GRAIN_PCIE", .local = true },
	{ "HSA_NO_SCRATCH_RECLAIM", .local = true },
	{ "HSA_OVERRIDE_GFX_VERSION", .local = true },
	{ 0 },
};

json_t *mori_variables_read(void)
{
	json_t *values = json_object();

	for (const struct mori_variable *variable = mori_variables; variable->name; variable++) {
		const char *value = getenv(variable->name);

		if (value && variable->kind != MORI_VARIABLE_PRIVATE &&
		    (*value || variable->kind == MORI_VARIABLE_GPUS))
			mori_json_set_text(values, variable->name, value);
	}
	return values;
}

json_t *mori_variables_unknown(void)
{
	json_t *names = json_array();

	for (char **entry = environ; *entry; entry++) {
		MORI_AUTO_FREE char *name =
			mori_format("%.*s", (int)MIN(strcspn(*entry, "="), 80), *entry);
		const struct mori_variable *known = mori_variables;

		while (known->name && strcmp(known->name, name))
			known++;
		if (!known->name && !strncasecmp(name, "MORI_", strlen("MORI_")))
			json_array_append_new(names, mori_json_new_text(name));
	}
	return names;
}
