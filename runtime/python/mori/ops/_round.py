"""A dispatch and its combine through the operators: for gradients, and under torch.compile."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mori import _abi
from mori.ops import _rows
from mori.ops._calls import Calls, Combined, Grid
from mori.ops._rows import Received

_DIFFERENTIABLE = (torch.float32, torch.bfloat16, torch.float16)
_keep_version = torch.autograd._unsafe_preserve_version_counter


class Round(NamedTuple):
    """What a combine needs of its dispatch."""

    sent_ids: Tensor
    sent_weights: Tensor | None
    routing: Tensor | None  # None is the handle's latest
    got: Received | None  # None once the op's buffers have been overwritten
    link: Tensor | None = None  # None if `got` is the op's buffers themselves
    # In a layout by expert, what combine multiplies each row by. The caller may write to `got`.
    applied: Tensor | None = None
    spent: bool = False  # a combine has taken its history
    changed: bool = False  # the caller has written to the buffers that `applied` would follow from

    def has_history(self) -> bool:
        return self.link is not None and self.link.requires_grad


def need_gradient(first: object, second: object, third: object = None) -> bool:
    """In grad mode. What is no tensor is refused later, by name."""
    return (
        getattr(first, "requires_grad", False)
        or (second is not None and getattr(second, "requires_grad", False))
        or (third is not None and getattr(third, "requires_grad", False))
    )


def are_the_sent(weights: Tensor, sent: Tensor | None) -> bool:
    """The very weights that were dispatched stand for the copies that were received."""
    if sent is None or not isinstance(weights, Tensor):
        return False
    return weights is sent or (
        not is_compiling() and weights.shape == sent.shape and weights.data_ptr() == sent.data_ptr()
    )


def received_weights(got: Received | None) -> Tensor | None:
    if got is None:
        raise ValueError(
            "weights are those given to dispatch, and a later one has overwritten those "
            "received; pass a copy of them"
        )
    return got.weights


def refuse_gradient(cause: str, remedy: str) -> None:
    raise NotImplementedError(
        f"a gradient is needed, and {cause}; {remedy}, or use torch.no_grad()"
    )


def _check_differentiable(calls: Calls, input: Tensor) -> None:
    if calls.masks:
        refuse_gradient("under mask_late_ranks rows can move between calls", "turn that off")
    if calls.wire:
        refuse_gradient("the config's quant_type rounds combine's rows", "set it to 'none'")
    if isinstance(input, Tensor) and input.dtype not in _DIFFERENTIABLE:
        refuse_gradient(
            f"input is {input.dtype}, with shape {list(input.shape)}",
            f"give one of {list(_DIFFERENTIABLE)}",
        )


def dispatch(
    calls: Calls,
    input: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    indices: Tensor,
    grid: Grid,
    quant_type: str | None,
    scale_format: str | None,
) -> Round:
    trains = torch.is_grad_enabled() and need_gradient(input, weights, scales)
    if trains:
        _check_differentiable(calls, input)
        if (quant := quant_type or calls.quant_type).strip().lower() != "none":
            refuse_gradient(f"dispatch quantises to {quant}", "pass quant_type='none'")
        if need_gradient(scales, None):
            refuse_gradient("scales travel as bytes", "pass scales.detach()")
    rows, got_weights, got_scales, ids, count, counts, offsets, origins, link = (
        torch.ops.mori.dispatch(
            calls.name, input, weights, scales, indices, grid, quant_type, scale_format, trains
        )
    )
    got = Received(
        rows,
        None if weights is None else got_weights,
        got_scales if got_scales.dim() > 1 else None,
        ids,
        count,
        counts,
        None if calls.layout == _abi.MORI_EP_LAYOUT_FLAT else offsets,
        origins,
    )
    applied = None
    if torch.is_grad_enabled() and weights is not None and got.expert_offsets is not None:
        applied = _rows.applied_weights(calls, got)
    return Round(indices, weights, torch.ops.mori.routing(calls.name, count), got, link, applied)


def spend(round: Round) -> Round:
    """The op would keep the whole step's autograd graph alive until its next dispatch."""
    got, link = round.got, round.link
    if got is None or link is None or not link.requires_grad:
        return round
    weights = None if got.weights is None else got.weights.detach()
    got = Received(got.rows.detach(), weights, *got[2:])
    return Round(round.sent_ids, None, round.routing, got, link.detach(), None, True)


def check_unspent(round: Round) -> None:
    if round.spent:
        raise NotImplementedError(
            "an earlier combine has taken the history of this dispatch's weights; "
            "pass the routing of dispatch(return_routing=True) to both"
        )


class _Restore(torch.autograd.Function):  # type: ignore[misc]
    """Puts the op's buffers back as the experts saw them, just before the experts' backward.

    A dispatch whose inputs need no gradient returns views, and learns only at the combine that its
    experts are being trained.
    """

    @staticmethod
    def forward(ctx: Any, calls: Calls, got: Received, *inputs: Tensor | None) -> Any:
        views = [view.detach() for view in got if view is not None]
        ctx.calls, ctx.views = calls, [(view, _keep_version(view)) for view in views]
        ctx.save_for_backward(*(view.clone() for view in views))
        return inputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        for (view, its_version), saved in zip(ctx.views, ctx.saved_tensors, strict=True):
            ctx.calls.set_back.append(_keep_version(view))
            with its_version:
                view.copy_(saved)
        return None, None, *gradients


@torch._disable_dynamo  # type: ignore[misc]
def _restoring(calls: Calls, got: Received, input: Tensor, weights: Tensor | None) -> Combined:
    return _Restore.apply(calls, got, input, weights)  # type: ignore[no-any-return]


def _applied(calls: Calls, round: Round) -> Tensor | None:
    got = round.got
    if calls.layout == _abi.MORI_EP_LAYOUT_FLAT:
        return None
    if got is None:
        refuse_gradient(
            "a later dispatch has overwritten the weights that this routing applies",
            "give this routing's dispatch an input that requires a gradient",
        )
    elif got.weights is not None:
        check_unspent(round)
        if round.changed:
            refuse_gradient(
                "the received weights, ids or counts were changed in place", "change copies of them"
            )
        return _rows.applied_weights(calls, got) if round.applied is None else round.applied
    elif round.sent_ids.shape[0] == 0:
        refuse_gradient(
            "a rank with no tokens and no weights cannot tell whether its peers sent any",
            "give every rank's dispatch weights, if empty ones",
        )
    return None


def combine(
    calls: Calls,
    round: Round,
    input: Tensor,
    weights: Tensor | None,
    out_rows: int,
    grid: Grid,
    external: bool,
    answers: str,
) -> Combined:
    ids, applied = round.sent_ids, None
    if weights is not None:
        check_unspent(round)
        if are_the_sent(weights, round.sent_weights):
            weights = received_weights(round.got)
    trains = torch.is_grad_enabled() and (round.has_history() or need_gradient(input, weights))
    if trains:
        _check_differentiable(calls, input)
        applied = _applied(calls, round)
        if round.link is None:
            ids = ids.clone()
            if round.got is not None:
                # The gradient of `applied` would read the input, which may be one of the buffers.
                input = input if applied is None else input.clone()
                input, weights = _restoring(calls, round.got, input, weights)
    out, sums = torch.ops.mori.combine(
        calls.name, input, weights, ids, round.routing, applied, round.link, out_rows, grid,
        external, answers, trains,
    )  # fmt: skip
    return out, None if weights is None else sums
