/* The report for programs. Keys may be added; none is ever removed. */
#include "cli/report/bench_ep.h"

const char *const mori_ep_pattern_names[] = { "random", "round_robin", "remote_round_robin",
					      "spread", "all_to_one",  "repeating",
					      NULL };
const char *const mori_ep_wire_names[] = { "none", "fp8_direct_cast", "fp8_blockwise",
					   "fp4_blockwise", NULL };
const char *const mori_ep_command_names[] = { "bench", "sweep", "stress", "overlap",
					      "trace", "plan",	NULL };
const char *const mori_ep_mode_names[] = { "auto", "throughput", "latency", NULL };
const char *const mori_ep_path_names[] = { "auto", "relay", "direct", NULL };
const char *const mori_ep_layout_names[] = { "flat", "expert", "padded", NULL };
const char *const mori_ep_quant_names[] = { "none", "fp8_blockwise", "mxfp8", "mxfp4", NULL };
const char *const mori_ep_scale_format_names[] = { "f32", "pow2", "e8m0", NULL };
const char *const mori_ep_scale_layout_names[] = { "rows", "columns", NULL };

static const char *transport_name(const struct mori_shmem_network *network)
{
	return network->ibgda ? "ibgda" : network->rdma ? "rdma" : "tcp";
}

/* What limits the figures of such a run. */
static const char *bound_by(const struct mori_ep_bench *bench,
			    const struct mori_ep_outcome *outcome)
{
	if (mori_ep_is_multi_node(&bench->plan))
		return "network";
	if (outcome->device.kind == MORI_DEVICE_CPU || bench->local_ranks == bench->plan.ranks)
		return "memory";
	return outcome->sharers > 1 ? "time slices" : "links";
}

static json_t *time_json(const struct mori_ep_time *time)
{
	return json_pack("{sf sf sf}", "usec", time->median, "usec_min", time->least, "usec_max",
			 time->most);
}

/* JSON has no infinity, and a clock may be too coarse to see a call. */
static json_t *ratio(double amount, double usec)
{
	return usec > 0 ? json_real(amount / usec) : json_null();
}

static void add_traffic(json_t *object, const struct mori_ep_phase_figures *phase)
{
	json_object_set_new(object, "network",
			    json_pack("{sf sf so}", "bytes", phase->network_bytes, "rows",
				      phase->network_rows, "gbytes_per_s",
				      ratio(phase->network_bytes * 1e-3, phase->time.median)));
	json_object_set_new(object, "in_node",
			    json_pack("{sf so}", "bytes", phase->in_node_bytes, "gbytes_per_s",
				      ratio(phase->in_node_bytes * 1e-3, phase->time.median)));
}

static json_t *phase_json(const struct mori_ep_outcome *outcome,
			  const struct mori_ep_phase_figures *phase)
{
	json_t *object = time_json(&phase->time);

	json_object_set_new(object, "gbytes_per_s", ratio(phase->bytes * 1e-3, phase->time.median));
	json_object_set_new(object, "bytes", json_real(phase->bytes));
	json_object_set_new(object, "floor_usec", json_real(phase->floor_usec));
	json_object_set_new(object, "floor_fraction", ratio(phase->floor_usec, phase->time.median));
	json_object_set_new(object, "launch_per_rank",
			    outcome->single_launch ? time_json(&phase->apart) : json_null());
	if (outcome->network.nodes > 1)
		add_traffic(object, phase);
	return object;
}

static json_t *figures_json(const struct mori_ep_outcome *outcome,
			    const struct mori_ep_figures *figures)
{
	return json_pack("{si so so so}", "tokens", figures->tokens, "dispatch",
			 phase_json(outcome, &figures->phases[MORI_EP_DISPATCH]), "combine",
			 phase_json(outcome, &figures->phases[MORI_EP_COMBINE]), "both",
			 time_json(&figures->pair));
}

static json_t *overlap_json(const struct mori_ep_overlap_times *overlap_times)
{
	return json_pack("{sf sf sf sf}", "usec", overlap_times->alone, "delay_after_usec",
			 overlap_times->after, "delay_between_usec", overlap_times->between,
			 "hidden_fraction", mori_ep_hidden_fraction(overlap_times));
}

