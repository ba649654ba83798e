/*
 * An initiator's view of another engine.
 *
 * A route joins one local memory to one of the peer's. A path is the QPs between one pair of NICs.
 * Routes that prefer the same NICs share a path set, in which their transfers queue.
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
	MORI_IO_CHUNKS,
	MORI_IO_SAME_PROCESS_CHUNKS,
	MORI_IO_SHARINGS
};

static inline bool mori_io_is_other_process(enum mori_io_sharing sharing)
{
	return sharing == MORI_IO_MAPPABLE || sharing == MORI_IO_BY_PID ||
	       sharing == MORI_IO_CHUNKS;
}

/* The target's answer to a lookup. */
struct mori_io_offer {
	bool gpu, narrow;
	enum mori_io_sharing sharing;
	struct mori_process process;
	int device, near_rail;
	uint64_t secret_address;
	struct mori_gpu_ipc ipc, gate; /* for chunks, the handle is the name of a socket */
	uint32_t nics, rails;	       /* as in struct mori_io_memory */
	char why[MORI_IO_TEXT_SIZE];   /* the fastest direct method does not work; or "" */
};

struct mori_io_rkeys {
	struct mori_net_mr_grid grid;
	uint64_t *rkeys; /* NULL until the peer has sent them */
};

/* What decides a route's paths. It has no padding, and is compared as bytes. */
struct mori_io_placement {
	uint32_t local_rails, remote_rails; /* a bit for each rail that may be used */
	int local_near, remote_near;
	int local_bound,
		remote_bound; /* to the nearest NIC: a GPU's memory, or narrow host memory */
	int remote_nics;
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
	int err; /* permanent */
	char why[MORI_IO_TEXT_SIZE];
	int users;			  /* sessions and transfers */
	int copies;			  /* transfers that are copying */
	struct mori_io_transfers waiting; /* for the route to be ready, or at the gate */

	enum mori_io_backend backend;
	const char *method;
	char fallback[2 * MORI_IO_TEXT_SIZE]; /* why this is not the fastest way; or "" */
	struct mori_io_offer offer;
	struct mori_io_placement placement;
	struct mori_io_path_set *set;
	uint32_t needed_rails; /* this engine's, on which a path has needed the local memory */
	uint32_t asked_rails;  /* the peer's, whose rkeys are on their way */
	struct mori_io_rkeys rkeys[MORI_IO_MAX_RAILS]; /* by the peer's rail */
	char *mapped;	/* the remote memory in this process; NULL if it is reached by pid */
	int remote_gpu; /* its number at the peer, or -1 */

	/* While a job maps or unmaps, these, the offer and mapped are the job's. */
	void *mapping;
	struct mori_gpu_chunks chunks;
	const char *direct_method; /* NULL if the memory is out of reach */
	struct mori_io_job job;
	bool has_job;
	atomic_bool cancelled;
};

/* A work request in flight. */
struct mori_io_sent_wr {
	struct mori_io_status *transfer; /* NULL for a probe */
	struct mori_io_cursor at;
	uint32_t size;
};

struct mori_io_send_queue {
	struct mori_io_sent_wr *ring;
	uint32_t done_before;  /* done, when the control thread last checked */
	int64_t progress_at;   /* when the queue was last seen idle or progressing */
	uint32_t posted, done; /* they wrap, and the ring's size is a power of two */
};

/* A path's throughput, from the bytes that complete while one timed chain is in flight. */
struct mori_io_rate {
	double bytes_per_ns; /* 0 until measured under load */
	uint64_t completed;  /* bytes, since that chain was posted */
	int64_t posted_at;   /* 0 if no chain is being timed */
	int64_t slow_after;  /* a chain that takes longer was queued in the network */
	int qp;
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
	bool suspect;  /* has failed, and has not been ready since */
	int64_t since; /* when the path failed, or began to open */

	uint64_t serial;
	size_t slot;
	int count, turn, probes;
	uint32_t depth, mask;
	uint64_t bytes; /* in flight */
	struct mori_io_rate rate;
	struct mori_net_qp *qps[MORI_IO_MAX_QPS];
	struct mori_io_send_queue sqs[MORI_IO_MAX_QPS];
};

struct mori_io_peer {
	LIST_ENTRY(mori_io_peer) link;
	struct mori_io_engine *engine;
	struct mori_io_engine_desc desc;
	char name[MORI_IO_KEY_SIZE]; /* the key, safe to print */
	struct mori_endpoint endpoint;
	struct mori_io_channel channel;
	bool dirty;   /* the control thread has something to do */
	bool closing; /* the connection is lost, and copies are ending */
	bool removed;
	bool fallback_logged;
	struct mori_io_worker mapper;
	char last_path_error[MORI_IO_TEXT_SIZE]; /* the latest failure of a path */
	LIST_HEAD(, mori_io_route) routes;
	TAILQ_HEAD(, mori_io_route) asking; /* in the order of the replies */
	LIST_HEAD(, mori_io_path_set) path_sets;
	LIST_HEAD(, mori_io_path) paths;
	struct mori_io_path *path_table[MORI_IO_MAX_RAILS][MORI_IO_MAX_RAILS];

	/* Transfers whose result waits for an ack, and the counts of messages and of their acks. */
	struct mori_io_transfers unfenced, unnotified;
	uint64_t closes, closed, notifications, notified;

