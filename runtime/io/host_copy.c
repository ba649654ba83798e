/* Host memory of one node: a copy to or from a mapping, or cross-memory attach. */
#include <sys/syscall.h>
#include <sys/uio.h>

#include "runtime/base/expiry.h"
#include "runtime/io/peer.h"

/* The deadline is checked between slices. Smaller slices would keep memcpy() in the cache. */
#define SLICE_BYTES (256 << 20)
#define MAX_VECTORS 256
/* The clock is read once in this many bytes. */
#define BYTES_PER_CHECK (1 << 20)
/* A pid is not reused this soon after its pidfd showed the process alive. */
#define PID_STAYS_VALID (10 * MORI_MILLISECOND)

static ssize_t copy_with_process(const struct mori_io_peer *peer, bool read,
				 const struct iovec *local_iov, const struct iovec *remote_iov,
				 int count)
{
	const long arguments[6] = { peer->pid, (long)local_iov, count, (long)remote_iov, count };
	ssize_t moved;

	do {
		int64_t expiry = mori_raw_now() + PID_STAYS_VALID;

		if (peer->pidfd < 0 || mori_process_has_ended(peer->pidfd))
			return -ESRCH;
		moved = mori_syscall_before(
			expiry, read ? SYS_process_vm_readv : SYS_process_vm_writev, arguments);
	} while (moved < 0 && errno == ETIME);
	return moved < 0 ? -errno : moved;
}

bool mori_io_host_reaches(const struct mori_io_peer *peer, uint64_t address,
			  const uint8_t secret[16])
{
	uint8_t found[16] = { 0 };
	struct iovec local_iov = { found, sizeof(found) };
	struct iovec remote_iov = { (void *)(uintptr_t)address, sizeof(found) };

	/* A seccomp filter may deny either call alone, so an empty write is tried too. */
	return copy_with_process(peer, true, &local_iov, &remote_iov, 1) == sizeof(found) &&
	       mori_secret_equal(found, secret, sizeof(found)) &&
	       !copy_with_process(peer, false, &local_iov, &remote_iov, 0);
}

/* Each returns the bytes that it copied, or -errno. */
static ssize_t copy_mapped(struct mori_io_status *transfer)
{
	struct mori_io_range range = mori_io_peek(transfer, SLICE_BYTES);
	char *local = transfer->route->local->start + range.local_offset;
	char *remote = transfer->route->mapped + range.remote_offset;

	memmove(transfer->read ? local : remote, transfer->read ? remote : local, range.size);
	mori_io_advance(transfer, range.size);
	return (ssize_t)range.size;
}

static ssize_t copy_by_pid(struct mori_io_status *transfer)
{
	const struct mori_io_route *route = transfer->route;
	struct iovec local_iov[MAX_VECTORS], remote_iov[MAX_VECTORS];
	ssize_t bytes = 0, moved;
	int count = 0;

	while (count < MAX_VECTORS && bytes < SLICE_BYTES && !mori_io_all_sent(transfer)) {
		struct mori_io_range range = mori_io_peek(transfer, SLICE_BYTES);

		local_iov[count] =
			(struct iovec){ route->local->start + range.local_offset, range.size };
		remote_iov[count++] = (struct iovec){
			(void *)(uintptr_t)(route->remote.address + range.remote_offset), range.size
		};
		bytes += (ssize_t)range.size;
		mori_io_advance(transfer, range.size);
	}
	moved = copy_with_process(route->peer, transfer->read, local_iov, remote_iov, count);
	return moved == bytes || moved < 0 ? moved : -EFAULT;
}

static int copy(struct mori_io_status *transfer)
{
	for (ssize_t bytes = 0, moved; !transfer->err && !mori_io_all_sent(transfer);
	     bytes += moved) {
		if (bytes >= BYTES_PER_CHECK && mori_deadline_passed(transfer->deadline))
			return -ETIMEDOUT;
		bytes = bytes >= BYTES_PER_CHECK ? 0 : bytes;
		moved = transfer->route->mapped ? copy_mapped(transfer) : copy_by_pid(transfer);
		if (moved < 0)
			return (int)moved;
	}
	return 0;
}

void mori_io_host_copy(struct mori_io_status *transfer)
{
	char scratch[96];
	int err;

	transfer->in_flight++;
	mori_io_unlock(transfer->engine);
	err = copy(transfer);
	mori_io_lock(transfer->engine);
	transfer->in_flight--;
	if (err == -ETIMEDOUT)
		mori_io_transfer_time_out(transfer);
	else if (err)
		mori_io_transfer_fail(transfer, err, "copy between the processes: %s",
				      strerror_r(-err, scratch, sizeof(scratch)));
	else
		mori_io_transfer_settle(transfer);
}
