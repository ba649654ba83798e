"""What the hardware is. `root` is a folder with a copy of another machine's /sys."""

import ctypes
import os
from collections.abc import Callable
from dataclasses import dataclass

from mori._abi import MORI_NODE_NAME_SIZE
from mori._library import c_text, check, lib, text


@dataclass(frozen=True)
class BuildConfig:
    arch: str  # such as "gfx942" or "sm_90"; "cpu" if there is no GPU


def _ask(function: Callable[..., int], root: str | os.PathLike[str]) -> str:
    name = ctypes.create_string_buffer(MORI_NODE_NAME_SIZE)
    check(function(c_text("root", os.fspath(root)), name))
    return text(name.value)


def detect_build_config(*, root: str | os.PathLike[str] = "") -> BuildConfig:
    return BuildConfig(_ask(lib.mori_node_gpu_arch, root))


def detect_nic_type(*, root: str | os.PathLike[str] = "") -> str:
    """The kind of most fabric NICs: "ionic", "bnxt", "mlx5", "other" or "none"."""
    return _ask(lib.mori_node_nic_type, root)


def detect_gpu_arch(rocm_path: str = "/opt/rocm") -> str:
    """It asks the kernel's driver, and so needs nothing under `rocm_path`."""
    return detect_build_config().arch


def detect_wave_size() -> int:
    return 64 if detect_gpu_arch().startswith("gfx9") else 32


def is_profiler_enabled() -> bool:
    """The variable is a build option in amd_mori."""
    return os.environ.get("ENABLE_PROFILER", "").lower() in ("1", "on", "true", "yes")
