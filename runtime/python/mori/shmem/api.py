"""Starting and ending symmetric memory, allocating in it, and barriers."""

from __future__ import annotations

import ctypes
import errno
import importlib.util
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from mori import _abi, _deadline, _world
from mori._library import Error, check, integer, lib, unsigned

if TYPE_CHECKING:
    import torch

MORI_SHMEM_INIT_WITH_MPI_COMM = 0
MORI_SHMEM_INIT_WITH_UNIQUEID = 1
_UNCACHED = 3  # hipDeviceMallocUncached


def _config(device: torch.device | str | None, rank: int) -> _abi.mori_shmem_config:
    """A config for `device`, or for PyTorch's current GPU, or for the CPU if it has none."""
    config = _abi.mori_shmem_config(size=ctypes.sizeof(_abi.mori_shmem_config))
    if device == "cpu":
        config.device = _abi.MORI_DEVICE_CPU
    elif device is None and importlib.util.find_spec("torch") is None:
        kind, count = ctypes.c_int(_abi.MORI_DEVICE_AUTO), ctypes.c_int()
        check(lib.mori_device_find(kind, count))
        config.device, config.device_index = kind.value, rank % count.value
    else:
        import torch

        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        chosen = torch.device(device)
        if chosen.type == "cpu":
            config.device = _abi.MORI_DEVICE_CPU
        elif chosen.type == "cuda":
            config.device = _abi.MORI_DEVICE_HIP if torch.version.hip else _abi.MORI_DEVICE_CUDA
            index = chosen.index
            config.device_index = torch.cuda.current_device() if index is None else index
        else:
            raise ValueError(f"device is {chosen}; expected the CPU or a GPU")
    return config


def _is_running(members: object) -> bool:
    world = _world.main()
    if world is not None and world.members != members:
        raise Error("symmetric memory is running with other ranks; call shmem_finalize() first")
    return world is not None


def _finish_kernels(world: _world.World) -> None:
    if world.on_gpu and "torch" in sys.modules:
        sys.modules["torch"].cuda.synchronize(world.index)


def _read_id(unique_id: bytes) -> _abi.mori_shmem_id:
    size = ctypes.sizeof(_abi.mori_shmem_id)
    if not isinstance(unique_id, bytes | bytearray | list) or len(unique_id) != size:
        raise ValueError(f"the id is not the {size} bytes that shmem_get_unique_id() gives")
    return _abi.mori_shmem_id.from_buffer_copy(bytes(unique_id))


def _make_config(
    unique_id: bytes, rank: int, ranks: int, device: Any, per_node: int, group: Any = None
) -> _abi.mori_shmem_config:
    config = _config(device, integer("rank", rank))
    config.id = _read_id(unique_id)
    config.rank, config.ranks = rank, integer("nranks", ranks)
    config.ranks_per_node = integer("ranks_per_node", per_node)
    config.timeout_seconds = _deadline.of_group(group)
    return config


def shmem_get_unique_id() -> bytes:
    """Make an id on the machine of rank 0, to hand to every rank."""
    unique_id = _abi.mori_shmem_id()
    check(lib.mori_shmem_create_id(unique_id))
    return bytes(unique_id)


def shmem_init_attr(
    flags: int,
    rank: int,
    nranks: int,
    unique_id: bytes,
    *,
    device: torch.device | str | None = None,
    ranks_per_node: int = 0,
    replacement: bool = False,
) -> int:
    """With `replacement`, take a rank's place in a job whose other ranks call shmem_replace()."""
    if flags == MORI_SHMEM_INIT_WITH_MPI_COMM:
        raise NotImplementedError("an MPI communicator is not supported; use shmem_mpi_init()")
    if flags != MORI_SHMEM_INIT_WITH_UNIQUEID:
        raise ValueError(f"flags is {flags!r}; expected MORI_SHMEM_INIT_WITH_UNIQUEID")
    if _is_running((rank, nranks, unique_id)):
        return 0
    config = _make_config(unique_id, rank, nranks, device, ranks_per_node)
    config.replacement = integer("replacement", replacement, 0, 1)
    _world.start(config, (rank, nranks, unique_id))
    return 0


def shmem_replace(unique_id: bytes, ranks: Iterable[int], *, timeout_seconds: float = 0) -> int:
    """Let new processes take the place of `ranks`. Collective among all the other ranks.

    `unique_id` is new, and the replacements start with it. They then create the job's live ops and
    heap tensors again, in their order, and all ranks call clear_mask() on each op.
    """
    world, its_id = _world.current(), _read_id(unique_id)
    listed = [integer("a member of ranks", rank, 0, world.ranks - 1) for rank in ranks]
    _finish_kernels(world)
    world.replace(its_id, listed, timeout_seconds)
    return 0


