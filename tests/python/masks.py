"""Waiting for a late rank, and carrying on without it."""

import os
import time
from datetime import timedelta
from unittest import mock

import mori
import torch.distributed as dist
from moe import Step, answers, make_op, unset_memory_is_poisoned
from nodes import two_nodes
from ranks import DEVICE, RANK, RANKS, raises


def test_a_mask_changes_no_result():
    op, step, y = make_op(mask_late_ranks=True), Step(), answers()
    for _ in range(2):
        with unset_memory_is_poisoned():
            *results, routing = op.dispatch(*step.inputs, return_routing=True)
        step.check_dispatch(results)
        step.check_combine(op.combine(y, None, step.ids)[0], y)
        step.check_combine(op.combine(y, None, step.ids, routing=routing)[0], y)
        assert op.masked_ranks() == []
        op.clear_mask()
        with raises(mori.Error, "no dispatch"):
            op.combine(y, None, step.ids)
        with raises(ValueError, "from before the mask was cleared"):
            op.combine(y, None, step.ids, routing=routing)
    with raises(ValueError, "only a handle with mask_late_ranks"):
        make_op().clear_mask()
    with raises(ValueError, "timeout_seconds"):
        make_op(timeout_seconds=-1)


def test_a_rank_that_hears_from_nobody_fails_until_the_mask_is_cleared():
    """Only rank 0 makes the call, so no result depends on how long anything takes."""
    op, step = make_op(mask_late_ranks=True, timeout_seconds=0.2), Step()
    if RANK == 0 and RANKS > 2:
        with raises(mori.Error, "cut off from most"):
            op.dispatch(*step.inputs)
            op.synchronize()
    elif RANK == 0:
        op.dispatch(*step.inputs)
        op.synchronize()
        assert op.masked_ranks() == [1]
    op.clear_mask()
    op.synchronize()
    assert op.masked_ranks() == []


def test_a_job_waits_as_long_as_its_process_group():
    def seconds(group_seconds, variable="", **options):
        """As libmori is told, for the job and for the op. 0 is its default."""
        group = dist.new_group(timeout=timedelta(seconds=group_seconds))
        mori.shmem.shmem_finalize()
        lib = mori._library.lib
        with (
            mock.patch.dict(os.environ, MORI_SHMEM_TIMEOUT=variable),
            mock.patch.object(lib, "mori_shmem_init", wraps=lib.mori_shmem_init) as start,
            mock.patch.object(lib, "mori_ep_create", wraps=lib.mori_ep_create) as create,
        ):
            mori.shmem.shmem_torch_process_group_init(group.group_name, device=DEVICE)
            make_op(**options)
        return start.call_args[0][0].timeout_seconds, create.call_args[0][1].timeout_seconds

    assert seconds(60) == seconds(600, "50") == (0, 0)
    assert seconds(600) == (600, 0)
    assert seconds(600, mask_late_ranks=True) == (600, 100)


def test_an_ops_longer_timeout_outlasts_the_jobs():
    with two_nodes(MORI_SHMEM_TIMEOUT="0.3", MORI_BOOTSTRAP_TIMEOUT="60"):
        op, step, y = make_op(timeout_seconds=60), Step(), (answers() * 4).round() + 0.0
        time.sleep(0.8 * (RANK == 0))
        step.check_dispatch(op.dispatch(*step.inputs))
        step.check_combine(op.combine(y, None, step.ids)[0], y)
