/* Shared by open.c, which connects the ranks, and bootstrap.c, which runs collective steps. */
#ifndef MORI_BOOTSTRAP_STATE_H
#define MORI_BOOTSTRAP_STATE_H

#include <poll.h>

#include "runtime/base/clock.h"
#include "runtime/base/codec.h"
#include "runtime/base/log.h"
#include "runtime/bootstrap/bootstrap.h"

/* How long past its deadline a rank waits for rank 0's list of missing ranks. */
#define MORI_BOOTSTRAP_GRACE (2 * MORI_SECOND)
#define MORI_BOOTSTRAP_TEXT_SIZE 640

/* Followed by @size bytes: data, or the text of an error. */
struct mori_bootstrap_frame {
	char step[32];
	uint64_t size;
	int32_t error;
	/* To rank 0, how long the sender will wait. From rank 0, -1 if the error is final. */
	int32_t timeout_ms;
};
#define MORI_BOOTSTRAP_FRAME_SIZE 48

struct mori_bootstrap_outcome {
	int error;
	bool final; /* no later step can work */
	char text[MORI_BOOTSTRAP_TEXT_SIZE];
};

struct mori_bootstrap {
	int rank, ranks;
	double seconds;
	struct mori_bootstrap_outcome end;
	bool *missing;
	struct pollfd *polled;
	int fds[]; /* by rank; only rank 0 has more than the first */
};

/* Keeps the first error. */
void mori_bootstrap_fail(struct mori_bootstrap_outcome *outcome, int code, bool final,
			 const char *format, ...) MORI_PRINTF(4, 5);
void mori_bootstrap_fail_missing(struct mori_bootstrap *bootstrap,
				 struct mori_bootstrap_outcome *outcome);
/* Marks every rank but 0 as missing, and returns how many that is. */
int mori_bootstrap_expect_all(struct mori_bootstrap *bootstrap);
/* Ranks arrive at different times, and each must get rank 0's reply by its own deadline. */
void mori_bootstrap_limit_deadline(int64_t *deadline, int timeout_ms);

/* A failed send is ignored: the next step finds that the rank has ended. */
void mori_bootstrap_reply(int fd, const char *step, const struct mori_bootstrap_outcome *outcome,
			  const void *data, size_t size, int64_t deadline);
void mori_bootstrap_reply_all(struct mori_bootstrap *bootstrap, const char *step,
			      const struct mori_bootstrap_outcome *outcome, const void *data,
			      size_t size);
void mori_bootstrap_recv_reply(struct mori_bootstrap *bootstrap, void *data, size_t size,
			       int64_t deadline, struct mori_bootstrap_outcome *outcome);

#endif