static json_t *config_json(const struct mori_ep_bench *bench)
{
	const struct mori_ep_plan *plan = &bench->plan;
	const struct mori_ep_config *config = &plan->config;
	json_t *object = json_pack(
		"{si si si si si ss ss ss ss sb si}", "world_size", plan->ranks, "max_tokens",
		config->max_tokens, "hidden_dim", config->hidden, "num_experts_per_rank",
		config->local_experts, "num_experts_per_token", config->top_k, "dtype",
		mori_dtype_name(config->dispatch_dtype), "combine_dtype",
		mori_dtype_name(config->combine_dtype), "quant_type",
		mori_ep_wire_names[plan->wire], "routing", mori_ep_pattern_names[plan->pattern],
		"zero_copy", plan->zero_copy, "iters", bench->rounds);

	mori_json_set_text(object, "dispatch_quant", mori_ep_quant_names[plan->quant]);
	if (plan->quant)
		mori_json_set_text(object, "scale_format",
				   mori_ep_scale_format_names[plan->scale_format]);
	mori_json_set_text(object, "scale_layout", mori_ep_scale_layout_names[plan->scale_layout]);
	mori_json_set_int(object, "scale_bytes", config->scale_bytes);
	mori_json_set_text(object, "layout", mori_ep_layout_names[config->layout]);
	if (config->layout == MORI_EP_LAYOUT_EXPERT)
		mori_json_set_int(object, "expert_alignment", MAX(config->expert_alignment, 1));
	if (config->layout == MORI_EP_LAYOUT_PADDED)
		mori_json_set_int(object, "expert_rows", mori_ep_expert_rows(plan));
	mori_json_set_text(object, "path", mori_ep_path_names[config->path]);
	mori_json_set_bool(object, "mask_late_ranks", config->mask_late_ranks);
	return object;
}

static json_t *text_json(const char *text)
{
	return *text ? mori_json_new_text(text) : json_null();
}

static json_t *text_only_json(const struct mori_ep_bench *bench,
			      const struct mori_ep_outcome *outcome)
{
	const struct mori_ep_plan *plan = &bench->plan;

	return json_pack("{si sb ss si sI si}", "nodes", plan->ranks / mori_ep_node_ranks(plan),
			 "emulated", outcome->emulated, "mode",
			 mori_ep_mode_names[plan->config.mode], "experts",
			 plan->ranks * plan->config.local_experts, "copy_bytes",
			 (json_int_t)mori_ep_copy_bytes(bench), "slow_rank", bench->slow_rank);
}

json_t *mori_ep_report(const struct mori_ep_bench *bench, const struct mori_ep_outcome *outcome)
{
	json_t *rows = json_array(), *report, *last;

	for (int i = 0; i < outcome->sizes; i++)
		json_array_append_new(rows, figures_json(outcome, &outcome->figures[i]));
	last = json_array_get(rows, outcome->sizes - 1);
	report = json_pack(
		"{si ss sb so so ss so ss si so sI sI so sO? sO? so}", "schema", 1, "cmd",
		mori_ep_command_names[bench->command], "verified", outcome->verified, "wrong",
		text_json(outcome->wrong), "error", text_json(outcome->error), "device",
		mori_gpu_kind_name(bench->shmem.device), "device_name",
		text_json(outcome->device.name), "bound_by", bound_by(bench, outcome), "processes",
		bench->plan.ranks / bench->local_ranks, "config", config_json(bench), "heap_bytes",
		(json_int_t)outcome->heap_bytes, "bytes_per_rank", (json_int_t)outcome->rank_bytes,
		"copy_gbytes_per_s", last ? json_real(outcome->copy_rate * 1e-9) : json_null(),
		"dispatch", json_object_get(last, "dispatch"), "combine",
		json_object_get(last, "combine"), "rows", rows);
	json_object_set_new(report, "text", text_only_json(bench, outcome));
	if (outcome->network.nodes > 1)
		json_object_set_new(
			report, "network",
			json_pack("{si si sb ss ss sI so sb ss}", "nodes", outcome->network.nodes,
				  "ranks_per_node", outcome->network.ranks_per_node, "posed",
				  outcome->emulated, "mode",
				  mori_ep_mode_names[bench->plan.config.mode], "transport",
				  transport_name(&outcome->network), "proxy_commands",
				  (json_int_t)outcome->network.commands, "nic",
				  text_json(outcome->network.nic), "rail_only",
				  outcome->network.rail_only, "path",
				  mori_ep_is_direct(&bench->plan) ? "direct" : "relay"));
	if (outcome->has_overlap)
		json_object_set_new(
			report, "overlap",
			json_pack("{so so}", "dispatch",
				  overlap_json(&outcome->overlap_times[MORI_EP_DISPATCH]),
				  "combine",
				  overlap_json(&outcome->overlap_times[MORI_EP_COMBINE])));
	return report;
}
