"""amd_mori 1.2.4's module paths and names, and what its absent parts say."""

import importlib.util
import inspect
import subprocess
import sys
from pathlib import Path

import mori
import pytest
import torch

PATHS = {
    "mori.cco.cco": "comm_create UniqueId",
    "mori.cco.communicator": "DevCommHandle communicator_of_window",
    "mori.cpp": "RDMA GPU SUCCESS PeerFailureEvent shmem_mype EpDispatchCombineKernelType",
    "mori.io.engine": "IOEngine IOEngineSession",
    "mori.ir.bitcode": "find_bitcode get_bitcode_path",
    "mori.ir.ops": "MORI_DEVICE_FUNCTIONS SIGNAL_SET SIGNAL_ADD",
    "mori.ir.triton.ops": "my_pe char_p",
    "mori.ir.triton.runtime": "get_extern_libs install_hook",
    "mori.jit": "precompile ensure_bitcode",
    "mori.shmem.api": "shmem_init_attr MORI_SHMEM_INIT_WITH_UNIQUEID",
    "mori.shmem.tensor_utils": "MoriShmemBuffer mori_shmem_create_tensor",
    "mori.tensor_utils": "from_gpu_ptr gpu_tensor_view",
}


def test_module_paths_and_keywords():
    for module, names in PATHS.items():
        exec(f"from {module} import {', '.join(names.split())}", {})
    assert {"io", "ir", "ops", "shmem"} <= set(dir(mori))
    inspect.signature(mori.shmem.shmem_ptr_p2p).bind(dest_ptr=0, my_pe=0, dest_pe=0)
    inspect.signature(mori.shmem.shmem_module_init).bind(hip_module=0)


@pytest.mark.parametrize(
    "module, name, words",
    [
        ("mori", "umbp", "UMBP"),
        ("mori", "ccl", "collectives"),
        ("mori", "jax", "JAX"),
        ("mori", "cli", "`mori` command"),
        ("mori.tensor_utils", "dtype_to_int", "a type's number"),
        ("mori.ir.triton", "cco", "CCO's device calls"),
        ("mori.io", "fabric_allocator", "FABRIC"),
        ("mori.cpp", "UMBPClient", "UMBP"),
    ],
)
def test_what_is_absent_says_so_and_probes_find_nothing(module, name, words):
    parent, said = importlib.import_module(module), f"{name} is absent: .*lacks.* {words}"
    assert not hasattr(parent, name)
    with pytest.raises(AttributeError, match=said):
        getattr(parent, name)
    with pytest.raises(ImportError, match=said):
        exec(f"from {module} import {name}", {})
    if hasattr(parent, "__path__"):
        assert importlib.util.find_spec(f"{module}.{name}") is None
        with pytest.raises(ModuleNotFoundError, match=said):
            exec(f"import {module}.{name}.anything", {})


def test_the_compiled_engines_methods_name_ours():
    engine = mori.cpp.IOEngine("raw", mori.cpp.IOEngineConfig("127.0.0.1"))
    for theirs, ours in ("BatchRead", "batch_read"), ("AllocateTransferUniqueId", "allocate_"):
        with pytest.raises(AttributeError, match=f"IOEngine.{theirs} is absent.* call {ours}"):
            getattr(engine, theirs)
    with pytest.raises(AttributeError, match="has no attribute 'raed'"):
        _ = engine.raed


def test_an_engine_names_an_argument_of_the_wrong_type():
    engine = mori.io.IOEngine("types", mori.io.IOEngineConfig("127.0.0.1"))
    engine.create_backend(mori.io.BackendType.XGMI)
    desc = engine.register_torch_tensor(torch.zeros(1))
    for call, said in (
        (lambda: engine.register_remote_engine(desc), "engine_desc is a MemoryDesc; .* EngineDesc"),
        (lambda: engine.write(desc, 0, desc.pack(), 0, 1, 0), "remote memory is a bytes.*unpack"),
        (lambda: engine.create_session(torch.zeros(1), desc), "local memory is a Tensor"),
        (lambda: engine.register_torch_tensor([0]), "tensor is a list"),
    ):
        with pytest.raises(TypeError, match=said):
            call()


def test_zeros_do_not_pass_for_a_gpus_ipc_handle():
    engine = mori.io.IOEngine("ipc", mori.io.IOEngineConfig("127.0.0.1"))
    desc = engine.register_torch_tensor(torch.zeros(1))
    assert desc.ipc_handle == bytes(64)
    desc._raw.device = 0
    with pytest.raises(AttributeError, match="ipc_handle of GPU memory is absent"):
        _ = desc.ipc_handle


def test_a_misspelt_name_is_not_called_absent():
    with pytest.raises(AttributeError, match="has no attribute 'opps'"):
        _ = mori.opps


def test_a_failed_start_on_gfx1250_names_it(monkeypatch):
    monkeypatch.setattr(mori._world, "detect_gpu_arch", lambda: "gfx1250")
    monkeypatch.setattr(torch.version, "hip", "7.2")
    with pytest.raises(mori.Error, match="lacks support for gfx1250"):
        mori.shmem.shmem_init_attr(1, 0, 1, mori.shmem.shmem_get_unique_id(), device="cuda:99")


def test_tensors_at_an_address():
    owner = torch.arange(
        6, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else None
    )
    seen = mori.tensor_utils.from_gpu_ptr(owner.data_ptr(), (2, 3), owner.dtype)
    shared = torch.from_dlpack(mori.tensor_utils.gpu_tensor_view(seen.data_ptr(), [6], owner.dtype))
    view = mori.tensor_utils.GpuTensorView(seen.data_ptr(), [6], dl_dtype=(4, 16), typestr="<u2")
    owner += 1
    assert torch.equal(torch.from_dlpack(view), owner)
    assert seen.tolist() == [[1, 2, 3], [4, 5, 6]] and torch.equal(shared, owner)
    with pytest.raises(NotImplementedError, match="JAX"):
        mori.tensor_utils.from_gpu_ptr(owner.data_ptr(), [6], owner.dtype, framework="jax")


def test_the_package_is_marked_as_typed():
    assert Path(mori.__file__).with_name("py.typed").exists()


def test_flydsl_is_needed_only_for_its_own_module():
    program = "import sys; sys.modules['flydsl'] = None; import mori.ir; import mori.ir.flydsl"
    said = subprocess.run([sys.executable, "-c", program], text=True, capture_output=True).stderr
    assert "ModuleNotFoundError: No module named 'flydsl" in said
