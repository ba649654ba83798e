/* What the drivers share: a netdev that discards its packets, with ethtool's pause settings. */
#include <linux/etherdevice.h>
#include <linux/ethtool.h>

#include "lab_dcb.h"

static netdev_tx_t discard(struct sk_buff *skb, struct net_device *dev)
{
	dev_kfree_skb_any(skb);
	return NETDEV_TX_OK;
}

static void get_pause(struct net_device *dev, struct ethtool_pauseparam *pause)
{
	struct port *port = netdev_priv(dev);

	pause->rx_pause = port->rx_pause;
	pause->tx_pause = port->tx_pause;
}

static int set_pause(struct net_device *dev, struct ethtool_pauseparam *pause)
{
	struct port *port = netdev_priv(dev);
	enum fate fate = fault_fate(dev, "pause");

	if (fate != FATE_APPLY)
		return fate_status(fate);
	if (pause->autoneg)
		return -EINVAL;
	port->rx_pause = pause->rx_pause;
	port->tx_pause = pause->tx_pause;
	if (port->driver->pause_excludes_pfc && (port->rx_pause || port->tx_pause))
		port->pfc.pfc_en = 0;
	return 0;
}

/* mlx5's names. The second is a time, which a reader must not take for frames. */
static const char statistics[][ETH_GSTRING_LEN] = { "rx_prio3_pause", "rx_prio3_pause_duration" };

static int count_statistics(struct net_device *dev, int set)
{
	return set == ETH_SS_STATS ? ARRAY_SIZE(statistics) : -EOPNOTSUPP;
}

static void name_statistics(struct net_device *dev, u32 set, u8 *names)
{
	memcpy(names, statistics, sizeof(statistics));
}

static void get_statistics(struct net_device *dev, struct ethtool_stats *request, u64 *values)
{
	values[0] = ((struct port *)netdev_priv(dev))->pauses;
	values[1] = 40 * values[0];
}

static const struct net_device_ops netdev_ops = {
	.ndo_start_xmit = discard,
};

static const struct ethtool_ops ethtool_ops = {
	.get_link = ethtool_op_get_link,
	.get_pauseparam = get_pause,
	.set_pauseparam = set_pause,
	.get_sset_count = count_statistics,
	.get_strings = name_statistics,
	.get_ethtool_stats = get_statistics,
	.cap_link_lanes_supported = true,
	.get_link_ksettings = link_get_modes,
	.get_fecparam = link_get_fec,
	.get_fec_stats = link_get_fec_counts,
	.get_module_eeprom_by_page = link_get_page,
	.get_module_info = link_get_module_size,
	.get_module_eeprom = link_get_first_page,
};

struct net_device *port_create(const struct driver *driver, const char *name)
{
	struct net_device *dev =
		alloc_netdev(sizeof(struct port), name, NET_NAME_USER, ether_setup);
	struct port *port;
	int err;

	if (!dev)
		return ERR_PTR(-ENOMEM);
	port = netdev_priv(dev);
	port->driver = driver;
	port->rx_pause = port->tx_pause = true;
	if (driver->power_on)
		driver->power_on(port);
	dev->netdev_ops = &netdev_ops;
	dev->ethtool_ops = &ethtool_ops;
	dev->dcbnl_ops = driver->dcb;
	dev->needs_free_netdev = true;
	dev->mtu = dev->max_mtu = 9000;
	eth_hw_addr_random(dev);
	err = register_netdevice(dev);
	if (err) {
		free_netdev(dev);
		return ERR_PTR(err);
	}
	dev_open(dev, NULL);
	return dev;
}

void port_flap(struct net_device *dev)
{
	struct port *port = netdev_priv(dev);

	port->flaps++;
	netif_carrier_off(dev);
	netif_carrier_on(dev);
}

int port_get_ets(struct net_device *dev, struct ieee_ets *ets)
{
	*ets = ((struct port *)netdev_priv(dev))->ets;
	return 0;
}

int port_get_pfc(struct net_device *dev, struct ieee_pfc *pfc)
{
	*pfc = ((struct port *)netdev_priv(dev))->pfc;
	return 0;
}

u8 port_get_dcbx(struct net_device *dev)
{
	return ((struct port *)netdev_priv(dev))->dcbx;
}
