"""Dispatch and combine on tensors: checking them, and handing their addresses to libmori."""

import ctypes
import errno
from typing import Any, NoReturn

import torch
from torch import Tensor

from mori import _abi, _tensors, _world
from mori._library import Error, check, error_of, has_no_effect, integer, lib, text
from mori.ops._config import (
    DTYPES,
    EpDispatchCombineConfig,
    EpDispatchCombineKernelType,
    grid,
    takes_grids,
    translate,
    wire_of,
)
from mori.ops._handle import EpDispatchRoutingHandle, handle_anywhere, handle_apart

_DEFAULT_GRID = _abi.mori_ep_grid()
_FLOAT32, _INT32 = torch.float32, torch.int32


@_tensors.never_compiled
class EpDispatchCombineOp:
    """Creating one is collective. Calls go on PyTorch's current stream, from one thread at a time.

    Results are views of the op's buffers, which its next call of the same kind overwrites.
    """

    def __init__(
        self, config: EpDispatchCombineConfig, *, _beside: _world.World | None = None
    ) -> None:
        world = _beside or _world.current()
        wire, settled = wire_of(config), translate(config, world)
        self.config = config
        # EPv2 has no choice of buffer for each call, so it needs no room for both.
        if _beside and not config.use_external_inp_buf:
            settled.combine_modes = _abi.MORI_EP_ZERO_COPY_ONLY
        self._handle = handle = (handle_apart if _beside else handle_anywhere)(world, settled)
        self._world, self._index, self._on_cpu = world, world.index, not world.on_gpu
        self._stream = _tensors.stream_getter(world)
        self._takes_grids = takes_grids(world)
        self._splits = config.kernel_type == EpDispatchCombineKernelType.AsyncLL
        self._external = bool(config.use_external_inp_buf)
        self._input_has_the_rows = _beside is not None
        self._most_tokens: int = settled.max_tokens
        self._top_k: int = settled.top_k
        self._scale_bytes: int = settled.scale_bytes
        self._row_bytes: int = settled.hidden * config.max_token_type_size
        self._capacity: int = handle.buffers.capacity

        buffers, slots = handle.buffers, (self._capacity, self._top_k)
        self._count = handle.view(buffers.count, (1,), _INT32)
        self._ids = handle.view(buffers.ids, slots, _INT32)
        self._weights = handle.view(buffers.weights, slots, _FLOAT32)
        self.local_expert_count = handle.view(
            buffers.expert_counts, (settled.local_experts,), _INT32
        )
        with torch.inference_mode(False):
            size = self._most_tokens * self._row_bytes
            self._out = torch.empty(size, dtype=torch.uint8, device=world.device)
            self._out_weights = self._weights.new_empty((self._most_tokens, self._top_k))
        # By dtype and width, since making a view costs more than a whole call.
        self._received: dict[tuple[torch.dtype, int], tuple[Tensor, int, int]] = {}
        self._combined: dict[tuple[torch.dtype, int], tuple[Tensor, int, int]] = {}
        self._results: dict[tuple[torch.dtype, int], Tensor] = {}
        self._scales: dict[torch.dtype, Tensor] = {}

        self._dispatch_args = _abi.mori_ep_dispatch_args(ctypes.sizeof(_abi.mori_ep_dispatch_args))
        self._combine_args = _abi.mori_ep_combine_args(
            ctypes.sizeof(_abi.mori_ep_combine_args),
            wire=wire,
            out=self._out.data_ptr(),
            out_weights=self._out_weights.data_ptr(),
        )
        self._dispatch_at = ctypes.addressof(self._dispatch_args)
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
            shape = (self._capacity, width)
            self._scales[dtype] = self._handle.view(self._handle.buffers.scales, shape, dtype)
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
        _half: bool = False,
    ) -> tuple[Any, ...]:
        """Send each token once to every rank that has one of its experts.

        Returns tokens, weights, scales, indices and the count of their rows that were filled; with
        `return_routing`, a routing too. With `routing`, the tokens go where that dispatch's went.
        """
        handle, args, dense = self._handle, self._dispatch_args, self._is_dense
        pointer = handle.pointer or handle.live()
        if not dense(input) or len(shape := input.shape) != 2:
            self._refuse("input", input, None, "[tokens, hidden]")
        tokens, width = shape
        if tokens > self._most_tokens:
            self._refuse("input", input, None, f"at most {self._most_tokens} tokens")
        key = (input.dtype, width)
        if key not in self._received:
            ours = self._row_type(*key)
            rows = handle.view(handle.buffers.rows, (self._capacity, width), input.dtype)
            self._received[key] = (rows, *ours)
        rows, args.dtype, args.hidden = self._received[key]

        slots = (tokens, self._top_k)
        if not dense(indices) or indices.dtype is not _INT32 or indices.shape != slots:
            self._refuse("indices", indices, _INT32, str(list(slots)))
        if weights is None:
            args.weights = 0
        elif dense(weights) and weights.dtype is _FLOAT32 and weights.shape == slots:
            args.weights = weights.data_ptr()
        else:
            self._refuse("weights", weights, _FLOAT32, str(list(slots)))
        received_scales = None if scales is None else self._received_scales(scales, tokens)
        args.scales = None if scales is None or received_scales is None else scales.data_ptr()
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
        result = call(pointer, self._dispatch_at, self._stream(self._index))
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
        if (
            not self._is_dense(weights)
            or weights.dtype is not _FLOAT32
            or weights.shape[1:] != (self._top_k,)
        ):
            self._refuse("weights", weights, _FLOAT32, f"[received rows, {self._top_k}]")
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
    ) -> tuple[Tensor, Tensor | None]:
        """Add up each token's rows, where row i of `input` answers received row i.

        Returns the sums and, if `weights` were given, their sums; no weight is applied. `indices`
        are those given to dispatch. Only their shape is read, since the op has kept the routing.
        With zero-copy, the rows are in the registered buffer, and `input` gives type and width.
        """
        handle, args, dense = self._handle, self._combine_args, self._is_dense
        pointer = handle.pointer or handle.live()
        tokens = self._tokens if routing is None else routing.cur_rank_num_token
        if tokens < 0:
            raise Error("combine: there is no dispatch to answer")
        if not dense(input) or len(shape := input.shape) != 2:
            self._refuse("input", input, None, "[received rows, hidden]")
        rows, width = shape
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

        if self._external if use_external_inp_buf < 0 else use_external_inp_buf:
            # An empty tensor has no address, and none of its rows is read.
            flags, args.rows = 0, input.data_ptr() or handle.buffers.results
        elif key in self._results:
            flags, args.rows = _abi.MORI_EP_ZERO_COPY, None
            rows = rows if self._input_has_the_rows else self._capacity
        else:
            raise ValueError(
                "a zero-copy combine reads get_registered_combine_input_buffer(), "
                f"which was never asked for with rows of {width} {input.dtype}"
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
    ) -> tuple[Any, ...]:
        """dispatch(), whose results under AsyncLL are there only after dispatch_recv()."""
        return self.dispatch(
            input, weights, scales, indices, block_num, -1, warp_per_block,
            call_local_expert_count, _half=True,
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
    ) -> tuple[Tensor, Tensor | None]:
        """combine(), whose results under AsyncLL are there only after combine_recv()."""
        return self.combine(input, weights, indices, block_num, -1, warp_per_block, _half=True)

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
            shape = (self._capacity, width)
            self._results[dtype, width] = self._handle.view(
                self._handle.buffers.results, shape, dtype
            )
        return self._results[dtype, width]

    def _flat_origins(self, origins: Tensor) -> Tensor:
        """libmori counts max_tokens for each rank, and this interface world_size times that."""
        ranks = torch.div(origins, self._most_tokens, rounding_mode="floor")
        return torch.add(origins, ranks, alpha=self.max_num_tokens_to_send() - self._most_tokens)

    def get_dispatch_src_token_pos(self) -> Tensor:
        """Where each received row came from; see decode_send_flat_idx(). Waits for the stream."""
        self.synchronize()
        origins = self._handle.view(self._handle.buffers.origins, (int(self._count),), _INT32)
        return self._flat_origins(origins)

    def decode_send_flat_idx(self, flat_idx: int) -> tuple[int, int]:
        """The source rank and its token."""
        return divmod(int(flat_idx), self.max_num_tokens_to_send())

    def convert_dispatch_output(
        self,
        dispatch_out_x: Tensor,
        dispatch_out_topk_idx: Tensor,
        block_num: int = -1,
        warp_per_block: int = -1,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Group the latest dispatch's rows by local expert.

        Returns x[experts, rows, hidden], count[experts], each row's origin, and an empty tensor.
        """
        pointer, buffers = self._handle.live(), self._handle.buffers
        self._drop_grid(block_num, warp_per_block)
        for name, tensor, address in (
            ("dispatch_out_x", dispatch_out_x, buffers.rows),
            ("dispatch_out_topk_idx", dispatch_out_topk_idx, buffers.ids),
        ):
            if not self._is_dense(tensor) or tensor.dim() != 2 or tensor.data_ptr() != address:
                raise ValueError(f"{name} is not the tensor that dispatch() returned")
        shape = (len(self.local_expert_count), self.max_num_tokens_to_send())
        x = dispatch_out_x.new_empty((*shape, dispatch_out_x.shape[1]))
        counts, origins = self._count.new_empty(shape[:1]), self._count.new_empty(shape)
        groups = self._groups("dispatch_out_x", x)
        groups.counts, groups.origins = counts.data_ptr(), origins.data_ptr()
        self._finish(lib.mori_ep_group(pointer, groups, self._stream(self._index)))
        return x, counts, self._flat_origins(origins), self._count.new_empty(0)

    def _groups(self, name: str, x: Tensor) -> _abi.mori_ep_groups:
        shape = (len(self.local_expert_count), self.max_num_tokens_to_send())
        if not self._is_dense(x) or x.dim() != 3 or x.shape[:2] != shape:
            self._refuse(name, x, None, f"[{shape[0]}, {shape[1]}, hidden]")
        dtype, hidden = self._row_type(x.dtype, x.shape[2])
        size = ctypes.sizeof(_abi.mori_ep_groups)
        return _abi.mori_ep_groups(size, shape[1], hidden, dtype, rows=x.data_ptr())

    def convert_combine_input(
        self,
        packed_recv_x: Tensor,
        packed_recv_src_info: Tensor | None = None,
        packed_recv_layout_range: Tensor | None = None,
        block_num: int = -1,
        warp_per_block: int = -1,
    ) -> Tensor:
        """Add up each received row's expert outputs, times the dispatched weights.

        Returns the registered buffer, for combine(). The op has kept the groups' layout.
        """
        self._drop_grid(block_num, warp_per_block)
        groups = self._groups("packed_recv_x", packed_recv_x)
        out = self.get_registered_combine_input_buffer(packed_recv_x.dtype, packed_recv_x.shape[2])
        stream = self._stream(self._index)
        self._finish(lib.mori_ep_ungroup(self._handle.live(), groups, out.data_ptr(), stream))
        return out

    def dispatch_standard_moe(
        self,
        input: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        indices: Tensor,
        block_num: int = -1,
        rdma_block_num: int = -1,
        warp_per_block: int = -1,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """dispatch(), then convert_dispatch_output()."""
        x, _, _, ids, _ = self.dispatch(
            input, weights, scales, indices, block_num, rdma_block_num, warp_per_block
        )
        return self.convert_dispatch_output(x, ids)

    def combine_standard_moe(
        self,
        input: Tensor,
        weights: Tensor | None,
        indices: Tensor,
        block_num: int = -1,
        rdma_block_num: int = -1,
        warp_per_block: int = -1,
        call_reset: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """convert_combine_input(), then combine()."""
        rows, external = self.convert_combine_input(input), bool(self._combine_args.wire)
        return self.combine(
            rows, weights, indices, block_num, rdma_block_num, warp_per_block, external
        )

    def max_num_tokens_to_send_per_rank(self) -> int:
        return self._most_tokens

    def max_num_tokens_to_send(self) -> int:
        return self._most_tokens * self._world.ranks

    def max_num_tokens_to_recv_per_rank(self) -> int:
        return self._capacity // self._world.ranks

    def max_num_tokens_to_recv(self) -> int:
        return self._capacity

    def reset(self) -> None:
        """Calls leave nothing to clear, so this only raises a failure that a kernel reported."""
        check(lib.mori_ep_status(self._handle.live(), None))
        self._raise_bad_ids()

    def synchronize(self) -> None:
        """Wait for the current stream, and raise what a kernel reported, such as a timeout."""
        check(lib.mori_ep_synchronize(self._handle.live(), self._stream(self._index)))
        self._raise_bad_ids()

    def masked_ranks(self) -> list[int]:
        """The ranks that this one carries on without, so far. It waits for no stream."""
        masked = (ctypes.c_uint8 * self._world.ranks)()
        check(min(lib.mori_ep_get_mask(self._handle.live(), masked, len(masked)), 0))
        return [rank for rank, is_masked in enumerate(masked) if is_masked]

    def clear_mask(self) -> None:
        """Collective, with the masked ranks too: take them back, and clear any failure."""
        pointer = self._handle.live()
        if self._world.on_gpu:
            torch.cuda.synchronize(self._index)
        check(lib.mori_ep_clear_mask(pointer))
        self._tokens, self._dispatch_pending, self._combine_pending = -1, None, None

    def close(self) -> None:
        """Free the buffers now, and leave their views with no elements.

        Every rank closes or drops its op before the next allocation.
        """
        self._handle.release()
        _tensors.empty_the_orphans()
