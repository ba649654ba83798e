#include "runtime/topo/pci.h"

#include <stdlib.h>

#include "runtime/base/log.h"
#include "runtime/base/root.h"

#define CLASS_DISPLAY 0x03
#define CLASS_ACCELERATOR 0x1200

static int read_number(const char *root, const char *path, const char *file)
{
	long value;

	return mori_root_read_long(root, &value, "%s/%s", path, file) ? -1 : (int)value;
}

static int read_function(const char *root, const char *address, struct mori_pci *function)
{
	char path[PATH_MAX];
	int err = mori_root_resolve(root, path, "/sys/bus/pci/devices/%s", address);

	if (err)
		return err;
	function->path = strdup(path);
	if (!function->path)
		return -ENOMEM;
	MORI_COPY_TEXT(function->address, address);
	function->vendor = read_number(root, path, "vendor");
	function->device = read_number(root, path, "device");
	function->subsystem = read_number(root, path, "subsystem_device");
	function->class_code = read_number(root, path, "class");
	function->numa = read_number(root, path, "numa_node");
	function->virtual_function = mori_root_exists(root, "%s/physfn", path);
	mori_root_link_name(root, function->driver, sizeof(function->driver), "%s/driver", path);
	return 0;
}

static int compare_addresses(const void *a, const void *b)
{
	return strcmp(((const struct mori_pci *)a)->address, ((const struct mori_pci *)b)->address);
}

int mori_pci_read(const char *root, struct mori_pci_tree *tree)
{
	struct mori_names list;
	int err = mori_root_list(root, &list, "/sys/bus/pci/devices");

	*tree = (struct mori_pci_tree){ 0 };
	if (err)
		return err == -ENOENT ? 0 : mori_log_errno(err, "list the PCI bus");
	tree->functions = calloc(list.count + 1, sizeof(*tree->functions));
	err = tree->functions ? 0 : -ENOMEM;
	for (size_t i = 0; i < list.count && !err; i++) {
		err = read_function(root, list.names[i], &tree->functions[tree->count]);
		if (!err)
			tree->count++;
		else if (err == -ENOENT) /* unplugged since the listing */
			err = 0;
	}
	mori_names_free(&list);
	if (err) {
		mori_pci_free(tree);
		return mori_log_errno(err, "read the PCI bus");
	}
	qsort(tree->functions, tree->count, sizeof(*tree->functions), compare_addresses);
	for (size_t i = 0; i < tree->count; i++)
		tree->functions[i].parent = mori_pci_owner(tree, tree->functions[i].path);
	return 0;
}

void mori_pci_free(struct mori_pci_tree *tree)
{
	for (size_t i = 0; tree->functions && i < tree->count; i++)
		free(tree->functions[i].path);
	free(tree->functions);
	*tree = (struct mori_pci_tree){ 0 };
}

const struct mori_pci *mori_pci_find(const struct mori_pci_tree *tree, const char *address)
{
	struct mori_pci key = { 0 };

	if (!tree->count)
		return NULL;
	MORI_COPY_TEXT(key.address, address);
	return bsearch(&key, tree->functions, tree->count, sizeof(key), compare_addresses);
}

const struct mori_pci *mori_pci_owner(const struct mori_pci_tree *tree, const char *path)
{
	char above[PATH_MAX], *slash;

	MORI_COPY_TEXT(above, path);
	while ((slash = strrchr(above, '/'))) {
		const struct mori_pci *function;

		*slash = '\0';
		function = mori_pci_find(tree, basename(above));
		/* The path test keeps a strange tree from holding a cycle. */
		if (function && !strcmp(function->path, above))
			return function;
	}
	return NULL;
}

bool mori_pci_is_gpu(const struct mori_pci *function)
{
	return (function->vendor == MORI_PCI_AMD || function->vendor == MORI_PCI_NVIDIA) &&
	       !function->virtual_function &&
	       (function->class_code >> 16 == CLASS_DISPLAY ||
		function->class_code >> 8 == CLASS_ACCELERATOR);
}

/* The lowest bridge above both functions; NULL if only the CPU joins them. */
static const struct mori_pci *common_bridge(const struct mori_pci *a, const struct mori_pci *b)
{
	for (const struct mori_pci *left = a->parent; left; left = left->parent)
		for (const struct mori_pci *right = b->parent; right; right = right->parent)
			if (left == right)
				return left;
	return NULL;
}

int mori_pci_closeness(const struct mori_pci *a, const struct mori_pci *b)
{
	int depth = 0;

	for (const struct mori_pci *up = common_bridge(a, b); up; up = up->parent)
		depth++;
	return depth;
}
