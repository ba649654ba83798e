"""An op's config, and what it is in libmori's terms."""

import ctypes
import enum
import os
from dataclasses import KW_ONLY, dataclass

import torch

from mori import _abi
from mori._deadline import USUAL_SECONDS
from mori._library import has_no_effect, integer, one_of
from mori._world import World
from mori.ops._quant import Quant, quant_of


class EpDispatchCombineKernelType(enum.IntEnum):
    IntraNode = 0
    InterNode = 1
    InterNodeV1 = 2
    InterNodeV1LL = 3
    AsyncLL = 4
    IntraNodeLL = 5


class EpDispatchCombineQuantType(enum.IntEnum):
    None_ = _abi.MORI_EP_WIRE_PLAIN
    Fp8DirectCast = _abi.MORI_EP_WIRE_FP8_DIRECT
    Fp8BlockwiseQuant = _abi.MORI_EP_WIRE_FP8_BLOCKWISE
    Fp4BlockwiseQuant = _abi.MORI_EP_WIRE_FP4_BLOCKWISE


@dataclass
class EpDispatchCombineConfig:
    data_type: torch.dtype  # each call takes its type from its input
    rank: int
    world_size: int
    hidden_dim: int
    scale_dim: int
    scale_type_size: int
    max_token_type_size: int
    max_num_inp_token_per_rank: int
    num_experts_per_rank: int
    num_experts_per_token: int
    warp_num_per_block: int = 8
    block_num: int = 80
    max_total_recv_tokens: int = 0
    use_external_inp_buf: bool = True
    kernel_type: EpDispatchCombineKernelType = EpDispatchCombineKernelType.IntraNode
    gpu_per_node: int = 8
    rdma_block_num: int = 0
    num_qp_per_pe: int = 1
    quant_type: str | EpDispatchCombineQuantType = "none"
    _: KW_ONLY
    mask_late_ranks: bool = False  # carry on without a rank that misses the deadline
    timeout_seconds: float = 0  # 0 is that of the symmetric memory
    path: str = "auto"  # to other nodes; or "relay" or "direct"
    layout: str = "flat"  # of the received rows; or "expert" or "padded"
    expert_alignment: int = 1  # in the expert layout, of each expert's first row
    expert_rows: int = 0  # in the padded layout; 0 is every token of every rank
    dispatch_quant_type: str = "none"  # or "fp8_blockwise", "mxfp8" or "mxfp4"
    dispatch_quant_dtype: torch.dtype | None = None  # the kind of fp8; None is the device's own
    scale_format: str | None = None  # of fp8_blockwise: "f32" (None), "pow2" or "e8m0"
    scale_layout: str = "row"  # of the received scales; or "column"
    both_combine_modes: bool = False  # reserve heap for the mode that the flag leaves out, too


@dataclass
class CompiledConfig:
    """mori.cpp.EpDispatchCombineConfig, which programs make for launch_local_expert_count()."""

    rank: int = 0
    world_size: int = 0
    hidden_dim: int = 0
    scale_dim: int = 0
    scale_type_size: int = 0
    max_token_type_size: int = 0
    max_num_inp_token_per_rank: int = 0
    num_experts_per_rank: int = 0
    num_experts_per_token: int = 0
    max_total_recv_tokens: int = 0
    warp_num_per_block: int = 0
    block_num: int = 0
    use_external_inp_buf: bool = True
    kernel_type: EpDispatchCombineKernelType = EpDispatchCombineKernelType.IntraNode
    gpu_per_node: int = 8
    rdma_block_num: int = 0
    num_qp_per_pe: int = 1
    quant_type: EpDispatchCombineQuantType = EpDispatchCombineQuantType.None_


