#include "cli/collect/counters.h"

#include <fnmatch.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "runtime/base/root.h"

#define MAX_STATISTICS 65536
#define HW "hw_counters/"

/*
 * A read can cost a firmware command, so only these files are read. Within a row the first file
 * that exists counts, and rows of one meaning add up.
 */
static const struct {
	const char *meaning, *files[5];
} port_counters[] = {
	{ "tx_bytes", { HW "tx_rdma_ucast_bytes", HW "tx_bytes", "counters/port_xmit_data" } },
	{ "rx_bytes", { HW "rx_rdma_ucast_bytes", HW "rx_bytes", "counters/port_rcv_data" } },
	{ "cnp_sent",
	  { HW "np_cnp_sent", HW "np_cnp_pkts", HW "tx_cnp_pkts", HW "tx_rdma_cnp_pkts" } },
	{ "cnp_received", { HW "rp_cnp_handled", HW "rx_cnp_pkts", HW "rx_rdma_cnp_pkts" } },
	{ "ecn_marks",
	  { HW "np_ecn_marked_roce_packets", HW "rx_ecn_marked_pkts", HW "rx_rdma_ecn_pkts" } },
	{ "retransmits",
	  { HW "packet_seq_err", HW "seq_err_naks_rcvd", HW "req_rx_pkt_seq_err",
	    HW "rcvd_seq_err" } },
	{ "retransmits",
	  { HW "local_ack_timeout_err", HW "to_retransmits", HW "tx_rdma_ack_timeout",
	    HW "completer_retry_err" } },
	{ "retries_exhausted",
	  { HW "req_transport_retries_exceeded", HW "max_retry_exceeded",
	    HW "req_tx_retry_excd_err", HW "retry_exceeded_err" } },
	{ "out_of_sequence",
	  { HW "out_of_sequence", HW "oos_drop_count", HW "resp_rx_outouf_seq",
	    HW "out_of_seq_request" } },
	{ "resent_packets", { HW "roce_adp_retrans", HW "tx_rdma_retx_pkts" } },
	{ "link_downs", { "counters/link_downed" } },
};

/* On Ethernet these files are absent or stay 0. Each stops at its limit, and does not wrap. */
static const struct {
	const char *meaning, *file;
	long limit;
} infiniband_counters[] = {
	{ "link_errors", "port_rcv_errors", UINT16_MAX },
	{ "link_errors", "symbol_error", UINT16_MAX },
	{ "link_recoveries", "link_error_recovery", UINT8_MAX },
	{ "integrity_errors", "local_link_integrity_errors", 15 },
	{ "integrity_errors", "excessive_buffer_overrun_errors", 15 },
	{ "drops", "port_xmit_discards", UINT16_MAX },
	{ NULL, "link_downed", UINT8_MAX },
};

/* Every ethtool statistic that matches adds to its meaning. */
static const struct {
	const char *meaning, *globs[7];
} statistics[] = {
	{ "pause_received",
	  { "rx_prio[0-7]_pause", "rx_global_pause", "rx_pfc_frames", "rx_pause_frames",
	    "frames_rx_pripause", "frames_rx_pause" } },
	{ "pause_sent",
	  { "tx_prio[0-7]_pause", "tx_global_pause", "tx_pfc_frames", "tx_pause_frames",
	    "frames_tx_pripause", "frames_tx_pause" } },
	{ "drops", { "rx_discards_phy", "rx_discard_packets_cos[0-7]", "frames_rx_dropped" } },
	{ "crc_errors", { "rx_crc_errors_phy", "rx_fcs_err_frames", "frames_rx_bad_fcs" } },
	{ "link_errors", { "rx_symbol_err_phy", "rx_align_err_frames" } },
};

/* Received traffic by priority, in bytes or frames: each is the text around the priority. */
static const char *const by_priority[][2] = {
	{ "rx_prio", "_bytes" },
	{ "rx_bytes_pri", "" },
	{ "frames_rx_pri_", "" },
};

static void add(json_t *totals, const char *meaning, long value)
{
	long sum;

	if (value >= 0 && !__builtin_add_overflow(mori_json_int(totals, meaning, 0), value, &sum))
		mori_json_set_int(totals, meaning, sum);
}

static int read_counter(const char *root, const json_t *nic, const char *folder, const char *file,
			long *value)
{
	return mori_root_read_long(root, value, "/sys/class/infiniband/%s/ports/%ld/%s%s",
				   mori_json_text(nic, "name", ""), mori_json_int(nic, "port", 1),
				   folder, file);
}

static void read_port(const char *root, const json_t *nic, json_t *totals)
{
	for (size_t i = 0; i < ARRAY_SIZE(port_counters); i++) {
		for (const char *const *file = port_counters[i].files; *file; file++) {
			long value;

			if (read_counter(root, nic, "", *file, &value))
				continue;
			/* InfiniBand counts data in words of four bytes. */
			if (!strstr(*file, "_data") || !__builtin_mul_overflow(value, 4, &value))
				add(totals, port_counters[i].meaning, value);
			break;
		}
	}
}

