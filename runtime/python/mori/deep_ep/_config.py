"""The tuning of the high-throughput calls. No result depends on it."""

from dataclasses import dataclass, field

from mori._library import integer

_NODE_RANKS = 8


@dataclass
class Config:
    """`num_sms` is the number of blocks in a launch. The rest only scales the size hints."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256
    # False if nobody has chosen num_sms, so that libmori does.
    _chosen: bool = field(default=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        integer("num_sms", self.num_sms)

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return self.num_max_nvl_chunked_recv_tokens * hidden_bytes * min(num_ranks, _NODE_RANKS)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        nodes = -(-num_ranks // _NODE_RANKS)
        return self.num_max_rdma_chunked_recv_tokens * hidden_bytes * nodes if nodes > 1 else 0
