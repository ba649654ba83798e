/* Turning the faults that kernels report into an errno and a message. */
#include <inttypes.h>

#include "runtime/base/clock.h"
#include "runtime/shmem/shmem.h"
#include "runtime/shmem/sized.h"

/* A stream may also hold the caller's own work. */
#define SPARE_SECONDS 30

static const char *const phases[MORI_PHASES] = {
	[MORI_PHASE_WAIT] = "wait",
	[MORI_PHASE_ACCESS] = "access",
	[MORI_PHASE_BARRIER] = "barrier",
	[MORI_PHASE_REDUCE_START] = "all-reduce start",
	[MORI_PHASE_REDUCE_END] = "all-reduce end",
	[MORI_PHASE_DISPATCH_COUNTS] = "dispatch counts",
	[MORI_PHASE_DISPATCH_ROWS] = "dispatch rows",
	[MORI_PHASE_COMBINE_ROOM] = "combine room",
	[MORI_PHASE_COMBINE_ROWS] = "combine rows",
	[MORI_PHASE_COMBINE_READERS] = "combine readers",
	[MORI_PHASE_EXPERT_LAYOUT] = "expert groups",
	[MORI_PHASE_COMBINE_SUMS] = "combine sums",
	[MORI_PHASE_NETWORK] = "network",
	[MORI_PHASE_PROXY] = "proxy",
};

const char *mori_phase_name(enum mori_phase phase)
{
	return phase < MORI_PHASES ? phases[phase] : "unknown";
}

int mori_link_open(struct mori_link *link, struct mori_gpu *gpu, double timeout)
{
	void *report;
	int err = mori_gpu_alloc(gpu, MORI_GPU_MEMORY_HOST, sizeof(*link->report), &report);

	link->report = err ? NULL : memset(report, 0, sizeof(*link->report));
	link->timeout = timeout * mori_gpu_info(gpu)->clock_hz;
	return err;
}

void mori_link_close(struct mori_link *link, struct mori_gpu *gpu)
{
	mori_gpu_free(gpu, MORI_GPU_MEMORY_HOST, link->report);
}

static int error_of(const struct mori_fault *fault)
{
	switch (fault->code) {
	case MORI_FAULT_TIMEOUT:
		return -ETIMEDOUT;
	case MORI_FAULT_OVERFLOW:
		return -EOVERFLOW;
	case MORI_FAULT_ADDRESS:
		return -EFAULT;
	case MORI_FAULT_LOST:
		return -EHOSTUNREACH;
	case MORI_FAULT_MASKED:
		return -ECONNABORTED;
	default:
		return -EINVAL;
	}
}

/* A peer's fault notice carries only the kind of fault and the rank that it is about. */
static const char *describe_notice(const struct mori_fault *fault)
{
	switch (fault->code) {
	case MORI_FAULT_TIMEOUT:
		return "timed out waiting for rank";
	case MORI_FAULT_OVERFLOW:
		return fault->phase == MORI_PHASE_EXPERT_LAYOUT ? "found too many rows for expert"
								: "found too many rows for rank";
	case MORI_FAULT_ADDRESS:
		return "used a bad address on rank";
	case MORI_FAULT_SHORT_INPUT:
		return "was given fewer rows than were received by rank";
	case MORI_FAULT_ARGUMENT:
		return "used a bad op, size or alignment on rank";
	case MORI_FAULT_LOST:
		return "lost the connection to rank";
	case MORI_FAULT_TOKENS:
		return "was given another number of tokens than were dispatched by rank";
	default:
		return "made a call that differs from that of rank";
	}
}

static const struct mori_network *network_of(const struct mori_fault_report *report)
{
	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	return (const struct mori_network *)(uintptr_t)report->network;
}

static bool differ_in_gradient(const struct mori_fault *fault)
{
	uint64_t difference = fault->seen ^ fault->expected;

	if (fault->phase == MORI_PHASE_DISPATCH_COUNTS)
		return difference == MORI_DISPATCH_GRADIENT_BIT;
	return difference == MORI_COMBINE_GRADIENT_BIT &&
	       (fault->phase == MORI_PHASE_COMBINE_ROWS || fault->phase == MORI_PHASE_COMBINE_SUMS);
}

/* The largest row has only the gradient's bit, and no row is empty. */
static uint64_t row_bytes_of(uint64_t reported)
{
	return (reported - 1) % MORI_DISPATCH_GRADIENT_BIT + 1;
}

