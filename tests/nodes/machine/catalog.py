"""The NIC vendors and models that machines are built from."""
from collections import namedtuple

Vendor = namedtuple("Vendor", "name pci_id net_module rdma_module version provider abi tool "
                              "prefix bond_prefix auxiliary counters")
Model = namedtuple("Model", "vendor name pci_id vf_id subsystem firmware gbps generation lanes")

IONIC = Vendor(
    name="ionic", pci_id=0x1DD8, net_module="ionic", rdma_module="ionic_rdma",
    version="25.11.1.001", provider="ionic", abi=1, tool="nicctl",
    prefix="ionic_", bond_prefix="ionic_", auxiliary="ionic.rdma",
    counters=("req_rx_pkt_seq_err", "req_rx_rnr_retry_err", "req_tx_retry_excd_err",
              "resp_rx_outof_buf", "resp_rx_outouf_seq", "rx_rdma_cnp_pkts", "rx_rdma_ecn_pkts",
              "tx_rdma_ack_timeout", "tx_rdma_cnp_pkts", "tx_rdma_retx_pkts"))
BNXT = Vendor(
    name="bnxt", pci_id=0x14E4, net_module="bnxt_en", rdma_module="bnxt_re",
    version="237.1.137.0", provider="bnxt_re", abi=8, tool="niccli",
    prefix="bnxt_re", bond_prefix="bnxt_re_bond", auxiliary="bnxt_en.rdma",
    counters=("max_retry_exceeded", "oos_drop_count", "rnr_naks_rcvd", "rx_cnp_pkts",
              "rx_ecn_marked_pkts", "rx_out_of_buffer", "seq_err_naks_rcvd", "to_retransmits",
              "tx_cnp_pkts"))
MLX5 = Vendor(
    name="mlx5", pci_id=0x15B3, net_module="mlx5_core", rdma_module="mlx5_ib",
    version="24.10-1.1.4", provider="mlx5", abi=1, tool="mlxconfig",
    prefix="mlx5_", bond_prefix="mlx5_bond_", auxiliary="mlx5_core.rdma",
    counters=("local_ack_timeout_err", "np_cnp_sent", "np_ecn_marked_roce_packets",
              "out_of_buffer", "out_of_sequence", "packet_seq_err",
              "req_transport_retries_exceeded", "rnr_nak_retry_err", "roce_adp_retrans",
              "rp_cnp_handled", "rp_cnp_ignored"))

CURRENT = {
    "ionic": Model(IONIC, "POLLARA 1x400G QSFP112", 0x1002, 0x1003, 2, "1.117.5-a-45", 400, 5, 16),
    "bnxt": Model(BNXT, "BCM57608", 0x1760, 0x1819, 2, "237.1.137.0", 400, 5, 16),
    "mlx5": Model(MLX5, "ConnectX7", 0x1021, 0x101E, 2, "28.40.1702", 400, 5, 16),
}
# Pensando's generations share a device id.
PREVIOUS = {
    "ionic": Model(IONIC, "DSC2-200", 0x1002, 0x1003, 1, "1.117.5-a-45", 200, 4, 16),
    "bnxt": Model(BNXT, "BCM57508", 0x1750, 0x1806, 1, "235.2.86.0", 200, 4, 16),
    "mlx5": Model(MLX5, "ConnectX6DX", 0x101D, 0x101E, 1, "22.39.1002", 200, 4, 16),
}
MANAGEMENT = Model(MLX5, "ConnectX6LX", 0x101F, 0x101E, 1, "26.39.1002", 25, 4, 8)
OTHER_VENDOR = {"ionic": "mlx5", "bnxt": "mlx5", "mlx5": "bnxt"}
