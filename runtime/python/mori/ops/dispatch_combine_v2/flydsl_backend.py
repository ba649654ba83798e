"""The op under the name of amd_mori's FlyDSL backend. There is one set of kernels."""

from mori.ops.dispatch_combine_v2.dispatch_combine_op import EpDispatchCombineOp


class EpDispatchCombineOpFlyDSL(EpDispatchCombineOp):
    _backend = "flydsl"
