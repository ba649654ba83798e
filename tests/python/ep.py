import dataclasses
import gc
import itertools
from unittest import mock

import mori
import torch
from formats import FP4, dequantise, to_e2m1
from moe import (
    EXPERTS,
    HIDDEN,
    TOKENS,
    TOP_K,
    Step,
    answers,
    make_op,
    noise,
    unset_memory_is_poisoned,
)
from mori.ops import EpDispatchCombineKernelType as Kernel
from ranks import DEVICE, RANK, RANKS, raises, same


def test_every_kernel_type_matches_all_to_all():
    for kernel in Kernel:
        op = make_op(kernel_type=kernel, scale_dim=2, scale_type_size=4)
        for dtype in (torch.bfloat16, torch.float32, torch.float16):
            step = Step(dtype=dtype, scales=(2, torch.float32))
            results = op.dispatch(*step.inputs, call_local_expert_count=True)
            step.check_dispatch(results)
            same(op.local_expert_count, step.expert_counts())
            y = answers(dtype=dtype)
            out, weights = op.combine(y, results[1], step.ids, call_reset=True)
            assert (out.shape, weights.shape) == ((TOKENS, HIDDEN), (TOKENS, TOP_K))
            step.check_combine(out, y)
            step.check_combine(weights, results[1])
            op.reset()


def test_results_are_views_and_are_not_copied():
    op, step = make_op(), Step()
    empty_scales = torch.empty(step.tokens, 0, dtype=torch.float8_e4m3fnuz, device=DEVICE)
    with torch.inference_mode():
        first = op.dispatch(step.x, step.weights, empty_scales, step.ids)
    assert first[2] is None and first[0].shape == (op.max_num_tokens_to_recv(), HIDDEN)
    first[0].mul_(1)
    later = Step()
    op.dispatch(*later.inputs)
    later.check_dispatch(first)
    del op
    gc.collect()
    other = make_op()
    other.dispatch(*Step().inputs)
    later.check_dispatch(first)


def test_dropping_an_op_frees_its_part_of_the_heap():
    assert len({make_op().dispatch(*Step(0).inputs)[0].data_ptr() for _ in range(3)}) == 1


def test_narrow_rows_no_weights_and_no_tokens():
    op = make_op()
    for tokens in (0, 7 * (RANK % 2)):
        step = Step(tokens, width=40)
        step.inputs = (step.x, None, None, step.ids)
        step.check_dispatch(op.dispatch(*step.inputs, block_num=4, warp_per_block=2))
        y = answers(step.count, width=72)
        out, weights = op.combine(y, None, step.ids, block_num=2, warp_per_block=4)
        step.check_combine(out, y)
        assert weights is None


def test_origins():
    op, step = make_op(), Step()
    op.dispatch(*step.inputs)
    mine = torch.tensor([[RANK, token] for token in range(step.tokens)], dtype=torch.int32)
    positions = op.get_dispatch_src_token_pos().tolist()
    wanted = step.received(mine).tolist()
    assert positions == [rank * RANKS * TOKENS + token for rank, token in wanted]
    assert [list(op.decode_send_flat_idx(position)) for position in positions] == wanted


def test_either_combine_mode_works_on_every_op():
    for external, both in itertools.product((False, True), repeat=2):
        op = make_op(use_external_inp_buf=external, both_combine_modes=both)
        step, y, other = Step(), answers(), answers()
        x = op.dispatch(*step.inputs)[0]
        choices = (0, -1) if external else (-1, 1)
        with raises(ValueError, "never asked for"):
            op.combine(y, None, step.ids, use_external_inp_buf=choices[0])
        op.get_registered_combine_input_buffer(torch.bfloat16).copy_(y)
        with mock.patch("mori.ops._calls.warn_once") as warn:
            for _ in range(2):
                out = op.combine(x, None, step.ids, use_external_inp_buf=choices[0])[0]
                step.check_combine(out, y)
                given = other[: step.count]
                out = op.combine(given, None, step.ids, use_external_inp_buf=choices[1])[0]
                step.check_combine(out, other)
        assert warn.call_count == (0 if both else 2)


def test_an_op_reserves_heap_for_one_combine_mode():
    def heap_bytes(**options):
        op = make_op(**options)
        op.get_registered_combine_input_buffer(torch.bfloat16)
        # No gap that earlier tests have left is this large.
        after = mori.shmem.shmem_malloc(8 << 20)
        mori.shmem.shmem_free(after)
        return after - op.dispatch(*Step(0).inputs)[0].data_ptr()

    one_buffer = RANKS * TOKENS * HIDDEN * 4
    both = heap_bytes(both_combine_modes=True)
    assert both - heap_bytes() == both - heap_bytes(use_external_inp_buf=False) == one_buffer


