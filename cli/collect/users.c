/* Who else is using the NICs and GPUs: /proc shows this user's, RDMA netlink and KFD all. */
#include <errno.h>
#include <netlink/attr.h>
#include <netlink/msg.h>
#include <netlink/netlink.h>
#include <rdma/rdma_netlink.h>
#include <unistd.h>

#include "cli/collect/gpus.h"
#include "cli/model/gpu.h"
#include "runtime/base/root.h"

#define MAX_USERS 16
#define NETLINK_SECONDS 2
#define KFD_PROCESSES "/sys/class/kfd/kfd/proc"

static void add_user(const char *root, json_t *users, long pid)
{
	json_t *user;
	char name[32];

	if (json_array_size(users) >= MAX_USERS)
		return;
	mori_each(known, users)
		if (mori_fact_int(known, USER_PID, -1) == pid)
			return;
	user = mori_json_append_object(users);
	mori_fact_set_int(user, USER_PID, pid);
	if (mori_root_read(root, name, sizeof(name), "/proc/%ld/comm", pid))
		MORI_COPY_TEXT(name, "a process outside this container");
	mori_fact_set_text(user, USER_NAME, name);
}

static void scan_process(const struct mori_collection *node, long pid)
{
	MORI_AUTO_NAMES struct mori_names descriptors = { 0 };
	char target[32];

	mori_root_list(node->root, &descriptors, "/proc/%ld/fd", pid);
	for (size_t i = 0; i < descriptors.count; i++) {
		if (mori_root_link_name(node->root, target, sizeof(target), "/proc/%ld/fd/%s", pid,
					descriptors.names[i]))
			continue;
		for (size_t n = 0; n < node->topo->nic_count; n++)
			if (!strcmp(target, node->topo->nics[n].uverbs))
				add_user(node->root,
					 mori_fact(mori_collection_nic(node, n), NIC_USERS), pid);
	}
}

static void scan_processes(const struct mori_collection *node)
{
	MORI_AUTO_NAMES struct mori_names processes = { 0 };
	char self[32];
	long pid;

	mori_root_link_name(node->root, self, sizeof(self), "/proc/self");
	mori_root_list(node->root, &processes, "/proc");
	for (size_t i = 0; i < processes.count; i++)
		if (!mori_parse_long(processes.names[i], 1, INT_MAX, &pid) &&
		    strcmp(processes.names[i], self))
			scan_process(node, pid);
}

struct query {
	const struct mori_collection *node;
	json_t *indexes; /* the kernel's number for each device, by name */
	json_t *nic;
};

static int take_device(struct nl_msg *message, void *argument)
{
	struct nlattr *name = nlmsg_find_attr(nlmsg_hdr(message), 0, RDMA_NLDEV_ATTR_DEV_NAME);
	struct nlattr *index = nlmsg_find_attr(nlmsg_hdr(message), 0, RDMA_NLDEV_ATTR_DEV_INDEX);

	if (name && index)
		mori_json_set_int(((struct query *)argument)->indexes, nla_get_string(name),
				  nla_get_u32(index));
	return NL_OK;
}

static int take_qps(struct nl_msg *message, void *argument)
{
	struct nlattr *table = nlmsg_find_attr(nlmsg_hdr(message), 0, RDMA_NLDEV_ATTR_RES_QP),
		      *entry;
	struct query *query = argument;
	int left;

	if (!table)
		return NL_OK;
	nla_for_each_nested(entry, table, left) {
		struct nlattr *pid =
			nla_find(nla_data(entry), nla_len(entry), RDMA_NLDEV_ATTR_RES_PID);

		/* The kernel's own QPs are always there; a pid that we cannot see is 0. */
		if (!nla_find(nla_data(entry), nla_len(entry), RDMA_NLDEV_ATTR_RES_KERN_NAME) &&
		    (!pid || nla_get_u32(pid) != (uint32_t)getpid()))
			add_user(query->node->root, mori_fact(query->nic, NIC_USERS),
				 pid ? nla_get_u32(pid) : 0);
	}
	return NL_OK;
}

static int dump(struct nl_sock *socket, int command, json_t *index, nl_recvmsg_msg_cb_t take,
		struct query *query)
{
	struct nl_msg *request = nlmsg_alloc_simple(RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, command),
						    NLM_F_REQUEST | NLM_F_DUMP);
	int err = request ? 0 : -NLE_NOMEM;

	if (!err && index)
		err = nla_put_u32(request, RDMA_NLDEV_ATTR_DEV_INDEX, json_integer_value(index));
	if (!err)
		err = nl_socket_modify_cb(socket, NL_CB_VALID, NL_CB_CUSTOM, take, query);
	if (!err)
		err = nl_send_auto(socket, request);
	nlmsg_free(request);
	return err < 0 ? err : nl_recvmsgs_default(socket);
}

