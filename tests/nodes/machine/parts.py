"""What a machine is made of. A bay is one PCIe switch, with a GPU and a NIC below it."""
from . import catalog

BAYS = 8


class Port:
    """One PCI function of a card."""

    def __init__(self, card, name):
        self.card = card
        self.serial = card.machine.next_number("port")
        self.name = name  # of its RDMA device
        self.has_rdma = name is not None
        self.netdev = None  # named after its PCI address unless set
        self.bond = None
        self.gbps = card.model.gbps
        self.mtu = 9000
        self.address = (10, 10 + self.serial, 0, 1)
        self.mac = f"02:6d:00:00:{self.serial:02x}:01"
        self.default_route = False
        self.physical = None  # the parent port, on a virtual function
        self.passed_in = True  # whether its netdev and device node are visible
        self.pci = None


class Card:
    def __init__(self, machine, model, bay, slot):
        """`slot` is the port of the bay's switch; None puts the card on a root port of its own."""
        self.machine, self.model, self.bay, self.slot = machine, model, bay, slot
        self.ports = []
        self.bound = True
        self.pci = None  # the function by which the vendor's tool knows the card

    @property
    def vendor(self):
        return self.model.vendor

    def add_port(self, rdma=True):
        prefix = self.vendor.prefix
        name = f"{prefix}{self.machine.next_number(prefix)}" if rdma else None
        self.ports.append(Port(self, name))
        return self.ports[-1]


class Gpu:
    def __init__(self, bay):
        self.bay = bay
        self.passed_in = True
        self.pci = None


class Machine:
    def __init__(self, vendor):
        self.vendor = vendor
        self.numbers = {}
        self.cards = []
        self.fabric = [self.add_card(catalog.CURRENT[vendor], bay, 1) for bay in range(BAYS)]
        self.gpus = [Gpu(bay) for bay in range(BAYS)]
        self.partitions = 1
        self.metrics = 7  # the minor version of gpu_metrics
        self.aca = self.gpu_vf = False
        self.unloaded = set()
        self.container = None  # or "docker", "kubernetes"
        self.user = 0
        self.admin = True  # has CAP_SYS_ADMIN
        self.configured = True
        self.virtual = self.domains = self.last_bus_open = False
        self.auxiliary = self.infiniband = self.inbox = False
        self.rename = None  # a function of a port, applied once it has a PCI address

    def next_number(self, series):
        self.numbers[series] = self.numbers.get(series, -1) + 1
        return self.numbers[series]

    def add_card(self, model, bay, slot):
        self.cards.append(Card(self, model, bay, slot))
        self.cards[-1].add_port()
        return self.cards[-1]

    @property
    def ports(self):
        return [port for card in self.cards for port in card.ports]

    @property
    def sockets(self):
        return 1 if self.virtual else 2

    def socket(self, bay):
        return bay * self.sockets // BAYS

    def cpus(self, socket):
        count = 96 // self.sockets
        return range(socket * count, (socket + 1) * count)

    def is_infiniband(self, card):
        return self.infiniband and card in self.fabric
