/* A listening socket that lets in only callers whose first line is the token. */
#ifndef MORI_REMOTE_LISTENER_H
#define MORI_REMOTE_LISTENER_H

#include "runtime/base/socket.h"

#define MORI_MAX_TOKEN 256
#define MORI_TOKEN_SIZE 33 /* of those that we make */
#define MORI_DOOR_CALLERS 256

struct mori_door {
	int listener;
	const char *token;
	struct mori_door_caller {
		int fd;
		size_t length;
		char line[MORI_MAX_TOKEN + 1];
	} callers[MORI_DOOR_CALLERS];
	int caller_count;
};

/** mori_door_make_token() - returns @text, or NULL if there is no randomness */
const char *mori_door_make_token(char text[MORI_TOKEN_SIZE]);

/** mori_door_open() - returns 0 or -errno; @at is as for mori_socket_listen() */
int mori_door_open(struct mori_door *door, struct mori_endpoint *at, const char *token);
void mori_door_close(struct mori_door *door);

/** mori_door_admit() - the next rightful caller's socket, or -ETIMEDOUT. Others are sent nothing.
 */
int mori_door_admit(struct mori_door *door, int64_t deadline);

/** mori_door_knock() - connect and give the token; returns the socket or -errno */
int mori_door_knock(const struct mori_endpoint *at, const char *token, int64_t deadline);

#endif
