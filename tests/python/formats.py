"""The quantised formats by their definitions, with PyTorch's own casts."""

import torch

E4M3, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def to_e2m1(values):
    """PyTorch has no such cast. argmin takes the first of equals, so ties go to the even codes."""
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    codes = even_first[(values.abs().double()[..., None] - E2M1[even_first]).abs().argmin(-1)]
    codes += 8 * values.signbit()
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(FP4)


def quantise(x, dtype, block, scale_format):
    """Codes and scales."""
    blocks = x.cpu().float().unflatten(1, (-1, block))
    peaks = blocks.abs().amax(2, keepdim=True).clamp(min=2.0**-100)
    largest = torch.full_like(peaks, 6 if dtype is FP4 else torch.finfo(dtype).max)
    if scale_format == "f32":
        scales, values = peaks / largest, blocks * (largest / peaks)
    else:
        scales = (peaks.double() / largest).log2().ceil().exp2().float()
        values = blocks / scales
    codes = to_e2m1(values.flatten(1)) if dtype is FP4 else values.flatten(1).to(dtype)
    return codes, scales[..., 0].to(E8M0 if scale_format == "e8m0" else torch.float32)


def dequantise(codes, scales):
    if codes.dtype is FP4:
        pairs = codes.view(torch.uint8).long()
        values = torch.cat([E2M1, -E2M1])[torch.stack([pairs % 16, pairs // 16], 2).flatten(1)]
    else:
        values = codes.float()
    return values * scales.float().repeat_interleave(values.shape[1] // scales.shape[1], 1)
