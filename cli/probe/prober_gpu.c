/* Giving each port memory on its nearest GPU, by whichever method really moves bytes. */
#include <poll.h>

#include "cli/probe/prober.h"
#include "runtime/base/clock.h"
#include "runtime/base/env.h"
#include "runtime/gpu/gpu.h"
#include "runtime/net/gpu_mr.h"

/* As in a pooled KV cache, the buffer starts inside its allocation. */
#define INSET ((size_t)68 << 10)
#define TRIAL_BYTES 4096
#define TRIAL_SECONDS 15

void mori_prober_close_gpu(struct mori_prober_port *port)
{
	mori_net_mr_deregister(port->gpu.mr);
	if (port->gpu.gpu)
		mori_gpu_free(port->gpu.gpu, MORI_GPU_MEMORY_DEVICE, port->gpu.allocation);
	mori_gpu_close(port->gpu.gpu);
	port->gpu = (struct mori_probe_memory){ 0 };
}

/* Where the PCI tree cannot tell, as in a virtual machine, ports take the GPUs in turn. */
static int nearest_gpu(const struct mori_prober *prober, const struct mori_prober_port *port,
		       enum mori_device_kind kind, int count)
{
	const struct mori_topo *topo = &prober->topo;
	int chosen = (int)(port - prober->ports) % count, best = 0;

	for (int index = 0; port->nic->pci && index < count; index++) {
		char address[16];

		if (mori_gpu_pci_address(kind, index, address))
			continue;
		for (size_t g = 0; g < topo->gpu_count; g++) {
			int score = 2 * mori_pci_closeness(topo->gpus[g], port->nic->pci) +
				    (mori_topo_nic_of_gpu(topo, g) == port->nic);

			if (score > best && !strcmp(topo->gpus[g]->address, address)) {
				best = score;
				chosen = index;
			}
		}
	}
	return chosen;
}

static int await_write(struct mori_net_cq *cq)
{
	int64_t deadline = mori_deadline_in(TRIAL_SECONDS);
	struct mori_net_completion done;
	int count;

	while (!(count = mori_net_poll(cq, &done, 1))) {
		if (mori_deadline_passed(deadline))
			return mori_log_error(ETIMEDOUT, "a write to it never ended");
		poll(NULL, 0, 1);
	}
	if (count < 0)
		return count;
	return done.err ? mori_log_error(done.err, "a write to it failed: %s", done.reason) : 0;
}

/* The NIC writes to itself, from the GPU's pattern to the GPU's receive buffer. */
static int try_transfer(struct mori_prober_port *port)
{
	struct mori_probe_memory *memory = &port->gpu;
	struct mori_net_wr write = {
		memory->bytes,	  memory->mr,  (uintptr_t)memory->bytes + MORI_RECV_BUFFER,
		memory->mr->rkey, TRIAL_BYTES, .signaled = true
	};
	struct mori_net_qp *qps[2] = { 0 };
	struct mori_net_cq *cq = NULL;
	int err = mori_net_cq_create(port->device, 2 * MORI_PROBE_DEPTH, &cq);
	MORI_AUTO_FREE char *wrong = NULL;

	for (int i = 0; i < 2 && !err; i++)
		err = mori_net_qp_create(cq, MORI_PROBE_DEPTH, &qps[i]);
	for (int i = 0; i < 2 && !err; i++)
		err = mori_net_qp_connect(qps[i], &qps[!i]->address);
	if (!err)
		err = mori_net_post_send(qps[0], &write, 1);
	if (!err)
		err = await_write(cq);
	if (!err &&
	    (wrong = mori_memory_compare(memory, MORI_RECV_BUFFER, TRIAL_BYTES, port->seed)))
		err = mori_log_error(EIO, "after a write to it, %s", wrong);
	mori_net_qp_destroy(qps[0]);
	mori_net_qp_destroy(qps[1]);
	mori_net_cq_destroy(cq);
	return err;
}

