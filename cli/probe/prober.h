/* An agent's NICs, and the probes that it sends from them. native.c and perftest.c drive it. */
#ifndef MORI_PROBE_PROBER_H
#define MORI_PROBE_PROBER_H

#include <sched.h>

#include "cli/collect/node.h"
#include "cli/model/mesh.h"
#include "cli/remote/workers.h"
#include "runtime/net/net.h"

#define MORI_PROBE_QPS 4
#define MORI_PROBE_DEPTH 16
#define MORI_MESSAGE_BYTES ((size_t)64 << 10)

/* A port's memory: the pattern that it sends, a receive buffer, and a byte each way for pings. */
#define MORI_RING_BYTES ((size_t)1 << 20)
#define MORI_RECV_BUFFER MORI_RING_BYTES
#define MORI_PING_RECV (2 * MORI_RING_BYTES)
#define MORI_PING_SEND (MORI_PING_RECV + 128)
#define MORI_PORT_BYTES (MORI_PING_RECV + 4096)
/* While paths are tried at the same time, each has this much of the receive buffer. */
#define MORI_SLOT_BYTES (MORI_RING_BYTES / MORI_MAX_PORTS)

/* A path is tried with these sizes in turn, so that a limit at or between MTUs shows. */
#define MORI_REACH_SIZES 5
extern const int mori_reach_sizes[MORI_REACH_SIZES];

struct mori_probe_memory {
	uint8_t *bytes;
	struct mori_net_mr *mr;
	struct mori_gpu *gpu; /* NULL for the host's */
	void *allocation;     /* on the GPU, which holds bytes */
	bool dmabuf;
};

struct mori_prober_port {
	const struct mori_nic *nic; /* NULL with TCP */
	struct mori_net_path path;
	struct mori_net_device *device; /* NULL if it could not be opened */
	struct mori_probe_memory host, gpu;
	uint64_t seed;	  /* of its pattern */
	json_t *counters; /* as they stood when counting began */
};

/* Our endpoint of a connection between two ports. */
struct mori_probe_endpoint {
	struct mori_prober_port *port;
	struct mori_probe_memory *memory;
	struct mori_net_cq *cq;
	struct mori_net_qp *qps[MORI_PROBE_QPS];
	int qp_count;
	size_t slot; /* its place in the receive buffer */
	struct {
		uint64_t base, key, seed, slot;
	} remote;
	bool connected;
	char *error;
};

struct mori_prober {
	struct mori_agent *agent;
	int control; /* readable when a request is waiting */
	cpu_set_t cpus;
	json_t *choice; /* the request for facts, which chooses the NICs */
	json_t *facts;	/* the reply to that */
	struct mori_topo topo;
	bool has_topo;
	struct mori_prober_port ports[MORI_MAX_PORTS];
	int port_count;
	struct mori_probe_endpoint *endpoints;
	int endpoint_count;
	struct mori_probe_endpoint *echoing;
	struct mori_child *servers[MORI_MAX_PORTS];
	struct mori_prober_soak *soak; /* while one runs */
};

/* The requests with which check reads and probes a node. */
extern const struct mori_agent_service mori_probe_service;

/** mori_prober_idle() - answer pings and take in TCP's bytes, until a request is waiting */
void mori_prober_idle(void *state, int64_t deadline);

/* Fills @reply. Returns NULL, or why the request is refused. Each has its keys above it. */
typedef const char *mori_operation(struct mori_prober *prober, const json_t *request,
				   json_t *reply);

mori_operation mori_prober_open_gpus, mori_prober_prepare, mori_prober_connect, mori_prober_reach,
	mori_prober_stream, mori_prober_verify, mori_prober_echo, mori_prober_ping,
	mori_prober_perftest_serve, mori_prober_perftest_run, mori_prober_watch,
	mori_prober_soak_start, mori_prober_soak_sample, mori_prober_soak_stop;

/** mori_prober_options() - what the request for facts has chosen; they borrow from @prober */
struct mori_node_options mori_prober_options(const struct mori_prober *prober);

/** mori_prober_port() - the open port whose number is "port" in @request, or NULL */
struct mori_prober_port *mori_prober_port(struct mori_prober *prober, const json_t *request);

/** mori_prober_endpoint() - the connected endpoint that @request names, or NULL */
struct mori_probe_endpoint *mori_prober_endpoint(struct mori_prober *prober, const json_t *request);
void mori_prober_release_endpoints(struct mori_prober *prober);
void mori_prober_stop_servers(struct mori_prober *prober);
void mori_prober_close_gpu(struct mori_prober_port *port);

/** mori_probe_fail() - note why @endpoint is of no more use; the first reason stays */
void mori_probe_fail(struct mori_probe_endpoint *endpoint, const char *reason);

/** mori_memory_prepare() - write the pattern and clear the rest; returns 0 or a logged error */
int mori_memory_prepare(struct mori_probe_memory *memory, uint64_t seed);
int mori_memory_clear(struct mori_probe_memory *memory, size_t offset, size_t size);

/** mori_memory_compare() - new text on how @size bytes differ from a pattern, or NULL */
char *mori_memory_compare(struct mori_probe_memory *memory, size_t offset, size_t size,
			  uint64_t seed);

/**
 * mori_perftest_figure() - the last row's average Gb/s or typical microseconds
 * Return: 0 if @output has no table that is recognised.
 */
double mori_perftest_figure(const char *output);

#endif
