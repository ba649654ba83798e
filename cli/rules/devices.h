/* Finding one's way among a node's GPUs, NICs and PCI bridges, in its facts. */
#ifndef MORI_RULES_DEVICES_H
#define MORI_RULES_DEVICES_H

#include "cli/rules/rules.h"

#define MORI_MAX_PCI_DEPTH 32
#define MORI_ENDS_JOBS "(this ends every job on the node)"

/* The functions from a device up to its root port. Addresses and facts are borrowed. */
struct mori_path {
	const char *addresses[MORI_MAX_PCI_DEPTH];
	json_t *functions[MORI_MAX_PCI_DEPTH];
	int length; /* 0 if the device is not on the PCI bus */
};

/** mori_path_of() - the path of a GPU's or a fabric NIC's facts */
struct mori_path mori_path_of(const json_t *node, const json_t *device);

/** mori_path_find() - the place of @address in @path, or -1 */
int mori_path_find(const struct mori_path *path, const char *address);

/** mori_path_meets() - the place in @path of the lowest bridge that @other has too, or -1 */
int mori_path_meets(const struct mori_path *path, const struct mori_path *other);

bool mori_has_hardware_nic(const json_t *node);

/** mori_is_of_fabric_model() - whether some fabric NIC of @node is of @nic's model */
bool mori_is_of_fabric_model(const json_t *node, const json_t *nic);

/** mori_gpu_serves_jobs() - false for a console's GPU, a guest's, and any on a TCP-only machine */
bool mori_gpu_serves_jobs(const struct mori_run *run, const json_t *node, const json_t *gpu);

bool mori_gpu_is_amd(const json_t *gpu);
bool mori_has_amd_gpu(const struct mori_case *c);

/* Loops over the AMD GPUs that serve jobs on the case's node. */
#define mori_each_amd_gpu(gpu, c)                                                                  \
	mori_each_fact(gpu, (c)->node, NODE_GPUS)                                                  \
		if (mori_gpu_is_amd(gpu) && mori_gpu_serves_jobs((c)->run, (c)->node, gpu))

/**
 * mori_advice_for() - the advice that fits where the case's node runs its jobs
 * @host: also for Apptainer, which passes on the host's limits and devices
 */
const char *mori_advice_for(const struct mori_case *c, const char *host, const char *container,
			    const char *pod);

/** mori_rccl_uses_nic() - whether RCCL would send through @nic, given @node's variables */
bool mori_rccl_uses_nic(const json_t *node, const json_t *nic);

void mori_case_at_gpu(struct mori_case *c, const json_t *gpu);

/* For messages, so that the text report does not count NICs and GPUs together. */
static inline const char *mori_case_noun(const struct mori_case *c)
{
	return c->nic ? "NIC" : "GPU";
}

/** mori_judge_pci_devices() - call @judge for each fabric NIC and GPU on the bus */
void mori_judge_pci_devices(struct mori_case *c, void (*judge)(struct mori_case *c));

#endif
