"""What `nicctl show` prints, trailing blanks included."""
import json
import time

from .arguments import Rejected

PROFILE_FIELDS = (  # option, usual value, label
    ("ai-rate", 160, "Rate increase in AI phase"),
    ("rate-increase-byte-count", 431068, "Rate increase byte count"),
    ("alpha-update-g", 512, "Alpha update G value"),
    ("alpha-update-interval", 1, "Alpha update interval"),
    ("hai-rate", 300, "Rate increase in HAI phase"),
    ("initial-alpha-value", 64, "Initial alpha value"),
    ("rate-reduce-monitor-period", 1, "Rate reduce monitor period"),
    ("rate-increase-threshold", 1, "Rate increase threshold"),
    ("rate-increase-interval", 1, "Rate increase interval"),
    ("token-bucket-size", 800000, "Token bucket size"),
    ("cnp-dscp", 48, "DSCP value used for CNP"),
)


# A card's "module" and "fec" override these. FEC's counts are per second, on top of large totals.
USUAL_MODULE = {"cable": "Fiber", "pid": None, "celsius": 45, "warning": 75, "alarm": 80}
USUAL_FEC = {"type": "RS", "correctable": 4000, "uncorrectable": 0}


def identifier(card, kind):
    return f"0000000{('card', 'port', 'lif').index(kind) + 1}-0000-4242-8000-{card['serial']:012x}"


def title(card):
    return f"{identifier(card, 'card')} ({card['bdf']})"


def serial_number(card):
    return f"FPL{card['serial'] + 1:08}"


def field(label, column, value):
    return f"{label.ljust(column)}: {value}"


def ranges(values):
    runs = []
    for value in values:
        if runs and runs[-1][1] == value - 1:
            runs[-1][1] = value
        else:
            runs.append([value, value])
    return ", ".join(f"{low}-{high}" if high > low else f"{low}" for low, high in runs)


def bitmap(bits):
    return sum(1 << bit for bit in bits)


def qos(card, args):
    def columns(*cells):
        return "    " + "".join(str(c).ljust((10, 12, 10, 12)[i]) for i, c in enumerate(cells))

    groups = {priority: [] for priority in sorted(card["dscp"])}
    for dscp, priority in enumerate(card["dscp"]):
        groups[priority].append(dscp)
    yield from (f"NIC  : {title(card)}", "", f"Port : {identifier(card, 'port')}", "")
    yield from (field("  Classification type", 30, card["classification"] + " "), "")
    yield "  DSCP-to-priority :"
    for priority, dscps in groups.items():
        yield field("    DSCP bitmap", 30, f"0x{bitmap(dscps):016x} ==> priority : {priority}")
    for priority, dscps in groups.items():
        yield field("    DSCP", 30, f"{ranges(dscps)} ==> priority : {priority}")
    yield ""
    for dscp in card["ack_dscp"]:
        yield field("  DSCP-to-purpose", 30, f"{dscp} ==> rdma-ack")
    yield from ("", "  PFC :", field("    PFC priority bitmap", 30, hex(bitmap(card["no_drop"]))))
    yield field("    PFC no-drop priorities", 30, ",".join(map(str, card["no_drop"])) + " ")
    yield from ("", "  Scheduling :", "    " + "-" * 44,
                columns("Priority", "Scheduling", "Bandwidth", "Rate-limit"),
                columns("", "Type", "(in %age)", "(in Gbps)"), "    " + "-" * 44)
    for priority, (weight, limit) in sorted(card["scheduling"].items()):
        kind = ("DWRR", weight) if weight or not limit else ("strict", "N/A")
        yield columns(priority, *kind, limit or "N/A")


def dcqcn(card, args):
    if not card["ports"][0]["rdma"]:
        return
    yield from (f"NIC : {title(card)}", "-" * 90, "", field("Lif id", 43, identifier(card, "lif")),
                field("ROCE device", 43, card["ports"][0]["rdma"]))
    for number in [args.text("profile-id")] if "profile-id" in args else sorted(card["dcqcn"]):
        profile = card["dcqcn"].get(number)
        yield field("  DCQCN profile id", 43, number)
        yield field("  Status", 43, "Enabled" if profile else "Disabled")
        for option, _, label in PROFILE_FIELDS if profile else ():
            yield field(f"  {label}", 43, profile[option])
    yield "*" * 90


