/* Whether kernels could drive a NIC themselves. Only a job that asks for it fails without. */
#include "cli/rules/devices.h"
#include "runtime/topo/quirks.h"

static const char *find_lack(const struct mori_case *c)
{
	long vendor = strtol(mori_fact_text(c->nic, DEVICE_MODEL, ""), NULL, 16);
	const char *lack = mori_nic_quirks_of_vendor(vendor)->ibgda_lack;

	if (lack)
		return lack;
	if (mori_fact_false(c->nic, NIC_ATOMICS))
		return "it has no RDMA atomics";
	if (mori_has_amd_gpu(c) && mori_fact_is(c->node, SOFTWARE_AMDGPU, "in-tree"))
		return "the kernel's own amdgpu cannot map a NIC's doorbell, and amdgpu-dkms can";
	return NULL;
}

static void nic_allows_ibgda(struct mori_case *c)
{
	bool is_selected = mori_same(mori_node_env(c->node, "MORI_SHMEM_TRANSPORT", ""), "ibgda");
	const char *lack = find_lack(c);

	if (lack && is_selected)
		mori_fail(c, "MORI_SHMEM_TRANSPORT is ibgda, but %s", lack);
	else if (lack)
		mori_info(c, "IBGDA is not possible: %s", lack);
	else if (mori_has_amd_gpu(c) && mori_fact(c->node, SOFTWARE_AMDGPU) &&
		 mori_fact(c->nic, NIC_ATOMICS))
		mori_pass(c, "it and amdgpu have what IBGDA needs");
	else
		mori_info(
			c,
			"IBGDA may be possible; 'MORI_SHMEM_TRANSPORT=ibgda mori check' tries it");
}

const struct mori_rule mori_ibgda_rules[] = {
	{ "nic.ibgda", MORI_PER_NIC, nic_allows_ibgda,
	  "a job that asks for IBGDA does not start where its kernels cannot drive the NIC",
	  "unset MORI_SHMEM_TRANSPORT, so that jobs use the proxy" },
	{ 0 },
};
