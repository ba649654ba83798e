#include "cli/collect/gpu_readings.h"

#include <errno.h>

#include "cli/collect/gpu_metrics.h"
#include "cli/collect/gpu_ras.h"
#include "cli/collect/timed_read.h"
#include "cli/model/gpu.h"
#include "runtime/base/root.h"

#define BAD_PAGES "ras/gpu_vram_bad_pages"
#define METRICS "gpu_metrics"
#define REPLAY_COUNT "pcie_replay_count"
#define LEVEL "power_dpm_force_performance_level"
#define NAME_SIZE 320

/* amdgpu numbers its sensors so, from 1, and leaves out those that a GPU lacks. */
static const char *const sensors[] = { "edge", "junction", "memory" };

/* One GPU's folder: the files to read, and then what they held. */
struct folder {
	const char *root;
	char path[64], hwmon[64];
	json_t *names, *files;
	char why[NAME_SIZE + 80]; /* the latest file that gave nothing */
};

static void open_folder(struct folder *folder, const char *root, const json_t *gpu)
{
	const char *address = mori_fact_text(gpu, DEVICE_PCI, "?");
	MORI_AUTO_NAMES struct mori_names monitors = { 0 };

	*folder = (struct folder){ root, .names = json_array() };
	snprintf(folder->path, sizeof(folder->path), "/sys/bus/pci/devices/%s", address);
	mori_root_list(root, &monitors, "%s/hwmon", folder->path);
	snprintf(folder->hwmon, sizeof(folder->hwmon), "hwmon/%s",
		 monitors.count ? monitors.names[0] : "hwmon*");
}

static void close_folder(struct folder *folder)
{
	json_decref(folder->names);
	json_decref(folder->files);
}

static MORI_PRINTF(2, 3) void want(struct folder *folder, const char *format, ...)
{
	MORI_AUTO_FREE char *name = MORI_FORMAT_ARGUMENTS(format);

	json_array_append_new(folder->names, mori_json_new_text(name));
}

static void read_wanted(struct folder *folder, int64_t deadline)
{
	folder->files = mori_timed_read(folder->root, folder->path, folder->names, deadline);
}

/* Reasons leave out the GPU's address and its hwmon's number, so that reports can fold them. */
static const char *short_name(const struct folder *folder, const char *name)
{
	return mori_starts_with(name, folder->hwmon) ? name + strlen(folder->hwmon) + 1 : name;
}

/* Returns NULL, with the reason in @folder, if the file could not be read. */
static json_t *content_of(struct folder *folder, const char *name)
{
	json_t *content = json_object_get(folder->files, name);
	int err = content ? (int)json_integer_value(content) : ENOENT;

	if (!err)
		return content;
	if (err == ETIMEDOUT)
		MORI_COPY_TEXT(folder->why, "the GPU did not answer in time");
	else if (err == ENOENT)
		snprintf(folder->why, sizeof(folder->why), "amdgpu gives it no file %s",
			 short_name(folder, name));
	else
		snprintf(folder->why, sizeof(folder->why), "%s: %s%s", short_name(folder, name),
			 strerror(err), err == EPERM ? ", as during a reset of the GPU" : "");
	return NULL;
}

static void explain_content(struct folder *folder, const char *name, const char *text)
{
	snprintf(folder->why, sizeof(folder->why), "%s reads '%.*s'", short_name(folder, name),
		 (int)MIN(strcspn(text, "\n"), 40), text);
}

/* Returns false, with the reason in @folder, unless the file has a number from @least up. */
static MORI_PRINTF(4, 5) bool number_in(struct folder *folder, long *value, long least,
					const char *format, ...)
{
	MORI_AUTO_FREE char *name = MORI_FORMAT_ARGUMENTS(format);
	const char *text = json_string_value(content_of(folder, name));
	char word[32];

	if (!text)
		return false;
	MORI_COPY_TEXT(word, text);
	if (!mori_parse_long(mori_trim(word), least, LONG_MAX, value))
		return true;
	explain_content(folder, name, text);
	return false;
}

