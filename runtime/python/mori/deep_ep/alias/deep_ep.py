"""Makes `import deep_ep` give mori.deep_ep. Only a user puts this folder on a path."""

import sys

import mori.deep_ep

sys.modules["deep_ep"] = mori.deep_ep
for _name in ("buffer", "utils"):
    sys.modules[f"deep_ep.{_name}"] = mori.deep_ep
    setattr(mori.deep_ep, _name, mori.deep_ep)
