/* The facts of nodes and their devices as metrics. A fact that is absent has no series. */
#include <math.h>

#include "cli/analysis/cabling.h"
#include "cli/report/metrics.h"

/* The records that facts are taken from. */
enum kind {
	NODE,
	NIC,
	COUNTERS,
	WATCH,
	LINK,
	MODULE,
	MODULE_HEAT,
	RX_LIGHT,
	TX_LIGHT,
	GPU,
	READINGS,
	RAS,
	THROTTLE,
	SENSOR,
	SPEED,
	KIND_COUNT
};

struct source {
	char *labels;
	const json_t *record;
};

struct sources {
	struct source *items;
	size_t count;
};

#define MAX_SERIES 7

struct metric {
	const char *name, *help;
	enum kind kind;
	double (*convert)(double value); /* to the base unit; or NULL */
	const char *label;		 /* tells its series apart; or NULL */
	/* In an _info metric, each is a label that has the fact's text. */
	struct series {
		enum mori_fact fact;
		const char *name;
	} series[MAX_SERIES + 1];
};

static double from_gbps(double gbps)
{
	return gbps * 1e9 / 8;
}

static double from_giga(double value)
{
	return value * 1e9;
}

/* Modules count in tenths of a microwatt. */
static double from_dbm(double dbm)
{
	return round(pow(10, dbm / 10) * 1e4) / 1e7;
}

#define LIMITS                                                                                     \
	{                                                                                          \
		{ MONITOR_LOW_ALARM, "low_alarm" }, { MONITOR_LOW_WARNING, "low_warning" },        \
			{ MONITOR_HIGH_WARNING, "high_warning" },                                  \
		{                                                                                  \
			MONITOR_HIGH_ALARM, "high_alarm"                                           \
		}                                                                                  \
	}

