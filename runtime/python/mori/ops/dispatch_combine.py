"""The op and its config, at the path that amd_mori has them."""

import torch

from mori.ops._config import (
    EpDispatchCombineConfig,
    EpDispatchCombineKernelType,
    EpDispatchCombineQuantType,
)
from mori.ops._op import EpDispatchCombineOp
from mori.ops._routing import EpDispatchRoutingHandle

__all__ = [
    "TOPK_IDX_DTYPE",
    "EpDispatchCombineConfig",
    "EpDispatchCombineKernelType",
    "EpDispatchCombineOp",
    "EpDispatchCombineQuantType",
    "EpDispatchRoutingHandle",
    "warmup_jit_kernels",
]

TOPK_IDX_DTYPE = torch.int32


def warmup_jit_kernels(kernel_type: EpDispatchCombineKernelType) -> None:
    """The kernels were compiled with the package, so this only checks the type."""
    EpDispatchCombineKernelType(kernel_type)
