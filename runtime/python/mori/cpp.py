"""Names that programs take from amd_mori's compiled module."""

import importlib
from typing import TYPE_CHECKING, Any

from mori._absent import missing
from mori.io import *  # noqa: F403
from mori.io import BackendType, MemoryLocationType, StatusCode
from mori.io._config import BackendConfig as BackendConfig
from mori.kernel_profiler import (
    get_cur_device_wall_clock_freq_mhz as get_cur_device_wall_clock_freq_mhz,
)
from mori.kernel_profiler import get_debug_time_buf as get_debug_time_buf
from mori.kernel_profiler import get_debug_time_offset as get_debug_time_offset
from mori.shmem import *  # noqa: F403

if TYPE_CHECKING:
    from mori.ops import EpDispatchCombineKernelType as EpDispatchCombineKernelType
    from mori.ops import EpDispatchCombineQuantType as EpDispatchCombineQuantType

for _kind in (BackendType, MemoryLocationType, StatusCode):
    globals().update(_kind.__members__)


def __getattr__(name: str) -> Any:
    # These need PyTorch.
    if name in ("EpDispatchCombineKernelType", "EpDispatchCombineQuantType"):
        return getattr(importlib.import_module("mori.ops"), name)
    if name == "EpDispatchCombineConfig":
        return importlib.import_module("mori.ops._config").CompiledConfig
    raise missing(__name__, name)
