/* What a node is: its software, its NICs, and which NIC serves which GPU. */
#include <stdlib.h>

#include "cli/report/diagnosis.h"
#include "cli/rules/devices.h"

const char *const mori_nic_columns[] = { "name",      "NIC",   "pci",	  "PCI",     "netdev",
					 "Interface", "state", "State",	  "gbps",    "Gb/s",
					 "mtu",	      "MTU",   "address", "Address", "firmware",
					 "Firmware",  "link",  "PCIe",	  "role",    "Role",
					 NULL };
const char *const mori_gpu_columns[] = { "pci",	     "GPU",  "link",	"PCIe",	   "xgmi_peers",
					 "xGMI",     "numa", "NUMA",	"nic",	   "NIC",
					 "nic_numa", "NUMA", "bridges", "Bridges", "distance",
					 "Distance", NULL };

static void copy(json_t *to, const char *key, const json_t *from, const char *path)
{
	json_t *value = mori_json(from, path);

	json_object_set(to, key, value ? value : json_null());
}

static void describe_place(const json_t *node, const json_t *device, json_t *row)
{
	json_t *function =
		json_object_get(mori_json(node, "pci"), mori_json_text(device, "pci", ""));

	copy(row, "pci", device, "pci");
	copy(row, "model", device, "model");
	copy(row, "model_name", function, "name");
	copy(row, "numa", mori_json_int(device, "numa", -1) < 0 ? NULL : device, "numa");
	if (mori_json(function, "speed") && mori_json(function, "width") &&
	    !mori_json_true(node, "host.virtual_machine"))
		mori_json_set_format(row, "link", "%g GT/s x%g",
				     mori_json_real(function, "speed", 0),
				     mori_json_real(function, "width", 0));
	else
		mori_json_set_text(row, "link", NULL);
}

static void describe_nic(const json_t *node, const json_t *nic, json_t *row)
{
	static const char *const keys[] = { "name", "netdev", "state", "gbps", "mtu", "firmware" };

	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		copy(row, keys[i], nic, keys[i]);
	copy(row, "address", nic, "gid.address");
	mori_json_set_text(row, "role", mori_json_true(nic, "fabric") ? "fabric" : "incidental");
	describe_place(node, nic, row);
}

static void describe_distance(const json_t *node, const json_t *gpu, const json_t *nic, json_t *row)
{
	struct mori_path up = mori_path_of(node, gpu), down = mori_path_of(node, nic);
	int top = mori_path_meets(&up, &down);
	long gpu_numa = mori_json_int(gpu, "numa", -1), nic_numa = mori_json_int(nic, "numa", -1);
	const char *distance = top >= 0 ? "same switch" : "through the CPU";

	if (top < 0 && MIN(gpu_numa, nic_numa) >= 0 && gpu_numa != nic_numa)
		distance = "across NUMA nodes";
	else if (!down.length || (top < 0 && mori_json_true(node, "host.virtual_machine")))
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
	json_t *nic =
		mori_json_find(mori_json(node, "nics"), "name", mori_json_text(gpu, "nic", NULL));

	describe_place(node, gpu, row);
	copy(row, "partitions", gpu, "partitions");
	json_object_set_new(row, "xgmi_peers",
			    mori_json(gpu, "xgmi")
				    ? json_integer((long)json_array_size(mori_json(gpu, "xgmi")))
				    : json_null());
	copy(row, "nic", gpu, "nic");
	copy(row, "nic_numa", mori_json_int(nic, "numa", -1) < 0 ? NULL : nic, "numa");
	describe_distance(node, gpu, nic, row);
}

static void describe_rates(const json_t *nic, json_t *row)
{
	static const char *const rates[] = { "pause_sent",   "pause_received", "cnp_sent",
					     "cnp_received", "retransmits",    "seconds" };
	static const char *const throughputs[][2] = { { "tx_gbps", "tx_bytes" },
						      { "rx_gbps", "rx_bytes" } };
	json_t *watch = mori_json(nic, "watch");

	copy(row, "name", nic, "name");
	for (size_t i = 0; i < ARRAY_SIZE(throughputs); i++) {
		double bytes = mori_json_real(watch, throughputs[i][1], -1);

		json_object_set_new(row, throughputs[i][0],
				    bytes < 0 ? json_null() : json_real(bytes * 8e-9));
	}
	for (size_t i = 0; i < ARRAY_SIZE(rates); i++)
		copy(row, rates[i], watch, rates[i]);
}

json_t *mori_inventory_make(const json_t *node)
{
	static const char *const software[][2] = {
		{ "name", "name" },
		{ "system", "host.system" },
		{ "kernel", "host.kernel" },
		{ "container", "host.container" },
		{ "virtual_machine", "host.virtual_machine" },
		{ "rdma_core", "verbs.version" },
		{ "amdgpu", "software.amdgpu" },
		{ "rocm", "software.rocm" },
		{ "variables", "env" },
	};
	json_t *out = json_object(), *nics, *gpus, *watch;
	char *flags = mori_docker_flags(node);

	for (size_t i = 0; i < ARRAY_SIZE(software); i++)
		copy(out, software[i][0], node, software[i][1]);
	mori_json_set_text(out, "docker_flags", flags);
	nics = mori_json_add_array(out, "nics");
	gpus = mori_json_add_array(out, "gpus");
	watch = mori_json_add_array(out, "watch");
	mori_each(nic, mori_json(node, "nics")) {
		describe_nic(node, nic, mori_json_append_object(nics));
		if (mori_json(nic, "watch"))
			describe_rates(nic, mori_json_append_object(watch));
	}
	mori_each(gpu, mori_json(node, "gpus"))
		describe_gpu(node, gpu, mori_json_append_object(gpus));
	free(flags);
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
	struct mori_text line = { 0 };

	for (size_t i = 0; i < ARRAY_SIZE(items); i++)
		if (mori_json(inventory, items[i][0]))
			mori_text_item(&line, ", ", "%s%s", items[i][1],
				       mori_json_text(inventory, items[i][0], "?"));
	if (mori_json_true(inventory, "virtual_machine"))
		mori_text_item(&line, ", ", "a virtual machine");
	mori_page_wrap(page, fprintf(page->out, "  "), "%s", mori_text_get(&line));
	mori_text_free(&line);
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
	print_rows(page, mori_json(inventory, "nics"), "NICs", mori_nic_columns);
	print_rows(page, mori_json(inventory, "gpus"), "GPUs and their NICs", mori_gpu_columns);
	print_variables(page, mori_json(inventory, "variables"));
	if (!mori_json(inventory, "docker_flags"))
		return;
	mori_page_heading(page, "For containers");
	fprintf(page->out, "  docker run %s IMAGE\n",
		mori_json_text(inventory, "docker_flags", ""));
}
