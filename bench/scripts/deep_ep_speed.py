"""Time mori.deep_ep beside mori.ops on one GPU, with ranks as threads.

A round is a dispatch and a combine. The two take turns, and each figure is a median.
"""

import argparse
import math
import os
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from mori import ops, shmem
from mori.deep_ep import Buffer

HIDDEN, EXPERTS, TOP_K = 7168, 256, 8
ROUNDS, REPEATS = 20, 5
# Longer than the host takes to enqueue the rounds of all ranks.
HOLD_CYCLES = 300_000_000
Round = Callable[[], torch.Tensor]


class Team:
    """What the threads share. Each sees it as an mpi4py communicator."""

    def __init__(self, ranks: int) -> None:
        self.barrier, self.lock = threading.Barrier(ranks, timeout=120), threading.Lock()
        self._said: list[Any] = [None] * ranks
        self.me = threading.local()

    def Get_rank(self) -> int:
        return int(self.me.rank)

    def Get_size(self) -> int:
        return len(self._said)

    def allgather(self, mine: object) -> list[Any]:
        self._said[self.me.rank] = mine
        self.barrier.wait()
        said = list(self._said)
        self.barrier.wait()
        return said

    def settle(self) -> None:
        torch.cuda.current_stream().synchronize()
        self.barrier.wait()


def make_rounds(team: Team, buffer: Buffer, kind: str, tokens: int) -> tuple[Round, Round]:
    """Our own calls, and DeepEP's. The experts' outputs are made once."""
    rank, ranks, padded = team.Get_rank(), team.Get_size(), "flat" not in kind
    x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")
    weights, ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
    narrow, fp8, hooks = ids.int(), "fp8" in kind, "hooks" in kind
    options: dict[str, Any] = dict(layout="padded") if padded else {}
    if fp8:
        options |= dict(dispatch_quant_type="fp8_blockwise", scale_layout="column")
    if hooks:
        options |= dict(kernel_type=ops.EpDispatchCombineKernelType.AsyncLL)
    shape = (HIDDEN, 0, 0, 2, tokens, EXPERTS // ranks, TOP_K)
    options |= dict(block_num=0, warp_num_per_block=0, gpu_per_node=ranks)
    team.settle()
    op = ops.EpDispatchCombineOp(
        ops.EpDispatchCombineConfig(x.dtype, rank, ranks, *shape, **options)
    )
    rows = (EXPERTS // ranks, ranks * tokens) if padded else (ranks * tokens,)
    y = torch.randn(*rows, HIDDEN, dtype=torch.bfloat16, device="cuda")

    def own() -> torch.Tensor:
        if not hooks:
            op.dispatch(x, weights, None, narrow, call_local_expert_count="counts" in kind)
            return op.combine(y, None, narrow)[0]
        op.dispatch_send(x, weights, None, narrow)
        op.dispatch_recv()
        out = op.combine_send(y, None, narrow)[0]
        op.combine_recv()
        return out

    def low_latency() -> torch.Tensor:
        _, _, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, tokens, EXPERTS, use_fp8=fp8, return_recv_hook=hooks
        )
        if hook:
            hook()
        out, _, hook = buffer.low_latency_combine(y, ids, weights, handle, return_recv_hook=hooks)
        if hook:
            hook()
        return out

    def throughput() -> torch.Tensor:
        by_rank, _, by_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
        # Without a number of rows, the GPU would be idle while the host waits for the count.
        handle = buffer.dispatch(
            x, None, by_rank, None, in_rank, by_expert, ids, weights, num_worst_tokens=len(y)
        )[4]
        assert handle is not None
        return buffer.combine(y, handle)[0]

    team.settle()
    return own, low_latency if padded else throughput


def device_times(team: Team, rounds: tuple[Round, Round], in_graph: bool) -> list[float]:
    def repeat(one: Round) -> None:
        for _ in range(ROUNDS):
            one()

    graphs = [torch.cuda.CUDAGraph() for _ in rounds]
    for graph, one in zip(graphs, rounds, strict=True):
        team.settle()
        if in_graph:
            with team.lock, torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                repeat(one)
        team.barrier.wait()
    times: list[list[float]] = [[], []]
    for _ in range(REPEATS):
        for graph, one, found in zip(graphs, rounds, times, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            team.settle()
            torch.cuda._sleep(HOLD_CYCLES // (10 if in_graph else 1))
            one()  # brings the ranks into step
            start.record()
            graph.replay() if in_graph else repeat(one)
            end.record()
            # If the GPU has begun already, it may have waited for the host.
            begun = any(team.allgather(start.query()))
            end.synchronize()
            longest = max(team.allgather(start.elapsed_time(end)))
            found += [] if begun else [longest * 1000 / ROUNDS]
    return [statistics.median(found or [math.nan]) for found in times]


def host_time(one: Round) -> float:
    times = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(ROUNDS):
            one()
        times.append((time.perf_counter() - start) * 1e6 / ROUNDS)
    return statistics.median(times)


def run_rank(team: Team, rank: int, args: argparse.Namespace) -> None:
    team.me.rank, ranks = rank, team.Get_size()
    unique_id = team.allgather(None if rank else shmem.shmem_get_unique_id())[0]
    shmem.shmem_init_attr(shmem.MORI_SHMEM_INIT_WITH_UNIQUEID, rank, ranks, unique_id)
    buffer = Buffer(None, comm=team)
    cases = [(kind, args.decode_tokens, True) for kind in ("bf16", "fp8", "fp8, hooks")]
    # DeepEP's dispatch always counts the experts, and ours only if it is asked to.
    for in_graph in (False, True):
        cases += [(kind, args.prefill_tokens, in_graph) for kind in ("flat", "flat, counts")]
    with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode():
        for kind, tokens, in_graph in cases:
            rounds, outs = make_rounds(team, buffer, kind, tokens), []
            for one in rounds:
                outs.append(one()[:tokens])
                team.settle()
            if not torch.equal(*outs):
                raise RuntimeError(f"{kind}: the two interfaces give different sums")
            own, theirs = device_times(team, rounds, in_graph)
            line = f"{ranks:5} {kind:>12} {tokens:6} {'graph' if in_graph else 'eager':>6}"
            line += f" {own:9.1f} {theirs:9.1f} {theirs / own:6.3f}"
            if ranks == 1:
                line += "".join(f" {host_time(one):9.1f}" for one in rounds)
            if not rank:
                print(line, flush=True)
            team.settle()
            del rounds, one, outs
            team.settle()
    buffer.destroy()
    shmem.shmem_finalize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--decode-tokens", type=int, default=128)
    parser.add_argument("--prefill-tokens", type=int, default=4096)
    args = parser.parse_args()
    # Ranks' kernels wait for each other, so each stream needs a hardware queue of its own.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    print(f"{torch.cuda.get_device_name()}; microseconds a round")
    print(f"{'':33}{'on the device':>26} {'on the host, eager':>19}")
    print("ranks        calls tokens    run       ops   deep_ep  ratio       ops   deep_ep")
    # One rank goes first: loading a kernel would wait for a peer's, which waits for this rank.
    for ranks in sorted({1, args.ranks}):
        with ThreadPoolExecutor(ranks) as threads:
            team = Team(ranks)
            list(threads.map(run_rank, [team] * ranks, range(ranks), [args] * ranks))


if __name__ == "__main__":
    main()
