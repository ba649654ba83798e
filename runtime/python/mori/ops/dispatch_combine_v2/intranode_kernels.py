"""What SGLang asks before it lets combine cast to fp8. The kernels themselves are libmori's."""

import torch


def _direct_cast_fp8_max(dtype: torch.dtype) -> float:
    """Where quant_type="fp8_direct_cast" saturates. SGLang takes this name to mean that it does."""
    return float(torch.finfo(dtype).max)
