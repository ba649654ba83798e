/* Collective steps over the bootstrap's connections. */
#include <stdarg.h>

#include "runtime/bootstrap/state.h"

#define EVERY_RANK (-1)

const char *mori_ranks_text(const bool *listed, int count, char *text, size_t size)
{
	const char *separator = " ";
	size_t used;
	int total = 0;

	for (int rank = 0; rank < count; rank++)
		total += listed[rank];
	used = snprintf(text, size, total == 1 ? "rank" : "ranks");
	for (int first = 0, last; first < count; first = last + 1) {
		for (last = first; listed[first] && last + 1 < count && listed[last + 1];)
			last++;
		if (!listed[first])
			continue;
		if (used + 20 > size) {
			snprintf(text + used, size - used, " ...");
			break;
		}
		used += snprintf(text + used, size - used, last > first ? "%s%d-%d" : "%s%d",
				 separator, first, last);
		separator = ", ";
	}
	return text;
}

void mori_bootstrap_fail(struct mori_bootstrap_outcome *outcome, int code, bool final,
			 const char *format, ...)
{
	va_list args;

	outcome->final |= final;
	if (outcome->error)
		return;
	outcome->error = mori_negative_errno(code);
	va_start(args, format);
	vsnprintf(outcome->text, sizeof(outcome->text), format, args);
	va_end(args);
}

static int send_frame(int fd, const char *step, int error, int timeout_ms, const void *data,
		      size_t size, int64_t deadline)
{
	uint8_t bytes[MORI_BOOTSTRAP_FRAME_SIZE];
	struct mori_codec out = mori_codec_of(bytes, sizeof(bytes));
	struct mori_bootstrap_frame frame = { 0 };
	int err;

	MORI_COPY_TEXT(frame.step, step);
	mori_put_bytes(&out, frame.step, sizeof(frame.step));
	mori_put(&out, size);
	mori_put32(&out, error);
	mori_put32(&out, timeout_ms);
	err = mori_socket_send(fd, bytes, sizeof(bytes), deadline);
	return err ? err : mori_socket_send(fd, data, size, deadline);
}

static int receive_frame(int fd, struct mori_bootstrap_frame *frame, int64_t deadline)
{
	uint8_t bytes[MORI_BOOTSTRAP_FRAME_SIZE] = { 0 };
	struct mori_codec in = mori_codec_of(bytes, sizeof(bytes));
	int err = mori_socket_receive(fd, bytes, sizeof(bytes), deadline);

	mori_get_bytes(&in, frame->step, sizeof(frame->step));
	frame->step[sizeof(frame->step) - 1] = 0;
	frame->size = mori_get(&in);
	frame->error = (int32_t)mori_get32(&in);
	frame->timeout_ms = (int32_t)mori_get32(&in);
	return err;
}

static int receive_text(int fd, const struct mori_bootstrap_frame *frame,
			char text[MORI_BOOTSTRAP_TEXT_SIZE], int64_t deadline)
{
	if (frame->size >= MORI_BOOTSTRAP_TEXT_SIZE)
		return -EPROTO;
	text[frame->size] = 0;
	return mori_socket_receive(fd, text, frame->size, deadline);
}

void mori_bootstrap_reply(int fd, const char *step, const struct mori_bootstrap_outcome *outcome,
			  const void *data, size_t size, int64_t deadline)
{
	if (outcome->error)
		send_frame(fd, step, outcome->error, -outcome->final, outcome->text,
			   strlen(outcome->text), deadline);
	else
		send_frame(fd, step, 0, 0, data, size, deadline);
}

void mori_bootstrap_reply_all(struct mori_bootstrap *bootstrap, const char *step,
			      const struct mori_bootstrap_outcome *outcome, const void *data,
			      size_t size)
{
	int64_t deadline = mori_deadline_in(bootstrap->seconds);

	for (int rank = 1; rank < bootstrap->ranks; rank++)
		if (bootstrap->fds[rank] >= 0)
			mori_bootstrap_reply(bootstrap->fds[rank], step, outcome, data, size,
					     deadline);
}

void mori_bootstrap_recv_reply(struct mori_bootstrap *bootstrap, void *data, size_t size,
			       int64_t deadline, struct mori_bootstrap_outcome *outcome)
{
	char text[MORI_BOOTSTRAP_TEXT_SIZE];
	struct mori_bootstrap_frame frame;
	int fd = bootstrap->fds[0],
	    err = receive_frame(fd, &frame, deadline + MORI_BOOTSTRAP_GRACE);

	deadline = mori_deadline_in(bootstrap->seconds);
	if (!err && frame.error)
		err = receive_text(fd, &frame, text, deadline);
	else if (!err)
		err = frame.size == size ? mori_socket_receive(fd, data, size, deadline) : -EPROTO;
	if (err == -ETIMEDOUT)
		mori_bootstrap_fail(outcome, err, true, "rank 0 did not come within %g s",
				    bootstrap->seconds);
	else if (err)
		mori_bootstrap_fail(outcome, err, true, "rank 0 has ended");
	else if (frame.error)
		mori_bootstrap_fail(outcome, frame.error, frame.timeout_ms < 0, "%s", text);
}

void mori_bootstrap_limit_deadline(int64_t *deadline, int timeout_ms)
{
	int64_t theirs = mori_now() + MAX(timeout_ms, 0) * MORI_MILLISECOND;

	*deadline = MIN(*deadline, theirs);
}

void mori_bootstrap_fail_missing(struct mori_bootstrap *bootstrap,
				 struct mori_bootstrap_outcome *outcome)
{
	char ranks[256];

