/*
 * An engine's own state: its NICs, GPUs, memory and threads. peer.h has its view of other engines,
 * and transfer.h has its transfers.
 *
 * One lock guards everything, and is released around slow calls. The control thread exchanges
 * messages with other engines, and is the only thread that frees peers, routes in use, paths and
 * clients. Threads that submit or wait move the bytes; the progress thread does when none do.
 * Driver calls that may block for long are jobs, which workers run.
 * Unless noted, functions in these headers are called with the lock held.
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
#include "runtime/gpu/chunks.h"
#include "runtime/io/channel.h"
#include "runtime/io/inbox.h"
#include "runtime/net/loopback.h"
#include "runtime/net/mr_set.h"
#include "runtime/trace/trace.h"

#define MORI_IO_TCP_RAIL 0
#define MORI_IO_FIRST_NIC 1
#define MORI_IO_MAX_RAILS (MORI_IO_FIRST_NIC + 16)
#define MORI_IO_MAX_QPS 32
#define MORI_IO_MAX_GPUS 64
#define MORI_IO_ROUTE_BUCKETS 4096
#define MORI_IO_TEXT_SIZE 384
/* How often the control thread checks deadlines. */
#define MORI_IO_TICK (50 * MORI_MILLISECOND)

TAILQ_HEAD(mori_io_transfers, mori_io_status);

struct mori_io_job {
	void (*run)(void *owner); /* on a worker, without the lock */
	void (*end)(void *owner); /* on the control thread */
	void *owner;
	TAILQ_ENTRY(mori_io_job) link;
};

/* Runs its jobs in order. It starts as zeros, and must stay while its engine is set. */
struct mori_io_worker {
	struct mori_io_engine *engine;
	LIST_ENTRY(mori_io_worker) link;
	TAILQ_HEAD(, mori_io_job) jobs;
	pthread_t thread;
	bool started, finished;
};

/* A network device. A NIC that could not be opened keeps its number, and has no device. */
struct mori_io_rail {
	struct mori_net_device *device;
	const struct mori_nic *nic;
	struct mori_net_cq *cq;
	uint64_t *scratch; /* the source and target of probes */
	struct mori_net_mr *scratch_mr;
	struct mori_loopback *loopback; /* made at the first flush */
	int err;			/* why the rail is down, or 0 */
	int reported_err;
	uint32_t requests, max_requests;
	uint64_t bytes; /* in flight, like requests */
	uint64_t bytes_done;
	struct mori_io_worker registrar;
};

struct mori_io_gpu {
	struct mori_gpu *gpu;
	struct mori_io_copier *copier;
	struct mori_io_worker unmapper;
	/* The target of flushes. The control thread allocates it at the first flush. */
	void *scratch;
	struct mori_net_mr_set scratch_mrs[MORI_IO_MAX_RAILS];
};

/* A client's access to one memory, from its lookup until its release. */
struct mori_io_grant {
	LIST_ENTRY(mori_io_grant) of_memory, of_client;
	struct mori_io_client *client;
	uint64_t route;
	struct mori_io_memory *memory;
	uint32_t asked_rails; /* whose rkeys the client waits for */
	bool direct;	      /* the client copies by itself, so no NIC can revoke its access */
	int64_t revoked_at;   /* 0 until revoked */
};

struct mori_io_memory {
	LIST_ENTRY(mori_io_memory) link;
	struct mori_io_engine *engine;
	struct mori_io_memory_desc desc;
	char *start;
	struct mori_io_gpu *gpu;    /* NULL for host memory */
	struct mori_gpu *allocator; /* NULL if the application allocated the memory */
	struct mori_net_mr_set mr_sets[MORI_IO_MAX_RAILS];
	struct mori_gpu_chunks chunks;
	/* Bits of rails: where it may be registered by RDMA, is registered, and is being
	 * registered. */
	uint32_t nics, rails, registering;
	int near_rail;
	enum mori_net_gpu_method method; /* on the first NIC */
	bool narrow; /* host memory that is too large to be registered on several NICs */
	uint64_t striped_pages;
	LIST_HEAD(, mori_io_grant) grants;
	int users; /* transfers, and the control thread */
	bool closing;
};

/* An eventfd that a thread sleeps on, with the lock released. */
struct mori_io_wakeup {
	int fd;
	bool asleep, signaled;
};

struct mori_io_engine {
	pthread_mutex_t lock;
	atomic_int contenders; /* threads that wait for the lock */
	/* A notification arrived, or a memory, peer or client was released. */
	pthread_cond_t changed;
	pthread_mutex_t setup; /* taken first, to open devices and to register */

	struct mori_io_engine_desc desc;
	struct mori_process process;
	uint64_t address_space; /* equal for engines in one process */
	unsigned int backends;
	bool backends_named; /* by the application */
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
	_Atomic uint64_t striped_pages;
	LIST_HEAD(, mori_io_worker) workers;
	TAILQ_HEAD(, mori_io_job) ended_jobs;

