/*
 * The kernel's uverbs ioctl. For a method that it lacks, libibverbs falls back to the older
 * command, which it sends through the method INVOKE_WRITE. So most of this file serves those
 * commands.
 */
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include "model.h"

#define MAX_ATTRIBUTES 32
#define EXTENDED(name) (IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_##name)
#define COMMAND(name) IB_USER_VERBS_CMD_##name
#define METHOD(object, method) (UVERBS_OBJECT_##object << 16 | UVERBS_METHOD_##method)
/* 4 lanes of 100 Gb/s, with the link up. */
#define WIDTH_4X 2
#define SPEED_NDR 128
#define PHYS_DISABLED 3
#define PHYS_LINK_UP 5

struct ioctl {
	struct context *context;
	struct ib_uverbs_ioctl_hdr *header;
	int event_fd, *ends;
};

static const struct ib_uverbs_attr *attribute(const struct ioctl *ioctl, int id)
{
	static const struct ib_uverbs_attr absent;

	for (int i = 0; i < ioctl->header->num_attrs; i++)
		if (ioctl->header->attrs[i].attr_id == id)
			return &ioctl->header->attrs[i];
	return &absent;
}

static bool copy_in(const struct ioctl *ioctl, int id, void *data, size_t size)
{
	const struct ib_uverbs_attr *from = attribute(ioctl, id);

	if (from->len > sizeof(from->data))
		return read_memory(ioctl->context, from->data, data, MIN(from->len, size));
	memcpy(data, &from->data, from->len);
	return true;
}

static bool copy_out(const struct ioctl *ioctl, int id, const void *data, size_t size)
{
	const struct ib_uverbs_attr *to = attribute(ioctl, id);

	return !to->len || write_memory(ioctl->context, to->data, data, MIN(to->len, size));
}

static int get_context(const struct ioctl *ioctl, struct ib_uverbs_get_context_resp *out,
		       struct driver_data *data)
{
	struct context *context = ioctl->context;
	int err = context->async ? EINVAL : model.card.open(context, data);

	if (err)
		return err;
	context->async = add_event_file(context, ioctl->event_fd, ioctl->ends);
	out->async_fd = ioctl->event_fd;
	out->num_comp_vectors = 8;
	return 0;
}

static int query_device(const struct nic *nic, struct ib_uverbs_ex_query_device_resp *out)
{
	out->base = model.card.limits;
	out->base.node_guid = out->base.sys_image_guid = htobe64(nic->guid);
	out->base.max_pkeys = out->base.phys_port_cnt = 1;
	out->response_length = sizeof(*out);
	return 0;
}

static int query_port(const struct nic *nic, const struct ib_uverbs_query_port *in,
		      struct ib_uverbs_query_port_resp *out)
{
	*out = (struct ib_uverbs_query_port_resp){
		.port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
		.max_msg_sz = model.card.max_message,
		.gid_tbl_len = GID_SLOTS,
		.pkey_tbl_len = 1,
		.state = nic->down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
		.max_mtu = IBV_MTU_4096,
		.active_mtu = IBV_MTU_4096,
		.max_vl_num = 1,
		.active_width = WIDTH_4X,
		.active_speed = SPEED_NDR,
		.phys_state = nic->down ? PHYS_DISABLED : PHYS_LINK_UP,
		.link_layer = IBV_LINK_LAYER_ETHERNET,
		.flags = IBV_QPF_GRH_REQUIRED,
	};
	return in->port_num == 1 ? 0 : EINVAL;
}

static int alloc_pd(struct context *context, struct ib_uverbs_alloc_pd_resp *out,
		    struct driver_data *data)
{
	struct object *pd = create_object(context, PD, sizeof(*pd));

	if (!pd)
		return ENOMEM;
	if (model.card.alloc_pd)
		model.card.alloc_pd(pd, data);
	out->pd_handle = pd->id;
	return 0;
}

static int create_cq(struct context *context, const struct ib_uverbs_ex_create_cq *in,
		     struct ib_uverbs_ex_create_cq_resp *out, struct driver_data *data)
{
	struct event_file *channel;
	struct cq *cq;
	int err;

