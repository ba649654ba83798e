/* Step 5 again from GPU memory. It takes only paths that work from host memory. */
#include "cli/rules/faults.h"

#define GPUDIRECT_FIX                                                                              \
	"run 'sudo mori diagnose' on that node for ACS, IOMMU, peer memory and dma-buf"

static bool skip_without_gpu_pass(struct mori_case *c)
{
	if (c->run->mesh.tcp)
		mori_skip(c, "TCP does not send from GPU memory");
	else if (mori_skip_unprobed(c, true))
		return true;
	else if (mori_fact_true(c->run->facts, RUN_NO_GPU_MEMORY))
		mori_skip(c, "--no-gpu-mem leaves out GPU memory");
	else
		return false;
	return true;
}

static void judge_registration(struct mori_case *c, const json_t *gpu)
{
	const char *passed_over = mori_json_text(gpu, "passed_over", NULL);

	if (mori_json(gpu, "error"))
		mori_fail(c, "a GPUDirect fault: it cannot use the memory of GPU %s: %s",
			  mori_fact_text(gpu, DEVICE_PCI, "?"), mori_json_text(gpu, "error", ""));
	else if (mori_json(gpu, "unknown"))
		mori_unknown(c, "GPU memory was not tried: %s", mori_json_text(gpu, "unknown", ""));
	else if (passed_over)
		mori_pass(c, "it uses GPU memory through %s; %s",
			  mori_json_text(gpu, "method", "?"), passed_over);
	else if (mori_json(gpu, "method"))
		mori_pass(c, "it uses GPU memory through %s", mori_json_text(gpu, "method", "?"));
}

static void gpu_memory_registers(struct mori_case *c)
{
	const struct mori_mesh *mesh = &c->run->mesh;

	if (skip_without_gpu_pass(c))
		return;
	for (int port = 0; port < mesh->port_count; port++) {
		const json_t *gpu = mesh->ports[port].gpu;

		if (mori_mesh_is_fleet(mesh) &&
		    port == mesh->agents[mesh->ports[port].agent].first_port)
			mori_case_next(c);
		mori_case_at_port(c, port);
		if (mori_json(gpu, "skipped")) {
			c->device = NULL;
			mori_skip(c, "GPU memory was not tried: %s",
				  mori_json_text(gpu, "skipped", ""));
		} else if (!mesh->ports[port].error) {
			judge_registration(c, gpu);
		}
	}
}

static void reaches_from_gpu(struct mori_case *c, const struct mori_blame *blame, int port)
{
	if (blame->tallies[port].good)
		mori_pass(c, "its writes from GPU memory arrive");
	else if (mori_json(c->run->mesh.ports[port].gpu, "method"))
		mori_unknown(c, "it has no path to a NIC that can use GPU memory");
}

static void is_fast_from_gpu(struct mori_case *c, const struct mori_blame *blame, int port)
{
	if (blame->tallies[port].measured)
		mori_pass(c, "its rail is fast enough from GPU memory");
}

const struct mori_rule mori_gpu_pass_rules[] = {
	{ "fabric.gpu_memory", MORI_PER_RUN, gpu_memory_registers,
	  "a server starts without it, and aborts on its first transfer", GPUDIRECT_FIX,
	  "gpu,pcie" },
	{ "fabric.gpu_reach", MORI_PER_RUN, mori_report_faults,
	  "ACS or an IOMMU can stop a NIC from reaching a GPU's memory although it registers",
	  GPUDIRECT_FIX, "gpu,pcie",
	  MORI_FAULT_RULE({ MORI_ASK_PATH, .gpu = true }, NULL, reaches_from_gpu) },
	{ "fabric.gpu_data", MORI_PER_RUN, mori_report_faults,
	  "a wrong offset into a GPU's allocation moves the wrong bytes without an error",
	  GPUDIRECT_FIX, "gpu,pcie", MORI_FAULT_RULE({ MORI_ASK_DATA, .gpu = true }) },
	{ "fabric.gpu_load", MORI_PER_RUN, mori_report_faults,
	  "a path that breaks under load ends a job with 'retry exceeded'", GPUDIRECT_FIX,
	  "fabric.load,gpu,pcie", MORI_FAULT_RULE({ MORI_ASK_LOAD, .gpu = true }) },
	{ "fabric.gpu_bandwidth", MORI_PER_RUN, mori_report_faults,
	  "jobs send from GPU memory, which is slow if it travels through the CPU", GPUDIRECT_FIX,
	  "fabric.bandwidth,gpu,pcie",
	  MORI_FAULT_RULE({ MORI_ASK_BANDWIDTH, .gpu = true }, NULL, is_fast_from_gpu) },
	{ 0 },
};
