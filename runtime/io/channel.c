#include "runtime/io/channel.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "runtime/base/socket.h"

#define FIELD_SIZE sizeof(uint64_t)
#define READ_SIZE 16384
/* A peer that leaves this much unread is treated as lost. */
#define MAX_BUFFER (64 << 20)

void mori_io_channel_open(struct mori_io_channel *channel, int fd)
{
	*channel = (struct mori_io_channel){ .fd = fd };
	/* A host that lost power closes nothing: notice within a minute. */
	mori_socket_set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
	mori_socket_set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 20);
	mori_socket_set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 5);
	mori_socket_set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 60000);
}

void mori_io_channel_close(struct mori_io_channel *channel)
{
	/* close() would leave it watched while a child that is about to exec() holds it too. */
	if (channel->watched)
		epoll_ctl(channel->epoll, EPOLL_CTL_DEL, channel->fd, NULL);
	if (channel->fd >= 0) {
		shutdown(channel->fd, SHUT_RDWR);
		close(channel->fd);
	}
	free(channel->in.bytes);
	free(channel->out.bytes);
	*channel = (struct mori_io_channel){ .fd = -1 };
}

void mori_io_channel_watch(struct mori_io_channel *channel, int epoll, uint64_t tag)
{
	struct epoll_event event = { .data.u64 = tag };
	int operation = channel->watched ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;

	if (channel->fd >= 0 && !channel->err)
		event.events = mori_io_channel_has_output(channel) ? EPOLLIN | EPOLLOUT : EPOLLIN;
	if (event.events == channel->watched)
		return;
	if (epoll_ctl(epoll, event.events ? operation : EPOLL_CTL_DEL, channel->fd, &event)) {
		channel->err = -errno;
		return;
	}
	channel->epoll = epoll;
	channel->watched = event.events;
}

static bool make_room(struct mori_io_channel *channel, struct mori_io_buffer *buffer, size_t size)
{
	size_t held = buffer->end - buffer->start, capacity = 2 * (held + size);
	uint8_t *bytes;

	if (channel->fd < 0 || channel->err)
		return false;
	if (buffer->start && (!held || size > buffer->capacity - buffer->end)) {
		memmove(buffer->bytes, buffer->bytes + buffer->start, held);
		buffer->start = 0;
		buffer->end = held;
	}
	if (size <= buffer->capacity - buffer->end)
		return true;
	bytes = held + size <= MAX_BUFFER ? realloc(buffer->bytes, capacity) : NULL;
	if (!bytes) {
		channel->err = -ENOBUFS;
		return false;
	}
	buffer->bytes = bytes;
	buffer->capacity = capacity;
	return true;
}

struct mori_codec mori_io_channel_begin(struct mori_io_channel *channel, enum mori_io_message kind,
					size_t size)
{
	struct mori_codec message = { .bad = true };

	if (!make_room(channel, &channel->out, 2 * FIELD_SIZE + size))
		return message;
	message.at = channel->out.bytes + channel->out.end + FIELD_SIZE;
	message.end = message.at + FIELD_SIZE + size;
	message.bad = false;
	mori_put(&message, kind);
	return message;
}

void mori_io_channel_end(struct mori_io_channel *channel, const struct mori_codec *message)
{
	struct mori_codec length;

	if (message->bad) {
		if (channel->fd >= 0 && !channel->err)
			channel->err = -EMSGSIZE;
		return;
	}
	length = (struct mori_codec){ channel->out.bytes + channel->out.end, message->at };
	mori_put(&length, message->at - length.at - FIELD_SIZE);
	channel->out.end = message->at - channel->out.bytes;
	mori_io_channel_flush(channel);
}

void mori_io_channel_flush(struct mori_io_channel *channel)
{
	struct mori_io_buffer *out = &channel->out;
	ssize_t sent;

	if (channel->err || !mori_io_channel_has_output(channel))
		return;
	sent = send(channel->fd, out->bytes + out->start, out->end - out->start, MSG_NOSIGNAL);
	if (sent >= 0)
		out->start += sent;
	/* The peer's last messages must still be read, up to the end of the stream. */
	else if (errno == EPIPE || errno == ECONNRESET)
		out->start = out->end;
	else if (errno != EAGAIN && errno != EINTR)
		channel->err = -errno;
}

void mori_io_channel_preload(struct mori_io_channel *channel, const void *bytes, size_t size)
{
	if (!make_room(channel, &channel->in, size))
		return;
	memcpy(channel->in.bytes, bytes, size);
	channel->in.end = size;
}

void mori_io_channel_fill(struct mori_io_channel *channel)
{
	struct mori_io_buffer *in = &channel->in;
	ssize_t got;

	if (!make_room(channel, in, READ_SIZE))
		return;
	got = recv(channel->fd, in->bytes + in->end, in->capacity - in->end, 0);
	if (got > 0)
		in->end += got;
	else if (!got)
		channel->err = -ECONNRESET;
	else if (errno != EAGAIN && errno != EINTR)
		channel->err = -errno;
}

uint64_t mori_io_channel_take(struct mori_io_channel *channel, size_t limit,
			      struct mori_codec *message)
{
	struct mori_io_buffer *in = &channel->in;
	uint64_t length, kind;

	if (channel->err || in->end - in->start < 2 * FIELD_SIZE)
		return 0;
	*message = (struct mori_codec){ in->bytes + in->start, in->bytes + in->end };
	length = mori_get(message);
	kind = mori_get(message);
	if (length < FIELD_SIZE || length > limit || !kind) {
		channel->err = -EPROTO;
		return 0;
	}
	if (in->end - in->start < FIELD_SIZE + length)
		return 0;
	in->start += FIELD_SIZE + length;
	message->end = in->bytes + in->start;
	return kind;
}
