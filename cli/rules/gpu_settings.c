/* Whether a node's GPUs of one model are built and set alike. What all of them share is no fault.
 */
#include "cli/model/gpu.h"
#include "cli/rules/devices.h"
#include "cli/rules/expectations.h"
#include "cli/rules/gpu_traits.h"

/* Firmware keeps a little of the memory, and not always as much. */
#define FULL_CAPACITY 0.98

struct sibling {
	const json_t *gpu;
	struct mori_gpu_value value;
	double rank; /* its capacity, or else how many GPUs have its value */
	int alike;   /* how many GPUs have its value */
};

struct siblings {
	const struct mori_gpu_trait *trait;
	struct sibling *first, *end;
};

static bool in_one_group(const struct sibling *a, const struct sibling *b)
{
	return !strcmp(a->value.group, b->value.group);
}

static bool is_firmware_part(const struct mori_gpu_trait *trait)
{
	return trait->fact >= GPU_FIRMWARE_SMC && trait->fact <= GPU_FIRMWARE_XGMI;
}

static void report_absent(struct mori_case *c, const struct mori_gpu_trait *trait)
{
	if (is_firmware_part(trait))
		mori_known(c, c->gpu, GPU_FIRMWARE, "its firmware");
	else if (trait->kind != MORI_GPU_PARTITIONS || !mori_gpu_is_before_mi300(c->gpu))
		mori_unknown(c, "its %s is unknown: %s", trait->words,
			     mori_fact_why(c->gpu, trait->fact));
}

static void list_siblings(struct mori_case *c, struct siblings *all)
{
	mori_each_amd_gpu(gpu, c) {
		if (!mori_fact_is(gpu, DEVICE_DRIVER, "amdgpu"))
			continue;
		mori_case_at_gpu(c, gpu);
		if (mori_gpu_trait_value(all->trait, gpu, &all->end->value))
			all->end++->gpu = gpu;
		else
			report_absent(c, all->trait);
	}
	for (struct sibling *one = all->first; one < all->end; one++) {
		one->alike = 0;
		for (const struct sibling *other = all->first; other < all->end; other++)
			one->alike += in_one_group(one, other) &&
				      !strcmp(one->value.text, other->value.text);
		one->rank = all->trait->kind == MORI_GPU_CAPACITY
				    ? mori_fact_real(one->gpu, all->trait->fact, -1)
				    : one->alike;
	}
}

/* The GPU whose value @one should have: the largest capacity, or else the commonest value. */
static const struct sibling *find_model(const struct siblings *all, const struct sibling *one)
{
	const struct sibling *model = NULL;

	for (const struct sibling *other = all->first; other < all->end; other++)
		if (in_one_group(one, other) && (!model || other->rank > model->rank))
			model = other;
	return model ? model : one;
}

static void advise(struct mori_case *c, enum mori_fact fact, const struct sibling *model)
{
	const char *address = mori_shell_word(c, mori_fact_text(c->gpu, DEVICE_PCI, "?"));
	const char *value = mori_shell_word(c, model->value.text);

	if (fact == GPU_POWER_CAP)
		mori_fix(c, "echo %.0f | sudo tee /sys/bus/pci/devices/%s/hwmon/hwmon*/power1_cap",
			 1e6 * mori_fact_real(model->gpu, fact, -1), address);
	else if (fact == GPU_PERFORMANCE_LEVEL)
		mori_fix(
			c,
			"echo %s | sudo tee /sys/bus/pci/devices/%s/power_dpm_force_performance_level",
			value, address);
	else if (fact == GPU_PARTITIONING)
		mori_fix(c, "with the GPU idle: sudo amd-smi set --gpu %s --compute-partition %s",
			 address, value);
	else if (fact == GPU_MEMORY_PARTITIONING)
		mori_fix(c, "with all GPUs idle: sudo amd-smi set --memory-partition %s", value);
}

static void judge_sibling(struct mori_case *c, const struct siblings *all,
			  const struct sibling *one)
{
	const struct mori_gpu_trait *trait = all->trait;
	const struct sibling *model = find_model(all, one);
	bool capacity = trait->kind == MORI_GPU_CAPACITY;

	mori_case_at_gpu(c, one->gpu);
	if (!strcmp(one->value.text, model->value.text) ||
	    (capacity && one->rank >= FULL_CAPACITY * model->rank) ||
	    mori_profile_expects(c->run, trait->fact)) {
		if (!is_firmware_part(trait))
			mori_pass(c, "its %s is %s", trait->words, one->value.text);
	} else if (!capacity && one->alike == model->alike) {
		/* Without a majority, nothing tells which GPUs are wrong. */
		mori_case_at_nic(c, c->node, NULL);
		mori_warn(c, "its GPUs differ in their %s: %d %s %s, and as many %s", trait->words,
			  one->alike, one->alike == 1 ? "has" : "have", model->value.text,
			  one->value.text);
	} else {
		mori_warn(c, "its %s is %s where %d other GPU%s %s", trait->words, one->value.text,
			  model->alike, model->alike == 1 ? " has" : "s have", model->value.text);
		advise(c, trait->fact, model);
	}
}

static void gpus_agree(struct mori_case *c)
{
	const enum mori_gpu_trait_kind *kind = c->rule->data;
	MORI_AUTO_FREE struct sibling *room =
		mori_alloc(json_array_size(mori_fact(c->node, NODE_GPUS)), sizeof(*room));

	for (const struct mori_gpu_trait *trait = mori_gpu_traits; trait->fact; trait++) {
		struct siblings all = { trait, room, room };

		if (trait->kind == *kind)
			list_siblings(c, &all);
		for (const struct sibling *one = all.first; one < all.end; one++)
			judge_sibling(c, &all, one);
	}
}

#define KIND(kind) (&(const enum mori_gpu_trait_kind){ kind })

const struct mori_rule mori_gpu_settings_rules[] = {
	{ "gpu.capacity", MORI_PER_NODE, gpus_agree,
	  "a job's ranks are sized alike, so the GPU with the least memory or compute units sets the limit",
	  "power cycle the node through its BMC " MORI_ENDS_JOBS
	  "; if it stays so, have the GPU replaced",
	  "kernel.gpu", KIND(MORI_GPU_CAPACITY) },
	{ "gpu.partitions", MORI_PER_NODE, gpus_agree,
	  "each partition is a device, so a job's ranks get unequal GPUs",
	  "give all GPUs the same modes with 'sudo amd-smi set', or list the site's in EXPECT_PARTITION",
	  .data = KIND(MORI_GPU_PARTITIONS) },
	{ "gpu.power", MORI_PER_NODE, gpus_agree,
	  "a GPU with a lower power cap or performance level is slower, and the other ranks wait for it",
	  "give all GPUs the same power cap and performance level with 'sudo amd-smi set'",
	  .data = KIND(MORI_GPU_POWER) },
	{ "gpu.firmware", MORI_PER_NODE, gpus_agree,
	  "a GPU that missed an update behaves unlike the rest",
	  "install one firmware bundle on all of the node's GPUs, then power cycle it " MORI_ENDS_JOBS,
	  .data = KIND(MORI_GPU_VERSIONS) },
	{ 0 },
};
