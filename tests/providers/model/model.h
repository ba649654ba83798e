/*
 * The model: one process with one thread, which is the kernel's uverbs layer and every NIC.
 *
 * It reaches the other processes' memory from outside, so a stopped process's NIC goes on serving.
 * Calls return 0 or a positive errno, as the ioctl does.
 */
#ifndef TESTS_PROVIDERS_MODEL_H
#define TESTS_PROVIDERS_MODEL_H

#include <endian.h>
#include <infiniband/verbs.h>
#include <rdma/ib_user_verbs.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/queue.h>

#include "tests/providers/wire.h"

#define PRINTF(string, first) __attribute__((format(printf, string, first)))
#define NEVER INT64_MAX
#define MAX_NICS 16 /* of a node */
#define MAX_SGE 64
#define MAX_WQE 1024
#define GID_SLOTS 8

enum kind {
	PD,
	MR,
	CQ,
	QP,
	KINDS
};

struct nic {
	char name[32];
	int node, index;
	uint64_t guid;
	struct gid {
		uint8_t bytes[16];
		bool used, roce_v2;
	} gids[GID_SLOTS];
	/* In use. */
	uint64_t page_entries;
	uint32_t objects[KINDS];
	/* How many faults of each kind are on. */
	int down, dropping, stalled;
	bool dead;
};

/* An async event file or a completion channel. The model keeps both ends, to take events back. */
struct event_file {
	LIST_ENTRY(event_file) link;
	int number, ends[2];
};

/* An open uverbs file. */
struct context {
	LIST_ENTRY(context) link;
	int socket, doorbell_file;
	pid_t pid;
	struct nic *nic;
	struct doorbells *doorbells;
	struct mailbox *mailbox;
	struct event_file *async;
	LIST_HEAD(, event_file) event_files;
	LIST_HEAD(, object) objects; /* the newest first */
	uint32_t qps_made, mode;     /* for the card */
};

/* The id is the handle, the number of a QP or CQ, and the upper part of a key. */
struct object {
	LIST_ENTRY(object) link;
	enum kind kind;
	uint32_t id, users;
	struct context *context;
	uint64_t user_handle;
	uint32_t async_events;
};

struct mr {
	struct object object, *pd;
	uint64_t start, length, iova, page_entries;
	uint32_t key, access;
};

/* A ring in a process's memory. The counts are of entries, and never wrap. */
struct ring {
	uint64_t address, produced, consumed;
	uint32_t entries, stride;
};

struct cq {
	struct object object;
	struct ring ring;
	struct event_file *channel;
	enum {
		UNARMED,
		ARMED_SOLICITED,
		ARMED
	} armed;
	uint32_t events;
	uint64_t announced; /* CQEs that there were at the last event */
	bool ignores_overrun, broken;
	uint64_t record; /* for the card */
};

enum opcode {
	WRITE,
	WRITE_IMM,
	SEND,
	SEND_IMM,
	READ,
	COMPARE_SWAP,
	FETCH_ADD,
	NOP,
	OPCODES
};

/* A work request of either queue. */
struct request {
	STAILQ_ENTRY(request) link;
	uint64_t position; /* in its ring */
	uint32_t entries;
	uint64_t tag; /* what the card's completion needs of the WQE */
	enum opcode opcode;
	bool signaled, fenced, solicited, is_inline;
	bool returns_in_cqe; /* the response goes to data, and not to SGEs */
	uint64_t remote_address, operand, compare, length;
	uint32_t rkey, immediate; /* the latter as on the wire */
	int sge_count;
	union {
		struct ibv_sge sges[MAX_SGE];
		uint8_t data[MAX_WQE];
	};
	enum ibv_wc_status status;
	bool in_order, done;
	int64_t due;
	uint64_t first, moved; /* bytes are placed from first to the end, and then from the start */
};

struct counters {
	uint64_t doorbells, completions, errors, rejected, reordered, retries;
	uint64_t requests[OPCODES], bytes[OPCODES];
};

struct qp {
	struct object object, *pd;
	struct cq *send_cq, *recv_cq;
	struct ring sq, rq;
	uint64_t reported; /* entries of the send queue that a CQE has given back */
	struct ib_uverbs_ex_create_qp made;
	struct ib_uverbs_modify_qp attr;
	enum ibv_qp_state state;
	struct nic *peer_nic;
	STAILQ_HEAD(, request) requests;
	uint32_t request_count, reads, timeouts, rnr_naks;
	int64_t retry_at;
	bool active;
	TAILQ_ENTRY(qp) active_link;
	struct counters counters;
	/* For the card. */
	uint64_t record, cookie, sends_done;
	uint32_t doorbell;
	bool scatters_to_cqe;
};

/* The provider's part of a command, padded with zeros. */
struct driver_data {
	_Alignas(8) uint8_t in[512], out[512];
	size_t in_size;
};

/* A vendor's kernel driver, and the formats of its NIC. */
struct card {
	const char *name;
	uint32_t driver_id, abi_version, max_message;
	struct ib_uverbs_query_device_resp limits;
	uint64_t page_entries; /* of a table for all MRs; 0 if there is no such limit */

	int (*open)(struct context *context, struct driver_data *data);
	/* Returns the index of a doorbell page, or -1. */
	int (*page_at)(uint64_t offset);

	int (*create_cq)(struct cq *cq, uint32_t *cqe, struct driver_data *data);
	int (*create_qp)(struct qp *qp, struct driver_data *data);
	/* These two may be NULL. */
	void (*alloc_pd)(struct object *pd, struct driver_data *data);
	int (*modify_qp)(struct qp *qp, struct ib_uverbs_modify_qp *attr);