def module_fields(card):
    module = {**USUAL_MODULE, **card.get("module", {})}
    rows = [("Cable type", "cable_type", module["cable"]),
            ("Transceiver type", "transceiver_type", "QSFP_CMIS"),
            ("Transceiver PID", "transceiver_pid", module["pid"] or f"QSFP-{card['gbps']}G-DR4")]
    for kind in ("", "warning ", "alarm ") if module["cable"] == "Fiber" else ():
        label = f"Transceiver {kind}temperature"
        rows.append((f"{label} (in C)", label.lower().replace(" ", "_"),
                     str(module[kind.strip() or "celsius"])))
    return rows


def fec_of(card):
    return {**USUAL_FEC, **card.get("fec", {})}


def port_fields(card):
    """Rows of label, JSON key and value."""
    speed = ("speed", "port_speed", f"{card['gbps']}G")
    fec, lanes = ("FEC type", "fec_type", "RS"), ("Number of lanes", "number_of_lanes", "4")
    negotiation = ("Auto negotiation", "auto_negotiation", "disabled")
    link = "DOWN" if card["admin"] == "DOWN" else card["link"]
    return {"Spec": [("Type", "port_type", "ETH"), speed,
                     ("Admin state", "admin_state", card["admin"]), fec,
                     ("Pause type", "pause_type", card["pause"]), lanes, ("MTU", "mtu", "9216"),
                     ("TX pause", "tx_pause", card["tx"]), ("RX pause", "rx_pause", card["rx"]),
                     negotiation],
            "Status": [("Physical port", "physical_port", "1"),
                       ("Operational status", "operational_status", link),
                       (*fec[:2], fec_of(card)["type"]), lanes, speed, negotiation,
                       ("MAC address", "mac_address", card["ports"][0]["mac"]),
                       *module_fields(card)]}


def port(card, args):
    yield from (f"NIC  : {title(card)}", "", f"Port : {identifier(card, 'port')} (eth1/1)")
    for section, rows in port_fields(card).items():
        yield f"  {section}:"
        yield from (field(f"    {label}", 45, value) for label, _, value in rows)
    yield "-" * 85


def firmware(card, args):
    return [f"NIC : {title(card)}", "", field("Uboot-A", 31, card["firmware"]),
            field("Firmware-A", 31, card["firmware"]), "-" * 85]


def host_software(card):
    return [field("nicctl", 33, card["firmware"]),
            field("IPC driver", 33, card["firmware"].replace("-", ".")),
            field("ionic driver", 33, card["driver"])]


def card_table(cards):
    row = "{:40}{:15}{:10}{:14}{}".format
    return ["", "-" * 93, row("Id", "PCIe BDF", "ASIC", "F/W partition", "Serial number"), "-" * 93,
            *(row(identifier(c, "card"), c["bdf"], "salina", "A", serial_number(c)) for c in cards)]


def card_json(card):
    return {"pcie_bdf": card["bdf"], "eth_bdf": card["ports"][0]["bdf"],
            "product_name": card["model"], "serial_number": serial_number(card),
            "vendor_name": "AMD", "asic": "salina", "firmware_version": card["firmware"],
            "current_firmware_partition": "A", "next_boot_firmware_partition": "A"}


def port_json(card):
    entry = {"spec": {"id": identifier(card, "port"), "name": "eth1/1"}, "status": {}}
    for section, rows in port_fields(card).items():
        entry[section.lower()].update((key, value) for _, key, value in rows)
    return {"port": [entry]}


def statistics_json(card):
    counts = {f"rsfec_{kind}_word": str(5000 + int(fec_of(card)[kind] * time.monotonic()))
              for kind in ("correctable", "uncorrectable")}
    return {"port": [{"spec": {"id": identifier(card, "port")},
                      "statistics": {"frames_rx_bad_fcs": "0", **counts}}]}


def lif_json(card):
    first = card["ports"][0]
    return {"lif": [{"spec": {"id": identifier(card, "lif"), "mac_address": first["mac"],
                              "type": "host", "admin_state": "up", "rdma_mtu": "4096"},
                     "status": {"name": first["netdev"], "oper_state": card["link"].lower()}}]}


TEXT = {"qos": qos, "dcqcn": dcqcn, "port": port, "version firmware": firmware}
JSON = {"card": card_json, "port": port_json, "port statistics": statistics_json, "lif": lif_json}


def show(subject, cards, args):
    if "json" in args and subject in JSON:
        nics = [{"id": identifier(card, "card"), **JSON[subject](card)} for card in cards]
        return ["", json.dumps({"nic": nics}, indent=4).replace("/", "\\/")]
    if "json" not in args and subject in TEXT:
        return [line for card in cards for line in ("", *TEXT[subject](card, args))]
    if subject == "card":
        return card_table(cards)
    raise Rejected("Invalid input: the stand-in has no such output")
