"""The op: dispatch and combine, with the 3D calls, the rows' origins, and the op's state."""

import ctypes
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from mori import _abi, _tensors, kernel_profiler
from mori._library import check, lib
from mori.ops import _groups, _round
from mori.ops._calls import Combined
from mori.ops._front import Front, drop_grid
from mori.ops._round import need_gradient
from mori.ops._routing import encode_origins
from mori.ops._rows import Received


class EpDispatchCombineOp(Front):
    """Creating one is collective. Calls go on PyTorch's current stream, from one thread at a time.

    Results are views of the op's buffers, which its next call of the same kind overwrites. Where a
    gradient is needed, and under torch.compile, they are new tensors.
    """

    auto_block_num = auto_rdma_block_num = auto_warp_per_block = None

    def _received(self) -> Received:
        got = self._round_of(None).got
        assert got is not None
        return got

    def _avoids_buffers(self, tensor: Tensor) -> bool:
        """Whether a 3D call must leave libmori's kernels, which read the buffers, to PyTorch's."""
        if is_compiling() or self._round is not None:
            return True
        return bool(is_grad_enabled()) and need_gradient(tensor, None)

    def _group(self, rows: Tensor, scales: Tensor | None) -> _groups.Grouped:
        """The received rows by expert, their counts, libmori's origins, and the scales."""
        calls = self._calls
        _groups.shape_of(calls)
        if calls.layout == _abi.MORI_EP_LAYOUT_PADDED:
            got = self._received()
            return rows, got.expert_counts, got.origins, scales
        if scales is not None and calls.views.by_column:
            raise ValueError("scale_layout is 'column'; its 3D scales need layout 'padded'")
        if self._avoids_buffers(rows):
            return _groups.group(calls, self._received(), rows, scales)
        return _groups.group_buffers(calls, rows, scales)

    @_tensors.never_compiled
    def _check_received(self, rows: Tensor, ids: Tensor, scales: Tensor | None) -> None:
        self._handle.live()
        got = self._received()
        for name, given, ours in (
            ("dispatch_out_x", rows, got.rows),
            ("dispatch_out_topk_idx", ids, got.ids),
            ("dispatch_out_scales", scales, None if scales is None else got.scales),
        ):
            if given is not ours and not (
                isinstance(given, Tensor)
                and ours is not None
                and (given.data_ptr(), given.dim()) == (ours.data_ptr(), ours.dim())
            ):
                shape = list(getattr(given, "shape", ()))
                raise ValueError(
                    f"{name}, with shape {shape}, is not the tensor that dispatch() returned"
                )

    def convert_dispatch_output(
        self,
        dispatch_out_x: Tensor,
        dispatch_out_topk_idx: Tensor,
        block_num: int = -1,
        warp_per_block: int = -1,
        *,
        dispatch_out_scales: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Group the latest dispatch's rows by local expert; in the padded layout they are already.

        Returns x[experts, rows, hidden], count[experts], each row's origin, and an empty tensor;
        then the scales of x, if they were given.
        """
        drop_grid(block_num, warp_per_block)
        if not is_compiling():
            self._check_received(dispatch_out_x, dispatch_out_topk_idx, dispatch_out_scales)
        x, counts, origins, scales = self._group(dispatch_out_x, dispatch_out_scales)
        origins = encode_origins(self._calls, origins, self.max_num_tokens_to_send())
        results = (x, counts, origins, counts.new_empty(0))
        return results if scales is None else (*results, scales)

    def convert_combine_input(
        self,
        packed_recv_x: Tensor,
        packed_recv_src_info: Tensor | None = None,
        packed_recv_layout_range: Tensor | None = None,
        block_num: int = -1,
        warp_per_block: int = -1,
    ) -> Tensor:
        """Make combine()'s input, in the registered buffer, from the experts' 3D outputs.

        In the flat layout, that adds up each received row's outputs times the dispatched weights.
        In the padded layout combine() does so, and reads an external buffer where it is.
        """
        calls, rows = self._calls, packed_recv_x
        drop_grid(block_num, warp_per_block)
        if is_compiling():
            _groups.shape_of(calls)
        else:
            _groups.describe(calls, "packed_recv_x", rows)
        padded = calls.layout == _abi.MORI_EP_LAYOUT_PADDED
        if padded and calls.external:
            return rows
        if not self._avoids_buffers(rows):
            return _groups.ungroup_buffers(calls, rows)
        if not padded:
            _round.check_unspent(self._round_of(None))
            rows = _groups.ungroup(calls, self._received(), rows)
        self._converted = rows
        return rows

    def dispatch_standard_moe(
        self,
        input: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        indices: Tensor,
        block_num: int = -1,
        rdma_block_num: int = -1,
        warp_per_block: int = -1,
        *,
        return_scales: bool = False,
    ) -> tuple[Any, ...]:
        """dispatch(), then convert_dispatch_output(). `return_scales` appends them, or None."""
        _groups.shape_of(self._calls)
        x, _, scales, ids, _ = self.dispatch(
            input, weights, scales, indices, block_num, rdma_block_num, warp_per_block
        )
        scales = scales if return_scales else None
        results = self.convert_dispatch_output(x, ids, dispatch_out_scales=scales)
        return (*results, None) if return_scales and scales is None else results

    def combine_standard_moe(
        self,
        input: Tensor,
        weights: Tensor | None,
        indices: Tensor,
        block_num: int = -1,
        rdma_block_num: int = -1,
        warp_per_block: int = -1,
        call_reset: bool = False,
    ) -> Combined:
        """convert_combine_input(), then combine()."""
        rows = self.convert_combine_input(input)
        return self.combine(rows, weights, indices, block_num, rdma_block_num, warp_per_block)

    @_tensors.never_compiled
    def get_dispatch_src_token_pos(self) -> Tensor:
        """Where each received row came from; see decode_send_flat_idx(). Waits for the stream.

        In a layout by expert there is an entry for every row, filled or not.
        """
        self.synchronize()
        calls, got = self._calls, None if self._round is None else self._round.got
        origins, count = (calls.origins, calls.count) if got is None else (got.origins, got.count)
        if calls.layout == _abi.MORI_EP_LAYOUT_FLAT:
            origins = origins[: int(count)]
        return encode_origins(calls, origins, self.max_num_tokens_to_send())

    def decode_send_flat_idx(self, flat_idx: int) -> tuple[int, int]:
        """The source rank and its token."""
        return divmod(int(flat_idx), self.max_num_tokens_to_send())

    def get_launch_config(
        self,
        is_dispatch: bool = True,
        block_num: int = -1,
        rdma_block_num: int = -1,
        warp_per_block: int = -1,
    ) -> tuple[int, int, int]:
        """What a call takes for these three. -1 leaves one to the config, or else to libmori."""
        manual = self.launch_config_mode == "MANUAL"
        return (block_num, rdma_block_num, warp_per_block) if manual else (-1, -1, -1)

    def max_num_tokens_to_send_per_rank(self) -> int:
        return self._calls.most_tokens

    def max_num_tokens_to_send(self) -> int:
        return self._calls.most_tokens * self._calls.world.ranks

    def max_num_tokens_to_recv_per_rank(self) -> int:
        return self._calls.capacity // self._calls.world.ranks

    def max_num_tokens_to_recv(self) -> int:
        return self._calls.capacity

    @_tensors.never_compiled
    def get_debug_time_buf(self) -> Tensor:
        return kernel_profiler.get_debug_time_buf(self._handle)

    @_tensors.never_compiled
    def get_debug_time_offset(self) -> Tensor:
        return kernel_profiler.get_debug_time_offset(self._handle)

    @_tensors.never_compiled
    def reset(self) -> None:
        """Calls leave nothing to clear, so this only raises a failure that a kernel reported."""
        check(lib.mori_ep_status(self._handle.live(), None))
        self._calls.raise_bad_ids()

    @_tensors.never_compiled
    def synchronize(self) -> None:
        """Wait for the current stream, and raise what a kernel reported, such as a timeout."""
        check(lib.mori_ep_synchronize(self._handle.live(), self._calls.stream()))
        self._calls.raise_bad_ids()

    @_tensors.never_compiled
    def masked_ranks(self) -> list[int]:
        """The ranks that this one carries on without, so far. It waits for no stream."""
        masked = (ctypes.c_uint8 * self._calls.world.ranks)()
        check(min(lib.mori_ep_get_mask(self._handle.live(), masked, len(masked)), 0))
        return [rank for rank, is_masked in enumerate(masked) if is_masked]

    @_tensors.never_compiled
    def clear_mask(self) -> None:
        """Collective, with the masked ranks too: take them back, and clear any failure."""
        self._calls.clear_mask()
        self._round = self._direct = self._converted = None

    @_tensors.never_compiled
    def close(self) -> None:
        """Free the buffers now, and leave their views with no elements.

        Every rank closes or drops its op before the next allocation.
        """
        self._handle.release()
        _tensors.empty_the_orphans()
