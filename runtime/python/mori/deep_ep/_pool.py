"""Symmetric memory that received rows arrive in, and stay in for as long as their tensor lives.

Peers write at the same offset on every rank, so the ranks agree on a range that all have free.
"""

import ctypes
import gc
import math
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mori import _tensors
from mori._library import check, lib
from mori.deep_ep._streams import is_capturing
from mori.ops._handle import Handle

_ALIGNMENT = 256


class Pool:
    def __init__(self, handle: Handle, size: int) -> None:
        address = ctypes.c_void_p()
        check(lib.mori_shmem_malloc(handle.world.pointer, size, _ALIGNMENT, address))
        self.handle, self.address, self._size = handle, address.value or 0, size
        self.lent: dict[int, int] = {}  # start: end
        # Work that may still use a range whose tensor is gone.
        self._readers: list[torch.cuda.Event] = []

    def in_use(self) -> tuple[int, int]:
        """From where to where."""
        lent = self.lent.copy()
        return min(lent, default=self._size), max(lent.values(), default=0)

    def place(self, size: int, in_use: Sequence[tuple[int, int]]) -> int | None:
        """An offset for `size` bytes, given every rank's in_use(); or None."""
        if size <= min(start for start, _ in in_use):
            return 0
        end = -(-max(end for _, end in in_use) // _ALIGNMENT) * _ALIGNMENT
        return end if end + size <= self._size else None

    def note_readers(self, streams: set[torch.cuda.Stream]) -> None:
        # A capture begins with the device idle.
        if not _tensors.capturing(self.handle.world):
            self._readers += [stream.record_event() for stream in streams]

    def await_readers(self) -> None:
        while self._readers:
            self._readers.pop().wait()

    def lend(
        self,
        offset: int,
        shape: tuple[int, int],
        dtype: torch.dtype,
        user: torch.cuda.Stream | None,
    ) -> Tensor:
        # A result without rows holds its place too, as the peers' results do.
        held = (max(shape[0], 1), shape[1])
        loan = _Loan(self, offset, math.prod(held) * dtype.itemsize)
        tensor = _tensors.view(self.handle.world, self.address + offset, held, dtype, loan)
        tensor = first_rows(tensor, shape[0])
        if user is not None:
            loan.streams.add(user)
            # PyTorch ignores record_stream() on memory that it does not own. Pickling omits ours.
            vars(tensor).update(record_stream=loan.streams.add, __getstate__=dict)
        return tensor


class GraphPool(Pool):
    """The places of captured dispatches. A replay cannot ask the other ranks' hosts, so each rank
    takes the first place that no tensor holds, and graphs of any size agree.
    """

    PLACES = 2  # a loop's variable still holds one result while the next arrives

    def __init__(self, handle: Handle, place_bytes: int) -> None:
        super().__init__(handle, self.PLACES * place_bytes)
        self.place_bytes = place_bytes
        # For each place, the memory pools of the graphs that write it.
        self._writers: list[set[object]] = [set() for _ in range(self.PLACES)]
        self._streams: set[torch.cuda.Stream] = set()

    def free_place(self) -> int | None:
        free = (at for at in range(self.PLACES) if at * self.place_bytes not in self.lent)
        return next(free, None)

    def claim(self, place: int) -> bool:
        """Whether a result can stay there. Graphs may overwrite each other's results only if they
        share a memory pool.
        """
        mine, living = memory_pools(self.handle.world.device)
        self._writers[place] = self._writers[place] & living | {mine}
        return mine is not None and len(self._writers[place]) == 1

    def note_readers(self, streams: set[torch.cuda.Stream]) -> None:
        # Not events, which only their own capture can wait for.
        self._streams |= streams

    def await_readers(self) -> None:
        while self._streams:
            reader, stream = self._streams.pop(), torch.cuda.current_stream(self.handle.world.index)
            if reader != stream and is_capturing(reader):
                stream.wait_stream(reader)


def memory_pools(device: str) -> tuple[object, set[object]]:
    """In a capture: PyTorch's memory pool for this graph, or None if unknown; and all its pools."""
    if torch.cuda.get_allocator_backend() != "native":
        return None, set()
    address, segments = torch.empty(1, device=device).data_ptr(), torch.cuda.memory_snapshot()
    mine = (it for it in segments if 0 <= address - it["address"] < it["total_size"])
    pools = {it["segment_pool_id"] for it in segments}
    return next((it["segment_pool_id"] for it in mine), None), pools


def first_rows(tensor: Tensor, rows: int) -> Tensor:
    """Not a view, which could not be changed in place once an autograd.Function has returned it."""
    return tensor[:rows].detach()


class _Loan:
    def __init__(self, pool: Pool, offset: int, size: int) -> None:
        self.pool, self._offset = pool, offset
        self.streams: set[torch.cuda.Stream] = set()
        pool.lent[offset] = offset + size

    @property
    def pointer(self) -> int | None:
        return self.pool.handle.pointer

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.streams and self.pointer and not exiting():
            current = torch.cuda.current_stream(self.pool.handle.world.index)
            self.pool.note_readers(self.streams | {current})
        del self.pool.lent[self._offset]


def recall(pools: Sequence[Pool]) -> None:
    """Give the tensors that are still in `pools` memory of their own."""
    if not any(pool.lent for pool in pools):
        return
    # Only the collector knows of the slices that the caller has made.
    for tensor in [each for each in gc.get_objects() if type(each) is Tensor]:
        try:
            lease = getattr(tensor.untyped_storage(), "mori_lease", None)
        except RuntimeError:  # sparse, or a wrapper
            continue
        if lease and isinstance(lease.owner, _Loan) and lease.owner.pool in pools:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.detach().clone()
            vars(tensor).pop("record_stream", None)
