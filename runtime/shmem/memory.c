/* Allocating in the heap, and the other host collectives. */
#include <stdlib.h>

#include "runtime/base/log.h"
#include "runtime/shmem/shmem.h"

static int make_room(struct mori_allocations *list, size_t count)
{
	struct mori_allocation *all;

	if (count <= list->room)
		return 0;
	all = reallocarray(list->all, MAX(count, 2 * list->room), sizeof(*all));
	if (!all)
		return mori_log_errno(ENOMEM, "list %zu allocations", count);
	list->all = all;
	list->room = MAX(count, 2 * list->room);
	return 0;
}

static int describe(const struct mori_shmem *shmem, const struct mori_allocation_request *request,
		    struct mori_allocation *out)
{
	size_t alignment = request->alignment;

	if (alignment & (alignment - 1) || alignment > shmem->heap.end)
		return mori_log_error(
			EINVAL,
			"the alignment is %zu; expected 0, or a power of two within the heap",
			alignment);
	if (mori_check_range("the number of settings", request->setting_count, 0,
			     MORI_MAX_SETTINGS))
		return -EINVAL;
	MORI_COPY_TEXT(out->step, request->step);
	out->bytes = request->bytes;
	for (int i = 0; i < request->setting_count; i++)
		out->settings[i] = request->settings[i].value;
	return 0;
}

/* Returns 0 if there is no difference. @other is such as "rank 3". */
static int explain_difference(const struct mori_shmem *shmem,
			      const struct mori_allocation_request *request,
			      const struct mori_allocation *mine,
			      const struct mori_allocation *theirs, const char *other)
{
	if (strncmp(mine->step, theirs->step, sizeof(mine->step)))
		return mori_log_error(EINVAL, "rank %d is at '%s', and %s at '%.31s'", shmem->rank,
				      mine->step, other, theirs->step);
	for (int i = 0; i < request->setting_count; i++)
		if (mine->settings[i] != theirs->settings[i])
			return mori_log_error(EINVAL, "%s is %d on rank %d, and %d on %s",
					      request->settings[i].name, mine->settings[i],
					      shmem->rank, theirs->settings[i], other);
	if (mine->bytes != theirs->bytes)
		return mori_log_error(EINVAL, "rank %d allocates %zu bytes, and %s allocates %zu",
				      shmem->rank, request->bytes, other, (size_t)theirs->bytes);
	if (memcmp(mine, theirs, sizeof(*mine)))
		return mori_log_error(EINVAL, "rank %d and %s have not freed or aligned alike",
				      shmem->rank, other);
	return 0;
}

static int take(struct mori_shmem *shmem, const struct mori_allocation_request *request,
		size_t *offset)
{
	int err = make_room(&shmem->allocations, shmem->allocations.count + 1);

	if (!err && mori_heap_alloc(&shmem->heap, request->bytes, request->alignment, offset))
		return mori_log_error(
			ENOMEM,
			"the heap has no room for %zu bytes: %zu of its %zu are in use; raise MORI_SHMEM_HEAP_SIZE",
			request->bytes, mori_heap_used(&shmem->heap), shmem->heap.end);
	return err;
}

/* All ranks drain and then synchronize, so no write meant for freed memory lands in new memory. */
static int allocate_together(struct mori_shmem *shmem, int failure,
			     const struct mori_allocation_request *request,
			     struct mori_allocation *mine)
{
	size_t offset = 0;
	struct mori_allocation theirs;
	int other, err = failure ? failure : take(shmem, request, &offset);
	char name[16];

	mine->offset = offset;
	if (!err)
		err = mori_shmem_drain(shmem);
	err = mori_bootstrap_compare(shmem->bootstrap, request->step, err, mine, sizeof(*mine),
				     &other, &theirs);
	if (!err && other >= 0) {
		snprintf(name, sizeof(name), "rank %d", other);
		err = explain_difference(shmem, request, mine, &theirs, name);
	}
	if (err)
		mori_heap_free(&shmem->heap, offset);
	else
		shmem->allocations.all[shmem->allocations.count++] = *mine;
	return err;
}

