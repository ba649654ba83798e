"""Events, and the order of a buffer's calls among streams. The CPU has no streams."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mori import _tensors
from mori._world import World


class EventHandle:
    """The point that a stream has reached; by default, the current one."""

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        if stream is None and torch.cuda.is_initialized():
            stream = torch.cuda.current_stream()
        self._event = None if stream is None else stream.record_event()

    def current_stream_wait(self) -> None:
        if self._event is not None:
            self._event.wait()


class EventOverlap:
    """The end of an asynchronous call. Leaving a `with` block waits for it."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: object = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self) -> None:
        if self.event is not None:
            self.event.current_stream_wait()

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        self.current_stream_wait()


def is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return bool(torch.cuda.is_current_stream_capturing())


class Streams:
    """libmori's calls on a handle must run in order, whichever streams they are made on."""

    def __init__(self, world: World) -> None:
        self._index, self._raw = world.index, _tensors.stream_getter(world)
        self.comm = torch.cuda.Stream(world.index, priority=-1) if world.on_gpu else None
        self._last: torch.cuda.Stream | None = None
        self._last_raw: int | None = None

    def current(self) -> torch.cuda.Stream | None:
        return None if self.comm is None else torch.cuda.current_stream(self._index)

    def unordered(self) -> int | None:
        return self._raw(self._index)

    def here(self) -> int | None:
        """The current stream, for a call that follows the last one."""
        raw = self._raw(self._index)
        if raw != self._last_raw:
            self._follow(torch.cuda.current_stream(self._index))
        return raw

    def _follow(self, stream: torch.cuda.Stream) -> None:
        last, self._last, self._last_raw = self._last, stream, stream.cuda_stream
        # A capture cannot wait for what is outside it, and begins with the device idle.
        if last is not None and is_capturing(last) == is_capturing(stream):
            stream.wait_stream(last)

    def fork(self, previous: EventOverlap | None = None) -> int | None:
        """The communication stream, once it has waited for `previous` or for the current one."""
        if self.comm is None:
            return None
        if previous is not None and previous.event and previous.event._event is not None:
            self.comm.wait_event(previous.event._event)
        else:
            self.comm.wait_stream(torch.cuda.current_stream(self._index))
        raw: int = self.comm.cuda_stream
        if raw != self._last_raw:
            self._follow(self.comm)
        return raw

    @contextmanager
    def enter(self, previous: EventOverlap | None, asynchronous: bool) -> Iterator[int | None]:
        """The stream of a call, which PyTorch's work and allocations go to as well."""
        if previous is not None and not isinstance(previous, EventOverlap):
            raise TypeError(f"previous_event is {previous!r}; expected an EventOverlap")
        if asynchronous and self.comm is not None:
            raw = self.fork(previous)
            with torch.cuda.stream(self.comm):
                yield raw
        else:
            if previous is not None:
                previous.current_stream_wait()
            yield self.here()

    def event(
        self, asynchronous: bool, inputs: Iterable[object], outputs: Iterable[object]
    ) -> EventOverlap:
        """Follows enter(). The allocator must know of each stream that uses a tensor."""
        if not asynchronous:
            return EventOverlap()
        if self.comm is not None:
            for stream, tensors in ((self.comm, inputs), (self.current(), outputs)):
                for tensor in tensors:
                    if isinstance(tensor, Tensor):
                        tensor.record_stream(stream)
        return EventOverlap(EventHandle(self.comm))
