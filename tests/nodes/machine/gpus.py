"""MI300X GPUs as amdgpu and KFD show them. KFD numbers the sockets first, then the partitions."""
from . import gpu_health

NODES = "sys/devices/virtual/kfd/kfd/topology/nodes"
VRAM = 192 << 30
SOCKET_LINK, PCIE_LINK, XGMI_LINK = 1, 2, 11


def pairs(values):
    return [f"{key} {value}" for key, value in values.items()]


def write_node(tree, number, name, gpu_id, links, values):
    path = f"{NODES}/{number}"
    tree.files(path, {"name": name, "gpu_id": gpu_id, "properties": pairs(
        {**values, "io_links_count": len(links), "p2p_links_count": 0})})
    for index, (other, kind, weight) in enumerate(links):
        tree.file(f"{path}/io_links/{index}/properties", pairs(
            {"type": kind, "node_from": number, "node_to": other, "weight": weight,
             "max_bandwidth": 64000, "flags": 1}))


def write_socket(machine, tree, socket, owners):
    links = [(other, SOCKET_LINK, 32) for other in range(machine.sockets) if other != socket]
    links += [(node, PCIE_LINK, 20) for node, gpu in owners.items() if gpu.pci.socket == socket]
    zeros = ("simd_count", "gfx_target_version", "vendor_id", "device_id", "location_id", "domain",
             "drm_render_minor", "hive_id")
    write_node(tree, socket, "", 0, links,
               {"cpu_cores_count": len(machine.cpus(socket)), **dict.fromkeys(zeros, 0)})


def unique_id(gpu):
    return 0xC0DE_0000_0000_0100 + gpu.bay


def write_partition(machine, tree, node, owners):
    gpu, pci = owners[node], owners[node].pci
    partition = (node - machine.sockets) % machine.partitions
    card = 8 * gpu.bay + partition
    # Only the first partition's render node belongs to the PCI function.
    parent = f"sys/devices/platform/amdgpu_xcp_{card - gpu.bay - 1}" if partition else pci.path
    for name, minor in (f"card{card}", card), (f"renderD{128 + card}", 128 + card):
        tree.device("drm", name, parent, {"dev": f"226:{minor}"})
        if gpu.passed_in:
            tree.device_node(f"dri/{name}")
    if not gpu.passed_in:
        # The kernel refuses to read these files; a missing file is the nearest to that.
        return tree.folder(f"{NODES}/{node}")
    links = [(pci.socket, PCIE_LINK, 20)]
    links += [(other, XGMI_LINK, 13 if owner is gpu else 15)
              for other, owner in owners.items() if other != node]
    write_node(tree, node, "ip discovery", 30000 + card, links, {
        "cpu_cores_count": 0, "simd_count": 1216 // machine.partitions, "mem_banks_count": 1,
        "wave_front_size": 64, "simd_per_cu": 4, "gfx_target_version": 90402,
        "vendor_id": pci.ids[0], "device_id": pci.ids[1],
        "location_id": pci.bus << 8 | pci.slot << 3 | partition, "domain": pci.domain,
        "drm_render_minor": 128 + card, "hive_id": 0xB00C_0000_0000_0001,
        "unique_id": unique_id(gpu), "num_xcc": 8 // machine.partitions})
    tree.file(f"{NODES}/{node}/mem_banks/0/properties",
              pairs({"heap_type": 1, "size_in_bytes": VRAM // machine.partitions}))


def render(machine, tree):
    if not machine.gpus:
        return
    owners = dict(enumerate((gpu for gpu in machine.gpus for _ in range(machine.partitions)),
                            machine.sockets))
    tree.device("kfd", "kfd", None, {"dev": "235:0", "topology/generation_id": 1})
    tree.device_node("kfd")
    tree.folder("sys/devices/virtual/kfd/kfd/proc")
    tree.file("sys/kernel/mm/memory_peers/amdkfd/version", "1.0")
    for socket in range(machine.sockets):
        write_socket(machine, tree, socket, owners)
    for node in owners:
        write_partition(machine, tree, node, owners)
    for gpu in machine.gpus:
        gpu_health.write(machine, tree, gpu)
        tree.files(gpu.pci.path, {
            "current_compute_partition": "CPX" if machine.partitions > 1 else "SPX",
            "current_memory_partition": "NPS1", "unique_id": f"{unique_id(gpu):x}",
            "mem_info_vram_total": VRAM, "mem_info_vis_vram_total": VRAM,
            "mem_info_vram_used": 256 << 20})
