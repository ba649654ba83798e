#!/usr/bin/env python3
"""Dispatch and combine in plain PyTorch, beside mori bench-ep on the same GPU.

All ranks' tokens lie in one tensor, so PyTorch needs one call for each step and no
synchronisation between ranks, which favours it.
"""

import argparse
import json
import statistics
import subprocess
from collections.abc import Callable

import torch

RANKS, HIDDEN, EXPERTS, TOP_K, SCALES = 8, 7168, 256, 8, 32
FLUSH_BYTES = 256 << 20
REPEATS = 20


def median_usec(work: Callable[[], object]) -> float:
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    times: list[float] = []
    for _ in range(REPEATS + 3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.fill_(0xA5)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times[3:])


def time_pytorch(tokens: int) -> dict[str, float]:
    total = RANKS * tokens
    # fp8 rows, as 8-byte words: index_select moves those fastest.
    rows = torch.randint(1 << 62, (total, HIDDEN // 8), device="cuda")
    weights, ids = torch.rand(total, EXPERTS, device="cuda").topk(TOP_K)
    scales = torch.rand(total, SCALES, device="cuda")

    def goes_to() -> torch.Tensor:
        chosen = torch.zeros(total, RANKS, dtype=torch.bool, device="cuda")
        return chosen.scatter_(1, ids // (EXPERTS // RANKS), True)

    def dispatch() -> list[torch.Tensor]:
        sources = goes_to().t().nonzero()[:, 1]
        return [sources] + [part.index_select(0, sources) for part in (rows, ids, weights, scales)]

    origins = dispatch()[0]
    results = torch.randn(len(origins), HIDDEN, dtype=torch.bfloat16, device="cuda")

    def combine() -> torch.Tensor:
        sums = torch.zeros(total, HIDDEN, device="cuda")
        return sums.index_add_(0, origins, results.float()).bfloat16()

    # Another way, given the rows of each token in advance.
    order = origins.argsort(stable=True)
    counts = goes_to().sum(1)
    offsets = counts.cumsum(0) - counts

    def combine_as_bags() -> torch.Tensor:
        return torch.nn.functional.embedding_bag(order, results, offsets, mode="sum")

    torch.testing.assert_close(combine_as_bags(), combine())
    return {
        "dispatch, index_select": median_usec(dispatch),
        "combine, index_add": median_usec(combine),
        "combine, embedding_bag": median_usec(combine_as_bags),
    }


def time_mori(program: str, tokens: int) -> dict[str, float]:
    command = [program, "bench-ep", "--json", "--device=gpu", "--launch=threads"]
    command += [f"--world-size={RANKS}", "--dtype=fp8_e4m3", f"--max-tokens={tokens}"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600)
    report = json.loads(done.stdout)
    return {phase: report[phase]["usec"] for phase in ("dispatch", "combine")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mori", default="build/mori", help="the program to compare with")
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 4096])
    options = parser.parse_args()
    lines = []
    for tokens in options.tokens:
        ours = time_mori(options.mori, tokens)
        for name, theirs in time_pytorch(tokens).items():
            usec = ours[name.split(",")[0]]
            lines.append(f"{tokens:6}  {name:24}{theirs:11.1f}{usec:10.1f}{theirs / usec:7.2f}")
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    print(f"Tokens  {'Phase':24} PyTorch us   mori us  Ratio", *lines, sep="\n")


if __name__ == "__main__":
    main()
