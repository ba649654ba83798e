/* A neighbour from an LLDP frame (IEEE 802.1AB) or from lldpctl. Both give the same texts. */
#include <arpa/inet.h>
#include <ctype.h>
#include <net/ethernet.h>

#include "cli/collect/lldp.h"
#include "runtime/base/codec.h"

enum {
	TLV_END,
	TLV_CHASSIS,
	TLV_PORT,
	TLV_TTL,
	TLV_PORT_DESCRIPTION,
	TLV_NAME,
	TLV_CAPABILITIES = 7,
	TLV_ORGANIZATION = 127,
};

/* An id's subtype for a network address is the one after that for a MAC address. */
#define CHASSIS_MAC 4
#define PORT_MAC 3
#define CAPABILITY_BRIDGE 0x04
#define CAPABILITY_ROUTER 0x10
/* An OUI and a subtype. */
#define IEEE_PFC "\x00\x80\xc2\x0b"
#define CEE_DCBX "\x00\x1b\x21\x02"
#define KIND_SIZE 4
#define CEE_PFC 3
#define CEE_ENABLED 0x80
#define MAX_TLV_SIZE 511

struct tlv {
	int type, size;
	const uint8_t *value;
};

static bool next_tlv(struct mori_codec *rest, struct tlv *tlv)
{
	uint8_t header[2];

	mori_get_bytes(rest, header, sizeof(header));
	tlv->type = header[0] >> 1;
	tlv->size = (header[0] & 1) << 8 | header[1];
	tlv->value = mori_codec_advance(rest, tlv->size);
	return tlv->value;
}

static void copy_text(char text[MORI_LLDP_TEXT_SIZE], const void *bytes, int size)
{
	char copy[MORI_LLDP_TEXT_SIZE];

	snprintf(copy, sizeof(copy), "%.*s", size, (const char *)bytes);
	snprintf(text, MORI_LLDP_TEXT_SIZE, "%s", mori_scrub_ascii(mori_trim(copy)));
}

static void decode_id(const struct tlv *tlv, int mac_subtype, char text[MORI_LLDP_TEXT_SIZE])
{
	const uint8_t *id = tlv->value + 1;
	int subtype = tlv->value[0], size = tlv->size - 1;

	if (subtype == mac_subtype && size == ETH_ALEN)
		snprintf(text, MORI_LLDP_TEXT_SIZE, "%02x:%02x:%02x:%02x:%02x:%02x", id[0], id[1],
			 id[2], id[3], id[4], id[5]);
	else if (subtype == mac_subtype + 1 && size == 1 + (int)sizeof(struct in_addr))
		inet_ntop(AF_INET, id + 1, text, MORI_LLDP_TEXT_SIZE);
	else if (subtype == mac_subtype + 1 && size == 1 + (int)sizeof(struct in6_addr))
		inet_ntop(AF_INET6, id + 1, text, MORI_LLDP_TEXT_SIZE);
	else
		copy_text(text, id, size);
}

/* The older DCBX nests TLVs. PFC's has two versions, flags, a subtype and the priorities. */
static void decode_cee(struct mori_codec features, struct mori_neighbour *neighbour)
{
	for (struct tlv tlv; next_tlv(&features, &tlv);)
		if (tlv.type == CEE_PFC && tlv.size >= 6 && (tlv.value[2] & CEE_ENABLED) &&
		    neighbour->pfc == MORI_UNSET)
			neighbour->pfc = tlv.value[4];
}

static void decode_organization(const uint8_t *value, int size, struct mori_neighbour *neighbour)
{
	if (size >= KIND_SIZE + 2 && !memcmp(value, IEEE_PFC, KIND_SIZE))
		neighbour->pfc = value[KIND_SIZE + 1];
	else if (size >= KIND_SIZE && !memcmp(value, CEE_DCBX, KIND_SIZE))
		decode_cee(mori_codec_of((uint8_t *)value + KIND_SIZE, size - KIND_SIZE),
			   neighbour);
}

static void decode_option(const struct tlv *tlv, struct mori_neighbour *neighbour)
{
	if (tlv->type == TLV_PORT_DESCRIPTION) {
		copy_text(neighbour->port_description, tlv->value, tlv->size);
	} else if (tlv->type == TLV_NAME) {
		copy_text(neighbour->name, tlv->value, tlv->size);
	} else if (tlv->type == TLV_CAPABILITIES && tlv->size >= 4) {
		/* Two bytes of what it could do, then two of what it does. */
		neighbour->has_capabilities = tlv->value[0] || tlv->value[1];
		neighbour->forwards = tlv->value[3] & (CAPABILITY_BRIDGE | CAPABILITY_ROUTER);
	} else if (tlv->type == TLV_ORGANIZATION) {
		decode_organization(tlv->value, tlv->size, neighbour);
	}
}

