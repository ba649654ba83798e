"""Finding the device bitcode, which is built with the package."""

import os
import re
from pathlib import Path

from mori._absent import why_absent
from mori.jit.config import detect_gpu_arch

_FOLDER = Path(__file__).with_name("lib")
_FILE = "libmori_shmem_device.bc"


def find_bitcode(cov: int | None = None, *, arch: str | None = None) -> str:
    """The bitcode's path, for this machine's GPU or for `arch`. MORI_SHMEM_BC overrides it.

    `cov` is AMD's code object version: 5, which Triton uses, or 6, which FlyDSL does.
    """
    if chosen := os.environ.get("MORI_SHMEM_BC"):
        if not os.path.isfile(chosen):
            raise FileNotFoundError(f"MORI_SHMEM_BC is {chosen!r}, which is not a file")
        return chosen
    arch = (arch or detect_gpu_arch()).split(":")[0]
    built = sorted(path.parent.name for path in _FOLDER.glob(f"*/{_FILE}"))
    fitting = [name for name in built if name == f"{arch}-v{cov or 5}"]
    if wanted := re.fullmatch(r"sm_(\d+)[a-z]?", arch):
        fitting = [name for name in built if name[:3] == "sm_" and int(name[3:]) <= int(wanted[1])]
    if not fitting and arch.startswith("gfx125"):
        raise FileNotFoundError(why_absent(f"the device bitcode for {arch}", "support for gfx1250"))
    if not fitting:
        asked = f"{arch} with cov={cov}" if cov else arch
        there = ", ".join(built) or "none, as it was built without clang 19 or later"
        raise FileNotFoundError(f"there is no device bitcode for {asked}; this build has {there}")
    return str(_FOLDER / fitting[0] / _FILE)


get_bitcode_path = find_bitcode
