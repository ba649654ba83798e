#!/usr/bin/env python3
"""A Hugging Face MoE model whose experts are split between ranks, beside the same model whole.

    pip install transformers
    python examples/split_experts.py [--ranks 2] [--device cpu]

The model is a tiny Qwen3-MoE with random weights, so nothing is downloaded. Each rank has its own
prompts. The split model generates, and takes a training step, and must agree with the whole one.
"""

import argparse
import copy
import os
import tempfile

import mori
import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

EXPERTS, TOP_K, HIDDEN, WORDS = 8, 2, 64, 256
MOST_TOKENS, NEW_TOKENS, TOLERANCE = 64, 8, 1e-5


class SplitExperts(nn.Module):  # type: ignore[misc]
    """Stands in for a layer's experts, and keeps only this rank's."""

    def __init__(self, experts: nn.Module, op: mori.ops.EpDispatchCombineOp) -> None:
        super().__init__()
        count = op.config.num_experts_per_rank
        self.op, self.first, self.local = op, op.config.rank * count, experts
        for name, whole in list(experts.named_parameters()):
            setattr(experts, name, nn.Parameter(whole[self.first : self.first + count].clone()))
        experts.num_experts = count

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        rows, got_weights, _, got_ids, count = self.op.dispatch(x, weights, None, ids.int())
        assert got_weights is not None
        # A row comes once, with all its ids. Each slot that names an expert here is one job.
        local = got_ids[: int(count)].long() - self.first
        row, slot = torch.where((local >= 0) & (local < self.local.num_experts))
        outputs = self.local(rows[row], local[row, slot, None], got_weights[row, slot, None])
        sums = rows.new_zeros(len(local), HIDDEN).index_add(0, row, outputs)
        return self.op.combine(sums, None, got_ids)[0][: len(x)]


def make_models(rank: int, ranks: int, device: str) -> tuple[nn.Module, nn.Module]:
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=WORDS, hidden_size=HIDDEN, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, num_experts=EXPERTS, num_experts_per_tok=TOP_K,
        moe_intermediate_size=32, initializer_range=0.1, experts_implementation="eager",
    )  # fmt: skip
    whole = Qwen3MoeForCausalLM(config).to(device)
    split = copy.deepcopy(whole)
    # All layers share one op.
    op = mori.ops.EpDispatchCombineOp(
        mori.ops.EpDispatchCombineConfig(
            data_type=torch.float32, rank=rank, world_size=ranks, hidden_dim=HIDDEN, scale_dim=0,
            scale_type_size=0, max_token_type_size=4, max_num_inp_token_per_rank=MOST_TOKENS,
            num_experts_per_rank=EXPERTS // ranks, num_experts_per_token=TOP_K, block_num=8,
        )
    )  # fmt: skip
    for layer in split.model.layers:
        layer.mlp.experts = SplitExperts(layer.mlp.experts, op)
    return whole, split


def generate(model: nn.Module, prompts: Tensor) -> Tensor:
    """Every rank takes as many steps as the others, since each step is collective."""
    return model.generate(
        prompts, attention_mask=torch.ones_like(prompts), do_sample=False, pad_token_id=0,
        min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS,
    )[:, prompts.shape[1] :]  # fmt: skip


def train(model: nn.Module, batches: list[Tensor]) -> None:
    """Leaves the gradients of the sum of the batches' losses."""
    for batch in batches:
        model(batch, labels=batch).loss.backward()
    for parameter in model.parameters():
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)


def compare(what: str, got: list[Tensor], wanted: list[Tensor]) -> None:
    errors = torch.stack([(a - b).abs().max() for a, b in zip(got, wanted, strict=True)])
    every = [torch.empty(()) for _ in range(dist.get_world_size())]
    dist.all_gather(every, errors.max().detach().cpu())
    error = float(torch.stack(every).max())
    if dist.get_rank() == 0:
        print(f"{what}: at most {error:.1e} from the whole model's", flush=True)
    if not error <= TOLERANCE:
        raise SystemExit(f"{what} differ by more than {TOLERANCE}")


def run(rank: int, ranks: int, device: str, store: str) -> None:
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    mori.shmem.shmem_torch_process_group_init("default", device=device)
    whole, split = make_models(rank, ranks, device)
    batches = [torch.randint(WORDS, (2, 5 + 3 * each)).to(device) for each in range(ranks)]
    mine = batches[rank]

    tokens = generate(split, mine)
    print(f"rank {rank} on {device} generates {tokens[0].tolist()}\n", end="", flush=True)
    compare("tokens", [tokens.float()], [generate(whole, mine).float()])
    with torch.no_grad():
        compare("logits", [split(mine).logits], [whole(mine).logits])

    train(whole, batches)
    train(split, [mine])
    got, wanted = [], []
    for (name, part), full in zip(split.named_parameters(), whole.parameters(), strict=True):
        # An expert's gradient is complete, since every rank's tokens came to it. The others are
        # summed over the ranks, as in any data-parallel job.
        if ".experts." not in name:
            dist.all_reduce(part.grad)
        got.append(part.grad)
        wanted.append(full.grad.chunk(ranks)[rank] if ".experts." in name else full.grad)
    compare("gradients", got, wanted)

    for model in (whole, split):
        torch.optim.SGD(model.parameters(), lr=0.05).step()
    with torch.no_grad():
        compare("logits after a training step", [split(mine).logits], [whole(mine).logits])
    mori.shmem.shmem_finalize()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, choices=(1, 2, 4, 8), default=2)
    usual = "cuda" if torch.cuda.device_count() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=usual)
    args = parser.parse_args()
    # All ranks are on this machine, and need little memory.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("MORI_SOCKET_IFNAME", "lo")
    os.environ.setdefault("MORI_SHMEM_HEAP_SIZE", "64M")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (args.ranks, args.device, f"{folder}/store"), args.ranks)


if __name__ == "__main__":
    main()
