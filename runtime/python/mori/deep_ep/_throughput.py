"""The high-throughput calls, in libmori's flat layout."""

import ctypes
import itertools
import struct
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mori import _abi, _tensors
from mori._library import Error, check, lib
from mori.deep_ep._job import Job, ep_config, heap_bytes, local_experts
from mori.deep_ep._pool import GraphPool, Pool, first_rows, recall
from mori.ops._config import DTYPES
from mori.ops._handle import Handle

_LEAST_TOKENS = 128
_MOST_SLOTS = 64
# Rows of any type travel as bytes. Each of a graph's places calls them by another type, which the
# kernels compare: ranks that replay graphs with different places then fail before a row is written.
_BYTES = (_abi.MORI_DTYPE_FP8_E4M3, 1)  # and how many elements a byte has
_BYTES_OF_PLACE = ((_abi.MORI_DTYPE_FP8_E4M3_FNUZ, 1), (_abi.MORI_DTYPE_FP4, 2))
SUMMED = (torch.bfloat16, torch.float16, torch.float32)


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _round_up(tokens: int) -> int:
    return max(1 << (tokens - 1).bit_length(), _LEAST_TOKENS)


class _Room(NamedTuple):
    tokens: int
    row_bytes: int
    scale_bytes: int
    fixed_tokens: int = 0  # the most rows that were asked for ahead, for each rank

    def holds(self, other: "_Room") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


class _Engine:
    """A handle of libmori for one number of experts and of slots, and its pools."""

    def __init__(self, job: Job, number: int, experts: int, top_k: int, room: _Room) -> None:
        world = job.world
        self.number, self.top_k, self.room = number, top_k, room
        self.local_experts = local_experts(experts, world.ranks)
        config = ep_config(
            room.tokens,
            room.row_bytes // 2,
            self.local_experts,
            top_k,
            scale_bytes=room.scale_bytes,
            combine_modes=_abi.MORI_EP_EXTERNAL_ONLY,
        )
        pool_bytes = world.ranks * max(room.tokens, room.fixed_tokens) * room.row_bytes
        size = heap_bytes(config, world.ranks, world.ranks_per_node) + pool_bytes
        size += GraphPool.PLACES * pool_bytes if room.fixed_tokens else 0
        self.handle = Handle(job.annex(size, "dispatch"), config)
        self.pool = Pool(self.handle, pool_bytes)
        self.graph_pool = GraphPool(self.handle, pool_bytes) if room.fixed_tokens else None
        self.routing = self.handle.take_routing()
        self.routing_bytes: int = lib.mori_ep_routing_bytes(self.handle.pointer)

    def attach(self, routes: Tensor, tokens: int) -> int:
        self.handle.live()
        if routes.is_cuda:
            routes.record_stream(torch.cuda.current_stream(routes.device))
        check(lib.mori_ep_routing_attach(self.routing, routes.data_ptr(), tokens))
        return self.routing


