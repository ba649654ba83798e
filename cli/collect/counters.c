/* A NIC's counters by what they mean, since every vendor names them differently. */
#include "cli/collect/node.h"

#include <fnmatch.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>

#include "cli/collect/link_tools.h"
#include "cli/collect/links.h"
#include "cli/collect/module_reader.h"
#include "cli/model/qos.h"
#include "runtime/base/clock.h"
#include "runtime/base/root.h"
#include "vendors/dcb.h"

#define MAX_STATISTICS 65536

/* The fact that each of a driver's counters adds to. */
static const enum mori_fact fact_of[MORI_COUNTER_COUNT] = {
	[MORI_TX_BYTES] = COUNTER_TX_BYTES,
	[MORI_RX_BYTES] = COUNTER_RX_BYTES,
	[MORI_CNPS_SENT] = COUNTER_CNP_SENT,
	[MORI_CNPS_RECEIVED] = COUNTER_CNP_RECEIVED,
	[MORI_ECN_MARKS] = COUNTER_ECN_MARKS,
	[MORI_SEQUENCE_NAKS] = COUNTER_RETRANSMITS,
	[MORI_ACK_TIMEOUTS] = COUNTER_RETRANSMITS,
	[MORI_RETRIES_EXHAUSTED] = COUNTER_RETRIES_EXHAUSTED,
	[MORI_OUT_OF_SEQUENCE] = COUNTER_OUT_OF_SEQUENCE,
	[MORI_RESENT_PACKETS] = COUNTER_RESENT_PACKETS,
	[MORI_PAUSES_RECEIVED] = COUNTER_PAUSE_RECEIVED,
	[MORI_PAUSES_SENT] = COUNTER_PAUSE_SENT,
	[MORI_DROPS] = COUNTER_DROPS,
	[MORI_CRC_ERRORS] = COUNTER_CRC_ERRORS,
	[MORI_SYMBOL_ERRORS] = COUNTER_LINK_ERRORS,
	[MORI_RX_BY_PRIORITY] = COUNTER_RX_PRIORITY_0,
};

static const char *const soft_roce_counters[MORI_COUNTER_COUNT] = {
	[MORI_SEQUENCE_NAKS] = "rcvd_seq_err",
	[MORI_ACK_TIMEOUTS] = "completer_retry_err",
	[MORI_RETRIES_EXHAUSTED] = "retry_exceeded_err",
	[MORI_OUT_OF_SEQUENCE] = "out_of_seq_request",
};

/* On Ethernet these files are absent or stay 0. Each stops at its limit, and does not wrap. */
static const struct {
	enum mori_fact meaning;
	const char *file;
	long limit;
} infiniband_counters[] = {
	{ COUNTER_LINK_ERRORS, "port_rcv_errors", UINT16_MAX },
	{ COUNTER_LINK_ERRORS, "symbol_error", UINT16_MAX },
	{ COUNTER_LINK_RECOVERIES, "link_error_recovery", UINT8_MAX },
	{ COUNTER_INTEGRITY_ERRORS, "local_link_integrity_errors", 15 },
	{ COUNTER_INTEGRITY_ERRORS, "excessive_buffer_overrun_errors", 15 },
	{ COUNTER_DROPS, "port_xmit_discards", UINT16_MAX },
	{ NO_FACT, "link_downed", UINT8_MAX },
};

static void add(json_t *totals, enum mori_fact counter, long value)
{
	long sum;

	if (value >= 0 &&
	    !__builtin_add_overflow(MAX(mori_fact_int(totals, counter, -1), 0), value, &sum))
		mori_fact_set_int(totals, counter, sum);
}

static int read_counter(const char *root, const json_t *nic, const char *folder, const char *file,
			long *value)
{
	return mori_root_read_long(root, value, "/sys/class/infiniband/%s/ports/%ld/%s%s",
				   mori_fact_text(nic, NIC_NAME, ""),
				   mori_fact_int(nic, NIC_PORT, 1), folder, file);
}

/* Returns -1 if none of @files, which may be NULL, exists. */
static long read_first(const char *root, const json_t *nic, const char *files)
{
	long value;

	mori_each_word(file, files ? files : "", ",")
		if (*file && !read_counter(root, nic, "hw_counters/", file, &value))
			return value;
	return -1;
}

/*
 * A read can cost a firmware command, so only named files are read. Drivers borrow each other's
 * names, so every vendor's are tried, after those of the NIC's own.
 */
static long read_hw_counter(const char *root, const json_t *nic, enum mori_counter counter)
{
	const struct mori_vendor_ops *own = mori_vendor_of(nic);
	long value = read_first(root, nic, (own ? own->counters : soft_roce_counters)[counter]);

	mori_each_vendor(vendor)
		if (value < 0 && vendor != own)
			value = read_first(root, nic, vendor->counters[counter]);
	return value;
}

