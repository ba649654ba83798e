#include "runtime/net/loopback.h"

#include <sched.h>
#include <stdlib.h>

#define MAX_DEPTH 64

struct mori_loopback {
	struct mori_net_device *device;
	int64_t timeout;
	struct mori_net_cq *cq;
	struct mori_net_qp *qps[2];
	struct mori_net_mr *mr; /* of the values */
	int count, depth;
	int first_store;  /* the request after the latest flush */
	int64_t deadline; /* of the chain in flight; 0 if there is none */
	int err;	  /* sticky */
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

/* A write may complete before it has reached the GPU, but a read cannot pass it. */
static void read_back(struct mori_loopback *loopback)
{
	struct mori_net_wr *read = &loopback->requests[loopback->count];

	if (mori_net_is_read(&read[-1]))
		return;
	*read = read[-1];
	read->local = &loopback->values[loopback->count++];
	read->opcode = MORI_NET_READ;
	read->fenced = false;
}

int mori_loopback_post(struct mori_loopback *loopback)
{
	if (!loopback->count || loopback->err)
		return loopback->err;
	read_back(loopback);
	loopback->requests[loopback->count - 1].signaled = true;
	loopback->err = mori_net_post_send(loopback->qps[0], loopback->requests, loopback->count);
	loopback->count = loopback->first_store = 0;
	loopback->deadline = mori_now() + loopback->timeout;
	return loopback->err;
}

int mori_loopback_poll(struct mori_loopback *loopback)
{
	const struct mori_net_device *device = loopback->device;
	struct mori_net_completion completion = { 0 };
	bool late;
	int found;

	if (!loopback->deadline || loopback->err)
		return loopback->err;
	/* The clock is read first, in case this thread is stopped in between. */
	late = mori_deadline_passed(loopback->deadline);
	found = mori_net_poll(loopback->cq, &completion, 1);
	if (!found && !late) {
		if (device->software)
			sched_yield();
		return -EAGAIN;
	}
	loopback->deadline = 0;
	if (!found)
		found = mori_log_error(ETIMEDOUT, "%s: no completion on its loopback QP",
				       device->name);
	else if (completion.err)
		found = mori_log_error(completion.err, "%s: its loopback QP failed: %s",
				       device->name, completion.reason);
	return loopback->err = MIN(found, 0);
}

static int await_chain(struct mori_loopback *loopback)
{
	while (mori_loopback_poll(loopback) && !loopback->err)
		;
	return loopback->err;
}

int mori_loopback_finish(struct mori_loopback *loopback)
{
	mori_loopback_post(loopback);
	return await_chain(loopback);
}

int mori_loopback_store(struct mori_loopback *loopback, const struct mori_net_mr *mr, void *word,
			uint64_t value)
{
	int i = loopback->first_store;

	/* The chain in flight still uses the values. */
	if (await_chain(loopback))
		return loopback->err;
	/* Requests may land in any order, so a word is stored once in a batch: its last value. */
	while (i < loopback->count && loopback->requests[i].remote_address != (uintptr_t)word)
		i++;
	/* The last request is kept for the read. */
	if (i >= loopback->depth - 1) {
		if (mori_loopback_finish(loopback))
			return loopback->err;
		i = 0;
	}
	loopback->values[i] = value;
	loopback->requests[i] = (struct mori_net_wr){
		.local = &loopback->values[i],
		.mr = loopback->mr,
		.remote_address = (uintptr_t)word,
		.rkey = mr->rkey,
		.size = sizeof(value),
		.opcode = MORI_NET_WRITE,
		.fenced = i && i == loopback->first_store,
	};
	loopback->count += i == loopback->count;
	return 0;
}

int mori_loopback_add_flush(struct mori_loopback *loopback, const struct mori_net_mr *mr,
			    void *word)
{
	int err = mori_loopback_store(loopback, mr, word, 0);

	if (err)
		return err;
	read_back(loopback);
	loopback->first_store = loopback->count;
	return 0;
}

int mori_loopback_flush(struct mori_loopback *loopback, const struct mori_net_mr *mr, void *word)
{
	int err = mori_loopback_add_flush(loopback, mr, word);

	return err ? err : mori_loopback_finish(loopback);
}
