#!/usr/bin/env python3
"""Read the compiled kernels for what no test without an AMD GPU can see. Prints TAP."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("MORI_BUILD", TOP / "build"))
CACHE = dict(re.findall(r"^(\w+):\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.M))
PROGRAMS = {"ep": "ep", "shmem": "shmem", "copy": "tools"}  # and their folders
AMD, NVIDIA = ("gfx90a", "gfx942", "gfx950"), ("sm_80", "sm_90")
SCOPES = ("pushing", "masking", "spanning")
DISPATCHES = [f"mori_k_dispatch_{scope}" for scope in SCOPES]
COMBINES = [f"mori_k_combine_{scope}" for scope in SCOPES]
PLAIN = [f"{name}_plain" for name in DISPATCHES[:2] + COMBINES[:2]]
EXCHANGES = (*DISPATCHES, *COMBINES, *PLAIN, "mori_k_all_reduce", "mori_k_net_all_reduce")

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
# The same for how rows move: loads of 16, 8 and 4 bytes, any wait for them, and streaming stores.
MOVES = [
    ("L", r"global_load_dwordx4"),
    ("D", r"global_load_dwordx2"),
    ("d", r"global_load_dword "),
    ("w", r"s_waitcnt .*vmcnt"),
    ("N", r"global_store_dwordx4 .* nt"),
    ("n", r"global_store_dwordx2 .* nt"),
    ("S", r"global_store_dwordx4"),
    (">", r"v_cvt_pk_fp8_f32"),
    ("<", r"v_cvt_pk_f32_fp8"),
]
# The loops of each kernel, and how many copies of each there are at least.
STREAMING_CONVERSION = ("a streaming conversion with 4 loads in flight", r"L{4}w[w>]{16,}n", 2)
DISPATCH_LOOPS = [
    ("a copy with 4 loads in flight", r"L{4}w+S", 1),
    ("a streaming copy with 4 loads in flight", r"L{4}w+N", 1),
    ("a conversion with 4 loads in flight", r"L{4}w[w>]{16,}", 2),
]
COMBINE_LOOPS = [
    ("a sum with 8 loads in flight", r"L{8}w", 5),
    ("a sum of 8 wire rows whose codes and scales are in flight", r"D{8}ddw+<{32}", 2),
    ("a streaming store", r"N", 9),
]
LOOPS = {
    "mori_k_copy": [("a copy with 4 loads in flight", r"L{4}w+S", 1)],
    "mori_k_put": [("a copy with 4 loads in flight", r"L{4}w+S", 1)],
    "mori_k_get": [("a copy with 4 loads in flight", r"L{4}w+S", 1)],
    "mori_k_all_reduce": [("a sum with 8 loads in flight", r"L{8}w", 3)],
    # Records are read again at once, so they are not streamed. Between nodes only sums convert.
    "mori_k_dispatch_pushing": [*DISPATCH_LOOPS, STREAMING_CONVERSION],
    "mori_k_dispatch_masking": DISPATCH_LOOPS,
    "mori_k_dispatch_spanning": DISPATCH_LOOPS,
    "mori_k_combine_pushing": [*COMBINE_LOOPS, STREAMING_CONVERSION],
    "mori_k_combine_masking": [*COMBINE_LOOPS, STREAMING_CONVERSION],
    # There only the groups' sums are wire rows, and they have no weights.
    "mori_k_combine_spanning": [COMBINE_LOOPS[0], (*COMBINE_LOOPS[1][:2], 1), COMBINE_LOOPS[2]],
    **dict.fromkeys(PLAIN[:2], DISPATCH_LOOPS[:2]),
    **dict.fromkeys(PLAIN[2:], [("a sum with 8 loads in flight", r"L{8}w", 1)]),
}
# What ptxas may spill, in bytes for each thread: the state of the steps around the inner loops.
# Across nodes, that includes what is saved around the call that signals.
SPILL_BYTES = dict(zip(DISPATCHES + COMBINES, (32, 64, 256, 32, 64, 256), strict=True))
SPILL_BYTES |= {name: SPILL_BYTES[name.removesuffix("_plain")] for name in PLAIN}
# A fence, the doorbell record, a release, the doorbell.
RINGING = r"Ww+I[lw]*F[lw]*Ww+F"
# QPs share registers, so after the record the lanes are parted, and store to them one at a time.
TURNS = [("F", r"global_store_.* sc0 sc1"), ("x", r"s_and_saveexec")]
SEQUENCES = {
    "k_doorbell": rf"(?=.*sss)(?=.*Ww+IAw+A)(?=.*Ww+I[lw]*P).*{RINGING}",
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
# And these to comm/send_queue.h.
DOORBELL_DAMAGE = [
    ("mori_register_publish(doorbell", "mori_flag_store(doorbell"),
    ("mori_flag_store(record, mori_mlx5_record(end))", "*record = end"),
    ("mori_fence_locally();\n\t\tleft", "left"),
    ("mori_fence_locally();\n\t\thead", "head"),
    ("mori_fence();", ""),
]


def assemble(source, top=TOP, target="gfx942"):
    """Each kernel's assembly, with its descriptor. The options are those of compilers.cmake."""
    command = [CACHE["MORI_CLANG_FOUND"], "-std=gnu11", "-O3", "-ffreestanding", "-nogpulib"]
    command += ["-ffp-contract=off", "-fno-strict-aliasing", "-fconvergent-functions", f"-I{top}"]
    command += ["-S", "-o-", "-mllvm=-disable-machine-licm"]
    command += ["--target=amdgcn-amd-amdhsa", f"-mcpu={target}", "-mcode-object-version=5", source]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return dict(re.findall(r"^(\w+): +; @\1\n(.*?)^\.Lfunc_end", text, re.M | re.S))


