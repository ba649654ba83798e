"""Counting the slots that name each local expert, in arrays that are given by their addresses."""

import ctypes
import functools
import os
from typing import Protocol

import torch

from mori import _abi, _world
from mori._library import Error, check, integer, lib, unsigned
from mori.shmem import api as shmem

_LEAST_HEAP_BYTES = 1 << 20


class _Config(Protocol):
    rank: int
    num_experts_per_rank: int
    num_experts_per_token: int
    block_num: int
    warp_num_per_block: int


@functools.cache
def _world_of_one(process: int, device: int) -> _world.World:
    """It lends its device to a process without symmetric memory, and takes part in no job."""
    config = shmem._make_config(shmem.shmem_get_unique_id(), 0, 1, None, 0)
    config.heap_bytes = _LEAST_HEAP_BYTES
    world = _world.World(config)
    _world.everyone.remove(world)
    return world


def launch_local_expert_count(
    config: _Config,
    indices_ptr: int,
    total_recv_token_num_ptr: int,
    local_expert_count_ptr: int,
    block_num: int = -1,
    warp_per_block: int = -1,
    stream: int = 0,
) -> None:
    """Enqueue filling int32 [num_experts_per_rank] from int32 indices [rows, top-k].

    The number of rows is one int32 on the device. It needs no op. libmori sizes the launch.
    """
    blocks = block_num if block_num > 0 else config.block_num
    warps = warp_per_block if warp_per_block > 0 else config.warp_num_per_block
    if blocks <= 0 or warps <= 0:
        raise Error(
            f"block_num is {blocks} and warp_per_block is {warps}; "
            "expected positive block and warp settings"
        )
    args = _abi.mori_ep_count_args(
        size=ctypes.sizeof(_abi.mori_ep_count_args),
        rank=integer("rank", config.rank),
        local_experts=integer("num_experts_per_rank", config.num_experts_per_rank, 1),
        top_k=integer("num_experts_per_token", config.num_experts_per_token, 1),
        # An empty tensor has no address, and none of its rows is read.
        ids=unsigned("indices_ptr", indices_ptr) or total_recv_token_num_ptr,
        rows=unsigned("total_recv_token_num_ptr", total_recv_token_num_ptr),
        counts=unsigned("local_expert_count_ptr", local_expert_count_ptr),
    )
    world = _world.running or _world_of_one(
        os.getpid(), torch.cuda.current_device() if torch.cuda.is_available() else -1
    )
    check(lib.mori_ep_count(world.pointer, args, unsigned("stream", stream)))
