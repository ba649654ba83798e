"""Dispatch and combine on tensors: checking them, and handing their addresses to libmori.

Nothing here has gradients or can be compiled. _custom_ops.py adds both.
"""

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _increment_version
from torch.autograd import forward_ad

from mori import _abi, _tensors, _world
from mori._library import Error, check, integer, lib, warn_once
from mori.ops import _config, _fp4
from mori.ops._arrays import Arrays
from mori.ops._config import DTYPES, EpDispatchCombineConfig, EpDispatchCombineKernelType
from mori.ops._quant import quant_of

Grid = tuple[int, int, int]  # block_num, rdma_block_num and warp_per_block
Dispatched = tuple[Tensor, Tensor | None, Tensor | None, Tensor, Tensor]
Combined = tuple[Tensor, Tensor | None]

_NO_GRID = (-1, -1, -1)
_FLOAT32, _INT32 = torch.float32, torch.int32
_OTHER_MODE = (
    "a combine's use_external_inp_buf is not the config's, so its rows are copied; "
    "change the config's, or set both_combine_modes=True"
)
NO_DISPATCH = (
    "combine: there is no dispatch to answer; after a backward pass or a later dispatch, pass the "
    "routing of dispatch(return_routing=True)"
)
ZERO_COPY_GRADIENT = (
    "a gradient is needed, and a zero-copy combine has none, since every call reuses the "
    "registered buffer; pass the experts' own output, with use_external_inp_buf=True, or use "
    "torch.no_grad()"
)


class Arrival(NamedTuple):
    """What follows from the type, width and quantisation of a dispatch's input."""

    args: _abi.mori_ep_dispatch_args
    dtype: torch.dtype
    width: int
    scales: tuple[torch.dtype, int] | None  # that dispatch makes


class _Format(NamedTuple):
    args: _abi.mori_ep_dispatch_args
    address: int  # of args
    rows: Tensor
    scales: Tensor | None


