"""A group of ranks, which needs no mori.shmem. Each op or allocation gets a heap of its own."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from mori._library import Error
from mori._world import World
from mori.cco import cco
from mori.cco.cco import UniqueId, get_unique_id

if TYPE_CHECKING:
    import torch

__all__ = [
    "AllocatedMemory",
    "CCODevCommRequirements",
    "CCOResource",
    "Communicator",
    "DevCommHandle",
    "ImportedWindow",
    "RegisteredWindow",
    "UniqueId",
    "communicator_of_window",
    "get_unique_id",
]
CCODevCommRequirements = cco.DevCommRequirements
_owners: weakref.WeakValueDictionary[int, Communicator] = weakref.WeakValueDictionary()


def communicator_of_window(handle: int) -> Communicator | None:
    return _owners.get(handle)


class Communicator:
    """Making one, alloc_mem(), barrier() and destroy() are collective."""

    DEFAULT_PER_RANK_VMM = 4 << 30

    def __init__(self) -> None:
        self._comm: cco.Comm | None = None
        self._resources: list[CCOResource] = []

    @staticmethod
    def get_unique_id() -> UniqueId:
        return get_unique_id()

    @classmethod
    def init(
        cls,
        nranks: int,
        rank: int,
        unique_id: bytes,
        per_rank_vmm: int = DEFAULT_PER_RANK_VMM,
        *,
        device: torch.device | str | None = None,
        ranks_per_node: int = 0,
    ) -> Communicator:
        """`per_rank_vmm` is address space to reserve for ops, which need none reserved here."""
        made = cls()
        made._comm = cco.comm_create(
            unique_id, nranks, rank, per_rank_vmm, device=device, ranks_per_node=ranks_per_node
        )
        return made

    @property
    def _raw(self) -> cco.Comm:
        if self._comm is None:
            raise Error("the communicator has no ranks; make it with Communicator.init()")
        return self._comm

    def _live(self) -> World:
        return self._raw._live()

    @property
    def is_valid(self) -> bool:
        return bool(self._comm and self._comm.ptr)

    @property
    def rank(self) -> int:
        return self._live().rank

    @property
    def nranks(self) -> int:
        return self._live().ranks

    @property
    def ptr(self) -> int:
        """Its struct mori_shmem."""
        return self._live().pointer.value or 0

    def barrier(self) -> None:
        """A host barrier, which waits for no stream."""
        cco.barrier_all(self._raw)

    def alloc_mem(self, size: int) -> AllocatedMemory:
        return AllocatedMemory(self, size)

    def register_window(self, ptr: int, size: int) -> RegisteredWindow:
        return RegisteredWindow(self, ptr, size)

    def register_external_window(self, ext_ptr: int, size: int) -> ImportedWindow:
        return ImportedWindow(self, ext_ptr, size)

    def create_dev_comm(self, requirements: cco.DevCommRequirements | None = None) -> DevCommHandle:
        return DevCommHandle(self, requirements)

    def close_all_resources(self) -> None:
        while self._resources:
            self._resources[-1].close()

    def destroy(self) -> None:
        """Close its ops and resources too, and free their heaps."""
        try:
            self.close_all_resources()
        finally:
            if self._comm is not None:
                cco.comm_destroy(self._comm)

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # destroy() would wait for ranks that are waiting for this one, and hide the traceback.
        if kind is None:
            self.destroy()

    def __repr__(self) -> str:
        where = f"rank {self.rank} of {self.nranks}" if self.is_valid else "ended"
        return f"<Communicator: {where}>"


class CCOResource(ABC):
    """What a communicator closes when it ends."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        comm._resources.append(self)

    @abstractmethod
    def _deallocate(self) -> None: ...

    @property
    def is_valid(self) -> bool:
        return self._comm.is_valid and self in self._comm._resources

    def _check_valid(self) -> None:
        if not self.is_valid:
            raise Error(f"the {type(self).__name__} was closed")

    def close(self) -> None:
        if self in self._comm._resources:
            self._comm._resources.remove(self)
            if self._comm.is_valid:
                self._deallocate()


class AllocatedMemory(CCOResource):
    def __init__(self, comm: Communicator, size: int) -> None:
        self._ptr, self.size = cco.mem_alloc(comm._raw, size), size
        super().__init__(comm)

    def _deallocate(self) -> None:
        cco.mem_free(self._comm._raw, self._ptr)

    @property
    def ptr(self) -> int:
        self._check_valid()
        return self._ptr


class RegisteredWindow(CCOResource):
    def __init__(self, comm: Communicator, ptr: int, size: int) -> None:
        self._handle = cco.window_register_ptr(comm._raw, ptr, size)
        self.local_ptr, self.size = ptr, size
        _owners[self._handle] = comm
        super().__init__(comm)

    def _deallocate(self) -> None:
        del _owners[self._handle]
        cco.window_deregister(self._comm._raw, self._handle)

    @property
    def handle(self) -> int:
        self._check_valid()
        return self._handle


class ImportedWindow(RegisteredWindow):
    """Making one raises: memory outside a heap cannot be made symmetric."""

    def __init__(self, comm: Communicator, ext_ptr: int, size: int) -> None:
        self.ext_ptr = ext_ptr
        super().__init__(comm, cco.mem_import(comm._raw, ext_ptr, size), size)


class DevCommHandle(CCOResource):
    """Where a rank stands: `lsa_size` ranks map each other's memory."""

    def __init__(
        self, comm: Communicator, requirements: cco.DevCommRequirements | None = None
    ) -> None:
        made = cco.dev_comm_create(comm._raw, requirements or cco.DevCommRequirements())
        self._dev_comm, self.rank, self.world_size = made, made.rank, made.world_size
        self.lsa_rank, self.lsa_size = made.lsa_rank, made.lsa_size
        super().__init__(comm)

    def _deallocate(self) -> None:
        cco.dev_comm_destroy(self._comm._raw, self._dev_comm)

    @property
    def ptr(self) -> int:
        return self._dev_comm.ptr

    @property
    def flat_base(self) -> int:
        return self._dev_comm.flat_base

    @property
    def per_rank_size(self) -> int:
        return self._dev_comm.per_rank_size

    def __repr__(self) -> str:
        return f"<DevCommHandle: {self._dev_comm}>"
