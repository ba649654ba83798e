"""Broadcom's niccli, with the syntax of releases after 233, and the older get_qos and getqos."""
from .arguments import Arguments, Rejected

ERROR_PREFIX, ERROR_STATUS, INJECTED_ERROR = "ERROR:", 1, "The firmware did not answer"
VALUED = {"dev", "getoption", "setoption", "value", "scope"}
FLAGS = {"list", "list_devices", "ets", "ingress", "cosq", "show", "version"}
ALIASES = {"i": "dev", "l": "list", "listdev": "list_devices"}


def first_state(configured):
    """`tc` gives each priority's class; `app` has rows of priority, selector and protocol."""
    state = {"tc": [0] * 8, "weights": [100], "pfc": [], "app": [],
             "nvm": {"dcbx_mode": "Disabled", "lldp_nearest_bridge": "Disabled",
                     "pcie_relaxed_ordering": "Enabled", "performance_profile": "RoCE",
                     "support_rdma": "True"}}
    if configured:
        state["tc"][3], state["tc"][6] = 1, 2
        state.update(weights=[10, 90, 0], pfc=[3], app=[[6, 5, 48], [3, 5, 26], [3, 3, 4791]])
    return state


def short_list(functions):
    yield ""
    yield "     BoardId(Rev)    MAC Address        FwVersion    PCIAddr        Type   Mode"
    for index, (card, port) in functions.items():
        yield (f"{index:3}) {card['model'] + '(B1)':16}{port['mac'].upper():19}"
               f"{card['firmware']:13}{port['bdf'].upper():15}NIC    PCI")


def long_list(functions, cards):
    for index, (card, port) in functions.items():
        yield (f"{index}) Broadcom {card['model']} {card['gbps']}G PCIe Ethernet NIC "
               f"(Adp#{cards.index(card) + 1} Port#{card['ports'].index(port) + 1})")
        for label, key in ("Device Interface", "netdev"), ("MAC Address", "mac"), (
                "PCI Address", "bdf"):
            yield f"    {label:42}: {port[key]}"
        yield ""


def summary(card, port):
    rows = [("Interface Name", port["netdev"]), ("PCI Address", port["bdf"]),
            ("Chip Number", card["model"])]
    rows += [(f"{part} Version", card["firmware"])
             for part in ("Firmware", "RoCE Firmware", "Active Package")]
    return [f"{label:36}: {value}" for label, value in rows]


def ets(card):
    def detail(label, items):
        return f"{'':9}{label}: {' '.join(items)}"

    weights = card["weights"]
    yield "IEEE 8021QAZ ETS Configuration TLV:"
    yield detail("PRIO_MAP", (f"{priority}:{tc}" for priority, tc in enumerate(card["tc"])))
    yield detail("TC Bandwidth", (f"{weight}%" for weight in weights))
    yield detail("TSA_MAP", (f"{tc}:" + ("ets" if w else "strict") for tc, w in enumerate(weights)))
    yield "IEEE 8021QAZ PFC TLV:"
    yield detail("PFC enabled", map(str, card["pfc"] or ["none"]))
    yield "IEEE 8021QAZ APP TLV:"
    for index, (priority, selector, protocol) in enumerate(card["app"]):
        yield f"{'':9}APP#{index}:"
        yield detail(" Priority", [str(priority)])
        yield detail(" Sel", [str(selector)])
        yield detail(" DSCP" if selector == 5 else " UDP or DCCP", [str(protocol)])
        yield ""
    yield "TC Rate Limit:" + " 100%" * len(weights) + " 0%" * (8 - len(weights))


def queues(card):
    yield " TC   State     Mode"
    for tc in range(len(card["weights"])):
        paused = any(card["tc"][priority] == tc for priority in card["pfc"])
        yield f"{tc:3}   Enabled   " + ("Lossless" if paused else "Lossy")


def nvm(card, args):
    name = args.text("setoption" if "setoption" in args else "getoption")
    if name not in card["nvm"]:
        raise Rejected(f"Option {name} is not supported")
    if "setoption" in args:
        card["nvm"][name] = args.text("value")
    return [f"{name} = {card['nvm'][name]}"]


def is_change(args):
    return any(arg.lstrip("-").startswith("setoption") for arg in args)


def run(cards, args):
    args = Arguments(args, VALUED, FLAGS, ALIASES)
    functions = dict(enumerate(((card, port) for card in cards for port in card["ports"]), 1))
    if "version" in args:
        return ["NIC CLI v237.1.137.0"]
    if "list" in args:
        return list(short_list(functions))
    if "list_devices" in args:
        return list(long_list(functions, cards))
    wanted = args.text("dev").lower()
    found = [pair for index, pair in functions.items() if wanted in (str(index), pair[1]["bdf"])]
    if not found:
        raise Rejected(f"Device {wanted} was not found")
    card, port = found[0]
    if args.words == ["show"]:
        return summary(card, port)
    if args.words == ["nvm"]:
        return nvm(card, args)
    if args.words in (["get_qos"], ["getqos"]):
        return list(ets(card))
    if args.words == ["qos"] and "show" in args and ("cosq" in args or "ets" in args):
        return list(queues(card) if "cosq" in args else ets(card))
    raise Rejected("Invalid command")