class DispatchHandle(Sequence[Any]):
    """Where one dispatch's tokens went. It serves any number of later calls.

    As a sequence it has, of DeepEP's items: 0, the rows from the ranks up to each, in this rank's
    column; 3, each row's token at its source; 4, is_token_in_rank.
    """

    # Known once the dispatch is done: the rows of its results, with any padding, and their sources.
    rows: int
    origins: Tensor

    def __init__(self, job: Job, engine: _Engine, in_rank: Tensor, with_ids: bool) -> None:
        self.job, self.engine, self.in_rank, self.with_ids = job, engine, in_rank, with_ids
        self.tokens = len(in_rank)
        self.routes = in_rank.new_empty(engine.routing_bytes, dtype=torch.uint8)

    def __len__(self) -> int:
        return 6

    def __getitem__(self, index: Any) -> Any:
        world, most = self.job.world, self.engine.room.tokens
        came = torch.arange(self.rows, device=self.job.device) < self.routes[:4].view(torch.int32)
        sources = torch.where(came, self.origins // most, world.ranks)
        ranks = torch.arange(world.ranks, device=self.job.device)
        prefixes = self.origins.new_full((world.ranks, world.ranks), -1)
        prefixes[:, world.rank] = (sources <= ranks[:, None]).sum(1)
        return (prefixes, None, None, self.origins % most, self.in_rank, None)[index]


class Batch(NamedTuple):
    """A dispatch's checked arguments."""

    x: Tensor
    scales: Tensor | None
    in_rank: Tensor
    ids: Tensor | None = None
    weights: Tensor | None = None
    experts: int = 0
    rows: int | None = None  # of the results, if they are not to be counted

    def row_bytes(self) -> int:
        return int(self.x.shape[1] * self.x.itemsize)

    def scale_bytes(self) -> int:
        return 0 if self.scales is None else int(self.scales.shape[1] * self.scales.itemsize)

    def room(self, tokens: int) -> _Room:
        # The answer to a row of fp8 is in bf16.
        row_bytes = self.x.shape[1] * max(self.x.itemsize, 2)
        return _Room(tokens, row_bytes, -(-self.scale_bytes() // 4) * 4)


class _Place(NamedTuple):
    """Where a dispatch's rows arrive. Without a pool it is the engine's own array."""

    rows: int  # the most that can come
    pool: Pool | None = None
    offset: int = 0
    stays: bool = False  # if not, they are copied out
    unit: tuple[int, int] = _BYTES


class Received(NamedTuple):
    x: Tensor
    scales: Tensor | None
    ids: Tensor | None
    weights: Tensor | None
    counts: list[int]
    handle: DispatchHandle


class _Offer(NamedTuple):
    """What each rank tells the others of a dispatch. They must agree on all but the first four."""

    tokens: int
    rows: int
    pool_start: int
    pool_end: int
    bytes_in_a_row: int
    bytes_in_an_element: int
    bytes_of_scales: int
    experts: int
    slots: int
    weights: int
    handle: int


_OFFER = struct.Struct(f"{len(_Offer._fields)}q")


class Throughput:
    """The caller has made each call's stream the current one."""

    def __init__(self, job: Job) -> None:
        self._job, self._world = job, job.world
        self._engines: dict[tuple[int, int], _Engine] = {}
        self._numbers = itertools.count(1)
        self._captured: set[_Engine] = set()  # a graph goes on using them
        self._pools: weakref.WeakSet[Pool] = weakref.WeakSet()

    def tally(self, ids: Tensor, experts: int, stream: int | None) -> tuple[Any, ...]:
        world, (tokens, top_k) = self._world, ids.shape
        ranks, nodes = world.ranks, world.ranks // world.ranks_per_node
        counts = ids.new_empty(experts + ranks + nodes + 1, dtype=torch.int32)
        in_rank = ids.new_empty((tokens, ranks), dtype=torch.bool)
        size, wide = ctypes.sizeof(_abi.mori_ep_tally_args), ids.dtype is torch.int64
        arrays = (ids.data_ptr(), counts.data_ptr(), in_rank.data_ptr())
        args = _abi.mori_ep_tally_args(size, tokens, top_k, experts, wide, *arrays)
        check(lib.mori_ep_tally(world.pointer, args, stream))
        by_expert, by_rank, by_node, _ = counts.split((experts, ranks, nodes, 1))
        return by_rank, by_node if nodes > 1 else None, by_expert, in_rank

    def add_up(self, by_expert: Tensor) -> list[int]:
        """Collective: this rank's part of the sum of all ranks' counts."""
        form = struct.Struct(f"{len(by_expert)}i")
        every = map(form.unpack, self._world._gather(form.pack(*by_expert.tolist())))
        totals = [sum(each) for each in zip(*every, strict=True)]
        mine = len(totals) // self._world.ranks
        return totals[self._world.rank * mine :][:mine]

    def _by_rank(self, batch: Batch) -> Batch:
        """As if each rank had one expert."""
        ranks = self._world.ranks
        if ranks > _MOST_SLOTS:
            raise NotImplementedError(f"with over {_MOST_SLOTS} ranks, dispatch needs topk_idx")
        ids = torch.where(batch.in_rank, torch.arange(ranks, device=self._job.device), -1)
        return batch._replace(ids=ids, experts=ranks)

    def _exchange(self, batch: Batch, engine: _Engine | None, replay: bool) -> list[_Offer]:
        mine = _Offer(
            len(batch.x),
            batch.rows or 0,
            *(engine.pool.in_use() if engine else (0, 0)),
            batch.row_bytes(),
            batch.x.itemsize,
            batch.scale_bytes(),
            batch.experts,
            0 if batch.ids is None else batch.ids.shape[1],
            batch.weights is not None,
            engine.number if engine and replay else 0,
        )
        offers = [_Offer(*_OFFER.unpack(each)) for each in self._world._gather(_OFFER.pack(*mine))]
        for rank, offer in enumerate(offers):
            for name, ours, theirs in list(zip(mine._fields, mine, offer, strict=True))[4:]:
                if ours != theirs:
                    raise ValueError(
                        f"the ranks' dispatches differ in {name.replace('_', ' ')}: {ours} on "
                        f"rank {self._world.rank}, and {theirs} on rank {rank}"
                    )
        return offers

    def _grow(self, key: tuple[int, int], needed: _Room) -> _Engine:
        fixed = needed.fixed_tokens and _round_up(needed.fixed_tokens)
        room = needed._replace(tokens=_round_up(needed.tokens), fixed_tokens=fixed)
        if key in self._engines and not _tensors.capturing(self._world):
            # Dropped first, so that its heap is freed first if no result still needs it.
            room = _Room(*map(max, room, self._engines.pop(key).room))
        self._engines[key] = engine = _Engine(self._job, next(self._numbers), *key, room)
        self._pools.update(filter(None, (engine.pool, engine.graph_pool)))
        return engine

    @staticmethod
    def _place_in_graph(batch: Batch, engine: _Engine) -> _Place:
        pool, most = engine.graph_pool, engine.handle.buffers.capacity
        if pool is None or (at := pool.free_place()) is None:
            return _Place(most)
        stays = pool.claim(at) and (batch.rows or 0) * batch.row_bytes() <= pool.place_bytes
        return _Place(most, pool, at * pool.place_bytes, stays, _BYTES_OF_PLACE[at])

    def _agree(self, batch: Batch, earlier: _Engine | None) -> tuple[_Engine, _Place]:
        """Collective, but for a capture."""
        key = (batch.experts, 0 if batch.ids is None else batch.ids.shape[1])
        engine = earlier or self._engines.get(key)
        if _tensors.capturing(self._world):
            needed = batch.room(len(batch.x))
            engine = engine if engine and engine.room.holds(needed) else self._grow(key, needed)
            self._captured.add(engine)
            return engine, self._place_in_graph(batch, engine)
        offers = self._exchange(batch, engine, earlier is not None)
        needed = batch.room(max(offer.tokens for offer in offers))
        fixed = max(offer.rows for offer in offers)
        if earlier is None:
            needed = needed._replace(fixed_tokens=-(-fixed // self._world.ranks))
        most = max(sum(offer.tokens for offer in offers), fixed, 1)
        in_use = [(offer.pool_start, offer.pool_end) for offer in offers]
        if not (engine and engine.room.holds(needed)):
            del engine
            engine = self._grow(key, needed)
            in_use = [engine.pool.in_use()]
        offset = engine.pool.place(most * batch.row_bytes(), in_use)
        return engine, _Place(most) if offset is None else _Place(most, engine.pool, offset, True)

    def dispatch(
        self,
        batch: Batch,
        earlier: DispatchHandle | None,
        blocks: int,
        user: torch.cuda.Stream | None,
        stream: int | None,
    ) -> Received:
        if batch.rows is None and _tensors.capturing(self._world):
            raise Error("in a graph capture, dispatch needs num_worst_tokens or a handle")
        with_ids = batch.ids is not None
        # Rows lie in order of source and token, so any engine puts them in the same places.
        if earlier is not None and not earlier.engine.room.holds(batch.room(0)):
            earlier = None
        if earlier is None and not with_ids:
            batch = self._by_rank(batch)
        engine, place = self._agree(batch, None if earlier is None else earlier.engine)
        handle = earlier or DispatchHandle(self._job, engine, batch.in_rank, with_ids)
        self._send(batch, handle, place, blocks, stream)

        room = place.rows if batch.rows is None else batch.rows
        arrays = self._export(batch, engine, room, with_ids, place.pool is None, stream)
        rows, counts = room, []
        if batch.rows is None:
            pointer, found = engine.handle.live(), (ctypes.c_int32 * (1 + engine.local_experts))()
            self._job.finish(lib.mori_ep_export_wait(pointer, found, stream), pointer)
            rows, *counts = found
            arrays = tuple(None if it is None else first_rows(it, rows) for it in arrays)
        x, scales, ids, weights, origins = arrays
        hidden, dtype = batch.x.shape[1], batch.x.dtype
        if place.pool is not None and place.stays:
            x = place.pool.lend(place.offset, (rows, hidden), dtype, user)
        elif x is None:
            start = place.pool.address + place.offset if place.pool else engine.handle.buffers.rows
            x, came = batch.x.new_empty((rows, hidden)), min(rows, place.rows)
            x[:came] = engine.handle.view(start, (came, hidden), dtype)
        if scales is not None and batch.scales is not None:
            scales = scales[:, : batch.scale_bytes()].contiguous().view(-1)
            scales = scales.view(batch.scales.dtype).view(rows, batch.scales.shape[1])
        if origins is not None:
            handle.rows, handle.origins = rows, origins
        return Received(x, scales, ids, weights, counts, handle)

    def _send(
        self,
        batch: Batch,
        handle: DispatchHandle,
        place: _Place,
        blocks: int,
        stream: int | None,
    ) -> None:
        engine, scales, tokens = handle.engine, batch.scales, len(batch.x)
        if scales is not None:
            # DeepGEMM's lie by column.
            if scales.stride() != (scales.shape[1], 1):
                scales = scales.new_empty(scales.shape).copy_(scales)
            if lacking := engine.room.scale_bytes - batch.scale_bytes():
                scales = torch.nn.functional.pad(scales.view(torch.uint8), (0, lacking))
        args = _abi.mori_ep_dispatch_args(
            ctypes.sizeof(_abi.mori_ep_dispatch_args),
            tokens=tokens,
            hidden=batch.row_bytes() * place.unit[1],
            dtype=place.unit[0],
            rows=batch.x.data_ptr(),
            ids=_address(batch.ids),
            weights=_address(batch.weights),
            scales=_address(scales),
            routing=engine.attach(handle.routes, tokens if batch.ids is None else -1),
            grid=_abi.mori_ep_grid(blocks),
        )
        if batch.ids is None:
            args.flags = _abi.MORI_EP_REPLAY
        elif batch.ids.dtype is torch.int64:
            args.flags = _abi.MORI_EP_IDS_64
        if place.pool is not None:
            place.pool.await_readers()
            args.into, args.into_rows = place.pool.address + place.offset, place.rows
        pointer = engine.handle.live()
        self._job.finish(lib.mori_ep_dispatch(pointer, ctypes.byref(args), stream), pointer)

    def _export(
        self,
        batch: Batch,
        engine: _Engine,
        room: int,
        with_ids: bool,
        copies: bool,
        stream: int | None,
    ) -> tuple[Tensor | None, ...]:
        """Arrays of `room` rows: the tokens, scales, ids, weights and origins, or None for each."""

        def empty(wanted: bool, dtype: torch.dtype, *width: int) -> Tensor | None:
            return batch.x.new_empty((room, *width), dtype=dtype) if wanted else None

        # If the host waits for the count, it can make a copy that is no larger than that.
        x = empty(copies and batch.rows is not None, batch.x.dtype, batch.x.shape[1])
        scales = empty(batch.scales is not None, torch.uint8, engine.room.scale_bytes)
        ids = empty(with_ids, torch.int64, engine.top_k)
        weights = empty(batch.weights is not None, torch.float32, engine.top_k)
        origins = empty(batch.ids is not None, torch.int32)
        arrays = (x, scales, ids, weights, origins)
        if any(array is not None for array in arrays):
            args = _abi.mori_ep_export_args(
                ctypes.sizeof(_abi.mori_ep_export_args),
                room,
                batch.rows is not None,
                *map(_address, (ids, weights, origins, scales, x)),
                batch.in_rank.data_ptr() if with_ids else None,
            )
            pointer = engine.handle.live()
            self._job.finish(lib.mori_ep_export(pointer, args, stream), pointer)
        return arrays

    def combine(
        self,
        x: Tensor,
        weights: Tensor | None,
        handle: DispatchHandle,
        blocks: int,
        stream: int | None,
    ) -> tuple[Tensor, Tensor | None]:
        engine, tokens = handle.engine, handle.tokens
        pointer, buffers = engine.handle.live(), engine.handle.buffers
        if x.shape[1] * x.itemsize > engine.room.row_bytes:
            raise ValueError(
                f"x has shape {list(x.shape)} of {x.dtype}; expected rows of at most "
                f"{engine.room.row_bytes} bytes, the widest that were dispatched"
            )
        if _tensors.capturing(self._world):
            self._captured.add(engine)
        out = x.new_empty((tokens, x.shape[1]))
        sums = None if weights is None else weights.new_empty((tokens, engine.top_k))
        args = _abi.mori_ep_combine_args(
            ctypes.sizeof(_abi.mori_ep_combine_args),
            tokens=tokens,
            hidden=x.shape[1],
            dtype=DTYPES[x.dtype][0],
            flags=0 if weights is None else _abi.MORI_EP_SUM_WEIGHTS,
            # An empty tensor has no address, and none of its rows is read.
            rows=x.data_ptr() or buffers.rows,
            weights=_address(weights) or buffers.weights,
            out=out.data_ptr(),
            out_weights=_address(sums),
            routing=engine.attach(handle.routes, tokens),
            grid=_abi.mori_ep_grid(blocks),
            rows_lacking=max(buffers.capacity - len(x), 0),
        )
        self._job.finish(lib.mori_ep_combine(pointer, ctypes.byref(args), stream), pointer)
        return out, sums

    def close(self) -> None:
        recall(list(self._pools))
        self._engines.clear()
        self._captured.clear()
