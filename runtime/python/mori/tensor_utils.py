"""Tensors over memory that something else owns, and must keep for as long as they are used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from mori import _abi, _world
from mori._absent import missing, why_absent
from mori._library import unsigned
from mori.shmem.api import _config

if TYPE_CHECKING:
    import torch

# DLPack's numbers for devices, and for kinds of types.
kDLCUDA, kDLROCM = 2, 10
kDLInt, kDLUInt, kDLFloat, kDLBfloat = 0, 1, 2, 4
_KINDS = {kDLInt: "int", kDLUInt: "uint", kDLFloat: "float", kDLBfloat: "bfloat"}


@dataclass
class _Device:
    """As much of a World as a view needs."""

    kind: int
    index: int
    device: str
    pointer = True


def _view(ptr: int, shape: Sequence[int], dtype: torch.dtype, index: int | None) -> torch.Tensor:
    from mori._tensors import view

    config = _config(None, 0)
    index = config.device_index if index is None else unsigned("device_id", index)
    on_cpu = config.device == _abi.MORI_DEVICE_CPU
    device = _Device(config.device, 0 if on_cpu else index, "cpu" if on_cpu else f"cuda:{index}")
    sizes = [unsigned("a dimension", size) for size in shape]
    if not unsigned("ptr", ptr) and all(sizes):
        raise ValueError("ptr is 0; expected an address")
    return view(cast(_world.World, device), ptr, sizes, dtype)


def from_gpu_ptr(
    ptr: int, shape: Sequence[int], dtype: torch.dtype, framework: str = "torch"
) -> torch.Tensor:
    """A tensor at `ptr`, on PyTorch's current GPU, or on the CPU if there is none."""
    if framework == "jax":
        raise NotImplementedError(why_absent('framework="jax"', "support for JAX"))
    if framework != "torch":
        raise ValueError(f"framework is {framework!r}; expected 'torch'")
    return _view(ptr, shape, dtype, None)


class GpuTensorView:
    """An array at `ptr`, for whatever takes DLPack or the CUDA array interface."""

    def __init__(
        self,
        ptr: int,
        shape: Sequence[int],
        *,
        dl_dtype: tuple[int, int],
        typestr: str,
        device_id: int = 0,
    ) -> None:
        import torch

        kind, bits = dl_dtype
        dtype = getattr(torch, f"{_KINDS.get(kind)}{bits}", None)
        if dtype is None:
            raise ValueError(f"dl_dtype is {dl_dtype}; expected a kind and its bits, as (2, 32)")
        self._tensor = _view(ptr, shape, dtype, device_id)
        self.__cuda_array_interface__ = dict(
            data=(ptr, False), shape=tuple(shape), typestr=typestr, version=2
        )

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()


def gpu_tensor_view(ptr: int, shape: Sequence[int], dtype: torch.dtype, device_id: int = 0) -> Any:
    """Something that has DLPack's methods and the CUDA array interface."""
    return _view(ptr, shape, dtype, device_id)


if not TYPE_CHECKING:

    def __getattr__(name):
        raise missing(__name__, name)
