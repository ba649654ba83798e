"""vLLM's own managers, prepare-and-finalize classes and modular kernel, on MORI and on DeepEP."""

import contextlib
import dataclasses
import importlib
import os
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import fakes
import mori
import torch
import torch.distributed as dist
from cluster import NODE_RANKS, NODES
from formats import E4M3, FP4, quantise
from layer import EXPERTS, HIDDEN, LOCAL, MOST, TOP_K, Batch, flat_experts, grouped_experts
from ranks import RANK, RANKS

os.environ |= dict(VLLM_TARGET_DEVICE="cpu", VLLM_DISABLE_PYNCCL="1")
assert "VLLM_MORI_EP_V2" not in os.environ
fakes.check_alias()

# isort: off
# ruff: noqa: E402
from vllm import config as configs, forward_context
from vllm._aiter_ops import rocm_aiter_ops
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators import all2all
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe import all2all_utils, modular_kernel, utils
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reducers
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    FusedMoEQuantConfig,
    RoutingMethodType,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic
from vllm.platforms import current_platform
from vllm.utils import torch_utils
from vllm.v1.worker import ubatching, workspace

fakes.pose_as_a_gpu()
fakes.install_aiter()
from vllm.platforms.rocm import RocmPlatform

# isort: on
with mock.patch.object(type(current_platform), "is_cuda_alike", lambda _: True):
    importlib.reload(all2all_utils)
modular_kernel.current_platform = RocmPlatform()
type(current_platform).check_and_update_config = RocmPlatform.check_and_update_config
rocm_aiter_ops.is_fused_moe_enabled = lambda: True
torch_utils.prev_set_stream = lambda _: None
all2all.CudaRTLibrary = mock.Mock
utils.per_token_group_quant_fp8 = lambda x, block, **_: quantise(x, E4M3, block, "f32")
if NODES > 1:
    parallel_state.in_the_same_node_as = lambda *_, **__: [r < NODE_RANKS for r in range(RANKS)]
workspace.init_workspace_manager(torch.device("cpu"), num_ubatches=2)


def coordinator(groups, name):
    return parallel_state.GroupCoordinator(groups, RANK, "gloo", False, group_name=name)


parallel_state._TP = coordinator([[rank] for rank in range(RANKS)], "tp")
parallel_state._DP = coordinator([list(range(RANKS))], "dp")
parallel_state._EP = coordinator([list(range(RANKS))], "ep")

UNQUANTISED = FusedMoEQuantConfig.make()
BLOCK_FP8 = FusedMoEQuantConfig.make(E4M3, block_shape=[128, 128])


class Experts(modular_kernel.FusedMoEExpertsModular):
    """In place of the GEMM kernels."""

    ue8m0 = False

    @staticmethod
    def activation_format():
        return modular_kernel.FusedMoEActivationFormat.Standard

    def supports_packed_ue8m0_act_scales(self):
        return self.ue8m0

    def finalize_weight_and_reduce_impl(self):
        return reducers.TopKWeightAndReduceNoOP()

    def output_hidden_dim(self, _):
        return HIDDEN

    def workspace_shapes(self, rows, *_):
        return (1,), (1,), (rows, HIDDEN)

    def apply(self, output, hidden_states, a1q_scale, topk_ids, topk_weights, **more):
        meta, count = more["expert_tokens_meta"], len(hidden_states)
        if self.moe_config.use_mori_epv1_kernels:
            count = int(meta.expert_num_tokens)
        elif meta is not None:
            slots = topk_ids[topk_ids // LOCAL == RANK] % LOCAL
            assert meta.expert_num_tokens.tolist() == slots.bincount(minlength=LOCAL).tolist()
        output.copy_(flat_experts(hidden_states, a1q_scale, topk_ids, topk_weights, count))


class GroupedExperts(Experts):
    @staticmethod
    def activation_format():
        return modular_kernel.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self):
        return reducers.TopKWeightAndReduceDelegate()

    def workspace_shapes(self, rows, *_):
        return (1,), (1,), (LOCAL, rows, HIDDEN)

    def apply(self, output, hidden_states, a1q_scale, expert_tokens_meta, **_):
        assert self.ue8m0 == (a1q_scale is not None and a1q_scale.dtype is torch.int32)
        counts = expert_tokens_meta.expert_num_tokens
        output.copy_(grouped_experts(hidden_states, a1q_scale, counts))


