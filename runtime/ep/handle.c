/* Creating and destroying handles and routings. */
#include <stdlib.h>
#include <unistd.h>

#include "runtime/ep/ep.h"
#include "runtime/trace/trace.h"

static const char *const scope_names[MORI_EP_SCOPES][MORI_K_FILL_TABLE] = {
	[MORI_EP_PUSHING] = { "mori_k_dispatch_pushing", "mori_k_combine_pushing",
			      "mori_k_dispatch_pushing_plain", "mori_k_combine_pushing_plain" },
	[MORI_EP_MASKING] = { "mori_k_dispatch_masking", "mori_k_combine_masking",
			      "mori_k_dispatch_masking_plain", "mori_k_combine_masking_plain" },
	[MORI_EP_SPANNING] = { "mori_k_dispatch_spanning", "mori_k_combine_spanning",
			       "mori_k_dispatch_spanning", "mori_k_combine_spanning" },
};
static const char *const kernel_names[MORI_EP_KERNELS] = {
	[MORI_K_FILL_TABLE] = "mori_k_fill_table",
	[MORI_K_EXPERTS_INDEX] = "mori_k_experts_index",
	[MORI_K_EXPERTS_SCATTER] = "mori_k_experts_scatter",
	[MORI_K_EXPERTS_GATHER] = "mori_k_experts_gather",
	[MORI_K_ROUTER] = "mori_k_router",
	[MORI_K_EXPORT] = "mori_k_export",
	[MORI_K_MARK_MASKED] = "mori_k_mark_masked",
};

#define SHARED_FIELD(name)                                                                         \
	{                                                                                          \
#name, offsetof(struct mori_ep_config, name)                                       \
	}
static const struct {
	const char *name;
	size_t offset;
} shared_fields[] = {
	SHARED_FIELD(max_tokens),  SHARED_FIELD(hidden),	   SHARED_FIELD(local_experts),
	SHARED_FIELD(top_k),	   SHARED_FIELD(dispatch_dtype),   SHARED_FIELD(combine_dtype),
	SHARED_FIELD(scale_bytes), SHARED_FIELD(max_received),	   SHARED_FIELD(combine_modes),
	SHARED_FIELD(mode),	   SHARED_FIELD(mask_late_ranks),  SHARED_FIELD(path),
	SHARED_FIELD(layout),	   SHARED_FIELD(expert_alignment), SHARED_FIELD(expert_rows),
};

static int allocate_routes(struct mori_ep *ep, size_t words, uint32_t **routes)
{
	size_t bytes = words * sizeof(uint32_t);
	int err = mori_gpu_alloc(ep->shmem->gpu, MORI_GPU_MEMORY_DEVICE, bytes, (void **)routes);

	return err ? err : mori_gpu_fill(ep->shmem->gpu, *routes, 0, bytes);
}

int mori_ep_find_kernel(struct mori_shmem *shmem, const char *name, struct mori_gpu_kernel *out)
{
	int err = shmem->ep_module
			  ? 0
			  : mori_gpu_module_load(shmem->gpu, &mori_ep_program, &shmem->ep_module);

	return err ? err : mori_gpu_kernel_find(shmem->gpu, shmem->ep_module, name, out);
}

static int load_kernels(struct mori_ep *ep)
{
	struct mori_shmem *shmem = ep->shmem;
	enum mori_ep_scope scope = ep->shape.pushes	  ? MORI_EP_PUSHING
				   : ep->shape.groups > 1 ? MORI_EP_SPANNING
							  : MORI_EP_MASKING;
	struct mori_ep_run run;
	int err = 0;

	for (int i = 0; i < MORI_EP_KERNELS && !err; i++)
		err = mori_ep_find_kernel(
			shmem, i < MORI_K_FILL_TABLE ? scope_names[scope][i] : kernel_names[i],
			&ep->kernels[i]);
	return err ? err : mori_ep_plan_run(ep, MORI_K_DISPATCH, ep->config.grid, &run);
}

static struct mori_ep_job job_of(const struct mori_shmem *shmem)
{
	return (struct mori_ep_job){ shmem->ranks, shmem->network.node_ranks,
				     shmem->network.rail_only };
}

