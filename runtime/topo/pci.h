/* The PCI tree, from sysfs. */
#ifndef MORI_TOPO_PCI_H
#define MORI_TOPO_PCI_H

#include <stdbool.h>
#include <stddef.h>

#define MORI_PCI_AMD 0x1002
#define MORI_PCI_NVIDIA 0x10de

struct mori_pci {
	char address[20]; /* such as 0000:06:00.0 */
	char *path;	  /* under /sys/devices */
	char driver[32];  /* "" if none is bound */
	int vendor, device, subsystem, class_code;
	int numa; /* -1 if unknown */
	bool virtual_function;
	const struct mori_pci *parent; /* the bridge above; NULL on a root bus */
};

struct mori_pci_tree {
	struct mori_pci *functions; /* in address order */
	size_t count;
};

/** mori_pci_read() - returns 0 or -errno; a machine without PCI has an empty tree */
int mori_pci_read(const char *root, struct mori_pci_tree *tree);
void mori_pci_free(struct mori_pci_tree *tree);

const struct mori_pci *mori_pci_find(const struct mori_pci_tree *tree, const char *address);

/** mori_pci_owner() - the nearest function above a resolved sysfs @path, or NULL */
const struct mori_pci *mori_pci_owner(const struct mori_pci_tree *tree, const char *path);

bool mori_pci_is_gpu(const struct mori_pci *function);

/**
 * mori_pci_closeness() - the depth of two functions' common bridge: 0 if none, more is nearer
 *
 * Counting hops would penalise a card that has a switch of its own inside.
 */
int mori_pci_closeness(const struct mori_pci *a, const struct mori_pci *b);

#endif
