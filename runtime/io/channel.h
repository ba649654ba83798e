/* A control connection: whole messages on a socket that never blocks. Under the engine's lock. */
#ifndef MORI_IO_CHANNEL_H
#define MORI_IO_CHANNEL_H

#include "runtime/base/codec.h"

#define MORI_IO_PROTOCOL 2
#define MORI_IO_SMALL_MESSAGE 4096
#define MORI_IO_LARGE_MESSAGE (4 << 20)

/*
 * A message is its length, its kind and the fields below; readers skip any that follow. The
 * initiator dials. An error is a positive errno, and if it is not 0, only its text follows.
 */
enum mori_io_message {
	/* From the initiator. */
	MORI_IO_HELLO = 1, /* protocol; the target's instance and secret; own key and instance */
	MORI_IO_LOOKUP,	 /* route; the memory's id, address, size and secret; same node; process */
	MORI_IO_RELEASE, /* route, whose memory is no longer accessed */
	MORI_IO_OPEN,	 /* path; the two rails; a count of QPs, and their addresses */
	MORI_IO_NOTIFY,	 /* id; whether it failed; the rails to flush, and the GPU */
	/* From the target. */
	MORI_IO_REFUSED, /* error */
	MORI_IO_FOUND,	 /* route; error; what put_offer() writes */
	MORI_IO_REVOKE,	 /* route */
	MORI_IO_OPENED,	 /* path; error; the probe's address and rkey; the QPs' addresses */
	/* From the initiator again. */
	MORI_IO_CLOSE,	 /* the two rails of an abandoned path; a serial */
	MORI_IO_BY_WIRE, /* route, which takes the network although direct access was offered */
	/* From the target again. */
	MORI_IO_CLOSED,	    /* the CLOSE's serial: nothing more lands from the path */
	MORI_IO_NOTIFIED,   /* how many of the connection's notifications are in the inbox */
	MORI_IO_REGISTER,   /* from the initiator: route; a rail whose rkeys it needs */
	MORI_IO_REGISTERED, /* from the target: route; the rail; error; its rkeys */
};

struct mori_io_buffer {
	uint8_t *bytes;
	size_t start, end, capacity;
};

struct mori_io_channel {
	int fd;	 /* -1 while closed */
	int err; /* sticky until the channel is closed */
	struct mori_io_buffer in, out;
	int epoll;
	uint32_t watched; /* the events registered with epoll */
};

/* Takes over @fd. */
void mori_io_channel_open(struct mori_io_channel *channel, int fd);
void mori_io_channel_close(struct mori_io_channel *channel);

/** mori_io_channel_watch() - update the channel's events in @epoll; they carry @tag */
void mori_io_channel_watch(struct mori_io_channel *channel, int epoll, uint64_t tag);

/** mori_io_channel_begin() - room for a message whose fields take at most @size bytes */
struct mori_codec mori_io_channel_begin(struct mori_io_channel *channel, enum mori_io_message kind,
					size_t size);
/** mori_io_channel_end() - send the message, or as much as the socket takes */
void mori_io_channel_end(struct mori_io_channel *channel, const struct mori_codec *message);
void mori_io_channel_flush(struct mori_io_channel *channel);

static inline bool mori_io_channel_has_output(const struct mori_io_channel *channel)
{
	return channel->out.start < channel->out.end;
}

/** mori_io_channel_preload() - start the input with @bytes, which the listener has read */
void mori_io_channel_preload(struct mori_io_channel *channel, const void *bytes, size_t size);

/** mori_io_channel_fill() - read once; messages that were taken before are no longer valid */
void mori_io_channel_fill(struct mori_io_channel *channel);

/** mori_io_channel_take() - the next whole message's kind, or 0; a size over @limit is an error */
uint64_t mori_io_channel_take(struct mori_io_channel *channel, size_t limit,
			      struct mori_codec *message);

#endif
