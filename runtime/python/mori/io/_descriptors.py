"""What the application carries between processes. Whoever has one may read and write the memory."""

import ctypes
import enum
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast

from mori import _abi
from mori._absent import why_absent
from mori._library import check, lib, text

_Self = TypeVar("_Self", bound="_Descriptor")
_Value = TypeVar("_Value")


class MemoryLocationType(enum.IntEnum):
    Unknown = 0
    CPU = 1
    GPU = 2


def _field(name: str, convert: Callable[[Any], _Value]) -> _Value:
    """A read-only property for a field of the C struct."""
    return cast(_Value, property(lambda self: convert(getattr(self._raw, name))))


class _Descriptor:
    _struct: ClassVar[type[ctypes.Structure]]

    def __init__(self) -> None:
        self._raw: Any = self._struct()

    def pack(self) -> bytes:
        packed = ctypes.create_string_buffer(_abi.MORI_IO_PACKED_SIZE)
        size = getattr(lib, f"{self._struct.__name__}_pack")(self._raw, packed)
        return packed.raw[:size]

    @classmethod
    def unpack(cls: type[_Self], packed: bytes) -> _Self:
        made, packed = cls(), bytes(memoryview(packed))
        check(getattr(lib, f"{cls._struct.__name__}_unpack")(packed, len(packed), made._raw))
        return made

    @classmethod
    def _struct_of(cls, name: str, given: object) -> Any:
        if not isinstance(given, cls):
            raise TypeError(
                f"{name} is a {type(given).__name__}; expected a {cls.__name__}, "
                f"which {cls.__name__}.unpack() makes from packed bytes"
            )
        return given._raw

    def __reduce__(self) -> tuple[Any, ...]:
        return self.unpack, (self.pack(),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.pack() == other.pack()

    def __hash__(self) -> int:
        return hash(self.pack())


class EngineDesc(_Descriptor):
    _struct = _abi.mori_io_engine_desc

    key = _field("key", text)
    node_id = _field("node_id", text)
    hostname = _field("hostname", text)
    host = _field("host", text)
    port = _field("port", int)
    pid = _field("pid", int)

    def __repr__(self) -> str:
        return f"EngineDesc(key={self.key!r}, host={self.host!r}, port={self.port})"


class MemoryDesc(_Descriptor):
    _struct = _abi.mori_io_memory_desc

    engine_key = _field("engine_key", text)
    id = _field("id", int)
    device_id = _field("device", int)
    device_bus_id = _field("bus_id", text)
    data = _field("address", int)
    size = _field("size", int)
    numa_node = _field("numa", int)

    @property
    def ipc_handle(self) -> bytes:
        """Zeros for host memory, as in amd_mori. For a GPU's they would pass for a handle."""
        if self.loc is MemoryLocationType.GPU:
            lack = "IPC handles in descriptors, since engines exchange them at their first transfer"
            raise AttributeError(why_absent("The ipc_handle of GPU memory", lack))
        return bytes(64)

    @property
    def loc(self) -> MemoryLocationType:
        on_host = self.device_id == _abi.MORI_IO_HOST
        return MemoryLocationType.CPU if on_host else MemoryLocationType.GPU

    def __repr__(self) -> str:
        return f"MemoryDesc(engine_key={self.engine_key!r}, id={self.id}, size={self.size})"
