/* The PCIe functions on the path of each GPU and fabric NIC: their links, settings and errors. */
#include <pci/pci.h>
#include <setjmp.h>

#include "cli/collect/node.h"
#include "cli/util/lines.h"
#include "runtime/base/root.h"

#define EXTENDED_SPACE 0x100
/* Bits of Device Capabilities 2, which older libpci does not name. */
#define ROUTES_ATOMICS 0x40
#define COMPLETES_ATOMICS 0x180

/* libpci's error handler must not return, and its own would end the program. */
static _Thread_local jmp_buf on_error;

static __attribute__((noreturn)) void give_up(char *format MORI_UNUSED, ...)
{
	longjmp(on_error, 1);
}

static void keep_quiet(char *format MORI_UNUSED, ...)
{
}

static struct pci_access *open_bus(const char *root)
{
	struct pci_access *bus = pci_alloc();
	char *path = mori_format("%s/sys/bus/pci", root);

	bus->method = PCI_ACCESS_SYS_BUS_PCI;
	bus->error = give_up;
	bus->warning = keep_quiet;
	pci_set_param(bus, "sysfs.path", path);
	/* libpci leaks a udev context at each lookup there; pci.ids has the same names. */
	pci_set_param(bus, "hwdb.disable", "1");
	free(path);
	if (setjmp(on_error))
		return NULL;
	pci_init(bus);
	return bus;
}

static bool can_read(struct pci_dev *device, int at)
{
	u8 word[4];

	return pci_read_block(device, at, word, sizeof(word));
}

static void describe_express(struct pci_dev *device, int at, json_t *facts)
{
	unsigned int control = pci_read_word(device, at + PCI_EXP_DEVCTL);
	unsigned int able = pci_read_long(device, at + PCI_EXP_DEVCAP);
	bool second_version = (pci_read_word(device, at + PCI_EXP_FLAGS) & PCI_EXP_FLAGS_VERS) > 1;
	unsigned int more = second_version ? pci_read_long(device, at + PCI_EXP_DEVCAP2) : 0;

	mori_fact_set_int(facts, PCIE_PAYLOAD, 128 << ((control & PCI_EXP_DEVCTL_PAYLOAD) >> 5));
	mori_fact_set_int(facts, PCIE_MAX_PAYLOAD, 128 << (able & PCI_EXP_DEVCAP_PAYLOAD));
	mori_fact_set_int(facts, PCIE_READ_REQUEST,
			  128 << ((control & PCI_EXP_DEVCTL_READRQ) >> 12));
	mori_fact_set_bool(facts, PCIE_RELAXED_ORDERING, control & PCI_EXP_DEVCTL_RELAXED);
	mori_fact_set_bool(facts, PCIE_ROUTES_ATOMICS, more & ROUTES_ATOMICS);
	mori_fact_set_bool(facts, PCIE_COMPLETES_ATOMICS,
			   (more & COMPLETES_ATOMICS) == COMPLETES_ATOMICS);
}

static void describe_config(struct pci_dev *device, json_t *facts)
{
	struct pci_cap *found = pci_find_cap(device, PCI_CAP_ID_EXP, PCI_CAP_NORMAL);

	mori_fact_set(facts, PCIE_CONFIG, json_object());
	if (found)
		describe_express(device, found->addr, facts);
	if (!can_read(device, EXTENDED_SPACE)) {
		mori_fact_set_unread(facts, PCIE_ACS,
				     "extended configuration space is not visible");
		return;
	}
	found = pci_find_cap(device, PCI_EXT_CAP_ID_ACS, PCI_CAP_EXTENDED);
	mori_fact_set_int(facts, PCIE_ACS,
			  found ? pci_read_word(device, found->addr + PCI_ACS_CTRL) : 0);
}

static void read_config(struct pci_dev *device, bool virtual_function, json_t *facts)
{
	if (!can_read(device, 0))
		return;
	/* A virtual function reads all ones here by design. */
	mori_fact_set_bool(facts, PCIE_FELL_OFF,
			   !virtual_function && pci_read_word(device, PCI_VENDOR_ID) == 0xffff);
	if (mori_fact_true(facts, PCIE_FELL_OFF))
		mori_fact_set_unread(facts, PCIE_CONFIG, "the device does not answer");
	else if (can_read(device, EXTENDED_SPACE - 4))
		describe_config(device, facts);
	else
		mori_unread_needs_root(mori_fact_set_unread(
			facts, PCIE_CONFIG, "only root may read PCI configuration space"));
}

static void ask_libpci(struct pci_access *bus, const struct mori_pci *function, bool with_name,
		       json_t *facts)
{
	struct pci_dev *volatile device = NULL;
	char *address = mori_format("%s", function->address), name[256];
	struct pci_filter place;

	mori_fact_set_unread(facts, PCIE_CONFIG, "libpci cannot read its configuration space");
	if (bus && !setjmp(on_error)) {
		pci_filter_init(bus, &place);
		if (!pci_filter_parse_slot(&place, address)) {
			device = pci_get_dev(bus, place.domain, place.bus, place.slot, place.func);
			read_config(device, function->virtual_function, facts);
		}
		if (with_name)
			mori_fact_set_text(
				facts, PCIE_NAME,
				pci_lookup_name(bus, name, sizeof(name),
						PCI_LOOKUP_DEVICE | PCI_LOOKUP_NO_NUMBERS,
						function->vendor, function->device));
	}
	if (device)
		pci_free_dev(device);
	free(address);
}

