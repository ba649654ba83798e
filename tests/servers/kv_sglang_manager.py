"""SGLang's MoriKVManager, with its sender, receiver and bootstrap server.

Faked: the config is SGLang's own one for tests, with a single rank and stage. The KV pool is host
memory, which a gpu_id of -1 selects, so worker threads are bound to no device.
"""

import itertools
import time
from types import SimpleNamespace
from unittest import mock

import kv
import numpy as np
import torch
import torch.distributed as dist
from kv import PREFILL, until
from ranks import gather, same
from sglang.srt.disaggregation.base.conn import KVArgs, KVPoll
from sglang.srt.disaggregation.common import utils
from sglang.srt.disaggregation.mori import (
    MoriKVBootstrapServer,
    MoriKVManager,
    MoriKVReceiver,
    MoriKVSender,
)
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.runtime_context import get_context, get_parallel, get_server_args

LAYERS, PAGES, PAGE, HEADS, HEAD = 61, 48, 16, 2, 32
PORT = gather(kv.free_port())[0]
ADDRESS = f"127.0.0.1:{PORT}"
rooms = itertools.count(1)
pool = torch.zeros(2 * LAYERS, PAGES, PAGE, HEADS, HEAD, dtype=torch.bfloat16)
metadata = torch.zeros(2, 8, 16, dtype=torch.int32)


def describe(args, kind, buffers):
    setattr(args, f"{kind}_data_ptrs", [each.data_ptr() for each in buffers])
    setattr(args, f"{kind}_data_lens", [each.nbytes for each in buffers])
    setattr(args, f"{kind}_item_lens", [each[0].nbytes for each in buffers])


def make_manager():
    mode = DisaggregationMode.PREFILL if PREFILL else DisaggregationMode.DECODE
    get_context().override_server_args(
        host="127.0.0.1",
        page_size=PAGE,
        disaggregation_mode=mode.value,
        disaggregation_transfer_backend="mori",
        disaggregation_bootstrap_port=PORT,
    ).install()
    ranks = ("tp", "pp", "attn_tp", "attn_cp", "attn_dp", "attn_dcp")
    stages = SimpleNamespace(is_last_rank=True)
    get_parallel().override_permanently(pp_group=stages, **{f"{each}_rank": 0 for each in ranks})
    mock.patch.object(utils, "bind_thread_to_device").start()
    args = KVArgs()
    describe(args, "kv", pool)
    describe(args, "aux", metadata)
    for name in KVArgs.__annotations__:
        if name.startswith("state_"):
            setattr(args, name, [])
    args.engine_rank = args.system_dp_rank = args.pp_rank = args.prefill_start_layer = 0
    args.kv_head_num = args.total_kv_head_num = HEADS
    args.kv_layer_ids, args.kv_cache_dtype_str = [], "bfloat16"
    args.page_size, args.gpu_id, args.ib_device, args.rust_http_port = PAGE, -1, "", None
    return MoriKVManager(args, mode, get_server_args())


bootstrap = MoriKVBootstrapServer("127.0.0.1", PORT) if PREFILL else None
manager = make_manager()


def reaches(end, state):
    until(lambda: end.poll() in (state, KVPoll.Failed))
    if end.poll() == KVPoll.Failed:
        end.failure_exception()


def request(sources, targets, before_sending=lambda: None):
    """Sends pages in two chunks, and compares all of both sides' memory with plain indexing."""
    room, pages = next(rooms), np.array(sources if PREFILL else targets, dtype=np.int32)
    pool.normal_()
    metadata.random_()
    (sent, sent_metadata), (wanted, wanted_metadata) = gather((pool, metadata))
    wanted[:, targets], wanted_metadata[:, 5] = sent[:, sources], sent_metadata[:, 2]
    if PREFILL:
        end = MoriKVSender(manager, ADDRESS, room)
        reaches(end, KVPoll.WaitingForInput)
        end.init(len(pages), aux_index=2)
    else:
        until(lambda: manager.try_ensure_parallel_info(ADDRESS))
        end = MoriKVReceiver(manager, ADDRESS, room)
        end.init(0)
        reaches(end, KVPoll.WaitingForInput)
        end.send_metadata(pages, aux_index=5)
    before_sending()
    if PREFILL:
        for chunk in np.array_split(pages, 2):
            end.send(chunk)
    reaches(end, KVPoll.Success)
    same(pool, sent if PREFILL else wanted)
    same(metadata, sent_metadata if PREFILL else wanted_metadata)
    end.clear()
    dist.barrier()


def test_scattered_pages_of_61_layers():
    request([3, 4, 5, 20, 9, 47, 0], [30, 31, 32, 33, 2, 0, 47])


def test_metadata_goes_through_the_engine_too():
    with mock.patch.object(manager, "_send_aux_rdma", True):
        request(list(range(40)), list(range(47, 7, -1)))


def test_a_stalled_decode_server_is_waited_for():
    started = time.monotonic()
    request([1, 2], [8, 6], kv.stall_decode)
    assert time.monotonic() - started > kv.STALL_SECONDS
