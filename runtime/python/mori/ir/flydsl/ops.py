"""The device functions for @flyc.kernel bodies, from MORI_DEVICE_FUNCTIONS."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flydsl.compiler.extern_link import link_extern
from flydsl.expr.extern import ffi

from mori.ir.flydsl.runtime import get_bitcode_path, shmem_module_init
from mori.ir.ops import MORI_DEVICE_FUNCTIONS, OPS

# FlyDSL cannot pass these to a function.
_NARROW = {"int8", "uint8", "int16", "uint16"}
_NAMES = [name for name, row in MORI_DEVICE_FUNCTIONS.items() if _NARROW.isdisjoint(row["args"])]


def _wrap(name: str) -> Callable[..., Any]:
    row = MORI_DEVICE_FUNCTIONS[name]
    extern = ffi(row["symbol"], row["args"], row["ret"], is_pure=row["pure"])

    def call(*args: Any) -> Any:
        # The target is known only while a kernel is compiled, and importing needs no GPU.
        path = get_bitcode_path()
        return link_extern(extern, bitcode_path=path, module_init_fn=shmem_module_init)(*args)

    call.__name__ = call.__qualname__ = name
    return call


globals().update({name: _wrap(name) for name in _NAMES}, **OPS)
__all__ = [*_NAMES, *OPS]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
