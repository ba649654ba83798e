"""The device functions for @triton.jit kernels, one for each of MORI_DEVICE_FUNCTIONS."""

from typing import TYPE_CHECKING, Any

import triton.language as tl
from triton.language import core

from mori.ir.ops import MORI_DEVICE_FUNCTIONS, OPS
from mori.ir.triton.runtime import _LIBRARY

# All of a program's threads make the call, and a rank must arrive once.
_REPLACED = {"barrier_all_thread": "barrier_all_block"}


def _wrap(name: str) -> Any:
    row = MORI_DEVICE_FUNCTIONS[_REPLACED.get(name, name)]
    types = tuple(getattr(tl, kind) for kind in row["args"])
    symbols = {types: (row["symbol"], getattr(tl, row["ret"]))}

    def call(*args: Any, _semantic: Any = None) -> Any:
        if len(args) != len(types):
            raise TypeError(f"{name}() takes {len(types)} arguments, and was given {len(args)}")
        values = [
            core.cast(_semantic.to_tensor(core._unwrap_if_constexpr(arg)), to, _semantic=_semantic)
            for arg, to in zip(args, types, strict=True)
        ]
        return core.extern_elementwise(
            _LIBRARY, "", values, symbols, is_pure=row["pure"], _semantic=_semantic
        )

    call.__name__ = call.__qualname__ = name
    return core.extern(call)


globals().update({name: _wrap(name) for name in MORI_DEVICE_FUNCTIONS})
globals().update({name: tl.constexpr(value) for name, value in OPS.items()})
__all__ = [*MORI_DEVICE_FUNCTIONS, *OPS]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
