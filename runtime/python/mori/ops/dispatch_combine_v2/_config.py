"""EPv2's config, and the config of mori.ops that it comes to."""

from dataclasses import dataclass
from typing import Any

import torch

from mori._library import has_no_effect, integer, one_of
from mori._world import World
from mori.ops import _config as v1

BACKENDS = ("flydsl", "hip")
_SCALED_TOGETHER = 128  # elements, under fp8_blockwise
_QUANT_TYPES = {
    name: name for name in ("none", "fp8_direct_cast", "fp8_blockwise", "fp4_blockwise")
}
_QUANT_TYPES["fp4_blockwise_fp32"] = "fp4_blockwise"
_KERNELS = {
    "auto": v1.EpDispatchCombineKernelType.IntraNode,
    "v2": v1.EpDispatchCombineKernelType.InterNodeV1,
    "v2_ll": v1.EpDispatchCombineKernelType.InterNodeV1LL,
}
_NO_EFFECT = {
    "schedule": "libmori sizes the launches that the config leaves open",
    "num_qp_per_pe": "MORI_NUM_QP_PER_PE chooses the queues for every op",
    "dispatch_rdma_block_num": "no block is set aside for the network",
    "combine_rdma_block_num": "no block is set aside for the network",
    "internode_auto_ll_max_tokens": "a batch of up to 256 tokens takes the latency mode",
}


