"""A handle's shape and arrays, and the checks that its calls share."""

import errno
import hashlib
from typing import Any, NoReturn

import torch
from torch import Tensor

from mori import _tensors, _world
from mori._library import check, error_of, lib, text
from mori.ops import _config
from mori.ops._config import DTYPES, EpDispatchCombineConfig
from mori.ops._handle import handle_anywhere, handle_apart
from mori.ops._views import Views

_FLOAT32, _INT32 = torch.float32, torch.int32


@_tensors.never_compiled
class Arrays:
    def __init__(self, config: EpDispatchCombineConfig, beside: _world.World | None) -> None:
        world = beside or _world.current()
        settled = _config.translate(config, world)
        self.handle = handle = (handle_apart if beside else handle_anywhere)(world, settled)
        self.world, self._index, self._on_cpu = world, world.index, not world.on_gpu
        self._device = torch.device(world.device)
        self._stream = _tensors.stream_getter(world)
        self._modes: int = settled.combine_modes
        self.external = bool(config.use_external_inp_buf)
        self.masks = bool(settled.mask_late_ranks)
        self.layout: int = settled.layout
        self.most_tokens: int = settled.max_tokens
        self.top_k: int = settled.top_k
        self.experts: int = settled.local_experts
        self.first_expert = world.rank * self.experts
        self.scale_bytes: int = settled.scale_bytes
        self._row_bytes: int = settled.hidden * config.max_token_type_size
        self.capacity: int = handle.buffers.capacity
        # Each call attaches it to the tensor that the call means.
        self._routing = handle.take_routing()
        self.routing_words: int = lib.mori_ep_routing_bytes(handle.pointer) // 4
        # A compiled graph may be cached between processes, so the name also fixes the shapes.
        shapes = repr((config, _config.own_fp8(world), self.routing_words)).encode()
        self.name = f"{handle.number}-{hashlib.sha256(shapes).hexdigest()[:16]}"

        self.views = views = Views(handle, settled, self._row_bytes, _config.by_column(config))
        buffers = handle.buffers
        self.count = handle.view(buffers.count, (1,), _INT32)
        self.ids = views.of_rows(buffers.ids, self.top_k, _INT32)
        self.weights = views.of_rows(buffers.weights, self.top_k, _FLOAT32)
        self.origins = handle.view(buffers.origins, views.rows, _INT32)
        self.expert_counts = handle.view(buffers.expert_counts, (self.experts,), _INT32)
        self.expert_offsets: Tensor | None = None
        if buffers.expert_offsets:
            self.expert_offsets = handle.view(buffers.expert_offsets, (self.experts + 1,), _INT32)
        own_routing = lib.mori_ep_routing_count(self._routing)
        self.own_routing = handle.view(own_routing, (self.routing_words,), _INT32)
        self._captured: dict[int, Tensor] = {}
        self._bad_ids = ""  # the error that the end of the round will raise

    def stream(self) -> int | None:
        return self._stream(self._index)

    def refuse(self, name: str, tensor: Any, dtype: Any, shape: str) -> NoReturn:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor of {shape}")
        found = f"shape {list(tensor.shape)}"
        if str(tensor.device) != self.world.device:
            raise ValueError(
                f"{name} is on {tensor.device}, with {found}; "
                f"expected it on {self.world.device}, where symmetric memory is"
            )
        if dtype is not None and tensor.dtype is not dtype:
            raise TypeError(f"{name} is {tensor.dtype}, with {found}; expected {dtype}")
        if not tensor.is_contiguous():
            raise ValueError(
                f"{name} has strides {tensor.stride()}, with {found}; expected a contiguous tensor"
            )
        raise ValueError(f"{name} has {found}; expected {shape}")

    def is_dense(self, tensor: Any) -> bool:
        here = isinstance(tensor, Tensor) and tensor.device == self._device
        return here and tensor.is_contiguous()

    def row_type(self, name: str, dtype: torch.dtype, width: int) -> tuple[int, int]:
        """In libmori's terms."""
        if dtype not in DTYPES:
            raise TypeError(
                f"{name} is {dtype}, with rows of {width}; expected one of {list(DTYPES)}"
            )
        if not 0 < width * dtype.itemsize <= self._row_bytes:
            raise ValueError(
                f"{name} has rows of {width} {dtype}, which take {width * dtype.itemsize} bytes; "
                f"expected 1 to {self._row_bytes}, which is hidden_dim * max_token_type_size"
            )
        ours, packed = DTYPES[dtype]
        return ours, width * packed

    def finish(self, result: int) -> None:
        # On the CPU the work is done, so its failure need not wait for the next call.
        result = result or lib.mori_ep_status(self.handle.pointer, None)
        # A rank that left the round here would be out of step with its peers.
        if result == -errno.ERANGE:
            self._bad_ids = text(lib.mori_last_error())
        else:
            check(result)

    def raise_bad_ids(self) -> None:
        message, self._bad_ids = self._bad_ids, ""
        if message:
            raise error_of(-errno.ERANGE, message)

    def received_version(self) -> int:
        """It grows with each write to the arrays that say what a row by expert is multiplied by."""
        assert self.expert_offsets is not None
        version: int = self.ids._version + self.weights._version
        return version + int(self.expert_counts._version + self.expert_offsets._version)

    def new_routing(self) -> Tensor:
        return torch.empty_like(self.own_routing)

    def check_routing(self, routing: Tensor) -> None:
        words = self.routing_words
        if not self.is_dense(routing) or routing.dtype is not _INT32 or routing.shape != (words,):
            name = "the routing's inter_node_disp_dest_tok_id_map"
            self.refuse(name, routing, _INT32, f"[{words}], as from this op")

    def share_routing(self, routing: Tensor) -> None:
        """Another stream than the one it was allocated on uses it, perhaps after it is dropped."""
        if _tensors.capturing(self.world):
            self._captured[routing.data_ptr()] = routing
        else:
            routing.record_stream(torch.cuda.current_stream(self._index))

    def _attach(self, routing: Tensor, tokens: int) -> int:
        if result := lib.mori_ep_routing_attach(self._routing, routing.data_ptr(), tokens):
            check(result)
        return self._routing
