#!/usr/bin/env python3
"""usage: perfetto.py LIBRARY TRACE -- Perfetto's trace processor must find all, and no fault.

Debian ships the processor only as Chromium's libtest_trace_processor.so, whose C++ is called here
with libc++'s layouts.
"""

import ctypes
import json
import sys
from collections import Counter
from pathlib import Path

WORD = ctypes.sizeof(ctypes.c_size_t)
Triple = ctypes.c_size_t * 3
CLASS = "4base4test22TestTraceProcessorImpl"
CREATE = f"_ZN{CLASS}C1Ev"
PARSE = f"_ZN{CLASS}10ParseTraceERKNSt3__16vectorIcNS2_9allocatorIcEEEE"
QUERY = (
    f"_ZNK{CLASS}12ExecuteQueryERKNSt3__112basic_stringIcNS2_11char_traitsIcEENS2_9allocatorIcEEEE"
)
STATUS_OK = 1


def items(vector):
    """The addresses in a vector of strings or of vectors."""
    begin, end, _ = Triple.from_address(vector)
    return range(begin, end, 3 * WORD)


def text(string):
    first, size, data = Triple.from_address(string)
    if not first & 1:
        data, size = string + 1, (first & 0xFF) >> 1
    return ctypes.string_at(data, size).decode()


class Processor:
    def __init__(self, library, trace):
        self.library, self.this = ctypes.CDLL(library), ctypes.create_string_buffer(4096)
        self.library[CREATE](self.this)
        data, status = ctypes.create_string_buffer(trace), ctypes.c_size_t()
        end = ctypes.addressof(data) + len(trace)
        self.library[PARSE](ctypes.byref(status), self.this, Triple(end - len(trace), end, end))
        assert status.value == STATUS_OK, "Perfetto refuses the file"

    def query(self, sql):
        data, result = ctypes.create_string_buffer(sql.encode()), (Triple * 2)()
        string = Triple(2 * len(sql) + 1, len(sql), ctypes.addressof(data))
        self.library[QUERY](result, self.this, string)
        rows, error = map(ctypes.addressof, result)
        assert not text(error), text(error)
        return [[text(cell) for cell in items(row)] for row in items(rows)][1:]


def main():
    trace = Path(sys.argv[2]).read_bytes()
    processor, events = Processor(sys.argv[1], trace), json.loads(trace)["traceEvents"]

    faults = processor.query("select name, value from stats where severity != 'info' and value > 0")
    assert not faults, faults
    assert processor.query("select count(*) from slice where dur < 0") == [["0"]], "a span is open"
    found = Counter(name for (name,) in processor.query("select name from slice"))
    written = Counter(event["name"] for event in events if event["ph"] in "XBbi")
    assert written and found == written, (found - written, written - found)
    processes = processor.query("select pid, name from process where pid > 0")
    named = [[str(e["pid"]), e["args"]["name"]] for e in events if e["name"] == "process_name"]
    assert sorted(processes) == sorted(named), (processes, named)
    print(f"{found.total()} slices in {len(processes)} processes")


if __name__ == "__main__":
    main()
