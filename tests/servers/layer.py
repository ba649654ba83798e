"""A MoE layer whose experts scale each column, and its result without any dispatch."""

import torch
from formats import E8M0, dequantise, quantise
from ranks import RANK, RANKS

# vLLM's low-latency adapter takes nothing narrower.
HIDDEN, LOCAL, TOP_K, MOST = 2048, 3, 4, 16
EXPERTS, FIRST = LOCAL * RANKS, LOCAL * RANK
GAINS = torch.randn(EXPERTS, HIDDEN, generator=torch.Generator().manual_seed(7))


class Batch:
    """The ranks' batches are uneven, and in turn empty. The last of several tokens is padding."""

    def __init__(self, turn, id_type=torch.int64, most=MOST):
        self.counts = [(most, 5, 0, 11)[(rank + turn) % 4] for rank in range(RANKS)]
        tokens = self.counts[RANK]
        self.x = torch.randn(tokens, HIDDEN).bfloat16()
        self.ids = torch.rand(tokens, EXPERTS).argsort()[:, :TOP_K].to(id_type).contiguous()
        self.weights = torch.rand(tokens, TOP_K) + 0.1
        self.ids[-1:], self.weights[-1:] = -1, 0

    def check(self, out, sent_as=None, error=2**-7, without=()):
        """`sent_as` is a format for quantise(). `error` is relative to the terms' magnitudes."""
        x = self.x.float() if sent_as is None else dequantise(*quantise(self.x, *sent_as))
        weights = self.weights * ~torch.isin(self.ids // LOCAL, torch.tensor(without).int())
        terms = x[:, None] * GAINS[self.ids] * weights[..., None]
        assert (out.shape, out.dtype) == (self.x.shape, torch.bfloat16), out.shape
        room = terms.abs().sum(1)
        if error > 2**-7:  # a quantised wire is as coarse as the largest value near by
            room = room.amax(1, keepdim=True)
        wrong = ~((out.float() - terms.sum(1)).abs() <= 1.6 * error * room)
        assert not wrong.any(), f"{wrong.sum()} of {wrong.numel()} values are wrong"
        return (out.float() - terms.sum(1)).abs().sum() / terms.abs().sum()


def values(rows, scales):
    if scales is None:
        return rows.float()
    if scales.dtype is torch.int32:
        scales = scales.contiguous().view(E8M0)
    return dequantise(rows, scales)


def flat_experts(rows, scales, ids, weights, count):
    """Each row's weighted sum over this rank's experts. Rows that did not come give NaN."""
    out = torch.full((len(rows), HIDDEN), torch.nan, dtype=torch.bfloat16)
    ids, weights = ids[:count].long(), weights[:count]
    gains = GAINS[ids] * (weights * (ids // LOCAL == RANK))[..., None]
    out[:count] = values(rows[:count], None if scales is None else scales[:count]) * gains.sum(1)
    return out


def grouped_experts(rows, scales, counts):
    out = torch.full(rows.shape, torch.nan, dtype=torch.bfloat16)
    for local, count in enumerate(counts.tolist()):
        x = values(rows[local, :count], None if scales is None else scales[local, :count])
        out[local, :count] = x * GAINS[FIRST + local]
    return out
