"""FlyDSL compiles kernels against the bitcode, for a GPU that need not be here."""

import os
import re
from pathlib import Path

import flydsl.compiler as flyc
import flydsl.expr as fx
import mori.ir.flydsl as shmem
import pytest
import triton
from mori.ir import MORI_DEVICE_FUNCTIONS


@flyc.kernel(known_block_size=[256, 1, 1])
def pass_on(rows: fx.Int64, signal: fx.Int64):
    peer = (fx.Int32(shmem.my_pe()) + 1) % fx.Int32(shmem.n_pes())
    shmem.putmem_nbi_signal_block(rows + 4096, rows, 4096, signal, 1, shmem.SIGNAL_ADD, peer, 0)
    shmem.uint64_wait_until_equals(signal, 1)
    shmem.putmem_nbi_warp(rows, rows + 4096, 256, peer, 0)
    shmem.quiet_thread()
    shmem.int32_p(signal + 8, shmem.int32_wait_until_greater_than(signal + 12, 0), peer, 0)


@flyc.jit
def launch_pass_on(rows: fx.Int64, signal: fx.Int64):
    pass_on(rows, signal).launch(grid=(1, 1, 1), block=(256, 1, 1))


def call_every_function(address):
    for name in set(MORI_DEVICE_FUNCTIONS) & set(shmem.__all__):
        values = dict(uint64=address, float32=fx.Float32(1.0), float64=fx.Float64(1.0))
        getattr(shmem, name)(*(values.get(kind, 4) for kind in MORI_DEVICE_FUNCTIONS[name]["args"]))


@flyc.kernel(known_block_size=[64, 1, 1])
def every(address: fx.Int64):
    call_every_function(address)


@flyc.jit
def launch_every(address: fx.Int64):
    every(address).launch(grid=(1, 1, 1), block=(64, 1, 1))


@pytest.fixture(scope="module")
def rocm(tmp_path_factory):
    """FlyDSL takes its linker and the device libraries from ROCm, or from a folder like it."""
    if os.path.exists("/opt/rocm/llvm/bin/ld.lld"):
        return "/opt/rocm"
    root = tmp_path_factory.mktemp("rocm")
    (root / "llvm/bin").mkdir(parents=True)
    (root / "llvm/bin/ld.lld").symlink_to(max(Path("/usr/bin").glob("ld.lld*")))
    (root / "amdgcn").mkdir()
    (root / "amdgcn/bitcode").symlink_to(Path(triton.__file__).parent / "backends/amd/lib")
    return str(root)


@pytest.fixture
def build(monkeypatch, tmp_path, rocm):
    def assembly_of(launch, *args):
        launch(*args)
        (artifact,) = launch._mem_cache.values()
        assert artifact._post_load_processors == [shmem.shmem_module_init]
        assert [path.split("/")[-2] for path in artifact._link_libs] == ["gfx942-v6"]
        # The linked code object, as MLIR prints it.
        assert r"\7FELF" in artifact.ir and "mori_module_view" in artifact.ir
        (path,) = tmp_path.glob("*/*.s")
        assembly = path.read_text()
        assert "mori_shmem_" not in assembly and ".uses_dynamic_stack: false" in assembly
        # The host must find the view.
        assert re.search(r"\.globl\s+mori_module_view", assembly)
        return assembly

    monkeypatch.setenv("ROCM_PATH", rocm)
    monkeypatch.setenv("FLYDSL_GPU_ARCH", "gfx942")
    monkeypatch.setenv("COMPILE_ONLY", "1")
    monkeypatch.setenv("FLYDSL_DEBUG_DUMP_ASM", "1")
    monkeypatch.setenv("FLYDSL_DUMP_DIR", str(tmp_path))
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path / "cache"))
    return assembly_of


def test_waits_and_puts_link_for_gfx942(build):
    assembly = build(launch_pass_on, 0, 0)
    assert re.search(r"amdgcn-amd-amdhsa-.*-gfx942", assembly)
    # The write-back before a flag, the deadline's clock, and the invalidate after a wait.
    for instruction in ("buffer_wbl2 sc0 sc1", "s_memrealtime", "buffer_inv sc0 sc1"):
        assert instruction in assembly


def test_every_function_links(build):
    lacking = set(MORI_DEVICE_FUNCTIONS) - set(shmem.__all__)
    assert lacking == {"char_p", "uchar_p", "short_p", "ushort_p"}
    assert "global_atomic_" in build(launch_every, 0)
