/* Reaching mori on another node, and asking things of it. agent.h is the other end. */
#ifndef MORI_REMOTE_PEER_H
#define MORI_REMOTE_PEER_H

#include <argp.h>
#include <pthread.h>

#include "cli/util/jsonl.h"

#define MORI_LISTEN_PORT 18520

struct mori_reach {
	const char *remote_exec; /* goes before the remote command; or NULL */
	const char *token;	 /* if set, peers are at their --listen and ssh is not used */
	const char *listen;	 /* where to wait for the other side, "" for the default; or NULL */
	int64_t deadline;	 /* of the whole job; the command sets it */
};

/* A child parser for --remote-exec, --token and --listen. Its input is the struct above. */
extern const struct argp mori_reach_argp;

struct mori_peer {
	char *name;
	char *error, *fix; /* set once it is lost; after that every call fails at once */
	struct mori_channel channel;
	struct mori_child *child; /* ssh, or NULL */
	bool is_thread;		  /* of this process */
	pthread_t thread;
	int64_t deadline;
};

/**
 * mori_peer_open() - start an agent at @destination; never NULL, so look at ->error
 * @destination: what ssh takes; with a token, host[:port]. NULL or localhost is this process.
 */
struct mori_peer *mori_peer_open(const char *destination, const struct mori_reach *reach);

/**
 * mori_peer_adopt() - a peer whose agent is about to greet on the socket @fd, which it takes; with
 * -1, one for the caller to lose
 */
struct mori_peer *mori_peer_adopt(const char *name, int fd, int64_t deadline);

/**
 * mori_peer_start() - run a benchmark's other end at @destination; never NULL, so look at ->error
 * @arguments: what follows "mori", such as { "bench-io", "--serve", NULL }
 *
 * Its stdin and stdout are the other end of ->channel.in, a non-blocking socket.
 */
struct mori_peer *mori_peer_start(const char *destination, const struct mori_reach *reach,
				  const char *const *arguments);

/** mori_peer_become() - the same for an agent that is there already, in a process of its own */
void mori_peer_become(struct mori_peer *peer, const char *const *arguments);

/** mori_peer_ask() - send a request; takes @arguments, which may be NULL */
void mori_peer_ask(struct mori_peer *peer, const char *operation, json_t *arguments);

/** mori_peer_answer() - the answer to the request before, as a new object; NULL if it is lost */
json_t *mori_peer_answer(struct mori_peer *peer);

/** mori_peer_call() - ask, and wait for the answer */
json_t *mori_peer_call(struct mori_peer *peer, const char *operation, json_t *arguments);

/** mori_peer_lose() - give up on it; the first reason stays */
void mori_peer_lose(struct mori_peer *peer, const char *fix, const char *format, ...)
	MORI_PRINTF(3, 4);

/** mori_peer_lose_to() - give up after @err from its channel, with what ssh had to say */
void mori_peer_lose_to(struct mori_peer *peer, int err, const char *when);

/** mori_peer_hang_up() - let it start ending, so that many can end at the same time */
void mori_peer_hang_up(struct mori_peer *peer);

/** mori_peer_close() - wait briefly for it to end, and free it; takes NULL */
void mori_peer_close(struct mori_peer *peer);

/** mori_peer_name_problem() - why @destination cannot name a host, or NULL if it can */
const char *mori_peer_name_problem(const char *destination);

/**
 * mori_listen() - serve the one caller that has the token, after printing what it must run
 * @command: the subcommand that the other side runs, such as "check"
 * Return: the exit status.
 */
int mori_listen(const struct mori_reach *reach, const char *command, bool json);

/** mori_peer_check_banner() - lose the peer unless its first @line shows this build */
void mori_peer_check_banner(struct mori_peer *peer, const char *line);

/* The ways in, for mori_peer_open(). Each leaves the peer past its banner, or lost. */
void mori_peer_by_ssh(struct mori_peer *peer, const struct mori_reach *reach);
void mori_peer_by_token(struct mori_peer *peer, const struct mori_reach *reach);
void mori_peer_spawn(struct mori_peer *peer, const char *const *argv, bool as_invoker);

#endif
