/*
 * What an initiator knows of another engine.
 *
 * A route joins one local memory to one of the peer's. Routes that prefer the same NICs share a
 * lane, where their transfers wait for room. A path is the queues between one pair of NICs.
 */
#ifndef MORI_IO_PEER_H
#define MORI_IO_PEER_H

#include "runtime/io/gate.h"
#include "runtime/io/transfer.h"

/* How a process of the same node may reach a memory. */
enum mori_io_sharing {
	MORI_IO_UNSHARED,
	MORI_IO_SAME_PROCESS,
	MORI_IO_MAPPABLE,
	MORI_IO_BY_PID,
	MORI_IO_SHARINGS
};

struct mori_io_keys {
	uint64_t mr_size;
	uint64_t *keys;
};

struct mori_io_route {
	struct mori_io_engine *engine;
	LIST_ENTRY(mori_io_route) in_bucket, in_peer; /* an orphan has neither bucket nor peer */
	TAILQ_ENTRY(mori_io_route) in_asking;
	struct mori_io_peer *peer;
	struct mori_io_memory *local; /* may be gone once err is set */
	struct mori_io_gpu *gpu;      /* the local memory's */
	struct mori_io_memory_desc remote;
	uint64_t serial;

	enum {
		MORI_IO_ROUTE_IDLE,
		MORI_IO_ROUTE_ASKING,
		MORI_IO_ROUTE_READY,
		MORI_IO_ROUTE_CLOSING,
	} state;
	int err; /* it will never work again */
	char why[MORI_IO_TEXT_SIZE];
	int users;			  /* sessions and transfers */
	int copies;			  /* transfers that are copying */
	struct mori_io_transfers waiting; /* for it to be ready, or at the gate */

	enum mori_io_backend backend;
	const char *method;
	struct mori_io_lane *lane;
	struct mori_io_keys keys[MORI_IO_MAX_RAILS]; /* by the peer's rail */
	char *mapped; /* the remote memory in this process; NULL if it is reached by pid */
	void *mapping;
	int remote_gpu; /* its number at the peer, or -1 */
};

/* A request in flight. */
struct mori_io_piece {
	struct mori_io_status *transfer; /* NULL for a probe */
	struct mori_io_cursor at;
	uint32_t size;
};

struct mori_io_link {
	struct mori_io_piece *ring;
	uint32_t done_before;  /* what the control thread last saw, */
	int64_t moved_at;      /* and when it last saw it idle or moving */
	uint32_t posted, done; /* they wrap, and the ring's size is a power of two */
};

/* What a path carries, from the bytes that complete while one chain at a time is in flight. */
struct mori_io_rate {
	double bytes_per_ns; /* 0 until it has been seen under load */
	uint64_t completed;  /* bytes, since that chain was posted */
	int64_t posted_at;   /* 0 if no chain is being timed */
	int64_t slow_after;  /* a chain that takes longer has met a queue */
	int link;
	uint32_t number, bytes;
	bool backlog; /* more was waiting to be posted */
};

struct mori_io_path {
	LIST_ENTRY(mori_io_path) link;
	struct mori_io_peer *peer;
	int local, remote; /* rails */
	enum {
		MORI_IO_PATH_CLOSED,
		MORI_IO_PATH_WANTED,
		MORI_IO_PATH_OPENING,
		MORI_IO_PATH_READY,
	} state;
	int failures;  /* since it last carried a transfer */
	bool suspect;  /* it failed, and has not been ready since */
	int64_t since; /* it failed, or began to open */

	uint64_t serial;
	size_t slot;
	int count, turn, probes;
	uint32_t depth, mask;
	uint64_t bytes; /* in flight */
	struct mori_io_rate rate;
	struct mori_net_qp *queues[MORI_IO_MAX_QUEUES];
	struct mori_io_link links[MORI_IO_MAX_QUEUES];
};

/* What decides a route's paths. It has no padding, and is compared as bytes. */
struct mori_io_ends {
	uint32_t local_rails, remote_rails; /* a bit for each that has the memory registered */
	int local_near, remote_near;
	int local_gpu, remote_gpu;
};

