/* The calls that put work on a stream. */
#include <assert.h>

#include "runtime/base/log.h"
#include "runtime/shmem/shmem.h"

#define AMD_DIES 8
#define PROXY_PROCESSORS 4 /* left free for the proxy's copies, over TCP */
#define MAX_DEFAULT_BLOCKS 128
#define BYTES_PER_BLOCK 65536
/* The kernel counts bytes in 32 bits. */
#define REDUCE_PIECE ((size_t)1 << 30)

static_assert((int)MORI_SHMEM_COMPARE_SWAP == MORI_OP_COMPARE_SWAP && (int)MORI_SHMEM_LE == MORI_LE,
	      "the kernels take the public values");

static const char *const names[MORI_SHMEM_KERNELS] = {
	[MORI_K_PUT] = "mori_k_put",
	[MORI_K_GET] = "mori_k_get",
	[MORI_K_PUT_SIGNAL] = "mori_k_put_signal",
	[MORI_K_ATOMIC] = "mori_k_atomic",
	[MORI_K_WAIT] = "mori_k_wait",
	[MORI_K_FENCE] = "mori_k_fence",
	[MORI_K_QUIET] = "mori_k_quiet",
	[MORI_K_BARRIER] = "mori_k_barrier",
	[MORI_K_TRY_QPS] = "mori_k_try_qps",
	[MORI_K_TASKS] = "mori_k_tasks",
	[MORI_K_SERVE_PROXY] = "mori_k_serve_proxy",
	[MORI_K_ALL_REDUCE] = "mori_k_all_reduce",
	[MORI_K_NET_ALL_REDUCE] = "mori_k_net_all_reduce",
};

int mori_shmem_find_kernels(struct mori_shmem *shmem)
{
	int err = mori_gpu_module_load(shmem->gpu, &mori_shmem_program, &shmem->module);

	for (int i = 0; i < MORI_SHMEM_KERNELS && !err; i++)
		err = mori_gpu_kernel_find(shmem->gpu, shmem->module, names[i], &shmem->kernels[i]);
	return err;
}

int mori_shmem_default_blocks(const struct mori_shmem *shmem)
{
	const struct mori_gpu_info *info = mori_gpu_info(shmem->gpu);
	bool stages = shmem->network.proxy && !shmem->network.device->rdma;
	int share = (info->processors - (stages ? PROXY_PROCESSORS : 0)) / shmem->sharers;

	if (info->kind == MORI_DEVICE_CPU)
		return 1;
	/*
	 * AMD spreads each launch's blocks over its dies in turn, so ranks that share a GPU and
	 * fill it would overfill one die.
	 */
	if (info->kind == MORI_DEVICE_HIP && shmem->sharers > 1)
		share = share / 2 >= AMD_DIES ? share / 2 / AMD_DIES * AMD_DIES : share / 2;
	return MAX(1, MIN(share, MAX_DEFAULT_BLOCKS));
}

enum mori_row_format mori_row_format_of(enum mori_dtype dtype)
{
	switch (dtype) {
	case MORI_DTYPE_F32:
		return MORI_FORMAT_F32;
	case MORI_DTYPE_BF16:
		return MORI_FORMAT_BF16;
	case MORI_DTYPE_F16:
		return MORI_FORMAT_F16;
	case MORI_DTYPE_FP8_E4M3:
	case MORI_DTYPE_FP8_E4M3_FNUZ:
		return MORI_FORMAT_FP8;
	default:
		return MORI_FORMATS;
	}
}

static int launch(struct mori_shmem *shmem, enum mori_shmem_kernel kernel,
		  struct mori_shmem_launch args, void *stream)
{
	const struct mori_gpu_info *info = mori_gpu_info(shmem->gpu);
	size_t blocks =
		MIN(args.bytes / BYTES_PER_BLOCK + 1, (size_t)mori_shmem_default_blocks(shmem));
	int err = mori_shmem_status(shmem, NULL);

