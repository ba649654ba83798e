/* Frames on a connection. Nothing blocks on one link, so no rank holds up another's. */
#include <stdlib.h>

#include "runtime/bootstrap/state.h"

void mori_bootstrap_link_close(struct mori_bootstrap_link *link)
{
	mori_fd_close(&link->fd);
	free(mori_bootstrap_take(link));
	link->out_size = link->sent = 0;
}

void mori_bootstrap_send_some(struct mori_bootstrap_link *link)
{
	while (mori_bootstrap_is_sending(link)) {
		size_t of_header = MIN(link->sent, sizeof(link->out_header));
		size_t of_data = link->sent - of_header;
		struct iovec pieces[] = {
			{ link->out_header + of_header, sizeof(link->out_header) - of_header },
			{ (char *)link->out_data + of_data,
			  link->out_size - sizeof(link->out_header) - of_data },
		};
		struct msghdr message = { .msg_iov = pieces, .msg_iovlen = ARRAY_SIZE(pieces) };
		ssize_t sent = sendmsg(link->fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);

		if (sent < 0 && errno == EAGAIN)
			return;
		link->sent = sent < 0 ? link->out_size : link->sent + sent;
	}
}

void mori_bootstrap_post(struct mori_bootstrap_link *link, const char *step, int error,
			 int timeout_ms, const void *data, size_t size)
{
	struct mori_codec out = mori_codec_of(link->out_header, sizeof(link->out_header));
	struct mori_bootstrap_frame frame = { 0 };

	if (link->fd < 0 || mori_bootstrap_is_sending(link))
		return;
	MORI_COPY_TEXT(frame.step, step);
	mori_put_bytes(&out, frame.step, sizeof(frame.step));
	mori_put(&out, size);
	mori_put32(&out, error);
	mori_put32(&out, timeout_ms);
	link->out_data = size ? data : "";
	link->out_size = sizeof(link->out_header) + size;
	link->sent = 0;
	mori_bootstrap_send_some(link);
}

void mori_bootstrap_post_outcome(struct mori_bootstrap_link *link, const char *step,
				 const struct mori_bootstrap_outcome *outcome, const void *data,
				 size_t size)
{
	if (outcome->error)
		mori_bootstrap_post(link, step, outcome->error,
				    outcome->final ? MORI_FRAME_FINAL : MORI_FRAME_FAILED,
				    outcome->text, strlen(outcome->text));
	else
		mori_bootstrap_post(link, step, 0, 0, data, size);
}

void mori_bootstrap_flush(struct mori_bootstrap_link *links, int count, int64_t deadline)
{
	struct pollfd polled[MORI_BOOTSTRAP_GROUP];
	int busy;

	do {
		busy = 0;
		for (int i = 0; i < count; i++) {
			mori_bootstrap_send_some(&links[i]);
			if (mori_bootstrap_is_sending(&links[i]))
				polled[busy++] = (struct pollfd){ links[i].fd, POLLOUT };
		}
		if (busy)
			poll(polled, busy, mori_deadline_ms(deadline));
	} while (busy && !mori_deadline_passed(deadline));
	for (int i = 0; i < count; i++) {
		if (mori_bootstrap_is_sending(&links[i]))
			shutdown(links[i].fd, SHUT_WR);
		links[i].sent = links[i].out_size;
	}
}

static int receive_header(struct mori_bootstrap_link *link)
{
	struct mori_codec in = mori_codec_of(link->header, sizeof(link->header));
	struct mori_bootstrap_frame *frame = &link->frame;
	int err = mori_socket_receive_some(link->fd, link->header, sizeof(link->header),
					   &link->header_received);

	if (err)
		return err;
	mori_get_bytes(&in, frame->step, sizeof(frame->step));
	frame->step[sizeof(frame->step) - 1] = 0;
	frame->size = mori_get(&in);
	frame->error = (int32_t)mori_get32(&in);
	frame->timeout_ms = (int32_t)mori_get32(&in);
	return 0;
}

int mori_bootstrap_receive_some(struct mori_bootstrap_link *link, size_t most)
{
	if (!link->data) {
		int err = receive_header(link);

		if (err)
			return err;
		if (link->frame.size > (link->frame.error ? MORI_BOOTSTRAP_TEXT_SIZE - 1 : most))
			return -EMSGSIZE;
		link->data = malloc(link->frame.size + 1);
		if (!link->data)
			return -ENOMEM;
		link->data[link->frame.size] = 0;
	}
	return mori_socket_receive_some(link->fd, link->data, link->frame.size,
					&link->data_received);
}

char *mori_bootstrap_take(struct mori_bootstrap_link *link)
{
	char *data = link->data;

	link->data = NULL;
	link->header_received = link->data_received = 0;
	return data;
}

char *mori_bootstrap_await_reply(const struct mori_bootstrap *bootstrap,
				 struct mori_bootstrap_link *link, size_t most, int64_t deadline,
				 struct mori_bootstrap_outcome *outcome)
{
	int64_t for_data = 0;
	int err;

	while ((err = mori_bootstrap_receive_some(link, most)) == -EAGAIN) {
		/* The leader has answered in time, and the data gets a timeout of its own. */
		if (link->data && !for_data)
			for_data = mori_deadline_in(bootstrap->seconds);
		err = mori_fd_wait(link->fd, POLLIN, MAX(deadline, for_data));
		if (err)
			break;
	}
	if (!err && !link->frame.error)
		return mori_bootstrap_take(link);
	if (!err)
		mori_bootstrap_fail(outcome, link->frame.error,
				    link->frame.timeout_ms != MORI_FRAME_FAILED, "%s", link->data);
	else if (err == -ETIMEDOUT)
		mori_bootstrap_fail(outcome, err, true, "rank %d did not come within %g s",
				    link->rank, bootstrap->seconds);
	else if (err == -ENOMEM)
		mori_bootstrap_fail(outcome, err, true, "out of memory");
	else if (err == -EMSGSIZE)
		mori_bootstrap_fail(outcome, EPROTO, true, "rank %d sends too much", link->rank);
	else
		mori_bootstrap_fail(outcome, err, true, "rank %d has ended", link->rank);
	free(mori_bootstrap_take(link));
	return NULL;
}
