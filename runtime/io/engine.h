/*
 * The engine's own state: its NICs, GPUs, memory and threads. What it knows of other engines is in
 * peer.h, and its transfers are in transfer.h.
 *
 * One lock guards it all, and is let go for whatever is slow. The control thread talks to other
 * engines, and it alone frees peers, routes in use, paths and callers. Bytes are moved by whoever
 * submits or waits, and by the progress thread when nobody does.
 * Unless they say otherwise, functions in these headers are called with the lock held.
 */
#ifndef MORI_IO_ENGINE_H
#define MORI_IO_ENGINE_H

#include <mori/io.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "runtime/base/clock.h"
#include "runtime/base/listener.h"
#include "runtime/base/process.h"
#include "runtime/base/socket.h"
#include "runtime/base/thread.h"
#include "runtime/gpu/gpu.h"
#include "runtime/io/channel.h"
#include "runtime/io/inbox.h"
#include "runtime/net/loopback.h"
#include "runtime/net/mr_set.h"
#include "runtime/trace/trace.h"

#define MORI_IO_TCP_RAIL 0
#define MORI_IO_FIRST_NIC 1
#define MORI_IO_MAX_RAILS (MORI_IO_FIRST_NIC + 16)
#define MORI_IO_MAX_QUEUES 32
#define MORI_IO_MAX_GPUS 64
#define MORI_IO_ROUTE_BUCKETS 4096
#define MORI_IO_TEXT_SIZE 256
/* How often the control thread looks at deadlines. */
#define MORI_IO_TICK (50 * MORI_MILLISECOND)

TAILQ_HEAD(mori_io_transfers, mori_io_status);

/* A network device. A NIC that could not be opened keeps its number, and has no device. */
struct mori_io_rail {
	struct mori_net_device *device;
	const struct mori_nic *nic;
	struct mori_net_cq *cq;
	uint64_t *scratch; /* what probes are written from and to */
	struct mori_net_mr *scratch_mr;
	struct mori_loopback *loopback; /* made at the first flush */
	int err;			/* why it is down */
	uint32_t requests, max_requests;
	uint64_t bytes; /* in flight, like requests */
	uint64_t bytes_done;
};

struct mori_io_gpu {
	struct mori_gpu *gpu;
	struct mori_io_copier *copier;
	/* What flushes write and read; made at the first, by the control thread. */
	void *scratch;
	struct mori_net_mr_set scratch_spans[MORI_IO_MAX_RAILS];
};

/* A peer's right to one memory, from its lookup until it lets go. */
struct mori_io_grant {
	LIST_ENTRY(mori_io_grant) of_memory, of_caller;
	struct mori_io_caller *caller;
	uint64_t route;
	bool direct;	    /* it may copy by itself, so that no device can shut it out */
	int64_t revoked_at; /* 0 until then */
};

struct mori_io_memory {
	LIST_ENTRY(mori_io_memory) link;
	struct mori_io_engine *engine;
	struct mori_io_memory_desc desc;
	char *start;
	struct mori_io_gpu *gpu;    /* NULL for host memory */
	struct mori_gpu *allocator; /* NULL for the caller's own */
	struct mori_net_mr_set spans[MORI_IO_MAX_RAILS];
	uint32_t rails; /* a bit for each span that is registered */
	int near_rail;
	LIST_HEAD(, mori_io_grant) grants;
	int users; /* transfers, and the control thread */
	bool closing;
};

/* Something that a thread sleeps on, with the lock let go. */
struct mori_io_alarm {
	int fd;
	bool asleep, rung;
};

struct mori_io_engine {
	pthread_mutex_t lock;
	atomic_int contenders;	/* threads that wait for the lock */
	pthread_cond_t changed; /* a notification came, or a memory, peer or caller has let go */
	pthread_mutex_t setup;	/* taken first, to open devices and to register */

	struct mori_io_engine_desc desc;
	struct mori_process process;
	uint64_t address_space; /* the same for engines that share one */
	unsigned int backends;
	struct mori_io_tuning tuning;
	bool rail_only, flushes;
	int64_t timeout;
	enum mori_device_kind device_kind;

	struct mori_topo topo;
	struct mori_io_rail rails[MORI_IO_MAX_RAILS];
	int rail_count;
	struct mori_gpu *cpu; /* makes and maps shared host memory */
	struct mori_io_gpu *gpus[MORI_IO_MAX_GPUS];
	LIST_HEAD(, mori_io_memory) memories;
	uint64_t registrations;

	LIST_HEAD(, mori_io_peer) peers;
	LIST_HEAD(mori_io_routes, mori_io_route) routes[MORI_IO_ROUTE_BUCKETS], orphans;
	TAILQ_HEAD(, mori_io_lane) busy_lanes;
	struct mori_io_path **paths; /* the open ones, by the slot that completions name */
	size_t path_slots;
	LIST_HEAD(, mori_io_copier) copiers; /* those with work */
	/* An ended transfer may still wait for its result. */
	struct mori_io_transfers active, ended, spare, host_copies;
	struct mori_io_transfers unflushed; /* reads into GPU memory that have completed */

