"""The operating system: kernel, modules, libraries, and the process that is looking."""
from . import catalog

RELEASE = "6.8.0-60-generic"
LIBRARIES = "usr/lib/x86_64-linux-gnu"
ALL_CAPABILITIES = (1 << 41) - 1
POD_CAPABILITIES = 0xA80425FB | 1 << 14  # a container's usual ones, and CAP_IPC_LOCK
BUILT_IN = ("AMD_IOMMU", "DCB", "DMABUF_MOVE_NOTIFY", "HSA_AMD", "HSA_AMD_P2P", "NUMA_BALANCING",
            "PCI_P2PDMA")
SYMBOLS = "dma_buf_move_notify", "ib_register_peer_memory_client", "pci_p2pdma_distance_many"


def write_modules(machine, tree):
    versions = {"amdgpu": "6.12.12"} if machine.gpus else {}
    drivers = set(versions)
    if machine.cards:
        versions.update(dict.fromkeys(("ib_core", "ib_uverbs", "rdma_cm", "rdma_ucm")))
    for card in machine.cards:
        drivers.add(card.vendor.net_module)
        for module in card.vendor.net_module, card.vendor.rdma_module:
            if module not in machine.unloaded:
                versions[module] = None if machine.inbox else card.vendor.version
    if any(port.bond for port in machine.ports):
        versions["bonding"] = None
    for module, version in versions.items():
        tree.file(f"sys/module/{module}/initstate", "live")
        if version:
            tree.file(f"sys/module/{module}/version", version)
    for driver in drivers:
        tree.symlink(f"sys/bus/pci/drivers/{driver}/module", f"sys/module/{driver}")
    tree.file("proc/modules", [f"{name} 131072 0 - Live 0x{'0' * 16}" for name in versions])


def write_libraries(machine, tree):
    verbs = f"{LIBRARIES}/libibverbs.so.1.14.50.0"
    tree.file(verbs)
    tree.symlink(f"{LIBRARIES}/libibverbs.so.1", verbs)
    for vendor in {catalog.CURRENT[machine.vendor].vendor, *(c.vendor for c in machine.cards)}:
        name = vendor.provider
        plugin = f"{LIBRARIES}/libibverbs/lib{name}-rdmav34.so"
        library = f"{LIBRARIES}/lib{name}.so.1"
        if vendor.name == "bnxt":
            library = plugin if machine.inbox else f"usr/local/lib/lib{name}-{vendor.version}.so"
        tree.file(library)
        if library != plugin:
            tree.symlink(plugin, library)
        tree.file(f"etc/libibverbs.d/{name}.driver", f"driver {name}")


def write_process(machine, tree):
    def limit(name, soft, hard, unit):
        return f"{name:<26}{soft:<21}{hard:<21}{unit:<10}"

    bound = POD_CAPABILITIES if machine.container == "kubernetes" else ALL_CAPABILITIES
    held, ids = 0 if machine.user else bound, f"\t{machine.user}" * 4
    tree.files("proc/self", {
        "limits": [limit("Limit", "Soft Limit", "Hard Limit", "Units"),
                   limit("Max open files", 1 << 20, 1 << 20, "files"),
                   limit("Max locked memory", "unlimited", "unlimited", "bytes"),
                   limit("Max address space", "unlimited", "unlimited", "bytes")],
        "status": ["Name:\tmori", f"Uid:{ids}", f"Gid:{ids}", f"Groups:\t{machine.user}",
                   f"CapPrm:\t{held:016x}", f"CapEff:\t{held:016x}", f"CapBnd:\t{bound:016x}",
                   "Cpus_allowed_list:\t0-95"],
        "mounts": ["udev /dev devtmpfs rw,nosuid,size=1056964608k,mode=755 0 0",
                   "tmpfs /dev/shm tmpfs rw,nosuid,nodev,inode64 0 0"],
        "uid_map": f"{0:10} {0:10} {0xFFFFFFFF:10}"})
    tree.file("proc/1/cgroup", {None: "0::/init.scope", "docker": "0::/",
                                "kubernetes": "0::/kubepods/burstable/pod1"}[machine.container])
    if machine.container == "docker":
        tree.file(".dockerenv")
    elif machine.container:
        tree.file("run/secrets/kubernetes.io/serviceaccount/namespace", "default")
        tree.symlink("var/run", "run")


def write_processors(machine, tree):
    flags = "fpu sse2 avx2 " + ("hypervisor" if machine.virtual else "svm")
    stanzas = []
    for socket in range(machine.sockets):
        cpus = machine.cpus(socket)
        tree.file(f"sys/devices/system/node/node{socket}/cpulist", f"{cpus[0]}-{cpus[-1]}")
        for cpu in cpus:
            stanzas += [f"processor\t: {cpu}", "vendor_id\t: AuthenticAMD",
                        "model name\t: AMD EPYC 9474F", f"physical id\t: {socket}",
                        f"flags\t\t: {flags}", ""]
    tree.file("proc/cpuinfo", stanzas)
    tree.file("sys/devices/system/node/online", "0-1" if machine.sockets == 2 else "0")
    tree.file("sys/class/dmi/id/sys_vendor", "QEMU" if machine.virtual else "Example Systems")


def write_kernel(machine, tree):
    tree.files("proc", {
        "cmdline": f"BOOT_IMAGE=/boot/vmlinuz-{RELEASE} root=/dev/nvme0n1p2 ro iommu=pt "
                   "pci=realloc=off pci=bfsort numa_balancing=disable modprobe.blacklist=amdgpu",
        "kallsyms": [f"{'0' * 16} T {symbol}" for symbol in SYMBOLS],
        "meminfo": ["MemTotal:       2113929216 kB", "MemAvailable:   2080374784 kB"],
        "uptime": "86400.00 8200000.00", "version": f"Linux version {RELEASE} #63-Ubuntu SMP"})
    tree.files("proc/sys/kernel", {
        "hostname": "node1", "numa_balancing": 0, "osrelease": RELEASE, "ostype": "Linux",
        "random/boot_id": "00000000-0000-4000-8000-00000000b007"})
    tree.file("sys/kernel/mm/transparent_hugepage/enabled", "[always] madvise never")
    if not machine.container and not machine.user:
        tree.file("dev/kmsg", [f"5,0,0,-;Linux version {RELEASE} #63-Ubuntu SMP",
                               "6,1,900000,-;iommu: Default domain type: Passthrough"])
    if machine.gpus:
        tree.file("opt/rocm/.info/version", "6.4.1-83")
    if not machine.container:
        tree.file(f"boot/config-{RELEASE}", [f"CONFIG_{option}=y" for option in BUILT_IN] + [
            "CONFIG_INFINIBAND=m", "CONFIG_INFINIBAND_USER_ACCESS=m"])
    tree.files("etc", {"hostname": "node1", "os-release": [
        'PRETTY_NAME="Ubuntu 24.04.2 LTS"', 'NAME="Ubuntu"', 'VERSION_ID="24.04"', "ID=ubuntu"]})


def render(machine, tree):
    for write in write_modules, write_libraries, write_process, write_processors, write_kernel:
        write(machine, tree)