def disassemble(objdump, path):
    """The same, from an image."""
    command = [objdump, "-D", "--no-leading-addr", "-j", ".text", "-j", ".rodata", path]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    parts = dict(re.findall(r"^<([\w.]+)>:\n((?:.+\n)*)", re.sub(r" *//.*", "", text), re.M))
    return {name[:-3]: parts[name[:-3]] + parts[name] for name in parts if name.endswith(".kd")}


@cache
def library(target):
    """The build's kernels. Without the compiler's own objdump, they are compiled again."""
    command = [CACHE["MORI_CLANG_FOUND"], "-print-prog-name=llvm-objdump"]
    objdump = Path(subprocess.check_output(command, text=True).strip())
    is_own = objdump.resolve().parent == Path(command[0]).resolve().parent
    kernels = {}
    for program, folder in PROGRAMS.items():
        if is_own:
            kernels |= disassemble(objdump, image(program, target))
        else:
            kernels |= assemble(TOP / f"kernels/{folder}/{program}.c", target=target)
    return kernels


def spell(body, alphabet):
    pattern = "|".join(f"({instruction})" for _, instruction in alphabet)
    found = re.finditer(rf"^\s*(?:{pattern})", body, re.M)
    return "".join(alphabet[match.lastindex - 1][0] for match in found)


def image(program, target):
    return BUILD / f"kernels/mori_{program}_program.{target}"


def wrong_sequences(top, target="gfx942"):
    bodies = assemble(TOP / "tests/ep/sequences.c", top, target)
    kernels = {name: spell(body, LETTERS) for name, body in bodies.items()}
    return [
        f"{name} is {kernels[name]}; expected {pattern}"
        for name, pattern in SEQUENCES.items()
        if not re.search(pattern, kernels[name])
    ]


def unnoticed_damage():
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(TOP / "kernels", Path(folder, "kernels"))
        for name, damage in (("device/amd.h", DAMAGE), ("comm/send_queue.h", DOORBELL_DAMAGE)):
            header = Path(folder, "kernels", name)
            sound = header.read_text()
            for old, new in damage:
                header.write_text(sound.replace(old, new))
                if not wrong_sequences(folder):
                    yield f"nothing noticed '{new}' in place of '{old}'"
            header.write_text(sound)


def faults_in_doorbells():
    yield from wrong_sequences(TOP, "gfx950")
    for target in ("gfx942", "gfx950"):
        body = assemble(TOP / "tests/ep/sequences.c", target=target)["k_doorbell"]
        if "FxF" not in spell(body, TURNS):
            yield f"lanes ring their doorbells in one store on {target}"
        for name in (DISPATCHES[-1], COMBINES[-1], "mori_k_put_signal", "mori_k_barrier"):
            if not re.search(RINGING, spell(library(target)[name], LETTERS)):
                yield f"{name} rings no doorbell behind its fences on {target}"


def faults_in_ordering():
    for name, body in library("gfx942").items():
        letters = spell(body, LETTERS)
        if "?" in letters:
            yield f"{name} spills, or has an access that is generic or not for the whole system"
        if re.search("W[^w]", letters):
            yield f"{name} has a write-back with no wait after it"
    for name in EXCHANGES:
        letters = spell(library("gfx942")[name], LETTERS)
        for pattern in (r"wB", r"Ww+Aw+I", r"Ww+F", r"Pw", "z"):
            if not re.search(pattern, letters):
                yield f"{name} lacks {pattern}"
        if re.search(r"Ww+Bw*Ww+A", letters):
            yield f"every wave of {name} writes back before its block arrives"


