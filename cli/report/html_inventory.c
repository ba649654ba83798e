/* The page's inventory: the kinds of nodes, NICs and GPUs, and then node by node. */
#include "cli/analysis/cabling.h"
#include "cli/report/diagnosis.h"
#include "cli/report/html.h"
#include "cli/util/hosts.h"

#define MAX_KINDS 32
#define MAX_DETAILED 64

/* clang-format off */
static const char *const node_columns[] = {
	"worst", "Worst finding", "gpu_count", "GPUs", "nic_count", "Fabric NICs", "kernel", "Linux",
	"rdma_core", "rdma-core", "amdgpu", "amdgpu", "rocm", "ROCm", NULL };
static const char *const nic_kind_columns[] = {
	"kind", "Model", "firmware", "Firmware", "driver", "Driver", "state", "State", "gbps", "Gb/s",
	"fec", "FEC", "module", "Module", NULL };
static const char *const gpu_kind_columns[] = {
	"kind", "Model", "gib", "GiB", "vbios", "VBIOS", "mode", "Partition mode", NULL };
static const char *const nic_columns[] = {
	"name", "NIC", "role", "Role", "pci", "PCI", "link", "PCIe", "netdev", "Interface",
	"address", "Address", "mtu", "MTU", "state", "State", "gbps", "Gb/s", "firmware", "Firmware",
	"driver", "Driver", "module", "Module", "module_serial", "Its serial", "cable", "Switch port",
	NULL };
static const char *const gpu_columns[] = {
	"index", "GPU", "pci", "PCI", "identity", "Serial", "vbios", "VBIOS", "mode", "Partition mode",
	"link", "PCIe", "xgmi_peers", "xGMI peers", "numa", "NUMA", "nic", "NIC",
	"distance", "Distance", NULL };
static const char *const speed_columns[] = {
	"index", "GPU", "pci", "PCI", "memory", "Memory GB/s", "to_host", "To the host GB/s",
	"from_host", "From the host GB/s", "xgmi", "To its peers GB/s", "trouble", "Note", NULL };
/* clang-format on */

/* Devices or nodes that agree in some columns. */
struct kinds {
	const char *title, *const *columns;
	json_t *by_cells; /* to {"row": one of them, "count": N, "places": {DEVICES: [NODE...]}} */
};

static void set_list(json_t *row, const char *key, const struct mori_text *list)
{
	mori_json_set_text(row, key, list->length ? list->data : NULL);
}

static void add_known(struct mori_text *text, const char *separator, const json_t *record,
		      enum mori_fact fact)
{
	if (*mori_fact_text(record, fact, ""))
		mori_text_item(text, separator, "%s", mori_fact_text(record, fact, ""));
}

static void set_kind(json_t *row)
{
	mori_json_set_text(row, "kind",
			   mori_json_text(row, "model_name", mori_json_text(row, "model", NULL)));
}

static void extend_nic(json_t *row, const json_t *nic)
{
	MORI_AUTO_TEXT struct mori_text driver = { 0 }, fec = { 0 }, modules = { 0 },
					serials = { 0 };

	add_known(&driver, " ", nic, DEVICE_DRIVER);
	add_known(&driver, " ", nic, NIC_DRIVER_VERSION);
	mori_each_fact(link, nic, NIC_LINKS) {
		const json_t *module = mori_fact(link, LINK_MODULE);
		MORI_AUTO_TEXT struct mori_text name = { 0 };

		add_known(&name, " ", module, MODULE_VENDOR);
		add_known(&name, " ", module, MODULE_PART);
		add_known(&name, ", ", module, MODULE_MEDIUM);
		if (name.length)
			mori_text_item(&modules, "; ", "%s", name.data);
		add_known(&serials, "; ", module, MODULE_SERIAL);
		add_known(&fec, "; ", link, LINK_FEC);
	}
	set_kind(row);
	set_list(row, "driver", &driver);
	set_list(row, "fec", &fec);
	set_list(row, "module", &modules);
	set_list(row, "module_serial", &serials);
}