# torch's type: ours, and how many of our elements are in one of its own.
DTYPES = {
    getattr(torch, name): (dtype, 2 if dtype == _abi.MORI_DTYPE_FP4 else 1)
    for name, dtype in (
        ("float32", _abi.MORI_DTYPE_F32),
        ("bfloat16", _abi.MORI_DTYPE_BF16),
        ("float16", _abi.MORI_DTYPE_F16),
        ("float8_e4m3fn", _abi.MORI_DTYPE_FP8_E4M3),
        ("float8_e4m3fnuz", _abi.MORI_DTYPE_FP8_E4M3_FNUZ),
        ("float4_e2m1fn_x2", _abi.MORI_DTYPE_FP4),
    )
    if hasattr(torch, name)
}
_WIDEST = {4: _abi.MORI_DTYPE_F32, 2: _abi.MORI_DTYPE_BF16, 1: _abi.MORI_DTYPE_FP8_E4M3}
MODES = {
    EpDispatchCombineKernelType.IntraNode: _abi.MORI_EP_MODE_AUTO,
    EpDispatchCombineKernelType.InterNode: _abi.MORI_EP_MODE_THROUGHPUT,
    EpDispatchCombineKernelType.InterNodeV1: _abi.MORI_EP_MODE_THROUGHPUT,
    EpDispatchCombineKernelType.InterNodeV1LL: _abi.MORI_EP_MODE_LATENCY,
    EpDispatchCombineKernelType.AsyncLL: _abi.MORI_EP_MODE_LATENCY,
    EpDispatchCombineKernelType.IntraNodeLL: _abi.MORI_EP_MODE_LATENCY,
}
_WIRES = {
    "none": _abi.MORI_EP_WIRE_PLAIN,
    "fp8_direct_cast": _abi.MORI_EP_WIRE_FP8_DIRECT,
    "fp8_blockwise": _abi.MORI_EP_WIRE_FP8_BLOCKWISE,
    "fp4_blockwise": _abi.MORI_EP_WIRE_FP4_BLOCKWISE,
}
_PATHS = {
    "auto": _abi.MORI_EP_PATH_AUTO,
    "relay": _abi.MORI_EP_PATH_RELAY,
    "direct": _abi.MORI_EP_PATH_DIRECT,
}
_LAYOUTS = {
    "flat": _abi.MORI_EP_LAYOUT_FLAT,
    "expert": _abi.MORI_EP_LAYOUT_EXPERT,
    "padded": _abi.MORI_EP_LAYOUT_PADDED,
}


def wire_of(config: EpDispatchCombineConfig) -> int:
    if isinstance(config.quant_type, EpDispatchCombineQuantType):
        return int(config.quant_type)
    return one_of("quant_type", config.quant_type, _WIRES)


def by_column(config: EpDispatchCombineConfig) -> bool:
    return one_of("scale_layout", config.scale_layout, {"row": False, "column": True})


def own_fp8(world: World) -> torch.dtype:
    """The kind of fp8 that the device converts in hardware."""
    on_amd = world.kind == _abi.MORI_DEVICE_HIP
    arch = torch.cuda.get_device_properties(world.index).gcnArchName if on_amd else ""
    return torch.float8_e4m3fnuz if arch.startswith("gfx94") else torch.float8_e4m3fn


def fp8_of(config: EpDispatchCombineConfig, world: World) -> torch.dtype:
    """The kind of fp8 that a quantising dispatch makes."""
    kinds = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    if config.dispatch_quant_dtype is None:
        return own_fp8(world)
    if config.dispatch_quant_dtype not in kinds:
        raise TypeError(
            f"dispatch_quant_dtype is {config.dispatch_quant_dtype}; expected one of {list(kinds)}"
        )
    return config.dispatch_quant_dtype


def default_quant(config: EpDispatchCombineConfig) -> Quant | None:
    return quant_of("dispatch_quant_type", config.dispatch_quant_type, config.scale_format)


def _scale_bytes(config: EpDispatchCombineConfig) -> int:
    size = integer("scale_dim", config.scale_dim)
    size *= integer("scale_type_size", config.scale_type_size)
    quant, columns = default_quant(config), by_column(config)
    if quant and size:
        quant.check_room("hidden_dim", config.hidden_dim, size)
    elif quant:
        size = quant.scales("hidden_dim", config.hidden_dim) * quant.scale_dtype.itemsize
        size += -size % 4 if columns else 0
    if columns and size % 4:
        raise ValueError(
            f"scale_dim * scale_type_size is {size}; scale_layout 'column' needs a multiple of 4"
        )
    return integer("a token's scale bytes", size)