	LIST_FOREACH(channel, &context->event_files, link)
		if (channel->number == in->comp_channel)
			break;
	if (in->comp_channel >= 0 && !channel)
		return reject(context, EBADF, "ibv_create_cq: the channel is another context's");
	if (!in->cqe || in->cqe > model.card.limits.max_cqe)
		return reject(context, EINVAL, "ibv_create_cq: %u entries, and the limit is %u",
			      in->cqe, model.card.limits.max_cqe);
	cq = create_object(context, CQ, sizeof(*cq));
	if (!cq)
		return ENOMEM;
	cq->object.user_handle = in->user_handle;
	cq->channel = channel;
	cq->ignores_overrun = in->flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;
	out->base = (struct ib_uverbs_create_cq_resp){ cq->object.id, in->cqe };
	out->response_length = sizeof(*out);
	err = model.card.create_cq(cq, &out->base.cqe, data);
	if (!err && !can_pin(context, cq->ring.address,
			     (uint64_t)cq->ring.entries * cq->ring.stride, true, NULL))
		err = reject(context, EFAULT, "ibv_create_cq: its ring cannot be pinned");
	if (err)
		destroy_object(&cq->object);
	return err;
}

/* @events is the response: the completion events of a CQ, and then the async events. */
static int destroy(struct context *context, enum kind kind, uint32_t handle, uint32_t *events)
{
	static const char *const calls[] = { "ibv_dealloc_pd", "ibv_dereg_mr", "ibv_destroy_cq",
					     "ibv_destroy_qp" };
	struct object *object = find_object(context, kind, handle);

	if (!object)
		return reject(context, ENOENT, "%s: there is no such object", calls[kind]);
	if (object->users)
		return reject(context, EBUSY, "%s: it is still in use", calls[kind]);
	withdraw_events(object);
	if (kind == CQ)
		*events++ = ((struct cq *)object)->events;
	*events = object->async_events;
	destroy_object(object);
	return 0;
}

static int run_command(const struct ioctl *ioctl, uint32_t command, void *in, void *out,
		       struct driver_data *data)
{
	/* The older form of a command is the response's address, and then the extended form. */
	void *extended = (uint64_t *)in + !(command & IB_USER_VERBS_CMD_FLAG_EXTENDED);
	struct context *context = ioctl->context;
	struct qp *qp;

	switch (command) {
	case COMMAND(DEALLOC_PD):
		return destroy(context, PD, *(uint32_t *)in, out);
	case COMMAND(DEREG_MR):
		return destroy(context, MR, *(uint32_t *)in, out);
	case COMMAND(DESTROY_CQ):
		return destroy(context, CQ, ((struct ib_uverbs_destroy_cq *)in)->cq_handle, out);
	case COMMAND(DESTROY_QP):
		return destroy(context, QP, ((struct ib_uverbs_destroy_qp *)in)->qp_handle, out);
	}
	if (context->nic->dead)
		return EIO;
	switch (command) {
	case COMMAND(GET_CONTEXT):
		return get_context(ioctl, out, data);
	case COMMAND(QUERY_DEVICE):
	case EXTENDED(QUERY_DEVICE):
		return query_device(context->nic, out);
	case COMMAND(QUERY_PORT):
		return query_port(context->nic, in, out);
	case COMMAND(ALLOC_PD):
		return alloc_pd(context, out, data);
	case COMMAND(REG_MR):
		return register_mr(context, in, false, out);
	case COMMAND(CREATE_COMP_CHANNEL):
		*(uint32_t *)out = add_event_file(context, ioctl->event_fd, ioctl->ends)->number;
		return 0;
	case COMMAND(CREATE_CQ):
	case EXTENDED(CREATE_CQ):
		return create_cq(context, extended, out, data);
	case COMMAND(CREATE_QP):
	case EXTENDED(CREATE_QP):
		return create_qp(context, extended, out, data);
	case COMMAND(MODIFY_QP):
	case EXTENDED(MODIFY_QP):
		qp = find_object(context, QP, ((struct ib_uverbs_modify_qp *)in)->qp_handle);
		return qp ? modify_qp(qp, in) : EINVAL;
	case COMMAND(QUERY_QP):
		qp = find_object(context, QP, ((struct ib_uverbs_query_qp *)in)->qp_handle);
		if (qp)
			query_qp(qp, out);
		return qp ? 0 : EINVAL;
	default:
		return reject(context, EOPNOTSUPP, "uverbs command %#x is not modelled", command);
	}
}

