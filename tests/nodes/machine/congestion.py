"""The files in which each vendor's drivers show DCQCN: RoCE on DSCP 26 and 3, CNPs on 48 and 6."""

MLX5_SENDER = {"dce_tcp_g": 1019, "initial_alpha_value": 1023, "rpg_ai_rate": 5,
               "rpg_byte_reset": 32767, "rpg_hai_rate": 50, "rpg_time_reset": 300}
MLX5_DEBUGFS = {"np_cnp_dscp": 48, "np_cnp_prio": 6, "np_cnp_prio_mode": 0,
                "np_min_time_between_cnps": 4, "rp_ai_rate": 5, "rp_byte_reset": 32767,
                "rp_dce_tcp_g": 1019, "rp_hai_rate": 50, "rp_initial_alpha_value": 1023,
                "rp_time_reset": 300}


def render_netdev(machine, tree, port, path):
    if port.card.vendor.name != "mlx5" or machine.inbox:
        return
    enable = {f"enable/{priority}": int(machine.configured) for priority in range(8)}
    tree.files(f"{path}/ecn/roce_rp", {**enable, **MLX5_SENDER})
    tree.files(f"{path}/ecn/roce_np",
               {**enable, "cnp_802p_prio": 6, "cnp_dscp": 48, "min_time_between_cnps": 4})


def ionic(machine, tree, port, path):
    if not machine.inbox:
        tree.files(f"{path}/dcqcn", {"match_default": int(machine.configured), "match_rules": b""})


def mlx5(machine, tree, port, path):
    if not machine.inbox:
        tree.file(f"{path}/tc/1/traffic_class")
    elif machine.admin:
        tree.files(f"sys/kernel/debug/mlx5/{port.pci.bdf}/cc_params", MLX5_DEBUGFS, 0o600)


def bnxt(machine, tree, port, path):
    if not machine.admin:
        return
    tree.files(f"sys/kernel/config/rdma_cm/{port.name}/ports/1",
               {"default_roce_mode": "RoCE v2", "default_roce_tos": 104 * machine.configured})
    info = ["bnxt_re debug info:", f"\tnetdev : {port.bond or port.netdev}"]
    if machine.inbox:
        folder = f"sys/kernel/debug/bnxt_re/{port.pci.bdf}"
        values = {"enable_cc": 1, "cc_mode": 1, "tos_ecn": 1, "tos_dscp": 26, "alt_vlan_pcp": 6,
                  "alt_vlan_dscp": 48}
        tree.file(f"{folder}/info", info)
        tree.files(f"{folder}/cc_config",
                   {name: value * machine.configured for name, value in values.items()})
        return
    values = {"ecn_enable": 1, "ecn_marking": 1, "cc_mode": 1, "disable_prio_vlan_tx": 1,
              "roce_dscp": 26, "roce_prio": 3, "cnp_dscp": 48, "cnp_prio": 6}
    tree.file(f"sys/kernel/debug/bnxt_re/{port.name}/info",
              [*info, "\tfw_service_prof_type_sup : 1"])
    tree.files(f"sys/kernel/config/bnxt_re/{port.name}/ports/1/cc", {
        "apply": b"", **{name: hex(value * machine.configured) for name, value in values.items()}})


def render_rdma(machine, tree, port, path):
    render = {"ionic": ionic, "mlx5": mlx5, "bnxt": bnxt}.get(port.card.vendor.name)
    if render and (not port.physical or render is ionic):
        render(machine, tree, port, path)
