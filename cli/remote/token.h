/* Connections to an agent or to rank 0 whose hello is a token, padded with zeros. */
#ifndef MORI_REMOTE_TOKEN_H
#define MORI_REMOTE_TOKEN_H

#include "runtime/base/listener.h"

#define MORI_MAX_TOKEN 256
#define MORI_TOKEN_HELLO_SIZE (MORI_MAX_TOKEN + 1)
#define MORI_TOKEN_SIZE 33 /* of those that we make */

/* Close it with mori_listener_close(). */
struct mori_token_listener {
	struct mori_listener listener;
	char hello[MORI_TOKEN_HELLO_SIZE];
};

/** mori_token_make() - returns @text, or NULL if there is no randomness */
const char *mori_token_make(char text[MORI_TOKEN_SIZE]);

/** mori_token_listen() - listen for @peers connections with @token; returns 0 or -errno */
int mori_token_listen(struct mori_token_listener *listener, struct mori_endpoint *at,
		      const char *token, int peers);

/** mori_token_accept() - the socket of the next connection with the token, or -errno */
int mori_token_accept(struct mori_token_listener *listener, int64_t deadline);

/** mori_token_connect() - connect and send @token; returns the socket or -errno */
int mori_token_connect(const struct mori_endpoint *at, const char *token, int64_t deadline);

#endif
