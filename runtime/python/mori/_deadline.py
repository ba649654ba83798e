"""How long a job waits for a late rank, if the program has told torch.distributed."""

import os
import sys
from contextlib import suppress
from typing import Any

USUAL_SECONDS = 100.0  # libmori's default
_LONGEST_SECONDS = 1e6


def of_group(group: Any = None) -> float:
    """The timeout of `group`, or of the default one, if it is longer than libmori's; else 0.

    A rank that its own collectives would wait for must not fail the job's ops for good.
    """
    dist = sys.modules.get("torch.distributed")
    if os.environ.get("MORI_SHMEM_TIMEOUT") or dist is None or not dist.is_available():
        return 0
    group, longest = group or dist.group.WORLD, 0.0
    for device in getattr(group, "_device_types", ()):
        # Not every backend has options.
        with suppress(AttributeError, RuntimeError):
            longest = max(longest, group._get_backend(device).options._timeout.total_seconds())
    return min(longest, _LONGEST_SECONDS) if longest > USUAL_SECONDS else 0
