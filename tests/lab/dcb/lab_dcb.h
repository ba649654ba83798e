/* Netdevs that answer DCB netlink by a real driver's rules. All state is under the RTNL lock. */
#ifndef LAB_DCB_H
#define LAB_DCB_H

#include <linux/ethtool.h>
#include <linux/netdevice.h>
#include <net/dcbnl.h>

#define DSCP_COUNT 64

/* The lower half, and the upper halves of pages 0 to 0x11. */
#define MODULE_BYTES (128 + 0x12 * 128)

/* Speeds are in Gb/s. With no top speed, the netdev has no link modes, FEC or module. */
struct link {
	u32 top, speed, advertised, partner, lanes;
	u32 fec;
	u64 corrected_bits, uncorrectable_blocks; /* per second */
	u32 delay_ms;				  /* of each read of the module */
	bool first_page_only;
	u8 module[MODULE_BYTES];
};

struct port {
	const struct driver *driver;
	struct ieee_ets ets;
	struct ieee_pfc pfc;
	bool has_ets;
	u8 dcbx;
	bool rx_pause, tx_pause;
	u8 dscp_priority[DSCP_COUNT]; /* the hardware's map, which netlink does not show */
	unsigned int sets;
	unsigned int flaps;
	u64 pauses; /* received on priority 3 */
	struct link link;
};

struct driver {
	const char *name;
	const struct dcbnl_rtnl_ops *dcb;
	u8 firmware_dcbx;
	bool pause_excludes_pfc;
	void (*power_on)(struct port *port);
	/* RoCE on DSCP 26 and lossless priority 3, CNPs on 48 and 6. */
	void (*configure)(struct net_device *dev);
};

extern const struct driver mlx5_driver, bnxt_driver;

struct net_device *port_create(const struct driver *driver, const char *name);
void port_flap(struct net_device *dev);
int port_get_ets(struct net_device *dev, struct ieee_ets *ets);
int port_get_pfc(struct net_device *dev, struct ieee_pfc *pfc);
u8 port_get_dcbx(struct net_device *dev);

int link_adjust(struct link *link, const char *knob, const char *value);
int link_get_modes(struct net_device *dev, struct ethtool_link_ksettings *settings);
int link_get_fec(struct net_device *dev, struct ethtool_fecparam *fec);
void link_get_fec_counts(struct net_device *dev, struct ethtool_fec_stats *counts);
int link_get_page(struct net_device *dev, const struct ethtool_module_eeprom *request,
		  struct netlink_ext_ack *extack);
int link_get_module_size(struct net_device *dev, struct ethtool_modinfo *info);
int link_get_first_page(struct net_device *dev, struct ethtool_eeprom *request, u8 *data);

enum fate {
	FATE_APPLY,
	FATE_REFUSE,
	FATE_IGNORE,
};

extern unsigned int fault_sets;

int fault_add(enum fate fate, const char *when, const char *netdev);
void fault_clear(void);
/* Counts one set, and says what becomes of it. */
enum fate fault_fate(struct net_device *dev, const char *operation);

/* What a set that was not applied returns. */
static inline int fate_status(enum fate fate)
{
	return fate == FATE_REFUSE ? -EINVAL : 0;
}

#endif
