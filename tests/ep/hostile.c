/*
 * An RDMA NIC at its worst, within one process, in place of TCP while test_hostile is set. Requests
 * are late, queues pass each other and hold 4, and MRs are small. It breaks every order that
 * verbs does not promise:
 * - As under adaptive routing, a queue's requests are placed in any order, and small writes last
 *   word first. Only completions and immediates are in order.
 * - As on PCIe, relaxed writes to a heap stay invisible until a strict write to it pushes them. A
 *   read pushes only strict writes.
 */
#include <pthread.h>
#include <stdlib.h>

#include "runtime/base/clock.h"
#include "runtime/gpu/gpu.h"
#include "runtime/net/net.h"
#include "tests/ep/harness.h"

#define DEPTH 4
#define MESSAGE_BYTES 50000
#define RECEIVES 256
#define SMALL 64
#define LONGEST_DELAY (200 * MORI_MICROSECOND)
#define LOOPBACK_DELAY (100 * MORI_MILLISECOND)

struct held {
	struct held *next;
	struct mori_gpu *gpu;
	char *to;
	size_t size;
	bool strict;
	char bytes[];
};

struct device {
	struct mori_net_device base;
	struct held *held, **held_end;
	int64_t push_at; /* when strict writes that are held land by themselves */
	struct mr *mrs;
	const struct mori_net_device *jammed;
};

struct mr {
	struct mori_net_mr base;
	struct mori_net_mr_config config;
	struct mr *next;
};

struct qp {
	struct mori_net_qp base;
	struct qp *next;
	uint64_t id, remote;
	struct request {
		struct mori_net_wr write;
		bool torn, placed;
	} ring[DEPTH];
	uint64_t posted, done, freed;
	int64_t due;
	uint32_t immediates[RECEIVES];
	uint64_t receive_id, receives, arrived, reported;
};

bool test_hostile;
size_t test_hostile_max_mr_size = 1 << 20;
uint64_t test_hostile_overtakings, test_hostile_reorderings;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct qp *qps;
static uint64_t serial;

static uint64_t draw(uint64_t choices)
{
	return mori_ep_mix(test_seed, serial++) % choices;
}

static void copy(struct mori_gpu *gpu, void *to, const void *from, size_t size)
{
	if (gpu)
		OK(mori_gpu_copy(gpu, to, from, size));
	else
		memcpy(to, from, size);
}

/* Lands all up to the last strict write. */
static void push_held(struct device *device)
{
	const struct held *last = NULL;

	for (const struct held *held = device->held; held; held = held->next)
		last = held->strict ? held : last;
	while (last) {
		struct held *held = device->held;

		copy(held->gpu, held->to, held->bytes, held->size);
		device->held = held->next;
		last = held == last ? NULL : last;
		free(held);
	}
	if (!device->held)
		device->held_end = &device->held;
	device->push_at = 0;
}

static void hostile_close(struct mori_net_device *device)
{
	for (struct held *held = ((struct device *)device)->held, *next; held; held = next) {
		next = held->next;
		free(held);
	}
	free(device);
}

static int hostile_check(struct mori_net_device *device MORI_UNUSED)
{
	return 0;
}

static int hostile_register(struct mori_net_device *base, const struct mori_net_mr_config *config,
			    struct mori_net_mr **out)
{
	struct device *device = (struct device *)base;
	struct mr *mr = malloc(sizeof(*mr));

	CHECK(mr && config->size <= test_hostile_max_mr_size);
	pthread_mutex_lock(&lock);
	*mr = (struct mr){ { base, 0, ++serial, config->gpu }, *config, device->mrs };
	device->mrs = mr;
	pthread_mutex_unlock(&lock);
	*out = &mr->base;
	return 0;
}

/* A device's queues have all gone before its first MR does. */
static void hostile_deregister(struct mori_net_mr *mr)
{
	free(mr);
}

static int hostile_cq_create(struct mori_net_device *device, int depth MORI_UNUSED,
			     bool waitable MORI_UNUSED, struct mori_net_cq **out)
{
	*out = malloc(sizeof(**out));
	CHECK(*out);
	**out = (struct mori_net_cq){ device, -1, -1 };
	return 0;
}

static void hostile_cq_destroy(struct mori_net_cq *cq)
{
	free(cq);
}

static int hostile_qp_create(struct mori_net_cq *cq, const struct mori_net_qp_config *config,
			     struct mori_net_qp **out)
{
	struct qp *qp = malloc(sizeof(*qp));

