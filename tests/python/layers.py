"""MoE layers over an op, and the same layers with every expert on every rank to judge them."""

import torch
import torch.distributed as dist
from moe import EXPERTS, TOKENS, TOP_K, make_op
from ranks import DEVICE, RANK, RANKS

WIDTH, LAYERS, FIRST = 16, 2, RANK * EXPERTS
SOME = (7, 0, 11, 5)[RANK % 4]


def small_op(**changes):
    return make_op(hidden_dim=WIDTH, data_type=torch.float32, **changes)


def poison(op):
    """Rows that no dispatch fills must not reach a gradient."""
    empty = torch.empty(0, TOP_K, device=DEVICE)
    with torch.no_grad():
        rows, weights, *_ = op.dispatch(empty.new_empty(0, WIDTH), empty, None, empty.int())
        rows.fill_(torch.nan), weights.fill_(torch.nan)
    return op


def expert(matrix, rows):
    return torch.tanh(rows @ matrix)


def flat_experts(matrices, rows, weights, ids):
    """On all rows, filled or not."""
    shares = [(weights * (ids == FIRST + e)).sum(1, keepdim=True) for e in range(EXPERTS)]
    return sum(share * expert(matrices[e], rows) for e, share in enumerate(shares))


def flat(op, matrices, x, weights, ids):
    rows, weights, _, got, _ = op.dispatch(x, weights, None, ids)
    return op.combine(flat_experts(matrices, rows, weights, got), None, ids)[0][: len(x)]


def sparse(op, matrices, x, weights, ids):
    """As Hugging Face's: a rank that is sent nothing returns zeros which have no history."""
    rows, weights, _, got, count = op.dispatch(x, weights, None, ids)
    out = torch.zeros(int(count), WIDTH, device=DEVICE)
    if len(out):
        out = flat_experts(matrices, *(each[: len(out)] for each in (rows, weights, got)))
    return op.combine(out, None, got)[0][: len(x)]


def halves(op, matrices, x, weights, ids):
    rows, weights, _, got, _ = op.dispatch_send(x, weights, None, ids)
    op.dispatch_recv()
    out = op.combine_send(flat_experts(matrices, rows, weights, got), None, ids)[0]
    op.combine_recv()
    return out[: len(x)]


def by_expert(op, matrices, x, weights, ids):
    rows = op.dispatch(x, weights, None, ids)[0]
    numbers = torch.arange(len(rows), device=DEVICE)[:, None]
    starts, counts, out = op.local_expert_offsets, op.local_expert_count, 0
    for e in range(EXPERTS):
        mine = (numbers >= starts[e]) & (numbers < starts[e] + counts[e])
        out = out + expert(matrices[e], torch.where(mine, rows, 0))
    return op.combine(out, None, ids)[0][: len(x)]


def in_3d(op, matrices, x, weights, ids):
    rows, counts, _, _ = op.dispatch_standard_moe(x, weights, None, ids)
    used = torch.arange(rows.shape[1], device=DEVICE) < counts[:, None]
    out = expert(matrices, torch.where(used[..., None], rows, 0))
    return op.combine_standard_moe(out, None, ids)[0][: len(x)]


def version_2(op, matrices, x, weights, ids):
    rows, weights, _, got, _, routing = op.dispatch(x, weights, None, ids, return_routing=True)
    if not op.cfg.enable_std_moe:
        return op.combine(flat_experts(matrices, rows, weights, got), routing=routing)[0]
    grouped = op.convert_dispatch_output()[0]
    grouped.copy_(expert(matrices, grouped.clone()))
    op.convert_combine_input(routing)
    return op.combine(rows, routing=routing)[0]


def dense(_, matrices, x, weights, ids):
    outputs = expert(matrices, x).transpose(0, 1)
    chosen = outputs.gather(1, ids.long().clamp(min=0)[..., None].expand(-1, -1, WIDTH))
    return (chosen * (weights * (ids >= 0))[..., None]).sum(1)


class Model:
    """Its layers share an op. With `frozen`, the first dispatch's inputs need no gradient."""

    def __init__(self, tokens=SOME, frozen=False, among=RANKS * EXPERTS):
        shared = torch.Generator().manual_seed(5)
        matrices = torch.randn(LAYERS, RANKS * EXPERTS, WIDTH, WIDTH, generator=shared) / 4
        self.matrices = matrices.to(DEVICE).requires_grad_()
        self.routers = [
            torch.randn(WIDTH, TOP_K).to(DEVICE).requires_grad_(bool(layer) or not frozen)
            for layer in range(LAYERS)
        ]
        assert tokens <= TOKENS
        self.x = torch.randn(tokens, WIDTH).to(DEVICE).requires_grad_(not frozen)
        self.target = torch.randn(tokens, WIDTH).to(DEVICE)
        # Some slots are empty, and some name an expert twice.
        self.ids = torch.randint(-1, among, (LAYERS, tokens, TOP_K)).int().to(DEVICE)
        self.leaves = [
            each for each in (self.matrices, self.x, *self.routers) if each.requires_grad
        ]

    def __call__(self, moe, op, wrap=lambda layer, x: layer(x)):
        x, mine = self.x, slice(None) if moe is dense else slice(FIRST, FIRST + EXPERTS)
        for layer in range(LAYERS):

            def run(x, layer=layer):
                weights = torch.softmax(x @ self.routers[layer], 1)
                return moe(op, self.matrices[layer, mine], x, weights, self.ids[layer])

            x = wrap(run, x)
        return x

    def gradients(self, out):
        for leaf in self.leaves:
            leaf.grad = None
        (out * self.target).sum().backward()
        found = [leaf.grad for leaf in self.leaves]
        found[0] = torch.zeros_like(self.matrices) if found[0] is None else found[0]
        return self.summed(found)

    @staticmethod
    def summed(gradients):
        gradients = [each.cpu().clone() for each in gradients]
        dist.all_reduce(gradients[0])
        return gradients

    def check(self, out):
        got = self.gradients(out)
        wanted = self(dense, None)
        close(out, wanted)
        close(got, self.gradients(wanted))
        assert got[0].abs().max() > 0.1


def close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-5)
