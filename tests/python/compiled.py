"""usage: torchrun --nproc-per-node N compiled.py [PART OF A TEST'S NAME...]

torch.compile, the operators and checkpoints. They load PyTorch's compiler, which takes seconds.
"""

import functools
import os
import sys

import layers
import mori
import ranks
import torch
from epv2 import connect
from gradients import CASES, v2_op
from layers import Model, close, poison, small_op
from moe import Step, answers, make_op
from ranks import DEVICE, raises, same
from torch.utils.checkpoint import checkpoint

FULL = bool(os.environ.get("MORI_TEST_FULL"))


def compile(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


def test_checkpoints():
    for moe, options in (CASES[1], CASES[3]):
        for reentrant, frozen in ((True, False), (False, False), (False, True)):
            op, model = poison(small_op(**options)), Model(frozen=frozen)
            model.check(model(moe, op, functools.partial(checkpoint, use_reentrant=reentrant)))


def test_a_checkpoint_that_repeats_one_of_the_two_calls_needs_the_routing():
    saving = functools.partial(checkpoint, use_reentrant=False)

    def apart(op, matrices, x, weights, ids, routes=False, between=lambda: None, wrap=saving):
        rows, weights, _, got, _, routing = op.dispatch(x, weights, None, ids, return_routing=True)
        between()

        def finish(rows, weights):
            out = layers.flat_experts(matrices, rows, weights, got)
            return op.combine(out, None, ids, routing=routing if routes else None)[0][: len(x)]

        return wrap(finish, rows, weights)

    def backward():
        Model()(layers.flat, op, saving).sum().backward()

    op, model = small_op(), Model()
    for options in ({}, dict(between=backward, wrap=lambda finish, *rest: finish(*rest))):
        with raises(mori.Error, "a checkpoint has repeated only one"):
            model.check(model(functools.partial(apart, **options), op))
        model.check(model(functools.partial(apart, routes=True, **options), op))


def test_opcheck():
    cases = [dict(layout="padded"), dict(dispatch_quant_type="mxfp8", scale_layout="column"), {}]
    for options in cases if FULL else cases[:1]:
        op, step, grid = make_op(**options), Step(3), (-1, -1, -1)
        name, trains = op._calls.name, "dispatch_quant_type" not in options
        x, weights = step.x.requires_grad_(trains), step.weights.requires_grad_(trains)
        args = (name, x, weights, None, step.ids, grid, None, None, trains)
        torch.library.opcheck(torch.ops.mori.dispatch.default, args)
        rows, weights, _, _, count, *_ = (each.detach() for each in torch.ops.mori.dispatch(*args))
        torch.library.opcheck(torch.ops.mori.routing.default, (name, count))
        routing = torch.ops.mori.routing(name, count)
        y = torch.randn(rows.shape).to(x).requires_grad_()
        applied = weights[..., 0].clone().requires_grad_() if "layout" in options else None
        for rest in (
            (routing, applied, None, 5, grid, True, "given", True),
            (None,) * 3 + (3, grid, True, "anew", False),
        ):
            args = (name, y, weights.requires_grad_(), step.ids, *rest)
            torch.library.opcheck(torch.ops.mori.combine.default, args)


def test_one_graph_trains():
    for moe, options in CASES[:1] + CASES[2:] if FULL else CASES[:1]:
        op, model = poison(small_op(**options)), Model()
        whole = compile(lambda model, moe=moe, op=op: model(moe, op))
        model.check(whole(model))
        with torch.compiler.set_stance("fail_on_recompile"):
            for model in (Model(), Model()):
                model.check(whole(model))


def test_one_graph_serves_every_batch_size():
    op = make_op(use_external_inp_buf=False, dispatch_quant_type="fp8_blockwise")
    buffer = op.get_registered_combine_input_buffer(torch.bfloat16)

    def layer(x, weights, ids, y):
        results = op.dispatch(x, weights, None, ids)
        buffer.copy_(y)
        return results, op.local_expert_count, op.combine(x, weights, ids)

    whole = compile(layer, dynamic=True)
    for turn, tokens in enumerate((5, 9, 17)):
        step, y = Step(tokens), answers()
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results, counts, (out, sums) = whole(step.x, step.weights, step.ids, y)
        for got, wanted in zip(results, op.dispatch(*step.inputs), strict=True):
            same(got[: step.count], wanted[: step.count])
        same(counts, step.expert_counts())
        step.check_combine(out, y)
        step.check_combine(sums, results[1])


def full_test_epv2_in_one_graph():
    with connect() as comm:
        for changes in ({}, dict(enable_std_moe=True)):
            op, model = v2_op(comm, **changes), Model()
            model.check(compile(lambda model, op=op: model(layers.version_2, op))(model))


def full_test_graphs_that_break():
    """In the experts, at a checkpoint, and between a dispatch outside and its combine."""

    def partly(op, matrices, x, weights, ids):
        rows, weights, _, got, count = op.dispatch(x, weights, None, ids)
        return rest(op, matrices, *(each[: int(count)] for each in (rows, weights, got)), ids)

    def finish(op, matrices, rows, weights, got, ids):
        return op.combine(layers.flat_experts(matrices, rows, weights, got), None, ids)[0][
            : len(ids)
        ]

    op, saving = small_op(), functools.partial(checkpoint, use_reentrant=False)
    for frozen in (False, True):
        model = Model(frozen=frozen)
        model.check(compile(model.__call__, fullgraph=False)(layers.sparse, op))
        model.check(compile(model.__call__, fullgraph=False)(layers.sparse, op, saving))
        model.check(model(compile(layers.flat), op, saving))
        rest = compile(finish, fullgraph=False)
        model.check(model(partly, op))


def full_test_a_rank_that_runs_eagerly_among_compiled_ones():
    op, model = small_op(), Model()
    moe = compile(layers.flat) if ranks.RANK else layers.flat
    model.check(model(moe, op))
    with torch.no_grad():
        close(model(moe, op), model(layers.dense, None))
    # The compiler holds it on some ranks only.
    op.close()


def full_test_a_call_whose_result_is_unused_is_still_made():
    op, step = make_op(), Step()

    def only_sends(*inputs):
        op.dispatch(*inputs)

    if ranks.RANK:
        step.check_dispatch(op.dispatch(*step.inputs))
    else:
        compile(only_sends, "inductor")(*step.inputs)
        step.check_dispatch(op._round.got[:5])
    op.close()


def full_test_bad_tensors_are_named_in_a_graph():
    op, step = make_op(), Step()
    with raises(TypeError, r"indices is torch.int64, with shape \[\d+, 4\]; expected torch.int32"):
        compile(op.dispatch)(step.x, None, None, step.ids.long())
    with raises(Exception, r"input has shape \[\d+\]; expected \[tokens, hidden\]"):
        compile(op.dispatch)(step.x.flatten(), None, None, step.ids)


def full_test_inductor():
    for mode in (None, "reduce-overhead") if DEVICE == "cuda" else (None,):
        op = poison(small_op())
        whole = compile(lambda model, op=op: model(layers.flat, op), "inductor", mode=mode)
        for _ in range(4):
            model = Model()
            model.check(whole(model).clone())
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
        with torch.no_grad():
            close(whole(model), model(layers.dense, None))


if __name__ == "__main__":
    if FULL:
        globals().update({name[5:]: it for name, it in globals().items() if name[:5] == "full_"})
    ranks.start()
    mori.shmem.shmem_torch_process_group_init("default", device=DEVICE)
    ranks.run(sys.modules[__name__])
    mori.shmem.shmem_finalize()
    torch.distributed.destroy_process_group()
