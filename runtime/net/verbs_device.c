/* Opening an RDMA NIC, and following its port and its limits. */
#include "runtime/net/verbs_device.h"

#include <stdlib.h>

#include "runtime/topo/quirks.h"

/* 4.096 us times 2 to this power: 67 ms, and more where a busy CPU stands in for the NIC. */
#define ACK_TIMEOUT 14
#define SOFTWARE_ACK_TIMEOUT 16
#define MAX_READS_IN_FLIGHT 128

#define DEFAULT_WINDOW (8 << 20)

void mori_verbs_close(struct mori_net_device *base)
{
	struct mori_verbs_device *device = (struct mori_verbs_device *)base;

	if (device->pd)
		ibv_dealloc_pd(device->pd);
	if (device->context)
		ibv_close_device(device->context);
	free(device);
}

/*
 * Before Linux 5.12, a fork() can move a process off the pages that its MRs pin, and the NIC then
 * uses the child's. libibverbs keeps such pages out of children, if ibv_fork_init() comes first.
 */
static int make_fork_safe(const char *name)
{
	int err = ibv_is_fork_initialized() == IBV_FORK_DISABLED ? ibv_fork_init() : 0;

	if (err == EINVAL)
		return mori_log_error(
			err,
			"%s: ibv_fork_init: another library has registered memory first, so a fork() could corrupt transfers; set RDMAV_FORK_SAFE=1",
			name);
	return err ? mori_log_errno(err, "%s: ibv_fork_init", name) : 0;
}

static int open_context(struct mori_verbs_device *device)
{
	const char *name = device->base.name;
	struct ibv_device **list = ibv_get_device_list(NULL), **found = list;
	int err = 0;

	if (!list)
		return mori_log_errno(errno, "%s: ibv_get_device_list", name);
	while (*found && strcmp(ibv_get_device_name(*found), name))
		found++;
	device->context = *found ? ibv_open_device(*found) : NULL;
	if (!*found)
		err = mori_log_error(ENODEV, "%s: libibverbs does not list it", name);
	else if (!device->context)
		err = mori_log_errno(errno, "%s: ibv_open_device", name);
	ibv_free_device_list(list);
	return err;
}

static int read_port(struct mori_verbs_device *device)
{
	const char *name = device->base.name;
	int index = device->path.gid_index;
	struct ibv_port_attr port;
	struct mori_gid gid;
	int err = ibv_query_port(device->context, device->port, &port);

	if (err)
		return mori_log_errno(err, "%s: ibv_query_port, port %d", name, device->port);
	if (port.state != IBV_PORT_ACTIVE)
		return mori_log_error(ENETDOWN, "%s: port %d is not active", name, device->port);
	device->base.limits.max_msg_size = port.max_msg_sz;
	device->lid = port.lid;
	device->mtu = port.active_mtu;
	while (device->path.mtu && device->mtu > IBV_MTU_256 &&
	       128 << device->mtu > device->path.mtu)
		device->mtu--;
	if (mori_gid_read("", name, device->port, device->infiniband ? MAX(index, 0) : index, &gid))
		return mori_log_error(EADDRNOTAVAIL, "%s: %s", name,
				      index < 0 ? "it has no GID" : "the chosen GID slot is empty");
	device->base.gid_index = gid.index;
	memcpy(device->base.address, gid.bytes, sizeof(gid.bytes));
	return 0;
}

int mori_verbs_check(struct mori_net_device *base)
{
	struct mori_verbs_device *device = (struct mori_verbs_device *)base;
	struct ibv_async_event event;
	bool port_changed = false;

	while (!ibv_get_async_event(device->context, &event)) {
		enum ibv_event_type type = event.event_type;

		ibv_ack_async_event(&event);
		port_changed |= type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_PORT_ERR ||
				type == IBV_EVENT_GID_CHANGE || type == IBV_EVENT_LID_CHANGE;
		/* After these, work gets no completion at all. */
		if (type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR) {
			device->broken = true;
			device->state = mori_log_error(ENODEV, "%s: %s", base->name,
						       ibv_event_type_str(type));
		}
	}
	if (port_changed && !device->broken)
		device->state = read_port(device);
	return device->state;
}

static int true_limit(int advertised, int quirk)
{
	return quirk ? MIN(advertised, quirk) : advertised;
}

static int read_limits(struct mori_verbs_device *device, const struct mori_nic *nic)
{
	struct mori_net_limits *limits = &device->base.limits;
	const struct mori_nic_quirks *quirks = mori_nic_quirks_of(nic);
	struct ibv_device_attr attr;
	int err = ibv_query_device(device->context, &attr);

	if (err)
		return mori_log_errno(err, "%s: ibv_query_device", nic->name);
	limits->max_qp_wr = true_limit(attr.max_qp_wr, quirks->max_qp_wr);
	limits->max_qp = attr.max_qp;
	limits->max_cqe = attr.max_cqe;
	limits->max_mr_size = attr.max_mr_size;
	limits->page_table_entries = quirks->page_table_entries;
	limits->window_bytes = quirks->window_bytes ? quirks->window_bytes : DEFAULT_WINDOW;
	device->max_sge = true_limit(attr.max_sge, quirks->max_sge);
	device->max_sge_rd = attr.max_sge_rd;
	device->max_rd_atomic = MIN(attr.max_qp_init_rd_atom, MAX_READS_IN_FLIGHT);
	/* bnxt_re holds the responder's count against the initiator's limit. */
	device->max_dest_rd_atomic = MIN(attr.max_qp_rd_atom, device->max_rd_atomic);
	return 0;
}

int mori_net_open_verbs(const struct mori_nic *nic, const struct mori_net_path *path,
			struct mori_net_device **out)
{
	struct mori_verbs_device *device = calloc(1, sizeof(*device));
	int err;

	if (!device)
		return mori_log_errno(ENOMEM, "%s: allocate a device", nic->name);
	device->base.ops = &mori_verbs_ops;
	MORI_COPY_TEXT(device->base.name, nic->name);
	device->base.numa = nic->pci ? nic->pci->numa : -1;
	device->base.software = !nic->pci;
	device->base.rdma = true;
	device->path = *path;
	if (!path->ack_timeout)
		device->path.ack_timeout = nic->pci ? ACK_TIMEOUT : SOFTWARE_ACK_TIMEOUT;
	device->port = nic->port;
	device->infiniband = nic->infiniband;
	err = make_fork_safe(nic->name);
	if (!err)
		err = open_context(device);
	if (!err)
		err = read_port(device);
	if (!err)
		err = read_limits(device, nic);
	if (!err) {
		device->base.event_fd = device->context->async_fd;
		mori_verbs_make_nonblocking(device->base.event_fd);
		device->pd = ibv_alloc_pd(device->context);
		if (!device->pd)
			err = mori_log_errno(errno, "%s: ibv_alloc_pd", nic->name);
	}
	if (err) {
		mori_verbs_close(&device->base);
		return err;
	}
	*out = &device->base;
	return 0;
}
