"""Streams, graphs and Triton."""

import itertools
import os
import time
import weakref
from unittest import mock

import layers
import mori
import torch
import triton
import triton_kernels as kernels
from epv2 import GRIDS, SHAPE, connect
from features import FORMATS, LAYOUTS, Layer
from moe import TOKENS, Step, answers, make_op
from mori import shmem
from mori.ir.triton import get_extern_libs, install_hook
from mori.ops import dispatch_combine_v2 as v2
from nodes import two_nodes
from ranks import RANK, RANKS, gather, raises, same
from symmetric import barrier_all
from transfers import NEXT, PREVIOUS

BLOCK = 1024


def zeros(shape, dtype):
    tensor = shmem.mori_shmem_create_tensor(shape, dtype).zero_()
    barrier_all()
    return tensor


def test_the_servers_grids():
    for blocks, warps in ((80, 16), (225, 5), (256, 16), (32, 16), (64, 8)):
        # Ranks that share one GPU must all fit on it at once.
        blocks = min(blocks, 32) if torch.cuda.device_count() < RANKS else blocks
        op, step, y = make_op(block_num=blocks, warp_num_per_block=warps), Step(), answers()
        step.check_dispatch(op.dispatch(*step.inputs))
        step.check_combine(op.combine(y, None, step.ids)[0], y)


