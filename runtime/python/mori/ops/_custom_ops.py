"""Dispatch and combine as PyTorch operators, which have gradients and can be compiled.

Their results are new tensors, with zeros in the rows that nothing filled. `op` is a Calls' name. An
empty tensor stands for a result that is absent.

Each operator's gradient is the other operator. The order of rows follows from the ids alone, so a
backward pass needs nothing else of the forward one.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _current_graph_task_id
from torch._higher_order_ops import effects
from torch.nn.functional import pad

from mori._library import Error
from mori.ops import _rows
from mori.ops._calls import Calls, Grid

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ANOTHER_PASS = (
    "combine: a checkpoint has repeated only one of this combine and the op's latest dispatch, so "
    "they may belong to different layers or batches; pass the routing of "
    "dispatch(return_routing=True)"
)
_library = torch.library.Library("mori", "DEF")
by_name: weakref.WeakValueDictionary[str, Calls] = weakref.WeakValueDictionary()


def _find(op: str, **tensors: Tensor | None) -> Calls:
    calls = by_name.get(op)
    if calls is None:
        raise Error(f"the op {op} was dropped, and a compiled graph still calls it")
    for name, tensor in tensors.items():
        if tensor is not None and str(tensor.device) != calls.world.device:
            calls.refuse(name, tensor, None, "")
    return calls


def _dense(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.contiguous()


def _grid(grid: Sequence[int]) -> Grid:
    blocks, rdma_blocks, warps = grid
    return blocks, rdma_blocks, warps


def _copy(view: Tensor, filled: Tensor, rest: int = 0) -> Tensor:
    """Stale rows could hold NaN, which a gradient of 0 would not cancel."""
    made = torch.empty_strided(view.shape, view.stride(), dtype=view.dtype, device=view.device)
    bits = view.view(_BITS[view.itemsize])
    torch.where(filled, bits, bits.new_full((), rest), out=made.view(bits.dtype))
    return made


def _dispatch(
    op: str,
    input: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    indices: Tensor,
    grid: Sequence[int],
    quant_type: str | None,
    scale_format: str | None,
    trains: bool | None,
) -> tuple[Tensor, ...]:
    calls = _find(op)
    if trains is not None:
        calls.backward_pass = _current_graph_task_id()
    results = calls.dispatch(
        _dense(input), _dense(weights), _dense(scales), _dense(indices), _grid(grid), True,
        calls.own_routing, -1, quant_type, scale_format, False, bool(trains),
    )  # fmt: skip
    calls.tokens = -1
    got = _rows.Received(*results, calls.expert_counts, calls.expert_offsets, calls.origins)
    filled, absent = _rows.filled(calls, got), got.count.new_empty
    rows = filled[..., None]
    return (
        _copy(got.rows, rows),
        absent(0) if got.weights is None else _copy(got.weights, rows),
        absent(0) if got.scales is None else _copy(got.scales, rows),
        _copy(got.ids, rows, -1),
        got.count.clone(),
        got.expert_counts.clone(),
        absent(0) if got.expert_offsets is None else got.expert_offsets.clone(),
        _copy(got.origins, filled),
        absent(0, dtype=torch.float32),
    )


def _fake_dispatch(
    op: str,
    input: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    indices: Tensor,
    grid: Sequence[int],
    quant_type: str | None,
    scale_format: str | None,
    trains: bool | None,
) -> tuple[Tensor, ...]:
    calls = _find(op, input=input, weights=weights, scales=scales, indices=indices)
    if input.dim() != 2:
        calls.refuse("input", input, None, "[tokens, hidden]")
    _, dtype, width, made = calls.arrival(
        input.dtype, int(input.shape[1]), quant_type, scale_format
    )
    if made is None and scales is not None and calls.scale_bytes:
        made = (scales.dtype, calls.scale_bytes // scales.itemsize)

    def new(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return input.new_empty(shape, dtype=dtype)

    rows, received_scales = calls.views.rows, new(0)
    if made is not None:
        shape, strides, kind = calls.views.scale_geometry(*made)
        received_scales = input.new_empty_strided(shape, strides, dtype=kind)
    return (
        new(*rows, width, dtype=dtype),
        new(0) if weights is None else new(*rows, calls.top_k, dtype=torch.float32),
        received_scales,
        new(*rows, calls.top_k),
        new(1),
        new(calls.experts),
        new(0 if calls.expert_offsets is None else calls.experts + 1),
        new(*rows),
        new(0, dtype=torch.float32),
    )


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    op, _, weights, _, indices, ctx.grid, *_ = inputs
    ctx.calls, ctx.weighted = _find(op), weights is not None
    ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(indices)


def _dispatch_backward(ctx: Any, rows: Tensor, weights: Tensor, *_: Tensor) -> tuple[Any, ...]:
    """Both gradients travel, whichever this rank needs: its peers may need the other."""
    calls, (indices,) = ctx.calls, ctx.saved_tensors
    rows, weights = torch.ops.mori.combine(
        calls.name, rows, weights if ctx.weighted else None, indices, None, None, None,
        indices.shape[0], ctx.grid, calls.external, "anew", False,
    )  # fmt: skip
    return None, rows, weights if ctx.weighted else None, *(None,) * 6


def _routing(op: str, count: Tensor) -> Tensor:
    return _find(op).own_routing.clone()


def _fake_routing(op: str, count: Tensor) -> Tensor:
    return count.new_empty(_find(op).routing_words)


def _combine(
    op: str,
    input: Tensor,
    weights: Tensor | None,
    indices: Tensor,
    routing: Tensor | None,
    applied: Tensor | None,
    link: Tensor | None,
    out_rows: int,
    grid: Sequence[int],
    external: bool,
    answers: str,
    trains: bool,
) -> tuple[Tensor, Tensor]:
    calls, tokens, grid = _find(op), len(indices), _grid(grid)
    if answers == "latest" and calls.backward_pass != _current_graph_task_id():
        raise Error(_ANOTHER_PASS)
    if answers == "anew":
        routing, narrow = calls.own_routing, input.new_empty((tokens, 1))
        calls.dispatch(
            narrow, None, None, _dense(indices), grid, False, routing, -1, "none", None, False
        )
        calls.tokens = -1
    elif routing is not None:
        calls.check_routing(routing)
    out, sums = calls.combine(
        _dense(input), _dense(weights), grid, routing, tokens, out_rows, external, True, False,
        trains,
    )  # fmt: skip
    return out, indices.new_empty(0) if sums is None else sums


def _fake_combine(
    op: str,
    input: Tensor,
    weights: Tensor | None,
    indices: Tensor,
    routing: Tensor | None,
    applied: Tensor | None,
    link: Tensor | None,
    out_rows: int,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    calls = _find(op, input=input, weights=weights, indices=indices, routing=routing)
    sums = indices.new_empty(0) if weights is None else weights.new_empty((out_rows, calls.top_k))
    return input.new_empty((out_rows, input.shape[-1])), sums


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    op, input, weights, indices, _, applied, _, _, ctx.grid, *_ = inputs
    ctx.calls, ctx.shapes = _find(op), (input.shape, None if weights is None else weights.shape)
    ctx.save_for_backward(indices, applied, None if applied is None else input)


def _fit(tensor: Tensor, rows: int) -> Tensor:
    """Combine's inputs may have fewer rows than the capacity, or more."""
    if isinstance(rows, int) and rows > tensor.shape[0]:
        return pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, rows - tensor.shape[0]))
    return tensor[:rows]


