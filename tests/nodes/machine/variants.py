"""Structural differences from the plain machine. To add one, write a function under @variant.

They are applied in this file's order, whatever the order asked for. A parameter is the text after
"=". Faults that are one file's content are left to the tests.
"""
from . import catalog

TABLE = {}


def variant(function):
    TABLE[function.__name__.replace("_", "-")] = function
    return function


def summary():
    return [f"  {name:<15}{function.__doc__}" for name, function in TABLE.items()]


def apply(machine, requests):
    requests = [request.split("=", 1) for request in requests]
    for name, *_ in requests:
        if name not in TABLE:
            raise ValueError(f"no variant is named '{name}'; see --help")
    for name, *value in sorted(requests, key=lambda request: list(TABLE).index(request[0])):
        try:
            TABLE[name](machine, *value)
        except (TypeError, LookupError) as error:
            raise ValueError(f"wrong use of {name}: {TABLE[name].__doc__}") from error


@variant
def generations(machine):
    """NICs 4 to 7 are the vendor's previous model, at 200 Gb/s"""
    for card in machine.fabric[4:]:
        card.model = catalog.PREVIOUS[machine.vendor]
        card.ports[0].gbps = card.model.gbps


@variant
def vm(machine):
    """a virtual machine: every device on bus 0, with meaningless link values"""
    machine.virtual = True


@variant
def vm_tie(machine):
    """a virtual machine whose NICs 4 to 7 are another vendor's (mlx5, or bnxt beside mlx5)"""
    vm(machine)
    for number, card in enumerate(machine.fabric[4:]):
        card.model = catalog.CURRENT[catalog.OTHER_VENDOR[machine.vendor]]
        card.ports[0].name = f"{card.vendor.prefix}{number}"
        machine.numbers[card.vendor.prefix] = number


@variant
def mgmt_no_route(machine):
    """two 25 Gb/s mlx5 ports, eno1 and eno2, on a root port of their own"""
    card = machine.add_card(catalog.MANAGEMENT, 0, None)
    card.add_port()
    for number, port in enumerate(card.ports, 1):
        port.netdev, port.mtu = f"eno{number}", 1500


@variant
def mgmt(machine):
    """the same, with the default route through eno1"""
    mgmt_no_route(machine)
    machine.cards[-1].ports[0].default_route = True


@variant
def storage(machine):
    """another vendor's 200 Gb/s NIC beside GPUs 0 and 4 (mlx5, or bnxt beside mlx5)"""
    for bay in 0, 4:
        machine.add_card(catalog.PREVIOUS[catalog.OTHER_VENDOR[machine.vendor]], bay, 2)


@variant
def spare(machine, bays="04"):
    """=NN...: a card with the fabric's PCI id and another subsystem id beside those GPUs (04)"""
    for bay in bays:
        machine.add_card(catalog.CURRENT[machine.vendor]._replace(subsystem=7, gbps=200),
                         int(bay), 2)


@variant
def bond(machine):
    """each NIC has two ports in bondN, and an RDMA device on function 0 only"""
    for number, card in enumerate(machine.fabric):
        card.add_port(rdma=False)
        card.ports[0].name = f"{card.vendor.bond_prefix}{number}"
        for port in card.ports:
            port.bond, port.gbps = f"bond{number}", card.model.gbps // 2


@variant
def pod(machine):
    """a Kubernetes pod: each NIC has a VF (devices 8 to 15); it was given 8 and 9, and no tools"""
    machine.container, machine.admin = "kubernetes", False
    for port in machine.ports:
        port.passed_in = False
    for number, card in enumerate(machine.fabric):
        port = card.add_port()
        port.physical, port.passed_in = card.ports[0], number < 2
        port.netdev = f"net{number + 1}"


@variant
def container(machine, gpus="2"):
    """=N: a Docker container on the host's network that may use N (2) of the GPUs"""
    machine.container = "docker"
    for gpu in machine.gpus[int(gpus):]:
        gpu.passed_in = False


@variant
def non_root(machine):
    """user 1000: no capabilities, 64 bytes of config space, nothing in debugfs or configfs"""
    machine.user, machine.admin = 1000, False


@variant
def renamed(machine, style="path"):
    """RDMA devices are named by address (rocep6s0); with =site, rdma7 down to rdma0"""
    machine.rename = {"path": lambda port: f"roce{port.pci.udev_name}",
                      "site": lambda port: f"rdma{port.serial ^ 7}"}[style]


@variant
def vanished(machine, number):
    """=N: NIC N is gone from the PCI bus; the others keep their names"""
    machine.cards.remove(machine.fabric[int(number)])


@variant
def no_rdma(machine, number):
    """=N: NIC N has its netdev and no RDMA device"""
    for port in machine.fabric[int(number)].ports:
        port.has_rdma = False


@variant
def unbound(machine, number):
    """=N: NIC N is on the PCI bus with no driver, netdev or RDMA device"""
    no_rdma(machine, number)
    machine.fabric[int(number)].bound = False


@variant
def no_driver(machine):
    """the vendor's RDMA module is not loaded"""
    vendor = catalog.CURRENT[machine.vendor].vendor
    machine.unloaded.add(vendor.rdma_module)
    for port in machine.ports:
        port.has_rdma &= port.card.vendor != vendor


@variant
def no_nics(machine):
    """none of the eight NICs"""
    machine.cards = [card for card in machine.cards if card not in machine.fabric]


@variant
def no_gpus(machine):
    """no GPUs and no amdgpu"""
    machine.gpus = []


@variant
def lost_gpus(machine, bays="0123"):
    """=NN...: those GPUs (0123) are gone from the PCI bus, and their NICs are still there"""
    machine.gpus = [gpu for gpu in machine.gpus if str(gpu.bay) not in bays]


@variant
def gpu_vf(machine):
    """a virtual machine whose GPUs are VFs: no RAS files or serial, limits of 0, xGMI all down"""
    vm(machine)
    machine.gpu_vf = True


@variant
def aca(machine):
    """the RAS counts are in aca_BLOCK, as later drivers have them, and not in BLOCK_err_count"""
    machine.aca = True


@variant
def metrics(machine, minor="5"):
    """=MINOR: gpu_metrics has version 1.MINOR, from 4 to 9 (5), and not 1.7"""
    machine.metrics = {str(known): known for known in range(4, 10)}[minor]


@variant
def cpx(machine):
    """each GPU is split into eight partitions"""
    machine.partitions = 8


@variant
def domains(machine):
    """GPU N and its NIC are in PCI domain N + 1, and the bus numbers repeat"""
    machine.domains = True


@variant
def bus_ff(machine):
    """the bridges above the last NIC have subordinate bus 0xff"""
    machine.last_bus_open = True


@variant
def aux(machine):
    """RDMA devices hang from an auxiliary device below the PCI function"""
    machine.auxiliary = True


@variant
def infiniband(machine):
    """native InfiniBand (mlx5 only)"""
    if machine.vendor != "mlx5":
        raise ValueError("only mlx5 has native InfiniBand")
    machine.infiniband = True


@variant
def inbox(machine):
    """the kernel's own NIC drivers: no module version, ecn/ or configfs; debugfs instead"""
    machine.inbox = True


@variant
def unconfigured(machine):
    """no lossless class, and DCQCN off"""
    machine.configured = False
