"""SGLang's own dispatchers, on MORI and on DeepEP."""

import contextlib
import os
from unittest import mock

import fakes
import mori
import torch
from cluster import NODES
from formats import E4M3, FP4, quantise
from layer import EXPERTS, FIRST, HIDDEN, LOCAL, MOST, TOP_K, Batch, flat_experts, grouped_experts
from mori.ops import dispatch_combine_v2
from ranks import RANK, RANKS, gather
from sglang.srt import runtime_context
from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.dp_attention import set_is_extend_in_batch
from sglang.srt.layers.moe.token_dispatcher import deepep, moriep
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import DeepEPMode
from sglang.srt.utils import dispose_tensor


def group_quant(x, block, column_major_scales, scale_ue8m0, **_):
    codes, scales = quantise(x, E4M3, block, "e8m0" if scale_ue8m0 else "f32")
    scales = scales.view(torch.int32) if scale_ue8m0 else scales
    return codes, scales.mT.contiguous().mT if column_major_scales else scales


fakes.check_alias()
runtime_context.get_context().override_server_args().install()
runtime_context.get_parallel().override_permanently(
    tp_size=RANKS, tp_rank=RANK, moe_ep_size=RANKS, moe_ep_rank=RANK, attn_tp_size=RANKS
)
GROUP = GroupCoordinator([list(range(RANKS))], RANK, "gloo", *[False] * 6, group_name="tp")
fakes.pose_as_a_gpu()
moriep.QuantType, moriep.get_hip_quant = fakes.QuantType, fakes.get_hip_quant
moriep._use_aiter, moriep._aiter_supports_mxfp8_dispatch = True, lambda: True
deepep.sglang_per_token_group_quant_fp8 = group_quant
deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM = True
for kind in ("MORI", "DEEPEP"):
    os.environ[f"SGLANG_{kind}_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = str(MOST)
os.environ["MORI_SHMEM_HEAP_SIZE"] = "256M"

SHAPE = dict(
    router_topk=TOP_K,
    num_experts=EXPERTS,
    num_local_experts=LOCAL,
    hidden_size=HIDDEN,
    params_dtype=torch.bfloat16,
    async_finish=True,
    return_recv_hook=True,
)
SENT_AS = dict(bf16=None, fp8=(E4M3, 128, "f32"), mxfp8=(E4M3, 32, "e8m0"), fp4=(FP4, 32, "e8m0"))
WIRE_ERRORS = dict(bf16=2**-7, fp8=2**-4, fp8_direct_cast=2**-4, fp4=2**-2)


def routed(batch):
    return batch.x, StandardTopKOutput(batch.weights, batch.ids, None)


def mori_experts(got):
    count = int(got.num_recv_tokens_per_expert)
    y = flat_experts(*got[:4], count)
    if getattr(got, "expert_output", None) is not None:
        y = got.expert_output.copy_(y)
    return y, got.origin_topk_ids, got.origin_topk_weights


def deepep_experts(got):
    """Like SGLang's runner for DeepGEMM, it empties the tensors that it has read."""
    if got.format.is_deepep_ll():
        y = grouped_experts(*got[:2], got.masked_m)
    else:
        slots = got.topk_ids[got.topk_ids >= 0].bincount(minlength=LOCAL)
        assert got.num_recv_tokens_per_expert == ((slots + 127) // 128 * 128).tolist()
        ids = torch.where(got.topk_ids < 0, -1, got.topk_ids + FIRST)
        y = flat_experts(*got[:2], ids, got.topk_weights, len(ids))
    for tensor in got[:2]:
        if tensor is not None:
            dispose_tensor(tensor)
    return y, got.topk_ids, got.topk_weights


def run(dispatcher, experts, batch):
    with torch.inference_mode():
        return dispatcher.combine(experts(dispatcher.dispatch(*routed(batch))))


def run_two(dispatchers, experts, id_type, sent_as):
    """Three layers of two-batch overlap, in which one batch is half a layer ahead of the other."""

    def stages(dispatcher, turn):
        for layer in range(3):
            batch = Batch(turn + layer, id_type)
            yield dispatcher.dispatch_a(*routed(batch))
            yield dispatcher.combine_a(experts(dispatcher.dispatch_b()))
            batch.check(dispatcher.combine_b()[: len(batch.x)], sent_as)
        yield

    with runtime_context.get_flags().moe.override(tbo_enabled=True), torch.inference_mode():
        first, second = (stages(each, turn) for turn, each in enumerate(dispatchers()))
        assert len(list(zip(first, second, strict=True))) == 7


@contextlib.contextmanager
def using_mori(dispatch="bf16", combine="bf16", **variables):
    variables |= dict(SGLANG_MORI_DISPATCH_DTYPE=dispatch, SGLANG_MORI_COMBINE_DTYPE=combine)
    with mock.patch.dict(os.environ, variables):
        yield
    moriep.init_mori_op.cache_clear()
    moriep.init_mori_epv2_op.cache_clear()


def mori_dispatcher(mode, instance=0):
    dispatcher = moriep.MoriEPDispatcher(GROUP, deepep_mode=mode, instance_id=instance, **SHAPE)
    dispatcher.set_quant_config({})
    return dispatcher


def check_mori(mode, kind, formats, **variables):
    for dispatch, combine in formats:
        with using_mori(dispatch, combine, **variables):
            dispatcher = mori_dispatcher(mode)
            chosen = dispatcher._get_impl()
            assert isinstance(chosen.mori_op, kind)
            assert (chosen.dispatch_dtype.name, chosen.combine_dtype.name) == (dispatch, combine)
            for turn in range(3):
                batch = Batch(turn, torch.int32)
                out = run(dispatcher, mori_experts, batch)
                error = batch.check(out, SENT_AS[dispatch], WIRE_ERRORS[combine])
                assert not len(out) or (error > 0.003) == (combine != "bf16"), (combine, error)
            if combine == "fp8_direct_cast" and NODES == 1:
                # Only a cast saturates. A scale for each block would keep these values.
                batch = Batch(0, torch.int32, most=8)
                batch.x *= 1e6
                assert (run(dispatcher, mori_experts, batch).abs() <= 448 * RANKS).all()


FORMATS = [(name, "bf16") for name in SENT_AS] + [("bf16", "fp8"), ("bf16", "fp8_direct_cast")]


def test_mori_epv2_by_default():
    check_mori(DeepEPMode.AUTO, dispatch_combine_v2.EpDispatchCombineOp, FORMATS)


def test_mori_v1():
    for mode in (DeepEPMode.NORMAL, DeepEPMode.LOW_LATENCY):
        formats = [*FORMATS, ("fp4", "fp8"), ("bf16", "fp4")]
        check_mori(mode, mori.ops.EpDispatchCombineOp, formats, SGLANG_MORI_EP_V2="0")


def test_mori_counts_experts_for_the_balancer():
    for v2, mode in (("1", "normal"), ("0", "normal"), ("0", "low_latency")):
        recording = mock.patch.multiple(
            moriep,
            _should_record_expert_distribution=lambda: True,
            _record_local_expert_count=mock.DEFAULT,
        )
        with using_mori(SGLANG_MORI_EP_V2=v2), recording as recorded:
            batch = Batch(1, torch.int32)
            batch.check(run(mori_dispatcher(DeepEPMode(mode)), mori_experts, batch))
            counts = (torch.cat(gather(batch.ids)).flatten() + 1).bincount(minlength=EXPERTS + 1)
            (got,) = recorded["_record_local_expert_count"].call_args.args
            assert got.tolist() == counts[1 + FIRST :][:LOCAL].tolist()


def test_mori_with_two_batch_overlap():
    for v2, mode, sdma in ("1n0", "0n0", "0n1", "0l0"):
        mode = DeepEPMode.NORMAL if mode == "n" else DeepEPMode.LOW_LATENCY
        with using_mori("fp8", SGLANG_MORI_EP_V2=v2, MORI_ENABLE_SDMA=sdma):
            run_two(
                lambda mode=mode: [mori_dispatcher(mode, at) for at in range(2)],
                mori_experts,
                torch.int32,
                SENT_AS["fp8"],
            )


def deepep_dispatcher(dtype, hook=True):
    options = SHAPE | dict(return_recv_hook=hook)
    dispatcher = deepep.DeepEPDispatcher(GROUP.cpu_group, deepep_mode=DeepEPMode.AUTO, **options)
    dispatcher.set_quant_config(dict(dispatcher_output_dtype=dtype))
    return dispatcher


def test_deepep_between_prefill_and_decode():
    for dtype, ue8m0, hook in (("bf16", False, True), ("fp8", False, False), ("fp8", True, True)):
        sent_as = (E4M3, 128, "e8m0") if ue8m0 else SENT_AS[dtype]
        blackwell = dict(DEEPGEMM_BLACKWELL=ue8m0, DEEPGEMM_SCALE_UE8M0=ue8m0)
        with mock.patch.multiple(deep_gemm_wrapper, **blackwell):
            dispatcher = deepep_dispatcher(dtype, hook)
            for turn, prefill in enumerate((True, False, False, True, False, True)):
                set_is_extend_in_batch(prefill)
                batch = Batch(turn, torch.int32, most=50 * (turn + 1) if prefill else MOST)
                batch.check(run(dispatcher, deepep_experts, batch), sent_as)
    assert isinstance(deepep.DeepEPBuffer._state().buffer, mori.deep_ep.Buffer)


def test_deepep_with_two_batch_overlap():
    for prefill in (True, False):
        set_is_extend_in_batch(prefill)
        run_two(
            lambda: [deepep_dispatcher("fp8") for _ in range(2)],
            deepep_experts,
            torch.int32,
            SENT_AS["fp8"],
        )
