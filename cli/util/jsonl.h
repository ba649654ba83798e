/* JSON lines over a socket or a pair of pipes. Calls return 0 or -errno. */
#ifndef MORI_UTIL_JSONL_H
#define MORI_UTIL_JSONL_H

#include <stdint.h>

#include "bench/build_id.h"
#include "common/json.h"

/* Marks our lines among whatever a login shell prints. */
#define MORI_MARK "@mori "
/* An agent's first line is this and its build id. */
#define MORI_BANNER MORI_MARK "protocol "

#define MORI_MAX_LINE (16 << 20)

struct mori_channel {
	int in, out;
	struct mori_text pending; /* read, and not yet returned */
	size_t searched;	  /* so much of it has no line end */
};

/** mori_channel_open() - makes the descriptors non-blocking; they stay the caller's to close */
struct mori_channel mori_channel_open(int in, int out);

/** mori_channel_open_pair() - open it on a new socket pair; returns the other socket, or -errno */
int mori_channel_open_pair(struct mori_channel *channel);
void mori_channel_free(struct mori_channel *channel);

/** mori_channel_close() - free a channel that has one socket, and close that; may be repeated */
void mori_channel_close(struct mori_channel *channel);

int mori_channel_write(struct mori_channel *channel, const void *bytes, size_t size,
		       int64_t deadline);

/**
 * mori_channel_read_line() - the next line without its end, as new text
 * Return: also -ECONNRESET at the end of the stream, and -EMSGSIZE past MORI_MAX_LINE.
 */
int mori_channel_read_line(struct mori_channel *channel, char **line, int64_t deadline);

int mori_channel_send(struct mori_channel *channel, const json_t *value, int64_t deadline);

/**
 * mori_channel_receive() - the next object, made safe to print
 * Return: also -EAGAIN for an empty line, which is a keepalive, and -EBADMSG.
 */
int mori_channel_receive(struct mori_channel *channel, json_t **value, int64_t deadline);

#endif
