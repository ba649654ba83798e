#include "cli/remote/token.h"

#include <unistd.h>

#include "runtime/base/text.h"
#include "runtime/base/util.h"

const char *mori_token_make(char text[MORI_TOKEN_SIZE])
{
	uint8_t bytes[MORI_TOKEN_SIZE / 2];

	return mori_random(bytes, sizeof(bytes)) ? NULL : mori_to_hex(bytes, sizeof(bytes), text);
}

static void make_hello(const char *token, char hello[MORI_TOKEN_HELLO_SIZE])
{
	memset(hello, 0, MORI_TOKEN_HELLO_SIZE);
	memcpy(hello, token, strnlen(token, MORI_TOKEN_HELLO_SIZE));
}

int mori_token_listen(struct mori_token_listener *listener, struct mori_endpoint *at,
		      const char *token, int peers)
{
	struct mori_listener_config config = { .hello_size = MORI_TOKEN_HELLO_SIZE,
					       .secret_size = MORI_TOKEN_HELLO_SIZE,
					       .secret = listener->hello,
					       .expected = peers };

	make_hello(token, listener->hello);
	return mori_listener_open(&listener->listener, at, &config);
}

int mori_token_accept(struct mori_token_listener *listener, int64_t deadline)
{
	char hello[MORI_TOKEN_HELLO_SIZE];

	return mori_listener_wait(&listener->listener, hello, deadline);
}

int mori_token_connect(const struct mori_endpoint *at, const char *token, int64_t deadline)
{
	int fd = mori_socket_connect(at, deadline), err;
	char hello[MORI_TOKEN_HELLO_SIZE];

	if (fd < 0)
		return fd;
	make_hello(token, hello);
	err = mori_socket_send(fd, hello, sizeof(hello), deadline);
	if (err)
		close(fd);
	return err ? err : fd;
}
