#include "cli/collect/links.h"

#include <errno.h>
#include <unistd.h>

#include "cli/collect/link_tools.h"
#include "cli/collect/module_reader.h"
#include "cli/collect/vendors.h"
#include "cli/model/card.h"
#include "runtime/base/root.h"

#define MODULE_SECONDS 3
/* Of a tool's deadline, so that a brief check stays brief. */
#define MODULE_SHARE 0.25

struct pending_modules {
	struct mori_module_request *requests;
	json_t *links; /* of each request */
	size_t count;
};

double mori_link_speed_read(const char *root, const char *netdev)
{
	long mbps;

	/* An unknown speed reads -1, or all ones from older kernels. */
	if (mori_root_read_long(root, &mbps, "/sys/class/net/%s/speed", netdev) || mbps <= 0 ||
	    mbps >= INT_MAX || mbps == UINT16_MAX)
		return 0;
	return (double)mbps / 1000;
}

static void set_if_positive(json_t *record, enum mori_fact fact, double value)
{
	if (value > 0)
		mori_fact_set_real(record, fact, value);
}

static void set_if_named(json_t *record, enum mori_fact fact, const char *text)
{
	if (text && *text)
		mori_fact_set_text(record, fact, text);
}

/* The first reason stays, and so does a value from another source. */
static void explain(json_t *record, enum mori_fact fact, const char *why, bool needs_root)
{
	json_t *unread = mori_fact_stored(record, fact)
				 ? NULL
				 : mori_fact_set_unread(record, fact, "%s", why);

	if (unread && needs_root)
		mori_unread_needs_root(unread);
}

static void explain_link(json_t *link, const char *why, bool needs_root)
{
	explain(link, LINK_TOP_GBPS, why, needs_root);
	explain(link, LINK_FEC, why, needs_root);
	explain(link, LINK_MODULE, why, needs_root);
}

static void explain_module(json_t *link, const char *why, bool needs_root)
{
	json_t *module = mori_fact(link, LINK_MODULE);

	explain(link, LINK_MODULE, why, needs_root);
	if (!module || mori_fact_is(module, MODULE_MEDIUM, "copper"))
		return;
	for (enum mori_fact monitor = MODULE_TEMPERATURE; monitor <= MODULE_TX_POWER; monitor++)
		explain(module, monitor, why, needs_root);
}

static const char *refusal(int err)
{
	if (err == -EPROTONOSUPPORT)
		return "the kernel has no ethtool netlink";
	return err == -EOPNOTSUPP || !err ? "its driver or the kernel does not show it"
					  : strerror(-err);
}

static json_t *object_at(json_t *record, enum mori_fact fact)
{
	return mori_fact(record, fact) ?: mori_fact_set(record, fact, json_object());
}

static void store_monitor(const struct mori_monitor *monitor, json_t *module, enum mori_fact fact)
{
	json_t *record, *values;

	if (!monitor->count)
		return;
	record = object_at(module, fact);
	values = mori_fact_set(record, MONITOR_VALUES, json_array());
	for (int i = 0; i < monitor->count; i++)
		json_array_append_new(values, json_real(monitor->values[i]));
	for (int i = 0; i < MORI_MODULE_LIMITS; i++)
		if (monitor->has_limit[i])
			mori_fact_set_real(record, MONITOR_HIGH_ALARM + i, monitor->limits[i]);
}

/* Adds to what is there: on ionic the limits may come from nicctl, and the rest from the module. */
static void store_module(const struct mori_module *module, json_t *link)
{
	json_t *record = object_at(link, LINK_MODULE);

	set_if_named(record, MODULE_STANDARD, module->standard);
	set_if_named(record, MODULE_MEDIUM, module->medium);
	set_if_named(record, MODULE_VENDOR, module->vendor);
	set_if_named(record, MODULE_PART, module->part);
	set_if_named(record, MODULE_SERIAL, module->serial);
	set_if_positive(record, MODULE_GBPS, module->gbps);
	store_monitor(&module->temperature, record, MODULE_TEMPERATURE);
	store_monitor(&module->rx_power, record, MODULE_RX_POWER);
	store_monitor(&module->tx_power, record, MODULE_TX_POWER);
}

