"""A communicator's calls as plain functions. communicator.py has the same as objects."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

from mori._absent import why_absent
from mori._library import Error, check, integer, lib, unsigned
from mori._world import World
from mori.shmem import api

if TYPE_CHECKING:
    import torch

GDA_CONNECTION_NONE, GDA_CONNECTION_FULL, GDA_CONNECTION_CROSSNODE, GDA_CONNECTION_RAIL = range(4)
# It has room for what libmori keeps in a heap.
_LEAST_HEAP_BYTES = 1 << 20
_window_handles = itertools.count(1)


class UniqueId(bytes):
    """What rank 0 makes, and hands to every rank."""

    @classmethod
    def create(cls) -> UniqueId:
        return cls(api.shmem_get_unique_id())

    @classmethod
    def frombytes(cls, data: bytes | bytearray | memoryview) -> UniqueId:
        return cls(api._read_id(bytes(data)))

    @classmethod
    def from_bytes(cls, b: bytes | bytearray | memoryview) -> UniqueId:
        return cls.frombytes(b)

    def tobytes(self) -> bytes:
        return bytes(self)

    @property
    def ptr(self) -> UniqueId:
        return self


@dataclass(slots=True)
class DevCommRequirements:
    """The counts size what only device calls use, so they change nothing."""

    gda_connection_type: int = GDA_CONNECTION_NONE
    gda_context_count: int = 4
    gda_signal_count: int = 16
    gda_counter_count: int = 16
    gda_queue_depth: int = 0
    gda_traffic_class: int = -1
    lsa_barrier_count: int = 0
    rail_gda_barrier_count: int = 0
    sdma_queue_count: int = 0
    barrier_count: int = 0


@dataclass(eq=False)
class _Allocation:
    """It has a heap of its own, which lasts for as long as `pointer` does."""

    pointer: int | None
    size: int
    number: int = 0

    def release(self) -> None:
        self.pointer = None


@dataclass(eq=False)
class Comm:
    _world: World
    _allocations: dict[int, _Allocation] = field(default_factory=dict)
    _windows: set[int] = field(default_factory=set)

    def _live(self) -> World:
        if not self._world.pointer:
            raise Error("the communicator was ended, by destroy() or fork()")
        return self._world

    @property
    def ptr(self) -> int:
        return self._world.pointer.value or 0


def _for_device_calls(name: str) -> NoReturn:
    raise NotImplementedError(why_absent(f"a device communicator's {name}", "CCO's device calls"))


@dataclass(frozen=True)
class DevComm:
    """Where a rank stands. An LSA team is the ranks that map each other's memory."""

    rank: int
    world_size: int
    lsa_size: int
    lsa_rank: int
    my_node_start: int
    gda_conn_type: int = GDA_CONNECTION_NONE

    @property
    def ptr(self) -> int:
        _for_device_calls("ptr")

    @property
    def host_ptr(self) -> int:
        _for_device_calls("host_ptr")

    @property
    def flat_base(self) -> int:
        _for_device_calls("flat_base")

    @property
    def per_rank_size(self) -> int:
        _for_device_calls("per_rank_size")


def get_unique_id() -> UniqueId:
    return UniqueId.create()


def comm_create(
    uid: bytes,
    n_ranks: int,
    rank: int,
    per_rank_vmm_size: int,
    *,
    device: torch.device | str | None = None,
    ranks_per_node: int = 0,
) -> Comm:
    """Collective. `per_rank_vmm_size` is address space to reserve, and none is needed."""
    unsigned("per_rank_vmm", per_rank_vmm_size)
    config = api._make_config(uid, rank, n_ranks, device, ranks_per_node)
    config.heap_bytes = _LEAST_HEAP_BYTES
    return Comm(World(config))


def comm_destroy(comm: Comm) -> None:
    """Collective. It closes the ops too, and frees all memory."""
    comm._world.close()


def barrier_all(comm: Comm) -> None:
    """A host barrier, which waits for no stream."""
    check(lib.mori_shmem_host_barrier(comm._live().pointer))


def mem_alloc(comm: Comm, size: int) -> int:
    """Collective, with one size on all ranks."""
    world = comm._live().annex(integer("size", size, 1, 2**62) + _LEAST_HEAP_BYTES)
    address = api._allocate(size, 0, world)
    comm._allocations[address] = allocation = _Allocation(address, size)
    world.dependants.add(allocation)
    return address


def mem_free(comm: Comm, ptr: int) -> None:
    """The memory goes back at the next allocation or op, once every rank has freed it."""
    comm._live()
    if ptr not in comm._allocations:
        raise ValueError(f"ptr is {ptr:#x}; expected what mem_alloc() gave")
    api._finish_kernels(comm._world)
    comm._allocations.pop(ptr).release()


def window_register_ptr(comm: Comm, ptr: int, size: int) -> int:
    """Accepts a range of an allocation, which peers reach already."""
    comm._live()
    end = ptr + integer("size", size, 1, 2**62)
    if not any(at <= ptr and end <= at + each.size for at, each in comm._allocations.items()):
        raise ValueError(f"the {size} bytes at {ptr:#x} are not within what mem_alloc() gave")
    handle = next(_window_handles)
    comm._windows.add(handle)
    return handle


def window_register(comm: Comm, size: int) -> tuple[int, int]:
    """A window over new memory: its handle and its address."""
    ptr = mem_alloc(comm, size)
    return window_register_ptr(comm, ptr, size), ptr


def window_deregister(comm: Comm, win: int) -> None:
    if win not in comm._windows:
        raise ValueError(f"win is {win!r}; expected a window of this communicator")
    comm._windows.remove(win)


def mem_import(comm: Comm, external_ptr: int, size: int) -> int:
    raise NotImplementedError(why_absent("importing memory", "symmetric memory outside a heap"))


def window_register_external(comm: Comm, external_ptr: int, size: int) -> tuple[int, int]:
    ptr = mem_import(comm, external_ptr, size)
    return window_register_ptr(comm, ptr, size), ptr


def dev_comm_create(comm: Comm, reqs: DevCommRequirements) -> DevComm:
    if reqs.gda_connection_type != GDA_CONNECTION_NONE:
        raise NotImplementedError("CCO's device calls are absent; use GDA_CONNECTION_NONE")
    world = comm._live()
    local = world.rank % world.ranks_per_node
    return DevComm(world.rank, world.ranks, world.ranks_per_node, local, world.rank - local)


def dev_comm_destroy(comm: Comm, dev_comm: DevComm) -> None:
    """It holds nothing."""
