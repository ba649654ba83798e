"""Triton compiles against the bitcode for GPUs that need not be here."""

import importlib.util
import os
import re

import mori.ir
import pytest
import triton
import triton_kernels as kernels
from mori.ir import MORI_DEVICE_FUNCTIONS, find_bitcode
from mori.ir.triton import get_extern_libs
from triton.backends.compiler import GPUTarget

TARGETS = {"gfx942": GPUTarget("hip", "gfx942", 64), "sm_90": GPUTarget("cuda", 90, 32)}
TYPES = dict(peer="i32", op="i32", signal="*i64", wide="*i64", narrow="*i32", word="*i64")


def build(kernel, arch, **types):
    sizes = {name: 256 for name in kernel.arg_names if name.isupper()}
    types = TYPES | types | dict.fromkeys(sizes, "constexpr")
    signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, sizes)
    built = triton.compile(source, TARGETS[arch], {"extern_libs": get_extern_libs(arch)})
    assert not re.search(r"declare .*@mori_shmem_", built.asm["llir"])
    assert b"mori_module_view" in built.kernel and built.kernel.startswith(b"\x7fELF")
    return built


@pytest.mark.parametrize("name", ["write_to_next", "all_reduce_by_loads", "all_reduce_by_puts"])
def test_kernels_link_for_gfx942(name):
    assembly = build(getattr(kernels, name), "gfx942").asm["amdgcn"]
    if name == "write_to_next":
        assert re.search(r"\.private_segment_fixed_size: 0\b", assembly)
    else:
        # The write-back before a flag, the deadline's clock, and the invalidate after a wait.
        for instruction in ("buffer_wbl2 sc0 sc1", "s_memrealtime", "buffer_inv sc0 sc1"):
            assert instruction in assembly


@pytest.mark.parametrize("arch", TARGETS)
def test_the_network_code_is_called_as_the_gpu_needs(arch):
    built = build(kernels.far_words, arch)
    code = built.asm["llir"]
    # The host must find the view, and the optimiser must not take it for a constant 0.
    assert re.search(r"^@mori_module_view = protected .*\(1\) externally_initialized", code, re.M)
    apart = re.findall(r"^define internal .* @\w+_across_nodes\(.* (#\d+)", code, re.M)
    assert len(apart) == 2
    for group in apart:
        assert re.search(rf"^attributes {group} = . convergent noinline norecurse", code, re.M)
    if arch == "gfx942":
        assembly = built.asm["amdgcn"]
        assert ".uses_dynamic_stack: false" in assembly and "\tflat_" not in assembly
        atomics = re.findall(r"\tglobal_atomic_.*", assembly)
        assert atomics and all(" sc1" in line for line in atomics)
    else:
        assembly = built.asm["ptx"]
        assert ".visible .global .align 8 .u64 mori_module_view" in assembly
        assert ".local" not in assembly
        ordered = re.findall(
            r"\b(?:atom|red|(?:ld|st)\.(?:acquire|release|relaxed))\.\S+", assembly
        )
        assert ordered and all(".sys.global." in name for name in ordered)


@pytest.mark.parametrize("arch", TARGETS if os.environ.get("MORI_TEST_FULL") else ["gfx942"])
def test_every_function_links(arch, tmp_path):
    lines = ["import triton", "from mori.ir import triton as shmem", "@triton.jit"]
    lines += ["def every(address, number):"]
    for name, row in MORI_DEVICE_FUNCTIONS.items():
        args = ["address" if kind == "uint64" else "4" for kind in row["args"]]
        lines.append(f"    number += shmem.{name}({', '.join(args)}).to(number.dtype)")
    lines.append("    shmem.int_p(address, number, 0, 0)")
    (tmp_path / "every.py").write_text("\n".join(lines) + "\n")
    spec = importlib.util.spec_from_file_location("every", tmp_path / "every.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    built = build(module.every, arch, address="u64", number="i32")
    # The network's code must be there once, and not in every call.
    assert len(built.asm["llir"].splitlines()) < 525 * len(MORI_DEVICE_FUNCTIONS)
    called = set(re.findall(r'symbol = "(\w+)"', built.asm["ttir"]))
    symbols = {row["symbol"] for row in MORI_DEVICE_FUNCTIONS.values()}
    assert symbols - called == {"mori_shmem_barrier_all_thread"}


def test_short_values_are_stored_whole():
    assembly = build(kernels.short_words, "gfx942", at="*u8").asm["amdgcn"]
    assert "global_store_byte" in assembly and "global_store_short" in assembly


def test_the_table():
    assert len(MORI_DEVICE_FUNCTIONS) == 98
    assert MORI_DEVICE_FUNCTIONS["my_pe"]["args"] == []
    assert MORI_DEVICE_FUNCTIONS["ptr_p2p"] == dict(
        symbol="mori_shmem_ptr_p2p", args=["uint64", "int32", "int32"], ret="uint64", pure=True
    )
    assert (
        MORI_DEVICE_FUNCTIONS["putmem_nbi_signal_block"]["args"] == ["uint64"] * 5 + ["int32"] * 3
    )
    assert (mori.ir.SIGNAL_SET, mori.ir.SIGNAL_ADD, mori.ir.AMO_COMPARE_SWAP) == (9, 10, 19)


def test_finding_it(monkeypatch):
    paths = {find_bitcode(cov, arch="gfx942:xnack-") for cov in (None, 5, 6)}
    assert len(paths) == 2 and all(open(path, "rb").read(2) == b"BC" for path in paths)
    for cov, arch in ((4, "gfx942"), (None, "gfx803"), (None, "sm_70"), (None, "cpu")):
        with pytest.raises(FileNotFoundError, match=f"for {arch}.*has .*gfx942-v5"):
            find_bitcode(cov, arch=arch)
    with pytest.raises(FileNotFoundError, match="lacks support for gfx1250"):
        find_bitcode(arch="gfx1250")
    monkeypatch.setenv("MORI_SHMEM_BC", __file__)
    assert find_bitcode() == __file__
    monkeypatch.setenv("MORI_SHMEM_BC", "/absent.bc")
    with pytest.raises(FileNotFoundError, match="MORI_SHMEM_BC"):
        find_bitcode()