static void want_ras(struct folder *folder)
{
	MORI_AUTO_NAMES struct mori_names files = { 0 };

	mori_root_list(folder->root, &files, "%s/ras", folder->path);
	for (size_t i = 0; i < files.count; i++) {
		MORI_AUTO_FREE char *block = mori_ras_block_of(files.names[i]);

		if (block)
			want(folder, "ras/%s", files.names[i]);
	}
	want(folder, BAD_PAGES);
}

static void take_ras_counts(struct folder *folder, json_t *readings)
{
	MORI_AUTO_FREE char *gap = NULL;

	mori_each(file, folder->names) {
		const char *name = json_string_value(file), *text;
		MORI_AUTO_FREE char *block = mori_starts_with(name, "ras/")
						     ? mori_ras_block_of(name + strlen("ras/"))
						     : NULL;

		if (!block)
			continue;
		text = json_string_value(content_of(folder, name));
		if (text && mori_ras_add_counts(block, text, readings))
			continue;
		if (text)
			explain_content(folder, name, text);
		if (!gap)
			gap = mori_format("%s", folder->why);
	}
	if (!mori_fact(readings, READING_RAS))
		mori_fact_set_unread(readings, READING_RAS, "%s",
				     gap ? gap : "amdgpu gives it no counts in ras/");
	else if (gap)
		mori_fact_set_text(readings, RAS_INCOMPLETE, gap);
}

static void take_bad_pages(struct folder *folder, json_t *readings)
{
	const char *text = json_string_value(content_of(folder, BAD_PAGES));

	if (text)
		mori_ras_count_bad_pages(text, readings);
	else
		mori_fact_set_unread(readings, READING_BAD_PAGES, "%s", folder->why);
}

static bool has_sensor(const struct folder *folder, size_t number)
{
	return mori_root_exists(folder->root, "%s/%s/temp%zu_input", folder->path, folder->hwmon,
				number);
}

static void want_hwmon(struct folder *folder)
{
	for (size_t number = 1; number <= ARRAY_SIZE(sensors); number++) {
		if (!has_sensor(folder, number))
			continue;
		want(folder, "%s/temp%zu_crit", folder->hwmon, number);
		want(folder, "%s/temp%zu_emergency", folder->hwmon, number);
		want(folder, "%s/temp%zu_input", folder->hwmon, number);
	}
	want(folder, "%s/power1_input", folder->hwmon);
	want(folder, "%s/power1_average", folder->hwmon);
}

static void take_temperature(struct folder *folder, size_t number, const char *file, long least,
			     json_t *sensor, enum mori_fact fact)
{
	long millidegrees;

	if (number_in(folder, &millidegrees, least, "%s/temp%zu_%s", folder->hwmon, number, file))
		mori_fact_set_real(sensor, fact, (double)millidegrees / 1000);
	else
		mori_fact_set_unread(sensor, fact, "%s", folder->why);
}

static void take_hwmon(struct folder *folder, json_t *readings)
{
	json_t *list = mori_fact_set(readings, READING_SENSORS, json_array());
	long microwatts;

	for (size_t number = 1; number <= ARRAY_SIZE(sensors); number++) {
		MORI_AUTO_FREE char *input = mori_format("%s/temp%zu_input", folder->hwmon, number);
		json_t *sensor;

		if (!json_object_get(folder->files, input))
			continue;
		sensor = mori_json_append_object(list);
		mori_fact_set_text(sensor, SENSOR_NAME, sensors[number - 1]);
		take_temperature(folder, number, "input", LONG_MIN, sensor, SENSOR_CELSIUS);
		/* The limits read 0 on a VF, and with old firmware. */
		take_temperature(folder, number, "crit", 1, sensor, SENSOR_LIMIT);
		take_temperature(folder, number, "emergency", 1, sensor, SENSOR_SHUTDOWN);
	}
	if (!json_array_size(list))
		mori_fact_set_unread(readings, READING_SENSORS,
				     "amdgpu gives it no sensor in hwmon/");
	if (number_in(folder, &microwatts, 0, "%s/power1_average", folder->hwmon) ||
	    number_in(folder, &microwatts, 0, "%s/power1_input", folder->hwmon))
		mori_fact_set_real(readings, READING_WATTS, (double)microwatts / 1e6);
	else
		mori_fact_set_unread(readings, READING_WATTS, "%s", folder->why);
}

