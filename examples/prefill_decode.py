#!/usr/bin/env python3
"""Prefill in one process and decode in another, with the KV cache moved by mori's IO engine.

    pip install torch transformers
    python examples/prefill_decode.py [--device cpu] [--backend tcp]

The model is a tiny Llama with random weights, so nothing is downloaded. The decode process never
sees the prompt. Its tokens and logits are compared with those of generate() in one process.
"""

import argparse
import multiprocessing
import sys
from multiprocessing.connection import Connection
from typing import Any

import torch
from mori.io import BackendType, IOEngine, IOEngineConfig, StatusCode
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

PROMPT_TOKENS, NEW_TOKENS, LAYERS, KV_HEADS, HEAD_SIZE = 37, 16, 4, 2, 16
TOLERANCE = 1e-5


def make_model(device: str) -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD_SIZE,
        initializer_range=0.1,
        eos_token_id=None,
    )
    return LlamaForCausalLM(config).eval().requires_grad_(False).to(device)


def forward(model: Any, tokens: torch.Tensor, cache: DynamicCache) -> torch.Tensor:
    """The last token's logits. The cache's keyword differs between releases of transformers."""
    return model(tokens, None, None, cache).logits[0, -1]


def make_engine(name: str, backend: str) -> IOEngine:
    # Between machines, give an address that the other one can reach.
    engine = IOEngine(name, IOEngineConfig(host="127.0.0.1"))
    engine.create_backend(BackendType[backend.upper()])
    return engine


def finish_kernels(device: str) -> None:
    """A transfer follows no stream, so kernels must be done with its memory."""
    if device != "cpu":
        torch.cuda.synchronize(device)


def receive(pipe: Connection) -> Any:
    if not pipe.poll(300):
        sys.exit("the other process has not answered in 300 s")
    return pipe.recv()


def prefill(pipe: Connection, model: Any, prompt: torch.Tensor, backend: str) -> None:
    filled = DynamicCache()
    logits = forward(model, prompt, filled)
    cache = torch.stack([torch.stack([layer.keys, layer.values]) for layer in filled.layers])
    finish_kernels(str(model.device))

    engine = make_engine("prefill", backend)
    source = engine.register_torch_tensor(cache)
    pipe.send(cache.shape)
    peer, target = receive(pipe)
    engine.register_remote_engine(peer)

    # A transfer for each layer, as a server starts one while it computes the next.
    session, size = engine.create_session(source, target), cache[0].nbytes
    if session is None:
        sys.exit(f"the {backend} backend does not fit these two memories")
    statuses = [
        session.write(at, at, size, session.allocate_transfer_uid())
        for at in range(0, cache.nbytes, size)
    ]
    if engine.wait_all(statuses) != StatusCode.SUCCESS:
        sys.exit(f"a transfer failed: {statuses}")
    print(f"prefill: sent {cache.nbytes} bytes of KV cache from {model.device} by {backend}")
    pipe.send(logits.tolist())


def decode(pipe: Connection, device: str, backend: str) -> None:
    model, engine = make_model(device), make_engine("decode", backend)
    room = torch.zeros(receive(pipe), device=device)
    finish_kernels(device)
    # Whoever has these two descriptors may read and write the room.
    pipe.send((engine.get_engine_desc(), engine.register_torch_tensor(room)))

    # The prompt's last logits come once the cache has landed.
    logits, cache = [torch.tensor(receive(pipe), device=device)], DynamicCache()
    for layer, (keys, values) in enumerate(room):
        cache.update(keys, values, layer)
    while len(logits) < NEW_TOKENS:
        logits.append(forward(model, logits[-1].argmax().view(1, 1), cache))
    pipe.send(torch.stack(logits).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    gpus = torch.cuda.device_count()
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if gpus else "cpu")
    parser.add_argument("--backend", choices=["xgmi", "tcp", "rdma"], default="xgmi")
    options = parser.parse_args()
    if options.device == "cuda" and not gpus:
        parser.error("PyTorch finds no GPU")
    here, there = ("cpu", "cpu") if options.device == "cpu" else ("cuda:0", f"cuda:{1 % gpus}")

    context = multiprocessing.get_context("spawn")
    pipe, its_pipe = context.Pipe()
    other = context.Process(target=decode, args=(its_pipe, there, options.backend), daemon=True)
    other.start()
    its_pipe.close()
    model = make_model(here)
    prompt = torch.randint(512, (1, PROMPT_TOKENS)).to(here)
    prefill(pipe, model, prompt, options.backend)
    logits = torch.tensor(receive(pipe))
    other.join(60)

    alone = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens, wanted = logits.argmax(-1).tolist(), alone.sequences[0, PROMPT_TOKENS:].tolist()
    difference = (logits - torch.cat(alone.logits).cpu()).abs().max().item()
    print(f"decode:      {tokens}\none process: {wanted}")
    print(f"the logits differ by at most {difference:.1e}")
    if tokens != wanted or not difference <= TOLERANCE:
        sys.exit("the two processes do not match the one")


if __name__ == "__main__":
    main()
