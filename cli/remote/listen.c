/* Connecting to a peer's --listen, where there is no ssh. */
#include <arpa/inet.h>
#include <errno.h>

#include "cli/remote/peer.h"
#include "cli/remote/token.h"
#include "runtime/base/clock.h"

#define CONNECT_SECONDS 15

const char *mori_listen_resolve(const char *text, long lowest_port, int64_t deadline,
				struct mori_endpoint *out)
{
	MORI_AUTO_FREE char *copy = mori_format("%s", text);
	char *host = copy, *port = strrchr(copy, ':');
	char *bracket = *copy == '[' ? strchr(copy, ']') : NULL;
	long number = MORI_LISTEN_PORT;
	int err = 0;

	if (bracket ? port != bracket + 1 : port != strchr(copy, ':'))
		port = NULL;
	if (port) {
		*port = '\0';
		err = mori_parse_long(port + 1, lowest_port, 65535, &number) ? -EINVAL : 0;
	}
	if (bracket) {
		*bracket = '\0';
		host++;
	}
	*out = (struct mori_endpoint){ .port_be = htons(number) };
	if (!err && *host)
		err = mori_endpoint_resolve(host, (int)number, deadline, out);
	if (err == -EINVAL)
		return "its port is not a number up to 65535";
	return err == -ENOENT ? "its name has no address" : err ? strerror(-err) : NULL;
}

void mori_peer_by_token(struct mori_peer *peer, const struct mori_reach *reach)
{
	int64_t deadline = MIN(peer->deadline, mori_deadline_in(CONNECT_SECONDS));
	struct mori_endpoint at;
	const char *problem = mori_listen_resolve(peer->name, 1, deadline, &at);
	int err, fd = problem ? -1 : mori_token_connect(&at, reach->token, deadline);
	MORI_AUTO_FREE char *line = NULL;

	if (fd < 0) {
		mori_peer_lose(
			peer,
			"run 'mori check --listen' there and use the command that it prints; "
			"for ssh, drop --token and unset MORI_TOKEN",
			"its --listen was not reached: %s", problem ? problem : strerror(-fd));
		return;
	}
	peer->channel = mori_channel_open(fd, fd);
	err = mori_channel_read_line(&peer->channel, &line, deadline);
	if (err == -ECONNRESET)
		mori_peer_lose(peer, "use the token that its --listen printed",
			       "it refused the token");
	else if (err)
		mori_peer_lose_to(peer, err, "before its banner");
	else
		mori_peer_check_banner(peer, line);
}
