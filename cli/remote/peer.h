/* The coordinator's connection to an agent (agent.h), on another node or in this process. */
#ifndef MORI_REMOTE_PEER_H
#define MORI_REMOTE_PEER_H

#include "cli/remote/agent.h"
#include "runtime/base/socket.h"

#define MORI_LISTEN_PORT 18520
#define MORI_NO_DEADLINE (INT64_MAX / 2)
/* A bastion's sshd starts to drop logins well before a cluster's worth. */
#define MORI_LOGINS_AT_ONCE 32

struct mori_reach {
	const char *remote_exec; /* goes before the remote command; or NULL */
	const char *token;	 /* if set, peers are at their --listen and ssh is not used */
	const char *listen;	 /* the address of --listen, "" for the default; or NULL */
	int64_t deadline;	 /* of the whole job; the command sets it */
	const struct mori_agent_service *service; /* of an agent in this process; or NULL */
	bool needs_login;			  /* a token will not do */
	bool handles_signals;	/* the command acts on Ctrl-C, so ssh must outlive it */
	bool forks_local_agent; /* this node's agent is a child, whose death the command outlives */
};

struct mori_peer {
	char *name;
	char *error, *fix; /* set once it is lost; after that every call fails at once */
	struct mori_channel channel;
	struct mori_child *child; /* ssh or a local agent; or NULL */
	bool is_local;		  /* a thread of this process, or else its child */
	bool is_copy;		  /* its mori was copied there, and goes with the connection */
	pthread_t thread;
	int64_t deadline;
};

/**
 * mori_peer_open() - start an agent at @destination; never NULL, so look at ->error
 * @destination: what ssh takes; with a token, host[:port]. NULL or localhost is this node.
 */
struct mori_peer *mori_peer_open(const char *destination, const struct mori_reach *reach);

/**
 * mori_peer_adopt() - a peer whose agent is about to send its banner on @fd, a socket that it takes
 *
 * With an @fd of -1, the peer is only good for mori_peer_lose().
 */
struct mori_peer *mori_peer_adopt(const char *name, int fd, int64_t deadline);

/** mori_peer_request() - send a request; takes @arguments, which may be NULL */
void mori_peer_request(struct mori_peer *peer, const char *operation, json_t *arguments);

/** mori_peer_reply() - the reply to the request before, as a new object; NULL if it is lost */
json_t *mori_peer_reply(struct mori_peer *peer);

/* How to wait for a reply. A time of 0 takes that of mori_peer_reply(). */
struct mori_peer_wait {
	double seconds;
	double silence; /* the longest time without a keepalive */
	/* Counts Ctrl-Cs; or NULL. The first asks the agent to stop, and the second gives it up. */
	int (*interrupts)(void);
};

/** mori_peer_await() - mori_peer_reply() for a request that takes long */
json_t *mori_peer_await(struct mori_peer *peer, const struct mori_peer_wait *wait);

/** mori_peer_call() - send a request, and wait for the reply */
json_t *mori_peer_call(struct mori_peer *peer, const char *operation, json_t *arguments);

/** mori_peer_lose() - give up on the peer; the first reason stays */
void mori_peer_lose(struct mori_peer *peer, const char *fix, const char *format, ...)
	MORI_PRINTF(3, 4);

/** mori_peer_lose_to() - give up after @err from its channel, quoting ssh's last lines */
void mori_peer_lose_to(struct mori_peer *peer, int err, const char *when);

/** mori_peer_hang_up() - tell the agent to exit, so that many can exit at the same time */
void mori_peer_hang_up(struct mori_peer *peer);

/** mori_peer_close() - wait briefly for the agent to exit, and free the peer; takes NULL */
void mori_peer_close(struct mori_peer *peer);

/** mori_peer_check_banner() - lose the peer unless its first @line shows this build */
void mori_peer_check_banner(struct mori_peer *peer, const char *line);

/** mori_peer_check_refusal() - lose the peer if @reply refuses the request */
void mori_peer_check_refusal(struct mori_peer *peer, const json_t *reply);

/** mori_peer_last_lines() - new text: the end of what its ssh has printed */
char *mori_peer_last_lines(const struct mori_peer *peer);

/** mori_listen_resolve() - read host, host:port, :port or [IPv6]:port; NULL, or what is wrong */
const char *mori_listen_resolve(const char *text, long lowest_port, int64_t deadline,
				struct mori_endpoint *out);

/* The ways in, for mori_peer_open(). Each leaves the peer past its banner, or lost. */
void mori_peer_by_ssh(struct mori_peer *peer, const struct mori_reach *reach);
void mori_peer_by_token(struct mori_peer *peer, const struct mori_reach *reach);
void mori_peer_spawn(struct mori_peer *peer, const char *const *argv,
		     const struct mori_reach *reach, bool as_invoker);

#endif
