/* Selecting the fabric NICs, by excluding the incidental NICs in turn. */
#include "runtime/base/root.h"
#include "runtime/topo/topo.h"

#define MAX_CARDS_COUNTED 16

#define for_each_nic(nic, topo)                                                                    \
	for (struct mori_nic * (nic) = (topo)->nics; (nic) < (topo)->nics + (topo)->nic_count;     \
	     (nic)++)

bool mori_nic_is_named(const struct mori_nic *nic, const char *list)
{
	return mori_list_has(list, nic->name) || mori_list_has(list, nic->netdev) ||
	       (nic->pci && mori_list_has(list, nic->pci->address));
}

/* Whether two NICs are of one vendor, model and link layer. */
static bool same_kind(const struct mori_nic *a, const struct mori_nic *b)
{
	if (!a->pci || !b->pci)
		return a->pci == b->pci;
	/* A function whose driver failed cannot tell its link layer. */
	return a->pci->vendor == b->pci->vendor && a->pci->device == b->pci->device &&
	       (a->infiniband == b->infiniband || !a->has_device || !b->has_device);
}

static bool is_software(const char *root MORI_UNUSED, const struct mori_nic *nic)
{
	return !nic->pci;
}

static bool has_default_route(const char *root MORI_UNUSED, const struct mori_nic *nic)
{
	return nic->default_route;
}

static bool is_given_to_guest(const char *root MORI_UNUSED, const struct mori_nic *nic)
{
	return nic->pci && mori_list_has("vfio-pci,mlx5_vfio_pci,pci-stub", nic->pci->driver);
}

static bool is_virtual_function(const char *root MORI_UNUSED, const struct mori_nic *nic)
{
	return nic->pci && nic->pci->virtual_function;
}

static bool is_passed_in(const char *root, const struct mori_nic *nic)
{
	return nic->uverbs[0] && mori_root_exists(root, "/dev/infiniband/%s", nic->uverbs) &&
	       (nic->netdev[0] || nic->infiniband);
}

static bool is_not_a_passed_in_vf(const char *root, const struct mori_nic *nic)
{
	return !is_virtual_function(root, nic) || !is_passed_in(root, nic);
}

/* Excludes the candidates that pass @test, unless that would leave none. */
static void exclude(const char *root, struct mori_topo *topo,
		    bool (*test)(const char *root, const struct mori_nic *nic), const char *reason)
{
	bool any_left = false;

	for_each_nic(nic, topo)
		any_left |= !nic->incidental && !test(root, nic);
	for_each_nic(nic, topo)
		if (any_left && !nic->incidental && test(root, nic))
			nic->incidental = reason;
}

/* A pod sees every function in sysfs but can use only its VFs; a host uses its own functions. */
static void exclude_other_owners(const char *root, struct mori_topo *topo)
{
	bool owns_physical = false;

	for_each_nic(nic, topo)
		owns_physical |= nic->pci && !nic->pci->virtual_function && is_passed_in(root, nic);
	if (owns_physical)
		exclude(root, topo, is_virtual_function, "it is a virtual function of another NIC");
	else
		exclude(root, topo, is_not_a_passed_in_vf, "it was not passed into this container");
}

static bool is_nearest(const struct mori_topo *topo, const struct mori_pci *gpu,
		       const struct mori_nic *nic)
{
	int closeness = nic->pci && !nic->incidental ? mori_pci_closeness(gpu, nic->pci) : 0;

	if (!closeness)
		return false;
	for_each_nic(other, topo)
		if (other->pci && !other->incidental &&
		    mori_pci_closeness(gpu, other->pci) > closeness)
			return false;
	return true;
}

static int gpus_served_by_kind(const struct mori_topo *topo, const struct mori_nic *kind)
{
	int count = 0;

	for (size_t g = 0; g < topo->gpu_count; g++) {
		bool served = false;

		for_each_nic(nic, topo)
			served |= same_kind(nic, kind) && is_nearest(topo, topo->gpus[g], nic);
		count += served;
	}
	return count;
}

