"""amdgpu's gpu_metrics, from the fields of kgd_pp_interface.h, so that struct finds the offsets."""
import struct

# A field is its name, its struct format, the minor versions that have it, and its id in 1.9.
ALL, OLD, NEW = range(4, 10), (4, 5), range(6, 10)
FIELDS = [
    ("hotspot", "H", ALL, 0), ("memory", "H", ALL, 1), ("regulator", "H", ALL, 2),
    ("watts", "H", ALL, 3), ("gfx_busy", "H", ALL, 4), ("umc_busy", "H", ALL, 5),
    ("vcn_busy", "4H", OLD, None), ("jpeg_busy", "32H", (5,), None),
    ("memory_bandwidth", "Q", (7, 8, 9), 6), ("energy", "Q", ALL, 7), ("clock", "Q", ALL, 8),
    ("throttle_status", "I", OLD, None), ("cycles", "I", NEW, 9), ("prochot", "I", NEW, 10),
    ("ppt", "I", NEW, 11), ("socket_heat", "I", NEW, 12), ("regulator_heat", "I", NEW, 13),
    ("memory_heat", "I", NEW, 14), ("clock_lock", "I", ALL, 15),
    ("pcie_lanes", "H", ALL, 16), ("pcie_speed", "H", ALL, 17),
    ("xgmi_lanes", "H", ALL, 18), ("xgmi_speed", "H", ALL, 19),
    ("gfx_total", "I", ALL, 20), ("memory_total", "I", ALL, 21),
    ("pcie_total", "Q", ALL, 22), ("pcie_now", "Q", ALL, 23), ("recoveries", "Q", ALL, 24),
    ("replays", "Q", ALL, 25), ("rollovers", "Q", ALL, 26),
    ("naks_sent", "I", range(5, 10), 27), ("naks_received", "I", range(5, 10), 28),
    ("xgmi_read", "8Q", ALL, 29), ("xgmi_written", "8Q", ALL, 30),
    ("xgmi_states", "8H", (7, 8, 9), 31), ("timestamp", "Q", ALL, 32),
    ("gfx_clocks", "8H", ALL, 33),
]
SIZES = {4: 288, 5: 360, 6: 1664, 7: 2208, 8: 3872}
TYPES = {"H": 2, "I": 4, "Q": 6}
UP, DOWN, DISABLED = 1, 0, 0xFFFF


def numbers(form, value):
    """What a GPU does not report is all ones."""
    if value is None:
        return [256 ** struct.calcsize(form[-1]) - 1] * int(form[:-1] or 1)
    return value if isinstance(value, list) else [value]


def pack(minor, values):
    fields = [(form, tag, numbers(form, values.get(name)))
              for name, form, versions, tag in FIELDS if minor in versions]
    if minor == 9:
        body = b"".join(struct.pack(f"<Q{form}", TYPES[form[-1]] << 20 | tag << 10 | len(own), *own)
                        for form, tag, own in fields)
        return struct.pack("<HBBi", 8 + len(body), 1, minor, len(fields)) + body
    return struct.pack("@HBB" + "".join(form for form, _, _ in fields), SIZES[minor], 1, minor,
                       *(number for _, _, own in fields for number in own)
                       ).ljust(SIZES[minor], b"\xff")
