"""What amd_mori compiles at first use."""

from typing import NoReturn

from mori._absent import why_absent


def ensure_bitcode(*, cov: int = 5) -> str:
    from mori.ir.bitcode import find_bitcode

    return find_bitcode(cov=cov)


def compile_genco(*args: object, **options: object) -> NoReturn:
    raise NotImplementedError(why_absent("compile_genco()", "the compiler of HIP sources"))