static void store_answer(const struct mori_module_memory *memory, json_t *link)
{
	struct mori_module module;
	bool parsed = mori_module_parse(memory, &module);

	if (parsed)
		store_module(&module, link);
	if (memory->err == -EPERM)
		explain_module(link, "reading a module needs CAP_NET_ADMIN", geteuid());
	else if (memory->err == -ETIMEDOUT)
		explain_module(link, "the module did not answer in time", false);
	else if (memory->err == -ETIME)
		explain_module(link, "an earlier module used up the time for reading them", false);
	else if (parsed && (memory->err == -EINVAL || memory->err == -EOPNOTSUPP))
		explain_module(link, "its driver shows only the module's first page", false);
	else if (memory->err)
		explain_module(link, refusal(memory->err), false);
	else if (!parsed)
		explain_module(link, "the module follows neither CMIS nor SFF-8636", false);
	else
		explain_module(link, "the module does not measure it", false);
}

static void read_modules(struct pending_modules *pending)
{
	double seconds = MODULE_SHARE * (double)mori_tool_seconds(LONG_MAX);

	mori_modules_read(pending->requests, pending->count, MIN(seconds, MODULE_SECONDS));
	for (size_t i = 0; i < pending->count; i++)
		store_answer(&pending->requests[i].memory, json_array_get(pending->links, i));
	json_decref(pending->links);
	free(pending->requests);
}

static void ask_netlink(const char *netdev, const struct mori_vendor_ops *vendor, json_t *link,
			struct pending_modules *pending)
{
	bool limited = vendor && vendor->ethtool_is_limited;
	struct mori_link_modes modes = { 0 };
	struct mori_fec fec = { 0 };
	int err = mori_ethtool_read_modes(netdev, &modes);

	set_if_positive(link, LINK_GBPS, modes.gbps);
	set_if_positive(link, LINK_PARTNER_GBPS, modes.partner_gbps);
	if (modes.lanes)
		mori_fact_set_int(link, LINK_LANES, modes.lanes);
	if (!limited) {
		set_if_positive(link, LINK_TOP_GBPS, modes.supported_gbps);
		set_if_positive(link, LINK_ADVERTISED_GBPS, modes.advertised_gbps);
	}
	explain(link, LINK_TOP_GBPS, refusal(err), false);
	err = mori_fact(link, LINK_FEC) ? 0 : mori_ethtool_read_fec(netdev, &fec);
	/* What was configured need not be what was negotiated, but RS is the most that there is. */
	if (!limited || mori_same(fec.mode, "RS"))
		set_if_named(link, LINK_FEC, fec.mode);
	explain(link, LINK_FEC, refusal(err), false);
	/* Such a driver logs a line for each read of a module that it has no link mode for. */
	if (limited && !modes.supported_gbps) {
		explain_module(link, "its driver is too old to know this module", false);
		return;
	}
	pending->requests =
		mori_grow(pending->requests, pending->count, sizeof(*pending->requests));
	pending->requests[pending->count++] = (struct mori_module_request){ netdev, limited };
	json_array_append(pending->links, link);
}

static void take_tool(const struct mori_tool_links *tool, const char *netdev, json_t *link)
{
	for (int i = 0; i < tool->count; i++) {
		const struct mori_port_status *status = &tool->ports[i].status;

		if (strcmp(tool->ports[i].netdev, netdev))
			continue;
		set_if_positive(link, LINK_TOP_GBPS, status->top_gbps);
		set_if_named(link, LINK_FEC, status->fec.mode);
		if (status->lanes)
			mori_fact_set_int(link, LINK_LANES, status->lanes);
		if (status->module.medium || status->module.temperature.count)
			store_module(&status->module, link);
	}
	if (tool->error.why[0])
		explain_link(link, tool->error.why, tool->error.needs_root);
}

