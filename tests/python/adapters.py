"""Every call that vLLM 0.35.0 and SGLang 1.0.1 make, with the arguments that they give."""

import dataclasses
import importlib.util

import mori
import torch
from formats import E8M0, FP4, dequantise, quantise
from moe import EXPERTS, HIDDEN, TOKENS, TOP_K, Step, answers
from ranks import DEVICE, RANK, RANKS, raises, same

FP8 = torch.float8_e4m3fnuz
# Ranks that share one GPU must all fit on it at once.
SHARING = DEVICE == "cuda" and torch.cuda.device_count() < RANKS
SHAPE = dict(
    rank=RANK,
    world_size=RANKS,
    hidden_dim=HIDDEN,
    max_token_type_size=2,
    max_num_inp_token_per_rank=TOKENS,
    num_experts_per_rank=EXPERTS,
    num_experts_per_token=TOP_K,
    gpu_per_node=min(8, RANKS),
)


def make_op(kernel, blocks, rdma_blocks, warps, **more):
    fields = SHAPE | more
    fields["kernel_type"] = getattr(mori.ops.EpDispatchCombineKernelType, kernel)
    fields["block_num"] = min(blocks, 32) if SHARING else blocks
    fields |= dict(rdma_block_num=rdma_blocks, warp_num_per_block=warps)
    assert set(fields) <= {f.name for f in dataclasses.fields(mori.ops.EpDispatchCombineConfig)}
    return mori.ops.EpDispatchCombineOp(mori.ops.EpDispatchCombineConfig(**fields))


def test_both_start_from_a_group_named_mori():
    mori.shmem.shmem_finalize()
    group = torch.distributed.new_group(backend="gloo")
    torch._C._distributed_c10d._register_process_group("mori", group)
    for _ in range(2):
        assert mori.shmem.shmem_torch_process_group_init("mori") == 0
    assert (mori.shmem.shmem_mype(), mori.shmem.shmem_npes()) == (RANK, RANKS)


def test_what_they_probe_for_is_absent():
    for name in ("umbp", "ops.gemm_ar"):
        assert importlib.util.find_spec(f"mori.{name}") is None
    with raises(ImportError, "UMBPClient"):
        from mori.cpp import UMBPClient  # noqa: F401


def test_vllm_expert_parallel():
    launches = [("IntraNode", 80, 0, 16), ("InterNodeV1", 32, 16, 16), ("InterNodeV1LL", 64, 32, 8)]
    formats = [
        (torch.bfloat16, HIDDEN, None),
        (FP8, HIDDEN, (HIDDEN // 128, torch.float32)),
        (torch.float8_e4m3fn, HIDDEN, (1, torch.float32)),
        (FP4, HIDDEN // 2, (HIDDEN // 32, E8M0)),
    ]
    for launch in launches:
        for dtype, width, scales in formats:
            count, size = (scales[0], scales[1].itemsize) if scales else (0, 0)
            op = make_op(*launch, data_type=dtype, scale_dim=count, scale_type_size=size)
            step, y = Step(dtype=dtype, width=width, scales=scales), answers()
            step.check_dispatch(op.dispatch(step.x, step.weights, step.scales, step.ids))
            step.check_combine(op.combine(y, None, step.ids)[0], y)


def check_fp8_combine(step, out, y):
    # fp8 keeps 4 bits of each addend, or is exact to 2^-10 where it is subnormal.
    error = (out[: step.tokens].cpu().float() - step.combined(y.float())).abs()
    assert (error <= step.combined(y.float().abs()) * 0.07 + RANKS / 500).all()
    assert not step.tokens or error.max() > 0.02, "the rows did not travel as fp8"


def check_fp4_combine(step, out, y):
    wanted = step.combined(dequantise(*quantise(y, FP4, 32, "f32"))).bfloat16()
    # A fused multiply and add may round the other way.
    torch.testing.assert_close(out[: step.tokens].cpu(), wanted, rtol=2**-7, atol=1e-5)


def sglang_step(op, step, quant, record):
    y = answers(op.max_num_tokens_to_recv())
    if op.config.kernel_type is not mori.ops.EpDispatchCombineKernelType.AsyncLL:
        results = op.dispatch(*step.inputs, call_local_expert_count=record)
        out = op.combine(y, None, step.ids)[0]
    else:
        if step.tokens == TOKENS:  # as with MORI_ENABLE_SDMA
            results = op.dispatch_send(*step.inputs, call_local_expert_count=record)
            op.dispatch_recv()
        else:
            results = op.dispatch_send(*step.inputs)
            op.dispatch_recv(call_local_expert_count=record)
        out = op.combine_send(y, None, step.ids)[0]
        op.combine_recv()
    step.check_dispatch(results)
    if record:
        same(op.local_expert_count, step.expert_counts())
    if quant == "none":
        step.check_combine(out, y)
    else:
        (check_fp4_combine if "fp4" in quant else check_fp8_combine)(step, out, y)


def test_sglang_expert_parallel():
    launches = [
        ("IntraNode", 80, 0, 16),
        ("IntraNode", 225, 0, 5),
        ("IntraNode", 256, 0, 16),
        ("InterNodeV1", 64, 32, 8),
        ("InterNodeV1LL", 64, 32, 8),
        ("AsyncLL", 64, 32, 8),
    ]
    formats = [
        (torch.bfloat16, HIDDEN, None, "none"),
        (FP8, HIDDEN, (HIDDEN // 128, torch.float32), "fp8_direct_cast"),
        (FP8, HIDDEN, (HIDDEN // 32, E8M0), "none"),
        (FP4, HIDDEN // 2, (HIDDEN // 32, E8M0), "fp8_blockwise"),
        (torch.bfloat16, HIDDEN, None, "fp4_blockwise"),
    ]
    for launch in launches:
        for dtype, width, scales, quant in formats:
            op = make_op(
                *launch,
                data_type=dtype,
                scale_dim=scales[0] if scales else 0,
                scale_type_size=scales[1].itemsize if scales else 4,
                max_total_recv_tokens=RANKS * TOKENS if scales else 0,
                use_external_inp_buf=True,
                num_qp_per_pe=2,
                quant_type=quant,
            )
            step = Step((TOKENS, 0, 9, 17)[RANK % 4], dtype, width, scales)
            sglang_step(op, step, quant, record=dtype != FP4)
