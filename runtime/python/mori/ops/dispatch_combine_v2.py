"""As much of the interface called EPv2 as vLLM and SGLang use, over the ops of mori.ops."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mori import _tensors
from mori._library import Error, has_no_effect, integer
from mori.cco import Communicator
from mori.ops import _config, _op
from mori.ops._handle import EpDispatchRoutingHandle

_SCALED_TOGETHER = 128  # elements, under fp8_blockwise
_OTHER_NAMES = {"fp4_blockwise_fp32": "fp4_blockwise"}


@dataclass(frozen=True, kw_only=True)
class EpDispatchCombineConfig:
    """None leaves a choice to libmori."""

    rank: int
    world_size: int
    hidden_dim: int
    max_num_inp_token_per_rank: int
    num_experts_per_rank: int
    num_experts_per_token: int
    data_type: torch.dtype = torch.bfloat16
    dispatch_data_type: torch.dtype | None = None
    combine_data_type: torch.dtype | None = None
    scale_dim: int = 0
    scale_type_size: int = 0
    combine_mode: str = "gather"  # origins read the rows; under "scatter" they are sent them
    quant_type: str = "none"
    max_total_recv_tokens: int = 0
    enable_std_moe: bool = False  # the experts take their rows in 3D
    dispatch_block_num: int | None = None
    warp_num_per_block: int | None = None
    combine_block_num: int | None = None
    combine_warp_num_per_block: int | None = None
    gpu_per_node: int | None = None
    kernel_backend: str | None = None

    def __post_init__(self) -> None:
        if self.combine_mode not in ("gather", "scatter"):
            raise ValueError(f"combine_mode is {self.combine_mode!r}; expected gather or scatter")
        if self.kernel_backend not in (None, "hip", "flydsl"):
            raise ValueError(f"kernel_backend is {self.kernel_backend!r}; expected hip or flydsl")
        for dtype in (self.dispatch_dtype, self.combine_dtype):
            if dtype not in _config.DTYPES:
                raise TypeError(f"a data type is {dtype}; expected one of {list(_config.DTYPES)}")
        if self.enable_std_moe and self.dispatch_dtype is not self.combine_dtype:
            raise ValueError("enable_std_moe needs one data type for dispatch and combine")

    @property
    def dispatch_dtype(self) -> torch.dtype:
        return self.dispatch_data_type or self.data_type

    @property
    def combine_dtype(self) -> torch.dtype:
        return self.combine_data_type or self.data_type

    def _row_bytes(self, dtype: torch.dtype) -> int:
        return int(self.hidden_dim * dtype.itemsize // _config.DTYPES[dtype][1])

    @property
    def token_nbytes(self) -> int:
        return self._row_bytes(self.dispatch_dtype)

    @property
    def combine_token_nbytes(self) -> int:
        return self._row_bytes(self.combine_dtype)

    @property
    def effective_max_recv(self) -> int:
        most = self.max_num_inp_token_per_rank
        from_each = -(-self.max_total_recv_tokens // self.world_size)
        return min(from_each or most, most) * self.world_size

    @property
    def is_scatter(self) -> bool:
        return self.combine_mode == "scatter" or self.quant_type != "none"

    @property
    def is_internode(self) -> bool:
        return (self.gpu_per_node or self.world_size) < self.world_size

    @property
    def fp8_blockwise(self) -> bool:
        return self.quant_type == "fp8_blockwise"

    @property
    def wire_elem_size(self) -> int:
        return 1 if self.quant_type.startswith("fp8") else int(self.combine_dtype.itemsize)

    @property
    def combine_scale_dim(self) -> int:
        return -(-self.hidden_dim // _SCALED_TOGETHER) if self.fp8_blockwise else 0

    @property
    def schedule(self) -> None:
        """There is no table of launch sizes."""


@dataclass(frozen=True, eq=False)
class Routing:
    """One made in a graph capture, which cannot allocate, lasts only until the next dispatch."""

    _op: _op.EpDispatchCombineOp
    _indices: Tensor
    _dispatch: int
    _kept: EpDispatchRoutingHandle | None


@_tensors.never_compiled
class EpDispatchCombineOp:
    """Creating one is collective. Streams, results and failures are as in mori.ops."""

    backend_name = "hip"  # the kernels were compiled beforehand

    def __init__(self, cfg: EpDispatchCombineConfig, comm: Communicator) -> None:
        world = comm._live()
        if cfg.kernel_backend == "flydsl":
            has_no_effect("kernel_backend", "there is one set of kernels")
        self.cfg = cfg
        self._dispatch_grid = _grid(cfg.dispatch_block_num, cfg.warp_num_per_block)
        self._combine_grid = _grid(cfg.combine_block_num, cfg.combine_warp_num_per_block)
        config = _config.EpDispatchCombineConfig(
            data_type=cfg.data_type,
            rank=cfg.rank,
            world_size=cfg.world_size,
            hidden_dim=cfg.hidden_dim,
            scale_dim=cfg.scale_dim,
            scale_type_size=cfg.scale_type_size,
            max_token_type_size=max(cfg.dispatch_dtype.itemsize, cfg.combine_dtype.itemsize),
            max_num_inp_token_per_rank=cfg.max_num_inp_token_per_rank,
            num_experts_per_rank=cfg.num_experts_per_rank,
            num_experts_per_token=cfg.num_experts_per_token,
            warp_num_per_block=0,
            block_num=0,
            max_total_recv_tokens=cfg.max_total_recv_tokens,
            use_external_inp_buf=cfg.is_scatter,
            gpu_per_node=cfg.gpu_per_node or world.ranks_per_node,
            quant_type=_OTHER_NAMES.get(cfg.quant_type, cfg.quant_type),
        )
        self._op = _op.EpDispatchCombineOp(config, _beside=world)
        self._handle = self._op._handle
        self._gathers, self._dtype = not cfg.is_scatter, cfg.combine_dtype
        self._rows: Tensor | None = None  # that the latest dispatch received
        self._grouped: Tensor | None = None

    def _kept(self, routing: Routing) -> EpDispatchRoutingHandle | None:
        if routing._op is not self._op:
            raise ValueError("the routing belongs to another op")
        if routing._kept is None and routing._dispatch != self._op._dispatches:
            raise Error("a routing made in a graph capture lasts only until the next dispatch")
        return routing._kept

    def dispatch(
        self,
        input: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        indices: Tensor,
        *,
        return_routing: bool = False,
    ) -> tuple[Any, ...]:
        """Returns tokens, weights, scales, indices and the count; then the routing, if asked."""
        op = self._op
        keep = return_routing and not _tensors.capturing(op._world)
        results = op.dispatch(
            input, weights, scales, indices, *self._dispatch_grid, return_routing=keep
        )
        self._rows, self._grouped = results[0], None
        if not return_routing:
            return results
        return (*results[:5], Routing(op, indices, op._dispatches, results[5] if keep else None))

    def combine_in_view(self) -> Tensor:
        """Where the experts write to save a gathering combine a copy."""
        self._handle.live()
        known = self._op._results.get((self._dtype, self.cfg.hidden_dim))
        return self._op.get_registered_combine_input_buffer(self._dtype) if known is None else known

    def convert_dispatch_output(self) -> tuple[Tensor, Tensor, Tensor]:
        """The latest dispatch's x[experts, rows, hidden], count[experts], and each row's origin.

        The experts write their outputs over x.
        """
        if not self.cfg.enable_std_moe:
            raise ValueError("enable_std_moe is False; convert_dispatch_output() needs it")
        if self._rows is None:
            raise Error("convert_dispatch_output() must follow dispatch()")
        self._grouped, counts, origins, _ = self._op._group(self._rows, None)
        return self._grouped, counts, origins

    def convert_combine_input(self, routing: Routing) -> None:
        """Add up each received row's outputs, times the dispatched weights, for combine()."""
        self._kept(routing)
        if self._grouped is None or routing._dispatch != self._op._dispatches:
            raise Error(
                "convert_combine_input() needs the latest routing, after convert_dispatch_output()"
            )
        self._op.convert_combine_input(self._grouped)

    def combine(
        self,
        input: Tensor,
        weights: Tensor | None = None,
        indices: Tensor | None = None,
        *,
        routing: Routing,
    ) -> tuple[Tensor, Tensor | None]:
        """The routing alone decides where rows go, so `indices` may be the sent or the received.

        With enable_std_moe the rows are those of convert_combine_input(), and `input` is not read.
        """
        op, kept, width = self._op, self._kept(routing), self.cfg.hidden_dim
        if self.cfg.enable_std_moe:
            input = self.combine_in_view()
        if not op._is_dense(input) or input.dtype is not self._dtype or input.shape[1:] != (width,):
            op._refuse("input", input, self._dtype, f"[received rows, {width}]")
        # Ranks must agree on how rows travel, though only some may have written in place.
        if self._gathers and input.data_ptr() != (results := self.combine_in_view()).data_ptr():
            with torch.no_grad():
                input = results[: len(input)].copy_(input[: len(results)])
        return op.combine(input, weights, routing._indices, *self._combine_grid, routing=kept)

    def local_expert_count(self) -> Tensor:
        """How many slots of the latest dispatch's received rows name each local expert."""
        self._handle.live()
        ids, experts = self._op._ids, self.cfg.num_experts_per_rank
        local = ids.long() - self.cfg.rank * experts
        filled = torch.arange(len(ids), device=ids.device)[:, None] < self._op._count
        counted = (filled & (local >= 0) & (local < experts)).int()
        where = local.clamp_(0, experts - 1).flatten()
        return ids.new_zeros(experts).index_add_(0, where, counted.flatten())

    def close(self) -> None:
        """Its heap is freed when the communicator makes another op, or is destroyed."""
        self._op.close()


def _grid(blocks: int | None, warps: int | None) -> tuple[int, int, int]:
    """As a call's block_num, rdma_block_num and warp_per_block."""
    return integer("blocks", blocks or -1, -1), -1, integer("warps", warps or -1, -1)