Experts.__abstractmethods__ = GroupedExperts.__abstractmethods__ = frozenset()


@contextlib.contextmanager
def serving(backend, fault_tolerance=False):
    """Gives the manager that vLLM chooses on gfx950 for --all2all-backend."""
    config = configs.VllmConfig()
    config.parallel_config = parallel = configs.ParallelConfig(
        data_parallel_size=RANKS,
        data_parallel_size_local=NODE_RANKS,
        data_parallel_rank=RANK,
        enable_expert_parallel=True,
    )
    parallel.all2all_backend, parallel.enable_fault_tolerance = backend, fault_tolerance
    RocmPlatform.check_and_update_config(config)
    with configs.set_current_vllm_config(config), torch.inference_mode():
        group = parallel_state.get_ep_group()
        group.device_communicator = CudaCommunicator(
            group.cpu_group, torch.device("cpu"), unique_name="ep:0", use_all2all=True
        )
        manager = group.device_communicator.all2all_manager
        assert manager.internode == (NODES > 1)
        yield manager
        manager.destroy()
    mori.shmem.shmem_finalize()
    with contextlib.suppress(RuntimeError):
        torch._C._distributed_c10d._unregister_process_group("mori")


class Layer:
    def __init__(self, quant=UNQUANTISED, ue8m0=False, most=MOST):
        parallel = configs.get_current_vllm_config().parallel_config
        moe = FusedMoEConfig(
            num_experts=EXPERTS,
            experts_per_token=TOP_K,
            hidden_dim=HIDDEN,
            intermediate_size=128,
            num_local_experts=LOCAL,
            num_logical_experts=EXPERTS,
            activation=fused_moe.MoEActivation.SILU,
            device="cpu",
            routing_method=RoutingMethodType.Default,
            moe_parallel_config=FusedMoEParallelConfig.make(1, 1, RANKS, 1, parallel),
            in_dtype=torch.bfloat16,
            max_num_tokens=most,
        )
        self.adapter = all2all_utils.maybe_make_prepare_finalize(moe, quant)
        grouped = moe.use_deepep_ll_kernels
        experts = GroupedExperts(moe, quant, most, RANKS) if grouped else Experts(moe, quant)
        experts.ue8m0 = ue8m0
        self.kernel = modular_kernel.FusedMoEKernel(self.adapter, experts)

    def batch(self, turn, most=MOST):
        return Batch(turn, self.adapter.topk_indices_dtype(), most)

    def __call__(self, batch):
        weights = torch.empty(LOCAL, 1, 1)
        inputs = (batch.x, weights, weights, batch.ids, batch.weights)
        return self.kernel.impl.apply(*inputs, global_num_experts=EXPERTS)

    def check(self, adapter, sent_as=None):
        assert type(self.adapter).__name__ == adapter, self.adapter
        for turn in range(3):
            batch = self.batch(turn)
            batch.check(self(batch), sent_as)


def test_mori_with_no_variable_set():
    """It takes EPv2 on one node. EPv2 is vLLM's choice for no more than that."""
    with serving("mori"):
        layer = Layer()
        layer.check("MoriEPv2PrepareAndFinalize" if NODES == 1 else "MoriPrepareAndFinalize")
        # With the ranks' token counts, EPv2's adapter slices what it has received.
        batch = layer.batch(1)
        counts = types.SimpleNamespace(num_tokens_across_dp_cpu=torch.tensor(batch.counts))
        with forward_context.override_forward_context(types.SimpleNamespace(dp_metadata=counts)):
            batch.check(layer(batch))


