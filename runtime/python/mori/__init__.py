"""MoE dispatch and combine, KV-cache transfer and symmetric memory, over libmori."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from mori._absent import missing
from mori._library import Error, lib

if TYPE_CHECKING:
    from mori import cco as cco
    from mori import cpp as cpp
    from mori import io as io
    from mori import ir as ir
    from mori import jit as jit
    from mori import kernel_profiler as kernel_profiler
    from mori import ops as ops
    from mori import shmem as shmem
    from mori import tensor_utils as tensor_utils

__all__ = ["Error", "__version__"]
# The release of amd_mori whose interface this is, which the servers test, and then our own.
__version__: str = f"1.2.4+runtime.{lib.mori_version().decode()}"

_PARTS = ("cco", "cpp", "io", "ir", "jit", "kernel_profiler", "ops", "shmem", "tensor_utils")


# A type checker would take any misspelt name for a module.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        # A part is imported at first use, since some need PyTorch and others do not.
        if name in _PARTS:
            return importlib.import_module(f"mori.{name}")
        raise missing(__name__, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_PARTS})
