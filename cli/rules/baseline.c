/* What differs from the snapshot given with --baseline. */
#include "cli/rules/devices.h"
#include "cli/rules/gpu_traits.h"

#define MAX_VALUE_LENGTH 80

/* Versions and settings. The other facts are state, which changes by itself. */
static const enum mori_fact node_settings[] = { NODE_MORI,     HOST_KERNEL,
						HOST_SYSTEM,   HOST_CONTAINER,
						HOST_MEMLOCK,  HOST_RECORDED_CLASS,
						VERBS_VERSION, VERBS_PROVIDERS,
						NODE_SOFTWARE, NODE_ENV,
						NO_FACT };
static const enum mori_fact nic_settings[] = { NIC_NAME,
					       NIC_FABRIC,
					       DEVICE_MODEL,
					       DEVICE_DRIVER,
					       NIC_FIRMWARE,
					       NIC_DRIVER_VERSION,
					       NIC_LIBRARY_VERSION,
					       NIC_KERNEL_ABI,
					       NIC_STATE,
					       NIC_GBPS,
					       NIC_MTU,
					       NIC_NETDEV_MTU,
					       NIC_GID,
					       NIC_IP,
					       NIC_QOS,
					       NIC_DCQCN,
					       NO_FACT };
/* A GPU's other settings are its traits. */
static const enum mori_fact gpu_settings[] = { DEVICE_MODEL, DEVICE_DRIVER, GPU_VISIBLE_VRAM,
					       NO_FACT };
static const enum mori_fact pci_settings[] = { PCIE_SPEED, PCIE_WIDTH, PCIE_IOMMU, PCIE_CONFIG,
					       NO_FACT };

struct changes {
	struct mori_text text;
	int unread;
};

static bool is_unread(const json_t *value)
{
	return json_object_get(value, MORI_UNREAD);
}

static void add_value(struct mori_text *text, const json_t *value)
{
	MORI_AUTO_FREE char *dump =
		json_dumps(value, JSON_ENCODE_ANY | JSON_COMPACT | JSON_REAL_PRECISION(6));

	if (!dump || json_is_null(value))
		mori_text_add(text, "none");
	else if (json_is_real(value))
		mori_text_add(text, "%g", json_real_value(value));
	else
		mori_text_add(text, "%.*s", MAX_VALUE_LENGTH, mori_json_text(value, "", dump));
}

/* @format gives the name of the setting. */
static MORI_PRINTF(4, 5) void compare(struct changes *changes, json_t *old, json_t *new,
				      const char *format, ...)
{
	MORI_AUTO_FREE char *name = MORI_FORMAT_ARGUMENTS(format);
	const char *key;
	json_t *value;

	if (old == new || json_equal(old, new) || (!mori_json(old, "") && !mori_json(new, "")))
		return;
	if (is_unread(old) || is_unread(new)) {
		changes->unread++;
	} else if (json_is_object(old) && json_is_object(new)) {
		json_object_foreach(old, key, value)
			compare(changes, value, json_object_get(new, key), "%s.%s", name, key);
		json_object_foreach(new, key, value)
			if (!json_object_get(old, key))
				compare(changes, NULL, value, "%s.%s", name, key);
	} else if (json_is_array(old) && json_array_size(old) == json_array_size(new)) {
		mori_each(item, old)
			compare(changes, item, json_array_get(new, item_index), "%s[%zu]", name,
				item_index);
	} else {
		mori_text_item(&changes->text, "; ", "%s was ", name);
		add_value(&changes->text, old);
		mori_text_add(&changes->text, " and is ");
		add_value(&changes->text, new);
	}
}

static void compare_all(struct changes *changes, const enum mori_fact *facts, json_t *old,
			json_t *new)
{
	for (; *facts; facts++)
		compare(changes, mori_fact_stored(old, *facts), mori_fact_stored(new, *facts), "%s",
			mori_schema[*facts].path);
}

/* A GPU's fact that one snapshot lacks was not read by its version of mori, and has not changed. */
static void compare_gpu_fact(struct changes *changes, enum mori_fact fact, json_t *old, json_t *new)
{
	if (mori_fact(old, fact) && mori_fact(new, fact))
		compare_all(changes, (enum mori_fact[]){ fact, NO_FACT }, old, new);
	else
		changes->unread += mori_fact(old, fact) || mori_fact(new, fact);
}

static void compare_gpu(struct changes *changes, json_t *old, json_t *new, bool same_host)
{
	for (const struct mori_gpu_trait *trait = mori_gpu_traits; trait->fact; trait++)
		compare_gpu_fact(changes, trait->fact, old, new);
	if (same_host)
		compare_gpu_fact(changes, GPU_SERIAL, old, new);
}

/* Returns whether anything changed. */
static bool report_changes(struct mori_case *c, const char *device, struct changes *changes)
{
	bool any = changes->text.length;

	c->device = device;
	if (any)
		mori_info(c, "since the baseline, %s", changes->text.data);
	mori_text_free(&changes->text);
	return any;
}

