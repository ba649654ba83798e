"""Expert-parallel dispatch and combine."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import torch

# An older one fails only after a dispatch has been sent, and with no hint of why.
if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 5):
    raise ImportError(f"mori.ops needs PyTorch 2.5 or later, and this is {torch.__version__}")

from mori._absent import missing
from mori.ops.dispatch_combine import (
    EpDispatchCombineConfig,
    EpDispatchCombineKernelType,
    EpDispatchCombineOp,
    EpDispatchCombineQuantType,
    EpDispatchRoutingHandle,
)
from mori.ops.local_expert_count import launch_local_expert_count

if TYPE_CHECKING:
    from mori.ops import dispatch_combine_v2 as dispatch_combine_v2

__all__ = [
    "EpDispatchCombineConfig",
    "EpDispatchCombineKernelType",
    "EpDispatchCombineOp",
    "EpDispatchCombineQuantType",
    "EpDispatchRoutingHandle",
    "launch_local_expert_count",
]


# A type checker would take any misspelt name for a module.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        if name == "dispatch_combine_v2":
            return importlib.import_module(f"{__name__}.{name}")
        raise missing(__name__, name)