static void explain(const struct mori_fault_report *report, double timeout, char *text, size_t size)
{
	const struct mori_fault *fault = &report->fault;
	bool missing[MORI_MAX_RANKS];
	char ranks[256];

	for (int rank = 0; rank < MORI_MAX_RANKS; rank++)
		missing[rank] = mori_rank_set_has(&report->missing, rank);
	if (fault->code == MORI_FAULT_TIMEOUT && fault->phase == MORI_PHASE_WAIT)
		snprintf(text, size,
			 "timed out after %g s: the word is %" PRIu64
			 ", and is compared with %" PRIu64,
			 timeout, fault->seen, fault->expected);
	else if (fault->code == MORI_FAULT_MASKED && !fault->seen)
		snprintf(text, size,
			 "this rank is cut off from most of the job: %" PRIu64
			 " ranks were late or unreachable, the first being rank %d",
			 fault->expected, fault->peer);
	else if (fault->code == MORI_FAULT_MASKED)
		snprintf(text, size, "rank %d has masked this rank, which missed its deadline",
			 fault->peer);
	else if (fault->code == MORI_FAULT_LOST)
		snprintf(text, size, "lost the connection to %s",
			 mori_ranks_text(missing, MORI_MAX_RANKS, ranks, sizeof(ranks)));
	else if (fault->phase == MORI_PHASE_NETWORK || fault->phase == MORI_PHASE_PROXY)
		snprintf(text, size, "timed out after %g s waiting for the %s of rank %d", timeout,
			 network_of(report) && network_of(report)->ibgda ? "NIC" : "proxy",
			 fault->peer);
	else if (fault->code == MORI_FAULT_TIMEOUT)
		snprintf(text, size,
			 "timed out after %g s waiting for %s: this is call %" PRIu64
			 ", and rank %d got to call %" PRIu64,
			 timeout, mori_ranks_text(missing, MORI_MAX_RANKS, ranks, sizeof(ranks)),
			 fault->expected, fault->peer, fault->seen);
	else if (fault->code == MORI_FAULT_OVERFLOW)
		snprintf(text, size,
			 "%s %d would receive %" PRIu64 " rows, and has room for %" PRIu64,
			 fault->phase == MORI_PHASE_EXPERT_LAYOUT ? "expert" : "rank", fault->peer,
			 fault->seen, fault->expected);
	else if (fault->code == MORI_FAULT_TOKENS)
		snprintf(text, size,
			 "combine was given %" PRIu64 " tokens, and its dispatch had %" PRIu64,
			 fault->seen, fault->expected);
	else if (fault->code == MORI_FAULT_SHORT_INPUT)
		snprintf(text, size,
			 "combine was given %" PRIu64 " rows, and %" PRIu64 " were received",
			 fault->seen, fault->expected);
	else if (fault->code == MORI_FAULT_ARGUMENT)
		snprintf(text, size,
			 "the op is unknown, or %" PRIu64 " bytes at %#" PRIx64
			 " are not an aligned word of 4 or 8",
			 fault->expected, fault->seen);
	else if (fault->code == MORI_FAULT_ADDRESS)
		snprintf(text, size,
			 "%" PRIu64 " bytes at %#" PRIx64
			 " are not in the heap, or there is no rank %d within reach",
			 fault->expected, fault->seen, fault->peer);
	else if (differ_in_gradient(fault))
		snprintf(
			text, size,
			"this rank and rank %d differ in whether the call needs a gradient, or one has skipped a backward pass. "
			"Give every rank's input the same requires_grad, an empty one too, or use torch.no_grad() on all",
			fault->peer);
	else if (fault->phase == MORI_PHASE_DISPATCH_COUNTS && fault->seen == fault->expected)
		snprintf(text, size,
			 "rank %d sends another type, or differs in sending weights or scales",
			 fault->peer);
	else if (fault->phase == MORI_PHASE_DISPATCH_COUNTS)
		snprintf(text, size,
			 "rank %d sends rows of %" PRIu64 " bytes, and this rank of %" PRIu64,
			 fault->peer, row_bytes_of(fault->seen), row_bytes_of(fault->expected));
	else
		snprintf(text, size,
			 "rank %d made the call with another size, type, mode or routing",
			 fault->peer);
}

static void name_node(const struct mori_link *link, int peer, char *text, size_t size)
{
	const struct mori_network *network = network_of(link->report);
	size_t used = strlen(text);
	const char *loss;

	if (!network || peer < 0 || peer >= (int)link->ranks)
		return;
	loss = mori_network_loss(network, peer);
	snprintf(text + used, size - used, " (rank %d is on %s%s%s)", peer, network->hosts[peer],
		 loss ? "; " : "", loss ? loss : "");
}

int mori_link_status(const struct mori_link *link, double timeout, struct mori_status *status)
{
	struct mori_status found = { .rank = -1, .peer = -1, .expert = -1, .phase = "" };
	const struct mori_fault *fault = &link->report->fault;
	char text[512];
	int err;

	if (__atomic_load_n(&link->report->filled, __ATOMIC_ACQUIRE)) {
		found.error = error_of(fault);
		found.rank = fault->finder;
		*(fault->phase == MORI_PHASE_EXPERT_LAYOUT ? &found.expert : &found.peer) =
			fault->peer;
		found.phase = mori_phase_name(fault->phase);
	}
	found.bad_ids = __atomic_load_n(&link->report->bad_ids, __ATOMIC_RELAXED);
	err = status ? MORI_SIZED_WRITE(mori_status, bad_ids, status, &found) : 0;
	if (err || !found.error)
		return err;
	if (fault->finder == (int)link->rank)
		explain(link->report, timeout, text, sizeof(text));
	else
		snprintf(text, sizeof(text), "rank %d %s %d", fault->finder, describe_notice(fault),
			 fault->peer);
	name_node(link, found.peer, text, sizeof(text));
	return mori_log_error(found.error, "rank %u: %s: %s", link->rank, found.phase, text);
}

/* A failure is sticky, so however many calls the stream holds, only one can run out of time. */
int mori_wait_for_kernels(struct mori_gpu *gpu, double timeout, void *stream)
{
	return mori_gpu_stream_wait(gpu, stream, mori_deadline_in(2 * timeout + SPARE_SECONDS));
}

int mori_shmem_status(const struct mori_shmem *shmem, struct mori_status *status)
{
	return mori_link_status(&shmem->view.link, shmem->timeout, status);
}

int mori_shmem_synchronize(struct mori_shmem *shmem, void *stream)
{
	int err = mori_wait_for_kernels(shmem->gpu, shmem->timeout, stream);

	return err ? err : mori_shmem_status(shmem, NULL);
}
