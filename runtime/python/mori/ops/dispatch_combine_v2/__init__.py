"""The interface called EPv2, over the ops of mori.ops."""

from mori.ops.dispatch_combine_v2.dispatch_combine_op import (
    EpDispatchCombineConfig,
    EpDispatchCombineOp,
    EpDispatchRoutingHandle,
)

__all__ = ["EpDispatchCombineConfig", "EpDispatchCombineOp", "EpDispatchRoutingHandle"]
