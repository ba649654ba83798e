"""One-sided reads and writes between the memory of two processes."""

from typing import TYPE_CHECKING

from mori._absent import missing
from mori.io._config import (
    BackendType,
    FabricBackendConfig,
    IOEngineConfig,
    PollCqMode,
    RdmaBackendConfig,
    TcpBackendConfig,
    XgmiBackendConfig,
    set_log_level,
)
from mori.io._descriptors import EngineDesc, MemoryDesc, MemoryLocationType
from mori.io._failures import PeerFailureEvent, PeerFailureReason
from mori.io._status import StatusCode, TransferStatus, wait_all
from mori.io.engine import IOEngine, IOEngineSession

__all__ = [
    "BackendType",
    "EngineDesc",
    "FabricBackendConfig",
    "IOEngine",
    "IOEngineConfig",
    "IOEngineSession",
    "MemoryDesc",
    "MemoryLocationType",
    "PeerFailureEvent",
    "PeerFailureReason",
    "PollCqMode",
    "RdmaBackendConfig",
    "StatusCode",
    "TcpBackendConfig",
    "TransferStatus",
    "XgmiBackendConfig",
    "set_log_level",
    "wait_all",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        raise missing(__name__, name)
