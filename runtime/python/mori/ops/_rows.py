"""Which received rows are filled, and whose they are. torch.compile can follow all of this."""

from typing import NamedTuple

import torch
from torch import Tensor

from mori import _abi
from mori.ops._calls import Calls


class Received(NamedTuple):
    """All that one dispatch delivered."""

    rows: Tensor
    weights: Tensor | None
    scales: Tensor | None
    ids: Tensor
    count: Tensor
    expert_counts: Tensor
    expert_offsets: Tensor | None
    origins: Tensor


def _numbers(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=torch.int32, device=like.device)


def _experts(calls: Calls, got: Received) -> Tensor:
    """Each row's local expert, in a layout by expert."""
    if calls.layout == _abi.MORI_EP_LAYOUT_PADDED:
        return _numbers(calls.experts, got.ids)[:, None]
    assert got.expert_offsets is not None
    rows = _numbers(calls.capacity, got.ids)
    return torch.bucketize(rows, got.expert_offsets[1:], right=True).clamp(max=calls.experts - 1)


def filled(calls: Calls, got: Received) -> Tensor:
    rows = _numbers(calls.views.rows[-1], got.ids)
    if calls.layout == _abi.MORI_EP_LAYOUT_FLAT:
        return rows < got.count
    if calls.layout == _abi.MORI_EP_LAYOUT_PADDED:
        return rows < got.expert_counts[:, None]
    assert got.expert_offsets is not None
    experts = _experts(calls, got)
    return rows - got.expert_offsets[experts] < got.expert_counts[experts]


def applied_weights(calls: Calls, got: Received) -> Tensor:
    """What combine multiplies each row by, in a layout by expert."""
    own = got.ids == (_experts(calls, got) + calls.first_expert)[..., None]
    return torch.where(own & filled(calls, got)[..., None], got.weights, 0).sum(-1)


def members(calls: Calls, got: Received) -> Tensor:
    """[experts, rows]: whether a flat row names a local expert."""
    experts = _numbers(calls.experts, got.ids) + calls.first_expert
    return (got.ids == experts[:, None, None]).any(-1) & filled(calls, got)
