"""What the package needs of PyTorch: tensors over libmori's memory, and the current stream."""

import ctypes
import gc
import inspect
import math
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Protocol, TypeVar

import torch

from mori import _abi
from mori._world import World

_DLPACK_DEVICES = {_abi.MORI_DEVICE_CPU: 1, _abi.MORI_DEVICE_CUDA: 2, _abi.MORI_DEVICE_HIP: 10}
_DLPACK_UNSIGNED = 1
_CAPSULE_NAME = b"dltensor"
_Code = TypeVar("_Code")


class _ManagedBytes(ctypes.Structure):
    """DLPack's DLManagedTensor, followed by its one dimension."""

    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("length", c_int64),
    ]


_libc = ctypes.CDLL(None)
_calloc = ctypes.CFUNCTYPE(c_void_p, c_size_t, c_size_t)(("calloc", _libc))
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Owner(Protocol):
    @property
    def pointer(self) -> object:
        """False once its memory is gone."""


class _Lease:
    """What a storage holds for as long as any tensor uses it."""

    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        _leases.add(self)


_leases: weakref.WeakSet[_Lease] = weakref.WeakSet()


def empty_the_orphans() -> None:
    """Leave no elements in the tensors whose memory is gone, since a read would crash or lie."""
    orphans = {lease for lease in _leases if not lease.owner.pointer}
    if not orphans:
        return
    _leases.difference_update(orphans)
    # Only the collector knows of the slices that the caller has made.
    kinds = (torch.Tensor, torch.nn.Parameter)
    tensors = [each for each in gc.get_objects() if type(each) in kinds]
    with torch.inference_mode():
        for tensor in tensors:
            try:
                lease = getattr(tensor.untyped_storage(), "mori_lease", None)
            except RuntimeError:  # sparse, or a wrapper
                continue
            if lease in orphans:
                tensor.set_()


def view(
    world: World, address: int, shape: Sequence[int], dtype: torch.dtype, owner: Owner | None = None
) -> torch.Tensor:
    """A tensor at `address`, whose storage keeps `owner` alive.

    DLPack is told the device. The CUDA array interface would ask the driver, and copy a peer's
    memory to ours.
    """
    # A tensor made in inference mode could not be written outside it.
    with torch.inference_mode(False):
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype, device=world.device)
        record = _calloc(1, ctypes.sizeof(_ManagedBytes))
        if not record:
            raise MemoryError
        managed = _ManagedBytes.from_address(record)
        managed.data, managed.length = address, math.prod(shape) * dtype.itemsize
        managed.device_type, managed.device_id = _DLPACK_DEVICES[world.kind], max(world.index, 0)
        managed.ndim, managed.code, managed.bits, managed.lanes = 1, _DLPACK_UNSIGNED, 8, 1
        managed.shape = record + _ManagedBytes.length.offset
        managed.deleter = ctypes.cast(_libc.free, c_void_p)
        raw = torch.from_dlpack(_new_capsule(record, _CAPSULE_NAME, None))
        raw.untyped_storage().mori_lease = _Lease(owner or world)
        return raw.view(dtype).view(tuple(shape))


def stream_getter(world: World) -> Callable[[int], int | None]:
    """A function from the device's index to its current stream."""
    if not world.on_gpu:
        return lambda _: None
    # What Triton's launcher uses. The public call costs a few microseconds more.
    return getattr(
        torch._C,
        "_cuda_getCurrentRawStream",
        lambda index: torch.cuda.current_stream(index).cuda_stream,
    )


def never_compiled(code: _Code) -> _Code:
    """Have torch.compile break its graph at a function, or at a class's methods.

    It cannot follow what ctypes does. torch.compiler.disable() would import the compiler, and slow
    every call. An older PyTorch than has these names is left to trace them.
    """
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "_FrameExecStrategy"):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        members = vars(code).values() if isinstance(code, type) else [code]
        for function in filter(inspect.isfunction, members):
            function.__dict__["_torchdynamo_disable"] = True
            frames.set_code_exec_strategy(function.__code__, skip)
    return code


def capturing(world: World) -> bool:
    return world.on_gpu and bool(torch.cuda.is_current_stream_capturing())