	void (*doorbell)(struct context *context, struct doorbell doorbell);
	/* For a card with doorbell records, else NULL: bring the counts of the rings up to date. */
	void (*read_qp_record)(struct qp *qp, bool send);
	void (*read_cq_record)(struct cq *cq);
	/* Decode the WQE at the request's position. Return why it is malformed, or NULL. */
	const char *(*decode_send)(struct qp *qp, struct request *request);
	const char *(*decode_receive)(struct qp *qp, struct request *request);
	/* Called for every request, in order. Return whether they wrote a CQE. */
	bool (*complete_send)(struct qp *qp, const struct request *request);
	bool (*complete_receive)(struct qp *qp, const struct request *request);
	/* May be NULL. The QP has entered the error state, and its queues have been flushed. */
	void (*flushed)(struct qp *qp);
};

extern const struct card mlx5_card, bnxt_card, ionic_card;

extern struct model {
	struct card card;
	const char *folder;
	struct nic *nics;
	int nic_count;
	LIST_HEAD(, context) contexts;
	int64_t now, delay, reorder;
	bool busy_poll, rail_only, no_peer_memory;
	unsigned short random[3];
} model;

/* main.c */
void *allocate(size_t size);
void fail(const char *format, ...) PRINTF(1, 2) __attribute__((noreturn));
/* Says on stderr what the kernel or the NIC refuses, and returns @result. */
int reject(const struct context *context, int result, const char *format, ...) PRINTF(3, 4);

/* nics.c */
void read_nics(void);
struct nic *find_nic(int node, int index);
void write_port_state(const struct nic *nic);
int answer_netlink(const struct call *call, struct reply *reply);

/* objects.c */
/* NULL if the NIC has as many of the kind as it can. */
void *create_object(struct context *context, enum kind kind, size_t size);
/* With a NULL @context, anyone's. */
void *find_object(const struct context *context, enum kind kind, uint32_t id);
void destroy_object(struct object *object);
struct event_file *add_event_file(struct context *context, int number, int ends[2]);
/* For the port or the device if @object is NULL. */
void raise_event(struct context *context, struct object *object, enum ibv_event_type type);
/* Takes back the events that have not been read, so that the counts are of those that have. */
void withdraw_events(struct object *object);
void close_context(struct context *context);

/* uverbs.c */
int serve_ioctl(struct context *context, const struct call *call, int fds[MAX_FDS]);

/* qp.c */
int create_qp(struct context *context, const struct ib_uverbs_ex_create_qp *in,
	      struct ib_uverbs_create_qp_resp *out, struct driver_data *data);
int modify_qp(struct qp *qp, struct ib_uverbs_modify_qp *in);
void query_qp(const struct qp *qp, struct ib_uverbs_query_qp_resp *out);

/* memory.c */
bool read_memory(const struct context *context, uint64_t address, void *data, size_t size);
bool write_memory(const struct context *context, uint64_t address, const void *data, size_t size);
bool is_alive(const struct context *context);
/* Whether the kernel could pin the range. @page_size, unless NULL, gets its smallest page. */
bool can_pin(const struct context *context, uint64_t start, uint64_t length, bool writable,
	     uint64_t *page_size);
int register_mr(struct context *context, const struct ib_uverbs_reg_mr *in, bool dmabuf,
		struct ib_uverbs_reg_mr_resp *out);
/* Turns an address under a key into the process's. Returns why it may not be used, or NULL. */
const char *translate(const struct qp *qp, uint32_t key, uint32_t access, uint64_t length,
		      uint64_t *address);

/* queues.c */
void add_register(struct context *context, uint32_t offset);
/* Returns whether there were any. */
bool take_doorbells(struct context *context);
bool read_ring(const struct context *context, const struct ring *ring, uint64_t position,
	       uint32_t count, void *data);
/* The first count from @from on that is @index in a counter of @period values. */
uint64_t unwrap(uint64_t from, uint64_t index, uint64_t period);
/* The last such count up to @to. */
uint64_t unwrap_back(uint64_t to, uint64_t index, uint64_t period);
void ring_send_queue(struct qp *qp, uint64_t produced);
void arm_cq(struct cq *cq, bool solicited, uint64_t seen);
/* Writes @size bytes at the end of the next entry. */
void write_cqe(struct cq *cq, const void *cqe, size_t size, bool solicited);

/* transport.c */
void activate(struct qp *qp);
/* Forgets the QP's requests, with no completions. */
void deactivate(struct qp *qp);
void enter_error(struct qp *qp);
/* Does some of the work that is due, and returns when there is more. */
int64_t run_transport(void);

/* execute.c */
enum outcome {
	FINISHED,
	UNFINISHED,
	UNANSWERED,
	NOT_READY
};
/* Moves one chunk. A request that fails is FINISHED, with its status. */
enum outcome execute(struct qp *qp, struct request *request);
struct qp *responder_of(const struct qp *qp);
bool fetch_receive(struct qp *qp, struct request *request);

/* faults.c */
/* Returns what is wrong with @text, or NULL. */
const char *add_fault(const char *text);
int64_t run_faults(void);
/* Counts a new request, which a fault may give an error status. */
void count_for_faults(struct qp *qp, struct request *request);
bool take_corruption(const struct qp *qp);

/* counters.c */
void keep_counters(const struct qp *qp);
void print_counters(FILE *stream);

#endif