/* Where kinds share a GPU's switch, the kind that serves more GPUs is the fabric. */
static bool serves_a_gpu(struct mori_topo *topo, const struct mori_nic *nic)
{
	int own = gpus_served_by_kind(topo, nic);

	for (size_t g = 0; g < topo->gpu_count; g++) {
		bool beaten = false, tied = false;

		if (!is_nearest(topo, topo->gpus[g], nic))
			continue;
		for_each_nic(rival, topo) {
			if (same_kind(rival, nic) || !is_nearest(topo, topo->gpus[g], rival))
				continue;
			beaten |= gpus_served_by_kind(topo, rival) > own;
			tied |= gpus_served_by_kind(topo, rival) == own;
		}
		if (beaten)
			continue;
		if (tied)
			topo->basis = MORI_FABRIC_TIE;
		return true;
	}
	return false;
}

static bool keep_nearest(struct mori_topo *topo)
{
	bool tree_tells = false;

	for_each_nic(nic, topo)
		tree_tells |= gpus_served_by_kind(topo, nic) > 0;
	if (!tree_tells)
		return false;
	topo->basis = MORI_FABRIC_NEAREST;
	for_each_nic(nic, topo)
		if (!nic->incidental && !serves_a_gpu(topo, nic))
			nic->incidental = "other NICs serve the GPUs on the PCI tree";
	return true;
}

static int group_size(const struct mori_topo *topo, const struct mori_nic *kind)
{
	int count = 0;

	for_each_nic(nic, topo)
		count += !nic->incidental && same_kind(nic, kind);
	return count;
}

static void keep_largest(struct mori_topo *topo)
{
	int largest = 0, kept = 0;

	for_each_nic(nic, topo)
		largest = MAX(largest, group_size(topo, nic));
	for_each_nic(nic, topo) {
		if (nic->incidental)
			continue;
		if (group_size(topo, nic) < largest)
			nic->incidental = "it is not of the most common model";
		else
			kept++;
	}
	topo->basis = kept > largest ? MORI_FABRIC_TIE : MORI_FABRIC_LARGEST;
}

/* A tie between models gets one list for each model. */
static void number_kinds(struct mori_topo *topo)
{
	int count = 0;

	for_each_nic(nic, topo) {
		if (nic->incidental || nic->tie_choice)
			continue;
		count++;
		for_each_nic(other, topo)
			if (!other->incidental && !other->tie_choice && same_kind(nic, other))
				other->tie_choice = count;
	}
}

static bool same_card(const struct mori_nic *a, const struct mori_nic *b)
{
	return a->pci && b->pci &&
	       !strncmp(a->pci->address, b->pci->address, strcspn(a->pci->address, ".") + 1);
}

/* Whether @nic is a candidate that is nearest to @gpu; with NULL, anywhere. VFs are not cards. */
static bool is_beside(const struct mori_topo *topo, const struct mori_pci *gpu,
		      const struct mori_nic *nic)
{
	return nic->pci && !nic->pci->virtual_function && !nic->incidental &&
	       (!gpu || is_nearest(topo, gpu, nic));
}

static bool is_first_of_card(const struct mori_topo *topo, const struct mori_nic *nic)
{
	for (const struct mori_nic *other = topo->nics; other < nic; other++)
		if (is_beside(topo, NULL, other) && same_card(nic, other))
			return false;
	return true;
}

/* The cards beside @gpu; with @like, only those that have its model and subsystem id. */
static int count_cards(const struct mori_topo *topo, const struct mori_pci *gpu,
		       const struct mori_nic *like)
{
	int count = 0;

	for_each_nic(nic, topo)
		count += is_beside(topo, gpu, nic) && is_first_of_card(topo, nic) &&
			 (!like ||
			  (same_kind(nic, like) && nic->pci->subsystem == like->pci->subsystem));
	return count;
}

/* Of the cards beside @gpu, one whose subsystem id is the most common in the node; or NULL. */
static const struct mori_nic *commonest_card(const struct mori_topo *topo,
					     const struct mori_pci *gpu)
{
	const struct mori_nic *best = NULL;

	for_each_nic(nic, topo)
		if (is_beside(topo, gpu, nic) &&
		    (!best || count_cards(topo, NULL, nic) > count_cards(topo, NULL, best)))
			best = nic;
	return best;
}

/* How many cards of one subsystem id most GPUs have beside them; of two numbers, the smaller. */
static int typical_cards(const struct mori_topo *topo)
{
	int gpus_with[MAX_CARDS_COUNTED + 1] = { 0 }, typical = 1;

	for (size_t g = 0; g < topo->gpu_count; g++) {
		int count = count_cards(topo, topo->gpus[g], commonest_card(topo, topo->gpus[g]));

		gpus_with[MIN(count, MAX_CARDS_COUNTED)]++;
	}
	for (int count = 2; count <= MAX_CARDS_COUNTED; count++)
		if (gpus_with[count] > gpus_with[typical])
			typical = count;
	return typical;
}

