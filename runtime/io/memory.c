/* Adding memory to an engine, and revoking it from all its users. */
#include <linux/mempolicy.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime/io/client.h"
#include "runtime/io/peer.h"

static int open_gpu(struct mori_io_engine *engine, int device, struct mori_io_gpu **out)
{
	enum mori_device_kind kind = engine->device_kind;
	struct mori_io_gpu *gpu;
	int count, err;

	if (engine->gpus[device]) {
		*out = engine->gpus[device];
		return 0;
	}
	err = mori_device_find(&kind, &count);
	if (err)
		return err;
	if (kind == MORI_DEVICE_CPU && engine->device_kind == MORI_DEVICE_AUTO)
		return mori_log_error(ENODEV, "the memory is on GPU %d, and this node has no GPU",
				      device);
	gpu = calloc(1, sizeof(*gpu));
	if (!gpu)
		return mori_log_errno(ENOMEM, "open GPU %d", device);
	err = mori_gpu_open(kind, device, &gpu->gpu);
	if (!err)
		err = mori_io_copier_create(gpu->gpu, &gpu->copier);
	if (err) {
		mori_gpu_close(gpu->gpu);
		free(gpu);
		return err;
	}
	*out = engine->gpus[device] = gpu;
	return 0;
}

static enum mori_gpu_memory allocation_kind(const struct mori_gpu *allocator)
{
	return mori_gpu_info(allocator)->kind == MORI_DEVICE_CPU ? MORI_GPU_MEMORY_SHARED
								 : MORI_GPU_MEMORY_DEVICE;
}

static int allocate(struct mori_io_memory *memory)
{
	struct mori_gpu *allocator = memory->gpu ? memory->gpu->gpu : memory->engine->cpu;
	enum mori_gpu_memory kind = allocation_kind(allocator);
	void *start;
	int err = mori_gpu_alloc(allocator, kind, mori_gpu_ipc_size(allocator, memory->desc.size),
				 &start);

	if (err)
		return err;
	memory->allocator = allocator;
	memory->start = start;
	return kind == MORI_GPU_MEMORY_DEVICE
		       ? mori_gpu_fill(allocator, start, 0, memory->desc.size)
		       : 0;
}

/* A NIC would reject a bad pointer, but a local copy would crash on it. */
static int check_pointer(struct mori_io_memory *memory)
{
	size_t lead = (uintptr_t)memory->start % sysconf(_SC_PAGESIZE);

	if (memory->gpu)
		return mori_gpu_chunks_find(memory->gpu->gpu, memory->start, memory->desc.size,
					    &memory->chunks);
	if (!msync(memory->start - lead, lead + memory->desc.size, MS_ASYNC) || errno != ENOMEM)
		return 0;
	return mori_log_error(EFAULT, "the %zu bytes at %p are not all mapped host memory",
			      (size_t)memory->desc.size, (void *)memory->start);
}

static int numa_node_of(void *address)
{
	int node;

	return syscall(SYS_get_mempolicy, &node, NULL, 0, address, MPOL_F_NODE | MPOL_F_ADDR)
		       ? -1
		       : node;
}

static void locate(struct mori_io_memory *memory)
{
	const struct mori_io_engine *engine = memory->engine;
	const struct mori_gpu_info *gpu = memory->gpu ? mori_gpu_info(memory->gpu->gpu) : NULL;
	const struct mori_pci *pci = gpu ? mori_topo_gpu_of_pci(&engine->topo, gpu->pci) : NULL;

	memory->desc.address = (uintptr_t)memory->start;
	if (gpu) {
		MORI_COPY_TEXT(memory->desc.bus_id, gpu->pci);
		memory->desc.numa = pci ? pci->numa : -1;
		memory->near_rail = mori_io_rail_near_gpu(engine, gpu);
	} else {
		memory->desc.numa = numa_node_of(memory->start);
		memory->near_rail =
			mori_io_rail_near_node(engine, memory->desc.numa, engine->registrations);
	}
}

static void free_memory(struct mori_io_memory *memory)
{
	mori_io_memory_deregister_mrs(memory);
	if (memory->allocator)
		mori_gpu_free(memory->allocator, allocation_kind(memory->allocator), memory->start);
	free(memory->chunks.sizes);
	free(memory);
}

static int set_up(struct mori_io_memory *memory)
{
	struct mori_io_engine *engine = memory->engine;
	int err = mori_random(memory->desc.secret, sizeof(memory->desc.secret));

	if (!err && memory->desc.device != MORI_IO_HOST)
		err = open_gpu(engine, memory->desc.device, &memory->gpu);
	if (!err)
		err = memory->start ? check_pointer(memory) : allocate(memory);
	if (err)
		return err;
	locate(memory);
	err = mori_io_memory_register_first(memory);
	if (err)
		return err;
	memory->desc.id = engine->registrations++;
	mori_io_lock(engine);
	LIST_INSERT_HEAD(&engine->memories, memory, link);
	mori_io_unlock(engine);
	return 0;
}