/* A NIC may have been renamed, and a software one has no address. */
static json_t *find_device(const json_t *node, enum mori_fact kind, const json_t *like)
{
	enum mori_fact key = mori_fact(like, DEVICE_PCI) ? DEVICE_PCI : NIC_NAME;

	return mori_fact_find(node, kind, key, mori_fact_text(like, key, NULL));
}

static const char *name_of(const json_t *device)
{
	return mori_fact_text(device, NIC_NAME, mori_fact_text(device, DEVICE_PCI, NULL));
}

static bool compare_devices(struct mori_case *c, json_t *old_node, enum mori_fact kind,
			    const enum mori_fact *settings, struct changes *changes)
{
	bool any = false;

	mori_each_fact(new, c->node, kind) {
		json_t *old = find_device(old_node, kind, new);
		struct mori_path now = mori_path_of(c->node, new),
				 then = mori_path_of(old_node, old);

		if (!old)
			mori_text_add(&changes->text, "it has appeared");
		else
			compare_all(changes, settings, old, new);
		if (old && kind == NODE_GPUS)
			compare_gpu(changes, old, new,
				    mori_fact_same(old_node, c->node, NODE_HOSTNAME));
		if (now.length && then.length)
			compare_all(changes, pci_settings, then.functions[0], now.functions[0]);
		any |= report_changes(c, name_of(new), changes);
	}
	mori_each_fact(old, old_node, kind) {
		if (!find_device(c->node, kind, old))
			mori_text_add(&changes->text, "it has vanished");
		any |= report_changes(c, name_of(old), changes);
	}
	return any;
}

static bool compare_bridges(struct mori_case *c, json_t *old_node, struct changes *changes)
{
	const char *address;
	bool any = false;
	json_t *new;

	json_object_foreach(mori_fact(c->node, NODE_PCI), address, new) {
		json_t *old = mori_node_pci(old_node, address);

		if (old && !mori_fact_find(c->node, NODE_NICS, DEVICE_PCI, address) &&
		    !mori_fact_find(c->node, NODE_GPUS, DEVICE_PCI, address))
			compare_all(changes, pci_settings, old, new);
		any |= report_changes(c, address, changes);
	}
	return any;
}

static json_t *baseline_node(const struct mori_case *c, const char *name)
{
	if (mori_both_have_one_node(c->run))
		return mori_run_node(c->run->baseline, 0);
	mori_each(node,
		  json_object_size(c->memo) ? NULL : mori_fact(c->run->baseline->facts, RUN_NODES))
		if (!json_object_get(c->memo, mori_fact_text(node, NODE_NAME, "")))
			json_object_set(c->memo, mori_fact_text(node, NODE_NAME, ""), node);
	return json_object_get(c->memo, name);
}

static void settings_are_the_same(struct mori_case *c)
{
	struct changes changes = { 0 };
	json_t *old;
	bool any;

	if (!c->run->baseline)
		return;
	old = baseline_node(c, mori_fact_text(c->node, NODE_NAME, NULL));
	if (!old) {
		mori_unknown(c, "the baseline does not have this node");
		return;
	}
	compare_all(&changes, node_settings, old, c->node);
	any = report_changes(c, NULL, &changes);
	any |= compare_devices(c, old, NODE_NICS, nic_settings, &changes);
	any |= compare_devices(c, old, NODE_GPUS, gpu_settings, &changes);
	any |= compare_bridges(c, old, &changes);
	c->device = NULL;
	if (changes.unread)
		mori_info(c, "%d settings could be read in only one of the two runs",
			  changes.unread);
	else if (!any)
		mori_pass(c, "no version or setting has changed since the baseline");
}

static void link_has_not_fallen(struct mori_case *c)
{
	json_t *old = c->run->baseline ? baseline_node(c, mori_fact_text(c->node, NODE_NAME, NULL))
				       : NULL;
	long then = mori_fact_int(mori_fact(find_device(old, NODE_NICS, c->nic), NIC_COUNTERS),
				  COUNTER_LINK_DOWNS, -1);
	long now = mori_fact_int(mori_fact(c->nic, NIC_COUNTERS), COUNTER_LINK_DOWNS, -1);

	if (!old)
		return;
	if (!mori_fact_same(old, c->node, NODE_ID))
		mori_skip(c, "the baseline is of another machine, or from before a reboot");
	else if (then < 0 || now < then)
		mori_unknown(c, "its count of link losses was not read in both runs, or was reset");
	else if (now > then)
		mori_warn(c, "its link went down %ld time%s since the baseline", now - then,
			  now - then == 1 ? "" : "s");
	else
		mori_pass(c, "its link has not gone down since the baseline");
}

const struct mori_rule mori_baseline_rules[] = {
	{ "host.baseline", MORI_PER_NODE, settings_are_the_same,
	  "with --baseline: what changed is the first suspect when a job has become slower" },
	{ "nic.new_flaps", MORI_PER_NIC, link_has_not_fallen,
	  "with --baseline: a link that fell lately is likely to fall again, under the next job",
	  "unless its QoS, MTU or switch port was changed meanwhile, reseat or replace its cable and optics",
	  "nic.port,nic.flaps,kernel.link,kernel.nic_firmware" },
	{ 0 },
};