static int count_gpus_sharing(const struct mori_topo *topo, const struct mori_nic *nic)
{
	int count = 0;

	for (size_t g = 0; g < topo->gpu_count; g++)
		count += is_nearest(topo, topo->gpus[g], nic);
	return count;
}

static void exclude_rarer_cards(struct mori_topo *topo, const struct mori_pci *gpu,
				const struct mori_nic *common)
{
	for_each_nic(nic, topo)
		if (is_beside(topo, gpu, nic) && same_kind(nic, common) &&
		    count_cards(topo, NULL, nic) < count_cards(topo, NULL, common))
			nic->incidental =
				"it is a spare card of the fabric's model, with another subsystem id";
}

/* Splits the cards beside @gpu into lists of @size, in the order of subsystem id and address. */
static void declare_tie(struct mori_topo *topo, const struct mori_pci *gpu, int size)
{
	topo->basis = MORI_FABRIC_TIE;
	for_each_nic(nic, topo) {
		int place = 0;

		if (!is_beside(topo, gpu, nic))
			continue;
		for_each_nic(other, topo)
			place += is_beside(topo, gpu, other) && is_first_of_card(topo, other) &&
				 !same_card(nic, other) &&
				 (other->pci->subsystem == nic->pci->subsystem
					  ? other < nic
					  : other->pci->subsystem < nic->pci->subsystem);
		nic->tie_choice = 1 + place / size;
	}
}

/*
 * One PCI id covers cards of several speeds and port counts, so a storage or front-end card can
 * have the fabric's. Only a switch with more cards than GPUs, and than most switches have, is in
 * doubt: a replacement with another subsystem id is still a fabric NIC.
 */
static void exclude_spare_cards(struct mori_topo *topo)
{
	int typical = typical_cards(topo);

	for (size_t g = 0; g < topo->gpu_count; g++) {
		const struct mori_pci *gpu = topo->gpus[g];
		const struct mori_nic *common = commonest_card(topo, gpu);
		int needed = common ? MAX(typical, count_gpus_sharing(topo, common)) : 0;

		if (!needed || count_cards(topo, gpu, NULL) <= needed)
			continue;
		if (count_cards(topo, gpu, common) >= needed)
			exclude_rarer_cards(topo, gpu, common);
		if (count_cards(topo, gpu, NULL) > needed)
			declare_tie(topo, gpu, needed);
	}
}

/* Without a tree, cards are spare if the commonest subsystem id has one for each GPU. */
static void exclude_spare_cards_of_vm(struct mori_topo *topo)
{
	const struct mori_nic *common = commonest_card(topo, NULL);

	if (common && count_cards(topo, NULL, common) == (int)topo->gpu_count)
		exclude_rarer_cards(topo, NULL, common);
}

void mori_topo_choose_fabric(const struct mori_topo_config *config, struct mori_topo *topo)
{
	const char *list = config->devices ? config->devices + strspn(config->devices, " \t") : "";
	bool excluding = *list == '^';

	if (*list && !excluding) {
		topo->basis = MORI_FABRIC_NAMED;
		for_each_nic(nic, topo)
			if (!mori_nic_is_named(nic, list))
				nic->incidental = "it is not in the device list";
		return;
	}
	exclude(config->root, topo, is_given_to_guest, "it is given to a virtual machine");
	exclude_other_owners(config->root, topo);
	/* User-excluded NICs go last, so that excluding one does not promote a management port. */
	exclude(config->root, topo, has_default_route, "it carries the default route");
	exclude(config->root, topo, is_software, "it is a software device");
	if (!keep_nearest(topo))
		keep_largest(topo);
	if (topo->basis == MORI_FABRIC_TIE)
		number_kinds(topo);
	else if (topo->basis == MORI_FABRIC_NEAREST)
		exclude_spare_cards(topo);
	else
		exclude_spare_cards_of_vm(topo);
	if (!excluding)
		return;
	for_each_nic(nic, topo)
		if (mori_nic_is_named(nic, list + 1))
			nic->incidental = "the device list leaves it out";
	if (topo->basis == MORI_FABRIC_TIE)
		topo->basis = MORI_FABRIC_NAMED;
}
