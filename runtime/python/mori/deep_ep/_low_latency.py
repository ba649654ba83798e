"""The low-latency calls, in libmori's padded layout. Each batch in flight has a handle: a slot."""

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from mori import _abi, _tensors
from mori._library import Error, check, integer, lib
from mori.deep_ep._job import FLOAT32, IDS, INT32, Job, ep_config, heap_bytes, local_experts
from mori.deep_ep._streams import EventHandle, EventOverlap
from mori.ops._config import DTYPES, own_fp8
from mori.ops._handle import Handle

_SLOTS = 2
_BLOCK = 128  # elements with one scale
_BF16 = (torch.bfloat16,)
Hook = Callable[[], None]


class Shape(NamedTuple):
    tokens: int
    hidden: int
    experts: int
    top_k: int

    def config(self, ranks: int, masks: bool) -> _abi.mori_ep_config:
        return ep_config(
            integer("num_max_dispatch_tokens_per_rank", self.tokens, 1),
            integer("hidden", self.hidden, 1),
            local_experts(self.experts, ranks),
            self.top_k,
            scale_bytes=self.hidden // _BLOCK * 4,
            mode=_abi.MORI_EP_MODE_LATENCY,
            layout=_abi.MORI_EP_LAYOUT_PADDED,
            mask_late_ranks=masks,
        )

    def heap_bytes(self, ranks: int, ranks_per_node: int, masks: bool) -> int:
        return _SLOTS * heap_bytes(self.config(ranks, masks), ranks, ranks_per_node)


class SizeHint(int):
    """A number of bytes that remembers what they are for, which a Buffer is not told otherwise."""

    shape: Shape