	CHECK(qp && config->depth <= DEPTH && config->receives <= RECEIVES);
	pthread_mutex_lock(&lock);
	*qp = (struct qp){ { cq }, qps, ++serial };
	memcpy(qp->base.address.bytes, &qp->id, sizeof(qp->id));
	qps = qp;
	pthread_mutex_unlock(&lock);
	*out = &qp->base;
	return 0;
}

static int hostile_connect(struct mori_net_qp *qp, const struct mori_net_address *remote)
{
	memcpy(&((struct qp *)qp)->remote, remote->bytes, sizeof(uint64_t));
	return 0;
}

static void hostile_qp_destroy(struct mori_net_qp *qp)
{
	struct qp **link = &qps;

	pthread_mutex_lock(&lock);
	while (&(*link)->base != qp)
		link = &(*link)->next;
	*link = (*link)->next;
	pthread_mutex_unlock(&lock);
	free(qp);
}

static bool holds(const struct mr *mr, uint64_t address, size_t size)
{
	uint64_t offset = address - (uintptr_t)mr->config.start;

	return offset <= mr->config.size && size <= mr->config.size - offset;
}

static int hostile_post(struct mori_net_qp *base, const struct mori_net_wr *writes, int count)
{
	struct qp *qp = (struct qp *)base;

	CHECK(count >= 1 && qp->posted + count - qp->freed <= DEPTH);
	for (int i = 0; i < count; i++) {
		CHECK(writes[i].size <= MESSAGE_BYTES &&
		      holds((const struct mr *)writes[i].mr, (uintptr_t)writes[i].local,
			    writes[i].size));
		qp->ring[qp->posted++ % DEPTH] = (struct request){ writes[i] };
	}
	return 0;
}

static int hostile_post_receives(struct mori_net_qp *base, uint64_t id, int count)
{
	struct qp *qp = (struct qp *)base;

	pthread_mutex_lock(&lock);
	qp->receive_id = id;
	qp->receives += count;
	CHECK(qp->receives - qp->reported <= RECEIVES);
	pthread_mutex_unlock(&lock);
	return 0;
}

/* A completion follows strict writes from elsewhere, but a loopback QP's may not have landed. */
static void place(const struct mr *mr, char *to, struct mori_gpu *from_gpu, const void *from,
		  size_t size, bool loopback)
{
	struct device *device = (struct device *)mr->base.device;
	struct held *held = malloc(sizeof(*held) + size);

	CHECK(held);
	*held = (struct held){ NULL, mr->base.gpu, to, size, mr->config.strict_order };
	copy(from_gpu, held->bytes, from, size);
	if (!mr->config.readable) {
		copy(held->gpu, to, held->bytes, size);
		free(held);
		return;
	}
	*device->held_end = held;
	device->held_end = &held->next;
	if (held->strict && !loopback)
		push_held(device);
	else if (held->strict && !device->push_at)
		device->push_at = mori_now() + LOOPBACK_DELAY;
}

/* Returns whether all of it has gone. */
static bool write_torn(struct request *request, uint64_t *to)
{
	const uint64_t *from = request->write.local;
	size_t words = request->write.size / sizeof(*from);

	if (!request->torn)
		__atomic_store_n(&to[words - 1], from[words - 1], __ATOMIC_RELEASE);
	for (size_t i = 0; request->torn && i < words - 1; i++)
		__atomic_store_n(&to[i], from[i], __ATOMIC_RELEASE);
	request->torn = !request->torn;
	return !request->torn;
}

static bool perform(struct request *request, struct device *own, struct device *target)
{
	const struct mori_net_wr *write = &request->write;
	struct mr *mr = target->mrs;
	char *remote;

	while (mr && mr->base.rkey != write->rkey)
		mr = mr->next;
	CHECK(mr && holds(mr, write->remote_address, write->size));
	remote = (char *)mr->config.start + (write->remote_address - (uintptr_t)mr->config.start);
	if (mori_net_is_read(write)) {
		CHECK(mr->config.readable);
		push_held(target);
		place((const struct mr *)write->mr, (char *)write->local, mr->base.gpu, remote,
		      write->size, false);
	} else if (!mr->config.readable) {
		return write_torn(request, (uint64_t *)remote);
	} else {
		place(mr, remote, write->mr->gpu, write->local, write->size, own == target);
	}
	return true;
}

void test_hostile_jam(struct mori_net_device *from, const struct mori_net_device *to)
{
	pthread_mutex_lock(&lock);
	((struct device *)from)->jammed = to;
	pthread_mutex_unlock(&lock);
}

