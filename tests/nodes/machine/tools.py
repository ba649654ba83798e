"""DIR/tools: the vendor tools' stand-ins with their first state, and an index for the tests."""
import json
import os

from standins import mlxconfig, niccli, nicctl

SOURCE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
LAUNCHER = """#!/usr/bin/python3 -IS
import sys
sys.path.insert(0, {source!r})
from standins import call, {tool}
sys.exit(call.answer({tool}, sys.argv))"""


def card_state(machine, card):
    ports = [port for port in card.ports if not port.physical]
    if card.vendor.tool == "mlxconfig":
        # The vendor's driver has a switch of its own in ecn/, which is the one left off.
        settings = mlxconfig.first_state(machine.configured or not machine.inbox, len(ports),
                                         machine.is_infiniband(card))
    else:
        settings = {"nicctl": nicctl, "niccli": niccli}[card.vendor.tool].first_state(
            machine.configured)
    return {"serial": ports[0].serial, "bdf": card.pci.bdf, "model": card.model.name,
            "firmware": card.model.firmware, "driver": card.vendor.version, "gbps": card.model.gbps,
            "ports": [{"bdf": port.pci.bdf, "rdma": port.name if port.has_rdma else None,
                       "netdev": port.netdev, "mac": port.mac} for port in ports], **settings}


def render(machine, tree):
    state = {card.vendor.tool: [] for card in machine.fabric + machine.cards if card.vendor.tool}
    for card in machine.cards:
        if card.bound and card.vendor.tool:
            state[card.vendor.tool].append(card_state(machine, card))
    tree.files("tools", {"state.json": json.dumps(state, sort_keys=True), "calls.log": b""}, 0o666)
    if machine.container != "kubernetes":
        for tool in state:
            tree.file(f"tools/{tool}", LAUNCHER.format(source=SOURCE, tool=tool), 0o755)
    if machine.configured and not machine.infiniband and machine.container != "kubernetes":
        tree.file("var/lib/mori/class", ["MORI_RDMA_SL=3", "MORI_RDMA_TC=104"])
    tree.file("tools/parts", [f"gpu{gpu.bay} {gpu.pci.bdf}" for gpu in machine.gpus] + [
        f"{port.name or '-'} {port.pci.bdf} {port.netdev}" for port in machine.ports])
