"""An engine's and its backends' configs, and what they are in libmori's terms."""

import enum
import os
from dataclasses import dataclass, fields

from mori import _abi
from mori._library import has_no_effect, integer, lib, one_of, warn_once


class BackendType(enum.IntEnum):
    Unknown = 0
    XGMI = 1
    RDMA = 2
    TCP = 3
    FABRIC = 4


class PollCqMode(enum.IntEnum):
    POLLING = 0
    EVENT = 1


# With slots, setting an option that does not exist raises.
@dataclass(slots=True)
class IOEngineConfig:
    host: str = ""
    port: int = 0


@dataclass(slots=True)
class RdmaBackendConfig:
    """0 and -1 leave a number to libmori."""

    qp_per_transfer: int = 0
    post_batch_size: int = -1
    num_worker_threads: int = -1
    poll_cq_mode: PollCqMode = PollCqMode.POLLING
    enable_notification: bool = True
    notif_per_qp: int = 1024
    enable_transfer_chunking: bool = False
    chunk_bytes: int = 65536
    max_chunks_per_transfer: int = 64
    num_nics_per_transfer: int = 0
    max_send_wr: int = 0
    max_cqe_num: int = 0
    max_msg_sge: int = 0


@dataclass(slots=True)
class XgmiBackendConfig:
    num_streams: int = 64
    num_events: int = 64


@dataclass(slots=True)
class TcpBackendConfig:
    enable_notification: bool = True


@dataclass(slots=True)
class FabricBackendConfig:
    """For a backend that is absent, which create_backend() says."""

    num_streams: int = 64
    num_events: int = 64


BackendConfig = RdmaBackendConfig | XgmiBackendConfig | TcpBackendConfig | FabricBackendConfig

_BACKENDS: dict[BackendType, tuple[int, type[BackendConfig]]] = {
    BackendType.XGMI: (_abi.MORI_IO_LOCAL, XgmiBackendConfig),
    BackendType.RDMA: (_abi.MORI_IO_RDMA, RdmaBackendConfig),
    BackendType.TCP: (_abi.MORI_IO_TCP, TcpBackendConfig),
}
_NOT_NEEDED = {
    "num_worker_threads": "one thread drives every NIC",
    "notif_per_qp": "notifications take no room in a queue",
    "max_chunks_per_transfer": "chunk_bytes alone decides",
    "max_cqe_num": "completion queues are sized to fit",
    "num_streams": "libmori chooses its own streams",
    "num_events": "libmori makes events as it needs them",
}
_LEVELS = {
    "trace": _abi.MORI_LOG_TRACE,
    "debug": _abi.MORI_LOG_DEBUG,
    "info": _abi.MORI_LOG_INFO,
    "warn": _abi.MORI_LOG_WARN,
    "warning": _abi.MORI_LOG_WARN,
    "error": _abi.MORI_LOG_ERROR,
    "critical": _abi.MORI_LOG_OFF,
}


def backend_of(kind: BackendType) -> tuple[int, type[BackendConfig]]:
    """libmori's bit for it, and the type of its config."""
    if BackendType(kind) not in _BACKENDS:
        raise NotImplementedError(f"the {BackendType(kind).name} backend is not supported")
    bit, config_type = _BACKENDS[kind]
    if kind == BackendType.RDMA:
        transport = os.environ.get("MORI_IO_TRANSPORT") or "rdma"
        bit = one_of("MORI_IO_TRANSPORT", transport, {"rdma": bit, "tcp": _abi.MORI_IO_TCP})
        if bit == _abi.MORI_IO_TCP:
            warn_once("MORI_IO_TRANSPORT is tcp, so the RDMA backend uses no RDMA")
    return bit, config_type


def tuning_of(config: BackendConfig) -> _abi.mori_io_tuning | None:
    for field in fields(config):
        value = getattr(config, field.name)
        one_worker = (field.name, value) == ("num_worker_threads", 1)
        if field.name in _NOT_NEEDED and value != field.default and not one_worker:
            has_no_effect(field.name, _NOT_NEEDED[field.name])
    if not isinstance(config, RdmaBackendConfig):
        return None

    def number(name: str) -> int:
        return max(integer(name, getattr(config, name), -1), 0)

    return _abi.mori_io_tuning(
        queues=number("qp_per_transfer"),
        nics=number("num_nics_per_transfer"),
        post_batch=number("post_batch_size"),
        gather=number("max_msg_sge"),
        chunk_bytes=number("chunk_bytes") if config.enable_transfer_chunking else 0,
        queue_depth=number("max_send_wr"),
        never_spin=PollCqMode(config.poll_cq_mode),
    )


def set_log_level(level: str) -> None:
    if level.lower() not in _LEVELS:
        raise ValueError(f"the level is {level!r}; expected one of {list(_LEVELS)}")
    lib.mori_log_set_level(_LEVELS[level.lower()])