def test_dispatch_and_combine_in_a_graph():
    for kernel in ("IntraNode", "AsyncLL"):
        op = make_op(kernel_type=mori.ops.EpDispatchCombineKernelType[kernel])
        held, bias, graph = Step(TOKENS), answers(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = op.dispatch_send(*held.inputs)
            op.dispatch_recv()
            y = results[0] + bias
            out, _ = op.combine_send(y, None, held.ids)
            op.combine_recv()
        for _ in range(3):
            step = Step(TOKENS)
            for name in ("x", "weights", "ids"):
                getattr(held, name).copy_(getattr(step, name))
            graph.replay()
            step.check_dispatch(results)
            step.check_combine(out, step.received(step.x) + bias[: step.count].cpu())


def test_routings_and_groups_in_a_graph():
    op, step, y = make_op(), Step(dtype=torch.float32), answers()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        routing = op.dispatch(*step.inputs, return_routing=True)[5]
        x = op.dispatch_standard_moe(*step.inputs)[0]
        weighted = op.combine_standard_moe(x, None, step.ids)[0].clone()
        out, _ = op.combine(y, None, step.ids, routing=routing)
    graph.replay()
    step.check_combine(out, y)
    wanted = step.x * (step.weights * (step.ids >= 0)).sum(1, keepdim=True)
    torch.testing.assert_close(weighted[: step.tokens], wanted)


def test_formats_and_layouts_in_a_graph():
    for turn, (format, layout) in enumerate(zip(FORMATS, itertools.cycle(LAYOUTS))):
        layer = Layer(format, layout, ("row", "column")[turn % 2])
        held, there, back = layer.step(TOKENS), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(there):
            results = layer.op.dispatch(*held.inputs)
        y = held.x.new_empty((*results[0].shape[:-1], layer.hidden))
        with torch.cuda.graph(back):
            out, _ = layer.op.combine(y, None, held.ids)
        for _ in range(2):
            step = layer.step(TOKENS)
            for name in ("x", "weights", "ids"):
                getattr(held, name).copy_(getattr(step, name))
            there.replay()
            outputs, seen = layer.experts(step, results)
            y.copy_(outputs)
            back.replay()
            layer.check_output(step, out, seen)


def test_the_other_combine_mode_in_a_graph():
    for external in (False, True):
        op, step, y = make_op(use_external_inp_buf=external), Step(), answers()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            op.dispatch(*step.inputs)
            if external:
                op.get_registered_combine_input_buffer(y.dtype).copy_(y)
            out, _ = op.combine(y, None, step.ids, use_external_inp_buf=not external)
        graph.replay()
        step.check_combine(out, y)


def test_fp8_is_the_devices_own_by_default():
    arch = mori.jit.config.detect_build_config().arch
    rows = make_op(dispatch_quant_type="mxfp8").dispatch(*Step().inputs)[0]
    assert rows.dtype is (torch.float8_e4m3fnuz if arch == "gfx942" else torch.float8_e4m3fn)


def test_epv2_layers_in_a_graph():
    comm, held, bias, graph = connect(), Step(), answers(), torch.cuda.CUDAGraph()
    op = v2.EpDispatchCombineOp(v2.EpDispatchCombineConfig(**SHAPE, **GRIDS), comm)
    with torch.cuda.graph(graph):
        for _ in range(3):
            rows, *_, routing = op.dispatch(*held.inputs, return_routing=True)
            counts = op.local_expert_count()
            out, _ = op.combine(rows + bias, routing=routing)
    graph.replay()
    same(counts, held.expert_counts())
    held.check_combine(out, held.received(held.x) + bias[: held.count].cpu())
    comm.destroy()


def test_a_training_step_in_a_graph():
    for moe, options, frozen in ((layers.flat, {}, False), (layers.in_3d, {}, True)):
        op, model, stream = (
            layers.small_op(**options),
            layers.Model(frozen=frozen),
            torch.cuda.Stream(),
        )
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            model.check(model(moe, op))
        with torch.cuda.graph(graph, stream=stream):
            out = model(moe, op)
            got = torch.autograd.grad((out * model.target).sum(), model.leaves)
        out = out.detach()
        for _ in range(2):
            other = layers.Model()
            model.x.data.copy_(other.x), model.ids.copy_(other.ids)
            graph.replay()
            wanted = model(layers.dense, None)
            layers.close(out, wanted)
            layers.close(model.summed(got), model.gradients(wanted))


def test_a_graph_keeps_a_routing_that_was_dropped():
    op, step, y, graph = make_op(), Step(), answers(), torch.cuda.CUDAGraph()
    routing = op.dispatch(*step.inputs, return_routing=True)[5]
    op.dispatch(*Step(2).inputs)
    with torch.cuda.graph(graph):
        out, _ = op.combine(y, None, step.ids, routing=routing)
    words = weakref.ref(routing.inter_node_disp_dest_tok_id_map)
    del routing
    assert words() is not None
    graph.replay()
    step.check_combine(out, y)


def test_calls_follow_the_current_stream():
    op, step = make_op(), Step()
    late = torch.zeros_like(step.x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late.copy_(step.x)
        results = op.dispatch(late, *step.inputs[1:])
        op.synchronize()
    step.check_dispatch(results)


def test_triton_writes_to_a_peer():
    install_hook()
    buffer = zeros((BLOCK,), torch.float32)
    kernels.write_to_next[(1,)](buffer, BLOCK, extern_libs=get_extern_libs())
    barrier_all()
    same(buffer, torch.arange(BLOCK) + 1000.0 * PREVIOUS)


def test_triton_all_reduce():
    data, inbox = zeros(BLOCK, torch.float32), zeros((RANKS, BLOCK), torch.float32)
    signal, out = zeros(1, torch.int64), torch.zeros(2, BLOCK, device="cuda")
    wanted = torch.randint(-999, 999, (BLOCK,)).float()
    data.copy_(wanted)
    kernels.all_reduce_by_loads[(1,)](data, out[0], BLOCK, extern_libs=get_extern_libs())
    kernels.all_reduce_by_puts[(1,)](
        data, inbox, signal, out[1], BLOCK, extern_libs=get_extern_libs()
    )
    barrier_all()
    torch.distributed.all_reduce(wanted)
    same(out, wanted.repeat(2, 1))


def test_triton_puts_and_gets():
    rows = zeros((7, BLOCK), torch.float32)
    all_rows = gather(rows[0].normal_().cpu())
    kernels.move[(1,)](rows, NEXT, BLOCK, extern_libs=get_extern_libs())
    barrier_all()
    same(rows, torch.stack([all_rows[RANK]] + [all_rows[PREVIOUS]] * 3 + [all_rows[NEXT]] * 3))


def test_triton_atomics_and_waits():
    threads = 4 * triton.runtime.driver.active.get_current_target().warp_size
    wide, narrow = zeros(4, torch.int64), zeros(6, torch.int32)
    out = torch.full((threads + 1,), -1, device="cuda")
    kernels.words[(1,)](wide, narrow, out, NEXT, threads, extern_libs=get_extern_libs())
    barrier_all()
    assert wide.tolist() == [threads, 255, threads, -5], wide
    assert narrow.tolist() == [3 * threads, 77, 0, 0x3F800000, -7, 0], narrow
    assert sorted(out.tolist()) == [0, *range(threads)], out


def test_triton_stores_of_one_and_two_bytes_leave_their_neighbours():
    at = shmem.mori_shmem_create_tensor(16, torch.uint8).fill_(7)
    barrier_all()
    kernels.short_words[(1,)](at, NEXT, extern_libs=get_extern_libs())
    barrier_all()
    assert at.tolist() == [7, 254, 253, 7, 252, 255, 7, 7, 1, 128, 7, 7, 4, 3, 2, 1], at


def test_triton_faults_are_reported_after_a_restart():
    def misuse(op, offset):
        return lambda word: kernels.misuse[(1,)](
            word.data_ptr() + offset, op, RANK, extern_libs=get_extern_libs()
        )

    def wait(word):
        kernels.wait_for_nobody[(1,)](word, extern_libs=get_extern_libs())

    shmem.shmem_finalize()
    for launch, pattern in (
        (misuse(99, 0), "op is unknown|bad op"),
        (misuse(4, 1 << 40), "not in the heap|bad address"),
        (wait, "timed out"),
    ):
        with mock.patch.dict(os.environ, MORI_SHMEM_TIMEOUT="0.5", MORI_BOOTSTRAP_TIMEOUT="60"):
            shmem.shmem_torch_process_group_init("default")
        launch(shmem.mori_shmem_create_tensor(1, torch.int64))
        with raises(mori.Error, pattern):
            shmem.shmem_finalize()
    shmem.shmem_torch_process_group_init("default")


def test_a_graph_across_nodes():
    with two_nodes():
        op, step, graph = make_op(), Step(), torch.cuda.CUDAGraph()
        y = (answers() * 4).round() + 0.0
        with torch.cuda.graph(graph):
            results = op.dispatch(*step.inputs)
            out, _ = op.combine(y, None, step.ids)
        torch.cuda.synchronize()
        graph.replay()
        step.check_dispatch(results)
        wanted, slowest = step.combined(y), 0.0
        # The copy to the host waits in the driver, which then serves no other thread.
        for turn in range(1000):
            y.neg_()
            start = time.monotonic()
            graph.replay()
            got = out.cpu()[: step.tokens]
            slowest = max(slowest, time.monotonic() - start)
            assert torch.equal(got, wanted if turn % 2 else -wanted), turn
        op.synchronize()
        print(f"# rank {RANK}: the slowest of 1000 replays took {slowest * 1e3:.1f} ms")


def test_a_first_kernel_and_a_free_stall_no_job_across_nodes():
    with two_nodes():
        op, step, y = make_op(), Step(), (answers() * 4).round() + 0.0
        spare = torch.empty(1 << 28, device="cuda")
        time.sleep(0.2 * RANK)
        op.dispatch(*step.inputs)
        torch.special.bessel_j0(step.weights)
        out, _ = op.combine(y, None, step.ids)
        del spare
        torch.cuda.empty_cache()
        op.synchronize()
        step.check_combine(out, y)


def test_a_peers_traffic_spoils_no_capture():
    with two_nodes():
        graph = torch.cuda.CUDAGraph()
        if RANK == 0:
            with torch.cuda.graph(graph):
                shmem.shmem_barrier_on_stream()
                torch.distributed.barrier()
                time.sleep(0.3)
            graph.replay()
        else:
            torch.distributed.barrier()
            shmem.shmem_barrier_on_stream()
        shmem.shmem_synchronize()


def test_triton_across_nodes():
    with two_nodes():
        data, inbox = zeros(BLOCK, torch.float32), zeros((RANKS, BLOCK), torch.float32)
        signal, out = zeros(1, torch.int64), torch.zeros(BLOCK, device="cuda")
        data.fill_(RANK + 1)
        kernels.all_reduce_by_puts[(1,)](
            data, inbox, signal, out, BLOCK, extern_libs=get_extern_libs()
        )
        barrier_all()
        assert out.unique().tolist() == [sum(range(RANKS + 1))]
        wide, narrow = zeros(1, torch.int64), zeros(4, torch.int32)
        kernels.far_words[(1,)](wide, narrow, NEXT, num_warps=1, extern_libs=get_extern_libs())
        shmem.shmem_synchronize()
        lanes = triton.runtime.driver.active.get_current_target().warp_size
        assert (wide.item(), narrow.tolist()) == (lanes, [0, -7, 0, 0]), (wide, narrow)
        barrier_all()