	struct mori_listener listener;
	int channels; /* an epoll set of the control connections */
	int spare_fd; /* given up when descriptors run out, to tell a new caller so */
	TAILQ_HEAD(, mori_io_caller) callers;
	LIST_HEAD(, mori_io_identity) identities;
	int tcp_paths_served;
	struct mori_io_inbox inbox;
	size_t unacknowledged; /* notifications in it, for which it had no room */

	pthread_t threads[2];
	int thread_count;
	bool closing; /* it is being destroyed, and takes no new callers */
	bool stopping;
	struct mori_io_alarm control_alarm, progress_alarm, driver_alarm;
	const struct mori_io_status *driven; /* what the waiter that polls is waiting for */
	int64_t driven_at;
	bool parked, parked_long; /* the progress thread leaves the polling to waiters */
	LIST_HEAD(, mori_io_follower) followers;

	uint64_t serial; /* numbers routes and paths */
	atomic_uint_fast64_t next_id;
	struct mori_io_stats stats;
	struct mori_trace *trace; /* or NULL */
	bool trace_is_own;	  /* MORI_TRACE_FILE asked for it */
};

static inline void mori_io_lock(struct mori_io_engine *engine)
{
	if (!pthread_mutex_trylock(&engine->lock))
		return;
	atomic_fetch_add(&engine->contenders, 1);
	pthread_mutex_lock(&engine->lock);
	atomic_fetch_sub(&engine->contenders, 1);
}

static inline void mori_io_unlock(struct mori_io_engine *engine)
{
	pthread_mutex_unlock(&engine->lock);
}

/* Returns false once @deadline has passed. */
static inline bool mori_io_await(struct mori_io_engine *engine, pthread_cond_t *condition,
				 int64_t deadline)
{
	return mori_condition_wait(condition, &engine->lock, deadline);
}

/* Like LIST_FOREACH and TAILQ_FOREACH, but the body may remove the item. */
/* NOLINTBEGIN(bugprone-macro-parentheses): these declare the item */
#define LIST_FOREACH_SAFE(item, head, field)                                                       \
	for (__typeof__(LIST_FIRST(head)) item = LIST_FIRST(head), item##_next;                    \
	     item && (item##_next = LIST_NEXT(item, field), true); item = item##_next)
#define TAILQ_FOREACH_SAFE(item, head, field)                                                      \
	for (__typeof__(TAILQ_FIRST(head)) item = TAILQ_FIRST(head), item##_next;                  \
	     item && (item##_next = TAILQ_NEXT(item, field), true); item = item##_next)
/* NOLINTEND(bugprone-macro-parentheses) */

/* settings.c; these need no lock. */
int mori_io_settle_tuning(const struct mori_io_tuning *given, struct mori_io_tuning *out);
int mori_io_settle_path(struct mori_net_path *out);
int mori_io_settle_address(const char *host, int port, struct mori_endpoint *out);

/* rail.c; opening and closing take the lock as they need it. */
int mori_io_rail_open_tcp(struct mori_io_engine *engine, const uint8_t address[16]);
/* Without @required, a machine that has no active NIC is no error. */
int mori_io_rails_open_nics(struct mori_io_engine *engine, bool required);
void mori_io_rails_close(struct mori_io_engine *engine);
int mori_io_rail_near_gpu(const struct mori_io_engine *engine, const struct mori_gpu_info *gpu);
int mori_io_rail_near_node(const struct mori_io_engine *engine, int numa, uint64_t turn);
/* Lets go of the lock on RDMA, where it may wait for ARP. For the control thread. */
int mori_io_rail_connect(struct mori_io_engine *engine, int rail, struct mori_net_qp *const *queues,
			 const struct mori_net_address *addresses, int count);

/* Makes what @rail has written to @gpu visible there. Lets go of the lock; for the control thread.
 */
int mori_io_rail_flush(struct mori_io_engine *engine, int rail, struct mori_io_gpu *gpu);

/* memory.c */
void mori_io_memory_put(struct mori_io_memory *memory);
/* The two halves of deregistering it all. The second, without the lock, closes the GPUs too. */
int mori_io_memories_close(struct mori_io_engine *engine);
void mori_io_memories_free(struct mori_io_engine *engine);

/* progress.c */
void mori_io_wake(struct mori_io_alarm *alarm);
/* There is new work in flight for whoever polls. */
void mori_io_wake_poller(struct mori_io_engine *engine);
void mori_io_wake_waiters(struct mori_io_engine *engine, const struct mori_io_status *ended);
struct pollfd;
/* @fds[0] is filled in here, for the alarm. */
void mori_io_sleep(struct mori_io_engine *engine, struct mori_io_alarm *alarm, struct pollfd *fds,
		   size_t count, int64_t deadline);
void *mori_io_progress_main(void *argument);

/* control.c */
void *mori_io_control_main(void *argument);
/* mori_io_channel_end() for any thread: what is left over goes to the control thread. */
void mori_io_send(struct mori_io_engine *engine, struct mori_io_channel *channel,
		  const struct mori_codec *message);

#endif
