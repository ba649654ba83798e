#!/usr/bin/env python3
"""Transfers between two processes on GPU 0: PyTorch's expandable segments against plain tensors.

Both kinds of pair run throughout, and take turns. The data is checked after each turn. Exits 1 if
a transfer takes a slower path, or if a write or a read from expandable segments reaches less than
0.8 of the plain rate. The blocks' time is mostly Python's, and is not judged.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

BLOCK = 32 << 10
BAR = 0.8
REPLY_SECONDS = 120
CASES = ("write", "read", "write blocks")


class End:
    """One process's engine and tensor. The parent calls its methods."""

    def __init__(self, key: str, expandable: bool, size: int) -> None:
        for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"):
            os.environ[name] = f"expandable_segments:{expandable}"
        import torch  # only now, since it reads those variables
        from mori import io

        self.torch, self.io, self.size = torch, io, size
        # As in a server, the tensor begins inside a chunk.
        self.earlier = torch.empty(3 << 20, dtype=torch.uint8, device="cuda")
        self.tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
        if any(each["is_expandable"] != expandable for each in torch.cuda.memory_snapshot()):
            raise RuntimeError("this PyTorch does not honour expandable_segments")
        self.engine = io.IOEngine(key, io.IOEngineConfig("127.0.0.1"))
        self.engine.create_backend(io.BackendType.XGMI)
        self.memory = self.engine.register_torch_tensor(self.tensor)

    def describe(self) -> tuple[bytes, bytes]:
        return self.engine.get_engine_desc().pack(), self.memory.pack()

    def connect(self, engine: bytes, memory: bytes) -> float:
        start = time.perf_counter()
        self.engine.register_remote_engine(self.io.EngineDesc.unpack(engine))
        remote = self.io.MemoryDesc.unpack(memory)
        self.session: Any = self.engine.create_session(self.memory, remote)
        return time.perf_counter() - start

    def pattern(self, seed: int) -> Any:
        self.torch.manual_seed(seed)
        return self.torch.randint(256, (self.size,), dtype=self.torch.uint8, device="cuda")

    def fill(self, seed: int) -> None:
        self.tensor.copy_(self.pattern(seed))
        self.torch.cuda.synchronize()

    def holds(self, seed: int, reversed_blocks: bool) -> bool:
        blocks = self.pattern(seed).view(-1, BLOCK)
        return bool(self.tensor.equal((blocks.flip(0) if reversed_blocks else blocks).flatten()))

    def measure(self, case: str, iterations: int) -> tuple[float, str]:
        """The median in GB/s, and the reason for a slower path."""
        offsets = list(range(0, self.size, BLOCK))
        blocks = (offsets, offsets[::-1], [BLOCK] * len(offsets))
        call = self.session.batch_write if "blocks" in case else getattr(self.session, case)
        arguments = blocks if "blocks" in case else (0, 0, self.size)
        times = []
        for _ in range(iterations):
            start = time.perf_counter()
            status = call(*arguments, 0)
            status.Wait()
            times.append(time.perf_counter() - start)
            if not status.Succeeded():
                raise RuntimeError(status.Message())
        return self.size / statistics.median(times) / 1e9, status.Fallback()


def serve(pipe: Connection, *arguments: Any) -> None:
    end = End(*arguments)
    with contextlib.suppress(EOFError):
        while request := pipe.recv():
            pipe.send(getattr(end, request[0])(*request[1:]))


class Process:
    def __init__(self, *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, *arguments), daemon=True).start()
        theirs.close()

    def __call__(self, *request: Any) -> Any:
        self.pipe.send(request)
        if not self.pipe.poll(REPLY_SECONDS):
            sys.exit(f"no answer to {request[0]} in {REPLY_SECONDS} s")
        return self.pipe.recv()


def run_round(pair: list[Process], case: str, seed: int, iterations: int) -> tuple[float, str]:
    source, destination = reversed(pair) if case == "read" else pair
    source("fill", seed)
    destination("fill", seed + 1)
    result: tuple[float, str] = pair[0]("measure", case, iterations)
    if not destination("holds", seed, "blocks" in case):
        sys.exit(f"{case}: the data arrived wrong")
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=256, help="the size of a transfer (256)")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each kind (5)")
    parser.add_argument("--iters", type=int, default=50, help="transfers in a turn (50)")
    options = parser.parse_args()
    pairs = {
        kind: [Process(key, kind == "expandable", options.mib << 20) for key in "ab"]
        for kind in ("plain", "expandable")
    }
    for kind, (initiator, target) in pairs.items():
        print(f"{kind}: connected in {initiator('connect', *target('describe')) * 1e3:.1f} ms")
    failed = False
    for number, case in enumerate(CASES):
        rates: dict[str, list[float]] = {kind: [] for kind in pairs}
        reasons = set()
        for turn in range(options.rounds):
            for kind, pair in pairs.items():
                rate, reason = run_round(pair, case, 1000 * number + 2 * turn, options.iters)
                rates[kind].append(rate)
                reasons |= {f"  {kind}: {reason}"} if reason else set()
        plain, expandable = map(statistics.median, rates.values())
        print(
            f"{case:12} {options.mib} MiB: plain {plain:7.1f} GB/s, "
            f"expandable {expandable:7.1f} GB/s, ratio {expandable / plain:.3f}",
            *reasons,
            sep="\n",
        )
        failed |= bool(reasons) or ("blocks" not in case and expandable < BAR * plain)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
