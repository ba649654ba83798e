"""Tensors over a handle's arrays, in the shapes that its layout gives them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mori import _abi
from mori.ops._handle import Handle

_WORD = 4  # bytes of a row's scales in each column


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Views:
    def __init__(
        self, handle: Handle, config: _abi.mori_ep_config, row_bytes: int, by_column: bool
    ) -> None:
        self._handle, self._row_bytes, self.by_column = handle, row_bytes, by_column
        self._scale_bytes: int = config.scale_bytes
        self._plain_results: Tensor | None = None
        capacity, experts = handle.buffers.capacity, config.local_experts
        padded = config.layout == _abi.MORI_EP_LAYOUT_PADDED
        # The dimensions that number the rows.
        self.rows: tuple[int, ...] = (experts, capacity // experts) if padded else (capacity,)

    def describe(self, width: int | str) -> str:
        rows = "received rows" if len(self.rows) == 1 else f"{self.rows[0]}, {self.rows[1]}"
        return f"[{rows}, {width}]"

    def of_rows(self, address: int, width: int, dtype: torch.dtype) -> Tensor:
        return self._handle.view(address, (*self.rows, width), dtype)

    def scale_geometry(self, dtype: torch.dtype, count: int) -> Geometry:
        """`count` for each row. By column, scales of another size are packed in int32 words."""
        if self.by_column:
            height = self._handle.buffers.scale_rows
            strides = (self._scale_bytes // _WORD * height, 1, height)
            count = -(-count * dtype.itemsize // _WORD)
            dtype = dtype if dtype.itemsize == _WORD else torch.int32
        else:
            room = self._scale_bytes // dtype.itemsize
            strides = (self.rows[-1] * room, room, 1)
        return Geometry((*self.rows, count), strides[-len(self.rows) - 1 :], dtype)

    def scales(self, dtype: torch.dtype, count: int) -> Tensor:
        buffers, (shape, strides, dtype) = self._handle.buffers, self.scale_geometry(dtype, count)
        size = math.prod(self.rows[:-1]) * buffers.scale_rows * self._scale_bytes // dtype.itemsize
        with torch.inference_mode(False):
            return self._handle.view(buffers.scales, (size,), dtype).as_strided(shape, strides)

    def results(self, dtype: torch.dtype, width: int) -> Tensor:
        """The registered buffer. Without room for zero-copy, it is made outside the heap."""
        buffers = self._handle.buffers
        if buffers.results:
            return self.of_rows(buffers.results, width, dtype)
        with torch.inference_mode(False):
            if self._plain_results is None:
                size, device = buffers.capacity * self._row_bytes, self._handle.world.device
                self._plain_results = torch.empty(size, dtype=torch.uint8, device=device)
            used = self._plain_results[: buffers.capacity * width * dtype.itemsize]
            return used.view(dtype).view(*self.rows, width)