class _Slot:
    def __init__(self, job: Job, handle: Handle, shape: Shape) -> None:
        world, buffers = job.world, handle.buffers
        self.job, self.handle, self.shape = job, handle, shape
        self.rows = (shape.experts // world.ranks, shape.tokens * world.ranks, shape.hidden)
        self.counts = handle.view(buffers.expert_counts, self.rows[:1], torch.int32)
        # Across nodes, combine's weights follow the routes of the dispatch.
        self.routing = handle.take_routing() if world.ranks_per_node < world.ranks else None
        size = ctypes.sizeof(_abi.mori_ep_combine_args)
        self.combine_args = _abi.mori_ep_combine_args(size, routing=self.routing)
        self.combine_at = ctypes.addressof(self.combine_args)
        self.formats: dict[tuple[bool, bool, bool], tuple[Any, int, Any]] = {}
        self.turn = 0  # the number of its dispatch, among the buffer's
        self.combined = True
        self.inputs: tuple[Any, ...] | None = None  # of the call whose hook has yet to run
        self._arrays: tuple[Tensor, ...] = ()  # of its latest dispatch
        self._lent: list[weakref.ref[Tensor]] = []

    def format(self, fp8: bool, rounds: bool, ue8m0: bool) -> tuple[Any, int, Any]:
        """A dispatch's arguments, their address, and its arrays."""
        handle, buffers, hidden = self.handle, self.handle.buffers, self.shape.hidden
        size = ctypes.sizeof(_abi.mori_ep_dispatch_args)
        args = _abi.mori_ep_dispatch_args(size, routing=self.routing)
        if not fp8:
            rows = handle.view(buffers.rows, self.rows, *_BF16)
            return args, ctypes.addressof(args), (self.counts, rows)
        if ue8m0 and not rounds:
            raise ValueError("use_ue8m0 needs round_scale")
        if hidden % _BLOCK:
            raise ValueError(f"x has {hidden} columns; use_fp8 needs a multiple of {_BLOCK}")
        dtype = own_fp8(self.job.world)
        args.quant_dtype = DTYPES[dtype][0]
        args.quant = _abi.MORI_EP_QUANT_FP8_BLOCKWISE
        args.scale_layout = _abi.MORI_EP_SCALES_BY_COLUMN
        if rounds:
            args.scale_format = _abi.MORI_EP_SCALE_E8M0 if ue8m0 else _abi.MORI_EP_SCALE_POW2
        words = lib.mori_ep_scale_bytes(args.quant, args.scale_format, hidden) // 4
        shape, kind = (
            (self.rows[0], words, buffers.scale_rows),
            torch.int32 if ue8m0 else torch.float32,
        )
        with torch.inference_mode(False):
            scales = handle.view(buffers.scales, shape, kind).mT[:, : self.rows[1]]
        rows = handle.view(buffers.rows, self.rows, dtype)
        return args, ctypes.addressof(args), (self.counts, rows, scales)

    def lend(self, arrays: tuple[Tensor, ...]) -> list[Tensor]:
        """A dispatch's results. The last one's are overwritten, and must not pass for its own."""
        for array in self._arrays[1:]:
            increment_version(array)  # backward() then refuses what it has saved of it
        for reference in self._lent:
            if (held := reference()) is not None:
                with torch.inference_mode():
                    held.set_()
        # New tensors each time: SGLang empties the ones that it has done with.
        self._arrays, results = arrays, [array[...] for array in arrays]
        # A graph's results are filled again by each replay.
        self._lent = [] if _tensors.capturing(self.job.world) else list(map(weakref.ref, results))
        return results

    @functools.cached_property
    def results(self) -> Tensor:
        return self.handle.view(self.handle.buffers.results, self.rows, *_BF16)

    def _take_hook(self, inputs: tuple[Any, ...]) -> int:
        if self.inputs is not inputs:
            raise Error("this hook has run already, or the mask was cleaned since its call")
        self.inputs = None
        return self.handle.live()

    def receive_dispatch(self, inputs: tuple[Any, ...]) -> None:
        job, pointer, totals = self.job, self._take_hook(inputs), inputs[-1]
        job.finish(lib.mori_ep_dispatch_receive(pointer, 0, job.streams.here()), pointer)
        if totals is not None:
            totals.add_(self.counts)

    def receive_combine(self, inputs: tuple[Any, ...]) -> None:
        job, pointer = self.job, self._take_hook(inputs)
        self.combined = True
        job.finish(lib.mori_ep_combine_receive(pointer, job.streams.here()), pointer)
        job.end_round()


class LowLatencyHandle(Sequence[Any]):
    """One low-latency dispatch, until a later one takes its slot.

    As a sequence it has DeepEP's items: each row's token at its source; for each expert and source,
    the first row times 2^32 plus the number of rows; the most tokens; hidden; and the experts.
    """

    def __init__(self, slot: _Slot, tokens: int) -> None:
        self._slot, self._turn, self.tokens = slot, slot.turn, tokens

    def slot(self, pending: bool = False) -> _Slot:
        slot = self._slot
        if slot.turn != self._turn:
            raise Error(
                "the handle's rows are gone: a later low_latency_dispatch has taken their place, "
                "or the mask was cleaned"
            )
        if slot.inputs is not None and not pending:
            raise Error("the hook of the handle's last call has yet to run")
        return slot

    def __len__(self) -> int:
        return 5

    def __getitem__(self, index: Any) -> Any:
        slot = self.slot()
        most, ranks, (experts, rows, _) = slot.shape.tokens, slot.job.world.ranks, slot.rows
        origins = slot.handle.view(slot.handle.buffers.origins, (experts, rows), torch.int32)
        came = torch.arange(rows, device=origins.device) < slot.counts[:, None]
        sources = torch.where(came, origins // most, ranks).long()
        counts = sources.new_zeros((experts, ranks + 1)).scatter_add_(1, sources, came.long())
        ranges = (counts.cumsum(1) - counts << 32 | counts)[:, :ranks]
        return (origins % most, ranges, *slot.shape[:3])[index]


class LowLatency:
    def __init__(self, job: Job, masks: bool) -> None:
        self._job, self._masks = job, masks
        self._slots: dict[tuple[int, ...], list[_Slot]] = {}
        self._turns = 0
        self._told_to_mask: set[int] = set()

    def reserve(self, size: int) -> None:
        """Collective: allocate for rank 0's hint, if it has one. No call then needs all ranks."""
        mine = struct.pack("4q", *(size.shape if isinstance(size, SizeHint) else [0] * 4))
        shape = Shape(*struct.unpack("4q", self._job.world._gather(mine)[0]))
        if shape.tokens:
            self._open(shape)

    def _open(self, shape: Shape) -> list[_Slot]:
        """Collective. Both slots at once, since the second may first be needed in a capture."""
        job, world = self._job, self._job.world
        size = shape.heap_bytes(world.ranks, world.ranks_per_node, self._masks)
        if not self._turns and not _tensors.capturing(world):
            # They were reserved for a shape that was guessed.
            self._slots.clear()
        annex, config = (
            job.annex(size, "low_latency_dispatch"),
            shape.config(world.ranks, self._masks),
        )
        slots = [_Slot(job, Handle(annex, config), shape) for _ in range(_SLOTS)]
        self._slots[shape] = slots
        for rank in self._told_to_mask:
            self.mask(rank)
        return slots

    @staticmethod
    def _choose(slots: list[_Slot]) -> _Slot:
        """The first that is free. Taking turns would depend on the calls before, which differ
        between a rank that replays a graph and a rank that replays another or none.
        """
        for slot in slots:
            if slot.combined:
                return slot
        idle = [slot for slot in slots if slot.inputs is None]
        if not idle:
            raise Error(f"{_SLOTS} batches are in flight; run a hook before the next dispatch")
        return min(idle, key=lambda slot: slot.turn)

    def dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        most: int,
        experts: int,
        totals: Tensor | None,
        form: tuple[bool, bool, bool],
        asynchronous: bool,
        halves: bool,
    ) -> tuple[Any, Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        job = self._job
        tokens, hidden = job.sizes("x", x, "tokens", "hidden")
        top_k = job.sizes("topk_idx", ids, "tokens", "top_k")[1]
        job.check("x", x, _BF16, tokens, hidden)
        job.check("topk_idx", ids, IDS, tokens, top_k)
        if tokens > most:
            raise ValueError(
                f"x has shape {list(x.shape)}; expected at most {most} tokens, "
                "which is num_max_dispatch_tokens_per_rank"
            )
        key = (most, hidden, experts, top_k)
        slot = self._choose(self._slots.get(key) or self._open(Shape(*key)))
        # A rank that is out has failed in one slot only, and the other would carry on alone.
        for other in self._every_slot() if self._masks else ():
            job.finish(lib.mori_ep_status(other.handle.live(), None), other.handle.live())
        if totals is not None:
            job.check("cumulative_local_expert_recv_stats", totals, INT32, slot.rows[0])
        if (known := slot.formats.get(form)) is None:
            known = slot.formats[form] = slot.format(*form)
        args, address, arrays = known
        args.tokens, args.rows, args.ids = tokens, x.data_ptr(), ids.data_ptr()
        args.flags = _abi.MORI_EP_DENSE_SCALES | _abi.MORI_EP_IDS_64 * (ids.dtype is torch.int64)

        pointer, streams = slot.handle.live(), job.streams
        call = lib.mori_ep_dispatch_send if halves else lib.mori_ep_dispatch
        job.finish(
            call(pointer, address, streams.fork() if asynchronous else streams.here()), pointer
        )
        slot.turn = self._turns = self._turns + 1
        slot.combined, inputs, hook = False, (x, ids, totals), None
        if halves:
            slot.inputs, hook = inputs, functools.partial(slot.receive_dispatch, inputs)
        elif totals is not None:
            with streams.enter(None, asynchronous):
                totals.add_(slot.counts)
        event = EventOverlap(EventHandle(streams.comm), inputs) if asynchronous else EventOverlap()
        results = slot.lend(arrays)
        received = (results[1], results[2]) if form[0] else results[1]
        return received, results[0], LowLatencyHandle(slot, tokens), event, hook

    def slot_of(self, handle: Any, pending: bool = False) -> _Slot:
        if not isinstance(handle, LowLatencyHandle) or handle._slot.job is not self._job:
            raise TypeError("handle is not from this buffer's low_latency_dispatch")
        return handle.slot(pending)

    def combine(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        handle: LowLatencyHandle,
        zero_copy: bool,
        out: Tensor | None,
        asynchronous: bool,
        halves: bool,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        job, slot = self._job, self.slot_of(handle)
        pointer, tokens, (_, hidden, _, top_k) = slot.handle.live(), handle.tokens, slot.shape
        job.check("x", x, _BF16, *slot.rows)
        job.check("topk_idx", ids, IDS, tokens, top_k)
        job.check("topk_weights", weights, FLOAT32, tokens, top_k)
        if out is None:
            out = x.new_empty((tokens, hidden))
        else:
            job.check("out", out, _BF16, tokens, hidden)
        args, streams = slot.combine_args, job.streams
        flags = _abi.MORI_EP_WEIGH | _abi.MORI_EP_SLOT_IDS_64 * (ids.dtype is torch.int64)
        args.flags, args.rows = (
            (flags | _abi.MORI_EP_ZERO_COPY, None) if zero_copy else (flags, x.data_ptr())
        )
        args.tokens, args.out = tokens, out.data_ptr()
        args.slot_ids, args.slot_weights = ids.data_ptr(), weights.data_ptr()

        call = lib.mori_ep_combine_send if halves else lib.mori_ep_combine
        stream = streams.fork() if asynchronous else streams.here()
        job.finish(call(pointer, slot.combine_at, stream), pointer)
        inputs = (x, ids, weights, out)
        if halves:
            slot.combined, slot.inputs = False, inputs
            return out, EventOverlap(), functools.partial(slot.receive_combine, inputs)
        slot.combined = True
        job.end_round()
        event = EventOverlap(EventHandle(streams.comm), inputs) if asynchronous else EventOverlap()
        return out, event, None

    def _every_slot(self) -> list[_Slot]:
        return [slot for slots in self._slots.values() for slot in slots]

    def roll_call(self) -> None:
        """Collective: an empty round, in which a rank that is absent is masked."""
        for slots in list(self._slots.values())[:1]:
            most, hidden, experts, top_k = slots[0].shape
            device, plain = self._job.device, (False, False, False)
            x = torch.empty((0, hidden), dtype=torch.bfloat16, device=device)
            ids = torch.empty((0, top_k), dtype=torch.int64, device=device)
            rows, _, handle, _, _ = self.dispatch(x, ids, most, experts, None, plain, False, False)
            self.combine(rows, ids, ids.float(), handle, False, None, False, False)

    def mask(self, rank: int) -> None:
        self._job.synchronize()
        for slot in self._every_slot():
            check(lib.mori_ep_mask_rank(slot.handle.live(), rank))
        self._told_to_mask.add(rank)

    def mark_masked(self, marks: Tensor) -> None:
        marks.zero_()
        # Another thread may ask, on a stream of its own, while a call waits for a late rank.
        for slot in self._every_slot():
            stream = self._job.streams.unordered()
            check(lib.mori_ep_mark_masked(slot.handle.live(), marks.data_ptr(), stream))
        for rank in () if self._slots else self._told_to_mask:
            marks[rank].fill_(1)

    def clean_mask(self) -> None:
        self._job.synchronize()
        for slot in self._every_slot():
            # With a rank dead or stalled, the others have only the caller's word that all are idle.
            if lib.mori_ep_clear_mask(slot.handle.live()):
                check(lib.mori_ep_restart(slot.handle.pointer))
            slot.turn, slot.combined, slot.inputs = 0, True, None
        self._told_to_mask.clear()