def test_split_calls():
    for kernel in (Kernel.AsyncLL, Kernel.IntraNode):
        op, step, y = make_op(kernel_type=kernel), Step(), answers()
        with raises(mori.Error, "must follow dispatch_send"):
            op.dispatch_recv()
        results = op.dispatch_send(*step.inputs)
        op.dispatch_recv(call_local_expert_count=True)
        step.check_dispatch(results)
        same(op.local_expert_count, step.expert_counts())
        out, _ = op.combine_send(y, None, step.ids)
        op.combine_recv()
        step.check_combine(out, y)
        with raises(mori.Error, "must follow combine_send"):
            op.combine_recv()


def test_a_send_does_not_wait_for_peers():
    op, step, y = make_op(kernel_type=Kernel.AsyncLL), Step(), answers()
    op.dispatch(*step.inputs)
    op.dispatch_recv()
    for turn in range(RANKS):
        if turn == RANK:
            out, _ = op.combine_send(y, None, step.ids)
        torch.distributed.barrier()
    op.combine_recv()
    step.check_combine(out, y)


def test_routing_handles():
    op, first, second, y = make_op(), Step(), Step(3), answers()
    *results, routing = op.dispatch(*first.inputs, return_routing=True)
    first.check_dispatch(results)
    op.dispatch(*second.inputs)
    first.check_combine(op.combine(y, None, first.ids, routing=routing)[0], y)
    assert int(routing.total_recv_token_num) == first.count
    first.x.normal_()
    elsewhere = torch.zeros_like(first.ids)
    first.check_dispatch(op.dispatch(first.x, first.weights, None, elsewhere, routing=routing))
    with raises(ValueError, "exclude each other"):
        op.dispatch(*first.inputs, routing=routing, return_routing=True)
    with raises(ValueError, "a replay of"):
        op.dispatch(*second.inputs, routing=routing)
    with raises(ValueError, "another op"):
        make_op().dispatch(*first.inputs, routing=routing)