def faults_in_loops():
    for name, body in library("gfx942").items():
        if ".amdhsa_user_sgpr_dispatch_ptr 0" not in body:
            yield f"{name} reads the dispatch packet, which is in host memory"
    for name, loops in LOOPS.items():
        letters = spell(library("gfx942")[name], MOVES)
        for what, pattern, least in loops:
            if (count := len(re.findall(pattern, letters))) < least:
                yield f"{name} has {what} {count} times; expected {least}"


def missing_gfx950_conversions():
    for names, instructions in [
        (DISPATCHES + COMBINES, ("v_cvt_pk_fp8_f32", "v_cvt_scalef32_pk_fp4_f32")),
        (COMBINES, ("v_cvt_pk_f32_fp8", "v_cvt_scalef32_pk_f32_fp4")),
    ]:
        for name in names:
            body = library("gfx950")[name]
            yield from (f"{name} lacks {each}" for each in instructions if each not in body)


def kernels_with_scratch():
    """In a code object's MessagePack notes, each kernel's name comes just before its scratch."""
    notes = rb"\.name.(\w+).\.private_segment_fixed_size(.)"
    for target in AMD:
        for program in PROGRAMS:
            kernels = re.findall(notes, image(program, target).read_bytes(), re.S)
            if not kernels:
                yield f"found no kernel in {program} for {target}"
            for name, size in kernels:
                if size != b"\0":
                    yield f"{name.decode()} uses scratch memory on {target}"


def faults_in_ptx():
    ordering = ["ld.acquire.sys", "st.release.sys", "activemask"]
    for target in NVIDIA:
        converting = ["cvt.rn.bf16x2.f32", "st.global.cs"]
        if target != "sm_80":
            converting += ["cvt.rn.satfinite.e4m3x2.f32", "cvt.rn.f16x2.e4m3x2"]
        for program, wanted in (("ep", ordering + converting), ("shmem", ordering), ("copy", [])):
            text = image(program, target).read_text()
            if ".local" in text:
                yield f"{program} keeps an array or its arguments in local memory on {target}"
            yield from (
                f"{program} lacks {each} on {target}" for each in wanted if each not in text
            )


def ptxas_spills():
    command = ["ptxas", "-v", "-arch=sm_90", "-maxrregcount=64", "-o", "/dev/null"]
    command += ["--entry", ",".join(SPILL_BYTES), image("ep", "sm_90")]
    text = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=True).stderr
    frames = dict(re.findall(r"properties for (\w+)\s+(\d+) bytes stack frame", text))
    for name, most in SPILL_BYTES.items():
        if int(frames[name]) > most:
            yield f"{name} spills {frames[name]} bytes; expected at most {most}"


def missing_images():
    binary = (BUILD / "mori").read_bytes()
    for target in AMD + NVIDIA:
        for built in (image(program, target) for program in PROGRAMS):
            if not built.exists() or built.read_bytes() not in binary:
                yield f"the binary lacks {built.name}"


def main():
    failed = False
    for name, target, find in [
        ("the binary has kernels for every GPU", "gfx950", missing_images),
        ("gfx942 releases, arrives and acquires", "gfx942", lambda: wrong_sequences(TOP)),
        ("a fence that is removed or weakened is noticed", "gfx942", unnoticed_damage),
        ("the library's gfx942 kernels keep those rules", "gfx942", faults_in_ordering),
        ("gfx942 and gfx950 fence a NIC's doorbell", "gfx950", faults_in_doorbells),
        ("their loops keep loads in flight, convert and stream", "gfx942", faults_in_loops),
        ("gfx950 converts fp8 and fp4", "gfx950", missing_gfx950_conversions),
        ("no AMD kernel uses scratch memory", "gfx950", kernels_with_scratch),
        ("the NVIDIA kernels order for the system, and convert", "sm_90", faults_in_ptx),
        ("dispatch and combine spill little on NVIDIA", "sm_90", ptxas_spills),
    ]:
        if find is ptxas_spills and not shutil.which("ptxas"):
            print(f"1..0 # SKIP {name}: there is no ptxas")
            continue
        if not CACHE.get(f"MORI_COMPILER_{target}"):
            print(f"1..0 # SKIP {name}: there is no compiler for {target}")
            continue
        faults = list(find())
        print(f"1..1\n{'not ok' if faults else 'ok'} - {name}", *faults, sep="\n# ")
        failed |= bool(faults)
    return failed


if __name__ == "__main__":
    sys.exit(main())
