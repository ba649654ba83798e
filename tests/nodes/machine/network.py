"""Netdevs, bonds, routes and their sysctls."""
from . import congestion

ROUTE_COLUMNS = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT".split()


def add_sysctls(tree, name):
    tree.files(f"proc/sys/net/ipv4/conf/{name}",
               {"arp_announce": 1, "arp_ignore": 2, "rp_filter": 2})


def add_netdev(machine, tree, name, parent, mac, mtu, gbps, kind=1):
    add_sysctls(tree, name)
    index = machine.next_number("ifindex") + 2
    return tree.device("net", name, parent, {
        "address": mac, "carrier": 1, "carrier_changes": 1, "dev_port": 0, "duplex": "full",
        "flags": "0x1003", "ifindex": index, "iflink": index, "mtu": mtu, "operstate": "up",
        "speed": gbps * 1000, "statistics/rx_crc_errors": 0, "type": kind})


def add_port(machine, tree, port):
    infiniband = machine.is_infiniband(port.card)
    path = add_netdev(machine, tree, port.netdev, port.pci.path, port.mac,
                      4092 if infiniband else port.mtu, port.gbps, 32 if infiniband else 1)
    if not port.physical and not infiniband:
        tree.file(f"{path}/phys_port_name", f"p{port.pci.number}")
        congestion.render_netdev(machine, tree, port, path)
    return path


def add_bond(machine, tree, members):
    first = next(iter(members))
    path = add_netdev(machine, tree, first.bond, None, first.mac, first.mtu,
                      sum(port.gbps for port in members))
    tree.file(f"{path}/uevent", ["DEVTYPE=bond", f"INTERFACE={first.bond}"])
    tree.files(f"{path}/bonding", {"mode": "802.3ad 4", "mii_status": "up",
                                   "slaves": " ".join(port.netdev for port in members)})
    for port, member in members.items():
        tree.symlink(f"{path}/lower_{port.netdev}", member)
        tree.symlink(f"{member}/upper_{first.bond}", path)
        tree.symlink(f"{member}/master", path)
        tree.files(f"{member}/bonding_slave", {"state": "active", "mii_status": "up"})


def routes(netdev, address, default):
    """Rows of /proc/net/route for a /24, and for a default route through its last host."""
    def row(destination, gateway, flags, mask):
        cells = f"{netdev} {destination:08X} {gateway:08X} {flags:04X} 0 0 0 {mask:08X} 0 0 0"
        return cells.replace(" ", "\t")

    subnet = int.from_bytes(bytes(address[:3]), "little")
    return [row(0, 254 << 24 | subnet, 3, 0)] * default + [row(subnet, 0, 1, 0xFFFFFF)]


def render(machine, tree):
    table = ["\t".join(ROUTE_COLUMNS)]
    add_sysctls(tree, "all")
    add_sysctls(tree, "default")
    tree.device("net", "lo", None, {"address": "00:00:00:00:00:00", "flags": "0x9", "ifindex": 1,
                                    "mtu": 65536, "operstate": "unknown", "type": 772})
    if machine.container == "kubernetes":
        add_netdev(machine, tree, "eth0", None, "02:6d:00:01:00:01", 1450, 10)
        table += routes("eth0", (10, 244, 1, 7), True)
    for card in machine.cards:
        for port in card.ports:
            port.netdev = port.netdev or (
                "ib" if machine.is_infiniband(card) else "en") + port.pci.udev_name
        paths = {port: add_port(machine, tree, port)
                 for port in card.ports if card.bound and port.passed_in}
        members = {port: path for port, path in paths.items() if port.bond}
        if members:
            add_bond(machine, tree, members)
        for port in paths:
            if not port.bond or port is card.ports[0]:
                table += routes(port.bond or port.netdev, port.address, port.default_route)
    tree.file("proc/net/route", table)
