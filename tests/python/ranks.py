"""What the programs that torchrun starts share: a world, and TAP from rank 0."""

import contextlib
import gc
import os
import re
import sys
import traceback

import torch
import torch.distributed as dist

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def choose_device():
    if DEVICE == "cuda":
        torch.cuda.set_device(RANK % torch.cuda.device_count())


def start():
    torch.set_num_threads(1)
    torch.manual_seed(123 + RANK)
    choose_device()
    dist.init_process_group("gloo")


@contextlib.contextmanager
def raises(kind, pattern):
    """Gives a list, which then holds the message."""
    said = []
    try:
        yield said
    except kind as error:
        said.append(str(error))
        assert re.search(pattern, str(error)), f"{pattern!r} is not in {error!r}"
    else:
        raise AssertionError(f"no {kind.__name__} with {pattern!r}")


def same(got, wanted):
    """Bit for bit."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), (got.shape, wanted.shape)
    assert torch.equal(got.cpu().view(torch.uint8), wanted.cpu().view(torch.uint8)), (got, wanted)


def gather(value):
    values = [None] * RANKS
    dist.all_gather_object(values, value)
    return values


def all_to_all(pieces):
    """Sends pieces[r] to rank r, and gives what came from each. They differ only in rows."""
    sent = torch.tensor([len(piece) for piece in pieces])
    counts = torch.empty_like(sent)
    dist.all_to_all_single(counts, sent)
    rows = torch.cat([piece.cpu().view(torch.uint8) for piece in pieces])
    out = rows.new_empty((int(counts.sum()), rows.shape[1]))
    dist.all_to_all_single(out, rows, counts.tolist(), sent.tolist())
    return [part.view(pieces[0].dtype) for part in out.split(counts.tolist())]


def run(*modules):
    """Runs their test_ functions in order. A failure ends the job, since ranks are then apart."""
    wanted = sys.argv[1:]
    tests = [
        (module, name, test)
        for module in modules
        for name, test in vars(module).items()
        if name.startswith("test_") and (not wanted or any(w in name for w in wanted))
    ]
    if RANK == 0:
        print(f"1..{len(tests)}", flush=True)
    # raises() leaves ops in cycles, which every rank must free at the same point.
    gc.freeze()
    gc.disable()
    for module, name, test in tests:
        title = f"{DEVICE}, {RANKS} ranks: {module.__name__}: {name[5:].replace('_', ' ')}"
        try:
            test()
            gc.collect()
            dist.barrier()
        except BaseException:
            print(f"not ok - {title} (rank {RANK})")
            print(re.sub("(?m)^", "# ", traceback.format_exc()), flush=True)
            os._exit(1)
        if RANK == 0:
            print(f"ok - {title}", flush=True)
