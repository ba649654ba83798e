/* LLDP neighbours, from frames and from lldpd. Nobody vouches for what they say. */
#ifndef MORI_COLLECT_LLDP_H
#define MORI_COLLECT_LLDP_H

#include "common/json.h"
#include "vendors/state.h"

/* An agent has 120 s for all its facts, and the vendors' tools may take 30 of them. */
#define MORI_LLDP_MAX_SECONDS 70
/* Switches send every 30 s. */
#define MORI_LLDP_SECONDS 35

#define MORI_LLDP_ETHERTYPE 0x88cc
/* No bridge forwards a frame to this address. */
#define MORI_LLDP_NEAREST_BRIDGE "\x01\x80\xc2\x00\x00\x0e"
#define MORI_LLDP_TEXT_SIZE 65
#define MORI_MAX_NEIGHBOURS 8

/* Its texts are printable ASCII, and "" if it left them out. */
struct mori_neighbour {
	char chassis[MORI_LLDP_TEXT_SIZE], name[MORI_LLDP_TEXT_SIZE];
	char port_id[MORI_LLDP_TEXT_SIZE], port_description[MORI_LLDP_TEXT_SIZE];
	bool port_is_mac, port_is_address;
	bool has_capabilities, forwards; /* as a bridge or a router */
	bool leaving;			 /* its TTL is 0 */
	int pfc;			 /* a bit for each priority, or MORI_UNSET */
};

/* One of this node's physical interfaces, and the switches that were heard on it. */
struct mori_lldp_port {
	char netdev[IF_NAMESIZE];
	struct mori_neighbour switches[MORI_MAX_NEIGHBOURS];
	int switch_count;
	bool down;
	const char *failed_call; /* why it could not be listened on, with @error; or NULL */
	int error;
};

struct mori_lldp {
	struct mori_lldp_port *ports;
	int port_count;
	json_t *own; /* a set: this node's host name up to its first dot, and its MAC addresses */
};

/** mori_lldp_decode() - false unless @frame is a whole LLDP frame to the nearest bridge */
bool mori_lldp_decode(const uint8_t *frame, size_t size, struct mori_neighbour *neighbour);

/** mori_lldp_parse_lldpctl() - note the neighbours in `lldpctl -f json0`; false if it is not that
 */
bool mori_lldp_parse_lldpctl(struct mori_lldp *lldp, const char *text);

/** mori_lldp_note() - add, renew or remove @neighbour on @port, if it is a switch */
void mori_lldp_note(const struct mori_lldp *lldp, struct mori_lldp_port *port,
		    const struct mori_neighbour *neighbour);

/** mori_lldp_switch() - the switch that @port is cabled to; NULL if there is none, or several */
const struct mori_neighbour *mori_lldp_switch(const struct mori_lldp_port *port);

/** mori_lldp_listen() - on each port that is up and has no switch, until it has or time is up */
void mori_lldp_listen(struct mori_lldp *lldp, double seconds);

#endif
