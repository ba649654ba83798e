"""A user's mistakes. tests/lint gives this to mypy, which fails on an ignore that is not needed."""

import mori
from mori.ops import dispatch_combine_v2 as v2
from torch import Tensor


def calls(
    op: mori.ops.EpDispatchCombineOp, op2: v2.EpDispatchCombineOp, x: Tensor, b: bool
) -> None:
    op.dispatch(x, x, None, x, return_routing=b)
    op2.dispatch(x, x, None, x, return_routing=b)
    op.dispatch(x, x, x)  # type: ignore[call-overload]
    op.dispatch(x, x, None, x, routings=None)  # type: ignore[call-overload]
    _ = mori.opps  # type: ignore[attr-defined]
    _ = mori.ops.EpDispatchOp  # type: ignore[attr-defined]
    _ = mori.cpp.EpDispatchCombineKernelType.Intra  # type: ignore[attr-defined]
