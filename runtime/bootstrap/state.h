/* The bootstrap's connections, and the frames that they carry. */
#ifndef MORI_BOOTSTRAP_STATE_H
#define MORI_BOOTSTRAP_STATE_H

#include <poll.h>

#include "runtime/base/clock.h"
#include "runtime/base/codec.h"
#include "runtime/base/log.h"
#include "runtime/bootstrap/bootstrap.h"

/*
 * How long past its deadline a rank waits for its leader's list of missing ranks. Leaders wait half
 * as long for each other's.
 */
#define MORI_BOOTSTRAP_GRACE (2 * MORI_SECOND)
#define MORI_BOOTSTRAP_TEXT_SIZE 640

/* What a leader's frame with an error means, in the place of a timeout. */
enum mori_frame_mark {
	MORI_FRAME_FAILED = 0,
	MORI_FRAME_FINAL = -1, /* no later step can work */
	MORI_FRAME_LATE = -2, /* the deadline has passed; has a bit for each of its missing ranks */
};

/* Followed by @size bytes: data, or the text of an error. */
struct mori_bootstrap_frame {
	char step[32];
	uint64_t size;
	int32_t error;
	int32_t timeout_ms; /* how long the sender will wait; from a leader, a mori_frame_mark */
};
#define MORI_BOOTSTRAP_FRAME_SIZE 48

/* A connection, with at most one frame on its way in each direction. */
struct mori_bootstrap_link {
	int rank, fd;
	struct mori_bootstrap_frame frame; /* valid once its header has arrived */
	char *data;			   /* of that frame, followed by a NUL */
	uint8_t header[MORI_BOOTSTRAP_FRAME_SIZE];
	size_t header_received, data_received;

	uint8_t out_header[MORI_BOOTSTRAP_FRAME_SIZE];
	const char *out_data;
	size_t out_size, sent; /* both count the header */
};

struct mori_bootstrap_outcome {
	int error;
	bool final; /* no later step can work */
	char text[MORI_BOOTSTRAP_TEXT_SIZE];
};

struct mori_bootstrap {
	int rank, ranks;
	double seconds;
	bool leads;
	struct mori_bootstrap_outcome end;
	bool missing[MORI_BOOTSTRAP_MAX_RANKS];
	/* By group. A rank that does not lead has only the one to its own group's leader. */
	struct mori_bootstrap_link leaders[MORI_BOOTSTRAP_GROUPS];
	struct mori_bootstrap_link members[MORI_BOOTSTRAP_GROUP]; /* by place in the group */
};

/* The ranks from @first to @end - 1. */
struct mori_rank_range {
	int first, end;
};

static inline int mori_group_of(int rank)
{
	return rank / MORI_BOOTSTRAP_GROUP;
}

static inline int mori_group_count(const struct mori_bootstrap *bootstrap)
{
	return mori_group_of(bootstrap->ranks - 1) + 1;
}

static inline struct mori_rank_range mori_group_ranks(const struct mori_bootstrap *bootstrap,
						      int group)
{
	int first = group * MORI_BOOTSTRAP_GROUP;

	return (struct mori_rank_range){ first,
					 MIN(first + MORI_BOOTSTRAP_GROUP, bootstrap->ranks) };
}

/* Ranks arrive at different times, and each must get its leader's reply by its own deadline. */
static inline void mori_bootstrap_limit_deadline(int64_t *deadline, int timeout_ms)
{
	int64_t theirs = mori_now() + MAX(timeout_ms, 0) * MORI_MILLISECOND;

	*deadline = MIN(*deadline, theirs);
}

/* Keeps the first error. */
void mori_bootstrap_fail(struct mori_bootstrap_outcome *outcome, int code, bool final,
			 const char *format, ...) MORI_PRINTF(4, 5);
void mori_bootstrap_fail_missing(struct mori_bootstrap *bootstrap,
				 struct mori_bootstrap_outcome *outcome);

void mori_bootstrap_link_close(struct mori_bootstrap_link *link);

/**
 * mori_bootstrap_post() - start to send a frame, unless another is still on its way
 * @data: borrowed until mori_bootstrap_flush()
 *
 * A failed send is ignored: the next receive finds that the rank has ended.
 */
void mori_bootstrap_post(struct mori_bootstrap_link *link, const char *step, int error,
			 int timeout_ms, const void *data, size_t size);
/** mori_bootstrap_post_outcome() - post @outcome's error, or @data if there is none */
void mori_bootstrap_post_outcome(struct mori_bootstrap_link *link, const char *step,
				 const struct mori_bootstrap_outcome *outcome, const void *data,
				 size_t size);
void mori_bootstrap_send_some(struct mori_bootstrap_link *link);

static inline bool mori_bootstrap_is_sending(const struct mori_bootstrap_link *link)
{
	return link->sent < link->out_size;
}

/**
 * mori_bootstrap_flush() - finish the sends of up to a group of links, all at once
 *
 * A link whose frame is still cut short at @deadline can send no more.
 */
void mori_bootstrap_flush(struct mori_bootstrap_link *links, int count, int64_t deadline);

/**
 * mori_bootstrap_receive_some() - go on receiving a frame of at most @most bytes, without blocking
 * Return: 0 once it is whole, -EAGAIN, -EMSGSIZE with only its header, or another -errno.
 */
int mori_bootstrap_receive_some(struct mori_bootstrap_link *link, size_t most);

/** mori_bootstrap_take() - the data of the whole frame, to free(); the next frame can then come */
char *mori_bootstrap_take(struct mori_bootstrap_link *link);

/**
 * mori_bootstrap_await_reply() - wait for a leader's frame, and put any error in @outcome
 * Return: its data, to free(), of which link->frame has the size; NULL after an error.
 */
char *mori_bootstrap_await_reply(const struct mori_bootstrap *bootstrap,
				 struct mori_bootstrap_link *link, size_t most, int64_t deadline,
				 struct mori_bootstrap_outcome *outcome);

#endif
