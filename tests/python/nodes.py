"""One machine that emulates two nodes, joined by TCP unless TEST_TRANSPORT names another."""

import contextlib
import os
from unittest import mock

import mori
import torch
from moe import Step, answers, make_op
from mori import shmem
from ranks import DEVICE, RANK, RANKS, raises


@contextlib.contextmanager
def two_nodes(**variables):
    shmem.shmem_finalize()
    transport = os.environ.get("TEST_TRANSPORT", "tcp")
    with mock.patch.dict(os.environ, MORI_SHMEM_TRANSPORT=transport, **variables):
        shmem.shmem_torch_process_group_init("default", device=DEVICE, ranks_per_node=RANKS // 2)
    yield
    shmem.shmem_finalize()
    shmem.shmem_torch_process_group_init("default", device=DEVICE)


def test_every_kernel_type_across_nodes():
    with two_nodes():
        assert shmem.shmem_ptr_p2p(shmem.shmem_malloc(8), RANK, RANKS - 1 - RANK) == 0
        for kernel in mori.ops.EpDispatchCombineKernelType:
            op = make_op(kernel_type=kernel, gpu_per_node=RANKS // 2, scale_dim=8)
            # Small whole numbers add up alike in any order.
            step, y = Step(scales=(8, torch.uint8)), (answers() * 4).round() + 0.0
            results = op.dispatch_send(*step.inputs)
            op.dispatch_recv()
            step.check_dispatch(results)
            out, _ = op.combine_send(y, None, step.ids)
            op.combine_recv()
            step.check_combine(out, y)
        with raises(ValueError, "were received"):
            op.combine(y[:1], None, step.ids)
            op.synchronize()
