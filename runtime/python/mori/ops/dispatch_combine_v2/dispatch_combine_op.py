"""EPv2's op and routing."""

import ctypes
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from mori import _abi, _tensors
from mori._library import Error, has_no_effect, integer, lib
from mori.cco import Communicator
from mori.ops import _op, _round, _routing
from mori.ops._calls import Calls, Combined, Dispatched, Grid
from mori.ops.dispatch_combine_v2._config import (
    BACKENDS,
    EpDispatchCombineConfig,
    scale_stride_bytes,
    translate,
)

__all__ = [
    "EpDispatchCombineConfig",
    "EpDispatchCombineOp",
    "EpDispatchRoutingHandle",
    "scale_stride_bytes",
]

_Op = TypeVar("_Op", bound="EpDispatchCombineOp")


class EpDispatchRoutingHandle(_routing.EpDispatchRoutingHandle):
    """disp_tok_id_to_src_tok_id_local is copied when it is first read, so that must be before the
    op's next dispatch.
    """

    @staticmethod
    def _strides(calls: Calls) -> tuple[int, int]:
        return calls.capacity, calls.most_tokens


class _Inner(_op.EpDispatchCombineOp):
    _routing_type = EpDispatchRoutingHandle
    _is_v2 = True


class EpDispatchCombineOp:
    """Creating one is collective. Streams, results, gradients and failures are as in mori.ops."""

    backend_name = "hip"
    capabilities = frozenset(
        "asymmetric_dtype gather internode local_expert_count quant recv_cap replay scales scatter "
        "std_moe".split()
    )
    _backend: str | None = None

    def __init__(self, cfg: EpDispatchCombineConfig, comm: Communicator) -> None:
        world = comm._live()
        self.backend_name = self._backend or cfg.kernel_backend or "hip"
        if self.backend_name == "flydsl":
            has_no_effect("kernel_backend", "there is one set of kernels")
        self.cfg, self.comm, self.dev = cfg, comm, torch.device(world.device)
        self._dispatch_grid = _grid(cfg.dispatch_block_num, cfg.warp_num_per_block)
        self._combine_grid = _grid(cfg.combine_block_num, cfg.combine_warp_num_per_block)
        self._op = _Inner(translate(cfg, world), _beside=world)
        self._calls = calls = self._op._calls
        self._handle = calls.handle
        self._dtype, self._width = cfg.combine_dtype, cfg._width(cfg.combine_dtype)
        self._scale_bytes = cfg.scale_dim * cfg.scale_type_size
        dtype = cfg.dispatch_dtype
        self._rows = calls.views.of_rows(calls.handle.buffers.rows, cfg._width(dtype), dtype)
        self._scales: Tensor | None = None
        if self._scale_bytes:
            self._scales = calls.received_scales(torch.int32)
        self._results = None if calls.external else self.combine_in_view()
        self._grouped: Tensor | None = None
        self._summed: Tensor | None = None
        self._trimmed: tuple[Tensor | None, int, Any] = (None, -1, None)

    @classmethod
    def available_backends(cls) -> list[str]:
        return list(BACKENDS)

    def __repr__(self) -> str:
        cfg = self.cfg
        return (
            f"<EPv2 op of rank {cfg.rank} of {cfg.world_size}: "
            f"hidden {cfg.hidden_dim}, top {cfg.num_experts_per_token}>"
        )

    def __enter__(self: _Op) -> _Op:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def _in_words(self, scales: Tensor) -> Tensor:
        """Rows that fall short of a whole word are filled up."""
        short = self._calls.scale_bytes - self._scale_bytes
        if short and isinstance(scales, Tensor) and scales.dim() == 2:
            if scales.shape[1] * scales.element_size() == self._scale_bytes:
                return pad(scales.view(torch.uint8), (0, short))
        return scales

    @overload
    def dispatch(
        self,
        input: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        indices: Tensor,
        *,
        routing: EpDispatchRoutingHandle | None = ...,
        return_routing: Literal[False] = ...,
    ) -> Dispatched: ...  # fmt: skip

    @overload
    def dispatch(
        self,
        input: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        indices: Tensor,
        *,
        return_routing: Literal[True],
    ) -> tuple[
        Tensor, Tensor | None, Tensor | None, Tensor, Tensor, EpDispatchRoutingHandle
    ]: ...  # fmt: skip

    @overload
    def dispatch(
        self,
        input: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        indices: Tensor,
        *,
        routing: EpDispatchRoutingHandle | None = ...,
        return_routing: bool,
    ) -> tuple[Any, ...]: ...  # fmt: skip

    def dispatch(
        self,
        input: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        indices: Tensor,
        *,
        routing: EpDispatchRoutingHandle | None = None,
        return_routing: bool = False,
    ) -> tuple[Any, ...]:
        """Returns tokens, weights, scales, indices and the count; then the routing, if asked.

        The scales arrive as int32 words, whatever their type was. `routing` replays a dispatch.
        """
        scales = None if scales is None else self._in_words(scales)
        blocks, _, warps = self._dispatch_grid
        results = self._op.dispatch(
            input, weights, scales, indices, blocks, -1, warps, routing=routing,
            return_routing=return_routing,
        )  # fmt: skip
        self._grouped = self._summed = None
        if results[2] is None:
            return results
        return (*results[:2], self.recv_scales(), *results[3:])

    def recv_tokens(self) -> Tensor:
        op = self._op
        return self._rows if op._round is None and op._direct is None else op._received().rows

    def recv_weights(self) -> Tensor:
        weights = None if self._op._round is None else self._op._received().weights
        return self._calls.weights if weights is None else weights

    def recv_scales(self) -> Tensor | None:
        scales = None if self._op._round is None else self._op._received().scales
        return self._scales if scales is None else scales.view(torch.int32)

    def recv_indices(self) -> Tensor:
        return self._calls.ids if self._op._round is None else self._op._received().ids

    @property
    def total_recv(self) -> Tensor:
        return self._calls.count if self._op._round is None else self._op._received().count

    def scale_stride_bytes(self) -> int:
        return self._calls.scale_bytes

    def combine_in_view(self) -> Tensor:
        """Where the experts write to save a gathering combine a copy."""
        known = self._calls.registered.get((self._dtype, self._width))
        if known is not None and (is_compiling() or self._handle.pointer):
            return known
        return self._calls.registered_buffer(self._dtype, self._width)

    def convert_dispatch_output(self) -> tuple[Tensor, Tensor, Tensor]:
        """The latest dispatch's x[experts, rows, hidden], count[experts], and each row's origin.

        The experts write their outputs over x.
        """
        if not self.cfg.enable_std_moe:
            raise ValueError("enable_std_moe is False; convert_dispatch_output() needs it")
        if self._op._round is None and self._op._direct is None:
            raise Error("convert_dispatch_output() must follow dispatch()")
        self._grouped, counts, origins, _ = self._op._group(self.recv_tokens(), None)
        return self._grouped, counts, origins

    def _is_latest(self, routing: EpDispatchRoutingHandle) -> bool:
        mine, latest = routing._round, self._op._round
        if mine is not None:
            return latest is not None and mine.sent_ids is latest.sent_ids
        return routing._use(self._calls) is self._calls.latest_routing

    def convert_combine_input(self, routing: EpDispatchRoutingHandle) -> None:
        """Add up each received row's outputs, times the dispatched weights, for combine()."""
        if self._grouped is None or not self._is_latest(routing):
            raise Error(
                "convert_combine_input() needs the latest routing, after convert_dispatch_output()"
            )
        self._summed = self._op.convert_combine_input(self._grouped)

    def combine(
        self,
        input: Tensor,
        weights: Tensor | None = None,
        indices: Tensor | None = None,
        *,
        routing: EpDispatchRoutingHandle,
    ) -> Combined:
        """Returns [tokens, hidden]; and with `weights`, the sums of the received ones.

        The routing alone decides where rows go, so `indices` may be the sent or the received.
        With enable_std_moe the rows are those of convert_combine_input(), and `input` is not read.
        """
        op, calls, width = self._op, self._calls, self._width
        _routing.check_routing_type(routing)
        if self.cfg.enable_std_moe:
            input = self.combine_in_view() if self._summed is None else self._summed
        if not isinstance(input, Tensor) or (input.dtype, input.shape[1:]) != (
            self._dtype,
            (width,),
        ):
            calls.refuse("input", input, self._dtype, f"[received rows, {width}]")
        if self._results is not None and self._results.requires_grad and torch.is_grad_enabled():
            _round.refuse_gradient(
                "every call reuses combine_in_view()", "pass the experts' own output"
            )
        if weights is not None:
            got = op._round_of(routing).got
            weights = weights if got is None or got.weights is None else got.weights
        out, sums = op._combine(
            input, weights, None, self._combine_grid, calls.external, routing, False
        )
        tokens = routing.cur_rank_num_token
        if out.shape[0] != tokens:
            # Slicing costs as much as the rest of the call, and layers have the same tokens.
            if self._trimmed[0] is not out or self._trimmed[1] != tokens:
                with torch.inference_mode(False):
                    self._trimmed = (out, tokens, out[:tokens])
            out = self._trimmed[2]
        return out, None if sums is None else sums[:tokens]

    def local_expert_count(self) -> Tensor:
        """How many slots of the latest dispatch's received rows name each local expert."""
        return self._count() if self._op._round is None else self._op.local_expert_count

    @_tensors.never_compiled
    def _count(self) -> Tensor:
        calls, buffers = self._calls, self._handle.buffers
        self._handle.live()
        counts = torch.empty_like(calls.expert_counts)
        args = _abi.mori_ep_count_args(
            ctypes.sizeof(_abi.mori_ep_count_args), self.cfg.rank, calls.experts, calls.top_k, 0,
            buffers.ids, buffers.count, counts.data_ptr(),
        )  # fmt: skip
        calls.finish(lib.mori_ep_count(calls.world.pointer, args, calls.stream()))
        return counts

    def reset(self) -> None:
        """Calls leave nothing to clear, so this only raises a failure that a kernel reported."""
        self._op.synchronize()

    def close(self) -> None:
        """Its heap is freed when the communicator makes another op, or is destroyed."""
        self._op.close()


def _grid(blocks: int | None, warps: int | None) -> Grid:
    return integer("blocks", blocks or -1, -1), -1, integer("warps", warps or -1, -1)
