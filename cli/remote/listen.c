/* Both sides of --listen, for peers that ssh cannot reach. */
#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/remote/agent.h"
#include "cli/remote/interfaces.h"
#include "cli/remote/listener.h"
#include "cli/remote/peer.h"
#include "cli/util/command.h"
#include "runtime/base/clock.h"

#define DIAL_SECONDS 15

/* Reads host, host:port, :port, an IPv6 address, or [address]:port. */
static int resolve(const char *text, long lowest_port, int64_t deadline, struct mori_endpoint *out)
{
	char *copy = mori_format("%s", text), *host = copy, *port = strrchr(copy, ':');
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
	free(copy);
	return err;
}

static const char *explain(int err)
{
	if (err == -EINVAL)
		return "its port is not a number up to 65535";
	return err == -ENOENT ? "its name has no address" : strerror(-err);
}

void mori_peer_by_token(struct mori_peer *peer, const struct mori_reach *reach)
{
	int64_t deadline = MIN(peer->deadline, mori_deadline_in(DIAL_SECONDS));
	struct mori_endpoint at;
	int err = resolve(peer->name, 1, deadline, &at);
	int fd = err ? err : mori_door_knock(&at, reach->token, deadline);
	char *line = NULL;

	if (fd < 0) {
		mori_peer_lose(
			peer,
			"run 'mori check --listen' there and use the command that it prints; "
			"for ssh, drop --token and unset MORI_TOKEN",
			"its --listen was not reached: %s", explain(fd));
		return;
	}
	peer->channel = mori_channel_open(fd, fd);
	err = mori_channel_read_line(&peer->channel, &line, deadline);
	if (err == -ECONNRESET)
		mori_peer_lose(peer, "use the token that its --listen printed",
			       "it refused the token");
	else if (err)
		mori_peer_lose_to(peer, err, "before it greeted");
	else
		mori_peer_check_banner(peer, line);
	free(line);
}

static void print_invitation(const struct mori_endpoint *at, const char *command, const char *token,
			     bool json)
{
	static const uint8_t anywhere[16], anywhere_v4[16] = { [10] = 0xff, [11] = 0xff };
	struct mori_interface own = { 0 };
	struct mori_text line = { 0 };
	char address[INET6_ADDRSTRLEN], *where;

	memcpy(own.address, at->address, sizeof(own.address));
	if (!memcmp(at->address, anywhere, 16) || !memcmp(at->address, anywhere_v4, 16))
		mori_interface_for_control(-1, &own);
	mori_address_text(own.address, address);
	where = mori_format(strchr(address, ':') ? "[%s]:%d" : "%s:%d", address,
			    ntohs(at->port_be));
	mori_text_add(&line, "mori %s --token ", command);
	mori_text_quote(&line, token);
	mori_text_add(&line, " ");
	mori_text_quote(&line, where);
	if (json) {
		json_t *out = json_pack("{sisoso}", "schema", 1, "peer", mori_json_new_text(where),
					"command", mori_json_new_text(line.data));

		json_dumpf(out, stdout, 0);
		putchar('\n');
		json_decref(out);
	} else {
		printf("Waiting. On the other node, run:\n\n  %s\n\n",
		       mori_make_printable(line.data));
	}
	mori_text_free(&line);
	free(where);
}

int mori_listen(const struct mori_reach *reach, const char *command, bool json)
{
	static struct mori_door door;
	char made[MORI_TOKEN_SIZE];
	const char *token = reach->token ? reach->token : mori_door_make_token(made);
	struct mori_endpoint at;
	int err = resolve(reach->listen, 0, reach->deadline, &at), fd;

	if (err) {
		mori_complain("--listen=%s: %s", reach->listen, explain(err));
		return MORI_EXIT_USAGE;
	}
	if (token && (strlen(token) > MORI_MAX_TOKEN || strchr(token, '\n'))) {
		mori_complain("the token must be one line of at most %d bytes", MORI_MAX_TOKEN);
		return MORI_EXIT_USAGE;
	}
	err = token ? mori_door_open(&door, &at, token) : -EIO;
	if (err) {
		mori_complain("cannot listen on port %d: %s; choose another with --listen=:PORT",
			      ntohs(at.port_be), strerror(-err));
		return MORI_EXIT_INCOMPLETE;
	}
	print_invitation(&at, command, token, json);
	if (fflush(stdout)) {
		mori_door_close(&door);
		return MORI_EXIT_INCOMPLETE;
	}
	fd = mori_door_admit(&door, reach->deadline);
	mori_door_close(&door);
	if (fd < 0) {
		mori_complain("nobody came with the token before the deadline");
		return MORI_EXIT_INCOMPLETE;
	}
	mori_complain("the other side has come; the report is printed there");
	return mori_agent_serve(fd, fd, MORI_AGENT_PROCESS);
}
