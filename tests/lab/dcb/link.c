/* What ethtool reads of a link: its modes, its FEC and its module's memory. */
#include <linux/delay.h>

#include "lab_dcb.h"

#define HALF 128
/* Counted while the link came up. */
#define EARLY_BITS 7000000000ULL
#define EARLY_BLOCKS 4321

static const struct {
	u32 gbps, bit;
} modes[] = {
	{ 25, ETHTOOL_LINK_MODE_25000baseCR_Full_BIT },
	{ 100, ETHTOOL_LINK_MODE_100000baseSR4_Full_BIT },
	{ 200, ETHTOOL_LINK_MODE_200000baseCR4_Full_BIT },
	{ 400, ETHTOOL_LINK_MODE_400000baseDR4_Full_BIT },
	{ 800, ETHTOOL_LINK_MODE_800000baseDR8_Full_BIT },
};

static const char *const fec_names[] = { "off", "rs", "baser", "llrs" };
static const u32 fec_bits[] = { ETHTOOL_FEC_OFF, ETHTOOL_FEC_RS, ETHTOOL_FEC_BASER,
				ETHTOOL_FEC_LLRS };

static struct link *link_of(struct net_device *dev)
{
	return &((struct port *)netdev_priv(dev))->link;
}

int link_adjust(struct link *link, const char *knob, const char *value)
{
	static const char *const knobs[] = { "speed", "advertised", "partner", "lanes", "delay" };
	u32 *numbers[] = { &link->speed, &link->advertised, &link->partner, &link->lanes,
			   &link->delay_ms };
	int number = match_string(knobs, ARRAY_SIZE(knobs), knob);
	int fec = match_string(fec_names, ARRAY_SIZE(fec_names), value);

	if (number >= 0)
		return kstrtou32(value, 0, numbers[number]);
	if (!strcmp(knob, "corrected"))
		return kstrtou64(value, 0, &link->corrected_bits);
	if (!strcmp(knob, "uncorrectable"))
		return kstrtou64(value, 0, &link->uncorrectable_blocks);
	if (!strcmp(knob, "first-page")) {
		link->first_page_only = true;
	} else if (!strcmp(knob, "fec") && fec >= 0) {
		link->fec = fec_bits[fec];
	} else if (!strcmp(knob, "top") && !kstrtou32(value, 0, &link->top)) {
		link->speed = link->advertised = link->top;
		link->lanes = 4;
		link->fec = ETHTOOL_FEC_RS;
	} else {
		return -EINVAL;
	}
	return 0;
}

static void add_modes(unsigned long *mask, u32 up_to)
{
	for (int i = 0; i < ARRAY_SIZE(modes); i++)
		if (modes[i].gbps <= up_to)
			__set_bit(modes[i].bit, mask);
	if (up_to)
		__set_bit(ETHTOOL_LINK_MODE_Autoneg_BIT, mask);
}

int link_get_modes(struct net_device *dev, struct ethtool_link_ksettings *settings)
{
	struct link *link = link_of(dev);

	if (!link->top)
		return -EOPNOTSUPP;
	add_modes(settings->link_modes.supported, link->top);
	add_modes(settings->link_modes.advertising, link->advertised);
	add_modes(settings->link_modes.lp_advertising, link->partner);
	settings->base.speed = link->speed ? link->speed * 1000 : SPEED_UNKNOWN;
	settings->base.duplex = DUPLEX_FULL;
	settings->lanes = link->lanes;
	return 0;
}

int link_get_fec(struct net_device *dev, struct ethtool_fecparam *fec)
{
	fec->fec = ETHTOOL_FEC_AUTO;
	fec->active_fec = link_of(dev)->fec;
	return link_of(dev)->top ? 0 : -EOPNOTSUPP;
}

/* Bits come by lane and blocks as a total, since drivers do both. Corrected blocks are left out. */
void link_get_fec_counts(struct net_device *dev, struct ethtool_fec_stats *counts)
{
	struct link *link = link_of(dev);
	u64 ms = ktime_to_ms(ktime_get());

	counts->corrected_bits.lanes[0] = EARLY_BITS;
	counts->corrected_bits.lanes[1] = 17 + link->corrected_bits * ms / 1000;
	counts->uncorrectable_blocks.total = EARLY_BLOCKS + link->uncorrectable_blocks * ms / 1000;
}

static bool is_latched(const struct link *link, u8 page, u32 offset)
{
	if (link->module[0] < 0x18)
		return offset >= 3 && offset <= 21;
	return (offset >= 8 && offset <= 11) || (page == 0x11 && offset >= 134 && offset <= 153);
}

int link_get_page(struct net_device *dev, const struct ethtool_module_eeprom *request,
		  struct netlink_ext_ack *extack)
{
	struct link *link = link_of(dev);
	u8 *bytes = link->module + request->page * HALF + request->offset;

	if (!link->top || link->first_page_only)
		return -EOPNOTSUPP;
	if (link->delay_ms)
		msleep(link->delay_ms);
	if (!link->module[0] || request->bank ||
	    bytes + request->length > link->module + MODULE_BYTES)
		return -EIO;
	for (u32 i = 0; i < request->length; i++) {
		request->data[i] = bytes[i];
		if (is_latched(link, request->page, request->offset + i))
			bytes[i] = 0;
	}
	return request->length;
}

int link_get_module_size(struct net_device *dev, struct ethtool_modinfo *info)
{
	struct link *link = link_of(dev);

	if (!link->first_page_only)
		return -EOPNOTSUPP;
	if (link->module[0] >= 0x18)
		netdev_info(dev, "unknown xcvr type 0x%02x\n", link->module[0]);
	info->type = ETH_MODULE_SFF_8436;
	info->eeprom_len = ETH_MODULE_SFF_8436_LEN;
	return 0;
}

int link_get_first_page(struct net_device *dev, struct ethtool_eeprom *request, u8 *data)
{
	memcpy(data, link_of(dev)->module, min_t(u32, request->len, 2 * HALF));
	return 0;
}
