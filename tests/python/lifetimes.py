"""Heaps that are too small, tensors that outlive their memory, and fork."""

import gc
import json
import os
import signal
import tempfile
import warnings
import weakref
from pathlib import Path
from unittest import mock

import mori
import torch
from moe import TOKENS, TOP_K, Step, answers, make_op
from mori import shmem
from mori.ops import EpDispatchCombineKernelType as Kernel
from ranks import DEVICE, RANK, RANKS, raises, same
from transfers import NEXT, ROW, Mesh, settle


def restart():
    shmem.shmem_finalize()
    shmem.shmem_torch_process_group_init("default", device=DEVICE)


def test_an_op_that_the_heap_cannot_hold_gets_its_own():
    wide = dict(hidden_dim=(1 << 19) // RANKS)
    with raises(mori.Error, "MORI_SHMEM_HEAP_SIZE"):
        make_op(**wide)
    with mock.patch.dict(os.environ), tempfile.TemporaryDirectory() as folder:
        del os.environ["MORI_SHMEM_HEAP_SIZE"]
        op, step, y = make_op(**wide), Step(), answers()
        mori.kernel_profiler.start()
        rows = op.dispatch(*step.inputs)[0]
        assert not shmem.shmem_ptr_p2p(rows.data_ptr(), RANK, RANK)
        step.check_combine(op.combine(y, None, step.ids)[0], y)
        mori.kernel_profiler.write(Path(folder, "trace"))
        if RANK == 0:
            (path,) = Path(folder).glob("trace.*")
            assert "dispatch" in {
                each["name"] for each in json.loads(path.read_text())["traceEvents"]
            }

        # One rank's tensor keeps the heap for all; without it, the next op frees the heap.
        heaps = mori._world.current().annexes
        rows = rows if RANK == 0 else None
        del op
        op = make_op(**wide)
        assert len(heaps) == 2
        if RANK:
            step.received(step.x)
        else:
            same(rows[: step.count], step.received(step.x))
        del op, rows
        make_op(**wide)
        assert len(heaps) == 1
    restart()
    assert not heaps and len(mori._world.everyone) == 1


def test_tensors_whose_memory_is_gone_have_no_elements():
    for end in (lambda op: op.close(), lambda _: restart()):
        op, step, y, other = make_op(), Step(), answers(), make_op()
        results = op.dispatch(*step.inputs)
        out = op.combine(y, None, step.ids)[0]
        with torch.inference_mode():
            views = [results[0][:2], results[0].view(torch.uint8), results[3].t(), results[4]]
        views += [results[1], op.local_expert_count]
        bystanders = [other.local_expert_count, shmem.mori_shmem_create_tensor(4, torch.int8)[1:]]
        sparse = torch.eye(2).to_sparse()
        end(op)
        assert [view.numel() for view in views] == [0] * len(views) and sparse.numel() == 4
        step.check_combine(out, y)
        assert [each.numel() > 0 for each in bystanders] == [bool(other._handle.pointer)] * 2
    assert not bystanders[1].numel()


def test_a_send_holds_its_inputs_until_the_recv():
    op, step = make_op(kernel_type=Kernel.AsyncLL), Step()
    x, y = step.x.clone(), answers()
    inputs = [weakref.ref(x), weakref.ref(y)]
    op.dispatch_send(x, None, None, step.ids)
    del x
    assert inputs[0]() is not None
    op.dispatch_recv()
    op.combine_send(y, None, step.ids)
    del y
    assert inputs[1]() is not None
    op.combine_recv()
    assert [each() is None for each in inputs] == [True, True]


def test_other_weights_are_not_taken_for_the_dispatched_ones():
    """Each rank keeps its tokens, so that both have one shape, and the allocator reuses memory."""
    op, x = make_op(), answers(TOKENS)
    ids = torch.full((TOKENS, TOP_K), -1, dtype=torch.int32, device=DEVICE)
    ids[:, 0] = RANK * op.config.num_experts_per_rank
    for _ in range(8):
        op.dispatch(x, torch.ones(TOKENS, TOP_K, device=DEVICE), None, ids)
        others = torch.full((TOKENS, TOP_K), 2.0, device=DEVICE)
        same(op.combine(x, others, ids)[1], others)


def test_a_forked_child_is_refused_and_harms_nothing():
    op, step, mesh = make_op(), Step(), Mesh(mori.io.BackendType.TCP)
    session = mesh.engine.create_session(mesh.source, mesh.targets[NEXT])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        signal.alarm(120)
        refused = 1
        try:
            for call in (
                lambda: op.dispatch(*step.inputs),
                shmem.shmem_barrier_all,
                lambda: session.write(0, 0, ROW, 0),
                lambda: mesh.engine.write(mesh.source, 0, mesh.targets[NEXT], 0, ROW, 0),
                mesh.engine.get_engine_desc,
            ):
                with raises(mori.Error, "fork|not running"):
                    call()
            op = session = mesh = None
            gc.collect()
            refused = shmem.shmem_finalize()
        finally:
            os._exit(refused)
    assert os.waitpid(child, 0)[1] == 0
    step.check_dispatch(op.dispatch(*step.inputs))
    assert session.write(0, 0, ROW, 0).WaitFor(-1) == mori.io.StatusCode.SUCCESS
    settle()
