"""Symmetric memory that received rows arrive in, and stay in for as long as their tensor lives.

Peers write at the same offset on every rank, so the ranks agree on a range that all have free.
"""

import ctypes
import gc
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mori import _tensors
from mori._library import check, lib
from mori.ops._handle import Handle

_ALIGNMENT = 256


class Pool:
    def __init__(self, handle: Handle, size: int) -> None:
        address = ctypes.c_void_p()
        check(lib.mori_shmem_malloc(handle.world.pointer, size, _ALIGNMENT, address))
        self.handle, self.address, self._size = handle, address.value or 0, size
        self.lent: dict[int, int] = {}  # start: end
        # Work that may still use a range whose tensor is gone.
        self.readers: list[torch.cuda.Event] = []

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

    def await_readers(self) -> None:
        while self.readers:
            self.readers.pop().wait()

    def lend(
        self,
        offset: int,
        shape: tuple[int, int],
        dtype: torch.dtype,
        user: torch.cuda.Stream | None,
    ) -> Tensor:
        size = shape[0] * shape[1] * dtype.itemsize
        loan = _Loan(self, offset, size, user) if size else None
        return _tensors.view(self.handle.world, self.address + offset, shape, dtype, loan)


class _Loan:
    def __init__(self, pool: Pool, offset: int, size: int, user: torch.cuda.Stream | None) -> None:
        self.pool, self._offset, self._user = pool, offset, user
        pool.lent[offset] = offset + size

    @property
    def pointer(self) -> int | None:
        return self.pool.handle.pointer

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        world = self.pool.handle.world
        if self._user is not None and self.pointer and not exiting():
            # A capture begins with the device idle.
            if not _tensors.capturing(world):
                streams = {self._user, torch.cuda.current_stream(world.index)}
                self.pool.readers += [stream.record_event() for stream in streams]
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
