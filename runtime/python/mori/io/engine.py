"""Engines and sessions. Calls may come from any thread."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import sys
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_void_p
from typing import TYPE_CHECKING, Any

from mori import _abi, _environment
from mori._abi import MORI_IO_READ, MORI_IO_WRITE
from mori._absent import why_absent
from mori._library import Error, c_text, check, error_of, integer, lib, text, unsigned, warn_once
from mori.io._config import BackendConfig, BackendType, IOEngineConfig, backend_of, tuning_of
from mori.io._descriptors import EngineDesc, MemoryDesc, MemoryLocationType
from mori.io._failures import PeerFailureEvent, event_of
from mori.io._status import StatusCode, TransferStatus, code_of, wait_all

if TYPE_CHECKING:
    import torch

Numbers = Sequence[int]
TORCH_DEVICE_TYPE_MAP = {"cpu": MemoryLocationType.CPU, "cuda": MemoryLocationType.GPU}
_WITHOUT_A_NIC = (
    "MORI_IO_TRANSPORT=tcp runs this backend over TCP, and MORI_DISABLE_AUTO_XGMI=0 within one host"
)


class _Memory:
    """A registration, which is not withdrawn under a call that is using it."""

    def __init__(self, pointer: c_void_p, keeps: object) -> None:
        self.pointer, self.keeps, self.users = pointer, keeps, 0


def _ranges(local_offsets: Numbers, remote_offsets: Numbers, sizes: Numbers) -> array[int]:
    """An array of struct mori_io_range."""
    count = len(sizes)
    if not len(local_offsets) == len(remote_offsets) == count:
        raise ValueError(
            f"there are {len(local_offsets)} local offsets, {len(remote_offsets)} remote offsets "
            f"and {count} sizes"
        )
    ranges = array("Q", bytes(24 * count))
    for column, numbers in enumerate((local_offsets, remote_offsets, sizes)):
        ranges[column::3] = array("Q", numbers)
    return ranges


_keep_for_ever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_engines: weakref.WeakSet[IOEngine] = weakref.WeakSet()


def _disown() -> None:
    """A forked child has none of an engine's threads, so its waits would never end."""
    for engine in _engines:
        engine.pointer = None


os.register_at_fork(after_in_child=_disown)


class _WithoutBindings:
    """amd_mori's classes wrap compiled ones of the same names, whose methods are in CamelCase."""

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            ours = re.sub(r"\B(?=[A-Z])", "_", name.replace("UniqueId", "Uid")).lower()
            if not hasattr(type(self), ours):
                return object.__getattribute__(self, name)
            lack = f"the compiled class's methods, so call {ours}()"
            raise AttributeError(why_absent(f"{type(self).__name__}.{name}", lack))


