"""The IO engine, where one process is enough."""

import errno
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import mori
import pytest
import torch
from mori.io import (
    BackendType,
    EngineDesc,
    IOEngine,
    IOEngineConfig,
    MemoryDesc,
    PeerFailureReason,
    StatusCode,
    TransferStatus,
    wait_all,
)

needs_no_nic = pytest.mark.skipif(
    any(Path("/sys/class/infiniband").glob("*")), reason="this machine has an RDMA NIC"
)


class End:
    def __init__(self, key, backend):
        self.engine = IOEngine(key, IOEngineConfig("127.0.0.1"))
        self.engine.create_backend(backend)
        self.bytes = torch.randint(256, (4096,), dtype=torch.uint8)
        self.memory = self.engine.register_torch_tensor(self.bytes)

    def write_to(self, other):
        self.engine.register_remote_engine(other.engine.get_engine_desc())
        status = self.engine.write(self.memory, 0, other.memory, 0, 4096, 0)
        assert status.WaitFor() == StatusCode.SUCCESS, status
        assert torch.equal(self.bytes, other.bytes)
        return status


@needs_no_nic
def test_without_a_nic_the_error_names_the_ways_out():
    with pytest.raises(mori.Error, match="MORI_IO_TRANSPORT=tcp.*MORI_DISABLE_AUTO_XGMI=0") as info:
        End("a", BackendType.RDMA)
    assert info.value.errno == errno.ENODEV


@needs_no_nic
def test_falling_back_to_xgmi_logs_no_error(monkeypatch, capfd):
    monkeypatch.setenv("MORI_DISABLE_AUTO_XGMI", "0")
    End("a", BackendType.RDMA).write_to(End("b", BackendType.RDMA))
    assert "error" not in capfd.readouterr().err


def test_the_rdma_backend_over_tcp(monkeypatch):
    monkeypatch.setenv("MORI_IO_TRANSPORT", "tcp")
    a, b = End("a", BackendType.RDMA), End("b", BackendType.TCP)
    a.write_to(b)
    a.engine.remove_backend(BackendType.RDMA)
    assert a.engine.write(a.memory, 0, b.memory, 0, 1, 0).Code() == StatusCode.ERR_BAD_STATE
    monkeypatch.setenv("MORI_IO_TRANSPORT", "udp")
    with pytest.raises(ValueError, match="MORI_IO_TRANSPORT is 'udp'"):
        End("c", BackendType.RDMA)


def test_the_alias_of_the_sge_variable(monkeypatch):
    monkeypatch.setenv("MORI_IO_QP_MAX_SGE", "65")
    with pytest.raises(ValueError, match="MORI_IO_QP_MAX_SGE"):
        End("a", BackendType.TCP)
    monkeypatch.setenv("MORI_IO_QP_MAX_MSG_SGE", "2")
    End("a", BackendType.TCP)


