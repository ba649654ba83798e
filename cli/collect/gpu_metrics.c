/* The layouts are those of kgd_pp_interface.h in Linux. All numbers are little-endian. */
#include "cli/collect/gpu_metrics.h"

#define HEADER_SIZE 4
#define TAGGED_MINOR 9
#define XGMI_SLOTS 8
#define LINK_DOWN 0
#define LINK_UP 1

/* The values are the ids of version 1.9. */
enum field {
	CYCLES = 9,
	LAST_RESIDENCY = CYCLES + THROTTLE_MEMORY - THROTTLE_CYCLES,
	XGMI_LANES = 18,
	XGMI_GBPS = 19,
	REPLAYS = 25,
	NAKS_SENT = 27,
	XGMI_STATES = 31,
	FIELDS,
};

/* Where a field lies: @count numbers of @width bytes. It has none if the version lacks it. */
struct place {
	const uint8_t *at;
	size_t width, count;
};

/* An offset of 0 is a field that the version lacks. */
static const struct layout {
	size_t minor, size;
	size_t cycles, xgmi_lanes, replays, naks_sent, xgmi_states;
} layouts[] = {
	{ 4, 288, 0, 52, 88, 0, 0 },	    { 5, 360, 0, 116, 152, 168, 0 },
	{ 6, 1664, 32, 64, 104, 120, 0 },   { 7, 2208, 40, 72, 112, 128, 264 },
	{ 8, 3872, 40, 72, 112, 128, 264 },
};

static uint64_t little_endian(const uint8_t *at, size_t width)
{
	uint64_t value = 0;

	while (width--)
		value = value << 8 | at[width];
	return value;
}

/* Returns -1 for a value that is missing, or all ones, which is the driver's "not reported". */
static long value_at(const struct place *place, size_t index)
{
	uint64_t value;

	if (index >= place->count)
		return -1;
	value = little_endian(place->at + index * place->width, place->width);
	return value == UINT64_MAX >> (64 - 8 * place->width) || value > LONG_MAX ? -1
										  : (long)value;
}

static bool find_fixed(const uint8_t *bytes, size_t size, struct place places[FIELDS])
{
	for (const struct layout *in = layouts; in < layouts + ARRAY_SIZE(layouts); in++) {
		if (in->minor != bytes[3] || in->size != size)
			continue;
		for (size_t i = 0; in->cycles && CYCLES + i <= LAST_RESIDENCY; i++)
			places[CYCLES + i] = (struct place){ bytes + in->cycles + 4 * i, 4, 1 };
		places[XGMI_LANES] = (struct place){ bytes + in->xgmi_lanes, 2, 1 };
		places[XGMI_GBPS] = (struct place){ bytes + in->xgmi_lanes + 2, 2, 1 };
		places[REPLAYS] = (struct place){ bytes + in->replays, 8, 1 };
		if (in->naks_sent)
			places[NAKS_SENT] = (struct place){ bytes + in->naks_sent, 4, 1 };
		if (in->xgmi_states)
			places[XGMI_STATES] =
				(struct place){ bytes + in->xgmi_states, 2, XGMI_SLOTS };
		return true;
	}
	return false;
}

/*
 * A 32-bit count, then that many fields without padding. Each has a 64-bit tag: its type in bits
 * 20 to 23 (u8, s8, u16 and so on), its id in 10 to 19, and how many values follow in 0 to 9.
 */
static bool find_tagged(const uint8_t *bytes, size_t size, struct place places[FIELDS])
{
	size_t at = HEADER_SIZE + 4;

	if (size < at)
		return false;
	for (uint64_t left = little_endian(bytes + HEADER_SIZE, 4); left; left--) {
		struct place place;
		uint64_t tag, type, id;

		if (at + 8 > size)
			return false;
		tag = little_endian(bytes + at, 8);
		type = tag >> 20 & 0xf;
		id = tag >> 10 & 0x3ff;
		if (type > 7)
			return false;
		place = (struct place){ bytes + at + 8, (size_t)1 << type / 2, tag & 0x3ff };
		if (id < FIELDS)
			places[id] = place;
		at += 8 + place.width * place.count;
	}
	return at == size;
}

static void set_number(json_t *readings, enum mori_fact fact, const struct place *place, long least)
{
	if (value_at(place, 0) >= least)
		mori_fact_set_int(readings, fact, value_at(place, 0));
}

static void set_throttle(json_t *readings, const struct place places[FIELDS])
{
	json_t *throttle;

	/* Firmware that does not count leaves the counter 0. */
	for (int field = CYCLES; field <= LAST_RESIDENCY; field++)
		if (value_at(&places[field], 0) < (field == CYCLES))
			return;
	throttle = mori_fact_set(readings, READING_THROTTLE, json_object());
	for (int field = CYCLES; field <= LAST_RESIDENCY; field++)
		set_number(throttle, THROTTLE_CYCLES + field - CYCLES, &places[field], 0);
}

static void set_link_states(json_t *readings, const struct place *states)
{
	int up = 0, down = 0;

	for (size_t i = 0; i < states->count; i++) {
		up += value_at(states, i) == LINK_UP;
		down += value_at(states, i) == LINK_DOWN;
	}
	if (!up && !down)
		return;
	mori_fact_set_int(readings, READING_XGMI_UP, up);
	mori_fact_set_int(readings, READING_XGMI_DOWN, down);
}

void mori_gpu_metrics_set_unread(json_t *readings, const char *why)
{
	static const enum mori_fact facts[] = { READING_THROTTLE,  READING_PCIE_REPLAYS,
						READING_PCIE_NAKS, READING_XGMI_UP,
						READING_XGMI_DOWN, READING_XGMI_LANES,
						READING_XGMI_GBPS };

	for (size_t i = 0; i < ARRAY_SIZE(facts); i++)
		mori_fact_set_unread(readings, facts[i], "%s", why);
}

void mori_gpu_metrics_decode(const void *data, size_t size, json_t *readings)
{
	struct place places[FIELDS] = { 0 };
	const uint8_t *bytes = data;
	char why[96];
	bool known;

	if (size < HEADER_SIZE || little_endian(bytes, 2) != size) {
		mori_gpu_metrics_set_unread(readings, "gpu_metrics is not as long as it says");
		return;
	}
	known = bytes[2] == 1 &&
		(bytes[3] == TAGGED_MINOR ? find_tagged : find_fixed)(bytes, size, places);
	if (known)
		snprintf(why, sizeof(why), "its gpu_metrics 1.%d does not report that", bytes[3]);
	else
		snprintf(why, sizeof(why), "mori does not know gpu_metrics %d.%d of %zu bytes",
			 bytes[2], bytes[3], size);
	mori_gpu_metrics_set_unread(readings, why);
	if (!known)
		return;
	set_throttle(readings, places);
	set_link_states(readings, &places[XGMI_STATES]);
	set_number(readings, READING_PCIE_REPLAYS, &places[REPLAYS], 0);
	set_number(readings, READING_PCIE_NAKS, &places[NAKS_SENT], 0);
	/* A link that is down shows in its state, so 0 here is a driver that does not know. */
	set_number(readings, READING_XGMI_LANES, &places[XGMI_LANES], 1);
	set_number(readings, READING_XGMI_GBPS, &places[XGMI_GBPS], 1);
}