/* clang-format off */
static const struct metric metrics[] = {
	{ "mori_node_info", "A node's software.", NODE,
	  .series = { { HOST_KERNEL, "kernel" }, { SOFTWARE_AMDGPU, "amdgpu" },
		      { SOFTWARE_ROCM, "rocm" }, { VERBS_VERSION, "rdma_core" } } },

	{ "mori_nic_info", "What a fabric NIC is.", NIC,
	  .series = { { DEVICE_PCI, "pci" }, { NIC_NETDEV, "netdev" }, { DEVICE_MODEL, "model" },
		      { NIC_FIRMWARE, "firmware" }, { DEVICE_DRIVER, "driver" },
		      { NIC_DRIVER_VERSION, "driver_version" } } },
	{ "mori_nic_link_bytes_per_second", "The rate of a NIC's link.", NIC, from_gbps,
	  .series = { { NIC_GBPS } } },

	{ "mori_port_speed_bytes_per_second", "A physical port's speed.", LINK, from_gbps,
	  .series = { { LINK_GBPS } } },
	{ "mori_port_top_speed_bytes_per_second", "A physical port's top speed.", LINK, from_gbps,
	  .series = { { LINK_TOP_GBPS } } },
	{ "mori_port_fec_info", "The FEC that a physical port uses.", LINK,
	  .series = { { LINK_FEC, "fec" } } },

	{ "mori_module_info", "The module or cable in a port.", MODULE,
	  .series = { { MODULE_MEDIUM, "medium" }, { MODULE_VENDOR, "vendor" },
		      { MODULE_PART, "part" }, { MODULE_SERIAL, "serial" } } },
	{ "mori_module_temperature_celsius", "A module's temperature.", MODULE_HEAT,
	  .series = { { MONITOR_VALUES } } },
	{ "mori_module_temperature_limit_celsius", "A module's own limits on its temperature.",
	  MODULE_HEAT, NULL, "limit", LIMITS },
	{ "mori_module_rx_power_watts", "The light that a module receives.",
	  RX_LIGHT, from_dbm, "lane", { { MONITOR_VALUES } } },
	{ "mori_module_rx_power_limit_watts", "A module's own limits on the light that it receives.",
	  RX_LIGHT, from_dbm, "limit", LIMITS },
	{ "mori_module_tx_power_watts", "The light that a module sends.",
	  TX_LIGHT, from_dbm, "lane", { { MONITOR_VALUES } } },
	{ "mori_module_tx_power_limit_watts", "A module's own limits on the light that it sends.",
	  TX_LIGHT, from_dbm, "limit", LIMITS },

	{ "mori_gpu_info", "What a GPU is.", GPU,
	  .series = { { GPU_INDEX, "index" }, { GPU_SERIAL, "serial" },
		      { GPU_UNIQUE_ID, "unique_id" }, { DEVICE_MODEL, "model" },
		      { GPU_VBIOS, "vbios" }, { GPU_PARTITIONING, "compute_partition" },
		      { GPU_MEMORY_PARTITIONING, "memory_partition" } } },
	{ "mori_gpu_memory_bytes", "A GPU's memory.", GPU, .series = { { GPU_VRAM } } },
	{ "mori_gpu_memory_used_bytes", "A GPU's memory that is in use.", GPU,
	  .series = { { GPU_VRAM_USED } } },
	{ "mori_gpu_power_watts", "The power that a GPU draws.", READINGS,
	  .series = { { READING_WATTS } } },
	{ "mori_gpu_power_cap_watts", "The most power that a GPU may draw.", GPU,
	  .series = { { GPU_POWER_CAP } } },
	{ "mori_gpu_temperature_celsius", "A GPU's temperature.", SENSOR,
	  .series = { { SENSOR_CELSIUS } } },
	{ "mori_gpu_temperature_limit_celsius", "Where a GPU throttles, and where it shuts down.",
	  SENSOR, NULL, "limit", { { SENSOR_LIMIT, "throttle" }, { SENSOR_SHUTDOWN, "shutdown" } } },
	{ "mori_gpu_ras_errors_total", "A GPU's RAS errors, since amdgpu was loaded.",
	  RAS, NULL, "kind",
	  { { RAS_CORRECTED, "corrected" }, { RAS_DEFERRED, "deferred" },
	    { RAS_UNCORRECTABLE, "uncorrectable" } } },
	{ "mori_gpu_bad_pages", "The bad pages of a GPU's memory.", READINGS, NULL, "state",
	  { { BAD_PAGES_RETIRED, "retired" }, { BAD_PAGES_PENDING, "pending" },
	    { BAD_PAGES_FAILED, "failed" } } },
	{ "mori_gpu_firmware_cycles_total", "The cycles in which a GPU's firmware looked for throttling.",
	  THROTTLE, .series = { { THROTTLE_CYCLES } } },
	{ "mori_gpu_throttled_cycles_total", "The firmware's cycles in which a GPU was throttled.",
	  THROTTLE, NULL, "cause",
	  { { THROTTLE_PROCHOT, "prochot" }, { THROTTLE_POWER, "power" },
	    { THROTTLE_SOCKET, "socket_heat" }, { THROTTLE_REGULATOR, "regulator_heat" },
	    { THROTTLE_MEMORY, "memory_heat" } } },
	{ "mori_gpu_pcie_replays_total", "The PCIe packets that a GPU had to send again.", READINGS,
	  .series = { { READING_PCIE_REPLAYS } } },
	{ "mori_gpu_pcie_naks_total", "The PCIe packets that a GPU asked for again.", READINGS,
	  .series = { { READING_PCIE_NAKS } } },
	{ "mori_gpu_xgmi_links", "How many of a GPU's xGMI links are up, and down.",
	  READINGS, NULL, "state", { { READING_XGMI_UP, "up" }, { READING_XGMI_DOWN, "down" } } },
	{ "mori_gpu_xgmi_lanes", "The width of a GPU's xGMI links.", READINGS,
	  .series = { { READING_XGMI_LANES } } },
	{ "mori_gpu_xgmi_lane_bytes_per_second", "The rate of one xGMI lane.", READINGS, from_gbps,
	  .series = { { READING_XGMI_GBPS } } },
	{ "mori_gpu_copy_bytes_per_second", "A GPU's measured bandwidth.", SPEED, from_giga, "path",
	  { { SPEED_MEMORY, "memory" }, { SPEED_TO_HOST, "to_host" },
	    { SPEED_FROM_HOST, "from_host" } } },
	{ "mori_gpu_peer_copy_bytes_per_second", "A GPU's measured writes to another GPU.",
	  SPEED, from_giga, "peer", { { SPEED_PEERS } } },
};
/* clang-format on */

