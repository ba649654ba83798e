"""The health files of an idle, healthy MI300X, as amdgpu's sysfs code writes them."""
from . import gpu_metrics

BLOCKS = "gfx", "mmhub", "sdma", "umc", "xgmi_wafl"
FIRMWARE = {"smc": 0x556F00, "sos": 0x360050, "mec": 0xB1, "rlc": 0x44, "sdma": 0x18,
            "ta_ras": 0x1B36004C, "ta_xgmi": 0x20000014}


def ras_files(machine):
    files = {"features": "feature mask: 0x7f", "gpu_vram_bad_pages": b""}
    for block in BLOCKS:
        deferred = ["de: 0"] if machine.aca or block == "umc" else []
        files[f"aca_{block}" if machine.aca else f"{block}_err_count"] = [
            "ue: 0", "ce: 0", *deferred]
    return files


def hwmon_files(machine, gpu):
    files = {"power1_input": (138 + gpu.bay) * 10 ** 6, "power1_cap": 750 * 10 ** 6}
    for number, label, now, limit in (2, "junction", 41, 100), (3, "mem", 36, 95):
        crit, emergency = (0, 0) if machine.gpu_vf else (limit, limit + 10)
        files.update({f"temp{number}_label": label, f"temp{number}_input": (now + gpu.bay) * 1000,
                      f"temp{number}_crit": crit * 1000,
                      f"temp{number}_emergency": emergency * 1000})
    return files


def metrics(machine, gpu):
    up = 0 if machine.gpu_vf else len(machine.gpus) - 1
    states = [gpu_metrics.DISABLED] + [gpu_metrics.UP] * up + [gpu_metrics.DOWN] * (7 - up)
    return gpu_metrics.pack(machine.metrics, {
        "hotspot": 41 + gpu.bay, "memory": 36 + gpu.bay, "watts": 138 + gpu.bay,
        "throttle_status": 0, "cycles": 86_400_000, "prochot": 0, "ppt": 5000 * gpu.bay,
        "socket_heat": 0, "regulator_heat": 0, "memory_heat": 0, "pcie_lanes": 16,
        "pcie_speed": 320, "xgmi_lanes": 16, "xgmi_speed": 32, "recoveries": 1,
        "replays": gpu.bay, "rollovers": 0, "naks_sent": 10 + gpu.bay, "naks_received": gpu.bay,
        "xgmi_states": states})


def write(machine, tree, gpu):
    path = gpu.pci.path
    tree.files(path, {"vbios_version": "113-M3000100-102", "gpu_metrics": metrics(machine, gpu),
                      "power_dpm_force_performance_level": "auto"})
    tree.files(f"{path}/hwmon/hwmon{gpu.bay + 2}", hwmon_files(machine, gpu))
    tree.files(f"{path}/fw_version", {f"{part}_fw_version": f"0x{version:08x}"
                                      for part, version in FIRMWARE.items()})
    if not machine.gpu_vf:
        tree.files(path, {"serial_number": f"69225100{1120 + gpu.bay}", "pcie_replay_count": 0})
        tree.files(f"{path}/ras", ras_files(machine))