static int invoke_write(const struct ioctl *ioctl)
{
	struct driver_data data = { .in_size = attribute(ioctl, UVERBS_ATTR_UHW_IN)->len };
	uint64_t in[64] = { 0 }, out[64] = { 0 };
	int err;

	/* This is how libibverbs learns that the method exists. */
	if (!attribute(ioctl, UVERBS_ATTR_CORE_IN)->len)
		return ENOSPC;
	if (!copy_in(ioctl, UVERBS_ATTR_CORE_IN, in, sizeof(in)) ||
	    !copy_in(ioctl, UVERBS_ATTR_UHW_IN, data.in, sizeof(data.in)))
		return EFAULT;
	err = run_command(ioctl, attribute(ioctl, UVERBS_ATTR_WRITE_CMD)->data, in, out, &data);
	if (!err && (!copy_out(ioctl, UVERBS_ATTR_CORE_OUT, out, sizeof(out)) ||
		     !copy_out(ioctl, UVERBS_ATTR_UHW_OUT, data.out, sizeof(data.out))))
		return EFAULT;
	return err;
}

static int query_gid(const struct ioctl *ioctl)
{
	uint64_t port = attribute(ioctl, UVERBS_ATTR_QUERY_GID_ENTRY_PORT)->data;
	uint64_t index = attribute(ioctl, UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX)->data;
	struct ibv_gid_entry entry = { .gid_index = index, .port_num = port };
	const struct gid *gid;

	if (port != 1 || index >= GID_SLOTS)
		return EINVAL;
	gid = &ioctl->context->nic->gids[index];
	if (!gid->used)
		return ENODATA;
	memcpy(entry.gid.raw, gid->bytes, sizeof(gid->bytes));
	entry.gid_type = gid->roce_v2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
	return copy_out(ioctl, UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, &entry, sizeof(entry))
		       ? 0
		       : EFAULT;
}

/* The model cannot see into a dma-buf, and takes the iova to be the memory's address. */
static int register_dmabuf(const struct ioctl *ioctl, uint64_t header_address)
{
#define FIELD(name) attribute(ioctl, UVERBS_ATTR_REG_DMABUF_MR_##name)
	struct ib_uverbs_reg_mr in = { .start = FIELD(IOVA)->data,
				       .length = FIELD(LENGTH)->data,
				       .hca_va = FIELD(IOVA)->data,
				       .pd_handle = FIELD(PD_HANDLE)->data,
				       .access_flags = FIELD(ACCESS_FLAGS)->data };
	uint64_t handle, place = (char *)&FIELD(HANDLE)->data - (char *)ioctl->header;
	struct ib_uverbs_reg_mr_resp out;
	int err;

	if ((int32_t)FIELD(FD)->data < 0)
		return reject(ioctl->context, EBADF, "ibv_reg_dmabuf_mr: there is no file");
	if ((FIELD(OFFSET)->data ^ in.hca_va) % PAGE)
		return reject(ioctl->context, EINVAL,
			      "ibv_reg_dmabuf_mr: the offset and the iova differ within a page");
	err = register_mr(ioctl->context, &in, true, &out);
	if (err)
		return err;
	handle = out.mr_handle;
	return write_memory(ioctl->context, header_address + place, &handle, sizeof(handle)) &&
			       copy_out(ioctl, FIELD(RESP_LKEY)->attr_id, &out.lkey, 4) &&
			       copy_out(ioctl, FIELD(RESP_RKEY)->attr_id, &out.rkey, 4)
		       ? 0
		       : EFAULT;
}

int serve_ioctl(struct context *context, const struct call *call, int fds[MAX_FDS])
{
	uint64_t buffer[(sizeof(struct ib_uverbs_ioctl_hdr) +
			 MAX_ATTRIBUTES * sizeof(struct ib_uverbs_attr)) /
			8];
	struct ib_uverbs_ioctl_hdr *header = (struct ib_uverbs_ioctl_hdr *)buffer;
	struct ioctl ioctl = { context, header, call->event_fd, fds };

	if (!read_memory(context, call->argument, header, sizeof(*header)))
		return reject(context, EFAULT, "process_vm_readv: %m");
	if (header->num_attrs > MAX_ATTRIBUTES ||
	    !read_memory(context, call->argument, header,
			 sizeof(*header) + header->num_attrs * sizeof(header->attrs[0])))
		return EINVAL;
	switch (header->object_id << 16 | header->method_id) {
	case METHOD(DEVICE, INVOKE_WRITE):
		return invoke_write(&ioctl);
	case METHOD(DEVICE, QUERY_GID_ENTRY):
		return query_gid(&ioctl);
	case METHOD(MR, REG_DMABUF_MR):
		return register_dmabuf(&ioctl, call->argument);
	default:
		return EPROTONOSUPPORT;
	}
}
