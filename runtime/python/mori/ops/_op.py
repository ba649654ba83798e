"""The op: dispatch and combine, with the 3D calls, the rows' origins, and the op's state."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from mori import _abi, _tensors
from mori._library import check, lib
from mori.ops._calls import Calls


@_tensors.never_compiled
class EpDispatchCombineOp(Calls):
    """Creating one is collective. Calls go on PyTorch's current stream, from one thread at a time.

    Results are views of the op's buffers, which its next call of the same kind overwrites.
    """

    def _flat_origins(self, origins: Tensor) -> Tensor:
        """libmori counts max_tokens for each rank, and this interface world_size times that."""
        ranks = torch.div(origins, self._most_tokens, rounding_mode="floor")
        return torch.add(origins, ranks, alpha=self.max_num_tokens_to_send() - self._most_tokens)

    def get_dispatch_src_token_pos(self) -> Tensor:
        """Where each received row came from; see decode_send_flat_idx(). Waits for the stream.

        In a layout by expert there is an entry for every row, filled or not.
        """
        self.synchronize()
        flat = self._layout == _abi.MORI_EP_LAYOUT_FLAT
        return self._flat_origins(self._origins[: int(self._count)] if flat else self._origins)

    def decode_send_flat_idx(self, flat_idx: int) -> tuple[int, int]:
        """The source rank and its token."""
        return divmod(int(flat_idx), self.max_num_tokens_to_send())

    def _group_shape(self) -> tuple[int, ...]:
        if self._layout == _abi.MORI_EP_LAYOUT_EXPERT:
            raise ValueError("layout is 'expert'; the 3D calls need 'flat' or 'padded'")
        if self._layout == _abi.MORI_EP_LAYOUT_PADDED:
            return self._views.rows
        return len(self.local_expert_count), self.max_num_tokens_to_send()

    def _groups(self, name: str, x: Tensor) -> _abi.mori_ep_groups:
        shape = self._group_shape()
        if not self._is_dense(x) or x.dim() != 3 or x.shape[:2] != shape:
            self._refuse(name, x, None, f"[{shape[0]}, {shape[1]}, hidden]")
        dtype, hidden = self._row_type(x.dtype, x.shape[2])
        size = ctypes.sizeof(_abi.mori_ep_groups)
        return _abi.mori_ep_groups(size, shape[1], hidden, dtype, rows=x.data_ptr())

    def _group(self, rows: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Any]:
        """The received rows by expert, their counts, libmori's origins, and the scales."""
        pointer, shape = self._handle.live(), self._group_shape()
        if self._layout == _abi.MORI_EP_LAYOUT_PADDED:
            return rows, self.local_expert_count, self._origins, scales
        x = rows.new_empty((*shape, rows.shape[1]))
        counts, origins = self._count.new_empty(shape[:1]), self._count.new_empty(shape)
        groups = self._groups("dispatch_out_x", x)
        groups.counts, groups.origins = counts.data_ptr(), origins.data_ptr()
        if scales is not None:
            if self._views.by_column:
                raise ValueError("scale_layout is 'column'; its 3D scales need layout 'padded'")
            room = scales.new_empty((*shape, self._scale_bytes // scales.itemsize))
            groups.scales, scales = room.data_ptr(), room[..., : scales.shape[1]]
        self._finish(lib.mori_ep_group(pointer, groups, self._stream(self._index)))
        return x, counts, origins, scales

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
        self._handle.live()
        self._drop_grid(block_num, warp_per_block)
        buffers = self._handle.buffers
        given = [
            ("dispatch_out_x", dispatch_out_x, buffers.rows),
            ("dispatch_out_topk_idx", dispatch_out_topk_idx, buffers.ids),
        ]
        if dispatch_out_scales is not None:
            given.append(("dispatch_out_scales", dispatch_out_scales, buffers.scales))
        for name, tensor, address in given:
            ours = isinstance(tensor, Tensor) and tensor.data_ptr() == address
            if not ours or tensor.dim() != self._dims:
                raise ValueError(f"{name} is not the tensor that dispatch() returned")
        x, counts, origins, scales = self._group(dispatch_out_x, dispatch_out_scales)
        results = (x, counts, self._flat_origins(origins), self._count.new_empty(0))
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
        self._drop_grid(block_num, warp_per_block)
        groups = self._groups("packed_recv_x", packed_recv_x)
        padded = self._layout == _abi.MORI_EP_LAYOUT_PADDED
        if padded and self._external:
            return packed_recv_x
        out = self.get_registered_combine_input_buffer(packed_recv_x.dtype, packed_recv_x.shape[2])
        if not padded:
            stream = self._stream(self._index)
            self._finish(lib.mori_ep_ungroup(self._handle.live(), groups, out.data_ptr(), stream))
        elif out.data_ptr() != packed_recv_x.data_ptr():
            out.copy_(packed_recv_x.detach())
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
        *,
        return_scales: bool = False,
    ) -> tuple[Any, ...]:
        """dispatch(), then convert_dispatch_output(). `return_scales` appends them, or None."""
        self._group_shape()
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
    ) -> tuple[Tensor, Tensor | None]:
        """convert_combine_input(), then combine()."""
        rows = self.convert_combine_input(input)
        return self.combine(rows, weights, indices, block_num, rdma_block_num, warp_per_block)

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
