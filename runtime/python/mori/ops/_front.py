"""Dispatch and combine as programs call them.

Each call goes straight to libmori, or through the operators if it must.
"""

from typing import Any, Literal, overload

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _current_graph_task_id, _is_fwd_grad_enabled
from torch.compiler import is_compiling

from mori import _abi, _world
from mori._library import Error, has_no_effect
from mori.ops import _custom_ops, _round
from mori.ops._calls import NO_DISPATCH, ZERO_COPY_GRADIENT, Calls, Combined, Dispatched, Grid
from mori.ops._config import EpDispatchCombineConfig, launch_config_mode
from mori.ops._round import Round, need_gradient
from mori.ops._routing import EpDispatchRoutingHandle, check_routing_type
from mori.ops._rows import Received

Routed = tuple[Tensor, Tensor | None, Tensor | None, Tensor, Tensor, EpDispatchRoutingHandle]
# The indices, their version, the weights, the results and the routing.
_Direct = tuple[Tensor, int | None, Tensor | None, Dispatched, EpDispatchRoutingHandle | None]


class Front:
    """torch.compile can follow all of this."""

    _routing_type = EpDispatchRoutingHandle
    _is_v2 = False

    def __init__(
        self, config: EpDispatchCombineConfig, *, _beside: _world.World | None = None
    ) -> None:
        self.config, self.launch_config_mode = config, launch_config_mode()
        self._calls = calls = Calls(config, _beside)
        self._handle = calls.handle
        _custom_ops.by_name[calls.name] = calls
        # The latest dispatch is _round if it went through the operators, and else _direct.
        self._round: Round | None = None
        self._direct: _Direct | None = None
        self._received_version: int | None = None  # of _direct's results, in a layout by expert
        self._converted: Tensor | None = None  # stands for the registered buffer's contents
        self._combined_whole = False

    @property
    def local_expert_count(self) -> Tensor:
        got = None if self._round is None else self._round.got
        return self._calls.expert_counts if got is None else got.expert_counts

    @property
    def local_expert_offsets(self) -> Tensor | None:
        got = None if self._round is None else self._round.got
        return self._calls.expert_offsets if got is None else got.expert_offsets

    @overload
    def dispatch(
        self,
        input: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        indices: Tensor,
        block_num: int = ...,
        rdma_block_num: int = ...,
        warp_per_block: int = ...,
        call_local_expert_count: bool = ...,
        *,
        routing: EpDispatchRoutingHandle | None = ...,
        return_routing: Literal[False] = ...,
        quant_type: str | None = ...,
        scale_format: str | None = ...,
    ) -> Dispatched: ...  # fmt: skip

    @overload
    def dispatch(
        self,
        input: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        indices: Tensor,
        block_num: int = ...,
        rdma_block_num: int = ...,
        warp_per_block: int = ...,
        call_local_expert_count: bool = ...,
        *,
        return_routing: Literal[True],
        quant_type: str | None = ...,
        scale_format: str | None = ...,
    ) -> Routed: ...  # fmt: skip

    @overload
    def dispatch(
        self,
        input: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        indices: Tensor,
        block_num: int = ...,
        rdma_block_num: int = ...,
        warp_per_block: int = ...,
        call_local_expert_count: bool = ...,
        *,
        routing: EpDispatchRoutingHandle | None = ...,
        return_routing: bool,
        quant_type: str | None = ...,
        scale_format: str | None = ...,
        _half: bool = ...,
    ) -> tuple[Any, ...]: ...  # fmt: skip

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
        calls, grid = self._calls, (block_num, rdma_block_num, warp_per_block)
        words, replayed, training = None, -1, is_grad_enabled()
        if routing is not None:
            if return_routing:
                raise ValueError("routing and return_routing exclude each other")
            check_routing_type(routing)
            words, replayed = routing._use(calls), routing.cur_rank_num_token

        if is_compiling() or (training and need_gradient(input, weights, scales)):
            if routing is not None:
                if input.shape[0] != replayed:
                    raise ValueError(f"a replay of {replayed} tokens was given {input.shape[0]}")
                indices = routing._sent_ids(calls)
            round = _round.dispatch(
                calls, input, weights, scales, indices, grid, quant_type, scale_format
            )
            self._round, self._direct, self._converted = round, None, None
            return self._results_of(round, routing, return_routing)

        if return_routing:
            words = calls.new_routing()
        results = calls.dispatch(
            input, weights, scales, indices, grid, call_local_expert_count, words, replayed,
            quant_type, scale_format, _half,
        )  # fmt: skip
        self._round = self._converted = None
        calls.backward_pass = _current_graph_task_id()
        if calls.expert_offsets is not None:
            self._received_version = calls.received_version() if training else None
        if words is None:
            version = indices._version if training and not indices.is_inference() else None
            self._direct = (indices, version, weights, results, None)
            return results
        if routing is None:
            routing = self._new_routing(words, indices)
            routing._stream = calls.stream()
        routing._round, routing._sent_weights, routing._origins = None, weights, None
        routing._mask_clears = calls.mask_clears
        self._direct = (indices, None, weights, results, routing)
        if not self._is_v2:
            # These outlast the next dispatch, as in amd_mori.
            routing._origins = None if _half else calls.origins.clone()
            results = (*results[:4], words[:1])
        return (*results, routing) if return_routing else results

    def _new_routing(self, words: Tensor, indices: Tensor) -> EpDispatchRoutingHandle:
        return self._routing_type(
            None, words, None, None, None, indices.shape[0], _calls=self._calls
        )

    def _results_of(
        self, round: Round, routing: EpDispatchRoutingHandle | None, return_routing: bool
    ) -> tuple[Any, ...]:
        calls, got = self._calls, round.got
        assert got is not None and round.routing is not None
        if return_routing:
            routing = self._new_routing(round.routing, round.sent_ids)
        elif routing is not None and (calls.masks or calls.layout != _abi.MORI_EP_LAYOUT_FLAT):
            # As a replay in libmori rewrites it.
            routing.inter_node_disp_dest_tok_id_map = round.routing
        if routing is not None:
            routing._round, routing._origins = round, got.origins
            routing._mask_clears = calls.mask_clears
        results = (got.rows, got.weights, got.scales, got.ids, got.count)
        return (*results, routing) if return_routing else results

    def _round_of(self, routing: EpDispatchRoutingHandle | None) -> Round:
        """The dispatch that a call answers, whichever way that dispatch went."""
        calls, round = self._calls, self._round
        if routing is not None:
            words, round = routing.inter_node_disp_dest_tok_id_map, routing._round
            if round is not None:
                return Round(round.sent_ids, round.sent_weights, words, *round[3:])
            if words is not calls.latest_routing:
                return Round(routing._sent_ids(calls), routing._sent_weights, words, None)
        if round is not None:
            return round
        if self._direct is None or (routing is None and not is_compiling() and calls.tokens < 0):
            raise Error(NO_DISPATCH)
        ids, version, weights, results, kept = self._direct
        got = Received(*results, calls.expert_counts, calls.expert_offsets, calls.origins)
        before = None if is_compiling() else self._received_version
        changed = before is not None and before != calls.received_version()
        if kept is not None:
            words = None if routing is None else routing.inter_node_disp_dest_tok_id_map
            return Round(kept._sent_ids(calls), weights, words, got, changed=changed)
        if not is_compiling() and version is not None and version != ids._version:
            raise ValueError("indices were changed in place after dispatch; pass it a copy")
        return Round(ids, weights, None, got, changed=changed)

    def _combine(
        self,
        input: Tensor,
        weights: Tensor | None,
        indices: Tensor | None,
        grid: Grid,
        external: bool,
        routing: EpDispatchRoutingHandle | None,
        half: bool,
    ) -> Combined:
        calls, copies_in, compiling = self._calls, self._is_v2, is_compiling()
        if routing is None:
            words, round = None, self._round
        else:
            check_routing_type(routing)
            words, round = routing._use(calls), routing._round
            # A rank that was masked at that dispatch has no rows to return.
            if routing._mask_clears != calls.mask_clears:
                raise ValueError("combine: the routing is from before the mask was cleared")
        if not copies_in and not compiling:
            calls.check_indices(indices)
        if (
            compiling
            or round is not None
            or self._converted is not None
            or (is_grad_enabled() and need_gradient(input, weights))
        ):
            return self._combine_by_operator(input, weights, grid, external, routing, half)

        if weights is not None and self._direct is not None and routing is None:
            weights = calls.weights if _round.are_the_sent(weights, self._direct[2]) else weights
        elif weights is not None and routing is not None:
            if _round.are_the_sent(weights, routing._sent_weights):
                weights = _round.received_weights(self._round_of(routing).got)
        tokens, out_rows = calls.tokens if routing is None else routing.cur_rank_num_token, None
        # In the forward of an autograd.Function, such as a reentrant checkpoint, which may keep it.
        if not _is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            out_rows = tokens if copies_in else calls.most_tokens
        self._combined_whole = False
        return calls.combine(
            input, weights, grid, words, tokens, out_rows, external, copies_in, half
        )

    def _combine_by_operator(
        self,
        input: Tensor,
        weights: Tensor | None,
        grid: Grid,
        external: bool,
        routing: EpDispatchRoutingHandle | None,
        half: bool,
    ) -> Combined:
        calls, round = self._calls, self._round_of(routing)
        if not external and not self._is_v2 and self._converted is not None:
            input = self._converted
        elif not external and not self._is_v2:
            buffer = calls.registered.get((input.dtype, input.shape[-1]))
            if is_grad_enabled() and (round.has_history() or need_gradient(input, weights, buffer)):
                raise NotImplementedError(ZERO_COPY_GRADIENT)
            input = calls.asked_for(input.dtype, input.shape[-1]) if buffer is None else buffer
        out_rows = round.sent_ids.shape[0] if self._is_v2 else calls.most_tokens
        answers = "latest" if routing is None else "given"
        results = _round.combine(calls, round, input, weights, out_rows, grid, external, answers)
        if self._round is not None and self._round.link is round.link:
            self._round = _round.spend(self._round)
        self._converted, self._combined_whole = None, half
        return results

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
    ) -> Combined:
        """Add up each token's rows, where row i of `input` answers received row i.

        Returns the sums and, if `weights` were given, their sums. In the flat layout no weight is
        applied; in the others each row counts times its dispatched weight. `indices` are the sent
        ones or the received, and are not read, since the op has kept the routing.
        With zero-copy, the rows are in the registered buffer, and `input` gives type and width.
        """
        grid = (block_num, rdma_block_num, warp_per_block)
        external = self._calls.external if use_external_inp_buf < 0 else use_external_inp_buf > 0
        return self._combine(input, weights, indices, grid, external, routing, False)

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
        drop_grid(block_num, warp_per_block)
        if self._round is not None:
            return
        self._calls.dispatch_recv(call_local_expert_count)
        if self._direct is not None and (routing := self._direct[4]) is not None:
            routing._origins = self._calls.origins.clone()

    def combine_send(
        self,
        input: Tensor,
        weights: Tensor | None,
        indices: Tensor,
        block_num: int = -1,
        warp_per_block: int = -1,
        *,
        routing: EpDispatchRoutingHandle | None = None,
    ) -> Combined:
        """combine(), whose results under AsyncLL are there only after combine_recv()."""
        grid = (block_num, -1, warp_per_block)
        return self._combine(input, weights, indices, grid, self._calls.external, routing, True)

    def combine_recv(self, block_num: int = -1, warp_per_block: int = -1) -> None:
        drop_grid(block_num, warp_per_block)
        if not self._combined_whole:
            self._calls.combine_recv()

    def get_registered_combine_input_buffer(
        self, dtype: torch.dtype, hidden_dim: int = -1
    ) -> Tensor:
        """Where the experts write for a zero-copy combine."""
        width = self.config.hidden_dim if hidden_dim == -1 else hidden_dim
        if is_compiling() and (dtype, width) in self._calls.registered:
            return self._calls.registered[dtype, width]
        return self._calls.registered_buffer(dtype, width)


def drop_grid(blocks: int, warps: int) -> None:
    if (blocks > 0 or warps > 0) and not is_compiling():
        has_no_effect("the grid of a recv or a convert call", "libmori sizes that launch")
