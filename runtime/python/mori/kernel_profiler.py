"""What kernels did and when, as a file for Perfetto."""

from __future__ import annotations

import ctypes
import errno
import os
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from mori import _abi, _world
from mori._library import Error, c_text, check, integer, lib
from mori.shmem.api import _config

if TYPE_CHECKING:
    import torch

    from mori.ops._handle import Handle

_SLOTS = 1 << 14


def start() -> None:
    """Record from the next kernel on, in graphs too. Call it outside a capture."""
    for world in _worlds():
        world.set_tracing(True)


def stop() -> None:
    for world in _worlds():
        world.set_tracing(False)


def _worlds() -> list[_world.World]:
    return _world.own_worlds() or [_world.current()]


def write(filename: str | os.PathLike[str] = "trace.json") -> None:
    """Collective, once the streams are idle: rank 0 writes one file for all, on one clock.

    An op with a heap of its own gets a file of its own, with a number after the name.
    """
    world, path = _world.current(), _path(filename)
    check(lib.mori_trace_write(world.trace(), path, None))
    for number, annex in world.annexes.items():
        check(lib.mori_trace_write(annex.trace(), b"%s.%d" % (path, number), None))


def _path(filename: str | os.PathLike[str]) -> bytes:
    return c_text("filename", os.fspath(filename))


def _rings(handle: Handle) -> _abi.mori_trace_rings:
    rings = _abi.mori_trace_rings(size=ctypes.sizeof(_abi.mori_trace_rings))
    pointer = handle.live()
    result = lib.mori_trace_get_rings(handle.world.trace(), pointer, rings)
    if result == -errno.ENODATA:
        raise Error("tracing is off; set ENABLE_PROFILER=ON, or call mori.kernel_profiler.start()")
    check(result)
    return rings


def get_debug_time_buf(handle: Handle) -> torch.Tensor:
    """An op's events where they lie, as pairs of int64: time, and wave << 16 | slot << 2 | kind."""
    import torch

    rings = _rings(handle)
    return handle.view(rings.events, (rings.rings * rings.ring_events * 2,), torch.int64)


def get_debug_time_offset(handle: Handle) -> torch.Tensor:
    """How many events each ring has been given. Zero it and the events to begin anew."""
    import torch

    rings = _rings(handle)
    return handle.view(rings.counts, (rings.rings,), torch.int64)


def get_cur_device_wall_clock_freq_mhz() -> float:
    """The rate of the clock in events, in MHz."""
    if world := _world.main():
        kind, index = world.kind, max(world.index, 0)
    else:
        config = _config(None, 0)
        kind, index = config.device, config.device_index
    hertz = ctypes.c_double()
    check(lib.mori_trace_clock_hz(kind, index, hertz))
    return hertz.value / 1e6


def _names(slot_map: Mapping[int, str] | ModuleType | type) -> ctypes.Array[ctypes.c_char_p]:
    if not isinstance(slot_map, Mapping):
        members = ((name, getattr(slot_map, name)) for name in dir(slot_map) if name[0] != "_")
        slot_map = {int(slot): name for name, slot in members if isinstance(slot, int)}
    names = (ctypes.c_char_p * _SLOTS)()
    for slot, name in slot_map.items():
        names[integer("a slot", slot, 0, _SLOTS - 1)] = c_text("a slot's name", name)
    return names


def export_to_perfetto(
    trace_buffer: torch.Tensor,
    filename: str | os.PathLike[str] = "trace.json",
    slot_map: Mapping[int, str] | ModuleType | type | None = None,
    gpu_freq_ghz: float | None = None,
    validate_pairs: bool = True,
    sanitize_orphans: bool = True,
) -> None:
    """Write one rank's events. `slot_map` names the slots, or has an attribute for each.

    Events that lack their other half are warned of with `validate_pairs`, and are left out with
    `sanitize_orphans`.
    """
    import torch

    if trace_buffer.dtype is not torch.int64 or trace_buffer.numel() % 2:
        raise ValueError("trace_buffer is not pairs of int64")
    events = trace_buffer.cpu().contiguous()
    if gpu_freq_ghz is None:
        gpu_freq_ghz = get_cur_device_wall_clock_freq_mhz() / 1e3
    args = _abi.mori_trace_export_args(
        size=ctypes.sizeof(_abi.mori_trace_export_args),
        events=events.data_ptr(),
        count=events.numel() // 2,
        clock_hz=gpu_freq_ghz * 1e9,
        keep_unpaired=not sanitize_orphans,
    )
    if slot_map is not None:
        args.names, args.name_count = _names(slot_map), _SLOTS
    totals = _abi.mori_trace_totals(size=ctypes.sizeof(_abi.mori_trace_totals))
    check(lib.mori_trace_export(args, _path(filename), totals))
    if not totals.events and not totals.unpaired:
        warnings.warn("there are no events, so no file was written", stacklevel=2)
    elif totals.unpaired and validate_pairs:
        warnings.warn(f"{totals.unpaired} events lack their begin or their end", stacklevel=2)