bool mori_lldp_decode(const uint8_t *frame, size_t size, struct mori_neighbour *neighbour)
{
	struct mori_codec rest = mori_codec_of((uint8_t *)frame, size);
	struct tlv first[TLV_TTL + 1], tlv;

	*neighbour = (struct mori_neighbour){ .pfc = MORI_UNSET };
	if (!mori_codec_advance(&rest, ETH_HLEN) ||
	    memcmp(frame, MORI_LLDP_NEAREST_BRIDGE, ETH_ALEN) ||
	    (frame[ETH_HLEN - 2] << 8 | frame[ETH_HLEN - 1]) != MORI_LLDP_ETHERTYPE)
		return false;
	for (int type = TLV_CHASSIS; type <= TLV_TTL; type++)
		if (!next_tlv(&rest, &first[type]) || first[type].type != type ||
		    first[type].size < 2)
			return false;
	decode_id(&first[TLV_CHASSIS], CHASSIS_MAC, neighbour->chassis);
	decode_id(&first[TLV_PORT], PORT_MAC, neighbour->port_id);
	neighbour->port_is_mac = first[TLV_PORT].value[0] == PORT_MAC;
	neighbour->port_is_address = first[TLV_PORT].value[0] == PORT_MAC + 1;
	neighbour->leaving = !first[TLV_TTL].value[0] && !first[TLV_TTL].value[1];
	/* Since 802.1AB-2016 the end TLV is optional. */
	while (rest.at < rest.end && next_tlv(&rest, &tlv) && tlv.type != TLV_END)
		decode_option(&tlv, neighbour);
	return !rest.bad;
}

/* In the format json0, every member is a list. */
static json_t *member(const json_t *object, const char *key)
{
	return json_array_get(json_object_get(object, key), 0);
}

static void copy_member(char text[MORI_LLDP_TEXT_SIZE], const json_t *object, const char *key)
{
	copy_text(text, mori_json_text(member(object, key), "value", ""), MORI_LLDP_TEXT_SIZE);
}

/* lldpd does not know DCBX, and prints its bytes as "08,08". */
static void parse_unknown_tlv(const json_t *tlv, struct mori_neighbour *neighbour)
{
	MORI_AUTO_FREE char *hex = NULL;
	uint8_t bytes[MAX_TLV_SIZE];
	long subtype;
	int size = 0;

	if (mori_parse_long(mori_json_text(tlv, "subtype", ""), 0, UINT8_MAX, &subtype))
		return;
	hex = mori_format("%s,%02lx,%s", mori_json_text(tlv, "oui", ""), subtype,
			  mori_json_text(tlv, "value", ""));
	mori_each_word(byte, mori_change_case(hex, tolower), ",")
		if (size == MAX_TLV_SIZE || !mori_from_hex(byte, &bytes[size++], 1))
			return;
	decode_organization(bytes, size, neighbour);
}

static struct mori_neighbour parse_neighbour(const json_t *interface)
{
	const json_t *chassis = member(interface, "chassis"), *port = member(interface, "port");
	struct mori_neighbour neighbour = {
		.port_is_mac = mori_json_is(member(port, "id"), "type", "mac"),
		.port_is_address = mori_json_is(member(port, "id"), "type", "ip"),
		.pfc = MORI_UNSET,
	};

	copy_member(neighbour.chassis, chassis, "id");
	copy_member(neighbour.name, chassis, "name");
	copy_member(neighbour.port_id, port, "id");
	copy_member(neighbour.port_description, port, "descr");
	mori_each(capability, json_object_get(chassis, "capability")) {
		neighbour.has_capabilities = true;
		neighbour.forwards |=
			mori_json_true(capability, "enabled") &&
			mori_list_has("Bridge,Router", mori_json_text(capability, "type", "none"));
	}
	mori_each(tlv, json_object_get(member(interface, "unknown-tlvs"), "unknown-tlv"))
		parse_unknown_tlv(tlv, &neighbour);
	return neighbour;
}

bool mori_lldp_parse_lldpctl(struct mori_lldp *lldp, const char *text)
{
	/* Its warnings, and sudo's, come in the same stream. */
	MORI_AUTO_JSON json_t *all = json_loads(strchrnul(text, '{'), JSON_DISABLE_EOF_CHECK, NULL);

	mori_each(interface, json_object_get(member(all, "lldp"), "interface")) {
		struct mori_neighbour neighbour = parse_neighbour(interface);

		/* A switch that also speaks CDP is listed again, under other ids. */
		for (int i = 0; i < lldp->port_count && mori_json_is(interface, "via", "LLDP"); i++)
			if (mori_json_is(interface, "name", lldp->ports[i].netdev))
				mori_lldp_note(lldp, &lldp->ports[i], &neighbour);
	}
	return json_is_array(json_object_get(all, "lldp"));
}
