"""Linking the bitcode into Triton's kernels, and binding them to the symmetric memory."""

import functools
import hashlib
from pathlib import Path

import triton

from mori import _world
from mori.ir.bitcode import find_bitcode

# Triton for AMD links a library only if its name is part of a symbol that the kernel lacks.
_LIBRARY = "mori_shmem"


def _loaded(module: int, *_: object) -> None:
    _world.adopt(module)


def _unloaded(module: int, *_: object) -> None:
    _world.modules.pop(module, None)


def install_hook() -> None:
    """Point each kernel that Triton loads from now on at the symmetric memory."""
    hooks = triton.knobs.runtime if hasattr(triton, "knobs") else None
    if hooks is None or not hasattr(hooks, "kernel_load_end_hook"):
        raise NotImplementedError(f"Triton is {triton.__version__}; this needs 3.5 or later")
    hooks.kernel_load_end_hook.add(_loaded)
    if hasattr(hooks, "kernel_unload_hook"):
        hooks.kernel_unload_hook.add(_unloaded)


@functools.cache
def _libraries(arch: str) -> dict[str, str]:
    path = find_bitcode(arch=arch)
    if arch.startswith("sm_"):
        return {_LIBRARY: path}
    # Triton for AMD keys its cache by names and paths, so a name must change with the contents.
    return {_LIBRARY: path, f"mori_{hashlib.sha256(Path(path).read_bytes()).hexdigest()}": path}


def get_extern_libs(arch: str | None = None) -> dict[str, str]:
    """A launch's `extern_libs`, for the current GPU or for `arch`. It installs the hook too."""
    install_hook()
    return dict(_libraries(arch or _current_arch()))


@functools.cache
def _current_arch() -> str:
    target = triton.runtime.driver.active.get_current_target()
    return f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)