def test_a_routing_has_its_maps_and_is_made_again_from_copies():
    op, step, y = make_op(), Step(), answers()
    with unset_memory_is_poisoned():
        *_, count, routing = op.dispatch(*step.inputs, return_routing=True)
    origins = op.get_dispatch_src_token_pos()
    op.dispatch(*Step(2).inputs)
    destinations, _, sends, total, sources = routing.tensors()
    assert int(count) == int(total) == step.count
    same(sources[: step.count], origins)
    stride, wanted = op.max_num_tokens_to_send(), []
    for token, ids in enumerate((step.ids // EXPERTS).tolist()):
        for slot, to in enumerate(ids):
            unused = to < 0 or to in ids[:slot]
            wanted.append(
                RANKS * stride if unused else to * stride + step.to[to].tolist().index(token)
            )
    assert destinations.tolist() == wanted
    goes = (step.ids >= 0).any(1)
    same(sends[goes], torch.arange(int(goes.sum())).int())

    copies = [each.cpu().clone().to(DEVICE) for each in routing.tensors()]
    del routing
    again = mori.ops.EpDispatchRoutingHandle.from_tensors(copies, step.tokens)
    step.check_combine(op.combine(y, None, step.ids, routing=again)[0], y)
    step.check_dispatch(op.dispatch(*step.inputs, routing=again))
    with raises(ValueError, f"cur_rank_num_token is 0; expected the dispatch's {step.tokens}"):
        op.combine(y, None, step.ids, routing=type(again).from_tensors(copies))
    with raises(TypeError, "routing is a list; expected .*from_tensors"):
        op.combine(y, None, step.ids, routing=copies)
    copies[1] = copies[1][:-4]
    with raises(ValueError, "inter_node_disp_dest_tok_id_map has shape"):
        op.combine(y, None, step.ids, routing=type(again).from_tensors(copies, step.tokens))


def test_counting_experts_by_address():
    op, step = make_op(), Step()
    *_, ids, count = op.dispatch(*step.inputs)
    counts = torch.full((EXPERTS + 1,), 77, dtype=torch.int32, device=DEVICE)
    addresses = (ids.data_ptr(), count.data_ptr(), counts.data_ptr())
    mori.ops.launch_local_expert_count(op.config, *addresses)
    assert counts.tolist() == [*step.expert_counts().tolist(), 77]
    count.zero_()
    mori.ops.launch_local_expert_count(op.config, *addresses)
    assert counts.tolist() == [0] * EXPERTS + [77]
    with raises(ValueError, "counts is NULL"):
        mori.ops.launch_local_expert_count(op.config, *addresses[:2], 0)


def test_the_fp8_of_combine_is_the_devices_own():
    chip = mock.Mock(kind=mori._abi.MORI_DEVICE_HIP)
    for arch, largest in (("gfx942:sramecc+:xnack-", 240), ("gfx950", 448)):
        with mock.patch("torch.cuda.get_device_properties") as properties:
            properties().gcnArchName = arch
            kind = mori.ops._config.own_fp8(chip)
        with mock.patch("mori.ops._config.own_fp8", return_value=kind):
            op = make_op(quant_type=mori.ops.EpDispatchCombineQuantType.Fp8DirectCast)
        step = Step(2)
        op.dispatch(step.x, None, None, torch.zeros_like(step.ids))
        out = op.combine(torch.full_like(answers(), 1e4), None, step.ids)[0]
        assert out[:2].unique().tolist() == [largest]


def test_fp4_rows_are_added_and_rounded_once():
    for external in (True, False):
        op, step = make_op(use_external_inp_buf=external), Step()
        y = noise(RANKS * TOKENS, HIDDEN // 2, FP4).to(DEVICE)
        buffer = op.get_registered_combine_input_buffer(FP4, HIDDEN // 2)
        buffer.view(torch.uint8).copy_(y.view(torch.uint8))
        op.dispatch(*step.inputs)
        out = op.combine_send(y, None, step.ids)[0]
        op.combine_recv()
        sums = step.combined(dequantise(y.cpu(), torch.ones(len(y), 1)))
        got, wanted = (dequantise(each, torch.ones(1, 1)) for each in (out.cpu(), to_e2m1(sums)))
        assert torch.equal(got[: step.tokens], wanted)
        same(buffer, y)
    op = make_op(max_token_type_size=1, hidden_dim=HIDDEN // 2)
    op.dispatch(y[: step.tokens], None, None, step.ids)
    with raises(ValueError, "raise max_token_type_size"):
        op.combine(y, None, step.ids)


def test_a_direct_cast_leaves_other_types_than_bf16_alone():
    op, step, y = make_op(quant_type="fp8_direct_cast"), Step(), answers(dtype=torch.float32)
    op.dispatch(*step.inputs)
    step.check_combine(op.combine(y, None, step.ids)[0], y)


def test_groups_by_expert():
    op, step = make_op(), Step(dtype=torch.float32)
    x, counts, origins, layout = op.dispatch_standard_moe(*step.inputs)
    assert x.shape == (EXPERTS, RANKS * TOKENS, HIDDEN) and not layout.numel()
    same(counts, step.expert_counts())
    ids, rows = step.received(step.ids), step.received(step.x)
    codes = step.received(RANK * RANKS * TOKENS + torch.arange(step.tokens).int()[:, None])
    for expert, count in enumerate(counts.tolist()):
        chosen = (ids == RANK * EXPERTS + expert).any(1)
        same(x[expert, :count], rows[chosen])
        same(origins[expert, :count], codes[chosen, 0])
        x[expert] *= RANK * EXPERTS + expert + 1
    wanted = step.x * (step.weights * (step.ids + 1)).sum(1, keepdim=True)
    torch.testing.assert_close(op.combine_standard_moe(x, None, step.ids)[0][: step.tokens], wanted)
    y = op.convert_combine_input(x, origins, layout)
    torch.testing.assert_close(op.combine(y, None, step.ids)[0][: step.tokens], wanted)
    with raises(ValueError, "not the tensor that dispatch"):
        op.convert_dispatch_output(step.x, step.ids)


def test_combine_takes_the_received_indices_too():
    op, step, y = make_op(), Step(), answers()
    received = op.dispatch(*step.inputs)[3]
    for indices in (received, received[: step.count], received.clone(), step.ids):
        step.check_combine(op.combine(y, None, indices)[0], y)
    with raises(ValueError, rf"indices has shape \[{step.tokens}, 1\]; expected .*rows, {TOP_K}"):
        op.combine(y, None, step.ids[:, :1].contiguous())


def test_own_weights_in_combine():
    op, step, y = make_op(), Step(), answers()
    received = op.dispatch(*step.inputs)[1]
    step.check_combine(op.combine(y, step.weights, step.ids)[1], received)
    routing = op.dispatch(*step.inputs, return_routing=True)[5]
    step.check_combine(op.combine(y, step.weights, step.ids, routing=routing)[1], received)
    copy = received.clone()
    op.dispatch(*Step().inputs)
    with raises(ValueError, "a later one has overwritten"):
        op.combine(y, step.weights, step.ids, routing=routing)
    step.check_combine(op.combine(y, copy, step.ids, routing=routing)[1], copy)


def test_bad_tensors_raise_and_harm_nothing():
    op, step, y = (
        make_op(scale_dim=2, scale_type_size=4),
        Step(scales=(2, torch.float32)),
        answers(),
    )
    x, weights, scales, ids = step.inputs
    with raises(mori.Error, "no dispatch"):
        op.combine(y, None, ids)
    elsewhere = "meta" if DEVICE == "cpu" else "cpu"
    for place, name in enumerate(("input", "weights", "scales", "indices")):
        good = step.inputs[place]
        for bad, kind, pattern in (
            (good.to(elsewhere), ValueError, f"{name} is on {elsewhere}"),
            (good.repeat(1, 2)[:, ::2], ValueError, f"{name} has strides"),
            (good.flatten(), ValueError, f"{name} has shape"),
            (good.repeat(TOKENS, 1), ValueError, f"{name} has shape"),
            (good.tolist(), TypeError, f"{name} is a list"),
            (good.double(), (TypeError, ValueError), f"{name} (is torch.float64|has shape)"),
        ):
            with raises(kind, pattern):
                op.dispatch(*step.inputs[:place], bad, *step.inputs[place + 1 :])
    with raises(ValueError, "hidden_dim . max_token_type_size"):
        op.dispatch(x.repeat(1, 3), weights, scales, ids)
    with raises(ValueError, "block_num is 4294967296"):
        op.dispatch(*step.inputs, block_num=2**32)
    step.check_dispatch(op.dispatch(*step.inputs))
    for bad, kind, pattern in (
        ((y.t(), None, ids), ValueError, "input has strides"),
        ((y.long(), None, ids), TypeError, "input is torch.int64"),
        ((y.to(elsewhere), None, ids), ValueError, "input is on"),
        ((y, weights.half(), ids), TypeError, "weights is torch.float16"),
        ((y, None, ids.long()), TypeError, "indices is torch.int64"),
    ):
        with raises(kind, pattern):
            op.combine(*bad)
    step.check_combine(op.combine(y, None, ids)[0], y)
    op.close()
    with raises(mori.Error, "was closed"):
        op.dispatch(*step.inputs)


def test_bad_ids_raise_at_the_end_of_the_round_and_the_op_goes_on():
    for kernel in (Kernel.IntraNode, Kernel.AsyncLL):
        op, step, y = make_op(kernel_type=kernel), Step(), answers()
        ids = torch.where(step.ids < 0, RANKS * EXPERTS, step.ids)
        bad = int((step.ids < 0).sum())
        op.dispatch_send(step.x, step.weights, None, ids)
        op.dispatch_recv()
        out, _ = op.combine_send(y, None, ids)
        with raises(ValueError, f"{bad} expert ids were neither -1 nor 0 to"):
            op.combine_recv()
            op.synchronize()
        step.check_combine(out, y)
        step.check_dispatch(op.dispatch(*step.inputs))
        step.check_combine(op.combine(y, None, step.ids)[0], y)
        op.synchronize()


def test_too_few_rows_for_combine():
    for rows_short, weights_short in ((1, 0), (0, 1)):
        op, step = make_op(), Step()
        weights = op.dispatch(*step.inputs)[1]
        y = answers(step.count)
        step.check_combine(op.combine(y, weights[: step.count], step.ids)[0], y)
        with raises(ValueError, "were received"):
            op.combine(y[rows_short:], weights[: step.count - weights_short], step.ids)
            op.synchronize()


def test_launch_configs():
    assert make_op().get_launch_config(False, 4, warp_per_block=2) == (4, -1, 2)
    with mock.patch.dict("os.environ", MORI_EP_LAUNCH_CONFIG_MODE="AUTO"):
        assert make_op(block_num=0).get_launch_config(block_num=4) == (-1, -1, -1)


def test_bad_configs():
    fields = dataclasses.fields(mori.ops.EpDispatchCombineConfig)
    assert len([field for field in fields if not field.kw_only]) == 19
    for change, kind, pattern in (
        ({"rank": RANKS}, ValueError, "the config is for rank"),
        ({"max_token_type_size": 3}, ValueError, "expected 1, 2 or 4"),
        ({"hidden_dim": 2**32 + 8}, ValueError, "hidden_dim is"),
        ({"num_experts_per_token": 1.5}, TypeError, "expected an integer"),
        ({"kernel_type": 9}, ValueError, "not a valid"),
        ({"quant_type": "int8"}, ValueError, "quant_type is 'int8'"),
        ({"hidden_dim": 64 + RANK}, ValueError, "hidden is"),
        ({"max_num_inp_token_per_rank": 1 << 20}, mori.Error, "MORI_SHMEM_HEAP_SIZE"),
    ):
        with raises(kind, pattern):
            make_op(**change)


def test_overflow_raises():
    op, step = make_op(max_total_recv_tokens=RANKS + 1), Step()
    assert op.max_num_tokens_to_recv() == 2 * RANKS
    with raises(mori.Error, "has room for|too many rows"):
        op.dispatch(step.x, None, None, torch.zeros_like(step.ids))
        op.synchronize()
