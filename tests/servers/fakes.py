"""Stand-ins for a GPU and for AITER's quantisers. docs/servers.md lists every fake."""

import contextlib
import enum
import importlib.machinery
import sys
import types

import mori.deep_ep
import torch
from formats import E4M3, E8M0, FP4, quantise


class Idle:
    """A stream or an event. On the CPU, every call is done when it returns."""

    def __init__(self, *_, **__):
        pass

    record = wait = wait_event = wait_stream = synchronize = __init__


def pose_as_a_gpu():
    stream = Idle()
    properties = types.SimpleNamespace(gcnArchName="gfx950", multi_processor_count=256)
    torch.cuda.Stream = torch.cuda.Event = torch.Event = Idle
    torch.cuda.current_stream = lambda *_: stream
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.get_device_properties = lambda *_, **__: properties
    torch.cuda.is_current_stream_capturing = torch.cpu.is_current_stream_capturing = lambda: False
    torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda *_: None
    torch.Tensor.record_stream = lambda *_: None


class CudaMeansCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        if kwargs and kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return function(*args, **kwargs or {})


QuantType = enum.Enum("QuantType", "per_Tensor per_Token per_1x32 per_1x128")


def get_hip_quant(kind):
    def quant(x, scale=None, quant_dtype=FP4, shuffle=False, scale_type=None):
        if kind is QuantType.per_Tensor:
            return (x.float() / scale).to(quant_dtype), scale
        if kind is QuantType.per_1x32:
            return quantise(x, quant_dtype, 32, "e8m0")
        return quantise(x, quant_dtype, x.shape[1] if kind is QuantType.per_Token else 128, "f32")

    return quant


def install_aiter():
    aiter = sys.modules["aiter"] = types.ModuleType("aiter")
    aiter.__spec__ = importlib.machinery.ModuleSpec("aiter", None)
    aiter.QuantType, aiter.get_hip_quant = QuantType, get_hip_quant
    aiter.dtypes = types.SimpleNamespace(fp8=E4M3, fp8_e8m0=E8M0)


def check_alias():
    """`run` has taken the documented step."""
    import deep_ep

    assert deep_ep is mori.deep_ep, deep_ep.__file__
