"""What takes one process."""

import ctypes
import enum
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import mori
import pytest
import torch
from mori import _abi, _environment
from mori.jit.config import detect_build_config, detect_nic_type
from mori.kernel_profiler import export_to_perfetto

from packaging.version import Version

TOP = Path(__file__).parents[2]
HEADERS = sorted((TOP / "runtime/include/mori").glob("*.h"))


def output(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def test_pip_installed_the_command_and_one_version():
    ours, both = importlib.metadata.version("mori-runtime"), Version(mori.__version__)
    assert (both.public, both.local) == ("1.2.4", f"runtime.{ours}")
    command = Path(sys.executable).with_name("mori")
    assert ours in output(command, "--version")
    (finding,) = json.loads(output(command, "diagnose", "--json", "--only=host.python"))["findings"]
    assert finding["status"] == "pass" and str(Path(mori.__file__).parents[1]) in finding["message"]


def test_structs_and_values_are_the_headers():
    lines = [f"#include <mori/{header.name}>" for header in HEADERS]
    facts = []
    for name, value in vars(_abi).items():
        if name.startswith("MORI_"):
            facts.append(f"{name} == {value}")
        elif name.startswith("mori_"):
            # One that begins with its size may have grown since.
            grows = value._fields_[0][0] == "size"
            facts.append(f"sizeof(struct {name}) {'>=' if grows else '=='} {ctypes.sizeof(value)}")
            for field, _ in value._fields_:
                place = getattr(value, field)
                facts.append(f"offsetof(struct {name}, {field}) == {place.offset}")
                facts.append(f"sizeof(((struct {name} *)0)->{field}) == {place.size}")
    assert len(facts) > 200
    lines += [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    output("cc", "-fsyntax-only", f"-I{TOP}/runtime/include", "-xc", "-", input="\n".join(lines))


def test_functions_are_the_headers():
    def ours(kind):
        is_pointer = kind in (ctypes.c_void_p, ctypes.c_char_p) or hasattr(kind, "contents")
        return "pointer" if is_pointer else kind and ctypes.sizeof(kind)

    def theirs(text):
        sizes = {"void": None, "bool": 1, "size_t": 8, "uint64_t": 8}
        return "pointer" if re.search(r"[*[]", text) else sizes.get(text.split()[0], 4)

    text = "".join(header.read_text() for header in HEADERS)
    for name, kinds in _abi.FUNCTIONS.items():
        result, parameters = re.search(rf"MORI_API ([^;(]*)\b{name}\(([^)]*)\);", text).groups()
        declared = [result] + [each for each in parameters.split(",") if each != "void"]
        assert list(map(ours, kinds)) == list(map(theirs, declared)), name


def test_only_ops_needs_pytorch():
    program = """
import sys
sys.modules["torch"] = None
import mori
mori.io, mori.cco, mori.cpp, mori.ir, mori.jit.config
shmem = mori.shmem
shmem.shmem_init_attr(shmem.MORI_SHMEM_INIT_WITH_UNIQUEID, 0, 1, shmem.shmem_get_unique_id())
print(shmem.shmem_npes(), shmem.shmem_malloc(8) > 0, shmem.shmem_finalize())
"""
    assert output(sys.executable, "-c", program) == "1 True 0\n"


def test_variables_that_do_nothing_are_warned_of():
    unused = _environment.UNUSED_BY_SHMEM | _environment.UNUSED_BY_IO
    library = Path(mori.__file__).with_name("libmori.so").read_bytes()
    assert b"MORI_IO_TC\0" in library
    assert [name for name in unused if f"{name}\0".encode() in library] == []
    assert [name for name in unused if name[5:] not in (TOP / "docs/moving.md").read_text()] == []
    program = """
import sys
sys.modules["torch"] = None
import mori
for _ in range(2):
    mori.io.IOEngine("a", mori.io.IOEngineConfig("127.0.0.1"))
    mori.shmem.shmem_init_attr(1, 0, 1, mori.shmem.shmem_get_unique_id())
    mori.shmem.shmem_finalize()
"""
    variables = os.environ | dict.fromkeys(unused, "1")
    said = output(sys.executable, "-c", program, env=variables, stderr=subprocess.STDOUT)
    assert sorted(re.findall(r"(\w+) has no effect", said)) == sorted(unused)


def test_registered_memory_outlasts_the_interpreter():
    """The engine's thread runs until the process ends, and peers may write until then."""
    program = """
import os, torch, mori
engine = mori.io.IOEngine("a", mori.io.IOEngineConfig("127.0.0.1"))
engine.create_backend(mori.io.BackendType.TCP)
for registered in (False, True):
    tensor = torch.zeros(8)
    # Its method must not see this module's variables, or they would be kept with it.
    scope = {"write": os.write, "word": b"registered " if registered else b"other "}
    exec("def end(self, write=write, word=word): write(1, word)", scope)
    tensor.untyped_storage().witness = type("Witness", (), {"__del__": scope["end"]})()
    if registered:
        engine.register_torch_tensor(tensor)
"""
    assert output(sys.executable, "-c", program) == "other "


@pytest.mark.parametrize("vendor", ["ionic", "bnxt", "mlx5"])
def test_detecting_hardware(vendor, tmp_path):
    output(TOP / "tests/nodes/describe", vendor, tmp_path, "mgmt")
    assert detect_nic_type(root=tmp_path) == vendor
    for version, arch in ((90010, "gfx90a"), (90402, "gfx942"), (90500, "gfx950"), (0, None)):
        for path in tmp_path.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
            path.write_text(re.sub(r"(target_version) 9\d+", rf"\1 {version}", path.read_text()))
        if arch:
            assert detect_build_config(root=tmp_path).arch == arch
    with pytest.raises(mori.Error, match="no driver"):
        detect_build_config(root=tmp_path)


def test_detecting_no_hardware(tmp_path):
    (tmp_path / "sys/bus/pci/devices").mkdir(parents=True)
    assert (detect_build_config(root=tmp_path).arch, detect_nic_type(root=tmp_path)) == (
        "cpu",
        "none",
    )


def test_export_options(tmp_path):
    def export(*args, **options):
        export_to_perfetto(events, path, *args, **options)
        written = json.loads(path.read_text())["traceEvents"]
        return [(event["name"], event["ph"], event["ts"], event["tid"]) for event in written]

    path, wave = tmp_path / "trace.json", 3 << 16
    events = torch.tensor([300, wave | 5, 0, 0, 100, wave | 4, 500, wave | 8])
    with pytest.warns(UserWarning, match="1 events lack"):
        assert export({1: 'a "b"'}, 0.1) == [('a "b"', "B", 0, 3), ('a "b"', "E", 2, 3)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        kept = export(enum.IntEnum("Slots", "Send"), 0.2, False, sanitize_orphans=False)
    assert kept == [("Send", "B", 0, 3), ("Send", "E", 1, 3), ("Unknown_Slot_2", "B", 2, 3)]
    with pytest.warns(UserWarning, match="no file"):
        export_to_perfetto(events * 0, tmp_path / "none.json")
    assert not (tmp_path / "none.json").exists()
    with pytest.raises(ValueError, match="int64"):
        export_to_perfetto(events.int(), path)
    with pytest.raises(ValueError, match="clock_hz"):
        export(None, 0)
