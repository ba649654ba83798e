"""Backward passes through dispatch and combine, against layers that are not split."""

import gc
import weakref

import layers
import mori
import torch
from epv2 import GRIDS, SHAPE, connect
from layers import WIDTH, Model, close, poison, small_op
from moe import EXPERTS, Step, answers, make_op, unset_memory_is_poisoned
from mori.ops import EpDispatchCombineKernelType as Kernel
from mori.ops import dispatch_combine_v2 as v2
from nodes import two_nodes
from ranks import RANK, RANKS, gather, raises, same
from torch.autograd import forward_ad

CASES = (
    (layers.flat, {}),
    (layers.sparse, {}),
    (layers.halves, dict(kernel_type=Kernel.AsyncLL)),
    (layers.by_expert, dict(layout="expert", expert_alignment=4)),
    (layers.in_3d, dict(layout="padded")),
    (layers.in_3d, dict(use_external_inp_buf=False, max_total_recv_tokens=20 * RANKS)),
)


def v2_op(comm, **changes):
    shape = SHAPE | dict(hidden_dim=WIDTH, data_type=torch.float32)
    return v2.EpDispatchCombineOp(v2.EpDispatchCombineConfig(**shape | changes, **GRIDS), comm)


def check_every_case():
    for moe, options in CASES:
        op, model = poison(small_op(**options)), Model()
        with unset_memory_is_poisoned():
            model.check(model(moe, op))


def test_layers_that_share_an_op():
    check_every_case()


def test_layers_across_nodes():
    with two_nodes():
        check_every_case()


def test_ranks_that_are_sent_nothing():
    model = Model(among=EXPERTS)
    model.check(model(layers.sparse, small_op()))


def test_epv2():
    with connect() as comm:
        for changes in ({}, dict(combine_mode="scatter"), dict(enable_std_moe=True)):
            model = Model()
            model.check(model(layers.version_2, v2_op(comm, **changes)))


def test_trained_experts_behind_inputs_that_need_no_gradient():
    """Such a dispatch returns views, which the next layer's overwrites."""
    for moe, options in CASES[1:2] + CASES[3:]:
        op = poison(small_op(**options))
        for _ in range(2):
            model = Model(frozen=True)
            model.check(model(moe, op))


def test_two_batches_in_flight_and_a_backward_pass_between():
    op, first, second = small_op(), Model(), Model(3)
    done = first(layers.flat, op)

    def interrupted(op, matrices, x, weights, ids):
        nonlocal done
        rows, weights, _, got, _, routing = op.dispatch(x, weights, None, ids, return_routing=True)
        if done is not None:
            done = first.check(done)
        op.dispatch(*Step(2, torch.float32, WIDTH).inputs)
        out = layers.flat_experts(matrices, rows, weights, got)
        return op.combine(out, None, ids, routing=routing)[0][: len(x)]

    second.check(second(interrupted, op))


def test_summed_weights_and_a_replay():
    for layout in ("flat", "expert"):
        op, step = small_op(layout=layout), Step(dtype=torch.float32, width=WIDTH)
        x, weights, ids = step.x.requires_grad_(), step.weights.requires_grad_(), step.ids
        routing = op.dispatch(x.detach() * 0, None, None, ids, return_routing=True)[5]
        rows = op.dispatch(x, weights, None, ids * 0, routing=routing)[0]
        out, sums = op.combine(rows, weights, ids, routing=routing)
        places = ids // EXPERTS if layout == "flat" else ids
        copies = torch.tensor([[len(set(each) - {-1})] for each in places.tolist()]).to(x)
        factors = copies if layout == "flat" else (weights * (ids >= 0)).sum(1, keepdim=True)

        def gradients(out, sums, x=x, weights=weights):
            loss = out.sin().sum() + sums.sin().sum()
            first = torch.autograd.grad(loss, (x, weights), create_graph=True)
            return first, torch.autograd.grad(sum(each.sum() for each in first), (x, weights))

        got, wanted = gradients(out, sums), gradients(x * factors, weights * copies)
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


def test_bf16_rows():
    op, step = make_op(), Step()
    x, y = step.x.requires_grad_(), answers().requires_grad_()
    rows = op.dispatch(*step.inputs)[0]
    out, given, arriving = op.combine(y, None, step.ids)[0], answers(step.tokens), answers()
    torch.autograd.backward((rows, out[: step.tokens]), (arriving, given))
    same(x.grad, step.combined(arriving))
    same(y.grad[: step.count], step.received(given))
    assert not y.grad[step.count :].any() and not out[step.tokens :].any()


def test_inference_gets_the_buffers_themselves():
    op, step, y = make_op(), Step(), answers().requires_grad_()
    step.x.requires_grad_()
    seen = []
    for mode in (torch.no_grad, torch.inference_mode, torch.no_grad):
        with mode():
            seen.append((op.dispatch(*step.inputs)[0], op.combine(y, None, step.ids)[0]))
    assert all(rows is seen[0][0] and out is seen[0][1] for rows, out in seen)


def test_a_view_that_was_overwritten_stops_a_backward_pass():
    op, step, y = make_op(), Step(), answers()
    factor = torch.ones_like(y[0]).requires_grad_()
    for call in (lambda: op.dispatch(*step.inputs), lambda: op.combine(y, None, step.ids)):
        loss = (call()[0] * factor).sum()
        call()
        with raises(RuntimeError, "modified by an inplace operation"):
            loss.backward()
        # Nor does what one step wrote in place leave its history to the next.
        assert call()[0].add_(factor).requires_grad and not call()[0].requires_grad


