"""DeepEP's interface (the Buffer of its version 1) on libmori's dispatch and combine.

After `python -m mori.deep_ep enable`, `import deep_ep` gives this module.
"""

import torch

from mori.deep_ep._buffer import Buffer
from mori.deep_ep._config import Config
from mori.deep_ep._streams import EventHandle, EventOverlap

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "topk_idx_t"]

topk_idx_t = torch.int64