static void read_link(const char *root, const struct mori_pci *function, const char *file,
		      enum mori_fact fact, json_t *facts)
{
	char text[64];
	int err = mori_root_read(root, text, sizeof(text), "%s/%s", function->path, file);

	/* A function with no link of its own reads "Unknown" and a width of 0 or 255. */
	if (!err && strtod(text, NULL) > 0 && strtod(text, NULL) < 255)
		mori_fact_set_real(facts, fact, strtod(text, NULL));
	else
		mori_fact_set_unread(facts, fact, "%s of %s: %s", file, function->address,
				     err ? strerror(-err) : text);
}

static void read_errors(const char *root, const struct mori_pci *function, const char *label,
			enum mori_fact fact, json_t *facts)
{
	MORI_AUTO_FREE char *path =
		mori_format("%s/aer_dev_%s", function->path, mori_fact_key(fact));
	MORI_AUTO_FREE char *total = mori_find_line(root, path, label);
	long count;

	if (total && !mori_parse_long(total, 0, LONG_MAX, &count))
		mori_fact_set_int(facts, fact, count);
}

static void read_iommu(const char *root, const struct mori_pci *function, json_t *facts)
{
	if (mori_root_exists(root, "%s/iommu_group", function->path))
		mori_fact_read(facts, PCIE_IOMMU, root, "%s/iommu_group/type", function->path);
	else
		mori_fact_set_text(facts, PCIE_IOMMU, "off");
}

static void describe_path(const char *root, struct pci_access *bus, const struct mori_pci *end,
			  json_t *all)
{
	for (const struct mori_pci *function = end;
	     function && !json_object_get(all, function->address); function = function->parent) {
		json_t *facts = mori_json_add_object(all, function->address);

		mori_fact_set_text(facts, PCIE_PARENT,
				   function->parent ? function->parent->address : NULL);
		read_iommu(root, function, facts);
		read_link(root, function, "current_link_speed", PCIE_SPEED, facts);
		read_link(root, function, "max_link_speed", PCIE_MAX_SPEED, facts);
		read_link(root, function, "current_link_width", PCIE_WIDTH, facts);
		read_link(root, function, "max_link_width", PCIE_MAX_WIDTH, facts);
		ask_libpci(bus, function, function == end, facts);
		mori_fact_set(facts, PCIE_AER, json_object());
		read_errors(root, function, "TOTAL_ERR_COR", PCIE_CORRECTABLE, facts);
		read_errors(root, function, "TOTAL_ERR_NONFATAL", PCIE_NONFATAL, facts);
		read_errors(root, function, "TOTAL_ERR_FATAL", PCIE_FATAL, facts);
	}
}

static const struct mori_pci *root_port_of(const struct mori_pci *function)
{
	while (function->parent)
		function = function->parent;
	return function;
}

/* Everything below a root port shares one payload size, so a drive or another card can limit it. */
static void find_payload_limits(struct pci_access *bus, const struct mori_pci_tree *tree,
				json_t *all)
{
	for (const struct mori_pci *function = tree->functions;
	     function < tree->functions + tree->count; function++) {
		json_t *root_port = json_object_get(all, root_port_of(function)->address);
		json_t *facts;
		long most;

		if (!mori_fact(root_port, PCIE_CONFIG) || function->virtual_function)
			continue;
		facts = json_incref(json_object_get(all, function->address));
		if (!facts)
			ask_libpci(bus, function, false, facts = json_object());
		most = mori_fact_int(facts, PCIE_MAX_PAYLOAD, LONG_MAX);
		if (most < mori_fact_int(root_port, PCIE_PAYLOAD_LIMIT, LONG_MAX)) {
			mori_fact_set_int(root_port, PCIE_PAYLOAD_LIMIT, most);
			mori_fact_set_text(root_port, PCIE_PAYLOAD_LIMITER, function->address);
		}
		json_decref(facts);
	}
}

void mori_collect_pcie(const struct mori_collection *node)
{
	json_t *all = mori_fact_set(node->facts, NODE_PCI, json_object());
	struct pci_access *bus = open_bus(node->root);
	const struct mori_topo *topo = node->topo;

	for (size_t i = 0; i < topo->nic_count; i++)
		if (!topo->nics[i].incidental)
			describe_path(node->root, bus, topo->nics[i].pci, all);
	for (size_t i = 0; i < topo->gpu_count; i++)
		describe_path(node->root, bus, topo->gpus[i], all);
	find_payload_limits(bus, &topo->pci, all);
	if (bus)
		pci_cleanup(bus);
}
