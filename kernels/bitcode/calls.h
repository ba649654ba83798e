/* The bodies of table.h's rows: kernels/shmem.h's calls, for kernels that get no view. */
#ifndef MORI_KERNELS_BITCODE_CALLS_H
#define MORI_KERNELS_BITCODE_CALLS_H

#include "kernels/bitcode/atomics.h"
#include "kernels/bitcode/table.h"

#define OP_VALUE(name, value) name = (value),
enum {
	MORI_DEVICE_OPS(OP_VALUE)
};

/* Other compilers launch blocks of more than one dimension. */
MORI_INLINE struct mori_thread this_thread(void)
{
#ifdef __AMDGCN__
	unsigned width = __builtin_amdgcn_workgroup_size_x();
	unsigned height = __builtin_amdgcn_workgroup_size_y();
	unsigned depth = __builtin_amdgcn_workgroup_size_z();
	unsigned x = __builtin_amdgcn_workitem_id_x(), y = __builtin_amdgcn_workitem_id_y();
	unsigned z = __builtin_amdgcn_workitem_id_z();
#else
	unsigned width = __nvvm_read_ptx_sreg_ntid_x(), height = __nvvm_read_ptx_sreg_ntid_y();
	unsigned depth = __nvvm_read_ptx_sreg_ntid_z();
	unsigned x = __nvvm_read_ptx_sreg_tid_x(), y = __nvvm_read_ptx_sreg_tid_y();
	unsigned z = __nvvm_read_ptx_sreg_tid_z();
#endif

	return (struct mori_thread){ x + width * (y + height * z), width * height * depth, 0, 1 };
}

#define BARE(...) __VA_ARGS__

/*
 * Defines call_NAME(), whose body follows and has a `view`. On one node it is inlined without the
 * network's code. A copy of that in every call would take a user's compiler minutes, so across
 * nodes all share one. Its parameters are scalars, since Triton for NVIDIA cannot pass a struct.
 */
#define CALL(result, name, parameters, arguments)                                                  \
	MORI_INLINE result name##_with(const struct mori_shmem_view *view, BARE parameters);       \
	static __attribute__((noinline)) result name##_across_nodes parameters                     \
	{                                                                                          \
		struct mori_shmem_view view = bound_view();                                        \
		return name##_with(&view, BARE arguments);                                         \
	}                                                                                          \
	MORI_INLINE result call_##name parameters                                                  \
	{                                                                                          \
		struct mori_shmem_view view = bound_view();                                        \
		if (view.link.port)                                                                \
			return name##_across_nodes arguments;                                      \
		view.link.port = 0;                                                                \
		return name##_with(&view, BARE arguments);                                         \
	}                                                                                          \
	MORI_INLINE result name##_with(const struct mori_shmem_view *view, BARE parameters)

/* An invalid argument is reported like a bad address. */
MORI_INLINE int fail_argument(const struct mori_shmem_view *view, uint64_t address, uint64_t bytes,
			      int pe)
{
	mori_fail(&view->link,
		  (struct mori_fault){ MORI_FAULT_ARGUMENT, MORI_PHASE_ACCESS, view->link.rank, pe,
				       bytes, address },
		  true);
	return 0;
}

MORI_INLINE uint64_t call_pointer(uint64_t address, int pe)
{
	struct mori_shmem_view view = bound_view();

	return (uint64_t)mori_dev_peer_pointer(&view, AT(address), 1, pe);
}

CALL(int, quiet, (enum mori_scope scope), (scope))
{
	mori_dev_quiet(view);
	mori_scope_sync(scope);
	return 0;
}

MORI_INLINE int call_fence(void)
{
	struct mori_shmem_view view = bound_view();

	mori_dev_fence(&view);
	return 0;
}

/*
 * A Triton program cannot tell which thread holds which element. So a scope synchronizes before it
 * reads what its threads stored, and again before one of them may signal.
 */
CALL(int, put, (uint64_t dest, uint64_t src, uint64_t bytes, int pe, enum mori_scope scope),
     (dest, src, bytes, pe, scope))
{
	mori_scope_sync(scope);
	mori_dev_put(view, AT(dest), AT(src), bytes, pe, scope, this_thread());
	if (scope != MORI_THREAD)
		mori_wave_release();
	mori_scope_sync(scope);
	return 0;
}