static void describe_link(const struct mori_node_options *options, const json_t *nic,
			  const struct mori_tool_links *tool, json_t *link,
			  struct pending_modules *pending)
{
	const char *netdev = mori_fact_text(link, LINK_NETDEV, ""), *why = NULL;

	if (mori_module_reader_is_stuck())
		why = "a module's read has hung in its driver";
	else if (!*netdev)
		why = "its interface is not in this network namespace";
	else
		set_if_positive(link, LINK_GBPS, mori_link_speed_read(options->root, netdev));
	take_tool(tool, netdev, link);
	if (mori_view_of(nic) == MORI_VIEW_VIRTUAL)
		why = "a virtual function cannot see its port";
	else if (!options->live)
		why = "netlink is not asked under --root";
	if (!why) {
		ask_netlink(netdev, mori_vendor_of(nic), link, pending);
		return;
	}
	explain_link(link, why, false);
	explain_module(link, why, false);
}

static json_t *describe_links(const struct mori_node_options *options, const json_t *nic,
			      enum mori_tool_age age, struct pending_modules *pending)
{
	json_t *ports = mori_fact(nic, NIC_PORTS), *links = json_array();
	struct mori_tool_links tool = { 0 };

	if (mori_fact_true(nic, NIC_SOFTWARE) || mori_fact_true(nic, NIC_INFINIBAND))
		return links;
	mori_link_tools_read(mori_fact_text(nic, NIC_NAME, ""), age, &tool);
	for (size_t i = 0; i < MAX(json_array_size(ports), 1); i++) {
		json_t *link = mori_json_append_object(links);

		set_if_named(link, LINK_NETDEV, json_string_value(json_array_get(ports, i)));
		describe_link(options, nic, &tool, link, pending);
	}
	return links;
}

json_t *mori_links_read(const struct mori_node_options *options, const json_t *nic)
{
	struct pending_modules pending = { .links = json_array() };
	json_t *links = describe_links(options, nic, MORI_TOOL_RECENT, &pending);

	read_modules(&pending);
	return links;
}

/* The physical functions of one card share its rate. */
static int count_on_card(const json_t *node, const json_t *nic)
{
	int count = 0;

	mori_each_fact(other, node, NODE_NICS)
		count += mori_nic_shares_card(nic, other);
	return MAX(count, 1);
}

static void describe_model(const json_t *node, const struct mori_pci *function, json_t *nic)
{
	const struct mori_vendor_ops *vendor = mori_vendor_of(nic);
	double pcie = mori_fact_real(mori_node_pci(node, function->address), PCIE_MAX_SPEED, -1);

	for (const struct mori_model_rate *row = vendor ? vendor->model_rates : NULL;
	     row && row->model; row++)
		if (row->model == function->device && (!row->pcie_speed || row->pcie_speed == pcie))
			mori_fact_set_real(nic, NIC_MODEL_GBPS,
					   row->gbps / count_on_card(node, nic));
}

void mori_collect_links(const struct mori_collection *node)
{
	struct pending_modules pending = { .links = json_array() };

	mori_each_fabric_nic(nic, node->facts) {
		if (mori_fact_true(nic, NIC_SOFTWARE))
			continue;
		describe_model(node->facts, node->topo->nics[nic_index].pci, nic);
		if (mori_fact_true(nic, NIC_INFINIBAND))
			mori_fact_set_unread(
				nic, NIC_LINKS,
				"ethtool does not show an InfiniBand port; mlxlink does");
		else
			mori_fact_set(nic, NIC_LINKS,
				      describe_links(node->options, nic, MORI_TOOL_KEPT, &pending));
	}
	read_modules(&pending);
	mori_collect_fec(node);
}