/* Takes the handle's part of the heap, if all ranks have the same config. */
static int allocate_symmetric(struct mori_shmem *shmem, int failure,
			      const struct mori_ep_config *config, void **out)
{
	struct mori_setting settings[ARRAY_SIZE(shared_fields)];
	struct mori_allocation_request request = { "create dispatch and combine",
						   .settings = settings,
						   .setting_count = ARRAY_SIZE(settings) };
	struct mori_ep_shape shape;

	for (size_t i = 0; i < ARRAY_SIZE(settings); i++) {
		settings[i].name = shared_fields[i].name;
		memcpy(&settings[i].value, (const char *)config + shared_fields[i].offset,
		       sizeof(settings[i].value));
	}
	if (!failure)
		request.bytes = mori_ep_lay_out(config, job_of(shmem), 0, &shape);
	return mori_shmem_allocate(shmem, failure, &request, out);
}

static int init_handle(struct mori_ep *ep)
{
	struct mori_shmem *shmem = ep->shmem;
	const struct mori_ep_shape *shape = &ep->shape;
	size_t slots;
	int err;

	if (!ep->config.timeout_seconds)
		ep->config.timeout_seconds = shmem->timeout;
	ep->link = shmem->view.link;
	ep->link.sync = ep->symmetric - ep->link.heap;
	mori_ep_lay_out(&ep->config, job_of(shmem), ep->link.sync, &ep->shape);
	slots = shape->layout == MORI_EP_FLAT ? (size_t)shape->capacity * shape->top_k : 0;
	err = mori_link_open(&ep->link, shmem->gpu, ep->config.timeout_seconds);
	if (!err)
		err = allocate_routes(ep,
				      shape->routes.returns + 2 * MORI_EP_TABLE_WORDS +
					      shape->local_experts + slots,
				      &ep->routes);
	if (err)
		return err;
	ep->table = (uint64_t *)(ep->routes + shape->routes.returns);
	ep->slot_counts = (int32_t *)(ep->table + MORI_EP_TABLE_WORDS);
	ep->positions = ep->slot_counts + shape->local_experts;
	ep->link.report->network = shmem->view.link.report->network;
	err = mori_monitor_add(shmem->monitor, ep->link.report);
	if (!err)
		err = load_kernels(ep);
	if (!err && shape->layout == MORI_EP_FLAT)
		err = mori_ep_open_export(ep);
	if (!err)
		err = mori_gpu_fill(shmem->gpu, ep->symmetric, 0, shape->flags.end - ep->link.sync);
	/* A GEMM reads the scales of rows that are not in use, and such a byte could be NaN. */
	if (!err && shape->scale_bytes)
		err = mori_gpu_fill(shmem->gpu, ep->link.heap + shape->scales, 0,
				    shape->staged_weights - shape->scales);
	return err ? err : mori_trace_add_link(shmem, &ep->link);
}

/* The seconds that one of the handle's kernels may wait for a peer. */
static double longest_wait(const struct mori_ep *ep)
{
	return ep->config.timeout_seconds * (ep->shape.masks ? 1 + MORI_EP_EXTENSIONS : 1);
}

int mori_ep_create(struct mori_shmem *shmem, const struct mori_ep_config *given,
		   struct mori_ep **out)
{
	struct mori_ep_config config;
	struct mori_ep *ep;
	void *symmetric;
	bool alone;
	int err;

	if (!shmem || !out)
		return mori_log_error(EINVAL, "mori_ep_create: shmem and out must not be NULL");
	ep = calloc(1, sizeof(*ep));
	err = MORI_SIZED_READ(mori_ep_config, timeout_seconds, &config, given);
	if (!err)
		err = ep ? mori_ep_resolve_config(&config, job_of(shmem))
			 : mori_log_errno(ENOMEM, "create dispatch and combine");
	alone = mori_shmem_is_repeating(shmem);
	err = allocate_symmetric(shmem, err, &config, &symmetric);
	if (err || !ep) {
		free(ep);
		return mori_negative_errno(err);
	}
	ep->shmem = shmem;
	ep->config = config;
	ep->symmetric = symmetric;
	err = init_handle(ep);
	/* No rank may start before all have cleared their flags, here or in a clear_mask(). */
	if (!alone)
		err = mori_bootstrap_gather(shmem->bootstrap, "clear the flags", err, NULL, 0,
					    NULL);
	if (err) {
		mori_ep_destroy(ep);
		return err;
	}
	if (!shmem->view.link.rank && ep->shape.masks && ep->shape.groups > 1)
		mori_log(MORI_LOG_INFO, "dispatch and combine take the %s path between nodes",
			 ep->shape.group_ranks > 1 ? "relay" : "direct");
	/* The kernels must time out on a late peer before the proxy does. */
	mori_proxy_allow_stall(shmem->network.proxy, longest_wait(ep) + shmem->timeout);
	*out = ep;
	return 0;
}

