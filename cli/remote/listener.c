#include "cli/remote/listener.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/util/text.h"
#include "runtime/base/clock.h"

const char *mori_door_make_token(char text[MORI_TOKEN_SIZE])
{
	uint8_t bytes[MORI_TOKEN_SIZE / 2];

	if (mori_random(bytes, sizeof(bytes)))
		return NULL;
	for (size_t i = 0; i < sizeof(bytes); i++)
		snprintf(text + 2 * i, 3, "%02x", bytes[i]);
	return text;
}

int mori_door_open(struct mori_door *door, struct mori_endpoint *at, const char *token)
{
	door->listener = mori_socket_listen(at);
	door->token = token;
	door->caller_count = 0;
	return MIN(door->listener, 0);
}

static int remove_caller(struct mori_door *door, int index)
{
	int fd = door->callers[index].fd;

	memmove(&door->callers[index], &door->callers[index + 1],
		(--door->caller_count - index) * sizeof(*door->callers));
	return fd;
}

void mori_door_close(struct mori_door *door)
{
	while (door->caller_count)
		close(remove_caller(door, 0));
	close(door->listener);
}

/* Returns 1 for the token, 0 if more is to come, and -1 for anything else. */
static int hear(const struct mori_door *door, struct mori_door_caller *caller)
{
	char expected[sizeof(caller->line)] = { 0 };
	ssize_t got;

	/* A byte at a time, since what follows the line is not ours to read. */
	while ((got = recv(caller->fd, &caller->line[caller->length], 1, 0)) == 1) {
		if (caller->line[caller->length] == '\n') {
			caller->line[caller->length] = '\0';
			MORI_COPY_TEXT(expected, door->token);
			return mori_secret_equal(caller->line, expected, sizeof(expected)) ? 1 : -1;
		}
		if (++caller->length == sizeof(caller->line))
			return -1;
	}
	return got < 0 && errno == EAGAIN ? 0 : -1;
}

static void accept_caller(struct mori_door *door)
{
	int fd = mori_socket_accept(door->listener);

	if (fd < 0)
		return;
	/* The oldest makes room, so that silent callers cannot keep the right one out. */
	if (door->caller_count == MORI_DOOR_CALLERS)
		close(remove_caller(door, 0));
	door->callers[door->caller_count++] = (struct mori_door_caller){ fd };
}

int mori_door_admit(struct mori_door *door, int64_t deadline)
{
	while (!mori_deadline_passed(deadline)) {
		struct pollfd watched[MORI_DOOR_CALLERS + 1] = { { door->listener, POLLIN } };

		for (int i = 0; i < door->caller_count; i++)
			watched[i + 1] = (struct pollfd){ door->callers[i].fd, POLLIN };
		poll(watched, door->caller_count + 1, mori_deadline_ms(deadline));
		for (int i = door->caller_count; i--;) {
			int heard = watched[i + 1].revents ? hear(door, &door->callers[i]) : 0;

			if (heard > 0)
				return remove_caller(door, i);
			if (heard < 0)
				close(remove_caller(door, i));
		}
		if (watched[0].revents)
			accept_caller(door);
	}
	return -ETIMEDOUT;
}

int mori_door_knock(const struct mori_endpoint *at, const char *token, int64_t deadline)
{
	int fd = mori_socket_connect(at, deadline), err;
	char *line;

	if (fd < 0)
		return fd;
	line = mori_format("%s\n", token);
	err = mori_socket_send(fd, line, strlen(line), deadline);
	free(line);
	if (err)
		close(fd);
	return err ? err : fd;
}
