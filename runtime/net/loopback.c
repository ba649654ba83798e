#include "runtime/net/loopback.h"

#include <sched.h>
#include <stdlib.h>

#define MAX_DEPTH 32

struct mori_loopback {
	struct mori_net_device *device;
	int64_t timeout;
	struct mori_net_cq *cq;
	struct mori_net_qp *qps[2];
	struct mori_net_mr *mr; /* of the values */
	int count, depth;
	struct mori_net_wr requests[MAX_DEPTH];
	uint64_t *values; /* for each request */
};

void mori_loopback_close(struct mori_loopback *loopback)
{
	if (!loopback)
		return;
	for (int i = 0; i < 2; i++)
		mori_net_qp_destroy(loopback->qps[i]);
	mori_net_cq_destroy(loopback->cq);
	mori_net_mr_deregister(loopback->mr);
	free(loopback->values);
	free(loopback);
}

int mori_loopback_open(struct mori_net_device *device, int64_t timeout, struct mori_loopback **out)
{
	struct mori_net_qp_config config = { .depth = MIN(MAX_DEPTH, device->limits.max_qp_wr),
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
	err = mori_net_mr_register(device, values, MORI_NET_PAGE, &loopback->mr);
	if (!err)
		err = mori_net_cq_create(device, 2 * config.depth, &loopback->cq);
	for (int i = 0; i < 2 && !err; i++)
		err = mori_net_qp_create_with(loopback->cq, &config, &loopback->qps[i]);
	for (int i = 0; i < 2 && !err; i++)
		err = mori_net_qp_connect(loopback->qps[i], &loopback->qps[!i]->address);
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
	struct mori_net_wr *read = &loopback->requests[count];
	int64_t deadline;
	bool late = false;

	if (!count)
		return 0;
	loopback->count = 0;
	/* A write may complete before it has reached the GPU, but a read cannot pass it. */
	*read = read[-1];
	read->local = &loopback->values[count];
	read->opcode = MORI_NET_READ;
	read->signaled = true;
	result = mori_net_post_send(loopback->qps[0], loopback->requests, count + 1);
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

int mori_loopback_store(struct mori_loopback *loopback, const struct mori_net_mr *mr, void *word,
			uint64_t value)
{
	int i = 0;

	/* Requests may land in any order, so a word is stored once in a batch: its last value. */
	while (i < loopback->count && loopback->requests[i].remote_address != (uintptr_t)word)
		i++;
	loopback->values[i] = value;
	loopback->requests[i] = (struct mori_net_wr){
		.local = &loopback->values[i],
		.mr = loopback->mr,
		.remote_address = (uintptr_t)word,
		.rkey = mr->rkey,
		.size = sizeof(value),
		.opcode = MORI_NET_WRITE,
	};
	loopback->count += i == loopback->count;
	/* The last request is kept for the read. */
	return loopback->count == loopback->depth - 1 ? mori_loopback_finish(loopback) : 0;
}

int mori_loopback_flush(struct mori_loopback *loopback, const struct mori_net_mr *mr, void *word)
{
	int err = mori_loopback_store(loopback, mr, word, 0);

	return err ? err : mori_loopback_finish(loopback);
}
