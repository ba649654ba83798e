"""The step that makes `import deep_ep` give ours."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import mori


def test_deep_ep_is_shadowed_only_when_enabled(tmp_path):
    def python(*args):
        return subprocess.check_output([tmp_path / "bin/python", *args], text=True, env={}).strip()

    find = "import importlib.util as util; print(util.find_spec('deep_ep').origin)"
    venv.create(tmp_path, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", dict(base=tmp_path)))
    folders = [str(Path(mori.__file__).parents[1]), *sys.path]
    (site / "outer.pth").write_text("\n".join(folders))
    (site / "deep_ep.py").touch()
    assert python("-c", find) == str(site / "deep_ep.py")
    python("-m", "mori.deep_ep", "enable")
    program = """
import deep_ep, mori.deep_ep.__main__ as command, sys
from deep_ep.utils import EventOverlap
assert deep_ep.buffer.Buffer is deep_ep.Buffer
print(deep_ep.__name__)
sys.argv[1:] = ["disable"]
command.main()
"""
    assert python("-c", program).split()[0] == "mori.deep_ep"
    assert python("-c", find) == str(site / "deep_ep.py")