static void extend_gpu(json_t *row, const json_t *gpu)
{
	MORI_AUTO_TEXT struct mori_text mode = { 0 };
	long vram = mori_fact_int(gpu, GPU_VRAM, -1);

	add_known(&mode, ", ", gpu, GPU_PARTITIONING);
	add_known(&mode, ", ", gpu, GPU_MEMORY_PARTITIONING);
	set_kind(row);
	set_list(row, "mode", &mode);
	if (vram > 0)
		mori_json_set_real(row, "gib", (double)vram / (1 << 30));
	if (!mori_fact(gpu, GPU_SERIAL) && mori_fact_text(gpu, GPU_UNIQUE_ID, NULL))
		mori_json_set_format(row, "identity", "id %s",
				     mori_fact_text(gpu, GPU_UNIQUE_ID, ""));
	else
		mori_json_set_text(row, "identity", mori_fact_text(gpu, GPU_SERIAL, NULL));
}

/* Returns the node's inventory, with what only the page shows. Its rows are in the facts' order. */
static json_t *describe_node(const json_t *node, enum mori_severity worst)
{
	json_t *row = mori_inventory_make(node);

	mori_json_set_int(row, "nic_count", mori_count_fabric_nics(node));
	if (mori_fact(node, NODE_GPUS))
		mori_json_set_int(row, "gpu_count",
				  (long)json_array_size(mori_fact(node, NODE_GPUS)));
	mori_json_set_text(row, "worst", mori_severity_names[worst]);
	mori_each_fact(nic, node, NODE_NICS)
		extend_nic(json_array_get(mori_json(row, "nics"), nic_index), nic);
	mori_each_fact(gpu, node, NODE_GPUS)
		extend_gpu(json_array_get(mori_json(row, "gpus"), gpu_index), gpu);
	return row;
}

/* Returns each node's worst status, by its name. */
static json_t *find_worst(const struct mori_report *report)
{
	json_t *worst = json_object();

	for (int i = 0; i < report->findings.count; i++) {
		const struct mori_finding *finding = &report->findings.items[i];

		if (finding->node && !finding->everywhere && finding->status != MORI_INFO &&
		    finding->status > json_integer_value(json_object_get(worst, finding->node)))
			mori_json_set_int(worst, finding->node, finding->status);
	}
	return worst;
}

static enum mori_severity worst_of(const json_t *worst, const json_t *node)
{
	return json_integer_value(json_object_get(worst, mori_fact_text(node, NODE_NAME, "")));
}

/* Returns the new key of @row's kind. */
static char *count_kind(struct kinds *kinds, json_t *row)
{
	struct mori_text key = { 0 };
	json_t *kind;

	for (const char *const *column = kinds->columns; *column; column += 2) {
		MORI_AUTO_FREE char *cell = mori_table_cell(row, *column);

		mori_text_add(&key, "%s\n", cell);
	}
	if (!json_object_get(kinds->by_cells, key.data))
		json_object_set_new_nocheck(
			kinds->by_cells, key.data,
			json_pack("{sOsis{}}", "row", row, "count", 0, "places"));
	kind = json_object_get(kinds->by_cells, key.data);
	mori_json_set_int(kind, "count", mori_json_int(kind, "count", 0) + 1);
	return key.data;
}

static void place_kind(struct kinds *kinds, const char *key, const char *node, const char *devices)
{
	mori_group_add(mori_json(json_object_get(kinds->by_cells, key), "places"), devices, node);
}

/* Only those of a node's devices that differ from most are named. @name is the key of a name. */
static void count_devices(struct kinds *kinds, const char *node, json_t *rows, const char *name)
{
	MORI_AUTO_JSON json_t *names = json_object();
	size_t count = 0;
	const char *key;
	json_t *alike;

	mori_each(row, rows) {
		MORI_AUTO_FREE char *kind = NULL;

		if (mori_json_is(row, "role", "incidental"))
			continue;
		count++;
		kind = count_kind(kinds, row);
		mori_group_add(names, kind, mori_json_text(row, name, "?"));
	}
	json_object_foreach(names, key, alike) {
		MORI_AUTO_TEXT struct mori_text devices = { 0 };

		if (2 * json_array_size(alike) <= count)
			mori_hosts_compress(alike, &devices);
		else if (json_array_size(alike) < count)
			mori_text_add(&devices, "(%zu of %zu)", json_array_size(alike), count);
		place_kind(kinds, key, node, mori_text_get(&devices));
	}
}