@_tensors.never_compiled
class Calls(Arrays):
    """The part of an op that sends rows. Its results are views that the next call overwrites."""

    def __init__(self, config: EpDispatchCombineConfig, beside: _world.World | None) -> None:
        self.wire, self._quant = _config.wire_of(config), _config.default_quant(config)
        self._fp8 = _config.fp8_of(config, beside or _world.current())
        super().__init__(config, beside)
        world = self.world
        self.quant_type = config.dispatch_quant_type
        self._splits = config.kernel_type == EpDispatchCombineKernelType.AsyncLL
        self._dims = len(self.views.rows) + 1
        with torch.inference_mode(False):
            size = self.most_tokens * self._row_bytes
            self._out = torch.empty(size, dtype=torch.uint8, device=world.device)
            self._out_weights = self.weights.new_empty((self.most_tokens, self.top_k))
        # Autograd is told of each overwrite, and then refuses a backward pass that reads one.
        self._dispatch_writes = [self.count, self.ids, self.weights, self.expert_counts]
        self._dispatch_writes += [] if self.expert_offsets is None else [self.expert_offsets]
        self._combine_writes = [self._out_weights]
        # The versions of buffers before a backward pass restored older ones. None may come twice.
        self.set_back: list[Any] = []

        # By dtype and width, since making a view costs more than a whole call.
        self.formats: dict[tuple[torch.dtype, int, str | None, str | None], _Format] = {}
        self._combined: dict[tuple[torch.dtype, int], tuple[Tensor, int, int]] = {}
        self.registered: dict[tuple[torch.dtype, int], Tensor] = {}
        self._staging: dict[tuple[torch.dtype, int], Tensor] = {}
        self._scales: dict[torch.dtype, tuple[Tensor, int]] = {}
        self._grids: dict[Grid, _abi.mori_ep_grid] = {}
        self._takes_grids = _config.takes_grids(world)

        self._combine_args = _abi.mori_ep_combine_args(
            ctypes.sizeof(_abi.mori_ep_combine_args),
            wire=self.wire,
            wire_dtype=DTYPES[_config.own_fp8(world)][0],
        )
        self.combine_at = ctypes.addressof(self._combine_args)
        self._outputs = (self._out.data_ptr(), self._out_weights.data_ptr())
        self.tokens = -1  # of the latest dispatch, if a combine may answer it without a routing
        self.latest_routing: Tensor | None = None
        self.mask_clears = 0
        # The backward pass in which the program's latest dispatch was made, or -1.
        self.backward_pass = -1
        # What a recv may still read, though the caller has let go.
        self._dispatch_inputs: object = None
        self._combine_inputs: object = None
        # None, or whether the call that a recv would finish has left anything to do.
        self._dispatch_pending: bool | None = None
        self._combine_pending: bool | None = None

    def _new_grid(self, given: Grid) -> _abi.mori_ep_grid:
        wanted = _config.grid(*given)
        self._grids[given] = wanted if self._takes_grids else _abi.mori_ep_grid()
        return self._grids[given]

    def arrival(
        self, dtype: torch.dtype, width: int, quant_type: str | None, scale_format: str | None
    ) -> Arrival:
        args = _abi.mori_ep_dispatch_args(ctypes.sizeof(_abi.mori_ep_dispatch_args))
        args.scale_layout = _abi.MORI_EP_SCALES_BY_COLUMN if self.views.by_column else 0
        quant = self._quant
        if quant_type not in (None, self.quant_type) or scale_format is not None:
            quant = quant_of("quant_type", quant_type or self.quant_type, scale_format)
        if quant is None:
            args.dtype, args.hidden = self.row_type("input", dtype, width)
            return Arrival(args, dtype, width, None)
        if dtype is not torch.bfloat16:
            raise TypeError(
                f"input is {dtype}, and {quant.name} is made from torch.bfloat16; "
                "quant_type='none' sends rows as they are"
            )
        quant.check_room("the width of input", width, self.scale_bytes)
        scales = (quant.scale_dtype, quant.scales("the width of input", width))
        args.dtype, args.hidden = _abi.MORI_DTYPE_BF16, width
        args.quant, args.scale_format = quant.kind, quant.scale_format
        dtype, width = quant.codes(self._fp8, width)
        args.quant_dtype = self.row_type("input", dtype, width)[0] if dtype is self._fp8 else 0
        return Arrival(args, dtype, width, scales)

    def _new_format(self, key: tuple[torch.dtype, int, str | None, str | None]) -> _Format:
        args, dtype, width, made = self.arrival(*key)
        rows = self.views.of_rows(self.handle.buffers.rows, width, dtype)
        scales = None if made is None else self.views.scales(*made)
        self._dispatch_writes += [rows] if scales is None else [rows, scales]
        self.formats[key] = _Format(args, ctypes.addressof(args), rows, scales)
        return self.formats[key]

    def _check_scales(self, scales: Tensor, tokens: int) -> Tensor | None:
        if not isinstance(scales, Tensor):
            self.refuse("scales", scales, None, f"{tokens} rows")
        received, width = self._scales.get(scales.dtype, (None, -1))
        if scales.shape == (tokens, width) and scales.device == self._device:
            if scales.is_contiguous():
                return received
        if not self.scale_bytes and not scales.numel():
            return None
        size = self.scale_bytes
        if not (
            self.is_dense(scales)
            and not size % scales.itemsize
            and scales.shape == (tokens, size // scales.itemsize)
        ):
            wanted = f"{tokens} rows of {size} bytes (scale_dim * scale_type_size)"
            self.refuse("scales", scales, None, wanted)
        return self.received_scales(scales.dtype)

    def received_scales(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self._scales:
            width = self.scale_bytes // dtype.itemsize
            self._scales[dtype] = (self.views.scales(dtype, width), width)
            self._dispatch_writes.append(self._scales[dtype][0])
        return self._scales[dtype][0]

    def _check_dispatch(
        self, input: Tensor, weights: Tensor | None, indices: Tensor, *quant: str | None
    ) -> _Format:
        """What dispatch() tests in one expression, step by step, to name what is wrong."""
        if not self.is_dense(input) or input.dim() != 2:
            self.refuse("input", input, None, "[tokens, hidden]")
        tokens, width = input.shape
        if tokens > self.most_tokens:
            self.refuse("input", input, None, f"at most {self.most_tokens} tokens")
        key, slots = (input.dtype, width, quant[0], quant[1]), (tokens, self.top_k)
        known = self.formats.get(key) or self._new_format(key)
        if not self.is_dense(indices) or (indices.dtype, indices.shape) != (_INT32, slots):
            self.refuse("indices", indices, _INT32, str(list(slots)))
        if weights is not None:
            if not self.is_dense(weights) or (weights.dtype, weights.shape) != (_FLOAT32, slots):
                self.refuse("weights", weights, _FLOAT32, str(list(slots)))
        # The caller wrote to these in place, and that history is not the next call's.
        if known.rows.requires_grad or self.weights.requires_grad:
            known = self.formats[key] = known._replace(rows=known.rows.detach())
            self.weights = self.weights.detach()
        return known

    def dispatch(
        self,
        input: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        indices: Tensor,
        grid: Grid,
        counts: bool,
        routing: Tensor | None,
        replayed: int,
        quant_type: str | None,
        scale_format: str | None,
        half: bool,
        trains: bool = False,
    ) -> Dispatched:
        """`routing` is filled; or it is replayed, and has `replayed` tokens, if that is not -1."""
        if forward_ad._current_level >= 0:
            _refuse_tangents(input=input, weights=weights, scales=scales)
        pointer, device = self.handle.pointer or self.handle.live(), self._device
        try:
            tokens, width = input.shape
            known = self.formats[input.dtype, width, quant_type, scale_format]
            slots = (tokens, self.top_k)
            usual = (
                input.device == device and input.is_contiguous() and tokens <= self.most_tokens
                and indices.device == device and indices.is_contiguous()
                and indices.dtype is _INT32 and indices.shape == slots
                and (
                    weights is None
                    or weights.device == device and weights.is_contiguous()
                    and weights.dtype is _FLOAT32 and weights.shape == slots
                )
                and not (known.rows.requires_grad or self.weights.requires_grad)
            )  # fmt: skip
        except (AttributeError, KeyError, ValueError):
            usual = False
        if not usual:
            known = self._check_dispatch(input, weights, indices, quant_type, scale_format)
        args, address, rows, received_scales = known
        args.weights = None if weights is None else weights.data_ptr()
        if scales is None:
            args.scales = None
        elif received_scales is None:
            received_scales = self._check_scales(scales, tokens)
            args.scales = None if received_scales is None else scales.data_ptr()
        elif not isinstance(scales, Tensor) or scales.numel():
            raise ValueError("scales were given to a dispatch that quantises; expected None")
        args.tokens, args.rows, args.ids = tokens, input.data_ptr(), indices.data_ptr()
        if grid != _NO_GRID or self._grids:
            args.grid = self._grids.get(grid) or self._new_grid(grid)

        splits = half and self._splits
        # After a whole call, it would be too late for a recv to ask for the counts.
        counts = counts or (not splits and (half or self._splits))
        flags = _abi.MORI_EP_COUNT_EXPERTS if counts else 0
        if trains:
            flags |= _abi.MORI_EP_DISPATCH_GRADIENT
        args.flags = flags if replayed < 0 else flags | _abi.MORI_EP_REPLAY
        args.routing = None if routing is None else self._attach(routing, replayed)

        call = lib.mori_ep_dispatch_send if splits else lib.mori_ep_dispatch
        result = call(pointer, address, self._stream(self._index))
        if result := result or (self._on_cpu and lib.mori_ep_status(pointer, None)):
            self.finish(result)
        while self.set_back:
            self.set_back.pop().__exit__()
        _increment_version(self._dispatch_writes)
        self.tokens, self.latest_routing = tokens, routing
        self._dispatch_inputs = (input, scales, indices) if splits else None
        self._dispatch_pending = splits if half or self._splits else None
        received_weights = None if weights is None else self.weights
        return rows, received_weights, received_scales, self.ids, self.count

    def dispatch_recv(self, counts: bool) -> None:
        pointer, pending = self.handle.live(), self._dispatch_pending
        if pending is None:
            raise Error("dispatch_recv() must follow dispatch_send()")
        self._dispatch_pending = None
        if pending:
            flags = _abi.MORI_EP_COUNT_EXPERTS if counts else 0
            self.finish(lib.mori_ep_dispatch_receive(pointer, flags, self.stream()))
        self._dispatch_inputs = None

    def check_indices(self, indices: Tensor) -> None:
        """Combine never reads them, so they may be the sent ones or the received."""
        if not (
            isinstance(indices, Tensor)
            and indices.dtype is _INT32
            and len(shape := indices.shape) > 1
            and shape[-1] == self.top_k
        ):
            self.refuse("indices", indices, _INT32, f"[tokens or received rows, {self.top_k}]")

    def _weight_rows(self, weights: Tensor) -> int:
        if self.is_dense(weights) and weights.dtype is _FLOAT32:
            if weights.shape[1:] == (self.top_k,):
                return int(weights.shape[0])
            if weights.shape == self.weights.shape:
                return self.capacity
        self.refuse("weights", weights, _FLOAT32, self.views.describe(self.top_k))

    def _padded_shape(self, input: Tensor) -> tuple[int, int]:
        if not self.is_dense(input) or input.shape[:-1] != self.views.rows:
            self.refuse("input", input, None, self.views.describe("hidden"))
        return self.capacity, input.shape[-1]

    def _new_output(self, key: tuple[torch.dtype, int]) -> tuple[Tensor, int, int]:
        ours, (dtype, width) = self.row_type("input", *key), key
        with torch.inference_mode(False):
            out = self._out[: self.most_tokens * width * dtype.itemsize].view(dtype).view(-1, width)
        self._combine_writes.append(out)
        self._combined[key] = (out, *ours)
        return self._combined[key]

    def registered_buffer(self, dtype: torch.dtype, width: int) -> Tensor:
        self.row_type("the registered buffer", dtype, integer("hidden_dim", width))
        self.handle.live()
        if (dtype, width) not in self.registered:
            self.registered[dtype, width] = self.views.results(dtype, width)
        return self.registered[dtype, width]

    def asked_for(self, dtype: torch.dtype, width: int) -> Tensor:
        if (dtype, width) not in self.registered:
            raise ValueError(
                "a zero-copy combine reads get_registered_combine_input_buffer(), "
                f"which was never asked for with rows of {width} {dtype}"
            )
        return self.registered[dtype, width]

    def _stage(self, key: tuple[torch.dtype, int]) -> Tensor:
        """The registered buffer again, as a tensor on which the caller has left no history."""
        if key not in self._staging:
            self._staging[key] = self.views.results(*key)
        return self._staging[key]

    def _combine_by_copy(self, input: Tensor, *args: Any) -> Combined:
        """An external combine with room only for zero-copy. The registered buffer is restored."""
        buffer = self._stage((input.dtype, input.shape[-1]))[: len(input)]
        saved = buffer.clone()
        try:
            return self.combine(input, *args)
        finally:
            buffer.copy_(saved)

    def _combine_fp4(self, input: Tensor, *same: Any, half: bool) -> Combined:
        if 2 * input.shape[-1] > self._row_bytes:
            wanted = f"rows of at most {self._row_bytes // 2}, since fp4 rows are added as fp8"
            self.refuse("input", input, None, f"{wanted}; raise max_token_type_size")
        external = self._modes != _abi.MORI_EP_ZERO_COPY_ONLY
        call: Any = self.combine if external else self._combine_by_copy
        out, sums = call(_fp4.widen(input), *same, external, True, False)
        self._combine_pending = False if half else self._combine_pending
        return _fp4.narrow(out), sums

    def combine(
        self,
        input: Tensor,
        weights: Tensor | None,
        grid: Grid,
        routing: Tensor | None,
        tokens: int,
        out_rows: int | None,
        external: bool,
        copies_in: bool,
        half: bool,
        trains: bool = False,
    ) -> Combined:
        """With `out_rows`, the sums go to new tensors of that many rows.

        Without `external`, the rows are in the registered buffer, or `copies_in` puts them there.
        """
        handle, args = self.handle, self._combine_args
        pointer = handle.pointer or handle.live()
        if routing is None and self.tokens < 0:
            raise Error(NO_DISPATCH)
        if self._dims == 2 and self.is_dense(input) and len(shape := input.shape) == 2:
            rows, width = shape
        else:
            rows, width = self._padded_shape(input)
        key = (input.dtype, width)
        if not external and not copies_in:
            input, rows = self.asked_for(*key), self.capacity
            if input.requires_grad and torch.is_grad_enabled():
                raise NotImplementedError(ZERO_COPY_GRADIENT)
        if forward_ad._current_level >= 0:
            _refuse_tangents(input=input, weights=weights)
        if (known := self._combined.get(key)) is None and key[0] is _fp4.FP4:
            return self._combine_fp4(input, weights, grid, routing, tokens, out_rows, half=half)
        out, args.dtype, args.hidden = known or self._new_output(key)
        if weights is not None:
            rows = min(rows, self._weight_rows(weights))

        if external and self._modes == _abi.MORI_EP_ZERO_COPY_ONLY:
            warn_once(_OTHER_MODE)
            same = (weights, grid, routing, tokens, out_rows)
            return self._combine_by_copy(input, *same, False, True, False, trains)
        if external or self._modes == _abi.MORI_EP_EXTERNAL_ONLY:
            if not external and not self.wire:
                warn_once(_OTHER_MODE)
            # An empty tensor has no address, and none of its rows is read.
            flags, args.rows = 0, input.data_ptr() or handle.buffers.rows
        else:
            # Ranks must agree on how rows travel, though only some may have written in place.
            if input.data_ptr() != handle.buffers.results:
                buffer = self._stage(key)
                buffer[: len(input)].copy_(input[: len(buffer)].detach())
            flags, args.rows = _abi.MORI_EP_ZERO_COPY, None
        if weights is not None:
            flags |= _abi.MORI_EP_SUM_WEIGHTS
            args.weights = weights.data_ptr() or handle.buffers.weights
        if trains:
            flags |= _abi.MORI_EP_COMBINE_GRADIENT
        # Only the device knows how many rows came.
        args.rows_lacking = self.capacity - rows if rows < self.capacity else 0
        args.tokens, args.flags = tokens, flags
        if self.wire == _abi.MORI_EP_WIRE_FP8_DIRECT:
            # As in amd_mori, only bf16 is cast.
            args.wire = self.wire if key[0] is torch.bfloat16 else _abi.MORI_EP_WIRE_PLAIN
        args.routing = None if routing is None else self._attach(routing, tokens)
        if grid != _NO_GRID or self._grids:
            args.grid = self._grids.get(grid) or self._new_grid(grid)

        if out_rows is None:
            if out.requires_grad or self._out_weights.requires_grad:
                out, self._out_weights = out.detach(), self._out_weights.detach()
                self._combined[key] = (out, args.dtype, args.hidden)
            sums, (args.out, args.out_weights) = self._out_weights, self._outputs
            _increment_version(self._combine_writes)
        else:
            out = _with_zeros(out, out_rows, tokens)
            sums = self._out_weights
            sums = sums if weights is None else _with_zeros(sums, out_rows, tokens)
            args.out, args.out_weights = out.data_ptr(), sums.data_ptr()

        splits = half and self._splits
        call = lib.mori_ep_combine_send if splits else lib.mori_ep_combine
        result = call(pointer, self.combine_at, self._stream(self._index))
        if result := result or (self._on_cpu and lib.mori_ep_status(pointer, None)):
            self.finish(result)
        self._combine_inputs = (input, weights, routing, out, sums) if splits else None
        self._combine_pending = splits if half or self._splits else None
        if self._bad_ids and not half:
            self.raise_bad_ids()
        return out, None if weights is None else sums

    def combine_recv(self) -> None:
        pointer, pending = self.handle.live(), self._combine_pending
        if pending is None:
            raise Error("combine_recv() must follow combine_send()")
        self._combine_pending = None
        if pending:
            self.finish(lib.mori_ep_combine_receive(pointer, self.stream()))
        self._combine_inputs = None
        self.raise_bad_ids()

    def clear_mask(self) -> None:
        pointer = self.handle.live()
        if self.world.on_gpu:
            torch.cuda.synchronize(self._index)
        check(lib.mori_ep_clear_mask(pointer))
        self.mask_clears += 1
        self.tokens, self._dispatch_pending, self._combine_pending = -1, None, None


def _refuse_tangents(**tensors: Tensor | None) -> None:
    """A result with no tangent would count as a constant."""
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(
                f"{name}, with shape {list(tensor.shape)}, has a tangent, and dispatch and combine "
                "have no forward-mode gradients; use backward()"
            )


def _with_zeros(like: Tensor, rows: int, written: int) -> Tensor:
    """A new tensor whose rows are 0 from `written` on."""
    if rows < written:
        raise ValueError(f"out_rows is {rows}; expected at least the {written} tokens")
    made = like.new_empty((rows, like.shape[1]))
    if rows > written:
        made[written:].zero_()
    return made