class IOEngine(_WithoutBindings):
    """It lasts as long as it, or a session or status that it made, is referred to."""

    pointer: int | None = None

    def __init__(self, key: str, config: IOEngineConfig) -> None:
        _environment.warn_of_unused(_environment.UNUSED_BY_IO)
        created = c_void_p()
        settled = _abi.mori_io_config(
            key=c_text("key", key),
            host=c_text("host", config.host),
            port=integer("port", config.port, 0, 65535),
            backends=_abi.MORI_IO_NO_BACKEND,
        )
        check(lib.mori_io_engine_create(settled, created))
        self.pointer = created.value
        self._notifies = False
        self._backends: dict[BackendType, int] = {}  # libmori's bit for each
        self._memories: dict[tuple[int, int], _Memory] = {}
        self._lock = threading.Lock()
        self._unused = threading.Condition(self._lock)
        _engines.add(self)

    def __del__(
        self,
        exiting: Callable[[], bool] = sys.is_finalizing,
        keep_for_ever: Callable[[object], None] = _keep_for_ever,
    ) -> None:
        pointer, self.pointer = self.pointer, None
        # At exit other threads may be inside it. Until it has ended, peers may write its memory.
        if pointer and (exiting() or lib.mori_io_engine_destroy(pointer)):
            keep_for_ever(self._memories)

    def _live(self) -> int:
        if self.pointer is None:
            raise Error("an engine does not survive fork(); make a new one")
        return self.pointer

    def get_engine_desc(self) -> EngineDesc:
        desc = EngineDesc()
        lib.mori_io_engine_describe(self._live(), desc._raw)
        return desc

    def _set_backends(
        self, backends: dict[BackendType, int], tuning: _abi.mori_io_tuning | None = None
    ) -> None:
        bits = sum(set(backends.values())) or _abi.MORI_IO_NO_BACKEND
        result = lib.mori_io_engine_set_backends(self._live(), bits, tuning)
        if result == -errno.ENODEV:
            raise error_of(result, f"{text(lib.mori_last_error())}. {_WITHOUT_A_NIC}")
        check(result)
        self._backends = backends

    def _lacks_a_nic(self) -> bool:
        """Asks for all that the machine has, since asking for RDMA would log an error."""
        pointer = self._live()
        before = lib.mori_io_engine_backends(pointer)
        if before & _abi.MORI_IO_RDMA or self._memories:
            return False
        check(lib.mori_io_engine_set_backends(pointer, 0, None))
        found = lib.mori_io_engine_backends(pointer)
        check(lib.mori_io_engine_set_backends(pointer, before, None))
        return not found & _abi.MORI_IO_RDMA

    def create_backend(self, type: BackendType, config: BackendConfig | None = None) -> None:
        backend, config_type = backend_of(type)
        config = config_type() if config is None else config
        if not isinstance(config, config_type):
            raise TypeError(f"the config is {config!r}; expected a {config_type.__name__}")
        notifies = getattr(config, "enable_notification", self._notifies)
        notifies = _environment.flag("MORI_IO_ENABLE_NOTIFICATION", notifies)
        with self._lock:
            added = {type: backend}
            if type == BackendType.RDMA and not _environment.flag("MORI_DISABLE_AUTO_XGMI", True):
                added[BackendType.XGMI] = _abi.MORI_IO_LOCAL
                if backend == _abi.MORI_IO_RDMA and self._lacks_a_nic():
                    warn_once("no RDMA NIC is active, so the engine has only the XGMI backend")
                    del added[type]
            self._set_backends(self._backends | added, tuning_of(config))
        self._notifies = notifies

    def remove_backend(self, type: BackendType) -> None:
        type = BackendType(type)
        with self._lock:
            self._set_backends({kind: bit for kind, bit in self._backends.items() if kind != type})

    def register_remote_engine(self, engine_desc: EngineDesc) -> None:
        check(lib.mori_io_peer_add(self._live(), EngineDesc._struct_of("engine_desc", engine_desc)))

    def deregister_remote_engine(self, engine_desc: EngineDesc) -> None:
        key = EngineDesc._struct_of("engine_desc", engine_desc).key
        check(lib.mori_io_peer_remove(self._live(), key))

    def _register(self, ptr: int, size: int, device: int, keeps: object) -> MemoryDesc:
        memory, desc = c_void_p(), MemoryDesc()
        ptr, size = unsigned("ptr", ptr), unsigned("size", size)
        check(lib.mori_io_memory_register(self._live(), ptr, size, device, memory))
        lib.mori_io_memory_describe(memory, desc._raw)
        self._memories[desc._raw.instance, desc._raw.id] = _Memory(memory, keeps)
        return desc

    def register_memory(
        self, ptr: int, size: int, device_id: int, mem_loc: MemoryLocationType
    ) -> MemoryDesc:
        if mem_loc == MemoryLocationType.CPU:
            return self._register(ptr, size, _abi.MORI_IO_HOST, None)
        if mem_loc != MemoryLocationType.GPU:
            raise ValueError(f"mem_loc is {mem_loc!r}; expected CPU or GPU")
        return self._register(ptr, size, integer("device_id", device_id), None)

    def register_torch_tensor(self, tensor: torch.Tensor) -> MemoryDesc:
        """The engine keeps the tensor's memory allocated until it is deregistered."""
        if not hasattr(tensor, "untyped_storage"):
            raise TypeError(f"tensor is a {type(tensor).__name__}; expected a PyTorch tensor")
        if tensor.device.type not in TORCH_DEVICE_TYPE_MAP:
            raise ValueError(f"the tensor is on {tensor.device}; expected the CPU or a GPU")
        if not tensor.is_contiguous():
            raise ValueError(
                f"the tensor has strides {tensor.stride()}, with shape {list(tensor.shape)}; "
                "expected a contiguous one"
            )
        storage = tensor.untyped_storage()
        return self._register(tensor.data_ptr(), tensor.nbytes, tensor.get_device(), storage)

    def deregister_memory(self, mem_desc: MemoryDesc) -> None:
        """Fail its transfers. After an exception, keep the memory allocated and call again."""
        self._live()
        raw = MemoryDesc._struct_of("mem_desc", mem_desc)
        key = (raw.instance, raw.id)
        with self._lock:
            memory = self._memories.pop(key, None)
            if memory is None:
                raise ValueError(f"{mem_desc} is not registered with this engine")
            # Each user is in a call that has a deadline.
            self._unused.wait_for(lambda: not memory.users)
        result = lib.mori_io_memory_deregister(memory.pointer)
        if result:
            self._memories[key] = memory
        check(result)

    def _with_memory(self, desc: MemoryDesc, call: Callable[..., int], *rest: object) -> int:
        self._live()
        raw = MemoryDesc._struct_of("the local memory", desc)
        with self._lock:
            memory = self._memories.get((raw.instance, raw.id))
            if memory is None:
                raise ValueError(f"the local {desc} is not registered with this engine")
            memory.users += 1
        try:
            return call(memory.pointer, *rest)
        finally:
            with self._lock:
                memory.users -= 1
                if not memory.users:
                    self._unused.notify_all()

    def allocate_transfer_uid(self) -> int:
        return int(lib.mori_io_engine_next_id(self._live()))

    def _submit(
        self,
        call: Callable[..., int],
        target: tuple[object, ...],
        op: int,
        columns: tuple[Numbers, Numbers, Numbers],
        uid: int,
    ) -> TransferStatus:
        """A request that is refused gives a failed status, as one that fails later does."""
        self._live()
        status = TransferStatus(StatusCode.IN_PROGRESS)
        try:
            if len(columns[0]) == len(columns[1]) == len(columns[2]) == 1:
                ranges = array("Q", (columns[0][0], columns[1][0], columns[2][0]))
            else:
                ranges = _ranges(*columns)
            address, words = ranges.buffer_info()
            uid = unsigned("transfer_uid", uid)
            request = _abi.mori_io_request(op, address, words // 3, self._notifies, uid)
            result = call(*target, request, status._pointer)
        except OverflowError:
            return TransferStatus(
                StatusCode.ERR_INVALID_ARGS, "an offset or a size is negative, or beyond 64 bits"
            )
        except ValueError as error:
            return TransferStatus(StatusCode.ERR_INVALID_ARGS, str(error))
        if result:
            return TransferStatus(code_of(result), text(lib.mori_last_error()))
        status._engine = self
        return status

    def _transfer(
        self,
        op: int,
        local: MemoryDesc,
        remote: MemoryDesc,
        columns: tuple[Numbers, Numbers, Numbers],
        uid: int,
    ) -> TransferStatus:
        if not self._backends:
            self._live()
            return TransferStatus(StatusCode.ERR_BAD_STATE, "the engine has no backend")
        target = (local, lib.mori_io_submit, MemoryDesc._struct_of("the remote memory", remote))
        return self._submit(self._with_memory, target, op, columns, uid)

    def read(
        self,
        local: MemoryDesc,
        local_offset: int,
        remote: MemoryDesc,
        remote_offset: int,
        size: int,
        transfer_uid: int,
    ) -> TransferStatus:
        columns = ((local_offset,), (remote_offset,), (size,))
        return self._transfer(MORI_IO_READ, local, remote, columns, transfer_uid)

    def write(
        self,
        local: MemoryDesc,
        local_offset: int,
        remote: MemoryDesc,
        remote_offset: int,
        size: int,
        transfer_uid: int,
    ) -> TransferStatus:
        columns = ((local_offset,), (remote_offset,), (size,))
        return self._transfer(MORI_IO_WRITE, local, remote, columns, transfer_uid)

    def _batch(self, op: int, *lists: Sequence[Any]) -> list[TransferStatus]:
        if len({len(each) for each in lists}) != 1:
            raise ValueError(f"the lists have lengths {[len(each) for each in lists]}")
        return [
            self._transfer(op, local, remote, (local_offsets, remote_offsets, sizes), uid)
            for local, local_offsets, remote, remote_offsets, sizes, uid in zip(*lists, strict=True)
        ]

    def batch_read(
        self,
        local: Sequence[MemoryDesc],
        local_offsets: Sequence[Numbers],
        remote: Sequence[MemoryDesc],
        remote_offsets: Sequence[Numbers],
        sizes: Sequence[Numbers],
        transfer_uids: Numbers,
    ) -> list[TransferStatus]:
        """One transfer, and one status, for each pair of memories."""
        lists = (local, local_offsets, remote, remote_offsets, sizes, transfer_uids)
        return self._batch(MORI_IO_READ, *lists)

    def batch_write(
        self,
        local: Sequence[MemoryDesc],
        local_offsets: Sequence[Numbers],
        remote: Sequence[MemoryDesc],
        remote_offsets: Sequence[Numbers],
        sizes: Sequence[Numbers],
        transfer_uids: Numbers,
    ) -> list[TransferStatus]:
        """One transfer, and one status, for each pair of memories."""
        lists = (local, local_offsets, remote, remote_offsets, sizes, transfer_uids)
        return self._batch(MORI_IO_WRITE, *lists)

    def create_session(
        self, local_mem: MemoryDesc, remote_mem: MemoryDesc
    ) -> IOEngineSession | None:
        """Settle the backend and keys of a pair of memories; None if no backend fits."""
        session, remote = c_void_p(), MemoryDesc._struct_of("remote_mem", remote_mem)
        result = self._with_memory(local_mem, lib.mori_io_session_create, remote, session)
        if result == -errno.EOPNOTSUPP:
            return None
        check(result)
        return IOEngineSession(self, session)

    def pop_inbound_transfer_status(
        self, remote_key: str, transfer_uid: int
    ) -> TransferStatus | None:
        """How a transfer that the engine `remote_key` started has ended; None until it has."""
        key, uid = c_text("remote_key", remote_key), unsigned("transfer_uid", transfer_uid)
        result = lib.mori_io_notification_wait(self._live(), key, uid, 0)
        if result == -errno.EINPROGRESS:
            return None
        if result == -errno.EREMOTEIO:
            return TransferStatus(code_of(result), f"transfer {uid} of {remote_key} failed")
        check(result)
        return TransferStatus(StatusCode.SUCCESS)

    def pop_peer_failure(self) -> PeerFailureEvent | None:
        """The oldest failure not yet taken. A peer is watched from the first transfer to it."""
        failure = _abi.mori_io_failure()
        result = lib.mori_io_engine_take_failure(self._live(), failure)
        if result == -errno.ENOENT:
            return None
        check(result)
        return event_of(failure)

    def wait_all(self, statuses: Iterable[TransferStatus], timeout_ms: int = -1) -> StatusCode:
        return wait_all(statuses, timeout_ms)


class IOEngineSession(_WithoutBindings):
    def __init__(self, engine: IOEngine, pointer: c_void_p) -> None:
        self._engine, self._pointer = engine, pointer

    def __del__(self) -> None:
        if self._engine.pointer:
            lib.mori_io_session_destroy(self._pointer)

    def allocate_transfer_uid(self) -> int:
        return self._engine.allocate_transfer_uid()

    def alive(self) -> bool:
        return bool(self._engine.pointer and lib.mori_io_session_alive(self._pointer))

    def _submit(
        self, op: int, columns: tuple[Numbers, Numbers, Numbers], uid: int
    ) -> TransferStatus:
        return self._engine._submit(lib.mori_io_session_submit, (self._pointer,), op, columns, uid)

    def read(
        self, local_offset: int, remote_offset: int, size: int, transfer_uid: int
    ) -> TransferStatus:
        return self._submit(
            MORI_IO_READ, ((local_offset,), (remote_offset,), (size,)), transfer_uid
        )

    def write(
        self, local_offset: int, remote_offset: int, size: int, transfer_uid: int
    ) -> TransferStatus:
        columns = ((local_offset,), (remote_offset,), (size,))
        return self._submit(MORI_IO_WRITE, columns, transfer_uid)

    def batch_read(
        self, local_offsets: Numbers, remote_offsets: Numbers, sizes: Numbers, transfer_uid: int
    ) -> TransferStatus:
        return self._submit(MORI_IO_READ, (local_offsets, remote_offsets, sizes), transfer_uid)

    def batch_write(
        self, local_offsets: Numbers, remote_offsets: Numbers, sizes: Numbers, transfer_uid: int
    ) -> TransferStatus:
        return self._submit(MORI_IO_WRITE, (local_offsets, remote_offsets, sizes), transfer_uid)
