/*
 * A librccl.so.1 for the stand-in HIP, whose device memory is the host's. Ranks meet in a file in
 * STAND_IN_RCCL_FOLDER, so they are on one machine.
 *
 * STAND_IN_RCCL_FAULT  what the last rank does: wrong, hang, refuse, crash, or leave, which is a
 *                      crash that the others notice
 * STAND_IN_RCCL_NEEDS  a variable without which it does not start
 * NCCL_IB_DISABLE      it logs that it uses sockets
 */
#include <fcntl.h>
#include <hip/hip_runtime_api.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bench/gpu/rccl.h"
#include "runtime/base/util.h"

#define SLOT_BYTES ((size_t)256 << 20)
#define MOST_RANKS 16
#define SYSTEM_ERROR 2

#define DECLARE(symbol, result, parameters)                                                        \
	__attribute__((visibility("default"))) result symbol parameters;
MORI_RCCL_CALLS(DECLARE)

static int own, ranks, barriers;
static char *shared;
static struct {
	char *to;
	size_t bytes;
} receives[MOST_RANKS];

static bool is_faulty(const char *fault)
{
	return own == ranks - 1 && mori_same(getenv("STAND_IN_RCCL_FAULT"), fault);
}

static char *slot(int rank)
{
	return shared + (1 + rank) * SLOT_BYTES;
}

static void barrier(void)
{
	atomic_int *arrived = (atomic_int *)shared;

	barriers++;
	for (++*arrived; *arrived < barriers * ranks;)
		poll(NULL, 0, 1);
}

static void drain(rccl_stream stream)
{
	hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;

	hipThreadExchangeStreamCaptureMode(&mode);
	while (hipStreamQuery(stream) == hipErrorNotReady)
		poll(NULL, 0, 1);
	hipThreadExchangeStreamCaptureMode(&mode);
}

rccl_result ncclGetVersion(int *version)
{
	const char *needed = getenv("STAND_IN_RCCL_NEEDS");

	*version = 22203;
	return needed && !getenv(needed) ? SYSTEM_ERROR : 0;
}

const char *ncclGetErrorString(rccl_result result)
{
	return result ? "unhandled system error" : "no error";
}

rccl_result ncclGetUniqueId(rccl_id *id)
{
	snprintf(id->bytes, sizeof(id->bytes), "rccl-%d", getpid());
	return 0;
}

rccl_result ncclCommInitRank(rccl_comm *comm, int count, rccl_id id, int rank)
{
	int folder = open(getenv("STAND_IN_RCCL_FOLDER"), O_PATH), device = -1;
	int fd = openat(folder, id.bytes, O_RDWR | O_CREAT, 0600);
	size_t size = (1 + count) * SLOT_BYTES;

	own = rank;
	ranks = count;
	if (mori_same(getenv("NCCL_DEBUG"), "INFO"))
		printf("host:1:1 [0] NCCL INFO Using network %s\n",
		       getenv("NCCL_IB_DISABLE") ? "Socket" : "IB");
	if (is_faulty("refuse"))
		printf("host:1:1 [0] ibvwrap.cc:1 NCCL WARN Call to ibv_modify_qp failed\n");
	if (is_faulty("refuse") || fd < 0 || ftruncate(fd, (off_t)size) || hipGetDevice(&device) ||
	    device != strtol(getenv("MORI_LOCAL_RANK"), NULL, 10))
		return SYSTEM_ERROR;
	while (is_faulty("hang"))
		pause();
	*comm = shared = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	barrier();
	return 0;
}

rccl_result ncclCommGetAsyncError(rccl_comm comm MORI_UNUSED, rccl_result *result)
{
	*result = 0;
	return 0;
}

rccl_result ncclCommDestroy(rccl_comm comm MORI_UNUSED)
{
	return 0;
}

rccl_result ncclAllReduce(const void *from, void *to, size_t count, rccl_type type MORI_UNUSED,
			  rccl_operation operation MORI_UNUSED, rccl_comm comm MORI_UNUSED,
			  rccl_stream stream)
{
	uint32_t *sums = to;

	if (is_faulty("crash") || is_faulty("leave"))
		_exit(7);
	if (mori_same(getenv("STAND_IN_RCCL_FAULT"), "leave"))
		return MORI_RCCL_REMOTE_ERROR;
	drain(stream);
	memcpy(slot(own), from, count * sizeof(*sums));
	barrier();
	memcpy(sums, slot(0), count * sizeof(*sums));
	for (int rank = 1; rank < ranks; rank++)
		for (size_t i = 0; i < count; i++)
			sums[i] += ((const uint32_t *)slot(rank))[i];
	sums[count - 1] += is_faulty("wrong");
	barrier();
	return 0;
}

rccl_result ncclGroupStart(void)
{
	return 0;
}

rccl_result ncclSend(const void *from, size_t count, rccl_type type MORI_UNUSED, int peer,
		     rccl_comm comm MORI_UNUSED, rccl_stream stream)
{
	drain(stream);
	memcpy(slot(peer) + own * count * sizeof(int32_t), from, count * sizeof(int32_t));
	return 0;
}

rccl_result ncclRecv(void *to, size_t count, rccl_type type MORI_UNUSED, int peer,
		     rccl_comm comm MORI_UNUSED, rccl_stream stream MORI_UNUSED)
{
	receives[peer].to = to;
	receives[peer].bytes = count * sizeof(int32_t);
	return 0;
}

rccl_result ncclGroupEnd(void)
{
	barrier();
	for (int peer = 0; peer < ranks; peer++)
		memcpy(receives[peer].to, slot(own) + peer * receives[peer].bytes,
		       receives[peer].bytes);
	receives[0].to[0] ^= (char)is_faulty("wrong");
	barrier();
	return 0;
}
