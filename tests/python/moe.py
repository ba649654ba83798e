"""A step's inputs, and what dispatch and combine must give, by torch.distributed's all-to-all."""

import contextlib

import mori
import torch
from ranks import DEVICE, RANK, RANKS, all_to_all, same

TOKENS, HIDDEN, EXPERTS, TOP_K = 24, 256, 3, 4


def make_op(**changes):
    fields = dict(
        data_type=torch.bfloat16,
        rank=RANK,
        world_size=RANKS,
        hidden_dim=HIDDEN,
        scale_dim=0,
        scale_type_size=1,
        max_token_type_size=4,
        max_num_inp_token_per_rank=TOKENS,
        num_experts_per_rank=EXPERTS,
        num_experts_per_token=TOP_K,
        block_num=16,
    )
    return mori.ops.EpDispatchCombineOp(mori.ops.EpDispatchCombineConfig(**fields | changes))


@contextlib.contextmanager
def unset_memory_is_poisoned():
    """torch.empty() then gives NaN, or the largest integer."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def noise(rows, width, dtype):
    return torch.randint(256, (rows, width * dtype.itemsize), dtype=torch.uint8).view(dtype)


class Step:
    def __init__(self, tokens=TOKENS - 5 * RANK, dtype=torch.bfloat16, width=HIDDEN, scales=None):
        packed = dtype.itemsize == 1
        x = noise(tokens, width, dtype) if packed else torch.randn(tokens, width).to(dtype)
        ids = torch.rand(tokens, RANKS * EXPERTS).argsort()[:, :TOP_K].int()
        ids[torch.rand(tokens, TOP_K) < 0.3] = -1
        self.tokens = tokens
        self.to = [(ids // EXPERTS == peer).any(1).nonzero().flatten() for peer in range(RANKS)]
        self.x, self.ids = x.to(DEVICE), ids.to(DEVICE)
        self.weights = torch.rand(tokens, TOP_K).to(DEVICE)
        self.scales = scales and noise(tokens, *scales).to(DEVICE)
        self.inputs = (self.x, self.weights, self.scales, self.ids)
        self.counts = [len(part) for part in self.arriving(self.ids)]
        self.count = sum(self.counts)

    def arriving(self, tensor):
        raw = tensor.cpu().view(torch.uint8)
        return all_to_all([raw[rows] for rows in self.to])

    def received(self, tensor):
        return torch.cat(self.arriving(tensor)).view(tensor.dtype)

    def check_dispatch(self, results):
        assert len(results) == 5
        same(results[4], torch.tensor([self.count], dtype=torch.int32))
        for got, sent in zip(results[:4], self.inputs, strict=True):
            assert (got is None) == (sent is None)
            if sent is not None:
                same(got[: self.count], self.received(sent))

    def expert_counts(self):
        ids = self.received(self.ids)
        return torch.tensor([(ids == RANK * EXPERTS + e).sum() for e in range(EXPERTS)]).int()

    def combined(self, rows):
        """fp32 sums in order of rank."""
        total = torch.zeros(self.tokens, rows.shape[1])
        answers = all_to_all(rows[: self.count].split(self.counts))
        for tokens, answer in zip(self.to, answers, strict=True):
            total[tokens] += answer.float()
        return total.to(rows.dtype)

    def check_combine(self, out, rows):
        same(out[: self.tokens], self.combined(rows))


def answers(rows=RANKS * TOKENS, dtype=torch.bfloat16, width=HIDDEN):
    """Experts whose outputs all differ, so that a row from the wrong place shows."""
    return torch.randn(rows, width).to(dtype).to(DEVICE)