def test_an_overwritten_view_stops_a_backward_pass_after_another_has_restored_it():
    op, step, y = make_op(), Step(), answers().requires_grad_()
    op.dispatch(*step.inputs)
    first = op.combine(y, None, step.ids)[0].sum()
    second = (op.dispatch(*step.inputs)[0] * y).sum()
    first.backward()
    op.dispatch(*step.inputs)
    with raises(RuntimeError, "modified by an inplace operation"):
        second.backward()


def test_a_mode_without_a_gradient_raises():
    step, y = Step(), answers().requires_grad_()
    x, scales = step.x.clone().requires_grad_(), torch.ones_like(step.weights).requires_grad_()
    for options, inputs, pattern in (
        (dict(dispatch_quant_type="mxfp8"), (x, None, None), "quantises to mxfp8"),
        (dict(mask_late_ranks=True), (x, None, None), "mask_late_ranks"),
        (dict(quant_type="fp8_blockwise"), (x, None, None), "quant_type"),
        (dict(scale_dim=16), (step.x, None, scales), "scales"),
        ({}, (x.to(torch.float8_e4m3fn), None, None), "input is torch.float8_e4m3fn, with shape"),
    ):
        op = make_op(**options)
        with raises(NotImplementedError, f"a gradient is needed, and .*{pattern}"):
            op.dispatch(*inputs, step.ids)
        with torch.no_grad():
            op.dispatch(*inputs, step.ids)
        if "quant_type" in options or "mask_late_ranks" in options:
            with raises(NotImplementedError, pattern):
                op.combine(y, None, step.ids)
    op = make_op(use_external_inp_buf=False)
    rows = op.dispatch(*step.inputs)[0]
    op.get_registered_combine_input_buffer(y.dtype).copy_(y)
    with raises(NotImplementedError, "a zero-copy combine has none"):
        op.combine(rows, None, step.ids)
    op = make_op(layout="padded")
    rows = op.dispatch(x, step.weights.clone().requires_grad_(), None, step.ids)[0]
    op.combine(rows, None, step.ids)
    with raises(NotImplementedError, "an earlier combine"):
        op.combine(rows, None, step.ids)


def test_a_backward_pass_ends_a_dispatch_that_kept_no_routing():
    op, model, step = small_op(), Model(), Step(dtype=torch.float32, width=WIDTH)
    out = model(layers.flat, op)
    rows = op.dispatch(*step.inputs)[0].clone()
    model.check(out)
    with raises(mori.Error, "no dispatch to answer"):
        op.combine(rows, None, step.ids)


def test_a_rank_that_skips_its_backward_pass_fails_the_job():
    op, model = small_op(timeout_seconds=20), Model(4)
    out = model(layers.flat, op)
    with raises(mori.Error, "differ|disagree|another"):
        out.sum().backward() if RANK else model(layers.flat, op)
        op.synchronize()


def test_ranks_that_differ_in_requires_grad_are_told_so():
    def check():
        for call in ("dispatch", "combine"):
            op, step = make_op(timeout_seconds=20), Step(5 * RANK)
            step.x.requires_grad_(call == "dispatch" and RANK > 0)
            with raises(mori.Error, f"{call} .* differ") as failure:
                op.dispatch(*step.inputs)
                op.combine(answers().requires_grad_(RANK > 0), None, step.ids)
                op.synchronize()
            # A rank that a peer's notice reaches first knows only that the calls differ.
            assert any(gather("requires_grad" in failure[0]))
            op.close()

    check()
    with two_nodes():
        check()


def test_rows_that_differ_in_size_are_named_in_training_too():
    op, step = make_op(), Step(width=4 if RANK else 8)
    with raises(mori.Error, "rows of (8|16) bytes, and this rank of (8|16)\\b|call that differs"):
        op.dispatch(step.x.requires_grad_(), None, None, step.ids)
        op.synchronize()


def test_writes_to_what_was_received_do_not_change_the_applied_weights():
    def localises(op, matrices, x, weights, ids):
        rows, weights, _, got, _ = op.dispatch(x, weights, None, ids)
        weights.mul_(2), got.sub_(layers.FIRST + 1)
        return op.combine(layers.expert(matrices, rows), None, ids)[0][: len(x)]

    op, model = small_op(layout="padded"), Model()
    model.check(model(localises, op))
    with raises(NotImplementedError, "ids or counts were changed in place"):
        Model(frozen=True)(localises, op)


def test_forward_mode_raises():
    op, step, y = make_op(), Step(), answers()
    with forward_ad.dual_level():
        with raises(NotImplementedError, "input, with shape .* has a tangent"):
            op.dispatch(forward_ad.make_dual(step.x, step.x), None, None, step.ids)
        op.dispatch(*step.inputs)
        with raises(NotImplementedError, "input, with shape .* has a tangent"):
            op.combine(forward_ad.make_dual(y, y), None, step.ids)
        step.check_combine(op.combine(y, None, step.ids)[0], y)


def test_an_op_and_a_graph_keep_each_other_no_longer_than_needed():
    assert not gc.isenabled()
    op, model = small_op(), Model()
    model(layers.flat, op)
    leaf, handle = weakref.ref(model.x), weakref.ref(op._handle)
    model = Model()
    assert leaf() is None
    out = model(layers.flat, op)
    del op
    close(out, model(layers.dense, None))
    model.check(out)
    del out
    assert handle() is None
