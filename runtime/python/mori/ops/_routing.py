"""One dispatch's routing, and the five tensors that amd_mori keeps it in."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mori._library import Error
from mori.ops._calls import Calls
from mori.ops._round import Round

_Handle = TypeVar("_Handle", bound="EpDispatchRoutingHandle")


def encode_origins(calls: Calls, origins: Tensor, stride: int) -> Tensor:
    """libmori counts max_tokens for each rank."""
    ranks = torch.div(origins, calls.most_tokens, rounding_mode="floor")
    return torch.add(origins, ranks, alpha=stride - calls.most_tokens)


class EpDispatchRoutingHandle:
    """For a combine, or another dispatch, after later ones. dispatch() makes it.

    libmori's own record is inter_node_disp_dest_tok_id_map. The other maps are worked out when they
    are read, and no call reads them.
    """

    _round: Round | None = None  # of its latest dispatch, if that went through the operators
    _sent_weights: Tensor | None = None
    _origins: Tensor | None = None
    _stream: int | None = None
    _mask_clears = 0

    def __init__(
        self,
        disp_dest_tok_id_map: Any,
        inter_node_disp_dest_tok_id_map: Tensor,
        inter_node_disp_send_map: Any,
        total_recv_token_num: Any,
        disp_tok_id_to_src_tok_id_local: Any = None,
        cur_rank_num_token: int = 0,
        *,
        _calls: Calls | None = None,
    ) -> None:
        self.inter_node_disp_dest_tok_id_map = inter_node_disp_dest_tok_id_map
        self.cur_rank_num_token, self._calls = cur_rank_num_token, _calls
        if _calls is None:
            self._given_destinations: Tensor = disp_dest_tok_id_map
            self._given_sends: Tensor = inter_node_disp_send_map
            self._given_count: Tensor = total_recv_token_num
            self._given_origins: Tensor = disp_tok_id_to_src_tok_id_local

    @classmethod
    def from_tensors(
        cls: type[_Handle], tensors: Sequence[Tensor], cur_rank_num_token: int = 0
    ) -> _Handle:
        """From tensors(), or copies of them, for the op that made those."""
        destinations, words, sends, count, origins = tensors
        return cls(destinations, words, sends, count, origins, cur_rank_num_token)

    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return (
            self.disp_dest_tok_id_map,
            self.inter_node_disp_dest_tok_id_map,
            self.inter_node_disp_send_map,
            self.total_recv_token_num,
            self.disp_tok_id_to_src_tok_id_local,
        )

    @staticmethod
    def _strides(calls: Calls) -> tuple[int, int]:
        """What a rank counts for in the maps of destinations and of origins."""
        return calls.most_tokens * calls.world.ranks, calls.most_tokens * calls.world.ranks

    @property
    def total_recv_token_num(self) -> Tensor:
        if self._calls is None:
            return self._given_count
        return self.inter_node_disp_dest_tok_id_map[:1]

    @property
    def disp_tok_id_to_src_tok_id_local(self) -> Tensor:
        """Each received row's origin."""
        calls = self._calls
        if calls is None:
            return self._given_origins
        if self._origins is None:
            if calls.latest_routing is not self.inter_node_disp_dest_tok_id_map:
                raise Error("read disp_tok_id_to_src_tok_id_local before the op's next dispatch")
            self._origins = calls.origins.clone()
        return encode_origins(calls, self._origins, self._strides(calls)[1])

    def _places(self, calls: Calls, ranks_each: int) -> tuple[Tensor, Tensor, int]:
        """Each slot's group of ranks; [tokens, groups + 1] of places, or -1; the groups' number."""
        ids, groups = self._sent_ids(calls).long(), calls.world.ranks // ranks_each
        each = calls.experts * ranks_each
        to = torch.where((ids >= 0) & (ids < groups * each), ids // each, groups)
        goes = ids.new_zeros((ids.shape[0], groups + 1)).scatter(1, to, 1)
        return to, goes.cumsum(0) * goes - 1, groups

    @property
    def disp_dest_tok_id_map(self) -> Tensor:
        """For each slot: its rank * stride + its place among this rank's tokens for that rank.

        An empty slot, and a token's later slots for the same rank, have world_size * stride.
        """
        calls = self._calls
        if calls is None:
            return self._given_destinations
        (to, places, ranks), stride = self._places(calls, 1), self._strides(calls)[0]
        unused = (to == ranks) | (to[:, :, None] == to[:, None, :]).tril(-1).any(-1)
        return torch.where(unused, ranks * stride, to * stride + places.gather(1, to)).int().ravel()

    @property
    def inter_node_disp_send_map(self) -> Tensor:
        """For each token and node: its place among this rank's tokens for that node, or -1."""
        calls = self._calls
        if calls is None:
            return self._given_sends
        return self._places(calls, calls.world.ranks_per_node)[1][:, :-1].int().ravel()

    def _sent_ids(self, calls: Calls) -> Tensor:
        room = self.inter_node_disp_dest_tok_id_map[-calls.most_tokens * calls.top_k :]
        return room.view(calls.most_tokens, calls.top_k)[: self.cur_rank_num_token]

    def _use(self, calls: Calls) -> Tensor:
        words = self.inter_node_disp_dest_tok_id_map
        if self._calls is None:
            if self._given_destinations.numel() != self.cur_rank_num_token * calls.top_k:
                raise ValueError(
                    f"cur_rank_num_token is {self.cur_rank_num_token}; expected the dispatch's "
                    f"{self._given_destinations.numel() // calls.top_k} tokens"
                )
            if not is_compiling():
                calls.check_routing(words)
        elif self._calls is not calls:
            raise ValueError("the routing belongs to another op")
        elif not is_compiling() and self._stream is not None and self._stream != calls.stream():
            calls.share_routing(words)
        return words


def check_routing_type(routing: object) -> None:
    if not isinstance(routing, EpDispatchRoutingHandle):
        raise TypeError(
            f"routing is a {type(routing).__name__}; expected the last result of "
            "dispatch(return_routing=True), or that of EpDispatchRoutingHandle.from_tensors()"
        )
