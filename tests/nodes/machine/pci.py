"""The PCI tree: gives every part an address, and writes sysfs with its config space."""
from .parts import BAYS

ENDPOINT, ROOT, UPSTREAM, DOWNSTREAM = 0, 4, 5, 6
BRIDGE, ETHERNET, INFINIBAND, ACCELERATOR = 0x060400, 0x020000, 0x020700, 0x120000
GIGATRANSFERS = {1: "2.5", 2: "5.0", 3: "8.0", 4: "16.0", 5: "32.0"}
PCIE, AER, ACS = 0x40, 0x100, 0x148  # where the capabilities are
CORRECTABLE = "RxErr BadTLP BadDLLP Rollover Timeout NonFatalErr CorrIntErr HeaderOF".split()
UNCORRECTABLE = ("Undefined DLP SDES TLP FCP CmpltTO CmpltAbrt UnxCmplt RxOF MalfTLP ECRC "
                 "UnsupReq ACSViol UncorrIntErr BlockedTLP AtomicOpBlocked TLPBlockedErr").split()
AER_FILES = {
    f"aer_dev_{file}": [f"{name} 0" for name in (*names, f"TOTAL_ERR_{total}")]
    for file, names, total in (("correctable", CORRECTABLE, "COR"),
                               ("nonfatal", UNCORRECTABLE, "NONFATAL"),
                               ("fatal", UNCORRECTABLE, "FATAL"))}


class Function:
    def __init__(self, parent, role, ids, bus, slot=0, number=0):
        self.parent, self.role, self.ids, self.domain = parent, role, ids, parent.domain
        self.bus, self.slot, self.number, self.socket = bus, slot, number, parent.socket
        self.bdf = f"{self.domain:04x}:{bus:02x}:{slot:02x}.{number}"
        self.path = f"{parent.path}/{self.bdf}"
        self.pci_class, self.driver, self.subsystem, self.bar = BRIDGE, "pcieport", 0, 0
        self.link = self.best_link = (5, 16)  # generation, lanes
        self.open_ended = False
        self.children = []
        parent.children.append(self)

    @property
    def udev_name(self):
        return (f"P{self.domain}" if self.domain else "") + f"p{self.bus}s{self.slot}" + (
            f"f{self.number}" if self.number else "")

    def last_bus(self):
        if self.open_ended:
            return 0xFF
        return max([self.first_bus(), *(child.last_bus() if child.role != ENDPOINT else child.bus
                                        for child in self.children)])

    def first_bus(self):
        # A switch port keeps its bus when the card in it is gone.
        return self.children[0].bus if self.children else self.bus + 1 + 3 * self.slot


class RootBus:
    def __init__(self, domain, bus, socket):
        self.domain, self.bus, self.socket, self.children = domain, bus, socket, []
        self.path = f"sys/devices/pci{domain:04x}:{bus:02x}"

    def root_port(self):
        return Function(self, ROOT, (0x1022, 0x14A5), self.bus, 1, 1)


def plug_gpu(gpu, parent, bus, slot=0, device=0x74A1):
    gpu.pci = Function(parent, ENDPOINT, (0x1002, device), bus, slot)
    gpu.pci.pci_class, gpu.pci.driver, gpu.pci.bar = ACCELERATOR, "amdgpu", 256 << 30


def plug_functions(card, parent, bus, slot=0):
    model = card.model
    for number, port in enumerate(card.ports):
        ids = card.vendor.pci_id, model.vf_id if port.physical else model.pci_id
        port.pci = pci = Function(parent, ENDPOINT, ids, bus, slot, number)
        pci.pci_class = INFINIBAND if card.machine.is_infiniband(card) else ETHERNET
        pci.driver = card.vendor.net_module if card.bound else None
        pci.subsystem, pci.bar = model.subsystem, 32 << 20
        pci.best_link = model.generation, model.lanes
        pci.link = (0, 0) if port.physical else pci.best_link
    card.pci = card.ports[0].pci


def plug_card(card, port, bus):
    port.link = link = card.model.generation, card.model.lanes
    if card.vendor.name != "ionic":
        return plug_functions(card, port, bus)
    # These cards contain a switch, whose address is the one that nicctl shows.
    outer = Function(port, UPSTREAM, (0x1DD8, 0x0008), bus)
    inner = Function(outer, DOWNSTREAM, (0x1DD8, 0x1001), bus + 1, 1)
    outer.link = outer.best_link = inner.link = inner.best_link = link
    plug_functions(card, inner, bus + 3)
    card.pci = outer


def build_bay(machine, bay):
    domain, base = (bay + 1, 0) if machine.domains else (0, 0x20 * bay)
    roots = [RootBus(domain, base, machine.socket(bay))]
    switch = Function(roots[0].root_port(), UPSTREAM, (0x1000, 0xC030), base + 1)
    ports = {slot: Function(switch, DOWNSTREAM, switch.ids, base + 2, slot) for slot in (0, 1)}
    if machine.last_bus_open and bay == BAYS - 1:
        ports[1].open_ended = True
    for gpu in (gpu for gpu in machine.gpus if gpu.bay == bay):
        # The GPU's package has a switch of its own.
        outer = Function(ports[0], UPSTREAM, (0x1002, 0x1500), base + 3)
        plug_gpu(gpu, Function(outer, DOWNSTREAM, (0x1002, 0x1501), base + 4), base + 5)
    for card in (card for card in machine.cards if card.bay == bay):
        if card.slot is None:
            roots.append(RootBus(domain, base + 0x10, roots[0].socket))
            plug_card(card, roots[-1].root_port(), base + 0x11)
        elif card.slot == 1:
            plug_card(card, ports[1], base + 6)
        else:
            plug_card(card, Function(switch, DOWNSTREAM, switch.ids, base + 2, 2), base + 0x0B)
    return roots