struct mori_io_peer {
	LIST_ENTRY(mori_io_peer) link;
	struct mori_io_engine *engine;
	struct mori_io_engine_desc desc;
	char name[MORI_IO_KEY_SIZE]; /* its key, fit for a terminal */
	struct mori_endpoint endpoint;
	struct mori_io_channel channel;
	bool dirty;   /* the control thread has something to do */
	bool closing; /* the connection is lost, and copies are ending */
	bool removed;
	char trouble[MORI_IO_TEXT_SIZE]; /* the latest failure of a path */
	LIST_HEAD(, mori_io_route) routes;
	TAILQ_HEAD(, mori_io_route) asking; /* in the order of the answers */
	LIST_HEAD(, mori_io_lane) lanes;
	LIST_HEAD(, mori_io_path) paths;
	struct mori_io_path *path_table[MORI_IO_MAX_RAILS][MORI_IO_MAX_RAILS];

	/* Transfers whose result waits for an ack, and the counts of messages and of their acks. */
	struct mori_io_transfers unfenced, unnotified;
	uint64_t closes, closed, notifications, notified;

	/* If it is another process of this node; else -1 and NULL. They last for one connection. */
	int pidfd, pid;
	struct mori_io_gate *gate;
	bool gate_tried;
	uint64_t revocations; /* heard on this connection */
};

/* peer.c */
struct mori_io_peer *mori_io_peer_find(struct mori_io_engine *engine, const char *key);
void mori_io_peer_mark(struct mori_io_peer *peer);
void mori_io_peer_retire(struct mori_io_peer *peer, const char *why);
/* Reads an error and its text; returns a negative errno, or 0. */
int mori_io_get_error(struct mori_codec *message, char text[MORI_IO_TEXT_SIZE]);
/* For the control thread. Tending may free it. */
void mori_io_peer_receive(struct mori_io_peer *peer);
void mori_io_peer_tend(struct mori_io_peer *peer, bool tick);

/* result.c */
void mori_io_on_closed(struct mori_io_peer *peer, struct mori_codec *in);
void mori_io_on_notified(struct mori_io_peer *peer, struct mori_codec *in);
void mori_io_results_fail_unnotified(struct mori_io_peer *peer, int err, const char *why);
/* No more acks come. @by_target: it ended the connection, and so its paths, itself. */
void mori_io_results_disconnect(struct mori_io_peer *peer, bool by_target);
void mori_io_results_expire(struct mori_io_peer *peer);

/* route.c */
/* Finds or makes it, and counts the caller as a user. */
int mori_io_route_get(struct mori_io_memory *local, const struct mori_io_memory_desc *remote,
		      struct mori_io_route **out);
void mori_io_route_put(struct mori_io_route *route);
void mori_io_route_kill(struct mori_io_route *route, int err, const char *why);
/* For the control thread. */
void mori_io_route_ask(struct mori_io_route *route);
void mori_io_route_answered(struct mori_io_route *route, struct mori_codec *message);
/* Starts the transfers that wait for it, if it is ready. */
void mori_io_route_resume(struct mori_io_route *route);
void mori_io_route_close(struct mori_io_route *route);
void mori_io_route_detach(struct mori_io_route *route);

/* lane.c */
struct mori_io_lane *mori_io_lane_get(struct mori_io_peer *peer, const struct mori_io_ends *ends);
void mori_io_lanes_free(struct mori_io_peer *peer);
void mori_io_lane_add(struct mori_io_lane *lane, struct mori_io_status *transfer, bool first);
/* The transfer that @path should carry next, or NULL; its queue is the lane's. */
struct mori_io_status *mori_io_lane_next(struct mori_io_lane *lane, const struct mori_io_path *path,
					 int64_t now);
/* How long what is in flight may take to drain. */
int64_t mori_io_lane_horizon(const struct mori_io_lane *lane);
/* Posts whatever there is room for. */
void mori_io_lanes_pump(struct mori_io_engine *engine);

/* path.c */
/* Stops its queues; what was in flight goes back to its lanes. */
void mori_io_path_close(struct mori_io_path *path);
/* Closes the paths on which it has requests. */
void mori_io_paths_withdraw(struct mori_io_status *transfer);
/* Posts one chain from @lane; returns false if there is no room, or nothing for it. */
bool mori_io_path_post(struct mori_io_path *path, struct mori_io_lane *lane);
/* Takes a rail's completions; returns whether anything happened. */
bool mori_io_rail_poll(struct mori_io_engine *engine, struct mori_io_rail *rail);
/* For the control thread. */
void mori_io_path_tend(struct mori_io_path *path);
void mori_io_path_answered(struct mori_io_peer *peer, struct mori_codec *message);

#endif