static void ask_netlink(const struct mori_collection *node)
{
	struct timeval limit = { .tv_sec = NETLINK_SECONDS };
	struct query query = { node, json_object() };
	struct nl_sock *socket = nl_socket_alloc();
	int err = socket ? nl_connect(socket, NETLINK_RDMA) : -NLE_NOMEM;

	if (!err) {
		nl_socket_disable_auto_ack(socket);
		setsockopt(nl_socket_get_fd(socket), SOL_SOCKET, SO_RCVTIMEO, &limit,
			   sizeof(limit));
		err = dump(socket, RDMA_NLDEV_CMD_GET, NULL, take_device, &query);
	}
	for (size_t i = 0; i < node->topo->nic_count && !err; i++) {
		json_t *index = json_object_get(query.indexes, node->topo->nics[i].name);

		query.nic = mori_collection_nic(node, i);
		if (index && !node->topo->nics[i].incidental)
			err = dump(socket, RDMA_NLDEV_CMD_RES_QP_GET, index, take_qps, &query);
	}
	nl_socket_free(socket);
	json_decref(query.indexes);
}

/* Returns a new object: the bytes that process @pid holds of each partition, by KFD's id. */
static json_t *read_holdings(const char *root, const char *pid)
{
	MORI_AUTO_NAMES struct mori_names files = { 0 };
	json_t *holdings = json_object();
	long bytes;

	mori_root_list(root, &files, KFD_PROCESSES "/%s", pid);
	for (size_t i = 0; i < files.count; i++)
		if (mori_starts_with(files.names[i], "vram_") &&
		    !mori_root_read_long(root, &bytes, KFD_PROCESSES "/%s/%s", pid,
					 files.names[i]) &&
		    bytes > 0)
			mori_json_set_int(holdings, files.names[i] + strlen("vram_"), bytes);
	return holdings;
}

static bool holds_gpu_memory(const char *root, const char *pid)
{
	MORI_AUTO_JSON json_t *holdings = read_holdings(root, pid);
	const char *id;
	json_t *bytes;

	json_object_foreach(holdings, id, bytes)
		if (json_integer_value(bytes) >= MORI_JOB_VRAM_BYTES)
			return true;
	return false;
}

/* Returns whether the process has a job's worth of memory on a partition that is not in @by_id. */
static bool add_holdings(const char *root, const char *pid, const json_t *by_id)
{
	MORI_AUTO_JSON json_t *holdings = read_holdings(root, pid);
	bool elsewhere = false;
	const char *id;
	json_t *bytes;

	json_object_foreach(holdings, id, bytes) {
		json_t *gpu = json_object_get(by_id, id);
		long sum = mori_fact_int(gpu, GPU_VRAM_OF_PROCESSES, -1);

		if (sum >= 0)
			mori_fact_set_int(gpu, GPU_VRAM_OF_PROCESSES,
					  sum + MIN(json_integer_value(bytes), LONG_MAX - sum));
		else
			elsewhere |= json_integer_value(bytes) >= MORI_JOB_VRAM_BYTES;
	}
	return elsewhere;
}

void mori_collect_gpu_memory(const struct mori_collection *node, const json_t *by_id)
{
	MORI_AUTO_NAMES struct mori_names processes = { 0 };
	bool elsewhere = false;
	int err;

	/* In this order, a job that starts meanwhile is not taken for memory without an owner. */
	mori_each_fact(gpu, node->facts, NODE_GPUS) {
		if (!mori_fact_is(gpu, DEVICE_DRIVER, "amdgpu"))
			continue;
		mori_fact_read(gpu, GPU_VRAM_USED, node->root, "%s/mem_info_vram_used",
			       node->topo->gpus[gpu_index]->path);
		mori_fact_set_int(gpu, GPU_VRAM_OF_PROCESSES, 0);
	}
	err = mori_root_list(node->root, &processes, KFD_PROCESSES);
	for (size_t i = 0; i < processes.count; i++)
		elsewhere |= add_holdings(node->root, processes.names[i], by_id);
	mori_each_fact(gpu, node->facts, NODE_GPUS) {
		if (mori_fact_int(gpu, GPU_VRAM_OF_PROCESSES, LONG_MAX) >= MORI_JOB_VRAM_BYTES)
			continue;
		if (err && (err != -ENOENT || !json_object_size(by_id)))
			mori_fact_set_unread(gpu, GPU_VRAM_OF_PROCESSES, KFD_PROCESSES ": %s",
					     strerror(-err));
		else if (elsewhere)
			mori_fact_set_unread(
				gpu, GPU_VRAM_OF_PROCESSES,
				"a process has memory on a GPU that KFD does not show");
	}
}

static void scan_gpu_processes(const struct mori_collection *node)
{
	json_t *users = mori_fact_set(node->facts, NODE_GPU_USERS, json_array());
	MORI_AUTO_NAMES struct mori_names processes = { 0 };
	long pid;

	mori_root_list(node->root, &processes, KFD_PROCESSES);
	for (size_t i = 0; i < processes.count; i++)
		if (!mori_parse_long(processes.names[i], 1, INT_MAX, &pid) &&
		    holds_gpu_memory(node->root, processes.names[i]))
			add_user(node->root, users, pid);
}

void mori_collect_users(const struct mori_collection *node)
{
	scan_gpu_processes(node);
	if (!node->topo->nic_count)
		return;
	for (size_t i = 0; i < node->topo->nic_count; i++)
		mori_fact_set(mori_collection_nic(node, i), NIC_USERS, json_array());
	scan_processes(node);
	if (node->options->live)
		ask_netlink(node);
}