static int repeat(struct mori_shmem *shmem, const struct mori_allocation_request *request,
		  struct mori_allocation *mine)
{
	const struct mori_allocations *list = &shmem->allocations;
	const struct mori_allocation *theirs = &list->all[list->made];
	char name[96];

	snprintf(name, sizeof(name), "the job (in live allocation %zu of %zu)", list->made + 1,
		 list->count);
	mine->offset = roundup(theirs->offset, MAX(request->alignment, 1));
	return explain_difference(shmem, request, mine, theirs, name);
}

bool mori_shmem_is_repeating(const struct mori_shmem *shmem)
{
	return shmem->allocations.made < shmem->allocations.count;
}

int mori_shmem_allocate(struct mori_shmem *shmem, int failure,
			const struct mori_allocation_request *request, void **out)
{
	struct mori_allocation mine = { 0 };
	int err = failure ? failure : describe(shmem, request, &mine);

	if (!mori_shmem_is_repeating(shmem))
		err = allocate_together(shmem, err, request, &mine);
	else if (!err)
		err = repeat(shmem, request, &mine);
	if (err || failure)
		return mori_negative_errno(err);
	shmem->allocations.made++;
	*out = shmem->view.link.heap + mine.offset;
	return 0;
}

int mori_shmem_malloc(struct mori_shmem *shmem, size_t bytes, size_t alignment, void **out)
{
	struct mori_allocation_request request = { "malloc", bytes, alignment };

	return mori_shmem_allocate(shmem, out ? 0 : mori_log_error(EINVAL, "out is NULL"), &request,
				   out);
}

int mori_shmem_free(struct mori_shmem *shmem, void *pointer)
{
	size_t offset = (uintptr_t)pointer - (uintptr_t)shmem->view.link.heap;
	struct mori_allocations *list = &shmem->allocations;

	if (!pointer)
		return 0;
	for (size_t i = 0; i < list->made; i++) {
		if (list->all[i].offset != offset)
			continue;
		list->made--;
		list->count--;
		memmove(&list->all[i], &list->all[i + 1], (list->count - i) * sizeof(list->all[0]));
		return mori_heap_free(&shmem->heap, offset);
	}
	return mori_log_error(EINVAL, "%p is not from mori_shmem_malloc(), or is already free",
			      pointer);
}

/* Takes over @list. */
static int inherit(struct mori_shmem *shmem, struct mori_allocations list, int from)
{
	shmem->allocations = list;
	for (size_t i = 0; list.all && i < list.count; i++)
		if (mori_heap_alloc_at(&shmem->heap, list.all[i].bytes, list.all[i].offset))
			return mori_log_error(
				EINVAL, "rank %d's allocations do not fit in a heap of %zu bytes",
				from, shmem->heap.end);
	return 0;
}

int mori_shmem_pass_allocations(struct mori_shmem *shmem, int from, bool is_new)
{
	const struct mori_allocations *own = &shmem->allocations;
	struct mori_allocations theirs = { 0 };
	uint64_t count = own->count;
	int err = mori_bootstrap_broadcast(shmem->bootstrap, "count the allocations", 0, from,
					   &count, sizeof(count));
	size_t bytes = count * sizeof(*own->all);

	if (err)
		return err;
	err = make_room(&theirs, count);
	if (theirs.all && from == shmem->rank)
		memcpy(theirs.all, own->all, bytes);
	err = mori_bootstrap_broadcast(shmem->bootstrap, "list the allocations", err, from,
				       theirs.all, bytes);
	theirs.count = count;
	if (!err && is_new)
		return inherit(shmem, theirs, from);
	if (!err &&
	    (own->count != count || (theirs.all && memcmp(theirs.all, own->all, bytes) != 0)))
		err = mori_log_error(EINVAL, "ranks %d and %d have not freed alike", shmem->rank,
				     from);
	free(theirs.all);
	return err;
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
