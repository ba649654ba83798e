"""Loading libmori, and turning its errors into exceptions. Every call releases the GIL."""

import ctypes
import errno
import functools
import logging
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from mori._abi import FUNCTIONS

_Value = TypeVar("_Value")

lib: Any = ctypes.CDLL(str(Path(__file__).with_name("libmori.so")))
for _name, (_result, *_parameters) in FUNCTIONS.items():
    getattr(lib, _name).restype = _result
    getattr(lib, _name).argtypes = _parameters


class Error(RuntimeError):
    """A call into libmori failed."""

    errno = 0


class ArgumentError(Error, ValueError):
    """libmori refused an argument."""


class DeadlineError(Error):
    """A peer did not answer in time."""


_KINDS = {errno.EINVAL: ArgumentError, errno.ERANGE: ArgumentError, errno.ETIMEDOUT: DeadlineError}


def text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def error_of(result: int, message: str) -> Error:
    error = _KINDS.get(-result, Error)(message)
    error.errno = -result
    return error


def check(result: int) -> None:
    if result:
        # A variable here would make a cycle with the traceback, and keep the callers' ops until a
        # collection, which comes at another time on each rank.
        raise error_of(result, text(lib.mori_last_error()))


def integer(name: str, value: int, least: int = 0, most: int = 2**31 - 1) -> int:
    """`value`, if C can hold it: ctypes would cut it short without a word."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer") from None
    if not least <= number <= most:
        raise ValueError(f"{name} is {number}; expected {least} to {most}")
    return number


def unsigned(name: str, value: int) -> int:
    return integer(name, value, 0, 2**64 - 1)


def one_of(name: str, value: object, choices: Mapping[str, _Value]) -> _Value:
    word = str(value).strip().lower()
    if word not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {list(choices)}")
    return choices[word]


def c_text(name: str, value: str) -> bytes:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError(f"{name} is {value!r}; expected a string with no NUL")
    return value.encode()


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger("mori").warning("mori: %s", message)


def has_no_effect(option: str, why: str) -> None:
    """Warn once that a tuning option, on which no result depends, tunes nothing here."""
    warn_once(f"{option} has no effect: {why}")