	if (err)
		return err;
	args.view = shmem->view;
	err = mori_gpu_launch(shmem->gpu, &shmem->kernels[kernel], blocks,
			      args.bytes ? info->max_threads : info->lanes, &args, stream);
	/* The other calls end only when their sends have. */
	return err || kernel != MORI_K_NET_ALL_REDUCE
		       ? err
		       : mori_network_end_call(shmem, shmem->timeout, stream);
}

static int check_range(const struct mori_shmem *shmem, const char *what, const void *pointer,
		       size_t bytes, size_t alignment, int peer)
{
	size_t offset = (uintptr_t)pointer - (uintptr_t)shmem->view.link.heap,
	       end = shmem->view.heap_size;

	if (peer < 0 || peer >= shmem->ranks)
		return mori_log_error(EINVAL, "there is no rank %d of %d", peer, shmem->ranks);
	if (offset < MORI_SHMEM_RESERVED || offset > end || bytes > end - offset)
		return mori_log_error(EFAULT,
				      "the %s, %zu bytes at %p, is not in the symmetric heap", what,
				      bytes, pointer);
	if (offset % alignment)
		return mori_log_error(EINVAL, "the %s at %p is not aligned to %zu bytes", what,
				      pointer, alignment);
	return mori_network_check_peer(shmem, peer);
}

static int check_copy(const struct mori_shmem *shmem, const void *remote, const void *local,
		      size_t bytes, int peer)
{
	if (bytes && !local)
		return mori_log_error(EINVAL, "the local pointer is NULL");
	return check_range(shmem, "remote range", remote, bytes, 1, peer);
}

int mori_shmem_put(struct mori_shmem *shmem, void *to, const void *from, size_t bytes, int peer,
		   void *stream)
{
	struct mori_shmem_launch args = { .to = to, .from = from, .bytes = bytes, .peer = peer };
	int err = check_copy(shmem, to, from, bytes, peer);

	return err ? err : launch(shmem, MORI_K_PUT, args, stream);
}

int mori_shmem_get(struct mori_shmem *shmem, void *to, const void *from, size_t bytes, int peer,
		   void *stream)
{
	struct mori_shmem_launch args = { .to = to, .from = from, .bytes = bytes, .peer = peer };
	int err = check_copy(shmem, from, to, bytes, peer);

	return err ? err : launch(shmem, MORI_K_GET, args, stream);
}

int mori_shmem_put_signal(struct mori_shmem *shmem, void *to, const void *from, size_t bytes,
			  uint64_t *signal, enum mori_shmem_op op, uint64_t value, int peer,
			  void *stream)
{
	struct mori_shmem_launch args = { .to = to,
					  .from = from,
					  .word = signal,
					  .bytes = bytes,
					  .value = value,
					  .peer = peer,
					  .how = op };
	int err = check_copy(shmem, to, from, bytes, peer);

	if (!err)
		err = check_range(shmem, "signal", signal, sizeof(*signal), sizeof(*signal), peer);
	if (!err && op != MORI_SHMEM_SET && op != MORI_SHMEM_ADD)
		err = mori_log_error(
			EINVAL, "a signal's op is MORI_SHMEM_SET or MORI_SHMEM_ADD, not %d", op);
	/* The kernel that signals is a single block. */
	if (!err && bytes >= BYTES_PER_BLOCK) {
		err = launch(shmem, MORI_K_PUT, args, stream);
		args.bytes = 0;
	}
	return err ? err : launch(shmem, MORI_K_PUT_SIGNAL, args, stream);
}

