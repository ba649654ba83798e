/* What a node is: its software, its NICs, and which NIC serves which GPU. */
#include "cli/report/diagnosis.h"
#include "cli/rules/devices.h"

static const char *const nic_columns[] = { "name",	"NIC",	 "pci",	    "PCI",     "netdev",
					   "Interface", "state", "State",   "gbps",    "Gb/s",
					   "mtu",	"MTU",	 "address", "Address", "firmware",
					   "Firmware",	"link",	 "PCIe",    "role",    "Role",
					   NULL };
static const char *const gpu_columns[] = { "index",   "GPU",	    "pci",	"PCI",	  "link",
					   "PCIe",    "xgmi_peers", "xGMI",	"numa",	  "NUMA",
					   "nic",     "NIC",	    "nic_numa", "NUMA",	  "bridges",
					   "Bridges", "distance",   "Distance", "serial", "Serial",
					   NULL };

static void copy(json_t *to, const char *key, const json_t *from, enum mori_fact fact)
{
	json_t *value = mori_fact(from, fact);

	json_object_set(to, key, value ? value : json_null());
}

static void describe_place(const json_t *node, const json_t *device, json_t *row)
{
	json_t *function = mori_node_pci(node, mori_fact_text(device, DEVICE_PCI, ""));

	copy(row, "pci", device, DEVICE_PCI);
	copy(row, "model", device, DEVICE_MODEL);
	copy(row, "model_name", function, PCIE_NAME);
	copy(row, "numa", mori_fact_int(device, DEVICE_NUMA, -1) < 0 ? NULL : device, DEVICE_NUMA);
	if (mori_fact(function, PCIE_SPEED) && mori_fact(function, PCIE_WIDTH) &&
	    !mori_fact_true(node, HOST_VIRTUAL_MACHINE))
		mori_json_set_format(row, "link", "%g GT/s x%g",
				     mori_fact_real(function, PCIE_SPEED, -1),
				     mori_fact_real(function, PCIE_WIDTH, -1));
	else
		mori_json_set_text(row, "link", NULL);
}

static void describe_nic(const json_t *node, const json_t *nic, json_t *row)
{
	static const enum mori_fact facts[] = { NIC_NAME, NIC_NETDEV, NIC_STATE,
						NIC_GBPS, NIC_MTU,    NIC_FIRMWARE };

	for (size_t i = 0; i < ARRAY_SIZE(facts); i++)
		copy(row, mori_fact_key(facts[i]), nic, facts[i]);
	copy(row, "address", mori_fact(nic, NIC_GID), GID_ADDRESS);
	mori_json_set_text(row, "role", mori_fact_true(nic, NIC_FABRIC) ? "fabric" : "incidental");
	describe_place(node, nic, row);
}

static void describe_distance(const json_t *node, const json_t *gpu, const json_t *nic, json_t *row)
{
	struct mori_path up = mori_path_of(node, gpu), down = mori_path_of(node, nic);
	int top = mori_path_meets(&up, &down);
	long gpu_numa = mori_fact_int(gpu, DEVICE_NUMA, -1),
	     nic_numa = mori_fact_int(nic, DEVICE_NUMA, -1);
	const char *distance = top >= 0 ? "same switch" : "through the CPU";

	if (top < 0 && MIN(gpu_numa, nic_numa) >= 0 && gpu_numa != nic_numa)
		distance = "across NUMA nodes";
	else if (!down.length || (top < 0 && mori_fact_true(node, HOST_VIRTUAL_MACHINE)))
		distance = NULL;
	mori_json_set_text(row, "distance", distance);
	if (top >= 0)
		mori_json_set_int(row, "bridges", top + mori_path_meets(&down, &up) - 1);
	else if (distance)
		mori_json_set_int(row, "bridges", up.length + down.length - 2);
	else
		mori_json_set_text(row, "bridges", NULL);
}

static void describe_gpu(const json_t *node, const json_t *gpu, json_t *row)
{
	static const enum mori_fact facts[] = { GPU_INDEX,	  GPU_SERIAL,
						GPU_UNIQUE_ID,	  GPU_VBIOS,
						GPU_PARTITIONING, GPU_MEMORY_PARTITIONING,
						GPU_PARTITIONS };
	json_t *nic = mori_node_nic(node, mori_fact_text(gpu, GPU_NIC, NULL));

	describe_place(node, gpu, row);
	for (size_t i = 0; i < ARRAY_SIZE(facts); i++)
		copy(row, mori_fact_key(facts[i]), gpu, facts[i]);
	json_object_set_new(row, "xgmi_peers",
			    mori_fact(gpu, GPU_XGMI)
				    ? json_integer((long)json_array_size(mori_fact(gpu, GPU_XGMI)))
				    : json_null());
	copy(row, "nic", gpu, GPU_NIC);
	copy(row, "nic_numa", mori_fact_int(nic, DEVICE_NUMA, -1) < 0 ? NULL : nic, DEVICE_NUMA);
	describe_distance(node, gpu, nic, row);
}

