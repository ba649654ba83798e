/* /proc/lab_dcb: takes one command a write, and shows the counts. tests/lab/dcb.bash drives it. */
#include <linux/module.h>
#include <linux/proc_fs.h>
#include <linux/rtnetlink.h>
#include <linux/seq_file.h>

#include "lab_dcb.h"

/* Like a virtual function, a bond or an ionic port, this one has no DCB. */
static const struct driver plain_driver = { .name = "plain" };
static const struct driver *const drivers[] = { &mlx5_driver, &bnxt_driver, &plain_driver };

static struct net_device *devices[64];
static unsigned int device_count;

static int add(const struct driver *driver, const char *name)
{
	struct net_device *dev;

	if (device_count == ARRAY_SIZE(devices))
		return -ENOSPC;
	dev = port_create(driver, name);
	if (IS_ERR(dev))
		return PTR_ERR(dev);
	devices[device_count++] = dev;
	return 0;
}

/* Unregistering is what empties the kernel's APP table. */
static int remove_all(bool recreate)
{
	static struct net_device *old[ARRAY_SIZE(devices)];
	unsigned int count = device_count;
	LIST_HEAD(leaving);
	int err = 0;

	memcpy(old, devices, sizeof(old));
	for (int i = 0; i < count; i++)
		unregister_netdevice_queue(old[i], &leaving);
	unregister_netdevice_many(&leaving);
	device_count = 0;
	fault_clear();
	/* The old netdevs are freed only when the RTNL lock is released. */
	for (int i = 0; recreate && !err && i < count; i++)
		err = add(((struct port *)netdev_priv(old[i]))->driver, old[i]->name);
	return err;
}

static void restart_counts(void)
{
	fault_sets = 0;
	for (int i = 0; i < device_count; i++) {
		struct port *port = netdev_priv(devices[i]);

		port->sets = port->flaps = 0;
	}
}

static int adjust(struct net_device *dev, const char *knob, const char *value)
{
	struct port *port = netdev_priv(dev);

	if (!strcmp(knob, "configured")) {
		if (port->driver->configure)
			port->driver->configure(dev);
		return 0;
	}
	if (!strcmp(knob, "firmware")) {
		port->dcbx = port->driver->firmware_dcbx;
		return 0;
	}
	if (!strcmp(knob, "dcbx"))
		return kstrtou8(value, 0, &port->dcbx);
	if (!strcmp(knob, "pauses"))
		return kstrtou64(value, 0, &port->pauses);
	if (!strcmp(knob, "pfc-cap"))
		return kstrtou8(value, 0, &port->pfc.pfc_cap);
	if (!strcmp(knob, "ets-cap") && value[0] >= '1' && value[0] <= '8' && !value[1])
		return kstrtou8(value, 0, &port->ets.ets_cap);
	return link_adjust(&port->link, knob, value);
}

static int adjust_named(const char *name, const char *knob, const char *value)
{
	int err = -ENODEV;

	for (int i = 0; i < device_count; i++)
		if (!strcmp(name, "all") || !strcmp(name, devices[i]->name))
			err = adjust(devices[i], knob, value);
	return err;
}

static int obey(const char *verb, const char *first, const char *second)
{
	for (int i = 0; i < ARRAY_SIZE(drivers); i++)
		if (!strcmp(verb, drivers[i]->name))
			return add(drivers[i], first);
	if (!strcmp(verb, "remove") || !strcmp(verb, "reset"))
		return remove_all(!strcmp(verb, "reset"));
	if (!strcmp(verb, "refuse") || !strcmp(verb, "ignore"))
		return fault_add(!strcmp(verb, "refuse") ? FATE_REFUSE : FATE_IGNORE, first,
				 second);
	if (!strcmp(verb, "behave")) {
		fault_clear();
		return 0;
	}
	return adjust_named(first, verb, second);
}

static ssize_t control_write(struct file *file, const char __user *data, size_t size, loff_t *at)
{
	char line[64] = "", verb[16] = "", first[IFNAMSIZ] = "", second[IFNAMSIZ] = "";
	int err;

	if (size >= sizeof(line) || copy_from_user(line, data, size))
		return -EINVAL;
	sscanf(line, "%15s %15s %15s", verb, first, second);
	rtnl_lock();
	err = obey(verb, first, second);
	restart_counts();
	rtnl_unlock();
	return err ?: size;
}

static int control_show(struct seq_file *out, void *unused)
{
	rtnl_lock();
	seq_printf(out, "sets %u\n", fault_sets);
	for (int i = 0; i < device_count; i++) {
		struct port *port = netdev_priv(devices[i]);
		bool trusts_dscp = false;

		seq_printf(out, "%s sets=%u flaps=%u map=", devices[i]->name, port->sets,
			   port->flaps);
		for (int dscp = 0; dscp < DSCP_COUNT; dscp++) {
			struct dcb_app app = { .selector = IEEE_8021QAZ_APP_SEL_DSCP,
					       .protocol = dscp };

			trusts_dscp |= dcb_ieee_getapp_mask(devices[i], &app) != 0;
			seq_printf(out, "%u", port->dscp_priority[dscp]);
		}
		seq_printf(out, " trust=%s\n", trusts_dscp ? "dscp" : "pcp");
	}
	rtnl_unlock();
	return 0;
}

static int control_open(struct inode *inode, struct file *file)
{
	return single_open(file, control_show, NULL);
}

static const struct proc_ops control_ops = {
	.proc_open = control_open,
	.proc_read = seq_read,
	.proc_write = control_write,
	.proc_release = single_release,
};

/* /proc/lab_module takes, in one write, a netdev's name padded with zeros and a module's memory. */
static ssize_t module_write(struct file *file, const char __user *data, size_t size, loff_t *at)
{
	char name[IFNAMSIZ] = "";
	int err = -ENODEV;

	if (size != IFNAMSIZ + MODULE_BYTES || copy_from_user(name, data, IFNAMSIZ - 1))
		return -EINVAL;
	rtnl_lock();
	for (int i = 0; i < device_count; i++) {
		struct port *port = netdev_priv(devices[i]);

		if (!strcmp(name, "all") || !strcmp(name, devices[i]->name))
			err = copy_from_user(port->link.module, data + IFNAMSIZ, MODULE_BYTES)
				      ? -EFAULT
				      : 0;
	}
	rtnl_unlock();
	return err ?: size;
}

static const struct proc_ops module_ops = { .proc_write = module_write };

/* With no exit function, the module stays until the guest ends. */
static int __init control_init(void)
{
	if (!proc_create("lab_module", 0200, NULL, &module_ops))
		return -ENOMEM;
	return proc_create("lab_dcb", 0644, NULL, &control_ops) ? 0 : -ENOMEM;
}
module_init(control_init);

MODULE_DESCRIPTION("Netdevs with the DCB rules of mlx5 and bnxt, for tests");
MODULE_LICENSE("Dual MIT/GPL");