CALL(int, get, (uint64_t dest, uint64_t src, uint64_t bytes, int pe, enum mori_scope scope),
     (dest, src, bytes, pe, scope))
{
	mori_scope_sync(scope);
	mori_dev_get(view, AT(dest), AT(src), bytes, pe, scope, this_thread());
	return 0;
}

CALL(int, put_signal,
     (uint64_t dest, uint64_t src, uint64_t bytes, uint64_t signal, uint64_t value, int op, int pe,
      enum mori_scope scope),
     (dest, src, bytes, signal, value, op, pe, scope))
{
	bool add = op == SIGNAL_ADD || op == AMO_ADD;

	if ((!add && op != SIGNAL_SET && op != AMO_SET) || signal % sizeof(value))
		return fail_argument(view, signal, sizeof(value), pe);
	mori_scope_sync(scope);
	mori_dev_put_signal(view, AT(dest), AT(src), bytes, AT(signal),
			    add ? MORI_OP_ADD : MORI_OP_SET, value, pe, scope, this_thread());
	return 0;
}

MORI_INLINE uint64_t read_value(const void *value, uint64_t bytes)
{
	uint32_t narrow = 0;
	uint64_t wide = 0;

	if (bytes == 4)
		__builtin_memcpy(&narrow, value, 4);
	else if (bytes == 8)
		__builtin_memcpy(&wide, value, 8);
	return narrow | wide;
}

/* -1 for an unknown op. */
MORI_INLINE int our_op(int op)
{
	switch (op) {
	case AMO_FETCH:
		return MORI_OP_FETCH;
	case AMO_SET:
	case AMO_SWAP:
	case SIGNAL_SET:
		return MORI_OP_SET;
	case AMO_INC:
	case AMO_FETCH_INC:
	case AMO_ADD:
	case AMO_FETCH_ADD:
	case SIGNAL_ADD:
		return MORI_OP_ADD;
	case AMO_AND:
	case AMO_FETCH_AND:
		return MORI_OP_AND;
	case AMO_OR:
	case AMO_FETCH_OR:
		return MORI_OP_OR;
	case AMO_XOR:
	case AMO_FETCH_XOR:
		return MORI_OP_XOR;
	case AMO_COMPARE_SWAP:
		return MORI_OP_COMPARE_SWAP;
	default:
		return -1;
	}
}

/* 1 or 2 bytes can only be put, to a remote peer. */
CALL(uint64_t, change,
     (uint64_t dest, uint64_t bytes, int op, uint64_t value, uint64_t compare, int pe, int is_put),
     (dest, bytes, op, value, compare, pe, is_put))
{
	if (our_op(op) < 0 || (bytes != 4 && bytes != 8 && !is_put) || dest % bytes)
		return fail_argument(view, dest, bytes, pe);
	if (op == AMO_INC || op == AMO_FETCH_INC)
		value = 1;
	return sized_atomic(view, dest, bytes, our_op(op), value, compare, pe, is_put);
}

MORI_INLINE uint64_t call_atomic(uint64_t dest, uint64_t bytes, int op, uint64_t value,
				 uint64_t compare, int pe)
{
	return call_change(dest, bytes, op, value, compare, pe, false);
}

MORI_INLINE int call_put_bytes(uint64_t dest, uint64_t source, uint64_t bytes, int pe)
{
	struct mori_shmem_view view = bound_view();
	const uint8_t *value = (const uint8_t *)source;
	MORI_GLOBAL char *mapped;

	if (mori_dev_is_remote(&view, AT(dest), bytes, pe)) {
		for (uint64_t i = 0; i < bytes; i++)
			change_across_nodes(dest + i, 1, AMO_SET, value[i], 0, pe, true);
		return 0;
	}
	mapped = mori_dev_reach(&view, AT(dest), bytes, pe);
	for (uint64_t i = 0; mapped && i < bytes; i++)
		mapped[i] = value[i];
	return 0;
}