/* The titles are the row that is NULL. */
static void put_cell(struct mori_page *page, const json_t *row, const char *const *column)
{
	MORI_AUTO_FREE char *text = row ? mori_table_cell(row, column[0]) : NULL;

	fputs(row ? "<td>" : "<th>", page->out);
	mori_html_text(page, row ? text : column[1]);
	fputs(row ? "</td>" : "</th>", page->out);
}

static void put_places(struct mori_page *page, json_t *places)
{
	MORI_AUTO_TEXT struct mori_text text = { 0 };
	const char *devices;
	json_t *nodes;

	json_object_foreach(places, devices, nodes) {
		MORI_AUTO_TEXT struct mori_text list = { 0 };

		mori_hosts_compress(nodes, &list);
		mori_text_item(&text, "; ", "%s%s%s", mori_text_get(&list), *devices ? " " : "",
			       devices);
	}
	mori_html_list(page, text.data);
}

static void put_kinds(struct mori_page *page, const struct kinds *kinds)
{
	size_t shown = 0;
	const char *key;
	json_t *kind;

	if (!json_object_size(kinds->by_cells))
		return;
	fprintf(page->out,
		"<h4>%s</h4><div class=\"wide\"><table class=\"list\"><tr><th>Count</th><th>Where</th>",
		kinds->title);
	for (const char *const *column = kinds->columns; *column; column += 2)
		put_cell(page, NULL, column);
	json_object_foreach(kinds->by_cells, key, kind) {
		if (shown == MAX_KINDS)
			break;
		shown++;
		fprintf(page->out, "</tr>\n<tr><td>%ld</td><td>", mori_json_int(kind, "count", 0));
		put_places(page, mori_json(kind, "places"));
		fputs("</td>", page->out);
		for (const char *const *column = kinds->columns; *column; column += 2)
			put_cell(page, mori_json(kind, "row"), column);
	}
	fputs("</tr></table></div>\n", page->out);
	mori_html_omitted(page, json_object_size(kinds->by_cells) - shown, "kinds");
}

static bool any_has(json_t *rows, const char *key)
{
	mori_each(row, rows)
		if (mori_json(row, key))
			return true;
	return false;
}

/* A column in which nothing is known is left out. */
static void put_row(struct mori_page *page, json_t *rows, const json_t *row,
		    const char *const *columns)
{
	fputs("<tr>", page->out);
	for (; *columns; columns += 2)
		if (any_has(rows, *columns))
			put_cell(page, row, columns);
	fputs("</tr>\n", page->out);
}

static void put_devices(struct mori_page *page, json_t *rows, const char *const *columns)
{
	if (!json_array_size(rows))
		return;
	fputs("<div class=\"wide\"><table class=\"list devices\">", page->out);
	put_row(page, rows, NULL, columns);
	mori_each(row, rows)
		put_row(page, rows, row, columns);
	fputs("</table></div>", page->out);
}

static void set_peer_rates(json_t *row, json_t *peers)
{
	double least = 0, most = 0;
	const char *peer;
	json_t *rate;

	json_object_foreach(peers, peer, rate) {
		if (json_number_value(rate) <= 0)
			continue;
		least = least > 0 ? MIN(least, json_number_value(rate)) : json_number_value(rate);
		most = MAX(most, json_number_value(rate));
	}
	if (most > 0)
		mori_json_set_format(row, "xgmi", "%.3g to %.3g", least, most);
}

/* Returns a new row for each GPU that the runtime step measured, or tried to. */
static json_t *describe_speeds(const json_t *node)
{
	static const enum mori_fact copied[] = { SPEED_PCI, SPEED_MEMORY, SPEED_TO_HOST,
						 SPEED_FROM_HOST };
	static const enum mori_fact troubles[] = { SPEED_BUSY, SPEED_UNOPENED, SPEED_ERROR,
						   SPEED_WRONG };
	json_t *rows = json_array();

	mori_each_fact(speed, node, SPEED_GPUS) {
		const json_t *gpu = mori_fact_find(node, NODE_GPUS, DEVICE_PCI,
						   mori_fact_text(speed, SPEED_PCI, ""));
		json_t *row = mori_json_append_object(rows);
		MORI_AUTO_TEXT struct mori_text trouble = { 0 };

		json_object_set(row, "index", mori_fact(gpu, GPU_INDEX));
		for (size_t i = 0; i < ARRAY_SIZE(copied); i++)
			json_object_set(row, mori_fact_key(copied[i]), mori_fact(speed, copied[i]));
		set_peer_rates(row, mori_fact(speed, SPEED_PEERS));
		for (size_t i = 0; i < ARRAY_SIZE(troubles); i++)
			add_known(&trouble, "; ", speed, troubles[i]);
		set_list(row, "trouble", &trouble);
	}
	return rows;
}