static void take_metrics(struct folder *folder, json_t *readings)
{
	json_t *bytes = content_of(folder, METRICS);

	if (bytes)
		mori_gpu_metrics_decode(json_string_value(bytes), json_string_length(bytes),
					readings);
	else
		mori_gpu_metrics_set_unread(readings, folder->why);
}

/* Older GPUs have their replays here. On MI300, some drivers always give 0. */
static void take_replay_count(struct folder *folder, const json_t *gpu, json_t *readings)
{
	long count;

	if (number_in(folder, &count, mori_gpu_is_before_mi300(gpu) ? 0 : 1, REPLAY_COUNT) &&
	    count > mori_fact_int(readings, READING_PCIE_REPLAYS, -1))
		mori_fact_set_int(readings, READING_PCIE_REPLAYS, count);
}

json_t *mori_gpu_read(const struct mori_node_options *options, const json_t *gpu, int64_t deadline)
{
	json_t *readings = json_object();
	struct folder folder;

	open_folder(&folder, options->root, gpu);
	/* The counts come first, so that a sensor that hangs does not hide them. */
	want_ras(&folder);
	want_hwmon(&folder);
	want(&folder, METRICS);
	want(&folder, REPLAY_COUNT);
	read_wanted(&folder, deadline);
	take_ras_counts(&folder, readings);
	take_bad_pages(&folder, readings);
	take_hwmon(&folder, readings);
	take_metrics(&folder, readings);
	take_replay_count(&folder, gpu, readings);
	close_folder(&folder);
	return readings;
}

json_t *mori_gpu_read_metrics(const struct mori_node_options *options, const json_t *gpu,
			      int64_t deadline)
{
	json_t *readings = json_object();
	struct folder folder;

	open_folder(&folder, options->root, gpu);
	want(&folder, METRICS);
	read_wanted(&folder, deadline);
	take_metrics(&folder, readings);
	close_folder(&folder);
	return readings;
}

static void take_level(struct folder *folder, json_t *gpu)
{
	const char *text = json_string_value(content_of(folder, LEVEL));
	int length = text ? (int)MIN(strcspn(text, "\n"), 40) : 0;

	if (text && !length)
		explain_content(folder, LEVEL, text);
	if (length)
		mori_fact_set_format(gpu, GPU_PERFORMANCE_LEVEL, "%.*s", length, text);
	else
		mori_fact_set_unread(gpu, GPU_PERFORMANCE_LEVEL, "%s", folder->why);
}

void mori_gpu_read_settings(const struct mori_node_options *options, json_t *gpu, int64_t deadline)
{
	struct folder folder;
	long microwatts;

	open_folder(&folder, options->root, gpu);
	want(&folder, "%s/power1_cap", folder.hwmon);
	want(&folder, LEVEL);
	read_wanted(&folder, deadline);
	if (number_in(&folder, &microwatts, 1, "%s/power1_cap", folder.hwmon))
		mori_fact_set_real(gpu, GPU_POWER_CAP, (double)microwatts / 1e6);
	else
		mori_fact_set_unread(gpu, GPU_POWER_CAP, "%s", folder.why);
	take_level(&folder, gpu);
	close_folder(&folder);
}

json_t *mori_gpu_throttled(const json_t *before, const json_t *after)
{
	MORI_AUTO_JSON json_t *growth = json_object();

	for (enum mori_fact fact = THROTTLE_CYCLES; fact <= THROTTLE_MEMORY; fact++) {
		long first = mori_fact_int(mori_fact(before, READING_THROTTLE), fact, -1);
		long last = mori_fact_int(mori_fact(after, READING_THROTTLE), fact, -1);
		uint32_t grown = (uint32_t)last - (uint32_t)first;

		/* A counter wraps at 2^32. One that was reset seems to have grown very much. */
		if (first < 0 || last < 0 || grown > INT32_MAX ||
		    grown > mori_fact_int(growth, THROTTLE_CYCLES, LONG_MAX))
			return NULL;
		mori_fact_set_int(growth, fact, grown);
	}
	return json_incref(growth);
}
