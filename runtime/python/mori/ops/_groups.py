"""Flat rows, grouped by local expert and back.

libmori's kernels do it for the op's own buffers. For a backward pass or a compiled graph, which
outlast those buffers' contents, PyTorch's do.
"""

import ctypes

import torch
from torch import Tensor
from torch.nn.functional import pad

from mori import _abi, _tensors
from mori._library import lib
from mori.ops import _rows
from mori.ops._calls import Calls

Grouped = tuple[Tensor, Tensor, Tensor, Tensor | None]  # rows, counts, origins and scales


def shape_of(calls: Calls) -> tuple[int, ...]:
    if calls.layout == _abi.MORI_EP_LAYOUT_EXPERT:
        raise ValueError("layout is 'expert'; the 3D calls need 'flat' or 'padded'")
    if calls.layout == _abi.MORI_EP_LAYOUT_PADDED:
        return calls.views.rows
    return calls.experts, calls.most_tokens * calls.world.ranks


@_tensors.never_compiled
def describe(calls: Calls, name: str, x: Tensor) -> _abi.mori_ep_groups:
    shape = shape_of(calls)
    if not calls.is_dense(x) or x.dim() != 3 or x.shape[:2] != shape:
        calls.refuse(name, x, None, f"[{shape[0]}, {shape[1]}, hidden]")
    dtype, hidden = calls.row_type(name, x.dtype, x.shape[2])
    size = ctypes.sizeof(_abi.mori_ep_groups)
    return _abi.mori_ep_groups(size, shape[1], hidden, dtype, rows=x.data_ptr())


@_tensors.never_compiled
def group_buffers(calls: Calls, rows: Tensor, scales: Tensor | None) -> Grouped:
    pointer, shape = calls.handle.live(), shape_of(calls)
    x = rows.new_empty((*shape, rows.shape[1]))
    counts, origins = calls.count.new_empty(shape[:1]), calls.count.new_empty(shape)
    groups = describe(calls, "dispatch_out_x", x)
    groups.counts, groups.origins = counts.data_ptr(), origins.data_ptr()
    if scales is not None:
        room = scales.new_empty((*shape, calls.scale_bytes // scales.itemsize))
        groups.scales, scales = room.data_ptr(), room[..., : scales.shape[1]]
    calls.finish(lib.mori_ep_group(pointer, groups, calls.stream()))
    return x, counts, origins, scales


@_tensors.never_compiled
def ungroup_buffers(calls: Calls, x: Tensor) -> Tensor:
    groups = describe(calls, "packed_recv_x", x)
    out = calls.registered_buffer(x.dtype, x.shape[2])
    if calls.layout == _abi.MORI_EP_LAYOUT_FLAT:
        pointer = calls.handle.live()
        calls.finish(lib.mori_ep_ungroup(pointer, groups, out.data_ptr(), calls.stream()))
    elif out.data_ptr() != x.data_ptr():
        out.copy_(x.detach())
    return out


def group(calls: Calls, got: _rows.Received, rows: Tensor, scales: Tensor | None) -> Grouped:
    members = _rows.members(calls, got)
    used, order = torch.sort(members.to(torch.int32), dim=1, descending=True, stable=True)
    spare = shape_of(calls)[1] - calls.capacity

    def grouped(flat: Tensor) -> Tensor:
        # PyTorch has few kernels for the types of one byte.
        raw = flat.view(torch.uint8) if flat.element_size() == 1 else flat
        raw = torch.where(used[..., None] > 0, raw[order], 0)
        raw = pad(raw, (0, 0, 0, spare)) if spare else raw
        return raw.view(flat.dtype) if flat.element_size() == 1 else raw

    counts, origins = members.sum(1, dtype=torch.int32), grouped(got.origins[:, None])[..., 0]
    return grouped(rows), counts, origins, None if scales is None else grouped(scales)


def ungroup(calls: Calls, got: _rows.Received, x: Tensor) -> Tensor:
    if got.weights is None:
        raise ValueError("the latest dispatch sent no weights; the 3D calls need them")
    local = got.ids - calls.first_expert
    here = (local >= 0) & (local < calls.experts) & _rows.filled(calls, got)[:, None]
    experts = local.clamp(0, calls.experts - 1).long()
    places = (_rows.members(calls, got).cumsum(1) - 1).clamp(min=0).t().gather(1, experts)
    outputs = torch.where(here[..., None], x[experts, places].float(), 0)
    return (outputs * torch.where(here, got.weights, 0)[..., None]).sum(1).to(x.dtype)
