/*
 * The proxy's access to its own heap. The CPU cannot store to a GPU's memory, and a copy might
 * queue behind the kernel that waits for it, so with RDMA the NIC does it, through a loop of its
 * own. A read on that loop also pushes the NIC's earlier writes all the way to the GPU.
 */
#include <sched.h>

#include "runtime/base/clock.h"
#include "runtime/proxy/state.h"

int mori_landing_open(struct mori_proxy *proxy)
{
	struct mori_landing *landing = &proxy->landing;
	struct mori_net_device *device = proxy->config.device;
	struct mori_net_queue_config config = {
		.depth = MIN(MORI_PROXY_BATCH, device->limits.queue_depth), .reads = true
	};
	int err;

	landing->depth = config.depth;
	if (!device->rdma)
		return 0;
	err = mori_net_cq_create(device, 2 * config.depth, &landing->cq);
	for (int i = 0; i < 2 && !err; i++)
		err = mori_net_queue_create_with(landing->cq, &config, &landing->ends[i]);
	for (int i = 0; i < 2 && !err; i++)
		err = mori_net_queue_connect(landing->ends[i], &landing->ends[!i]->address);
	return err;
}

void mori_landing_close(struct mori_proxy *proxy)
{
	for (int i = 0; i < 2; i++)
		mori_net_queue_destroy(proxy->landing.ends[i]);
	mori_net_cq_destroy(proxy->landing.cq);
}

static void add_request(struct mori_proxy *proxy, uint64_t offset, bool read)
{
	struct mori_landing *landing = &proxy->landing;

	landing->writes[landing->count] = (struct mori_net_write){
		.source = &landing->words[landing->count],
		.region = proxy->mail_region,
		.remote_address = (uintptr_t)proxy->config.heap + offset,
		.remote_key = proxy->span.parts[offset / proxy->span.part_bytes]->remote_key,
		.size = sizeof(uint64_t),
		.read = read,
	};
	landing->count++;
}

int mori_landing_settle(struct mori_proxy *proxy)
{
	struct mori_landing *landing = &proxy->landing;
	const struct mori_net_device *device = proxy->config.device;
	struct mori_net_completion completion = { 0 };
	int count = landing->count, result;
	int64_t deadline;

	if (!count)
		return 0;
	landing->count = 0;
	landing->writes[count - 1].signal = true;
	result = mori_net_post(landing->ends[0], landing->writes, count);
	deadline = mori_deadline_in(proxy->config.timeout);
	while (!result && !(result = mori_net_poll(landing->cq, &completion, 1))) {
		if (mori_deadline_passed(deadline))
			return mori_log_error(ETIMEDOUT, "%s: no answer from its own rank's heap",
					      device->name);
		if (device->software)
			sched_yield();
	}
	if (completion.err)
		return mori_log_error(completion.err, "%s: reach its own rank's heap: %s",
				      device->name, completion.reason);
	return MIN(result, 0);
}

int mori_landing_flush(struct mori_proxy *proxy)
{
	proxy->unflushed_reads = false;
	/* Without RDMA, this thread has itself put the data in place. */
	if (!proxy->config.flush || !proxy->landing.cq)
		return 0;
	/* The heap ends in scratch memory. */
	add_request(proxy, proxy->config.heap_bytes - sizeof(uint64_t), true);
	return mori_landing_settle(proxy);
}

int mori_landing_set(struct mori_proxy *proxy, uint64_t offset, uint64_t value)
{
	struct mori_landing *landing = &proxy->landing;
	char *word = proxy->config.heap + offset;

	if (mori_gpu_info(proxy->config.gpu)->kind == MORI_DEVICE_CPU) {
		__atomic_store_n((uint64_t *)word, value, __ATOMIC_RELEASE);
		return 0;
	}
	if (!landing->cq) {
		memcpy(proxy->stage, &value, sizeof(value));
		return mori_gpu_copy(proxy->config.gpu, word, proxy->stage, sizeof(value));
	}
	/* Writes may pass each other on the bus, so a word is stored once in a batch: the last. */
	for (int i = 0; i < landing->count; i++) {
		if (landing->writes[i].remote_address == (uintptr_t)word) {
			landing->words[i] = value;
			return 0;
		}
	}
	landing->words[landing->count] = value;
	add_request(proxy, offset, false);
	return landing->count == landing->depth ? mori_landing_settle(proxy) : 0;
}
