/*
 * The proxy's access to its own heap. The CPU cannot store to a GPU's memory, so with RDMA the NIC
 * sets flags, through a loopback QP. Without it, and for atomics, the GPU does it as a task.
 */
#include "kernels/shmem/args.h"
#include "runtime/proxy/state.h"

static bool on_gpu(const struct mori_proxy *proxy)
{
	return mori_gpu_info(proxy->config.gpu)->kind != MORI_DEVICE_CPU;
}

/* Registers the heap a second time, strictly ordered. The CPU needs that for the last page only. */
static int register_strictly(struct mori_proxy *proxy)
{
	const struct mori_proxy_config *config = &proxy->config;
	uint64_t offset = on_gpu(proxy) ? 0 : config->heap_bytes - MORI_NET_PAGE;
	struct mori_net_mr_config mr = { config->heap + offset, config->heap_bytes - offset,
					 .readable = true, .strict_order = true,
					 .gpu = on_gpu(proxy) ? config->gpu : NULL };

	proxy->strict_offset = offset;
	return mori_net_mr_set_register(config->device, &mr, proxy->heap_mrs.mr_size,
					&proxy->strict_mrs);
}

int mori_own_heap_open(struct mori_proxy *proxy)
{
	const struct mori_proxy_config *config = &proxy->config;
	int err = on_gpu(proxy) ? mori_task_queue_open(config, &proxy->tasks) : 0;

	if (!err && config->device->rdma && config->flush)
		err = register_strictly(proxy);
	if (!err && config->device->rdma)
		err = mori_loopback_open(config->device, (int64_t)(config->timeout * MORI_SECOND),
					 &proxy->loopback);
	return err;
}

void mori_own_heap_close(struct mori_proxy *proxy)
{
	mori_loopback_close(proxy->loopback);
	mori_net_mr_set_deregister(&proxy->strict_mrs);
	mori_task_queue_close(proxy->tasks);
}

/* With no flush, the heap's only MRs are strict. */
static const struct mori_net_mr *strict_mr(const struct mori_proxy *proxy, uint64_t offset)
{
	const struct mori_net_mr_set *set =
		proxy->config.flush ? &proxy->strict_mrs : &proxy->heap_mrs;

	return set->mrs[(offset - proxy->strict_offset) / set->mr_size];
}

int mori_own_heap_add_flush(struct mori_proxy *proxy)
{
	uint64_t scratch = proxy->config.heap_bytes - sizeof(uint64_t);

	/* Without RDMA, this thread has copied the data itself. */
	if (!proxy->config.flush || !proxy->loopback)
		return 0;
	return mori_loopback_add_flush(proxy->loopback, strict_mr(proxy, scratch),
				       proxy->config.heap + scratch);
}

int mori_own_heap_flush(struct mori_proxy *proxy)
{
	int err = mori_own_heap_add_flush(proxy);

	proxy->unflushed_reads = false;
	return err ? err : mori_own_heap_finish(proxy);
}

bool mori_own_heap_nic_stores(const struct mori_proxy *proxy)
{
	return proxy->tasks && proxy->loopback;
}

int mori_own_heap_post(struct mori_proxy *proxy)
{
	return proxy->loopback ? mori_loopback_post(proxy->loopback) : 0;
}

int mori_own_heap_poll(struct mori_proxy *proxy)
{
	return proxy->loopback ? mori_loopback_poll(proxy->loopback) : 0;
}

int mori_own_heap_store(struct mori_proxy *proxy, uint64_t offset, uint64_t value)
{
	uint64_t *word = (uint64_t *)(proxy->config.heap + offset);

	if (mori_own_heap_nic_stores(proxy))
		return mori_loopback_store(proxy->loopback, strict_mr(proxy, offset), word, value);
	if (proxy->tasks)
		return mori_task_queue_store(proxy->tasks, word, value);
	__atomic_store_n(word, value, __ATOMIC_RELEASE);
	return 0;
}

int mori_own_heap_finish(struct mori_proxy *proxy)
{
	if (proxy->loopback)
		return mori_loopback_finish(proxy->loopback);
	return proxy->tasks ? mori_task_queue_finish(proxy->tasks) : 0;
}

static uint64_t atomic_on_host(uint64_t *word, enum mori_op op, uint64_t value, uint64_t expected)
{
	switch (op) {
	case MORI_OP_SET:
		return __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST);
	case MORI_OP_ADD:
		return __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST);
	case MORI_OP_AND:
		return __atomic_fetch_and(word, value, __ATOMIC_SEQ_CST);
	case MORI_OP_OR:
		return __atomic_fetch_or(word, value, __ATOMIC_SEQ_CST);
	case MORI_OP_XOR:
		return __atomic_fetch_xor(word, value, __ATOMIC_SEQ_CST);
	case MORI_OP_COMPARE_SWAP:
		__atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_SEQ_CST,
					    __ATOMIC_SEQ_CST);
		return expected;
	default:
		return __atomic_load_n(word, __ATOMIC_SEQ_CST);
	}
}

int mori_own_heap_atomic(struct mori_proxy *proxy, const struct mori_control_message *message,
			 uint64_t *old)
{
	uint64_t *word = (uint64_t *)(proxy->config.heap + message->word);
	enum mori_op op = message->op - MORI_RING_ATOMIC;
	int err = mori_own_heap_finish(proxy);

	if (err)
		return err;
	if (proxy->tasks)
		return mori_task_queue_atomic(proxy->tasks, word, op, message->value,
					      message->expected, old);
	*old = atomic_on_host(word, op, message->value, message->expected);
	return 0;
}
