#include "runtime/net/loopback.h"

#include <sched.h>
#include <stdlib.h>

#define MAX_DEPTH 32

struct mori_loopback {
	struct mori_net_device *device;
	int64_t timeout;
	struct mori_net_cq *cq;
	struct mori_net_queue *ends[2];
	struct mori_net_region *region; /* of the values */
	int count, depth;
	struct mori_net_write requests[MAX_DEPTH];
	uint64_t *values; /* for each request */
};

void mori_loopback_close(struct mori_loopback *loopback)
{
	if (!loopback)
		return;
	for (int i = 0; i < 2; i++)
		mori_net_queue_destroy(loopback->ends[i]);
	mori_net_cq_destroy(loopback->cq);
	mori_net_region_deregister(loopback->region);
	free(loopback->values);
	free(loopback);
}

int mori_loopback_open(struct mori_net_device *device, int64_t timeout, struct mori_loopback **out)
{
	struct mori_net_queue_config config = { .depth = MIN(MAX_DEPTH, device->limits.queue_depth),
						.reads = true };
	struct mori_loopback *loopback = calloc(1, sizeof(*loopback));
	/* A page of their own, since an MR's pages may be kept out of forked children. */
	uint64_t *values = aligned_alloc(MORI_NET_PAGE, MORI_NET_PAGE);
	int err;

	if (!loopback || !values) {
		free(loopback);
		free(values);
		return mori_log_errno(ENOMEM, "%s: allocate loopback QPs", device->name);
	}
	*loopback =
		(struct mori_loopback){ device, timeout, .depth = config.depth, .values = values };
	err = mori_net_region_register(device, values, MORI_NET_PAGE, &loopback->region);
	if (!err)
		err = mori_net_cq_create(device, 2 * config.depth, &loopback->cq);
	for (int i = 0; i < 2 && !err; i++)
		err = mori_net_queue_create_with(loopback->cq, &config, &loopback->ends[i]);
	for (int i = 0; i < 2 && !err; i++)
		err = mori_net_queue_connect(loopback->ends[i], &loopback->ends[!i]->address);
	if (err)
		mori_loopback_close(loopback);
	else
		*out = loopback;
	return err;
}

int mori_loopback_finish(struct mori_loopback *loopback)
{
	const struct mori_net_device *device = loopback->device;
	struct mori_net_completion completion = { 0 };
	int count = loopback->count, result;
	int64_t deadline;
	bool late = false;

	if (!count)
		return 0;
	loopback->count = 0;
	loopback->requests[count - 1].signal = true;
	result = mori_net_post(loopback->ends[0], loopback->requests, count);
	deadline = mori_now() + loopback->timeout;
	while (!result && !(result = mori_net_poll(loopback->cq, &completion, 1))) {
		if (late)
			return mori_log_error(ETIMEDOUT, "%s: no completion on its loopback QP",
					      device->name);
		/* One more poll follows, in case this thread was stopped. */
		late = mori_deadline_passed(deadline);
		if (device->software)
			sched_yield();
	}
	if (completion.err)
		return mori_log_error(completion.err, "%s: its loopback QP failed: %s",
				      device->name, completion.reason);
	return MIN(result, 0);
}

static int add(struct mori_loopback *loopback, const struct mori_net_region *region, void *word,
	       uint64_t value, bool read)
{
	loopback->values[loopback->count] = value;
	loopback->requests[loopback->count] = (struct mori_net_write){
		.source = &loopback->values[loopback->count],
		.region = loopback->region,
		.remote_address = (uintptr_t)word,
		.remote_key = region->remote_key,
		.size = sizeof(value),
		.read = read,
	};
	return ++loopback->count == loopback->depth ? mori_loopback_finish(loopback) : 0;
}

int mori_loopback_store(struct mori_loopback *loopback, const struct mori_net_region *region,
			void *word, uint64_t value)
{
	/* Requests may land in any order, so a word is stored once in a batch: its last value. */
	for (int i = 0; i < loopback->count; i++) {
		if (loopback->requests[i].remote_address == (uintptr_t)word) {
			loopback->values[i] = value;
			return 0;
		}
	}
	return add(loopback, region, word, value, false);
}

int mori_loopback_flush(struct mori_loopback *loopback, const struct mori_net_region *region,
			void *word)
{
	int err = add(loopback, region, word, 0, false);

	if (!err)
		err = add(loopback, region, word, 0, true);
	return err ? err : mori_loopback_finish(loopback);
}