/* InfiniBand's standard counters count data in words of four bytes. */
static void read_data_words(const char *root, const json_t *nic, const char *file,
			    enum mori_fact bytes, json_t *totals)
{
	long value;

	if (!mori_fact(totals, bytes) && !read_counter(root, nic, "counters/", file, &value) &&
	    !__builtin_mul_overflow(value, 4, &value))
		add(totals, bytes, value);
}

static void read_port(const char *root, const json_t *nic, json_t *totals)
{
	long value;

	for (enum mori_counter counter = 0; counter < MORI_PAUSES_RECEIVED; counter++)
		add(totals, fact_of[counter], read_hw_counter(root, nic, counter));
	read_data_words(root, nic, "port_xmit_data", COUNTER_TX_BYTES, totals);
	read_data_words(root, nic, "port_rcv_data", COUNTER_RX_BYTES, totals);
	if (!read_counter(root, nic, "counters/", "link_downed", &value))
		add(totals, COUNTER_LINK_DOWNS, value);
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

static bool ask_ethtool(const char *netdev, void *command)
{
	return !mori_netdev_ioctl(netdev, SIOCETHTOOL, &(struct ifreq){ .ifr_data = command });
}

static void add_matching(json_t *totals, const char *globs, enum mori_counter counter,
			 const char *name, long value)
{
	mori_each_word(glob, globs, ",") {
		size_t digit = strcspn(glob, "?");

		if (fnmatch(glob, name, 0))
			continue;
		if (counter != MORI_RX_BY_PRIORITY)
			add(totals, fact_of[counter], value);
		else if (name[digit] >= '0' && name[digit] <= '7')
			add(totals, fact_of[counter] + name[digit] - '0', value);
	}
}

/* Two vendors must not list the same statistic, which would then count twice. */
static void add_statistic(json_t *totals, const uint8_t *padded_name, long value)
{
	char name[ETH_GSTRING_LEN + 1] = "";

	memcpy(name, padded_name, ETH_GSTRING_LEN);
	mori_each_vendor(vendor)
		for (enum mori_counter counter = MORI_PAUSES_RECEIVED; counter < MORI_COUNTER_COUNT;
		     counter++)
			if (vendor->counters[counter])
				add_matching(totals, vendor->counters[counter], counter, name,
					     value);
}

/*
 * The kernel ignores the buffers' sizes, so they have room for any count; few pages are used.
 */
static void read_statistics(const char *netdev, json_t *totals)
{
	MORI_AUTO_FREE struct ethtool_gstrings *names =
		mori_alloc(sizeof(*names) + MAX_STATISTICS * ETH_GSTRING_LEN, 1);
	MORI_AUTO_FREE struct ethtool_stats *values =
		mori_alloc(sizeof(*values) + MAX_STATISTICS * 8, 1);

	names->cmd = ETHTOOL_GSTRINGS;
	names->string_set = ETH_SS_STATS;
	values->cmd = ETHTOOL_GSTATS;
	if (ask_ethtool(netdev, names) && ask_ethtool(netdev, values) &&
	    names->len == values->n_stats)
		for (size_t i = 0; i < MIN(names->len, MAX_STATISTICS); i++)
			add_statistic(totals, names->data + i * ETH_GSTRING_LEN,
				      (long)values->data[i]);
}

static void read_netdev(const char *root, const char *netdev, bool software, json_t *totals)
{

	long value;

	if (!mori_root_read_long(root, &value, "/sys/class/net/%s/carrier_changes", netdev))
		mori_fact_set_int(totals, COUNTER_LINK_DOWNS,
				  MAX(value / 2, mori_fact_int(totals, COUNTER_LINK_DOWNS, -1)));
	/* Only a software device's traffic passes through its interface. */
	for (enum mori_fact bytes = COUNTER_TX_BYTES; software && bytes <= COUNTER_RX_BYTES;
	     bytes++)
		if (!mori_root_read_long(root, &value, "/sys/class/net/%s/statistics/%s", netdev,
					 mori_fact_key(bytes)))
			add(totals, bytes, value);
}

/* Every netdev has this file, but only some drivers fill it in, and only for a physical port. */
static void read_netdev_crc(const char *root, const json_t *nic, const char *netdev, json_t *totals)
{
	const struct mori_vendor_ops *vendor = mori_vendor_of(nic);
	long value;

	if (vendor && vendor->netdev_counts_crc && !mori_fact_true(nic, NIC_VIRTUAL_FUNCTION) &&
	    !mori_fact_true(nic, NIC_INFINIBAND) &&
	    !mori_root_read_long(root, &value, "/sys/class/net/%s/statistics/rx_crc_errors",
				 netdev))
		add(totals, COUNTER_CRC_ERRORS, value);
}

static void add_fec(json_t *totals, const struct mori_fec_counts *counts, int64_t time)
{
	add(totals, COUNTER_FEC_CORRECTED_BITS, counts->corrected_bits);
	add(totals, COUNTER_FEC_CORRECTED_BLOCKS, counts->corrected_blocks);
	add(totals, COUNTER_FEC_UNCORRECTABLE, counts->uncorrectable_blocks);
	if (MAX(counts->corrected_bits,
		MAX(counts->corrected_blocks, counts->uncorrectable_blocks)) >= 0)
		mori_fact_set_int(totals, COUNTER_FEC_CLOCK, time / MORI_MICROSECOND);
}

static bool may_ask_ethtool(const struct mori_node_options *options)
{
	return options->live && !mori_module_reader_is_stuck();
}

static void read_fec(const struct mori_node_options *options, const json_t *nic, json_t *totals)
{
	struct mori_fec fec;

	if (!may_ask_ethtool(options) || mori_fact_true(nic, NIC_SOFTWARE))
		return;
	mori_each_fact(port, nic, NIC_PORTS)
		if (!mori_ethtool_read_fec(mori_json_text(port, "", ""), &fec))
			add_fec(totals, &fec.counts, mori_now());
}

/* Only where the driver has no counts. */
static void read_tool_fec(const json_t *nic, enum mori_tool_age age, json_t *totals)
{
	struct mori_tool_links tool;

	if (mori_fact(totals, COUNTER_FEC_CLOCK) ||
	    !mori_link_tools_read(mori_fact_text(nic, NIC_NAME, ""), age, &tool))
		return;
	for (int i = 0; i < tool.count; i++)
		add_fec(totals, &tool.ports[i].status.fec.counts, tool.time);
}

static json_t *read_totals(const struct mori_node_options *options, const json_t *nic,
			   json_t *saturated)
{
	json_t *totals = json_object();

	read_port(options->root, nic, totals);
	if (mori_fact_true(nic, NIC_INFINIBAND))
		read_infiniband(options->root, nic, totals, saturated);
	mori_each_fact(port, nic, NIC_PORTS) {
		const char *netdev = mori_json_text(port, "", "");

		read_netdev(options->root, netdev, mori_fact_true(nic, NIC_SOFTWARE), totals);
		if (may_ask_ethtool(options))
			read_statistics(netdev, totals);
		else if (!options->live)
			read_netdev_crc(options->root, nic, netdev, totals);
	}
	add(totals, COUNTER_LINK_ERRORS, mori_fact_int(totals, COUNTER_CRC_ERRORS, -1));
	read_fec(options, nic, totals);
	return totals;
}

json_t *mori_counters_read(const struct mori_node_options *options, const json_t *nic)
{
	json_t *totals = read_totals(options, nic, NULL);

	read_tool_fec(nic, MORI_TOOL_NEXT, totals);
	return totals;
}

void mori_collect_counters(const struct mori_collection *node)
{
	mori_each_fabric_nic(nic, node->facts) {
		json_t *saturated = mori_fact_true(nic, NIC_INFINIBAND)
					    ? mori_fact_set(nic, NIC_SATURATED, json_array())
					    : NULL;

		mori_fact_set(nic, NIC_COUNTERS, read_totals(node->options, nic, saturated));
	}
}

static void describe_fec_rise(const struct mori_node_options *options, json_t *nic)
{
	static const enum mori_fact counters[] = { COUNTER_FEC_CORRECTED_BITS,
						   COUNTER_FEC_CORRECTED_BLOCKS,
						   COUNTER_FEC_UNCORRECTABLE, COUNTER_FEC_CLOCK,
						   COUNTER_LINK_DOWNS };
	MORI_AUTO_JSON json_t *now = json_object();
	json_t *rise = mori_fact_set(nic, NIC_FEC_RISE, json_object());

	read_fec(options, nic, now);
	mori_each_fact(port, nic, NIC_PORTS)
		read_netdev(options->root, mori_json_text(port, "", ""), false, now);
	for (size_t i = 0; i < ARRAY_SIZE(counters); i++) {
		long first = mori_fact_int(mori_fact(nic, NIC_COUNTERS), counters[i], -1);
		long last = mori_fact_int(now, counters[i], -1);

		if (first >= 0 && last >= first)
			mori_fact_set_int(rise, counters[i], last - first);
	}
}

/* A tool has been run once by now, and running it again would double a passive check's time. */
void mori_collect_fec(const struct mori_collection *node)
{
	mori_each_fabric_nic(nic, node->facts) {
		if (mori_fact(mori_fact(nic, NIC_COUNTERS), COUNTER_FEC_CLOCK))
			describe_fec_rise(node->options, nic);
		else
			read_tool_fec(nic, MORI_TOOL_KEPT, mori_fact(nic, NIC_COUNTERS));
	}
}