static void add_cables(json_t *rows, const struct mori_cabling *cabling, const json_t *node,
		       int index)
{
	mori_each_fact(nic, node, NODE_NICS) {
		MORI_AUTO_TEXT struct mori_text ports = { 0 };

		mori_each_cable(cable, cabling, index) if (cable->nic == nic)
			mori_cable_describe(cabling, cable, &ports);
		set_list(json_array_get(rows, nic_index), "cable", &ports);
	}
}

static void put_node(struct mori_page *page, const struct mori_run *run,
		     const struct mori_cabling *cabling, int index, enum mori_severity worst)
{
	const json_t *node = mori_run_node(run, index);
	MORI_AUTO_JSON json_t *row = describe_node(node, worst), *speeds = describe_speeds(node);

	add_cables(mori_json(row, "nics"), cabling, node, index);
	fprintf(page->out, "<details class=\"node\"%s><summary>",
		mori_run_size(run) == 1 ? " open" : "");
	mori_html_text(page, mori_json_text(row, "name", "?"));
	fputc(' ', page->out);
	mori_html_status(page, worst);
	fputs("</summary>", page->out);
	put_devices(page, mori_json(row, "nics"), nic_columns);
	put_devices(page, mori_json(row, "gpus"), gpu_columns);
	put_devices(page, speeds, speed_columns);
	fputs("</details>\n", page->out);
}

/* Returns the nodes' indexes, the worst first, since the end of each list may be left out. */
static int *order_nodes(const struct mori_run *run, const json_t *worst)
{
	int *order = mori_alloc(mori_run_size(run), sizeof(*order)), count = 0;

	for (int status = MORI_FAIL; status >= MORI_SKIP; status--)
		mori_each_node(node, run)
			if ((int)worst_of(worst, node) == status)
				order[count++] = (int)node_index;
	return order;
}

void mori_html_inventory(struct mori_page *page, const struct mori_report *report)
{
	const struct mori_run *run = report->run;
	MORI_AUTO_JSON json_t *worst = find_worst(report);
	MORI_AUTO_FREE int *order = order_nodes(run, worst);
	MORI_AUTO_CABLING struct mori_cabling cabling = mori_cabling_of(run);
	struct kinds kinds[] = { { "Nodes", node_columns, json_object() },
				 { "Fabric NICs", nic_kind_columns, json_object() },
				 { "GPUs", gpu_kind_columns, json_object() } };
	size_t detailed = MIN(mori_run_size(run), MAX_DETAILED);

	for (size_t i = 0; i < mori_run_size(run); i++) {
		const json_t *node = mori_run_node(run, order[i]);
		MORI_AUTO_JSON json_t *row = describe_node(node, worst_of(worst, node));
		MORI_AUTO_FREE char *kind = count_kind(&kinds[0], row);

		place_kind(&kinds[0], kind, mori_json_text(row, "name", "?"), "");
	}
	/* In the run's order, so that the names make ranges. */
	mori_each_node(node, run) {
		MORI_AUTO_JSON json_t *row = describe_node(node, worst_of(worst, node));
		const char *name = mori_json_text(row, "name", "?");

		count_devices(&kinds[1], name, mori_json(row, "nics"), "name");
		count_devices(&kinds[2], name, mori_json(row, "gpus"), "pci");
	}
	fputs("<h2>Inventory</h2>", page->out);
	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		put_kinds(page, &kinds[i]);
		json_decref(kinds[i].by_cells);
	}
	fputs("<h4>Each node's NICs and GPUs</h4><div class=\"nodes\">", page->out);
	for (size_t i = 0; i < detailed; i++)
		put_node(page, run, &cabling, order[i],
			 worst_of(worst, mori_run_node(run, order[i])));
	fputs("</div>", page->out);
	mori_html_omitted(
		page, mori_run_size(run) - detailed,
		"nodes, none with a worse finding than these; a snapshot (--save) has them all");
}
