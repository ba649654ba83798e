"""One call of a stand-in: log it, inject the faults in DIR/tools/faults, and keep the state.

The syntax of that file is described above tool_fault in nodes.bash.
"""
import fcntl
import json
import os
import time

from .arguments import Rejected

HANG_S = 600
GARBAGE = b"\x1b[2J\xff\xfe?? 0x7f3a : : ==> %s%n\n\x00\x07 lorem 42 ipsum\n"
EFFECTS = "fail", "lie", "ignore", "garbage", "hang", "delay"


def locked(path):
    file = open(path, "r+")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def selects(condition, counts, line):
    key, _, value = condition.partition("=")
    if key == "match":
        return value in line
    count = counts[key]
    return count >= int(value[:-1]) if value.endswith("+") else count == int(value)


def log_and_find_faults(folder, line, change):
    """Returns {effect: its value}. The log's lock also guards the count of calls."""
    with locked(f"{folder}/calls.log") as log:
        log.seek(0, os.SEEK_END)
        print(line, file=log, flush=True)
        if not os.path.exists(f"{folder}/faults"):
            return {}
        with open(f"{folder}/faults.seen", "a+") as seen:
            seen.write("c" if change else "r")
            seen.seek(0)
            history = seen.read()
    counts = {"call": len(history), "change": history.count("c") if change else 0}
    effects = {}
    with open(f"{folder}/faults") as faults:
        for fault in filter(str.strip, faults):
            head, text, tail = fault.rstrip("\n").partition(" match=")
            effect, *conditions = head.split() + [f"match={tail}"] * bool(text)
            name, _, value = effect.partition("=")
            if name not in EFFECTS:
                raise ValueError(f"unknown fault: {fault}")
            if all(selects(condition, counts, line) for condition in conditions):
                effects[name] = value
    return effects


def move_link(root, old, new):
    """sysfs follows a card's admin state, and counts a flap when its pause type changes."""
    flapped = any(old.get(key) != new.get(key) for key in ("pause", "rx", "tx"))
    port = new["ports"][0]
    counter = f"{root}/sys/class/net/{port['netdev']}/carrier_changes"
    if flapped and os.path.exists(counter):
        with open(counter, "r+") as file:
            count = int(file.read())
            file.seek(0)
            print(count + 2, file=file)
    if old.get("admin") != new.get("admin"):
        with open(f"{root}/sys/class/infiniband/{port['rdma']}/ports/1/state", "w") as file:
            print("4: ACTIVE" if new["admin"] == "UP" else "1: DOWN", file=file)


def run(tool, name, folder, args, keep):
    with locked(f"{folder}/state.json") as file:
        state = json.load(file)
        before = json.loads(json.dumps(state[name]))
        lines = tool.run(state[name], args)
        if keep:
            for old, new in zip(before, state[name], strict=True):
                move_link(os.path.dirname(folder), old, new)
            # One write, padded over the old text, so that a kill cannot leave half a file.
            text = (json.dumps(state, sort_keys=True) + "\n").encode()
            os.pwrite(file.fileno(), text.ljust(os.fstat(file.fileno()).st_size), 0)
            os.ftruncate(file.fileno(), len(text))
    return lines


def answer(tool, argv):
    folder, name = os.path.split(os.path.realpath(argv[0]))
    args = argv[1:]
    change = tool.is_change(args)
    effects = log_and_find_faults(folder, " ".join([name, *args]), change)
    time.sleep(HANG_S if "hang" in effects else float(effects.get("delay", 0)))
    if "garbage" in effects:
        os.write(1, GARBAGE)
        return 0
    try:
        if "fail" in effects or "lie" in effects:
            raise Rejected(tool.INJECTED_ERROR)
        lines = run(tool, name, folder, args, change and "ignore" not in effects)
    except Rejected as error:
        print(tool.ERROR_PREFIX, error)
        return 0 if "lie" in effects else tool.ERROR_STATUS
    print("\n".join(lines))
    return 0