static int add_memory(struct mori_io_engine *engine, void *start, size_t size, int device,
		      struct mori_io_memory **out)
{
	struct mori_io_memory *memory;
	int err;

	if (!engine || !out)
		return mori_log_error(EINVAL, "memory needs an engine and a place for its handle");
	if (!size || size > PTRDIFF_MAX || size > UINTPTR_MAX - (uintptr_t)start)
		return mori_log_error(EINVAL, "memory cannot be %zu bytes long", size);
	if (device < MORI_IO_HOST || device >= MORI_IO_MAX_GPUS)
		return mori_log_error(EINVAL, "the device is %d; use a GPU's number, or -1",
				      device);
	memory = malloc(sizeof(*memory));
	if (!memory)
		return mori_log_errno(ENOMEM, "register memory");
	*memory = (struct mori_io_memory){
		.engine = engine,
		.desc = { .instance = engine->desc.instance, .size = size, .device = device },
		.start = start,
	};
	MORI_COPY_TEXT(memory->desc.engine_key, engine->desc.key);
	pthread_mutex_lock(&engine->setup);
	err = set_up(memory);
	pthread_mutex_unlock(&engine->setup);
	if (err)
		free_memory(memory);
	else
		*out = memory;
	return err;
}

int mori_io_memory_register(struct mori_io_engine *engine, void *start, size_t size, int device,
			    struct mori_io_memory **out)
{
	if (!start)
		return mori_log_error(EINVAL, "the memory to register is NULL");
	return add_memory(engine, start, size, device, out);
}

int mori_io_memory_alloc(struct mori_io_engine *engine, size_t size, int device,
			 struct mori_io_memory **out)
{
	return add_memory(engine, NULL, size, device, out);
}

void *mori_io_memory_start(const struct mori_io_memory *memory)
{
	return memory->start;
}

void mori_io_memory_describe(const struct mori_io_memory *memory, struct mori_io_memory_desc *out)
{
	*out = memory->desc;
}

void mori_io_memory_put(struct mori_io_memory *memory)
{
	if (!--memory->users && memory->closing)
		pthread_cond_broadcast(&memory->engine->changed);
}

static void begin_closing(struct mori_io_memory *memory)
{
	struct mori_io_route *route;
	struct mori_io_peer *peer;

	if (memory->closing)
		return;
	memory->closing = true;
	LIST_FOREACH(peer, &memory->engine->peers, link)
		LIST_FOREACH(route, &peer->routes, in_peer)
			if (route->local == memory)
				mori_io_route_kill(route, -ESTALE,
						   "the local memory was deregistered");
	mori_io_grants_revoke(memory);
}

static int await_closing(struct mori_io_memory *memory, int64_t deadline)
{
	struct mori_io_engine *engine = memory->engine;

	while (memory->users || !LIST_EMPTY(&memory->grants))
		if (!mori_io_await(engine, &engine->changed, deadline))
			return mori_log_error(
				EBUSY, "the memory at %p may still be accessed: %s",
				(void *)memory->start,
				memory->users ? "a copy or a registration has not ended"
					      : "a process of this node has not released it");
	return 0;
}

int mori_io_memory_deregister(struct mori_io_memory *memory)
{
	struct mori_io_engine *engine;
	int err;

	if (!memory)
		return 0;
	engine = memory->engine;
	mori_io_lock(engine);
	begin_closing(memory);
	err = await_closing(memory, mori_now() + engine->timeout);
	if (!err)
		LIST_REMOVE(memory, link);
	mori_io_unlock(engine);
	if (err)
		mori_io_memory_deregister_mrs(memory);
	else
		free_memory(memory);
	return err;
}

int mori_io_memories_close(struct mori_io_engine *engine)
{
	int64_t deadline = mori_now() + engine->timeout;
	struct mori_io_memory *memory;
	int err = 0;

	LIST_FOREACH(memory, &engine->memories, link)
		begin_closing(memory);
	for (memory = LIST_FIRST(&engine->memories); memory && !err;
	     memory = LIST_NEXT(memory, link))
		err = await_closing(memory, deadline);
	return err;
}

void mori_io_memories_free(struct mori_io_engine *engine)
{
	LIST_FOREACH_SAFE(memory, &engine->memories, link)
		free_memory(memory);
	for (int i = 0; i < MORI_IO_MAX_GPUS; i++) {
		if (!engine->gpus[i])
			continue;
		for (int r = 0; r < MORI_IO_MAX_RAILS; r++)
			mori_net_mr_set_deregister(&engine->gpus[i]->scratch_mrs[r]);
		mori_gpu_free(engine->gpus[i]->gpu, MORI_GPU_MEMORY_DEVICE,
			      engine->gpus[i]->scratch);
		mori_io_copier_destroy(engine->gpus[i]->copier);
		mori_gpu_close(engine->gpus[i]->gpu);
		free(engine->gpus[i]);
	}
}
