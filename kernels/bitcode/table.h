/*
 * The functions of the device bitcode. Each row is X(result, name, parameters, body), and its
 * symbol is mori_shmem_ and the name. device.c defines them, and list.h gives Python their
 * prototypes.
 *
 * Addresses are 64-bit integers. A qp is accepted and not used, and a call with no result gives 0.
 */
#ifndef MORI_KERNELS_BITCODE_TABLE_H
#define MORI_KERNELS_BITCODE_TABLE_H

/* clang-format off */

#define MORI_ORDERING_ROWS(X, name, body) \
	X(int32, name##_thread, (void), body) \
	X(int32, name##_thread_pe, (int32 pe), body) \
	X(int32, name##_thread_pe_qp, (int32 pe, int32 qp), body)

#define MORI_MOVE_ROWS(X, put, get, S, scope, unit) \
	X(int32, put##_nbi_##S, (uint64 dest, uint64 src, uint64 count, int32 pe, int32 qp), \
	  call_put(dest, src, count * (unit), pe, scope)) \
	X(int32, get##_nbi_##S, (uint64 dest, uint64 src, uint64 count, int32 pe, int32 qp), \
	  call_get(dest, src, count * (unit), pe, scope)) \
	X(int32, get##_##S, (uint64 dest, uint64 src, uint64 count, int32 pe, int32 qp), \
	  call_get(dest, src, count * (unit), pe, scope))

#define MORI_SCOPE_ROWS(X, S, scope) \
	MORI_MOVE_ROWS(X, putmem, getmem, S, scope, 1) \
	MORI_MOVE_ROWS(X, put_uint32, get_uint32, S, scope, 4) \
	MORI_MOVE_ROWS(X, put_uint64, get_uint64, S, scope, 8) \
	MORI_MOVE_ROWS(X, put_float, get_float, S, scope, 4) \
	MORI_MOVE_ROWS(X, put_double, get_double, S, scope, 8) \
	X(int32, putmem_nbi_signal_##S, \
	  (uint64 dest, uint64 src, uint64 count, uint64 signal, uint64 value, int32 op, int32 pe, \
	   int32 qp), \
	  call_put_signal(dest, src, count, signal, value, op, pe, scope))

#define MORI_VALUE_ROW(X, name, type) \
	X(int32, name##_p, (uint64 dest, type value, int32 pe, int32 qp), \
	  call_put_value(dest, &value, sizeof(value), pe))

#define MORI_SHORT_VALUE_ROW(X, name, type) \
	X(int32, name##_p, (uint64 dest, type value, int32 pe, int32 qp), \
	  call_put_short(dest, value, sizeof(value), pe))

#define MORI_ATOMIC_ROWS(X, type) \
	X(int32, atomic_##type##_nonfetch_thread, \
	  (uint64 dest, type value, int32 op, int32 pe, int32 qp), \
	  (call_atomic(dest, sizeof(value), op, value, 0, pe), 0)) \
	X(type, atomic_##type##_fetch_thread, \
	  (uint64 dest, type value, type compare, int32 op, int32 pe, int32 qp), \
	  call_atomic(dest, sizeof(value), op, value, compare, pe)) \
	X(int32, type##_atomic_add_thread, (uint64 dest, type value, int32 pe, int32 qp), \
	  (call_atomic(dest, sizeof(value), AMO_ADD, value, 0, pe), 0)) \
	X(type, type##_atomic_fetch_add_thread, (uint64 dest, type value, int32 pe, int32 qp), \
	  call_atomic(dest, sizeof(value), AMO_ADD, value, 0, pe))

#define MORI_WAIT_ROWS(X, type, is_signed) \
	X(int32, type##_wait_until_equals, (uint64 address, type value), \
	  (call_wait(address, sizeof(value), is_signed, MORI_EQ, value), 0)) \
	X(type, type##_wait_until_greater_than, (uint64 address, type value), \
	  call_wait(address, sizeof(value), is_signed, MORI_GT, value))

#define MORI_DEVICE_FUNCTIONS(X) \
	X(int32, my_pe, (void), bound_view().link.rank) \
	X(int32, n_pes, (void), bound_view().link.ranks) \
	X(uint64, ptr_p2p, (uint64 address, int32 my_pe, int32 dest_pe), \
	  call_pointer(address, dest_pe)) \
	X(uint64, ptr, (uint64 address, int32 dest_pe), call_pointer(address, dest_pe)) \
	X(int32, barrier_all_thread, (void), call_barrier(MORI_THREAD)) \
	X(int32, barrier_all_block, (void), call_barrier(MORI_BLOCK)) \
	MORI_ORDERING_ROWS(X, quiet, call_quiet(MORI_THREAD)) \
	MORI_ORDERING_ROWS(X, fence, call_fence()) \
	MORI_SCOPE_ROWS(X, thread, MORI_THREAD) \
	MORI_SCOPE_ROWS(X, warp, MORI_WAVE) \
	MORI_SCOPE_ROWS(X, block, MORI_BLOCK) \
	X(int32, put_size_imm_nbi_thread, \
	  (uint64 dest, uint64 value_address, uint64 count, int32 pe, int32 qp), \
	  call_put_value(dest, (const void *)value_address, count, pe)) \
	X(int32, atomic_size_nonfetch_thread, \
	  (uint64 dest, uint64 value_address, uint64 count, int32 op, int32 pe, int32 qp), \
	  (call_atomic(dest, count, op, read_value((const void *)value_address, count), 0, pe), 0)) \
	MORI_SHORT_VALUE_ROW(X, char, int8) \
	MORI_SHORT_VALUE_ROW(X, uchar, uint8) \
	MORI_SHORT_VALUE_ROW(X, short, int16) \
	MORI_SHORT_VALUE_ROW(X, ushort, uint16) \
	MORI_VALUE_ROW(X, int, int32) \
	MORI_VALUE_ROW(X, uint, uint32) \
	MORI_VALUE_ROW(X, long, int64) \
	MORI_VALUE_ROW(X, ulong, uint64) \
	MORI_VALUE_ROW(X, longlong, int64) \
	MORI_VALUE_ROW(X, ulonglong, uint64) \
	MORI_VALUE_ROW(X, int32, int32) \
	MORI_VALUE_ROW(X, int64, int64) \
	MORI_VALUE_ROW(X, uint32, uint32) \
	MORI_VALUE_ROW(X, uint64, uint64) \
	MORI_VALUE_ROW(X, float, float32) \
	MORI_VALUE_ROW(X, double, float64) \
	MORI_ATOMIC_ROWS(X, uint32) \
	MORI_ATOMIC_ROWS(X, uint64) \
	MORI_ATOMIC_ROWS(X, int64) \
	MORI_WAIT_ROWS(X, int32, true) \
	MORI_WAIT_ROWS(X, int64, true) \
	MORI_WAIT_ROWS(X, uint32, false) \
	MORI_WAIT_ROWS(X, uint64, false)

/* X(name, value): the values of an op. */
#define MORI_DEVICE_OPS(X) \
	X(AMO_INC, 2) X(AMO_SET, 3) X(AMO_ADD, 4) X(AMO_AND, 5) X(AMO_OR, 6) X(AMO_XOR, 7) \
	X(SIGNAL_SET, 9) X(SIGNAL_ADD, 10) X(AMO_FETCH, 12) X(AMO_FETCH_INC, 13) \
	X(AMO_FETCH_ADD, 14) X(AMO_FETCH_AND, 15) X(AMO_FETCH_OR, 16) X(AMO_FETCH_XOR, 17) \
	X(AMO_SWAP, 18) X(AMO_COMPARE_SWAP, 19)

/* clang-format on */

#endif
