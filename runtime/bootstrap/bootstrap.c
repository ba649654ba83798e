/* The steps that ranks take together, once they are connected. */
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

void mori_bootstrap_refuse(struct mori_verdict *verdict, int code, bool final, const char *format,
			   ...)
{
	va_list args;

	verdict->final |= final;
	if (verdict->error)
		return;
	verdict->error = mori_negative_errno(code);
	va_start(args, format);
	vsnprintf(verdict->text, sizeof(verdict->text), format, args);
	va_end(args);
}

static int send_frame(int fd, const char *step, int error, int patience_ms, const void *data,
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
	mori_put32(&out, patience_ms);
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
	frame->patience_ms = (int32_t)mori_get32(&in);
	return err;
}

static int receive_text(int fd, const struct mori_bootstrap_frame *frame,
			char text[MORI_VERDICT_SIZE], int64_t deadline)
{
	if (frame->size >= MORI_VERDICT_SIZE)
		return -EPROTO;
	text[frame->size] = 0;
	return mori_socket_receive(fd, text, frame->size, deadline);
}

void mori_bootstrap_answer(int fd, const char *step, const struct mori_verdict *verdict,
			   const void *data, size_t size, int64_t deadline)
{
	if (verdict->error)
		send_frame(fd, step, verdict->error, -verdict->final, verdict->text,
			   strlen(verdict->text), deadline);
	else
		send_frame(fd, step, 0, 0, data, size, deadline);
}

void mori_bootstrap_answer_all(struct mori_bootstrap *bootstrap, const char *step,
			       const struct mori_verdict *verdict, const void *data, size_t size)
{
	int64_t deadline = mori_deadline_in(bootstrap->seconds);

	for (int rank = 1; rank < bootstrap->ranks; rank++)
		if (bootstrap->fds[rank] >= 0)
			mori_bootstrap_answer(bootstrap->fds[rank], step, verdict, data, size,
					      deadline);
}

void mori_bootstrap_hear_answer(struct mori_bootstrap *bootstrap, void *data, size_t size,
				int64_t deadline, struct mori_verdict *verdict)
{
	char text[MORI_VERDICT_SIZE];
	struct mori_bootstrap_frame frame;
	int fd = bootstrap->fds[0],
	    err = receive_frame(fd, &frame, deadline + MORI_BOOTSTRAP_GRACE);

	deadline = mori_deadline_in(bootstrap->seconds);
	if (!err && frame.error)
		err = receive_text(fd, &frame, text, deadline);
	else if (!err)
		err = frame.size == size ? mori_socket_receive(fd, data, size, deadline) : -EPROTO;
	if (err == -ETIMEDOUT)
		mori_bootstrap_refuse(verdict, err, true, "rank 0 did not come within %g s",
				      bootstrap->seconds);
	else if (err)
		mori_bootstrap_refuse(verdict, err, true, "rank 0 has ended");
	else if (frame.error)
		mori_bootstrap_refuse(verdict, frame.error, frame.patience_ms < 0, "%s", text);
}

void mori_bootstrap_heed_patience(int64_t *deadline, int patience_ms)
{
	int64_t theirs = mori_now() + MAX(patience_ms, 0) * MORI_MILLISECOND;

	*deadline = MIN(*deadline, theirs);
}

void mori_bootstrap_refuse_missing(struct mori_bootstrap *bootstrap, struct mori_verdict *verdict)
{
	char ranks[256];

	mori_bootstrap_refuse(
		verdict, ETIMEDOUT, true, "%s of %d did not come within %g s",
		mori_ranks_text(bootstrap->missing, bootstrap->ranks, ranks, sizeof(ranks)),
		bootstrap->ranks, bootstrap->seconds);
}

int mori_bootstrap_expect_all(struct mori_bootstrap *bootstrap)
{
	for (int rank = 1; rank < bootstrap->ranks; rank++)
		bootstrap->missing[rank] = true;
	return bootstrap->ranks - 1;
}

