"""The interface called EPv2."""

from unittest import mock

import mori
import torch
from moe import EXPERTS, HIDDEN, TOKENS, TOP_K, Step, answers
from mori.cco import CCODevCommRequirements, Communicator
from mori.ops.dispatch_combine_v2.dispatch_combine_op import (
    EpDispatchCombineConfig,
    EpDispatchCombineOp,
    EpDispatchRoutingHandle,
)
from ranks import DEVICE, RANK, RANKS, gather, raises, same

SHAPE = dict(
    rank=RANK,
    world_size=RANKS,
    hidden_dim=HIDDEN,
    max_num_inp_token_per_rank=TOKENS,
    num_experts_per_rank=EXPERTS,
    num_experts_per_token=TOP_K,
    data_type=torch.bfloat16,
    combine_mode="gather",
)
# What SGLang gives when two batches overlap. It also lets ranks share a GPU.
GRIDS = dict(
    dispatch_block_num=32, warp_num_per_block=4, combine_block_num=48, combine_warp_num_per_block=4
)


def connect(**more):
    uid = gather(Communicator.get_unique_id() if RANK == 0 else None)[0]
    return Communicator.init(RANKS, RANK, uid, per_rank_vmm=4 << 30, device=DEVICE, **more)


def test_results_have_the_shapes_of_amd_moris():
    """Six bytes of scales fall short of their two words."""
    with connect() as comm:
        cfg = EpDispatchCombineConfig(**SHAPE, **GRIDS, scale_dim=6, scale_type_size=1)
        with EpDispatchCombineOp(cfg, comm) as op:
            for tokens in (3 * RANK, TOKENS):
                step, y = Step(tokens, scales=(6, torch.uint8)), answers()
                *results, routing = op.dispatch(*step.inputs, return_routing=True)
                assert (results[2].shape, results[2].dtype) == ((len(y), 2), torch.int32)
                views = (op.recv_tokens(), op.recv_weights(), op.recv_scales(), op.recv_indices())
                for rows, weights, scales, ids in (results[:4], views):
                    scales = scales.view(torch.uint8)[:, :6]
                    step.check_dispatch((rows, weights, scales, ids, op.total_recv))
                same(op.local_expert_count(), step.expert_counts())
                codes = step.received(RANK * TOKENS + torch.arange(TOKENS).int()[:, None])
                same(routing.disp_tok_id_to_src_tok_id_local[: step.count], codes[:, 0])
                again = EpDispatchRoutingHandle.from_tensors(routing.tensors(), tokens)
                out, sums = op.combine(y, torch.zeros_like(step.weights), routing=again)
                same(out, step.combined(y))
                same(sums, step.combined(results[1]))
        assert not results[0].numel()


def test_a_direct_cast_saturates_as_sglang_is_told():
    from mori.ops.dispatch_combine_v2.intranode_kernels import _direct_cast_fp8_max

    with connect() as comm:
        cfg, step = EpDispatchCombineConfig(**SHAPE, **GRIDS, quant_type="fp8_direct_cast"), Step(2)
        op, ids = EpDispatchCombineOp(cfg, comm), torch.zeros_like(step.ids)
        routing = op.dispatch(step.x, None, None, ids, return_routing=True)[5]
        out = op.combine(torch.full_like(answers(), -1e4), routing=routing)[0]
        kind = mori.ops._config.own_fp8(comm._live())
        assert out.unique().tolist() == [-_direct_cast_fp8_max(kind)]


def test_across_nodes_with_some_ranks_in_place():
    with mock.patch.dict("os.environ", MORI_SHMEM_TRANSPORT="tcp"):
        comm = connect(ranks_per_node=RANKS // 2)
        size = comm.create_dev_comm().lsa_size
        op = EpDispatchCombineOp(EpDispatchCombineConfig(**SHAPE, gpu_per_node=size), comm)
    assert size == RANKS // 2 and op.cfg.is_internode
    # Whole numbers add up alike on any number of nodes.
    step, y = Step(), (answers() * 4).round() + 0
    *results, routing = op.dispatch(*step.inputs, return_routing=True)
    step.check_dispatch(results)
    given = op.combine_in_view().copy_(y) if RANK % 2 else y
    step.check_combine(op.combine(given, routing=routing)[0], y)
    comm.destroy()


def test_experts_in_3d():
    comm, step = connect(), Step(dtype=torch.float32)
    wanted = step.x * (step.weights * (step.ids + 1)).sum(1, keepdim=True)
    ids = step.received(step.ids)
    codes = step.received(RANK * TOKENS + torch.arange(step.tokens).int()[:, None])
    for mode in ("gather", "scatter"):
        changes = dict(data_type=torch.float32, combine_mode=mode, enable_std_moe=True)
        op = EpDispatchCombineOp(EpDispatchCombineConfig(**SHAPE | changes), comm)
        rows, *_, routing = op.dispatch(*step.inputs, return_routing=True)
        with raises(mori.Error, "after convert_dispatch_output"):
            op.convert_combine_input(routing)
        x, counts, origins = op.convert_dispatch_output()
        same(counts, step.expert_counts())
        for local, count in enumerate(counts.tolist()):
            same(origins[local, :count], codes[(ids == RANK * EXPERTS + local).any(1), 0])
            x[local] *= RANK * EXPERTS + local + 1
        op.convert_combine_input(routing)
        torch.testing.assert_close(op.combine(rows, routing=routing)[0][: step.tokens], wanted)
    comm.destroy()


def test_routings_and_refusals():
    comm, first, second, y = connect(), Step(), Step(3), answers()
    op, other = (EpDispatchCombineOp(EpDispatchCombineConfig(**SHAPE), comm) for _ in range(2))
    kept = op.dispatch(*first.inputs, return_routing=True)[5]
    op.dispatch(*second.inputs)
    first.check_combine(op.combine(y, routing=kept)[0], y)
    with raises(mori.Error, "before the op's next dispatch"):
        kept.tensors()
    first.x.normal_()
    first.check_dispatch(op.dispatch(*first.inputs[:3], torch.zeros_like(first.ids), routing=kept))
    with raises(ValueError, "enable_std_moe"):
        op.convert_dispatch_output()
    with raises(ValueError, "another op"):
        other.combine(y, routing=kept)
    with raises(TypeError, "input is torch.float32"):
        op.combine(y.float(), routing=kept)
    with raises(ValueError, "input has shape"):
        op.combine(y[:, :1].contiguous(), routing=kept)
    with raises(NotImplementedError, "GDA_CONNECTION_NONE"):
        comm.create_dev_comm(CCODevCommRequirements(1))
    with raises(ValueError, "combine_mode"):
        EpDispatchCombineConfig(**SHAPE | dict(combine_mode="push"))
    with raises(ValueError, "were received"):
        op.combine(y[:0], routing=kept)
        op._op.synchronize()
    comm.destroy()