int mori_shmem_atomic(struct mori_shmem *shmem, uint64_t *word, enum mori_shmem_op op,
		      uint64_t value, uint64_t expected, uint64_t *old, int peer, void *stream)
{
	struct mori_shmem_launch args = { .word = word,
					  .result = old,
					  .value = value,
					  .expected = expected,
					  .peer = peer,
					  .how = op };
	int err = check_range(shmem, "word", word, sizeof(*word), sizeof(*word), peer);

	if (!err && (unsigned)op > MORI_SHMEM_COMPARE_SWAP)
		err = mori_log_error(EINVAL, "%d is not an enum mori_shmem_op", op);
	if (!err && (uintptr_t)old % sizeof(*old))
		err = mori_log_error(EINVAL,
				     "the place for the old value is not aligned to 8 bytes");
	return err ? err : launch(shmem, MORI_K_ATOMIC, args, stream);
}

int mori_shmem_wait(struct mori_shmem *shmem, uint64_t *word, enum mori_shmem_compare compare,
		    uint64_t value, void *stream)
{
	struct mori_shmem_launch args = { .word = word, .value = value, .how = compare };
	int err = check_range(shmem, "word", word, sizeof(*word), sizeof(*word), shmem->rank);

	if (!err && (unsigned)compare > MORI_SHMEM_LE)
		err = mori_log_error(EINVAL, "%d is not an enum mori_shmem_compare", compare);
	return err ? err : launch(shmem, MORI_K_WAIT, args, stream);
}

int mori_shmem_fence(struct mori_shmem *shmem, void *stream)
{
	return launch(shmem, MORI_K_FENCE, (struct mori_shmem_launch){ 0 }, stream);
}

int mori_shmem_quiet(struct mori_shmem *shmem, void *stream)
{
	return launch(shmem, MORI_K_QUIET, (struct mori_shmem_launch){ 0 }, stream);
}

int mori_shmem_barrier(struct mori_shmem *shmem, void *stream)
{
	return launch(shmem, MORI_K_BARRIER, (struct mori_shmem_launch){ 0 }, stream);
}

/* Never 0. */
static uint32_t digest(const struct mori_shmem *shmem, const struct mori_shmem_launch *args)
{
	const char *heap = shmem->view.link.heap;
	const uint64_t parts[] = { args->to - heap, args->from - heap, args->bytes, args->how };

	return mori_hash(parts, sizeof(parts)) >> 32 | 1;
}

/* Across nodes, each rank's slice must fit its scratch memory. */
static size_t reduce_piece(const struct mori_link *link)
{
	if (!link->port)
		return REDUCE_PIECE;
	return (size_t)MORI_REDUCE_ROOM(link->ranks / link->node_ranks) / 2 * link->node_ranks;
}

int mori_shmem_all_reduce(struct mori_shmem *shmem, void *out, const void *in, size_t count,
			  enum mori_dtype dtype, void *stream)
{
	size_t element = mori_dtype_bytes(dtype, 1),
	       bytes = MIN(count, shmem->view.heap_size) * element, done = 0;
	uintptr_t apart = MAX((uintptr_t)out, (uintptr_t)in) - MIN((uintptr_t)out, (uintptr_t)in);
	int err;

	if (mori_row_format_of(dtype) >= MORI_FORMAT_FP8)
		return mori_log_error(EINVAL, "all-reduce adds f32, bf16 or fp16, not %s",
				      mori_dtype_name(dtype));
	err = check_range(shmem, "input", in, bytes, element, shmem->rank);
	if (!err)
		err = check_range(shmem, "output", out, bytes, element, shmem->rank);
	if (!err && apart && apart < bytes)
		err = mori_log_error(EINVAL,
				     "all-reduce's input and output overlap, and are not the same");
	while (!err) {
		struct mori_shmem_launch args = { .to = (char *)out + done,
						  .from = (const char *)in + done,
						  .bytes = MIN(bytes - done,
							       reduce_piece(&shmem->view.link)),
						  .how = mori_row_format_of(dtype) };

		args.value = digest(shmem, &args);
		err = launch(shmem,
			     shmem->view.link.port ? MORI_K_NET_ALL_REDUCE : MORI_K_ALL_REDUCE,
			     args, stream);
		done += args.bytes;
		if (done == bytes)
			break;
	}
	return err;
}
