#!/usr/bin/env python3
"""What a call through Python adds to the C call, on one rank with one token.

The C call is timed through ctypes with its arguments ready, less the time of a ctypes call that
does nothing. The three are timed in turn, and the median round of each is shown. On a GPU, this is
the host's time to launch.
"""

import ctypes
import os
import statistics
import time
from collections.abc import Callable

import mori
import torch
from mori import _abi, _world
from mori._library import lib

ROUNDS, CALLS = 300, 20
Call = Callable[[], object]


def compare(name: str, python: Call, c: Call, settle: Call, crossings: int = 1) -> None:
    times: list[list[float]] = [[], [], []]
    for _ in range(ROUNDS):
        for call, rounds in zip((python, c, lib.mori_version), times, strict=True):
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            rounds.append((time.perf_counter() - start) / CALLS * 1e6)
            settle()
    whole, direct, empty = map(statistics.median, times)
    in_c = direct - crossings * empty
    print(f"{name:<22}{whole:>10.2f}{in_c:>10.2f}{whole - in_c:>10.2f}")


def expert_parallel(device: str) -> None:
    config = mori.ops.EpDispatchCombineConfig(torch.bfloat16, 0, 1, 128, 1, 4, 2, 1, 8, 8, 1, 1)
    op = mori.ops.EpDispatchCombineOp(config)
    x = torch.ones(1, 128, dtype=torch.bfloat16, device=device)
    weights, scales = torch.ones(1, 8, device=device), torch.ones(1, 1, device=device)
    ids = torch.arange(8, dtype=torch.int32, device=device)[None]
    op.dispatch(x, weights, scales, ids)
    (known,) = op._calls.formats.values()
    ep, dispatch, combine = op._handle.pointer, known.address, op._calls.combine_at
    compare(
        "dispatch",
        lambda: op.dispatch(x, weights, scales, ids),
        lambda: lib.mori_ep_dispatch(ep, dispatch, None),
        op.synchronize,
    )
    compare(
        "combine",
        lambda: op.combine(x, None, ids),
        lambda: lib.mori_ep_combine(ep, combine, None),
        op.synchronize,
    )
    shmem = _world.current().pointer
    compare(
        "barrier_on_stream",
        mori.shmem.shmem_barrier_on_stream,
        lambda: lib.mori_shmem_barrier(shmem, None),
        op.synchronize,
    )


def transfers() -> None:
    engine = mori.io.IOEngine("overhead", mori.io.IOEngineConfig("127.0.0.1"))
    engine.create_backend(mori.io.BackendType.XGMI)
    engine.register_remote_engine(engine.get_engine_desc())
    local, remote = (engine.register_torch_tensor(torch.zeros(64)) for _ in range(2))
    session, status = engine.create_session(local, remote), ctypes.c_void_p()
    assert session is not None
    piece = _abi.mori_io_range(0, 0, 8)
    request = _abi.mori_io_request(_abi.MORI_IO_WRITE, ctypes.addressof(piece), 1)

    def submit() -> None:
        lib.mori_io_session_submit(session._pointer, request, status)
        lib.mori_io_status_release(status)

    compare("session.write", lambda: session.write(0, 0, 8, 0), submit, lambda: None, 2)
    compare(
        "engine.write", lambda: engine.write(local, 0, remote, 0, 8, 0), submit, lambda: None, 2
    )


def main() -> None:
    os.environ.setdefault("MORI_SHMEM_HEAP_SIZE", "16M")
    unique_id = mori.shmem.shmem_get_unique_id()
    mori.shmem.shmem_init_attr(mori.shmem.MORI_SHMEM_INIT_WITH_UNIQUEID, 0, 1, unique_id)
    device = _world.current().device
    print(f"{f'us a call, {device}':<22}{'Python':>10}{'C':>10}{'added':>10}")
    expert_parallel(device)
    transfers()
    mori.shmem.shmem_finalize()


if __name__ == "__main__":
    main()
