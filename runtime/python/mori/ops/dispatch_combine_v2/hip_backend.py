"""The op under the name of amd_mori's HIP backend. There is one set of kernels."""

from mori.ops.dispatch_combine_v2.dispatch_combine_op import EpDispatchCombineOp, scale_stride_bytes

__all__ = ["EpDispatchCombineOpHip", "scale_stride_bytes"]


class EpDispatchCombineOpHip(EpDispatchCombineOp):
    _backend = "hip"
