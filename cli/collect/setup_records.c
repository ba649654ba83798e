#include "cli/collect/setup_records.h"

#include <stdlib.h>

#include "cli/util/input.h"
#include "cli/util/lines.h"
#include "runtime/base/root.h"
#include "runtime/topo/class.h"

#define MAX_FLAPS_SIZE (1 << 20)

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
	json_t *record = mori_flaps_load(root);
	json_t *flaps = json_incref(json_object_get(mori_json(record, "nics"), pci));

	json_decref(record);
	return flaps;
}

long mori_read_uptime(const char *root)
{
	char text[64];

	mori_root_read(root, text, sizeof(text), "/proc/uptime");
	return strtol(text, NULL, 10);
}

void mori_collect_setup_records(const struct mori_collection *node)
{
	char *origin = mori_find_line(node->root, MORI_CLASS_FILE, MORI_CLASS_ORIGIN);
	json_t *class = mori_json(node->facts, "host.recorded_class");
	json_t *record = mori_flaps_load(node->root);

	if (class && origin)
		mori_json_set_text(class, "origin", origin);
	mori_each(nic, mori_json(node->facts, "nics")) {
		json_t *flaps =
			json_object_get(mori_json(record, "nics"), mori_json_text(nic, "pci", ""));

		if (mori_json_int(flaps, "count", 0) > 0)
			json_object_set_new(
				nic, "setup_flaps",
				json_pack("{sIsIsI}", "count",
					  (json_int_t)mori_json_int(flaps, "count", 0), "first",
					  (json_int_t)mori_json_int(flaps, "first", 0), "last",
					  (json_int_t)mori_json_int(flaps, "last", 0)));
	}
	json_decref(record);
	free(origin);
}