void mori_ep_destroy(struct mori_ep *ep)
{
	if (!ep || ep->shmem->owner != getpid())
		return;
	/* Peers may still wait for this handle's sends, and the process may exit next. */
	if (ep->symmetric)
		mori_network_linger(&ep->shmem->network);
	mori_monitor_remove(ep->shmem->monitor, ep->link.report);
	mori_gpu_free(ep->shmem->gpu, MORI_GPU_MEMORY_DEVICE, ep->routes);
	mori_gpu_free(ep->shmem->gpu, MORI_GPU_MEMORY_HOST, ep->exported);
	mori_trace_remove_link(ep->shmem, &ep->link);
	mori_link_close(&ep->link, ep->shmem->gpu);
	mori_shmem_free(ep->shmem, ep->symmetric);
	free(ep);
}

int mori_ep_get_buffers(const struct mori_ep *ep, struct mori_ep_buffers *buffers)
{
	const struct mori_ep_shape *shape = &ep->shape;
	int32_t *routes = (int32_t *)ep->routes;
	bool flat = shape->layout == MORI_EP_FLAT;
	char *heap = ep->link.heap;
	const struct mori_ep_buffers ours = {
		.capacity = shape->capacity,
		.count = routes + MORI_EP_ROWS_RECEIVED,
		.rows = heap + shape->rows,
		.ids = (int32_t *)(heap + shape->ids),
		.weights = (float *)(heap + shape->weights),
		.scales = shape->scale_bytes ? heap + shape->scales : NULL,
		.origins = (int32_t *)(heap + shape->origins),
		.expert_counts = flat ? ep->slot_counts : routes + shape->routes.counts,
		.results = shape->results ? heap + shape->results : NULL,
		.expert_offsets = flat ? NULL : routes + shape->routes.offsets,
		.scale_rows = shape->scale_rows,
	};

	return MORI_SIZED_WRITE(mori_ep_buffers, results, buffers, &ours);
}

int mori_ep_status(const struct mori_ep *ep, struct mori_status *status)
{
	int err = mori_link_status(&ep->link, ep->config.timeout_seconds, status);

	if (err)
		return err;
	err = mori_ep_report_bad_ids((struct mori_ep *)ep);
	if (err && status) {
		status->error = err;
		status->rank = (int)ep->link.rank;
		status->phase = mori_phase_name(MORI_PHASE_DISPATCH_COUNTS);
	}
	return err;
}

int mori_ep_synchronize(struct mori_ep *ep, void *stream)
{
	int err = mori_wait_for_kernels(ep->shmem->gpu, longest_wait(ep), stream);

	return err ? err : mori_ep_status(ep, NULL);
}

size_t mori_ep_routing_bytes(const struct mori_ep *ep)
{
	const struct mori_ep_shape *shape = &ep->shape;

	return (shape->routes.ids + (size_t)shape->max_tokens * shape->top_k) * sizeof(uint32_t);
}

int mori_ep_routing_create(struct mori_ep *ep, struct mori_ep_routing **out)
{
	struct mori_ep_routing *routing;
	int err;

	if (!ep || !out)
		return mori_log_error(EINVAL,
				      "mori_ep_routing_create: ep and out must not be NULL");
	routing = calloc(1, sizeof(*routing));
	if (!routing)
		return mori_log_errno(ENOMEM, "create a routing");
	routing->ep = ep;
	routing->tokens = -1;
	err = allocate_routes(ep, mori_ep_routing_bytes(ep) / sizeof(uint32_t), &routing->own);
	routing->routes = routing->own;
	if (err) {
		mori_ep_routing_destroy(routing);
		return err;
	}
	*out = routing;
	return 0;
}

void mori_ep_routing_destroy(struct mori_ep_routing *routing)
{
	if (!routing)
		return;
	mori_gpu_free(routing->ep->shmem->gpu, MORI_GPU_MEMORY_DEVICE, routing->own);
	free(routing);
}

int mori_ep_routing_attach(struct mori_ep_routing *routing, void *memory, int tokens)
{
	int err;

	if (!routing)
		return mori_log_error(EINVAL, "mori_ep_routing_attach: routing is NULL");
	err = mori_ep_check_array("routing", "memory", memory, false, MORI_EP_ROUTING_ALIGNMENT);
	if (!err)
		err = mori_check_range("routing: tokens", tokens, -1,
				       routing->ep->config.max_tokens);
	if (err)
		return err;
	routing->routes = memory ? memory : routing->own;
	routing->tokens = tokens;
	routing->mask_clears = routing->ep->mask_clears;
	return 0;
}

const int32_t *mori_ep_routing_count(const struct mori_ep_routing *routing)
{
	return (const int32_t *)routing->routes + MORI_EP_ROWS_RECEIVED;
}
