"""The device bitcode, for any compiler that links LLVM bitcode, and the list of its functions."""

import importlib
from typing import Any

from mori._absent import missing
from mori.ir.bitcode import find_bitcode, get_bitcode_path
from mori.ir.ops import MORI_DEVICE_FUNCTIONS, OPS, SIGNAL_ADD, SIGNAL_SET, DeviceFunction

__all__ = [
    "MORI_DEVICE_FUNCTIONS",
    "OPS",
    "SIGNAL_ADD",
    "SIGNAL_SET",
    "DeviceFunction",
    "find_bitcode",
    "get_bitcode_path",
]


def __getattr__(name: str) -> Any:
    if name in OPS:
        return OPS[name]
    if name in ("flydsl", "triton"):
        return importlib.import_module(f"mori.ir.{name}")
    raise missing(__name__, name)