/* Adds the names of the counters that have stopped to @saturated, which may be NULL. */
static void read_infiniband(const char *root, const json_t *nic, json_t *totals, json_t *saturated)
{
	for (size_t i = 0; i < ARRAY_SIZE(infiniband_counters); i++) {
		const char *file = infiniband_counters[i].file;
		long value;

		if (read_counter(root, nic, "counters/", file, &value))
			continue;
		if (infiniband_counters[i].meaning)
			add(totals, infiniband_counters[i].meaning, value);
		if (value == infiniband_counters[i].limit)
			json_array_append_new(saturated, json_string(file));
	}
}

static bool ask_ethtool(int fd, const char *netdev, void *command)
{
	struct ifreq request = { .ifr_data = command };

	MORI_COPY_TEXT(request.ifr_name, netdev);
	return !ioctl(fd, SIOCETHTOOL, &request);
}

static void add_statistic(json_t *totals, const uint8_t *padded_name, long value)
{
	char name[ETH_GSTRING_LEN + 1] = "";

	memcpy(name, padded_name, ETH_GSTRING_LEN);
	for (size_t i = 0; i < ARRAY_SIZE(statistics); i++)
		for (const char *const *glob = statistics[i].globs; *glob; glob++)
			if (!fnmatch(*glob, name, 0))
				add(totals, statistics[i].meaning, value);
	for (size_t i = 0; i < ARRAY_SIZE(by_priority); i++) {
		const char *digit = name + strlen(by_priority[i][0]);
		char meaning[32];

		if (!mori_starts_with(name, by_priority[i][0]) || *digit < '0' || *digit > '7' ||
		    strcmp(digit + 1, by_priority[i][1]))
			continue;
		snprintf(meaning, sizeof(meaning), "rx_priority_%c", *digit);
		add(totals, meaning, value);
	}
}

/*
 * The kernel writes as many as it has by now, so there is room for any number; few pages are used.
 */
static void read_statistics(const char *netdev, json_t *totals)
{
	struct ethtool_gstrings *names =
		mori_alloc(sizeof(*names) + MAX_STATISTICS * ETH_GSTRING_LEN, 1);
	struct ethtool_stats *values = mori_alloc(sizeof(*values) + MAX_STATISTICS * 8, 1);
	int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	names->cmd = ETHTOOL_GSTRINGS;
	names->string_set = ETH_SS_STATS;
	values->cmd = ETHTOOL_GSTATS;
	if (fd >= 0 && ask_ethtool(fd, netdev, names) && ask_ethtool(fd, netdev, values) &&
	    names->len == values->n_stats)
		for (size_t i = 0; i < MIN(names->len, MAX_STATISTICS); i++)
			add_statistic(totals, names->data + i * ETH_GSTRING_LEN,
				      (long)values->data[i]);
	if (fd >= 0)
		close(fd);
	free(names);
	free(values);
}

static void read_netdev(const char *root, const char *netdev, bool software, json_t *totals)
{
	static const char *const directions[] = { "tx_bytes", "rx_bytes" };
	long value;

	if (!mori_root_read_long(root, &value, "/sys/class/net/%s/carrier_changes", netdev))
		mori_json_set_int(totals, "link_downs",
				  MAX(value / 2, mori_json_int(totals, "link_downs", 0)));
	/* Only a software device's traffic passes through its interface. */
	for (size_t i = 0; software && i < ARRAY_SIZE(directions); i++)
		if (!mori_root_read_long(root, &value, "/sys/class/net/%s/statistics/%s", netdev,
					 directions[i]))
			add(totals, directions[i], value);
}

/* Every netdev has this file, but only these drivers fill it in, and only for a physical port. */
static void read_netdev_crc(const char *root, const json_t *nic, const char *netdev, json_t *totals)
{
	long value;

	if (mori_list_has("mlx5_core,bnxt_en", mori_json_text(nic, "driver", "none")) &&
	    !mori_json_true(nic, "virtual_function") && !mori_json_true(nic, "infiniband") &&
	    !mori_root_read_long(root, &value, "/sys/class/net/%s/statistics/rx_crc_errors",
				 netdev))
		add(totals, "crc_errors", value);
}

static json_t *read_totals(const struct mori_node_options *options, const json_t *nic,
			   json_t *saturated)
{
	json_t *totals = json_object();

	read_port(options->root, nic, totals);
	if (mori_json_true(nic, "infiniband"))
		read_infiniband(options->root, nic, totals, saturated);
	mori_each(port, mori_json(nic, "ports")) {
		const char *netdev = mori_json_text(port, "", "");

		read_netdev(options->root, netdev, mori_json_true(nic, "software"), totals);
		if (options->live)
			read_statistics(netdev, totals);
		else
			read_netdev_crc(options->root, nic, netdev, totals);
	}
	add(totals, "link_errors", mori_json_int(totals, "crc_errors", -1));
	return totals;
}

json_t *mori_counters_read(const struct mori_node_options *options, const json_t *nic)
{
	return read_totals(options, nic, NULL);
}

void mori_collect_counters(const struct mori_collection *node)
{
	mori_each_fabric_nic(nic, node->facts) {
		json_t *saturated = mori_json_true(nic, "infiniband")
					    ? mori_json_add_array(nic, "saturated_counters")
					    : NULL;

		json_object_set_new(nic, "counters", read_totals(node->options, nic, saturated));
	}
}