	LIST_HEAD(, mori_io_peer) peers;
	LIST_HEAD(mori_io_routes, mori_io_route) routes[MORI_IO_ROUTE_BUCKETS], orphans;
	TAILQ_HEAD(, mori_io_path_set) busy_path_sets;
	struct mori_io_path **paths; /* open paths, by the slot in a completion's id */
	size_t path_slots;
	LIST_HEAD(, mori_io_copier) copiers; /* copiers that have work */
	/* An ended transfer may still wait for its result. */
	struct mori_io_transfers active, ended, spare, host_copies;
	struct mori_io_transfers unflushed; /* reads into GPU memory that have completed */

	struct mori_listener listener;
	struct mori_listener chunk_listener; /* opened at the first offer of chunks */
	uint64_t chunk_socket_id;
	int channels; /* an epoll set of the control connections */
	int spare_fd; /* closed when descriptors run out, to accept and refuse a client */
	TAILQ_HEAD(, mori_io_client) clients;
	LIST_HEAD(, mori_io_identity) identities;
	int tcp_paths_served;
	struct mori_io_inbox inbox;
	size_t unacked; /* notifications beyond the inbox's capacity */

	STAILQ_HEAD(, mori_io_queued_failure) failures;
	int failure_count;

	pthread_t threads[2];
	int thread_count;
	bool closing; /* being destroyed, and accepts no new clients */
	bool stopping;
	struct mori_io_wakeup control_wakeup, progress_wakeup, driver_wakeup;
	const struct mori_io_status *driven; /* the status that the polling waiter waits for */
	int64_t driven_at;
	bool parked, parked_long; /* the progress thread leaves the polling to waiters */
	LIST_HEAD(, mori_io_follower) followers;

	uint64_t serial; /* numbers routes and paths */
	atomic_uint_fast64_t next_id;
	struct mori_io_stats stats;
	struct mori_trace *trace; /* or NULL */
	bool trace_is_own;	  /* opened because of MORI_TRACE_FILE */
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
int mori_io_resolve_tuning(const struct mori_io_tuning *given, struct mori_io_tuning *out);
int mori_io_resolve_path(struct mori_net_path *out);
int mori_io_resolve_address(const char *host, int port, struct mori_endpoint *out);

/* rail.c; opening and closing take the lock as they need it. */
int mori_io_rail_open_tcp(struct mori_io_engine *engine, const uint8_t address[16]);
/* Without @required, a machine that has no active NIC is no error. */
int mori_io_rails_open_nics(struct mori_io_engine *engine, bool required);
void mori_io_rails_close(struct mori_io_engine *engine);
int mori_io_rail_near_gpu(const struct mori_io_engine *engine, const struct mori_gpu_info *gpu);
int mori_io_rail_near_node(const struct mori_io_engine *engine, int numa, uint64_t turn);
/* For the control thread. Releases the lock on RDMA, where connecting may wait for ARP. */
int mori_io_rail_connect(struct mori_io_engine *engine, int rail, struct mori_net_qp *const *qps,
			 const struct mori_net_address *addresses, int count);

/* Makes the writes of @rails to @gpu visible there. For the control thread; releases the lock. */
int mori_io_rails_flush(struct mori_io_engine *engine, uint32_t rails, struct mori_io_gpu *gpu);

/* failure.c; @peer is NULL for a NIC's failure, and @rail for a lost connection. */
void mori_io_failure_add(struct mori_io_engine *engine, const struct mori_io_peer *peer,
			 const struct mori_io_rail *rail, int err, const char *why);
void mori_io_failures_check_rails(struct mori_io_engine *engine);
void mori_io_failures_free(struct mori_io_engine *engine);

/* memory.c */
void mori_io_memory_put(struct mori_io_memory *memory);
/* The two halves of deregistering all memory. The second runs unlocked, and closes the GPUs too. */
int mori_io_memories_close(struct mori_io_engine *engine);
void mori_io_memories_free(struct mori_io_engine *engine);

/* registration.c. The first two need no lock. */
int mori_io_memory_register_first(struct mori_io_memory *memory);
void mori_io_memory_deregister_mrs(struct mori_io_memory *memory);
/* Starts to register on @rail, unless that has been done. False if memory ran out. */
bool mori_io_memory_register_on(struct mori_io_memory *memory, int rail);

/* job.c */
void mori_io_job_submit(struct mori_io_engine *engine, struct mori_io_worker *worker,
			struct mori_io_job *job);
/* For the control thread. */
void mori_io_jobs_service(struct mori_io_engine *engine);

/* progress.c */
void mori_io_wake(struct mori_io_wakeup *wakeup);
/* Wakes the thread that polls, since new work is in flight. */
void mori_io_wake_poller(struct mori_io_engine *engine);
void mori_io_wake_waiters(struct mori_io_engine *engine, const struct mori_io_status *ended);
struct pollfd;
/* @fds[0] is filled in here, for the wakeup. */
void mori_io_sleep(struct mori_io_engine *engine, struct mori_io_wakeup *wakeup, struct pollfd *fds,
		   size_t count, int64_t deadline);
void *mori_io_progress_main(void *argument);

/* control.c */
void *mori_io_control_main(void *argument);
/* For any thread: the control thread sends what the socket did not take. False if not queued. */
bool mori_io_send(struct mori_io_engine *engine, struct mori_io_channel *channel,
		  enum mori_io_message kind, const uint64_t *fields, size_t count);

#endif
