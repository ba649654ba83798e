#include "cli/collect/setup_records.h"

#include "cli/util/input.h"
#include "cli/util/lines.h"
#include "runtime/base/root.h"
#include "runtime/topo/class.h"

#define MAX_FLAPS_SIZE (1 << 20)

json_t *mori_class_record(int service_level, int traffic_class)
{
	json_t *record = json_object();

	mori_fact_set_int(record, CLASS_SL, service_level);
	mori_fact_set_int(record, CLASS_TC, traffic_class);
	return record;
}

json_t *mori_flaps_record(long count, long first, long last)
{
	json_t *record = json_object();

	mori_fact_set_int(record, FLAPS_COUNT, count);
	mori_fact_set_int(record, FLAPS_FIRST, first);
	mori_fact_set_int(record, FLAPS_LAST, last);
	return record;
}

json_t *mori_flaps_load(const char *root)
{
	struct mori_input *input =
		mori_input_open(mori_root_stream(root, MORI_FLAPS_FILE), MAX_FLAPS_SIZE);
	json_t *record = mori_input_json(input, NULL);
	char boot[64];

	mori_input_close(input);
	mori_root_read(root, boot, sizeof(boot), "/proc/sys/kernel/random/boot_id");
	if (*boot && mori_json_is(record, "boot_id", boot) &&
	    json_is_object(mori_json(record, "nics")))
		return record;
	json_decref(record);
	return json_pack("{sos{}}", "boot_id", mori_json_new_text(boot), "nics");
}

json_t *mori_flaps_of(const char *root, const char *pci)
{
	MORI_AUTO_JSON json_t *record = mori_flaps_load(root);

	return json_incref(json_object_get(mori_json(record, "nics"), pci));
}

long mori_read_uptime(const char *root)
{
	char text[64];

	mori_root_read(root, text, sizeof(text), "/proc/uptime");
	return strtol(text, NULL, 10);
}

void mori_collect_setup_records(const struct mori_collection *node)
{
	MORI_AUTO_FREE char *origin =
		mori_find_line(node->root, MORI_CLASS_FILE, MORI_CLASS_ORIGIN);
	json_t *class = mori_fact(node->facts, HOST_RECORDED_CLASS);
	MORI_AUTO_JSON json_t *record = mori_flaps_load(node->root);

	if (class && origin)
		mori_fact_set_text(class, CLASS_ORIGIN, origin);
	mori_each_fact(nic, node->facts, NODE_NICS) {
		json_t *flaps = json_object_get(mori_json(record, "nics"),
						mori_fact_text(nic, DEVICE_PCI, ""));

		if (mori_fact_count(flaps, FLAPS_COUNT) > 0)
			mori_fact_set(nic, NIC_SETUP_FLAPS,
				      mori_flaps_record(mori_fact_count(flaps, FLAPS_COUNT),
							mori_fact_int(flaps, FLAPS_FIRST, -1),
							mori_fact_int(flaps, FLAPS_LAST, -1)));
	}
}
