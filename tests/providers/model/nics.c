/* The NICs, as the described nodes' sysfs has them and as RDMA netlink reports them. */
#include <arpa/inet.h>
#include <limits.h>
#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>
#include <stdarg.h>

#include "model.h"

#define TEXT 64
#define DEVICE "infiniband/%s/"

static FILE *open_class_file(int node, const char *mode, const char *format, va_list args)
{
	char path[PATH_MAX];
	int start = snprintf(path, sizeof(path), "%s/node%d/sys/class/", model.folder, node);

	vsnprintf(path + start, sizeof(path) - start, format, args);
	return fopen(path, mode);
}

static PRINTF(3, 4) bool read_line(int node, char text[TEXT], const char *format, ...)
{
	va_list args;
	FILE *file;
	bool got;

	va_start(args, format);
	file = open_class_file(node, "re", format, args);
	va_end(args);
	got = file && fscanf(file, "%63[^\n]", text) == 1;
	if (file)
		fclose(file);
	return got;
}

/* In place, so that a reader never finds the file empty. */
static PRINTF(3, 4) void write_line(int node, const char *text, const char *format, ...)
{
	va_list args;
	FILE *file;

	va_start(args, format);
	file = open_class_file(node, "r+e", format, args);
	va_end(args);
	if (!file)
		return;
	fprintf(file, "%s\n", text);
	if (fflush(file) || ftruncate(fileno(file), ftell(file)) || fclose(file))
		fail("write to the described sysfs: %m");
}

static bool read_nic(struct nic *nic)
{
	unsigned short parts[4];
	char text[TEXT];

	if (!read_line(nic->node, text, "infiniband_verbs/uverbs%d/ibdev", nic->index))
		return false;
	snprintf(nic->name, sizeof(nic->name), "%s", text);
	if (!read_line(nic->node, text, DEVICE "node_guid", nic->name) ||
	    sscanf(text, "%hx:%hx:%hx:%hx", parts, parts + 1, parts + 2, parts + 3) != 4)
		fail("%s has no node_guid", nic->name);
	for (int i = 0; i < 4; i++)
		nic->guid = nic->guid << 16 | parts[i];
	for (int i = 0; i < GID_SLOTS; i++) {
		struct gid *gid = &nic->gids[i];

		gid->used = read_line(nic->node, text, DEVICE "ports/1/gids/%d", nic->name, i) &&
			    inet_pton(AF_INET6, text, gid->bytes) == 1 &&
			    read_line(nic->node, text, DEVICE "ports/1/gid_attrs/types/%d",
				      nic->name, i);
		gid->roce_v2 = gid->used && !strcmp(text, "RoCE v2");
	}
	return true;
}

void read_nics(void)
{
	struct nic nic = { 0 };

	for (;;) {
		if (nic.index < MAX_NICS && read_nic(&nic)) {
			model.nics = reallocarray(model.nics, model.nic_count + 1, sizeof(nic));
			if (!model.nics)
				fail("out of memory");
			model.nics[model.nic_count++] = nic;
			nic = (struct nic){ .node = nic.node, .index = nic.index + 1 };
		} else if (nic.index) {
			nic = (struct nic){ .node = nic.node + 1 };
		} else {
			return;
		}
	}
}

struct nic *find_nic(int node, int index)
{
	for (int i = 0; i < model.nic_count; i++)
		if (model.nics[i].node == node && model.nics[i].index == index)
			return &model.nics[i];
	return NULL;
}

void write_port_state(const struct nic *nic)
{
	write_line(nic->node, nic->down ? "1: DOWN" : "4: ACTIVE", DEVICE "ports/1/state",
		   nic->name);
	write_line(nic->node, nic->down ? "3: Disabled" : "5: LinkUp", DEVICE "ports/1/phys_state",
		   nic->name);
}

static struct nlmsghdr *add_message(struct reply *reply, const struct nlmsghdr *request, int type)
{
	struct nlmsghdr *header = (struct nlmsghdr *)(reply->data + reply->value);

	*header = (struct nlmsghdr){ NLMSG_HDRLEN, type,
				     request->nlmsg_flags & NLM_F_DUMP ? NLM_F_MULTI : 0,
				     request->nlmsg_seq, request->nlmsg_pid };
	reply->value += NLMSG_HDRLEN;
	return header;
}

static void add_attribute(struct reply *reply, struct nlmsghdr *header, int type, const void *data,
			  size_t size)
{
	struct nlattr attribute = { NLA_HDRLEN + size, type };

	memcpy(reply->data + reply->value, &attribute, sizeof(attribute));
	memcpy(reply->data + reply->value + NLA_HDRLEN, data, size);
	reply->value += NLA_ALIGN(attribute.nla_len);
	header->nlmsg_len += NLA_ALIGN(attribute.nla_len);
}

#define ADD(name, type, value)                                                                     \
	add_attribute(reply, header, RDMA_NLDEV_##name, &(type){ value }, sizeof(type))
#define ADD_TEXT(name, text) add_attribute(reply, header, RDMA_NLDEV_##name, text, strlen(text) + 1)

int answer_netlink(const struct call *call, struct reply *reply)
{
	const struct nlmsghdr *request = (const struct nlmsghdr *)call->data;
	const struct nlattr *first = NLMSG_DATA(request);
	struct nlmsghdr *header;
	const struct nic *nic;
	uint32_t index;
	char name[16];

	switch (RDMA_NL_GET_OP(request->nlmsg_type)) {
	case RDMA_NLDEV_CMD_GET:
		for (index = 0; (nic = find_nic(call->node, index)); index++) {
			header = add_message(reply, request, request->nlmsg_type);
			ADD(ATTR_DEV_INDEX, uint32_t, index);
			ADD_TEXT(ATTR_DEV_NAME, nic->name);
			ADD(ATTR_PORT_INDEX, uint32_t, 1);
			ADD(ATTR_NODE_GUID, uint64_t, nic->guid);
			ADD(ATTR_DEV_NODE_TYPE, uint8_t, IBV_NODE_CA);
		}
		add_message(reply, request, NLMSG_DONE);
		return 0;
	case RDMA_NLDEV_CMD_GET_CHARDEV:
		memcpy(&index, first + 1, sizeof(index));
		if (first->nla_type != RDMA_NLDEV_ATTR_DEV_INDEX || !find_nic(call->node, index))
			return ENODEV;
		snprintf(name, sizeof(name), "uverbs%u", index);
		header = add_message(reply, request, request->nlmsg_type);
		ADD(ATTR_CHARDEV, uint64_t, UVERBS_MAJOR << 8 | (UVERBS_FIRST_MINOR + index));
		ADD(ATTR_CHARDEV_ABI, uint64_t, model.card.abi_version);
		ADD_TEXT(ATTR_CHARDEV_NAME, name);
		ADD(ATTR_UVERBS_DRIVER_ID, uint32_t, model.card.driver_id);
		return 0;
	case RDMA_NLDEV_CMD_SYS_GET:
		header = add_message(reply, request, request->nlmsg_type);
		ADD(SYS_ATTR_COPY_ON_FORK, uint8_t, 1);
		return 0;
	default:
		return EOPNOTSUPP;
	}
}
