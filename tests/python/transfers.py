import gc
import os
import pickle
import signal
import threading
import time
from unittest import mock

import mori
import torch
from mori.io import (
    BackendType,
    EngineDesc,
    IOEngine,
    IOEngineConfig,
    MemoryDesc,
    MemoryLocationType,
    StatusCode,
    XgmiBackendConfig,
)
from ranks import DEVICE, RANK, RANKS, all_to_all, gather, raises, same

ROW = 4096
NEXT, PREVIOUS = (RANK + 1) % RANKS, (RANK - 1) % RANKS


def settle():
    """Transfers follow no stream."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    torch.distributed.barrier()


class Mesh:
    """An engine on each rank, with a row to send to each and room for a row from each."""

    def __init__(self, backend):
        self.engine = engine = IOEngine(key=f"rank{RANK}", config=IOEngineConfig("127.0.0.1", 0))
        engine.create_backend(backend)
        self.rows = torch.randint(256, (RANKS, ROW), dtype=torch.uint8).to(DEVICE)
        self.room = torch.zeros_like(self.rows)
        self.source, self.target = map(engine.register_torch_tensor, (self.rows, self.room))
        self.peers = [EngineDesc.unpack(each) for each in gather(engine.get_engine_desc().pack())]
        for peer in self.peers:
            engine.register_remote_engine(peer)
        self.sources = [MemoryDesc.unpack(each) for each in gather(self.source.pack())]
        self.targets = gather(self.target)
        settle()

    def check(self, statuses):
        assert self.engine.wait_all(statuses) == StatusCode.SUCCESS, statuses
        assert all(s.Succeeded() and not s.Failed() and s.Message() == "" for s in statuses)
        settle()
        same(self.room, torch.cat(all_to_all(self.rows.split(1))))
        self.room.zero_()
        settle()


def test_every_call_matches_all_to_all():
    for backend in (BackendType.XGMI, BackendType.TCP):
        mesh = Mesh(backend)
        engine, uid, peers = mesh.engine, mesh.engine.allocate_transfer_uid, range(RANKS)
        mine, theirs = RANK * ROW, [peer * ROW for peer in peers]
        writes = [(mesh.source, theirs[p], mesh.targets[p], mine) for p in peers]
        reads = [(mesh.target, theirs[p], mesh.sources[p], mine) for p in peers]
        cuts, sizes = (100, 0, 1000), [900, 100, ROW - 1000]
        for name, moves in (("write", writes), ("read", reads)):
            mesh.check([getattr(engine, name)(*move, ROW, uid()) for move in moves])
            local, here, remote, there = zip(*moves, strict=True)
            here, there = ([[at + cut for cut in cuts] for at in each] for each in (here, there))
            batch = getattr(engine, f"batch_{name}")
            mesh.check(batch(local, here, remote, there, [sizes] * RANKS, [uid() for _ in peers]))
            sessions = [engine.create_session(*pair) for pair in zip(local, remote, strict=True)]
            mesh.check([getattr(sessions[p], name)(theirs[p], mine, ROW, uid()) for p in peers])
            batches = [getattr(session, f"batch_{name}") for session in sessions]
            mesh.check([batches[p](here[p], there[p], sizes, uid()) for p in peers])


def test_descriptors():
    mesh = Mesh(BackendType.TCP)
    desc, memory = mesh.peers[RANK], mesh.sources[RANK]
    assert (desc.key, desc.host, desc.pid) == (f"rank{RANK}", "127.0.0.1", os.getpid())
    assert desc == mesh.engine.get_engine_desc() == pickle.loads(pickle.dumps(desc))
    assert (memory.engine_key, memory.data) == (desc.key, mesh.rows.data_ptr())
    assert (memory.size, memory.device_id) == (RANKS * ROW, mesh.rows.get_device())
    assert memory.loc == (MemoryLocationType.CPU if DEVICE == "cpu" else MemoryLocationType.GPU)
    for kind, bad in ((EngineDesc, desc.pack()[:-1]), (MemoryDesc, desc.pack()), (MemoryDesc, b"")):
        with raises(mori.Error, "descriptor"):
            kind.unpack(bad)


def test_notifications():
    check_notifications(Mesh(BackendType.TCP))
    with mock.patch.dict(os.environ, MORI_IO_ENABLE_NOTIFICATION="on"):
        check_notifications(Mesh(BackendType.XGMI))
    with mock.patch.dict(os.environ, MORI_IO_ENABLE_NOTIFICATION="2"), raises(ValueError, "1 or 0"):
        Mesh(BackendType.TCP)


def check_notifications(mesh):
    assert mesh.engine.pop_inbound_transfer_status(f"rank{PREVIOUS}", 7) is None
    settle()
    mesh.engine.write(mesh.source, 0, mesh.targets[NEXT], 0, ROW, 7).Wait()
    deadline = time.monotonic() + 60
    while not (status := mesh.engine.pop_inbound_transfer_status(f"rank{PREVIOUS}", 7)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert status.Succeeded()
    same(mesh.room[0], gather(mesh.rows[0].cpu())[PREVIOUS])


def test_bad_requests_give_failed_statuses():
    mesh = Mesh(BackendType.TCP)
    engine, remote = mesh.engine, mesh.targets[NEXT]
    session = engine.create_session(mesh.source, remote)
    for status in (
        session.write(0, 1, RANKS * ROW, 0),
        session.write(2**64 - 1, 0, 2, 0),
        session.write(2**64, 0, 2, 0),
        session.read(-1, 0, 1, 0),
        session.batch_write([0, 1], [0], [1, 1], 0),
        engine.write(remote, 0, mesh.source, 0, 1, 0),
    ):
        assert status.Code() == StatusCode.ERR_INVALID_ARGS and status.Failed() and status.Message()
        good = session.write(0, 0, 1, 0)
        assert engine.wait_all([good, status]) == StatusCode.ERR_INVALID_ARGS and good.Succeeded()
    assert (
        session.batch_read([], [], [], 0).WaitFor(-1) == engine.wait_all([]) == StatusCode.SUCCESS
    )
    with raises(ValueError, "lengths"):
        engine.batch_write([mesh.source], [[0]], [], [[0]], [[1]], [0])
    with raises(ValueError, "strides"):
        engine.register_torch_tensor(mesh.rows.t())
    with raises(NotImplementedError, "FABRIC"):
        engine.create_backend(BackendType.FABRIC)
    with raises(TypeError, "expected a RdmaBackendConfig"):
        engine.create_backend(BackendType.RDMA, XgmiBackendConfig())
    with raises(AttributeError, "num_stream"):
        XgmiBackendConfig().num_stream = 1
    settle()
    engine.remove_backend(BackendType.TCP)
    assert engine.create_session(mesh.target, mesh.sources[NEXT]) is None
    settle()
    refused = engine.write(mesh.source, 0, remote, 0, 1, 0)
    assert refused.Code() == StatusCode.ERR_BAD_STATE and "no backend" in refused.Message()
    engine.create_backend(BackendType.TCP)
    engine.deregister_remote_engine(mesh.peers[NEXT])
    assert engine.write(mesh.source, 0, remote, 0, 1, 0).Code() == StatusCode.ERR_NOT_FOUND
    engine.deregister_memory(mesh.source)
    assert not session.alive() and session.write(0, 0, 1, 0).Code() == StatusCode.ERR_BAD_STATE
    with raises(ValueError, "not registered"):
        engine.deregister_memory(mesh.source)


def test_a_status_keeps_its_engine_and_memory():
    mesh = Mesh(BackendType.TCP)
    wanted, room = gather(mesh.rows.cpu())[PREVIOUS], mesh.room
    status = mesh.engine.write(mesh.source, 0, mesh.targets[NEXT], 0, RANKS * ROW, 0)
    del mesh
    gc.collect()
    assert status.WaitFor(60000) == StatusCode.SUCCESS
    settle()
    same(room, wanted)


def test_waits_release_the_gil():
    """The peer is stopped, and only a Python thread of the waiting process lets it go on."""
    mesh = Mesh(BackendType.TCP)
    engine, peer = mesh.engine, mesh.peers[1].pid
    for wait in (lambda s: s.Wait(), lambda s: s.WaitFor(20000), lambda s: engine.wait_all([s])):
        if RANK == 0:
            os.kill(peer, signal.SIGSTOP)
            try:
                while any(state(peer, task) != "T" for task in os.listdir(f"/proc/{peer}/task")):
                    time.sleep(0.01)
                status = engine.write(mesh.source, 0, mesh.targets[1], 0, ROW, 0)
                assert status.WaitFor(20) == engine.wait_all([status], 0) == StatusCode.IN_PROGRESS
                assert status.InProgress()
            finally:
                threading.Timer(0.1, os.kill, (peer, signal.SIGCONT)).start()
            wait(status)
            assert status.Succeeded(), status
        settle()


def state(process, task):
    try:
        with open(f"/proc/{process}/task/{task}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "T"