/* A value of 1 or 2 @bytes, stored whole. */
MORI_INLINE int call_put_short(uint64_t dest, uint32_t value, uint64_t bytes, int pe)
{
	struct mori_shmem_view view = bound_view();
	MORI_GLOBAL void *mapped;

	if (dest % bytes)
		return fail_argument(&view, dest, bytes, pe);
	if (mori_dev_is_remote(&view, AT(dest), bytes, pe)) {
		change_across_nodes(dest, bytes, AMO_SET, value, 0, pe, true);
		return 0;
	}
	mapped = mori_dev_reach(&view, AT(dest), bytes, pe);
	if (mapped && bytes == 1)
		*(MORI_GLOBAL volatile uint8_t *)mapped = value;
	else if (mapped)
		*(MORI_GLOBAL volatile uint16_t *)mapped = value;
	return 0;
}

/* An aligned word is stored whole, so that a peer may wait on it. */
MORI_INLINE int call_put_value(uint64_t dest, const void *value, uint64_t bytes, int pe)
{
	if ((bytes != 4 && bytes != 8) || dest % bytes)
		return call_put_bytes(dest, (uint64_t)value, bytes, pe);
	call_change(dest, bytes, AMO_SET, read_value(value, bytes), 0, pe, true);
	return 0;
}

/* mori_dev_wait() for every width and sign. Returns the last value that it read. */
MORI_INLINE uint64_t call_wait(uint64_t address, uint64_t bytes, bool is_signed,
			       enum mori_compare compare, uint64_t value)
{
	struct mori_shmem_view view = bound_view();
	enum mori_wait_state state = MORI_KEEP_WAITING;
	uint64_t sign = (uint64_t)is_signed << 63, start = 0, seen = 0;

	if (address % bytes)
		return fail_argument(&view, address, bytes, view.link.rank);
	for (uint32_t polls = 1; state == MORI_KEEP_WAITING; polls++) {
		seen = bytes == 8 ? mori_flag_load(AT(address)) : mori_word_load(AT(address));
		if (bytes == 4 && is_signed)
			seen = (int64_t)(int32_t)seen;
		if (mori_compares(seen ^ sign, compare, value ^ sign)) {
			/* mori_acquire() pairs only with mori_flag_load(). */
			if (bytes == 8)
				mori_acquire();
			else
				mori_fence();
			return seen;
		}
		state = mori_backoff(&view.link, polls, &start);
	}
	mori_fail(&view.link,
		  (struct mori_fault){ MORI_FAULT_TIMEOUT, MORI_PHASE_WAIT, view.link.rank, -1,
				       value, seen },
		  false);
	return seen;
}

/* One thread signals the ranks of a team, and waits for them. */
MORI_INLINE bool team_barrier(const struct mori_shmem_view *view, enum mori_team team,
			      uint32_t epoch)
{
	const struct mori_link *link = &view->link;
	uint64_t flags = MORI_SHMEM_FLAGS(view, BARRIER), flag = mori_flag(epoch, 0);
	bool ok = true;

	mori_team_signal(link, team, flags, flag, (struct mori_thread){ 0, 1, 0, 1 });
	for (uint32_t i = 0; i < mori_team_size(link, team) && ok; i++)
		ok = mori_team_wait_one(0, link, team, i, flags, flag, MORI_PHASE_BARRIER, 0);
	return ok;
}

/* mori_dev_barrier() on the same flags, without shared memory, which the caller lays out. */
CALL(int, barrier, (enum mori_scope scope), (scope))
{
	MORI_GLOBAL struct mori_shmem_control *control = AT(view->link.heap);

	quiet_with(view, scope);
	if (mori_scope_index(scope, this_thread()) == 0) {
		uint32_t epoch = ++control->barriers;
		bool ok = team_barrier(view, MORI_OWN_NODE, epoch);

		if (view->link.port && !(ok && team_barrier(view, MORI_OWN_RAIL, epoch)))
			mori_net_spread_fault(&view->link);
	}
	mori_scope_sync(scope);
	mori_acquire();
	return 0;
}

#endif
