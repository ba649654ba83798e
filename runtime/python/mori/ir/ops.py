"""The bitcode's functions and values, as kernels/bitcode/table.h lists them."""

import re
from typing import TypedDict

from mori.ir.bitcode import _FOLDER

_LIST = (_FOLDER / "functions.txt").read_text()


class DeviceFunction(TypedDict):
    symbol: str
    args: list[str]
    ret: str
    pure: bool


MORI_DEVICE_FUNCTIONS: dict[str, DeviceFunction] = {
    name: {
        "symbol": f"mori_shmem_{name}",
        "args": re.findall(r"(\w+) \w+", parameters),
        "ret": result,
        "pure": name in ("my_pe", "n_pes", "ptr", "ptr_p2p"),
    }
    for result, name, parameters in re.findall(r"(\w+)\s+(\w+)\s*\(([^)]*)\)\s*;", _LIST)
}
# The values of an `op`, each of which is a name in mori.ir too.
OPS: dict[str, int] = {name: int(value) for name, value in re.findall(r"(\w+) = (\d+)", _LIST)}
SIGNAL_SET, SIGNAL_ADD = OPS["SIGNAL_SET"], OPS["SIGNAL_ADD"]
