"""Makes `import deep_ep` give mori.deep_ep. Only a user puts this folder on a path."""

import sys

import mori.deep_ep

for _name in ("deep_ep", "deep_ep.buffer", "deep_ep.utils"):
    sys.modules[_name] = mori.deep_ep
