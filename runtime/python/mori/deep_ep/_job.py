"""What a buffer's calls share: its ranks, its streams, and the checks of their arguments."""

import ctypes
import errno
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from mori import _abi, _tensors
from mori._library import Error, check, error_of, integer, lib, text
from mori._world import World
from mori.deep_ep._streams import Streams
from mori.shmem import api as shmem

IDS = (torch.int64, torch.int32)
FLOAT32 = (torch.float32,)
INT32 = (torch.int32,)
# For what a heap holds besides its handles, and for their alignment.
_SPARE_BYTES = 1 << 20


def ep_config(
    tokens: int, hidden: int, local_experts: int, top_k: int, **more: int
) -> _abi.mori_ep_config:
    """For rows of up to `hidden` bf16."""
    return _abi.mori_ep_config(
        size=ctypes.sizeof(_abi.mori_ep_config),
        max_tokens=tokens,
        hidden=hidden,
        local_experts=local_experts,
        top_k=top_k,
        dispatch_dtype=_abi.MORI_DTYPE_BF16,
        combine_dtype=_abi.MORI_DTYPE_BF16,
        **more,
    )


def heap_bytes(config: _abi.mori_ep_config, ranks: int, ranks_per_node: int) -> int:
    size = ctypes.c_size_t()
    check(lib.mori_ep_heap_bytes_across(config, ranks, ranks_per_node, size))
    return size.value + _SPARE_BYTES


def local_experts(experts: int, ranks: int) -> int:
    if integer("num_experts", experts, 1) % ranks:
        raise ValueError(f"there are {experts} experts; expected a multiple of the {ranks} ranks")
    return experts // ranks


class Job:
    """Its own heap holds nothing: the sizes are known only at the calls, which open annexes."""

    def __init__(
        self, rank: int, ranks: int, gather: Callable[[Any], list[Any]], device: Any, per_node: int
    ) -> None:
        # Rank 0 sends its failure too, or the others would wait for an id.
        mine: bytes | str | None = None
        try:
            mine = None if rank else shmem.shmem_get_unique_id()
        except Error as error:
            mine = str(error)
        unique_id = gather(mine)[0]
        if not isinstance(unique_id, bytes):
            raise Error(f"rank 0 could not make an id: {unique_id}")
        config = shmem._make_config(unique_id, rank, ranks, device, per_node)
        config.heap_bytes = _SPARE_BYTES
        self.world = world = World(config)
        self.streams = Streams(world)
        self.device = torch.device(world.device)
        self._index, self._on_cpu = world.index, not world.on_gpu
        self._bad_ids = ""  # the error that the end of the round will raise

    def annex(self, size: int, call: str) -> World:
        if _tensors.capturing(self.world):
            raise Error(
                f"{call} has to allocate for this size, which it cannot in a graph capture; "
                "make the same call once before it"
            )
        return self.world.annex(size)

    def check(
        self,
        name: str,
        tensor: Any,
        dtypes: Collection[torch.dtype],
        *shape: int,
        dense: bool = True,
    ) -> None:
        if not (
            isinstance(tensor, Tensor)
            and tensor.dtype in dtypes
            and tensor.shape == shape
            and tensor.get_device() == self._index
            and (tensor.is_contiguous() or not dense)
        ):
            self._refuse(name, tensor, dtypes, shape)
        if tensor.requires_grad and torch.is_grad_enabled():
            raise Error(
                f"{name} needs a gradient, and DeepEP's calls have none; call them in an "
                "autograd.Function or under torch.no_grad(), or use mori.ops, which differentiates"
            )

    def sizes(self, name: str, tensor: Any, *dimensions: str) -> torch.Size:
        if not isinstance(tensor, Tensor) or len(shape := tensor.shape) != len(dimensions):
            self._refuse(name, tensor, None, dimensions)
        return shape

    def _refuse(
        self, name: str, tensor: Any, dtypes: Collection[torch.dtype] | None, shape: Sequence[Any]
    ) -> NoReturn:
        wanted = f"[{', '.join(map(str, shape))}]"
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor of {wanted}")
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}, and the buffer is on {self.device}")
        if dtypes is not None and tensor.dtype not in dtypes:
            raise TypeError(f"{name} is {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
        if tensor.shape == (0,) and len(shape) > 1:
            wanted += ". A low-latency result is left so by the dispatch after its combine"
        if tensor.shape != tuple(shape):
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {wanted}")
        raise ValueError(f"{name} has strides {tensor.stride()}; expected a contiguous tensor")

    def finish(self, result: int, handle: int) -> None:
        # On the CPU the work is done, so its failure need not wait for the next call.
        if self._on_cpu and not result:
            result = lib.mori_ep_status(handle, None)
        # A rank that left the round here would be out of step with its peers.
        if result == -errno.ERANGE:
            self._bad_ids = text(lib.mori_last_error())
        elif result:
            check(result)

    def end_round(self) -> None:
        if self._bad_ids:
            message, self._bad_ids = self._bad_ids, ""
            raise error_of(-errno.ERANGE, message)

    def synchronize(self) -> None:
        if self.world.on_gpu:
            torch.cuda.synchronize(self._index)
