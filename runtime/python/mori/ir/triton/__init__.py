"""Symmetric memory in @triton.jit kernels.

Launch with `extern_libs=get_extern_libs()`. Every thread of a program makes a scalar call.
"""

from typing import Any

from mori._absent import missing
from mori.ir.triton import ops
from mori.ir.triton.ops import *  # noqa: F403
from mori.ir.triton.runtime import get_extern_libs, install_hook

__all__ = ["get_extern_libs", "install_hook"]
__all__ += ops.__all__


def __getattr__(name: str) -> Any:
    raise missing(__name__, name)
