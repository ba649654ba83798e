"""How a transfer stands. Every wait releases the GIL."""

import enum
import errno
import threading
import time
from collections.abc import Iterable
from ctypes import c_void_p
from typing import Protocol

from mori._library import Error, integer, lib, text


class StatusCode(enum.IntEnum):
    SUCCESS = 0
    INIT = 1
    IN_PROGRESS = 2
    ERR_INVALID_ARGS = 11
    ERR_NOT_FOUND = 12
    ERR_RDMA_OP = 13
    ERR_BAD_STATE = 14
    ERR_GPU_OP = 15


_CODES = {
    0: StatusCode.SUCCESS,
    -errno.EINPROGRESS: StatusCode.IN_PROGRESS,
    -errno.EINVAL: StatusCode.ERR_INVALID_ARGS,
    -errno.ERANGE: StatusCode.ERR_INVALID_ARGS,
    -errno.ENOENT: StatusCode.ERR_NOT_FOUND,
    -errno.EOPNOTSUPP: StatusCode.ERR_BAD_STATE,
    -errno.ESTALE: StatusCode.ERR_BAD_STATE,
    -errno.ECANCELED: StatusCode.ERR_BAD_STATE,
}
_IN_PROGRESS = StatusCode.IN_PROGRESS
_LAST_THAT_IS_NO_FAILURE = 10
# How long a caller that waits in steps may take between two of them.
_BETWEEN_WAITS_MS = 2000
# For the statuses that the application makes and ends by itself.
_updated = threading.Condition()


def code_of(result: int) -> StatusCode:
    return _CODES.get(result, StatusCode.ERR_RDMA_OP)


def _milliseconds(timeout_ms: int) -> int:
    return min(max(integer("timeout_ms", timeout_ms, -(2**63), 2**63), -1), 2**31 - 1)


def _expect_another_wait(statuses: Iterable[c_void_p], timeout_ms: int) -> None:
    """vLLM and SGLang wait in short steps, and it is their deadline that should end a transfer."""
    for status in statuses:
        lib.mori_io_status_extend(status, _milliseconds(timeout_ms + _BETWEEN_WAITS_MS))


class Owner(Protocol):
    pointer: int | None

    def _live(self) -> int: ...


class TransferStatus:
    __slots__ = ("_code", "_engine", "_message", "_pointer")

    def __init__(self, code: StatusCode = StatusCode.INIT, message: str = "") -> None:
        self._code, self._message = code, message
        self._pointer = c_void_p()
        self._engine: Owner | None = None

    def _live(self) -> c_void_p:
        if self._engine is not None:
            self._engine._live()
        return self._pointer

    def _wait(self, timeout_ms: int) -> StatusCode:
        if self._code is not _IN_PROGRESS:
            return self._code
        if self._engine is None:
            with _updated:
                seconds = None if timeout_ms < 0 else timeout_ms / 1000
                _updated.wait_for(lambda: self._code is not _IN_PROGRESS, seconds)
            return self._code
        code = code_of(lib.mori_io_status_wait(self._live(), timeout_ms))
        # Another thread may have seen the end since, and that must stand.
        if code is not _IN_PROGRESS:
            self._code = code
        elif timeout_ms > 0:
            _expect_another_wait([self._pointer], timeout_ms)
        return code

    def Code(self) -> StatusCode:
        return self._wait(0)

    def Message(self) -> str:
        if self._pointer and not self._message and self.Failed():
            return text(lib.mori_io_status_message(self._live()))
        return self._message or self.Fallback()

    def Fallback(self) -> str:
        """Why a transfer that has ended took a slower path, or "". A success's message too."""
        return text(lib.mori_io_status_fallback(self._live())) if self._pointer else ""

    def SetMessage(self, message: str) -> None:
        self._message = message

    def SetCode(self, code: StatusCode) -> None:
        """Not for a transfer in flight, whose bytes would go on landing after its end."""
        code = StatusCode(code)
        if self._engine is not None and self.InProgress():
            raise Error("the transfer is in flight, and only its engine can end it")
        with _updated:
            self._code = code
            _updated.notify_all()

    def Update(self, code: StatusCode, message: str) -> None:
        """Set both, unless it has failed already."""
        with _updated:
            if not self.Failed():
                self.SetCode(code)
                self._message = message

    def Init(self) -> bool:
        return self._code is StatusCode.INIT

    def InProgress(self) -> bool:
        return self._wait(0) is _IN_PROGRESS

    def Succeeded(self) -> bool:
        return self._wait(0) is StatusCode.SUCCESS

    def Failed(self) -> bool:
        return self._wait(0) > _LAST_THAT_IS_NO_FAILURE

    def Wait(self) -> None:
        self._wait(-1)

    def WaitFor(self, timeout_ms: int = -1) -> StatusCode:
        """0 looks once, and less waits to the end. Running out of time gives IN_PROGRESS."""
        return self._wait(_milliseconds(timeout_ms))

    def __repr__(self) -> str:
        return f"TransferStatus({self.Code().name}, {self.Message()!r})"

    def __del__(self) -> None:
        # The collector may have ended the engine first, and that released its statuses.
        if self._engine is not None and self._engine.pointer:
            lib.mori_io_status_release(self._pointer)


def wait_all(statuses: Iterable[TransferStatus], timeout_ms: int = -1) -> StatusCode:
    """SUCCESS if all have succeeded; a failure outranks IN_PROGRESS."""
    timeout_ms, held = _milliseconds(timeout_ms), list(statuses)
    deadline = time.monotonic() + timeout_ms / 1000
    # Even after a failure: the caller may reuse the others' memory next.
    running = [each._live() for each in held if each._engine and each._code is _IN_PROGRESS]
    pointers = (c_void_p * len(running))(*running)
    codes = [code_of(lib.mori_io_status_wait_all(pointers, len(running), timeout_ms))]
    if codes[0] is _IN_PROGRESS and timeout_ms > 0:
        _expect_another_wait(running, timeout_ms)
    for status in held:
        if status._engine is None:
            left = max(round((deadline - time.monotonic()) * 1000), 0)
            codes.append(status._wait(-1 if timeout_ms < 0 else left))
        elif status._code is not _IN_PROGRESS:
            codes.append(status._code)
    return max(codes)
