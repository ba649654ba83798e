/*
 * One job under a schedule of faults, both drawn from a seed. The driver injects the faults, and
 * each worker judges every byte that it is given. docs/guarantees.md says what is right.
 *
 * It uses only the public interface, so LD_LIBRARY_PATH can put another release under it.
 */
#ifndef MORI_TESTS_FAULTS_H
#define MORI_TESTS_FAULTS_H

#include <errno.h>
#include <mori/ep.h>
#include <mori/io.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/util.h"

#define MOST_WORKERS 6
#define MOST_FAULTS 4
#define MOST_SLOTS 128
/* A deadline so long that only a death can end a call in time. */
#define LONG_TIMEOUT_SECONDS 300
#define AT_ONCE_SECONDS 10
#define JOB_SECONDS 30
#define RECOVERY_SECONDS 120
#define GOOD_ROUNDS 3

enum job {
	EP,
	MASKING_EP,
	SHMEM,
	IO,
	JOBS
};

enum size {
	SMALL,
	MEDIUM,
	LARGE, /* more than the window of TCP */
	SIZES
};

enum fault_kind {
	THROTTLE,
	ONE_WAY,
	LINK_DOWN,
	STOP,
	KILL,	       /* and restart on the same port */
	FORK_AND_KILL, /* the same, while a child lives on */
	DESCRIPTORS,   /* a low limit, while another worker restarts */
	REMOVE,	       /* the IO target removes a stopped initiator */
	FAULT_KINDS,
	SLOW, /* stopped until it is masked; only for a job that masks */
};

struct fault {
	enum fault_kind kind;
	int worker, after_ms, lasts_ms, amount;
	bool recovers; /* before the next begins */
	/* For a job that masks, whose victims are replaced unless they rejoin. */
	bool whole_node, rejoins, fails_first;
};

struct plan {
	enum job job;
	enum size size;
	int workers, per_node;
	enum mori_ep_mode mode;
	enum mori_ep_path path;
	bool rail_only, external;    /* combine's input is not in the heap */
	bool long_timeout, one_link; /* the bootstrap shares the data's link */
	double timeout;
	int fault_count;
	struct fault faults[MOST_FAULTS];
};

/* In memory that the driver and the workers share. */
struct worker {
	atomic_int life; /* counts its restarts */
	_Atomic uint64_t round, good, failures;
	atomic_bool wants_fork, is_dead, hurry;
	char error[400];
	/* For a job that masks. Its round is the one before which it waits for an order. */
	atomic_uint mask;
	atomic_bool is_out;
	atomic_int obeyed;
};

/* To replace ranks, or with none only to clear the masks. */
struct order {
	unsigned replaced;
	int result;
	double seconds;
	struct mori_shmem_id id;
	uint64_t round; /* the first after it */
};

#define GATE_HELD 1

/* Sets of ranks are a bit for each. */
struct masking {
	_Atomic uint64_t gate; /* twice the latest round that any rank has started, and GATE_HELD */
	atomic_uint victims;
	atomic_bool settled; /* all survivors have masked them */
	atomic_int orders;
	struct order order; /* the latest */
};

struct slot {
	_Atomic enum {
		FREE,
		SUBMITTED,
		SUCCEEDED,
		FAILED
	} stage;
	_Atomic uint64_t awaited; /* its round, until the notification is taken or of no use */
	uint64_t round;
	atomic_int target_life;
	atomic_bool read;
};

extern struct board {
	struct plan plan;
	atomic_int judged;
	struct worker workers[MOST_WORKERS];
	struct mori_shmem_id id;
	struct masking masking;

	/* For IO, in which worker 0 is the target. */
	atomic_int published; /* the target's life, plus 1, once these two are its own */
	struct mori_io_engine_desc target;
	struct mori_io_memory_desc target_memory;
	atomic_int to_remove, removed; /* an initiator, or 0 */
	struct slot slots[MOST_WORKERS][MOST_SLOTS];
} * board;

/* driver.c */
extern pid_t pids[MOST_WORKERS];
void start(int worker);
void stop(int worker);
void kill_worker(int worker);
void ask_for_fork(int worker);
void create_id(struct mori_shmem_id *id);
/* Ends with a worker's verdict, if there is one. */
void sleep_ms(int milliseconds);
/* @but has a bit for each worker that need not do them. */
void await_rounds(uint64_t rounds, unsigned but);

#define AWAIT(condition, seconds, ...)                                                             \
	for (int64_t deadline = mori_deadline_in(seconds); !(condition); sleep_ms(0))              \
		if (mori_deadline_passed(deadline))                                                \
	wrong(__VA_ARGS__)

/* episodes.c */
void episode_run(const struct fault *fault);

/* plan.c */
bool plan_has_relays(const struct plan *plan);
void plan_draw(uint64_t seed, struct plan *plan);
void plan_print(const struct plan *plan);
void fault_print(const struct fault *fault);

/* judge.c */
_Noreturn void wrong(const char *format, ...) MORI_PRINTF(1, 2);
_Noreturn void not_staged(const char *what);
#define STAGE(call) ((call) ? not_staged(#call) : (void)0)
void *shared_zeros(size_t bytes);
void note_failure(int worker, const char *why);
/* A payload's words name their sender, their round and their place, from @first on. */
void payload_fill(void *to, size_t bytes, int sender, uint64_t round, size_t first);
/* NULL if it is that payload, or else static text that says what it holds. */
const char *payload_differs(const void *at, size_t bytes, int sender, uint64_t round, size_t first);

/* network.c */
void network_make(int nodes);
void network_enter(int node); /* -1 is the router between them */
void network_harm(const struct fault *fault, int node, bool begin);

/* The workers. None returns. */
_Noreturn void rank_main(int rank);
_Noreturn void masking_main(int worker);
_Noreturn void target_main(int worker);
_Noreturn void initiator_main(int worker);
int ep_run(struct mori_shmem *shmem, int rank);
int shmem_run(struct mori_shmem *shmem, int rank);
size_t ep_heap_bytes(void);
/* Valid after ep_heap_bytes(). */
const struct mori_ep_config *ep_config(void);
/*
 * A dispatch and a combine, whose outputs must agree with this rank's own mask. The ranks in @heard
 * may still send rows once they are masked.
 */
int ep_round(struct mori_ep *ep, int rank, uint64_t round, unsigned heard);
unsigned ep_mask(struct mori_ep *ep);
size_t shmem_heap_bytes(void);
/* Collective: moves every rank's round beyond any that was used. */
int agree_on_round(struct mori_shmem *shmem, int rank);
/* Between rounds: leaves the CPU to others, and forks if it is asked to. */
void worker_rest(int worker);

/* slots.c */
extern struct io_memory {
	char *target; /* what is read, and then each initiator's slots */
	size_t target_bytes, slot_bytes;
	int slots; /* of each initiator */
} io;
void io_prepare(void);
char *io_remote_slot(int initiator, int slot);
char *io_local_slot(int initiator, int slot);
const char *io_key(int worker);
struct mori_io_memory *io_open(int worker, void *start, size_t bytes, struct mori_io_engine **out);
void io_poison(char *slot);
/* No byte may have landed in a failed transfer's slot, or in any of a removed initiator's. */
void io_judge_slot(int initiator, int slot, bool removed);

/* overload.c */
void overload_run(double load);

#endif
