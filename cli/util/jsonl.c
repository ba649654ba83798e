#include "cli/util/jsonl.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/socket.h"

struct mori_channel mori_channel_open(int in, int out)
{
	fcntl(in, F_SETFL, fcntl(in, F_GETFL) | O_NONBLOCK);
	fcntl(out, F_SETFL, fcntl(out, F_GETFL) | O_NONBLOCK);
	return (struct mori_channel){ in, out };
}

int mori_channel_open_pair(struct mori_channel *channel)
{
	int sockets[2];

	*channel = (struct mori_channel){ -1, -1 };
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets))
		return -errno;
	*channel = mori_channel_open(sockets[0], sockets[0]);
	return sockets[1];
}

void mori_channel_free(struct mori_channel *channel)
{
	mori_text_free(&channel->pending);
}

void mori_channel_close(struct mori_channel *channel)
{
	if (channel->in >= 0)
		close(channel->in);
	mori_channel_free(channel);
	*channel = (struct mori_channel){ -1, -1 };
}

int mori_channel_write(struct mori_channel *channel, const void *bytes, size_t size,
		       int64_t deadline)
{
	for (size_t done = 0; done < size;) {
		ssize_t written = write(channel->out, (const char *)bytes + done, size - done);

		if (written >= 0)
			done += written;
		else if (errno != EAGAIN && errno != EINTR)
			return -errno;
		else if (mori_fd_wait(channel->out, POLLOUT, deadline))
			return -ETIMEDOUT;
	}
	return 0;
}

static char *take_line(struct mori_channel *channel)
{
	struct mori_text *pending = &channel->pending;
	char *end, *line;
	size_t length;

	if (pending->length == channel->searched)
		return NULL;
	end = memchr(pending->data + channel->searched, '\n', pending->length - channel->searched);
	channel->searched = end ? 0 : pending->length;
	if (!end)
		return NULL;
	length = end - pending->data;
	line = memcpy(mori_alloc(length + 1, 1), pending->data, length);
	pending->length -= length + 1;
	memmove(pending->data, end + 1, pending->length + 1);
	return line;
}

int mori_channel_read_line(struct mori_channel *channel, char **line, int64_t deadline)
{
	while (!(*line = take_line(channel))) {
		char block[16384];
		ssize_t size;

		if (channel->pending.length > MORI_MAX_LINE)
			return -EMSGSIZE;
		if (mori_fd_wait(channel->in, POLLIN, deadline))
			return -ETIMEDOUT;
		size = read(channel->in, block, sizeof(block));
		if (size > 0)
			mori_text_append(&channel->pending, block, size);
		else if (!size || (errno != EAGAIN && errno != EINTR))
			return -ECONNRESET;
	}
	return 0;
}

int mori_channel_send(struct mori_channel *channel, const json_t *value, int64_t deadline)
{
	MORI_AUTO_FREE char *dump = json_dumps(value, JSON_COMPACT);
	MORI_AUTO_FREE char *line = dump ? mori_format("%s\n", dump) : NULL;

	return line ? mori_channel_write(channel, line, strlen(line), deadline) : -EINVAL;
}

int mori_channel_receive(struct mori_channel *channel, json_t **value, int64_t deadline)
{
	MORI_AUTO_FREE char *line = NULL;
	int err = mori_channel_read_line(channel, &line, deadline);
	MORI_AUTO_JSON json_t *parsed = err ? NULL : json_loads(line, 0, NULL);

	if (err)
		return err;
	if (!json_is_object(parsed))
		return *line ? -EBADMSG : -EAGAIN;
	mori_json_clean(parsed);
	*value = json_incref(parsed);
	return 0;
}
