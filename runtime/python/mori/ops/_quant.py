"""The formats of a quantising dispatch, and the tensors' types and widths that follow from them."""

from dataclasses import dataclass

import torch

from mori import _abi
from mori._library import integer, one_of

# name: libmori's, and the elements that share a scale
_KINDS = {
    "none": (_abi.MORI_EP_QUANT_NONE, 0),
    "fp8_blockwise": (_abi.MORI_EP_QUANT_FP8_BLOCKWISE, 128),
    "mxfp8": (_abi.MORI_EP_QUANT_MXFP8, 32),
    "mxfp4": (_abi.MORI_EP_QUANT_MXFP4, 32),
}
_SCALE_FORMATS = {
    "f32": _abi.MORI_EP_SCALE_F32,
    "pow2": _abi.MORI_EP_SCALE_POW2,
    "e8m0": _abi.MORI_EP_SCALE_E8M0,
}


def _newer_dtype(name: str, needed_by: str) -> torch.dtype:
    if not hasattr(torch, name):
        raise NotImplementedError(f"{needed_by} needs torch.{name}, which this PyTorch lacks")
    return getattr(torch, name)


@dataclass(frozen=True)
class Quant:
    name: str
    kind: int
    block: int
    scale_format: int
    scale_dtype: torch.dtype

    def codes(self, fp8: torch.dtype, width: int) -> tuple[torch.dtype, int]:
        """The type and width of the rows that arrive."""
        if self.kind == _abi.MORI_EP_QUANT_MXFP4:
            return _newer_dtype("float4_e2m1fn_x2", self.name), width // 2
        return fp8, width

    def scales(self, what: str, width: int) -> int:
        """How many a row has. `what` names the width."""
        if integer(what, width, 1) % self.block:
            raise ValueError(f"{what} is {width}; {self.name} needs a multiple of {self.block}")
        return width // self.block

    def check_room(self, what: str, width: int, scale_bytes: int) -> None:
        count, size = self.scales(what, width), self.scale_dtype.itemsize
        if count * size > scale_bytes or scale_bytes % size:
            raise ValueError(
                f"{self.name} makes {count} scales of {size} bytes for a token, which do not fit "
                f"the op's {scale_bytes} bytes; set scale_dim={count} and scale_type_size={size}"
            )


def quant_of(argument: str, name: str, scale_format: str | None) -> Quant | None:
    """None sends rows as they are. `argument` is where `name` was given."""
    kind, block = one_of(argument, name, _KINDS)
    e8m0 = _abi.MORI_EP_SCALE_E8M0
    chosen = _abi.MORI_EP_SCALE_F32 if kind == _abi.MORI_EP_QUANT_FP8_BLOCKWISE else e8m0
    if scale_format is not None:
        chosen = one_of("scale_format", scale_format, _SCALE_FORMATS)
        if not kind or (kind != _abi.MORI_EP_QUANT_FP8_BLOCKWISE and chosen != e8m0):
            raise ValueError(f"scale_format is {scale_format!r}, which {argument} {name!r} lacks")
    if not kind:
        return None
    dtype = _newer_dtype("float8_e8m0fnu", "E8M0") if chosen == e8m0 else torch.float32
    return Quant(name, kind, block, chosen, dtype)
