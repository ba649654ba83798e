/* Checking a handle's config and a call's quantisation, and filling in the defaults. */
#include "runtime/ep/ep.h"

/* Ranks compare the bytes of a row in 26 bits. */
#define MAX_HIDDEN (1 << 23)
#define MAX_SCALE_BYTES (1 << 20)
/* Of all ranks. Kernels number their slots in 31 bits. */
#define MAX_TOKENS (1 << 25)
#define MAX_ALIGNMENT 65536

static int check_ranges(const struct mori_ep_config *config, int ranks)
{
	const struct {
		const char *name;
		long value, min, max;
	} limits[] = {
		{ "the number of ranks", ranks, 1, MORI_MAX_RANKS },
		{ "max_tokens", config->max_tokens, 1, MAX_TOKENS / MAX(ranks, 1) },
		{ "hidden", config->hidden, 1, MAX_HIDDEN },
		{ "local_experts", config->local_experts, 1, MORI_EP_MAX_LOCAL_EXPERTS },
		{ "top_k", config->top_k, 1, MORI_EP_MAX_TOP_K },
		{ "dispatch_dtype", config->dispatch_dtype, MORI_DTYPE_F32, MORI_DTYPE_FP4 },
		{ "combine_dtype", config->combine_dtype, MORI_DTYPE_F32,
		  MORI_DTYPE_FP8_E4M3_FNUZ },
		{ "scale_bytes", config->scale_bytes, 0, MAX_SCALE_BYTES },
		{ "max_received", config->max_received, 0, INT32_MAX },
		{ "combine_modes", config->combine_modes, 0, MORI_EP_EXTERNAL_ONLY },
		{ "mode", config->mode, 0, MORI_EP_MODE_LATENCY },
		{ "mask_late_ranks", config->mask_late_ranks, 0, 1 },
		{ "reserved", config->reserved, 0, 0 },
		{ "path", config->path, 0, MORI_EP_PATH_DIRECT },
		{ "layout", config->layout, 0, MORI_EP_LAYOUT_PADDED },
		{ "expert_alignment", config->expert_alignment, 0, MAX_ALIGNMENT },
		{ "expert_rows", config->expert_rows, 0,
		  INT32_MAX / MAX(config->local_experts, 1) },
	};
	int err = 0;

	for (size_t i = 0; i < ARRAY_SIZE(limits) && !err; i++)
		err = mori_check_range(limits[i].name, limits[i].value, limits[i].min,
				       limits[i].max);
	if (!err &&
	    !(config->timeout_seconds >= 0 && config->timeout_seconds <= MORI_LONGEST_TIMEOUT))
		return mori_log_error(EINVAL, "timeout_seconds is %g; expected 0 to %g",
				      config->timeout_seconds, MORI_LONGEST_TIMEOUT);
	return err;
}

static int check_layout(const struct mori_ep_config *config, int ranks)
{
	long experts = (long)ranks * config->local_experts;

	if (config->expert_alignment > 1 && config->layout != MORI_EP_LAYOUT_EXPERT)
		return mori_log_error(EINVAL, "expert_alignment is for the expert layout only");
	if (config->expert_rows && config->layout != MORI_EP_LAYOUT_PADDED)
		return mori_log_error(EINVAL, "expert_rows is for the padded layout only");
	if (config->max_received && config->layout == MORI_EP_LAYOUT_PADDED)
		return mori_log_error(EINVAL,
				      "the padded layout takes expert_rows, not max_received");
	if (config->layout == MORI_EP_LAYOUT_FLAT)
		return 0;
	if (experts > MORI_EP_MAX_BUCKETS)
		return mori_log_error(
			EINVAL,
			"the job has %ld experts, and a layout by expert takes %d; use the flat layout and mori_ep_group()",
			experts, MORI_EP_MAX_BUCKETS);
	/* An entry has 31 bits for an expert and a token, which takes whole bits. */
	return mori_check_range("max_tokens in a layout by expert", config->max_tokens, 1,
				(1L << 30) / experts);
}

int mori_ep_resolve_config(struct mori_ep_config *config, struct mori_ep_job job)
{
	int err = check_ranges(config, job.ranks);
	long most;

	if (!err)
		err = check_layout(config, job.ranks);
	if (err)
		return err;
	if (job.node_ranks < 1 || job.ranks % job.node_ranks)
		return mori_log_error(EINVAL, "%d ranks do not make nodes of %d each", job.ranks,
				      job.node_ranks);
	if (config->path == MORI_EP_PATH_DIRECT && job.rail_only && job.node_ranks > 1 &&
	    job.node_ranks < job.ranks)
		return mori_log_error(
			EOPNOTSUPP,
			"the direct path needs a connection between all ranks, which MORI_ENABLE_RAIL_ONLY rules out");
	most = (long)job.ranks * config->max_tokens;
	config->expert_alignment = MAX(config->expert_alignment, 1);
	if (config->layout == MORI_EP_LAYOUT_PADDED) {
		config->expert_rows = config->expert_rows ? config->expert_rows : most;
		config->max_received = config->expert_rows * config->local_experts;
		return 0;
	}
	if (config->layout == MORI_EP_LAYOUT_EXPERT)
		most = most * MIN(config->top_k, config->local_experts) +
		       (long)config->local_experts * (config->expert_alignment - 1);
	if (!config->max_received || config->max_received > most)
		config->max_received = most;
	return 0;
}

int mori_ep_quant_of(enum mori_ep_quant quant, enum mori_ep_scale_format format, int hidden,
		     struct mori_quant *out)
{
	static const uint8_t kinds[] = { MORI_QUANT_NONE, MORI_QUANT_FP8_128, MORI_QUANT_FP8_32,
					 MORI_QUANT_FP4_32 };
	int err = mori_check_range("quant", quant, 0, MORI_EP_QUANT_MXFP4);

	if (!err)
		err = mori_check_range("scale_format", format, 0, MORI_EP_SCALE_E8M0);
	if (!err)
		err = mori_check_range("hidden", hidden, 1, MAX_HIDDEN);
	if (err)
		return err;
	if (format && !quant)
		return mori_log_error(EINVAL, "scale_format is for a quantising dispatch only");
	*out = (struct mori_quant){ kinds[quant], quant > MORI_EP_QUANT_FP8_BLOCKWISE
							  ? MORI_EP_SCALE_E8M0
							  : format };
	if (quant && hidden % mori_quant_block(*out))
		return mori_log_error(
			EINVAL,
			"hidden is %d, which is not a multiple of the quantisation's block of %u",
			hidden, mori_quant_block(*out));
	return 0;
}

int mori_ep_scale_bytes(enum mori_ep_quant quant, enum mori_ep_scale_format format, int hidden)
{
	struct mori_quant known = { 0 };
	int err = mori_ep_quant_of(quant, format, hidden, &known);

	return err ? err : (int)roundup(mori_quant_scale_bytes(known, hidden), sizeof(uint32_t));
}

struct mori_quant mori_ep_wire_of(enum mori_ep_wire wire, bool fnuz)
{
	static const uint8_t kinds[] = { MORI_QUANT_NONE, MORI_QUANT_FP8_CAST, MORI_QUANT_FP8_128,
					 MORI_QUANT_FP4_32 };

	return (struct mori_quant){ kinds[wire], MORI_SCALE_F32, fnuz };
}
