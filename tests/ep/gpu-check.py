#!/usr/bin/env python3
"""usage: tests/ep/gpu-check.py MORI -- check's steps that load a GPU, on a real and idle one."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import traceback

MORI = sys.argv[1]
CHECK = [MORI, "check", "--transport", "tcp", "--json"]


def start(*options, **variables):
    command = [*CHECK, *options]
    return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE)


def findings(check):
    report = json.loads(check.communicate(timeout=300)[0])
    for finding in report["findings"]:
        print(finding["status"], finding["rule"], finding["message"])
    return {(f["rule"], f["status"]): f["message"] for f in report["findings"]}


@contextlib.contextmanager
def running(process):
    try:
        yield process
    finally:
        process.terminate()
        process.communicate(timeout=60)


def another_process():
    """A second soak is as good a neighbour as any."""
    return running(start("--only", "soak", "--soak", "100", "--force"))


def an_idle_gpu_raises_no_alarm():
    found = findings(start("--only", "runtime.gpu_*"))
    assert ("runtime.gpu_data", "pass") in found
    assert not any(status in ("warn", "fail") for _, status in found)


def a_gpu_that_another_process_slows_is_noticed():
    with another_process():
        time.sleep(5)
        found = findings(start("--only", "runtime.gpu_*", "--force"))
    assert ("runtime.gpu_memory", "warn") in found


def a_soak_tells_when_the_gpu_slowed():
    check = start("--only", "soak", "--soak", "20")
    time.sleep(9)
    with another_process():
        found = findings(check)
    assert "its memory slowed from" in found["soak.speed", "warn"]
    assert ("soak.data", "pass") in found


def two_ranks_on_one_gpu_use_the_real_library():
    """It takes ranks with different NCCL_HOSTIDs for different hosts, and joins them by sockets."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        peer = f"127.0.0.1:{probe.getsockname()[1]}"
    common = {"MORI_TOKEN": "0123456789abcdef", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    with running(start(f"--listen={peer}", NCCL_HOSTID="b", **common)) as listener:
        listener.stdout.readline()
        found = findings(start("--only", "rccl", "--rccl", peer, NCCL_HOSTID="a", **common))
    assert ("rccl.collectives", "pass") in found
    assert found["rccl.network", "info"] == "RCCL uses sockets"
    assert "all-to-all" in found["rccl.bandwidth", "info"]


failures = 0
for test in (
    an_idle_gpu_raises_no_alarm,
    two_ranks_on_one_gpu_use_the_real_library,
    a_gpu_that_another_process_slows_is_noticed,
    a_soak_tells_when_the_gpu_slowed,
):
    try:
        test()
    except (AssertionError, KeyError):
        traceback.print_exc()
        failures += 1
sys.exit(failures)
