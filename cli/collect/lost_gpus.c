/* A GPU that fell off the PCI bus leaves its PCIe switch and its NIC behind. */
#include "cli/collect/gpus.h"

#define CLASS_PCI_BRIDGE 0x0604
/* A root port is the first bridge of a path, and a switch the second. */
#define SWITCH_DEPTH 2

static bool same_ids(const struct mori_pci *a, const struct mori_pci *b)
{
	return a && b && a->vendor == b->vendor && a->device == b->device;
}

static int closeness_to_gpus(const struct mori_topo *topo, const struct mori_pci *function)
{
	int best = 0;

	for (size_t i = 0; i < topo->gpu_count; i++)
		best = MAX(best, mori_pci_closeness(topo->gpus[i], function));
	return best;
}

/* The bridge above @function that is number @depth from the CPU, or NULL. */
static const struct mori_pci *bridge_at(const struct mori_pci *function, int depth)
{
	const struct mori_pci *bridge = function->parent;
	int above = mori_pci_closeness(function, function);

	if (above < depth)
		return NULL;
	while (above-- > depth)
		bridge = bridge->parent;
	return bridge;
}

/* Whether the same card, under the same kind of switch, has a GPU beside it elsewhere. */
static bool has_twin_with_gpu(const struct mori_topo *topo, const struct mori_pci *nic)
{
	for (size_t i = 0; i < topo->nic_count; i++) {
		const struct mori_pci *twin = topo->nics[i].pci;
		int depth = same_ids(twin, nic) && twin->subsystem == nic->subsystem
				    ? closeness_to_gpus(topo, twin)
				    : 0;

		if (depth >= SWITCH_DEPTH &&
		    same_ids(bridge_at(twin, depth), bridge_at(nic, depth)))
			return true;
	}
	return false;
}

/* An AMD GPU's package has bridges of its own, which can stay when the GPU has gone. */
static bool is_beside_gpu_bridge(const struct mori_topo *topo, const struct mori_pci *nic)
{
	for (size_t i = 0; i < topo->pci.count; i++) {
		const struct mori_pci *function = &topo->pci.functions[i];

		if (function->vendor == MORI_PCI_AMD &&
		    function->class_code >> 8 == CLASS_PCI_BRIDGE &&
		    mori_pci_closeness(function, nic) >= SWITCH_DEPTH)
			return true;
	}
	return false;
}

void mori_collect_lost_gpus(const struct mori_collection *node)
{
	const struct mori_topo *topo = node->topo;
	MORI_AUTO_JSON json_t *names = json_array();

	for (const struct mori_nic *nic = topo->nics; nic < topo->nics + topo->nic_count; nic++)
		if (nic->pci && !nic->pci->virtual_function && !nic->default_route &&
		    closeness_to_gpus(topo, nic->pci) < SWITCH_DEPTH &&
		    (has_twin_with_gpu(topo, nic->pci) || is_beside_gpu_bridge(topo, nic->pci)))
			json_array_append_new(names, mori_json_new_text(nic->name));
	if (json_array_size(names))
		mori_fact_set(node->facts, NODE_NICS_WITHOUT_GPU, json_incref(names));
}
