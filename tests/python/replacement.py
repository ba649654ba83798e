"""A process is killed, masked and replaced.

torchrun would end a job that lost a rank. So the victim is a child of that rank's process, which
stays out of symmetric memory until it joins as the replacement.
"""

import os
import signal
import subprocess
import sys
import time
import warnings
from unittest import mock

import mori
import ranks
import torch
import torch.distributed as dist
from moe import EXPERTS, HIDDEN, TOKENS, TOP_K, make_op
from mori import shmem
from ranks import DEVICE, RANK, RANKS, gather, raises


def join(unique_id, per_node, **more):
    """The second op is too large for the heap, and gets its own."""
    with mock.patch.dict(os.environ, MORI_SHMEM_HEAP_SIZE="8M"):
        flags = shmem.MORI_SHMEM_INIT_WITH_UNIQUEID
        shmem.shmem_init_attr(
            flags, RANK, RANKS, unique_id, device=DEVICE, ranks_per_node=per_node, **more
        )
        del os.environ["MORI_SHMEM_HEAP_SIZE"]
        options = dict(mask_late_ranks=True, timeout_seconds=60)
        ops = [make_op(layout="padded", **options)]
        ops.append(make_op(layout="expert", hidden_dim=1 << 14, **options))
        ops.append(make_op(layout="expert", dispatch_quant_type="mxfp8", **options))
    assert len(mori._world.current().annexes) == 1
    return ops


def check_round(ops, missing=None):
    """Every expert doubles its rows, which hold what fp8 can."""
    for op in ops:
        x = torch.randint(-8, 9, (TOKENS, HIDDEN)).bfloat16().to(DEVICE)
        ids = torch.rand(TOKENS, RANKS * EXPERTS).argsort()[:, :TOP_K].int().to(DEVICE)
        weights = torch.randint(1, 4, (TOKENS, TOP_K)).float().to(DEVICE)
        rows, _, scales, _, _ = op.dispatch(x, weights, None, ids)
        y = rows.float() * (1 if scales is None else scales.float().repeat_interleave(32, 1))
        out = op.combine(2 * y, None, ids)[0]
        op.synchronize()
        reached = weights if missing is None else weights * (ids // EXPERTS != missing)
        assert torch.equal(out, 2 * x * reached.sum(1, keepdim=True))
        assert op.masked_ranks() == ([] if missing is None else [missing])


def be_the_victim(unique_id, per_node):
    ops = join(unique_id, per_node)
    check_round(ops)
    time.sleep(120)


def start_victim(unique_id, per_node):
    """Gives what kills it. A forked child could not use the GPU, but starts much sooner."""
    if DEVICE != "cpu":
        child = subprocess.Popen([sys.executable, __file__, unique_id.hex(), str(per_node)])
        return lambda: (child.kill(), child.wait())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if not pid:
        try:
            be_the_victim(unique_id, per_node)
        finally:
            os._exit(1)
    return lambda: (os.kill(pid, signal.SIGKILL), os.waitpid(pid, 0))


def new_id():
    return gather(shmem.shmem_get_unique_id() if RANK == 0 else None)[0]


def lose_and_replace(lost, per_node):
    unique_id = new_id()
    if RANK == lost:
        kill = start_victim(unique_id, per_node)
        dist.barrier()
        kill()
        dist.barrier()
        ops = join(new_id(), per_node, replacement=True)
    else:
        ops = join(unique_id, per_node)
        check_round(ops)
        dist.barrier()
        dist.barrier()
        check_round(ops, lost)
        with raises(ValueError, "a member of ranks is"):
            shmem.shmem_replace(unique_id, [RANKS])
        with raises(ValueError, "cannot replace itself"):
            shmem.shmem_replace(unique_id, [RANK])
        shmem.shmem_replace(new_id(), [lost], timeout_seconds=60)
    for op in ops:
        op.clear_mask()
    check_round(ops)
    shmem.shmem_barrier_all()
    shmem.shmem_finalize()


def test_a_killed_rank_is_masked_and_replaced():
    shmem.shmem_finalize()
    lose_and_replace(0, RANKS)
    with mock.patch.dict(os.environ, MORI_SHMEM_TRANSPORT="tcp"):
        lose_and_replace(RANKS - 1, RANKS // 2)
    shmem.shmem_torch_process_group_init("default", device=DEVICE)


if __name__ == "__main__":
    ranks.choose_device()
    be_the_victim(bytes.fromhex(sys.argv[1]), int(sys.argv[2]))
