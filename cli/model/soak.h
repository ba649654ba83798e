/* What can happen to a device in a soak. Each kind takes one record, however long that lasts. */
#ifndef MORI_MODEL_SOAK_H
#define MORI_MODEL_SOAK_H

#include "cli/model/facts.h"

enum mori_soak_kind {
	MORI_SOAK_FLAPS,
	MORI_SOAK_BROKE,
	MORI_SOAK_WRONG,
	MORI_SOAK_FAILED,
	MORI_SOAK_SLOW,
	MORI_SOAK_LINK_SPEED,
	MORI_SOAK_XGMI,
	MORI_SOAK_HOT,
	MORI_SOAK_THROTTLED,
	MORI_SOAK_POWER_CAPPED,
	MORI_SOAK_DIM,
	MORI_SOAK_BIT_ERRORS,
	MORI_SOAK_LINK_ERRORS,
	MORI_SOAK_FEC_BLOCKS,
	MORI_SOAK_RECOVERIES,
	MORI_SOAK_RETRANSMITS,
	MORI_SOAK_DROPS,
	MORI_SOAK_UNCORRECTABLE,
	MORI_SOAK_DEFERRED,
	MORI_SOAK_CORRECTED,
	MORI_SOAK_PCIE_REPLAYS,
	MORI_SOAK_KINDS
};

struct mori_soak_kind_info {
	const char *key;
	const char *noun; /* of a counter; NULL if the event has a detail */
	bool keeps_worst; /* the highest amount stays, with its detail; otherwise amounts add up */
	bool is_routine;  /* a healthy device has some */
};

extern const struct mori_soak_kind_info mori_soak_kinds[MORI_SOAK_KINDS];

/** mori_soak_device() - the record of that @name in the list @devices; it is added if need be */
json_t *mori_soak_device(json_t *devices, const char *name);

/** mori_soak_event() - a device's record of the SEEN_ facts, or NULL if that never happened */
json_t *mori_soak_event(const json_t *device, enum mori_soak_kind kind);

/** mori_soak_note() - add to a device's events; @detail may be NULL. True for the first of a kind.
 */
bool mori_soak_note(json_t *device, enum mori_soak_kind kind, double when, double amount,
		    const char *detail);

/** mori_soak_describe() - new text on an event, without its time */
char *mori_soak_describe(const json_t *device, enum mori_soak_kind kind);

#endif
