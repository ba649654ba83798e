/* What the vendor plugins read from each fabric NIC. */
#include "cli/collect/vendors.h"

#include <ctype.h>

#include "cli/collect/link_tools.h"
#include "cli/collect/setup_records.h"
#include "runtime/base/env.h"
#include "runtime/base/root.h"

#define TOOL_SECONDS 30
#define MAX_TOOL_SECONDS 3600

/* A bond or a bridge can also hold ports of other cards, and of other RDMA devices. */
static bool is_own_port(const json_t *node, const char *own, const char *pci)
{
	return !strcmp(own, pci) ||
	       (!strncmp(own, pci, strcspn(own, ".") + 1) &&
		!mori_fact_true(mori_fact_find(node, NODE_NICS, DEVICE_PCI, pci), NIC_HAS_DEVICE));
}

static void describe_nic(const char *root, const json_t *node, const json_t *facts,
			 struct mori_vendor_nic *nic)
{
	char text[512];

	nic->vendor = mori_vendor_of(facts);
	MORI_COPY_TEXT(nic->name, mori_fact_text(facts, NIC_NAME, ""));
	MORI_COPY_TEXT(nic->pci, mori_fact_text(facts, DEVICE_PCI, ""));
	mori_root_read(root, text, sizeof(text), "/sys/class/net/%s/uevent",
		       mori_fact_text(facts, NIC_NETDEV, ""));
	MORI_COPY_TEXT(nic->netdev, mori_fact_text(facts, NIC_NETDEV, ""));
	nic->port_is_down = !mori_fact_is(facts, NIC_STATE, "ACTIVE");
	nic->on_vlan = strstr(text, "DEVTYPE=vlan");
	mori_each_fact(name, facts, NIC_PORTS) {
		const char *netdev = mori_json_text(name, "", "");

		if (nic->port_count == MORI_MAX_MEMBERS ||
		    mori_root_link_name(root, text, sizeof(text), "/sys/class/net/%s/device",
					netdev) ||
		    !is_own_port(node, nic->pci, text))
			continue;
		MORI_COPY_TEXT(nic->ports[nic->port_count].netdev, netdev);
		MORI_COPY_TEXT(nic->ports[nic->port_count].pci, text);
		nic->port_count++;
	}
	if (!nic->port_count)
		memcpy(nic->ports[nic->port_count++].pci, nic->pci, sizeof(nic->pci));
}

long mori_tool_seconds(long fallback)
{
	mori_env_long("MORI_TOOL_TIMEOUT", 1, MAX_TOOL_SECONDS, &fallback);
	return fallback;
}

void mori_reading_start(const struct mori_node_options *options, const json_t *node,
			struct mori_reading *reading)
{
	*reading = (struct mori_reading){
		.machine = { options->root, options->live,
			     (double)mori_tool_seconds(TOOL_SECONDS) },
		.nics = mori_alloc(json_array_size(mori_fact(node, NODE_NICS)),
				   sizeof(*reading->nics)),
	};
	mori_each_fabric_nic(nic, node)
		if (mori_view_of(nic) == MORI_VIEW_PLUGIN)
			describe_nic(options->root, node, nic, &reading->nics[reading->count++]);
}

static json_t *set_unread(json_t *nic, enum mori_fact fact, const struct mori_vendor_error *error)
{
	json_t *unread = mori_fact_set_unread(nic, fact, "%s", error->why);

	if (error->fix[0])
		mori_json_set_text(unread, "fix", error->fix);
	if (error->needs_root)
		mori_unread_needs_root(unread);
	return unread;
}

