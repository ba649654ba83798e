"""Ranks that are threads of one process, in mori.shmem and in a communicator."""

import ctypes
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import mori
import pytest
import torch
from mori import shmem
from mori.cco import Communicator, UniqueId, communicator_of_window

RANKS = 3


def on_each(rank_main, ranks=RANKS):
    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(rank_main, range(ranks)))


@pytest.fixture(autouse=True)
def short_deadlines(monkeypatch):
    monkeypatch.setenv("MORI_SHMEM_TIMEOUT", "20")


def test_each_thread_is_its_own_rank():
    together, unique_ids = threading.Barrier(RANKS, timeout=30), []

    def rank_main(rank):
        for unique_id in unique_ids:
            shmem.shmem_init_attr(1, rank, RANKS, unique_id, device="cpu")
            together.wait()
            assert (shmem.shmem_mype(), shmem.shmem_npes()) == (rank, RANKS)
            copies = shmem.mori_shmem_create_tensor_list_intra_node(RANKS, torch.int32, RANKS)
            for peer, copy in enumerate(copies):
                copy[rank] = 10 * rank + peer
            shmem.shmem_barrier_all()
            assert copies[rank].tolist() == [10 * peer + rank for peer in range(RANKS)]
            with ThreadPoolExecutor(1) as other, pytest.raises(mori.Error, match="are threads"):
                other.submit(shmem.shmem_mype).result()
            shmem.shmem_finalize()

    unique_ids += [shmem.shmem_get_unique_id(), shmem.shmem_get_unique_id()]
    on_each(rank_main)
    with pytest.raises(mori.Error, match="not running"):
        shmem.shmem_mype()


def test_threads_dispatch_and_combine():
    unique_id = shmem.shmem_get_unique_id()

    def rank_main(rank):
        shmem.shmem_init_attr(1, rank, RANKS, unique_id, device="cpu")
        config = mori.ops.EpDispatchCombineConfig(torch.float32, rank, RANKS, 8, 0, 0, 4, 4, 1, 1)
        op, x = mori.ops.EpDispatchCombineOp(config), torch.randn(RANKS, 8)
        ids = torch.arange(RANKS, dtype=torch.int32)[:, None]
        out = op.combine(op.dispatch(x, None, None, ids)[0] * (rank + 1), None, ids)[0]
        assert torch.equal(out[:RANKS], x * (ids + 1))
        shmem.shmem_finalize()

    on_each(rank_main)


def test_a_lone_rank_serves_every_thread():
    on_each(lambda _: shmem.shmem_init_attr(1, 0, 1, shmem.shmem_get_unique_id(), device="cpu"), 1)
    try:
        assert on_each(lambda _: shmem.shmem_npes()) == [1] * RANKS
    finally:
        shmem.shmem_finalize()


def test_a_communicator_and_its_resources(monkeypatch, tmp_path):
    made = Communicator.get_unique_id()
    assert pickle.loads(pickle.dumps(made)) == UniqueId.from_bytes(bytes(made)) == made
    with pytest.raises(ValueError, match="128 bytes"):
        UniqueId.from_bytes(b"short")

    def rank_main(rank):
        with Communicator.init(RANKS, rank, made, device="cpu") as comm:
            team = comm.create_dev_comm()
            assert (comm.rank, comm.nranks, team.lsa_rank, team.lsa_size) == (rank, RANKS) * 2
            with pytest.raises(NotImplementedError, match="CCO's device calls"):
                _ = team.ptr
            first, second = comm.alloc_mem(3 << 20), comm.alloc_mem(64)
            ctypes.memset(first.ptr, rank + 1, first.size)
            window = comm.register_window(first.ptr, first.size)
            handle = window.handle
            assert communicator_of_window(handle) is comm
            with pytest.raises(ValueError, match="not within"):
                comm.register_window(second.ptr, 65)
            second.close()
            with pytest.raises(mori.Error, match="was closed"):
                _ = second.ptr
            comm.alloc_mem(64)
            assert len(comm._live().annexes) == 2
            assert ctypes.string_at(first.ptr, first.size) == bytes([rank + 1]) * first.size
            comm.barrier()
        assert not (comm.is_valid or window.is_valid or communicator_of_window(handle))

    monkeypatch.setenv("MORI_TRACE_FILE", str(tmp_path / "trace"))
    on_each(rank_main)
    assert os.environ["MORI_TRACE_FILE"] == str(tmp_path / "trace")
    assert not mori._world.everyone


def test_an_exception_leaves_a_communicator_without_waiting_for_the_others():
    made, raised = Communicator.get_unique_id(), threading.Event()

    def rank_main(rank):
        comm = Communicator.init(2, rank, made, device="cpu")
        if rank == 0:
            with pytest.raises(KeyError), comm:
                raise KeyError
            raised.set()
        was_raised = raised.wait(10)
        comm.destroy()
        return was_raised

    assert all(on_each(rank_main, 2))
