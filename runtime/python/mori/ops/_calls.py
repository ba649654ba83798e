"""Dispatch and combine on tensors: checking them, and handing their addresses to libmori."""

import ctypes
import errno
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from mori import _abi, _tensors, _world
from mori._library import Error, check, error_of, has_no_effect, integer, lib, text, warn_once
from mori.ops._config import (
    DTYPES,
    EpDispatchCombineConfig,
    EpDispatchCombineKernelType,
    by_column,
    default_quant,
    fp8_of,
    grid,
    takes_grids,
    translate,
    wire_of,
)
from mori.ops._handle import EpDispatchRoutingHandle, handle_anywhere, handle_apart
from mori.ops._quant import quant_of
from mori.ops._views import Views

_DEFAULT_GRID = _abi.mori_ep_grid()
_FLOAT32, _INT32 = torch.float32, torch.int32
_OTHER_MODE = (
    "a combine's use_external_inp_buf is not the config's, so its rows are copied; "
    "change the config's, or set both_combine_modes=True"
)


class _Format(NamedTuple):
    """What follows from the type, width and quantisation of a dispatch's input."""

    args: _abi.mori_ep_dispatch_args
    address: int  # of args
    rows: Tensor
    scales: Tensor | None  # that dispatch makes


@_tensors.never_compiled
class Calls:
    """The part of an op that sends rows."""

    def __init__(
        self, config: EpDispatchCombineConfig, *, _beside: _world.World | None = None
    ) -> None:
        world = _beside or _world.current()
        wire, settled = wire_of(config), translate(config, world)
        self._fp8, self._quant = fp8_of(config, world), default_quant(config)
        self.config = config
        self._handle = handle = (handle_apart if _beside else handle_anywhere)(world, settled)
        self._world, self._index, self._on_cpu = world, world.index, not world.on_gpu
        self._stream = _tensors.stream_getter(world)
        self._takes_grids = takes_grids(world)
        self._splits = config.kernel_type == EpDispatchCombineKernelType.AsyncLL
        self._external = bool(config.use_external_inp_buf)
        self._modes: int = settled.combine_modes
        self._layout: int = settled.layout
        self._input_has_the_rows = _beside is not None
        self._most_tokens: int = settled.max_tokens
        self._top_k: int = settled.top_k
        self._scale_bytes: int = settled.scale_bytes
        self._row_bytes: int = settled.hidden * config.max_token_type_size
        self._capacity: int = handle.buffers.capacity

        self._views = views = Views(handle, settled, self._row_bytes, by_column(config))
        self._dims = len(views.rows) + 1
        buffers, experts = handle.buffers, settled.local_experts
        self._count = handle.view(buffers.count, (1,), _INT32)
        self._ids = views.of_rows(buffers.ids, self._top_k, _INT32)
        self._weights = views.of_rows(buffers.weights, self._top_k, _FLOAT32)
        self._origins = handle.view(buffers.origins, views.rows, _INT32)
        self.local_expert_count = handle.view(buffers.expert_counts, (experts,), _INT32)
        self.local_expert_offsets: Tensor | None = None
        if buffers.expert_offsets:
            self.local_expert_offsets = handle.view(buffers.expert_offsets, (experts + 1,), _INT32)
        with torch.inference_mode(False):
            size = self._most_tokens * self._row_bytes
            self._out = torch.empty(size, dtype=torch.uint8, device=world.device)
            self._out_weights = self._weights.new_empty((self._most_tokens, self._top_k))
        # By dtype and width, since making a view costs more than a whole call.
        self._formats: dict[tuple[torch.dtype, int, str | None, str | None], _Format] = {}
        self._combined: dict[tuple[torch.dtype, int], tuple[Tensor, int, int]] = {}
        self._results: dict[tuple[torch.dtype, int], Tensor] = {}
        self._scales: dict[torch.dtype, Tensor] = {}

        self._combine_args = _abi.mori_ep_combine_args(
            ctypes.sizeof(_abi.mori_ep_combine_args),
            wire=wire,
            out=self._out.data_ptr(),
            out_weights=self._out_weights.data_ptr(),
        )
        self._combine_at = ctypes.addressof(self._combine_args)
        self._tokens = -1  # of the latest dispatch
        # Held, so that no other tensor can come to have their address.
        self._sent_weights: Tensor | None = None
        self._dispatches = 0
        # What a recv may still read, though the caller has let go.
        self._dispatch_inputs: object = None
        self._combine_inputs: object = None
        # None, or whether the call that a recv would finish has left anything to do.
        self._dispatch_pending: bool | None = None
        self._combine_pending: bool | None = None
        self._bad_ids = ""  # the error that the end of the round will raise

    def _refuse(self, name: str, tensor: Any, dtype: Any, shape: str) -> NoReturn:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
        if str(tensor.device) != self._world.device:
            raise ValueError(
                f"{name} is on {tensor.device}, and symmetric memory is on {self._world.device}"
            )
        if dtype is not None and tensor.dtype is not dtype:
            raise TypeError(f"{name} is {tensor.dtype}; expected {dtype}")
        if not tensor.is_contiguous():
            raise ValueError(f"{name} has strides {tensor.stride()}; expected a contiguous tensor")
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {shape}")

    def _is_dense(self, tensor: Any) -> bool:
        here = isinstance(tensor, Tensor) and (
            tensor.is_cpu if self._on_cpu else tensor.get_device() == self._index
        )
        return here and tensor.is_contiguous()

    def _row_type(self, dtype: torch.dtype, width: int) -> tuple[int, int]:
        if dtype not in DTYPES:
            raise TypeError(f"input is {dtype}; expected one of {list(DTYPES)}")
        if not 0 < width * dtype.itemsize <= self._row_bytes:
            raise ValueError(
                f"a row of {width} {dtype} takes {width * dtype.itemsize} bytes; expected 1 to "
                f"{self._row_bytes}, which is hidden_dim * max_token_type_size"
            )
        ours, packed = DTYPES[dtype]
        return ours, width * packed

    def _grid(self, blocks: int, rdma_blocks: int, warps: int) -> _abi.mori_ep_grid:
        wanted = grid(blocks, rdma_blocks, warps)
        return wanted if self._takes_grids else _DEFAULT_GRID

    def _finish(self, result: int) -> None:
        # On the CPU the work is done, so its failure need not wait for the next call.
        result = result or lib.mori_ep_status(self._handle.pointer, None)
        # A rank that left the round here would be out of step with its peers.
        if result == -errno.ERANGE:
            self._bad_ids = text(lib.mori_last_error())
        else:
            check(result)

    def _raise_bad_ids(self) -> None:
        message, self._bad_ids = self._bad_ids, ""
        if message:
            raise error_of(-errno.ERANGE, message)

    def _format(self, input: Tensor, quant_type: str | None, scale_format: str | None) -> _Format:
        views, dtype, width = self._views, input.dtype, input.shape[1]
        args = _abi.mori_ep_dispatch_args(ctypes.sizeof(_abi.mori_ep_dispatch_args))
        args.scale_layout = _abi.MORI_EP_SCALES_BY_COLUMN if views.by_column else 0
        quant, scales, usual = self._quant, None, self.config.dispatch_quant_type
        if quant_type not in (None, usual) or scale_format is not None:
            quant = quant_of("quant_type", quant_type or usual, scale_format)
        if quant is None:
            args.dtype, args.hidden = self._row_type(dtype, width)
        else:
            if dtype is not torch.bfloat16:
                raise TypeError(
                    f"input is {dtype}, and {quant.name} is made from torch.bfloat16; "
                    "quant_type='none' sends rows as they are"
                )
            quant.check_room("the width of input", width, self._scale_bytes)
            scales = views.scales(quant.scale_dtype, quant.scales("the width of input", width))
            args.dtype, args.hidden = _abi.MORI_DTYPE_BF16, width
            args.quant, args.scale_format = quant.kind, quant.scale_format
            dtype, width = quant.codes(self._fp8, width)
            args.quant_dtype = self._row_type(dtype, width)[0] if dtype is self._fp8 else 0
        rows = views.of_rows(self._handle.buffers.rows, width, dtype)
        return _Format(args, ctypes.addressof(args), rows, scales)

    def _received_scales(self, scales: Tensor, tokens: int) -> Tensor | None:
        if not self._scale_bytes and isinstance(scales, Tensor) and not scales.numel():
            return None
        if not self._is_dense(scales):
            self._refuse("scales", scales, None, "")
        dtype = scales.dtype
        width, rest = divmod(self._scale_bytes, dtype.itemsize)
        if rest or scales.shape != (tokens, width):
            wanted = f"{tokens} rows of {self._scale_bytes} bytes (scale_dim * scale_type_size)"
            self._refuse("scales", scales, None, wanted)
        if dtype not in self._scales:
            self._scales[dtype] = self._views.scales(dtype, width)
        return self._scales[dtype]

    def dispatch(
        self,
        input: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        indices: Tensor,
        block_num: int = -1,
        rdma_block_num: int = -1,
        warp_per_block: int = -1,
        call_local_expert_count: bool = False,
        *,
        routing: EpDispatchRoutingHandle | None = None,
        return_routing: bool = False,
        quant_type: str | None = None,
        scale_format: str | None = None,
        _half: bool = False,
    ) -> tuple[Any, ...]:
        """Send each token once to every rank that has one of its experts.

        Returns tokens, weights, scales, indices and the count of their rows that were filled; with
        `return_routing`, a routing too. With `routing`, the tokens go where that dispatch's went.
        `quant_type` and `scale_format` replace the config's dispatch_quant_type and scale_format.
        """
        handle, dense = self._handle, self._is_dense
        pointer = handle.pointer or handle.live()
        if not dense(input) or len(shape := input.shape) != 2:
            self._refuse("input", input, None, "[tokens, hidden]")
        tokens, width = shape
        if tokens > self._most_tokens:
            self._refuse("input", input, None, f"at most {self._most_tokens} tokens")
        key = (input.dtype, width, quant_type, scale_format)
        if (known := self._formats.get(key)) is None:
            known = self._formats[key] = self._format(input, quant_type, scale_format)
        args, address, rows, received_scales = known

        slots = (tokens, self._top_k)
        if not dense(indices) or indices.dtype is not _INT32 or indices.shape != slots:
            self._refuse("indices", indices, _INT32, str(list(slots)))
        if weights is None:
            args.weights = 0
        elif dense(weights) and weights.dtype is _FLOAT32 and weights.shape == slots:
            args.weights = weights.data_ptr()
        else:
            self._refuse("weights", weights, _FLOAT32, str(list(slots)))
        if scales is None:
            args.scales = None
        elif received_scales is None:
            received_scales = self._received_scales(scales, tokens)
            args.scales = None if received_scales is None else scales.data_ptr()
        elif not isinstance(scales, Tensor) or scales.numel():
            raise ValueError("scales were given to a dispatch that quantises; expected None")
        args.tokens, args.rows, args.ids = tokens, input.data_ptr(), indices.data_ptr()
        if block_num == rdma_block_num == warp_per_block == -1:
            args.grid = _DEFAULT_GRID
        else:
            args.grid = self._grid(block_num, rdma_block_num, warp_per_block)

        half = _half and self._splits
        # After a whole call, it would be too late for a recv to ask for the counts.
        counts = call_local_expert_count or (not half and (_half or self._splits))
        flags = _abi.MORI_EP_COUNT_EXPERTS if counts else 0
        if routing is not None:
            if return_routing:
                raise ValueError("routing and return_routing exclude each other")
            flags |= _abi.MORI_EP_REPLAY
        elif return_routing:
            routing = EpDispatchRoutingHandle(handle, tokens)
        args.flags, args.routing = flags, routing and routing._use(handle)

        call = lib.mori_ep_dispatch_send if half else lib.mori_ep_dispatch
        result = call(pointer, address, self._stream(self._index))
        if result or self._on_cpu:
            self._finish(result)
        self._tokens, self._sent_weights = tokens, weights
        self._dispatches += 1
        if routing is not None:
            routing._dispatch, routing._sent_weights = self._dispatches, weights
        self._dispatch_inputs = (input, scales, indices) if half else None
        self._dispatch_pending = half if _half or self._splits else None
        received_weights = None if weights is None else self._weights
        results = (rows, received_weights, received_scales, self._ids, self._count)
        return (*results, routing) if return_routing else results

    def _combine_weights(self, weights: Tensor, routing: Any) -> tuple[int, int]:
        """Their address, and how many rows are there."""
        dense = self._is_dense(weights) and weights.dtype is _FLOAT32
        if not dense or weights.shape[1:] != (self._top_k,):
            if dense and weights.shape == self._weights.shape:
                return weights.data_ptr(), self._capacity
            self._refuse("weights", weights, _FLOAT32, self._views.describe(self._top_k))
        address, sent = weights.data_ptr(), (routing or self)._sent_weights
        if sent is not None and address == sent.data_ptr() and len(weights) == len(sent):
            # The very weights that were dispatched stand for the copies that were received.
            if routing is not None and routing._dispatch != self._dispatches:
                raise ValueError(
                    "weights are those given to dispatch, and a later one has overwritten those "
                    "received; pass a copy of them"
                )
            return self._handle.buffers.weights, self._capacity
        return address or self._handle.buffers.weights, len(weights)

    def _padded_shape(self, input: Tensor) -> tuple[int, int]:
        if not self._is_dense(input) or input.shape[:-1] != self._views.rows:
            self._refuse("input", input, None, self._views.describe("hidden"))
        return self._capacity, input.shape[-1]

    def _zero_copy(self, key: tuple[torch.dtype, int]) -> tuple[int, int | None]:
        """Combine's flags and rows."""
        if key not in self._results:
            raise ValueError(
                "a zero-copy combine reads get_registered_combine_input_buffer(), "
                f"which was never asked for with rows of {key[1]} {key[0]}"
            )
        if self._modes != _abi.MORI_EP_EXTERNAL_ONLY:
            return _abi.MORI_EP_ZERO_COPY, None
        if not self._combine_args.wire:
            warn_once(_OTHER_MODE)
        return 0, self._results[key].data_ptr()

    def _combine_by_copy(self, input: Tensor, *args: Any, **more: Any) -> tuple[Tensor, Any]:
        """An external combine with room only for zero-copy. The registered buffer is restored."""
        warn_once(_OTHER_MODE)
        buffer = self._views.results(input.dtype, input.shape[-1])[: len(input)]
        saved = buffer.clone()
        buffer.copy_(input[: len(buffer)].detach())
        try:
            return self.combine(buffer, *args, **more, _copied=True)
        finally:
            buffer.copy_(saved)

    def combine(
        self,
        input: Tensor,
        weights: Tensor | None,
        indices: Tensor,
        block_num: int = -1,
        rdma_block_num: int = -1,
        warp_per_block: int = -1,
        use_external_inp_buf: int = -1,
        call_reset: bool = False,
        *,
        routing: EpDispatchRoutingHandle | None = None,
        _half: bool = False,
        _copied: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Add up each token's rows, where row i of `input` answers received row i.

        Returns the sums and, if `weights` were given, their sums. In the flat layout no weight is
        applied; in the others each row counts times its dispatched weight. `indices` are those
        given to dispatch. Only their shape is read, since the op has kept the routing.
        With zero-copy, the rows are in the registered buffer, and `input` gives type and width.
        """
        handle, args, dense = self._handle, self._combine_args, self._is_dense
        pointer = handle.pointer or handle.live()
        tokens = self._tokens if routing is None else routing.cur_rank_num_token
        if tokens < 0:
            raise Error("combine: there is no dispatch to answer")
        if self._dims == 2 and dense(input) and len(shape := input.shape) == 2:
            rows, width = shape
        else:
            rows, width = self._padded_shape(input)
        key = (input.dtype, width)
        if key not in self._combined:
            ours = self._row_type(*key)
            with torch.inference_mode(False):
                out = self._out[: self._most_tokens * width * input.dtype.itemsize]
                self._combined[key] = (out.view(input.dtype).view(-1, width), *ours)
        out, args.dtype, args.hidden = self._combined[key]
        slots = (tokens, self._top_k)
        if not dense(indices) or indices.dtype is not _INT32 or indices.shape != slots:
            wanted = f"{list(slots)}: those given to dispatch, not those received"
            self._refuse("indices", indices, _INT32, wanted)

        if _copied:
            flags, args.rows = _abi.MORI_EP_ZERO_COPY, None
        elif not (self._external if use_external_inp_buf < 0 else use_external_inp_buf):
            flags, args.rows = self._zero_copy(key)
            rows = rows if self._input_has_the_rows else self._capacity
        elif self._modes != _abi.MORI_EP_ZERO_COPY_ONLY:
            # An empty tensor has no address, and none of its rows is read.
            flags, args.rows = 0, input.data_ptr() or handle.buffers.rows
        else:
            return self._combine_by_copy(
                input, weights, indices, block_num, rdma_block_num, warp_per_block, routing=routing
            )
        if weights is not None:
            flags |= _abi.MORI_EP_SUM_WEIGHTS
            args.weights, weight_rows = self._combine_weights(weights, routing)
            rows = min(rows, weight_rows)
        # Only the device knows how many rows came.
        args.rows_lacking = max(self._capacity - rows, 0)
        args.tokens, args.flags, args.routing = tokens, flags, routing and routing._use(handle)
        if block_num == rdma_block_num == warp_per_block == -1:
            args.grid = _DEFAULT_GRID
        else:
            args.grid = self._grid(block_num, rdma_block_num, warp_per_block)

        half = _half and self._splits
        call = lib.mori_ep_combine_send if half else lib.mori_ep_combine
        result = call(pointer, self._combine_at, self._stream(self._index))
        if result or self._on_cpu:
            self._finish(result)
        self._combine_inputs = (input, weights) if half else None
        self._combine_pending = half if _half or self._splits else None
        if self._bad_ids and not _half:
            self._raise_bad_ids()
        return out, None if weights is None else self._out_weights

    def dispatch_send(
        self,
        input: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        indices: Tensor,
        block_num: int = -1,
        warp_per_block: int = -1,
        call_local_expert_count: bool = False,
        *,
        routing: EpDispatchRoutingHandle | None = None,
        return_routing: bool = False,
        quant_type: str | None = None,
        scale_format: str | None = None,
    ) -> tuple[Any, ...]:
        """dispatch(), whose results under AsyncLL are there only after dispatch_recv()."""
        return self.dispatch(
            input, weights, scales, indices, block_num, -1, warp_per_block,
            call_local_expert_count, routing=routing, return_routing=return_routing,
            quant_type=quant_type, scale_format=scale_format, _half=True,
        )  # fmt: skip

    def dispatch_recv(
        self, block_num: int = -1, warp_per_block: int = -1, call_local_expert_count: bool = False
    ) -> None:
        pointer, pending = self._handle.live(), self._dispatch_pending
        if pending is None:
            raise Error("dispatch_recv() must follow dispatch_send()")
        self._drop_grid(block_num, warp_per_block)
        self._dispatch_pending = None
        if pending:
            flags = _abi.MORI_EP_COUNT_EXPERTS if call_local_expert_count else 0
            self._finish(lib.mori_ep_dispatch_receive(pointer, flags, self._stream(self._index)))
        self._dispatch_inputs = None

    def combine_send(
        self,
        input: Tensor,
        weights: Tensor | None,
        indices: Tensor,
        block_num: int = -1,
        warp_per_block: int = -1,
        *,
        routing: EpDispatchRoutingHandle | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """combine(), whose results under AsyncLL are there only after combine_recv()."""
        return self.combine(
            input, weights, indices, block_num, -1, warp_per_block, routing=routing, _half=True
        )

    def combine_recv(self, block_num: int = -1, warp_per_block: int = -1) -> None:
        pointer, pending = self._handle.live(), self._combine_pending
        if pending is None:
            raise Error("combine_recv() must follow combine_send()")
        self._drop_grid(block_num, warp_per_block)
        self._combine_pending = None
        if pending:
            self._finish(lib.mori_ep_combine_receive(pointer, self._stream(self._index)))
        self._combine_inputs = None
        self._raise_bad_ids()

    @staticmethod
    def _drop_grid(blocks: int, warps: int) -> None:
        if blocks > 0 or warps > 0:
            has_no_effect("the grid of a recv or a convert call", "libmori sizes that launch")

    def get_registered_combine_input_buffer(
        self, dtype: torch.dtype, hidden_dim: int = -1
    ) -> Tensor:
        """Where the experts write for a zero-copy combine."""
        width = self.config.hidden_dim if hidden_dim == -1 else integer("hidden_dim", hidden_dim)
        self._row_type(dtype, width)
        self._handle.live()
        if (dtype, width) not in self._results:
            self._results[dtype, width] = self._views.results(dtype, width)
        return self._results[dtype, width]
