#include "runtime/topo/topo.h"

#include <stdlib.h>

#include "runtime/base/log.h"
#include "runtime/base/root.h"

#define RDMA "/sys/class/infiniband"
#define VERBS "/sys/class/infiniband_verbs"

/* The first active port, else the first. Current cards have one port per device. */
static int choose_port(const char *root, const char *device)
{
	struct mori_names ports;
	long chosen = 1;
	char state[32];

	mori_root_list(root, &ports, RDMA "/%s/ports", device);
	for (size_t i = ports.count; i-- > 0;)
		if (!mori_root_read(root, state, sizeof(state), RDMA "/%s/ports/%s/state", device,
				    ports.names[i]) &&
		    strstr(state, "ACTIVE"))
			mori_parse_long(ports.names[i], 1, 255, &chosen);
	mori_names_free(&ports);
	return chosen;
}

static void find_netdevs(const char *root, struct mori_nic *nic)
{
	struct mori_names own = { 0 };

	if (nic->has_gid)
		MORI_COPY_TEXT(nic->netdev, nic->gid.netdev);
	if (!nic->pci && !nic->netdev[0])
		mori_root_read(root, nic->netdev, sizeof(nic->netdev), RDMA "/%s/parent",
			       nic->name);
	if (nic->pci)
		mori_root_list(root, &own, "%s/net", nic->pci->path);
	if (own.count && !nic->netdev[0]) {
		/* A bond that is down has no GID to name it. */
		if (mori_root_link_name(root, nic->netdev, sizeof(nic->netdev),
					"/sys/class/net/%s/master", own.names[0]) ||
		    !mori_root_exists(root, "/sys/class/net/%s/bonding", nic->netdev))
			MORI_COPY_TEXT(nic->netdev, own.names[0]);
	}
	mori_netdevs_add_ports(root, nic->netdev, &nic->ports);
	mori_names_free(&own);
}

static void read_device(const char *root, const struct mori_topo *topo, const char *name,
			struct mori_nic *nic)
{
	char path[PATH_MAX], layer[32];

	MORI_COPY_TEXT(nic->name, name);
	nic->has_device = true;
	/* Walking up finds the function of an auxiliary-bus device too. */
	if (!mori_root_resolve(root, path, RDMA "/%s", name))
		nic->pci = mori_pci_owner(&topo->pci, path);
	if (mori_root_exists(root, RDMA "/%s/parent", name))
		nic->pci = NULL;
	nic->port = choose_port(root, name);
	mori_root_read(root, layer, sizeof(layer), RDMA "/%s/ports/%d/link_layer", name, nic->port);
	nic->infiniband = !strcmp(layer, "InfiniBand");
	nic->has_gid = !mori_gid_read(root, name, nic->port, nic->infiniband ? 0 : MORI_GID_BEST,
				      &nic->gid);
	find_netdevs(root, nic);
}

static void find_device_nodes(const char *root, struct mori_topo *topo)
{
	char device[MORI_NIC_NAME_SIZE];
	struct mori_names nodes;

	mori_root_list(root, &nodes, VERBS);
	for (size_t i = 0; i < nodes.count; i++) {
		if (mori_root_read(root, device, sizeof(device), VERBS "/%s/ibdev", nodes.names[i]))
			continue;
		for (size_t n = 0; n < topo->nic_count; n++)
			if (!strcmp(topo->nics[n].name, device))
				MORI_COPY_TEXT(topo->nics[n].uverbs, nodes.names[i]);
	}
	mori_names_free(&nodes);
}

/* The second port of a RoCE bond has no RDMA device, and needs none. */
static bool is_covered(const struct mori_topo *topo, const struct mori_nic *bare)
{
	for (size_t i = 0; i < topo->nic_count; i++) {
		const struct mori_nic *nic = &topo->nics[i];

		if (nic->pci == bare->pci)
			return true;
		if (nic->has_device && nic->pci && nic->pci->parent == bare->pci->parent &&
		    bare->ports.count && mori_netdevs_has(&nic->ports, bare->ports.names[0]))
			return true;
	}
	return false;
}

static void add_bare_functions(const struct mori_topo_config *config, struct mori_topo *topo)
{
	for (size_t i = 0; config->is_rdma_model && i < topo->pci.count; i++) {
		const struct mori_pci *function = &topo->pci.functions[i];
		struct mori_nic nic = { .pci = function, .port = 1 };

		/* A VF without a device here has been given to a guest or another pod. */
		if (function->virtual_function ||
		    !config->is_rdma_model(function->vendor, function->device))
			continue;
		MORI_COPY_TEXT(nic.name, function->address);
		find_netdevs(config->root, &nic);
		if (!is_covered(topo, &nic))
			topo->nics[topo->nic_count++] = nic;
	}
}