def test_mori_v1_in_every_format():
    scale = torch.tensor([2.0**-6])
    mxfp8 = dataclasses.replace(UNQUANTISED, deferred_activation_key=kMxfp8Dynamic)
    formats = [
        (UNQUANTISED, None),
        (BLOCK_FP8, (E4M3, 128, "f32")),
        (FusedMoEQuantConfig.make(E4M3, per_act_token_quant=True), (E4M3, HIDDEN, "f32")),
        (FusedMoEQuantConfig.make("mxfp4"), (FP4, 32, "e8m0")),
        (mxfp8, (E4M3, 32, "e8m0")),
    ]
    for backend in ("mori_high_throughput", "mori_low_latency"):
        with serving(backend):
            for quant, sent_as in formats:
                Layer(quant).check("MoriPrepareAndFinalize", sent_as)
            layer = Layer(FusedMoEQuantConfig.make(E4M3, a1_scale=scale))
            batch = layer.batch(0)
            batch.x = (batch.x / scale).to(E4M3).bfloat16() * scale.bfloat16()
            batch.check(layer(batch))


def test_deepep_high_throughput():
    with serving("deepep_high_throughput"):
        layer = Layer()
        layer.check("DeepEPHTPrepareAndFinalize")
        Layer(BLOCK_FP8).check("DeepEPHTPrepareAndFinalize", (E4M3, 128, "f32"))
        # This adapter names no most tokens.
        batch = layer.batch(1, most=300)
        batch.check(layer(batch))


def test_deepep_low_latency():
    with serving("deepep_low_latency"):
        layers = [Layer(), Layer(BLOCK_FP8), Layer(BLOCK_FP8, ue8m0=True)]
        formats = [None, (E4M3, 128, "f32"), (E4M3, 128, "e8m0")]
        for layer, sent_as in zip(layers, formats, strict=True):
            layer.check("DeepEPLLPrepareAndFinalize", sent_as)


def test_dual_batch_overlap():
    def micro_batch(context, batches):
        with context, torch.inference_mode():
            return [layer(batch) for layer, batch in zip(layers, batches, strict=True)]

    for backend in ("deepep_low_latency", "deepep_high_throughput"):
        with serving(backend) as manager, ThreadPoolExecutor(2) as threads:
            layers = [Layer(BLOCK_FP8) for _ in range(3)]
            manager.set_num_sms(20)
            halves = [[layers[0].batch(turn + half) for turn in range(3)] for half in range(2)]
            streams, ready = (fakes.Idle(), fakes.Idle()), threading.Barrier(3)
            contexts = ubatching.make_ubatch_contexts(2, *streams, [None, None], ready)
            results = threads.map(micro_batch, contexts, halves, timeout=120)
            ready.wait(120)
            contexts[0].cpu_wait_event.set()
            for batches, outs in zip(halves, results, strict=True):
                for batch, out in zip(batches, outs, strict=True):
                    batch.check(out, (E4M3, 128, "f32"))


def test_fault_tolerance():
    """The manager's calls are in the order of the worker's `retry` and `scale_down`."""

    def step(without=()):
        batch = layer.batch(0)
        batch.check(layer(batch), without=without)

    late, others = RANKS - 1, dist.new_group(list(range(RANKS - 1)))
    deadline = mock.patch.dict(os.environ, MORI_SHMEM_TIMEOUT="8")
    with deadline, serving("deepep_low_latency", True) as manager, fakes.CudaMeansCpu():
        layer = Layer()
        step()
        assert not manager.query_fault()
        for returns in (True, False):
            if RANK != late:
                step(without=[late])
                assert manager.query_fault()
                assert manager.query_active_mask().nonzero().flatten().tolist() == [late]
            dist.barrier()
            if returns or RANK != late:
                manager.clean_buffers()
                dist.barrier(None if returns else others)
                if not returns:
                    manager.update_mask(late, masked=True)
                start = time.monotonic()
                step(without=[] if returns else [late])
                assert not manager.query_fault() and time.monotonic() - start < 8
        dist.barrier()
