"""A group of ranks, which needs no mori.shmem. Each op made on it gets a heap of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mori import shmem
from mori._library import Error, check, lib, unsigned
from mori._world import World
from mori.cco.cco import GDA_CONNECTION_NONE, DevCommRequirements

if TYPE_CHECKING:
    import torch

_LEAST_HEAP_BYTES = 1 << 20


class Communicator:
    """Making one, barrier() and destroy() are collective."""

    def __init__(self, world: World) -> None:
        self._world = world

    @staticmethod
    def get_unique_id() -> bytes:
        return shmem.shmem_get_unique_id()

    @classmethod
    def init(
        cls,
        nranks: int,
        rank: int,
        unique_id: bytes,
        per_rank_vmm: int = 0,
        *,
        device: torch.device | str | None = None,
        ranks_per_node: int = 0,
    ) -> Communicator:
        """`per_rank_vmm` is address space to reserve for ops, which need none reserved here."""
        unsigned("per_rank_vmm", per_rank_vmm)
        config = shmem._make_config(unique_id, rank, nranks, device, ranks_per_node)
        config.heap_bytes = _LEAST_HEAP_BYTES
        return cls(World(config))

    def _live(self) -> World:
        if not self._world.pointer:
            raise Error("the communicator was ended, by destroy() or fork()")
        return self._world

    def barrier(self) -> None:
        """A host barrier, which waits for no stream."""
        check(lib.mori_shmem_host_barrier(self._live().pointer))

    def create_dev_comm(self, requirements: DevCommRequirements | None = None) -> DevCommHandle:
        return DevCommHandle(self, requirements)

    def destroy(self) -> None:
        """Close its ops too, and free their heaps."""
        self._world.close()


class DevCommHandle:
    """It tells only `lsa_size`: how many ranks map each other's memory."""

    def __init__(self, comm: Communicator, requirements: DevCommRequirements | None = None) -> None:
        if requirements is not None and requirements.gda_connection_type != GDA_CONNECTION_NONE:
            raise NotImplementedError("kernels do not drive the NIC; use GDA_CONNECTION_NONE")
        self.lsa_size = comm._live().ranks_per_node

    def close(self) -> None:
        """It holds nothing."""
