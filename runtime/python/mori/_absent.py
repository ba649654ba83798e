"""The parts of amd_mori that this package lacks, so that asking for one says so.

A probe still finds nothing: hasattr() is False, and importlib.util.find_spec() gives None.
"""

import dis
import sys

_UMBP = "UMBP"
_JIT = "the compiler and loader of HIP sources"
_CCO_DEVICE = "CCO's device calls"
_FABRIC = "the UALink FABRIC backend"
_ABSENT = {
    "mori.allocator": "the backend for torch.distributed's symmetric memory",
    "mori.ccl": "the collectives library",
    "mori.cco.device": _CCO_DEVICE,
    "mori.cli": "a Python entry point, since its `mori` command is a program",
    "mori.ir.triton.cco": _CCO_DEVICE,
    "mori.ir.triton.get_cco_extern_libs": _CCO_DEVICE,
    "mori.jax": "support for JAX",
    "mori.ops.gemm_ar": "the fused GEMM and all-reduce",
    "mori.tensor_utils.dtype_to_int": "the compiled calls that take a type's number",
    "mori.tools": "the shell scripts, whose work its `mori` command does",
    "mori.umbp": _UMBP,
}
_ABSENT |= {f"mori.jit.{name}": _JIT for name in ("cache", "hip_driver", "v2")}
_ABSENT |= {
    f"mori.io.{name}": _FABRIC
    for name in (
        "fabric_alloc",
        "fabric_allocator",
        "fabric_free",
        "fabric_mem_pool",
        "fabric_torch_allocator",
        "make_fabric_mem_pool",
        "use_fabric_torch_allocator",
    )
}
_ABSENT |= {
    f"mori.ops.{name}": "the tables and tools that tune amd_mori's own kernels"
    for name in ("tuning_config", "utils", "dispatch_combine_v2.internode_tuning_configs")
}
_ABSENT |= {
    f"mori.ops.dispatch_combine_v2.{name}": "the parts of amd_mori's own EPv2 kernels"
    for name in ("ep_plans", "flydsl_compat", "flydsl_prims", "internode_regions", "symm_arena")
}
_ABSENT |= {f"mori.cpp.{name}": _FABRIC for name in ("fabric_alloc", "fabric_free")}


def why_absent(name: str, feature: str | None = None) -> str:
    return (
        f"{name} is absent: mori-runtime lacks {feature or _ABSENT[name]}. Only amd_mori has that, "
        "and the two packages cannot share an environment"
    )


def missing(module: str, name: str) -> Exception:
    """What a module's __getattr__() raises."""
    whole = f"{module}.{name}"
    feature = _UMBP if whole.startswith("mori.cpp.UMBP") else _ABSENT.get(whole)
    if feature is None:
        return AttributeError(f"module {module!r} has no attribute {name!r}")
    # `from module import name` would replace an AttributeError's message with its own.
    asker = sys._getframe(1).f_back
    if asker and asker.f_code.co_code[asker.f_lasti] == dis.opmap["IMPORT_FROM"]:
        return ImportError(why_absent(whole, feature), name=module)
    return AttributeError(why_absent(whole, feature))


class _Finder:
    """The last on sys.meta_path, so it is asked only for what no other has found."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in _ABSENT and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(why_absent(name), name=name)


sys.meta_path.append(_Finder)
