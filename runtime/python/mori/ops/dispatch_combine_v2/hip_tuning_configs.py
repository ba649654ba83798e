"""The table of amd_mori's HIP backend. Every entry is open, as in tuning_configs."""

from mori.ops.dispatch_combine_v2 import tuning_configs


def lookup(
    world_size: int,
    hidden_dim: int,
    topk: int,
    dtype: str = "bf16",
    experts_per_rank: int | None = None,
    quant_type: str = "none",
) -> dict[str, None]:
    return tuning_configs.lookup(world_size, hidden_dim, topk, dtype)
