"""What the tests of KV transfer share. Rank 0 is the prefill server, and rank 1 the decode one."""

import os
import signal
import socket
import threading
import time
from pathlib import Path

import torch.distributed as dist
from ranks import RANK, gather

PREFILL = RANK == 0
# The servers ask for RDMA, and a test machine need have no NIC.
os.environ["MORI_IO_TRANSPORT"] = "tcp"
# Shorter than a stall, which only the servers' own deadlines then outlast.
os.environ["MORI_IO_TIMEOUT_MS"] = "3000"
STALL_SECONDS = 5


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def until(done, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := done()):
        assert time.monotonic() < deadline, f"nothing after {seconds} s"
        time.sleep(0.005)
    return result


def stall_decode():
    """Collective: rank 0 stops rank 1's process for a while, and returns at once."""
    pid = gather(os.getpid())[1]
    dist.barrier()
    if PREFILL:
        threading.Timer(STALL_SECONDS, os.kill, (pid, signal.SIGCONT)).start()
        os.kill(pid, signal.SIGSTOP)
        threads = list(Path(f"/proc/{pid}/task").iterdir())
        until(lambda: all("T (stopped)" in (each / "status").read_text() for each in threads))
