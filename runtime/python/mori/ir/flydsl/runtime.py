"""What FlyDSL links into a kernel, and what it calls once it has loaded one."""

import re

from flydsl.compiler.backends import get_backend

from mori._library import Error
from mori.ir.bitcode import find_bitcode
from mori.shmem import shmem_module_init

__all__ = ["get_bitcode_path", "install_hook", "install_jit_hook", "shmem_module_init"]


def get_bitcode_path() -> str:
    """The bitcode for FlyDSL's target, and for the code object version that it emits."""
    backend = get_backend()
    passes = ",".join(backend.pipeline_fragments(compile_hints={}))
    version = re.search(r"rocdl-attach-target\{[^}]*\babi=(\d)00\b", passes)
    if not version:
        raise Error("FlyDSL's pipeline does not say which code object version it emits")
    return find_bitcode(cov=int(version[1]), arch=backend.target.arch)


def install_hook() -> None:
    """Nothing to do: each call in a kernel tells FlyDSL to bind the module."""


install_jit_hook = install_hook