/* Returns new text: @labels, and one more unless @name is NULL. */
static char *with_label(const char *labels, const char *name, const char *value)
{
	struct mori_text text = { 0 };

	mori_text_add(&text, "%s", labels);
	if (name)
		mori_label_add(&text, name, value);
	return text.data;
}

static void add_source(struct sources *sources, const char *labels, const json_t *record)
{
	if (!record)
		return;
	sources->items = mori_grow(sources->items, sources->count, sizeof(*sources->items));
	sources->items[sources->count++] = (struct source){ mori_format("%s", labels), record };
}

static void add_nic(struct sources *sources, const char *node, const json_t *nic)
{
	MORI_AUTO_FREE char *labels =
		with_label(node, "device", mori_fact_text(nic, NIC_NAME, NULL));

	add_source(&sources[NIC], labels, nic);
	add_source(&sources[COUNTERS], labels, mori_fact(nic, NIC_COUNTERS));
	add_source(&sources[WATCH], labels, mori_fact(nic, NIC_WATCH));
	mori_each_fact(link, nic, NIC_LINKS) {
		MORI_AUTO_FREE char *port =
			with_label(labels, "netdev", mori_fact_text(link, LINK_NETDEV, NULL));
		const json_t *module = mori_fact(link, LINK_MODULE);

		add_source(&sources[LINK], port, link);
		add_source(&sources[MODULE], port, module);
		add_source(&sources[MODULE_HEAT], port, mori_fact(module, MODULE_TEMPERATURE));
		add_source(&sources[RX_LIGHT], port, mori_fact(module, MODULE_RX_POWER));
		add_source(&sources[TX_LIGHT], port, mori_fact(module, MODULE_TX_POWER));
	}
}

static void add_gpu(struct sources *sources, const char *node, const json_t *gpu)
{
	MORI_AUTO_FREE char *labels =
		with_label(node, "device", mori_fact_text(gpu, DEVICE_PCI, NULL));
	const json_t *readings = mori_fact(gpu, GPU_READINGS);

	add_source(&sources[GPU], labels, gpu);
	add_source(&sources[READINGS], labels, readings);
	add_source(&sources[THROTTLE], labels, mori_fact(readings, READING_THROTTLE));
	/* A sum that lacks a block could be a false 0, and would look like a counter's reset. */
	if (!mori_fact(readings, RAS_INCOMPLETE))
		add_source(&sources[RAS], labels, readings);
	mori_each_fact(sensor, readings, READING_SENSORS) {
		MORI_AUTO_FREE char *place =
			with_label(labels, "sensor", mori_fact_text(sensor, SENSOR_NAME, NULL));

		add_source(&sources[SENSOR], place, sensor);
	}
}

static void sample_info(json_t *samples, const struct metric *metric, const struct source *source)
{
	MORI_AUTO_TEXT struct mori_text labels = { 0 };

	for (const struct series *series = metric->series; series->fact; series++) {
		const char *text =
			mori_json_text(mori_fact(source->record, series->fact), "", NULL);
		long number = mori_fact_int(source->record, series->fact, -1);
		MORI_AUTO_FREE char *digits = number < 0 ? NULL : mori_format("%ld", number);

		if (!text && !digits)
			continue;
		if (!labels.length)
			mori_text_add(&labels, "%s", source->labels);
		mori_label_add(&labels, series->name, text ? text : digits);
	}
	if (labels.length)
		mori_sample_add(samples, labels.data, 1);
}

static void sample_number(json_t *samples, const struct metric *metric, const char *labels,
			  const char *name, const json_t *number)
{
	MORI_AUTO_FREE char *all = NULL;
	double value = json_number_value(number);

	if (!json_is_number(number))
		return;
	all = with_label(labels, metric->label, name);
	mori_sample_add(samples, all, metric->convert ? metric->convert(value) : value);
}

