/*
 * Tests that run on any device and print TAP. Checks are made on the ranks' threads, and GPU
 * machines may lack cmocka, so the first one that fails ends the program.
 */
#ifndef MORI_TESTS_EP_HARNESS_H
#define MORI_TESTS_EP_HARNESS_H

#include <errno.h>

#include "bench/ep/team.h"
#include "runtime/base/util.h"

struct test {
	const char *name;
	void (*run)(void);
};
#define TEST_ROW(function)                                                                         \
	{                                                                                          \
#function, function                                                                \
	}

/* Each ends with a row of zeros. */
extern const struct test case_tests[], call_tests[], fault_tests[], number_tests[], shmem_tests[],
	trace_tests[], network_tests[], mask_tests[], jam_tests[], agreement_tests[];
extern const struct test large_tests[], proxy_tests[], refusal_tests[], size_tests[], order_tests[],
	survivor_tests[], detour_tests[], option_tests[];
/* These run only when named: they sleep for long, or are for a model of a NIC. */
extern const struct test stopped_tests[], rounds_tests[], ibgda_tests[];

void random_cases_match_the_reference(void);

/** test_why_not_large() - why those are skipped, or NULL */
const char *test_why_not_large(void);

extern enum mori_device_kind test_device;
extern int test_cases;	    /* how many random ones to run */
extern int test_most_ranks; /* in those */
extern unsigned test_waves; /* in a block, where waves are simulated */
extern uint64_t test_seed;
extern bool test_together;	   /* random cases put all ranks in one launch */
extern const char *test_transport; /* between nodes; any but tcp needs tests/providers/run */

#define TEST_ANY_NODES (-1)
extern int test_node_ranks; /* that new teams and plans emulate on a node; 0 for all */
extern bool test_hostile;   /* new teams get hostile.c in place of TCP */
extern size_t test_hostile_max_mr_size;
extern uint64_t test_hostile_overtakings; /* of one of its queues by another */
extern uint64_t test_hostile_reorderings; /* of a request by a later one of its queue */

struct mori_net_device;
/** test_hostile_jam() - hold up all but the smallest requests of @from to @to; NULL ends that */
void test_hostile_jam(struct mori_net_device *from, const struct mori_net_device *to);

void test_fail(const char *file, int line, const char *format, ...) MORI_PRINTF(3, 4)
	__attribute__((noreturn));
#define FAIL(...) test_fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s", #condition))

void test_equal(const char *file, int line, const char *what, long long seen, long long expected);
#define EQUAL(seen, expected) test_equal(__FILE__, __LINE__, #seen, seen, expected)

void test_result(const char *file, int line, int result, int expected, const char *part);
#define OK(call) test_result(__FILE__, __LINE__, call, 0, "")
#define REFUSED(call, code, part) test_result(__FILE__, __LINE__, call, -(code), part)

/* The call of the rank `member` is refused once @change is made to its `args`. */
#define WITH(phase, change, code, part)                                                            \
	do {                                                                                       \
		__typeof__(member->phase) args = member->phase;                                    \
		change;                                                                            \
		REFUSED(mori_ep_##phase(member->ep, &args, NULL), code, part);                     \
	} while (0)

/** test_plan() - a small workload, to be changed */
struct mori_ep_plan test_plan(int ranks);

/** test_start() - a team of @ranks with a heap of @heap_bytes, and no plan yet */
struct mori_ep_team *test_start(int ranks, size_t heap_bytes, double timeout);
/** test_start_plan() - a team that is equipped for @plan */
struct mori_ep_team *test_start_plan(const struct mori_ep_plan *plan);
/** test_start_nodes() - the same, on nodes of the plan's node_ranks */
struct mori_ep_team *test_start_nodes(const struct mori_ep_plan *plan);
/** test_stop() - check that no data was wrong, and free all, with what test_array() gave */
void test_stop(struct mori_ep_team *team);

/** test_each() - run @work on every rank's thread */
void test_each(struct mori_ep_team *team, void (*work)(struct mori_ep_member *member));

/**
 * test_launched() - every rank calls it before it queues more behind a kernel that waits for peers
 *
 * In one process, a GPU's driver may otherwise hold back a peer's launch. See docs/shmem.md.
 */
void test_launched(struct mori_ep_member *member);

/** test_array() - device memory with a copy of @data, or zeros; for any thread */
void *test_array(struct mori_gpu *gpu, const void *data, size_t bytes);
/** test_read() - a copy on the host of device memory, which lasts until test_stop() */
void *test_read(struct mori_gpu *gpu, const void *array, size_t bytes);
struct mori_ep_truth *test_truth(const struct mori_ep_plan *plan, int tokens, int round);

/** test_set_deadline() - change the timeout of the rank's later dispatches and combines */
void test_set_deadline(struct mori_ep_member *member, double seconds);

/* The call on the rank's stream fails with @code, and leaves a count of 0, or NaN. */
void test_expect_no_rows(struct mori_ep_member *member, int code, const char *part);
void test_expect_no_sums(struct mori_ep_member *member, int code, const char *part);

#endif
