"""What the hardware is. Nothing is compiled at run time."""

from mori.jit import config
from mori.jit.core import compile_genco, ensure_bitcode

__all__ = ["compile_genco", "config", "ensure_bitcode", "precompile"]


def precompile() -> None:
    """Nothing to do: the kernels and the bitcode were compiled with the package."""
