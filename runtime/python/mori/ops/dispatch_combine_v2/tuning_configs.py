"""amd_mori's table of launch sizes. libmori sizes its own launches, so every entry is open."""

_FIELDS = (
    "dispatch_block_num",
    "combine_block_num",
    "warp_num_per_block",
    "combine_warp_num_per_block",
    "schedule",
)


def lookup(world_size: int, hidden_dim: int, topk: int, dtype: str = "fp8") -> dict[str, None]:
    """Fields of EpDispatchCombineConfig."""
    return dict.fromkeys(_FIELDS)
