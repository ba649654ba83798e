/* Shared by bootstrap_open.c, which connects the ranks, and bootstrap.c, which takes steps. */
#ifndef MORI_BOOTSTRAP_STATE_H
#define MORI_BOOTSTRAP_STATE_H

#include <poll.h>

#include "runtime/base/clock.h"
#include "runtime/base/codec.h"
#include "runtime/base/log.h"
#include "runtime/bootstrap/bootstrap.h"

/* How long after its deadline a rank still listens for rank 0's account of who is missing. */
#define MORI_BOOTSTRAP_GRACE (2 * MORI_SECOND)
#define MORI_VERDICT_SIZE 640

/* Followed by @size bytes: data, or the text of an error. */
struct mori_bootstrap_frame {
	char step[32];
	uint64_t size;
	int32_t error;
	/* To rank 0, how long the sender will wait. From rank 0, -1 if the error is final. */
	int32_t patience_ms;
};
#define MORI_BOOTSTRAP_FRAME_SIZE 48

struct mori_verdict {
	int error;
	bool final; /* no later step can work */
	char text[MORI_VERDICT_SIZE];
};

struct mori_bootstrap {
	int rank, ranks;
	double seconds;
	struct mori_verdict end;
	bool *missing;
	struct pollfd *polled;
	int fds[]; /* by rank; only rank 0 has more than the first */
};

/* Keeps the first error. */
void mori_bootstrap_refuse(struct mori_verdict *verdict, int code, bool final, const char *format,
			   ...) MORI_PRINTF(4, 5);
void mori_bootstrap_refuse_missing(struct mori_bootstrap *bootstrap, struct mori_verdict *verdict);
/* Marks every rank but 0 as missing, and returns how many that is. */
int mori_bootstrap_expect_all(struct mori_bootstrap *bootstrap);
/* The ranks came at different times, and each is to hear the verdict by its own deadline. */
void mori_bootstrap_heed_patience(int64_t *deadline, int patience_ms);

/* A rank that has gone shows at the next step. */
void mori_bootstrap_answer(int fd, const char *step, const struct mori_verdict *verdict,
			   const void *data, size_t size, int64_t deadline);
void mori_bootstrap_answer_all(struct mori_bootstrap *bootstrap, const char *step,
			       const struct mori_verdict *verdict, const void *data, size_t size);
void mori_bootstrap_hear_answer(struct mori_bootstrap *bootstrap, void *data, size_t size,
				int64_t deadline, struct mori_verdict *verdict);

#endif
