"""Symmetric memories: the process's main one, and what must end before each does."""

import errno
import itertools
import os
import struct
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_int, c_void_p, create_string_buffer, sizeof
from typing import Protocol

from mori import _abi, _environment
from mori._absent import why_absent
from mori._library import Error, check, error_of, lib, text
from mori.jit.config import detect_gpu_arch, is_profiler_enabled

_ID_BYTES = sizeof(_abi.mori_shmem_id)
_annex_numbers = itertools.count(1)


class Dependant(Protocol):
    pointer: int | None
    number: int  # later ones have higher numbers

    def release(self) -> None: ...


def _of_gfx1250(config: _abi.mori_shmem_config) -> str:
    """HIP says only that no image fits."""
    with suppress(Error):
        if config.device == _abi.MORI_DEVICE_HIP and detect_gpu_arch().startswith("gfx125"):
            return ". " + why_absent("A kernel for this GPU", "support for gfx1250")
    return ""


class World:
    def __init__(self, config: _abi.mori_shmem_config, members: object = None) -> None:
        _environment.warn_of_unused(_environment.UNUSED_BY_SHMEM)
        self.pointer = c_void_p()
        if result := lib.mori_shmem_init(config, self.pointer):
            raise error_of(result, text(lib.mori_last_error()) + _of_gfx1250(config))
        self.members, self.thread = members, threading.get_ident()
        self.rank: int = lib.mori_shmem_rank(self.pointer)
        self.ranks: int = lib.mori_shmem_ranks(self.pointer)
        self.kind: int = lib.mori_shmem_device(self.pointer)
        self.on_gpu = self.kind != _abi.MORI_DEVICE_CPU
        # As Tensor.get_device() gives it.
        self.index: int = lib.mori_shmem_device_index(self.pointer) if self.on_gpu else -1
        self.device = f"cuda:{self.index}" if self.on_gpu else "cpu"
        network = _abi.mori_shmem_network(size=sizeof(_abi.mori_shmem_network))
        check(lib.mori_shmem_get_network(self.pointer, network))
        self.ranks_per_node: int = network.ranks_per_node
        self.dependants: weakref.WeakSet[Dependant] = weakref.WeakSet()
        # Heaps of the same ranks, with one op each, by the number that ends their traces' names.
        self.annexes: dict[int, World] = {}
        # In a replacement, where the ops that it has yet to repeat lie.
        self.inherited: list[World] = []
        self.tracing = False
        self._config, self._trace = config, c_void_p()
        everyone.append(self)
        if is_profiler_enabled():
            self.set_tracing(True)

    def trace(self) -> c_void_p:
        if not self._trace:
            check(lib.mori_trace_open(self.pointer, None, self._trace))
        return self._trace

    def set_tracing(self, on: bool) -> None:
        check((lib.mori_trace_start if on else lib.mori_trace_stop)(self.trace()))
        self.tracing = on

    def bind(self, module: int) -> bool:
        """False if the module does not use the device bitcode."""
        neighbours = {each.thread for each in list(everyone) if each.index == self.index}
        if len(neighbours & _rank_threads) > 1:
            raise Error("ranks that are threads on one GPU would share a module, which serves one")
        result = lib.mori_shmem_bind_module(self.pointer, module)
        if result != -errno.ENOENT:
            check(result)
        return not result

    def _gather(self, mine: bytes) -> list[bytes]:
        size = len(mine)
        every = create_string_buffer(size * self.ranks)
        check(lib.mori_shmem_host_gather(self.pointer, mine, size, every))
        return [every.raw[at : at + size] for at in range(0, len(every), size)]

    def _new_id(self, mine: bytes = b"") -> tuple[_abi.mori_shmem_id, list[bytes]]:
        """Collective: an id from rank 0, and what each rank has said besides."""
        made = _abi.mori_shmem_id()
        failure = self.rank == 0 and lib.mori_shmem_create_id(made)
        why = text(lib.mori_last_error()) if failure else "see its log"
        gathered = self._gather(bytes(made) + bytes([bool(failure)]) + mine)
        if gathered[0][_ID_BYTES]:
            raise Error(f"rank 0 could not make an id: {why}")
        said = [each[_ID_BYTES + 1 :] for each in gathered]
        return _abi.mori_shmem_id.from_buffer_copy(gathered[0]), said

    def _open_annex(self, its_id: _abi.mori_shmem_id, heap_bytes: int, replace: bool) -> "World":
        config, number = _abi.mori_shmem_config.from_buffer_copy(self._config), next(_annex_numbers)
        config.id, config.heap_bytes, config.replacement = its_id, heap_bytes, replace
        with _trace_file_numbered(number):
            self.annexes[number] = made = World(config)
        if self.tracing:
            made.set_tracing(True)
        return made

    def annex(self, heap_bytes: int) -> "World":
        """Collective: another heap. Those whose ops every rank has let go of are freed first."""
        in_use = [any(op.pointer for op in each.dependants) for each in self.annexes.values()]
        its_id, said = self._new_id(bytes(in_use))
        for at, number in enumerate(list(self.annexes)):
            if not any(each[at] for each in said):
                self.annexes.pop(number).close()
        return self._open_annex(its_id, heap_bytes, False)

    def _from_a_survivor(self, numbers: list[int] | None) -> list[int]:
        """Collective: the numbers of the first rank that has any. A replacement gives None."""
        mine = b"" if numbers is None else struct.pack(f"{len(numbers)}q", *numbers)
        lengths = self._gather(struct.pack("q", -1 if numbers is None else len(mine)))
        sizes = [struct.unpack("q", each)[0] for each in lengths]
        first = next(rank for rank, size in enumerate(sizes) if size >= 0)
        if not sizes[first]:
            return []
        theirs = self._gather(mine if self.rank == first else bytes(sizes[first]))[first]
        return [number for (number,) in struct.iter_unpack("q", theirs)]

    def _replace_here(self, its_id: _abi.mori_shmem_id, ranks: Sequence[int], wait: float) -> None:
        listed, size = (c_int * len(ranks))(*ranks), sizeof(_abi.mori_shmem_replacement)
        replacement = _abi.mori_shmem_replacement(size, its_id, listed, len(ranks), 0, wait)
        check(lib.mori_shmem_replace(self.pointer, replacement))

    def replace(self, its_id: _abi.mori_shmem_id, ranks: Sequence[int], wait: float) -> None:
        """Collective with inherit(): take new processes into this heap, and into each annex."""
        self._replace_here(its_id, ranks, wait)
        heaps = [self, *self.annexes.values()]
        self._from_a_survivor([each._config.heap_bytes for each in heaps[1:]])
        ops = [(op.number, at) for at, it in enumerate(heaps) for op in it.dependants if op.pointer]
        self._from_a_survivor([at for _, at in sorted(ops)])
        for annex in heaps[1:]:
            annex._replace_here(self._new_id()[0], ranks, wait)

    def inherit(self) -> None:
        """In a replacement: join the annexes, and learn which heap each of the job's ops is in."""
        sizes, places = self._from_a_survivor(None), self._from_a_survivor(None)
        heaps = [self, *(self._open_annex(self._new_id()[0], size, True) for size in sizes)]
        self.inherited = [heaps[at] for at in places]

    def close(self) -> None:
        """Collective."""
        while self.annexes:
            self.annexes.popitem()[1].close()
        if not self.pointer:
            return
        for dependant in list(self.dependants):
            dependant.release()
        pointer, self.pointer = self.pointer, c_void_p()
        everyone.remove(self)
        if tensors := sys.modules.get("mori._tensors"):
            tensors.empty_the_orphans()
        lib.mori_shmem_finalize(pointer)
        lib.mori_trace_close(self._trace)