static void choose_method(struct mori_prober_port *port, bool dmabuf_first, json_t *description)
{
	struct mori_probe_memory *memory = &port->gpu;
	struct mori_net_mr_config config = { memory->bytes, MORI_PORT_BYTES, .gpu = memory->gpu };
	char diagnosis[MORI_NET_DIAGNOSIS_SIZE];
	MORI_AUTO_TEXT struct mori_text failures = { 0 };
	bool registered = false;

	for (int i = 0; i < 2 && !memory->mr; i++) {
		enum mori_net_gpu_method method =
			i == dmabuf_first ? MORI_NET_GPU_PEER_MEMORY : MORI_NET_GPU_DMABUF;
		const char *name = mori_net_gpu_method_name(method);
		int err = mori_net_gpu_mr_try(port->device, &config, &method, &memory->mr);

		registered |= !err;
		if (err) {
			mori_text_item(&failures, "; ", "%s is refused (%s)", name, strerror(-err));
		} else if (mori_memory_prepare(memory, port->seed) || try_transfer(port)) {
			mori_text_item(&failures, "; ", "%s registers, but %s", name,
				       mori_last_error());
			mori_net_mr_deregister(memory->mr);
			memory->mr = NULL;
		} else {
			memory->dmabuf = method == MORI_NET_GPU_DMABUF;
			mori_json_set_text(description, "method", name);
		}
	}
	if (!registered) {
		mori_net_mr_diagnose(port->device, &config, MORI_NET_GPU_ANY, diagnosis);
		mori_text_item(&failures, "; ", "%s", diagnosis);
	}
	if (failures.length)
		mori_json_set_text(description, memory->mr ? "passed_over" : "error",
				   failures.data);
}

static void open_gpu(struct mori_prober_port *port, enum mori_device_kind kind, int index,
		     bool dmabuf_first, json_t *description)
{
	struct mori_probe_memory *memory = &port->gpu;
	int err = mori_gpu_open(kind, index, &memory->gpu);

	if (!err) {
		mori_json_set_text(description, "pci", mori_gpu_info(memory->gpu)->pci);
		err = mori_gpu_alloc(memory->gpu, MORI_GPU_MEMORY_DEVICE, INSET + MORI_PORT_BYTES,
				     &memory->allocation);
	}
	if (err) {
		mori_json_set_format(description, "unknown", "GPU %d gave no memory: %s", index,
				     mori_last_error());
	} else {
		memory->bytes = (uint8_t *)memory->allocation + INSET;
		choose_method(port, dmabuf_first, description);
	}
	if (!memory->mr)
		mori_prober_close_gpu(port);
}

/* -> ports: [{pci, method, passed_over} or {pci, error} or {unknown} or {skipped}] */
const char *mori_prober_open_gpus(struct mori_prober *prober, const json_t *request MORI_UNUSED,
				  json_t *reply)
{
	json_t *ports = mori_json_add_array(reply, "ports");
	enum mori_device_kind kind = MORI_DEVICE_AUTO;
	int count, err = mori_device_find(&kind, &count);
	MORI_AUTO_FREE char *why = mori_format("%s", err ? mori_last_error() : "");
	bool dmabuf_first = false;

	mori_env_bool("MORI_ENABLE_DMABUF_REG", &dmabuf_first);
	mori_parse_bool(mori_json_text(prober->choice, "env.MORI_ENABLE_DMABUF_REG", ""),
			&dmabuf_first);
	mori_prober_release_endpoints(prober);
	for (struct mori_prober_port *port = prober->ports;
	     port < prober->ports + prober->port_count; port++) {
		json_t *description = mori_json_append_object(ports);

		mori_prober_close_gpu(port);
		if (err)
			mori_json_set_text(description, "unknown", why);
		else if (kind == MORI_DEVICE_CPU)
			mori_json_set_text(description, "skipped", "there is no GPU");
		else if (port->nic)
			open_gpu(port, kind, nearest_gpu(prober, port, kind, count), dmabuf_first,
				 description);
	}
	return NULL;
}