	/* For another process of this node; else negative and NULL. They last for one connection.
	 */
	int pidfd, pid;
	struct mori_io_gate *gate;
	bool gate_tried;
	uint64_t revocations; /* received on this connection */
};

/* peer.c */
struct mori_io_peer *mori_io_peer_find(struct mori_io_engine *engine, const char *key);
int mori_io_peer_add_self(struct mori_io_engine *engine, struct mori_io_peer **out);
void mori_io_peer_mark(struct mori_io_peer *peer);
void mori_io_peer_retire(struct mori_io_peer *peer, const char *why);
/* Only a peer's first fallback shows at the default level of the log. */
void mori_io_peer_log_fallback(struct mori_io_peer *peer, const char *why);
/* Reads an error and its text; returns a negative errno, or 0. */
int mori_io_get_error(struct mori_codec *message, char text[MORI_IO_TEXT_SIZE]);
/* For the control thread. Servicing a peer may free it. */
void mori_io_peer_receive(struct mori_io_peer *peer);
void mori_io_peer_service(struct mori_io_peer *peer, bool tick);

/* result.c */
void mori_io_on_closed(struct mori_io_peer *peer, struct mori_codec *in);
void mori_io_on_notified(struct mori_io_peer *peer, struct mori_codec *in);
void mori_io_results_fail_unnotified(struct mori_io_peer *peer, int err, const char *why);
/* No more acks will come. @by_target: the target closed the connection, and so its paths. */
void mori_io_results_disconnect(struct mori_io_peer *peer, bool by_target);
void mori_io_results_expire(struct mori_io_peer *peer);

/* route.c */
/* Finds or creates the route, and adds a user. */
int mori_io_route_get(struct mori_io_memory *local, const struct mori_io_memory_desc *remote,
		      struct mori_io_route **out);
void mori_io_route_put(struct mori_io_route *route);
void mori_io_route_kill(struct mori_io_route *route, int err, const char *why);
/* Whether both memories are registered on a pair of rails. If not, it has that done. */
bool mori_io_route_is_registered(struct mori_io_route *route, int local, int remote);
/* For the control thread. */
void mori_io_route_on_registered(struct mori_io_peer *peer, struct mori_codec *message);
/* Moves the route off rails, given as bits, whose NICs refuse its memory. */
void mori_io_route_avoid(struct mori_io_route *route, uint32_t local, uint32_t remote, int err,
			 const char *why);
/* Chooses the backend, once it is known whether the memory can be reached directly. */
void mori_io_route_choose(struct mori_io_route *route);
void mori_io_route_send_lookup(struct mori_io_route *route);
void mori_io_route_on_found(struct mori_io_route *route, struct mori_codec *message);
/* Starts the waiting transfers, if the route is ready. */
void mori_io_route_resume(struct mori_io_route *route);
void mori_io_route_close(struct mori_io_route *route);
void mori_io_route_detach(struct mori_io_route *route);

/* mapping.c, for the control thread. Mapping calls mori_io_route_choose(), at once or later. */
void mori_io_route_map(struct mori_io_route *route);
/* False if a job has begun to unmap; its end marks the peer. */
bool mori_io_route_unmap(struct mori_io_route *route);
/* For another thread, once all peers are retired. Waits for the unmapping; 0 or a logged -EBUSY. */
int mori_io_mappings_await(struct mori_io_engine *engine);

/* chunk_socket.c, for a job. Fills route->chunks. */
int mori_io_chunks_map(struct mori_io_route *route);

/* path_set.c */
/* Moves the route and its queued transfers to @set. False if that has no path. */
bool mori_io_path_set_join(struct mori_io_path_set *set, struct mori_io_route *route);
struct mori_io_path_set *mori_io_path_set_get(struct mori_io_peer *peer,
					      const struct mori_io_placement *placement);
void mori_io_path_sets_free(struct mori_io_peer *peer);
void mori_io_path_set_add(struct mori_io_path_set *set, struct mori_io_status *transfer,
			  bool first);
/* The transfer that @path should carry next, or NULL. It stays queued in the path set. */
struct mori_io_status *mori_io_path_set_next(struct mori_io_path_set *set,
					     const struct mori_io_path *path, int64_t now);
/* How long the work in flight may take to drain. */
int64_t mori_io_path_set_horizon(const struct mori_io_path_set *set);
/* Posts whatever there is room for. */
void mori_io_path_sets_pump(struct mori_io_engine *engine);

/* path.c */
/* Destroys the path's QPs, and requeues the transfers that were in flight. */
void mori_io_path_close(struct mori_io_path *path);
/* Closes the paths on which @transfer has work requests. */
void mori_io_paths_withdraw(struct mori_io_status *transfer);
/* Posts one chain from @set; false if the path has no room, or there is nothing to post. */
bool mori_io_path_post(struct mori_io_path *path, struct mori_io_path_set *set);
/* Takes a rail's completions; returns whether anything happened. */
bool mori_io_rail_poll(struct mori_io_engine *engine, struct mori_io_rail *rail);
/* For the control thread. */
void mori_io_path_service(struct mori_io_path *path);
void mori_io_path_on_opened(struct mori_io_peer *peer, struct mori_codec *message);

#endif