def build_flat(machine):
    root = RootBus(0, 0, 0)
    for gpu in machine.gpus:
        plug_gpu(gpu, root, 0, 2 + gpu.bay, 0x74B5 if machine.gpu_vf else 0x74A1)
    for card in machine.cards:
        plug_functions(card, root, 0, {1: 0x0A, 2: 0x12, None: 0x1A}[card.slot] + card.bay)
    for function in root.children:
        function.link = 1, 1
    return [root]


def config_space(function):
    role, (generation, lanes), (best, widest) = function.role, function.link, function.best_link
    faces_down = role in (ROOT, DOWNSTREAM)
    several = role == ENDPOINT and any(
        other.slot == function.slot and other.number for other in function.parent.children)
    dwords = {
        0x00: function.ids[1] << 16 | function.ids[0],
        0x04: 0x0010_0406,  # has capabilities; memory and bus mastering on
        0x08: function.pci_class << 8,
        0x0C: (role != ENDPOINT) << 16 | several << 23,
        0x34: PCIE,
        PCIE: role << 20 | 0x2_0010,
        PCIE + 0x04: 2,  # takes payloads of 512
        PCIE + 0x08: 5 << 12 | 2 << 5 | 1 << 4,  # reads of 4096, payload 512, relaxed ordering
        PCIE + 0x0C: widest << 4 | best,
        PCIE + 0x10: (faces_down << 13 | lanes << 4 | generation) << 16,
        # Atomic operations: bridges route them; endpoints and root ports complete them.
        PCIE + 0x24: (role != ENDPOINT) << 6 | (role in (ENDPOINT, ROOT)) * 0x180,
        PCIE + 0x28: (role == ENDPOINT) << 6,
        PCIE + 0x2C: ((1 << best) - 1) << 1,
        PCIE + 0x30: best,
        AER: 0x2_0001,
    }
    if role == ENDPOINT:
        dwords[0x2C] = function.subsystem << 16 | function.ids[0]
    else:
        dwords[0x18] = function.last_bus() << 16 | function.first_bus() << 8 | function.bus
    if faces_down:
        dwords[AER] |= ACS << 20
        dwords.update({ACS: 0x1_000D, ACS + 4: 0x5F})  # capable of everything, with all of it off
    space = bytearray(4096)
    for offset, value in dwords.items():
        space[offset:offset + 4] = value.to_bytes(4, "little")
    return bytes(space)


def link_files(prefix, link):
    speed = f"{GIGATRANSFERS[link[0]]} GT/s PCIe" if link[0] else "Unknown"
    return {f"{prefix}_link_speed": speed, f"{prefix}_link_width": link[1]}


def write_function(machine, tree, function):
    (vendor, device), path, bdf = function.ids, function.path, function.bdf
    group, cpus = machine.next_number("iommu"), machine.cpus(function.socket)
    start = (group + 1) << 40
    regions = [(start, start + function.bar - 1, 0x14220C)] if function.bar else []
    regions += [(0, 0, 0)] * (7 - len(regions))
    uevent = [f"DRIVER={function.driver}"] if function.driver else []
    uevent += [f"PCI_CLASS={function.pci_class:X}", f"PCI_ID={vendor:04X}:{device:04X}",
               f"PCI_SLOT_NAME={bdf}"]
    tree.files(path, {
        "vendor": f"0x{vendor:04x}", "device": f"0x{device:04x}", "revision": "0x00",
        "subsystem_vendor": f"0x{vendor:04x}", "subsystem_device": f"0x{function.subsystem:04x}",
        "class": f"0x{function.pci_class:06x}", "irq": 0, "enable": int(bool(function.driver)),
        "numa_node": -1 if machine.virtual else function.socket,
        "local_cpulist": f"{cpus[0]}-{cpus[-1]}", "uevent": uevent,
        "resource": ["0x{:016x} 0x{:016x} 0x{:016x}".format(*region) for region in regions],
        "config": config_space(function)[:None if machine.admin else 64],
        **link_files("current", function.link), **link_files("max", function.best_link),
        **AER_FILES})
    tree.symlink(f"sys/bus/pci/devices/{bdf}", path)
    tree.symlink(f"{path}/subsystem", "sys/bus/pci")
    if function.driver:
        tree.symlink(f"sys/bus/pci/drivers/{function.driver}/{bdf}", path)
        tree.symlink(f"{path}/driver", f"sys/bus/pci/drivers/{function.driver}")
    if not machine.virtual:
        folder = f"sys/kernel/iommu_groups/{group}"
        tree.file(f"{folder}/type", "identity")
        tree.symlink(f"{folder}/devices/{bdf}", path)
        tree.symlink(f"{path}/iommu_group", folder)
    for child in function.children:
        write_function(machine, tree, child)


def render(machine, tree):
    roots = build_flat(machine) if machine.virtual else [
        root for bay in range(BAYS) for root in build_bay(machine, bay)]
    tree.folder("sys/kernel/iommu_groups")
    tree.folder("sys/bus/pci/devices")
    for root in roots:
        for function in root.children:
            write_function(machine, tree, function)
    for port in machine.ports:
        if port.physical:
            tree.symlink(f"{port.pci.path}/physfn", port.physical.pci.path)
            tree.symlink(f"{port.physical.pci.path}/virtfn0", port.pci.path)
            tree.files(port.physical.pci.path, {"sriov_numvfs": 1, "sriov_totalvfs": 8})
