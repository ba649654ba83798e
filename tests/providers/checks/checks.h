/* The model's own tests, through the real provider. They run under ../run, with two NICs. */
#ifndef TESTS_PROVIDERS_CHECKS_H
#define TESTS_PROVIDERS_CHECKS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

#include "tests/providers/wire.h"

#define BUFFER (1 << 20)
#define ALL_ACCESS                                                                                 \
	(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |               \
	 IBV_ACCESS_REMOTE_ATOMIC)
#define INIT_MASK (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
#define RTR_MASK                                                                                   \
	(IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |            \
	 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define RTS_MASK                                                                                   \
	(IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |     \
	 IBV_QP_MAX_QP_RD_ATOMIC)
/* Three tries of 4.2 ms. */
#define GIVE_UP_NS (3 * (4096LL << 10))
/* Long enough for the model to have done what it wrongly would. */
#define A_WHILE_US 30000

/* One end of a connection, on a NIC of its own. */
struct end {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t *buffer;
	struct ibv_qp_attr attr; /* for every transition; tests change it before they connect */
	/* What a peer needs. */
	union ibv_gid gid;
	uint32_t qpn, rkey;
};

/* Open and unconnected in every test. The first buffer has a pattern, and the second zeros. */
extern struct end a, b;

bool is_vendor(const char *prefix);
/* Debian 12's provider, which has only static WQEs. */
bool is_old_bnxt(void);
void open_end(struct end *end, int nic);
void make_qp(struct end *end, struct ibv_pd *pd, uint32_t depth);
int move_qp(struct end *end, enum ibv_qp_state state, int mask);
void aim(struct end *end, const struct end *peer);
/* Takes @end from RESET up to @state. */
void bring_up(struct end *end, const struct end *peer, enum ibv_qp_state state);
void connect_ends(void);
/* Closes both ends, and opens them as they are at the start of a test. */
void start_again(void);
enum ibv_qp_state state_of(const struct end *end);

/* A signaled request of a's, between the same offset in both buffers. It holds its own SGE. */
struct work {
	struct ibv_send_wr wr;
	struct ibv_sge sge;
};
struct work work(enum ibv_wr_opcode opcode, uint64_t offset, uint32_t length);
void post(struct work work);
void post_receive(uint64_t offset, uint32_t length);
struct ibv_wc next_completion(const struct end *end);
#define expect_status(end, wanted) assert_int_equal(next_completion(end).status, wanted)
void expect_silence(const struct end *end);
void expect_event(const struct end *end, enum ibv_event_type type);
bool is_zero(const uint8_t *bytes, size_t size);
void control(const char *format, ...) __attribute__((format(printf, 1, 2)));

int set_up(void **state);
int tear_down(void **state);
#define TEST(name) static void name(void **state __attribute__((unused)))
#define ROW(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
int run_request_tests(void);
int run_object_tests(void);
int run_fault_tests(void);
int run_direct_tests(void);
int run_net_tests(void);

#endif