void mori_reading_to_facts(const struct mori_reading *reading, json_t *node)
{
	for (size_t i = 0; i < reading->count; i++) {
		const struct mori_vendor_nic *nic = &reading->nics[i];
		json_t *facts = mori_node_nic(node, nic->name);

		if (nic->has_qos)
			mori_fact_set(facts, NIC_QOS, mori_qos_to_fact(&nic->qos));
		else
			mori_fact_set_bool(set_unread(facts, NIC_QOS, &nic->qos_error),
					   QOS_NEVER_SET, nic->qos_never_set);
		if (nic->has_dcqcn)
			mori_fact_set(facts, NIC_DCQCN, mori_dcqcn_to_fact(&nic->dcqcn));
		else
			set_unread(facts, NIC_DCQCN, &nic->dcqcn_error);
		if (nic->forced_class != MORI_UNSET)
			mori_fact_set_int(facts, NIC_FORCED_CLASS, nic->forced_class);
		if (nic->admin_down)
			mori_fact_set_bool(facts, NIC_ADMIN_DOWN, true);
		if (nic->rdma_cm_tos != MORI_UNSET) {
			mori_fact_set_bool(facts, NIC_RDMA_CM_ROCE_V2, nic->rdma_cm_version == 2);
			mori_fact_set_int(facts, NIC_RDMA_CM_TOS, nic->rdma_cm_tos);
		}
	}
}

static void read_driver_version(const char *root, const struct mori_vendor_ops *vendor, json_t *nic)
{
	const char *modules[] = { vendor->rdma_module, vendor->ethernet_module };
	char text[128];

	for (size_t i = 0; i < ARRAY_SIZE(modules); i++) {
		if (!mori_root_read(root, text, sizeof(text), "/sys/module/%s/version",
				    modules[i]) &&
		    *text) {
			mori_fact_set_text(nic, NIC_DRIVER_VERSION, text);
			return;
		}
	}
	/* The kernel's own modules have no version but its. */
	if (mori_root_exists(root, "/sys/module/%s", modules[0]) &&
	    !mori_root_read(root, text, sizeof(text), "/proc/sys/kernel/osrelease"))
		mori_fact_set_format(nic, NIC_DRIVER_VERSION, "Linux %s", text);
	else
		mori_fact_set_unread(nic, NIC_DRIVER_VERSION, "/sys/module/%s is missing",
				     modules[0]);
}

/* From libbnxt_re-237.1.137.0.so or libmlx5.so.1.25.54.0. A bare soname is no version. */
static void read_library_version(const json_t *node, const struct mori_vendor_ops *vendor,
				 json_t *nic)
{
	json_t *providers = json_object_get(mori_fact(node, VERBS_PROVIDERS), vendor->name);
	const char *name =
		basename(mori_fact_text(json_array_get(providers, 0), PROVIDER_FILE, ""));
	const char *version = strstr(name, ".so.") ? strstr(name, ".so.") + 3 : strchr(name, '-');
	const char *suffix = version ? strstr(version, ".so") : NULL;

	if (json_array_size(providers) == 1 && version && isdigit((unsigned char)*++version) &&
	    strchr(version, '.') != suffix)
		mori_fact_set_format(nic, NIC_LIBRARY_VERSION, "%.*s",
				     suffix ? (int)(suffix - version) : INT_MAX, version);
}

void mori_collect_vendors(const struct mori_collection *node)
{
	struct mori_reading reading;

	mori_each_fact(nic, node->facts, NODE_NICS) {
		if (!mori_fact_true(nic, NIC_HAS_DEVICE) || mori_fact_true(nic, NIC_SOFTWARE))
			continue;
		mori_fact_read(nic, NIC_FIRMWARE, node->root, "/sys/class/infiniband/%s/fw_ver",
			       mori_fact_text(nic, NIC_NAME, ""));
		if (!mori_vendor_of(nic))
			continue;
		read_driver_version(node->root, mori_vendor_of(nic), nic);
		read_library_version(node->facts, mori_vendor_of(nic), nic);
		if (mori_view_of(nic) == MORI_VIEW_VIRTUAL && mori_vendor_of(nic)->vf_is_unbound &&
		    mori_vendor_of(nic)->vf_is_unbound(node->root,
						       mori_fact_text(nic, NIC_NAME, "")))
			mori_fact_set_bool(nic, NIC_VF_UNBOUND, true);
	}
	mori_collect_setup_records(node);
	mori_reading_start(node->options, node->facts, &reading);
	reading.with_links = true;
	mori_reading_take(&reading);
	mori_link_tools_keep(&reading);
	mori_reading_to_facts(&reading, node->facts);
	mori_reading_free(&reading);
}