def _combine_backward(ctx: Any, out: Tensor, sums: Tensor) -> tuple[Any, ...]:
    (indices, applied, input), (shape, weights_shape) = ctx.saved_tensors, ctx.shapes
    tokens, summed = indices.shape[0], weights_shape is not None
    rows, weights, *_ = torch.ops.mori.dispatch(
        ctx.calls.name, out[:tokens], sums[:tokens] if summed else None, None, indices, ctx.grid,
        "none", None, None,
    )  # fmt: skip
    rows, of_applied = _fit(rows, shape[0]), None
    if summed:
        weights = _fit(weights.flatten(0, -len(weights_shape)), weights_shape[0])
    if applied is not None:
        of_applied = _fit((rows.float() * input.float()).sum(-1), applied.shape[0])
        rows = (rows * _fit(applied, shape[0])[..., None]).to(rows.dtype)
    return None, rows, weights if summed else None, None, None, of_applied, *(None,) * 6


def _define(schema: str, real: Any, fake: Any, backward: Any = None, save: Any = None) -> None:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mori::{name}", fake, lib=_library)
    if backward:
        torch.library.register_autograd(f"mori::{name}", backward, setup_context=save, lib=_library)
    # Every rank must make the same calls in the same order, whichever results its graph uses.
    kinds = getattr(effects, "EffectType", None) or effects._EffectType
    effects._register_effectful_op(getattr(torch.ops.mori, name).default, kinds.ORDERED)


# Its results are those of _rows.Received, and then a link. Combine takes the link, so that a
# backward pass reaches the dispatch even on a rank whose experts used no row. `trains` says
# whether the program's call needs a gradient, and is None in the backward of a combine.
_define(
    "dispatch(str op, Tensor input, Tensor? weights, Tensor? scales, Tensor indices, int[] grid, "
    f"str? quant_type, str? scale_format, bool? trains) -> ({', '.join(['Tensor'] * 9)})",
    _dispatch, _fake_dispatch, _dispatch_backward, _save_dispatch,
)  # fmt: skip
# Of the dispatch that has just given `count`. It differs from call to call, unlike its results.
_define("routing(str op, Tensor count) -> Tensor", _routing, _fake_routing)
# `indices` are the sent ones. `applied` tells the gradient what the routing multiplies each row by.
# It `answers` the program's "latest" dispatch, or one whose routing was "given"; or it routes
# "anew", by a dispatch of narrow rows with no weights.
_define(
    "combine(str op, Tensor input, Tensor? weights, Tensor indices, Tensor? routing, "
    "Tensor? applied, Tensor? link, SymInt out_rows, int[] grid, bool external, str answers, "
    "bool trains) -> (Tensor, Tensor)",
    _combine, _fake_combine, _combine_backward, _save_combine,
)  # fmt: skip