	mori_bootstrap_fail(
		outcome, ETIMEDOUT, true, "%s of %d did not come within %g s",
		mori_ranks_text(bootstrap->missing, bootstrap->ranks, ranks, sizeof(ranks)),
		bootstrap->ranks, bootstrap->seconds);
}

int mori_bootstrap_expect_all(struct mori_bootstrap *bootstrap)
{
	for (int rank = 1; rank < bootstrap->ranks; rank++)
		bootstrap->missing[rank] = true;
	return bootstrap->ranks - 1;
}

static void recv_from_rank(struct mori_bootstrap *bootstrap, int rank, const char *step, void *data,
			   size_t size, int64_t *deadline, struct mori_bootstrap_outcome *outcome)
{
	char text[MORI_BOOTSTRAP_TEXT_SIZE];
	struct mori_bootstrap_frame frame = { 0 };
	int fd = bootstrap->fds[rank],
	    err = receive_frame(fd, &frame, *deadline + MORI_BOOTSTRAP_GRACE);

	if (!err && strncmp(frame.step, step, sizeof(frame.step) - 1))
		mori_bootstrap_fail(outcome, EPROTO, true, "rank %d is at '%s', and rank 0 at '%s'",
				    rank, frame.step, step);
	else if (!err && frame.error)
		err = receive_text(fd, &frame, text, *deadline + MORI_BOOTSTRAP_GRACE);
	else if (!err && frame.size != size)
		mori_bootstrap_fail(outcome, EPROTO, true,
				    "rank %d gives %llu bytes, and rank 0 gives %zu", rank,
				    (unsigned long long)frame.size, size);
	else if (!err)
		err = mori_socket_receive(fd, data, size, *deadline + MORI_BOOTSTRAP_GRACE);
	if (err)
		mori_bootstrap_fail(outcome, err, true, "rank %d has %s", rank,
				    err == -ETIMEDOUT ? "stalled" : "ended");
	else if (frame.error && !outcome->final)
		mori_bootstrap_fail(outcome, frame.error, false, "rank %d failed: %s", rank, text);
	mori_bootstrap_limit_deadline(deadline, frame.timeout_ms);
}

static void recv_from_all(struct mori_bootstrap *bootstrap, const char *step, int from, char *all,
			  size_t size, struct mori_bootstrap_outcome *outcome)
{
	int64_t deadline = mori_deadline_in(bootstrap->seconds);
	int left = mori_bootstrap_expect_all(bootstrap);

	while (left && !outcome->final) {
		for (int rank = 0; rank < bootstrap->ranks; rank++)
			bootstrap->polled[rank] = (struct pollfd){
				bootstrap->missing[rank] ? bootstrap->fds[rank] : -1, POLLIN
			};
		if (!poll(bootstrap->polled, bootstrap->ranks, mori_deadline_ms(deadline)))
			mori_bootstrap_fail_missing(bootstrap, outcome);
		for (int rank = 1; rank < bootstrap->ranks && !outcome->final; rank++) {
			if (!bootstrap->polled[rank].revents)
				continue;
			if (from == EVERY_RANK)
				recv_from_rank(bootstrap, rank, step,
					       size ? all + rank * size : NULL, size, &deadline,
					       outcome);
			else
				recv_from_rank(bootstrap, rank, step, all, rank == from ? size : 0,
					       &deadline, outcome);
			bootstrap->missing[rank] = false;
			left--;
		}
	}
}

static int run_step(struct mori_bootstrap *bootstrap, const char *step, int failure, int from,
		    const void *mine, size_t size, void *all)
{
	int64_t deadline = mori_deadline_in(bootstrap->seconds);
	const char *why = mori_last_error();
	struct mori_bootstrap_outcome outcome = bootstrap->end;
	size_t given = from == EVERY_RANK || from == bootstrap->rank ? size : 0;
	size_t reply_size = from == EVERY_RANK ? size * bootstrap->ranks : 0;

	if (!outcome.final && bootstrap->rank) {
		send_frame(bootstrap->fds[0], step, failure, mori_deadline_ms(deadline),
			   failure ? why : mine,
			   failure ? MIN(strlen(why), MORI_BOOTSTRAP_TEXT_SIZE - 1) : given,
			   deadline);
		mori_bootstrap_recv_reply(bootstrap, all, reply_size, deadline, &outcome);
	} else if (!outcome.final) {
		if (failure)
			mori_bootstrap_fail(&outcome, failure, false, "rank 0 failed: %s", why);
		else if (given)
			memmove(all, mine, size);
		recv_from_all(bootstrap, step, from, all, size, &outcome);
		mori_bootstrap_reply_all(bootstrap, step, &outcome, all, reply_size);
	}
	if (outcome.final)
		bootstrap->end = outcome;
	if (failure || !outcome.error)
		return failure;
	return mori_log_error(outcome.error, "rank %d: %s: %s", bootstrap->rank, step,
			      outcome.text);
}

int mori_bootstrap_gather(struct mori_bootstrap *bootstrap, const char *step, int failure,
			  const void *mine, size_t size, void *all)
{
	return run_step(bootstrap, step, failure, EVERY_RANK, mine, size, all);
}

int mori_bootstrap_fetch(struct mori_bootstrap *bootstrap, const char *step, int failure, int from,
			 void *data, size_t size)
{
	return run_step(bootstrap, step, failure, from, data, size, data);
}

bool mori_bootstrap_ended(const struct mori_bootstrap *bootstrap)
{
	return bootstrap->end.final;
}

int mori_bootstrap_socket(const struct mori_bootstrap *bootstrap, int rank)
{
	return bootstrap->fds[rank];
}
