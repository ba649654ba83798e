#!/usr/bin/env python3
"""usage: bench/scripts/peers/gpu_copy.py [MORI]

The memory bandwidth that check measures on GPU 0, beside PyTorch's plain device copy of as many
bytes. They take turns, and both count the bytes read and written.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time

import torch

ROUNDS = 5
COPIES = 64
BYTES_PER_PROCESSOR = 4 << 20


def ours(mori: str) -> tuple[float, float]:
    """GB/s, and the seconds that the whole check took."""
    with tempfile.NamedTemporaryFile(suffix=".json") as snapshot:
        command = [mori, "check", "--transport", "tcp", "--only", "runtime.gpu_*", "--force"]
        start = time.monotonic()
        subprocess.run([*command, "--save", snapshot.name], stdout=subprocess.DEVNULL, check=True)
        seconds = time.monotonic() - start
        with open(snapshot.name) as saved:
            return json.load(saved)["nodes"][0]["gpu_speed"]["gpus"][0]["memory"], seconds


def plain(source: torch.Tensor, target: torch.Tensor) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    target.copy_(source)
    start.record()
    for _ in range(COPIES):
        target.copy_(source)
    end.record()
    end.synchronize()
    return float(2e-6 * source.numel() * COPIES / start.elapsed_time(end))


def main(mori: str) -> None:
    gpu = torch.cuda.get_device_properties(0)
    size = gpu.multi_processor_count * BYTES_PER_PROCESSOR
    source = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    rows = [(*ours(mori), max(plain(source, target) for _ in range(3))) for _ in range(ROUNDS)]
    rate, seconds, peer = (statistics.median(column) for column in zip(*rows, strict=True))
    print(f"{gpu.name}: check {rate:.0f} GB/s, plain copy {peer:.0f} GB/s, ratio {rate / peer:.3f}")
    print(f"the whole check took {seconds:.1f} s")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "build/mori")
