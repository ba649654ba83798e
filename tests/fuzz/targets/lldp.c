/* LLDP frames, one to a part, and what lldpctl prints. A switch's texts stay printable. */
#include "cli/collect/lldp.h"

#include "tests/fuzz/fuzz.h"

static bool has_switch_with_pfc(const struct mori_lldp_port *port)
{
	REQUIRE(port->switch_count <= MORI_MAX_NEIGHBOURS);
	for (int i = 0; i < port->switch_count; i++) {
		const struct mori_neighbour *heard = &port->switches[i];

		fuzz_require_printable(heard->chassis);
		fuzz_require_printable(heard->name);
		fuzz_require_printable(heard->port_id);
		fuzz_require_printable(heard->port_description);
		REQUIRE(heard->pfc >= MORI_UNSET && heard->pfc <= MORI_ALL_PRIORITIES);
	}
	return mori_lldp_switch(port) && mori_lldp_switch(port)->pfc > 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct mori_lldp_port told = { "eth0" }, listened = { "eth0" };
	struct mori_lldp lldp = { &told, 1 };
	struct fuzz_bytes rest = { data, size };
	char *text = fuzz_text(data, size);
	bool from_lldpctl, from_frames;

	mori_lldp_parse_lldpctl(&lldp, text);
	while (rest.size) {
		struct fuzz_bytes frame = fuzz_split(&rest, FUZZ_PARTS);
		struct mori_neighbour heard;

		if (mori_lldp_decode(frame.at, frame.size, &heard))
			mori_lldp_note(&lldp, &listened, &heard);
	}
	from_lldpctl = has_switch_with_pfc(&told);
	from_frames = has_switch_with_pfc(&listened);
	GOAL(from_lldpctl);
	GOAL(from_frames);
	free(text);
	return 0;
}
