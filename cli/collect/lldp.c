/* Each fabric NIC's switch and port: from lldpd if it runs, and with --lldp by listening. */
#include "cli/collect/lldp.h"

#include <errno.h>

#include "cli/collect/vendors.h"
#include "runtime/base/root.h"
#include "vendors/tool.h"

/* lldpctl only asks a daemon, so it gets a tenth of the time of a vendor's tool. */
#define TOOL_SECONDS 30
#define TOOL_SHARE 0.1
#define LEAST_SECONDS 0.5

static bool has_lldp(const json_t *nic)
{
	return mori_fact_true(nic, NIC_FABRIC) && !mori_fact_true(nic, NIC_INFINIBAND);
}

/* Without this test, an ordinary user's every check would try lldpctl through sudo. */
static bool lldpd_runs(const char *root)
{
	struct stat status;

	mori_each_word(path, "/run/lldpd.socket /run/lldpd/lldpd.socket", " ") {
		int err = mori_root_stat(root, &status, "%s", path);

		if (!err || err == -EACCES)
			return true;
	}
	return false;
}

static struct mori_lldp_port *find_port(const struct mori_lldp *lldp, const char *netdev)
{
	for (int i = 0; i < lldp->port_count; i++)
		if (!strcmp(lldp->ports[i].netdev, netdev))
			return &lldp->ports[i];
	return NULL;
}

static void add_port(const char *root, const char *netdev, struct mori_lldp *lldp)
{
	struct mori_lldp_port *port;
	char text[64];

	lldp->ports = mori_grow(lldp->ports, lldp->port_count, sizeof(*port));
	port = &lldp->ports[lldp->port_count++];
	*port = (struct mori_lldp_port){ 0 };
	MORI_COPY_TEXT(port->netdev, netdev);
	port->down =
		!mori_root_read(root, text, sizeof(text), "/sys/class/net/%s/operstate", netdev) &&
		strstr(text, "down");
	/* A bond's member has the bond's address, and its firmware keeps the first. */
	mori_each_word(file, "address bonding_slave/perm_hwaddr", " ")
		if (!mori_root_read(root, text, sizeof(text), "/sys/class/net/%s/%s", netdev,
				    file) &&
		    *text)
			mori_json_set_bool(lldp->own, text, true);
}

static struct mori_lldp list_ports(const struct mori_collection *node)
{
	const char *name = mori_fact_text(node->facts, NODE_HOSTNAME, "localhost");
	MORI_AUTO_FREE char *host = mori_format("%.*s", (int)strcspn(name, "."), name);
	struct mori_lldp lldp = { .own = json_object() };

	/* A switch that was never given a name has this one too. */
	if (*host && strcmp(host, "localhost"))
		mori_json_set_bool(lldp.own, host, true);
	mori_each_fact(nic, node->facts, NODE_NICS)
		mori_each(netdev, has_lldp(nic) ? mori_fact(nic, NIC_PORTS) : NULL)
			if (!find_port(&lldp, json_string_value(netdev)))
				add_port(node->root, json_string_value(netdev), &lldp);
	return lldp;
}

static struct mori_vendor_error ask_lldpd(const struct mori_node_options *options,
					  struct mori_lldp *lldp)
{
	static const char *const no_errors[] = { NULL };
	static const struct mori_tool lldpctl = { { "lldpctl" }, no_errors, "install lldpd" };
	struct mori_machine machine = { options->root, options->live,
					MAX(LEAST_SECONDS,
					    TOOL_SHARE * (double)mori_tool_seconds(TOOL_SECONDS)) };
	struct mori_call call = { &lldpctl, json_pack("[ss]", "-f", "json0"),
				  .expected = "\"lldp\"" };

	mori_calls_run(&machine, &call);
	if (call.ok)
		call.error = (struct mori_vendor_error){ 0 };
	if (call.ok && !mori_lldp_parse_lldpctl(lldp, mori_text_get(&call.output)))
		mori_vendor_error_set(&call.error, "", "the output of lldpctl was not recognised");
	mori_call_release(&call);
	return call.error;
}

/* Some switches give a number or an address as the id, and the name as the description. */
static void describe_switch(const struct mori_neighbour *neighbour, json_t *facts)
{
	const char *id = neighbour->port_id;
	bool is_name = !neighbour->port_is_mac && !neighbour->port_is_address &&
		       id[strspn(id, "0123456789")];
	bool described = !is_name && neighbour->port_description[0];
	char list[MORI_RANGES_SIZE];

	mori_fact_set_text(facts, LLDP_CHASSIS, neighbour->chassis);
	if (neighbour->name[0])
		mori_fact_set_text(facts, LLDP_SWITCH, neighbour->name);
	mori_fact_set_text(facts, LLDP_PORT, described ? neighbour->port_description : id);
	if (described && *id)
		mori_fact_set_text(facts, LLDP_PORT_ID, id);
	if (neighbour->pfc != MORI_UNSET)
		mori_fact_set_text(facts, LLDP_PFC, mori_ranges(neighbour->pfc, list));
}

static void describe_port(const struct mori_lldp_port *port, double seconds,
			  const struct mori_vendor_error *lldpd, json_t *facts)
{
	json_t *unread;

	mori_fact_set_text(facts, LLDP_NETDEV, port->netdev);
	if (mori_lldp_switch(port)) {
		describe_switch(mori_lldp_switch(port), facts);
	} else if (port->switch_count) {
		mori_fact_set_unread(facts, LLDP_CHASSIS, "several switches speak on its port");
	} else if (port->error == EPERM) {
		mori_unread_needs_root(mori_fact_set_unread(
			facts, LLDP_CHASSIS, "listening for LLDP needs root or CAP_NET_RAW"));
	} else if (port->failed_call) {
		mori_fact_set_unread(facts, LLDP_CHASSIS, "listening for LLDP: %s: %s",
				     port->failed_call, strerror(port->error));
	} else if (seconds > 0 && port->down) {
		mori_fact_set_unread(facts, LLDP_CHASSIS, "its link is down");
	} else if (seconds > 0) {
		mori_fact_set_unread(facts, LLDP_CHASSIS, "no switch sent LLDP within %g s",
				     seconds);
	} else if (lldpd->why[0]) {
		unread = mori_fact_set_unread(facts, LLDP_CHASSIS, "%s", lldpd->why);
		if (lldpd->needs_root)
			mori_unread_needs_root(unread);
	}
}

void mori_collect_lldp(const struct mori_collection *node)
{
	double seconds =
		node->options->live ? MIN(node->options->lldp_seconds, MORI_LLDP_MAX_SECONDS) : 0;
	bool has_lldpd = lldpd_runs(node->root);
	struct mori_vendor_error error = { 0 };
	struct mori_lldp lldp;

	if (!has_lldpd && seconds <= 0)
		return;
	lldp = list_ports(node);
	if (has_lldpd && lldp.port_count)
		error = ask_lldpd(node->options, &lldp);
	if (seconds > 0)
		mori_lldp_listen(&lldp, seconds);
	mori_each_fact(nic, node->facts, NODE_NICS) {
		json_t *list = has_lldp(nic) ? mori_fact_set(nic, NIC_LLDP, json_array()) : NULL;

		mori_each(netdev, list ? mori_fact(nic, NIC_PORTS) : NULL)
			describe_port(find_port(&lldp, json_string_value(netdev)), seconds, &error,
				      mori_json_append_object(list));
	}
	free(lldp.ports);
	json_decref(lldp.own);
}