def shmem_torch_process_group_init(
    group_name: str, *, device: torch.device | str | None = None, ranks_per_node: int = 0
) -> int:
    """Start with the ranks of the group registered under `group_name`; "default" needs none."""
    import torch.distributed as dist

    try:
        group = dist.distributed_c10d._resolve_process_group(group_name)
    except RuntimeError:
        if group_name != "default" or not dist.is_initialized():
            raise ValueError(f"no process group is registered as {group_name!r}") from None
        group = dist.group.WORLD
    members = dist.get_process_group_ranks(group)
    if _is_running(members):
        return 0
    # Rank 0 sends its failure too, or the others would wait for an id.
    sent_id: list[bytes | str | None] = [None]
    if group.rank() == 0:
        try:
            sent_id[0] = shmem_get_unique_id()
        except Error as error:
            sent_id[0] = str(error)
    dist.broadcast_object_list(sent_id, src=members[0], group=group)
    if not isinstance(sent_id[0], bytes):
        raise Error(f"rank 0 could not make an id: {sent_id[0]}")
    config = _make_config(sent_id[0], group.rank(), group.size(), device, ranks_per_node, group)
    _world.start(config, members)
    return 0


def shmem_mpi_init(*, device: torch.device | str | None = None) -> int:
    """Start with every rank of mpirun, srun or torchrun, on the GPU of the local rank."""
    if _is_running("launcher"):
        return 0
    config = _config(device, 0)
    index = config.device_index
    result = lib.mori_shmem_read_launcher(config)
    if result == -errno.ENOENT:
        raise Error("this process was not started by mpirun, srun or torchrun")
    check(result)
    if device is not None:
        config.device_index = index
    _world.start(config, "launcher")
    return 0


def shmem_finalize() -> int:
    """Close every op and free the heap. Tensors in it are left with no elements."""
    world = _world.main()
    if world is None:
        return 0
    try:
        _finish_kernels(world)
        check(lib.mori_shmem_status(world.pointer, None))
    finally:
        _world.stop()
    return 0


def shmem_mype() -> int:
    return _world.current().rank


def shmem_npes() -> int:
    return _world.current().ranks


def shmem_num_qp_per_pe() -> int:
    """Device calls accept any qp, and order as one queue does."""
    _world.current()
    return 1


def _allocate(size: int, alignment: int, world: _world.World | None = None) -> int:
    address = ctypes.c_void_p()
    size, alignment = unsigned("size", size), unsigned("alignment", alignment)
    check(lib.mori_shmem_malloc((world or _world.current()).pointer, size, alignment, address))
    return address.value or 0


def shmem_malloc_align(alignment: int, size: int) -> int:
    """The address, or 0 if the heap is full; the reason is then on stderr."""
    try:
        return _allocate(size, alignment)
    except Error as error:
        if error.errno != errno.ENOMEM:
            raise
        return 0


def shmem_malloc(size: int) -> int:
    return shmem_malloc_align(0, size)


def shmem_ext_malloc_with_flags(size: int, flags: int) -> int:
    if flags not in (0, _UNCACHED):
        raise NotImplementedError(f"flags is {flags!r}; the heap is uncached, so use 0 or 3")
    return shmem_malloc(size)


def shmem_free(ptr: int) -> None:
    check(lib.mori_shmem_free(_world.current().pointer, unsigned("ptr", ptr)))


def shmem_buffer_register(ptr: int, size: int) -> int:
    """Nothing to do: as in amd_mori, it gives peers no access. Only the heap is symmetric."""
    _world.current()
    integer("ptr", ptr, 1, 2**64 - integer("size", size, 1, 2**63))
    return 0


def shmem_buffer_deregister(ptr: int, size: int) -> int:
    return shmem_buffer_register(ptr, size)


def shmem_ptr_p2p(dest_ptr: int, my_pe: int, dest_pe: int) -> int:
    """Where `dest_pe`'s copy is mapped; 0 if it is not, or if `dest_ptr` is not in the heap."""
    world = _world.current()
    if my_pe != world.rank:
        raise ValueError(f"my_pe is {my_pe}, and this is rank {world.rank}")
    peer = integer("dest_pe", dest_pe, 0, world.ranks - 1)
    return lib.mori_shmem_peer_pointer(world.pointer, unsigned("dest_ptr", dest_ptr), peer) or 0


def shmem_barrier_all() -> None:
    """A host barrier, which waits for no stream. Raises what a finished kernel reported."""
    world = _world.current()
    check(lib.mori_shmem_host_barrier(world.pointer))
    check(lib.mori_shmem_status(world.pointer, None))


def _stream(stream: torch.cuda.Stream | int | None) -> int | None:
    world = _world.current()
    if not world.on_gpu:
        if stream:
            raise ValueError("symmetric memory is on the CPU, which takes no stream")
        return None
    if stream is None:
        from mori._tensors import stream_getter

        return stream_getter(world)(world.index)
    return unsigned("stream", getattr(stream, "cuda_stream", stream))


def shmem_barrier_on_stream(stream: torch.cuda.Stream | int | None = None) -> None:
    check(lib.mori_shmem_barrier(_world.current().pointer, _stream(stream)))


def shmem_synchronize(stream: torch.cuda.Stream | int | None = None) -> None:
    """Wait for the stream, and raise what a kernel reported: a timeout or a bad address."""
    check(lib.mori_shmem_synchronize(_world.current().pointer, _stream(stream)))


def shmem_module_init(hip_module: int) -> int:
    """Point a loaded hipModule_t or CUmodule that links the device bitcode at this heap."""
    if not _world.current().bind(unsigned("hip_module", hip_module)):
        raise ValueError("the module does not use mori's device bitcode")
    return 0