static bool is_fenced_off(const struct qp *qp, uint64_t number)
{
	bool reads = false;

	for (uint64_t n = qp->done; n <= number; n++) {
		if (reads && qp->ring[n % DEPTH].write.fenced)
			return true;
		reads |= mori_net_is_read(&qp->ring[n % DEPTH].write);
	}
	return false;
}

/* Any that has not been placed. A read waits for all before it, and a fence for the reads. */
static void place_one(struct qp *qp, struct device *target)
{
	struct device *own = (struct device *)qp->base.cq->device;
	uint64_t number = qp->done + draw(qp->posted - qp->done);
	struct request *request = &qp->ring[number % DEPTH];

	if (request->placed || (mori_net_is_read(&request->write) && number > qp->done) ||
	    is_fenced_off(qp, number) ||
	    (own->jammed == &target->base && (request->write.size > SMALL || own == target)))
		return;
	qp->base.cq->activity++;
	request->placed = perform(request, own, target);
	test_hostile_reorderings += number > qp->done;
}

/* Returns the number of completions. */
static int advance(struct qp *qp, struct mori_net_completion *completion, bool others_wait)
{
	const struct request *first = &qp->ring[qp->done % DEPTH];
	struct qp *remote = qps;

	while (remote && remote->id != qp->remote)
		remote = remote->next;
	for (int i = 0; remote && i < DEPTH && !first->placed; i++)
		place_one(qp, (struct device *)remote->base.cq->device);
	if (remote && !first->placed)
		return 0;
	qp->base.cq->activity++;
	if (remote && first->write.immediate) {
		/* A real NIC would retry, at a cost of milliseconds. */
		CHECK(remote->arrived < remote->receives);
		remote->immediates[remote->arrived++ % RECEIVES] = first->write.immediate;
	}
	test_hostile_overtakings += others_wait;
	qp->due = draw(4) ? 0 : mori_now() + (int64_t)draw(LONGEST_DELAY);
	qp->done++;
	if (remote && !first->write.signaled)
		return 0;
	qp->freed = qp->done;
	*completion = (struct mori_net_completion){ first->write.id, remote ? 0 : -EHOSTUNREACH,
						    "the other queue has gone" };
	return 1;
}

static int hostile_poll(struct mori_net_cq *cq, struct mori_net_completion *completions, int max)
{
	struct device *device = (struct device *)cq->device;
	int64_t now = mori_now();
	bool others_wait = false;
	int count = 0;

	pthread_mutex_lock(&lock);
	if (device->push_at && device->push_at < now)
		push_held(device);
	for (struct qp *qp = qps; qp && count < max; qp = qp->next) {
		if (qp->base.cq != cq)
			continue;
		if (qp->reported < qp->arrived)
			completions[count++] = (struct mori_net_completion){
				qp->receive_id,
				.immediate = qp->immediates[qp->reported++ % RECEIVES]
			};
		else if (qp->done < qp->posted && qp->due > now)
			others_wait = true;
		else if (qp->done < qp->posted)
			count += advance(qp, &completions[count], others_wait);
	}
	pthread_mutex_unlock(&lock);
	return count;
}

static const struct mori_net_ops hostile_ops = {
	.close = hostile_close,
	.check = hostile_check,
	.mr_register = hostile_register,
	.mr_deregister = hostile_deregister,
	.cq_create = hostile_cq_create,
	.cq_destroy = hostile_cq_destroy,
	.qp_create = hostile_qp_create,
	.qp_connect = hostile_connect,
	.qp_destroy = hostile_qp_destroy,
	.post_send = hostile_post,
	.post_recv = hostile_post_receives,
	.poll = hostile_poll,
};

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
__typeof__(mori_net_open_tcp) __real_mori_net_open_tcp, __wrap_mori_net_open_tcp;

int __wrap_mori_net_open_tcp(const char *name, const uint8_t address[16],
			     const struct mori_net_path *path, struct mori_net_device **out)
{
	struct device *device;

	if (!test_hostile)
		return __real_mori_net_open_tcp(name, address, path, out);
	device = malloc(sizeof(*device));
	CHECK(device);
	*device = (struct device){
		{ &hostile_ops, "hostile", .numa = -1, .software = true, .rdma = true,
		  .limits = { DEPTH, 1 << 16, MESSAGE_BYTES, test_hostile_max_mr_size, 1 << 20 } },
		.held_end = &device->held
	};
	*out = &device->base;
	return 0;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