def scale_stride_bytes(scale_bytes: int) -> int:
    """From one received row's scales to the next's. They travel as whole int32 words."""
    return -(-scale_bytes // 4) * 4


@dataclass
class EpDispatchCombineConfig:
    """None leaves a choice to libmori."""

    rank: int
    world_size: int
    hidden_dim: int
    max_num_inp_token_per_rank: int
    num_experts_per_rank: int
    num_experts_per_token: int
    data_type: torch.dtype = torch.bfloat16
    dispatch_data_type: torch.dtype | None = None
    combine_data_type: torch.dtype | None = None
    scale_dim: int = 0
    scale_type_size: int = 0
    combine_mode: str = "gather"  # origins read the rows; under "scatter" they are sent them
    quant_type: str = "none"
    dispatch_block_num: int | None = None
    combine_block_num: int | None = None
    warp_num_per_block: int | None = None
    combine_warp_num_per_block: int | None = None
    schedule: tuple[Any, ...] | None = None
    enable_std_moe: bool = False  # the experts take their rows in 3D
    max_total_recv_tokens: int = 0
    gpu_per_node: int | None = None
    num_qp_per_pe: int = 2
    max_token_type_size: int | None = None
    dispatch_rdma_block_num: int | None = None
    combine_rdma_block_num: int | None = None
    internode_kernel: str = "auto"  # or "v2" for throughput, or "v2_ll" for latency
    internode_auto_ll_max_tokens: int = 512
    kernel_backend: str | None = None

    def __post_init__(self) -> None:
        if self.combine_mode not in ("gather", "scatter"):
            raise ValueError(f"combine_mode is {self.combine_mode!r}; expected gather or scatter")
        if self.kernel_backend not in (None, *BACKENDS):
            raise ValueError(f"kernel_backend is {self.kernel_backend!r}; expected hip or flydsl")
        one_of("internode_kernel", self.internode_kernel, _KERNELS)
        if one_of("quant_type", self.quant_type, _QUANT_TYPES) != "none":
            self.combine_mode = "scatter"
        for dtype in (self.dispatch_dtype, self.combine_dtype):
            if dtype not in v1.DTYPES:
                raise TypeError(f"a data type is {dtype}; expected one of {list(v1.DTYPES)}")
        if self.enable_std_moe and self.is_asymmetric_dtype:
            raise ValueError("enable_std_moe needs one data type for dispatch and combine")
        if self.gpu_per_node is None:
            self.gpu_per_node = self.world_size
        if self.world_size % integer("gpu_per_node", self.gpu_per_node, 1):
            raise ValueError(
                f"gpu_per_node is {self.gpu_per_node}; expected a divisor of {self.world_size}"
            )
        widest = max(self.elem_size, self.combine_elem_size)
        given = widest if self.max_token_type_size is None else self.max_token_type_size
        self.max_token_type_size = integer("max_token_type_size", given, widest)

    @classmethod
    def tuned(cls, **kwargs: Any) -> "EpDispatchCombineConfig":
        """The same as the constructor: libmori sizes the launches that are left open."""
        return cls(**kwargs)

    @property
    def dispatch_dtype(self) -> torch.dtype:
        return self.dispatch_data_type or self.data_type

    @property
    def combine_dtype(self) -> torch.dtype:
        return self.combine_data_type or self.data_type

    @property
    def is_asymmetric_dtype(self) -> bool:
        return self.dispatch_dtype is not self.combine_dtype

    @property
    def elem_size(self) -> int:
        return int(self.dispatch_dtype.itemsize)

    @property
    def combine_elem_size(self) -> int:
        return int(self.combine_dtype.itemsize)

    def _width(self, dtype: torch.dtype) -> int:
        return -(-self.hidden_dim // v1.DTYPES[dtype][1])

    @property
    def token_nbytes(self) -> int:
        return self._width(self.dispatch_dtype) * self.elem_size

    @property
    def combine_token_nbytes(self) -> int:
        return self._width(self.combine_dtype) * self.combine_elem_size

    @property
    def is_fp4(self) -> bool:
        return v1.DTYPES[self.dispatch_dtype][1] == 2

    @property
    def is_fp8(self) -> bool:
        return self.elem_size == 1 and not self.is_fp4

    @property
    def dispatch_dtype_str(self) -> str:
        return "fp4" if self.is_fp4 else "fp8" if self.is_fp8 else "bf16"

    @property
    def dtype_str(self) -> str:
        mixed = self.is_fp4 and self.is_asymmetric_dtype
        return "fp4_disp_bf16_comb" if mixed else self.dispatch_dtype_str

    @property
    def max_recv(self) -> int:
        return self.world_size * self.max_num_inp_token_per_rank

    @property
    def effective_max_recv_per_rank(self) -> int:
        most = self.max_num_inp_token_per_rank
        return min(-(-self.max_total_recv_tokens // self.world_size) or most, most)

    @property
    def effective_max_recv(self) -> int:
        return self.effective_max_recv_per_rank * self.world_size

    @property
    def nodes(self) -> int:
        return self.world_size // (self.gpu_per_node or self.world_size)

    @property
    def is_internode(self) -> bool:
        return self.nodes > 1

    @property
    def is_scatter(self) -> bool:
        return self.combine_mode == "scatter" or self.quant_type != "none"

    @property
    def fp8_direct_cast(self) -> bool:
        return self.quant_type == "fp8_direct_cast"

    @property
    def fp8_blockwise(self) -> bool:
        return self.quant_type == "fp8_blockwise"

    @property
    def wire_elem_size(self) -> int:
        return 1 if self.quant_type.startswith("fp8") else self.combine_elem_size

    @property
    def combine_scale_dim(self) -> int:
        return -(-self.hidden_dim // _SCALED_TOGETHER) if self.fp8_blockwise else 0


def translate(cfg: EpDispatchCombineConfig, world: World) -> v1.EpDispatchCombineConfig:
    for name, why in _NO_EFFECT.items():
        if getattr(cfg, name) != getattr(EpDispatchCombineConfig, name):
            has_no_effect(name, why)
    scale_bytes = integer("scale_dim", cfg.scale_dim)
    scale_bytes *= integer("scale_type_size", cfg.scale_type_size)
    return v1.EpDispatchCombineConfig(
        data_type=cfg.data_type,
        rank=cfg.rank,
        world_size=cfg.world_size,
        hidden_dim=cfg.hidden_dim,
        scale_dim=scale_stride_bytes(scale_bytes),
        scale_type_size=1,
        max_token_type_size=max(cfg.elem_size, cfg.combine_elem_size),
        max_num_inp_token_per_rank=cfg.max_num_inp_token_per_rank,
        num_experts_per_rank=cfg.num_experts_per_rank,
        num_experts_per_token=cfg.num_experts_per_token,
        warp_num_per_block=0,
        block_num=0,
        max_total_recv_tokens=cfg.max_total_recv_tokens,
        use_external_inp_buf=cfg.is_scatter,
        kernel_type=one_of("internode_kernel", cfg.internode_kernel, _KERNELS),
        gpu_per_node=cfg.world_size // cfg.nodes if cfg.is_internode else world.ranks_per_node,
        quant_type=one_of("quant_type", cfg.quant_type, _QUANT_TYPES),
    )
