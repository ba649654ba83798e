"""Who owns libmori's handles. Tensors over a handle's buffers keep it alive."""

import ctypes
import errno
import itertools
import logging
import os
import sys
from collections.abc import Callable

import torch

from mori import _abi, _tensors
from mori._library import Error, check, lib
from mori._world import World

_numbers = itertools.count()


class Handle:
    pointer: int | None = None

    def __init__(self, world: World, config: _abi.mori_ep_config) -> None:
        created = ctypes.c_void_p()
        self.world, self.number = world, next(_numbers)
        self.routings: list[int] = []
        check(lib.mori_ep_create(world.pointer, config, created))
        self.pointer = created.value
        world.dependants.add(self)
        self.buffers = _abi.mori_ep_buffers(size=ctypes.sizeof(_abi.mori_ep_buffers))
        check(lib.mori_ep_get_buffers(self.pointer, self.buffers))

    def live(self) -> int:
        if self.pointer is None:
            raise Error("the op was closed, by close(), shmem_finalize() or fork()")
        return self.pointer

    def view(self, address: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        self.live()
        return _tensors.view(self.world, address, shape, dtype, self)

    def take_routing(self) -> int:
        """It lasts as long as the handle."""
        if _tensors.capturing(self.world):
            raise Error("a routing cannot be allocated in a graph capture; run the step before it")
        created = ctypes.c_void_p()
        check(lib.mori_ep_routing_create(self.live(), created))
        self.routings.append(created.value or 0)
        return self.routings[-1]

    def release(self) -> None:
        pointer, self.pointer = self.pointer, None
        if pointer is None:
            return
        if self.world.on_gpu:
            torch.cuda.synchronize(self.world.index)
        for routing in self.routings:
            lib.mori_ep_routing_destroy(routing)
        lib.mori_ep_destroy(pointer)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the driver may be gone. In a capture, freeing would spoil the graph.
        if self.pointer and not exiting() and not _tensors.capturing(self.world):
            self.release()


def handle_apart(world: World, config: _abi.mori_ep_config) -> Handle:
    """A handle in a heap of its own, which is just large enough."""
    size = ctypes.c_size_t()
    check(lib.mori_ep_heap_bytes_across(config, world.ranks, world.ranks_per_node, size))
    return Handle(world.annex(size.value), config)


def handle_anywhere(world: World, config: _abi.mori_ep_config) -> Handle:
    """In the heap; or beside it, if it has no room and nobody has chosen its size."""
    if world.inherited:
        handle = Handle(world.inherited[0], config)
        del world.inherited[0]
        return handle
    try:
        return Handle(world, config)
    except Error as error:
        # Every rank gets the same error, and they have agreed on the heap's size.
        if error.errno != errno.ENOMEM or os.environ.get("MORI_SHMEM_HEAP_SIZE"):
            raise
    logging.getLogger("mori").warning("mori: the heap is full, so the op gets one of its own")
    return handle_apart(world, config)
