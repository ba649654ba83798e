/* What earlier runs of `mori setup` have noted, as facts. */
#ifndef MORI_COLLECT_SETUP_RECORDS_H
#define MORI_COLLECT_SETUP_RECORDS_H

#include "cli/collect/node.h"

/* A comment in the recorded class: "site" if the NICs had it before, or "guess". */
#define MORI_CLASS_ORIGIN "# origin: "

/* JSON: "boot_id", and "nics" by PCI address, each with "count", "first" and "last" (uptime). */
#define MORI_FLAPS_FILE "/var/lib/mori/flaps.json"

/** mori_class_record() - a new record of the CLASS_ facts */
json_t *mori_class_record(int service_level, int traffic_class);

/** mori_flaps_record() - a new record of the FLAPS_ facts */
json_t *mori_flaps_record(long count, long first, long last);

/** mori_flaps_load() - new JSON: that file, or an empty record unless it is of this boot */
json_t *mori_flaps_load(const char *root);

/** mori_flaps_of() - new JSON: that record's entry for the NIC at @pci, or NULL */
json_t *mori_flaps_of(const char *root, const char *pci);

/** mori_read_uptime() - in whole seconds, which is the clock of that record */
long mori_read_uptime(const char *root);

/** mori_collect_setup_records() - add "origin" to the recorded class, and "setup_flaps" to NICs */
void mori_collect_setup_records(const struct mori_collection *node);

#endif
