"""vLLM's MoRIIOConnector and MoRIIOWrapper under its scheduler, and its encoder cache's transport.

Faked: the model, whose step writes random values to a request's KV blocks and samples token 1; the
name of its attention backend; and CUDA's streams and events, since the platform is the CPU.
"""

import itertools
import tempfile
import time
from unittest import mock

import kv
import torch
import torch.distributed as dist
import vllm.platforms
from kv import PREFILL, until
from ranks import RANK, gather, same
from transformers import LlamaConfig
from vllm.platforms.cpu import CpuPlatform

vllm.platforms._current_platform = CpuPlatform()

# ruff: noqa: E402
from vllm import SamplingParams, config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.distributed.ec_transfer.ec_connector.cpu.data.moriio import MoRIIODataTransport
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.moriio import moriio_connector
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

LAYERS, BLOCKS, BLOCK, HEADS, HEAD = 4, 40, 16, 2, 32
numbers = itertools.count()
for faked in ("current_stream", "Event"):
    mock.patch.object(torch.cuda, faked).start()
attention = mock.Mock(get_name=lambda: "ROCM_AITER_FA")
mock.patch.object(moriio_connector, "get_current_attn_backends", lambda _: [attention]).start()


def make_config(options):
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(
            architectures=["LlamaForCausalLM"],
            hidden_size=HEADS * HEAD,
            num_hidden_layers=LAYERS,
            num_attention_heads=HEADS,
        ).save_pretrained(folder)
        model = config.ModelConfig(folder, skip_tokenizer_init=True, max_model_len=256)
    return config.VllmConfig(
        model_config=model,
        cache_config=config.CacheConfig(block_size=BLOCK, enable_prefix_caching=False),
        scheduler_config=config.SchedulerConfig(
            max_model_len=256, is_encoder_decoder=False, async_scheduling=False
        ),
        kv_transfer_config=config.KVTransferConfig(
            kv_connector="MoRIIOConnector",
            kv_role="kv_producer" if PREFILL else "kv_consumer",
            kv_connector_extra_config=options,
        ),
    )


