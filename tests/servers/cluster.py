"""The nodes of a job. The servers pass no ranks_per_node, so it is set underneath them."""

import os

from mori import _world
from ranks import RANKS

NODES = int(os.environ["TEST_NODES"])
NODE_RANKS = RANKS // NODES


def emulate_nodes():
    if NODES == 1:
        return
    start = _world.World.__init__

    def start_as_nodes(world, config, *rest, **options):
        config.ranks_per_node = NODE_RANKS
        start(world, config, *rest, **options)

    os.environ["MORI_SHMEM_TRANSPORT"] = "tcp"
    _world.World.__init__ = start_as_nodes
