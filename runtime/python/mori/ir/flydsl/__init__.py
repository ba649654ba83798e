"""Symmetric memory in FlyDSL's kernels. A call links the bitcode, and binds the loaded module."""

from typing import TYPE_CHECKING, Any

from mori.ir.flydsl import ops
from mori.ir.flydsl.ops import *  # noqa: F403
from mori.ir.flydsl.runtime import get_bitcode_path, install_hook, shmem_module_init

__all__ = ["get_bitcode_path", "install_hook", "shmem_module_init"]
__all__ += ops.__all__

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