class Server:
    def __init__(self, **options):
        ports = {f"{name}_port": kv.free_port() for name in ("http", "handshake", "notify")}
        settings = make_config(ports | options)
        self.peer = {f"remote_{name}": port for name, port in gather(ports)[1 - RANK].items()}
        settings.cache_config.kv_cache_layout = "LBHNC"
        spec = AttentionSpec(
            block_size=BLOCK, num_kv_heads=HEADS, head_size=HEAD, dtype=torch.bfloat16
        )
        layer = FullAttentionManager.layer_config(spec)
        layers = [{f"model.layers.{at}.self_attn.attn": layer for at in range(LAYERS)}]
        groups = planning.get_global_kv_cache_groups(settings, layers)
        room = [LAYERS * BLOCKS * spec.page_size_bytes]
        whole, (mine,) = planning.plan_kv_cache(settings, layers, room, groups)
        settings.cache_config.num_gpu_blocks = whole.num_blocks
        layout = settings.cache_config.get_resolved_kv_cache_layout()
        self.caches = allocate_kv_cache(mine, torch.device("cpu"), layout)
        with config.set_current_vllm_config(settings):
            if not vllm.distributed.model_parallel_is_initialized():
                init_distributed_environment(2, RANK, local_rank=RANK, backend="gloo")
                initialize_model_parallel(backend="gloo")
            self.scheduler = Scheduler(settings, whole, StructuredOutputManager(settings), BLOCK)
            self.connector = moriio_connector.MoRIIOConnector(
                settings, KVConnectorRole.WORKER, mine
            )
        self.connector.register_kv_caches(self.caches)
        # The two servers must not use the same blocks.
        self.scheduler.kv_cache_manager.block_pool.get_new_blocks(3 * RANK)
        self.idle_usage = self.scheduler.get_kv_cache_usage()
        dist.barrier()

    def contents(self):
        return torch.stack(list(self.caches.values()))

    def step(self):
        """What the model runner does around a forward pass. Gives the scheduler's outputs."""
        scheduled, connector = self.scheduler.schedule(), self.connector
        connector.bind_connector_metadata(scheduled.kv_connector_metadata)
        connector.start_load_kv(None)
        for new in scheduled.scheduled_new_reqs:
            (self.blocks,) = new.block_ids
        ids = list(scheduled.num_scheduled_tokens)
        for name, cache in self.caches.items() if ids else ():
            if PREFILL:
                cache[self.blocks] = torch.randn(cache[self.blocks].shape).to(cache.dtype)
            connector.save_kv_layer(name, cache, None)
        connector.wait_for_save()
        sent, received = connector.get_finished(scheduled.finished_req_ids)
        assert not connector.get_block_ids_with_load_errors()
        connector.clear_connector_metadata()
        output = ModelRunnerOutput(ids, [[1]] * len(ids))
        output.kv_connector_output = KVConnectorOutput(sent, received)
        by_client = self.scheduler.update_from_output(scheduled, output)
        return [each for outputs in by_client.values() for each in outputs.outputs]

    def add(self, number, tokens, parameters):
        sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": parameters})
        self.scheduler.add_request(Request(f"request{number}", [7] * tokens, sampling, None))

    def is_idle(self):
        self.step()
        return self.scheduler.get_kv_cache_usage() == self.idle_usage

    def request(self, tokens, before_prefill=lambda: None):
        """Routes one request, and compares all of the decode server's cache with indexing."""
        number, reads = next(numbers), self.connector.mode.name == "READ"
        for cache in self.caches.values():
            cache.normal_()
        wanted = self.contents()
        parameters = dict(transfer_id=f"tx{number}", remote_host="127.0.0.1", **self.peer)
        parameters |= dict(do_remote_decode=PREFILL, do_remote_prefill=not PREFILL)
        parameters |= dict(remote_engine_id=None, remote_block_ids=None)
        if reads:
            if PREFILL:
                self.add(number, tokens, parameters)
                parameters = until(self.step)[0].kv_transfer_params
            parameters = gather(parameters)[0]
            if not PREFILL:
                self.add(number, tokens, parameters)
        else:
            self.add(number, tokens, parameters)
            if not PREFILL:
                assert not self.step()
            before_prefill()
        if not (PREFILL and reads):
            until(self.step)
        until(self.is_idle)
        (sources, sent), (targets, _) = gather((self.blocks, self.contents()))
        assert len(sources) == len(targets) == -(-tokens // BLOCK)
        if not PREFILL:
            wanted[:, targets] = sent[:, sources]
            same(self.contents(), wanted)


def serve(**options):
    server = Server(**options)
    for tokens in (100, 250, 250, 5):
        server.request(tokens)
    return server


def test_prefill_writes():
    serve(backend="xgmi")
    server, started = serve(transfer_timeout=60), time.monotonic()
    server.request(40, kv.stall_decode)
    assert time.monotonic() - started > kv.STALL_SECONDS


def test_decode_reads():
    serve(read_mode=True, backend="xgmi")
    serve(read_mode=True)


def test_the_encoder_caches_transport():
    region = torch.randint(256, (8, 512), dtype=torch.uint8)
    transport = MoRIIODataTransport(f"agent{RANK}", region, 512, "127.0.0.1")
    described = (transport.get_agent_metadata(), transport.get_mem_descriptor(), region)
    (*producer, sent), (_, _, wanted) = gather(described)
    if PREFILL:
        assert list(until(transport.get_new_notifs).values()) == [[b"read"]]
    else:
        peer = transport.add_remote_peer(*producer)
        handle = transport.post_read([0, 1, 6], peer, [4, 5, 2], b"read")
        until(lambda: transport.check_xfer_state(handle) != "PROC")
        assert transport.check_xfer_state(handle) == "DONE"
        wanted[[0, 1, 6]] = sent[[4, 5, 2]]
        same(region, wanted)
    dist.barrier()
    transport.deregister()
