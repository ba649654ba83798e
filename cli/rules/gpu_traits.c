#include "cli/rules/gpu_traits.h"

const struct mori_gpu_trait mori_gpu_traits[] = {
	{ "memory", GPU_VRAM, MORI_GPU_CAPACITY, " GiB", 1 << 30 },
	{ "number of compute units", GPU_COMPUTE_UNITS, MORI_GPU_CAPACITY, "", 1 },
	{ "compute partition mode", GPU_PARTITIONING, MORI_GPU_PARTITIONS },
	{ "memory partition mode", GPU_MEMORY_PARTITIONING, MORI_GPU_PARTITIONS },
	{ "power cap", GPU_POWER_CAP, MORI_GPU_POWER, " W", 1 },
	{ "performance level", GPU_PERFORMANCE_LEVEL, MORI_GPU_POWER },
	{ "VBIOS", GPU_VBIOS, MORI_GPU_VERSIONS },
	{ "smc firmware", GPU_FIRMWARE_SMC, MORI_GPU_VERSIONS },
	{ "sos firmware", GPU_FIRMWARE_SOS, MORI_GPU_VERSIONS },
	{ "mec firmware", GPU_FIRMWARE_MEC, MORI_GPU_VERSIONS },
	{ "rlc firmware", GPU_FIRMWARE_RLC, MORI_GPU_VERSIONS },
	{ "sdma firmware", GPU_FIRMWARE_SDMA, MORI_GPU_VERSIONS },
	{ "ta_ras firmware", GPU_FIRMWARE_RAS, MORI_GPU_VERSIONS },
	{ "ta_xgmi firmware", GPU_FIRMWARE_XGMI, MORI_GPU_VERSIONS },
	{ 0 },
};

bool mori_gpu_trait_value(const struct mori_gpu_trait *trait, const json_t *gpu,
			  struct mori_gpu_value *value)
{
	json_t *fact = mori_fact(gpu, trait->fact);

	/* Release 0.1 stored a partition mode that the driver did not know. */
	if (trait->unit ? !json_is_number(fact)
			: !json_is_string(fact) || !strcmp(json_string_value(fact), "UNKNOWN"))
		return false;
	if (trait->unit)
		snprintf(value->text, sizeof(value->text), "%.0f%s",
			 mori_json_real(fact, "", -1) / trait->scale, trait->unit);
	else
		MORI_COPY_TEXT(value->text, json_string_value(fact));
	/* The compute units are those of one partition. */
	snprintf(value->group, sizeof(value->group), "%.20s %.20s",
		 mori_fact_text(gpu, DEVICE_MODEL, ""),
		 trait->fact == GPU_COMPUTE_UNITS ? mori_fact_text(gpu, GPU_PARTITIONING, "") : "");
	return true;
}