static void sample_numbers(json_t *samples, const struct metric *metric,
			   const struct source *source)
{
	for (const struct series *series = metric->series; series->fact; series++) {
		json_t *value = mori_fact(source->record, series->fact), *member;
		const char *key;

		sample_number(samples, metric, source->labels, series->name, value);
		json_object_foreach(value, key, member)
			sample_number(samples, metric, source->labels, key, member);
		/* A list has a value for each lane. */
		mori_each(item, value) {
			MORI_AUTO_FREE char *lane = mori_format("%zu", item_index + 1);

			sample_number(samples, metric, source->labels, lane, item);
		}
	}
}

static void print_metric(struct mori_page *page, const struct sources *all,
			 const struct metric *metric)
{
	const struct sources *sources = &all[metric->kind];
	bool is_info = mori_same(strrchr(metric->name, '_'), "_info");
	MORI_AUTO_JSON json_t *samples = json_object();

	for (size_t i = 0; i < sources->count; i++)
		(is_info ? sample_info : sample_numbers)(samples, metric, &sources->items[i]);
	mori_metric_print(page, metric->name, metric->help, samples);
}

static void print_counters(struct mori_page *page, const struct sources *sources, enum kind kind,
			   const char *suffix, const char *period)
{
	for (enum mori_fact counter = COUNTER_TX_BYTES; counter <= COUNTER_ECN_MARKS; counter++) {
		/* Prometheus takes "bits" in a name for a unit that should be bytes. */
		const char *key = counter == COUNTER_FEC_CORRECTED_BITS ? "fec_corrected_bit_errors"
									: mori_fact_key(counter);
		MORI_AUTO_FREE char *name = mori_format("mori_nic_%s_%s", key, suffix);
		MORI_AUTO_FREE char *help =
			mori_format("%s, %s.", mori_schema[counter].help, period);

		print_metric(page, sources,
			     &(struct metric){ name, help, kind, .series = { { counter } } });
	}
}

static void print_cables(struct mori_page *page, const struct mori_run *run)
{
	MORI_AUTO_CABLING struct mori_cabling cabling = mori_cabling_of(run);
	MORI_AUTO_JSON json_t *samples = json_object();

	for (int i = 0; i < cabling.cable_count; i++) {
		const struct mori_cable *cable = &cabling.cables[i];
		MORI_AUTO_TEXT struct mori_text labels = { 0 };

		mori_label_add(&labels, "node",
			       mori_fact_text(mori_run_node(run, cable->node), NODE_NAME, NULL));
		mori_label_add(&labels, "device", mori_fact_text(cable->nic, NIC_NAME, NULL));
		mori_label_add(&labels, "netdev", cable->netdev);
		mori_label_add(&labels, "switch", cabling.switches[cable->leaf]);
		mori_label_add(&labels, "port", cable->port);
		mori_sample_add(samples, labels.data, 1);
	}
	mori_metric_print(page, "mori_port_switch_info", "The switch port that LLDP names.",
			  samples);
}

void mori_print_device_metrics(struct mori_page *page, const struct mori_report *report)
{
	struct sources sources[KIND_COUNT] = { 0 };

	mori_each_node(node, report->run) {
		MORI_AUTO_FREE char *labels =
			with_label("", "node", mori_fact_text(node, NODE_NAME, NULL));

		add_source(&sources[NODE], labels, node);
		mori_each_fabric_nic(nic, node)
			add_nic(sources, labels, nic);
		mori_each_fact(gpu, node, NODE_GPUS)
			add_gpu(sources, labels, gpu);
		mori_each_fact(speed, node, SPEED_GPUS) {
			MORI_AUTO_FREE char *gpu = with_label(
				labels, "device", mori_fact_text(speed, SPEED_PCI, NULL));

			add_source(&sources[SPEED], gpu, speed);
		}
	}
	for (size_t i = 0; i < ARRAY_SIZE(metrics); i++)
		print_metric(page, sources, &metrics[i]);
	print_cables(page, report->run);
	print_counters(page, sources, COUNTERS, "total", "since the driver was loaded");
	print_counters(page, sources, WATCH, "per_second", "during --watch");
	for (int kind = 0; kind < KIND_COUNT; kind++) {
		for (size_t i = 0; i < sources[kind].count; i++)
			free(sources[kind].items[i].labels);
		free(sources[kind].items);
	}
}
