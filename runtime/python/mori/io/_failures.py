"""Failures of a peer, or of the way to it, apart from any transfer."""

import enum
import errno
from dataclasses import dataclass

from mori import _abi
from mori._library import text


class PeerFailureReason(enum.IntEnum):
    UNKNOWN = 0
    PEER_UNREACHABLE = 1
    LOCAL_QP_ERROR = 2
    LOCAL_PORT_DOWN = 3
    LOCAL_DEVICE_FATAL = 4
    LOCAL_CQ_ERROR = 5


@dataclass(frozen=True)
class PeerFailureEvent:
    """With a `device_name` it concerns that NIC alone, and transfers go on over the others."""

    remote_engine_key: str = ""  # empty for a local NIC's failure
    reason: PeerFailureReason = PeerFailureReason.UNKNOWN
    qp_num: int = 0  # always 0: the QPs between two NICs fail together
    port_num: int = 0
    device_name: str = ""
    detail: str = ""


_OF_A_NIC = {
    -errno.ENETDOWN: PeerFailureReason.LOCAL_PORT_DOWN,
    -errno.EADDRNOTAVAIL: PeerFailureReason.LOCAL_PORT_DOWN,
    -errno.ENODEV: PeerFailureReason.LOCAL_DEVICE_FATAL,
    -errno.EIO: PeerFailureReason.LOCAL_CQ_ERROR,
}


def event_of(failure: _abi.mori_io_failure) -> PeerFailureEvent:
    nic = text(failure.nic)
    if failure.kind == _abi.MORI_IO_NIC_DOWN:
        reason = _OF_A_NIC.get(failure.err, PeerFailureReason.UNKNOWN)
    elif not nic or failure.err == -errno.EHOSTUNREACH:
        reason = PeerFailureReason.PEER_UNREACHABLE
    else:
        reason = PeerFailureReason.LOCAL_QP_ERROR
    key, detail = text(failure.peer_key), text(failure.message)
    return PeerFailureEvent(key, reason, 0, failure.port, nic, detail)