static void hear_rank(struct mori_bootstrap *bootstrap, int rank, const char *step, void *data,
		      size_t size, int64_t *deadline, struct mori_verdict *verdict)
{
	char text[MORI_VERDICT_SIZE];
	struct mori_bootstrap_frame frame = { 0 };
	int fd = bootstrap->fds[rank],
	    err = receive_frame(fd, &frame, *deadline + MORI_BOOTSTRAP_GRACE);

	if (!err && strncmp(frame.step, step, sizeof(frame.step) - 1))
		mori_bootstrap_refuse(verdict, EPROTO, true,
				      "rank %d is at '%s', and rank 0 at '%s'", rank, frame.step,
				      step);
	else if (!err && frame.error)
		err = receive_text(fd, &frame, text, *deadline + MORI_BOOTSTRAP_GRACE);
	else if (!err && frame.size != size)
		mori_bootstrap_refuse(verdict, EPROTO, true,
				      "rank %d gives %llu bytes, and rank 0 gives %zu", rank,
				      (unsigned long long)frame.size, size);
	else if (!err)
		err = mori_socket_receive(fd, data, size, *deadline + MORI_BOOTSTRAP_GRACE);
	if (err)
		mori_bootstrap_refuse(verdict, err, true, "rank %d has %s", rank,
				      err == -ETIMEDOUT ? "stalled" : "ended");
	else if (frame.error && !verdict->final)
		mori_bootstrap_refuse(verdict, frame.error, false, "rank %d failed: %s", rank,
				      text);
	mori_bootstrap_heed_patience(deadline, frame.patience_ms);
}

static void hear_all(struct mori_bootstrap *bootstrap, const char *step, int from, char *all,
		     size_t size, struct mori_verdict *verdict)
{
	int64_t deadline = mori_deadline_in(bootstrap->seconds);
	int left = mori_bootstrap_expect_all(bootstrap);

	while (left && !verdict->final) {
		for (int rank = 0; rank < bootstrap->ranks; rank++)
			bootstrap->polled[rank] = (struct pollfd){
				bootstrap->missing[rank] ? bootstrap->fds[rank] : -1, POLLIN
			};
		if (!poll(bootstrap->polled, bootstrap->ranks, mori_deadline_ms(deadline)))
			mori_bootstrap_refuse_missing(bootstrap, verdict);
		for (int rank = 1; rank < bootstrap->ranks && !verdict->final; rank++) {
			if (!bootstrap->polled[rank].revents)
				continue;
			if (from == EVERY_RANK)
				hear_rank(bootstrap, rank, step, size ? all + rank * size : NULL,
					  size, &deadline, verdict);
			else
				hear_rank(bootstrap, rank, step, all, rank == from ? size : 0,
					  &deadline, verdict);
			bootstrap->missing[rank] = false;
			left--;
		}
	}
}

static int take_step(struct mori_bootstrap *bootstrap, const char *step, int failure, int from,
		     const void *mine, size_t size, void *all)
{
	int64_t deadline = mori_deadline_in(bootstrap->seconds);
	const char *why = mori_last_error();
	struct mori_verdict verdict = bootstrap->end;
	size_t given = from == EVERY_RANK || from == bootstrap->rank ? size : 0;
	size_t answered = from == EVERY_RANK ? size * bootstrap->ranks : 0;

	if (!verdict.final && bootstrap->rank) {
		send_frame(bootstrap->fds[0], step, failure, mori_deadline_ms(deadline),
			   failure ? why : mine,
			   failure ? MIN(strlen(why), MORI_VERDICT_SIZE - 1) : given, deadline);
		mori_bootstrap_hear_answer(bootstrap, all, answered, deadline, &verdict);
	} else if (!verdict.final) {
		if (failure)
			mori_bootstrap_refuse(&verdict, failure, false, "rank 0 failed: %s", why);
		else if (given)
			memmove(all, mine, size);
		hear_all(bootstrap, step, from, all, size, &verdict);
		mori_bootstrap_answer_all(bootstrap, step, &verdict, all, answered);
	}
	if (verdict.final)
		bootstrap->end = verdict;
	if (failure || !verdict.error)
		return failure;
	return mori_log_error(verdict.error, "rank %d: %s: %s", bootstrap->rank, step,
			      verdict.text);
}

int mori_bootstrap_gather(struct mori_bootstrap *bootstrap, const char *step, int failure,
			  const void *mine, size_t size, void *all)
{
	return take_step(bootstrap, step, failure, EVERY_RANK, mine, size, all);
}

int mori_bootstrap_fetch(struct mori_bootstrap *bootstrap, const char *step, int failure, int from,
			 void *data, size_t size)
{
	return take_step(bootstrap, step, failure, from, data, size, data);
}

bool mori_bootstrap_ended(const struct mori_bootstrap *bootstrap)
{
	return bootstrap->end.final;
}

int mori_bootstrap_socket(const struct mori_bootstrap *bootstrap, int rank)
{
	return bootstrap->fds[rank];
}