def test_a_peer_that_ends_is_an_event():
    a, b = End("a", BackendType.TCP), End("b", BackendType.TCP)
    a.write_to(b)
    assert a.engine.pop_peer_failure() is None
    del b
    deadline = time.monotonic() + 30
    while not (event := a.engine.pop_peer_failure()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert (event.remote_engine_key, event.reason) == ("b", PeerFailureReason.PEER_UNREACHABLE)
    assert event.detail and not event.device_name


@pytest.mark.parametrize("backend", [BackendType.XGMI, BackendType.TCP])
def test_a_transfer_inside_one_engine(backend):
    end, room = End("a", backend), torch.zeros(4096, dtype=torch.uint8)
    engine, target = end.engine, end.engine.register_torch_tensor(room)
    session = engine.create_session(target, end.memory)
    halves = [engine.write(end.memory, 0, target, 0, 2048, 0), session.read(2048, 2048, 2048, 1)]
    assert wait_all(halves) == StatusCode.SUCCESS and torch.equal(room, end.bytes)


TARGET = """
import ctypes, sys
from mori.io import *
engine, room = IOEngine("b", IOEngineConfig("127.0.0.1")), ctypes.create_string_buffer(4096)
engine.create_backend(BackendType.TCP)
memory = engine.register_memory(ctypes.addressof(room), 4096, -1, MemoryLocationType.CPU)
print(engine.get_engine_desc().pack().hex(), memory.pack().hex(), flush=True)
sys.stdin.read()
print(room.raw.hex())
"""


def in_steps(wait):
    def loop(status):
        while (code := wait(status)) == StatusCode.IN_PROGRESS:
            time.sleep(0.01)
        return code

    return loop


@pytest.mark.parametrize(
    "wait, outlasts",
    [
        (lambda status: wait_all([status], timeout_ms=60000), True),
        (in_steps(lambda status: wait_all([status], timeout_ms=10)), True),
        (in_steps(lambda status: status.WaitFor(10)), True),
        (in_steps(TransferStatus.Code), False),
        (TransferStatus.WaitFor, False),
    ],
    ids=["long", "steps", "steps_of_one", "polls", "unlimited"],
)
def test_a_callers_own_deadline_outlasts_the_engines(wait, outlasts, monkeypatch):
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "-c", TARGET], **pipes) as target:
        peer, memory = map(bytes.fromhex, target.stdout.readline().split())
        monkeypatch.setenv("MORI_IO_TIMEOUT_MS", "500")
        end, memory = End("a", BackendType.TCP), MemoryDesc.unpack(memory)
        end.engine.register_remote_engine(EngineDesc.unpack(peer))
        assert end.engine.write(end.memory, 0, memory, 0, 1, 0).WaitFor(60000) == StatusCode.SUCCESS
        target.send_signal(signal.SIGSTOP)
        os.waitpid(target.pid, os.WUNTRACED)
        threading.Timer(1.2, target.send_signal, [signal.SIGCONT]).start()
        status = end.engine.write(end.memory, 0, memory, 0, 4096, 1)
        assert (wait(status) == StatusCode.SUCCESS) == outlasts, status
        landed = bytes.fromhex(target.communicate(timeout=60)[0])
        assert not outlasts or landed == bytes(end.bytes.tolist())


def test_statuses_that_the_application_ends():
    done, mine = End("a", BackendType.TCP).write_to(End("b", BackendType.TCP)), TransferStatus()
    assert mine.Init()
    mine.SetCode(StatusCode.IN_PROGRESS)
    assert mine.WaitFor(5) == wait_all([done, mine], 5) == StatusCode.IN_PROGRESS
    threading.Timer(0.02, mine.Update, (StatusCode.ERR_GPU_OP, "first")).start()
    assert wait_all([mine, done], 30000) == StatusCode.ERR_GPU_OP
    mine.Update(StatusCode.SUCCESS, "second")
    assert mine.Failed() and mine.Message() == "first"
    done.Update(StatusCode.ERR_BAD_STATE, "rejected")
    assert wait_all([done]) == StatusCode.ERR_BAD_STATE and done.Message() == "rejected"


SLOWER_PATH = """
import ctypes
from mori import io
engine = io.IOEngine("a", io.IOEngineConfig("127.0.0.1"))
engine.create_backend(io.BackendType.XGMI)
buffers = [ctypes.create_string_buffer(64) for _ in range(3)]
kinds = 2 * [(-1, io.MemoryLocationType.CPU)] + [(0, io.MemoryLocationType.GPU)]
source, *targets = (
    engine.register_memory(ctypes.addressof(each), 64, *kind) for each, kind in zip(buffers, kinds)
)
for target in targets:
    status = engine.write(source, 0, target, 0, 64, 0)
    print(status.WaitFor().name, status.Message() == status.Fallback(), status.Fallback())
"""


def test_a_success_on_a_slower_path_says_why():
    rocm = Path(os.environ.get("MORI_BUILD", Path(__file__).parents[2] / "build")) / "tests/rocm"
    if not rocm.exists():
        pytest.skip("the HIP headers are not installed")
    done = subprocess.run(
        [sys.executable, "-c", SLOWER_PATH],
        env=os.environ | {"ROCM_PATH": str(rocm), "MORI_RDMA_DEVICES": "none"},
        capture_output=True,
        text=True,
        timeout=60,
        check=True,
    )
    fast, slow = done.stdout.splitlines()
    assert fast == "SUCCESS True "
    assert slow.startswith("SUCCESS True transfers take a slower path (TCP): the local backend")
    assert "mori: warn: peer a: transfers take a slower path (TCP)" in done.stderr
