"""DeepEP's Buffer: its signatures, and the checks of what they are given."""

import sys
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from mori import _tensors
from mori._library import Error, integer
from mori.deep_ep._config import Config
from mori.deep_ep._job import FLOAT32, IDS, INT32, Job, local_experts
from mori.deep_ep._low_latency import Hook, LowLatency, LowLatencyHandle, Shape, SizeHint
from mori.deep_ep._streams import EventHandle, EventOverlap
from mori.deep_ep._throughput import SUMMED, Batch, DispatchHandle, Throughput

Tokens: TypeAlias = Tensor | tuple[Tensor, Tensor]
_USUAL_TOP_K = 8
# What SGLang gives along with `overlap`. They mean nothing while that is off.
_OVERLAP_OPTIONS = {"src_signals", "src_signal_expect_value", "packed_recv_count", "comp_signal"}
_OVERLAP_OPTIONS |= {"block_m", "threshold", "num_sms"}
_ABSENT_OPTIONS = {"use_nvfp4", "x_global_scale", "use_mxfp4", "use_mxfp8", "overlap"}


def _refuse_options(call: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _ABSENT_OPTIONS | _OVERLAP_OPTIONS:
            raise TypeError(f"{call}() got an unexpected keyword argument {name!r}")
        if name in _ABSENT_OPTIONS and value is not None and value is not False:
            raise NotImplementedError(f"{call}() does not support {name}")


def _check_finish(async_finish: bool, return_recv_hook: bool) -> None:
    if async_finish and return_recv_hook:
        raise ValueError("async_finish and return_recv_hook exclude each other")


@_tensors.never_compiled
class Buffer:
    """Dispatch and combine among the ranks of `group`, or of an mpi4py `comm`.

    Creating one is collective, and so is every call but get_dispatch_layout() and the mask's query.
    A size from get_low_latency_rdma_size_hint() is allocated at once, and other memory by the first
    call that needs it. The transport's options are not used. `device` defaults to PyTorch's current
    GPU, or the CPU if it has none.
    """

    num_sms: ClassVar[int] = 20
    _num_sms_chosen: ClassVar[bool] = False
    _job: Job | None = None

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
        device: torch.device | str | None = None,
        ranks_per_node: int = 0,
    ) -> None:
        if group is None and comm is None:
            raise ValueError("a Buffer needs a group or a comm")
        self.group = comm if group is None else group
        self.rank: int = comm.Get_rank() if group is None else group.rank()
        self.group_size: int = comm.Get_size() if group is None else group.size()
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.enable_shrink = low_latency_mode, enable_shrink
        self.explicitly_destroy = explicitly_destroy
        job = Job(
            self.rank,
            self.group_size,
            comm.allgather if group is None else self._gather,
            device,
            ranks_per_node,
        )
        self._throughput, self._low_latency = Throughput(job), LowLatency(job, bool(enable_shrink))
        self._processors = 0
        if job.world.on_gpu:
            self._processors = torch.cuda.get_device_properties(job.device).multi_processor_count
        self._low_latency.reserve(num_rdma_bytes if low_latency_mode else 0)
        self._job = job

    def _gather(self, mine: object) -> list[Any]:
        every = [None] * self.group_size
        dist.all_gather_object(every, mine, self.group)
        return every

    def _live(self) -> Job:
        if self._job is None or not self._job.world.pointer:
            raise Error("the buffer was ended, by destroy() or fork()")
        return self._job

    def destroy(self) -> None:
        """Free the memory. The results of low_latency_dispatch() are left with no elements."""
        job, self._job = self._job, None
        if job is not None and job.world.pointer:
            job.synchronize()
            self._throughput.close()
            job.world.close()

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the driver may be gone. In a capture, freeing would spoil the graph.
        if self._job and not self.explicitly_destroy and not exiting():
            if not _tensors.capturing(self._job.world):
                self.destroy()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether there is fp8, which there is on every device."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Keep the high-throughput calls to so many blocks. Until then they take the whole GPU."""
        Buffer.num_sms, Buffer._num_sms_chosen = integer("new_num_sms", new_num_sms), True

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms, _chosen=Buffer._num_sms_chosen)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Buffer.get_dispatch_config(num_ranks)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The bytes that the low-latency calls allocate on one node, with 8 experts for a token."""
        shape = Shape(num_max_dispatch_tokens_per_rank, hidden, num_experts, _USUAL_TOP_K)
        hint = SizeHint(shape.heap_bytes(integer("num_ranks", num_ranks, 1), num_ranks, False))
        hint.shape = shape
        return hint

    @staticmethod
    def capture() -> EventOverlap:
        """The point that the current stream has reached, for a call's `previous_event`."""
        return EventOverlap(EventHandle())

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """None on the CPU."""
        return self._live().streams.comm

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """No raw memory is lent, and none needs clearing, so the tensor has no elements."""
        if size is not None or offset:
            raise NotImplementedError("there is no raw buffer to take a size or an offset of")
        return torch.empty(0, dtype=dtype, device=self._live().device)

    def _blocks(self, config: Config | None) -> int:
        config = self.get_dispatch_config(self.group_size) if config is None else config
        if not isinstance(config, Config):
            raise TypeError(f"config is {config!r}; expected a mori.deep_ep.Config")
        return min(config.num_sms, self._processors) if config._chosen else 0

    def _own(self, handle: Any) -> DispatchHandle:
        if not isinstance(handle, DispatchHandle) or handle.job is not self._job:
            raise TypeError("handle is not from this buffer's dispatch")
        return handle

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """This rank's tokens for each rank, for each node (None with one) and for each expert;
        whether each token goes to each rank; and the event.
        """
        job = self._live()
        job.check("topk_idx", topk_idx, IDS, *job.sizes("topk_idx", topk_idx, "tokens", "top_k"))
        local_experts(num_experts, self.group_size)
        with job.streams.enter(previous_event, async_finish) as stream:
            tables = self._throughput.tally(topk_idx, num_experts, stream)
        by_rank, by_node, by_expert, in_rank = tables
        event = job.streams.event(async_finish, (topk_idx,), (by_rank, in_rank))
        return by_rank, by_node, by_expert, in_rank, event

    def _rows_and_scales(self, x: Tokens) -> tuple[Tensor, Tensor | None]:
        job = self._live()
        if isinstance(x, tuple) and len(x) != 2:
            raise TypeError(f"x has {len(x)} items; expected a tensor, or tokens and their scales")
        rows, scales = x if isinstance(x, tuple) else (x, None)
        tokens, hidden = job.sizes("x", rows, "tokens", "hidden")
        job.check("x", rows, (rows.dtype,), tokens, max(hidden, 1))
        if scales is not None:
            if isinstance(scales, Tensor) and scales.dim() == 1:
                scales = scales[:, None]
            width = job.sizes("x's scales", scales, "tokens", "scales")[1]
            job.check("x's scales", scales, (scales.dtype,), tokens, max(width, 1), dense=False)
        return rows, scales

    def dispatch(
        self,
        x: Tokens,
        handle: DispatchHandle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[
        Tokens, Tensor | None, Tensor | None, list[int] | None, DispatchHandle | None, EventOverlap
    ]:
        """Send each token once to every rank that has one of its experts.

        Returns the received tokens, in order of source rank and token; their local experts, with
        -1 for other ranks'; their weights, with 0 there; the slots that name each local expert,
        rounded up to `expert_alignment`; a handle; and the event. With a `handle`, the tokens go
        where that dispatch's went, and the four items in the middle are None.
        """
        job, blocks, (rows, scales) = self._live(), self._blocks(config), self._rows_and_scales(x)
        alignment = integer("expert_alignment", expert_alignment, 1)
        worst, tokens = integer("num_worst_tokens", num_worst_tokens), len(rows)
        if topk_idx is None and topk_weights is not None:
            raise ValueError("topk_weights were given without topk_idx")
        if handle is not None:
            if topk_idx is not None:
                raise ValueError("handle and topk_idx exclude each other")
            job.check("x", rows, (rows.dtype,), self._own(handle).tokens, rows.shape[1])
            batch = Batch(rows, scales, handle.in_rank, rows=handle.rows)
        else:
            (experts,) = job.sizes("num_tokens_per_expert", num_tokens_per_expert, "experts")
            local_experts(experts, self.group_size)
            job.check("num_tokens_per_expert", num_tokens_per_expert, INT32, experts)
            job.check("is_token_in_rank", is_token_in_rank, (torch.bool,), tokens, self.group_size)
            if topk_idx is not None:
                top_k = job.sizes("topk_idx", topk_idx, "tokens", "top_k")[1]
                job.check("topk_idx", topk_idx, IDS, tokens, top_k)
                if topk_weights is not None:
                    job.check("topk_weights", topk_weights, FLOAT32, tokens, top_k)
            batch = Batch(
                rows, scales, is_token_in_rank, topk_idx, topk_weights, experts, worst or None
            )

        user = job.streams.current()
        with job.streams.enter(previous_event, async_finish) as stream:
            got = self._throughput.dispatch(batch, handle, blocks, user, stream)
            counts = got.counts
            if counts and topk_idx is None:
                counts = self._throughput.add_up(num_tokens_per_expert)
        event = job.streams.event(async_finish, batch, (*got, got.handle.origins))
        received: Tokens = got.x
        if got.scales is not None:
            received = (got.x, got.scales[:, 0] if x[1].dim() == 1 else got.scales)
        if handle is not None:
            return received, None, None, None, None, event
        counts = [-(-count // alignment) * alignment for count in counts]
        return received, got.ids, got.weights, counts, got.handle, event

    def combine(
        self,
        x: Tensor,
        handle: DispatchHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Return a row for each received token to its source, which adds them unweighted.

        Returns those sums plus the biases; the sums of `topk_weights`, if given; and the event.
        """
        job, blocks, handle = self._live(), self._blocks(config), self._own(handle)
        hidden = job.sizes("x", x, "received tokens", "hidden")[1]
        job.check("x", x, SUMMED, handle.rows, max(hidden, 1))
        if topk_weights is not None:
            if not handle.with_ids:
                raise ValueError(
                    "topk_weights were given, and the handle's dispatch had no topk_idx"
                )
            job.check("topk_weights", topk_weights, FLOAT32, handle.rows, handle.engine.top_k)
        biases = [
            each for each in (bias if isinstance(bias, tuple) else (bias,)) if each is not None
        ]
        for each in biases:
            job.check("bias", each, (x.dtype,), handle.tokens, hidden)
        with job.streams.enter(previous_event, async_finish) as stream:
            out, sums = self._throughput.combine(x, topk_weights, handle, blocks, stream)
            if biases:
                out.add_(biases[0] if len(biases) == 1 else sum(each.float() for each in biases))
        event = job.streams.event(async_finish, (x, topk_weights, *biases), (out, sums))
        job.end_round()
        return out, sums, event

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **options: Any,
    ) -> tuple[Tokens, Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        """Send each token to each of its experts.

        Returns [local experts, ranks * most tokens, hidden], with `use_fp8` paired with its scales;
        each expert's number of rows; a handle; the event; and the hook that completes the call.
        The tensors are the buffer's own. They last until the dispatch after this batch's combine,
        which leaves them with no elements. Two batches can await their combine.
        """
        self._live()
        _check_finish(async_finish, return_recv_hook)
        if options:
            _refuse_options("low_latency_dispatch", options)
        if dispatch_wait_recv_cost_stats is not None:
            raise NotImplementedError(
                "dispatch_wait_recv_cost_stats is not supported; a trace has the waits"
            )
        return self._low_latency.dispatch(
            x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts,
            cumulative_local_expert_recv_stats, (use_fp8, round_scale, use_ue8m0), async_finish,
            return_recv_hook,
        )  # fmt: skip

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Add up each token's rows from its experts, times `topk_weights`.

        Returns the sums, the event, and the hook that completes the call. With `zero_copy` the rows
        are in get_next_low_latency_combine_buffer(), and `x` is not read.
        """
        _check_finish(async_finish, return_recv_hook)
        if options:
            _refuse_options("low_latency_combine", options)
        if use_logfmt:
            raise NotImplementedError("use_logfmt is not supported; rows return in bf16")
        if combine_wait_recv_cost_stats is not None:
            raise NotImplementedError(
                "combine_wait_recv_cost_stats is not supported; a trace has the waits"
            )
        return self._low_latency.combine(
            x, topk_idx, topk_weights, handle, zero_copy, out, async_finish, return_recv_hook
        )

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """Where the experts write for a combine of `handle` with `zero_copy`."""
        self._live()
        return self._low_latency.slot_of(handle, pending=True).results[...]

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Nothing needs clearing. With `enable_shrink`, a rank that misses the call is masked."""
        self._live()
        if self.enable_shrink:
            self._low_latency.roll_call()

    def _masking(self) -> Job:
        if not self.enable_shrink:
            raise Error("only a Buffer with enable_shrink has a mask")
        return self._live()

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """In stream order, write 1 for each masked rank and 0 for the others.

        A rank that its peers have masked finds itself among them.
        """
        self._masking().check("mask_status", mask_status, INT32, self.group_size)
        self._low_latency.mark_masked(mask_status)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Go on without a rank. Every other rank makes the same call."""
        job = self._masking()
        rank = integer("rank_to_mask", rank_to_mask, 0, self.group_size - 1)
        if mask and rank == self.rank:
            raise ValueError(f"rank {rank} cannot mask itself")
        if mask:
            return self._low_latency.mask(rank)
        marks = torch.empty(self.group_size, dtype=torch.int32, device=job.device)
        self._low_latency.mark_masked(marks)
        if marks[rank]:
            raise NotImplementedError(
                f"rank {rank} cannot be unmasked alone, since it has missed calls; "
                "call low_latency_clean_mask_buffer() on every rank"
            )

    def low_latency_clean_mask_buffer(self) -> None:
        """Take back the masked ranks, and clear any failure. Every living rank makes the call.

        If a rank is dead, the others must all be idle before the first calls it, and must meet at a
        barrier before they dispatch again.
        """
        self._masking()
        self._low_latency.clean_mask()