static void describe_rates(const json_t *nic, json_t *row)
{
	static const enum mori_fact rates[] = { COUNTER_PAUSE_SENT, COUNTER_PAUSE_RECEIVED,
						COUNTER_CNP_SENT, COUNTER_CNP_RECEIVED,
						COUNTER_RETRANSMITS };
	json_t *watch = mori_fact(nic, NIC_WATCH);
	double sent = mori_fact_real(watch, COUNTER_TX_BYTES, -1);
	double received = mori_fact_real(watch, COUNTER_RX_BYTES, -1);

	copy(row, "name", nic, NIC_NAME);
	json_object_set_new(row, "tx_gbps", sent < 0 ? json_null() : json_real(sent * 8e-9));
	json_object_set_new(row, "rx_gbps",
			    received < 0 ? json_null() : json_real(received * 8e-9));
	for (size_t i = 0; i < ARRAY_SIZE(rates); i++)
		copy(row, mori_fact_key(rates[i]), watch, rates[i]);
	copy(row, "seconds", nic, NIC_WATCH_SECONDS);
}

json_t *mori_inventory_make(const json_t *node)
{
	json_t *out = json_object(), *nics, *gpus, *watch;
	MORI_AUTO_FREE char *flags = mori_docker_flags(node);

	copy(out, "name", node, NODE_NAME);
	copy(out, "system", node, HOST_SYSTEM);
	copy(out, "kernel", node, HOST_KERNEL);
	copy(out, "container", node, HOST_CONTAINER);
	copy(out, "virtual_machine", node, HOST_VIRTUAL_MACHINE);
	copy(out, "rdma_core", node, VERBS_VERSION);
	copy(out, "amdgpu", node, SOFTWARE_AMDGPU);
	copy(out, "rocm", node, SOFTWARE_ROCM);
	copy(out, "variables", node, NODE_ENV);
	mori_json_set_text(out, "docker_flags", flags);
	nics = mori_json_add_array(out, "nics");
	gpus = mori_json_add_array(out, "gpus");
	watch = mori_json_add_array(out, "watch");
	mori_each_fact(nic, node, NODE_NICS) {
		describe_nic(node, nic, mori_json_append_object(nics));
		if (mori_fact(nic, NIC_WATCH))
			describe_rates(nic, mori_json_append_object(watch));
	}
	mori_each_fact(gpu, node, NODE_GPUS)
		describe_gpu(node, gpu, mori_json_append_object(gpus));
	return out;
}

static void print_models(struct mori_page *page, json_t *rows, const char *noun)
{
	mori_each(row, rows) {
		const char *model = mori_json_text(row, "model", NULL);
		int count = 0;

		mori_each(other, rows)
			count += mori_json_is(other, "model", model);
		if (count && mori_json_find(rows, "model", model) == row)
			fprintf(page->out, "  %d x %s [%s]\n", count,
				mori_json_text(row, "model_name", noun), model);
	}
}

static void print_software(struct mori_page *page, const json_t *inventory)
{
	static const char *const items[][2] = { { "system", "" },
						{ "kernel", "Linux " },
						{ "container", "container: " },
						{ "rdma_core", "rdma-core " },
						{ "amdgpu", "amdgpu " },
						{ "rocm", "ROCm " } };
	MORI_AUTO_TEXT struct mori_text line = { 0 };

	for (size_t i = 0; i < ARRAY_SIZE(items); i++)
		if (mori_json(inventory, items[i][0]))
			mori_text_item(&line, ", ", "%s%s", items[i][1],
				       mori_json_text(inventory, items[i][0], "?"));
	if (mori_json_true(inventory, "virtual_machine"))
		mori_text_item(&line, ", ", "a virtual machine");
	mori_page_wrap(page, fprintf(page->out, "  "), "%s", mori_text_get(&line));
}

static void print_rows(struct mori_page *page, json_t *rows, const char *title,
		       const char *const *columns)
{
	if (!json_array_size(rows))
		return;
	mori_page_heading(page, "%s", title);
	mori_print_table(page, rows, columns);
}

static void print_variables(struct mori_page *page, json_t *variables)
{
	const char *name;
	json_t *value;

	if (json_object_size(variables))
		mori_page_heading(page, "Variables that are set");
	json_object_foreach(variables, name, value)
		fprintf(page->out, "  %s=%s\n", name, mori_json_text(value, "", "?"));
}

void mori_inventory_print(struct mori_page *page, const json_t *inventory)
{
	static const char *const rates[] = { "name",	     "NIC",	   "tx_gbps",
					     "Gb/s out",     "rx_gbps",	   "Gb/s in",
					     "pause_sent",   "Pauses out", "pause_received",
					     "Pauses in",    "cnp_sent",   "CNPs out",
					     "cnp_received", "CNPs in",	   "retransmits",
					     "Retransmits",  NULL };

	print_rows(page, mori_json(inventory, "watch"), "Watched, per second", rates);
	mori_page_heading(page, "Inventory of %s", mori_json_text(inventory, "name", "?"));
	print_software(page, inventory);
	print_models(page, mori_json(inventory, "gpus"), "GPU");
	print_models(page, mori_json(inventory, "nics"), "NIC");
	print_rows(page, mori_json(inventory, "nics"), "NICs", nic_columns);
	print_rows(page, mori_json(inventory, "gpus"), "GPUs and their NICs", gpu_columns);
	print_variables(page, mori_json(inventory, "variables"));
	if (!mori_json(inventory, "docker_flags"))
		return;
	mori_page_heading(page, "For containers");
	fprintf(page->out, "  docker run %s IMAGE\n",
		mori_json_text(inventory, "docker_flags", ""));
}
