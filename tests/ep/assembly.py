#!/usr/bin/env python3
"""Read the compiled kernels for what no test without an AMD GPU can see. Prints TAP."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
BUILD = TOP / "build"
CACHE = dict(re.findall(r"^(\w+):\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.M))
PROGRAMS = ("ep", "ep_net", "ep_mask", "shmem")

# One letter for each instruction that takes part in ordering memory.
LETTERS = [
    ("W", r"buffer_wbl2 sc0 sc1"),
    ("w", r"s_waitcnt .*vmcnt\(0\)"),
    ("I", r"buffer_inv sc0 sc1"),
    ("B", r"s_barrier"),
    ("A", r"global_atomic_.* sc1"),
    ("F", r"global_store_.* sc0 sc1"),
    ("P", r"global_load_.* sc0 sc1"),
    ("z", r"s_sleep"),
    ("s", r"global_store_"),
    ("l", r"global_load_"),
    ("?", r"global_atomic_|flat_|scratch_|buffer_"),
]
SEQUENCES = {
    "k_publish": r"sWw+F",
    "k_arrive": r"^sw+B[^W]*Ww+Aw+I[^W]*B[^W]*Ww+F$",
    "k_await": r"(?=.*Pw)(?=.*z).*Iw*l",
    "k_look": r"^Pw",
}
# Each of these changes to device/amd.h must be noticed.
DAMAGE = [
    ('__builtin_amdgcn_fence(__ATOMIC_RELEASE, "");', ""),
    ('__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");', ""),
    ('__ATOMIC_RELEASE, "")', '__ATOMIC_RELEASE, "agent")'),
    ("return __atomic_load_n(flag, __ATOMIC_RELAXED);", "return __builtin_nontemporal_load(flag);"),
    ("__atomic_store_n(flag, value, __ATOMIC_RELAXED);", "*flag = value;"),
    ('__asm__ volatile("s_waitcnt vmcnt(0)" ::: "memory");', ""),
]


def compile_kernels(source, top=TOP):
    command = [CACHE["MORI_CLANG_FOUND"], "-std=gnu11", "-O3", "-ffreestanding", "-nogpulib"]
    command += ["-ffp-contract=off", "-fno-strict-aliasing", "-fconvergent-functions", f"-I{top}"]
    command += ["-S", "-o-"]
    command += ["--target=amdgcn-amd-amdhsa", "-mcpu=gfx942", "-mcode-object-version=5", source]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    bodies = re.findall(r"^(\w+): +; @\1\n(.*?)^\.Lfunc_end", text, re.M | re.S)
    return {name: "".join(map(letter, body.splitlines())) for name, body in bodies}


def letter(line):
    return next((name for name, pattern in LETTERS if re.match(pattern, line.strip())), "")


def wrong_sequences(top):
    kernels = compile_kernels(TOP / "tests/ep/sequences.c", top)
    return [
        f"{name} is {kernels[name]}; expected {pattern}"
        for name, pattern in SEQUENCES.items()
        if not re.search(pattern, kernels[name])
    ]


def unnoticed_damage():
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(TOP / "kernels", Path(folder, "kernels"))
        header = Path(folder, "kernels/device/amd.h")
        sound = header.read_text()
        for old, new in DAMAGE:
            header.write_text(sound.replace(old, new))
            if not wrong_sequences(folder):
                yield f"nothing noticed '{new}' in place of '{old}'"


def patterns_for(name: str) -> list[str]:
    """With a mask, a call's arriving, publishing and waiting are in kernels of their own."""
    arrives, publishes, waits = [r"wB", r"Ww+Aw+I"], [r"Ww+F"], [r"Pw", "z"]
    if "_mask_" not in name:
        return arrives + publishes + waits
    if name.endswith("_await"):
        return [*waits, r"I[^B]*B"]
    return arrives + publishes if name.endswith("_send") else arrives


def faults_in_library():
    kernels = compile_kernels(TOP / "kernels/ep/ep.c")
    kernels |= compile_kernels(TOP / "kernels/shmem/shmem.c")
    kernels |= compile_kernels(TOP / "kernels/ep/ep_mask.c")
    across_nodes = compile_kernels(TOP / "kernels/ep/ep_net.c")
    kernels |= {f"{name} across nodes": letters for name, letters in across_nodes.items()}
    for name, letters in kernels.items():
        if "?" in letters:
            yield f"{name} spills, or has an access that is generic or not for the whole system"
        if re.search("W[^w]", letters):
            yield f"{name} has a write-back with no wait after it"
    exchanges = [name for name in kernels if re.search("dispatch|combine|all_reduce", name)]
    if len(exchanges) != 23:
        yield f"expected 23 kernels that exchange rows, and found {exchanges}"
    for name in exchanges:
        for pattern in patterns_for(name):
            if not re.search(pattern, kernels[name]):
                yield f"{name} lacks {pattern}"


def faults_in_ptx():
    for program in PROGRAMS:
        text = (BUILD / f"kernels/mori_{program}_program.sm_80").read_text()
        if ".local" in text:
            yield f"{program} keeps an array or its arguments in local memory"
        for wanted in ("ld.acquire.sys", "st.release.sys"):
            if wanted not in text:
                yield f"{program} lacks {wanted}"


def missing_images():
    for target in ("gfx90a", "gfx942", "gfx950", "sm_80"):
        for program in PROGRAMS:
            image = BUILD / f"kernels/mori_{program}_program.{target}"
            if not image.exists() or image.read_bytes() not in (BUILD / "mori").read_bytes():
                yield f"the binary lacks {image.name}"


def main():
    failed = False
    for name, target, find in [
        ("the binary has kernels for every GPU", "gfx950", missing_images),
        ("gfx942 releases, arrives and acquires", "gfx942", lambda: wrong_sequences(TOP)),
        ("a fence that is removed or weakened is noticed", "gfx942", unnoticed_damage),
        ("the library's gfx942 kernels keep those rules", "gfx942", faults_in_library),
        ("the NVIDIA kernels order for the system", "sm_80", faults_in_ptx),
    ]:
        if not CACHE.get(f"MORI_COMPILER_{target}"):
            print(f"1..0 # SKIP {name}: there is no compiler for {target}")
            continue
        faults = list(find())
        print(f"1..1\n{'not ok' if faults else 'ok'} - {name}", *faults, sep="\n# ")
        failed |= bool(faults)
    return failed


if __name__ == "__main__":
    sys.exit(main())
