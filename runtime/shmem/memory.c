/* Allocating in the heap, and the other host collectives. */
#include "runtime/base/log.h"
#include "runtime/shmem/shmem.h"

struct allocation {
	uint64_t bytes, offset;
};

static int take(struct mori_shmem *shmem, size_t bytes, size_t alignment, size_t *offset)
{
	if (alignment & (alignment - 1) || alignment > shmem->heap.end)
		return mori_log_error(
			EINVAL,
			"the alignment is %zu; expected 0, or a power of two within the heap",
			alignment);
	if (mori_heap_alloc(&shmem->heap, bytes, alignment, offset))
		return mori_log_error(
			ENOMEM,
			"the heap has no room for %zu bytes: %zu of its %zu are in use; raise MORI_SHMEM_HEAP_SIZE",
			bytes, mori_heap_used(&shmem->heap), shmem->heap.end);
	return 0;
}

int mori_shmem_drain(struct mori_shmem *shmem)
{
	return mori_proxy_drain(shmem->network.proxy,
				MIN(shmem->timeout, shmem->bootstrap_timeout) / 2);
}

/* All ranks drain and then synchronize, so no write meant for freed memory lands in new memory. */
int mori_shmem_malloc(struct mori_shmem *shmem, size_t bytes, size_t alignment, void **out)
{
	struct allocation all[MORI_MAX_RANKS];
	size_t offset = 0;
	int err = out ? take(shmem, bytes, alignment, &offset)
		      : mori_log_error(EINVAL, "out is NULL");

	if (!err)
		err = mori_shmem_drain(shmem);
	err = mori_bootstrap_gather(shmem->bootstrap, "malloc", err,
				    &(struct allocation){ bytes, offset }, sizeof(*all), all);
	for (int peer = 0; peer < shmem->ranks && !err; peer++) {
		if (all[peer].bytes != bytes)
			err = mori_log_error(
				EINVAL, "rank %d allocates %zu bytes, and rank %d allocates %zu",
				shmem->rank, bytes, peer, (size_t)all[peer].bytes);
		else if (all[peer].offset != offset)
			err = mori_log_error(EINVAL,
					     "ranks %d and %d have not freed or aligned alike",
					     shmem->rank, peer);
	}
	if (err)
		mori_heap_free(&shmem->heap, offset);
	else if (out)
		*out = shmem->view.link.heap + offset;
	return err;
}

int mori_shmem_free(struct mori_shmem *shmem, void *pointer)
{
	if (pointer &&
	    mori_heap_free(&shmem->heap, (uintptr_t)pointer - (uintptr_t)shmem->view.link.heap))
		return mori_log_error(
			EINVAL, "%p is not from mori_shmem_malloc(), or is already free", pointer);
	return 0;
}

void *mori_shmem_peer_pointer(const struct mori_shmem *shmem, const void *pointer, int peer)
{
	size_t offset = (uintptr_t)pointer - (uintptr_t)shmem->view.link.heap;

	if (peer < 0 || peer >= shmem->ranks || offset >= shmem->view.heap_size ||
	    !shmem->peers[peer])
		return NULL;
	return shmem->peers[peer] + offset;
}

int mori_shmem_host_barrier(struct mori_shmem *shmem)
{
	return mori_bootstrap_gather(shmem->bootstrap, "host barrier", 0, NULL, 0, NULL);
}

int mori_shmem_host_gather(struct mori_shmem *shmem, const void *mine, size_t bytes, void *all)
{
	if (bytes && (!mine || !all))
		return mori_log_error(EINVAL, "mori_shmem_host_gather: a pointer is NULL");
	return mori_bootstrap_gather(shmem->bootstrap, "host gather", 0, mine, bytes, all);
}
