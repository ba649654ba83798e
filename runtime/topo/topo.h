/* A node's NICs and GPUs, and which NICs form the fabric. Devices are known by id, not name. */
#ifndef MORI_TOPO_TOPO_H
#define MORI_TOPO_TOPO_H

#include "runtime/topo/gid.h"
#include "runtime/topo/netdev.h"
#include "runtime/topo/pci.h"

#define MORI_NIC_NAME_SIZE 64

struct mori_nic {
	/* The RDMA name, or the PCI address without an RDMA device. */
	char name[MORI_NIC_NAME_SIZE];
	bool has_device;
	const struct mori_pci *pci; /* NULL for a software device */
	int port;
	bool infiniband;
	char uverbs[32]; /* its node under /dev/infiniband; "" if the kernel has none */
	bool has_gid;
	struct mori_gid gid;	   /* the best one */
	char netdev[IF_NAMESIZE];  /* holds its addresses; may be a bond or a VLAN */
	struct mori_netdevs ports; /* the physical interfaces under that */
	bool default_route;
	const char *incidental; /* why it is not a fabric NIC; NULL if it is one */
	int tie_choice;		/* in a tie, the NIC's list, from 1; 0 if it is in all */
};

enum mori_fabric_basis {
	MORI_FABRIC_NAMED,   /* by the user */
	MORI_FABRIC_NEAREST, /* to the GPUs on the PCI tree */
	MORI_FABRIC_LARGEST, /* group of one vendor, model and link layer */
	MORI_FABRIC_TIE,     /* several groups were as likely, and all are in */
};

struct mori_topo {
	struct mori_pci_tree pci;
	const struct mori_pci **gpus;
	size_t gpu_count;
	struct mori_nic *nics; /* in PCI order, software devices last */
	size_t nic_count;
	enum mori_fabric_basis basis;
};

struct mori_topo_config {
	const char *root;    /* "" for the running machine */
	const char *devices; /* "a,b" or "^a,b", by RDMA name, interface or PCI address; or NULL */
	/* Whether a model has an RDMA device. With NULL, NICs that lack it are not listed. */
	bool (*is_rdma_model)(int vendor, int device);
};

/** mori_topo_read() - returns 0 or a logged -errno; release with mori_topo_free() */
int mori_topo_read(const struct mori_topo_config *config, struct mori_topo *topo);
void mori_topo_free(struct mori_topo *topo);

/** mori_topo_choose_fabric() - set @topo's basis and each NIC's incidental; part of reading */
void mori_topo_choose_fabric(const struct mori_topo_config *config, struct mori_topo *topo);

/** mori_nic_is_named() - whether @list has the NIC's RDMA name, interface or PCI address */
bool mori_nic_is_named(const struct mori_nic *nic, const char *list);

/**
 * mori_topo_nic_of_gpu() - the fabric NIC that GPU number @gpu of @topo should use, or NULL
 *
 * GPUs in order each take the nearest NIC that the fewest others have taken.
 */
const struct mori_nic *mori_topo_nic_of_gpu(const struct mori_topo *topo, size_t gpu);

/** mori_topo_nic_of_pci() - the same for the GPU at a PCI @address, if there is one */
const struct mori_nic *mori_topo_nic_of_pci(const struct mori_topo *topo, const char *address);

/** mori_topo_gpu_of_pci() - the GPU that HIP or CUDA reports at @address, or a partition of; or
 * NULL */
const struct mori_pci *mori_topo_gpu_of_pci(const struct mori_topo *topo, const char *address);

#endif
