"""RDMA devices, their ports and their verbs nodes."""
from . import congestion

RATES = {25: "1X EDR", 100: "4X EDR", 200: "4X HDR", 400: "4X NDR"}
V1, V2 = "IB/RoCE v1", "RoCE v2"
GID_SLOTS = 8
PORT_COUNTERS = ("excessive_buffer_overrun_errors", "link_downed", "link_error_recovery",
                 "local_link_integrity_errors", "port_rcv_data", "port_rcv_errors",
                 "port_xmit_data", "port_xmit_discards", "symbol_error")


def guid(port):
    return f"006d:00ff:fe00:{port.serial:02x}{port.address[3]:02x}"


def gids(machine, port):
    link_local = f"fe80:0000:0000:0000:{guid(port)}"
    if machine.is_infiniband(port.card):
        return [(link_local, V1)]
    if not port.passed_in:  # the addresses belong to another network namespace
        return []
    mapped = "0000:0000:0000:0000:0000:ffff:{:02x}{:02x}:{:02x}{:02x}".format(*port.address)
    versions = (V2,) if port.card.vendor.name == "ionic" else (V1, V2)
    return [(gid, version) for gid in (link_local, mapped) for version in versions]


def write_port(machine, tree, port, path):
    infiniband = machine.is_infiniband(port.card)
    gbps = port.card.model.gbps
    tree.files(path, {
        "state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": f"{gbps} Gb/sec ({RATES[gbps]})",
        "link_layer": "InfiniBand" if infiniband else "Ethernet", "pkeys/0": "0xffff",
        "lid": hex((port.serial + 2) * infiniband), "sm_lid": hex(infiniband),
        "hw_counters/lifespan": 10,
        **{f"hw_counters/{name}": 0 for name in port.card.vendor.counters},
        **{f"counters/{name}": 0 for name in PORT_COUNTERS}})
    tree.folder(f"{path}/gid_attrs/types")
    tree.folder(f"{path}/gid_attrs/ndevs")
    used = gids(machine, port)
    for slot, (gid, version) in enumerate(used):
        tree.files(path, {f"gids/{slot}": gid, f"gid_attrs/types/{slot}": version})
        if not infiniband:
            tree.file(f"{path}/gid_attrs/ndevs/{slot}", port.bond or port.netdev)
    for slot in range(len(used), GID_SLOTS):
        tree.file(f"{path}/gids/{slot}", "0000" + ":0000" * 7)


def add_auxiliary(tree, port):
    name = f"{port.card.vendor.auxiliary}.{port.serial}"
    path = f"{port.pci.path}/{name}"
    tree.file(f"{path}/uevent", f"MODALIAS=auxiliary:{port.card.vendor.auxiliary}")
    tree.symlink(f"{path}/subsystem", "sys/bus/auxiliary")
    tree.symlink(f"sys/bus/auxiliary/devices/{name}", path)
    return path


def write_device(machine, tree, port):
    card, verbs = port.card, f"uverbs{port.serial}"
    parent = add_auxiliary(tree, port) if machine.auxiliary else port.pci.path
    path = tree.device("infiniband", port.name, parent, {
        "fw_ver": card.model.firmware, "node_desc": f"node1 {port.name}", "node_type": "1: CA",
        "node_guid": guid(port), "sys_image_guid": guid(card.ports[0])})
    tree.device("infiniband_verbs", verbs, parent, {
        "ibdev": port.name, "abi_version": 1 if machine.inbox else card.vendor.abi,
        "dev": f"231:{192 + port.serial}"})
    if port.passed_in:
        tree.device_node(f"infiniband/{verbs}")
    write_port(machine, tree, port, f"{path}/ports/1")
    congestion.render_rdma(machine, tree, port, path)


def render(machine, tree):
    if not machine.cards:
        return
    tree.folder("sys/class/infiniband")
    tree.file("sys/class/infiniband_verbs/abi_version", 6)
    tree.device_node("infiniband/rdma_cm")
    for port in machine.ports:
        if port.name and machine.rename:
            port.name = machine.rename(port)
        if port.has_rdma:
            write_device(machine, tree, port)
