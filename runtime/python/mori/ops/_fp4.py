"""fp4 rows as fp8, in which libmori can add them.

fp8 holds every fp4 value, and every sum of such values up to where fp4 saturates.
"""

import functools

import torch
from torch import Tensor

FP4 = getattr(torch, "float4_e2m1fn_x2", None)
_FP8 = torch.float8_e4m3fn
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@functools.cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """The two fp8 codes of each byte of fp4, and the nearest fp4 code to each fp8 code."""
    codes, sizes = torch.arange(256, device="cpu"), torch.tensor(_MAGNITUDES, device="cpu")
    values = torch.cat([sizes, -sizes])
    pairs = torch.stack([values[codes & 15], values[codes >> 4]], 1).to(_FP8).view(torch.int16)
    given = codes.to(torch.uint8).view(_FP8).float().abs().nan_to_num()
    # A tie goes to the even code.
    nearest = ((given[:, None] - sizes).abs() + codes[:8] % 2 / 1024).argmin(1) | codes >> 7 << 3
    return pairs.flatten().to(device), nearest.to(device, torch.uint8)


def widen(rows: Tensor) -> Tensor:
    return _tables(rows.device)[0][rows.view(torch.uint8).int()].view(_FP8)


def narrow(rows: Tensor) -> Tensor:
    codes = _tables(rows.device)[1][rows.view(torch.uint8).int()]
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(FP4)
