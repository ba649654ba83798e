/*
 * Two QPs of one NIC that are connected to each other, through which the host reaches GPU memory.
 *
 * A completion does not prove that the NIC's writes have reached a GPU: with relaxed ordering,
 * even a read may pass them. A write to a strictly ordered MR cannot, and a read of that MR cannot
 * pass that write. The two together are a flush.
 */
#ifndef MORI_NET_LOOPBACK_H
#define MORI_NET_LOOPBACK_H

#include "runtime/net/net.h"

struct mori_loopback;

/* Calls return 0 or a logged -errno. After a failure, a loopback can only be closed. */
int mori_loopback_open(struct mori_net_device *device, int64_t timeout, struct mori_loopback **out);
void mori_loopback_close(struct mori_loopback *loopback);

/** mori_loopback_flush() - flush through @word, scratch GPU memory in the strictly ordered @mr */
int mori_loopback_flush(struct mori_loopback *loopback, const struct mori_net_mr *mr, void *word);

/** mori_loopback_add_flush() - the same without waiting; later stores land after the flush */
int mori_loopback_add_flush(struct mori_loopback *loopback, const struct mori_net_mr *mr,
			    void *word);

/** mori_loopback_store() - set @word in a strictly ordered @mr, by mori_loopback_finish() */
int mori_loopback_store(struct mori_loopback *loopback, const struct mori_net_mr *mr, void *word,
			uint64_t value);

/** mori_loopback_post() - post the flushes and stores so far as one chain */
int mori_loopback_post(struct mori_loopback *loopback);

/** mori_loopback_poll() - 0 once all that was posted has landed, or -EAGAIN (not logged) */
int mori_loopback_poll(struct mori_loopback *loopback);

/** mori_loopback_finish() - post, and wait until all has landed */
int mori_loopback_finish(struct mori_loopback *loopback);

#endif
