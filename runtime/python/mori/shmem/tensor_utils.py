"""Tensors in the symmetric heap."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from mori import _world
from mori._library import integer, unsigned
from mori.shmem.api import _allocate, _finish_kernels, shmem_free, shmem_ptr_p2p

if TYPE_CHECKING:
    import torch


class MoriShmemBuffer:
    """`nbytes` of GPU memory, as bytes for whatever reads the CUDA array interface."""

    def __init__(self, ptr: int, nbytes: int, dtype: torch.dtype) -> None:
        self.ptr, self.nbytes, self.dtype = unsigned("ptr", ptr), unsigned("nbytes", nbytes), dtype

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return dict(version=3, typestr="|u1", shape=(self.nbytes,), data=(self.ptr, False))


def mori_shmem_create_tensor(shape: Sequence[int] | int, dtype: torch.dtype) -> torch.Tensor:
    """Like torch.empty(), in the heap. It lasts until mori_shmem_free_tensor()."""
    from mori._tensors import view

    sizes = [
        unsigned("a dimension", n) for n in (shape if isinstance(shape, Iterable) else [shape])
    ]
    size = math.prod(sizes) * dtype.itemsize
    tensor = view(_world.current(), _allocate(size, 0) if size else 0, sizes, dtype)
    tensor.__symm_tensor__ = True  # as amd_mori marks them
    return tensor


def mori_shmem_free_tensor(tensor: torch.Tensor) -> None:
    """It first waits for this rank's kernels, which may still use the tensor."""
    if tensor.numel():
        _finish_kernels(_world.current())
        shmem_free(tensor.data_ptr())


def symm_mori_shmem_tensor(tensor: torch.Tensor, peer: int) -> torch.Tensor:
    """`peer`'s copy of a contiguous tensor in the heap, for use on this rank's device."""
    from mori._tensors import view

    world = _world.current()
    if not tensor.is_contiguous():
        raise ValueError("the tensor is not contiguous")
    address = shmem_ptr_p2p(tensor.data_ptr(), world.rank, peer)
    if tensor.numel() and not address:
        raise ValueError(f"the tensor is not in the heap, or rank {peer}'s heap is not mapped here")
    return tensor if peer == world.rank else view(world, address, tensor.shape, tensor.dtype)


def mori_shmem_create_tensor_list_intra_node(
    shape: Sequence[int] | int, dtype: torch.dtype, num_ranks: int
) -> list[torch.Tensor]:
    """A new tensor's copies on the `num_ranks` ranks of this node."""
    world = _world.current()
    first = world.rank - world.rank % integer("num_ranks", num_ranks, 1, world.ranks)
    tensor = mori_shmem_create_tensor(shape, dtype)
    return [symm_mori_shmem_tensor(tensor, first + peer) for peer in range(num_ranks)]
