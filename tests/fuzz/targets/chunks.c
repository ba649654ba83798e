/*
 * The answers on a peer's Unix socket, mapped by a driver that only keeps count. The first part of
 * an input is the offered size. Each further one is a number of descriptors, and then an answer.
 */
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "runtime/base/local_socket.h"
#include "runtime/gpu/backend.h"
#include "runtime/io/peer.h"
#include "tests/fuzz/fuzz.h"

#define BASE UINT64_C(0x10000000)

static struct fuzz_bytes rest;
static uint64_t reserved, mapped;
static int far_end = -1;

WRAP(mori_socket_connect_local, int, const char *name MORI_UNUSED)
{
	struct fuzz_bytes part = fuzz_split(&rest, FUZZ_PARTS);
	int ends[2], fds[MORI_SOCKET_MAX_FDS] = { 0 };

	mori_fd_close(&far_end);
	if (!part.size)
		return -ECONNREFUSED;
	REQUIRE(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
	far_end = ends[1];
	for (int i = 0; i < MORI_SOCKET_MAX_FDS; i++)
		fds[i] = STDERR_FILENO;
	mori_socket_send_fds(far_end, part.at + 1, part.size - 1, fds,
			     MIN(*part.at, MORI_SOCKET_MAX_FDS));
	shutdown(far_end, SHUT_WR);
	return ends[0];
}

static gpu_result reserve(gpu_address *base, size_t size, size_t alignment MORI_UNUSED,
			  gpu_address wanted MORI_UNUSED, unsigned long long flags MORI_UNUSED)
{
	if (size > UINT32_MAX)
		return GPU_INVALID_VALUE;
	*base = (void *)BASE;
	reserved = size;
	return 0;
}

static gpu_result unreserve(gpu_address base MORI_UNUSED, size_t size)
{
	REQUIRE(size == reserved && !mapped);
	reserved = 0;
	return 0;
}

static gpu_result import(gpu_allocation *allocation, void *fd, unsigned kind MORI_UNUSED)
{
	REQUIRE((intptr_t)fd > STDERR_FILENO && fcntl((int)(intptr_t)fd, F_GETFD) >= 0);
	*allocation = fd;
	return 0;
}

static gpu_result release(gpu_allocation allocation MORI_UNUSED)
{
	return 0;
}

static gpu_result map(gpu_address at, size_t size, size_t offset MORI_UNUSED,
		      gpu_allocation allocation MORI_UNUSED, unsigned long long flags MORI_UNUSED)
{
	REQUIRE((uintptr_t)at == BASE + mapped && size && size <= reserved - mapped);
	mapped += size;
	return 0;
}

static gpu_result unmap(gpu_address at MORI_UNUSED, size_t size)
{
	mapped -= size;
	return 0;
}

static gpu_result set_access(gpu_address at, size_t size, const gpu_access *access MORI_UNUSED,
			     size_t count MORI_UNUSED)
{
	REQUIRE((uintptr_t)at + size == BASE + mapped);
	return 0;
}

static int count_fds(void)
{
	int count = 0;

	for (int fd = 0; fd < 2 * MORI_SOCKET_MAX_FDS; fd++)
		count += fcntl(fd, F_GETFD) >= 0;
	return count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct mori_io_gpu gpu = { 0 };
	struct mori_io_route route = { .gpu = &gpu };
	struct fuzz_bytes offered;
	int fds, err;

	rest = (struct fuzz_bytes){ data, size };
	offered = fuzz_split(&rest, FUZZ_PARTS);
	if (offered.size != sizeof(route.offer.ipc.size))
		return 0;
	memcpy(&route.offer.ipc.size, offered.at, offered.size);
	REQUIRE(!mori_gpu_open(MORI_DEVICE_CPU, 0, &gpu.gpu));
	gpu.gpu->vmm = (struct mori_vmm_calls){ .reserve = reserve,
						.unreserve = unreserve,
						.import = import,
						.release = release,
						.map = map,
						.unmap = unmap,
						.set_access = set_access };
	fds = count_fds();
	err = mori_io_chunks_map(&route);
	GOAL(!err && route.chunks.count > 2);
	GOAL(err == -EIO);
	if (err)
		fuzz_require_printable(mori_last_error());
	REQUIRE(mapped == (err ? 0 : route.offer.ipc.size));
	mori_gpu_chunks_unmap(gpu.gpu, &route.chunks);
	mori_fd_close(&far_end);
	REQUIRE(!reserved && !mapped && count_fds() == fds);
	mori_gpu_close(gpu.gpu);
	return 0;
}