@contextmanager
def _trace_file_numbered(number: int) -> Iterator[None]:
    """Each symmetric memory writes the file as it ends, and would replace the others'.

    Of ranks that are threads, the first sets the variable and the last restores it.
    """
    with _lock:
        path = _trace_files[0] if _trace_files else os.environ.get("MORI_TRACE_FILE", "")
        if path and not _trace_files:
            os.environ["MORI_TRACE_FILE"] = f"{path}.{number}"
        _trace_files.append(path)
    try:
        yield
    finally:
        with _lock:
            _trace_files.pop()
            if path and not _trace_files:
                os.environ["MORI_TRACE_FILE"] = path


class _ThreadsRank(threading.local):
    world: World | None = None


_lock = threading.Lock()
_trace_files: list[str] = []
everyone: list[World] = []
# The process's main symmetric memory. If ranks are threads, each has its own instead.
running: World | None = None
_this_thread = _ThreadsRank()
# The threads that are in start(), and all that are ranks or about to be.
_starting: set[int] = set()
_rank_threads: set[int] = set()
# Triton's loaded modules and who loaded them. Each is bound to every main memory that comes.
modules: dict[int, int] = {}


def main() -> World | None:
    return running or _this_thread.world


def current() -> World:
    world = running or _this_thread.world
    if world is None and _rank_threads:
        raise Error("the ranks of this process are threads, and the calling thread is none of them")
    if world is None:
        raise Error("symmetric memory is not running; call shmem_torch_process_group_init() first")
    return world


def _is_mine(thread: int) -> bool:
    return _this_thread.world is None or thread == threading.get_ident()


def own_worlds() -> list[World]:
    return [world for world in list(everyone) if _is_mine(world.thread)]


def _own_modules() -> list[int]:
    return [module for module, thread in list(modules.items()) if _is_mine(thread)]


def _join(config: _abi.mori_shmem_config, members: object) -> World:
    world = World(config, members)
    if config.replacement:
        try:
            world.inherit()
        except Error:
            world.close()
            raise
    return world


def start(config: _abi.mori_shmem_config, members: object) -> None:
    """Starting is collective, so threads that are ranks of one job are in here together."""
    global running
    me, world = threading.get_ident(), None
    with _lock:
        if running is not None:
            raise Error("another thread has started symmetric memory; call shmem_finalize() first")
        _starting.add(me)
        if len(_starting) > 1 or _rank_threads:
            _rank_threads.update(_starting)
    try:
        world = _join(config, members)
    finally:
        with _lock:
            _starting.remove(me)
            if world is None:
                _rank_threads.discard(me)
            elif me in _rank_threads:
                _this_thread.world = world
            else:
                running = world
    for module in _own_modules():
        adopt(module)


def adopt(module: int) -> None:
    modules[module] = threading.get_ident()
    world = main()
    if world is not None and world.on_gpu and not world.bind(module):
        del modules[module]


def stop() -> None:
    global running
    world = main()
    if world is None:
        return
    for module in _own_modules() if world.on_gpu else ():
        lib.mori_shmem_unbind_module(world.pointer, module)
    with _lock:
        running = _this_thread.world = None
        _rank_threads.discard(threading.get_ident())
    world.close()


def _disown() -> None:
    """A forked child shares the heaps and the sockets, and a call would pass for its parent's."""
    global running, _lock
    running = _this_thread.world = None
    _lock = threading.Lock()
    _starting.clear()
    _rank_threads.clear()
    while everyone:
        world = everyone.pop()
        world.pointer = c_void_p()
        for dependant in world.dependants:
            dependant.pointer = None


os.register_at_fork(after_in_child=_disown)