def _combine_modes(config: EpDispatchCombineConfig) -> int:
    # Rows are quantised as they are sent, which zero-copy never does.
    if wire_of(config):
        return _abi.MORI_EP_EXTERNAL_ONLY
    if config.both_combine_modes:
        return _abi.MORI_EP_BOTH_MODES
    external = config.use_external_inp_buf
    return _abi.MORI_EP_EXTERNAL_ONLY if external else _abi.MORI_EP_ZERO_COPY_ONLY


def launch_config_mode() -> str:
    mode = os.environ.get("MORI_EP_LAUNCH_CONFIG_MODE") or "MANUAL"
    if mode.upper() not in ("MANUAL", "AUTO"):
        raise ValueError(f"MORI_EP_LAUNCH_CONFIG_MODE is {mode!r}; expected MANUAL or AUTO")
    return mode.upper()


def takes_grids(world: World) -> bool:
    """Whether the caller's numbers of blocks and warps are used, and not libmori's own."""
    return launch_config_mode() == "MANUAL" and world.on_gpu


def grid(blocks: int, rdma_blocks: int, warps: int) -> _abi.mori_ep_grid:
    if integer("rdma_block_num", rdma_blocks, -1) > 0:
        has_no_effect("rdma_block_num", "no block is set aside for the network")
    return _abi.mori_ep_grid(
        max(integer("block_num", blocks, -1), 0), max(integer("warps per block", warps, -1), 0)
    )


def translate(config: EpDispatchCombineConfig, world: World) -> _abi.mori_ep_config:
    def field(name: str, least: int = 0) -> int:
        return integer(name, getattr(config, name), least)

    if (config.rank, config.world_size) != (world.rank, world.ranks):
        raise ValueError(
            f"the config is for rank {config.rank} of {config.world_size}, "
            f"and symmetric memory is rank {world.rank} of {world.ranks}"
        )
    if config.max_token_type_size not in _WIDEST:
        raise ValueError(f"max_token_type_size is {config.max_token_type_size}; expected 1, 2 or 4")
    if min(field("gpu_per_node", 1), world.ranks) != world.ranks_per_node:
        has_no_effect("gpu_per_node", f"symmetric memory has nodes of {world.ranks_per_node} ranks")
    if field("num_qp_per_pe", 1) > 1:
        has_no_effect("num_qp_per_pe", "MORI_NUM_QP_PER_PE chooses the queues for every op")
    tokens = field("max_num_inp_token_per_rank", 1)
    layout, received = one_of("layout", config.layout, _LAYOUTS), field("max_total_recv_tokens")
    if layout == _abi.MORI_EP_LAYOUT_FLAT:
        received = min(-(-received // world.ranks), tokens) * world.ranks
    elif layout == _abi.MORI_EP_LAYOUT_PADDED and received:
        raise ValueError("layout 'padded' takes expert_rows, and not max_total_recv_tokens")
    wanted = grid(config.block_num, config.rdma_block_num, config.warp_num_per_block)
    timeout = config.timeout_seconds
    # A mask is there to go on sooner than the group's collectives would give up.
    if not timeout and config.mask_late_ranks and world._config.timeout_seconds:
        timeout = USUAL_SECONDS
    return _abi.mori_ep_config(
        size=ctypes.sizeof(_abi.mori_ep_config),
        max_tokens=tokens,
        hidden=field("hidden_dim", 1),
        local_experts=field("num_experts_per_rank", 1),
        top_k=field("num_experts_per_token", 1),
        dispatch_dtype=_WIDEST[config.max_token_type_size],
        combine_dtype=_WIDEST[config.max_token_type_size],
        scale_bytes=_scale_bytes(config),
        max_received=integer("max_total_recv_tokens", received),
        combine_modes=_combine_modes(config),
        mode=MODES[EpDispatchCombineKernelType(config.kernel_type)],
        grid=wanted if takes_grids(world) else _abi.mori_ep_grid(),
        timeout_seconds=timeout,
        mask_late_ranks=integer("mask_late_ranks", config.mask_late_ranks, 0, 1),
        path=one_of("path", config.path, _PATHS),
        layout=layout,
        expert_alignment=field("expert_alignment", 1),
        expert_rows=field("expert_rows"),
    )
