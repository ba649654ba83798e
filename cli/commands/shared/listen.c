#include "cli/commands/shared/listen.h"

#include <arpa/inet.h>
#include <errno.h>

#include "cli/probe/prober.h"
#include "cli/remote/interfaces.h"
#include "cli/remote/token.h"
#include "cli/report/listen.h"
#include "cli/util/command.h"

/* Returns new text: the address and port at which another node reaches a listener on @at. */
static char *reachable_address(const struct mori_endpoint *at)
{
	static const uint8_t anywhere[16], anywhere_v4[16] = { [10] = 0xff, [11] = 0xff };
	struct mori_interface own = { 0 };
	char address[INET6_ADDRSTRLEN];

	memcpy(own.address, at->address, sizeof(own.address));
	if (!memcmp(at->address, anywhere, 16) || !memcmp(at->address, anywhere_v4, 16))
		mori_interface_for_control(-1, &own);
	mori_address_text(own.address, address);
	return mori_format(strchr(address, ':') ? "[%s]:%d" : "%s:%d", address, ntohs(at->port_be));
}

int mori_listen(const struct mori_reach *reach, const char *command, bool json)
{
	struct mori_token_listener listener;
	char made[MORI_TOKEN_SIZE];
	const char *token = reach->token ? reach->token : mori_token_make(made);
	struct mori_endpoint at;
	const char *problem = mori_listen_resolve(reach->listen, 0, reach->deadline, &at);
	MORI_AUTO_FREE char *address = NULL;
	int err, fd;

	if (problem) {
		mori_complain("--listen=%s: %s", reach->listen, problem);
		return MORI_EXIT_USAGE;
	}
	if (token && (strlen(token) > MORI_MAX_TOKEN || strchr(token, '\n'))) {
		mori_complain("the token must be one line of at most %d bytes", MORI_MAX_TOKEN);
		return MORI_EXIT_USAGE;
	}
	err = token ? mori_token_listen(&listener, &at, token, 1) : -EIO;
	if (err) {
		mori_complain("cannot listen on port %d: %s; choose another with --listen=:PORT",
			      ntohs(at.port_be), strerror(-err));
		return MORI_EXIT_INCOMPLETE;
	}
	address = reachable_address(&at);
	mori_print_listen_notice(command, token, address, json);
	if (fflush(stdout)) {
		mori_listener_close(&listener.listener);
		return MORI_EXIT_INCOMPLETE;
	}
	fd = mori_token_accept(&listener, reach->deadline);
	mori_listener_close(&listener.listener);
	if (fd < 0) {
		mori_complain("no authenticated connection came before the deadline");
		return MORI_EXIT_INCOMPLETE;
	}
	mori_complain("the other node has connected; the report is printed there");
	return mori_agent_serve(fd, fd, MORI_AGENT_LISTENER, &mori_probe_service);
}
