"""What programs import of mori.ops, and what needs no job."""

import importlib
import inspect
import pkgutil
import typing
from pathlib import Path

import mori
import pytest
import torch

V2 = "mori.ops.dispatch_combine_v2"
PATHS = {
    "mori.cpp": "EpDispatchCombineConfig EpDispatchCombineQuantType",
    "mori.ops.dispatch_combine": "EpDispatchCombineOp EpDispatchRoutingHandle warmup_jit_kernels",
    "mori.ops.local_expert_count": "launch_local_expert_count",
    f"{V2}.dispatch_combine_op": "EpDispatchCombineConfig EpDispatchCombineOp",
    f"{V2}.flydsl_backend": "EpDispatchCombineOpFlyDSL",
    f"{V2}.hip_backend": "EpDispatchCombineOpHip",
    f"{V2}.hip_tuning_configs": "lookup",
}


def test_module_paths():
    assert mori.ops.dispatch_combine_v2.EpDispatchRoutingHandle
    for module, names in PATHS.items():
        exec(f"from {module} import {', '.join(names.split())}", {})
    with pytest.raises(ImportError, match="ep_plans is absent"):
        importlib.import_module(f"{V2}.ep_plans")


def test_an_older_pytorch_is_named(monkeypatch):
    ops = mori.ops
    monkeypatch.setattr(torch, "__version__", "2.4.1+rocm6.1")
    with pytest.raises(ImportError, match="needs PyTorch 2.5 or later, and this is 2.4.1"):
        importlib.reload(ops)


def test_the_package_ships_its_types():
    assert Path(mori.__file__).with_name("py.typed").exists()
    found = pkgutil.walk_packages(mori.ops.__path__, "mori.ops.")
    modules = [importlib.import_module(each.name) for each in found]
    members = [each for module in modules for each in vars(module).values()]
    members += [each for kind in members if inspect.isclass(kind) for each in vars(kind).values()]
    ours = {f for f in members if inspect.isfunction(f) and "/mori/" in f.__code__.co_filename}
    assert len(ours) > 100
    for function in ours:
        wanted = {*inspect.signature(function).parameters, "return"} - {"self", "cls"}
        assert wanted <= set(typing.get_type_hints(function)), function


def test_experts_are_counted_without_symmetric_memory():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = mori.cpp.EpDispatchCombineConfig(
        rank=1, num_experts_per_rank=3, num_experts_per_token=2
    )
    ids = torch.tensor([[3, 3], [5, -1], [2, 6], [4, 4]], dtype=torch.int32, device=device)
    rows, counts = ids.new_tensor([3]), ids.new_full((3,), 9)
    addresses = (ids.data_ptr(), rows.data_ptr(), counts.data_ptr())
    mori.ops.launch_local_expert_count(config, *addresses, block_num=1, warp_per_block=1)
    assert counts.tolist() == [2, 0, 1]
    with pytest.raises(RuntimeError, match="block_num is 0"):
        mori.ops.launch_local_expert_count(config, *addresses)