static void mark_default_route(const char *root, struct mori_topo *topo)
{
	struct mori_netdevs routed, ports = { 0 };

	mori_netdevs_of_default_route(root, &routed);
	for (int i = 0; i < routed.count; i++)
		mori_netdevs_add_ports(root, routed.names[i], &ports);
	for (size_t n = 0; n < topo->nic_count; n++)
		for (int i = 0; i < ports.count; i++)
			if (mori_netdevs_has(&topo->nics[n].ports, ports.names[i]))
				topo->nics[n].default_route = true;
}

static int compare_nics(const void *a, const void *b)
{
	const struct mori_nic *left = a, *right = b;

	/* A position is a rail, so it must not change when a device is renamed. */
	if (left->pci == right->pci && strcmp(left->netdev, right->netdev))
		return strverscmp(left->netdev, right->netdev);
	if (left->pci == right->pci)
		return strverscmp(left->name, right->name);
	if (!left->pci || !right->pci)
		return left->pci ? -1 : 1;
	return left->pci < right->pci ? -1 : 1;
}

int mori_topo_read(const struct mori_topo_config *config, struct mori_topo *topo)
{
	struct mori_names devices;
	int err;

	*topo = (struct mori_topo){ 0 };
	err = mori_pci_read(config->root, &topo->pci);
	if (err)
		return err;
	err = mori_root_list(config->root, &devices, RDMA);
	if (err && err != -ENOENT) {
		mori_topo_free(topo);
		return mori_log_errno(err, "list " RDMA);
	}
	topo->nics = calloc(devices.count + topo->pci.count + 1, sizeof(*topo->nics));
	topo->gpus = calloc(topo->pci.count + 1, sizeof(*topo->gpus));
	if (!topo->nics || !topo->gpus) {
		mori_names_free(&devices);
		mori_topo_free(topo);
		return mori_log_errno(ENOMEM, "list NICs and GPUs");
	}
	for (size_t i = 0; i < topo->pci.count; i++)
		if (mori_pci_is_gpu(&topo->pci.functions[i]))
			topo->gpus[topo->gpu_count++] = &topo->pci.functions[i];
	for (size_t i = 0; i < devices.count; i++)
		read_device(config->root, topo, devices.names[i], &topo->nics[topo->nic_count++]);
	mori_names_free(&devices);
	find_device_nodes(config->root, topo);
	add_bare_functions(config, topo);
	qsort(topo->nics, topo->nic_count, sizeof(*topo->nics), compare_nics);
	mark_default_route(config->root, topo);
	mori_topo_choose_fabric(config, topo);
	return 0;
}

void mori_topo_free(struct mori_topo *topo)
{
	mori_pci_free(&topo->pci);
	free(topo->nics);
	free(topo->gpus);
	*topo = (struct mori_topo){ 0 };
}

const struct mori_nic *mori_topo_nic_of_gpu(const struct mori_topo *topo, size_t gpu)
{
	int *takers = calloc(topo->nic_count + 1, sizeof(*takers));
	const struct mori_nic *best = NULL;

	for (size_t g = 0; takers && g <= gpu; g++) {
		long best_score = LONG_MIN;

		for (size_t n = 0; n < topo->nic_count; n++) {
			const struct mori_nic *nic = &topo->nics[n];
			long score = -takers[n];

			if (nic->incidental)
				continue;
			if (nic->pci)
				score += 2048L * mori_pci_closeness(topo->gpus[g], nic->pci) +
					 1024L * (topo->gpus[g]->numa == nic->pci->numa);
			if (score > best_score) {
				best_score = score;
				best = nic;
			}
		}
		if (best)
			takers[best - topo->nics]++;
	}
	free(takers);
	return best;
}

/* In CPX and the like, HIP puts a partition's number in place of the function, as sysfs does not.
 */
static size_t find_gpu(const struct mori_topo *topo, const char *address)
{
	size_t slot_length = strcspn(address, ".") + 1, found = topo->gpu_count;

	for (size_t g = topo->gpu_count; g--;) {
		if (!strcmp(topo->gpus[g]->address, address))
			return g;
		if (!strncmp(topo->gpus[g]->address, address, slot_length))
			found = g;
	}
	return found;
}

const struct mori_pci *mori_topo_gpu_of_pci(const struct mori_topo *topo, const char *address)
{
	size_t gpu = find_gpu(topo, address);

	return gpu < topo->gpu_count ? topo->gpus[gpu] : NULL;
}

const struct mori_nic *mori_topo_nic_of_pci(const struct mori_topo *topo, const char *address)
{
	size_t gpu = find_gpu(topo, address);

	return gpu < topo->gpu_count ? mori_topo_nic_of_gpu(topo, gpu) : NULL;
}
