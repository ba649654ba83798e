"""Kernels that CI compiles for each GPU, and that on_gpu.py runs."""

import triton
import triton.language as tl
from mori.ir import triton as shmem


@triton.jit
def write_to_next(buffer, BLOCK: tl.constexpr):
    me = shmem.my_pe()
    remote = shmem.ptr_p2p(buffer.to(tl.uint64, bitcast=True), me, (me + 1) % shmem.n_pes())
    at = tl.arange(0, BLOCK)
    tl.store(remote.to(tl.pointer_type(tl.float32), bitcast=True) + at, at + 1000.0 * me)


@triton.jit
def all_reduce_by_loads(data, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    shmem.barrier_all_block()
    for peer in range(shmem.n_pes()):
        total += tl.load(shmem.ptr(data, peer).to(tl.pointer_type(tl.float32), bitcast=True) + at)
    shmem.barrier_all_thread()
    tl.store(out + at, total)


@triton.jit
def all_reduce_by_puts(data, inbox, signal, out, BLOCK: tl.constexpr):
    me, ranks = shmem.my_pe(), shmem.n_pes()
    at = tl.arange(0, BLOCK)
    for peer in range(ranks):
        shmem.putmem_nbi_signal_block(
            inbox + me * BLOCK, data, BLOCK * 4, signal, 1, shmem.SIGNAL_ADD, peer, 0
        )
    shmem.quiet_thread()
    shmem.uint64_wait_until_equals(signal, ranks)
    total = tl.zeros([BLOCK], tl.float32)
    for peer in range(ranks):
        total += tl.load(inbox + peer * BLOCK + at)
    tl.store(out + at, total)


@triton.jit
def move(rows, peer, BLOCK: tl.constexpr):
    """Row 0 goes to the peer's rows 1 to 3, and the peer's comes to rows 4 to 6."""
    shmem.put_float_nbi_block(rows + BLOCK, rows, BLOCK, peer, 0)
    shmem.put_uint64_nbi_warp(rows + 2 * BLOCK, rows, BLOCK // 2, peer, 1)
    at = tl.arange(0, BLOCK)
    shmem.putmem_nbi_thread(rows + 3 * BLOCK + at, rows + at, 4, peer, 0)
    shmem.get_double_block(rows + 4 * BLOCK, rows, BLOCK // 2, peer, 0)
    shmem.getmem_nbi_warp(rows + 5 * BLOCK, rows, BLOCK * 4, peer, 0)
    shmem.get_uint32_thread(rows + 6 * BLOCK + at, rows + at, 1, peer, 0)
    shmem.fence_thread_pe_qp(peer, 0)
    shmem.barrier_all_block()


@triton.jit
def words(wide, narrow, out, peer, THREADS: tl.constexpr):
    """A block of as many elements as threads makes one call for each."""
    at = tl.arange(0, THREADS)
    tl.store(out + at, shmem.uint64_atomic_fetch_add_thread(wide + at * 0, 1, peer, 0))
    shmem.uint32_atomic_add_thread(narrow + at * 0, 3, peer, 0)
    shmem.atomic_int64_nonfetch_thread(wide + 1, 1 << (at % 8), shmem.AMO_OR, peer, 0)
    shmem.atomic_uint32_fetch_thread(narrow + 1, 77, 0, shmem.AMO_COMPARE_SWAP, peer, 0)
    shmem.atomic_uint32_fetch_thread(narrow + 2, 77, 5, shmem.AMO_COMPARE_SWAP, peer, 0)
    shmem.atomic_uint64_nonfetch_thread(wide + 2 + at * 0, 9, shmem.AMO_INC, peer, 0)
    shmem.int64_p(wide + 3, -5, peer, 0)
    shmem.float_p(narrow + 3, 1.0, peer, 0)
    shmem.int32_p(narrow + 4, -7, peer, 0)
    shmem.int32_wait_until_equals(narrow + 4, -7)
    tl.store(out + THREADS, shmem.int32_wait_until_greater_than(narrow + 5, -1))
    shmem.barrier_all_block()


@triton.jit
def short_words(at, peer):
    """`at` points to 16 bytes."""
    shmem.char_p(at + 1, -2, peer, 0)
    shmem.uchar_p(at + 2, 253, peer, 0)
    shmem.short_p(at + 4, -4, peer, 0)
    shmem.ushort_p(at + 8, 0x8001, peer, 0)
    shmem.uint_p(at + 12, 0x01020304, peer, 0)
    shmem.barrier_all_block()


@triton.jit
def misuse(word, op, peer):
    shmem.atomic_uint64_nonfetch_thread(word, 1, op, peer, 0)


@triton.jit
def wait_for_nobody(word):
    shmem.uint64_wait_until_equals(word, 12345)


@triton.jit
def far_words(wide, narrow, peer):
    shmem.uint64_atomic_add_thread(wide, 1, peer, 0)
    shmem.int32_p(narrow + 1, -7, peer, 0)
    shmem.barrier_all_block()
