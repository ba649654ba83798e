"""The calls of the two servers' EPv2 adapters. SGLang takes these by default for DeepSeek-V4."""

from unittest import mock

import mori
import torch
from adapters import E8M0, FP4, FP8, check_fp4_combine, check_fp8_combine
from epv2 import GRIDS, SHAPE, connect
from moe import HIDDEN, TOKENS, Step, answers
from mori.cco import GDA_CONNECTION_NONE, CCODevCommRequirements
from mori.ops.dispatch_combine_v2 import EpDispatchCombineConfig, EpDispatchCombineOp
from ranks import DEVICE, RANK, RANKS, raises, same


def sglang_step(op, step, in_place):
    *results, routing = op.dispatch(*step.inputs, return_routing=True)
    if step.scales is not None:
        results[2] = results[2].view(step.scales.dtype)
    step.check_dispatch(results)
    same(op.local_expert_count(), step.expert_counts())
    # Whole numbers add up alike on any number of nodes.
    y = (
        answers(len(results[0]))
        if op.cfg.is_scatter
        else (answers(len(results[0])) * 4).round() + 0
    )
    given = op.combine_in_view()[: len(y)].copy_(y) if in_place else y
    out, _ = op.combine(given[: max(step.count, 1)], None, results[3], routing=routing)
    if op.cfg.is_scatter:
        (check_fp4_combine if "fp4" in op.cfg.quant_type else check_fp8_combine)(step, out, y)
    else:
        step.check_combine(out, y)


def test_sglang():
    import mori.cco.cco as cco
    from mori.cco.communicator import DevCommHandle

    comm, requirements = connect(), cco.DevCommRequirements()
    requirements.gda_connection_type = cco.GDA_CONNECTION_NONE
    team = DevCommHandle(comm, requirements=requirements)
    assert team.lsa_size == RANKS
    team.close()
    for dtype, width, scales, quant in (
        (None, HIDDEN, None, "none"),
        (FP8, HIDDEN, (HIDDEN // 128, torch.float32), "none"),
        (FP8, HIDDEN, (HIDDEN // 32, E8M0), "none"),
        (FP4, HIDDEN // 2, (HIDDEN // 32, E8M0), "none"),
        (None, HIDDEN, None, "fp8_blockwise"),
        (None, HIDDEN, None, "fp4_blockwise"),
        (None, HIDDEN, None, "fp4_blockwise_fp32"),
    ):
        cfg = EpDispatchCombineConfig(
            **SHAPE,
            **(GRIDS if dtype else dict.fromkeys(GRIDS)),
            dispatch_data_type=dtype,
            combine_data_type=dtype and torch.bfloat16,
            scale_dim=scales[0] if scales else 0,
            scale_type_size=scales[1].itemsize if scales else 0,
            quant_type=quant,
            max_total_recv_tokens=RANKS * TOKENS - 1 if scales else 0,
        )
        op = EpDispatchCombineOp(cfg, comm)
        comm.barrier()
        dtype, fp8 = dtype or torch.bfloat16, quant == "fp8_blockwise"
        assert (cfg.token_nbytes, cfg.combine_token_nbytes) == (width * dtype.itemsize, HIDDEN * 2)
        assert (cfg.is_scatter, cfg.fp8_blockwise) == (quant != "none", fp8)
        assert (cfg.wire_elem_size, cfg.combine_scale_dim) == ((1, 2) if fp8 else (2, 0))
        assert op.cfg.effective_max_recv == len(op.combine_in_view()) and cfg.schedule is None
        assert op.backend_name == "hip" and not cfg.is_internode
        for turn in range(2):
            step = Step((TOKENS, 0, 9, 17)[(RANK + turn) % 4], dtype, width, scales)
            sglang_step(op, step, in_place=(RANK + turn) % 2)
    comm.destroy()


def test_sglang_across_nodes():
    with mock.patch.dict("os.environ", MORI_SHMEM_TRANSPORT="tcp"):
        comm = connect(ranks_per_node=RANKS // 2)
        size = comm.create_dev_comm().lsa_size
        assert size == RANKS // 2 and "gpu_per_node" in EpDispatchCombineConfig.__dataclass_fields__
        cfg = EpDispatchCombineConfig(**SHAPE, gpu_per_node=size, kernel_backend="hip")
        op = EpDispatchCombineOp(cfg, comm)
    assert cfg.is_internode
    for turn in range(2):
        sglang_step(op, Step(), in_place=(RANK + turn) % 2)
    comm.destroy()


def test_vllm():
    comm, requirements = connect(), CCODevCommRequirements()
    requirements.gda_connection_type = GDA_CONNECTION_NONE
    assert comm.create_dev_comm(requirements).lsa_size == RANKS
    op, step, y = EpDispatchCombineOp(EpDispatchCombineConfig(**SHAPE), comm), Step(), answers()
    assert op.cfg.dispatch_dtype is op.cfg.combine_dtype is torch.bfloat16
    rows, weights, _, ids, count, routing = op.dispatch(*step.inputs, return_routing=True)
    unused = (torch.arange(len(rows), device=DEVICE) >= count)[:, None]
    for tensor, value in ((rows, 0), (weights, 0), (ids, -1)):
        tensor.masked_fill_(unused, value)
    step.check_combine(op.combine(y, routing=routing)[0], y)
    op.close()
    comm.destroy()
    assert not rows.numel()
    with raises(mori.Error, "was ended"):
        comm.barrier()
